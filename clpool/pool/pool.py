"""The pool, for the callers in its own process."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Unpack

import trio

from clpool.api.evaluator import Evaluator
from clpool.api.options import RequestOptions
from clpool.api.pieces import Pieces
from clpool.api.polling import Readable
from clpool.api.record import Submission
from clpool.api.session import Release, Session
from clpool.api.signature import Form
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
from clpool.errors import Error, RequestError
from clpool.network.network import Network
from clpool.pool import costs
from clpool.pool.core import Core
from clpool.pool.model import Model
from clpool.pool.request import PoolRecord
from clpool.protocol.transfer import digest


class Pool(Evaluator):
    """Batches requests and runs them on devices. Open one with `open_pool`.

    Only the event loop that opened it may use it. For threads, use a BlockingPool.
    """

    @property
    def networks(self) -> Mapping[str, Network]:
        """The newest version of each network, by name. A pool opened on one network calls it "default"."""
        return super().networks


class PoolSession(Session[PoolRecord]):
    """Its requests lie in the pool's own arena."""

    forked_message = (
        "this pool belongs to the process that opened it, and cannot be used after a fork. To share one between"
        " processes, run `clpool.start_server` or `clpool serve`, and use clpool.BlockingClient or clpool.connect"
    )

    def __init__(self, core: Core) -> None:
        dispatcher, settings = core.dispatcher, core.settings
        super().__init__(
            dispatcher.nursery, dispatcher.poller, "pool", settings.max_outstanding, settings.max_outstanding_bytes
        )
        self.core = core
        self._dispatcher = dispatcher
        self._registry = core.registry
        self._gateway = core.gateway
        dispatcher.on_refusal = self._follow_refusal

    def _follow_refusal(self) -> None:
        if not self.closing:
            self.refusal = self._dispatcher.refusal
        if self._dispatcher.refusal is not None:
            self.fail_all(self._dispatcher.refusal)

    def _find(self, name: str | None, version: int | None) -> Model:
        return self._registry.find(name, version)

    def _describe(self, model: Model, form: Form, options: RequestOptions) -> PoolRecord:
        return self.core.describe(model, form, options)

    def _send(self, submission: Submission[PoolRecord], data: list[memoryview]) -> None:
        submission.address = self._gateway.start(submission.record, data, functools.partial(self.answer, submission))
        if self._dispatcher.due:
            self._dispatcher.dispatch()

    def _recall(self, submission: Submission[PoolRecord], outcome: Error) -> None:
        self._gateway.cancel(submission.address, outcome)

    def _hold(self, submission: Submission[PoolRecord], pieces: Pieces[PoolRecord] | None) -> Release:
        if pieces is not None:
            pieces.version = submission.record.model.version
        return self._use(submission.record.model)

    def _use(self, model: Model) -> Release:
        model.users += 1
        return functools.partial(self._dispatcher.release, model)

    def _count_failure(self) -> None:
        self._dispatcher.history.failed += 1

    def widest_row(self) -> int:
        return max([model.widest_row for model in self._registry.current.copy().values()], default=1)

    @contextlib.contextmanager
    def serving_threads(self, connection: Readable, ready: Callable[[], object]) -> Iterator[None]:
        self._dispatcher.scheduler.host = costs.THREADS
        with super().serving_threads(connection, ready):
            yield

    @property
    def networks(self) -> Mapping[str, Network]:
        return {name: model.network for name, model in self._registry.current.copy().items()}

    async def wait_ready(self) -> None:
        await self.core.wait_ready()

    async def swap(self, source: Source | Weights, network: Names) -> int:
        return await self._registry.swap(dict.fromkeys(swapped_names(source, network), source))

    async def add(self, name: str, source: Source | Weights, **options: Unpack[AddOptions]) -> int:
        loading = read_add_options(name, source, options)
        async with self._registry.changing:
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
        async with self._registry.changing:
            self._registry.remove(name)

    async def _pin(self, network: str | None) -> tuple[int, Release]:
        await trio.lowlevel.checkpoint()
        model = self._registry.find(network)
        return model.version, self._use(model)

    async def clear_cache(self) -> None:
        self._dispatcher.dispatch()  # or a request that has only just been made would be stored afterwards
        self._dispatcher.clear_cache()
        await trio.lowlevel.checkpoint()

    def statistics(self) -> Statistics:
        dispatcher, cache = self._dispatcher, self.core.cache
        admission, history = dispatcher.admission, dispatcher.history
        queued = sum([model.queued + model.arriving for model in list(dispatcher.models)])
        outstanding = admission.rows + sum([model.arriving for model in list(dispatcher.models)])
        recent = history.summary(dispatcher.clock(), outstanding)._asdict()
        utilization = recent.pop("utilization")
        return Statistics(
            outstanding=min(outstanding, admission.max_rows),
            queued=queued,
            waiting=len(self.waiting) + sum([request.callers for request in list(admission.waiting)]),
            requests=history.requests,
            failed=history.failed,
            retried=history.retried,
            batches=history.batches,
            rows=history.rows,
            versions={name: model.version for name, model in self._registry.current.copy().items()},
            cache=cache.statistics() if cache else CacheStatistics(),
            workers=[w for device in list(dispatcher.devices) for w in device.statistics(utilization.get(device, 0.0))],
            **recent,
        )

    def refuse_more(self) -> None:
        super().refuse_more()
        self.core.refuse_changes()

    def close(self) -> None:
        super().close()
        self.core.close()
