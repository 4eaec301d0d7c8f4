"""How asyncio's tasks wait. The session runs on a trio thread, and its results come back to their loop."""

import asyncio
import contextlib
import functools
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import trio

from clpool.api.bridge import Bridge, Errand, Opening
from clpool.api.callbacks import JOIN_IN_CALLBACK, Callback
from clpool.api.evaluator import Evaluator, TrioWaiter, Waiter
from clpool.api.options import RequestOptions
from clpool.api.record import Outcome, Submission
from clpool.api.result import Result, cancellation, unwrap
from clpool.api.ticket import Ticket
from clpool.errors import PoolClosed
from clpool.log import log
from clpool.network.arrays import Inputs

T = TypeVar("T")
E = TypeVar("E", bound=Evaluator)


@contextlib.asynccontextmanager
async def open_in_any_loop(opening: Opening, kind: type[E]) -> AsyncIterator[E]:
    """Open a pool or a client under whichever event loop is running. `opening` is for trio."""
    if trio.lowlevel.in_trio_task():
        async with opening as session:
            yield kind(session, TrioWaiter(session))
        return
    bridge = Bridge(opening)
    waiter, abandon = AsyncioWaiter(bridge), True
    try:
        yield kind(await asyncio.wrap_future(bridge.opened), waiter)
        abandon = False
    finally:
        await waiter.close(abandon)


class AsyncioTicket(Ticket):
    """`recall` ends its request on trio's thread, and returns whether that was still to do."""

    __slots__ = "_done", "recall"

    def __init__(self) -> None:
        super().__init__(None)
        self.recall: Callable[[], bool]
        self._done = asyncio.Event()

    def cancel(self) -> bool:
        with contextlib.suppress(PoolClosed):
            if not self.done() and self.recall():
                self._cancelled = True
                self._end(cancellation())
                return True
        return False

    async def result(self) -> Result:
        await self._done.wait()
        return unwrap(self._outcome)

    def _end(self, outcome: Outcome) -> None:
        super()._end(outcome)
        self._done.set()


class AsyncioWaiter(Waiter):
    """`submit_nowait` and a ticket's `cancel` block the loop for the moment that trio's thread takes."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[Callable[[], object]] = deque()
        self._notified = False
        self._issued = 0
        self._callbacks: set[asyncio.Task[None]] = set()

    async def forward(self, inputs: Inputs, options: RequestOptions) -> Result:
        result: Result = await self._wait(self._bridge.forward, inputs, options)
        return result

    async def submit(self, inputs: Inputs, callback: Callback | None, options: RequestOptions) -> Ticket:
        ticket = AsyncioTicket()
        await self._wait(self._bridge.submit, inputs, options, True, functools.partial(self._follow, ticket))
        return self._issue(ticket, callback)

    def submit_nowait(self, inputs: Inputs, callback: Callback | None, options: RequestOptions) -> Ticket:
        ticket = AsyncioTicket()
        self._bridge.wait(self._bridge.submit, inputs, options, False, functools.partial(self._follow, ticket))
        return self._issue(ticket, callback)

    async def join(self) -> None:
        if asyncio.current_task() in self._callbacks:
            raise RuntimeError(JOIN_IN_CALLBACK)
        while True:
            issued = self._issued
            if not self._bridge.closed:
                await self.run(self._bridge.session.join)
            if self._callbacks:
                await asyncio.wait(self._callbacks)
            elif issued == self._issued:
                return

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        value: T = await self._wait(self._bridge.call, function)
        return value

    def soon(self, function: Callable[[], object]) -> None:
        self._bridge.soon(function)

    def _follow(self, ticket: AsyncioTicket, submission: Submission[Any]) -> None:
        """On trio's thread."""
        bridge = self._bridge
        ticket.recall = lambda: bridge.wait(bridge.call, lambda: bridge.session.cancel(submission))
        submission.when_ended(lambda outcome: self._send_to_loop(functools.partial(ticket._end, outcome)))

    def _issue(self, ticket: AsyncioTicket, callback: Callback | None) -> Ticket:
        self._issued += 1
        if callback is not None:
            self._callbacks.add(task := self._loop.create_task(_call_back(callback, ticket)))
            task.add_done_callback(self._callbacks.discard)
        return ticket

    async def _wait(self, begin: Callable[..., object], *arguments: object) -> Any:
        returned = asyncio.Event()
        errand = Errand(functools.partial(self._send_to_loop, returned.set))
        self._bridge.post(errand, begin, *arguments)
        try:
            await returned.wait()
        except asyncio.CancelledError:
            self._bridge.cancel(errand)
            await _uninterrupted(returned.wait)  # until then the call may still read its inputs, or take effect
            raise
        return errand.unwrap()

    def _send_to_loop(self, function: Callable[[], object]) -> None:
        """From trio's thread. One wake-up of the loop serves a whole batch."""
        self._inbox.append(function)
        if not self._notified:
            self._notified = True
            with contextlib.suppress(RuntimeError):  # the loop has been closed, with nobody left to tell
                self._loop.call_soon_threadsafe(self._empty_inbox)

    def _empty_inbox(self) -> None:
        self._notified = False
        while self._inbox:
            self._inbox.popleft()()

    async def close(self, abandon: bool) -> None:
        ended = asyncio.Event()
        self._bridge.ended.add_done_callback(lambda _: self._send_to_loop(ended.set))
        try:
            if not abandon:
                self._bridge.stop()
                await ended.wait()
                await self.join()
        finally:
            self._bridge.stop(abandon=True)
            await _uninterrupted(ended.wait)
            self._bridge.thread.join()
            await asyncio.sleep(0)  # the callbacks of the requests that were ended start, and async ones are cut short
            for task in self._callbacks:
                task.cancel()


async def _call_back(callback: Callback, ticket: AsyncioTicket) -> None:
    await ticket._done.wait()
    try:
        if inspect.isawaitable(returned := callback(ticket)):
            await returned
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise
    except BaseException:
        log().exception("callback_failed", callback=repr(callback))


async def _uninterrupted(wait: Callable[[], Awaitable[object]]) -> None:
    """For short waits in clean-up code, on the way out of a cancellation."""
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await wait()
            return
