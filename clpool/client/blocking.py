"""The client for threads and worker processes."""

import threading
import weakref
from typing import Unpack, cast

from clpool.api.blocking import Blocking, Threads
from clpool.api.statistics import ServerStatistics
from clpool.client.client import ClientSession, open_session
from clpool.client.connect import ClientOptions
from clpool.errors import PoolClosed, RequestError
from clpool.ipc import system
from clpool.transport import addresses


class BlockingClient(Blocking):
    """A client that any thread may call: `with BlockingClient(address) as pool`. The arguments are those of `connect`.

    A copy made by pickling or by a fork connects on first use, and inherits no requests or pins. A client that is
    garbage collected closes once its requests have ended.
    """

    def __init__(self, address: str, **options: Unpack[ClientOptions]) -> None:
        self.__setstate__((addresses.anchored(address), options))
        self._connect()

    def __getstate__(self) -> tuple[str, ClientOptions]:
        if self._options.get("tls") is not None:
            raise RequestError("a client with tls= cannot be pickled; set $SSL_CERT_FILE, or open one in each process")
        return self._address, self._options

    def __setstate__(self, state: tuple[str, ClientOptions]) -> None:
        self._address, self._options = state
        self._closed = False
        self._connected: Threads | None = None
        self._connecting = threading.RLock()
        _clients.add(self)

    @property
    def _threads(self) -> Threads:  # type: ignore[override]
        return self._connected or self._connect()

    def _connect(self) -> Threads:
        with self._connecting:
            if self._connected is None and not self._closed:
                threads = Threads(open_session(self._address, self._options), self)
                if self._connected is None and not self._closed:
                    self._connected = threads
                else:  # a signal handler has used or closed the client meanwhile
                    threads.close(abandon=True)
            if self._connected is None:
                raise PoolClosed("the client is closed")
            return self._connected

    def _shut(self, abandon: bool) -> None:
        with self._connecting:
            self._closed = True
        if self._connected is not None:
            self._connected.close(abandon)

    def statistics(self) -> ServerStatistics:
        """Return the statistics of the whole server, which cover its other clients too."""
        return cast(ServerStatistics, super().statistics())

    def _forget_parent(self) -> None:
        self._connecting = threading.RLock()
        threads, self._connected = self._connected, None
        if threads is not None:
            cast(ClientSession, threads.bridge.session).link.channel.close_in_fork()


_clients = weakref.WeakSet[BlockingClient]()


def _after_fork() -> None:
    for client in list(_clients):
        client._forget_parent()


system.on_fork(after_in_child=_after_fork)
