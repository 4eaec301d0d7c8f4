"""Arenas: the shared memory in which a caller's requests lie, from the call until the result.

The pool makes every arena, and hands it to its caller and to the device processes. An address names a place in one:
the arena's number in the high 32 bits, and an offset in the low 32.
"""

import contextlib
import mmap
import os
import secrets
import sys

from clpool.ipc import memfd, system

OFFSET_BITS = 32
OFFSET_MASK = (1 << OFFSET_BITS) - 1

_SEALS = system.LINUX and memfd.AVAILABLE

FOR_CLIENTS = _SEALS or sys.platform == "win32"
"""Whether an arena is safe to hand to a client. One that could shrink it would kill its other users with SIGBUS."""


def is_visible(name: str) -> bool:
    """Each login session of Windows has its own names. For one that it cannot see, mmap would make other memory."""
    if sys.platform == "win32":
        import _winapi

        with contextlib.suppress(OSError):
            _winapi.CloseHandle(_winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name))
            return True
    return False


class Arena:
    """Maps the memory that `name` stands for on Windows, and that `descriptor` stands for elsewhere."""

    def __init__(self, number: int, size: int, name: str, descriptor: int | None) -> None:
        self.number = number
        self.base = number << OFFSET_BITS
        """The address of its first byte."""
        self.size = size
        self.name = name
        if sys.platform == "win32":
            self._mapping = mmap.mmap(-1, size, name)
        else:
            assert descriptor is not None
            self._mapping = mmap.mmap(descriptor, size)
        self.memory = memoryview(self._mapping)
        self.files: list[int] = []
        """What another process needs in order to map it, beside its name. Only the pool keeps that."""
        self.trusted = True
        """Whether its caller is known to have looked for NaN in the inputs."""
        self._cleanup = contextlib.ExitStack()

    @classmethod
    def create(cls, number: int, size: int, purpose: str) -> "Arena":
        if sys.platform == "win32":
            return cls(number, size, f"clpool-{purpose}-{secrets.token_hex(16)}", None)
        with contextlib.ExitStack() as undo:
            descriptor = undo.enter_context(system.anonymous_file(purpose)).fileno()
            os.ftruncate(descriptor, size)
            if _SEALS:
                memfd.seal_size(descriptor)
            arena = cls(number, size, "", descriptor)
            arena.files, arena._cleanup = [descriptor], undo.pop_all()
        return arena

    def discard(self, start: int, end: int) -> None:
        """Give the whole pages between two offsets back to the system, where it allows that."""
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            system.discard_pages(self._mapping, start, end - start)

    def close(self) -> None:
        """The memory stays mapped until the last view of it is gone."""
        self._cleanup.close()
        self.memory = memoryview(b"")
        del self._mapping
