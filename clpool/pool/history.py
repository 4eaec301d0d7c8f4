"""What a pool has been doing: cheap records on the hot path, and snapshots made from them on demand."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from clpool.api.statistics import Distribution, Limit, NetworkStatistics, WorkerStatistics
from clpool.pool.batches import Batch, DeviceState
from clpool.pool.costs import Costs
from clpool.pool.supervisor import Supervisor

_WINDOW_SECONDS = 5.0
_RECORDS = 4096
_SATURATED = 0.8
_HOST_SATURATED = (
    0.25  # in gathering and scattering; more goes unmeasured, in admission, in trio and in the callers' own code
)


class _Record(NamedTuple):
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
        self._latencies: deque[float] = deque(maxlen=_RECORDS)
        # The first record of a window only gives the totals that it starts from.
        self._records: deque[tuple[Any, ...]] = deque([(now, None, 0, 0, 0, 0, None, 0, 0, 0)], maxlen=_RECORDS)

    def add_requests(self, count: int, latencies: Iterable[float]) -> None:
        self.requests += count
        self._latencies.extend(latencies)

    def add_batch(self, now: float, batch: Batch, answered: int, queue_time: float, device_time: float) -> None:
        self.batches += 1
        self.rows += answered
        costs = batch.queue.costs.get(batch.device)
        totals = self.rows, self.requests, self.host_seconds
        self._records.append((now, batch.device, batch.rows, queue_time, device_time, batch.expected, costs, *totals))

    def summary(self, now: float, outstanding: int) -> Summary:
        records = list(map(_Record._make, self._records))
        first = next((i for i in range(1, len(records)) if records[i].ended > now - _WINDOW_SECONDS), len(records))
        before, recent = records[first - 1], records[first:]
        # From when the first of these batches was asked for, so that a burst after a pause gets its true rate.
        began = min((r.ended - r.device_time - r.queue_time for r in recent), default=now)
        span = max(now - max(before.ended, began), 1e-9)
        requests = self.requests - before.total_requests if recent else 0
        utilization: dict[DeviceState, float] = {}
        for record in recent:
            utilization[record.device] = min(1, utilization.get(record.device, 0) + record.device_time / span)
        busy = sum(record.device_time for record in recent)

        limit: Limit = "callers"
        if not recent:
            limit = "device" if outstanding else "idle"
        elif max(utilization.values()) >= _SATURATED and (
            sum(record.efficiency * record.device_time for record in recent) >= _SATURATED * busy
        ):
            limit = "device"  # always busy, and with batches so large that more callers would hardly help
        elif (self.host_seconds - before.total_host_seconds) / span >= _HOST_SATURATED:
            limit = "host"
        return Summary(
            requests / span,
            (self.rows - before.total_rows) / span if recent else 0.0,
            _distribution([record.rows for record in recent]),
            _distribution([record.queue_time for record in recent]),
            _distribution([record.device_time for record in recent]),
            _distribution(list(self._latencies)[-requests:] if requests else []),
            limit,
            utilization,
        )


def _distribution(values: Sequence[float]) -> Distribution:
    if not values:
        return Distribution()
    return Distribution(float(np.mean(values)), *np.percentile(values, [50, 90, 99, 100]).tolist())


def worker_statistics(device: Supervisor, utilization: float) -> list[WorkerStatistics]:
    networks = {
        model.name: NetworkStatistics(model.version, there.ready.precision, there.ready.family, there.ready.max_batch)
        for model, there in device.instances.items()
        if model.version and not model.replaced
    }
    counts = [(worker.batches, worker.rows) for worker in device.workers] or [(0, 0)]
    return [
        WorkerStatistics(
            device=device.info.name,
            device_index=device.info.index,
            platform=device.info.platform,
            queue=queue,
            pid=device.link.child.pid if device.link else None,
            state=device.state,
            batches=batches,
            rows=rows,
            utilization=utilization,
            restarts=device.restarts,
            last_fault=device.last_fault,
            networks=networks,
        )
        for queue, (batches, rows) in enumerate(counts)
    ]
