"""Small networks whose answers can be told at a glance, and ways to hold and watch a pool."""

import contextlib
import os
import signal

import numpy as np
import trio

import clpool
from clpool.api.aio import open_in_any_loop
from clpool.pool.opening import open_session
from tests.waiting import process_state, wait_until

WIDTH = 4


def scaler(factor=2.0):
    """y = factor * x, and the sum of y."""
    y = clpool.Builder(WIDTH, "x").dense(factor * np.eye(WIDTH), name="scale").output("y")
    return y.reduce("sum", 0).output("total").build()


def scaled(factor):
    """Weights for a swap."""
    return {"scale.weight": factor * np.eye(WIDTH)}


def numbered(first, rows=None):
    """Positions that each hold their own number. Without `rows`, one position with no batch axis."""
    if rows is None:
        return np.full(WIDTH, first, np.float32)
    return np.arange(first, first + rows, dtype=np.float32)[:, None].repeat(WIDTH, 1)


def assert_scaled(result, x, factor=2.0):
    np.testing.assert_allclose(result["y"], factor * np.asarray(x, np.float32), rtol=1e-5)
    assert result["y"].shape == np.shape(x)


def run_pool(networks, settings, targets):
    """As `open_pool`, on the devices given."""
    return open_in_any_loop(open_session(networks, settings, targets), clpool.Pool)


def pids(pool):
    return sorted({worker.pid for worker in pool.statistics().workers if worker.pid})


def frozen(pool):
    """No batch ends inside this block."""
    return stopped(pids(pool))


@contextlib.contextmanager
def stopped(processes):
    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda pid=pid: process_state(pid) == "T")
    try:
        yield
    finally:
        for pid in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


async def until(condition, seconds=60):
    with trio.fail_after(seconds):
        while not condition():
            await trio.sleep(0.002)
