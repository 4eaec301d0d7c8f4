"""The system calls of Windows. `system` is the interface to them, and `posix` their counterpart."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if sys.platform == "win32":
    import _winapi
    import msvcrt

    from clpool.ipc import windows_files
    from clpool.ipc.windows_files import checked

assert sys.platform == "win32" or not TYPE_CHECKING

LINUX = False

_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
_JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION = 0x400  # a driver's crash shows no dialog
_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x2000
_PROCESS_TERMINATE = 0x1
_PROCESS_SET_QUOTA = 0x100
_FIRST_EXCEPTION_STATUS = 0xC0000000


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64-bit Windows, of which only LimitFlags is used."""

    _fields_ = (("time_limits", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("others", ctypes.c_uint64 * 15))


@functools.cache
def _kernel32() -> "ctypes.WinDLL":
    library = ctypes.WinDLL("kernel32", use_last_error=True)
    library.CreateJobObjectW.restype = ctypes.c_void_p
    return library


def anonymous_file(purpose: str) -> BinaryIO:
    """A temporary file, for sharing memory. Windows keeps it in its cache, and deletes it with its last handle."""
    with tempfile.TemporaryFile(prefix=f"clpool-{purpose}-") as file:
        return open(os.dup(file.fileno()), "r+b", buffering=0)


def map_file(descriptor: int, size: int) -> mmap.mmap:
    return mmap.mmap(descriptor, size)  # which extends the file; truncating fails once another process has mapped it


def map_to_read(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))


def private_folder(purpose: str) -> Path:
    folder = Path(tempfile.gettempdir(), f"clpool-{purpose}")  # each user has a temporary folder of their own
    folder.mkdir(exist_ok=True)
    return folder


def has_writer(path: str) -> bool:
    try:
        return windows_files.has_writer(path)
    except OSError:
        return False


def make_private(address: int, contents: bytes) -> None:
    """Only a fork needs this."""


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()  # loopback TCP
    for end in pair:
        end.setblocking(True)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def keep_alive(number: int, idle: int, interval: int) -> None:
    """Both are seconds. Wine, and Windows before version 1709 of Windows 10, lack TCP_KEEPIDLE."""
    connection = socket.socket(type=socket.SOCK_STREAM, fileno=number)
    try:
        connection.ioctl(socket.SIO_KEEPALIVE_VALS, (1, 1000 * idle, 1000 * interval))
    finally:
        connection.detach()


def yield_core() -> None:
    _kernel32().SwitchToThread()


def file_limit() -> float:
    return math.inf


def allow_files(count: int) -> None:
    """Windows does not limit a process's sockets."""


def export_file(file: int | socket.socket, pid: int) -> int | bytes:
    """Copy a descriptor or a socket into the process `pid`, which is to call `import_file` with the result."""
    if isinstance(file, socket.socket):
        return file.share(pid)
    target = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, pid)
    try:
        handle = msvcrt.get_osfhandle(file)
        return _winapi.DuplicateHandle(
            _winapi.GetCurrentProcess(), handle, target, 0, False, _winapi.DUPLICATE_SAME_ACCESS
        )
    finally:
        _winapi.CloseHandle(target)


def import_file(exported: int | bytes) -> int:
    if isinstance(exported, bytes):
        return socket.fromshare(exported).detach()
    return msvcrt.open_osfhandle(exported, os.O_NOINHERIT)


class Process:
    """A Python process with a hidden console of its own, which Ctrl-C at the terminal does not reach.

    It is in a job whose only handle this process holds, so Windows ends it with this one, whichever thread started it.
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
        python = sys.executable
        if sys.prefix != sys.base_prefix:
            # A virtual environment's python.exe starts the real one as its child, which would have another process id.
            python, environment = vars(sys)["_base_executable"], {**environment, "__PYVENV_LAUNCHER__": python}
        with contextlib.ExitStack() as undo:
            self._job: int | None = checked(_kernel32().CreateJobObjectW(None, None))
            undo.callback(self.close)
            job = ctypes.c_void_p(self._job)
            limits = _JobLimits(
                flags=_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | _JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION
            )
            checked(
                _kernel32().SetInformationJobObject(
                    job, _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
                )
            )
            self.popen = subprocess.Popen(
                [python, *arguments, "job"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                cwd=folder,
                creationflags=subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            assert self.popen.stdin is not None
            with self.popen.stdin as pipe:  # the child waits for this, and exits if it gets nothing
                process = _winapi.OpenProcess(_PROCESS_SET_QUOTA | _PROCESS_TERMINATE, False, self.popen.pid)
                try:
                    checked(_kernel32().AssignProcessToJobObject(job, ctypes.c_void_p(process)))
                finally:
                    _winapi.CloseHandle(process)
                pipe.write(connection.share(self.popen.pid))
            undo.pop_all()

    def close(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            _winapi.CloseHandle(job)


def describe_exit(status: int) -> str:
    return f"crashed with status {status:#x}" if status >= _FIRST_EXCEPTION_STATUS else f"exited with status {status}"


def enter_child(parent: int, guard: str) -> socket.socket:
    return socket.fromshare(sys.stdin.buffer.read())
