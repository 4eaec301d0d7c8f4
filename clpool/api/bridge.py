"""Lets other threads call into a pool or a client that runs on a trio thread of its own."""

import contextlib
import math
import threading
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, cast

import trio

from clpool.api.evaluator import Evaluator
from clpool.api.futures import InterruptibleFuture
from clpool.api.options import RequestOptions
from clpool.api.request import Request
from clpool.api.result import Result, cancellation
from clpool.api.statistics import Statistics
from clpool.errors import PoolClosed, os_errors_as
from clpool.ipc import signals, system
from clpool.log import log
from clpool.network.arrays import Inputs

T = TypeVar("T")
Opening = AbstractAsyncContextManager[Evaluator[Any]]

_LONE_CALLS = 3  # so many `forward`s in a row with nothing else going on, and the next takes the direct path


class Call:
    """Something to do on trio's thread, which then sets `value` or `error` and calls `wake()`, once.

    It is `function(pool)`, which may return an awaitable; or, without one, a `forward` of `inputs`.
    """

    function: Callable[[Evaluator[Any]], Any] | None = None
    inputs: Inputs
    options: RequestOptions
    request: Request[Any] | None = None
    scope: trio.CancelScope | None = None
    cancelled = False
    value: Any = None
    error: BaseException | None = None

    def __init__(self, wake: Callable[[], object]) -> None:
        self.wake = wake

    def ended(self, request: Request[Any]) -> None:
        outcome, self.request = request.take_outcome(), None
        if isinstance(outcome, Result):
            self.value = outcome
        else:
            self.error = type(outcome)(*outcome.args)  # one error may end many requests
        self.wake()

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Bridge(trio.abc.Instrument):
    """The thread enters `opening`, and stays in it until `stop`.

    It holds a lock except while it is parked, waiting for I/O. A lone caller takes that lock for the direct path.
    """

    def __init__(self, opening: Opening) -> None:
        self.opened: Future[Evaluator[Any]] = InterruptibleFuture()
        """What `opening` gives, or raises."""
        self.ended: Future[None] = Future()
        self.closed = False
        self.pid = system.pid
        self.thread = threading.Thread(target=self._run, args=(opening,), name="clpool", daemon=True)
        self.pool: Evaluator[Any]
        self._nursery: trio.Nursery
        self._inbox: deque[Call] = deque()
        self._notified = False
        self._running = threading.RLock()
        self._waking = False
        self._lone_calls = 0
        self._direct_call: Call | None = None
        self._scope = trio.CancelScope()
        self._stop = trio.Event()
        self._token: trio.lowlevel.TrioToken | None = None
        for future in (self.opened, self.ended):
            future.set_running_or_notify_cancel()  # so that a waiter cannot cancel it
        self.thread.start()

    def run(self, function: Callable[[Evaluator[Any]], Awaitable[T]]) -> T:
        """As `call`, for an async function."""
        return cast(T, self.call(function))

    def call(self, function: Callable[[Evaluator[Any]], T]) -> T:
        """Blocks until it has run."""
        (returned := threading.Lock()).acquire()
        call = Call(returned.release)
        call.function = function
        try:
            self.post(call, signals.on_main_thread())
            signals.acquire(returned)
        except BaseException:  # Ctrl-C, at any point of those
            self.cancel(call)
            raise
        return cast(T, call.unwrap())

    def forward(self, inputs: Inputs, options: RequestOptions) -> Result:
        (returned := threading.Lock()).acquire()
        call = Call(returned.release)
        call.inputs, call.options = inputs, options
        try:
            if self._lone_calls < _LONE_CALLS or not self._try_directly(call):
                self.post(call, signals.on_main_thread())
            elif call.value is not None:
                return cast(Result, call.value)
            signals.acquire(returned)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # Ctrl-C may have come just after it was taken
                self._running.release()
            self.cancel(call)
            raise
        return cast(Result, call.unwrap())

    def _try_directly(self, call: Call) -> bool:
        """Whether the call has been taken. Then it has its `value`, or trio's thread is about to adopt it."""
        if signals.may_interrupt():  # a handler that called the pool would wait for ever for the lock taken here
            return False
        if self._waking or self.closed or self.pid != system.pid or not self._running.acquire(blocking=False):
            return False
        pool, taken = self.pool, False
        if self._direct_call is None and not pool._lifecycle.requests and pool._lifecycle.refusal is None:
            request = call.request = pool._prepare(call.inputs, call.options)
            if taken := request.deadline == math.inf and pool._direct.accepts(request):
                self._direct_call = call
                if (result := pool._direct.run(request)) is None:
                    self.soon(tuple)
                else:
                    self._direct_call, call.request, call.value = None, None, request.put_in_order(result)
        self._running.release()
        return taken

    def before_io_wait(self, timeout: float) -> None:
        if timeout:
            self._running.release()

    def after_io_wait(self, timeout: float) -> None:
        if timeout:
            self._waking = True  # or a caller in a tight loop could keep the lock from this thread
            self._running.acquire()
            self._waking = False
            if (call := self._direct_call) is not None:
                assert call.request is not None
                self._direct_call, call.request.on_end = None, call.ended
                self.pool._direct.adopt(call.request)

    def post(self, call: Call, always_wake: bool = False) -> None:
        """Returns at once. One wake-up serves all the threads that call before the loop gets to it.

        A signal handler may call this in the middle of itself. So it takes no lock, and the handler's thread must
        `always_wake`, since the wake-up that seems to be on its way may be that of the interrupted call.
        """
        if system.pid != self.pid:
            raise PoolClosed(self.pool._forked_message)
        if self.closed:
            raise PoolClosed("the pool is closed")
        self._inbox.append(call)
        if self.closed:  # trio's thread may have looked for the last time
            with contextlib.suppress(ValueError):  # it has taken the call after all
                self._inbox.remove(call)
                raise PoolClosed("the pool is closed")
        elif always_wake or not self._notified:
            self._notified = True
            self.soon(self._take_calls)

    def cancel(self, call: Call) -> None:
        call.cancelled = True
        self.soon(lambda: self._cancel(call))

    def _cancel(self, call: Call) -> None:
        self._take_calls()
        if call.scope is not None:
            call.scope.cancel()
        elif call.request is not None and call.request in self.pool._lifecycle.requests:
            self.pool._lifecycle.end(call.request, cancellation())

    def soon(self, function: Callable[[], object]) -> None:
        if self._token is not None and system.pid == self.pid:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(function)

    def interrupted_soon(self) -> bool:
        """Whether this is a signal handler above `soon`, which holds a lock that trio's thread needs to end."""
        return any(frame.f_code is Bridge.soon.__code__ for frame, _ in traceback.walk_stack(None))

    def _take_calls(self) -> None:
        self._notified, calls = False, []
        with contextlib.suppress(IndexError):  # `post` may take one back
            for _ in range(len(self._inbox)):
                calls.append(self._inbox.popleft())
        if not calls:
            return
        pool = self.pool
        lone = len(calls) == 1 and calls[0].function is None and not pool._lifecycle.requests
        self._lone_calls = self._lone_calls + 1 if lone else 0
        for call in calls:
            try:
                if call.cancelled:
                    raise cancellation()
                if call.function is None:
                    self._start_request(call)
                elif isinstance(value := call.function(pool), Awaitable):
                    call.scope = trio.CancelScope()
                    self._nursery.start_soon(self._finish, call, value, call.scope)
                else:
                    call.value = value
                    call.wake()
            except Exception as error:
                call.error = error
                call.wake()

    def _start_request(self, call: Call) -> None:
        if (request := call.request) is None or self.pool._lifecycle.refusal is not None or request.model.replaced:
            request = call.request = self.pool._enter(call.inputs, call.options)
        else:  # the direct path has prepared it, and drawn its random symmetries
            self.pool._start(request)
        if request.ended:
            call.ended(request)
        else:
            request.on_end = call.ended

    async def _finish(self, call: Call, rest: Awaitable[Any], scope: trio.CancelScope) -> None:
        call.error = PoolClosed(*self.pool._lifecycle.unanswered.args)
        try:
            with scope:
                call.value, call.error = await rest, None
        except Exception as error:
            call.error = error
        finally:
            call.wake()

    def pin(self, network: str | None, release: trio.Event) -> Callable[[Evaluator[Any]], Awaitable[int]]:
        """A function to call, which gives the version of a pin that lasts until `release` is set."""

        async def hold(task_status: trio.TaskStatus[int]) -> None:
            async with self.pool.pin(network) as version:
                task_status.started(version)
                await release.wait()

        return lambda _: cast(Awaitable[int], self._nursery.start(hold))

    def statistics(self) -> Statistics:
        if self.pid == system.pid and self.ended.done():
            return self.pool.statistics()
        return self.call(lambda pool: pool.statistics())

    def _run(self, opening: Opening) -> None:
        try:
            self._running.acquire()
            with os_errors_as(PoolClosed, "cannot run an event loop"):
                trio.run(self._serve, opening, instruments=[self])
        except BaseException as error:
            if self.opened.done():
                log().exception("pool_failed")
            else:
                self.opened.set_exception(error)
        finally:
            self.ended.set_result(None)

    async def _serve(self, opening: Opening) -> None:
        self._token = trio.lowlevel.current_trio_token()
        failure = None
        async with trio.open_nursery() as self._nursery:
            try:
                with self._scope:
                    if not self.closed:
                        async with opening as self.pool:
                            self.pool._expect_threads()
                            self.opened.set_result(self.pool)
                            await self._stop.wait()
                            await trio.lowlevel.checkpoint()  # calls made before the close enter the pool first
            except Exception as error:
                failure = error
            finally:
                self.closed = True
                self._take_calls()
            await trio.lowlevel.checkpoint()  # callers woken by the close take their results
            self._nursery.cancel_scope.cancel()
        if failure is not None:
            raise failure

    def stop(self, abandon: bool = False) -> None:
        """Have the thread leave the block, normally or as if cancelled. This takes no lock: a finalizer may call it."""
        self.closed = True
        self.soon(self._scope.cancel if abandon else self._stop.set)
