"""An open pool's parts, and the way into them. Pool is its public face, and a server its other one."""

import numpy as np
import trio

from clpool.api.options import RequestOptions, seeded
from clpool.api.request import Request
from clpool.api.result import failure, unwrap
from clpool.api.signature import as_bytes
from clpool.pool.cache import Cache, position_keys
from clpool.pool.dispatcher import Dispatcher
from clpool.pool.model import Model
from clpool.pool.registry import Registry
from clpool.pool.settings import Settings
from clpool.pool.symmetry import SymmetryTransform


class Core:
    def __init__(self, settings: Settings, nursery: trio.Nursery) -> None:
        self.settings = settings
        self.dispatcher = Dispatcher(settings, nursery)
        self.registry = Registry(self.dispatcher, settings)
        self.cache = Cache(settings.cache_bytes, self.dispatcher) if settings.cache_bytes else None
        if self.cache is not None:
            self.dispatcher.clear_cache = self.cache.clear
        self._rng = np.random.default_rng(None if settings.seed == "random" else settings.seed)

    def apply_options(self, request: Request[Model], options: RequestOptions) -> None:
        """Apply `symmetry`, and make the cache's keys, which go in `details`. Only the request changes."""
        model, transform = request.model, None
        try:
            if (symmetry := options.get("symmetry")) is not None:
                rng = self._rng if (seed := options.get("seed")) is None else seeded(seed)
                transform = SymmetryTransform(model.network, symmetry, request.rows, request.single, rng)
                if request.rows:
                    request.data = as_bytes(transform.apply(model.arrays(request.data, request.header)))
                    request.rows = request.left = request.rows * transform.copies
                    request.single, request.finish = False, transform.invert
            if self.cache is not None and request.rows and options.get("cache", True):
                request.details = position_keys(request, options.get("key"), transform)
        except Exception as error:
            raise failure(error, request.rows) from None

    def start(self, request: Request[Model], wait: bool = True) -> None:
        """Hand a request to the dispatcher. If this raises, nothing has changed."""
        dispatcher = self.dispatcher
        if request.details is not None and self.cache is not None:
            self.cache.serve(request, wait)
        elif request.rows:
            if not wait and not dispatcher.admission.has_room(request.rows, request.row_bytes):
                raise dispatcher.admission.full(request.rows)
            dispatcher.track(request)
            dispatcher.enqueue(request)
        else:
            dispatcher.track(request)
            request.results = request.model.allocate(request.header, 0)
            dispatcher.succeed(request)

    async def wait_ready(self) -> None:
        """Wait until no device in service is still loading a network that serves, or building kernels for one."""
        dispatcher = self.dispatcher
        await trio.lowlevel.checkpoint()
        while True:
            if dispatcher.refusal is not None:
                unwrap(dispatcher.refusal)
            devices = [device for device in dispatcher.devices if device.state != "quarantined"]
            models = self.registry.current.values()
            instances = [device.instances.get(x) for device in devices for x in models if device not in x.refusals]
            if all(instance is not None and not instance.ready.building for instance in instances):
                return
            await dispatcher.changed.wait()
