"""`start_server`, and clients that cross into other processes."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clpool
from clpool.client import blocking
from tests.pool.helpers import assert_scaled, frozen, numbered, pids, scaled, scaler
from tests.serve.servers import ServerThread
from tests.waiting import alive, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")


@pytest.fixture(scope="module")
def server():
    with ThreadPoolExecutor(1) as thread:  # it must outlive the thread that started it
        started = thread.submit(clpool.start_server, scaler(), devices="numpy").result()
    with started:
        yield started


def play(client, number):
    for rows in (None, 1, 5, None, None, None, None):
        assert_scaled(client.forward(numbered(number, rows)), numbered(number, rows))
    return client.outstanding


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods()[:2])
def test_workers_are_handed_a_client(server, method):
    with clpool.BlockingClient(server.address) as client, multiprocessing.get_context(method).Pool(2) as workers:
        assert workers.starmap(play, [(client, number) for number in range(6)], 1) == [0] * 6
        play(client, 7)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_inherits_no_requests_and_disturbs_none(server):
    with clpool.BlockingClient(server.address) as client:

        def in_child():
            with client:
                assert client.outstanding == 0
                thawed.wait()
                play(client, 2)

        context = multiprocessing.get_context("fork")
        child, thawed = context.Process(target=in_child), context.Event()
        with frozen(client):
            future = client.submit(numbered(1))
            child.start()
        thawed.set()
        child.join()
        assert child.exitcode == 0
        assert_scaled(future.result(), numbered(1))


def test_a_copy_connects_on_first_use_and_closes_when_collected():
    with ServerThread(scaler()) as server, clpool.BlockingClient(server.address) as client:
        copy = pickle.loads(pickle.dumps(client))
        assert server.statistics().connections == 1
        future = copy.submit(numbered(1))
        assert server.statistics().connections == 2
        del copy
        gc.collect()
        assert_scaled(future.result(), numbered(1))
        wait_until(lambda: server.statistics().connections == 1)


def test_the_server_allows_swaps_and_leaves_nothing_behind(caplog):
    with clpool.start_server({"best": scaler()}, devices="numpy") as server:
        with clpool.BlockingClient(server.address) as client:
            client.wait_ready()
            assert client.swap(scaled(3), "best") == 2
            (device,) = pids(client)
            os.kill(device, 9)
            assert_scaled(client.forward(numbered(1)), numbered(1), 3)
            (device,) = pids(client)
        wait_until(lambda: "device_failed" in caplog.text)
    wait_until(lambda: not alive(device))
    assert not Path(server.address.removeprefix("unix:")).parent.exists()


@pytest.mark.parametrize(
    ("network", "options", "error", "message"),
    [
        ("missing.onnx", {"devices": "numpy"}, clpool.NetworkError, "missing.onnx"),
        (42, {}, clpool.NetworkError, "got int"),
        ("builtin:go3-0x2", {"max_bacth": 1}, clpool.Error, "max_bacth"),
    ],
)
def test_a_failure_to_start_is_raised_in_the_parent(network, options, error, message):
    with pytest.raises(error, match=message):
        clpool.start_server(network, **options)


def test_the_server_ends_with_its_parent():
    program = """if True:
        import clpool
        server = clpool.start_server("builtin:go3-0x2", devices="numpy")
        device = clpool.BlockingClient(server.address).statistics().workers[0].pid
        print(server.address, device, flush=True)
        input()
    """
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        address, device = parent.stdout.readline().decode().split()
        parent.kill()
    wait_until(lambda: not alive(int(device)))
    with pytest.raises(clpool.PoolClosed):
        clpool.BlockingClient(address)


@pytest.mark.parametrize("closes", [False, True])
def test_a_signal_handler_may_use_or_close_a_copy_that_is_connecting(server, monkeypatch, closes):
    def handler(*_):
        assert copy.statistics().connections
        assert_scaled(copy.forward(numbered(1)), numbered(1))
        if closes:
            copy.close()

    def interrupted(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return blocking.Threads(*arguments)

    with clpool.BlockingClient(server.address) as client, pickle.loads(pickle.dumps(client)) as copy:
        monkeypatch.setattr(blocking, "Threads", interrupted)
        previous = signal.signal(signal.SIGUSR1, handler)
        try:
            with pytest.raises(clpool.PoolClosed) if closes else contextlib.nullcontext():
                assert_scaled(copy.forward(numbered(2)), numbered(2))
        finally:
            signal.signal(signal.SIGUSR1, previous)
        wait_until(lambda: client.statistics().connections == 3 - closes)
