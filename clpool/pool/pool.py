"""The pool, as trio code uses it."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Unpack

import trio

from clpool.api.evaluator import Evaluator
from clpool.api.options import RequestOptions, read_options
from clpool.api.request import Request
from clpool.api.sources import (
    AddOptions,
    Names,
    Source,
    Weights,
    is_weights,
    read_add_options,
    sibling,
    swapped_names,
    to_network,
)
from clpool.api.statistics import CacheStatistics, Statistics
from clpool.errors import RequestError
from clpool.network.arrays import Inputs
from clpool.network.network import Network
from clpool.pool import costs
from clpool.pool.core import Core
from clpool.pool.direct import DirectPath
from clpool.pool.history import worker_statistics
from clpool.pool.model import Model
from clpool.protocol.transfer import digest


class Pool(Evaluator[Model]):
    """Batches requests and runs them on devices. Open one with `open_pool`.

    Only the event loop that opened it may use it. For threads, use a BlockingPool.
    """

    _forked_message = (
        "this pool belongs to the process that opened it, and cannot be used after a fork. To share one between"
        " processes, run `clpool.start_server` or `clpool serve`, and use clpool.BlockingClient or clpool.connect"
    )

    _most_polling = 3

    def __init__(self, core: Core) -> None:
        super().__init__(core.dispatcher)
        self._core = core
        self._dispatcher = core.dispatcher
        self._registry = core.registry
        self._cache = core.cache
        self._direct = DirectPath(core.dispatcher)

    @property
    def networks(self) -> Mapping[str, Network]:
        """The newest version of each network, by name. A pool opened on one network calls it "default"."""
        return {name: model.network for name, model in self._registry.current.items()}

    def _widest_row(self) -> int:
        return max((model.widest_row for model in self._registry.current.values()), default=1)

    def _prepare(self, inputs: Inputs, options: RequestOptions) -> Request[Model]:
        now = self._dispatcher.clock()
        if not options and self._cache is None:
            model = self._registry.only or self._registry.find(None)
            data, (rows, row_bytes, single, header, _) = model.check(inputs)
            return Request(model, data, rows, row_bytes, single, header, now)
        priority, timeout = read_options(options)
        model = self._registry.find(options.get("network"), options.get("version"))
        wanted, order = (None, None) if (outputs := options.get("outputs")) is None else model.wanted(outputs)
        data, (rows, row_bytes, single, header, _) = model.check(inputs)
        header = header if wanted is None else header[: len(data)] + wanted
        request = Request(model, data, rows, row_bytes, single, header, now)
        request.priority, request.order = priority, order
        if timeout is not None:
            request.deadline = now + timeout
        self._core.apply_options(request, options)
        return request

    def _start(self, request: Request[Model], wait: bool = True) -> None:
        self._core.start(request, wait)

    async def _poll(self, request: Request[Model]) -> None:
        dispatcher = self._dispatcher
        if request.ended:
            await trio.lowlevel.checkpoint()
        elif dispatcher.polled is not None and not dispatcher.scheduler.active:
            await dispatcher.polled.poll(request)

    def _expect_threads(self) -> None:
        self._dispatcher.scheduler.host = costs.THREADS
        self._dispatcher.polling.enabled = False

    async def wait_ready(self) -> None:
        """Wait until the fastest kernels are in use. Until then, simpler ones that build quickly may be serving."""
        self._check_open()
        await self._core.wait_ready()

    async def swap(self, source: Source | Weights, network: Names = None) -> int:
        """Replace a network, or only its weights, and return the new version's number.

        `source` is a Network, whatever `load` takes, a PyTorch module, or a mapping of weight names to arrays. The old
        version serves until the new one has been loaded and checked, and goes on serving if that fails.
        If `network` is a list of names, they all take the weights together, and the version is the first one's.
        """
        self._check_open()
        return await self._registry.swap(dict.fromkeys(swapped_names(source, network), source))

    async def add(self, name: str, source: Source | Weights, **options: Unpack[AddOptions]) -> int:
        """Serve another network under a new name, and return its version.

        `source` is a Network, or whatever `load` takes, with its options `board`, `outputs` and `shapes`. It may also
        be a PyTorch module beside a network of its class; `like` names that network, where several would fit. If the
        name is taken by the very same network, that one is shared.
        """
        loading = read_add_options(name, source, options)
        async with self._changing():
            if is_weights(source):
                served = self.networks
                network = await trio.to_thread.run_sync(
                    sibling, source, options.get("like"), served, served.__getitem__
                )
            else:
                network = await trio.to_thread.run_sync(to_network, source, loading)
            if (model := self._registry.current.get(name)) is None:
                await self._registry.install({name: network})
            elif model.digest != await trio.to_thread.run_sync(digest, network):
                raise RequestError(f"the pool already has a network called {name!r}, which differs; swap replaces one")
            return self._registry.current[name].version

    async def remove(self, name: str) -> None:
        """Stop taking requests for a network. Requests that were already made are still answered."""
        async with self._changing():
            self._registry.remove(name)

    @asynccontextmanager
    async def pin(self, network: str | None = None) -> AsyncIterator[int]:
        """Keep a network's current version loaded during a `with` block, and yield its number for `version=`."""
        self._check_open()
        await trio.lowlevel.checkpoint()
        model = self._registry.find(network)
        model.users += 1
        try:
            yield model.version
        finally:
            self._dispatcher.release(model)

    async def clear_cache(self) -> None:
        """Empty the evaluation cache."""
        self._check_open()
        if self._cache is not None:
            self._cache.clear()
        await trio.lowlevel.checkpoint()

    def statistics(self) -> Statistics:
        """Return a snapshot of the pool's counts, rates, latencies and devices."""
        self._check_process()
        dispatcher = self._dispatcher
        admission, history = dispatcher.admission, dispatcher.history
        recent = history.summary(dispatcher.clock(), admission.rows)._asdict()
        utilization = recent.pop("utilization")
        return Statistics(
            outstanding=admission.rows,
            queued=sum(queue.queued for queue in dispatcher.scheduler.active),
            waiting=len(admission.waiting),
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
