"""A pool on this system's OpenCL device."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import clpool
from tests.pool.helpers import assert_scaled, numbered, pids, scaled, scaler
from tests.runtimes import assert_close
from tests.shared import golden, network_path
from tests.waiting import alive, wait_until

OPTIONS = {"devices": 0, "precision": "fp32", "max_batch": 8}


def test_a_trained_network_matches_its_engine():
    name = "maia-1500.pb.gz"
    net = clpool.load(network_path(name))
    inputs, expected = golden(name, net)
    with clpool.BlockingPool(net, **OPTIONS) as pool:
        assert_close(pool.forward(inputs), expected)
        assert pool.statistics().workers[0].platform


def test_threads_lose_nothing_to_a_killed_device_process_or_a_swap():
    with clpool.BlockingPool(scaler(2), **OPTIONS) as pool, ThreadPoolExecutor(4) as threads:
        (first,) = pids(pool)

        def ask(number):
            if number == 50:
                os.kill(first, getattr(signal, "SIGKILL", signal.SIGTERM))
            assert_scaled(pool.forward(numbered(number, 3)), numbered(number, 3))

        list(threads.map(ask, range(100)))
        wait_until(lambda: pool.statistics().workers[0].restarts == 1)
        pool.swap(scaled(3))
        assert_scaled(pool.forward(numbered(1)), numbered(1), 3)
        (second,) = pids(pool)
    assert first != second
    assert not alive(first)
    assert not alive(second)


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"])
def test_large_results_outlast_later_batches_and_the_pool(run):
    width = 1 << 16
    inputs = [np.full((8, width), number, np.float32) for number in range(6)]

    async def main():
        async with clpool.open_pool(clpool.Builder(width, "x").mul(2.0).output("y").build(), **OPTIONS) as pool:
            return [await pool.forward(x) for x in inputs]

    for x, result in zip(inputs, run(main), strict=True):
        assert_scaled(result, x)
