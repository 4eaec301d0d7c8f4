"""The shared-memory transport against clients that are wrong, stopped or gone. Each may harm only itself."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from clpool.protocol.doorbell import DECLINED, ERROR_BYTES, REQUEST

import clpool
from clpool.ipc import segments
from clpool.protocol.frames import Kind
from clpool.serve import shared
from clpool.serve.service import Service
from tests.pool.helpers import assert_scaled, frozen, numbered, scaler, stopped, wait_until
from tests.serve.servers import RawClient, ServerThread, outcome

pytestmark = pytest.mark.skipif(not segments.AVAILABLE, reason="only Linux shares memory with clients")

STEP = 4096  # room for a small request and its reply
SIZE = (1 << 16) + (1 << 20)


@pytest.fixture(scope="module")
def running():
    with ServerThread(scaler(), max_request_bytes=1 << 16) as server:
        yield server


@pytest.fixture
def server(running, caplog):
    """Whatever a test does, a bystander is still served on its first connection, and everything is given back."""
    with clpool.BlockingClient(running.address, reconnect=0) as bystander:
        yield running
        assert_scaled(bystander.forward(numbered(3, 5)), numbered(3, 5))
        assert session(bystander).generation == 0
    wait_until(lambda: running.holdings() == {})
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def client(server):
    with RawClient(server.address) as raw:
        raw.share_memory()
        yield raw


def session(pool):
    return pool._threads.bridge.pool._session


def send(client, *inputs):
    """In one write, so that the server takes them together."""
    client.segment.bell.sendall(
        b"".join(client.segment.place(STEP * n, client.infer(0, x)) for n, x in enumerate(inputs))
    )


def answers(client, count):
    """Those to `send`, in its order."""
    offsets = sorted(client.segment.notice() for _ in range(count))
    return [outcome(client, *client.segment.reply(offset)) for offset in offsets]


def test_a_python_client_sends_nothing_through_its_socket(server, monkeypatch):
    with clpool.BlockingClient(server.address) as pool:
        monkeypatch.setattr(session(pool).link.channel, "send", lambda *_, **__: pytest.fail("it used the socket"))
        for number in range(10):  # the later ones take the direct path
            assert_scaled(pool.forward(numbered(number)), numbered(number))
        futures = [pool.submit(numbered(number, 1 + number % 3)) for number in range(100)]
        for number, future in enumerate(futures):
            assert_scaled(future.result(60), numbered(number, 1 + number % 3))


@pytest.mark.parametrize(
    "notices",
    [[(1, 56)], [(SIZE, 56)], [(SIZE - ERROR_BYTES, 56)], [(0, 2**32 - 1)], [(2**32 - 64, 128)], [(0, 56), (0, 56)]],
    ids=["unaligned", "outside", "no room for a reply", "too long", "wraps round", "in use"],
)
def test_an_impossible_notice_closes_only_that_doorbell(client, notices):
    client.segment.place(0, client.infer(0, numbered(1, 1)))
    client.segment.bell.sendall(b"".join(REQUEST.pack(*notice) for notice in notices))
    assert client.segment.notice() is None
    client.socket.sendall(client.infer(2, numbered(1, 1)))
    assert client.receive()[:2] == (Kind.RESULT, 2)


def test_a_wrong_payload_fails_alone_and_the_doorbell_goes_on(client):
    segment, last = client.segment, SIZE - (1 << 14) - STEP
    bad = [
        (0, client.infer(0, numbered(1, 1))[:20], "cut short"),
        (0, bytes(16) + b"\xff" * 56, "no network has the id"),
        (0, client.infer(0, np.float32([[1] * 6])), "expected 56 bytes"),
        (0, client.infer(0, numbered(0, 4000)), "past the limit"),
        (0, client.infer(0, numbered(0, 1), options=f'{{"{"🙂" * 900}":1}}'.encode()), "unknown field"),
        (last, client.infer(0, numbered(0, 1000)), "would pass the end"),
    ]
    for offset, frame, message in bad:
        segment.bell.sendall(segment.place(offset, frame))
        assert segment.notice() == offset
        kind, payload = segment.reply(offset)
        assert message in str(outcome(client, kind, payload))
        assert 16 + len(payload) <= ERROR_BYTES
    notice = REQUEST.pack(64 * STEP, 0) + segment.place(0, client.infer(0, numbered(7, 1)))  # cancels nothing
    for byte in notice:
        segment.bell.sendall(bytes([byte]))
    assert_scaled(*answers(client, 1), numbered(7, 1))


def test_of_requests_that_arrive_together_the_highest_priority_goes_first():
    with ServerThread(scaler(), max_batch=1) as server, RawClient(server.address) as client:
        segment = client.share_memory()
        frames = [client.infer(0, numbered(n, 1), priority=int(n == 5)) for n in range(6)]
        segment.bell.sendall(b"".join(segment.place(STEP * n, frame) for n, frame in enumerate(frames)))
        assert [segment.notice() // STEP for _ in frames] == [5, 0, 1, 2, 3, 4]


def test_a_client_cannot_resize_its_memory(client):
    for size in (0, 2 * SIZE):
        with pytest.raises(PermissionError):
            os.ftruncate(client.segment.descriptor, size)


def test_scribbling_over_a_request_that_was_taken_changes_nothing(server, client):
    with frozen(server):
        send(client, *(numbered(number, 1) for number in range(8)))
        wait_until(lambda: server.statistics().outstanding == 8)
        client.segment.memory[:] = b"\xff" * SIZE
    for number, result in enumerate(answers(client, 8)):
        assert_scaled(result, numbered(number, 1))


def test_no_client_sees_anything_of_another(server, client):
    secret = np.full((300, 4), 1234.5, np.float32)
    with clpool.BlockingClient(server.address) as earlier:
        earlier.forward(secret)
    with clpool.BlockingClient(server.address) as other, RawClient(server.address) as later:
        assert later.share_memory().memory[:] == bytes(SIZE)
        with frozen(server):  # so that they share batches
            futures = [other.submit(secret[:1]) for _ in range(20)]
            send(client, *[numbered(1, 1)] * 20)
            wait_until(lambda: (now := server.statistics()).outstanding + now.backlog == 40)
            later.segment.bell.sendall(b"".join(REQUEST.pack(offset, 0) for offset in range(0, 1 << 16, 64)))
            send(later, numbered(2, 1))
        for future in futures:  # nor could `later` cancel them
            assert_scaled(future.result(60), secret[:1])
        for result in answers(client, 20):
            assert_scaled(result, numbered(1, 1))
        assert_scaled(*answers(later, 1), numbered(2, 1))
        for memory in (client.segment.memory, later.segment.memory):
            assert [memory.find(np.float32(1234.5 * factor).tobytes(), 0) for factor in (1, 2, 8)] == [-1] * 3


@pytest.mark.parametrize("transport", ["shared", "socket"])
@pytest.mark.parametrize("bad", [np.nan, 3e38], ids=["refused on arrival", "overflows on the device"])
def test_one_bad_request_in_a_merged_group_fails_alone(server, client, monkeypatch, transport, bad):
    merged, start = [], Service.start
    monkeypatch.setattr(Service, "start", lambda *given: (merged.append(given[1].callers), start(*given)))
    inputs = [numbered(number, 1) for number in range(6)]
    inputs[2] = np.full((1, 4), bad, np.float32)
    before = server.statistics()
    if transport == "shared":
        send(client, *inputs)
        results = answers(client, 6)
    else:
        client.socket.sendall(b"".join(client.infer(number, x) for number, x in enumerate(inputs, 1)))
        replies = sorted((client.receive() for _ in inputs), key=lambda frame: frame[1])
        results = [outcome(client, kind, payload) for kind, _, payload in replies]
    assert isinstance(results.pop(2), clpool.Error)
    for result, x in zip(results, inputs[:2] + inputs[3:], strict=True):
        assert_scaled(result, x)
    assert np.isnan(bad) or max(merged) > 1
    after = server.statistics()
    assert (after.requests - before.requests, after.failed - before.failed) == (5, 0 if np.isnan(bad) else 1)


def test_a_cancelled_member_is_answered_at_once_and_counts_until_its_group_ends(server, client):
    with frozen(server):
        send(client, *(numbered(number, 1) for number in range(3)))
        wait_until(lambda: server.statistics().outstanding == 3)
        held = server.holdings()["bytes"]
        client.segment.bell.sendall(REQUEST.pack(STEP, 0))
        assert "cancelled" in str(*answers(client, 1))
        assert server.holdings()["bytes"] == held
    for result, number in zip(answers(client, 2), (0, 2), strict=True):
        assert_scaled(result, numbered(number, 1))


def test_a_client_that_never_reads_its_doorbell_loses_it(client, monkeypatch):
    monkeypatch.setattr(shared, "_MAX_UNSENT_BYTES", 4096)
    client.segment.bell.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14)
    notices = b"".join(REQUEST.pack(offset, 1) for offset in range(0, 1 << 16, 64))
    with pytest.raises(ConnectionError):  # noqa: PT012
        for _ in range(1000):
            client.segment.bell.sendall(notices)


CHILD = """
import sys, numpy as np, clpool
with clpool.BlockingClient(sys.argv[1]) as pool:
    futures = [pool.submit(np.full(4, number, np.float32)) for number in range(200)]
    assert all((future.result()["y"] == 2 * number).all() for number, future in enumerate(futures))
"""


@pytest.mark.parametrize("fate", ["killed", "stopped"])
def test_a_client_that_is_killed_or_stopped_holds_up_nobody(server, client, fate):
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as freeze:
        freeze.enter_context(frozen(server))
        child = stack.enter_context(subprocess.Popen([sys.executable, "-P", "-c", CHILD, server.address]))
        stack.callback(child.kill)
        wait_until(lambda: (now := server.statistics()).outstanding + now.backlog == 200)
        with stopped([child.pid]):
            if fate == "killed":
                child.kill()
                wait_until(lambda: server.holdings().keys() <= {"segments", "connections", "shared bytes"})
            freeze.close()
            send(client, numbered(5, 1))
            assert_scaled(*answers(client, 1), numbered(5, 1))
            wait_until(lambda: "bytes" not in server.holdings())
        assert child.wait(60) == (-signal.SIGKILL if fate == "killed" else 0)


def test_past_the_limit_on_shared_memory_a_request_is_declined_and_goes_by_the_socket():
    with ServerThread(scaler(), max_shared_bytes=3 * STEP) as server:
        with RawClient(server.address) as raw:
            segment = raw.share_memory()
            segment.bell.sendall(segment.place(4 * STEP, raw.infer(0, numbered(1, 1))))
            assert segment.notice() == 4 * STEP + DECLINED
            assert segment.reply(4 * STEP) == (0, b"")
        with clpool.BlockingClient(server.address, reconnect=0) as pool:
            for rows in [1] * 5 + [1000] * 5:  # by now on the direct path
                assert_scaled(pool.forward(numbered(rows, rows)), numbered(rows, rows))
            with frozen(server):
                futures = [pool.submit(numbered(number)) for number in range(50)]
                wait_until(lambda: (now := server.statistics()).outstanding + now.backlog == 50)
                assert 0 < len(session(pool)._by_offset) < 10 < len(session(pool)._by_number)
                assert server.holdings()["shared bytes"] <= 3 * STEP
            for number, future in enumerate(futures):
                assert_scaled(future.result(60), numbered(number))
        wait_until(lambda: server.holdings() == {})


def test_a_drain_answers_what_came_through_shared_memory_and_refuses_the_rest():
    with ServerThread(scaler()) as server, RawClient(server.address) as client:
        segment = client.share_memory()
        with frozen(server):
            send(client, numbered(1, 1))
            wait_until(lambda: server.statistics().outstanding)
            server.drain()
            wait_until(lambda: not server.server.service.ready)
            segment.bell.sendall(segment.place(STEP, client.infer(0, numbered(2, 1))))
            assert isinstance(*answers(client, 1), clpool.PoolClosed)
        assert_scaled(*answers(client, 1), numbered(1, 1))
        assert client.error()[0] == 0
        client.socket.close()
        server.join()
