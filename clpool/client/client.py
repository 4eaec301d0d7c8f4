"""A server's pool, with the interface of a local one. It needs neither an OpenCL runtime nor the readers."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, Unpack, cast

import msgspec
import numpy as np
import trio

from clpool.api.alarm import Alarm
from clpool.api.blocking import Blocking
from clpool.api.callbacks import Callback, Callbacks, open_background
from clpool.api.options import RequestOptions, bad_callback, bad_name, read_options, unknown_network
from clpool.api.result import Result, cancellation, joined, unwrap
from clpool.api.signature import Signature
from clpool.api.sources import Source, Weights
from clpool.api.statistics import ServerStatistics
from clpool.api.ticket import Ticket
from clpool.client.dialing import ClientOptions, Link, Route, ask_statistics, first_dial, route_to
from clpool.client.session import UNANSWERED, Request, Session
from clpool.errors import PoolClosed, RequestError
from clpool.ipc import system
from clpool.network.arrays import Inputs
from clpool.network.graph import TensorSpec
from clpool.protocol import calls, frames, transfer
from clpool.protocol.calls import Call
from clpool.protocol.frames import Layout, Parameters

_PLAIN = Parameters()
_CANCELLED = cancellation()
_MOST_PRIORITY = (1 << 31) - 1


@dataclass(frozen=True)
class ServedNetwork:
    """What a client knows of a Network."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    description: str


class _Served(NamedTuple):
    layout: Layout
    signature: Signature


class Client:
    """Made by `connect`. Its methods are those of Pool; `outstanding` and the room are this connection's own."""

    def __init__(self, route: Route, link: Link, nursery: trio.Nursery) -> None:
        self._pid = system.pid
        self._closed = False
        self._served: dict[str, _Served] = {}
        self._known: dict[int, _Served] = {}
        self._pins: dict[tuple[str, int], list[tuple[int, _Served]]] = {}
        """For each pin on a name and version, the connection that holds it, and that version's tensors."""
        self._session = Session(route, link, self._learn)
        self._unfinished = 0
        """Requests that have not ended."""
        self._quiet = trio.lowlevel.ParkingLot()
        self._callbacks = Callbacks(nursery, self._check_quiet)
        self._callback_due = Alarm()
        self._learn(link.layouts)
        nursery.start_soon(self._session.run)
        nursery.start_soon(self._session.deadlines.enforce)
        nursery.start_soon(self._run_callbacks)

    @property
    def networks(self) -> Mapping[str, ServedNetwork]:
        layouts = (served.layout for served in self._served.values())
        return {x.name: ServedNetwork(dict(x.inputs), dict(x.outputs), x.description) for x in layouts}

    @property
    def outstanding(self) -> int:
        return min(self._session.rows, self.max_outstanding)

    @property
    def max_outstanding(self) -> int:
        return self._session.limits.max_rows

    def can_issue(self, rows: int = 1) -> bool:
        row_bytes = max((served.signature.widest_row for served in self._served.values()), default=1)
        return not self._closed and self._session.has_room(rows, rows * row_bytes)

    @trio.lowlevel.enable_ki_protection
    async def forward(self, inputs: Inputs, **options: Unpack[RequestOptions]) -> Result:
        request, timeout = self._prepare(inputs, options)
        if request.size > self._session.limits.max_request_bytes:
            return await self._in_pieces(request, options, timeout)
        return await self._evaluate(request, timeout)

    async def _evaluate(self, request: Request, timeout: float | None) -> Result:
        ended = Alarm()
        request.on_end = ended.ring
        self._session.submit(request, timeout, wait=True)
        self._unfinished += 1
        try:
            await ended.wait()
        finally:
            self._session.end(request, _CANCELLED)
            self._finish()
        outcome, request.outcome = request.outcome, None
        return unwrap(outcome)

    async def _in_pieces(self, whole: Request, options: RequestOptions, timeout: float | None) -> Result:
        """For a request past the server's limit on one message. A pin keeps all its pieces to one version."""
        step = whole.rows * (self._session.limits.max_request_bytes // 2) // whole.size or 1
        if whole.rows == 1:
            limit = self._session.limits.max_request_bytes
            raise RequestError(f"one position takes {whole.size:,} bytes, past the server's limit of {limit:,}")
        deadline, results = trio.current_time() + (math.inf if timeout is None else timeout), []
        async with contextlib.AsyncExitStack() as stack:
            self._unfinished += 1
            stack.callback(self._finish)
            version = whole.parameters.version or await stack.enter_async_context(self.pin(whole.layout.name))
            generation = self._session.generation
            for first in range(0, whole.rows, step):
                if generation != self._session.generation:
                    raise PoolClosed("the connection to the server ended between two pieces of the request")
                piece = slice(first, first + step)
                own = calls.options_for(piece, whole.rows, options)
                if isinstance(own.get("seed"), int | np.integer):
                    own["seed"] += first
                parameters = whole.parameters._replace(version=version, options=calls.encode_options(own))
                arrays = [array[piece] for array in whole.arrays]
                request = Request(whole.layout, arrays, len(arrays[0]), False, whole.choices, parameters)
                results.append(await self._evaluate(request, max(0, deadline - trio.current_time())))
        return joined(results)

    @trio.lowlevel.enable_ki_protection
    async def submit(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        await trio.lowlevel.checkpoint_if_cancelled()
        request, timeout = self._prepare(inputs, options, callback)
        if request.size > self._session.limits.max_request_bytes:
            # Admission comes with the last piece, and by then there is hardly anything left to wait for.
            result = await self._in_pieces(request, options, timeout)
            request.ended, request.outcome = True, result
            return self._issue(request, callback)
        self._session.submit(request, timeout, wait=True)
        if request.number:
            ticket = self._issue(request, callback)
            await trio.lowlevel.cancel_shielded_checkpoint()
            return ticket
        admitted = Alarm()
        request.on_admission = admitted.ring
        self._unfinished += 1
        try:
            await admitted.wait()
            if not request.number:
                unwrap(request.outcome)
            return self._issue(request, callback)
        except BaseException:
            self._session.end(request, _CANCELLED)
            raise
        finally:
            self._finish()

    @trio.lowlevel.enable_ki_protection
    def submit_nowait(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        request, timeout = self._prepare(inputs, options, callback)
        self._session.submit(request, timeout, wait=False)
        return self._issue(request, callback)

    def _issue(self, request: Request, callback: Callback | None) -> Ticket:
        if self._callbacks.closed:  # while `submit` was waking
            raise PoolClosed(UNANSWERED)
        ticket = Ticket(functools.partial(self._session.end, request, _CANCELLED))
        self._unfinished += 1

        def ended() -> None:
            ticket._end(request.outcome)
            request.outcome = None
            if callback is not None:
                self._callbacks.due.append((callback, ticket))
                self._callback_due.ring()
            self._finish()

        if request.ended:
            ended()
        else:
            request.on_end = ended
        return ticket

    def _prepare(
        self, inputs: Inputs, options: RequestOptions, callback: object = None
    ) -> tuple[Request, float | None]:
        self._check_open()
        if callback is not None and not callable(callback):
            raise bad_callback(callback)
        served, parameters, timeout = self._find(options.get("network")), _PLAIN, None
        wanted = served.signature.all_outputs
        if options:
            priority, timeout = read_options(options)
            parameters = _parameters(priority, options)
            if pins := self._pins.get((served.layout.name, parameters.version)):
                generation, served = pins[-1]
                if generation != self._session.generation:
                    raise RequestError(
                        f"the pin on version {parameters.version} was lost with the connection to the server"
                    )
            outputs = options.get("outputs")
            wanted = served.signature.all_outputs if outputs is None else served.signature.wanted(outputs)
        arrays, (rows, single, codes) = served.signature.check(inputs)
        return Request(served.layout, arrays, rows, single, codes + wanted, parameters), timeout

    def _find(self, name: str | None) -> _Served:
        if name is None and len(self._served) == 1:
            return next(iter(self._served.values()))
        if not isinstance(name, str) or name not in self._served:
            raise unknown_network(name, self._served)
        return self._served[name]

    def _learn(self, layouts: list[Layout]) -> None:
        self._served = {x.name: _Served(x, Signature(x.inputs, x.outputs)) for x in layouts}
        self._known |= {served.layout.id: served for served in self._served.values()}

    async def join(self) -> None:
        self._callbacks.check_outside()
        if self._unfinished or self._callbacks.unfinished:
            await self._quiet.park()
        await trio.lowlevel.checkpoint()

    def _finish(self) -> None:
        self._unfinished -= 1
        if not self._unfinished and self._quiet:
            self._check_quiet()

    def _check_quiet(self) -> None:
        if not self._unfinished and not self._callbacks.unfinished:
            self._quiet.unpark_all()

    async def swap(self, source: Source | Weights, network: str | None = None) -> int:
        """A path is one on this machine: the file's contents are sent. The server must allow it."""
        return await self._install(Call("swap", self._find(network).layout.name), source)

    async def add(self, name: str, source: Source) -> int:
        if not isinstance(name, str):
            raise bad_name(name)
        return await self._install(Call("add", name), source)

    async def _install(self, call: Call, source: Source | Weights) -> int:
        self._check_open()
        if not (limit := self._session.limits.max_swap_bytes):
            raise RequestError(calls.NO_SWAP)
        data = await trio.to_thread.run_sync(transfer.pack, call, source, limit)
        transfer.check_size(len(msgspec.json.encode(call)) + sum(map(len, data)), limit)
        self._check_open()
        return int((await self._session.call(call, data))["version"])

    async def remove(self, name: str) -> None:
        self._check_open()
        await self._session.call(Call("remove", self._find(name).layout.name))

    async def clear_cache(self) -> None:
        self._check_open()
        await self._session.call(Call("clear_cache"))

    @asynccontextmanager
    async def pin(self, network: str | None = None) -> AsyncIterator[int]:
        """As Pool.pin. A pin is lost with its connection, and requests for that version then fail."""
        self._check_open()
        session, name = self._session, self._find(network).layout.name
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
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(trio.run, ask_statistics, self._session.route).result()

    def _check_open(self) -> None:
        if system.pid != self._pid:
            raise PoolClosed("this client belongs to the process that opened it; open another after a fork")
        if self._closed:
            raise PoolClosed("the client is closed")

    async def _run_callbacks(self) -> None:
        while True:
            await (trio.lowlevel.checkpoint() if self._callbacks.due else self._callback_due.wait())
            self._callbacks.run()

    def _close(self) -> None:
        self._closed = True
        self._session.close()
        self._callbacks.close()


def _parameters(priority: int, options: RequestOptions) -> Parameters:
    version = options.get("version")
    if version is not None and not (isinstance(version, int | np.integer) and 0 < version < 1 << 32):
        raise RequestError(f"expected a version of 1 or more, got {version!r}")
    flags = 0 if options.get("cache", True) else frames.NO_CACHE
    rare = calls.encode_options(options) if "symmetry" in options or "key" in options else b""
    return Parameters(max(-_MOST_PRIORITY, min(priority, _MOST_PRIORITY)), version or 0, 0.0, flags, rare)


@asynccontextmanager
async def connect(address: str, **options: Unpack[ClientOptions]) -> AsyncIterator[Client]:
    """Use as `async with connect("unix:PATH") as pool`, or with "tcp://HOST:PORT" or "tls://HOST:PORT".

    Raises PoolClosed if no server is there. Leaving the block normally waits for this client's requests.
    """
    route = route_to(address, **options)
    link = await first_dial(route)
    try:
        async with open_background() as nursery:
            client = Client(route, link, nursery)
            try:
                yield client
                client._closed = True
                await client.join()
            finally:
                client._close()
    finally:
        await trio.aclose_forcefully(link.channel.stream)


class BlockingClient(Blocking):
    """`connect` for threads, asyncio and worker processes: `with BlockingClient(address) as pool`.

    Any thread may call it. Each process opens its own.
    """

    def __init__(self, address: str, **options: Unpack[ClientOptions]) -> None:
        super().__init__(connect(address, **options))

    def statistics(self) -> ServerStatistics:
        """The whole server's."""
        return cast(Client, self._pool).statistics()
