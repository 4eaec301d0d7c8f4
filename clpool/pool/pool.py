"""The pool, as trio code uses it."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Unpack

import trio

from clpool.api.callbacks import Callback
from clpool.api.options import RequestOptions
from clpool.api.result import Result, cancellation, unwrap
from clpool.api.sources import Source, Weights
from clpool.api.statistics import CacheStatistics, Statistics
from clpool.api.ticket import Ticket
from clpool.errors import PoolClosed, RequestError
from clpool.network.arrays import Inputs
from clpool.network.network import Network
from clpool.pool.core import Core
from clpool.pool.dispatcher import UNANSWERED
from clpool.pool.history import worker_statistics
from clpool.pool.request import Request


class Pool:
    """Made by `open_pool`. It belongs to that trio run: other threads use a BlockingPool."""

    def __init__(self, core: Core) -> None:
        self._settings = core.settings
        self._dispatcher = core.dispatcher
        self._registry = core.registry
        self._cache = core.cache
        self._enter = core.enter
        self._check_process = core.check_process

    @property
    def networks(self) -> Mapping[str, Network]:
        """The newest version of each network, by name. A pool opened on one network calls it "default"."""
        return {name: model.network for name, model in self._registry.current.items()}

    @property
    def outstanding(self) -> int:
        """Positions admitted and not yet answered."""
        return self._dispatcher.scheduler.rows

    @property
    def max_outstanding(self) -> int:
        """The most that `outstanding` can be."""
        return self._settings.max_outstanding

    def can_issue(self, rows: int = 1) -> bool:
        """Whether `submit_nowait` would now admit so many positions, of any network and type."""
        self._check_process()
        row_bytes = max((model.widest_row for model in self._registry.current.values()), default=1)
        return self._dispatcher.refusal is None and self._dispatcher.scheduler.has_room(rows, row_bytes)

    @trio.lowlevel.enable_ki_protection
    async def forward(self, inputs: Inputs, **options: Unpack[RequestOptions]) -> Result:
        """Evaluate one position or many, waiting for room if there is none.

        The inputs are read in place, so leave them alone until the call returns. Cancelling it cancels the request.
        """
        dispatcher = self._dispatcher
        dispatcher.polled = None
        request = self._enter(inputs, options, None, False)
        try:
            if request.ended or dispatcher.polled is not None:
                await self._poll(request)
            if not request.ended:
                request.task = trio.lowlevel.current_task()
                await trio.lowlevel.wait_task_rescheduled(request.abort)
        except BaseException:
            dispatcher.end(request, cancellation())
            raise
        outcome, request.outcome = request.outcome, None
        return unwrap(outcome)

    async def _poll(self, request: Request) -> None:
        """The event loop has its turn while the device works, so that the result can be returned as it arrives."""
        await trio.lowlevel.checkpoint()
        device = self._dispatcher.polled
        if (
            device
            and device.link
            and not request.ended
            and len(device.batches) == 1
            and not self._dispatcher.scheduler.active
        ):
            device.link.spin(device.spin)

    @trio.lowlevel.enable_ki_protection
    async def submit(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        """Wait until the request is admitted, first come first. `callback(ticket)`, plain or async, runs at its end.

        If this raises, the request is gone and the callback never runs.
        """
        self._check_process()
        await trio.lowlevel.checkpoint_if_cancelled()
        request = self._enter(inputs, options, callback, True)
        if not request.ended and request.admitted < request.rows:
            admitted = trio.Event()
            request.on_admission = admitted.set
            request.leaving = False  # it is copied once it is admitted: so those who wait hold no memory of ours
            try:
                await admitted.wait()
            except BaseException:
                self._dispatcher.end(request, cancellation())
                raise
            if request.admitted < request.rows:
                unwrap(request.outcome)
            if self._dispatcher.callbacks.closed:
                raise PoolClosed(UNANSWERED)
            request.leaving = True
            return self._issue(request, callback)
        ticket = self._issue(request, callback)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return ticket

    @trio.lowlevel.enable_ki_protection
    def submit_nowait(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        """As `submit`, but raises PoolFull where that would wait."""
        return self._issue(self._enter(inputs, options, callback, True, wait=False), callback)

    def _issue(self, request: Request, callback: Callback | None) -> Ticket:
        dispatcher = self._dispatcher
        if request.leaving:
            request.keep_data()
        ticket = Ticket(lambda: dispatcher.end(request, cancellation()))

        def ended(request: Request) -> None:
            ticket._end(request.outcome)
            request.outcome = None
            if callback is not None:
                dispatcher.call_back(callback, ticket)

        if request.ended:
            ended(request)
        else:
            request.on_end = ended
        return ticket

    async def join(self) -> None:
        """Wait until every request has ended and every callback has run."""
        self._check_process()
        await self._dispatcher.join()

    async def swap(self, source: Source | Weights, network: str | None = None) -> int:
        """Replace a network by a Network or a file, or its weights by a mapping's or a module's. Returns the version.

        The old version serves until the new one is loaded and checked, and goes on serving if that fails.
        """
        async with self._changing():
            name = self._registry.find(network).name
            await self._registry.install({name: source})
            return self._registry.current[name].version

    async def add(self, name: str, source: Source) -> int:
        """Serve another network, under a new name. Returns its version."""
        async with self._changing():
            if name in self._registry.current:
                raise RequestError(f"the pool already has a network called {name!r}; swap replaces one")
            await self._registry.install({name: source})
            return self._registry.current[name].version

    async def remove(self, name: str) -> None:
        """Take no more requests for a network. Those already made are answered."""
        async with self._changing():
            self._registry.remove(name)

    @asynccontextmanager
    async def pin(self, network: str | None = None) -> AsyncIterator[int]:
        """Keep the present version loaded, through any swaps, and give its number for `version=`."""
        self._check_open()
        await trio.lowlevel.checkpoint()
        model = self._registry.find(network)
        model.users += 1
        try:
            yield model.version
        finally:
            self._dispatcher.release(model)

    async def clear_cache(self) -> None:
        self._check_open()
        if self._cache is not None:
            self._cache.clear()
        await trio.lowlevel.checkpoint()

    def statistics(self) -> Statistics:
        """A snapshot of the pool and its workers."""
        self._check_process()
        dispatcher = self._dispatcher
        scheduler, history = dispatcher.scheduler, dispatcher.history
        recent = history.summary(dispatcher.clock(), scheduler.rows)._asdict()
        utilization = recent.pop("utilization")
        return Statistics(
            outstanding=scheduler.rows,
            queued=sum(lane.queued for lane in scheduler.active),
            waiting=len(scheduler.waiting),
            requests=history.requests,
            failed=history.failed,
            retried=history.retried,
            batches=history.batches,
            rows=history.rows,
            versions={name: model.version for name, model in self._registry.current.items()},
            cache=self._cache.statistics() if self._cache else CacheStatistics(),
            workers=[
                w for device in dispatcher.devices for w in worker_statistics(device, utilization.get(device, 0.0))
            ],
            **recent,
        )

    def _changing(self) -> trio.Lock:
        self._check_open()
        return self._registry.changing

    def _check_open(self) -> None:
        self._check_process()
        if self._dispatcher.closing:
            unwrap(self._dispatcher.refusal)
