"""What a pool has been doing: cheap notes on the hot path, and snapshots made from them on demand."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from clpool.api.statistics import Distribution, Limit
from clpool.pool.batches import Batch, DeviceState
from clpool.pool.costs import Costs

_WINDOW_SECONDS = 5.0
_SAMPLES = 4096
_SATURATED = 0.8
_HOST_SATURATED = 0.25  # in starting and settling batches; more goes unmeasured, in trio and in the callers' own code


class _Sample(NamedTuple):
    """A batch, with the running totals at its end."""

    ended: float
    device: DeviceState
    rows: int
    queue_time: float
    device_time: float
    expected: float
    costs: Costs | None
    total_rows: int
    total_requests: int
    total_host_seconds: float

    @property
    def efficiency(self) -> float:
        """The rate of batches of its size, against that of full ones."""
        if self.costs is None:
            return 1
        return self.costs.seconds(self.costs.max_batch) / self.costs.max_batch * self.rows / self.expected


class Summary(NamedTuple):
    requests_per_second: float
    rows_per_second: float
    batch_rows: Distribution
    queue_time: Distribution
    device_time: Distribution
    latency: Distribution
    limited_by: Limit
    utilization: dict[DeviceState, float]


class History:
    def __init__(self, now: float) -> None:
        self.requests = self.failed = self.retried = self.batches = self.rows = 0
        self.host_seconds = 0.0
        self._latencies: deque[float] = deque(maxlen=_SAMPLES)
        # The first sample of a window only gives the totals that it starts from.
        self._samples: deque[tuple[Any, ...]] = deque([(now, None, 0, 0, 0, 0, None, 0, 0, 0)], maxlen=_SAMPLES)

    def add_requests(self, count: int, latency: float) -> None:
        self.requests += count
        self._latencies.append(latency)

    def add_batch(self, now: float, batch: Batch, answered: int, queue_time: float, device_time: float) -> None:
        self.batches += 1
        self.rows += answered
        costs = batch.queue.costs.get(batch.device)
        totals = self.rows, self.requests, self.host_seconds
        self._samples.append((now, batch.device, batch.rows, queue_time, device_time, batch.expected, costs, *totals))

    def summary(self, now: float, outstanding: int) -> Summary:
        samples = list(map(_Sample._make, list(self._samples)))  # another thread may be adding to it
        first = next((i for i in range(1, len(samples)) if samples[i].ended > now - _WINDOW_SECONDS), len(samples))
        before, recent = samples[first - 1], samples[first:]
        # From when the first of these batches was asked for, so that a burst after a pause gets its true rate.
        began = min((r.ended - r.device_time - r.queue_time for r in recent), default=now)
        span = max(now - max(before.ended, began), 1e-9)
        requests = self.requests - before.total_requests if recent else 0
        utilization: dict[DeviceState, float] = {}
        for sample in recent:
            utilization[sample.device] = min(1, utilization.get(sample.device, 0) + sample.device_time / span)
        busy = sum(sample.device_time for sample in recent)

        limit: Limit = "callers"
        if not recent:
            limit = "device" if outstanding else "idle"
        elif max(utilization.values()) >= _SATURATED and (
            sum(sample.efficiency * sample.device_time for sample in recent) >= _SATURATED * busy
        ):
            limit = "device"  # always busy, and with batches so large that more callers would hardly help
        elif (self.host_seconds - before.total_host_seconds) / span >= _HOST_SATURATED:
            limit = "host"
        return Summary(
            requests / span,
            (self.rows - before.total_rows) / span if recent else 0.0,
            _distribution([sample.rows for sample in recent]),
            _distribution([sample.queue_time for sample in recent]),
            _distribution([sample.device_time for sample in recent]),
            _distribution(list(self._latencies)[-requests:] if requests else []),
            limit,
            utilization,
        )


def _distribution(values: Sequence[float]) -> Distribution:
    if not values:
        return Distribution()
    return Distribution(float(np.mean(values)), *np.percentile(values, [50, 90, 99, 100]).tolist())
