"""How threads wait: the interface of `evaluator`, without `await`."""

import contextlib
import functools
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from clpool.api.bridge import Bridge, Opening
from clpool.api.evaluator import Evaluator, TrioWaiter
from clpool.api.futures import CallbackThread, FutureCallback, ResultFuture
from clpool.api.options import RequestOptions, check_callback, read_timeout
from clpool.api.record import Submission
from clpool.api.result import Result
from clpool.api.statistics import Statistics
from clpool.errors import DeadlineExceeded, PoolFull
from clpool.ipc import signals, system
from clpool.network.arrays import Inputs

P = ParamSpec("P")
T = TypeVar("T")


class Threads:
    """The threads behind a Blocking. They are running, and the pool is open, once this is constructed.

    When `owner` is garbage collected, the pool closes after its last request.
    """

    def __init__(self, opening: Opening, owner: object) -> None:
        self.bridge = Bridge(opening)
        self.callbacks = CallbackThread()
        self.bridge.ended.add_done_callback(self.callbacks.stop)
        try:
            session = self.bridge.opened.result()
        except BaseException:
            self.close(abandon=True)
            raise
        self.evaluator = Evaluator(session, TrioWaiter(session))
        """Its async methods are for trio's thread."""
        weakref.finalize(owner, self.bridge.stop).atexit = False

    def run(self, function: Callable[[], Awaitable[T]]) -> T:
        value: T = self.bridge.wait(self.bridge.call, function)
        return value

    def close(self, abandon: bool) -> None:
        if self.bridge.pid != system.pid:
            return
        self.bridge.stop(abandon)
        if self.bridge.is_current:  # the pool then closes once the finalizer has returned
            return
        try:
            signals.join(self.bridge.thread)
        except BaseException:  # Ctrl-C, while waiting for the last requests
            self.bridge.stop(abandon=True)
            raise
        self.callbacks.join()


def _blocking(method: Callable[Concatenate[Evaluator, P], Awaitable[T]]) -> "Callable[Concatenate[Blocking, P], T]":
    @functools.wraps(method)
    def call(self: "Blocking", /, *arguments: P.args, **options: P.kwargs) -> T:
        threads = self._threads
        return threads.run(lambda: method(threads.evaluator, *arguments, **options))

    return call


class Blocking:
    """A pool or a client on a trio thread of its own, for any number of other threads.

    It is open once constructed; `close` it, or use it in a `with` block. Callbacks run on a second thread: a slow one
    holds up other callbacks but no device or future, and may call the pool.
    """

    _threads: Threads

    wait_ready = _blocking(Evaluator.wait_ready)
    swap = _blocking(Evaluator.swap)
    add = _blocking(Evaluator.add)
    remove = _blocking(Evaluator.remove)
    clear_cache = _blocking(Evaluator.clear_cache)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._shut(abandon=error_type is not None)

    def close(self) -> None:
        """Stop taking requests, wait for those in progress, and then close the pool or the connection."""
        self._shut(abandon=False)

    def _shut(self, abandon: bool) -> None:
        self._threads.close(abandon)

    @property
    def networks(self) -> Mapping[str, Any]:
        """The newest version of each network, by name."""
        return self._threads.evaluator.networks

    @property
    def outstanding(self) -> int:
        """The number of positions that have been admitted and not yet answered."""
        return self._threads.evaluator.outstanding

    @property
    def max_outstanding(self) -> int:
        """The limit on `outstanding`."""
        return self._threads.evaluator.max_outstanding

    def statistics(self) -> Statistics:
        """Return a snapshot of the pool's counts, rates, latencies and devices."""
        return self._threads.evaluator.statistics()

    def can_issue(self, rows: int = 1) -> bool:
        """Return whether `submit_nowait` would now admit this many positions, of any network and type."""
        threads = self._threads
        return threads.evaluator.can_issue(rows) and not threads.bridge.closed and self._callbacks_keep_up()

    def forward(self, inputs: Inputs, **options: Unpack[RequestOptions]) -> Result:
        """Evaluate one position or many, and return the outputs by name. If the pool is full, wait for room.

        `inputs` is an array, or a mapping of input names to arrays. The first axis counts positions, and may be left
        out for a single one. The options are `network`, `outputs`, `priority`, `timeout`, `version`, `symmetry`,
        `seed`, `key` and `cache`.
        """
        bridge = self._threads.bridge
        result: Result = bridge.wait(bridge.forward, inputs, options)
        return result

    def submit(
        self, inputs: Inputs, callback: FutureCallback | None = None, **options: Unpack[RequestOptions]
    ) -> "Future[Result]":
        """Wait for room, queue a request, and return a future of its result.

        The arguments are those of `forward`. `callback(future)` runs once, however the request ends. Cancelling the
        future cancels the request.
        """
        return self._submit(inputs, callback, options, wait=True)

    def submit_nowait(
        self, inputs: Inputs, callback: FutureCallback | None = None, **options: Unpack[RequestOptions]
    ) -> "Future[Result]":
        """Like `submit`, but raise PoolFull if there is no room, instead of waiting."""
        return self._submit(inputs, callback, options, wait=False)

    def _submit(
        self, inputs: Inputs, callback: FutureCallback | None, options: RequestOptions, wait: bool
    ) -> ResultFuture:
        bridge, callbacks = self._threads.bridge, self._threads.callbacks
        bridge.session.check_process()
        check_callback(callback)
        if not (bridge.is_current or self._callbacks_keep_up()):
            if not wait:
                raise PoolFull(f"no room: {callbacks.lag} positions are waiting for a slow callback")
            options["timeout"] = self._wait_for_callbacks(options.get("timeout"))
        future = ResultFuture(callbacks)

        def follow(submission: Submission[Any]) -> None:
            future.follow(submission.record.rows, lambda: bridge.soon(lambda: bridge.session.cancel(submission)))
            submission.when_ended(functools.partial(future.complete, callback))

        bridge.wait(bridge.submit, inputs, options, wait, follow)
        return future

    def _callbacks_keep_up(self) -> bool:
        """The pool may not run ahead of a blocked callback without bound. That callback may always submit."""
        callbacks = self._threads.callbacks
        return callbacks.lag <= 2 * self.max_outstanding or callbacks.is_current

    def _wait_for_callbacks(self, timeout: float | None) -> float | None:
        """Returns what is left of the timeout."""
        start, seconds = time.monotonic(), None if timeout is None else read_timeout(timeout)
        if not self._threads.callbacks.wait_for_room(self._callbacks_keep_up, seconds):
            raise DeadlineExceeded(f"no room after {seconds:.3g} s: the pool is waiting for a slow callback")
        return None if seconds is None else max(0.0, seconds - (time.monotonic() - start))

    def join(self) -> None:
        """Wait until every request has ended and every callback has run."""
        callbacks, session = self._threads.callbacks, self._threads.bridge.session
        callbacks.check_outside()

        async def join() -> bool:
            await session.join()
            return not session.submissions and callbacks.idle

        while not self._threads.run(join):
            callbacks.wait_idle()

    @contextlib.contextmanager
    def pin(self, network: str | None = None) -> Iterator[int]:
        """Keep a network's current version loaded during a `with` block, and yield its number for `version=`."""
        threads, unpinning = self._threads, contextlib.ExitStack()
        try:
            yield threads.run(lambda: threads.bridge.session.pin_until(network, unpinning))
        finally:
            threads.bridge.soon(unpinning.close)
