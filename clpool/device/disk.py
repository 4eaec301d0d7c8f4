"""The folder that clpool keeps between runs."""

import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from clpool.ipc import system
from clpool.ipc.locks import try_lock

_MAX_CLAIMS = 256
_LEAST_FREE_BYTES = 32 << 20  # PoCL aborts if the disk fills while it compiles


def cache_folder() -> Path:
    """Holds program binaries, tunings, and which devices have passed their test. It may not exist, or be writable."""
    return Path(os.environ.get("CLPOOL_CACHE") or platformdirs.user_cache_dir("clpool"))


def prune(folder: Path, most_bytes: int) -> None:
    """Delete the files that were modified longest ago, until the rest fit. Others may be pruning too."""
    files = []
    for entry in os.scandir(folder):
        with suppress(OSError):
            status = entry.stat()
            files.append((status.st_mtime, status.st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        most_bytes -= size
        if most_bytes < 0:
            with suppress(OSError):
                os.unlink(path)


def writable_folder() -> Path:
    """The cache folder or, if that is read-only or full, this user's own among the system's temporary files."""
    folder = cache_folder()
    if not _writable(folder):
        with suppress(OSError):
            return system.private_folder("cache")
    return folder


@cache
def isolate_pocl() -> None:
    """Give PoCL an empty cache folder of this process's own. Call it before the runtime starts.

    PoCL offers no device without a folder that it can write, aborts on a damaged file there, and never deletes one.
    clpool keeps its own checked copy of every binary, so nothing is lost by starting empty.
    """
    parents = [writable_folder() / "pocl"]
    if chosen := os.environ.get("POCL_CACHE_DIR"):
        parents.insert(0, Path(chosen, "clpool"))
    for parent in parents:
        with suppress(OSError):
            os.environ["POCL_CACHE_DIR"] = str(claim_folder(parent))
            return


def claim_folder(parent: Path) -> Path:
    """An empty folder that no other living process has. What ended processes left under `parent` is deleted."""
    parent.mkdir(parents=True, exist_ok=True)
    claimed = None
    for number in range(_MAX_CLAIMS):
        folder, lock = parent / str(number), parent / f"{number}.lock"
        if claimed and not lock.exists():
            break
        file = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        if try_lock(file):
            shutil.rmtree(folder, ignore_errors=True)
            if not claimed:
                claimed = folder  # its lock stays open for the rest of the process's life
                continue
        os.close(file)
    if claimed is None:
        raise OSError(f"no folder under {parent} can be locked")
    claimed.mkdir(exist_ok=True)
    return claimed


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            return False
        with tempfile.TemporaryFile(dir=folder) as file:  # only a write shows that a quota is used up
            file.write(bytes(4096))
    except OSError:
        return False
    return True
