"""Shares a pool between connections. Requests wait here, and enter the pool in pieces, only as fast as it needs them.

It is start-time fair queueing: each flow has a clock that counts the device time it has had, and of the flows that
are waiting, the one furthest behind goes next. Priorities order the requests within a flow.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import trio

from clpool.api.alarm import Alarm
from clpool.api.deadlines import Deadlines
from clpool.api.options import bad_keys, seeded
from clpool.api.result import Result, joined
from clpool.errors import DeadlineExceeded, Error, PoolFull, RequestError
from clpool.network.graph import Array
from clpool.pool.model import Model
from clpool.pool.request import Request
from clpool.pool.symmetry import SymmetryTransform
from clpool.protocol.calls import options_for
from clpool.serve.catalog import Catalog, Pace

_CREDIT_SECONDS = 0.05  # of device time, which a flow may make up after a pause between its requests
_LEARNING_RATE = 0.1
_MARGIN = 1.5  # times the usual stay in the pool, which a request that has waited must have left


class Flow:
    """One connection's waiting requests."""

    __slots__ = "clock", "jobs", "listed", "rows_ever", "waiting"

    def __init__(self) -> None:
        self.clock = 0.0
        self.jobs: list[tuple[int, int, Job]] = []
        """A heap, in which ended jobs stay until they outnumber the living."""
        self.waiting = self.rows_ever = 0
        self.listed = False


class Job:
    """`options` are a pool's, but for `network`, `version` and `timeout`. `done(outcome)` is called exactly once."""

    __slots__ = (
        "arrived",
        "copies",
        "deadline",
        "done",
        "ended",
        "entered",
        "flow",
        "inputs",
        "model",
        "options",
        "pieces",
        "results",
        "rows",
    )

    def __init__(
        self,
        flow: Flow,
        model: Model,
        inputs: dict[str, Array],
        rows: int,
        options: dict[str, Any],
        done: Callable[[Result | Error], object],
    ) -> None:
        self.flow, self.model, self.done = flow, model, done
        self.inputs, self.rows, self.options = inputs, rows, options
        self.arrived, self.deadline = 0.0, math.inf
        self.ended = False
        self.entered: int | None = 0
        """Rows given to the pool. None once there are no more to give."""
        self.copies = 1
        """Rows in the pool for each of its own."""
        self.pieces: dict[int, Request] = {}
        self.results: dict[int, Result] = {}
        """Both are by each piece's first row."""
        if "symmetry" in options or "key" in options:
            self._settle_options()

    def _settle_options(self) -> None:
        """Make them independent of where the request is cut."""
        options, rows = self.options, self.rows
        if "key" in options and len(options["key"]) != rows:
            raise bad_keys(rows)
        if "symmetry" in options:
            seed = options.pop("seed", None)
            rng = np.random.default_rng() if seed is None else seeded(seed)
            transform = SymmetryTransform(self.model.network, options["symmetry"], rows, False, rng)
            self.copies = transform.copies
            if seed is not None and options["symmetry"] == "random":
                options["symmetry"] = transform.transforms


class FairQueue:
    def __init__(self, catalog: Catalog) -> None:
        self.backlog = 0
        """Rows that wait."""
        self._deadlines = Deadlines[Job](self.end)
        self.observe: Callable[[Job, Result | Error], None] | None = None
        self._poolful = catalog.max_rows
        self._room = Alarm()
        self._catalog = catalog
        self._now = trio.lowlevel.current_clock().current_time
        self._flows: list[tuple[float, int, Flow]] = []
        self._serial = itertools.count()
        self._clock = 0.0
        self._pieces = 0
        self._load = 0.0
        """What is in the pool, where 1 keeps it busy."""
        self._stay = 0.0
        """How long a piece has lately been in the pool."""

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._deadlines.enforce)
            while True:
                await self._room.wait()
                self.pump()

    def add(self, job: Job, timeout: float | None) -> None:
        """It starts at the next `pump`."""
        flow = job.flow
        self._catalog.hold(job.model)
        job.arrived = self._now()
        if timeout is not None:
            job.deadline = job.arrived + timeout
            self._deadlines.add(job)
        if len(flow.jobs) > 2 * flow.waiting + 16:
            flow.jobs = sorted(entry for entry in flow.jobs if not entry[2].ended)
        # As in the pool, each step of priority passes one poolful of earlier rows. But it stops here: in the pool, it
        # would pass other connections' rows too.
        rank = flow.rows_ever - job.options.pop("priority", 0) * self._poolful
        heapq.heappush(flow.jobs, (rank, next(self._serial), job))
        flow.rows_ever += job.rows
        flow.waiting += 1
        self.backlog += job.rows
        if not flow.listed:
            flow.listed, flow.clock = True, max(flow.clock, self._clock - _CREDIT_SECONDS)
            heapq.heappush(self._flows, (flow.clock, next(self._serial), flow))

    def waiting_for(self, name: str) -> list[Job]:
        return [job for _, _, flow in self._flows for _, _, job in flow.jobs if job.model.name == name]

    def pump(self) -> None:
        flows = self._flows
        while flows and self._load < 1:
            flow = flows[0][2]
            if not flow.waiting:
                heapq.heappop(flows)
                flow.listed = False
                flow.jobs.clear()
            elif (job := flow.jobs[0][2]).entered is None:
                heapq.heappop(flow.jobs)
            elif job.deadline < math.inf and self._is_hopeless(job):
                self.end(job, DeadlineExceeded("the server is too busy to answer in the time left"))
            else:
                pace = self._catalog.pace(job.model)
                if (rows := self._enter(job, job.entered, pace)) is None:
                    return
                self._clock = max(self._clock, flow.clock)
                flow.clock += rows * pace.row_seconds
                heapq.heapreplace(flows, (flow.clock, next(self._serial), flow))

    def _is_hopeless(self, job: Job) -> bool:
        """Under overload, every request would otherwise reach the pool just in time to expire there."""
        now = self._now()
        left = job.deadline - now
        return left < _MARGIN * self._stay and left < 4 * (now - job.arrived) and self.backlog > job.rows

    def _enter(self, job: Job, first: int, pace: Pace) -> int | None:
        """Give the pool the job's next piece. Returns the rows that this makes there, or None if it has no room."""
        model, inputs, options = job.model, job.inputs, job.options
        rows = min(job.rows - first, pace.piece // job.copies or 1)
        if rows < job.rows:
            piece = slice(first, first + rows)
            inputs, options = {name: x[piece] for name, x in inputs.items()}, options_for(piece, job.rows, options)
        load = rows * job.copies / pace.depth
        try:
            # An empty pool takes any piece: all the symmetries of even one position may be more than it holds.
            request = job.pieces[first] = self._catalog.enter(model, inputs, options, wait=not self._pieces)
        except PoolFull:
            return None
        except Error as error:
            self.end(job, _placed(error, first))
            return 0
        self._pieces += 1
        self._load += load
        self.backlog -= rows
        job.entered = first + rows
        if job.entered == job.rows:
            self._stop_waiting(job)
        if request.ended:
            self._landed(job, first, load, request)
        else:
            request.on_end = functools.partial(self._landed, job, first, load)
        return rows * job.copies

    def _stop_waiting(self, job: Job) -> None:
        if job.entered is not None:
            self.backlog -= job.rows - job.entered
            job.flow.waiting -= 1
            job.entered, job.inputs = None, {}

    def _landed(self, job: Job, first: int, load: float, request: Request) -> None:
        """The pool calls this from the middle of its own work, so it is not refilled from here."""
        self._pieces -= 1
        self._load = self._load - load if self._pieces else 0.0
        if self._flows:
            self._room.ring()
        outcome, request.outcome = request.outcome, None
        if job.ended:
            return
        del job.pieces[first]
        if not isinstance(outcome, Result):
            self.end(job, _placed(cast(Error, outcome), first))
            return
        self._stay += _LEARNING_RATE * (self._now() - request.arrived - self._stay)
        if request.rows == job.rows * job.copies:
            self.end(job, outcome)
            return
        job.results[first] = outcome
        if job.entered is None and not job.pieces:
            self.end(job, joined([job.results[row] for row in sorted(job.results)]))

    def end(self, job: Job, outcome: Result | Error) -> None:
        if job.ended:
            return
        job.ended = True
        self._stop_waiting(job)
        while job.pieces:
            self._catalog.cancel(job.pieces.popitem()[1])
        job.results.clear()
        self._catalog.release(job.model)
        if self.observe is not None:
            self.observe(job, outcome)
        job.done(outcome)


def _placed(error: Error, first: int) -> Error:
    return RequestError(f"{error}, counting from position {first}") if first and type(error) is RequestError else error
