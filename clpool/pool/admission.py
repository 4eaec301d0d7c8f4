"""Decides which requests get room, and in what order. No I/O.

Rows that have been admitted and not yet answered are outstanding, and never pass the limits. The session of the callers
in this process keeps them within those, so their requests do not wait here. A server's connections are admitted by
start-time fair queueing: of the flows that wait, the one that has had the least device time goes next, and priorities
order the requests within a flow. Each admitted chunk gets a rank, by which the scheduler keeps that order.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Generic

from clpool.pool.request import Flow, M, Request

_CREDIT_SECONDS = 0.05  # of device time, which a flow may make up after a pause between its requests
_DRIFT = 0.1  # virtual time moves by this much of any work, or a stream of new connections could hold it still
_LEARNING_RATE = 0.1
_MARGIN = 1.5  # times the usual time in the pool, which a request that has waited must have left
_TRANSIT = 0.5  # the part of a timeout that is kept for the way to and from the client, under overload


class Admission(Generic[M]):
    """`start(request, first, rows, rank)` is given each admitted chunk. A lower rank should run sooner."""

    def __init__(
        self,
        max_rows: int,
        max_bytes: int,
        start: Callable[[Request[M], int, int, float], object],
        clock: Callable[[], float],
    ) -> None:
        self.max_rows = max_rows
        self.max_bytes = max_bytes
        self.rows = self.bytes = 0
        """What is outstanding."""
        self.waiting: dict[Request[M], Flow] = {}
        """The requests not yet wholly admitted, in the order of their arrival."""
        self.backlog = 0
        """Their rows that have no room yet."""
        self.shed: list[Request[M]] = []
        """Requests that would have expired in the pool. The owner ends them and empties the list."""
        self.short_of_memory: Callable[[], bool] = lambda: False
        """Whether a server's waiting requests are close to filling its memory."""
        self._start = start
        self._clock = clock
        self._local_rows = 0
        self._flows: list[tuple[float, int, Flow]] = []
        self._serial = itertools.count()
        self._virtual_time = 0.0
        self._residence = 0.0

    def submit(self, request: Request[M]) -> None:
        """The request is admitted at once, or joins `waiting`."""
        rows, flow = request.rows, request.flow
        if flow is None:
            # Each priority level lets a request jump ahead of at most `max_rows` rows, so nothing starves.
            self._admit(request, rows, self._local_rows - request.priority * self.max_rows)
            self._local_rows += rows
            return
        if not flow.listed:
            flow.clock = max(flow.clock, self._virtual_time - _CREDIT_SECONDS)
        if not self.waiting and self._allowance(request, flow) == rows:
            self._admit_turn(request, flow, rows, request.arrived)
            return
        if self.is_too_far_back(flow, request.model, request.priority, request.deadline - request.arrived):
            self.shed.append(request)
            return
        if len(flow.heap) > 2 * flow.waiting + 16:
            flow.heap = sorted(entry for entry in flow.heap if entry[2] in self.waiting)
        heapq.heappush(flow.heap, (flow.rows_ever - request.priority * self.max_rows, next(self._serial), request))
        flow.rows_ever += rows
        flow.waiting += 1
        flow.backlog += rows
        self.waiting[request] = flow
        self.backlog += rows
        if not flow.listed:
            flow.listed = True
            heapq.heappush(self._flows, (flow.clock, next(self._serial), flow))
        self._admit_waiting()

    def answer(self, request: Request[M], rows: int) -> None:
        """So many rows of a request give their room back."""
        self.release(request.model, rows, rows * request.row_bytes, -request.hold(-rows))

    def withdraw(self, request: Request[M]) -> None:
        """The request has ended, at whatever stage."""
        if request in self.waiting:
            self._stop_waiting(request)
        if request.held and request.admitted_at is not None and request.deadline <= (now := self._clock()):
            # Or a device that slows down would only ever run too late.
            self.observe_residence(now - request.admitted_at)
        self.answer(request, request.held)

    def release(self, model: M, rows: int, size: int, callers: int) -> None:
        """Give back the room of any number of requests for one network, whose `held` has been lowered."""
        model.rows -= rows
        model.bytes -= size
        model.callers -= callers
        self.rows -= rows
        self.bytes -= size
        if self.waiting:
            self._admit_waiting()

    def observe_residence(self, seconds: float) -> None:
        """A request was answered, or expired, so long after its admission."""
        self._residence += _LEARNING_RATE * (seconds - self._residence)

    def _allowance(self, request: Request[M], flow: Flow) -> float:
        """How many more of its rows may be admitted now."""
        model = request.model
        # A flow that has had less than its share passes the target, so it never waits for another's backlog.
        if model.rows >= model.target.rows * (2 if flow.clock < self._virtual_time else 1):
            return 0
        # An empty pool takes one row, however large, or it could never be answered.
        by_bytes = max((self.max_bytes - self.bytes) // request.row_bytes, not self.rows)
        return min(request.rows - request.admitted, self.max_rows - self.rows, by_bytes, model.target.chunk)

    def _admit_waiting(self) -> None:
        flows = self._flows
        while flows:
            flow = flows[0][2]
            if not flow.waiting:
                heapq.heappop(flows)
                flow.listed = False
                flow.heap.clear()
            elif (request := flow.heap[0][2]) not in self.waiting:
                heapq.heappop(flow.heap)
            elif flows[0][0] < flow.clock and not (request.admitted and self._is_overloaded(request)):
                # The next flow's turn, unless taking turns by the chunk would let every request expire half done.
                heapq.heapreplace(flows, (flow.clock, next(self._serial), flow))
            elif (rows := int(self._allowance(request, flow))) <= 0:
                break
            elif self._would_expire(request):
                self._stop_waiting(request)
                self.shed.append(request)
            else:
                self.backlog -= rows
                flow.backlog -= rows
                self._admit_turn(request, flow, rows, self._clock())
                if request.admitted == request.rows:
                    self._stop_waiting(request)

    def _is_overloaded(self, request: Request[M]) -> bool:
        """Whether more work waits in a server than could be done within this request's whole timeout."""
        return self.backlog * request.model.target.row_seconds > request.deadline - request.arrived

    def is_too_far_back(self, flow: Flow, model: M, priority: int, timeout: float) -> bool:
        """Whether a flow, at a fair share, needs all of a new request's timeout for the rows ahead of it.

        Keeping such requests would fill the server, which then stops reading. Later ones would use up their timeouts
        unseen in their sockets, and the devices would work for callers that have given up.
        """
        if not flow.waiting or self.backlog * model.target.row_seconds <= timeout:
            return False
        rows_ahead = min(flow.backlog, flow.rows_ever - priority * self.max_rows - flow.heap[0][0])
        return rows_ahead * len(self._flows) * model.target.row_seconds > timeout and self.short_of_memory()

    def _would_expire(self, request: Request[M]) -> bool:
        """Under overload, every request would otherwise be admitted just in time to expire."""
        if request.deadline == math.inf or self.backlog <= request.rows:
            return False
        now, needed = self._clock(), _MARGIN * self._residence
        if not request.admitted and self._is_overloaded(request):
            # The server cannot see a result reach its client too late. With work to spare, a wide margin costs nothing.
            needed += request.rows * request.model.target.row_seconds + _TRANSIT * (request.deadline - request.arrived)
        return request.deadline - now < min(needed, 4 * (now - request.arrived))

    def _stop_waiting(self, request: Request[M]) -> None:
        flow, rows = self.waiting.pop(request), request.rows - request.admitted
        self.backlog -= rows
        flow.backlog -= rows
        flow.waiting -= 1

    def _admit_turn(self, request: Request[M], flow: Flow, rows: int, now: float) -> None:
        rank, seconds = flow.clock, rows * request.model.target.row_seconds
        flow.clock += seconds
        self._virtual_time = max(rank, self._virtual_time + _DRIFT * seconds)
        request.admitted_at = now
        self._admit(request, rows, rank)

    def _admit(self, request: Request[M], rows: int, rank: float) -> None:
        model, size = request.model, rows * request.row_bytes
        self.rows += rows
        self.bytes += size
        model.rows += rows
        model.bytes += size
        model.callers += request.hold(rows)
        first = request.admitted
        request.admitted += rows
        self._start(request, first, rows, rank)
