"""A server's Prometheus metrics."""

import functools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from clpool.errors import Error
from clpool.serve.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKETS = [step * 10.0**power for power in range(-4, 1) for step in (1, 2.5, 5)] + [10]


class Metrics(Collector):
    """Labels hold only the names of served networks and of devices, so no client can multiply them."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = registry = CollectorRegistry()
        requests = Counter("clpool_requests", "Requests that have ended.", ["network", "outcome"], registry=registry)
        positions = Counter("clpool_positions", "Positions answered.", ["network"], registry=registry)
        seconds = Histogram(
            "clpool_request_seconds", "From arrival to result.", ["network"], registry=registry, buckets=_BUCKETS
        )
        self._requests, self._positions = functools.cache(requests.labels), functools.cache(positions.labels)
        self._seconds = functools.cache(seconds.labels)
        self.overloads = Counter("clpool_http_overloads", "HTTP requests answered with 429.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)
        service.dispatcher.observe = self.observe

    def observe(self, name: str, requests: int, rows: int, seconds: float, error: Error | None) -> None:
        self._requests(name, "ok" if error is None else type(error).__name__).inc(requests)
        if error is None:
            self._positions(name).inc(rows)
            observe = self._seconds(name).observe
            for _ in range(requests):
                observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        now = self._service.statistics()
        yield GaugeMetricFamily("clpool_connections", "Open connections.", now.connections)
        yield GaugeMetricFamily("clpool_backlog_positions", "Positions that wait to enter the pool.", now.backlog)
        yield GaugeMetricFamily("clpool_outstanding_positions", "Positions in the pool.", now.outstanding)
        yield CounterMetricFamily("clpool_batches", "Batches run.", now.batches)
        yield CounterMetricFamily("clpool_batch_positions", "Positions in those batches.", now.rows)
        yield CounterMetricFamily("clpool_cache_hits", "Positions answered from the cache.", now.cache.hits)
        yield CounterMetricFamily("clpool_cache_misses", "Positions that the cache lacked.", now.cache.misses)
        versions = GaugeMetricFamily("clpool_network_version", "The version being served.", labels=["network"])
        for name, version in now.versions.items():
            versions.add_metric([name], version)
        labels = ["index", "device"]
        ready = GaugeMetricFamily("clpool_device_ready", "1 while the device serves.", labels=labels)
        busy = GaugeMetricFamily("clpool_device_utilization", "Its recent share of time in batches.", labels=labels)
        restarts = CounterMetricFamily("clpool_device_restarts", "Replacements of its process.", labels=labels)
        for worker in now.workers:
            if worker.queue == 0:
                values = [str(worker.device_index), worker.device]
                ready.add_metric(values, worker.state == "ready")
                busy.add_metric(values, worker.utilization)
                restarts.add_metric(values, worker.restarts)
        yield from (versions, ready, busy, restarts)
