"""`start_server`: a server in a child process, for programs that use multiprocessing."""

import contextlib
import os
import shutil
import threading
import warnings
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple, Self, Unpack

import structlog
import trio

from clpool.api.sources import Source, to_network
from clpool.errors import DeviceError, Error, first_error, os_errors_as
from clpool.ipc import local, signals, system
from clpool.ipc.subprocess import Child, ControlChannel, pack, unpack
from clpool.log import log
from clpool.pool.opening import DEFAULT_NAME, Networks, open_session
from clpool.pool.settings import Options, Settings, read_settings
from clpool.serve.listeners import Listeners, open_listeners
from clpool.serve.logs import LogWriter
from clpool.serve.main import prepare_process, stop_on_signals
from clpool.serve.server import Server
from clpool.serve.settings import ServerSettings, server_settings

_EXIT_SECONDS = 10  # beyond the drain


class _Event(NamedTuple):
    """Something that the server has logged, or with `category` a Python warning."""

    level: str
    text: str
    fields: dict[str, Any]
    category: type[Warning] | None = None


class ChildServer:
    """Made by `start_server`. It ends with its `with` block, with `close`, or with the process that started it."""

    def __init__(self, networks: Networks, options: Options) -> None:
        pool_settings = read_settings(options)
        sources = dict(networks) if isinstance(networks, Mapping) else {DEFAULT_NAME: networks}
        for name, source in sources.items():
            if not isinstance(source, str | os.PathLike):
                sources[name] = to_network(source)
        self._pid = system.pid
        with os_errors_as(DeviceError, "the server did not start"), contextlib.ExitStack() as undo:
            path = undo.enter_context(local.private_path())
            self.address = f"unix:{path}"
            """For `connect` and BlockingClient. Only this user can reach it."""
            self._settings = server_settings(listen=[self.address], allow_swap=True)
            # The variable is meant for other servers, and this one's clients may not have it.
            self._child = undo.enter_context(Child(f"{__name__}:main", {"CLPOOL_TOKEN": ""}, any_thread=True))
            with pack(sources) as packed:
                self._child.send((os.path.dirname(path), self._settings, pool_settings), [packed.fileno()])
                self._child.channel.socket.settimeout(None)
                self._wait_until_serving()
            self._undo = undo.pop_all()
        self._relay = threading.Thread(target=self._relay_events, name="clpool-server-log", daemon=True)
        self._relay.start()

    def _wait_until_serving(self) -> None:
        try:
            while isinstance(message := self._receive(), _Event):
                _report(message)
        except (EOFError, OSError):
            raise DeviceError(f"the server did not start: {self._child.exit_reason()}") from None
        if message is not None:
            raise message

    def _receive(self) -> Any:
        channel = self._child.channel
        signals.wait(lambda seconds: seconds is None or system.wait_readable(channel.socket, seconds))
        return channel.receive()

    def _relay_events(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                try:
                    _report(self._child.channel.receive())
                except Warning as warning:  # the host has made warnings errors, and this thread has nobody to tell
                    log().warning("python_warning", text=str(warning))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._shut(abandon=error_type is not None)

    def close(self) -> None:
        """Answer the requests that the server has taken, and end it."""
        self._shut(abandon=False)

    def _shut(self, abandon: bool) -> None:
        if system.pid != self._pid:
            return
        with self._undo:
            try:
                if not abandon:
                    with contextlib.suppress(OSError):
                        self._child.channel.send(None)
                    signals.join(self._relay, self._settings.drain_timeout + _EXIT_SECONDS)
            finally:
                self._child.kill()
                self._relay.join(_EXIT_SECONDS)


def start_server(networks: Networks, **options: Unpack[Options]) -> ChildServer:
    """Start a server in a process of its own: `with start_server(net) as server`.

    It takes the arguments of `open_pool`, and returns once the server is ready. Clients connect to `server.address`,
    and may swap its networks. The server's log events and warnings appear in this process.
    """
    return ChildServer(networks, options)


def _report(event: _Event) -> None:
    if event.category is not None:
        warnings.warn(event.text, event.category, stacklevel=5)
    else:
        getattr(log(), event.level)(event.text, **event.fields)


def main(channel: ControlChannel) -> None:
    """In the child. It sends None once it is serving, or else the error; and it drains when it is sent anything."""
    (folder, settings, pool_settings), (file,) = channel.receive_with_files()
    sources = unpack(file)
    os.close(file)

    writer = LogWriter[object](channel.send)  # a parent that is stopped must not stop the server

    def forward(_: object, level: str, event: MutableMapping[str, Any]) -> str:
        writer.put(_Event("error" if level == "exception" else level, event.pop("event"), dict(event)))
        raise structlog.DropEvent

    structlog.configure(processors=[structlog.processors.format_exc_info, forward])
    warnings.showwarning = lambda text, category, *_, **__: writer.put(_Event("warning", str(text), {}, category))
    prepare_process(settings)
    try:
        with open_listeners(settings) as listeners:
            trio.run(_serve, channel, writer, sources, settings, pool_settings, listeners)
    except* Error as errors:
        writer.put(first_error(errors))
    finally:
        writer.flush()
        shutil.rmtree(folder, ignore_errors=True)


async def _serve(
    channel: ControlChannel,
    writer: LogWriter[object],
    sources: dict[str, Source],
    settings: ServerSettings,
    pool_settings: Settings,
    listeners: Listeners,
) -> None:
    async def drain_when_told(server: Server) -> None:
        await trio.lowlevel.wait_readable(channel.socket)
        server.stopping.set()

    async with trio.open_nursery() as nursery:
        await nursery.start(stop_on_signals, lambda: None, nursery.cancel_scope)
        async with open_session(sources, pool_settings) as pool:
            sources.clear()  # or they would stay in memory after a swap
            server = Server(pool, settings, listeners)
            nursery.start_soon(drain_when_told, server)
            writer.flush()
            channel.send(None)
            await server.run()
        nursery.cancel_scope.cancel()
