"""Nothing that a host program has done to its own process costs it the device. Each host is a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.linux

PRELUDE = """
import ctypes, os, resource, signal, socket, sys, tempfile, time
import numpy as np, clpool
from clpool.ipc.subprocess import Child
from tests.ipc.children import SERVE
from tests.waiting import alive, wait_until
"""


def host(program, folder, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program), folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_host_with_every_bad_habit_keeps_its_device(tmp_path, working_pocl):
    program = """
        socket.setdefaulttimeout(0.01)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1, signal.SIGFPE])
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        os.environ.update(PATH="/nowhere", PYTHONWARNINGS="error", CLPOOL_CACHE="cache", POCL_CACHE_DIR="pocl")
        os.chdir(sys.argv[1])
        open("numpy.py", "w").write("raise SystemExit('this is not NumPy')")
        os.close(0), os.close(1)

        with clpool.BlockingPool(clpool.Builder(4, "x").mul(2.0).output("y").build(), devices="pocl") as pool:
            assert os.listdir("cache")
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
            os.environ.update(CLPOOL_CACHE=sys.argv[1] + "/cache", POCL_CACHE_DIR=sys.argv[1] + "/pocl")
            os.kill(pool.statistics().workers[0].pid, signal.SIGKILL)
            assert (pool.forward(np.ones(4))["y"] == 2).all()
            pool.swap(clpool.Builder(5, "x").mul(3.0).output("y").build())
            assert (pool.forward(np.ones(5))["y"] == 3).all()
            assert pool.statistics().workers[0].restarts == 1
    """
    host(program, tmp_path)


def test_a_child_sheds_the_hosts_signals_and_limits_and_its_death_raises_no_sigpipe(tmp_path):
    program = """
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, hard))
        os.close(0), os.close(1)
        with Child(SERVE) as child, open(os.devnull) as file:
            assert child.channel.socket.fileno() > 2
            child.send("pid")
            assert child.receive(60) == child.pid
            status = dict(line.split(":") for line in open(f"/proc/{child.pid}/status"))
            assert int(status["SigBlk"], 16) == 0 and not int(status["SigIgn"], 16) >> signal.SIGCHLD - 1 & 1
            assert resource.prlimit(child.pid, resource.RLIMIT_NOFILE)[0] == min(hard, 10240)
            child.kill()
            wait_until(lambda: child.ended)
            for files in ([], [file.fileno()]):
                try:
                    child.send("pid", files)
                    sys.exit("a dead child took a message")
                except clpool.DeviceError as error:
                    assert str(error) == "the process ended"
    """
    host(program, tmp_path)


def test_locked_pages_are_left_in_place(tmp_path):
    program = """
        from clpool.ipc import system
        with system.anonymous_file("test") as file:
            memory = system.map_file(file.fileno(), 8192)
        memory[:] = b"x" * 8192
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        assert ctypes.CDLL(None).mlock(ctypes.c_void_p(address), ctypes.c_size_t(4096)) == 0
        system.discard_pages(memory, 0, 4096)
        system.discard_pages(memory, 4096, 4096)
        assert memory[4096] == 0
    """
    host(program, tmp_path, CLPOOL_PORTABLE_IPC="0")


@pytest.fixture
def working_pocl():
    import clpool

    if not any(device.working and "Portable" in device.platform for device in clpool.devices()):
        pytest.skip("needs PoCL")
