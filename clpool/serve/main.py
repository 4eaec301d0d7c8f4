"""A server as a process of its own: its logs, its signals and its files."""

import contextlib
import gc
from collections.abc import Callable, Mapping

import structlog
import trio

from clpool.ipc import system
from clpool.network.builtin import PREFIX
from clpool.pool.opening import open_session
from clpool.pool.settings import Settings
from clpool.serve import descriptors
from clpool.serve.listeners import Listeners, open_listeners
from clpool.serve.logs import log_to_standard_error
from clpool.serve.private import Parent, private_settings
from clpool.serve.server import Server
from clpool.serve.settings import NetworkFile, ServerSettings
from clpool.serve.watch import signature, watch

_YOUNG_OBJECTS = 20_000  # more than the requests in flight usually hold, so that the collector seldom looks at them


def run(
    networks: Mapping[str, NetworkFile], settings: ServerSettings, pool_settings: Settings, private: bool = False
) -> None:
    """Returns after SIGTERM or SIGINT, once drained. A second signal, or one while starting, stops it at once."""
    prepare_process(settings)
    parent = Parent() if private else None
    with (
        private_settings(settings) if private else contextlib.nullcontext(settings) as settings,
        log_to_standard_error(settings),
    ):
        with open_listeners(settings) as listeners:
            trio.run(_serve, networks, settings, pool_settings, listeners, parent)
        structlog.get_logger().info("stopped")


def prepare_process(settings: ServerSettings) -> None:
    descriptors.raise_limit(settings.max_connections)
    gc.freeze()
    # Full collections stay about as frequent as by default, since each ended HTTP connection leaves reference cycles.
    gc.set_threshold(_YOUNG_OBJECTS, 1, 0)


async def stop_on_signals(
    running: Callable[[], Server | None], scope: trio.CancelScope, task_status: trio.TaskStatus[None]
) -> None:
    """The first signal drains the server that is running. Without one, or a second time, it cancels `scope`."""
    with trio.open_signal_receiver(*system.STOP_SIGNALS) as signals:
        task_status.started()
        async for _ in signals:
            if (server := running()) is None or server.stopping.is_set():
                scope.cancel()
            else:
                server.stopping.set()


async def _serve(
    files: Mapping[str, NetworkFile],
    settings: ServerSettings,
    pool_settings: Settings,
    listeners: Listeners,
    parent: Parent | None,
) -> None:
    server: Server | None = None

    async with trio.open_nursery() as nursery:
        await nursery.start(stop_on_signals, lambda: server, nursery.cancel_scope)
        if parent is not None:
            nursery.start_soon(parent.cancel_when_gone, nursery.cancel_scope)
        signatures = {name: signature(source.file) for name, source in files.items()}
        networks = await trio.to_thread.run_sync(
            lambda: {name: source.load() for name, source in files.items()},
            abandon_on_cancel=True,
        )
        async with open_session(networks, pool_settings) as pool, trio.open_nursery() as watchers:
            networks.clear()  # or they would stay in memory after a swap
            server = Server(pool, settings, listeners)
            for name, source in files.items():
                if settings.watch and not source.file.startswith(PREFIX):
                    watchers.start_soon(watch, server.service, name, source, signatures[name])
            if parent is not None:
                server.service.reads_paths = True
                parent.tell(settings.listen[0])
            await server.run()
            watchers.cancel_scope.cancel()
        nursery.cancel_scope.cancel()
