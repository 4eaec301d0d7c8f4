"""`open_pool` and `connect` under asyncio."""

import asyncio
import contextlib
import functools
import threading

import pytest

import clpool
from clpool.client.client import Client
from tests.pool.helpers import assert_scaled, frozen, numbered, scaled, scaler


def under_asyncio(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


@pytest.fixture(params=["embedded", "client"])
def open_pool(request, serve):
    if request.param == "client":
        return lambda networks, **options: clpool.connect(serve(networks, **options))
    return functools.partial(clpool.open_pool, devices="numpy")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


@under_asyncio
async def test_tasks_get_their_own_rows_and_networks_change(open_pool):
    async with open_pool(scaler(), max_outstanding=16) as pool:
        assert type(pool) in (clpool.Pool, Client)
        await pool.wait_ready()
        for number, result in enumerate(await asyncio.gather(*(pool.forward(numbered(n)) for n in range(200)))):
            assert_scaled(result, numbered(number))
        with pytest.raises(clpool.RequestError, match="expected shape"):
            await pool.forward([1, 2])
        async with pool.pin() as version:
            assert await pool.swap(scaled(3)) == 2
            assert_scaled(await pool.forward(numbered(1), version=version), numbered(1), 2)
            assert_scaled(await pool.forward(numbered(1)), numbered(1), 3)
        await pool.add("other", scaler(5))
        assert list(pool.networks) == ["default", "other"]
        await pool.remove("other")
        assert pool.statistics().rows == 202


@under_asyncio
async def test_a_full_pool_holds_back_its_callers_and_not_the_loop(open_pool):
    async with open_pool(scaler(), max_outstanding=2) as pool:
        with frozen(pool):
            first = await pool.submit(numbered(1, 2))
            waiting, cancelled = (asyncio.create_task(pool.submit(numbered(n))) for n in (3, 4))
            with pytest.raises(clpool.DeadlineExceeded):
                await pool.forward(numbered(0), timeout=0.01)
            with pytest.raises(clpool.PoolFull):
                pool.submit_nowait(numbered(0))
            assert (waiting.done(), pool.outstanding, pool.can_issue()) == (False, 2, False)
            cancelled.cancel()
            await asyncio.wait([cancelled])
        assert_scaled(await first.result(), numbered(1, 2))
        assert_scaled(await (await waiting).result(), numbered(3))
        await pool.join()
        assert pool.statistics().rows == 3


@under_asyncio
async def test_cancelling_a_call_or_a_ticket_frees_its_room(open_pool):
    async with open_pool(scaler()) as pool:
        with frozen(pool):
            call, ticket = asyncio.create_task(pool.forward(numbered(1))), pool.submit_nowait(numbered(2))
            await until(lambda: pool.outstanding == 2)
            call.cancel()
            assert (ticket.cancel(), ticket.cancelled(), ticket.cancel()) == (True, True, False)
            await until(lambda: pool.outstanding == 0)
            with pytest.raises(clpool.RequestError, match="cancelled"):
                await ticket.result()


@under_asyncio
async def test_callbacks_run_on_the_loop_and_the_block_waits_for_them(open_pool, caplog):
    seen = []

    async def again(ticket):
        seen.append((threading.get_ident(), float(ticket.result_nowait()["y"][0])))
        if len(seen) < 3:
            await pool.submit(ticket.result_nowait()["y"], again)

    async with open_pool(scaler()) as pool:
        await pool.submit(numbered(1), again)
        await pool.submit(numbered(1), lambda _: 1 / 0)
        await pool.join()
        assert seen == [(threading.get_ident(), value) for value in (2, 4, 8)]
        last = await pool.submit(numbered(7), seen.append)
    assert seen[-1] is last
    assert_scaled(last.result_nowait(), numbered(7))
    assert "callback_failed" in caplog.text


@under_asyncio
async def test_an_error_in_the_block_ends_the_requests(open_pool):
    with contextlib.ExitStack() as thaw, contextlib.suppress(KeyError):
        async with open_pool(scaler()) as pool:
            thaw.enter_context(frozen(pool))
            ticket = await pool.submit(numbered(1))
            raise KeyError
    with pytest.raises(clpool.PoolClosed):
        await ticket.result()
    with pytest.raises(clpool.PoolClosed):
        await pool.forward(numbered(1))


@under_asyncio
async def test_a_failure_to_open_is_raised_as_it_is(open_pool):
    with pytest.raises(clpool.NetworkError, match="no built-in network"):
        async with open_pool("builtin:nothing"):
            pass
