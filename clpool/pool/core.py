"""An open pool's parts, and the admission of requests to them. Pool is its public face, and a server its other one."""

import time

import numpy as np
import trio

from clpool.api.bridge import FORKED
from clpool.api.options import RequestOptions, bad_callback, read_options, seeded
from clpool.api.result import unwrap
from clpool.errors import PoolClosed, PoolFull
from clpool.ipc import system
from clpool.network.arrays import Inputs
from clpool.pool.cache import Cache, position_keys
from clpool.pool.dispatcher import Dispatcher
from clpool.pool.registry import Registry
from clpool.pool.request import Request
from clpool.pool.settings import Settings
from clpool.pool.symmetry import SymmetryTransform


class Core:
    def __init__(self, settings: Settings, nursery: trio.Nursery) -> None:
        self.settings = settings
        self.dispatcher = Dispatcher(settings, nursery)
        self.registry = Registry(self.dispatcher)
        self.cache = Cache(settings.cache_bytes, self.dispatcher) if settings.cache_bytes else None
        self._pid = system.pid
        self._rng = np.random.default_rng(None if settings.seed == "random" else settings.seed)

    def check_process(self) -> None:
        if system.pid != self._pid:
            raise PoolClosed(FORKED)

    def enter(
        self, inputs: Inputs, options: RequestOptions, callback: object, leaving: bool, wait: bool = True
    ) -> Request:
        """Check a request and hand it to the dispatcher. If this raises, nothing has changed.

        With `leaving`, the caller will have its inputs back before the request ends.
        """
        started = time.perf_counter()
        dispatcher = self.dispatcher
        if dispatcher.refusal is not None or system.pid != self._pid:
            self.check_process()
            unwrap(dispatcher.refusal)
        if callback is not None and not callable(callback):
            raise bad_callback(callback)
        if options:
            priority, timeout = read_options(options)
            model, outputs = self.registry.find(options.get("network"), options.get("version")), options.get("outputs")
            wanted = model.all_outputs if outputs is None else model.wanted(outputs)
        else:
            model = self.registry.find(None)
            wanted, priority, timeout = model.all_outputs, 0, None
        arrays, (rows, single, codes) = model.check(inputs)
        transform = None
        if options and (symmetry := options.get("symmetry")) is not None:
            rng = self._rng if (seed := options.get("seed")) is None else seeded(seed)
            transform = SymmetryTransform(model.network, symmetry, rows, single, rng)
            if rows:
                arrays, rows, single = transform.turn(arrays), rows * transform.copies, False
        request = Request(model, arrays, rows, single, codes + wanted, priority, dispatcher.clock())
        request.leaving = leaving
        if not rows:
            dispatcher.track(request, None)
            request.results = model.allocate(wanted, 0)
            dispatcher.succeed(request)
            return request
        if transform is not None:
            request.finish = transform.invert

        cache = self.cache if self.cache and options.get("cache", True) else None
        if cache is not None:
            keys = position_keys(request, options.get("key"), transform)
            rows = len(misses := cache.misses(request, keys))
        if not wait and not dispatcher.scheduler.has_room(rows, request.row_bytes):
            raise self._full(rows)
        dispatcher.track(request, timeout)
        dispatcher.history.host_seconds += time.perf_counter() - started
        if cache is not None:
            cache.serve(request, keys, misses)
        else:
            dispatcher.enqueue(request)
        return request

    def _full(self, rows: int) -> PoolFull:
        scheduler = self.dispatcher.scheduler
        return PoolFull(
            f"no room for {rows} more: {scheduler.rows} of {scheduler.max_rows} positions and {scheduler.bytes:,} of"
            f" {scheduler.max_bytes:,} bytes are outstanding, and {len(scheduler.waiting)} requests wait for room"
        )
