"""The snapshot that `statistics()` returns."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["idle", "callers", "host", "device"]
State = Literal["starting", "ready", "restarting", "quarantined", "closed"]


@dataclass(frozen=True)
class Distribution:
    mean: float = 0.0
    p50: float = 0.0
    p90: float = 0.0
    p99: float = 0.0
    max: float = 0.0


@dataclass(frozen=True)
class NetworkStatistics:
    """How a device runs the present version of a network."""

    version: int
    precision: str
    kernels: str
    max_batch: int


@dataclass(frozen=True)
class WorkerStatistics:
    """One queue of one device. All but `queue`, `batches` and `rows` are the device's."""

    device: str
    device_index: int
    platform: str
    queue: int
    pid: int | None
    state: State
    batches: int
    rows: int
    utilization: float
    restarts: int
    last_fault: str | None
    networks: dict[str, NetworkStatistics]


@dataclass(frozen=True)
class CacheStatistics:
    """Counts are of positions. Those `merged` joined an identical one in flight."""

    hits: int = 0
    misses: int = 0
    merged: int = 0
    entries: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Statistics:
    """Counts run from the pool's start. Rates and distributions cover the last few seconds. Times are in seconds."""

    outstanding: int
    queued: int
    waiting: int
    requests: int
    failed: int
    retried: int
    batches: int
    rows: int
    requests_per_second: float
    rows_per_second: float
    batch_rows: Distribution
    queue_time: Distribution
    device_time: Distribution
    latency: Distribution
    limited_by: Limit
    versions: dict[str, int]
    cache: CacheStatistics
    workers: list[WorkerStatistics]


@dataclass(frozen=True)
class ServerStatistics(Statistics):
    """The server's pool, and what lies before it."""

    connections: int
    backlog: int
    """Positions that the server has received, and that wait for their turn in the pool."""
