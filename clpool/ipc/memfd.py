"""Linux's files in memory, through the C library.

A Python that was built against an old C library, as conda-forge's are, has no `os.memfd_create` and no seal constants,
whichever library it runs on.
"""

import ctypes
import os
import sys

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None

AVAILABLE = hasattr(_libc, "memfd_create")
"""It is in glibc from 2.27 on."""


def create(name: str) -> int:
    """The descriptor of an empty file, which no child will inherit."""
    assert _libc is not None
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def seal_size(descriptor: int) -> None:
    assert _libc is not None
    _checked(_libc.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL))


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
