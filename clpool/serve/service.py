"""What every transport calls: the networks on offer, the way into the pool, and the limits that clients share."""

import contextlib
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

import trio

from clpool.api.result import unwrap
from clpool.api.sources import Source, Weights
from clpool.api.statistics import ServerStatistics
from clpool.errors import Error, PoolClosed, RequestError
from clpool.log import log
from clpool.network.network import Network
from clpool.pool import costs
from clpool.pool.model import Model
from clpool.pool.pool import PoolSession
from clpool.protocol import calls, frames, transfer
from clpool.protocol.frames import Layout
from clpool.serve.arenas import SharedMemory
from clpool.serve.budget import Memory
from clpool.serve.settings import ServerSettings

_MAX_WINDOW_ROWS = 1 << 16


class Service:
    def __init__(self, pool: PoolSession, settings: ServerSettings, token: bytes) -> None:
        self.pool = pool
        self.core = core = pool.core
        self.dispatcher = core.dispatcher
        self.settings = settings
        self.token = token
        self.log = log()
        self.id = secrets.token_hex(16)
        """By which a client tells this server from its successor at the same address."""
        self.limits = frames.Limits(
            max_rows=min(core.settings.max_outstanding, _MAX_WINDOW_ROWS),
            max_bytes=min(core.settings.max_outstanding_bytes, settings.max_request_bytes),
            max_request_bytes=settings.max_request_bytes,
            max_swap_bytes=settings.max_swap_bytes if settings.allow_swap else 0,
        )
        self.layouts: dict[int, Layout] = {}
        """All that were ever offered: a pinned version, or a client that has not yet heard of a swap, may use one."""
        self.reads_paths = False
        """Whether clients may name files on this machine. Only a private server's may."""
        self.announce: Callable[[], object] = tuple
        """Called when the greetings have changed."""
        self.memory = Memory(settings.max_held_bytes, settings.stall_timeout)
        self.shared = SharedMemory(settings.max_shared_bytes, settings.max_request_bytes, self.dispatcher)
        self.dispatcher.admission.short_of_memory = self.memory.is_half_full
        self.connections = 0
        self.drain_notice: Error | None = None
        """What new requests get, once the server is shutting down."""
        self._greetings: dict[tuple[bool, ...], bytes] = {}
        self._holders: dict[str, set[object]] = {}
        """For each temporary network, the connections that have added it."""
        self._holding = trio.Lock()
        self._waiting: set[trio.CancelScope] = set()
        self._layouts: dict[Model, Layout] = {}
        self.dispatcher.scheduler.host = costs.CONNECTIONS
        self._networks_changed()

    def layout(self, model: Model) -> Layout:
        if (layout := self._layouts.get(model)) is None:
            network = model.network
            layout = Layout(
                model.name,
                network.inputs,
                network.outputs,
                network.description,
                network.metadata,
                model.version,
                model.digest,
            )
            self._layouts[model] = self.layouts[layout.id] = layout
        return layout

    def greeting(self, may_swap: bool, features: Collection[str] = ()) -> bytes:
        kind = may_swap, calls.METADATA in features, calls.VERSIONS in features
        if kind not in self._greetings:
            limits = self.limits if may_swap else self.limits._replace(max_swap_bytes=0)
            layouts = [self.layout(model) for model in self.core.registry.current.values()]
            self._greetings[kind] = frames.encode_greeting(limits, layouts, *kind[1:])
        return self._greetings[kind]

    async def describe(self, name: str | None) -> calls.Description:
        """If no device has the network just now, this waits for one that is restarting."""
        dispatcher = self.dispatcher
        while True:
            model = self.find(name)
            if loaded := {
                device: device.instances[model] for device in dispatcher.devices if model in device.instances
            }:
                break
            if dispatcher.refusal is not None:
                unwrap(dispatcher.refusal)
            await dispatcher.changed.wait()
        return calls.Description(
            model.name,
            model.version,
            self.layout(model).id,
            model.digest,
            "fp16" if any(instance.ready.precision == "fp16" for instance in loaded.values()) else "fp32",
            max(costs.efficient_batch(instance.costs) for instance in loaded.values()),
            max(instance.ready.max_batch for instance in loaded.values()),
            ", ".join(str(device.info) for device in loaded),
            model.network.description,
            frames.describe_tensors(model.network.inputs),
            frames.describe_tensors(model.network.outputs),
            dict(model.network.metadata),
        )

    def find(self, name: str | None, version: int | None = None) -> Model:
        return self.core.registry.find(name, version)

    def match(self, layout: Layout, version: int | None) -> Model:
        model = self.core.registry.find(layout.name, version)
        if self.layout(model).id != layout.id:
            raise RequestError(f"network {layout.name!r} now has other inputs or outputs than the request was made for")
        return model

    def check_size(self, size: int) -> None:
        if size > self.limits.max_request_bytes:
            raise RequestError(
                f"the request's inputs and outputs are past the limit of {self.limits.max_request_bytes:,} bytes"
            )

    def as_error(self, error: Exception) -> Error:
        """What a client is told of an exception. One that clpool did not raise on purpose is logged."""
        if isinstance(error, Error):
            return error
        if isinstance(error, MemoryError):
            return RequestError("the server has no memory for this request")
        self.log.error("request_failed", exc_info=error)
        return RequestError(f"the server failed with {type(error).__name__}; its log has the details")

    async def swap(self, sources: Mapping[str, Source | Weights]) -> int:
        version = await self.core.registry.swap(sources)
        self._networks_changed()
        return version

    async def add(self, name: str | None, network: Network, holder: object | None) -> str:
        """Returns its name, by default its digest. It stays until its holders have left, or for good with None."""
        name = name or await trio.to_thread.run_sync(transfer.digest, network)
        async with self._holding:
            new = name not in self.core.registry.current
            await self.pool.add(name, network)
            if holder is None:
                self._holders.pop(name, None)
            elif new or name in self._holders:
                self._holders.setdefault(name, set()).add(holder)
        self._networks_changed()
        return name

    async def remove(self, name: str) -> None:
        await self.pool.remove(name)
        self._holders.pop(name, None)
        self._networks_changed()

    def leave(self, holder: object) -> None:
        """A connection has ended."""
        for name, holders in self._holders.items():
            if holder in holders:
                holders.remove(holder)
                self.dispatcher.nursery.start_soon(self._remove_unless_held, name)

    async def _remove_unless_held(self, name: str) -> None:
        async with self._holding:
            if self._holders.get(name) == set():
                with contextlib.suppress(Error):  # the pool is closing, or a client has just removed it
                    await self.remove(name)

    def _networks_changed(self) -> None:
        self._layouts = {model: layout for model, layout in self._layouts.items() if model in self.dispatcher.models}
        for model in self.core.registry.current.values():
            self.layout(model)  # a client that reconnects may use its id at once
        self._greetings.clear()
        self.announce()

    async def wait_ready(self) -> None:
        """A build in the background must not hold up a drain."""
        with trio.CancelScope() as scope:
            self._waiting.add(scope)
            try:
                return await self.pool.wait_ready()
            finally:
                self._waiting.remove(scope)
        raise PoolClosed("the server is shutting down")

    def begin_drain(self) -> Error:
        self.drain_notice = PoolClosed("the server is shutting down")
        for scope in self._waiting:
            scope.cancel()
        return self.drain_notice

    @property
    def ready(self) -> bool:
        return self.dispatcher.refusal is None and self.drain_notice is None

    def statistics(self) -> ServerStatistics:
        fields: dict[str, Any] = vars(self.pool.statistics())
        return ServerStatistics(**fields, connections=self.connections, backlog=self.dispatcher.admission.backlog)
