"""A request inside the pool, and what callers hold of it."""

from collections.abc import Callable

import trio

from clpool.api.result import Result
from clpool.errors import Error
from clpool.network.graph import Array
from clpool.pool.model import Model
from clpool.pool.scheduler import Job


class Request(Job):
    """`data` has the bytes of each input, and `header` is as in a slot."""

    __slots__ = (
        "arrived",
        "counted",
        "crashes",
        "data",
        "finish",
        "header",
        "leaving",
        "lost_row",
        "on_admission",
        "on_end",
        "on_release",
        "outcome",
        "owns_data",
        "results",
        "retries",
        "single",
        "task",
    )
    lane: Model

    def __init__(
        self, model: Model, arrays: list[Array], rows: int, single: bool, header: bytes, priority: int, now: float
    ) -> None:
        self.data = data = [array.data.cast("B") for array in arrays] if rows else []
        super().__init__(model, rows, model.result_bytes + sum(map(len, data)) // (rows or 1), priority)
        self.single = single
        self.header = header
        self.arrived = now
        self.owns_data = False
        self.leaving = False
        """The call is about to return, and `data` is still the caller's memory."""
        self.results: Result | None = None
        self.finish: Callable[[Result], Result] | None = None
        """Turns the results of the rows into what the caller asked for."""
        self.outcome: Result | Error | None = None
        self.task: trio.lowlevel.Task | None = None
        """Asleep in `forward`."""
        self.on_admission: Callable[[], None] | None = None
        self.on_end: Callable[[Request], None] | None = None
        self.on_release: Callable[[], None] | None = None
        """The cache's own `on_end`."""
        self.counted = True
        """In statistics: a caller made it."""
        self.crashes = self.retries = self.lost_row = 0
        """`lost_row` is the first that was on a device when it last went down. Its answer clears the request."""

    def keep_data(self) -> None:
        """Copy the inputs out of memory that is about to be reused: the caller's, or a slot."""
        self.leaving = False
        if not self.owns_data:
            self.data = [memoryview(bytes(data)) for data in self.data]
            self.owns_data = True

    def inputs(self) -> list[Array]:
        return [self.lane.view(index, data, self.header[index]) for index, data in enumerate(self.data)]

    def abort(self, _: object) -> trio.lowlevel.Abort:
        self.task = None
        return trio.lowlevel.Abort.SUCCEEDED
