"""Writes files that other processes may be reading, or that must survive a crash."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, whole, however many programs write at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".clpool-{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        with suppress(OSError):  # there may be no old file, or no modes on this file system
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
