"""Hands a large result to its caller as the very memory that the device wrote, which saves the larger of two copies.

Its region is out of use until the last array that looks into it is gone. Little is lent at once, and beyond that
results are copied, so a caller may keep any number for any time.
"""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from clpool.ipc import system
from clpool.network.graph import Array

_MAX_LOANS = 32
_MAX_BYTES = 128 << 20

_loans: dict[int, tuple[memoryview, list[weakref.ref[Array]]]] = {}
_forking = threading.local()


def may_lend(size: int) -> bool:
    for pages, _ in list(_loans.values()):
        size += len(pages)
    return size <= _MAX_BYTES and len(_loans) < _MAX_LOANS


def lend(arrays: list[Array], pages: memoryview, returned: Callable[[], None]) -> None:
    """Any thread may call `returned`, once these arrays and their views are gone. They lie in `pages`."""
    key, left = id(pages), list(range(len(arrays)))

    def end(_: object) -> None:
        if not left.pop():  # one step, since two arrays may go on two threads at once
            _loans.pop(key, None)
            returned()

    _loans[key] = pages, [weakref.ref(array, end) for array in arrays]


def _before_fork() -> None:
    _forking.copies = [(np.frombuffer(x, np.uint8).ctypes.data, bytes(x)) for x, _ in list(_loans.values())]


def _in_parent() -> None:
    _forking.copies = []


def _in_child() -> None:
    """A fork shares these pages where it would copy others, and the parent will reuse them."""
    for address, contents in _forking.copies:
        system.make_private(address, contents)
    _forking.copies = []
    _loans.clear()


system.on_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
