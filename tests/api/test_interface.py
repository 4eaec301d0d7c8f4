"""What any pool promises its callers, wherever it runs."""

import contextlib
import gc
import threading

import numpy as np
import pytest
import trio
import trio.testing

import clpool
from tests.pool.helpers import WIDTH, assert_scaled, frozen, numbered, scaler, until


async def test_inputs_of_any_type_order_and_count_give_their_own_rows(open_pool):
    x = numbered(1, 6) + np.arange(WIDTH, dtype=np.float32)
    forms = [x, x[0], {"x": x}, x.tolist(), np.asfortranarray(x), x[::-2], x[:, ::-1], x > 3, x[:0]]
    forms += [x.astype(dtype) for dtype in (np.uint8, np.float16, np.float64, np.int64, ">f4")]
    async with open_pool(scaler()) as pool:

        async def ask(given):
            result, plain = await pool.forward(given), given["x"] if isinstance(given, dict) else given
            assert_scaled(result, plain)
            assert result["total"].shape == np.shape(plain)[:-1]
            assert (result["y"].dtype, result.version) == (np.float32, 1)

        for given in forms * 2:
            await ask(given)
        async with trio.open_nursery() as nursery:  # and all in one batch
            for given in forms:
                nursery.start_soon(ask, given)


async def test_several_inputs_and_whole_number_tensors(open_pool):
    table = np.arange(12.0).reshape(6, 2)
    builder = clpool.Builder(2, "bias")
    rows = builder.constant(table).gather(builder.input(1, "index", np.int64)).reshape(2)
    rows.add(builder).output("sum").apply("greater", 5).output("large")
    async with open_pool(builder.build()) as pool:
        result = await pool.forward({"index": [[1], [4]], "bias": np.ones((2, 2), bool)})
        assert result["sum"].tolist() == [[3, 4], [9, 10]]
        assert result["large"].tolist() == [[False, False], [True, True]]
        with pytest.raises(clpool.RequestError, match="same number of positions"):
            await pool.forward({"index": [[1]], "bias": np.ones((2, 2))})
        with pytest.raises(clpool.RequestError, match="expected a mapping"):
            await pool.forward(np.ones(2))


async def test_callers_share_batches(open_pool):
    async with open_pool(scaler()) as pool:

        async def caller(number):
            for step in range(5):
                x = numbered(100 * number + step)
                assert_scaled(await pool.forward(x), x)

        async with trio.open_nursery() as nursery:
            for number in range(200):
                nursery.start_soon(caller, number)
        statistics = pool.statistics()
        assert statistics.rows == statistics.requests == sum(worker.rows for worker in statistics.workers) == 1000
        assert statistics.batches < 100
        assert 10 < statistics.batch_rows.mean <= statistics.batch_rows.max <= 256
        assert 0 < statistics.latency.p50 <= statistics.latency.p99
        assert min(statistics.rows_per_second, statistics.device_time.mean, statistics.queue_time.max) > 0
        assert pool.outstanding == 0


async def test_a_bad_request_fails_alone_and_says_why(open_pool):
    good = numbered(1)
    bad = [
        (np.ones(5), {}, r"expected shape \[4\] or \[N, 4\], got \[5\]"),
        ({"z": good}, {}, r"expected the inputs \['x'\], got \['z'\]"),
        (np.array(["a"] * 4), {}, "expected float, integer or bool elements, got <U1"),
        (np.float32([1, np.nan, 1, 1]), {}, r"expected finite values, got nan at \[1\]"),
        (np.float16([1, -np.inf, np.nan, 1]), {}, r"got nan at \[2\]"),
        (good, {"network": "other"}, "got 'other'"),
        (good, {"outputs": ["y", "nope"]}, r"outputs \['y', 'total'\], got \['y', 'nope'\]"),
        (good, {"outputs": []}, "expected some of the outputs"),
        (good, {"priority": "high"}, "integer priority"),
        (good, {"timeout": float("nan")}, "got nan"),
        (good, {"version": 7}, r"one of \[1\], got 7"),
        (good, {"symmetry": 1}, "no symmetries"),
        (good, {"priorty": 1}, "priorty"),
    ]
    async with open_pool(scaler()) as pool:
        await pool.forward(good)  # so that its shape and type are known ones
        ticket = await pool.submit(good)
        for inputs, options, message in bad:
            with pytest.raises(clpool.RequestError, match=message):
                await pool.forward(inputs, **options)
        assert_scaled(await ticket.result(), good)
        assert pool.outstanding == 0


async def test_only_the_outputs_asked_for_come_back(open_pool):
    async with open_pool(scaler()) as pool:
        tickets = [pool.submit_nowait(numbered(n), outputs=o) for n, o in enumerate(["total", ["y"], None])]
        results = [await ticket.result() for ticket in tickets]
        assert [list(result) for result in results] == [["total"], ["y"], ["y", "total"]]
        assert [results[0]["total"], results[1]["y"][0], results[2]["total"]] == [0, 2, 16]


async def test_inputs_may_be_reused_and_results_kept(open_pool):
    wide = clpool.Builder(1024, "x").mul(2.0).output("y").build()
    async with open_pool(wide, max_batch=64) as pool:
        for rows in (1, 64, 100):
            x, tickets = np.empty((rows, 1024), np.float32), []
            for number in range(30):
                x[...] = number
                tickets.append(await pool.submit(x) if number % 2 else pool.submit_nowait(x))
                if number % 3 == 0:
                    await pool.join()
            x[...] = -1
            kept = [(await ticket.result())["y"][-1:] for ticket in tickets]
            del tickets
            gc.collect()
            for _ in range(20):
                (await pool.forward(x))["y"][...] = 7  # the caller's to write to
            assert [np.unique(view).tolist() for view in kept] == [[2 * number] for number in range(30)]
        last = await pool.forward(x[:64])
    assert (last["y"] == -2).all()


async def test_room_is_exact_and_given_first_come_first(open_pool, request):
    remote = request.node.callspec.params["open_pool"] != "embedded"
    async with open_pool(scaler(), max_outstanding=8) as pool, trio.open_nursery() as nursery:
        admitted = []

        async def ask(name, rows):
            ticket = await pool.submit(numbered(0, rows))
            # A server may have answered before this task runs again, and then the count has moved on.
            admitted.append((name, rows if remote and ticket.done() else pool.outstanding))
            assert_scaled(await ticket.result(), numbered(0, rows))

        with frozen(pool):
            pool.submit_nowait(numbered(0, 6))
            assert (pool.outstanding, pool.can_issue(2), pool.can_issue(3)) == (6, True, False)
            with pytest.raises(clpool.PoolFull, match="6 of 8"):
                pool.submit_nowait(numbered(0, 3))
            nursery.start_soon(ask, "large", 8)
            await until(lambda: not pool.can_issue())
            nursery.start_soon(ask, "small", 1)
            await trio.testing.wait_all_tasks_blocked()
            assert (admitted, pool.outstanding) == ([], 6)
        await pool.join()
        assert admitted == [("large", 8), ("small", 1)]
        assert pool.can_issue(8)


async def test_room_is_bounded_in_bytes_too(open_pool):
    row_bytes = 4 * (WIDTH + WIDTH + 1)
    async with open_pool(scaler(), max_outstanding_bytes=3 * row_bytes) as pool:
        pool.submit_nowait(numbered(0, 3))
        with pytest.raises(clpool.PoolFull, match="108 of 108 bytes"):
            pool.submit_nowait(numbered(0))
        assert_scaled(await pool.forward(numbered(0, 10)), numbered(0, 10))


async def test_a_large_request_goes_through_in_pieces(open_pool):
    x = numbered(0, 1000)
    async with open_pool(scaler(), max_outstanding=50, max_batch=16) as pool, trio.open_nursery() as nursery:
        seen = []

        async def watch():
            while True:
                seen.append(pool.outstanding)
                await trio.lowlevel.checkpoint()

        nursery.start_soon(watch)
        assert_scaled(await pool.forward(x), x)
        ticket = await pool.submit(given := x.copy())
        given[...] = 0
        assert_scaled(await ticket.result(), x)
        nursery.cancel_scope.cancel()
        assert max(seen) == 50
        assert pool.statistics().batch_rows.max == 16


async def test_higher_priority_overtakes_what_is_queued(open_pool):
    async with open_pool(scaler(), max_batch=1) as pool:
        order = []
        with frozen(pool):
            for number in range(10):
                pool.submit_nowait(numbered(0), lambda _, n=number: order.append(n), priority=int(number == 9))
        await pool.join()
        assert order.index(9) <= 2  # the device already held two
        assert [number for number in order if number != 9] == list(range(9))


async def test_deadlines_fire_at_every_stage_while_the_device_is_busy(open_pool):
    async with open_pool(scaler(), max_batch=1, max_outstanding=4) as pool:
        with frozen(pool):
            tickets = [pool.submit_nowait(numbered(n), timeout=0.3 if n else None) for n in range(4)]
            for call in (pool.submit, pool.forward):
                with pytest.raises(clpool.DeadlineExceeded):
                    await call(numbered(0, 4), timeout=0.01)
            for ticket in tickets[1:]:
                with pytest.raises(clpool.DeadlineExceeded):
                    await ticket.result()
            assert pool.outstanding == 1
        assert_scaled(await tickets[0].result(), numbered(0))
        assert_scaled(await pool.forward(numbered(5), timeout=60), numbered(5))


async def test_cancellation_at_every_stage_gives_the_room_back(open_pool):
    async with open_pool(scaler(), max_batch=1, max_outstanding=4) as pool:
        ended = []
        with frozen(pool):
            tickets = [await pool.submit(numbered(n), ended.append) for n in range(4)]
            for call in (pool.submit, pool.forward):
                with trio.move_on_after(0.01) as scope:
                    await call(numbered(9))
                assert scope.cancelled_caught
            assert [tickets[0].cancel(), tickets[3].cancel(), tickets[3].cancel()] == [True, True, False]
            with trio.move_on_after(0.01):
                await pool.forward(numbered(9))
            assert pool.outstanding == 2
        await pool.join()
        assert sorted(map(tickets.index, ended)) == [0, 1, 2, 3]
        assert [ticket.cancelled() for ticket in tickets] == [True, False, False, True]
        with pytest.raises(clpool.RequestError, match="cancelled"):
            await tickets[0].result()
        assert_scaled(await tickets[2].result(), numbered(2))
        assert not tickets[2].cancel()


async def test_callbacks_may_fail_wait_and_submit(open_pool, caplog):
    async with open_pool(scaler()) as pool:
        seen = []

        def again(ticket):
            seen.append(float(ticket.result_nowait()["y"][0]))
            if len(seen) < 5:
                pool.submit_nowait(ticket.result_nowait()["y"], again)

        async def slow(ticket):
            await trio.sleep(0.1)
            late.append(await ticket.result())
            await pool.join()

        late = []
        await pool.submit(numbered(1), callback=lambda _: 1 / 0)
        await pool.submit(numbered(1), callback=again)
        await pool.submit(numbered(3), callback=slow)
        await pool.join()
        assert seen == [2, 4, 8, 16, 32]
        assert_scaled(late[0], numbered(3))
        assert "ZeroDivisionError" in caplog.text
        assert "join() in a callback" in caplog.text


async def test_a_network_that_overflows_fails_only_that_request(open_pool):
    async with open_pool(scaler(1e30)) as pool:
        tickets = [pool.submit_nowait(x) for x in (numbered(1), np.stack([numbered(1), numbered(1e30)]), numbered(2))]
        with pytest.raises(
            clpool.RequestError, match="output 'y': the network gives NaN or infinite values for position 1"
        ):
            await tickets[1].result()
        assert_scaled(await tickets[0].result(), numbered(1), 1e30)
        assert_scaled(await tickets[2].result(), numbered(2), 1e30)
        assert pool.statistics().workers[0].restarts == 0


async def test_leaving_the_block_waits_for_requests_then_refuses_more(open_pool):
    async with open_pool(scaler()) as pool:
        tickets = [pool.submit_nowait(numbered(n)) for n in range(50)]
    for number, ticket in enumerate(tickets):
        assert_scaled(await ticket.result(), numbered(number))
    assert not pool.can_issue()
    with pytest.raises(clpool.PoolClosed):
        await pool.forward(numbered(0))
    with pytest.raises(clpool.PoolClosed):
        await pool.swap(scaler())


async def test_an_error_in_the_block_comes_out_as_it_is_and_ends_the_requests(open_pool):
    ended = []

    async def use():
        async with open_pool(scaler()) as pool:
            pool.submit_nowait(numbered(0), ended.append)
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await use()
    with pytest.raises(clpool.PoolClosed):
        await ended[0].result()


async def test_clean_up_code_can_use_the_pool_after_a_cancellation(open_pool):
    with trio.CancelScope() as scope:
        async with open_pool(scaler()) as pool:
            scope.cancel()
            with trio.fail_after(60, shield=True):
                assert_scaled(await pool.forward(numbered(1)), numbered(1))
            await trio.sleep_forever()
    assert scope.cancelled_caught


async def test_a_cancellation_before_the_opening_is_obeyed(open_pool):
    with trio.move_on_after(0) as scope:
        async with open_pool(scaler()):
            pytest.fail("it opened")
    assert scope.cancelled_caught


async def test_a_submit_that_waits_at_the_close_raises_or_has_its_callback_run(open_pool):
    tickets, ended = [], []

    async def submit(pool):
        with contextlib.suppress(clpool.PoolClosed):
            tickets.append(await pool.submit(numbered(0), ended.append))

    async with trio.open_nursery() as outside:
        with contextlib.ExitStack() as thaw, trio.CancelScope() as scope:
            async with open_pool(scaler(), max_outstanding=20) as pool:
                thaw.enter_context(frozen(pool))
                for _ in range(40):
                    outside.start_soon(submit, pool)
                await until(lambda: len(tickets) == 20)
                scope.cancel()
                await trio.sleep_forever()
    assert set(tickets) == set(ended)
    await pool.join()


async def test_a_swap_that_is_still_reading_at_the_close_is_refused(open_pool):
    class Slow:
        def __array__(self, *_, **__):
            reading.set()
            assert closed.wait(60)
            return np.eye(WIDTH, dtype=np.float32)

    async def swap(pool):
        with pytest.raises(clpool.PoolClosed), trio.fail_after(60):
            await pool.swap({"scale.weight": Slow()})

    reading, closed = threading.Event(), threading.Event()
    async with trio.open_nursery() as outside:
        async with open_pool(scaler()) as pool:
            outside.start_soon(swap, pool)
            await until(reading.is_set)
        closed.set()
