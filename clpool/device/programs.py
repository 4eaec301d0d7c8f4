"""Builds programs, and keeps their binaries by source, options, device and driver."""

import hashlib
import os
import time
import warnings
from contextlib import suppress
from pathlib import Path

import pyopencl as cl

from clpool.compiler.targets import finish_binary
from clpool.device.disk import cache_folder, prune, writable_folder
from clpool.device.drivers import BUILD_OPTIONS
from clpool.errors import DeviceError
from clpool.files import write_atomically

CACHE_BYTES = 512 << 20
"""Past this, the binaries that were used longest ago are deleted."""

# pyopencl and the drivers add these to every build's options.
_OPTION_VARIABLES = (
    "PYOPENCL_BUILD_OPTIONS",
    "POCL_EXTRA_BUILD_FLAGS",
    "AMD_OCL_BUILD_OPTIONS",
    "AMD_OCL_BUILD_OPTIONS_APPEND",
)
_PRUNE_EVERY = 16 << 20  # bytes written
# In CPU time, a binary that takes longer than both of these to load is being compiled, and not just read.
_LOAD_SECONDS = 0.04
_LOAD_SECONDS_PER_BYTE = 0.2e-6
_FORMAT = b"clpool binary 1\n"

# Intel's runtime reports every success as a warning. This module is only ever loaded in clpool's own processes.
warnings.simplefilter("ignore", cl.CompilerWarning)


def identity(device: cl.Device) -> str:
    """All that a binary or a tuning depends on."""
    platform = device.platform
    return " | ".join([device.name, device.version, device.driver_version, platform.name, platform.version])


class Programs:
    """One context's programs. Any thread may ask for them."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self.launched: dict[str, int] = {}
        """By source, the most work-groups that each has been warmed up with."""
        self.driver_cache_missed = False
        """Whether a GPU's driver has compiled a stored binary again, as NVIDIA's does if its own cache lacks it."""
        self._context = context
        self._device = device
        self._identity = identity(device)
        self._built: dict[str, cl.Program] = {}
        self._facts: dict[str, bytes] = {}
        self._until_pruning = 0

    def __getitem__(self, source: str) -> cl.Program:
        if source not in self._built:
            self.obtain(source)
        return self._built[source]

    def is_ready(self, source: str) -> bool:
        return source in self._built

    def restore(self, source: str) -> bool:
        """Whether the program is ready, once it is taken from the cache folder if need be."""
        return source in self._built or self._restored(source) is not None

    def obtain(self, source: str) -> bytes:
        """Make the program ready, from the cache folder or else by compiling it, and return its binary."""
        return self._restored(source) or self.build(source)

    def adopt(self, source: str, binary: bytes) -> None:
        """Take a binary that `build` gave, perhaps in another process."""
        try:
            self._built[source] = cl.Program(self._context, [self._device], [binary]).build(BUILD_OPTIONS)
        except cl.Error as error:
            raise DeviceError(f"{self._device.name} could not load a kernel: {error}") from None

    def build(self, source: str) -> bytes:
        """Compile the program, store its binary, and return that."""
        try:
            program = cl.Program(self._context, source).build(BUILD_OPTIONS)
            binary = bytes(program.binaries[0])
        except cl.Error as error:
            raise DeviceError(f"{self._device.name} could not build a kernel: {error}") from None
        if (changed := finish_binary(binary)) != binary:
            binary = changed
            self.adopt(source, binary)
        else:
            self._built[source] = program
        with suppress(OSError):
            self._store(source, binary)
        return binary

    def remember(self, fact: str, details: bytes = b"") -> None:
        """Store a note beside the binaries, keyed and pruned as they are, or failing that in this process."""
        try:
            self._store(fact, details)
        except OSError:
            self._facts[fact] = details

    def recall(self, fact: str) -> bytes | None:
        return self._facts[fact] if fact in self._facts else self._stored(fact)

    def remembers(self, fact: str) -> bool:
        return self.recall(fact) is not None

    def _restored(self, source: str) -> bytes | None:
        with suppress(DeviceError):
            if (binary := self._stored(source)) is not None:
                started = time.thread_time()
                self.adopt(source, binary)
                if time.thread_time() - started > max(_LOAD_SECONDS, len(binary) * _LOAD_SECONDS_PER_BYTE):
                    self.driver_cache_missed = not self._device.type & cl.device_type.CPU
                return binary
        return None

    def _path(self, folder: Path, source: str) -> Path:
        added = [f"{name}={os.environ[name]}" for name in _OPTION_VARIABLES if os.environ.get(name)]
        key = "\0".join([source, *BUILD_OPTIONS, *added, self._identity])
        return folder / "programs" / hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:40]

    def _stored(self, source: str) -> bytes | None:
        for folder in dict.fromkeys([cache_folder(), writable_folder()]):
            path = self._path(folder, source)
            with suppress(OSError):
                stored = path.read_bytes()
                binary = stored[len(_FORMAT) + 32 :]
                if stored == _sealed(binary):  # a driver may crash on a damaged binary
                    with suppress(OSError):
                        os.utime(path)
                    return binary
        return None

    def _store(self, source: str, binary: bytes) -> None:
        path = self._path(writable_folder(), source)
        write_atomically(path, _sealed(binary))
        self._until_pruning -= len(binary)
        if self._until_pruning < 0:
            self._until_pruning = _PRUNE_EVERY
            prune(path.parent, CACHE_BYTES)


def _sealed(binary: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(binary).digest() + binary
