"""The one record of a request, from the call until its outcome, in a pool, a server or a client."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import trio

from clpool.api.result import Result
from clpool.errors import Error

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
        self.replaced = False
        """Whether a newer version has taken its place."""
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


M = TypeVar("M", bound=Destination)


class Request(Generic[M]):
    """`data` has the bytes of each input. `header` has a byte for each input's wire dtype, then one for each output.

    Most requests never change most fields, so those have their defaults on the class and cost nothing to create.
    """

    priority = 0
    deadline = math.inf
    flow: Flow | None = None
    """None for the callers in this process, who are served first come, first served."""
    callers = 1
    """How many requests of a connection were merged into this one."""
    counted = True
    """Whether statistics count it. They leave out those that clpool makes for itself."""

    admitted_at: float | None = None
    """When it was last given room. Only a server needs to know."""

    owns_data = False
    leaving = False
    """The call is about to return, and `data` is still the caller's memory."""
    borrows = False
    """Its `on_end` copies the result at once, so that may be a view of a device's output slot."""
    results: Result | None = None
    """The outputs so far."""
    finish: Callable[[Result], Result] | None = None
    """Turns the results of the rows into what the caller asked for."""
    order: list[str] | None = None
    """The names that `outputs=` gave. Until it is delivered, a result is in the network's order."""
    details: Any = None
    """What only a pool or only a client needs: cache keys, or the request's place on the wire."""

    task: trio.lowlevel.Task | None = None
    """The task that is asleep in `forward`."""
    on_admission: Callable[[], object] | None = None
    """Called when the last row is admitted, or when the request ends before that."""
    on_release: Callable[[], object] | None = None
    """Called just before `on_end`, for whoever works on the request's behalf."""
    on_end: Callable[["Request[Any]"], object] | None = None

    retries = reference_rows = 0
    """How often a device went down while running its suspect rows again, and how many the reference has answered."""
    crashes = lost_row = 0
    """`lost_row` is the first row that was on a device when it last went down. Its answer resets `crashes`."""
    suspect = False
    """It may be what brings devices down, so it runs alone on one."""

    def __init__(
        self, model: M, data: list[memoryview], rows: int, row_bytes: int, single: bool, header: bytes, now: float
    ) -> None:
        self.model = model
        self.data = data
        self.rows = self.left = rows
        """`left` counts the rows that have no result yet."""
        self.row_bytes = row_bytes
        """Of the inputs and all outputs."""
        self.single = single
        """Whether the caller gave one position without a batch axis."""
        self.header = header
        self.arrived = now
        self.admitted = self.held = self.queued = 0
        """Rows that have been given room, those of them that still hold it, and those not yet on a device."""
        self.ended = False
        self.outcome: Result | Error | None = None

    def keep_data(self) -> None:
        """Copy the inputs out of memory that is about to be reused: the caller's, or a device's input slot."""
        self.leaving = False
        if not self.owns_data:
            self.data = [memoryview(bytes(data)) for data in self.data]
            self.owns_data = True

    def notify_admitted(self) -> None:
        if (notify := self.on_admission) is not None:
            self.on_admission = None
            notify()

    def put_in_order(self, result: Result) -> Result:
        for name in self.order or ():
            result[name] = result.pop(name)
        return result

    def take_outcome(self) -> Result | Error:
        """The record then no longer keeps the result alive."""
        outcome, self.outcome = self.outcome, None
        assert outcome is not None
        return outcome

    def abort(self, _: object) -> trio.lowlevel.Abort:
        self.task = None
        return trio.lowlevel.Abort.SUCCEEDED
