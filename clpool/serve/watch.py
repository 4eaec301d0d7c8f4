"""Swaps in a network when a trainer replaces its file, and never one that is half written."""

import os
import stat
from collections.abc import Iterable

import trio

from clpool.errors import NetworkError
from clpool.formats import load_successor
from clpool.ipc import system
from clpool.network.network import Network
from clpool.serve.service import Service
from clpool.serve.settings import NetworkFile

Signature = dict[str, tuple[int, ...]]


def signature(file: str, external_data: Iterable[str] = ()) -> Signature:
    """What changes when the file does, or its external data: the files named, and the one that PyTorch writes."""
    found: Signature = {}
    for path in (file, f"{file}.data", *(os.path.join(os.path.dirname(file), name) for name in external_data)):
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(status.st_mode):  # opening a pipe would wait for a writer
            found[path] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return found


def _external_data(network: Network) -> list[str]:
    return str(network.metadata.get("external_data", "")).splitlines()


async def watch(service: Service, name: str, source: NetworkFile, served: Signature) -> None:
    """`served` is the file's signature from before it was first read."""
    data = _external_data(service.find(name).network)
    previous = served = signature(source.file, data) | served
    while True:
        await trio.sleep(service.settings.watch_interval)
        settled, previous = previous, signature(source.file, data)
        if settled != previous or settled == served or source.file not in settled:
            continue
        if any(map(system.has_writer, settled)):
            continue
        try:
            old = service.find(name).network
            network = await trio.to_thread.run_sync(load_successor, source.file, old, abandon_on_cancel=True)
            data = _external_data(network)
            if signature(source.file, data) != settled:  # also if it names other data, which must settle too
                continue
            if (network.inputs, network.outputs) != (old.inputs, old.outputs):
                raise NetworkError("its inputs or outputs differ from those that clients are using")
            await service.swap({name: network})
        except Exception as error:
            reason = str(service.as_error(error))
            service.log.warning("watched_file_refused", network=name, file=source.file, reason=reason)
        served = settled
