"""An open pool's parts. A PoolSession is the way into them for this process's callers, and a server for others."""

from typing import Any

import numpy as np
import trio

from clpool.api.options import Key, RequestOptions, bad_keys, read_priority
from clpool.api.polling import Poller
from clpool.api.result import unwrap
from clpool.api.signature import Form
from clpool.errors import PoolClosed
from clpool.pool.cache import Cache
from clpool.pool.dispatcher import Dispatcher
from clpool.pool.gateway import Gateway
from clpool.pool.model import Model
from clpool.pool.preprocess import Preprocessor
from clpool.pool.registry import Registry
from clpool.pool.request import Flow, PoolRecord
from clpool.pool.settings import Settings
from clpool.pool.symmetry import copies_under, read_symmetry


class Core:
    def __init__(self, settings: Settings, nursery: trio.Nursery, poller: Poller) -> None:
        self.settings = settings
        self.dispatcher = dispatcher = Dispatcher(settings, nursery, poller)
        self.registry = Registry(dispatcher, settings)
        self.gateway = Gateway(dispatcher)
        self.cache = Cache(settings.cache_bytes, self.gateway) if settings.cache_bytes else None
        if self.cache is not None:
            dispatcher.clear_cache = self.cache.clear
        rng = np.random.default_rng(None if settings.seed == "random" else settings.seed)
        dispatcher.preprocess = Preprocessor(dispatcher, self.gateway, self.cache, rng)

    def describe(self, model: Model, form: Form, options: RequestOptions, flow: Flow | None = None) -> PoolRecord:
        """Check a request's options, and make its record."""
        priority = read_priority(options)
        record = PoolRecord(model, *model.region_for(form, options.get("outputs")), form.single, options)
        record.flow, record.priority = flow, priority
        if (symmetry := options.get("symmetry")) is not None:
            record.symmetry = read_symmetry(model.network, symmetry, form.rows, options.get("seed"))
            copies = copies_under(model.network, record.symmetry)
            record.rows, record.bytes = copies * record.rows, copies * record.bytes
        if self.cache is not None and options.get("cache", True):
            record.cached = True
            if (key := options.get("key")) is not None and form.rows:
                record.keys = _read_keys(key, form.rows)
        return record

    async def wait_ready(self) -> None:
        """Wait until no device in service is still loading a network that serves, or building kernels for one."""
        dispatcher = self.dispatcher
        await trio.lowlevel.checkpoint()
        while True:
            if dispatcher.closing:
                raise PoolClosed("the pool is closed")
            if dispatcher.refusal is not None:
                unwrap(dispatcher.refusal)
            devices = [device for device in dispatcher.devices if device.state != "quarantined"]
            models = self.registry.current.values()
            instances = [device.instances.get(x) for device in devices for x in models if device not in x.refusals]
            if all(instance is not None and not instance.ready.building for instance in instances):
                return
            await dispatcher.changed.wait()

    def refuse_changes(self) -> None:
        """The pool is closing. It still answers requests."""
        self.dispatcher.closing = True
        self.dispatcher.changed.set()

    def close(self) -> None:
        """End what is left."""
        dispatcher = self.dispatcher
        self.refuse_changes()
        dispatcher.refusal = PoolClosed("the pool closed before answering")
        dispatcher.fail_all(dispatcher.refusal)
        for model in list(dispatcher.models):
            dispatcher.unload(model)


def _read_keys(key: object, positions: int) -> list[Key]:
    listed = key.tolist() if isinstance(key, np.ndarray | np.generic) else key
    names: list[Any] = list(listed) if isinstance(listed, list | tuple | range) else [listed]
    if len(names) != positions or not all(isinstance(name, bytes | str | int | np.integer) for name in names):
        raise bad_keys(positions)
    return names
