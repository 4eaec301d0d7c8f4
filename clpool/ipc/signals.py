"""The host's signal handlers in the middle of a call. Python runs them on the main thread alone."""

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable

POLL_SECONDS = 0.05 if sys.platform == "win32" else None
"""On Windows, Ctrl-C ends no wait for a lock or a socket. So there the main thread waits for only so long at a time."""


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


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


def join(thread: threading.Thread, timeout: float | None = None) -> None:
    def ended(seconds: float | None) -> bool:
        thread.join(seconds)
        return not thread.is_alive()

    wait(ended, timeout)


class Notifier:
    """As a threading.Condition, but with no lock that a thread could be holding when a signal handler interrupts it."""

    def __init__(self) -> None:
        self._waiting: set[queue.SimpleQueue[None]] = set()

    def wait_for(self, predicate: Callable[[], bool], timeout: float | None = None) -> bool:
        """False if the timeout passed first. Whoever makes the predicate true must then call `notify_all`."""
        if predicate():
            return True
        longest = POLL_SECONDS if POLL_SECONDS and on_main_thread() else threading.TIMEOUT_MAX / 2
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._waiting.add(woken := queue.SimpleQueue[None]())
        try:
            while not predicate():
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                with contextlib.suppress(queue.Empty):
                    woken.get(timeout=min(left, longest))
        finally:
            self._waiting.discard(woken)
        return True

    def notify_all(self) -> None:
        for woken in self._waiting.copy():
            woken.put(None)
