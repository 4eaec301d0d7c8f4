"""The pool for threads and asyncio: the same names, without `await`."""

import contextlib
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, Unpack, cast

import trio

from clpool.api.bridge import Bridge
from clpool.api.callbacks import JOIN_IN_CALLBACK
from clpool.api.options import RequestOptions, bad_callback
from clpool.api.result import Result
from clpool.api.sources import Source, Weights
from clpool.api.statistics import Statistics
from clpool.api.ticket import Ticket
from clpool.errors import Error
from clpool.log import log
from clpool.network.arrays import Inputs
from clpool.network.network import Network

FutureCallback = Callable[["Future[Result]"], object]


class Blocking:
    """Runs anything with the interface of Pool on a trio thread of its own, for any number of other threads.

    It is open once constructed; `close` it, or use it in a `with` block. Futures are completed, and so their
    callbacks run, on a second thread: a slow callback holds up other futures but no device, and may call the pool.
    """

    def __init__(self, opening: AbstractAsyncContextManager[Any]) -> None:
        self._deliveries: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._unfinished = 0
        """Futures given out whose callbacks have not yet run."""
        self._all_finished = threading.Condition()
        self._callback_thread = threading.Thread(target=self._deliver, name="clpool-callbacks", daemon=True)
        self._callback_thread.start()
        self._bridge = Bridge(opening, ended=lambda: self._deliveries.put(None))
        self._call = self._bridge.call
        try:
            self._pool: Any = self._bridge.opened.result()
        except BaseException:
            self._shut(abandon=True)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._shut(abandon=error_type is not None)

    def close(self) -> None:
        """Take no more requests, wait for those in the pool, and end its processes."""
        self._shut(abandon=False)

    @property
    def networks(self) -> Mapping[str, Network]:
        return self._bridge.call_sync(lambda: self._pool.networks)

    @property
    def outstanding(self) -> int:
        return self._pool.outstanding

    @property
    def max_outstanding(self) -> int:
        return self._pool.max_outstanding

    def can_issue(self, rows: int = 1) -> bool:
        if self._bridge.closed and not self._bridge.forked:
            return False
        return self._bridge.call_sync(lambda: self._pool.can_issue(rows))

    def forward(self, inputs: Inputs, **options: Unpack[RequestOptions]) -> Result:
        return self._call(functools.partial(self._pool.forward, inputs, **options))

    def submit(
        self, inputs: Inputs, callback: FutureCallback | None = None, **options: Unpack[RequestOptions]
    ) -> "Future[Result]":
        """Blocks until the request is admitted. `callback(future)` runs at its end. The future can cancel it."""

        async def submit(ended: Callable[[Ticket], None]) -> Ticket:
            return await self._pool.submit(inputs, callback=ended, **options)

        return self._submit(submit, callback)

    def submit_nowait(
        self, inputs: Inputs, callback: FutureCallback | None = None, **options: Unpack[RequestOptions]
    ) -> "Future[Result]":
        """As `submit`, but raises PoolFull where that would wait for room."""

        async def submit(ended: Callable[[Ticket], None]) -> Ticket:
            return self._pool.submit_nowait(inputs, callback=ended, **options)

        return self._submit(submit, callback)

    def join(self) -> None:
        """Wait until every request has ended and every callback has run."""
        if threading.current_thread() is self._callback_thread:
            raise RuntimeError(JOIN_IN_CALLBACK)
        while True:
            self._call(self._pool.join)
            with self._all_finished:
                if not self._unfinished:
                    return
                self._all_finished.wait_for(lambda: not self._unfinished)

    def swap(self, source: Source | Weights, network: str | None = None) -> int:
        return self._call(lambda: self._pool.swap(source, network))

    def add(self, name: str, source: Source) -> int:
        return self._call(lambda: self._pool.add(name, source))

    def remove(self, name: str) -> None:
        self._call(lambda: self._pool.remove(name))

    def clear_cache(self) -> None:
        self._call(self._pool.clear_cache)

    @contextlib.contextmanager
    def pin(self, network: str | None = None) -> Iterator[int]:
        release = trio.Event()

        async def hold(task_status: trio.TaskStatus[int]) -> None:
            async with self._pool.pin(network) as version:
                task_status.started(version)
                await release.wait()

        try:
            yield cast(int, self._call(lambda: self._bridge.nursery.start(hold)))
        finally:
            self._bridge.soon(release.set)

    def statistics(self) -> Statistics:
        if not self._bridge.forked and not self._bridge.thread.is_alive():
            return self._pool.statistics()
        return self._bridge.call_sync(self._pool.statistics)

    def _submit(
        self, submit: Callable[[Callable[[Ticket], None]], Awaitable[Ticket]], callback: FutureCallback | None
    ) -> "Future[Result]":
        if callback is not None and not callable(callback):
            raise bad_callback(callback)
        future: Future[Result] = Future()

        def ended(ticket: Ticket) -> None:
            self._deliveries.put(functools.partial(self._complete, future, ticket, callback))

        async def admit() -> None:
            self._count(1)  # first: a request can end before its admission has returned
            try:
                ticket = await submit(ended)
            except BaseException:
                self._count(-1)
                raise
            future.add_done_callback(lambda future: self._bridge.soon(ticket.cancel) if future.cancelled() else None)

        self._call(admit)
        return future

    def _complete(self, future: "Future[Result]", ticket: Ticket, callback: FutureCallback | None) -> None:
        try:
            if future.set_running_or_notify_cancel():
                try:
                    result = ticket.result_nowait()
                except Error as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)
            if callback is not None:
                returned = callback(future)
                if returned is not None and inspect.iscoroutine(returned):
                    returned.close()
                    raise TypeError("nothing awaits an async callback here; use asyncio.wrap_future(future)")
        except BaseException:  # this thread serves every future, and there is nobody above it
            log().exception("callback_failed", callback=repr(callback))
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._all_finished:
            self._unfinished += change
            if not self._unfinished:
                self._all_finished.notify_all()

    def _deliver(self) -> None:
        while delivery := self._deliveries.get():
            delivery()
            del delivery  # it holds a result

    def _shut(self, abandon: bool) -> None:
        if self._bridge.forked:
            return
        self._bridge.close(abandon)
        if threading.current_thread() is not self._callback_thread:
            self._callback_thread.join()
