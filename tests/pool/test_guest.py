"""Nothing ordinary that the host program does may hang a future, end a pool or a client, or kill the host."""

import asyncio
import concurrent.futures
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import structlog

import clpool
from tests.pool.helpers import assert_scaled, numbered, scaled, scaler, wait_until
from tests.serve.test_commands import scaler_file

PRELUDE = """
import contextlib, os, resource, signal, socket, ssl, sys
import numpy as np, clpool
from tests.pool.helpers import assert_scaled, frozen, numbered, pids, scaled, scaler, wait_until
os.chdir(sys.argv[1])

@contextlib.contextmanager
def pool_and_client(network, **options):
    with (
        clpool.start_server(network, devices="numpy", **options) as server,
        clpool.BlockingPool(network, devices="numpy", **options) as pool,
        clpool.BlockingClient(server.address) as client,
    ):
        yield server, (pool, client)
"""


@pytest.fixture
def host(tmp_path):
    """Runs a program in a process of its own."""
    if sys.platform != "linux":
        pytest.skip("the hosts use Linux's calls")

    def run(program):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), tmp_path]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_a_callback_may_wait_for_a_future(open_blocking):
    answer = concurrent.futures.Future()
    with open_blocking(scaler()) as pool:
        pool.submit(numbered(1), lambda _: answer.set_result(pool.submit(numbered(2)).result(60)))
        assert_scaled(answer.result(60), numbered(2))


@pytest.mark.parametrize("with_callbacks", [True, False])
def test_the_pool_does_not_run_far_ahead_of_a_callback_that_blocks(open_blocking, with_callbacks):
    blocked, gate, called = threading.Event(), threading.Event(), []
    with open_blocking(scaler(), max_outstanding=8) as pool:
        try:
            pool.submit(numbered(0), lambda _: (blocked.set(), gate.wait()))
            blocked.wait()
            futures = [pool.submit(numbered(0, 8), called.append if with_callbacks else None) for _ in range(2)]
            assert not concurrent.futures.wait(futures, 60).not_done
            wait_until(lambda: not pool.can_issue())
            with pytest.raises(clpool.PoolFull, match="slow callback"):
                pool.submit_nowait(numbered(0), called.append)
            with pytest.raises(clpool.DeadlineExceeded, match="slow callback"):
                pool.submit(numbered(0), called.append, timeout=0.01)
            assert_scaled(pool.forward(numbered(3)), numbered(3))
        finally:
            gate.set()
        pool.join()
        assert (called, pool.can_issue()) == (futures if with_callbacks else [], True)


def test_closing_ends_a_submit_that_waits_for_a_callback(open_blocking):
    gate = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(2) as threads, open_blocking(scaler(), max_outstanding=8) as pool:
        try:
            for _ in range(3):
                pool.submit(numbered(0, 8), lambda _: gate.wait()).result(60)
            wait_until(lambda: not pool.can_issue())
            waiting = threads.submit(pool.submit, numbered(0))
            threads.submit(pool.close)
            assert isinstance(waiting.exception(60), clpool.PoolClosed)
        finally:
            gate.set()


BASE_EXCEPTIONS = [asyncio.CancelledError, SystemExit, GeneratorExit]


def raising(kind):
    def callback(_):
        raise kind

    return callback


def raising_later(kind):
    async def callback(_):
        raise kind

    return callback


async def test_a_base_exception_in_a_trio_callback_is_only_logged(open_pool, caplog):
    async with open_pool(scaler()) as pool:
        for kind in BASE_EXCEPTIONS:
            await pool.submit(numbered(1), raising(kind))
            await pool.submit(numbered(1), raising_later(kind))
        await pool.join()
        assert_scaled(await pool.forward(numbered(2)), numbered(2))
    assert caplog.text.count("event='callback_failed'") == 6


def test_a_base_exception_in_a_threads_callback_is_only_logged(open_blocking, caplog):
    with open_blocking(scaler()) as pool:
        for kind in [*BASE_EXCEPTIONS, KeyboardInterrupt]:
            pool.submit(numbered(1), raising(kind))
        pool.join()
        assert_scaled(pool.submit(numbered(2)).result(60), numbered(2))
    assert caplog.text.count("event='callback_failed'") == 4


def test_a_log_of_the_hosts_that_cannot_be_written_costs_nothing_else(open_blocking, tmp_path):
    with (tmp_path / "log").open("w") as closed:
        structlog.configure(logger_factory=structlog.PrintLoggerFactory(closed))
    try:
        with open_blocking(scaler()) as pool:
            pool.submit(numbered(1), raising(ValueError))
            pool.swap(scaled(3))
            called = threading.Event()
            pool.submit(numbered(1), lambda _: called.set())
            assert called.wait(60)
            assert_scaled(pool.forward(numbered(2)), numbered(2), 3)
    finally:
        structlog.reset_defaults()


def test_a_future_that_is_pending_at_a_fork_ends_in_both_processes(host):
    host("""
        with pool_and_client(scaler()) as (_, pools):
            for pool in pools:
                with frozen(pool):
                    future = pool.submit(numbered(1))
                    if not (child := os.fork()):
                        os._exit(not isinstance(future.exception(60), clpool.PoolClosed))
                    assert os.waitpid(child, 0)[1] == 0
                assert_scaled(future.result(60), numbered(1))
    """)


def test_a_request_whose_result_cannot_be_allocated_fails_alone(host):
    host("""
        wide = clpool.Builder(4, "x").dense(np.ones((1 << 14, 4))).output("y").build()
        with pool_and_client(wide) as (_, pools), clpool.BlockingPool(wide, devices="numpy", cache_bytes=999) as cached:
            for pool in (*pools, cached):
                pool.forward(np.ones(4))
            mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + (200 << 20), resource.RLIM_INFINITY))
            for pool in (*pools, cached):
                try:
                    sys.exit(repr(pool.forward(np.ones((1 << 14, 4), np.uint8))))  # 1 GiB of results
                except clpool.RequestError as error:
                    assert "no memory" in str(error)
                assert (pool.forward(np.ones(4))["y"] == 4).all()
    """)


def test_a_default_socket_timeout_changes_nothing(host):
    host("""
        socket.setdefaulttimeout(1e-6)
        with pool_and_client(scaler()) as (_, pools):
            for pool in pools:
                for number in range(6):
                    assert_scaled(pool.forward(numbered(number)), numbered(number))
                pool.swap(scaled(3))
                assert_scaled(pool.forward(numbered(0, 5000)), numbered(0, 5000), 3)
                assert pool.statistics().workers[0].restarts == 0
    """)


def test_a_dead_server_sends_its_clients_no_sigpipe(host):
    host("""
        import trio, trustme
        from tests.serve.servers import ServerProcess
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        authority, tls = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(tls)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
        listen = [f"--listen={address}" for address in ("unix:s", "tcp://127.0.0.1:0", "tls://127.0.0.1:0")]
        with ServerProcess("builtin:go3-1x4", "-d", "numpy", "--tls-certificate", "server.pem", *listen) as server:
            async def main():
                async with contextlib.AsyncExitStack() as stack:
                    clients = [
                        await stack.enter_async_context(clpool.connect(address, reconnect=0, tls=context))
                        for address, context in zip(server.addresses, [None, None, tls])
                    ]
                    server.process.kill(), server.process.wait()  # with no turn of the loop to notice it in
                    for client in clients:
                        link = client._session.link.channel
                        for _ in range(3):  # TCP takes the first write
                            link.send(bytes(1 << 16), alone=True)
                    tickets = [client.submit_nowait(np.ones((8, 18, 3, 3))) for client in clients]
                    for client, ticket in zip(clients, tickets):
                        await client.join()
                        with contextlib.suppress(clpool.PoolClosed):
                            sys.exit(repr(await ticket.result()))
            trio.run(main)
    """)


def test_a_client_finds_its_server_again_after_a_change_of_directory(host, tmp_path):
    (tmp_path / "net.onnx").write_bytes(scaler_file(2))
    host("""
        import pickle
        from tests.serve.servers import ServerProcess
        with ServerProcess("net.onnx", "-d", "numpy", "--listen", "unix:s"), clpool.BlockingClient("unix:s") as client:
            os.mkdir("elsewhere"), os.chdir("elsewhere")
            assert client.statistics().connections == 2
            with pickle.loads(pickle.dumps(client)) as copy:
                assert_scaled(copy.forward(numbered(1)), numbered(1))
            os.rmdir("../elsewhere")
            assert client.statistics().requests == 1
    """)


def test_short_of_descriptors_every_call_works_or_raises_an_error_and_nothing_is_lost(host):
    host("""
        @contextlib.contextmanager
        def only(free):
            taken = []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.open("/", os.O_RDONLY))
            for _ in range(free):
                os.close(taken.pop())
            try:
                yield
            finally:
                for descriptor in taken:
                    os.close(descriptor)

        def connect():
            with clpool.BlockingClient(server.address) as other:
                assert_scaled(other.forward(numbered(1)), numbered(1))

        with pool_and_client(scaler()) as (server, (pool, client)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
            opening = [
                lambda: clpool.BlockingPool(scaler(), devices="numpy", max_failures=1).close(),
                lambda: clpool.BlockingPool(scaler(), max_failures=1).close(),
                lambda: clpool.start_server(scaler(), devices="numpy").close(),
            ]
            calls = [connect, client.statistics, lambda: client.swap(scaled(2)), lambda: pool.swap(scaled(2))]
            for free in range(10):
                for call in calls + opening * (free < 5):
                    with only(free):
                        with contextlib.suppress(clpool.Error):
                            call()
                    for each in (pool, client):
                        assert_scaled(each.forward(numbered(1), timeout=60), numbered(1))
            assert pool.statistics().workers[0].restarts == 0
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 128))
            os.kill(pids(pool)[0], signal.SIGKILL)
            assert isinstance(pool.submit(numbered(2)).exception(60), clpool.DeviceError)
            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
            wait_until(lambda: pool.statistics().workers[0].state == "ready")
            assert_scaled(pool.forward(numbered(2)), numbered(2))
    """)
