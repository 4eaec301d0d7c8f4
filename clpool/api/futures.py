"""The futures that threads get from `submit`, and the thread that runs their callbacks."""

import inspect
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from clpool.api.callbacks import JOIN_IN_CALLBACK
from clpool.api.record import Outcome
from clpool.api.result import Result
from clpool.errors import PoolClosed
from clpool.ipc import signals, system
from clpool.log import log

T = TypeVar("T")
FutureCallback = Callable[["Future[Result]"], object]


class CallbackThread:
    """Callbacks run here one at a time. Futures are completed elsewhere, so a callback may wait for one."""

    def __init__(self) -> None:
        self.pending: set[ResultFuture] = set()
        """The futures that are not done."""
        self._due: queue.SimpleQueue[tuple[FutureCallback, ResultFuture] | None] = queue.SimpleQueue()
        self._unfinished = 0
        self._waiting_rows = 0  # of the results that wait here for their callbacks
        self._overtaking_rows = 0  # of the futures without a callback that have ended during the present callback
        self._stopped = False
        self._progress = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="clpool-callbacks", daemon=True)
        self._thread.start()
        _threads.add(self)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def lag(self) -> int:
        """How far the callbacks are behind the results, in positions."""
        return self._waiting_rows + self._overtaking_rows

    def overtake(self, rows: int) -> None:
        """A future without a callback has ended."""
        with self._progress:
            if self._unfinished:
                self._overtaking_rows += rows

    def add(self, callback: FutureCallback, future: "ResultFuture") -> None:
        with self._progress:
            self._unfinished += 1
            self._waiting_rows += future.rows
        self._due.put((callback, future))

    def wait_for_room(self, has_room: Callable[[], bool], timeout: float | None) -> bool:
        """False if the timeout passed first. The wait also ends when the pool closes."""
        seconds = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        return signals.wait_for(self._progress, lambda: self._stopped or has_room(), seconds)

    def check_outside(self) -> None:
        if self.is_current:
            raise RuntimeError(JOIN_IN_CALLBACK)

    @property
    def idle(self) -> bool:
        return not self._unfinished

    def wait_idle(self) -> None:
        signals.wait_for(self._progress, lambda: self.idle)

    def stop(self, _: object = None) -> None:
        """Those that are due still run."""
        self._due.put(None)
        with self._progress:
            self._stopped = True
            self._progress.notify_all()

    def join(self) -> None:
        if not self.is_current:
            signals.join(self._thread)

    def _run(self) -> None:
        while due := self._due.get():
            self._call(*due)
            del due  # it holds a result

    def _call(self, callback: FutureCallback, future: "ResultFuture") -> None:
        try:
            if inspect.iscoroutine(returned := callback(future)):
                returned.close()
                raise TypeError("a callback here must be a plain function; for an async one, use open_pool or connect")
        except BaseException:  # this thread serves every future, and there is nobody above it
            log().exception("callback_failed", callback=repr(callback))
        with self._progress:
            self._unfinished -= 1
            self._waiting_rows -= future.rows
            self._overtaking_rows = 0
            self._progress.notify_all()


class InterruptibleFuture(Future[T]):
    """Ctrl-C interrupts a wait for it, on Windows too."""

    def result(self, timeout: float | None = None) -> T:
        signals.wait_for(self._condition, self.done, timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        signals.wait_for(self._condition, self.done, timeout)
        return super().exception(0)


class ResultFuture(InterruptibleFuture[Result]):
    """trio's thread completes it, and must not run a user's code: so its callbacks go to the callback thread."""

    def __init__(self, callbacks: CallbackThread) -> None:
        super().__init__()
        self.rows = 0
        self._callbacks = callbacks
        self._has_callback = False

    def add_done_callback(self, fn: FutureCallback) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            self._has_callback = True
            super().add_done_callback(lambda _: self._callbacks.add(fn, self))

    def follow(self, rows: int, cancel: Callable[[], object]) -> None:
        """On trio's thread, once the request is admitted."""
        self.rows = rows
        self._callbacks.pending.add(self)
        super().add_done_callback(lambda future: cancel() if future.cancelled() else None)

    def complete(self, callback: FutureCallback | None, outcome: Outcome) -> None:
        self._callbacks.pending.discard(self)
        if self.set_running_or_notify_cancel():
            if isinstance(outcome, Result):
                self.set_result(outcome)
            else:
                self.set_exception(type(outcome)(*outcome.args))  # one error may end many requests
        if callback is not None:
            self._callbacks.add(callback, self)
        elif not self._has_callback:
            self._callbacks.overtake(self.rows)

    def _fail_in_fork(self) -> None:
        """Its lock may be held by a thread that the fork lacks, and its callbacks are the parent's to run."""
        Future.__init__(self)
        self.set_exception(PoolClosed("the request belongs to the process that made it, and this is a fork"))


_threads = weakref.WeakSet[CallbackThread]()


def _after_fork() -> None:
    for callbacks in list(_threads):
        while callbacks.pending:
            callbacks.pending.pop()._fail_in_fork()


system.on_fork(after_in_child=_after_fork)
