"""Opens a pool on the devices that its settings name, and closes it leaving nothing behind."""

import contextlib
import os
import warnings
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Unpack

import trio

from clpool.api.aio import open_in_any_loop
from clpool.api.callbacks import open_background
from clpool.api.polling import Poller
from clpool.api.sources import Source
from clpool.device.backend import open_backend
from clpool.device.discovery import ENUMERATOR, NUMPY, DeviceInfo, enumerate_devices, select, spare_cpus
from clpool.device.drivers import start_driver_process
from clpool.device.messages import Opener
from clpool.errors import DeviceError, os_errors_as
from clpool.formats import load
from clpool.ipc.subprocess import Child
from clpool.log import log
from clpool.pool.core import Core
from clpool.pool.pool import Pool, PoolSession
from clpool.pool.settings import Options, Settings, read_settings
from clpool.pool.supervisor import Supervisor

Networks = Source | Mapping[str, Source]
Targets = Sequence[tuple[DeviceInfo, Opener]]
"""Devices, each with the function that its process opens it by."""

DEFAULT_NAME = "default"


def open_pool(networks: Networks, **options: Unpack[Options]) -> AbstractAsyncContextManager[Pool]:
    """Open a pool, under trio or asyncio: `async with open_pool(net) as pool`.

    `networks` is a Network or a path, or a mapping of names to those, which may be empty. The options are the pool's
    settings, such as `devices`, `precision`, `max_batch` and `cache_bytes`. `config` names a TOML file of settings.
    A single network is called "default".

    The block starts once every device has loaded and checked every network. Leaving it normally waits for the requests
    in the pool. Leaving it by an error or a cancellation ends them with PoolClosed.
    """
    return open_in_any_loop(open_session(networks, read_settings(options)), Pool)


@asynccontextmanager
async def open_session(
    networks: Networks, settings: Settings, targets: Targets | None = None
) -> AsyncIterator[PoolSession]:
    """`targets` takes the place of discovery."""
    sources = dict(networks) if isinstance(networks, Mapping) else {DEFAULT_NAME: networks}
    with contextlib.ExitStack() as cleanup:
        ahead = enumerator = None
        spares: list[DeviceInfo] = []
        if targets is None and _words(settings) == ["numpy"]:
            targets = [(NUMPY, open_backend)]
        elif targets is None:
            # Both children spend their first tenths of a second on imports, while this process reads the files.
            with os_errors_as(DeviceError, "cannot start a device process"):
                enumerator = cleanup.enter_context(start_driver_process(ENUMERATOR))
                ahead = cleanup.enter_context(start_driver_process("clpool.device.worker:main_with_opencl"))
            log().debug("pool_opening", devices=settings.devices)
            for name, source in sources.items():
                if isinstance(source, str | os.PathLike):
                    sources[name] = await trio.to_thread.run_sync(load, source, abandon_on_cancel=True)
            chosen, spares = await _choose(settings, enumerator)
            targets = [(device, open_backend) for device in chosen]

        with os_errors_as(DeviceError, "cannot open a pool"):
            poller = cleanup.enter_context(contextlib.closing(Poller(bool(settings.spin))))
        async with open_background() as nursery:
            with os_errors_as(DeviceError, "cannot open a pool"):
                core = Core(settings, nursery, poller)
            cleanup.callback(core.gateway.close)
            session, dispatcher = PoolSession(core), core.dispatcher

            def start_devices(targets: Targets, child: Child | None = None) -> None:
                for info, opener in targets:
                    device, child = Supervisor(info, settings, dispatcher, opener, child), None
                    cleanup.callback(device.close)
                    dispatcher.devices.append(device)
                    nursery.start_soon(device.run)

            start_devices(targets, ahead)
            core.registry.any_device = _words(settings) == ["auto"]
            if spares:
                core.registry.fall_back = lambda: start_devices([(device, open_backend) for device in spares])
            try:
                if enumerator:  # a driver takes a tenth of a second to let go of it, while the devices open
                    await trio.to_thread.run_sync(enumerator.close)
                await core.registry.install(sources, opening=True)
                yield session
                session.refuse_more()
                await session.join()
            finally:
                session.close()


def _selectors(settings: Settings) -> list[int | str]:
    return settings.devices if isinstance(settings.devices, list) else [settings.devices]


def _words(settings: Settings) -> list[str]:
    """The selectors as `select` reads them."""
    return [str(selector).strip().casefold() for selector in _selectors(settings)]


async def _choose(settings: Settings, enumerator: Child) -> tuple[list[DeviceInfo], list[DeviceInfo]]:
    """The devices to use, and those to fall back on."""
    gpus_first = set(_words(settings)) <= {"auto", "gpu"}
    found = await trio.to_thread.run_sync(
        lambda: enumerate_devices(trust_cache=True, spare_cpus=gpus_first, ahead=enumerator), abandon_on_cancel=True
    )
    for complaint in found.complaints:
        log().info("runtime_unusable", reason=complaint)
    if not (chosen := select(found, _selectors(settings))):
        warnings.warn(f"clpool is running on NumPy, which is slow. {found.why_none()}", RuntimeWarning, stacklevel=1)
        return [NUMPY], []
    if "auto" in _words(settings):
        for device in found.devices:
            if not device.working and device.type != "cpu":
                log().warning("device_unusable", device=str(device), reason=device.unused)
    return chosen, spare_cpus(found) if _words(settings) == ["auto"] else []
