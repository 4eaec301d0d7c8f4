"""A server's pool, with the interface of a local one. It needs neither an OpenCL runtime nor the readers."""

import contextlib
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Unpack, cast

import msgspec
import numpy as np
import trio

from clpool.api.aio import open_in_any_loop
from clpool.api.callbacks import open_background
from clpool.api.evaluator import Evaluator
from clpool.api.options import RequestOptions, read_priority, unknown_network
from clpool.api.pieces import Pieces
from clpool.api.polling import Poller
from clpool.api.session import Release
from clpool.api.signature import Form
from clpool.api.sources import (
    AddOptions,
    Names,
    Source,
    Weights,
    is_weights,
    read_add_options,
    sibling,
    successor,
    swapped_names,
    to_network,
)
from clpool.api.statistics import ServerStatistics
from clpool.client.connect import ClientOptions, Route, ServerLink, ask_statistics, first_dial, route_to
from clpool.client.remote_model import RemoteModel, ServedNetwork, WireRecord
from clpool.client.requests import Sent
from clpool.client.session import RemoteSession
from clpool.errors import Error, PoolClosed, RequestError, os_errors_as
from clpool.ipc import system
from clpool.network.builtin import PREFIX
from clpool.network.network import Network
from clpool.network.torch import is_module, is_tensor
from clpool.protocol import calls, frames, payloads, transfer
from clpool.protocol.calls import Call
from clpool.protocol.frames import Layout
from clpool.protocol.payloads import Parameters

_Packed = tuple[Call, list[bytes | memoryview]]


class Client(Evaluator):
    """Made by `connect`. Its methods are those of Pool; `outstanding` and the room are this connection's own."""

    @property
    def networks(self) -> Mapping[str, ServedNetwork]:
        return super().networks

    def statistics(self) -> ServerStatistics:
        """The whole server's. This blocks the thread while it asks, on a connection of its own."""
        return cast(ServerStatistics, super().statistics())


@dataclass(eq=False)
class _Pin:
    model: RemoteModel
    """With that version's tensors."""
    version: int
    generation: int
    """The connection that holds it."""
    users: int = 1
    """Its `with` block, and the requests for it that wait for room."""


class ClientSession(RemoteSession):
    """What it knows of the server's networks, and what it asks of them."""

    def __init__(self, route: Route, link: ServerLink, nursery: trio.Nursery, poller: Poller) -> None:
        super().__init__(route, link, nursery, poller)
        self._served: dict[str, RemoteModel] = {}
        self._known: dict[int, RemoteModel] = {}
        self._pins: dict[tuple[str, int], list[_Pin]] = {}
        """By name and version."""
        self._learnt_from = 0
        """The connection that gave `_served`."""
        self._learn(link.layouts)

    @property
    def networks(self) -> Mapping[str, ServedNetwork]:
        return {name: served.describe() for name, served in self._served.items()}

    def widest_row(self) -> int:
        return max((served.widest_row for served in self._served.values()), default=1)

    def _find(self, name: str | None, version: int | None) -> RemoteModel:
        served = self._named(name) if version is None else self._find_version(name, _read_version(version))
        if served.lost is not None:
            raise served.loss()
        return served

    def _named(self, name: str | None) -> RemoteModel:
        if name is None and len(self._served) == 1:
            return next(iter(self._served.values()))
        if not isinstance(name, str) or name not in self._served:
            raise unknown_network(name, self._served)
        return self._served[name]

    def _find_version(self, name: str | None, version: int) -> RemoteModel:
        """A pinned version outlives the removal of its network."""
        if name is None:
            names = self._served.keys() | {pinned for pinned, number in self._pins if number == version}
            if len(names) != 1:
                raise unknown_network(None, sorted(names))
            (name,) = names
        if not (isinstance(name, str) and (pins := self._pins.get((name, version)))):
            return self._named(name)
        if pins[-1].generation != self.generation:
            raise RequestError(f"the pin on version {version} was lost with the connection")
        return pins[-1].model

    def _describe(self, model: RemoteModel, form: Form, options: RequestOptions) -> WireRecord:
        priority, flags = read_priority(options), 0 if options.get("cache", True) else payloads.NO_CACHE
        record = WireRecord(model, *model.region_for(form, options.get("outputs")), form.single, options)
        rare = calls.encode_options(options) if "symmetry" in options or "key" in options else b""
        record.parameters = Parameters(priority, options.get("version") or 0, 0.0, flags, rare)
        record.bytes += len(rare)
        if form.rows == 1 and record.bytes > (limit := self.link.limits.max_request_bytes):
            raise RequestError(f"one position takes {record.bytes:,} bytes, past the server's limit of {limit:,}")
        return record

    def _hold(self, submission: Sent, pieces: Pieces[WireRecord] | None) -> Release:
        name, version = submission.record.model.layout.name, submission.record.parameters.version
        held = contextlib.ExitStack()
        if pins := self._pins.get((name, version)):
            pins[-1].users += 1
            held.callback(self._unpin, pins[-1])
        if pieces is not None and version:
            pieces.version = version
        elif pieces is not None:
            held.callback((scope := trio.CancelScope()).cancel)
            self.nursery.start_soon(self._pin_for, submission, pieces, held, scope)
        return held.close

    async def _pin_for(
        self, whole: Sent, pieces: Pieces[WireRecord], held: contextlib.ExitStack, scope: trio.CancelScope
    ) -> None:
        """A pin keeps all the pieces to one version."""
        with scope:
            try:
                pieces.version = await self.pin_until(whole.record.model.layout.name, held)
            except Error as error:
                self.end(whole, error)
            self._admit_waiting()

    def _learn(self, layouts: list[Layout]) -> None:
        before, served = self._served, {layout.name: RemoteModel(layout) for layout in layouts}
        self._served = served
        self._known |= {model.layout.id: model for model in served.values()}
        reconnected, self._learnt_from = self._learnt_from != self.generation, self.generation
        for name, model in served.items():
            if name in before:
                model.succeed(before[name])
            elif reconnected and len(before) == len(layouts) == 1:  # requests that name no network would go to it
                model.succeed(*before.values())
            if model.lost is not None:
                for submission in [*reversed(self.waiting), *self.submissions]:
                    if submission.record.model.layout.name == name:
                        self.end(submission, model.loss())

    async def wait_ready(self) -> None:
        await self.call(Call("wait_ready"))

    async def swap(self, source: Source | Weights, network: Names) -> int:
        """A path is one on this machine: the file's contents are sent. The server must allow it."""
        layouts = [self._named(name).layout for name in swapped_names(source, network)]

        def resolve(layout: Layout) -> object:
            """A module's state is checked here, where PyTorch is. Plain weights go as they are."""
            tensors = isinstance(source, Mapping) and any(map(is_tensor, source.values()))
            checked = "module_record" in layout.metadata or (tensors and "folded_weight" in layout.metadata)
            if is_module(source) or (is_weights(source) and checked) or _loads_here(source):
                return successor(source, self._download(layout.name))
            return source

        def pack(limit: int) -> _Packed:
            if len(layouts) > 1:
                return transfer.pack_together({layout.name: resolve(layout) for layout in layouts}, limit)
            call = Call("swap", layouts[0].name)
            return call, transfer.pack(call, resolve(layouts[0]), limit)

        return await self._install(pack)

    async def add(self, name: str, source: Source | Weights, **options: Unpack[AddOptions]) -> int:
        loading = read_add_options(name, source, options)
        call, served = Call("add", name), self.networks

        def pack(limit: int) -> _Packed:
            new: object = source
            if is_weights(source):
                new = sibling(source, options.get("like"), served, self._download)
            elif _loads_here(source):
                new = to_network(source, loading)
            else:
                call.board, call.outputs = loading.board, list(loading.outputs or ()) or None
                call.shapes = {key: list(shape) for key, shape in loading.shapes.items()} or None
            return call, transfer.pack(call, new, limit)

        return await self._install(pack)

    def _download(self, name: str) -> Network:
        """On a worker thread. A module is checked against the whole of the network that it is to update."""
        document, data = frames.decode_call(trio.from_thread.run(self.call_for_bytes, Call("download", name)))
        return to_network(transfer.unpack(calls.decode(document, Call, "the REPLY"), data, None))

    async def _install(self, pack: Callable[[int], _Packed]) -> int:
        """`pack` runs on a worker thread, and is given the most bytes that the server takes."""
        self.check_open()
        if not (limit := self.link.limits.max_swap_bytes):
            raise RequestError(calls.NO_SWAP)
        call, data = await trio.to_thread.run_sync(pack, limit)
        transfer.check_size(len(msgspec.json.encode(call)) + sum(map(len, data)), limit)
        self.check_open()
        return int((await self.call(call, data))["version"])

    async def remove(self, name: str) -> None:
        await self.call(Call("remove", self._named(name).layout.name))

    async def clear_cache(self) -> None:
        await self.call(Call("clear_cache"))

    async def _pin(self, network: str | None) -> tuple[int, Release]:
        """A pin is lost with its connection, and requests for that version then fail."""
        name = self._named(network).layout.name
        answer = await self.call(Call("pin", name))
        pin = _Pin(self._known[answer["id"]], answer["version"], self.generation)
        self._pins.setdefault((name, pin.version), []).append(pin)
        return pin.version, functools.partial(self._unpin, pin)

    def _unpin(self, pin: _Pin) -> None:
        pin.users -= 1
        if not pin.users:
            self._pins[key := (pin.model.layout.name, pin.version)].remove(pin)
            if not self._pins[key]:
                del self._pins[key]
            if pin.generation == self.generation:
                self.tell(Call("unpin", *key))

    def statistics(self) -> ServerStatistics:
        answer = Future[ServerStatistics]()

        def ask() -> None:
            try:
                answer.set_result(trio.run(ask_statistics, self.route))
            except BaseException as error:
                answer.set_exception(error)

        thread = threading.Thread(target=ask)  # executors share a lock, which a signal handler might find held
        thread.start()
        thread.join()
        with os_errors_as(PoolClosed, "cannot ask for statistics"):
            return answer.result()


def _loads_here(source: object) -> bool:
    """Whether its bytes would not do: it is a built-in name, or ONNX with the external data that PyTorch writes."""
    if not isinstance(source, str | os.PathLike):
        return False
    return (isinstance(source, str) and source.startswith(PREFIX)) or os.path.exists(f"{os.fsdecode(source)}.data")


def _read_version(version: object) -> int:
    if not (isinstance(version, int | np.integer) and 0 < version < 1 << 32):
        raise RequestError(f"expected a version of 1 or more, got {version!r}")
    return int(version)


def connect(address: str, **options: Unpack[ClientOptions]) -> contextlib.AbstractAsyncContextManager[Client]:
    """Connect to a server, under trio or asyncio: `async with connect("unix:PATH") as pool`.

    The address may also be "tcp://HOST:PORT" or "tls://HOST:PORT". The options are `token`, `tls` (an ssl.SSLContext)
    and `reconnect` (the seconds to wait for a lost server). This raises PoolClosed if no server is there. Leaving the
    block normally waits for this client's requests.

    A client has the methods of a Pool, with these differences:

    - `networks` gives each network's `inputs`, `outputs`, `description` and `metadata`, but not its weights.
    - `statistics()` blocks while it asks the server.
    - The server checks `version`, `symmetry` and `key`, so after `submit` those errors arrive with the result.
    - A connection may have at most 65,536 positions unanswered, and 64 versions pinned.
    - `swap` and `add` read a path on the client's machine. An ONNX file's external data goes with it only if it is
      called `FILE.data`. Otherwise, pass `clpool.load(path)`.
    - A request larger than `max_request_bytes` is sent in pieces, which all use one version. `submit` then returns only
      when it has been answered, `submit_nowait` refuses it, a `seed` draws other transforms than in a pool, and a lost
      connection ends it.
    - A request that has been in five broken connections fails with PoolClosed. A new server numbers its versions from
      1, so requests with `version=` fail.
    """
    return open_in_any_loop(open_session(address, options), Client)


@contextlib.asynccontextmanager
async def open_session(address: str, options: ClientOptions) -> AsyncIterator[ClientSession]:
    route = route_to(address, **options)
    with os_errors_as(PoolClosed, f"cannot connect to {route.address}"):
        poller = Poller(enabled=system.usable_cores() > 2)
    with contextlib.closing(poller):
        link = await first_dial(route)
        try:
            async with open_background() as nursery:
                session = ClientSession(route, link, nursery, poller)
                try:
                    yield session
                    session.refuse_more()
                    await session.join()
                finally:
                    session.close()
                    link = session.link
        finally:
            await link.aclose()
