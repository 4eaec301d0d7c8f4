"""A request as its caller's side knows it: the record that describes it, and the submission that follows it."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
import trio

from clpool.api.options import RequestOptions
from clpool.api.result import Result
from clpool.errors import Error
from clpool.ipc.regions import ALIGNMENT, Region

Outcome = Result | Error
Collect = Callable[[], Outcome]
"""Takes a request's outcome out of its arena, and frees its region. It must be called exactly once."""


class Record:
    """All that a request asks for, except its tensors. A caller uses the same few again and again, so they are kept.

    `model` is a pool's Model or a client's RemoteModel. `names` has the outputs in the order asked for, and `single`
    says that they are to have no batch axis.
    """

    counted = True
    """Whether statistics count it. They leave out those that clpool makes for itself."""

    def __init__(self, model: Any, region: Region, names: Iterable[str], single: bool, options: RequestOptions) -> None:
        self.model = model
        self.region = region
        self.options = options
        self.rows = region.rows
        self.row_bytes: int = model.result_bytes + sum([x.row_bytes for x in region.inputs])
        self.bytes: int = self.rows * self.row_bytes
        """`rows` and this are the room that it takes. All of the network's outputs count, wanted or not."""
        lead, outputs = () if single else (region.rows,), map(region.outputs.__getitem__, names)
        self.results = [(x.name, lead + x.shape, x.dtype, x.start, x.end) for x in outputs]
        """For each output wanted: its name, shape and type, and where it starts and ends in the region."""
        self.largest_result = max([end - start for *_, start, end in self.results], default=0)

    def write(self, data: list[memoryview], memory: memoryview, offset: int) -> None:
        """Put the bytes of each input in the region at `offset`."""
        for part in data:
            end = offset + len(part)
            memory[offset:end] = part
            offset = end + -end % ALIGNMENT

    def read(self, memory: memoryview, offset: int, version: int) -> Result:
        """A copy of the outputs in the region at `offset`."""
        result = Result()
        result.version = version
        for name, shape, dtype, start, end in self.results:
            result[name] = np.ndarray(shape, dtype, bytearray(memory[offset + start : offset + end]))
        return result


R = TypeVar("R", bound=Record)


class Submission(Generic[R]):
    """One request, from the call until its outcome. `data` has the bytes of each input, in the caller's own memory."""

    __slots__ = (
        *("address", "collect", "data", "deadline", "on_admission", "on_end", "outcome", "record", "task", "timeout"),
    )

    def __init__(self, record: R, data: list[memoryview]) -> None:
        self.record = record
        self.data: list[memoryview] | None = data
        """None once it has been admitted."""
        self.deadline = self.timeout = math.inf
        self.address = 0
        """By which its transport knows it, once it has been sent."""
        self.outcome: Outcome | None = None
        self.task: trio.lowlevel.Task | None = None
        """The task that is asleep in `forward`."""
        self.collect: Collect | None = None
        """It is set from when that task is woken for its answer until it has run."""
        self.on_admission: Callable[[], object] | None = None
        """Called once its inputs have been taken, or when it ends before that."""
        self.on_end: Callable[[Outcome], object] | None = None
        """If it is set, it gets the outcome, which is then not kept here."""

    def when_ended(self, on_end: Callable[[Outcome], object]) -> None:
        """For one that may have ended already."""
        outcome, self.outcome = self.outcome, None
        if outcome is None:
            self.on_end = on_end
        else:
            on_end(outcome)

    def abort(self, _: object) -> trio.lowlevel.Abort:
        self.task = None
        return trio.lowlevel.Abort.SUCCEEDED
