"""Checks of the paths that commands write to, and errors that name them."""

import os
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from clpool.errors import RequestError, os_errors_as


def writing(path: Path) -> AbstractContextManager[None]:
    """Has a failure name this file, and not a temporary one or none at all."""
    return os_errors_as(RequestError, f"cannot write {path}")


def check_writable(path: Path) -> None:
    """Find a mistyped or forbidden path before the work whose results it is for."""
    with writing(path):
        folder = Path(os.path.realpath(path)).parent
        if path.is_dir():
            raise OSError("it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError("it is read-only")
        if not is_stream(path):
            if not folder.is_dir():
                raise OSError(f"there is no folder {folder}")
            tempfile.TemporaryFile(dir=folder).close()


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, such as /dev/null, which is to be written into and never replaced."""
    return path.exists() and not path.is_file()
