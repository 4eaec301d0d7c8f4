import numpy as np
import pytest
import trio

import clpool
from tests.pool.helpers import assert_scaled, frozen, numbered, scaled, scaler, until

MEGABYTE = 1 << 20


async def test_it_is_off_unless_asked_for(open_pool):
    async with open_pool(scaler()) as pool:
        for _ in range(2):
            await pool.forward(numbered(1), key=1)
        assert pool.statistics().rows == 2


async def test_only_new_positions_reach_the_device(open_pool):
    async with open_pool(scaler(), cache_bytes=MEGABYTE) as pool:

        async def evaluated(x, factor=2, **options):
            before = pool.statistics().rows
            result = await pool.forward(x, **options)
            assert_scaled(result, x, factor)
            result["y"][...] = -1  # which must not reach the cache
            return pool.statistics().rows - before

        assert await evaluated(numbered(0, 4)) == 4
        assert await evaluated(numbered(2, 4)) == 2
        assert await evaluated(numbered(3)) == 0
        assert await evaluated(numbered(9, 1).repeat(5, 0)) == 1
        assert await evaluated(numbered(3), cache=False) == 1
        assert await evaluated(numbered(3), outputs="y") == 1
        cache = pool.statistics().cache
        assert (cache.hits, cache.misses, cache.merged, cache.entries) == (3, 8, 4, 8)
        await pool.swap(scaled(3))
        assert [await evaluated(numbered(3), 3) for _ in range(2)] == [1, 0]
        await pool.clear_cache()
        assert await evaluated(numbered(3), 3) == 1


async def test_the_callers_key_stands_for_the_input(open_pool):
    async with open_pool(scaler(), cache_bytes=MEGABYTE) as pool:
        await pool.forward(numbered(1, 2), key=np.array([11, 12], np.uint64))
        assert_scaled(await pool.forward(numbered(50), key=12), numbered(2))
        assert_scaled(await pool.forward(numbered(50), key="12"), numbered(50))
        for key in (7, [1, 2, 3], [1.5, 2.5]):
            with pytest.raises(clpool.RequestError, match="each of 2 positions"):
                await pool.forward(numbered(1, 2), key=key)


async def test_a_request_made_before_a_clearing_is_not_stored_after_it(open_pool):
    async with open_pool(scaler(), cache_bytes=MEGABYTE) as pool:
        await pool.forward(numbered(0, 100), cache=False)  # from now on, one position is no full batch
        with frozen(pool):
            earlier = pool.submit_nowait(numbered(1), key=1)
            await pool.clear_cache()
        assert_scaled(await earlier.result(), numbered(1))
        assert_scaled(await pool.forward(numbered(5), key=1), numbered(5))


async def test_it_keeps_the_recently_used_within_its_bytes(open_pool):
    async with open_pool(scaler(), cache_bytes=4000) as pool:
        for number in range(1, 50):
            await pool.forward(np.stack([numbered(0), numbered(number)]))
        cache = pool.statistics().cache
        assert 3000 < cache.bytes <= 4000
        assert cache.hits == 48


async def test_identical_requests_in_flight_are_merged_yet_end_on_their_own(open_pool):
    async with open_pool(scaler(), cache_bytes=MEGABYTE) as pool:
        with frozen(pool):
            first, hasty, patient = (pool.submit_nowait(numbered(1, 3), timeout=t) for t in (None, 0.01, None))
            abandoned = pool.submit_nowait(numbered(7))
            assert pool.outstanding == 10
            first.cancel()
            abandoned.cancel()
            with pytest.raises(clpool.DeadlineExceeded):
                await hasty.result()
            assert pool.outstanding == 3
        assert_scaled(await patient.result(), numbered(1, 3))
        assert pool.statistics().rows in (3, 4)  # a server may start on the abandoned one before it hears of that


async def test_a_failure_is_neither_stored_nor_shared(open_pool):
    async with open_pool(scaler(1e30), cache_bytes=MEGABYTE) as pool:
        mixed = np.stack([numbered(1), numbered(1e30)])
        for turn in (1, 2):
            with frozen(pool):
                bad, good = pool.submit_nowait(mixed), pool.submit_nowait(mixed[0])
                await until(lambda turn=turn: pool.statistics().cache.merged == turn)
            with pytest.raises(clpool.RequestError, match="NaN or infinite"):
                await bad.result()
            assert_scaled(await good.result(), mixed[0], 1e30)
        assert pool.statistics().cache.entries == 0


async def test_hits_need_no_device_and_wait_for_room_like_any_request(open_pool):
    async with open_pool(scaler(), cache_bytes=MEGABYTE, max_outstanding=4) as pool:
        await pool.forward(numbered(0, 30))
        with frozen(pool):
            assert_scaled(await pool.forward(numbered(0, 30)), numbered(0, 30))
            pool.submit_nowait(numbered(30, 4))
            for x in numbered(0), numbered(40):
                with pytest.raises(clpool.PoolFull):
                    pool.submit_nowait(x)
            with trio.move_on_after(0.01) as scope:
                await pool.submit(numbered(40))
            assert scope.cancelled_caught
        ticket = await pool.submit(numbered(25, 30))
        assert_scaled(await ticket.result(), numbered(25, 30))
        assert pool.outstanding == 0


async def test_large_boards_that_differ_in_any_value_are_told_apart(open_pool):
    net = clpool.Builder(5001, "x").reduce("sum", 0).output("total").build()
    boards = np.zeros((5, 5001), np.uint8)
    boards[1:, -1] = 1, 2, 3, 1
    boards[4, 0] = 1
    async with open_pool(net, cache_bytes=MEGABYTE) as pool:
        assert (await pool.forward(boards))["total"].ravel().tolist() == [0, 1, 2, 3, 2]
        assert [(await pool.forward(board))["total"].item() for board in boards] == [0, 1, 2, 3, 2]
        assert pool.statistics().cache.hits == 5
