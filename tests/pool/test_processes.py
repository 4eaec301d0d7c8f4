"""What a pool does to the program and the machine round it. Each program runs in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import trio
import trio.testing

import clpool
from tests.pool.faults import Faults, open_faulty
from tests.pool.helpers import assert_scaled, frozen, numbered, pids, scaled, scaler, until
from tests.waiting import alive, wait_until

PRELUDE = "import os, sys, numpy as np, trio, clpool\nfrom tests.pool.helpers import *\n"


def start(program, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run(program, **environment):
    with start(program, **environment) as process:
        output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return output, errors


def test_the_host_program_is_left_alone():
    program = """
        import logging, signal
        handlers = [signal.getsignal(number) for number in range(1, 32)]
        with clpool.BlockingPool(scaler()) as pool:
            assert_scaled(pool.forward(numbered(1)), numbered(1))
            assert handlers == [signal.getsignal(number) for number in range(1, 32)]
        import structlog
        assert not structlog.is_configured() and not logging.getLogger().handlers
        assert not {"pyopencl", "onnx"} & sys.modules.keys()
        assert "OpenCL" not in open("/proc/self/maps").read()
    """
    assert run(program) == ("", "")


def test_events_go_to_the_hosts_structlog():
    program = """
        import structlog
        structlog.configure(processors=[structlog.processors.JSONRenderer()])
        clpool.BlockingPool({"line\\nbreak": scaler()}, devices="numpy").close()
    """
    assert '"network": "line\\nbreak", "version": 1' in run(program)[0]


def test_without_opencl_auto_warns_once_and_a_named_device_is_an_error(tmp_path):
    program = """
        assert clpool.devices() == []
        with clpool.BlockingPool(scaler()) as pool:
            for _ in range(2):
                assert_scaled(pool.forward(numbered(1)), numbered(1))
            assert pool.statistics().workers[0].device == "NumPy"
        try:
            clpool.BlockingPool(scaler(), devices="gpu")
        except clpool.DeviceError as error:
            print(error)
    """
    output, errors = run(program, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="")
    assert errors.count("RuntimeWarning: clpool is running on NumPy") == 1
    assert "clpool[cpu]" in errors
    assert "no device matches 'gpu'. No working OpenCL device" in output


BUSY = {
    "trio": """
        async def main():
            async with clpool.open_pool(scaler(), devices="numpy") as pool:
                print(*pids(pool), flush=True)
                while True:
                    await pool.forward(numbered(0, 9))
        trio.run(main)
    """,
    "threads": """
        with clpool.BlockingPool(scaler(), devices="numpy") as pool:
            print(*pids(pool), flush=True)
            while True:
                pool.forward(numbered(0, 9))
    """,
}


@pytest.mark.parametrize("style", BUSY)
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_no_process_outlives_its_parent_even_a_stopped_one(style, ending):
    with start(BUSY[style]) as process:
        worker = int(process.stdout.readline())
        shared = [line for line in Path(f"/proc/{worker}/maps").read_text().splitlines() if "clpool-" in line]
        assert shared
        assert all("/memfd:" in line for line in shared)  # nameless, so it goes with the processes
        os.kill(worker, signal.SIGSTOP)
        os.killpg(process.pid, ending)
        _, errors = process.communicate(timeout=60)
    wait_until(lambda: not alive(worker))
    assert ending == signal.SIGKILL or errors.splitlines()[-1] == "KeyboardInterrupt"


def test_after_a_fork_the_pool_refuses_at_once_and_results_are_private():
    program = """
        wide = clpool.Builder(1024, "x").mul(2.0).output("y").build()
        x = np.ones((64, 1024), np.float32)
        with clpool.BlockingPool(wide, devices="numpy") as pool:
            y = pool.forward(x)["y"]
            assert not y.flags.owndata  # it is lent shared memory
            reader, writer = os.pipe()
            if not (child := os.fork()):
                for use in (pool.forward, pool.submit, pool._threads.evaluator.submit_nowait):
                    try:
                        use(x)
                    except clpool.PoolClosed as error:
                        print(error, flush=True)
                pool.close()
                os.read(reader, 1)
                os._exit(0 if (y == 2).all() else 1)
            del y
            for _ in range(20):
                assert (pool.forward(3 * x)["y"] == 6).all()
            os.write(writer, b"!")
            assert os.waitpid(child, 0)[1] == 0
            assert (pool.forward(x)["y"] == 2).all() and pool.statistics().workers[0].restarts == 0
    """
    assert run(program)[0].count("clpool.BlockingClient") == 3


def wake_ups(pid):
    lines = [
        line for task in Path(f"/proc/{pid}/task").iterdir() for line in (task / "status").read_text().splitlines()
    ]
    return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)


async def test_an_idle_pool_runs_no_code():
    class Steps(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += 1

    async with clpool.open_pool(scaler(), devices="numpy", batch_timeout=0.2) as pool:
        with contextlib.suppress(clpool.DeadlineExceeded):  # it is here to start the timers
            await pool.forward(numbered(0), timeout=0.2)
        await pool.forward(numbered(0))
        await trio.sleep(0.4)
        (worker,) = pids(pool)
        before = wake_ups(worker)
        trio.lowlevel.add_instrument(steps := Steps())
        await trio.sleep(0.5)
        trio.lowlevel.remove_instrument(steps)
        assert (steps.count, wake_ups(worker)) == (1, before)


async def test_the_pool_polls_when_a_long_batch_should_end_and_sleeps_if_it_does_not(tmp_path):
    async with open_faulty(scaler(), Faults(tmp_path, type="gpu"), spin=1e-7) as pool:
        poller = pool._session.poller
        await pool.forward(numbered(0))
        with frozen(pool), mock.patch.object(poller, "expect", wraps=poller.expect) as expect:
            ticket = pool.submit_nowait(numbered(1))
            await until(lambda: mock.call(1e-7) in expect.mock_calls)
            await trio.testing.wait_all_tasks_blocked()
            assert (poller.active, ticket.done()) == (False, False)
        assert_scaled(await ticket.result(), numbered(1))


async def test_swaps_and_restarts_leak_no_files_or_mappings():
    def held():
        """The open files and the shared mappings, of this process and of the device's."""
        folders = [Path(f"/proc/{pid}") for pid in (os.getpid(), *pids(pool))]
        return np.array([[len(os.listdir(x / "fd")), (x / "maps").read_text().count("clpool-")] for x in folders])

    async with clpool.open_pool(scaler(), devices="numpy") as pool:
        await pool.forward(numbered(0))
        before = held()
        os.kill(*pids(pool), signal.SIGKILL)
        for factor in range(10):
            await pool.swap(scaled(factor))
            await pool.forward(numbered(0))
        await until(lambda: (held() <= before).all())


@pytest.mark.long
def test_the_short_fault_run():
    script = Path(__file__).parents[2] / "scripts" / "load" / "fault_run.py"
    if not any(device.working and "Portable" in device.platform for device in clpool.devices()):
        pytest.skip("needs PoCL")
    done = subprocess.run([sys.executable, script, "--short", "--transport", "shared"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
