"""Crashes and hangs injected into real device processes. test_wrong_results.py has the wrong answers."""

import os
import select
import signal

import numpy as np
import pytest
import trio
import trio.testing

import clpool
from clpool.device.messages import Load, Unload
from clpool.pool.health import CRASHES_TO_FAIL, LOAD_ATTEMPTS
from clpool.pool.link import Link
from tests.pool.faults import FOREVER, POISON, TIMEOUT, Faults, assert_serves, open_faulty, precision, worker
from tests.pool.helpers import assert_scaled, frozen, numbered, pids, scaled, scaler, until
from tests.waiting import alive


@pytest.fixture
def device(tmp_path):
    return Faults(tmp_path)


@pytest.mark.parametrize(
    ("action", "fault"), [("crash", "signal 6"), ("hang", "hung"), ("error", "the driver says OUT_OF_RESOURCES")]
)
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
async def test_a_fault_in_a_batch_is_hidden(tmp_path, kind, action, fault, clock, caplog):
    device = Faults(tmp_path, type=kind)
    async with open_faulty(scaler(), device, max_batch=8) as pool:
        first = worker(pool).pid
        device.arm("batch", action)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(assert_serves, pool)
            await until(lambda: not device.armed("batch"))
            while action == "hang" and worker(pool).pid == first:
                clock.jump(TIMEOUT)
                await trio.sleep(0.002)
        assert (worker(pool).state, worker(pool).restarts) == ("ready", 1)
        assert fault in worker(pool).last_fault
        assert pool.statistics().retried > 0
        assert not alive(first)
        assert "device_failed" in caplog.text


@pytest.mark.parametrize(("stage", "action"), [("start", "hang"), ("load", "crash"), ("load", "hang")])
async def test_a_fault_at_start_or_in_a_build_is_hidden(device, stage, action, clock):
    async def time_out():
        await until(lambda: not device.armed(stage))
        clock.jump(TIMEOUT)

    device.arm(stage, action)
    async with trio.open_nursery() as nursery:
        if action == "hang":
            nursery.start_soon(time_out)
        async with open_faulty(scaler(), device) as pool:
            await assert_serves(pool)
            assert worker(pool).restarts == 1


@pytest.mark.parametrize("kind", [Load, Unload])
async def test_a_fault_between_a_reply_and_its_handling_is_hidden(device, kind, monkeypatch):
    class Fault(trio.abc.Instrument):
        def __init__(self, link):
            self.link, self.task = link, trio.lowlevel.current_task()

        def before_task_step(self, task):
            if task is self.task:
                trio.lowlevel.remove_instrument(self)
                self.link.fail("it hung")

    def ask(link, command, *arguments):
        if isinstance(command, kind):
            monkeypatch.undo()
            trio.lowlevel.add_instrument(Fault(link))
        return usual(link, command, *arguments)

    async with open_faulty(scaler(), device) as pool:
        usual = Link.ask
        monkeypatch.setattr(Link, "ask", ask)
        await pool.swap(scaled(3))
        await until(lambda: worker(pool).restarts)
        await assert_serves(pool, factor=3)
        assert (worker(pool).restarts, worker(pool).last_fault) == (1, "it hung")


async def test_inputs_that_live_only_in_the_arena_survive_a_kill(device):
    async with open_faulty(scaler(), device, max_batch=8) as pool:
        with frozen(pool):
            ticket = pool.submit_nowait(x := numbered(1, 8))
            x[...] = 0
            os.kill(worker(pool).pid, signal.SIGKILL)
        assert_scaled(await ticket.result(), numbered(1, 8))


async def test_a_long_request_outlasts_any_number_of_kills(device):
    async with open_faulty(scaler(), device, max_batch=1) as pool:
        ticket = pool.submit_nowait(numbered(0, 1000))
        for _ in range(CRASHES_TO_FAIL):
            rows = worker(pool).rows
            await until(lambda rows=rows: worker(pool).rows > rows + 4)
            os.kill(pid := worker(pool).pid, signal.SIGKILL)
            await until(lambda pid=pid: worker(pool).pid != pid)
        assert_scaled(await ticket.result(), numbered(0, 1000))


async def test_a_request_that_keeps_bringing_workers_down_fails_alone(device):
    async with open_faulty(scaler(), device, max_failures=2) as pool:
        tickets = [pool.submit_nowait(numbered(POISON if n == 0 else n)) for n in range(10)]
        await until(lambda: worker(pool).restarts)
        assert await pool.swap(scaled(3)) == 2  # it is not taken for the cause
        with pytest.raises(clpool.DeviceError, match="brought a device process down"):
            await tickets[0].result()
        for n in range(1, 10):
            assert_scaled(await tickets[n].result(), numbered(n))
        assert (worker(pool).state, worker(pool).restarts) == ("ready", CRASHES_TO_FAIL)


async def test_with_no_device_left_waiters_are_told_and_later_it_recovers(device, clock):
    async with open_faulty(scaler(), device, max_failures=2, max_outstanding=2) as pool:
        device.arm("start", "crash")
        with frozen(pool):
            ticket = pool.submit_nowait(numbered(0, 2))
            await until(lambda: not pool.statistics().queued)
            os.kill(worker(pool).pid, signal.SIGKILL)
        for waiting in (lambda: pool.forward(numbered(0)), ticket.result, lambda: pool.forward(numbered(0))):
            with pytest.raises(clpool.DeviceError, match=r"no device is left.*faulty.*signal 6"):
                await waiting()
        assert (worker(pool).state, pool.outstanding, pool.can_issue()) == ("quarantined", 0, False)
        clock.jump(TIMEOUT)
        await until(pool.can_issue)
        assert_scaled(await pool.forward(numbered(1)), numbered(1))


async def test_the_others_carry_on_without_a_quarantined_device(device, tmp_path):
    async with open_faulty(scaler(), device, Faults(tmp_path, "sound"), max_failures=1, max_batch=4) as pool:
        device.arm("start", "crash", FOREVER)
        os.kill(worker(pool).pid, signal.SIGKILL)
        await assert_serves(pool)
        await until(lambda: worker(pool).state == "quarantined")
        assert await pool.swap(scaled(3)) == 2
        await assert_serves(pool, factor=3)
        assert worker(pool, 1).state == "ready"


async def test_a_device_that_never_starts_is_an_error_at_opening(device, caplog):
    device.arm("start", "crash", FOREVER)
    with pytest.raises(clpool.DeviceError, match="signal 6"):
        async with open_faulty(scaler(), device, restart_delay=0.01, max_failures=2):
            pass
    assert [line.rsplit("restart_in=")[1] for line in caplog.messages if "restart_in" in line] == ["0.01"]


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
        assert (worker(pool).state, worker(pool).restarts) == ("ready", LOAD_ATTEMPTS)


async def test_kernels_that_keep_crashing_at_load_give_way_to_simpler_ones(tmp_path, caplog):
    device = Faults(tmp_path, two_variants=True)
    device.arm("load-fused", "crash", FOREVER)
    async with open_faulty(scaler(), device, max_failures=1) as pool:
        await pool.swap(scaled(3))
        await assert_serves(pool, factor=3)
    assert [variant for _, variant in device.loads()] == ["fused", "fused", "simple", "simple"]
    assert "leaving out the fused" in caplog.text


def poison(_, rows):
    return {"x": np.full((rows, 4), POISON, np.float32)}


async def test_fp16_is_used_only_where_it_passes_the_check(tmp_path, caplog):
    device = Faults(tmp_path, fp16=True)
    async with open_faulty(scaler(), device) as pool:
        assert precision(pool) == "fp16"
        device.arm("check16", "wrong", FOREVER)
        await pool.swap(scaled(2))
        assert precision(pool) == "fp32"
        assert "using fp32, as fp16 failed" in caplog.text
    with pytest.raises(clpool.DeviceError, match="where fp16 allows"):
        async with open_faulty(scaler(), device, precision="fp16"):
            pass


async def test_too_little_memory_lowers_max_batch_with_a_warning(tmp_path, caplog):
    async with open_faulty(scaler(), Faults(tmp_path, max_rows=20), max_batch=128) as pool:
        await assert_serves(pool)
        assert worker(pool).networks["default"].max_batch == 16
        assert pool.statistics().batch_rows.max <= 16
    assert "max_batch is lowered from 128 to 16" in caplog.text
    with pytest.raises(clpool.DeviceError, match="does not fit"):
        async with open_faulty(scaler(), Faults(tmp_path, "tiny", max_rows=0)):
            pass


async def test_a_blocked_event_loop_is_not_taken_for_a_hung_device(device, clock):
    async with open_faulty(scaler(), device) as pool:
        with frozen(pool):
            ticket = await pool.submit(numbered(1))
            await until(lambda: not pool.statistics().queued)
            await trio.testing.wait_all_tasks_blocked()
            clock.jump(TIMEOUT / 2)
            await trio.testing.wait_all_tasks_blocked()
        select.select([pool._session._dispatcher.devices[0].workers[0].connection], [], [])
        clock.jump(10 * TIMEOUT)
        assert_scaled(await ticket.result(), numbered(1))
        assert worker(pool).restarts == 0


async def test_a_region_that_a_stuck_process_may_write_is_never_used_again(device, monkeypatch):
    async with open_faulty(scaler(), device) as pool:
        gateway = pool._session.core.gateway
        with monkeypatch.context() as stuck:
            stuck.setattr("clpool.pool.supervisor._EXIT_SECONDS", 0)
            stuck.setattr("clpool.ipc.subprocess.Child.ended", False)
            device.arm("batch", "crash")
            with pytest.raises(clpool.DeviceError, match="stuck in its driver"):
                await pool.forward(numbered(1))
        kept = set(gateway.regions)
        await assert_serves(pool)
        assert (len(kept), set(gateway.regions), pool.outstanding) == (1, kept, 0)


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


async def test_a_caller_that_is_cancelled_while_it_polls_leaves_its_queue_attended(tmp_path):
    async with open_faulty(scaler(), Faults(tmp_path, type="gpu"), spin=0.01) as pool:
        with frozen(pool):
            earlier = pool.submit_nowait(numbered(1))
            with trio.CancelScope() as scope:
                scope.cancel()
                await pool.forward(numbered(2))
        assert_scaled(await earlier.result(), numbered(1))
        await assert_serves(pool)


async def test_other_tasks_run_between_the_pieces_of_a_lone_request_that_is_polled_for(tmp_path, monkeypatch):
    monkeypatch.setattr("clpool.api.polling._SLOW_YIELD_SECONDS", 60)
    seen = set()

    async def watch():
        while True:
            seen.add(pool._session._dispatcher.history.batches)
            await trio.lowlevel.checkpoint()

    opening = open_faulty(scaler(), Faults(tmp_path, type="gpu"), spin=0.01, max_outstanding=1)
    async with opening as pool, trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        assert_scaled(await pool.forward(numbered(0, 200)), numbered(0, 200))
        nursery.cancel_scope.cancel()
    assert len(seen) >= 50
