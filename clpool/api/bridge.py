"""Lets any thread call into a pool or a client that runs on a trio thread of its own."""

import contextlib
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, cast

import trio

from clpool.errors import PoolClosed
from clpool.ipc import system
from clpool.log import log

FORKED = (
    "this pool belongs to the process that opened it, and cannot be used after a fork. To share one between processes,"
    " run `clpool serve` and use the socket client: clpool.BlockingClient or clpool.connect"
)
UNANSWERED = "the pool closed before answering"

T = TypeVar("T")


class _Call:
    """One thread's wait for a coroutine on the pool's thread."""

    __slots__ = "error", "function", "returned", "scope", "value"

    def __init__(self, function: Callable[[], Awaitable[Any]]) -> None:
        self.function = function
        self.value: Any = None
        self.error: BaseException | None = PoolClosed(UNANSWERED)
        self.scope = trio.CancelScope()
        self.returned = threading.Lock()
        self.returned.acquire()


class Bridge:
    """The thread enters `opening`, and stays in it until `close`. Its last act is to call `ended`."""

    def __init__(self, opening: AbstractAsyncContextManager[Any], ended: Callable[[], object]) -> None:
        self.opened: Future[Any] = Future()
        """What `opening` gives, or raises."""
        self.closed = False
        self.nursery: trio.Nursery
        self.thread = threading.Thread(target=self._run, args=(opening, ended), name="clpool", daemon=True)
        self._pid = system.pid
        self._lock = threading.Lock()
        self._inbox: list[_Call] = []
        self._scope = trio.CancelScope()
        self._stop = trio.Event()
        self._token: trio.lowlevel.TrioToken | None = None
        self.thread.start()

    @property
    def forked(self) -> bool:
        return system.pid != self._pid

    def call_sync(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        return self.call(call)

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        if system.pid != self._pid:
            raise PoolClosed(FORKED)
        call = _Call(function)
        try:
            with self._lock:
                if self.closed:
                    raise PoolClosed("the pool is closed")
                self._inbox.append(call)
                first = len(self._inbox) == 1
            if first:  # one wake-up serves all the threads that call before the loop gets to it
                self.soon(self._take_calls)
            call.returned.acquire()
        except BaseException:  # Ctrl-C, at any of those points
            self.soon(call.scope.cancel)
            self.soon(self._take_calls)
            raise
        if call.error is not None:
            raise call.error
        return cast(T, call.value)

    def soon(self, function: Callable[[], object]) -> None:
        if self._token is not None and system.pid == self._pid:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(function)

    def _take_calls(self) -> None:
        with self._lock:
            calls, self._inbox = self._inbox, []
        for call in calls:
            self.nursery.start_soon(self._answer, call)

    async def _answer(self, call: _Call) -> None:
        try:
            with call.scope:
                call.value, call.error = await call.function(), None
        except Exception as error:
            call.error = error
        finally:
            call.returned.release()

    def _run(self, opening: AbstractAsyncContextManager[Any], ended: Callable[[], object]) -> None:
        try:
            trio.run(self._serve, opening)
        except BaseException as error:
            if self.opened.done():
                log().exception("pool_failed")
            else:
                self.opened.set_exception(error)
        finally:
            ended()

    async def _serve(self, opening: AbstractAsyncContextManager[Any]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        failure = None
        async with trio.open_nursery() as self.nursery:
            try:
                with self._scope:
                    if not self.closed:
                        async with opening as pool:
                            self.opened.set_result(pool)
                            await self._stop.wait()
                            await trio.lowlevel.checkpoint()  # calls made before the close enter the pool first
            except Exception as error:
                failure = error
            finally:
                with self._lock:
                    self.closed = True
                self._take_calls()
            await trio.lowlevel.checkpoint()  # callers woken by the close take their results
            self.nursery.cancel_scope.cancel()
        if failure is not None:
            raise failure

    def close(self, abandon: bool) -> None:
        """Leave the block, normally or as if cancelled, and wait for the thread."""
        with self._lock:
            self.closed = True
        self.soon(self._scope.cancel if abandon else self._stop.set)
        try:
            self.thread.join()
        except BaseException:  # Ctrl-C, while waiting for the last requests
            self.soon(self._scope.cancel)
            raise
