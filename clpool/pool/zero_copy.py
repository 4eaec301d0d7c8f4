"""Hands a large result to its caller as the very memory that the device wrote, which saves the larger of two copies.

The slot is out of use until the last array that looks into it is gone. Few slots are lent at once, and beyond them
results are copied, so a caller may keep any number for any time.
"""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from clpool.ipc import system
from clpool.network.graph import Array

_MAX_LOANS = 32

_loans: dict[int, weakref.ref[Array]] = {}
_forking = threading.local()


def lend(pages: memoryview, returned: Callable[[], None]) -> Array | None:
    """The bytes as an array to take views of, unless too much is on loan. Any thread may call `returned`."""
    if len(_loans) >= _MAX_LOANS:
        return None
    loan = np.frombuffer(pages, np.uint8)
    key = id(loan)

    def end(_: object) -> None:
        _loans.pop(key, None)
        returned()

    _loans[key] = weakref.ref(loan, end)
    return loan


def _before_fork() -> None:
    loans = [reference() for reference in _loans.copy().values()]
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
