"""NaNs and wrong numbers, from a faulty device or from hard inputs: only the one at fault pays."""

import numpy as np
import pytest
import trio

import clpool
from clpool.pool import retries
from clpool.pool.precision import FEWEST_OVERFLOWS
from tests.pool.faults import (
    FOREVER,
    INEXACT,
    MISCOMPUTED,
    PAST_FP16,
    PAST_FP32,
    TIMEOUT,
    Faults,
    assert_serves,
    open_faulty,
    precision,
    worker,
)
from tests.pool.helpers import WIDTH, assert_scaled, numbered, scaled, scaler, until
from tests.pool.served import served


@pytest.fixture
def gpu(tmp_path):
    return Faults(tmp_path, fp16=True)


def mixed(rows, *values):
    """Ordinary positions, but for every third, which holds these values in turn."""
    x = numbered(0, rows)
    x[::3] = np.resize(values, len(x[::3]))[:, None]
    return x


async def use_until(pool, x, condition):
    with trio.fail_after(120):
        while not condition():
            await pool.forward(x)


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
async def test_positions_that_overflow_run_again_and_nothing_else_changes(gpu, cache_bytes, caplog):
    async with open_faulty(scaler(), gpu, max_batch=16, max_outstanding=64, cache_bytes=cache_bytes) as pool:
        inputs = [numbered(PAST_FP16), mixed(7, PAST_FP16), numbered(5, 3), mixed(200, PAST_FP16, 2 * PAST_FP16)]
        tickets = []
        for x in inputs:
            tickets.append(await pool.submit(reused := x.copy()))
            reused[...] = 0
        for x, ticket in zip(inputs, tickets, strict=True):
            assert_scaled(await ticket.result(), x)
        assert not caplog.text
        assert_scaled(await pool.forward(x := mixed(20, PAST_FP16, PAST_FP32), outputs="y"), x)
        assert_scaled(await pool.forward(x := numbered(2 * PAST_FP32)), x)
        assert caplog.text.count("non_finite_result") == 1
        await assert_serves(pool)
        assert (precision(pool), worker(pool).restarts, pool.statistics().failed) == ("fp16", 0, 0)
        assert gpu.loads() == [("fp16", "simple"), ("fp32", "simple")]


async def test_a_request_fails_alone_for_nan_or_for_too_much_of_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_REFERENCE_FLOPS", 0)
    monkeypatch.setattr(retries, "_STEP_ROWS", 4)
    async with open_faulty(scaler(), Faults(tmp_path)) as pool:
        nan, large, sound = (pool.submit_nowait(x) for x in (mixed(4, 1, 3e38), mixed(60, PAST_FP32), numbered(1)))
        with pytest.raises(clpool.RequestError, match=r"output 'y'.*NaN or infinite values for position 3"):
            await nan.result()
        with pytest.raises(clpool.RequestError, match="positions overflow on the device, which passes its self-test"):
            await large.result()
        assert_scaled(await sound.result(), numbered(1))
        assert_scaled(await pool.forward(x := numbered(1e38), outputs="y"), x)  # only the total overflows
        assert (worker(pool).state, worker(pool).restarts, pool.outstanding) == ("ready", 0, 0)


async def test_masks_are_served_and_nan_is_an_error():
    logits = clpool.Builder(WIDTH, "x")
    net = logits.where(logits.input(WIDTH, "legal", bool), -np.inf).softmax(log=True).output("policy").build()
    some, none = ({"x": numbered(1), "legal": np.arange(WIDTH) < count} for count in (2, 0))
    async with clpool.open_pool(net, devices="numpy") as pool:
        masked, hopeless = pool.submit_nowait(some), pool.submit_nowait(none)
        np.testing.assert_allclose((await masked.result())["policy"], [-np.log(2)] * 2 + [-np.inf] * 2, rtol=1e-6)
        with pytest.raises(clpool.RequestError, match="NaN"):
            await hopeless.result()
        assert pool.statistics().retried == 1


async def test_an_overflow_is_seen_where_only_integers_are_asked_for(gpu):
    y = clpool.Builder(WIDTH, "x").dense(np.eye(WIDTH)).output("y")
    async with open_faulty(y.cast(np.int32).output("whole").build(), gpu) as pool:
        x = mixed(5, PAST_FP16)
        result = await pool.forward(x, outputs="whole")
        assert list(result) == ["whole"]
        np.testing.assert_array_equal(result["whole"], x)


async def test_retries_survive_crashes_cancellation_and_a_refusal_of_fp32(gpu):
    async with open_faulty(scaler(), gpu) as pool:
        gpu.arm("batch32", "crash")
        cancelled, kept = (pool.submit_nowait(mixed(6, PAST_FP16)) for _ in range(2))
        await until(lambda: pool.statistics().retried)
        cancelled.cancel()
        assert_scaled(await kept.result(), mixed(6, PAST_FP16))
        assert worker(pool).restarts == 1
        await pool.swap(scaled(3))
        gpu.arm("load32", "error", FOREVER)
        assert_scaled(await pool.forward(mixed(6, PAST_FP16)), mixed(6, PAST_FP16), 3)
        assert (precision(pool), worker(pool).restarts, pool.outstanding) == ("fp16", 1, 0)


async def test_a_network_that_mostly_overflows_moves_to_fp32_for_a_while(gpu, clock, caplog):
    async with open_faulty(scaler(), gpu) as pool:
        for spell in 1, 2:
            await use_until(pool, numbered(PAST_FP16), lambda: precision(pool) == "fp32")
            retried = pool.statistics().retried
            await pool.forward(numbered(PAST_FP16))
            assert pool.statistics().retried == retried
            await until(lambda: not pool._session._dispatcher.devices[0].loader.retired)
            await pool._session._dispatcher.devices[0].wait_tested()
            clock.jump(spell * TIMEOUT)
            await until(lambda: precision(pool) == "fp16")
    assert caplog.text.count("dropping_to_fp32") == 1


async def test_one_client_cannot_move_the_others_to_fp32_or_take_their_room(gpu, caplog):
    async with (
        served(gpu, max_outstanding=32, audit_interval=1e-6) as (pool, address),
        clpool.connect(address) as good,
        clpool.connect(address) as bad,
    ):
        await assert_serves(good, 5)
        gpu.arm("load32", "wait")
        tickets = [await bad.submit(numbered(PAST_FP16)) for _ in range(32)]
        await until(lambda: pool.statistics().retried and not pool.statistics().outstanding)
        assert_scaled(await good.forward(numbered(0, 32)), numbered(0, 32))
        gpu.disarm("load32")
        for ticket in tickets:
            assert_scaled(await ticket.result(), numbered(PAST_FP16))
        for _ in range(FEWEST_OVERFLOWS):
            await good.forward(numbered(1))
            await bad.forward(numbered(PAST_FP16))
        policy = pool.core.registry.only.precision
        while not policy.distrusted:
            await good.forward(numbered(1))
            for _ in range(20):
                await bad.forward(numbered(INEXACT))
        assert precision(pool) == "fp16"
        assert_scaled(await bad.forward(numbered(INEXACT, 3)), numbered(INEXACT, 3))
    assert "dropping_to_fp32" not in caplog.text
    assert caplog.text.count("lose too much accuracy") == 1


async def test_inputs_that_fp16_rounds_badly_move_the_network_to_fp32(gpu, caplog):
    async with open_faulty(scaler(), gpu, audit_interval=1e-6) as pool:
        await use_until(pool, numbered(INEXACT), lambda: "network_warning" in caplog.text)
        assert_scaled(await pool.forward(numbered(INEXACT)), numbered(INEXACT))
        await use_until(pool, numbered(INEXACT), lambda: precision(pool) == "fp32")
        assert_scaled(await pool.forward(numbered(INEXACT)), numbered(INEXACT))
        assert worker(pool).restarts == 0
    assert "its real inputs lose too much accuracy" in caplog.text


async def test_a_passing_glitch_costs_one_more_run(tmp_path):
    device = Faults(tmp_path)
    async with open_faulty(scaler(), device) as pool:
        device.arm("batch", "nan")
        assert_scaled(await pool.forward(numbered(0, 50)), numbered(0, 50))
        assert (worker(pool).restarts, pool.statistics().retried) == (0, 1)


async def test_a_device_that_fails_its_self_test_in_fp16_is_demoted_and_earns_its_way_back(gpu, clock):
    async with open_faulty(scaler(), gpu) as pool:
        gpu.arm("run16", "nan", FOREVER)
        assert_scaled(await pool.forward(numbered(3)), numbered(3))
        await until(lambda: precision(pool) == "fp32")
        loader = pool._session._dispatcher.devices[0].loader
        await until(lambda: not loader.retired)
        demoted = loader.in_use()
        clock.jump(TIMEOUT)
        await until(lambda: loader.in_use() != demoted and not loader.retired)
        assert precision(pool) == "fp32"
        gpu.disarm("run16")
        clock.jump(2 * TIMEOUT)
        await until(lambda: precision(pool) == "fp16")
        await assert_serves(pool)
        assert worker(pool).restarts == 0


async def test_a_wrong_device_is_replaced_and_what_it_cached_is_dropped(tmp_path):
    device = Faults(tmp_path)
    async with open_faulty(scaler(), device, cache_bytes=1 << 20) as pool:
        device.arm("batch", "wrong")
        assert (await pool.forward(numbered(1)))["y"][0] != 2
        device.arm("batch", "nan")
        device.arm("check", "nan")
        assert_scaled(await pool.forward(numbered(2)), numbered(2))
        await until(lambda: worker(pool).restarts)
        assert "wrong result" in worker(pool).last_fault
        assert_scaled(await pool.forward(numbered(1)), numbered(1))


async def test_audits_find_finite_nonsense_and_quarantine_the_device_the_second_time(tmp_path):
    device = Faults(tmp_path)
    async with open_faulty(scaler(), device, audit_interval=1e-6) as pool:
        for restarts in range(2):
            await assert_serves(pool)
            device.arm("run", "wrong", FOREVER)
            pid = worker(pool).pid
            with trio.fail_after(120):
                while worker(pool).pid == pid:
                    ticket = pool.submit_nowait(numbered(1))
                    await until(lambda ticket=ticket, pid=pid: ticket.done() or worker(pool).pid != pid)
            device.disarm("run")
            assert worker(pool).restarts == restarts
        with pytest.raises(clpool.DeviceError, match=r"wrong result.*where fp32 allows"):
            await pool.forward(numbered(1))
        assert worker(pool).state == "quarantined"


def flawed(folder, name="flawed"):
    (device := Faults(folder, name)).arm("flaw", "wrong")
    return device


async def test_a_device_stops_serving_a_version_that_it_miscomputes_and_serves_the_rest(tmp_path):
    async with open_faulty({"a": scaler(), "b": scaler()}, flawed(tmp_path), audit_interval=1e-6) as pool:
        with trio.fail_after(120), pytest.raises(clpool.DeviceError, match=r"miscomputed 'a'.*where fp32 allows"):  # noqa: PT012
            while True:
                await pool.forward(numbered(MISCOMPUTED), network="a")
        with pytest.raises(clpool.DeviceError, match="miscomputed"):
            await pool.forward(numbered(0, 1 << 17), network="a")
        assert_scaled(await pool.forward(numbered(1), network="b"), numbered(1))
        await pool.swap(scaled(3), network="a")
        assert_scaled(await pool.forward(numbered(1), network="a"), numbered(1), 3)
        assert (worker(pool).restarts, pool.outstanding) == (0, 0)


async def test_another_device_takes_over_from_one_that_miscomputes(tmp_path):
    sound = Faults(tmp_path)
    async with open_faulty(scaler(), flawed(tmp_path), sound, audit_interval=1e-6, max_batch=4) as pool:
        x = np.full((64, WIDTH), MISCOMPUTED, np.float32)
        await use_until(pool, x, lambda: precision(pool) is None)
        assert_scaled(await pool.forward(x), x)
        assert (pool.statistics().failed, worker(pool).restarts) == (0, 0)


async def test_one_client_that_finds_a_flaw_gets_the_reference_and_a_second_stops_the_device(tmp_path):
    async with (
        served(flawed(tmp_path), audit_interval=1e-6) as (pool, address),
        clpool.connect(address) as first,
        clpool.connect(address) as second,
    ):
        x = numbered(MISCOMPUTED)
        with trio.fail_after(120):
            while not pool.core.registry.only.precision.distrusted:
                await assert_serves(second, 1)
                for _ in range(20):
                    await first.forward(x)
        assert_scaled(await first.forward(x), x)
        retried = pool.statistics().retried
        await assert_serves(second)
        assert pool.statistics().retried == retried
        with pytest.raises(clpool.DeviceError, match="miscomputed"):
            await use_until(second, x, lambda: False)


async def test_ill_conditioned_inputs_cost_the_device_and_other_inputs_nothing(tmp_path, caplog):
    net = clpool.Builder(WIDTH, "x").reduce("sum", 0).output("total").build()
    async with open_faulty(net, flawed(tmp_path), audit_interval=1e-6) as pool:
        await use_until(pool, np.float32([1e10, MISCOMPUTED, -1e10, 0]), lambda: "ill-conditioned" in caplog.text)
        assert (await pool.forward(numbered(1)))["total"] == WIDTH
        assert (worker(pool).restarts, pool.statistics().retried, pool.statistics().failed) == (0, 0, 0)
