"""The load generator's accounting, and the server under more load than it can take."""

import time
from dataclasses import replace

import pytest
import trio
import trio.testing

import clpool
from clpool.bench.load import Plan, load_pool
from tests.pool.helpers import frozen, numbered, scaler, until
from tests.serve.servers import ServerThread

PLAN = Plan([{"x": numbered(1, 1)}], seconds=0.5, rate=100)


async def test_latency_counts_from_when_a_request_was_due():
    async def hold_up_the_generator():
        await trio.sleep(0.02)
        time.sleep(0.45)

    async with clpool.open_pool(scaler(), devices="numpy") as pool, trio.open_nursery() as nursery:
        nursery.start_soon(hold_up_the_generator)
        report = await load_pool(pool, PLAN)
    assert report.answered + report.unsent == 50
    assert report.max > 0.4 or report.unsent


async def test_under_overload_every_request_is_counted_once():
    with ServerThread(scaler(), max_outstanding=5) as server:
        async with clpool.connect(server.address) as pool:
            with frozen(server):
                report = await load_pool(pool, replace(PLAN, options={"timeout": 0.2}))
            assert (report.requests, report.answered, report.p50) == (50, 0, None)
            assert report.refused + report.expired + report.unsent == 50
            assert min(report.refused, report.expired) > 0
            await until(lambda: server.statistics().outstanding == server.statistics().backlog == 0)


async def test_a_request_that_would_expire_in_the_pool_never_enters_it():
    clock = trio.testing.MockClock(rate=1)
    with ServerThread(scaler(), clock, max_batch=1, batch_timeout=1e6) as server:
        async with clpool.connect(server.address) as pool:
            tickets = []
            with frozen(server):
                for timeout in [None] * 6 + [11_000, 100_000, None]:
                    tickets.append(pool.submit_nowait(numbered(0), timeout=timeout))
                    # Requests that arrive together are sorted by their options, so these arrive one at a time.
                    await until(lambda: (now := server.statistics()).backlog + now.outstanding == len(tickets))
                server.call(lambda: clock.jump(10_000))  # the first stay in the pool so long that it seems slow
            with pytest.raises(clpool.DeadlineExceeded, match="too busy"):
                await tickets[6].result()
            await pool.join()
            assert server.statistics().rows == 8
