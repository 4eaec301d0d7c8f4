"""What the records of a pool's batches are taken to mean, on a pretended clock."""

import pytest

from clpool.pool.batches import Batch, DeviceState, ModelQueue
from clpool.pool.costs import Costs
from clpool.pool.statistics import History


def history_of(rows, busy, host):
    """Ten seconds of batches, with the device `busy` and the host busy for those shares of the time."""
    history, queue, state, now = History(0), ModelQueue(), DeviceState(), 0.0
    costs = queue.costs[state] = Costs({1: 0.002, 256: 0.01}, 256)
    while now < 10:
        seconds = costs.seconds(rows)
        now += seconds / busy
        history.host_seconds += host * seconds / busy
        history.add_requests(1, seconds)
        history.add_batch(now, Batch(state, queue, [], rows, seconds, now), rows, 0, seconds)
    return history, state


@pytest.mark.parametrize(
    ("rows", "busy", "host", "limit"),
    [(256, 1, 0.1, "device"), (8, 1, 0.1, "callers"), (256, 0.3, 0.1, "callers"), (256, 0.3, 0.7, "host")],
)
def test_what_limits_throughput(rows, busy, host, limit):
    assert history_of(rows, busy, host)[0].summary(10, rows).limited_by == limit


def test_rates_cover_the_recent_past_only():
    history, state = history_of(256, 0.5, 0)
    summary = history.summary(10, 0)
    assert summary.rows_per_second == pytest.approx(12_800, rel=0.01)
    assert summary.requests_per_second == pytest.approx(50, rel=0.01)
    assert summary.utilization[state] == pytest.approx(0.5, rel=0.01)
    assert (summary.batch_rows.p99, summary.device_time.p50, summary.latency.max) == (256, 0.01, 0.01)
    later = history.summary(20, 0)
    assert (later.rows_per_second, later.latency.max, later.limited_by) == (0, 0, "idle")
