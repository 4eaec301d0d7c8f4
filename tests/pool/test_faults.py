"""Faults injected into real device processes."""

import os
import signal
import time

import numpy as np
import pytest
import trio

import clpool
from clpool.device.messages import Notice
from tests.pool.faults import POISON, Faults, open_faulty
from tests.pool.helpers import alive, assert_scaled, frozen, numbered, pids, scaled, scaler, until

FOREVER = 10**6


@pytest.fixture
def device(tmp_path):
    return Faults(tmp_path)


def worker(pool, index=0):
    return pool.statistics().workers[index]


async def assert_serves(pool, requests=20, factor=2):
    tickets = [pool.submit_nowait(numbered(10 * n, 3)) for n in range(requests)]
    for n, ticket in enumerate(tickets):
        assert_scaled(await ticket.result(), numbered(10 * n, 3), factor)
    assert pool.outstanding == 0


@pytest.mark.parametrize(
    ("action", "fault"), [("crash", "signal 6"), ("hang", "hung"), ("error", "the driver says OUT_OF_RESOURCES")]
)
async def test_a_fault_in_a_batch_is_hidden(device, action, fault, caplog):
    async with open_faulty(scaler(), device, batch_timeout=0.5, max_batch=8) as pool:
        first = worker(pool).pid
        device.arm("batch", action)
        await assert_serves(pool)
        assert (worker(pool).state, worker(pool).restarts) == ("ready", 1)
        assert fault in worker(pool).last_fault
        assert pool.statistics().retried > 0
        assert not alive(first)
        assert "device_failed" in caplog.text


@pytest.mark.parametrize(
    ("stage", "action"), [("start", "crash"), ("start", "hang"), ("load", "crash"), ("load", "hang")]
)
async def test_a_fault_at_start_or_in_a_build_is_hidden(device, stage, action):
    device.arm(stage, action)
    timeouts = {"start_timeout": 3.0} if stage == "start" else {"build_timeout": 1.5}
    async with open_faulty(scaler(), device, **timeouts) as pool:
        await assert_serves(pool)
        assert worker(pool).restarts >= 1


async def test_inputs_that_lived_only_in_a_slot_survive_a_kill(device):
    async with open_faulty(scaler(), device, max_batch=8) as pool:
        with frozen(pool):
            ticket = pool.submit_nowait(x := numbered(1, 8))
            x[...] = 0
            os.kill(worker(pool).pid, signal.SIGKILL)
        assert_scaled(await ticket.result(), numbered(1, 8))


async def test_a_long_request_outlasts_any_number_of_kills(device):
    async with open_faulty(scaler(), device, max_batch=1, max_failures=3) as pool:
        ticket = pool.submit_nowait(numbered(0, 2000))
        for _ in range(5):
            rows = worker(pool).rows
            await until(lambda rows=rows: worker(pool).rows > rows + 4)
            os.kill(pid := worker(pool).pid, signal.SIGKILL)
            await until(lambda pid=pid: worker(pool).pid != pid)
        assert_scaled(await ticket.result(), numbered(0, 2000))


async def test_a_request_that_keeps_bringing_workers_down_fails_alone(device):
    async with open_faulty(scaler(), device) as pool:
        tickets = [pool.submit_nowait(numbered(POISON if n == 0 else n)) for n in range(10)]
        with pytest.raises(clpool.DeviceError, match="brought a device process down"):
            await tickets[0].result()
        for n in range(1, 10):
            assert_scaled(await tickets[n].result(), numbered(n))
        assert worker(pool).state == "ready"


async def test_with_no_device_left_waiters_are_told_and_later_it_recovers(device):
    async with open_faulty(scaler(), device, max_failures=2, max_outstanding=2, quarantine_time=0.5) as pool:
        device.arm("start", "crash", FOREVER)
        with frozen(pool):
            ticket = pool.submit_nowait(numbered(0, 2))
            os.kill(worker(pool).pid, signal.SIGKILL)
        for waiting in (lambda: pool.forward(numbered(0)), ticket.result, lambda: pool.forward(numbered(0))):
            with pytest.raises(clpool.DeviceError, match=r"no device is left.*faulty.*signal 6"):
                await waiting()
        assert (worker(pool).state, pool.outstanding, pool.can_issue()) == ("quarantined", 0, False)
        device.disarm("start")
        await until(pool.can_issue)
        assert_scaled(await pool.forward(numbered(1)), numbered(1))


async def test_the_others_carry_on_without_a_quarantined_device(device, tmp_path):
    async with open_faulty(scaler(), device, Faults(tmp_path, "sound"), max_failures=2, max_batch=4) as pool:
        device.arm("batch", "crash", FOREVER)
        with trio.fail_after(60):
            while worker(pool).state != "quarantined":
                await assert_serves(pool)
        assert await pool.swap(scaled(3)) == 2
        await assert_serves(pool, factor=3)
        assert worker(pool, 1).state == "ready"


async def test_restarts_back_off(device, caplog):
    device.arm("start", "crash", FOREVER)
    with pytest.raises(clpool.DeviceError, match="signal 6"):
        async with open_faulty(scaler(), device, restart_delay=0.01, max_failures=4):
            pass
    assert [line.rsplit("restart_in=")[1] for line in caplog.messages if "restart_in" in line] == [
        "0.01",
        "0.02",
        "0.04",
    ]


async def test_a_device_with_wrong_answers_is_refused_or_under_auto_set_aside(device, tmp_path):
    sound = Faults(tmp_path, "sound")
    device.arm("check", "wrong", FOREVER)
    with pytest.raises(clpool.DeviceError, match=r"faulty.*from the reference, where fp32 allows"):
        async with open_faulty(scaler(), device, sound, devices="cpu"):
            pass
    async with open_faulty(scaler(), device, sound) as pool:
        await assert_serves(pool)
        await until(lambda: worker(pool).state == "quarantined")


@pytest.mark.parametrize(("stage", "action"), [("check", "wrong"), ("load", "error")])
async def test_a_swap_that_the_device_fails_leaves_the_old_version(device, stage, action):
    async with open_faulty(scaler(), device) as pool:
        device.arm(stage, action)
        with pytest.raises(clpool.DeviceError, match="cannot run 'default'"):
            await pool.swap(scaled(5))
        await assert_serves(pool)
        assert worker(pool).restarts == 0


async def test_a_network_whose_build_keeps_crashing_is_refused(device):
    poisoned = scaler(5)
    poisoned._sampler = poison
    async with open_faulty(scaler(), device) as pool:
        with pytest.raises(clpool.DeviceError, match=r"cannot load 'default'.*signal 6"):
            await pool.swap(poisoned)
        await assert_serves(pool)
        device.arm("load", "crash")  # once may be chance
        assert await pool.swap(scaled(3)) == 2


def poison(_, rows):
    return {"x": np.full((rows, 4), POISON, np.float32)}


async def test_fp16_is_used_only_where_it_passes_the_check(tmp_path, caplog):
    device = Faults(tmp_path, fp16=True)
    async with open_faulty(scaler(), device) as pool:
        assert worker(pool).networks["default"].precision == "fp16"
        device.arm("check16", "wrong", FOREVER)
        await pool.swap(scaled(2))
        assert worker(pool).networks["default"].precision == "fp32"
        assert "using fp32, as fp16 failed" in caplog.text
    with pytest.raises(clpool.DeviceError, match="where fp16 allows"):
        async with open_faulty(scaler(), device, precision="fp16"):
            pass


async def test_rare_nans_are_answered_by_the_reference_and_many_drop_to_fp32(tmp_path):
    device = Faults(tmp_path, fp16=True)
    async with open_faulty(scaler(), device) as pool:
        device.arm("batch16", "nan")
        assert_scaled(await pool.forward(numbered(3)), numbered(3))
        assert worker(pool).networks["default"].precision == "fp16"
        device.arm("batch16", "nan", FOREVER)
        await assert_serves(pool)
        assert (worker(pool).networks["default"].precision, worker(pool).restarts) == ("fp32", 0)


async def test_nans_in_fp32_replace_the_process_and_the_rows_run_again(device):
    async with open_faulty(scaler(), device) as pool:
        device.arm("batch", "nan")
        assert_scaled(await pool.forward(numbered(0, 50)), numbered(0, 50))
        assert worker(pool).restarts == 1


async def test_audits_find_finite_nonsense_and_drop_to_fp32_then_quarantine(tmp_path, caplog):
    device = Faults(tmp_path, fp16=True)
    async with open_faulty(scaler(), device, audit_interval=0.001) as pool:
        for _ in range(20):
            await assert_serves(pool)
        assert (worker(pool).networks["default"].precision, worker(pool).restarts) == ("fp16", 0)
        device.arm("batch", "wrong", FOREVER)

        async def use():
            with trio.fail_after(60):
                while True:
                    await pool.forward(numbered(1))

        with pytest.raises(clpool.DeviceError, match=r"wrong result.*where fp32 allows"):
            await use()
        assert "dropping_to_fp32" in caplog.text
        assert (worker(pool).state, worker(pool).restarts) == ("quarantined", 1)


async def test_too_little_memory_lowers_max_batch_with_a_warning(tmp_path, caplog):
    async with open_faulty(scaler(), Faults(tmp_path, max_rows=20), max_batch=128) as pool:
        await assert_serves(pool)
        assert worker(pool).networks["default"].max_batch == pool.statistics().batch_rows.max == 16
    assert "max_batch is lowered from 128 to 16" in caplog.text
    with pytest.raises(clpool.DeviceError, match="does not fit"):
        async with open_faulty(scaler(), Faults(tmp_path, "tiny", max_rows=0)):
            pass


async def test_a_blocked_event_loop_is_not_taken_for_a_hung_device(device):
    async with open_faulty(scaler(), device, batch_timeout=0.2) as pool:
        for number in range(2):
            ticket = await pool.submit(numbered(number))
            await trio.lowlevel.checkpoint()
            time.sleep(0.5)
            assert_scaled(await ticket.result(), numbered(number))
        assert worker(pool).restarts == 0


async def test_polling_for_a_lone_request_changes_no_outcome(tmp_path):
    device = Faults(tmp_path, type="gpu")
    async with open_faulty(scaler(), device, spin=0.01, queues=2) as pool:
        for number in range(50):
            assert_scaled(await pool.forward(numbered(number)), numbered(number))
        device.arm("batch", "crash")
        assert_scaled(await pool.forward(numbered(7)), numbered(7))
        with frozen(pool), pytest.raises(clpool.DeadlineExceeded):
            await pool.forward(numbered(7), timeout=0.05)
        await assert_serves(pool)
        (pid,) = pids(pool)
    assert not alive(pid)


async def test_a_notice_is_logged_once_for_a_network(device, caplog):
    async with open_faulty(scaler(), device) as pool:
        (supervisor,) = pool._dispatcher.devices
        for _ in range(2):
            for instance in supervisor.instances.values():
                supervisor.noticed(Notice(instance.key, "an index is out of range"))
            await pool.swap(scaled(2))
    assert caplog.text.count("network_warning") == 1
