import pytest

from clpool.device.queues import Meter, nap


def test_overlapping_batches_divide_the_time_between_them():
    meter = Meter()
    first, second = meter.read(10, 1), meter.read(11, 1)
    assert (meter.read(13, -1) - first, meter.read(16, -1) - second) == (2, 4)


def wait_for(actual, usual, spin):
    """When a batch is noticed to have ended, after how many sleeps, and after how much polling."""
    now = sleeps = polling = 0
    while now < actual:
        if seconds := nap(usual, now, spin):
            now, sleeps = now + seconds + 60e-6, sleeps + 1
        else:
            now, polling = now + 5e-6, polling + 5e-6
    return now, sleeps, polling


@pytest.mark.parametrize("spin", [0, 0.001])
@pytest.mark.parametrize(("usual", "actual"), [(0, 0.1), (0.1, 0.1), (0.007, 0.021)])
def test_a_long_batch_is_slept_through_and_noticed_soon(usual, actual, spin):
    noticed, sleeps, polling = wait_for(actual, usual, spin)
    assert noticed < 1.03 * actual
    assert sleeps < 250
    assert polling < (0.004 if spin else 1e-5)


@pytest.mark.parametrize("seconds", [100e-6, 900e-6])
def test_a_short_batch_is_not_slept_through(seconds):
    assert wait_for(seconds, seconds, 0.001)[1] == 0
