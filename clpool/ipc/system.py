"""All that is particular to an operating system. Linux is the tested one; other POSIX systems take the plain paths."""

import ctypes
import mmap
import os
import signal
import sys
import tempfile
from typing import BinaryIO

_PR_SET_PDEATHSIG = 1
_MAP_FIXED = 0x10

pid = os.getpid()
"""This process's id, for code too hot for a system call. Read it as `system.pid`: a fork changes it."""


def _note_fork() -> None:
    global pid
    pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


def anonymous_file(purpose: str) -> BinaryIO:
    """A file without a name, for sharing memory. It is gone when the last process lets go of it, however that ends."""
    if sys.platform == "linux":
        return open(os.memfd_create(f"clpool-{purpose}"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process, even stopped or stuck in a driver, when the thread that started it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def discard_pages(memory: mmap.mmap, start: int, size: int) -> None:
    """Give part of a shared mapping back to the system. It reads as zeros afterwards."""
    if sys.platform == "linux":
        memory.madvise(mmap.MADV_REMOVE, start, size)


def make_private(address: int, contents: bytes) -> None:
    """Put memory of this process's own, holding `contents`, in place of the shared pages at `address`."""
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    remap.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if remap(address, len(contents), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == address:
        ctypes.memmove(address, contents, len(contents))
