"""A pool on sockets: accepts connections, keeps them told of the networks, and drains them at the end."""

import functools
import ssl
from collections.abc import Awaitable, Callable
from typing import cast

import trio

from clpool.errors import PoolFull
from clpool.pool.pool import PoolSession
from clpool.protocol import frames
from clpool.serve import descriptors
from clpool.serve.connection import Connection
from clpool.serve.listeners import Listeners
from clpool.serve.service import Service
from clpool.serve.settings import ServerSettings
from clpool.transport import addresses
from clpool.transport.addresses import Address
from clpool.transport.channel import BROKEN

Handler = Callable[[trio.abc.Stream, trio.SocketStream], Awaitable[object]]
"""Serves a connection, given its stream and the socket under that."""

_REFUSAL_SECONDS = 0.1
_MAX_REFUSALS = 16  # at a time. Each holds a descriptor, so further connections are closed without a word
_RETRY_SECONDS = 0.1
_HTTP_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class Server:
    def __init__(self, pool: PoolSession, settings: ServerSettings, listeners: Listeners) -> None:
        self.service = Service(pool, settings, listeners.token)
        self.service.announce = self._announce
        self.settings = settings
        self.log = self.service.log
        self.stopping = trio.Event()
        """Set it to drain."""
        self._listeners = listeners
        self._connections: set[Connection] = set()
        self._refusals = 0

    async def run(self) -> None:
        """Serve until `stopping` is set and the requests already taken have been answered."""
        http = None
        if self.settings.http:
            from clpool.serve.http import Http

            http = Http(self.service)
        async with trio.open_nursery() as connections:
            async with trio.open_nursery() as accepting:
                for address, listening in self._listeners.sockets.items():
                    handler = (
                        http.serve
                        if http and address.scheme.startswith("http")
                        else functools.partial(self._serve, address)
                    )
                    listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening.dup()))
                    accepting.start_soon(self._listen, listener, address, handler, connections)
                self.log.info("listening", addresses=[str(address) for address in self._listeners.sockets])
                await self.stopping.wait()
                accepting.cancel_scope.cancel()
            self._listeners.close()  # a successor can listen while this one drains
            self.log.info("draining", connections=self.service.connections)
            notice = self.service.begin_drain()
            for connection in self._connections:
                connection.close(notice)
            if http is not None:
                await http.drain()
            connections.cancel_scope.relative_deadline = self.settings.drain_timeout
        if connections.cancel_scope.cancelled_caught:
            self.log.warning("drain_cut_short", seconds=self.settings.drain_timeout)

    async def _listen(
        self, listener: trio.SocketListener, address: Address, handler: Handler, connections: trio.Nursery
    ) -> None:
        failing = False
        async with listener:
            while True:
                try:
                    connections.start_soon(self._accept, address, handler, await listener.accept())
                    failing = False
                except OSError as error:  # the whole machine may be out of descriptors or memory for a while
                    if not failing:
                        self.log.warning("accept_failed", address=str(address), reason=error.strerror)
                    failing = True
                    await trio.sleep(_RETRY_SECONDS)

    async def _accept(self, address: Address, handler: Handler, raw: trio.SocketStream) -> None:
        """Whatever goes wrong here, it costs only this connection."""
        try:
            await addresses.check_secret(address, raw)
            stream: trio.abc.Stream = raw
            if address.secure:
                stream = trio.SSLStream(
                    raw, cast(ssl.SSLContext, self._listeners.tls), server_side=True, https_compatible=True
                )
            if self.service.connections >= self.settings.max_connections:
                reason = f"the server has its most connections, {self.settings.max_connections}"
                await self._turn_away(address, stream, reason)
            elif not descriptors.allows_connection(raw.socket.fileno()):
                reason = f"the server's limit on open files allows no more than {self.service.connections} connections"
                await self._turn_away(address, stream, reason)
            else:
                self.service.connections += 1
                try:
                    addresses.prepare(raw)
                    await handler(stream, raw)
                finally:
                    self.service.connections -= 1
        except* trio.TooSlowError:
            self.log.warning("client_stalled", seconds=self.settings.stall_timeout)
        except* BROKEN:
            pass
        except* Exception:
            self.log.exception("connection_failed")
        finally:
            raw.socket.close()

    async def _turn_away(self, address: Address, stream: trio.abc.Stream, reason: str) -> None:
        if self._refusals >= _MAX_REFUSALS:
            return
        refusal = _HTTP_REFUSAL if address.scheme.startswith("http") else frames.encode_error(0, PoolFull(reason))
        self._refusals += 1
        try:
            with trio.move_on_after(_REFUSAL_SECONDS):
                await stream.send_all(refusal)
                await stream.receive_some()  # unread, the client's first words would turn the close into a reset
        finally:
            self._refusals -= 1

    async def _serve(self, address: Address, stream: trio.abc.Stream, _: trio.SocketStream) -> None:
        connection = Connection(self.service, stream, owner=address.scheme == "unix")
        if self.service.drain_notice is not None:
            connection.close(self.service.drain_notice)
        self._connections.add(connection)
        try:
            await connection.run()
        finally:
            self._connections.remove(connection)

    def _announce(self) -> None:
        for connection in self._connections:
            connection.announce()
