"""Sees every request end exactly once. A pool's dispatcher and a client's session are both built on it."""

import math
from collections.abc import Callable
from typing import Generic

import trio

from clpool.api.admission import Admission
from clpool.api.callbacks import Callbacks
from clpool.api.deadlines import Deadlines
from clpool.api.request import M, Request
from clpool.api.result import Result
from clpool.errors import DeadlineExceeded, Error, PoolClosed


class Lifecycle(Generic[M]):
    """It runs on trio's thread. `what` is "pool" or "client", for messages."""

    admission: Admission[M]

    def __init__(self, nursery: trio.Nursery, what: str) -> None:
        self.clock: Callable[[], float] = trio.lowlevel.current_clock().current_time
        self.requests: dict[Request[M], None] = {}
        """All that have not ended, oldest first."""
        self.refusal: Error | None = None
        """What new requests get, while none can be served."""
        self.closing = False
        self.unanswered = PoolClosed(f"the {what} closed before answering")
        self.callbacks = Callbacks(nursery, self._check_quiet)
        self.nursery = nursery
        self._closed = PoolClosed(f"the {what} is closed")
        self._deadlines = Deadlines[M]()
        self._timer = trio.CancelScope()
        self._quiet = trio.lowlevel.ParkingLot()
        nursery.start_soon(self._enforce_deadlines)

    def track(self, request: Request[M]) -> None:
        """From here on the request is sure to end."""
        self.requests[request] = None
        if request.deadline < math.inf:
            self._deadlines.add(request)
            if request.deadline < self._timer.deadline:
                self._timer.deadline = request.deadline

    def end(self, request: Request[M], outcome: Result | Error) -> None:
        """End a request at whatever stage it is, unless it has ended."""
        if not request.ended:
            request.ended = True
            self._withdraw(request, outcome)
            self.deliver(request, outcome)

    def _withdraw(self, request: Request[M], outcome: Result | Error) -> None:
        """Take a request that has just ended out of wherever it waits."""
        self.admission.withdraw(request)

    def deliver(self, request: Request[M], outcome: Result | Error) -> None:
        """Tell whoever waits for a request that has ended and holds no room."""
        if request.order is not None and isinstance(outcome, Result):
            request.put_in_order(outcome)
        request.outcome = outcome
        request.data = []
        del self.requests[request]
        if (task := request.task) is not None:
            request.task = None
            trio.lowlevel.reschedule(task)
        if request.on_admission is not None:
            request.notify_admitted()
        if (on_release := request.on_release) is not None:
            request.on_release = None
            on_release()
        if (on_end := request.on_end) is not None:
            request.on_end = None
            on_end(request)
        if not self.requests:
            self._check_quiet()

    def fail_all(self, error: Error) -> None:
        for request in [*reversed(self.admission.waiting), *self.requests]:  # in this order, none gets room
            self.end(request, error)

    def refuse_more(self) -> None:
        self.closing, self.refusal = True, self._closed

    def close(self) -> None:
        """End what is left."""
        self.refuse_more()
        self.fail_all(self.unanswered)
        self.callbacks.close()

    async def join(self) -> None:
        self.callbacks.check_outside()
        if self.requests or self.callbacks.unfinished:
            await self._quiet.park()
        await trio.lowlevel.checkpoint()  # tasks woken with their results run first

    def _check_quiet(self) -> None:
        if self._quiet and not self.requests and not self.callbacks.unfinished:
            self._quiet.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def _enforce_deadlines(self) -> None:
        while True:
            with trio.CancelScope(deadline=self._deadlines.earliest()) as self._timer:
                await trio.sleep_forever()
            now = self.clock()
            for request in self._deadlines.pop_expired(now):
                self.end(request, DeadlineExceeded(f"no result after {now - request.arrived:.3g} s"))
