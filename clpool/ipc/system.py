"""What the rest of clpool asks of the operating system, alike on Linux, macOS and Windows."""

import array
import contextlib
import ctypes
import mmap
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, Protocol

import numpy as np

from clpool.ipc import memfd

if sys.platform == "win32":
    from clpool.ipc import windows as native
else:
    from clpool.ipc import posix as native

LINUX = native.LINUX
Process = native.Process
allow_files = native.allow_files
anonymous_file = native.anonymous_file
describe_exit = native.describe_exit
enter_child = native.enter_child
file_limit = native.file_limit
has_writer = native.has_writer
make_private = native.make_private
map_file = native.map_file
map_to_read = native.map_to_read
private_folder = native.private_folder
socket_pair = native.socket_pair
yield_core = native.yield_core

_FILLING_THREADS = 4
_THREADED_BYTES = 16 << 20

SEND_FLAGS = 0
"""For every send in the host's process. Without it, a dead peer kills a host that has restored SIGPIPE's default."""
if sys.platform == "linux":
    SEND_FLAGS = int(socket.MSG_NOSIGNAL)

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT]
"""Those that ask a server to drain. On Windows, Ctrl-Break is the only one that a program can send to one other."""
if sys.platform == "win32":
    STOP_SIGNALS.append(signal.SIGBREAK)

pid = os.getpid()
"""This process's id, for code too hot for a system call. Read it as `system.pid`: a fork changes it."""


def on_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def _after_fork() -> None:
    global pid
    pid = os.getpid()
    if sys.platform != "win32":
        native.after_fork()


on_fork(after_in_child=_after_fork)


def wait_readable(connection: socket.socket, seconds: float) -> bool:
    """Whether it became readable, or ended, in time."""
    return _is_ready(connection, seconds, writing=False)


def is_writable(connection: socket.socket) -> bool:
    return _is_ready(connection, 0, writing=True)


def _is_ready(connection: socket.socket, seconds: float, *, writing: bool) -> bool:
    if sys.platform == "win32":
        readers, writers = ([], [connection]) if writing else ([connection], [])
        return any(select.select(readers, writers, [], seconds))
    waiter = select.poll()  # `select` fails on descriptors past 1,023
    waiter.register(connection, select.POLLOUT if writing else select.POLLIN)
    return bool(waiter.poll(1000 * seconds))


def readable(connections: list[socket.socket], seconds: float | None) -> list[socket.socket]:
    """Those that can be read, after a wait of at most so long, timed finely. For a process with few descriptors."""
    if sys.platform == "win32" and seconds is not None:  # its `select` needs a socket, and waits in ticks of 16 ms
        if seconds:
            time.sleep(min(seconds, 1e-3))
        return select.select(connections, [], [], 0)[0] if connections else []
    return select.select(connections, [], [], seconds)[0]


def send_with_files(connection: socket.socket, data: bytes, files: Sequence[int]) -> int:
    """As `send`. On Windows there are no files, since shared memory goes by its name."""
    if sys.platform != "linux":
        return connection.send(data)
    return connection.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))], SEND_FLAGS)


def receive_with_file(connection: socket.socket, size: int) -> tuple[bytes, list[int]]:
    """As `recv`, with at most one file. None comes if this process has too many open."""
    if sys.platform != "linux":
        return connection.recv(size), []
    files = array.array("i")
    data, attached, _, _ = connection.recvmsg(size, socket.CMSG_LEN(files.itemsize), socket.MSG_CMSG_CLOEXEC)
    for _, _, numbers in attached:
        files.frombytes(numbers)
    return data, files.tolist()


class _Socket(Protocol):
    def fileno(self) -> int: ...

    def setsockopt(self, level: int, option: int, value: int, /) -> None: ...


def suppress_sigpipe(connection: _Socket) -> None:
    """On macOS, what SEND_FLAGS does on Linux."""
    if sys.platform == "darwin":
        connection.setsockopt(socket.SOL_SOCKET, native.SO_NOSIGPIPE, 1)


def keep_alive(connection: _Socket, seconds: int) -> None:
    """Probe the peer of a TCP connection that has been silent for so long."""
    interval = seconds // 3
    if sys.platform == "win32":
        native.keep_alive(connection.fileno(), seconds, interval)
    else:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        if sys.platform == "darwin":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPALIVE, seconds)
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def fill_file(file: BinaryIO, pieces: Mapping[int, bytes | memoryview]) -> None:
    """Write each piece at its offset in an empty `anonymous_file`.

    Linux takes a file's writes one at a time, but threads can fill a mapping together. Elsewhere the file is on a disk,
    and a full one would end a process that wrote through a mapping.
    """
    size = max(start + len(piece) for start, piece in pieces.items())
    if not (LINUX and memfd.AVAILABLE and size >= _THREADED_BYTES and usable_cores() >= _FILLING_THREADS):
        with open(file.fileno(), "wb", closefd=False) as writer:
            for start, piece in pieces.items():
                writer.seek(start)
                writer.write(piece)
        return

    def copy(start: int) -> None:
        np.frombuffer(memory, np.uint8, len(pieces[start]), start)[:] = np.frombuffer(pieces[start], np.uint8)

    with map_file(file.fileno(), size) as memory, ThreadPoolExecutor(_FILLING_THREADS) as threads:
        list(threads.map(copy, pieces))


def trim_heap() -> None:
    """Give freed memory back to the system. glibc keeps what lies below a block that is still in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def discard_pages(memory: mmap.mmap, start: int, size: int) -> None:
    """Give part of a shared mapping back to the system, where it allows that. The contents are then undefined."""
    if sys.platform == "linux" and LINUX:
        with contextlib.suppress(OSError):  # pages that the host has locked stay until they are unmapped
            memory.madvise(mmap.MADV_REMOVE, start, size)
