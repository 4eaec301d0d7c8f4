"""A server, and each kind of client."""

import asyncio
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import pytest
import trio

import clpool
from clpool.api import allocator
from clpool.ipc import local
from clpool.ipc.arena import FOR_CLIENTS
from clpool.protocol import frames, payloads
from clpool.protocol.frames import Kind
from tests.cli.command import clpool_json
from tests.pool.helpers import assert_scaled, numbered, pids, scaled, scaler
from tests.serve.servers import ServerProcess, ServerThread, count_frames
from tests.waiting import alive, wait_until

# `clpool`, which presses Ctrl-C at its own terminal when its input ends.
INTERRUPTED = """
import ctypes, os, signal, sys, threading, clpool.cli.app
def interrupt():
    sys.stdin.read()
    os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))
if sys.platform == "win32":
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
threading.Thread(target=interrupt, daemon=True).start()
clpool.cli.main()
"""


def scaler_file(factor):
    helper = onnx.helper
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 4]) for name in "xy")
    weights = onnx.numpy_helper.from_array(factor * np.eye(4, dtype=np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:  # a socket's path must be short
        yield Path(name)


@pytest.fixture(scope="module")
def server(folder):
    for name in ("fixed", "latest"):
        (folder / f"{name}.onnx").write_bytes(scaler_file(2))
    places = ["--listen", f"unix:{folder / 'é'}", "--listen", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"]
    with ServerProcess(folder / "fixed.onnx", folder / "latest.onnx", *places, "--watch", "-d", 0) as running:
        yield running


@pytest.mark.parametrize("transport", [0, 1], ids=["unix", "tcp"])
def test_the_python_clients(server, transport):
    async def main():
        async with clpool.connect(server.addresses[transport]) as pool:
            tickets = [await pool.submit(numbered(number), network="fixed") for number in range(20)]
            for number, ticket in enumerate(tickets):
                assert_scaled(await ticket.result(), numbered(number))

    trio.run(main)
    asyncio.run(main())
    with clpool.BlockingClient(server.addresses[transport]) as pool:
        assert_scaled(pool.forward(numbered(0, 600), network="fixed"), numbered(0, 600))


def test_http(server):
    body = {"inputs": [{"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4]}]}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.addresses[2]}/v2/models/fixed/infer", json.dumps(body).encode(), 60) as response:
        assert json.load(response)["outputs"][0]["data"] == [2, 4, 6, 8]


def test_load_and_stats(server, folder):
    options = ["--network", "fixed", "--check", folder / "fixed.onnx", "--processes", 2, "--connections", 8]
    (report,) = clpool_json("load", server.address, *options, "--rate", 100, "--seconds", 0.5)["results"]
    assert report["answered"] == 50
    assert clpool_json("stats", server.address)["rows"] >= 50


def test_a_watched_file_is_swapped_in(server, folder):
    (folder / "next").write_bytes(scaler_file(5))
    (folder / "next").replace(folder / "latest.onnx")
    assert server.expect("network_serving")["version"] == 2
    with clpool.BlockingClient(server.address) as pool:
        assert_scaled(pool.forward(numbered(1), network="latest"), numbered(1), 5)


def test_a_path_in_use_is_left_alone(server, folder):
    for path, reason in [("é", "another server is listening"), ("fixed.onnx", "exists, and is not a socket")]:
        with pytest.raises(clpool.RequestError, match=reason):
            ServerThread(scaler(), listen=[f"unix:{folder / path}"])
        assert path in os.listdir(folder)


def test_frames_larger_than_a_sockets_buffers():
    x = np.random.default_rng(0).random((64, 1 << 15), np.float32)
    net = clpool.Builder(1 << 15, "x").mul(2.0).output("y").build()
    with ServerThread(net) as server, clpool.BlockingClient(server.address) as pool:
        assert_scaled(pool.forward(x), x)


def test_a_local_client_shares_memory_that_grows_outlasts_a_device_and_is_given_back(monkeypatch):
    monkeypatch.setattr(allocator, "REVIEW_SECONDS", 1000)
    seen = count_frames(monkeypatch)
    with ServerThread(scaler(), max_outstanding=1 << 16) as server:
        with clpool.BlockingClient(server.address) as pool:
            for rows in (1, 1, 3, 20_000, 20_000):
                assert_scaled(pool.forward(numbered(rows, rows)), numbered(rows, rows))
            os.kill(pids(pool)[0], getattr(signal, "SIGKILL", signal.SIGTERM))
            futures = [pool.submit(numbered(number)) for number in range(100)]
            for number, future in enumerate(futures):
                assert_scaled(future.result(120), numbered(number))
            assert (server.holdings().get("shared bytes", 0) > 1 << 20) == FOR_CLIENTS
        assert seen[Kind.INFER] == (2 if FOR_CLIENTS else 105)
        wait_until(lambda: server.holdings() == {})


@pytest.mark.windows
def test_a_client_that_cannot_see_the_servers_memory_uses_the_socket(monkeypatch):
    """As in another login session, which has names of its own."""
    encode = payloads.encode_map
    monkeypatch.setattr(payloads, "encode_map", lambda size, base=0, name=None: encode(size, base, name and f"{name}x"))
    with ServerThread(scaler()) as server, clpool.BlockingClient(server.address) as pool:
        for number in range(1, 4):
            assert_scaled(pool.forward(numbered(number)), numbered(number))
        wait_until(lambda: "shared bytes" not in server.holdings())


def play(client, number):
    return float(client.forward(numbered(number))["y"][0])


def test_start_server_with_worker_processes():
    with clpool.start_server(scaler(2), devices="numpy") as server, clpool.BlockingClient(server.address) as client:
        client.swap(scaled(3))
        workers = pids(client)
        with multiprocessing.get_context("spawn").Pool(2) as players:
            assert players.starmap(play, [(client, number) for number in range(4)]) == [0, 3, 6, 9]
    assert not Path(server.address.removeprefix("unix:")).parent.exists()
    wait_until(lambda: not any(map(alive, workers)))


def test_ctrl_c_drains_the_server(folder):
    arguments = ["serve", "builtin:go3-1x4", "--listen", "unix:drained", "-d", "numpy", "--log-format", "json"]
    with subprocess.Popen(
        [sys.executable, "-P", "-c", INTERRUPTED, *arguments],
        cwd=folder,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    ) as process:
        assert any(b'"listening"' in line for line in process.stderr)
        process.stdin.close()
        assert [json.loads(line)["event"] for line in process.stderr][-2:] == ["draining", "stopped"]
    assert process.returncode == 0
    assert "drained" not in os.listdir(folder)


def test_a_client_outlasts_a_killed_server(folder):
    address = f"unix:{folder / 'killed'}"
    with (
        ServerProcess("builtin:go3-1x4", "--listen", address, "-d", "numpy") as first,
        clpool.BlockingClient(address, reconnect=120) as pool,
    ):
        workers, net = pids(pool), clpool.load("builtin:go3-1x4")
        first.process.kill()
        first.process.wait()  # its listening socket can outlast its workers
        wait_until(lambda: not any(map(alive, workers)))
        with ServerThread(net, listen=[address]):
            assert pool.forward(np.zeros((18, 3, 3))).keys() == net.outputs.keys()


@pytest.mark.windows
def test_only_the_owner_may_read_the_port_file(server):
    import ctypes

    from clpool.ipc.windows_files import checked, user_sid

    library, rules = ctypes.WinDLL("advapi32", use_last_error=True), 4  # DACL_SECURITY_INFORMATION
    descriptor, size, text = ctypes.create_string_buffer(1024), ctypes.c_ulong(), ctypes.c_wchar_p()
    checked(library.GetFileSecurityW(server.address.removeprefix("unix:"), rules, descriptor, 1024, ctypes.byref(size)))
    checked(
        library.ConvertSecurityDescriptorToStringSecurityDescriptorW(descriptor, 1, rules, ctypes.byref(text), None)
    )
    allowed = {entry.rstrip(")").split(";")[-1] for entry in text.value.split("(")[1:]}
    assert allowed - {"SY"} == {user_sid()}  # Wine adds the system


@pytest.mark.windows
def test_the_port_is_of_no_use_without_the_secret(server):
    endpoint = local.locate(server.address.removeprefix("unix:"))
    with socket.create_connection(endpoint.place, 60) as connection:
        connection.sendall(b"0" * len(endpoint.secret))
        assert connection.recv(100) == b""
    with socket.create_connection(endpoint.place, 60) as connection:
        connection.sendall(endpoint.secret + frames.encode_hello(b""))
        assert connection.recv(100)


@pytest.mark.windows
def test_a_port_file_that_a_power_cut_left_is_not_followed_and_is_replaced(server, folder):
    endpoint, address = local.locate(server.address.removeprefix("unix:")), f"unix:{folder / 'stale'}"
    (folder / "stale").write_bytes(b"clpool 1 %d %s\n" % (endpoint.place[1], endpoint.secret))
    with pytest.raises(clpool.PoolClosed, match="no server is listening"):
        clpool.BlockingClient(address)
    with ServerThread(scaler(7), listen=[address]), clpool.BlockingClient(address) as pool:
        assert_scaled(pool.forward(numbered(1)), numbered(1), 7)
