"""The server against clients that are wrong, slow, greedy or gone."""

import contextlib
import select
import socket
import stat
from pathlib import Path

import numpy as np
import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

import clpool
from clpool.protocol import frames
from clpool.protocol.frames import Kind
from clpool.serve.listeners import open_listeners
from clpool.serve.settings import server_settings
from clpool.transport import addresses
from tests.pool.helpers import assert_scaled, frozen, numbered, scaled, scaler, until, wait_until
from tests.serve.servers import RawClient, ServerThread


@pytest.fixture(scope="module")
def server():
    with ServerThread(scaler(), max_request_bytes=1 << 16, greeting_timeout=0.5) as running:
        yield running


def assert_serving(server):
    with clpool.BlockingClient(server.address) as pool:
        assert_scaled(pool.forward(numbered(3)), numbered(3))


@pytest.mark.parametrize(
    ("first_words", "message"),
    [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "expected a frame of kind 1"),
        (frames.frame(Kind.HELLO, 0, b"NOPE\1\0\0\0"), "not a clpool client"),
        (frames.frame(Kind.HELLO, 0, b"CLPL\0\0\0\0"), "speaks version 1"),
        (frames.HEADER.pack(1 << 30, Kind.HELLO, 0), "past the limit of 1,032"),
        (frames.encode_hello(b"")[:-1], "no HELLO came within 0.5 s"),
    ],
)
def test_a_bad_greeting_is_told_why(server, first_words, message):
    with RawClient(server.address, greet=False) as client:
        client.socket.sendall(first_words)
        number, error = client.error()
        assert (number, type(error)) == (0, clpool.RequestError)
        assert message in str(error)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (frames.HEADER.pack((1 << 32) - 1, Kind.INFER, 1), "past the limit"),
        (frames.HEADER.pack(1 << 20, Kind.CALL, 1), "past the limit"),
        (frames.frame(Kind.RESULT, 1), "expected a frame of kind"),
        (frames.frame(Kind.INFER, 0), "neither 0 nor in use"),
    ],
)
def test_a_broken_rule_ends_that_connection_alone(server, frame, message):
    with RawClient(server.address) as client:
        client.socket.sendall(frame)
        number, error = client.error()
        assert number == 0
        assert message in str(error)
    assert_serving(server)


def test_a_bad_request_fails_alone_and_the_connection_goes_on(server):
    with RawClient(server.address) as client:
        bad = {
            "finite": client.infer(1, np.float32([[np.nan] * 4])),
            "expected 56 bytes": client.infer(1, np.float32([[1] * 6])),
            "past the limit of 65,536": client.infer(1, numbered(0, 4000)),
            "cannot read the request's options": client.infer(1, numbered(0, 1), options=b"[" * 9999),
            "timeout of 0 or more": client.infer(1, numbered(0, 1), timeout=float("nan")),
            "--allow-swap": frames.encode_call(1, b'{"call": "swap"}', [b"data"]),
            "unknown field `folder`": frames.encode_call(1, b'{"call": "swap", "folder": "a.onnx"}'),
            "no pin": frames.encode_call(1, b'{"call": "unpin", "network": "default", "version": 1}'),
        }
        for message, frame in bad.items():
            client.socket.sendall(frame)
            number, error = client.error()
            assert number == 1
            assert message in str(error)
        client.socket.sendall(frames.frame(Kind.CANCEL, 99) + client.infer(1, numbered(0, 1)))
        assert client.receive()[:2] == (Kind.RESULT, 1)


def test_every_altered_request_gets_exactly_one_reply(server, caplog):
    with RawClient(server.address) as client:
        frame = client.infer(5, numbered(1, 2), options=b'{"key":[1,{"hex":"00"}],"seed":1,"symmetry":null}')

        @settings(max_examples=200, derandomize=True, database=None, deadline=None)
        @given(st.dictionaries(st.integers(frames.HEADER.size + 4, len(frame) - 1), st.integers(0, 255), max_size=3))
        def send(changes):
            client.socket.sendall(bytes(changes.get(at, byte) for at, byte in enumerate(frame)))
            assert client.receive()[1] == 5

        send()
        client.socket.sendall(client.infer(6, numbered(1, 2)))
        assert client.receive()[:2] == (Kind.RESULT, 6)
    assert "failed" not in caplog.text


def test_cancellations_and_deadlines_are_answered_out_of_order(server):
    with RawClient(server.address) as client:
        with frozen(server):
            client.socket.sendall(b"".join(client.infer(n, numbered(n, 1), timeout=0.05 * (n == 2)) for n in (1, 2, 3)))
            client.socket.sendall(frames.frame(Kind.CANCEL, 3))
            errors = {number: type(error) for number, error in (client.error(), client.error())}
            assert errors == {3: clpool.RequestError, 2: clpool.DeadlineExceeded}
        assert client.receive()[:2] == (Kind.RESULT, 1)


def test_a_swap_larger_than_the_window_holds_up_neither_requests_nor_its_cancellation():
    wide = clpool.Builder(4, "x").dense(np.ones((1 << 14, 4)), name="w").reduce("sum", 0).output("y").build()
    swap = b'{"call": "swap", "weights": {"w.weight": [16384, 4]}}'
    with (
        ServerThread(wide, allow_swap=True, max_outstanding=4, max_request_bytes=1000) as server,
        RawClient(server.address) as client,
    ):
        with frozen(server):
            client.socket.sendall(frames.encode_call(1, swap, [bytes(1 << 18)]))
            client.socket.sendall(client.infer(2, numbered(1, 1)) + frames.frame(Kind.CANCEL, 1))
            assert client.error()[0] == 1
        assert client.receive()[:2] == (Kind.RESULT, 2)
        assert server.statistics().versions == {"default": 1}


def fill(client):
    """Sends requests, and reads nothing, until the server takes no more. Returns how many went."""
    client.socket.settimeout(1)
    sent = 0
    with contextlib.suppress(TimeoutError):
        while sent < 10_000:
            client.socket.sendall(client.infer(sent + 1, numbered(0, 500)))
            sent += 1
    client.socket.settimeout(60)
    return sent


def test_a_client_that_never_reads_costs_bounded_memory_and_loses_nothing(server):
    with RawClient(server.address) as client:
        sent = fill(client)
        assert sent < 1000
        assert server.server.service.memory.held < 3 << 20
        assert_serving(server)
        assert sorted(client.receive()[1] for _ in range(sent)) == list(range(1, sent + 1))
    wait_until(lambda: server.server.service.memory.held == 0)


def test_past_the_total_limit_each_connection_goes_one_request_at_a_time():
    with ServerThread(scaler(), max_held_bytes=1000) as server, RawClient(server.address) as greedy:
        assert fill(greedy) < 200
        assert_serving(server)


def test_a_client_that_stalls_is_dropped_and_an_idle_one_is_not():
    def others_are_dropped():
        server.call(lambda: clock.jump(61))
        return server.statistics().connections == 1

    clock = trio.testing.MockClock(rate=1)
    with ServerThread(scaler(), clock, stall_timeout=60, batch_timeout=1e9) as server, contextlib.ExitStack() as stack:
        idle, halfway, deaf = (stack.enter_context(RawClient(server.address)) for _ in range(3))
        halfway.socket.sendall(halfway.infer(1, numbered(0, 1))[:-1])
        deaf.socket.sendall(deaf.infer(1, numbered(0, 400_000)))
        wait_until(lambda: server.statistics().rows == 400_000)
        wait_until(others_are_dropped)
        assert (halfway.receive(), deaf.receive(), server.server.service.memory.held) == (None, None, 0)
        idle.socket.sendall(idle.infer(1, numbered(0, 1)))
        assert idle.receive()[0] == Kind.RESULT


def test_an_idle_client_that_reads_nothing_outlasts_any_number_of_greetings():
    clock = trio.testing.MockClock(rate=1)
    with ServerThread(scaler(), clock, batch_timeout=1e6) as server, RawClient(server.address) as idle:
        for _ in range(1000):  # a socket holds a few hundred
            server.call(server.server.service.announce)
        server.call(lambda: clock.jump(1000))
        server.statistics()
        idle.socket.sendall(idle.infer(1, numbered(0, 1)))
        while (kind := idle.receive()[0]) == Kind.GREETING:
            pass
        assert kind == Kind.RESULT


def test_a_client_that_disappears_gives_back_its_room_and_its_pins():
    with ServerThread(scaler(), max_batch=1, allow_swap=True) as server, clpool.BlockingClient(server.address) as pool:
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(RawClient(server.address))
            client.socket.sendall(frames.encode_call(1, b'{"call": "pin"}'))
            assert client.receive()[0] == Kind.REPLY
            pool.swap(scaled(3))
            with frozen(server):
                client.socket.sendall(client.infer(2, numbered(0, 100), version=1))
                wait_until(lambda: server.statistics().backlog)
                stack.close()
                wait_until(lambda: server.statistics().backlog == server.statistics().outstanding == 0)
        with pytest.raises(clpool.RequestError, match="pinned"):
            pool.forward(numbered(0), version=1)


async def test_a_flood_leaves_a_light_client_its_half():
    with ServerThread(scaler(), max_batch=4) as server:
        async with clpool.connect(server.address) as flooding, clpool.connect(server.address) as light:
            with frozen(server):
                for _ in range(4):
                    flooding.submit_nowait(numbered(0, 500), priority=1000)
                await until(lambda: server.statistics().backlog > 1900)
                tickets = [light.submit_nowait(numbered(number)) for number in range(400)]
                await until(lambda: server.statistics().backlog > 2380)
                order = []  # taken in the server, where it does not depend on when this thread runs
                dispatcher = server.server.service.dispatcher
                dispatcher.observe = lambda _, count, rows, *__: order.extend([rows // count] * count)
            await light.join()
            await flooding.join()
            assert order.index(500) >= 400  # the flood has had fewer than 500 positions when the light 400 are done
            assert_scaled(await tickets[-1].result(), numbered(399))


async def test_requests_in_pieces_keep_their_options_and_outlive_their_network():
    with ServerThread({"a": scaler()}, max_batch=1, cache_bytes=1 << 20, allow_swap=True) as server:
        async with clpool.connect(server.address) as pool, trio.open_nursery() as nursery:
            await pool.forward(numbered(0, 20), key=range(20))
            assert_scaled(await pool.forward(numbered(50, 20), key=range(20)), numbered(0, 20))
            with pytest.raises(clpool.RequestError, match="each of 20 positions"):
                await pool.forward(numbered(0, 20), key=7)
            with frozen(server):
                ticket = await pool.submit(numbered(100, 20))
                await until(lambda: server.statistics().outstanding)
                nursery.start_soon(pool.remove, "a")
                await until(lambda: not server.statistics().versions)
            assert_scaled(await ticket.result(), numbered(100, 20))
        assert server.statistics().versions == {}


async def test_identical_requests_of_two_clients_are_merged():
    with ServerThread(scaler(), cache_bytes=1 << 20) as server:
        async with clpool.connect(server.address) as first, clpool.connect(server.address) as second:
            with frozen(server):
                dropped, kept = first.submit_nowait(numbered(1)), second.submit_nowait(numbered(1))
                await until(lambda: server.statistics().cache.merged == 1)
                dropped.cancel()
            assert_scaled(await kept.result(), numbered(1))
            assert server.statistics().rows == 1


def test_connections_past_the_limit_are_refused_until_one_leaves():
    with ServerThread(scaler(), max_connections=2) as server, RawClient(server.address):
        with RawClient(server.address), pytest.raises(clpool.PoolFull, match="most connections, 2"):
            clpool.BlockingClient(server.address)
        wait_until(lambda: server.statistics().connections == 1)
        assert_serving(server)


def test_a_client_that_is_slow_to_say_hello_still_learns_why_it_was_refused(monkeypatch):
    open_stream = addresses.open_stream

    async def until_the_server_hangs_up(*where):
        stream, watch = await open_stream(*where), select.poll()
        watch.register(stream.socket, select.POLLHUP)
        await until(lambda: watch.poll(0))
        return stream

    with ServerThread(scaler(), max_connections=1) as server, RawClient(server.address):
        monkeypatch.setattr(addresses, "open_stream", until_the_server_hangs_up)
        with pytest.raises(clpool.PoolFull, match="most connections, 1"):
            clpool.BlockingClient(server.address)


def test_draining_answers_what_was_taken_and_refuses_the_rest():
    with ServerThread(scaler()) as server, RawClient(server.address) as client:
        with frozen(server):
            client.socket.sendall(client.infer(1, numbered(0, 1)))
            wait_until(lambda: server.statistics().outstanding)
            server.drain()
            wait_until(lambda: not Path(server.address[5:]).exists())
            client.socket.sendall(client.infer(2, numbered(0, 1)))
            number, error = client.error()
            assert (number, type(error)) == (2, clpool.PoolClosed)
        assert client.receive()[:2] == (Kind.RESULT, 1)
        assert client.error()[0] == 0
        assert client.receive() is None
        server.join()


def test_a_drain_does_not_wait_for_ever_on_a_client_that_never_reads():
    with ServerThread(scaler(), drain_timeout=0.2) as server, RawClient(server.address) as client:
        client.socket.sendall(client.infer(1, numbered(0, 400_000)))
        wait_until(lambda: server.statistics().rows == 400_000)
        server.drain()
        server.join()
        assert client.receive() is None


def listeners(**settings):
    return open_listeners(server_settings(**settings))


def test_a_stale_socket_is_reclaimed_but_not_a_live_one_or_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind("s")
    with listeners(listen=["unix:s"]):
        assert stat.S_IMODE(Path("s").stat().st_mode) == 0o600
        with pytest.raises(clpool.RequestError, match="another server is listening"), listeners(listen=["unix:s"]):
            pass
        assert Path("s").is_socket()
    assert not Path("s").exists()
    Path("s").write_text("precious")
    with pytest.raises(clpool.RequestError, match="not a socket"), listeners(listen=["unix:s"]):
        pass
    assert Path("s").read_text() == "precious"


@pytest.mark.parametrize(
    "settings",
    [
        {"listen": ["tcp://0.0.0.0:0"]},
        {"listen": ["tcp://[::]:0"]},
        {"listen": ["tcp://0:0"]},
        {"http": "0.0.0.0:0"},
    ],
    ids=str,
)
def test_without_a_token_no_socket_is_opened_beyond_loopback(settings, monkeypatch):
    monkeypatch.delenv("CLPOOL_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    with pytest.raises(clpool.RequestError, match="needs a token"), listeners(**settings):
        pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "nowhere to listen"),
        ({"listen": ["localhost:1"]}, "expected an address like"),
        ({"listen": ["tcp://localhost"]}, "expected HOST:PORT"),
        ({"listen": ["tcp://localhost:99999"]}, "expected HOST:PORT"),
        ({"listen": ["unix:" + "x" * 200]}, "too long"),
        ({"listen": ["tls://127.0.0.1:0"]}, "needs --tls-certificate"),
        ({"listen": ["tcp://127.0.0.1:0"], "tls_certificate": "a.pem"}, "needs tls://"),
        ({"listen": ["tls://127.0.0.1:0"], "tls_certificate": "a.pem"}, "cannot load the certificate a.pem"),
        ({"listen": ["tcp://127.0.0.1:0"], "token_file": "/dev/null"}, "is empty"),
    ],
)
def test_a_mistake_in_where_to_listen_is_named(settings, message):
    with pytest.raises(clpool.RequestError, match=message), listeners(**settings):
        pass
