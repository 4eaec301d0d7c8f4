"""Lets other threads call into a session that runs on a trio thread of its own.

A signal handler or a finalizer may call it in the middle of another call. So the callers' side takes no lock.
"""

import contextlib
import functools
import socket
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio

from clpool.api.futures import InterruptibleFuture
from clpool.api.options import RequestOptions
from clpool.api.record import Outcome, Submission
from clpool.api.result import Result, cancellation
from clpool.api.session import Session
from clpool.errors import PoolClosed, RequestError, os_errors_as
from clpool.ipc import signals, system
from clpool.log import in_background, log
from clpool.network.arrays import Inputs

Opening = AbstractAsyncContextManager[Session[Any]]

_READ_BYTES = 4096


class Errand:
    """Something that trio's thread does for another. It then sets `value` or `error` and calls `wake()`, once."""

    value: Any = None
    error: BaseException | None = None
    cancelled = False
    submission: Submission[Any] | None = None
    scope: trio.CancelScope | None = None

    def __init__(self, wake: Callable[[], object]) -> None:
        self.wake = wake

    def ended(self, outcome: Outcome) -> None:
        self.submission = None
        if isinstance(outcome, Result):
            self.value = outcome
        else:
            self.error = type(outcome)(*outcome.args)  # one error may end many requests
        self.wake()

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class _Waker:
    """Its socket is closed only when no thread can be about to send on it."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def __del__(self) -> None:
        self.connection.close()


class Bridge:
    """The thread enters `opening`, and stays in it until `stop`.

    `forward`, `submit` and `call` are for that thread: pass one to `post`.
    """

    def __init__(self, opening: Opening) -> None:
        self.opened: Future[Session[Any]] = InterruptibleFuture()
        """What `opening` gives, or raises."""
        self.ended: Future[None] = Future()
        self.closed = False
        self.pid = system.pid
        self.thread = threading.Thread(target=self._run, args=(opening,), name="clpool", daemon=True)
        self.session: Session[Any]
        with os_errors_as(PoolClosed, "cannot run an event loop"):
            self._woken, waking = system.socket_pair()
        self._woken.setblocking(False)
        waking.setblocking(False)
        self._waker: _Waker | None = _Waker(waking)
        self._inbox: deque[Callable[[], object]] = deque()
        self._notified = False
        self._nursery: trio.Nursery
        self._scope = trio.CancelScope()
        self._stop = trio.Event()
        for future in (self.opened, self.ended):
            future.set_running_or_notify_cancel()  # so that a waiter cannot cancel it
        self.thread.start()

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self.thread.ident

    def wait(self, begin: Callable[..., object], *arguments: object) -> Any:
        """As `post`, but it blocks until the errand is done."""
        if self.is_current and not self.closed:
            raise RequestError("this call would wait for the pool's own thread, on which it is being made")
        (returned := threading.Lock()).acquire()
        errand = Errand(returned.release)
        try:
            self.post(errand, begin, *arguments)
            signals.acquire(returned)
        except BaseException:  # Ctrl-C, at any point of those
            self.cancel(errand)
            raise
        return errand.unwrap()

    def post(self, errand: Errand, begin: Callable[..., object], *arguments: object) -> None:
        """Have trio's thread call `begin(errand, *arguments)`. This returns at once."""
        if system.pid != self.pid:
            raise PoolClosed(self.session.forked_message)
        if self.closed:
            raise PoolClosed("the pool is closed")
        self.soon(entry := functools.partial(self._begin, errand, begin, arguments))
        if self.closed:  # trio's thread may have looked for the last time
            with contextlib.suppress(ValueError):  # it has taken the errand after all
                self._inbox.remove(entry)
                raise PoolClosed("the pool is closed")

    def soon(self, function: Callable[[], object]) -> None:
        """One wake-up serves all the threads that call before trio's gets to it."""
        self._inbox.append(function)
        waker = self._waker
        # On the main thread, the wake-up that seems to be on its way may be that of a call which was interrupted.
        if waker is not None and system.pid == self.pid and (not self._notified or signals.on_main_thread()):
            self._notified = True
            with contextlib.suppress(OSError):  # the socket is full of wake-ups, or the thread has ended
                waker.connection.send(b"\0", system.SEND_FLAGS)

    def cancel(self, errand: Errand) -> None:
        errand.cancelled = True
        self.soon(functools.partial(self._cancel, errand))

    def stop(self, abandon: bool = False) -> None:
        """Have the thread leave the block, normally or as if cancelled."""
        self.closed = True
        self.soon(self._scope.cancel if abandon else self._stop.set)

    def forward(self, errand: Errand, inputs: Inputs, options: RequestOptions) -> None:
        errand.submission = submission = self.session.prepare(inputs, options)
        submission.on_end = errand.ended
        self.session.start(submission)

    def submit(
        self,
        errand: Errand,
        inputs: Inputs,
        options: RequestOptions,
        wait: bool,
        follow: Callable[[Submission[Any]], object],
    ) -> None:
        """Once the request has been admitted, `follow` is given it, and the errand is done."""

        def admitted() -> None:
            if submission.data is None:
                follow(submission)
                errand.wake()
            else:
                assert submission.outcome is not None
                errand.ended(submission.outcome)

        errand.submission = submission = self.session.prepare(inputs, options)
        submission.on_admission = admitted
        self.session.start(submission, wait)

    def call(self, errand: Errand, function: Callable[[], Any]) -> None:
        """If it returns an awaitable, the errand is done when that is."""
        if isinstance(value := function(), Awaitable):
            errand.scope = trio.CancelScope()
            self._nursery.start_soon(self._finish, errand, value, errand.scope)
        else:
            errand.value = value
            errand.wake()
        self.session.poller.interrupt()

    async def _finish(self, errand: Errand, rest: Awaitable[Any], scope: trio.CancelScope) -> None:
        errand.error = PoolClosed(*self.session.unanswered.args)
        try:
            with scope:
                errand.value, errand.error = await rest, None
        except Exception as error:
            errand.error = error
        finally:
            errand.wake()

    def _begin(self, errand: Errand, begin: Callable[..., object], arguments: tuple[object, ...]) -> None:
        try:
            if errand.cancelled:
                raise cancellation()
            begin(errand, *arguments)
        except Exception as error:
            errand.error = error
            errand.wake()

    def _cancel(self, errand: Errand) -> None:
        if errand.scope is not None:
            errand.scope.cancel()
        elif errand.submission is not None:
            self.session.cancel(errand.submission)

    def _empty_inbox(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._woken.recv(_READ_BYTES)
        self._notified = False
        for _ in range(len(self._inbox)):
            try:
                function = self._inbox.popleft()
            except IndexError:  # `post` has taken one back
                return
            function()

    async def _listen(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._woken)
            self._empty_inbox()

    def _run(self, opening: Opening) -> None:
        in_background.set(True)
        try:
            with self._woken, os_errors_as(PoolClosed, "cannot run an event loop"):
                trio.run(self._serve, opening)
        except BaseException as error:
            if self.opened.done():
                log().exception("pool_failed")
            else:
                self.opened.set_exception(error)
        finally:
            self.closed, self._waker = True, None
            self.ended.set_result(None)

    async def _serve(self, opening: Opening) -> None:
        failure = None
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._listen)
            try:
                with self._scope:
                    if not self.closed:
                        async with opening as self.session:
                            with self.session.serving_threads(self._woken, self._empty_inbox):
                                self.opened.set_result(self.session)
                                await self._stop.wait()
            except Exception as error:
                failure = error
            finally:
                self.closed = True
                self._empty_inbox()
            await trio.lowlevel.checkpoint()  # callers woken by the close take their results
            self._nursery.cancel_scope.cancel()
        if failure is not None:
            raise failure
