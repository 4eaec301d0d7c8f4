"""The C and C++ clients as Windows and macOS have them. CI's `wine` and `portable` jobs build them."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import clpool
from clpool.ipc.arena import FOR_CLIENTS
from clpool.protocol.frames import Kind
from tests.serve.servers import ServerThread, count_frames
from tests.waiting import wait_until

pytestmark = pytest.mark.skipif("CLPOOL_TEST_PROGRAMS" not in os.environ, reason="needs the built clients")


def program(name):
    return Path(os.environ["CLPOOL_TEST_PROGRAMS"], f"{name}.exe" if sys.platform == "win32" else name)


@pytest.mark.parametrize("listen", ["unix:s", "tcp://127.0.0.1:0"])
def test_the_example_prints_the_networks_outputs(listen, tmp_path, monkeypatch):
    net = clpool.load("builtin:go3-1x4")
    monkeypatch.chdir(tmp_path)
    with ServerThread(net, listen=[listen]) as server:
        command = [program("example"), server.address]
        lines = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    assert len(lines) == 16
    for _, number, _, row, name, value in lines:
        planes = (np.arange(2 * 18 * 9) % (2 + int(number)) == 0).reshape(2, 18, 3, 3)
        assert float(value) == pytest.approx(net.reference(planes)[name][int(row), 0], abs=1e-4)
    gone = subprocess.run(command, capture_output=True, text=True)
    number = errno.ENOENT if listen.startswith("unix:") else errno.ECONNREFUSED
    reason = "no server is listening there" if sys.platform == "win32" else os.strerror(number)
    assert (gone.returncode, gone.stderr) == (1, f"{server.address}: {reason}\n")


def test_the_threaded_search_finds_the_win_and_reports_a_lost_server(monkeypatch):
    seen = count_frames(monkeypatch)
    with ServerThread(clpool.load("builtin:go7-1x8")) as server:
        search, four_in_a_row = [program("search"), server.address, "8"], map(str, [21, 0, 22, 2, 23, 4, 24, 6])
        said = subprocess.check_output([*search, "1500", *four_in_a_row], text=True).split()
        assert said[:6] == ["move", "25", "value", "1", "visits", "1500"]
        assert seen[Kind.INFER] < 100 if FOR_CLIENTS else not seen[Kind.INFER_SHARED]
        wait_until(lambda: server.holdings() == {})
        before = server.statistics().requests
        with subprocess.Popen([*search, "100000000"], stderr=subprocess.PIPE) as endless:
            wait_until(lambda: server.statistics().requests > before + 100)
            server.__exit__()
            assert endless.stderr.read().startswith((b"cannot ", b"the server says"))
    assert endless.returncode == 1
