"""The load generator's accounting, and the server under more load than it can take."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import trio
import trio.testing

import clpool
from clpool.bench import load
from clpool.bench.load import Plan, load_pool
from tests.pool.helpers import frozen, numbered, scaler, until
from tests.serve.servers import ServerThread

PLAN = Plan([{"x": numbered(1, 1)}], seconds=0.5, rate=100)


@pytest.fixture
def clock(monkeypatch):
    """The load generator's clock, which moves only when a test moves it."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(load, "time", clock)
    return clock


@pytest.mark.parametrize(("delay", "answered"), [(0.75, 50), (2.0, 1)])
async def test_a_generator_that_is_held_up_shows_in_the_latency_and_then_as_unsent_requests(clock, delay, answered):
    async with clpool.open_pool(scaler(), devices="numpy") as pool:

        def held_up(*arguments):
            clock.now = delay
            return pool.submit_nowait(*arguments)

        report = await load_pool(SimpleNamespace(submit_nowait=held_up, join=pool.join), PLAN)
    assert (report.answered, report.unsent, report.max) == (answered, 50 - answered, delay)
    assert report.p50 == pytest.approx(delay - (answered - 1) / 2 / PLAN.rate)  # from when each was due


async def test_under_overload_every_request_is_counted_once(clock):
    with ServerThread(scaler(), max_outstanding=5) as server:
        async with clpool.connect(server.address) as pool:
            with frozen(server):
                report = await load_pool(pool, replace(PLAN, seconds=0.05, rate=1000, options={"timeout": 0.2}))
            assert (report.requests, report.answered, report.p50) == (50, 0, None)
            assert report.refused + report.expired == 50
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


def test_devices_work_on_while_one_pass_of_the_event_loop_reads_many_connections():
    def read_without_a_pause():
        core, outcomes = server.server.service.core, []
        model = core.registry.find(None)
        for number in range(3):  # the first batch lies in an arena that the device has yet to hear of
            data, form = model.check(numbered(number))
            core.gateway.submit(core.describe(model, form, {}), data, outcomes.append)
            give_up = time.monotonic() + 15
            while len(outcomes) <= number and time.monotonic() < give_up:
                core.dispatcher.keep_devices_busy()
                time.sleep(0.002)
        return outcomes

    with ServerThread(scaler()) as server:
        results = server.call(read_without_a_pause)
    assert [result["y"].tolist() for result in results] == [
        scaler().reference(numbered(n))["y"].tolist() for n in range(3)
    ]
