"""A request as the scheduler knows it: where its rows lie, and how far they have got. It never holds a tensor."""

import abc
import itertools
import math
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from clpool.api.options import Key
from clpool.api.record import Record
from clpool.errors import Error
from clpool.ipc.arena import OFFSET_MASK, Arena
from clpool.ipc.regions import Run
from clpool.network.graph import Array

_flow_serials = itertools.count()


class AdmissionTarget(NamedTuple):
    """How much of one network a server lets into its pool. More would only lengthen the pool's queue."""

    rows: float
    """Positions that keep all the devices busy with efficient batches."""
    chunk: float
    """The most positions of one request that are admitted at a time."""
    row_seconds: float
    """The device time that a connection is charged for a position."""


class Destination:
    """What admission knows of the network that a request is for."""

    def __init__(self) -> None:
        self.rows = self.bytes = self.callers = 0
        """What is outstanding."""
        self.target = AdmissionTarget(math.inf, math.inf, 1.0)


class Flow:
    """The fairness key: the requests of one connection. Its clock counts the device time that it has had."""

    __slots__ = "backlog", "clock", "heap", "listed", "rows_ever", "serial", "waiting"

    def __init__(self) -> None:
        self.serial = next(_flow_serials)
        self.clock = 0.0
        self.heap: list[tuple[int, int, Request[Any]]] = []
        """Its waiting requests. Those that have ended stay until they outnumber the others."""
        self.waiting = self.backlog = self.rows_ever = 0
        self.listed = False


class PoolRecord(Record):
    """With its options checked."""

    flow: Flow | None = None
    """None for the callers in this process, who are served first come, first served."""
    priority = 0
    timeout = math.inf
    """From its arrival. Callers in this process keep their own deadlines."""
    callers = 1
    """How many wait for it."""
    symmetry: Array | Literal["random", "all"] | None = None
    """An array has each position's place among the network's transforms."""
    cached = False
    keys: list[Key] | None = None

    def with_rows(self, rows: int) -> "PoolRecord":
        """For a request that clpool makes on this one's behalf, with no symmetry and no cache."""
        record = PoolRecord(self.model, self.model.region(self.region.header, rows), self.region.outputs, False, {})
        record.flow, record.priority, record.counted = self.flow, self.priority, False
        record.callers = min(self.callers, rows)
        return record


class Caller(abc.ABC):
    """The owner of an arena. Each address that it hands in gets at most one `on_error`, and then one `on_done`."""

    def __init__(self) -> None:
        self.regions: dict[int, Request[Any]] = {}
        """By address, those that the pool may still read or write."""
        self.failed: set[int] = set()
        """Those of them that have had their error."""
        self.bytes = 0
        """Of their records."""

    @abc.abstractmethod
    def on_error(self, address: int, error: Error) -> None: ...

    @abc.abstractmethod
    def on_done(self, addresses: list[int], version: int) -> None:
        """These regions may be reused. Each that has had no error holds its results, from this version."""


M = TypeVar("M", bound=Destination)


class Request(Generic[M]):
    """One region of any number of rows, or else several regions of one row each.

    Single positions that arrive together with the same record share a request, so that the scheduler's work is paid
    once for all of them. Each is still answered, failed and cancelled by itself.
    """

    __slots__ = (
        *("addresses", "admitted", "admitted_at", "arena", "arrived", "caller", "callers", "crashes", "deadline"),
        *("ended", "failed", "flow", "held", "left", "lost_row", "model", "on_failure", "priority", "queued", "record"),
        *("reference_rows", "retries", "row_bytes", "rows", "running", "suspect"),
    )

    record: PoolRecord
    caller: Caller
    arena: Arena
    addresses: list[int]

    def __init__(self, model: M, rows: int, row_bytes: int, now: float) -> None:
        self.model = model
        self.rows = self.left = rows
        """`left` counts the rows that have no result yet."""
        self.row_bytes = row_bytes
        """Of the inputs and all outputs."""
        self.arrived = now
        self.priority = 0
        self.deadline = math.inf
        self.flow: Flow | None = None
        self.callers = 1
        self.admitted = self.held = self.queued = 0
        """Rows that have been given room, those of them that still hold it, and those not yet on a device."""
        self.admitted_at: float | None = None
        """When it was last given room. Only a server needs to know."""
        self.running = 0
        """Its chunks that are on a device, which may write to its regions."""
        self.failed = 0
        """How many of its regions have had their error."""
        self.ended = False
        self.on_failure: Callable[[], object] | None = None
        """For whoever works on its behalf."""
        self.retries = self.reference_rows = 0
        """How often a device went down while its suspect rows ran again, and how many the reference has answered."""
        self.crashes = self.lost_row = 0
        """`lost_row` is the first row that was on a device when it last went down. Its answer resets `crashes`."""
        self.suspect = False
        """It may be what brings devices down, so it runs alone on one."""

    def hold(self, rows: int) -> int:
        """Take room for so many more rows, or give some back. Returns the change in the callers that hold room."""
        callers, before = self.callers, self.held
        self.held = after = before + rows
        return (after if after < callers else callers) - (before if before < callers else callers)

    def locate(self, first: int, rows: int) -> tuple[list[int], int, int]:
        """Where some of its rows lie: the regions, and the first row and the number of rows in each."""
        if len(self.addresses) > 1:
            return self.addresses[first : first + rows], 0, 1
        return self.addresses, first, rows

    def run(self, first: int, rows: int) -> Run:
        addresses, first, rows = self.locate(first, rows)
        return Run(self.record.region, [self.arena.memory[x & OFFSET_MASK :] for x in addresses], first, rows)
