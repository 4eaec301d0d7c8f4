"""Every byte that clients make the server hold counts against `max_held_bytes`, whichever way it travels."""

import contextlib
import http.client
import json
import socket
import threading
import tracemalloc

import numpy as np
import pytest
import trio.testing

import clpool
from clpool.ipc.arena import FOR_CLIENTS
from clpool.protocol import calls, frames
from clpool.protocol.frames import Kind
from clpool.serve import connection, json_tensors
from tests.pool.helpers import frozen, numbered, scaled, scaler, wait_until
from tests.serve.servers import RawClient, ServerThread, outcome

MB = 1 << 20


def fan_out():
    """A position of 16 bytes has results of 64 KiB."""
    return clpool.Builder(4, "x").dense(np.ones((1 << 14, 4))).output("y").build()


def held(server):
    return server.holdings().get("bytes", 0)


def waiting_for_room(server):
    return server.call(lambda: (now := server.server.service.memory._queue.statistics()).locked + now.tasks_waiting)


def test_half_sent_requests_count_and_all_finish_in_turn():
    x = numbered(0, 100).repeat(1024, axis=1)
    fan_in = clpool.Builder(4096, "x").reduce("sum", 0).output("y").build()
    with ServerThread(fan_in, max_held_bytes=2 * MB) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(RawClient(server.address)) for _ in range(10)]
        frame = clients[0].infer(1, x)
        for client in clients:
            client.socket.sendall(frame[:1000])
        # Three fill the server, and one has the turn.
        wait_until(lambda: (held(server), waiting_for_room(server)) == (4 * MB, 6))
        with clpool.BlockingClient(server.address) as small:
            assert small.forward(x[1])["y"] == 4096
        results = []

        def finish(client):
            client.socket.sendall(frame[1000:])
            kind, _, payload = client.receive()
            results.append(outcome(client, kind, payload, len(x)))

        threads = [threading.Thread(target=finish, args=(client,)) for client in clients]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert [np.array_equal(result["y"], x.sum(axis=1)) for result in results] == [True] * 10
        wait_until(lambda: held(server) == 0)


def test_short_requests_for_large_results_wait_and_one_that_keeps_the_turn_is_dropped(caplog):
    clock = trio.testing.MockClock(rate=1)
    with (
        ServerThread(fan_out(), clock, max_held_bytes=MB, stall_timeout=1000, batch_timeout=1e6) as server,
        contextlib.ExitStack() as stack,
    ):
        first, second, third, local = (stack.enter_context(RawClient(server.address)) for _ in range(4))
        frame = first.infer(1, numbered(0, 32))
        with frozen(server):
            for count, client in enumerate([first, second], 1):
                client.socket.sendall(frame)
                wait_until(lambda count=count: held(server) > 2 * MB * count)
            third.socket.sendall(frame)
            wait_until(lambda: waiting_for_room(server) == 1)
            if FOR_CLIENTS:
                arena = local.share_memory(4 * MB)
                local.socket.sendall(arena.place(0, numbered(0, 32)))
                wait_until(lambda: waiting_for_room(server) == 2)
            assert held(server) < 5 * MB
            server.call(lambda: clock.jump(1001))
            assert second.receive() is None
        assert [client.receive()[0] for client in (first, third)] == [Kind.RESULT] * 2
        assert not FOR_CLIENTS or (arena.outcomes(1)[0]["y"] == 4 * numbered(0, 32)[:, :1]).all()
    assert "client_stalled" in caplog.text


def test_clients_that_do_not_read_leave_half_of_the_memory_to_the_others():
    with ServerThread(fan_out(), max_held_bytes=40 * MB) as server, RawClient(server.address) as deaf:
        number = 0
        while held(server) < 20 * MB:
            deaf.socket.sendall(deaf.infer(number := number + 1, numbered(0, 16)))
            wait_until(lambda number=number: server.statistics().requests == number)
        last = number + 30
        deaf.socket.sendall(b"".join(deaf.infer(n, numbered(0, 16)) for n in range(number + 1, last + 1)))
        with clpool.BlockingClient(server.address) as other:
            other.forward(numbered(0))
            assert held(server) < 24 * MB
        assert sorted(deaf.receive()[1] for _ in range(last)) == list(range(1, last + 1))


@pytest.mark.skipif(not FOR_CLIENTS, reason="needs shared memory for clients")
def test_many_large_arenas_leave_room_for_a_small_one():
    with ServerThread(scaler(), max_shared_bytes=40 * MB) as server, contextlib.ExitStack() as stack:
        sizes = [MB] * 40 + [MB // 4]
        arenas = [stack.enter_context(RawClient(server.address)).share_memory(size) for size in sizes]
        assert [arena is not None for arena in arenas] == [True] * 39 + [False, True]


def test_a_server_that_is_half_full_refuses_what_would_expire_and_goes_on_reading():
    with (
        ServerThread(fan_out(), max_held_bytes=MB, batch_timeout=1e6) as server,
        RawClient(server.address) as client,
    ):
        (model,) = server.server.service.dispatcher.models
        with frozen(server):
            server.call(lambda: setattr(model, "target", model.target._replace(rows=1, row_seconds=1e4)))
            client.socket.sendall(b"".join(client.infer(n, numbered(0, 4), timeout=1000) for n in range(1, 4)))
            wait_until(lambda: held(server) > MB / 2)
            for number in range(4, 40):
                client.socket.sendall(client.infer(number, numbered(0, 4), timeout=1000))
                while (answer := client.error())[0] != number:
                    pass
                assert isinstance(answer[1], clpool.DeadlineExceeded)


def test_a_request_that_would_be_shed_is_refused_before_its_body_comes_and_none_of_that_is_kept():
    fan_in = clpool.Builder(1 << 14, "x").reduce("sum", 0).output("y").build()
    x = np.ones((256, 1 << 14), np.float32)
    with (
        ServerThread(fan_in, max_held_bytes=MB, batch_timeout=1e6) as server,
        RawClient(server.address) as client,
    ):
        (model,) = server.server.service.dispatcher.models
        with frozen(server):
            server.call(lambda: setattr(model, "target", model.target._replace(rows=1, row_seconds=1e4)))
            client.socket.sendall(client.infer(1, x[:4]) + client.infer(2, x[:6]))
            wait_until(lambda: server.statistics().backlog == 6)
            before, frame = held(server), memoryview(client.infer(3, x, timeout=1000))
            client.socket.sendall(frame[:1000])
            number, error = client.error()
            assert (number, type(error)) == (3, clpool.DeadlineExceeded)
            assert peak_bytes(lambda: client.socket.sendall(frame[1000:-1])) < MB
            wait_until(lambda: held(server) == before)
            client.socket.sendall(frame[-1:])
        client.socket.sendall(client.infer(4, x[:1]))
        assert sorted(client.receive()[:2] for _ in range(3)) == [(Kind.RESULT, number) for number in (1, 2, 4)]


def test_options_count_at_their_size_in_memory_and_may_not_nest():
    options = json.dumps({"key": ["ab"] * 10_000}).encode()
    with ServerThread(scaler()) as server, RawClient(server.address) as client, frozen(server):
        client.socket.sendall(client.infer(1, numbered(0, 10_000), options=options))
        wait_until(lambda: server.statistics().outstanding)
        assert held(server) > 36 * 10_000 + peak_bytes(lambda: calls.decode_options(options))
        client.socket.sendall(client.infer(2, numbered(0, 1), options=b'{"key": [[], []]}'))
        assert "cannot read the request's options" in str(client.error()[1])


def test_a_connection_may_pin_only_so_many_versions(monkeypatch):
    monkeypatch.setattr(connection, "_MAX_PINNED_VERSIONS", 2)
    with (
        ServerThread(scaler(), allow_swap=True) as server,
        clpool.BlockingClient(server.address) as pool,
        pool.pin(),
    ):
        pool.swap(scaled(3))
        with pool.pin(), pool.pin():
            pool.swap(scaled(4))
            with pytest.raises(clpool.PoolFull, match="at most 2 versions"), pool.pin():
                pass
        with pool.pin() as version:
            assert version == 3


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def post(server, body):
    """The connection, with the response unread."""
    client = http.client.HTTPConnection(server.addresses[-1].split("//")[1], timeout=60)
    client.connect()
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    client.request("POST", "/v2/models/default/infer", body)
    return contextlib.closing(client)


def body_of(rows=1, **changes):
    tensor = {"name": "x", "shape": [rows, 4], "datatype": "FP32", "data": [1] * 4 * rows, **changes}
    return json.dumps({"inputs": [tensor]}, separators=(",", ":")).encode()


@pytest.fixture(scope="module")
def web():
    with ServerThread(scaler(), http="127.0.0.1:0", max_request_bytes=MB) as server:
        with post(server, body_of()) as client:  # so that imports are not measured
            assert client.getresponse().status == 200
        yield server


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (body_of(data=["a" * 10_000] + [0] * 25_000), 400),
        (body_of(data=[[]] * 300_000), 400),
        (body_of(data=[[]] * 300_000, shape=[300_000]), 400),
        (body_of(data=[{}] * 300_000), 400),
        (body_of(shape=[300] * 250_000), 400),
        (b'{"inputs":[],"outputs":[' + b",".join([b'{"name":""}'] * 80_000) + b"]}", 400),
        (body_of(name="🙂" + "x" * 1_000_000), 400),
        (body_of(120_000), 413),
        (body_of(25_000), 200),
    ],
    ids=["string", "lists", "empty rows", "objects", "shape", "outputs", "name", "too many numbers", "valid"],
)
def test_no_json_body_costs_more_than_a_few_times_the_limit_on_a_request(web, body, status):
    def ask():
        with post(web, body) as client, client.getresponse() as response:
            assert response.status == status
            assert len(response.read()) < (MB if status == 200 else 1000)

    assert peak_bytes(ask) < 8 * MB
    wait_until(lambda: held(web) == 0)


def test_an_unread_http_response_counts_and_then_large_requests_get_429():
    with ServerThread(fan_out(), http="127.0.0.1:0", max_held_bytes=MB) as server:
        with post(server, body_of(160)) as deaf:
            response = deaf.getresponse()
            assert held(server) > int(response.headers["Content-Length"]) > 8 * MB
            with post(server, body_of(8)) as refused:
                assert refused.getresponse().status == 429
            with clpool.BlockingClient(server.address) as small:
                assert (small.forward(np.ones(4))["y"] == 4).all()
            assert response.read().count(b"4.0") == 160 << 14
        wait_until(lambda: held(server) == 0)


def test_a_half_sent_frame_is_given_back_when_its_client_leaves(web):
    with RawClient(web.address) as client:
        client.socket.sendall(frames.HEADER.pack(MB, Kind.INFER, 1))
        wait_until(lambda: held(web) == MB)
    wait_until(lambda: held(web) == 0)


@pytest.mark.parametrize("shape", [(0,), (1,), (1, 1), (3, 1, 2), (2, 0), (40_000,), (5000, 2, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["f4", "i8", "u8", "?"])
def test_json_tensors_are_read_and_written_in_pieces_without_loss(shape, dtype):
    rng = np.random.default_rng(0)
    array = (rng.uniform(0, 2**62, shape) * rng.integers(2, size=shape)).astype(dtype)
    for indent in (None, 1):
        text = json.dumps(array.tolist(), indent=indent).encode()
        assert json_tensors.count(text) == array.size
        if shape != (2, 0):  # which no network takes
            assert np.concatenate(list(json_tensors.read(text))).tolist() == array.ravel().tolist()
    assert json.loads(b"".join(json_tensors.write(array))) == array.ravel().tolist()


@pytest.mark.parametrize("text", ["1", "[1,[2]]", "[[1],2]", "[[1,2],[3]]", "[[1],[2,3]]", "[[[1]],[2]]", '["1"]'])
def test_a_ragged_json_tensor_is_refused(text):
    with pytest.raises(ValueError, match="expected"):
        json_tensors.count(text.encode())


def test_a_masked_output_is_a_number_in_json():
    written = b"".join(json_tensors.write(np.float32([-np.inf, 1])))
    assert json.loads(written) == [float(np.finfo(np.float32).min), 1]
