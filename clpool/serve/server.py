"""A pool on sockets: accepts connections, keeps them told of the networks, and drains them at the end."""

import contextlib
import functools
import importlib.util
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, cast

import trio

from clpool.api.sources import Source, Weights
from clpool.api.statistics import ServerStatistics
from clpool.errors import PoolClosed, PoolFull, RequestError
from clpool.log import log
from clpool.pool.core import Core
from clpool.pool.pool import Pool
from clpool.protocol import frames
from clpool.serve.catalog import Catalog
from clpool.serve.connection import Connection
from clpool.serve.fair import FairQueue
from clpool.serve.settings import ServerSettings
from clpool.transport import addresses
from clpool.transport.addresses import Address
from clpool.transport.channel import BROKEN

Handler = Callable[[trio.abc.Stream, trio.SocketStream], Awaitable[object]]
"""Serves a connection, given its stream and the socket under that."""

_MAX_WINDOW_ROWS = 1 << 16
_REFUSAL_SECONDS = 0.1
_HTTP_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class Listeners(NamedTuple):
    """Listening sockets, and what guards them."""

    sockets: dict[Address, socket.socket]
    token: bytes
    tls: ssl.SSLContext | None
    close: Callable[[], object]


@contextlib.contextmanager
def open_listeners(settings: ServerSettings) -> Iterator[Listeners]:
    """This comes before the pool opens, so that a mistake shows at once, and early clients wait their turn."""
    wanted = [addresses.parse_address(text) for text in settings.listen]
    if settings.http:
        if not (importlib.util.find_spec("hypercorn") and importlib.util.find_spec("starlette")):
            raise RequestError("--http needs hypercorn and starlette: install clpool with its `http` extra")
        wanted.append(addresses.parse_host("https" if settings.tls_certificate else "http", settings.http))
    if not wanted:
        raise RequestError("there is nowhere to listen: give --listen unix:PATH, --listen tcp://HOST:PORT or --http")
    if bool(settings.tls_certificate or settings.tls_key) != any(address.secure for address in wanted):
        raise RequestError("a tls:// address needs --tls-certificate, and a certificate needs tls:// or --http")
    token = addresses.read_token(settings.token_file or None)
    tls = _tls_context(settings) if any(address.secure for address in wanted) else None
    with contextlib.ExitStack() as stack:
        sockets = dict(stack.enter_context(addresses.listening(address, bool(token))) for address in wanted)
        yield Listeners(sockets, token, tls, stack.close)


def _tls_context(settings: ServerSettings) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_certificate, settings.tls_key or None, password="")
    except OSError as error:
        raise RequestError(f"cannot load the certificate {settings.tls_certificate} with its key: {error}") from None
    return context


class Server:
    def __init__(self, core: Core, settings: ServerSettings, listeners: Listeners) -> None:
        self.pool = Pool(core)
        self.settings = settings
        self.token = listeners.token
        self.log = log()
        self.catalog = Catalog(core)
        self.queue = FairQueue(self.catalog)
        self.limits = frames.Limits(
            max_rows=min(self.catalog.max_rows, _MAX_WINDOW_ROWS),
            max_bytes=min(self.catalog.max_bytes, settings.max_request_bytes),
            max_request_bytes=settings.max_request_bytes,
            max_swap_bytes=settings.max_swap_bytes if settings.allow_swap else 0,
        )
        self.greeting = frames.encode_greeting(self.limits, self.catalog.current())
        self.held = 0
        """Bytes of requests and replies, for all connections."""
        self.streams: set[trio.SocketStream] = set()
        self.stopping = trio.Event()
        """Set it to drain."""
        self._listeners = listeners
        self._connections: set[Connection] = set()

    async def run(self) -> None:
        """Serve until `stopping` is set and the requests already taken have been answered."""
        http = None
        if self.settings.http:
            from clpool.serve.http import Http

            http = Http(self)
        async with trio.open_nursery() as background:
            background.start_soon(self.queue.run)
            async with trio.open_nursery() as connections:
                async with trio.open_nursery() as accepting:
                    for address, listening in self._listeners.sockets.items():
                        handler = http.serve if http and address.scheme.startswith("http") else self._serve
                        listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening.dup()))
                        accept = functools.partial(self._accept, address, handler)
                        await accepting.start(
                            functools.partial(trio.serve_listeners, accept, [listener], handler_nursery=connections)
                        )
                    self.log.info("listening", addresses=[str(address) for address in self._listeners.sockets])
                    await self.stopping.wait()
                    accepting.cancel_scope.cancel()
                self._listeners.close()  # a successor can listen while this one drains
                self.log.info("draining", connections=len(self.streams))
                for connection in self._connections:
                    connection.close(_shutting_down())
                if http is not None:
                    await http.drain()
                connections.cancel_scope.relative_deadline = self.settings.drain_timeout
            if connections.cancel_scope.cancelled_caught:
                self.log.warning("drain_cut_short", seconds=self.settings.drain_timeout)
            background.cancel_scope.cancel()

    async def _accept(self, address: Address, handler: Handler, raw: trio.SocketStream) -> None:
        """Whatever goes wrong here, it costs only this connection."""
        try:
            stream: trio.abc.Stream = raw
            if address.secure:
                stream = trio.SSLStream(
                    raw, cast(ssl.SSLContext, self._listeners.tls), server_side=True, https_compatible=True
                )
            if len(self.streams) >= self.settings.max_connections:
                await self._turn_away(address, stream)
            else:
                self.streams.add(raw)
                addresses.prepare(raw)
                await handler(stream, raw)
        except* trio.TooSlowError:
            self.log.warning("client_stalled", seconds=self.settings.stall_timeout)
        except* BROKEN:
            pass
        except* Exception:
            self.log.exception("connection_failed")
        finally:
            self.streams.discard(raw)

    async def _turn_away(self, address: Address, stream: trio.abc.Stream) -> None:
        full = PoolFull(f"the server has its most connections, {self.settings.max_connections}")
        with trio.move_on_after(_REFUSAL_SECONDS):
            await stream.send_all(_HTTP_REFUSAL if address.scheme.startswith("http") else frames.encode_error(0, full))
            await stream.receive_some()  # unread, the client's first words would turn the close into a reset

    async def _serve(self, stream: trio.abc.Stream, _: trio.SocketStream) -> None:
        connection = Connection(self, stream)
        if self.stopping.is_set():
            connection.close(_shutting_down())
        self._connections.add(connection)
        try:
            await connection.run()
        finally:
            self._connections.remove(connection)

    def check_size(self, size: int) -> None:
        if size > self.limits.max_request_bytes:
            raise RequestError(
                f"the request's inputs and outputs are past the limit of {self.limits.max_request_bytes:,} bytes"
            )

    async def install(self, name: str, source: Source | Weights, *, new: bool = False) -> int:
        version = await (self.pool.add(name, cast(Source, source)) if new else self.pool.swap(source, name))
        self._announce()
        return version

    async def remove(self, name: str) -> None:
        """The requests that have come for it enter the pool first, which will answer them."""
        for job in self.queue.waiting_for(name):
            while job.entered is not None:
                await trio.sleep(0.01)
        await self.pool.remove(name)
        self._announce()

    def _announce(self) -> None:
        self.greeting = frames.encode_greeting(self.limits, self.catalog.current())
        for connection in self._connections:
            if connection.greeted:
                connection.channel.withdraw("greeting")  # one that is still unsent is out of date
                connection.channel.send(self.greeting, "greeting")

    def statistics(self) -> ServerStatistics:
        fields: dict[str, Any] = vars(self.pool.statistics())
        return ServerStatistics(**fields, connections=len(self.streams), backlog=self.queue.backlog)


def _shutting_down() -> PoolClosed:
    return PoolClosed("the server is shutting down")
