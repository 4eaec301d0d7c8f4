"""The interface for threads and asyncio."""

import asyncio
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import pytest

import clpool
from tests.pool.helpers import assert_scaled, frozen, numbered, scaled, scaler, wait_until


def test_threads_share_batches_and_get_their_own_rows(open_blocking):
    with open_blocking(scaler()) as pool, ThreadPoolExecutor(16) as threads:

        def caller(number):
            for step in range(20):
                x = numbered(100 * number + step)
                assert_scaled(pool.forward(x) if step % 4 else pool.submit(x).result(), x)

        list(threads.map(caller, range(16)))
        statistics = pool.statistics()
        assert statistics.batches < statistics.rows == 320
        with pytest.raises(clpool.RequestError, match="expected shape"):
            pool.submit([1, 2])


def test_asyncio_awaits_the_futures(open_blocking):
    async def search(pool):
        return await asyncio.gather(*(asyncio.wrap_future(pool.submit(numbered(n))) for n in range(50)))

    with open_blocking(scaler()) as pool:
        for number, result in enumerate(asyncio.run(search(pool))):
            assert_scaled(result, numbered(number))


def test_room_deadlines_and_cancellation(open_blocking):
    with open_blocking(scaler(), max_outstanding=3) as pool:
        with frozen(pool):
            kept, dropped = pool.submit(numbered(1)), pool.submit_nowait(numbered(2, 2))
            assert (pool.outstanding, pool.can_issue()) == (3, False)
            with pytest.raises(clpool.PoolFull):
                pool.submit_nowait(numbered(0))
            assert dropped.cancel()
            wait_until(lambda: pool.outstanding == 1)
            assert isinstance(pool.submit(numbered(0), timeout=0.01).exception(), clpool.DeadlineExceeded)
        assert not wait([kept, dropped], timeout=60).not_done
        assert_scaled(kept.result(), numbered(1))
        with pytest.raises(CancelledError):
            dropped.result()


def test_callbacks_may_call_the_pool_and_join_waits_for_them(open_blocking, caplog):
    with open_blocking(scaler()) as pool:
        seen = []

        def again(future):
            seen.append(float(pool.forward(future.result()["y"])["y"][0]))
            if len(seen) < 4:
                pool.submit(future.result()["y"], callback=again)

        pool.submit(numbered(1), callback=lambda _: 1 / 0)
        pool.submit(numbered(1), callback=asyncio.sleep)
        pool.submit(numbered(1), callback=again)
        pool.join()
        assert seen == [4, 8, 16, 32]
        assert "ZeroDivisionError" in caplog.text
        assert "must be a plain function" in caplog.text
        with pytest.raises(clpool.RequestError, match="a function as the callback"):
            pool.submit(numbered(1), "default")


def test_networks_change_as_in_the_trio_pool(open_blocking):
    with open_blocking(scaler(1), cache_bytes=1 << 20) as pool:
        with pool.pin() as version:
            assert pool.swap(scaled(2)) == 2
            assert_scaled(pool.forward(numbered(1), version=version), numbered(1), 1)
        pool.add("other", scaler(5))
        pool.remove("default")
        assert list(pool.networks) == ["other"]
        assert_scaled(pool.forward(numbered(1)), numbered(1), 5)
        pool.clear_cache()
        assert pool.statistics().cache.entries == 0
        with pytest.raises(clpool.RequestError, match="nope"), pool.pin("nope"):
            pass


def test_closing_finishes_the_futures_and_leaves_no_thread(open_blocking):
    with open_blocking(scaler()) as pool:
        futures = [pool.submit(numbered(n)) for n in range(20)]
    for number, future in enumerate(futures):
        assert_scaled(future.result(0), numbered(number))
    with pytest.raises(clpool.PoolClosed):
        pool.forward(numbered(0))
    pool.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("clpool")]


def test_an_error_in_the_block_frees_threads_that_wait(open_blocking):
    with ThreadPoolExecutor(1) as threads:
        pool = open_blocking(scaler())
        with frozen(pool):
            future, waiter = pool.submit(numbered(0)), threads.submit(pool.forward, numbered(1))
            wait_until(lambda: pool.outstanding == 2)
            with pytest.raises(KeyError), pool:
                raise KeyError
        assert isinstance(future.exception(60), clpool.PoolClosed)
        assert isinstance(waiter.exception(60), clpool.PoolClosed)


def test_a_failure_to_open_is_raised_as_it_is(open_blocking):
    with pytest.raises(clpool.NetworkError, match="no-such-file"):
        open_blocking("no-such-file")
