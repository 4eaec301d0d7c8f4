"""The futures that threads get from `submit`, and the threads that run their callbacks.

A signal handler may call the pool while the code that it interrupted holds a future's lock. So trio's thread never
waits for a lock that one of the program's threads can hold, and waiting for a future or reading it takes none.
"""

import functools
import inspect
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from concurrent.futures._base import CANCELLED, CANCELLED_AND_NOTIFIED, FINISHED
from typing import TypeVar, cast

from clpool.api.callbacks import JOIN_IN_CALLBACK
from clpool.api.record import Outcome
from clpool.api.result import Result
from clpool.errors import PoolClosed, RequestError
from clpool.ipc import signals, system
from clpool.log import log

T = TypeVar("T")
FutureCallback = Callable[["Future[Result]"], object]

_STUCK_SECONDS = 5.0  # a future's lock that is held for so long belongs to code that a signal handler has interrupted


class Completer:
    """A thread that completes the futures for whose locks trio's thread might have had to wait.

    `stopped` is called after the last of them.
    """

    def __init__(self, stopped: Callable[[], object]) -> None:
        self._due: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._added = self._finished = 0
        self._progress = signals.Notifier()
        self.thread = threading.Thread(target=self._run, args=(stopped,), name="clpool-futures", daemon=True)
        self.thread.start()

    @property
    def idle(self) -> bool:
        return self._finished == self._added

    def add(self, complete: Callable[[], object]) -> None:
        """On trio's thread."""
        self._added += 1
        self._due.put(complete)

    def wait_idle(self) -> bool:
        """False if it is stuck on a lock that the calling thread holds."""
        patience = _STUCK_SECONDS if signals.on_main_thread() else None
        while (finished := self._finished) < self._added:
            if not self._progress.wait_for(lambda: self._finished > finished, patience):
                return False
        return True

    def stop(self) -> None:
        self._due.put(None)

    def _run(self, stopped: Callable[[], object]) -> None:
        while complete := self._due.get():
            complete()
            del complete  # it holds a result
            self._finished += 1
            self._progress.notify_all()
        stopped()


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
        self._counting = threading.Lock()  # only clpool's own threads take it
        self._progress = signals.Notifier()
        self.completer = Completer(functools.partial(self._due.put, None))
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
        with self._counting:
            if self._unfinished:
                self._overtaking_rows += rows

    def add(self, callback: FutureCallback, future: "ResultFuture") -> None:
        with self._counting:
            self._unfinished += 1
            self._waiting_rows += future.rows
        self._due.put((callback, future))

    def wait_for_room(self, has_room: Callable[[], bool], timeout: float | None) -> bool:
        """False if the timeout passed first. The wait also ends when the pool closes."""
        return self._progress.wait_for(lambda: self._stopped or has_room(), timeout)

    def check_outside(self) -> None:
        if self.is_current:
            raise RuntimeError(JOIN_IN_CALLBACK)

    @property
    def idle(self) -> bool:
        return self.completer.idle and not self._unfinished

    def wait_idle(self) -> None:
        if not self.completer.wait_idle():
            raise RequestError("join() would wait for a future that is locked by the code which this call interrupted")
        self._progress.wait_for(lambda: not self._unfinished)

    def stop(self, _: object = None) -> None:
        """Those that are due still run."""
        self.completer.stop()
        self._stopped = True
        self._progress.notify_all()

    def join(self) -> None:
        """Where a signal handler holds up a future, both threads end by themselves once it has returned."""
        if not self.is_current and self.completer.wait_idle():
            signals.join(self.completer.thread)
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
        with self._counting:
            self._unfinished -= 1
            self._waiting_rows -= future.rows
            self._overtaking_rows = 0
        self._progress.notify_all()


class InterruptibleFuture(Future[T]):
    """Ctrl-C interrupts a wait for it, on Windows too. Its state is read without its lock."""

    def __init__(self) -> None:
        super().__init__()
        self._ended = ended = signals.Notifier()
        Future.add_done_callback(self, lambda _: ended.notify_all())

    def cancelled(self) -> bool:
        return self._state in (CANCELLED, CANCELLED_AND_NOTIFIED)

    def done(self) -> bool:
        return self._state in (FINISHED, CANCELLED, CANCELLED_AND_NOTIFIED)

    def result(self, timeout: float | None = None) -> T:
        if (error := self.exception(timeout)) is not None:
            raise error
        return cast(T, self._result)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._ended.wait_for(self.done, timeout):
            raise TimeoutError
        if self.cancelled():
            raise CancelledError
        return self._exception


class ResultFuture(InterruptibleFuture[Result]):
    """trio's thread completes it, and must not run a user's code: so its callbacks go to the callback thread."""

    def __init__(self, callbacks: CallbackThread) -> None:
        super().__init__()
        self.rows = 0
        self._callbacks = callbacks
        self._added_callbacks: list[FutureCallback] = []

    def add_done_callback(self, fn: FutureCallback) -> None:
        with self._condition:
            if not self.done():
                self._added_callbacks.append(fn)
                return
        super().add_done_callback(fn)

    def follow(self, rows: int, cancel: Callable[[], object]) -> None:
        """On trio's thread, once the request is admitted."""
        self.rows = rows
        self._callbacks.pending.add(self)
        super().add_done_callback(lambda future: cancel() if future.cancelled() else None)

    def complete(self, callback: FutureCallback | None, outcome: Outcome) -> None:
        """On trio's thread, when the request ends, even if that is because the future was cancelled."""
        if self._condition.acquire(blocking=False):
            try:
                if not self._waiters:  # those of `wait` and `as_completed` have locks of their own
                    self._complete(callback, outcome)
                    return
            finally:
                self._condition.release()
        self._callbacks.completer.add(functools.partial(self._complete, callback, outcome))

    def _complete(self, callback: FutureCallback | None, outcome: Outcome) -> None:
        if self.set_running_or_notify_cancel():
            if isinstance(outcome, Result):
                self.set_result(outcome)
            else:
                self.set_exception(type(outcome)(*outcome.args))  # one error may end many requests
        self._callbacks.pending.discard(self)
        due, self._added_callbacks = self._added_callbacks, []
        if callback is not None:
            due.append(callback)
        for function in due:
            self._callbacks.add(function, self)
        if not due:
            self._callbacks.overtake(self.rows)

    def _fail_in_fork(self) -> None:
        """Its lock may be held by a thread that the fork lacks, and its callbacks are the parent's to run."""
        InterruptibleFuture.__init__(self)
        self.set_exception(PoolClosed("the request belongs to the process that made it, and this is a fork"))


_threads = weakref.WeakSet[CallbackThread]()


def _after_fork() -> None:
    for callbacks in list(_threads):
        while callbacks.pending:
            callbacks.pending.pop()._fail_in_fork()


system.on_fork(after_in_child=_after_fork)
