"""The C header, compiled strictly as C and as C++, with sanitizers, against a real server."""

import contextlib
import select
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import clpool
from scripts import amalgamate
from tests.cli.command import NET
from tests.pool.helpers import frozen, scaler, wait_until
from tests.serve.servers import RawClient, ServerThread

FOLDER = Path(__file__).resolve().parents[2] / "clients" / "c"
FLAGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror", "-fsanitize=address,undefined", f"-I{FOLDER}"]
COMPILERS = {"cc": ["-std=c99", "-D_POSIX_C_SOURCE=200809L"], "c++": ["-std=c++11", "-xc++"]}
WIDE = clpool.Builder((1 << 14,), "x").reduce("sum", 0).output("total").build()


def build(compiler, source, folder):
    if shutil.which(compiler) is None:
        pytest.skip(f"needs {compiler}")
    program = folder / "program"
    subprocess.run(
        [compiler, *COMPILERS[compiler], *FLAGS, "-fno-sanitize-recover=all", source, "-o", program], check=True
    )
    return program


def test_the_header_is_made_of_its_parts():
    assert amalgamate.HEADER.read_text("utf-8") == amalgamate.amalgamate(), "run scripts/amalgamate.py"


@pytest.mark.parametrize(("compiler", "transport"), [("cc", 0), ("c++", 1)])
def test_the_example_prints_the_networks_outputs(compiler, transport, tmp_path, monkeypatch):
    program, net = build(compiler, FOLDER / "example.c", tmp_path), clpool.load(NET)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLPOOL_TOKEN", "sesame")
    with ServerThread({"other": scaler(), "chess": net}, listen=["unix:s", "tcp://127.0.0.1:0"]) as server:
        command = [program, server.addresses[transport], "chess"]
        lines = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
        refused = subprocess.run(command, env={}, capture_output=True, text=True)
    assert len(lines) == 16
    for _, number, _, row, name, value in lines:
        planes = (np.arange(2 * 112 * 64) % (2 + int(number)) == 0).reshape(2, 112, 8, 8)
        assert float(value) == pytest.approx(net.reference(planes)[name][int(row), 0], abs=1e-4)
    assert (refused.returncode, refused.stderr) == (1, "the server says: the server needs a token\n")
    gone = subprocess.run(command, capture_output=True, text=True)
    assert (gone.returncode, gone.stderr.split(": ")[0]) == (1, command[1])


def test_the_threaded_search_finds_the_win_and_reports_a_lost_server(tmp_path):
    program = build("c++", FOLDER.parent / "cpp" / "search.cpp", tmp_path)
    with ServerThread(clpool.load("builtin:go7-1x8")) as server:
        four_in_a_row = map(str, [21, 0, 22, 2, 23, 4, 24, 6])
        said = subprocess.check_output([program, server.address, "8", "1500", *four_in_a_row], text=True).split()
        assert said[:6] == ["move", "25", "value", "1", "visits", "1500"]
        before = server.statistics().requests
        with subprocess.Popen([program, server.address, "8", "100000000"], stderr=subprocess.PIPE) as endless:
            wait_until(lambda: server.statistics().requests > before + 100)
            server.__exit__()
            assert endless.stderr.read().startswith((b"cannot ", b"the server says"))
    assert endless.returncode == 1


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    return build("cc", Path(__file__).with_name("c_client_checks.c"), tmp_path_factory.mktemp("checks"))


@pytest.fixture(scope="module")
def threads(tmp_path_factory):
    return build("cc", Path(__file__).with_name("c_client_threads.c"), tmp_path_factory.mktemp("threads"))


@pytest.mark.parametrize(
    ("options", "transport"),
    [
        ({}, "shared memory"),
        ({"max_shared_bytes": 200_000}, "shared memory"),  # the large ones never find room
        ({"max_request_bytes": 1 << 20}, "shared memory"),  # the server often stops reading
        ({"max_shared_bytes": 0}, "socket"),
    ],
)
def test_threads_share_a_client(threads, options, transport):
    with ServerThread(scaler(), **options) as server:
        said = subprocess.check_output([threads, server.address], text=True, timeout=200)
        wait_until(lambda: server.holdings() == {})
    assert said == f"{transport}\n"


@pytest.mark.parametrize("options", [{}, {"max_shared_bytes": 0}])
def test_errors_cancellation_and_a_lost_server(checks, options):
    with ServerThread(scaler(), **options) as server:
        pipe = subprocess.PIPE
        with subprocess.Popen([checks, server.address], stdin=pipe, stdout=pipe, text=True) as process:

            def step(name):
                print(file=process.stdin, flush=True)
                assert process.stdout.readline() == f"{name}\n"

            step("served")
            with frozen(server):
                step("frozen")
            server.__exit__()
            step("gone")
    assert process.returncode == 0


def test_within_its_window_a_request_never_blocks_and_can_be_cancelled_and_the_arena_then_shrinks(tmp_path):
    program, pipe = build("cc", Path(__file__).with_name("c_client_window.c"), tmp_path), subprocess.PIPE

    def shared_bytes_after_a_request():
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "served\n"
        return server.holdings()["shared bytes"]

    options = {"max_request_bytes": 4 << 20, "max_shared_bytes": (limit := 24 << 20), "batch_timeout": 1e6}
    with ServerThread(WIDE, **options) as server, contextlib.ExitStack() as stack:
        with frozen(server):
            process = stack.enter_context(
                subprocess.Popen([program, server.address], stdin=pipe, stdout=pipe, text=True)
            )
            assert select.select([process.stdout], [], [], 60)[0]
            assert process.stdout.readline() == "cancelled\n"
            assert server.holdings()["shared bytes"] > 2 << 20
        wait_until(lambda: "bytes" not in server.holdings())
        shared_bytes_after_a_request()
        other, rest = stack.enter_context(RawClient(server.address)), 0
        while size := min(limit - server.holdings()["shared bytes"], 16 << 20):  # leave no room for a second arena
            rest += size if other.share_memory(size) else 0
        wait_until(lambda: shared_bytes_after_a_request() <= rest + (1 << 18))
        stack.close()
        wait_until(lambda: server.holdings() == {})
    assert process.returncode == 0


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    return build("cc", Path(__file__).with_name("c_client_stalled.c"), tmp_path_factory.mktemp("stalled"))


@pytest.mark.parametrize("listen", ["unix:s", "tcp://127.0.0.1:0"])
def test_timeouts_hold_while_the_server_stalls_and_the_client_then_goes_on(stalled, listen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stalling, resume, pipe = threading.Event(), threading.Event(), subprocess.PIPE
    with (
        ServerThread(WIDE, listen=[listen]) as server,
        subprocess.Popen([stalled, server.address], stdin=pipe, stdout=pipe, text=True) as process,
        ThreadPoolExecutor() as other,
    ):
        assert process.stdout.readline() == "connected\n"
        other.submit(server.call, lambda: (stalling.set(), resume.wait(50)))
        assert stalling.wait(50)
        print(file=process.stdin, flush=True)
        said = process.stdout.readline()
        resume.set()
        assert (said, process.stdout.readline()) == ("timed out\n", "served\n")
    assert process.returncode == 0


def test_a_late_hello_still_learns_why_it_was_refused(tmp_path):
    program = build("cc", Path(__file__).with_name("c_client_late.c"), tmp_path)
    with ServerThread(scaler(), max_connections=1) as server, RawClient(server.address):
        done = subprocess.run([program, server.address], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "the server says: the server has its most connections, 1\n")
