"""The system calls of Linux and macOS. `system` is the interface to them, and `windows` their counterpart."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from clpool.ipc import memfd

if sys.platform != "win32":
    import fcntl
    import resource

assert sys.platform != "win32" or not TYPE_CHECKING

LINUX = sys.platform == "linux" and os.environ.get("CLPOOL_PORTABLE_IPC") != "1"
"""Whether to use what only Linux has. The variable lets Linux test the paths that macOS takes."""

SO_NOSIGPIPE = 0x1022  # macOS has it, and Python's socket module does not


_PR_SET_PDEATHSIG = 1
_MAP_FIXED = 0x10  # on both systems
_OPEN_MAX = 10240  # macOS may refuse a soft limit above this, even with no hard one
_STANDARD_STREAMS = 3
_TERMINATE_SECONDS = 5

# The watchdog leads the child's process group, and its input is a pipe that ends when the parent does. It is a process
# because a thread of the child's could not act while the child is stopped, or while a driver holds the GIL.
_WATCHDOG = 'trap "" HUP TERM; read line; kill -s TERM 0; [ "$0" = 0 ] || sleep "$0"; kill -s KILL 0'

_lifelines: set[BinaryIO] = set()


def after_fork() -> None:
    """A fork must not keep its parent's children alive."""
    while _lifelines:
        _lifelines.pop().close()


def _renumber(descriptor: int) -> int:
    """A copy that is not 0, 1 or 2. A host that has closed one of those may still print to it, or reopen it."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _STANDARD_STREAMS)


def anonymous_file(purpose: str) -> BinaryIO:
    """A file without a name, for sharing memory. It is gone when the last process closes it, however that ends."""
    with contextlib.ExitStack() as stack:
        if LINUX and memfd.AVAILABLE:
            descriptor = memfd.create(f"clpool-{purpose}")
            stack.callback(os.close, descriptor)
        else:
            descriptor = stack.enter_context(tempfile.TemporaryFile(prefix=f"clpool-{purpose}-")).fileno()
        return open(_renumber(descriptor), "r+b", buffering=0)


def map_file(descriptor: int, size: int) -> mmap.mmap:
    """Map the first `size` bytes, extending the file if it is shorter. The caller may then close the descriptor."""
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
    return mmap.mmap(descriptor, size)


def map_to_read(descriptor: int) -> memoryview:
    """All of a file. `mmap.mmap` would hold a descriptor for as long, and a host may keep thousands of networks."""
    libc, size = _libc(), os.fstat(descriptor).st_size
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B").toreadonly()


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return libc


def private_folder(purpose: str) -> Path:
    """A lasting folder among the temporary files that only this user can reach."""
    folder = Path(tempfile.gettempdir(), f"clpool-{purpose}-{os.geteuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not this user's alone")
    return folder


def has_writer(path: str) -> bool:
    """Linux refuses a read lease on a file that is open for writing. It tells only the file's owner, or root."""
    if sys.platform == "linux" and LINUX:
        try:
            with open(path, "rb") as file:
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a writer that comes just now signals us: harmlessly
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def make_private(address: int, contents: bytes) -> None:
    """Put memory of this process's own, holding `contents`, in place of the shared pages at `address`."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if _libc().mmap(address, len(contents), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == address:
        ctypes.memmove(address, contents, len(contents))


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected stream sockets, which block whatever the host's default timeout."""
    first, second = socket.socketpair()
    with first, second, contextlib.ExitStack() as undo:
        ends = [undo.enter_context(socket.socket(fileno=_renumber(end.fileno()))) for end in (first, second)]
        for end in ends:
            end.setblocking(True)
            if sys.platform == "darwin":
                end.setsockopt(socket.SOL_SOCKET, SO_NOSIGPIPE, 1)
        undo.pop_all()
    return ends[0], ends[1]


def yield_core() -> None:
    os.sched_yield()


def file_limit() -> float:
    """This process's descriptors are all below it."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if soft == resource.RLIM_INFINITY else soft


def allow_files(count: int) -> None:
    """Raise the soft limit on open files towards `count`. It is often 1,024 on Linux and 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (count, min(count, _OPEN_MAX)):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return


class Process:
    """A Python process in a process group of its own, which Ctrl-C at the terminal does not reach.

    It ends with this one. On Linux the kernel sees to that, but takes the starting thread for the parent. Elsewhere,
    and with `any_thread`, a watchdog does.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        folder: str | None,
        connection: socket.socket,
        output: BinaryIO,
        any_thread: bool,
    ) -> None:
        self._watchdog: subprocess.Popen[bytes] | None = None
        try:
            if any_thread or not LINUX:
                self._start_watchdog(_TERMINATE_SECONDS if any_thread else 0)
            self.popen = subprocess.Popen(
                [sys.executable, *arguments, "watchdog" if self._watchdog else "kernel"],
                stdin=connection.fileno(),
                stdout=output,
                stderr=output,
                env=environment,
                cwd=folder,
                process_group=self._watchdog.pid if self._watchdog else 0,
            )
        except BaseException:
            self.close()
            raise

    def _start_watchdog(self, grace: int) -> None:
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0), open(writer, "wb", buffering=0), contextlib.ExitStack() as undo:
            self._lifeline = undo.enter_context(open(_renumber(writer), "wb", buffering=0))
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, str(grace)],
                stdin=reader,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                cwd="/",
                process_group=0,
            )
            _lifelines.add(self._lifeline)
            undo.pop_all()

    def close(self) -> None:
        """For the process that started it, once the child has been killed."""
        if self._watchdog is not None:
            self._watchdog.kill()
            self._watchdog.wait()
            _lifelines.discard(self._lifeline)
            self._lifeline.close()


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def enter_child(parent: int, guard: str) -> socket.socket:
    """The first call in a `Process`. It undoes what was inherited from the host, and gives the connection."""
    if guard == "kernel":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    # Ignored and blocked signals outlast an exec. With SIGCHLD ignored, for one, PoCL cannot wait for its linker.
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python itself ignores these two
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    allow_files(_OPEN_MAX)
    largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[1]  # shared memory counts as a file
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    # A program that a driver starts must not inherit the connection, or it would hide this process's death.
    connection = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return connection
