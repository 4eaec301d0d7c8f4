"""What a batch costs on a device, and from that, how devices should share the positions in a pool. No I/O."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from clpool.pool.request import AdmissionTarget

Device = TypeVar("Device")

_LEARNING_RATE = 0.2
_EQUAL = 1.15  # devices this close count as equals, so that noise in their timings idles neither
_SLACK = 1.02  # a plan may be this much slower than the best, to use fewer and larger batches
_WORTHWHILE = 0.04  # a device that would add less than this to the others' work costs the host more than it gives
_MOST_BATCHES = 4  # that closed-loop callers are split into
_THINK_STEP_SECONDS = 1e-3  # with this bound on a sample, one long pause moves the mean little
_FORGET_BATCHES = 64
_FORGET_SECONDS = 2.0
_EFFICIENT = 0.95  # of the rate of full batches
_LEAST_SECONDS = 0.02  # of work in a server's pool, however fast the network: refilling takes the host time too


class Costs:
    """Seconds by batch size for one network on one device: straight lines between powers of two."""

    def __init__(self, timings: Mapping[int, float], max_batch: int, *, overlaps: bool = False) -> None:
        self.max_batch = max_batch
        self._rows = [1 << power for power in range((max_batch - 1).bit_length())] + [max_batch]
        sizes = sorted(timings)
        known = np.interp(self._rows, sizes, [timings[rows] for rows in sizes])
        beyond = np.maximum(1, np.divide(self._rows, sizes[-1]))
        self._seconds: list[float] = np.maximum.accumulate(np.maximum(known * beyond, 1e-7)).tolist()
        self.observed_at = -math.inf
        self.overlapped: Costs | None = None
        """On a device that `overlaps` batches, the share of each one that has company."""
        if overlaps:
            self._assume_overlap(-math.inf)

    def _assume_overlap(self, now: float) -> None:
        """Two halves are taken to cost as much as the whole, so that splitting is tried."""
        self.overlapped = Costs({rows: self.seconds(2 * rows) / 2 for rows in self._rows}, self.max_batch)
        self.overlapped.observed_at = now

    def observe_overlap(self, rows: int, seconds: float, had_company: bool, now: float) -> None:
        """Old measurements are forgotten, or a stall that made splitting look slow would end it for good."""
        if self.overlapped is None:
            return
        if had_company:
            self.overlapped.observed_at = now
            self.overlapped.observe(rows, seconds)
        elif now > self.overlapped.observed_at + _FORGET_SECONDS:
            self._assume_overlap(now)

    def seconds(self, rows: float) -> float:
        """More than `max_batch` rows take several batches."""
        if rows >= self.max_batch:
            return self._seconds[-1] * rows / self.max_batch
        if rows <= 1:
            return self._seconds[0]
        upper = bisect_left(self._rows, rows)
        low, high = self._seconds[upper - 1 : upper + 1]
        return low + (high - low) * (rows - self._rows[upper - 1]) / (self._rows[upper] - self._rows[upper - 1])

    def rows_within(self, seconds: float) -> float:
        """The inverse of `seconds`. It is 0 where even one row takes longer."""
        upper = bisect_right(self._seconds, seconds)
        if upper == 0:
            return 0
        if upper == len(self._seconds):
            return self.max_batch * seconds / self._seconds[-1]
        low, high = self._seconds[upper - 1 : upper + 1]
        return self._rows[upper - 1] + (self._rows[upper] - self._rows[upper - 1]) * (seconds - low) / (high - low)

    def rescale(self, rows: int, seconds: float) -> None:
        """Move the whole line onto a measurement, when all that it rests on is old."""
        factor = max(seconds, 1e-7) / self.seconds(rows)
        self._seconds = [time * min(2.0, factor) for time in self._seconds]

    def observe(self, rows: int, seconds: float) -> None:
        """Move the line towards a measurement. One stall, however long, moves it little."""
        change = _LEARNING_RATE * (min(2.0, seconds / self.seconds(rows)) - 1)
        times, upper = self._seconds, bisect_left(self._rows, rows)
        if upper and rows < self._rows[upper]:
            nearness = (self._rows[upper] - rows) / (self._rows[upper] - self._rows[upper - 1])
            times[upper - 1] *= 1 + change * nearness
            change *= 1 - nearness
        times[upper] *= 1 + change
        # More rows never take less time, nor much more for each row: sizes that are not being run must follow.
        time = times[upper]
        for place in range(upper + 1, len(times)):
            if times[place] < time:
                times[place] = time
            elif times[place] > 3 * time:
                times[place] = time = 3 * time
            else:
                break
        time = times[upper]
        for place in range(upper - 1, -1, -1):
            if times[place] > time:
                times[place] = time
            elif times[place] < time / 3:
                times[place] = time = time / 3
            elif place == upper - 1:  # which the measurement has moved too
                time = times[place]
            else:
                break


@dataclass(frozen=True)
class HostCosts:
    """Rough seconds that the pool's own thread spends. They only decide whether overlapping it with a device pays."""

    batch: float = 30e-6
    request: float = 10e-6
    """From answering one of many callers to having its next request."""
    byte: float = 1e-10
    wake_up: float = 80e-6
    """From a device's finishing to its starting again, where nothing was queued on it."""
    transit: float = 0
    """What each request adds to its batch's round trip in other processes, which wake its caller and copy its rows."""
    remote: bool = False
    """Whether callers are on other threads or in other processes, so that they ask again only after a while."""


THREADS = HostCosts(batch=400e-6, request=120e-6, remote=True)  # each system call hands the GIL over
CONNECTIONS = HostCosts(batch=200e-6, request=4e-6, transit=4e-6, byte=0, remote=True)


class Share(NamedTuple):
    rows: int
    """Of the positions in the pool, how many the device should hold."""
    batch: int
    """The size of batch to hold them in."""


def share_out(
    costs: Mapping[Device, Costs], rows: int, requests: int, row_bytes: float, host: HostCosts, think: float = 0
) -> dict[Device, Share]:
    """Divide `rows` positions so that every device takes equally long over its part. Fastest first.

    Callers who ask again when answered then get the highest rate that their number allows. A device that would
    finish last with even one position is left out.
    """
    order = sorted(costs, key=lambda device: costs[device].seconds(rows / len(costs)))
    best = costs[order[0]]
    parts = {order[0]: rows}
    if len(order) > 1:
        even = rows / len(order)
        curves = [best if costs[d].seconds(even) <= _EQUAL * best.seconds(even) else costs[d] for d in order]
        seconds = _SLACK * _common_time(curves, rows) + host.batch
        sizes = [min(rows, curve.rows_within(seconds)) for curve in curves]
        least = _WORTHWHILE * max(sizes)
        parts = {device: math.ceil(size - 0.5) for device, size in zip(order, sizes, strict=True) if size >= least}
    return {
        device: Share(part, _batch_size(costs[device], part, requests * part / rows, row_bytes, host, think))
        for device, part in parts.items()
    }


def _common_time(curves: list[Costs], rows: int) -> float:
    low, high = 0.0, min(curve.seconds(rows) for curve in curves)
    while high - low > high / 200:
        middle = (low + high) / 2
        if sum(curve.rows_within(middle) for curve in curves) >= rows:
            high = middle
        else:
            low = middle
    return high


def _batch_size(costs: Costs, rows: int, requests: float, row_bytes: float, host: HostCosts, think: float) -> int:
    """One batch leaves the device idle while its callers are answered and think; several overlap, but are smaller."""
    serving = requests * host.request + rows * row_bytes * host.byte

    def round_trip(batches: int) -> float:
        each = costs.seconds(rows / batches)
        queueing = (batches - 1) * host.batch / 2 if host.remote else 0  # for the host, behind the other batches
        away = max(serving / batches, think) + requests * host.transit / batches
        alone = each + away + host.batch + host.wake_up + queueing
        busy = min(each, costs.overlapped.seconds(rows / batches)) if costs.overlapped else each
        return max(batches * busy, serving + batches * host.batch, alone)

    if rows >= 2 * costs.max_batch:
        # A request that is cut in two has its result copied, and a few callers cannot fill the gap that its end leaves.
        return min(costs.max_batch, math.ceil(rows / requests)) if 0 < requests <= _MOST_BATCHES else costs.max_batch
    fewest = math.ceil(rows / costs.max_batch)
    batches = min((n for n in range(fewest, _MOST_BATCHES + 1) if n == fewest or n <= requests), key=round_trip)
    return math.ceil(rows / batches)


def admission_target(devices: Sequence[tuple[Costs, int]], max_rows: int) -> AdmissionTarget:
    """For the devices that run a network, each with its number of queues."""
    rows = rate = 0.0
    for costs, queues in devices:
        enough = max(2 * efficient_batch(costs), costs.rows_within(_LEAST_SECONDS))
        rows += min(enough, max(2, queues) * costs.max_batch)
        rate += costs.max_batch / costs.seconds(costs.max_batch)
    return AdmissionTarget(rows, math.ceil(min(rows, max_rows) / 2), 1 / rate)


def efficient_batch(costs: Costs) -> int:
    best, rows = costs.max_batch / costs.seconds(costs.max_batch), 1
    while rows < costs.max_batch and rows / costs.seconds(rows) < _EFFICIENT * best:
        rows *= 2
    return min(rows, costs.max_batch)


class ThinkTime:
    """The mean time from answering a caller to its next request. Arrivals are matched to answers in order."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.arrivals = 0
        self.arrival_times = 0.0
        """The number of callers that have asked since the last answer, and the sum of the times at which they did."""
        self._away: deque[tuple[float, int]] = deque()
        self._answers = 0

    def answered(self, callers: int, now: float) -> None:
        arrivals, away = self.arrivals, self._away
        arrived, matched, answer_times = self.arrival_times / (arrivals or 1), 0, 0.0
        while away and matched < arrivals:
            then, count = away.popleft()
            taken = min(count, arrivals - matched)
            if taken < count:
                away.appendleft((then, count - taken))
            matched += taken
            answer_times += taken * then
        if matched:
            sample = min(max(0.0, arrived - answer_times / matched), 2 * self.seconds + _THINK_STEP_SECONDS)
            self.seconds += _LEARNING_RATE * (sample - self.seconds)
        self.arrivals, self.arrival_times = 0, 0.0
        self._answers += 1
        if self._answers % _FORGET_BATCHES == 0:
            away.clear()  # callers that have left would otherwise shift every later match
        away.append((now, callers))
