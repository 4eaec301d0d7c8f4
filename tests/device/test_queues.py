import pytest

from clpool.device import queues
from clpool.device.queues import Meter, sleep_until_done


def test_overlapping_batches_divide_the_time_between_them():
    meter = Meter()
    first, second = meter.read(10, 1), meter.read(11, 1)
    assert (meter.read(13, -1) - first, meter.read(16, -1) - second) == (2, 4)


class Clock:
    """Stands for both the time module and an executor whose batch ends at `end`."""

    def __init__(self, end):
        self.now, self.end, self.sleeps = 0.0, end, 0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 60e-6
        self.sleeps += 1

    def done(self):
        return self.now >= self.end


@pytest.mark.parametrize(("usual", "actual", "alone"), [(None, 0.1, True), (0.1, 0.1, True), (0.007, 0.021, False)])
def test_a_long_batch_is_slept_through_and_noticed_soon(usual, actual, alone, monkeypatch):
    monkeypatch.setattr(queues, "time", clock := Clock(actual))
    sleep_until_done(clock, usual, 0, alone)
    assert actual <= clock.now < 1.03 * actual
    assert clock.sleeps < 250


def test_a_short_batch_is_not_slept_through(monkeypatch):
    monkeypatch.setattr(queues, "time", clock := Clock(100e-6))
    sleep_until_done(clock, 100e-6, 0, True)
    assert clock.sleeps == 0
