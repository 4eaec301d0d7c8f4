"""A child ends with its parent and not before, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clpool.ipc.subprocess import Child
from tests.ipc.children import SERVE
from tests.waiting import alive, wait_until

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
PORTABLE = ["0", "1"] if sys.platform == "linux" else ["1"]

PRELUDE = """
import os, signal, sys, time
from clpool.ipc import system
from clpool.ipc.subprocess import Child
from tests.ipc.children import SERVE
"""


def parent(program, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


@pytest.mark.parametrize("portable", PORTABLE)
def test_a_stuck_child_and_its_memory_go_with_a_killed_parent(portable, tmp_path):
    program = """
        child, file = Child(SERVE), system.anonymous_file("test")
        memory = system.map_file(file.fileno(), 1 << 20)
        child.send("hold the GIL", [file.fileno()])
        pid = child.receive(120)
        if sys.platform != "win32":
            os.kill(pid, signal.SIGSTOP)
            if not os.fork():  # a fork that outlives its parent
                os._exit(len(sys.stdin.read()))
        print(os.getpid(), pid, flush=True)
        sys.stdin.read()
    """
    with parent(program, CLPOOL_PORTABLE_IPC=portable, TMPDIR=str(tmp_path)) as process:
        own, child = map(int, process.stdout.readline().split())
        os.kill(own, KILL)
        wait_until(lambda: not alive(child) and not os.listdir(tmp_path))


@pytest.mark.parametrize("portable", PORTABLE)
def test_ctrl_c_reaches_only_the_parent(portable):
    program = """
        with Child(SERVE) as child:
            child.send("pid")
            child.receive(120)
            interrupts = []
            signal.signal(signal.SIGINT, lambda *_: interrupts.append(1))
            if sys.platform == "win32":
                import ctypes
                ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
            os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))  # to the process group, or the console
            from tests.waiting import wait_until
            wait_until(lambda: interrupts)
            child.send("pid")
            print(child.receive(120) == child.pid)
    """
    with parent(program, CLPOOL_PORTABLE_IPC=portable) as process:
        assert process.stdout.read().strip() == b"True"


def test_a_child_can_outlive_the_thread_that_started_it():
    def start():
        child = Child(SERVE, any_thread=True)
        child.send("pid")
        child.receive(120)
        return child

    with ThreadPoolExecutor(1) as thread:
        child = thread.submit(start).result()
    with child:
        for _ in range(10):
            child.send("pid")
            assert child.receive(120) == child.pid
    assert not alive(child.pid)


def leave_a_note(channel):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    channel.send("waiting")
    Path(os.environ["NOTE"]).write_text(signal.sigwait([signal.SIGTERM]).name)


@pytest.mark.posix
def test_such_a_child_is_asked_to_end_first(tmp_path):
    program = f"""
        child = Child("{__name__}:leave_a_note", any_thread=True)
        child.receive(120)
        print(child.pid, flush=True)
        os._exit(0)
    """
    with parent(program, NOTE=str(tmp_path / "note")) as process:
        child = int(process.stdout.readline())
    wait_until(lambda: not alive(child))
    assert (tmp_path / "note").read_text() == "SIGTERM"
