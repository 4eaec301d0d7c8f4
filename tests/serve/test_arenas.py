"""Arenas against clients that are wrong, stopped or gone. Each may harm only itself."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import clpool
from clpool.ipc.arena import FOR_CLIENTS
from clpool.protocol import frames, payloads
from clpool.protocol.frames import Kind
from tests.pool.helpers import assert_scaled, frozen, numbered, scaler, stopped, wait_until
from tests.serve.servers import RawClient, ServerThread, outcome

pytestmark = pytest.mark.skipif(not FOR_CLIENTS, reason="this system shares no memory with clients")

STEP = 4096  # room for a small request's region
SIZE = 1 << 20


@pytest.fixture(scope="module")
def running():
    with ServerThread(scaler(), max_request_bytes=1 << 16) as server:
        yield server


@pytest.fixture
def server(running, caplog):
    """Whatever a test does, a bystander is still served on its first connection, and everything is given back."""
    with clpool.BlockingClient(running.address, reconnect=0) as bystander, bystander.pin() as version:
        yield running
        assert_scaled(bystander.forward(numbered(3, 5), version=version), numbered(3, 5))  # a pin ends with it
    wait_until(lambda: running.holdings() == {})
    assert running.statistics().workers[0].restarts == 0
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def client(server):
    with RawClient(server.address) as raw:
        yield raw


@pytest.fixture
def arena(client):
    return client.share_memory(SIZE)


def send(arena, *inputs):
    """In one write, so that the server takes them together."""
    arena.client.socket.sendall(b"".join(arena.place(STEP * n, x) for n, x in enumerate(inputs)))


def answers(arena, count):
    """Those to `send`, in its order."""
    return [answer for _, answer in sorted(arena.outcomes(count).items())]


def taken(server):
    return (now := server.statistics()).outstanding + now.backlog


def shared_frame(address, record):
    return frames.frame(Kind.INFER_SHARED, address, record)


def test_a_region_is_laid_out_as_documented(client, arena):
    x = numbered(1, 5)
    client.socket.sendall(arena.place(64, x))
    assert client.receive() == (Kind.DONE, 0, np.uint32([1, 1]).tobytes() + np.uint64(arena.base + 64).tobytes())
    region = np.frombuffer(arena.memory[64:STEP], np.float32)
    np.testing.assert_equal([region[:20], region[32:52], region[64:69]], [x.ravel(), 2 * x.ravel(), 8 * x[:, 0]])
    assert not region[69:].any()


@pytest.mark.parametrize(
    "offsets",
    [[1], [0, 32], [1 << 32], [-64], [0, 0]],
    ids=["unaligned", "a later one unaligned", "the next arena", "the previous arena", "in use"],
)
def test_an_impossible_address_ends_only_that_connection(client, arena, offsets):
    client.socket.sendall(b"".join(shared_frame(arena.base + offset, client.encoded(1)) for offset in offsets))
    while (frame := client.receive())[:2] != (Kind.ERROR, 0):
        assert frame[0] in (Kind.ERROR, Kind.DONE)
    assert "expected an address" in str(frames.decode_error(frame[2]))


def test_another_clients_arena_cannot_be_used_or_unmapped(server, client, arena):
    with RawClient(server.address) as other:
        other.share_memory()
        other.socket.sendall(frames.frame(Kind.UNMAP, arena.base) + shared_frame(arena.base, other.encoded(1)))
        assert "expected an address" in str(other.error()[1])
    send(arena, numbered(1, 1))
    assert_scaled(*answers(arena, 1), numbered(1, 1))


@pytest.mark.parametrize("frame", [payloads.encode_map(SIZE), frames.frame(Kind.UNMAP, 1 << 32)], ids=["MAP", "UNMAP"])
def test_arenas_must_be_negotiated(client, frame):
    client.socket.sendall(frame)
    number, error = client.error()
    assert (number, "expected a frame of kind" in str(error)) == (0, True)


def test_a_wrong_record_fails_alone_and_the_connection_goes_on(client, arena):
    bad = [
        (0, client.encoded(1)[:20], "cut short"),
        (0, client.encoded(1) + bytes(8), "bytes after its record"),
        (0, b"\xff" * 40, "no network has the id"),
        (0, client.encoded(4000), "past the limit"),
        (0, client.encoded(2**32 - 1), "past the limit"),
        (0, client.encoded(1, options=f'{{"{"🙂" * 900}":1}}'.encode()), "unknown field"),
        (SIZE - STEP, client.encoded(1000), "would pass the end"),
        (SIZE, client.encoded(1), "would pass the end"),
        (2**32 - 64, client.encoded(1), "would pass the end"),
    ]
    for offset, record, message in bad:
        client.socket.sendall(shared_frame(arena.base + offset, record))
        assert message in str(arena.outcomes(1)[offset])
    for byte in frames.frame(Kind.CANCEL, arena.base + STEP) + arena.place(0, numbered(7, 1)):  # it cancels nothing
        client.socket.sendall(bytes([byte]))
    assert_scaled(*answers(arena, 1), numbered(7, 1))


def test_of_requests_that_arrive_together_the_highest_priority_goes_first():
    with ServerThread(scaler(), max_batch=1) as server, RawClient(server.address) as client:
        arena = client.share_memory()
        client.socket.sendall(b"".join(arena.place(STEP * n, numbered(n, 1), priority=int(n == 5)) for n in range(6)))
        assert [offset // STEP for offset in arena.outcomes(6)] == [5, 0, 1, 2, 3, 4]


def test_a_client_cannot_resize_its_memory(arena):
    for size in (0, 2 * SIZE):
        with pytest.raises(PermissionError):
            os.ftruncate(arena.descriptor, size)


def test_scribbling_over_requests_that_were_taken_spoils_only_those(server, arena):
    with clpool.BlockingClient(server.address) as other:
        with frozen(server):
            send(arena, *(numbered(number, 1) for number in range(8)))
            futures = [other.submit(numbered(number)) for number in range(8)]
            wait_until(lambda: taken(server) == 16)
            arena.memory[: 4 * STEP] = b"\xff" * 4 * STEP
        for number, future in enumerate(futures):
            assert_scaled(future.result(60), numbered(number))
    results = answers(arena, 8)
    assert ["expected finite values" in str(error) for error in results[:4]] == [True] * 4
    for number in range(4, 8):
        assert_scaled(results[number], numbered(number, 1))


def test_rewriting_a_request_cannot_poison_the_cache():
    with ServerThread(scaler(), cache_bytes=1 << 20) as server, RawClient(server.address) as client:
        arena = client.share_memory()
        with frozen(server):
            send(arena, numbered(1, 1))
            wait_until(lambda: taken(server))
            arena.place(0, numbered(2, 1))
        answers(arena, 1)
        arena.memory[:STEP] = bytes(STEP)
        with clpool.BlockingClient(server.address) as other:
            for number in (1, 2):
                assert_scaled(other.forward(numbered(number, 1)), numbered(number, 1))
        assert server.statistics().rows == 2  # the cache answered one


@pytest.mark.parametrize("fate", ["cancels", "times out", "leaves"])
def test_a_request_that_waits_in_the_cache_for_anothers_outlives_it(fate):
    with ServerThread(scaler(), cache_bytes=1 << 20) as server, RawClient(server.address) as second:
        with frozen(server), RawClient(server.address) as first:
            leading, following = first.share_memory(), second.share_memory()
            first.socket.sendall(leading.place(0, numbered(1, 2), timeout=0.2 * (fate == "times out")))
            wait_until(lambda: taken(server) or server.statistics().failed)
            send(following, numbered(1, 2))
            second.socket.sendall(frames.encode_call(2, b'{"call": "pin"}'))  # its reply comes after the look-up
            assert second.receive()[0] == Kind.REPLY
            if fate == "cancels":
                first.socket.sendall(frames.frame(Kind.CANCEL, leading.base))
            elif fate == "leaves":
                first.socket.close()
            wait_until(lambda: server.statistics().failed)
        assert_scaled(*answers(following, 1), numbered(1, 2))


def test_no_client_sees_anything_of_another(server, client, arena):
    secret = np.full((300, 4), 1234.5, np.float32)
    with RawClient(server.address) as earlier:
        send(used := earlier.share_memory(SIZE), secret)
        answers(used, 1)
    with clpool.BlockingClient(server.address) as other, RawClient(server.address) as later:
        fresh = later.share_memory(SIZE)
        assert fresh.memory[:] == bytes(SIZE)
        with frozen(server):  # so that they share batches
            futures = [other.submit(secret[:1]) for _ in range(20)]
            send(arena, *[numbered(1, 1)] * 20)
            wait_until(lambda: taken(server) == 40)
            ids = [*range(arena.base, arena.base + 20 * STEP, STEP), *range(1 << 63, (1 << 63) + 1000)]
            later.socket.sendall(b"".join(frames.frame(Kind.CANCEL, number) for number in ids))
            send(fresh, numbered(2, 1))
            wait_until(lambda: taken(server) == 41)  # nor could `later` cancel them
        for future in futures:
            assert_scaled(future.result(60), secret[:1])
        for result in answers(arena, 20):
            assert_scaled(result, numbered(1, 1))
        assert_scaled(*answers(fresh, 1), numbered(2, 1))
        for memory in (arena.memory[:], fresh.memory[:]):  # in early Python 3.11, mmap.find reads past the end
            assert [memory.find(np.float32(1234.5 * factor).tobytes(), 0) for factor in (1, 2, 8)] == [-1] * 3


@pytest.mark.parametrize("transport", ["shared", "socket"])
@pytest.mark.parametrize("bad", [np.nan, 3e38], ids=["is no number", "overflows on the device"])
def test_one_bad_request_among_those_that_arrive_together_fails_alone(server, client, arena, transport, bad):
    inputs = [numbered(number, 1) for number in range(6)]
    inputs[2] = np.full((1, 4), bad, np.float32)
    before = server.statistics()
    if transport == "shared":
        send(arena, *inputs)
        results = answers(arena, 6)
    else:
        client.socket.sendall(b"".join(client.infer(number, x) for number, x in enumerate(inputs, 1)))
        replies = sorted((client.receive() for _ in inputs), key=lambda frame: frame[1])
        results = [outcome(client, kind, payload) for kind, _, payload in replies]
    assert isinstance(results.pop(2), clpool.RequestError)
    for result, x in zip(results, inputs[:2] + inputs[3:], strict=True):
        assert_scaled(result, x)
    after, refused_on_arrival = server.statistics(), transport == "socket" and np.isnan(bad)
    assert (after.requests - before.requests, after.failed - before.failed) == (5, 0 if refused_on_arrival else 1)


def test_a_cancelled_request_is_answered_at_once_and_its_region_counts_until_no_device_has_it(server, client, arena):
    with frozen(server):
        send(arena, *(numbered(number, 1) for number in range(3)))
        wait_until(lambda: server.statistics().outstanding == 3)
        held = server.holdings()["bytes"]
        client.socket.sendall(frames.frame(Kind.CANCEL, arena.base + STEP) * 2)
        address, error = client.error()
        assert (address, "cancelled" in str(error)) == (arena.base + STEP, True)
        wait_until(lambda: server.holdings()["bytes"] == held)
    results = answers(arena, 3)  # a second ERROR would take the place of a result
    assert not isinstance(results[1], clpool.Error)
    for number in (0, 2):
        assert_scaled(results[number], numbered(number, 1))


def test_a_client_may_leave_while_a_device_has_a_request_that_it_cancelled(server):
    with frozen(server):
        with RawClient(server.address) as client:
            send(arena := client.share_memory(), numbered(1, 1))
            wait_until(lambda: server.statistics().outstanding)
            server.call(lambda: server.server.service.dispatcher.dispatch(more_coming=False))
            client.socket.sendall(frames.frame(Kind.CANCEL, arena.base))
            client.error()
        wait_until(lambda: server.statistics().connections == 1)


def test_an_arena_that_is_unmapped_lasts_until_its_requests_have_ended(server, client, arena):
    with frozen(server):
        client.socket.sendall(arena.place(0, numbered(1, 2)) + frames.frame(Kind.UNMAP, arena.base))
        wait_until(lambda: taken(server) == 2)
        assert server.holdings()["shared bytes"] == SIZE
    assert_scaled(*answers(arena, 1), numbered(1, 2))
    wait_until(lambda: "shared bytes" not in server.holdings())
    send(arena, numbered(1, 1))
    assert "expected an address" in str(client.error()[1])


def test_a_client_gets_only_so_many_arenas_and_none_of_an_absurd_size(client):
    assert [client.share_memory(size) for size in (0, 1 << 24, 2**32 - 1)] == [None] * 3
    assert [client.share_memory(STEP) is not None for _ in range(17)] == [True] * 16 + [False]


def test_a_client_that_never_reads_is_not_read_from_and_then_disconnected(caplog):
    with ServerThread(scaler(), max_request_bytes=1 << 16, stall_timeout=0.5, max_outstanding=64) as server:
        with RawClient(server.address) as client:
            base = client.share_memory().base
            refused = b"".join(shared_frame(base + offset, b"") for offset in range(0, 1 << 16, 64))
            with pytest.raises(ConnectionError):  # noqa: PT012
                for _ in range(1000):
                    client.socket.sendall(refused)
                    assert server.holdings().get("bytes", 0) < 1 << 20
        wait_until(lambda: server.holdings() == {})
    assert "client_stalled" in caplog.text


CHILD = """
import sys, numpy as np, clpool.api.allocator
clpool.api.allocator.REVIEW_SECONDS = 1000
with clpool.BlockingClient(sys.argv[1]) as pool:
    pool.forward(np.zeros((200, 4), np.float32))
    print(flush=True)
    sys.stdin.readline()
    futures = [pool.submit(np.full(4, number, np.float32)) for number in range(200)]
    assert all((future.result()["y"] == 2 * number).all() for number, future in enumerate(futures))
"""


@pytest.mark.parametrize("fate", ["killed", "stopped"])
def test_a_client_that_is_killed_or_stopped_holds_up_nobody(server, arena, fate):
    command, pipe = [sys.executable, "-P", "-c", CHILD, server.address], subprocess.PIPE
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as freeze:
        child = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
        stack.callback(child.kill)
        child.stdout.readline()
        freeze.enter_context(frozen(server))
        child.stdin.close()
        wait_until(lambda: taken(server) == 200)
        assert "regions" not in server.holdings()  # they are all in its arena
        with stopped([child.pid]):
            if fate == "killed":
                child.kill()
                wait_until(lambda: server.holdings().keys() <= {"connections", "shared bytes", "users"})
            freeze.close()
            send(arena, numbered(5, 1))
            assert_scaled(*answers(arena, 1), numbered(5, 1))
            wait_until(lambda: "bytes" not in server.holdings())
        assert child.wait(60) == (-signal.SIGKILL if fate == "killed" else 0)


def test_a_drain_answers_what_came_through_shared_memory_and_refuses_the_rest():
    with ServerThread(scaler()) as server, RawClient(server.address) as client:
        arena = client.share_memory()
        with frozen(server):
            send(arena, numbered(1, 1))
            wait_until(lambda: server.statistics().outstanding)
            server.drain()
            wait_until(lambda: not server.server.service.ready)
            client.socket.sendall(arena.place(STEP, numbered(2, 1)))
            assert isinstance(*answers(arena, 1), clpool.PoolClosed)
        assert_scaled(*answers(arena, 1), numbered(1, 1))
        assert client.error()[0] == 0
        client.socket.close()
        server.join()
