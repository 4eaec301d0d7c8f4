"""The server stays up when it runs out of descriptors or memory, loses its log, or meets a fault of its own."""

import contextlib
import errno
import fcntl
import json
import os
import resource
import signal
import subprocess
import sys
import threading

import pytest
import structlog
import trio

import clpool
from clpool.api.record import Record
from clpool.protocol import frames, payloads, transfer
from clpool.protocol.frames import Kind
from clpool.serve import logs, watch
from tests.cli.command import COMMAND
from tests.pool.helpers import assert_scaled, numbered, pids, scaled, scaler, wait_until
from tests.serve.servers import RawClient, ServerProcess, ServerThread
from tests.serve.test_commands import scaler_file

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="changes the limits of another process")


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "net.onnx").write_bytes(scaler_file(2))
    config = '[server]\nlisten = ["unix:s"]\nwatch = true\nwatch_interval = 0.02\ngreeting_timeout = 600'
    (tmp_path / "server.toml").write_text(config)
    return [tmp_path / "net.onnx", "--config", tmp_path / "server.toml", "--device", "numpy"]


@linux_only
def test_clients_cannot_take_the_descriptors_that_a_restart_and_a_swap_need(arguments):
    with ServerProcess(*arguments) as server, contextlib.ExitStack() as stack:
        pool = stack.enter_context(clpool.BlockingClient(server.address))
        (device,) = pids(pool)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
        shared = []
        with pytest.raises(clpool.PoolFull, match="limit on open files"):  # noqa: PT012
            for _ in range(128):
                client = stack.enter_context(RawClient(server.address, greet=False))
                client.greet()
                shared.append(client.share_memory())
        assert shared[0] is not None
        assert shared[-20:] == [None] * 20  # connections go on being taken after shared memory is refused
        surplus = [stack.enter_context(RawClient(server.address, greet=False)) for _ in range(200)]
        for client in surplus:  # they say nothing, and none is left waiting
            assert (frame := client.receive()) is None or frame[0] == Kind.ERROR

        os.kill(device, signal.SIGKILL)
        assert_scaled(pool.forward(numbered(1), timeout=60), numbered(1))
        arguments[0].write_bytes(scaler_file(3))
        assert server.expect("network_serving")["version"] == 2
        assert_scaled(pool.forward(numbered(1)), numbered(1), 3)
    assert all(line.startswith("{") for line in server.lines)


def test_a_failure_to_accept_is_logged_once_and_tried_again(monkeypatch, caplog):
    accept, failures = trio.SocketListener.accept, [errno.ENFILE, errno.ENOMEM]

    async def failing(listener):
        if failures:
            raise OSError(failures.pop(), "none left")
        return await accept(listener)

    monkeypatch.setattr(trio.SocketListener, "accept", failing)
    with ServerThread(scaler()) as server, clpool.BlockingClient(server.address) as pool:
        assert_scaled(pool.forward(numbered(1)), numbered(1))
    assert caplog.text.count("accept_failed") == 1


@linux_only
@pytest.mark.parametrize("log", ["reader gone", "reader stopped", "disk full", "closed"])
@pytest.mark.long
def test_a_server_without_its_log_serves_swaps_and_drains(arguments, tmp_path, log):
    redirection = {"disk full": "2>/dev/full", "closed": "2>&-"}.get(log, "")
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, "serve", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
        if log == "reader gone":
            process.stderr.close()
        address = f"unix:{tmp_path}/s"
        wait_until(lambda: process.poll() is not None or can_connect(address))
        for _ in range(100):  # each is logged, which fills the pipe
            with RawClient(address) as client:
                client.socket.sendall(frames.frame(Kind.RESULT, 1))
                assert client.error()[0] == 0
        with clpool.BlockingClient(address) as pool:
            arguments[0].write_bytes(scaler_file(3))
            wait_until(lambda: pool.forward(numbered(1)).version == 2)
        process.terminate()
        assert process.wait(60) == 0


def can_connect(address):
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), RawClient(address):
        return True


def test_lines_that_could_not_be_written_are_counted_once_the_log_works_again():
    written, blocked, unblocked = [], threading.Event(), threading.Event()

    def write(line):
        if line == "refused":
            raise OSError(errno.ENOSPC, "full")
        blocked.set()
        unblocked.wait()
        written.append(line)

    with structlog.testing.capture_logs() as events:
        writer = logs.LogWriter(write)
        writer.put("refused")
        writer.put("first")
        blocked.wait()
        for number in range(1005):
            writer.put(number)
        unblocked.set()
        wait_until(lambda: events)
    structlog.reset_defaults()
    assert written == ["first", *range(1000)]
    assert [(event["event"], event["count"]) for event in events] == [("log_lines_dropped", 6)]


@linux_only
def test_no_watched_file_ends_the_server_or_its_watch(arguments):
    file = arguments[0]
    with ServerProcess(*arguments) as server, clpool.BlockingClient(server.address) as pool:
        with open(f"/proc/{server.process.pid}/statm") as sizes:
            mapped = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (mapped + (1 << 30), resource.RLIM_INFINITY))
        claims_too_much = b"\x08\x09\x3a\xff\xff\xff\xff\x06" + bytes(200)
        for content, reason in [(claims_too_much, "truncated"), (b"", "empty"), (b"\x1f\x8b" + bytes(50), "gzip")]:
            file.with_name("next").write_bytes(content)
            file.with_name("next").replace(file)
            assert reason in server.expect("watched_file_refused")["reason"]
        file.unlink()
        os.mkfifo(file)
        assert watch.signature(str(file)) == {}
        assert pool.forward(numbered(1)).version == 1
        file.unlink()
        file.write_bytes(scaler_file(3))
        assert server.expect("network_serving")["version"] == 2
    assert all(json.loads(line) for line in server.lines)


@pytest.mark.parametrize(("fault", "message"), [(MemoryError, "no memory"), (KeyError, "failed with KeyError")])
def test_a_fault_in_the_server_reaches_only_its_caller_and_as_an_error(monkeypatch, fault, message):
    def fail(*_):
        raise fault

    with ServerThread(scaler(), allow_swap=True, max_shared_bytes=0) as server:
        with clpool.BlockingClient(server.address, reconnect=0) as pool:
            places = [(payloads, "decode_record"), (payloads, "split_inputs")]
            places += [(Record, "read"), (payloads, "encode_result")] if fault is MemoryError else []
            for owner, name in places:
                with monkeypatch.context() as patch:
                    patch.setattr(owner, name, fail)
                    with pytest.raises(clpool.RequestError, match=message):
                        pool.forward(numbered(1))
            monkeypatch.setattr(transfer, "unpack", fail)
            with pytest.raises(clpool.RequestError, match=message):
                pool.swap(scaled(3))
            assert_scaled(pool.forward(numbered(1)), numbered(1))
        wait_until(lambda: server.holdings() == {})
