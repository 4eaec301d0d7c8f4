"""The interface under asyncio. The pool or client runs on a trio thread, and its results come back to the loop."""

import asyncio
import contextlib
import functools
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar, Unpack, cast

import trio

from clpool.api.bridge import Bridge, Call, Opening
from clpool.api.callbacks import JOIN_IN_CALLBACK, Callback
from clpool.api.evaluator import Evaluator
from clpool.api.options import RequestOptions, bad_callback
from clpool.api.result import Result, unwrap
from clpool.api.sources import AddOptions, Names, Source, Weights
from clpool.api.statistics import Statistics
from clpool.api.ticket import Ticket
from clpool.errors import PoolClosed
from clpool.log import log
from clpool.network.arrays import Inputs

T = TypeVar("T")


class AsyncioTicket(Ticket):
    """It mirrors a ticket on trio's thread."""

    __slots__ = "_bridge", "_done", "original"

    def __init__(self, bridge: Bridge) -> None:
        super().__init__(tuple, 0)
        self.original: Ticket
        self._bridge = bridge
        self._done = asyncio.Event()

    def cancel(self) -> bool:
        with contextlib.suppress(PoolClosed):
            if not self.done() and self._bridge.call(lambda _: self.original.cancel()):
                self._cancelled = True
                self._end(self.original._outcome)
                return True
        return False

    async def result(self) -> Result:
        await self._done.wait()
        return unwrap(self._outcome)

    def _end(self, outcome: Any) -> None:
        super()._end(outcome)
        self._done.set()


class AsyncioEvaluator:
    """It has the methods of Pool. Those without `await` block the loop for the moment that trio's thread takes."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[Callable[[], object]] = deque()
        self._notified = False
        self._issued = 0
        self._callbacks: set[asyncio.Task[None]] = set()

    @property
    def networks(self) -> Mapping[str, Any]:
        return self._bridge.call(lambda pool: pool.networks)

    @property
    def outstanding(self) -> int:
        return self._bridge.pool.outstanding

    @property
    def max_outstanding(self) -> int:
        return self._bridge.pool.max_outstanding

    def can_issue(self, rows: int = 1) -> bool:
        return not self._bridge.closed and self._bridge.call(lambda pool: pool.can_issue(rows))

    async def forward(self, inputs: Inputs, **options: Unpack[RequestOptions]) -> Result:
        call, returned = self._new_call()
        call.inputs, call.options = inputs, options
        return cast(Result, await self._wait(call, returned))

    async def submit(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        ticket = self._new_ticket(callback)
        call, returned = self._new_call()
        call.function = lambda pool: pool.submit(inputs, functools.partial(self._ended, ticket), **options)
        try:
            original = await self._wait(call, returned)
        except asyncio.CancelledError:
            if isinstance(call.value, Ticket):  # the cancellation crossed with the admission
                self._bridge.soon(call.value.cancel)
            raise
        return self._issue(ticket, original, callback)

    def submit_nowait(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        ticket = self._new_ticket(callback)
        ended = functools.partial(self._ended, ticket)
        return self._issue(
            ticket, self._bridge.call(lambda pool: pool.submit_nowait(inputs, ended, **options)), callback
        )

    async def join(self) -> None:
        if asyncio.current_task() in self._callbacks:
            raise RuntimeError(JOIN_IN_CALLBACK)
        while True:
            issued = self._issued
            if not self._bridge.closed:
                await self._call(lambda pool: pool.join())
            if self._callbacks:
                await asyncio.wait(self._callbacks)
            elif issued == self._issued:
                return

    async def wait_ready(self) -> None:
        await self._call(lambda pool: pool.wait_ready())

    async def swap(self, source: Source | Weights, network: Names = None) -> int:
        return await self._call(lambda pool: pool.swap(source, network))

    async def add(self, name: str, source: Source | Weights, **options: Unpack[AddOptions]) -> int:
        return await self._call(lambda pool: pool.add(name, source, **options))

    async def remove(self, name: str) -> None:
        await self._call(lambda pool: pool.remove(name))

    async def clear_cache(self) -> None:
        await self._call(lambda pool: pool.clear_cache())

    @asynccontextmanager
    async def pin(self, network: str | None = None) -> AsyncIterator[int]:
        release = trio.Event()
        try:
            yield await self._call(self._bridge.pin(network, release))
        finally:
            self._bridge.soon(release.set)

    def statistics(self) -> Statistics:
        return self._bridge.statistics()

    def _new_ticket(self, callback: Callback | None) -> AsyncioTicket:
        if callback is not None and not callable(callback):
            raise bad_callback(callback)
        return AsyncioTicket(self._bridge)

    def _ended(self, ticket: AsyncioTicket, original: Ticket) -> None:
        self._send_to_loop(functools.partial(ticket._end, original._outcome))

    def _issue(self, ticket: AsyncioTicket, original: Ticket, callback: Callback | None) -> Ticket:
        ticket.original = original
        self._issued += 1
        if callback is not None:
            self._callbacks.add(task := self._loop.create_task(_call_back(callback, ticket)))
            task.add_done_callback(self._callbacks.discard)
        return ticket

    async def _call(self, function: Callable[[Evaluator[Any]], Awaitable[T]]) -> T:
        call, returned = self._new_call()
        call.function = function
        return cast(T, await self._wait(call, returned))

    def _new_call(self) -> tuple[Call, asyncio.Event]:
        returned = asyncio.Event()
        return Call(functools.partial(self._send_to_loop, returned.set)), returned

    async def _wait(self, call: Call, returned: asyncio.Event) -> Any:
        self._bridge.post(call)
        try:
            await returned.wait()
        except asyncio.CancelledError:
            self._bridge.cancel(call)
            await _uninterrupted(returned.wait)  # until then the call may still read its inputs, or take effect
            raise
        return call.unwrap()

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

    async def _close(self, abandon: bool) -> None:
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


@asynccontextmanager
async def open_under_asyncio(opening: Opening) -> AsyncIterator[AsyncioEvaluator]:
    bridge = Bridge(opening)
    pool, abandon = AsyncioEvaluator(bridge), True
    try:
        await asyncio.wrap_future(bridge.opened)
        yield pool
        abandon = False
    finally:
        await pool._close(abandon)
