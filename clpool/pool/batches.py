"""The scheduler's records: queues of chunks, devices, and the batches on them."""

import math
from dataclasses import dataclass, field
from typing import Any

from clpool.device.messages import BATCHES_PER_QUEUE
from clpool.pool.costs import Costs, Share, ThinkTime
from clpool.pool.request import Destination, Request

_BACKLOG_SECONDS = 0.05  # work queued on a device is beyond the reach of priorities, so there should be little


@dataclass(eq=False, slots=True)
class Chunk:
    """Consecutive rows of one request. A lower rank runs sooner."""

    request: Request[Any]
    first: int
    rows: int
    rank: float


class ModelQueue(Destination):
    """The queue of one version of one network. A batch never mixes queues."""

    def __init__(self) -> None:
        super().__init__()
        self.costs: dict[DeviceState, Costs] = {}
        """The devices that can run it now."""
        self.chunks: list[Chunk] = []
        """In order of rank."""
        self.queued = self.arriving = 0
        """Rows: in those chunks, and in the requests that have only just come."""
        self.peak_rows = self.peak_callers = 0.0
        """What has lately been outstanding. Callers just answered are about to ask again, and plans must count them."""
        self.asked_at = self.answered_at = -math.inf
        self.think = ThinkTime()
        self.plan: dict[DeviceState, Share] = {}
        self.plans: dict[int, dict[DeviceState, Share]] = {}
        """By the logarithm of their rows, all that have been made since the last expired."""
        self.plan_rows = 0
        self.plan_expires = self.target_expires = -math.inf
        self.saturated = math.inf
        """With this many rows or more, their number makes no difference to the plan."""
        self.full = 1
        """The fewest queued rows that make a full batch for some device."""


@dataclass(eq=False)
class DeviceState:
    """A device's queues share one processor, so it is scheduled as one."""

    queues: int = 1
    depth: int = 2
    """The most batches in flight."""
    batches: list["Batch"] = field(default_factory=list)
    rows: int = 0
    free_at: float = 0.0
    used_at: float = 0.0
    reserved: bool = False

    def use_queues(self, queues: int) -> None:
        self.queues, self.depth = queues, queues * BATCHES_PER_QUEUE

    def has_room(self, now: float) -> bool:
        in_flight = len(self.batches)
        if in_flight >= self.depth or self.reserved:
            return False
        return in_flight < 2 or in_flight < self.queues or self.free_at - now < _BACKLOG_SECONDS

    def wait(self, now: float) -> float:
        """Seconds until it should be free. One that is overdue is expected to be as late again."""
        return abs(self.free_at - now) if self.batches else 0.0


@dataclass(eq=False, slots=True)
class Batch:
    """One without chunks is only there to time a device that has long been left idle."""

    device: DeviceState
    queue: ModelQueue
    chunks: list[Chunk]
    rows: int
    expected: float
    sent: float

    def request_at(self, row: int) -> Request[Any]:
        for chunk in self.chunks:
            if (row := row - chunk.rows) < 0:
                return chunk.request
        raise IndexError(row)
