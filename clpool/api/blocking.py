"""The interface for threads: the same names as under trio, without `await`."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self, Unpack

import trio

from clpool.api.bridge import Bridge, Opening
from clpool.api.evaluator import Evaluator
from clpool.api.futures import CallbackThread, FutureCallback, ResultFuture
from clpool.api.options import RequestOptions, bad_callback, read_options
from clpool.api.result import Result
from clpool.api.sources import AddOptions, Names, Source, Weights
from clpool.api.statistics import Statistics
from clpool.errors import DeadlineExceeded, PoolFull
from clpool.ipc import signals, system
from clpool.network.arrays import Inputs


class Threads:
    """The two threads behind a Blocking. They are running, and the pool is open, once this is constructed."""

    def __init__(self, opening: Opening) -> None:
        self.callbacks = CallbackThread()
        self.bridge = Bridge(opening)
        self.bridge.ended.add_done_callback(self.callbacks.stop)
        try:
            self.bridge.opened.result()
        except BaseException:
            self.close(abandon=True)
            raise

    def close(self, abandon: bool) -> None:
        if self.bridge.pid != system.pid:
            return
        self.bridge.stop(abandon)
        if self.bridge.interrupted_soon():  # the pool then closes once the handler has returned
            return
        try:
            signals.join(self.bridge.thread)
        except BaseException:  # Ctrl-C, while waiting for the last requests
            self.bridge.stop(abandon=True)
            raise
        self.callbacks.join()


class Blocking:
    """A pool or a client on a trio thread of its own, for any number of other threads.

    It is open once constructed; `close` it, or use it in a `with` block. Callbacks run on a second thread: a slow one
    holds up other callbacks but no device or future, and may call the pool.
    """

    _threads: Threads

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
        return self._threads.bridge.call(lambda pool: pool.networks)

    @property
    def outstanding(self) -> int:
        """The number of positions that have been admitted and not yet answered."""
        return self._threads.bridge.pool.outstanding

    @property
    def max_outstanding(self) -> int:
        """The limit on `outstanding`."""
        return self._threads.bridge.pool.max_outstanding

    def can_issue(self, rows: int = 1) -> bool:
        """Return whether `submit_nowait` would now admit this many positions, of any network and type."""
        bridge = self._threads.bridge
        if bridge.closed and bridge.pid == system.pid:
            return False
        return bridge.call(lambda pool: pool.can_issue(rows)) and self._callbacks_keep_up()

    def forward(self, inputs: Inputs, **options: Unpack[RequestOptions]) -> Result:
        """Evaluate one position or many, and return the outputs by name. If the pool is full, wait for room.

        `inputs` is an array, or a mapping of input names to arrays. The first axis counts positions, and may be left
        out for a single one. The options are `network`, `outputs`, `priority`, `timeout`, `version`, `symmetry`,
        `seed`, `key` and `cache`.
        """
        return self._threads.bridge.forward(inputs, options)

    def submit(
        self, inputs: Inputs, callback: FutureCallback | None = None, **options: Unpack[RequestOptions]
    ) -> "Future[Result]":
        """Wait for room, queue a request, and return a future of its result.

        The arguments are those of `forward`. `callback(future)` runs once, however the request ends. Cancelling the
        future cancels the request.
        """
        future, bridge = self._new_future(callback), self._threads.bridge
        if not self._callbacks_keep_up():
            options["timeout"] = self._wait_for_callbacks(read_options(options)[1])

        async def submit(pool: Evaluator[Any]) -> None:
            ticket = await pool.submit(inputs, functools.partial(future.complete, callback), **options)
            future.follow(lambda: bridge.soon(ticket.cancel))

        bridge.run(submit)
        return future

    def submit_nowait(
        self, inputs: Inputs, callback: FutureCallback | None = None, **options: Unpack[RequestOptions]
    ) -> "Future[Result]":
        """Like `submit`, but raise PoolFull if there is no room, instead of waiting."""
        future, bridge = self._new_future(callback), self._threads.bridge
        if not self._callbacks_keep_up():
            raise PoolFull(f"no room: {self._threads.callbacks.lag} positions are waiting for a slow callback")

        def submit(pool: Evaluator[Any]) -> None:
            ticket = pool.submit_nowait(inputs, functools.partial(future.complete, callback), **options)
            future.follow(lambda: bridge.soon(ticket.cancel))

        bridge.call(submit)
        return future

    def _new_future(self, callback: FutureCallback | None) -> ResultFuture:
        self._threads.bridge.pool._check_process()
        if callback is not None and not callable(callback):
            raise bad_callback(callback)
        return ResultFuture(self._threads.callbacks)

    def _callbacks_keep_up(self) -> bool:
        """The pool may not run ahead of a blocked callback without bound. That callback may always submit."""
        callbacks = self._threads.callbacks
        return callbacks.lag <= 2 * self.max_outstanding or callbacks.is_current

    def _wait_for_callbacks(self, timeout: float | None) -> float | None:
        """Returns what is left of the timeout."""
        start = time.monotonic()
        if not self._threads.callbacks.wait_for_room(self._callbacks_keep_up, timeout):
            raise DeadlineExceeded(f"no room after {timeout:.3g} s: the pool is waiting for a slow callback")
        return None if timeout is None else max(0.0, timeout - (time.monotonic() - start))

    def join(self) -> None:
        """Wait until every request has ended and every callback has run."""
        callbacks, bridge = self._threads.callbacks, self._threads.bridge
        callbacks.check_outside()

        async def join(pool: Evaluator[Any]) -> bool:
            await pool.join()
            return not pool._lifecycle.requests and callbacks.idle

        while not bridge.run(join):
            callbacks.wait_idle()

    def wait_ready(self) -> None:
        """Wait until the fastest kernels are in use."""
        self._threads.bridge.run(lambda pool: pool.wait_ready())

    def swap(self, source: Source | Weights, network: Names = None) -> int:
        """Replace a network, or only its weights, and return the new version's number.

        `source` is a Network, whatever `load` takes, a PyTorch module, or a mapping of weight names to arrays. The old
        version serves until the new one has been loaded and checked, and goes on serving if that fails.
        If `network` is a list of names, they all take the weights together, and the version is the first one's.
        """
        return self._threads.bridge.run(lambda pool: pool.swap(source, network))

    def add(self, name: str, source: Source | Weights, **options: Unpack[AddOptions]) -> int:
        """Serve another network under a new name, and return its version.

        `source` is a Network, or whatever `load` takes, with its options `board`, `outputs` and `shapes`. It may also
        be a PyTorch module beside a network of its class; `like` names that network, where several would fit. If the
        name is taken by the very same network, that one is shared.
        """
        return self._threads.bridge.run(lambda pool: pool.add(name, source, **options))

    def remove(self, name: str) -> None:
        """Stop taking requests for a network. Requests that were already made are still answered."""
        self._threads.bridge.run(lambda pool: pool.remove(name))

    def clear_cache(self) -> None:
        """Empty the evaluation cache."""
        self._threads.bridge.run(lambda pool: pool.clear_cache())

    @contextlib.contextmanager
    def pin(self, network: str | None = None) -> Iterator[int]:
        """Keep a network's current version loaded during a `with` block, and yield its number for `version=`."""
        bridge, release = self._threads.bridge, trio.Event()
        try:
            yield bridge.run(bridge.pin(network, release))
        finally:
            bridge.soon(release.set)

    def statistics(self) -> Statistics:
        """Return a snapshot of the pool's counts, rates, latencies and devices."""
        return self._threads.bridge.statistics()
