"""Swaps in a network when a trainer replaces its file, and never one that is half written."""

import os
import stat

import trio

from clpool.errors import NetworkError
from clpool.formats import load_successor
from clpool.ipc import system
from clpool.serve.service import Service
from clpool.serve.settings import NetworkFile

Signature = dict[str, tuple[int, ...]]


def signature(file: str) -> Signature:
    """What changes when the file does, or the external data that PyTorch writes beside an ONNX file."""
    found: Signature = {}
    for path in (file, f"{file}.data"):
        try:
            status = os.stat(path)
        except OSError:
            continue
        if stat.S_ISREG(status.st_mode):  # opening a pipe would wait for a writer
            found[path] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return found


async def watch(service: Service, name: str, source: NetworkFile, served: Signature) -> None:
    """`served` is the file's signature from before it was first read."""
    previous = served
    while True:
        await trio.sleep(service.settings.watch_interval)
        settled, previous = previous, signature(source.file)
        if settled != previous or settled == served or source.file not in settled:
            continue
        if any(map(system.has_writer, settled)):
            continue
        try:
            old = service.find(name).network
            network = await trio.to_thread.run_sync(load_successor, source.file, old, abandon_on_cancel=True)
            if signature(source.file) != settled:
                continue
            if (network.inputs, network.outputs) != (old.inputs, old.outputs):
                raise NetworkError("its inputs or outputs differ from those that clients are using")
            await service.swap({name: network})
        except Exception as error:
            reason = str(service.as_error(error))
            service.log.warning("watched_file_refused", network=name, file=source.file, reason=reason)
        served = settled
