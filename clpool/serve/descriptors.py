"""Keeps clients from taking the last file descriptors, which the server needs to restart a device or load a network.

The system always gives out the lowest free descriptor. So where no client may keep one above some number, all those
above it are left for the server.
"""

import math

from clpool.ipc import system

_MOST_RESERVED = 1024
_FOR_A_CONNECTION = 3  # its socket, and with shared memory its arena's file and mapping


def raise_limit(connections: int) -> None:
    """As far as the hard limit allows, make room for so many clients that all share memory."""
    system.allow_files(2 * (_FOR_A_CONNECTION * connections + _MOST_RESERVED))


def allows_connection(descriptor: int) -> bool:
    limit = system.file_limit()
    return limit == math.inf or descriptor < limit - min(limit // 4, _MOST_RESERVED)


def allows_shared_memory(descriptor: int) -> bool:
    """It is refused long before connections are, since a client can do without it."""
    return descriptor < system.file_limit() / 2
