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

_loans: dict[int, tuple[weakref.ref[Array], int]] = {}
_forking = threading.local()


def lend(pages: memoryview, returned: Callable[[], None]) -> Array | None:
    """The bytes as an array to take views of, unless too much is on loan. Any thread may call `returned`."""
    if len(_loans) >= _MAX_LOANS or len(pages) + sum([size for _, size in _loans.copy().values()]) > _MAX_BYTES:
        return None
    loan = np.frombuffer(pages, np.uint8)
    key = id(loan)

    def end(_: object) -> None:
        _loans.pop(key, None)
        returned()

    _loans[key] = weakref.ref(loan, end), len(pages)
    return loan


def _before_fork() -> None:
    loans = [reference() for reference, _ in _loans.copy().values()]
    _forking.copies = [(loan.ctypes.data, loan.tobytes()) for loan in loans if loan is not None]


def _in_parent() -> None:
    _forking.copies = []


def _in_child() -> None:
    """A fork shares these pages where it would copy others, and the parent will reuse them."""
    for address, contents in _forking.copies:
        system.make_private(address, contents)
    _forking.copies = []
    _loans.clear()


system.on_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
