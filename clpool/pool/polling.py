"""Polling on trio's thread, for callers and devices that should be heard from sooner than a sleep would end."""

import math
import time

from clpool.ipc import system

_SLOW_YIELD_SECONDS = 1e-3  # another program has had a whole time slice, so the machine has no core to spare
_CROWDED_SECONDS = 0.1


class Polling:
    """Its times are from `time.perf_counter`, since trio's clock may be a mock that moves only while tasks sleep."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._crowded_until = -math.inf

    def go_on(self, until: float) -> bool:
        """Whether to poll once more. If so, other threads that want this core have had their turn."""
        now = time.perf_counter()
        if not (self.enabled and self._crowded_until < now < until):
            return False
        system.yield_core()
        if (after := time.perf_counter()) - now > _SLOW_YIELD_SECONDS:  # a thread that sleeps gets its core back sooner
            self._crowded_until = after + _CROWDED_SECONDS
        return True
