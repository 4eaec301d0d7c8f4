"""Memory that a server shares with a client that it does not trust. Only Linux can seal it, so only Linux has it."""

import array
import mmap
import os
import socket
import sys
from collections.abc import Sequence

from clpool.ipc import memfd, system

AVAILABLE = system.LINUX and memfd.AVAILABLE


def create(size: int) -> tuple[int, mmap.mmap]:
    """A descriptor to pass on, and its mapping. Nobody can shrink it, which would kill a reader with SIGBUS."""
    if sys.platform != "linux":
        raise NotImplementedError
    descriptor = memfd.create("clpool-client")
    try:
        os.ftruncate(descriptor, size)
        memfd.seal_size(descriptor)
        return descriptor, mmap.mmap(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise


def send_files(connection: int, data: bytes, files: Sequence[int]) -> int:
    """On the descriptor of a Unix socket, without waiting. Returns the bytes sent."""
    if sys.platform != "linux":
        raise NotImplementedError
    borrowed = socket.socket(fileno=connection)
    try:
        borrowed.setblocking(False)
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files)
        return borrowed.sendmsg([data], [rights], system.SEND_FLAGS)
    finally:
        borrowed.detach()


def receive_files(connection: int, size: int, most: int) -> tuple[bytes, list[int]]:
    """The same for receiving. There are fewer files than were sent if this process has too many open."""
    if sys.platform != "linux":
        raise NotImplementedError
    borrowed, files = socket.socket(fileno=connection), array.array("i")
    try:
        borrowed.setblocking(False)
        data, attached, _, _ = borrowed.recvmsg(size, socket.CMSG_LEN(most * files.itemsize), socket.MSG_CMSG_CLOEXEC)
    finally:
        borrowed.detach()
    for _, _, numbers in attached:
        files.frombytes(numbers)
    return data, files.tolist()
