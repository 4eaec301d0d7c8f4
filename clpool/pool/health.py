"""Decides whether a fault lies with a device, a network or a request, and what follows. No I/O: it is told the time.

A device is blamed only for what it does to inputs that it has answered rightly before: for failing to start, to load a
network that it has served, or to pass a self-test, and for crashing whichever requests it is given.

    starting -> ready -> restarting -> ready
        |         |          |
        +---------+----------+-> quarantined -> ready
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from clpool.api.statistics import State
from clpool.network.accuracy import Precision
from clpool.pool.request import Request

CRASHES_TO_SUSPECT = 2
CRASHES_TO_FAIL = 4
MAX_SKIP = 3
LOAD_ATTEMPTS = MAX_SKIP + 2
"""Twice with the best kernels, since one crash may be chance, and then once with each simpler variant."""

_MAX_RESTART_DELAY = 30.0
_MAX_DOUBLINGS = 6


class HealthLimits(NamedTuple):
    """As in the pool's settings."""

    max_failures: int
    restart_delay: float
    quarantine_time: float


class Loading(NamedTuple):
    """A network that a process is loading."""

    version: Hashable
    kind: Hashable
    """The same for all versions that have the same kernels."""
    precision: str
    required: bool
    """Whether the pool's requests need it on this device. If not, the device can refuse it and serve on."""


@dataclass
class Demotion:
    """A spell in fp32. Each is twice as long as the last."""

    until: float = -math.inf
    count: int = 0

    def begin(self, now: float, seconds: float) -> None:
        self.until = now + seconds * 2 ** min(self.count, _MAX_DOUBLINGS)
        self.count += 1


class DeviceHealth:
    """Each method is an event. A process ends with `lost`, and `restart_delay` then says when the next begins."""

    def __init__(self, limits: HealthLimits) -> None:
        self.state: State = "starting"
        self.failures = 0
        """In a row: since the last batch that came back."""
        self._limits = limits
        self._condemned = self._was_ready = False
        self._wrong_at = -math.inf
        self._load_crashes: Counter[tuple[Hashable, str]] = Counter()
        self._skips: Counter[tuple[Hashable, str]] = Counter()
        self._demotions: dict[Hashable, Demotion] = {}

    def ready(self) -> None:
        """The process has loaded and checked every network that serves."""
        self.state = "ready"

    def served(self) -> None:
        self.failures = 0

    def skip(self, load: Loading) -> int:
        """How many of the best kernel variants it should pass over."""
        crashes = self._load_crashes[load.version, load.precision]
        return min(MAX_SKIP, self._skips[load.kind, load.precision] + max(0, crashes - 1))

    def loaded(self, load: Loading) -> None:
        """Later versions start from the variant that worked."""
        self._skips[load.kind, load.precision] = self.skip(load)
        del self._load_crashes[load.version, load.precision]

    def condemn(self) -> None:
        """The process is about to be given up, and the device should then be quarantined."""
        self._condemned = True

    def proved_wrong(self, version: Hashable, precision: Precision, now: float) -> Literal["demote", "replace"]:
        """The device failed a self-test. It either runs that network in fp32 for a while, or gets a new process."""
        if precision == "fp16":
            self.demote(version, now)
            return "demote"
        self._condemned |= now - self._wrong_at < self._limits.quarantine_time
        self._wrong_at = now
        return "replace"

    def demote(self, version: Hashable, now: float) -> None:
        self._demotions.setdefault(version, Demotion()).begin(now, self._limits.quarantine_time)

    def fp32_until(self, version: Hashable) -> float:
        return self._demotions[version].until if version in self._demotions else -math.inf

    def dying(self) -> None:
        """The process has been given up. `lost` follows once it has ended."""
        self._was_ready = self.state == "ready"
        if self._was_ready:
            self.state = "restarting"

    def lost(self, *, busy: bool = False, loading: Loading | None = None, request_failed: bool = False) -> bool:
        """The process has ended, or never began. Returns whether the device now refuses the network being loaded.

        `busy` says that it had batches in flight, and `request_failed` that one of their requests took the blame.
        """
        was_ready, self._was_ready = self._was_ready or self.state == "ready", False
        if self.state != "quarantined":
            self.state = "restarting"
        exhausted = loading is not None and self._load_crashed(loading)
        if loading is not None and not loading.required:
            return exhausted
        if request_failed:
            self.failures = 0
        elif busy or loading is not None or not was_ready:  # the death of an idle process tells nothing
            self.failures += 1
            # Whatever the limit, a request that crashes the driver must be found out before the device is blamed.
            limit = max(self._limits.max_failures, CRASHES_TO_FAIL + 1 if busy else 0)
            self._condemned |= self.failures >= limit
        self._condemned |= exhausted
        return False

    def _load_crashed(self, load: Loading) -> bool:
        """Whether that was the last attempt."""
        key = load.version, load.precision
        self._load_crashes[key] += 1
        if self._load_crashes[key] < LOAD_ATTEMPTS:
            return False
        del self._load_crashes[key]
        return True

    def restart_delay(self) -> tuple[float, bool]:
        """Seconds until the next process, and whether they are a quarantine. After one, the device has one chance."""
        limits = self._limits
        if self._condemned:
            self.state, self._condemned, self.failures = "quarantined", False, limits.max_failures - 1
            return limits.quarantine_time, True
        return min(_MAX_RESTART_DELAY, limits.restart_delay * 2 ** min(30, max(0, self.failures - 1))), False

    def keep_only(self, kinds: Collection[Hashable], versions: Collection[Hashable]) -> None:
        """Forget the networks that have left the pool."""
        for counts, kept in (self._load_crashes, versions), (self._skips, kinds):
            for key in [key for key in counts if key[0] not in kept]:
                del counts[key]
        for version in self._demotions.keys() - versions:
            del self._demotions[version]

    def close(self) -> None:
        self.state = "closed"


def blame_for_crash(request: Request[Any], first_row: int, alone: bool) -> bool:
    """A request was on a device that went down. Returns whether it must fail, rather than run again.

    The second crash makes it a suspect, which runs alone. From then on, only the crashes that it has alone count.
    """
    request.lost_row = first_row
    if alone or not request.suspect:
        request.crashes += 1
    request.suspect = request.crashes >= CRASHES_TO_SUSPECT
    return request.crashes >= CRASHES_TO_FAIL
