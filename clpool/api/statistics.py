"""The snapshot that `statistics()` returns."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["idle", "callers", "host", "device"]
State = Literal["starting", "ready", "restarting", "quarantined", "closed"]


@dataclass(frozen=True)
class Distribution:
    """The mean, three percentiles and the largest of the recent values."""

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
    """The device's name."""
    device_index: int
    """Its index in `clpool.devices()`, or -1 for NumPy."""
    platform: str
    """Its OpenCL runtime."""
    queue: int
    """The queue's number on the device."""
    pid: int | None
    """The device's process, if it has one now."""
    state: State
    """One of "starting", "ready", "restarting", "quarantined" and "closed"."""
    batches: int
    """The batches that this queue has run."""
    rows: int
    """The positions in those batches."""
    utilization: float
    """The share of recent time that the device spent on batches, from 0 to 1."""
    restarts: int
    """How often the device's process has been replaced."""
    last_fault: str | None
    """Why the process last failed, with the last lines that it printed."""
    networks: dict[str, NetworkStatistics]
    """How the device runs each network, by name."""


@dataclass(frozen=True)
class CacheStatistics:
    """Counts are of positions. Those `merged` joined an identical one in flight.

    `entries` and `bytes` give the size of the cache.
    """

    hits: int = 0
    misses: int = 0
    merged: int = 0
    entries: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Statistics:
    """Counts run from the pool's start. Rates and distributions cover the last five seconds. Times are in seconds."""

    outstanding: int
    """The positions that have been admitted and not yet answered."""
    queued: int
    """Those of them that are not yet on a device."""
    waiting: int
    """The requests that wait for room."""
    requests: int
    """The requests that were answered."""
    failed: int
    """The requests that ended with an error, or were cancelled."""
    retried: int
    """The pieces of requests that were run again."""
    batches: int
    """The batches that have run."""
    rows: int
    """The positions that have been evaluated."""
    requests_per_second: float
    rows_per_second: float
    batch_rows: Distribution
    """The positions in a batch."""
    queue_time: Distribution
    """The time that a batch's first request waited before the batch left."""
    device_time: Distribution
    """The time that a batch took on its device."""
    latency: Distribution
    """The time from a call to its result."""
    limited_by: Limit
    """What limits the rate: "callers", "host", "device" or "idle"."""
    versions: dict[str, int]
    """The newest version of each network, by name."""
    cache: CacheStatistics
    workers: list[WorkerStatistics]
    """One entry for each queue of each device."""


@dataclass(frozen=True)
class ServerStatistics(Statistics):
    """The server's pool, and what lies before it."""

    connections: int
    backlog: int
    """Positions that the server has received, and that wait for their turn in the pool."""
