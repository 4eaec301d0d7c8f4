"""What the rest of clpool asks of the operating system, alike on Linux, macOS and Windows."""

import contextlib
import mmap
import os
import select
import socket
import sys
from collections.abc import Callable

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
make_private = native.make_private
map_file = native.map_file
private_folder = native.private_folder
receive_nowait = native.receive_nowait
socket_pair = native.socket_pair
suppress_sigpipe = native.suppress_sigpipe
yield_core = native.yield_core

SEND_FLAGS = 0
"""For every send in the host's process. Without it, a dead peer kills a host that has restored SIGPIPE's default."""
if sys.platform == "linux":
    SEND_FLAGS = int(socket.MSG_NOSIGNAL)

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
    if sys.platform == "win32":
        return bool(select.select([connection], [], [], seconds)[0])
    waiter = select.poll()  # `select` fails on descriptors past 1,023
    waiter.register(connection, select.POLLIN)
    return bool(waiter.poll(1000 * seconds))


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def discard_pages(memory: mmap.mmap, start: int, size: int) -> None:
    """Give part of a shared mapping back to the system, where it allows that. The contents are then undefined."""
    if sys.platform == "linux" and LINUX:
        with contextlib.suppress(OSError):  # pages that the host has locked stay until they are unmapped
            memory.madvise(mmap.MADV_REMOVE, start, size)
