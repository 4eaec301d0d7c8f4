"""Searches the compiler's choices for one network on one device, one choice at a time."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from clpool.device.tuning import database
from clpool.device.tuning.runner import BenchmarkRunner
from clpool.errors import DeviceError

_GAIN = 0.98  # a candidate must take at most this much of the time, twice running
_BUILD_SECONDS = 60  # a candidate may take this long, or five times what the defaults took, before it counts as hung


@dataclass
class Outcome:
    """One schedule's seconds for a full batch, with the tuning that was there at the start and with the new one."""

    batch: int
    before: float
    after: float
    tried: int = 0
    failed: list[str] = field(default_factory=list)
    complete: bool = False


def tune(
    bench: BenchmarkRunner, seconds: float, fresh: bool, report: Callable[[str], None], patience: float = _BUILD_SECONDS
) -> list[Outcome]:
    """Tries candidates until the time is up, and stores each gain at once. `fresh` forgets earlier results."""
    deadline, key = time.monotonic() + seconds, bench.opened.key
    found = {} if fresh else database.stored(key)
    database.store(key, found)
    defaults, limits, outcomes = database.shipped(key), bench.opened.limits, list[Outcome]()

    def search(limit: int) -> Iterator[None]:
        """Yields after each candidate."""
        report(f"Batch {limit}: building the present choices")
        # Under load, the largest batches fill each other's gaps, so the quickest alone may not be the quickest then.
        queues = bench.opened.queues if limit == limits[-1] else 1
        started = time.monotonic()
        present = bench.compare(limit, defaults | found, defaults | found, 10 * patience, queues).old
        timeout = max(patience, 5 * (time.monotonic() - started))
        outcomes.append(outcome := Outcome(limit, present, present))
        seen: set[tuple[str, str]] = set()
        while True:
            choices = bench.choices(limit, defaults | found)
            seen.update((subject, names[0]) for subject, names in choices.items())
            fresh_ones = ((subject, name) for subject, names in choices.items() for name in names)
            if (candidate := next((pair for pair in fresh_ones if pair not in seen), None)) is None:
                outcome.complete = True
                return
            yield
            seen.add(candidate)
            outcome.tried += 1
            report("{}: {}".format(*candidate))
            old, new = defaults | found, defaults | found | dict([candidate])
            try:
                first = bench.compare(limit, old, new, timeout, queues)
                second = bench.compare(limit, old, new, timeout, queues) if first.new < _GAIN * first.old else first
            except DeviceError as error:
                outcome.failed.append("{}: {}: {}".format(*candidate, error))
                continue
            if second.new < _GAIN * second.old:
                found.update([candidate])
                database.store(key, found)
                outcome.after *= second.new / second.old

    # The schedules take turns, the largest and smallest first, so that a short budget goes to the weightiest choices.
    searches = [search(limit) for limit in dict.fromkeys([limits[-1], *limits])]
    while searches and (time.monotonic() < deadline or not outcomes):
        current = searches.pop(0)
        if next(current, True) is None:
            searches.append(current)
    return sorted(outcomes, key=lambda outcome: outcome.batch)
