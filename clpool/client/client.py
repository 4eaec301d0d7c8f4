"""A server's pool, with the interface of a local one. It needs neither an OpenCL runtime nor the readers."""

import functools
import math
import os
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Unpack

import msgspec
import numpy as np
import trio

from clpool.api.callbacks import open_background
from clpool.api.evaluator import Evaluator
from clpool.api.loops import open_in_any_loop
from clpool.api.options import RequestOptions, read_options, unknown_network
from clpool.api.pieces import start_in_pieces
from clpool.api.request import Request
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
from clpool.client.dialing import ClientOptions, Link, Route, ask_statistics, first_dial, route_to
from clpool.client.direct import DirectPath
from clpool.client.served import Served, ServedNetwork
from clpool.client.session import Session, Wire
from clpool.errors import PoolClosed, RequestError, os_errors_as
from clpool.network.arrays import Inputs
from clpool.network.builtin import PREFIX
from clpool.network.network import Network
from clpool.network.torch import is_module
from clpool.protocol import calls, frames, infer, transfer
from clpool.protocol.calls import Call
from clpool.protocol.frames import Layout
from clpool.protocol.infer import Parameters

_Packed = tuple[Call, list[bytes | memoryview]]

_PLAIN = Parameters()
_MOST_PRIORITY = (1 << 31) - 1


class Client(Evaluator[Served]):
    """Made by `connect`. Its methods are those of Pool; `outstanding` and the room are this connection's own."""

    _forked_message = "this client belongs to the process that opened it; after a fork, use a BlockingClient"

    def __init__(self, route: Route, link: Link, nursery: trio.Nursery) -> None:
        self._session = Session(route, link, self._learn, nursery)
        super().__init__(self._session)
        self._direct = DirectPath(self._session)
        self._served: dict[str, Served] = {}
        self._known: dict[int, Served] = {}
        self._pins: dict[tuple[str, int], list[tuple[int, Served]]] = {}
        """For each pin on a name and version, the connection that holds it, and that version's tensors."""
        self._generation = 0
        """The connection that `_served` was learnt from."""
        self._learn(link.layouts)

    @property
    def networks(self) -> Mapping[str, ServedNetwork]:
        return {name: served.describe() for name, served in self._served.items()}

    def _widest_row(self) -> int:
        return max((served.widest_row for served in self._served.values()), default=1)

    def _prepare(self, inputs: Inputs, options: RequestOptions) -> Request[Served]:
        if not options:
            served, parameters, timeout, wanted, order = self._find(None), _PLAIN, None, None, None
        else:
            priority, timeout = read_options(options)
            parameters, name = _parameters(priority, options), options.get("network")
            served = self._find_version(name, parameters.version) if parameters.version else self._find(name)
            wanted, order = (None, None) if (outputs := options.get("outputs")) is None else served.wanted(outputs)
        if served.lost is not None:
            raise served.loss()
        data, (rows, row_bytes, single, header, _) = served.check(inputs)
        header = header if wanted is None else header[: len(data)] + wanted
        row_bytes += math.ceil(len(parameters.options) / (rows or 1))
        request = Request(served, data, rows, row_bytes, single, header, self._session.clock())
        request.order = order
        if timeout is not None:
            request.deadline = request.arrived + timeout
        if rows * row_bytes <= self._session.link.limits.max_request_bytes:
            request.details = Wire(served.head(rows, header, parameters))
        else:
            request.details = parameters, options
        return request

    def _start(self, request: Request[Served], wait: bool = True) -> None:
        admission = self._session.admission
        if not wait and not (type(request.details) is Wire and admission.has_room(request.rows, request.row_bytes)):
            raise admission.full(request.rows)
        if type(request.details) is Wire:
            self._session.start(request)
        else:
            self._start_in_pieces(request)

    def _start_in_pieces(self, whole: Request[Served]) -> None:
        """For a request past the server's limit on one message. A pin keeps all its pieces to one version."""
        session, limit = self._session, self._session.link.limits.max_request_bytes
        if whole.rows == 1:
            raise RequestError(f"one position takes {whole.row_bytes:,} bytes, past the server's limit of {limit:,}")
        (parameters, options), whole.details = whole.details, None
        generations: set[int] = set()

        def start_piece(piece: Request[Served], rows: slice, version: int) -> None:
            generations.add(session.generation)
            if len(generations) > 1:
                raise PoolClosed("the connection to the server ended between two pieces of the request")
            own = calls.options_for(rows, whole.rows, options)
            if isinstance(own.get("seed"), int | np.integer):
                own["seed"] += rows.start
            pinned = parameters._replace(version=version, options=calls.encode_options(own))
            piece.details = Wire(piece.model.head(piece.rows, piece.header, pinned))
            session.start(piece)

        pin = nullcontext(parameters.version) if parameters.version else self._pin(whole.model.layout.name)
        start_in_pieces(session, whole, limit // 2 // whole.row_bytes or 1, start_piece, pin)

    def _find(self, name: str | None) -> Served:
        if name is None and len(self._served) == 1:
            return next(iter(self._served.values()))
        if not isinstance(name, str) or name not in self._served:
            raise unknown_network(name, self._served)
        return self._served[name]

    def _find_version(self, name: str | None, version: int) -> Served:
        """A pinned version outlives the removal of its network."""
        if name is None:
            names = self._served.keys() | {pinned for pinned, number in self._pins if number == version}
            if len(names) != 1:
                raise unknown_network(None, sorted(names))
            (name,) = names
        if not (isinstance(name, str) and (pins := self._pins.get((name, version)))):
            return self._find(name)
        generation, served = pins[-1]
        if generation != self._session.generation:
            raise RequestError(f"the pin on version {version} was lost with the connection")
        return served

    def _learn(self, layouts: list[Layout]) -> None:
        session, before = self._session, self._served
        self._served = {layout.name: Served(layout) for layout in layouts}
        self._known |= {served.layout.id: served for served in self._served.values()}
        reconnected, self._generation = self._generation != session.generation, session.generation
        for name, served in self._served.items():
            if name in before:
                served.succeed(before[name])
            elif reconnected and len(before) == len(layouts) == 1:  # requests that name no network would go to it
                served.succeed(*before.values())
            if served.lost is not None:
                for request in [*reversed(session.admission.waiting), *session.requests]:
                    if request.model.layout.name == name:
                        session.end(request, served.loss())

    async def wait_ready(self) -> None:
        """As Pool.wait_ready. A server too old to build kernels in the background is always ready."""
        self._check_open()
        if calls.WAIT_READY in self._session.link.features:
            await self._session.call(Call("wait_ready"))
        else:
            await trio.lowlevel.checkpoint()

    async def swap(self, source: Source | Weights, network: Names = None) -> int:
        """A path is one on this machine: the file's contents are sent. The server must allow it."""
        layouts = [self._find(name).layout for name in swapped_names(source, network)]

        def resolve(layout: Layout) -> object:
            """A module's state is checked here, where PyTorch is. Plain weights go as they are."""
            if is_module(source) or (is_weights(source) and "module_record" in layout.metadata) or _loads_here(source):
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
        document, data = frames.decode_call(trio.from_thread.run(self._session.call_for_bytes, Call("download", name)))
        return to_network(transfer.unpack(calls.decode(document, Call, "the REPLY"), data, None))

    async def _install(self, pack: Callable[[int], _Packed]) -> int:
        """`pack` runs on a worker thread, and is given the most bytes that the server takes."""
        self._check_open()
        if not (limit := self._session.link.limits.max_swap_bytes):
            raise RequestError(calls.NO_SWAP)
        call, data = await trio.to_thread.run_sync(pack, limit)
        transfer.check_size(len(msgspec.json.encode(call)) + sum(map(len, data)), limit)
        self._check_open()
        return int((await self._session.call(call, data))["version"])

    async def remove(self, name: str) -> None:
        self._check_open()
        await self._session.call(Call("remove", self._find(name).layout.name))

    async def clear_cache(self) -> None:
        self._check_open()
        await self._session.call(Call("clear_cache"))

    def pin(self, network: str | None = None) -> AbstractAsyncContextManager[int]:
        """As Pool.pin. A pin is lost with its connection, and requests for that version then fail."""
        self._check_open()
        return self._pin(self._find(network).layout.name)

    @asynccontextmanager
    async def _pin(self, name: str) -> AsyncIterator[int]:
        session = self._session
        answer = await session.call(Call("pin", name))
        key, pin = (name, answer["version"]), (session.generation, self._known[answer["id"]])
        self._pins.setdefault(key, []).append(pin)
        try:
            yield key[1]
        finally:
            self._pins[key].remove(pin)
            if not self._pins[key]:
                del self._pins[key]
            session.after_waiting(functools.partial(self._unpin, pin[0], *key))

    def _unpin(self, generation: int, name: str, version: int) -> None:
        if generation == self._session.generation:
            self._session.tell(Call("unpin", name, version))

    def statistics(self) -> ServerStatistics:
        """The whole server's. This blocks the thread while it asks, on a connection of its own."""
        with os_errors_as(PoolClosed, "cannot ask for statistics"), ThreadPoolExecutor(1) as thread:
            return thread.submit(trio.run, ask_statistics, self._session.route).result()


def _loads_here(source: object) -> bool:
    """Whether its bytes would not do: it is a built-in name, or ONNX with the external data that PyTorch writes."""
    if not isinstance(source, str | os.PathLike):
        return False
    return (isinstance(source, str) and source.startswith(PREFIX)) or os.path.exists(f"{os.fsdecode(source)}.data")


def _parameters(priority: int, options: RequestOptions) -> Parameters:
    version = options.get("version")
    if version is not None and not (isinstance(version, int | np.integer) and 0 < version < 1 << 32):
        raise RequestError(f"expected a version of 1 or more, got {version!r}")
    flags = 0 if options.get("cache", True) else infer.NO_CACHE
    rare = calls.encode_options(options) if "symmetry" in options or "key" in options else b""
    return Parameters(max(-_MOST_PRIORITY, min(priority, _MOST_PRIORITY)), version or 0, 0.0, flags, rare)


def connect(address: str, **options: Unpack[ClientOptions]) -> AbstractAsyncContextManager[Client]:
    """Connect to a server, under trio or asyncio: `async with connect("unix:PATH") as pool`.

    The address may also be "tcp://HOST:PORT" or "tls://HOST:PORT". The options are `token`, `tls` (an ssl.SSLContext)
    and `reconnect` (the seconds to wait for a lost server). This raises PoolClosed if no server is there. Leaving the
    block normally waits for this client's requests.
    """
    return open_in_any_loop(run_client(address, options))


@asynccontextmanager
async def run_client(address: str, options: ClientOptions) -> AsyncIterator[Client]:
    route = route_to(address, **options)
    link = await first_dial(route)
    try:
        async with open_background() as nursery:
            client = Client(route, link, nursery)
            try:
                yield client
                client._session.refuse_more()
                await client.join()
            finally:
                client._session.close()
                link = client._session.link
    finally:
        await link.aclose()
