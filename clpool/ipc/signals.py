"""The host's signal handlers in the middle of a call. Python runs them on the main thread alone."""

import math
import signal
import sys
import threading
import time

# The public `getsignal` wraps this one, and its conversion to an enum makes it ten times as slow.
from _signal import getsignal  # type: ignore[import-not-found]
from collections.abc import Callable

POLL_SECONDS = 0.05 if sys.platform == "win32" else None
"""On Windows, Ctrl-C ends no wait for a lock or a socket. So there the main thread waits for only so long at a time."""

_SIGINT = int(signal.SIGINT)
# On Windows, `Signals` also has CTRL_C_EVENT, which `getsignal` refuses.
_OTHERS = [int(number) for number in signal.valid_signals().intersection(signal.Signals) if number != _SIGINT]


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def may_interrupt() -> bool:
    """Python's own handler of Ctrl-C does not count, since it only raises KeyboardInterrupt."""
    if not on_main_thread():
        return False
    on_ctrl_c = getsignal(_SIGINT)
    if on_ctrl_c is not signal.default_int_handler and callable(on_ctrl_c):
        return True
    return any(map(callable, map(getsignal, _OTHERS)))


def wait(attempt: Callable[[float | None], bool], timeout: float | None = None) -> bool:
    """As `attempt(timeout)`, which says whether something happened in time. But Ctrl-C interrupts it on any system."""
    if POLL_SECONDS is None or not on_main_thread():
        return attempt(timeout)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while not attempt(max(0.0, min(POLL_SECONDS, deadline - time.monotonic()))):
        if time.monotonic() >= deadline:
            return False
    return True


def acquire(lock: threading.Lock) -> None:
    if POLL_SECONDS is None:
        lock.acquire()
    else:
        wait(lambda seconds: lock.acquire(timeout=-1 if seconds is None else seconds))


def wait_for(condition: threading.Condition, predicate: Callable[[], bool], timeout: float | None = None) -> bool:
    with condition:
        return wait(lambda seconds: condition.wait_for(predicate, seconds), timeout)


def join(thread: threading.Thread, timeout: float | None = None) -> None:
    def ended(seconds: float | None) -> bool:
        thread.join(seconds)
        return not thread.is_alive()

    wait(ended, timeout)
