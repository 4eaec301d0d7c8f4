"""What the clients do beyond the pool's interface, which tests/api checks them against."""

import contextlib
import multiprocessing
import ssl
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import msgspec
import numpy as np
import pytest
import trio
import trio.testing
import trustme

import clpool
from clpool.protocol import calls, transfer
from clpool.protocol.frames import Kind
from tests.cli.command import NET
from tests.pool.helpers import assert_scaled, frozen, numbered, scaled, scaler, until
from tests.runtimes import assert_close
from tests.serve.servers import ServerThread, count_frames
from tests.shared import network_path


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "unix:s"


def test_a_client_imports_neither_pyopencl_nor_onnx():
    program = """
import sys, clpool
with clpool.BlockingClient(sys.argv[1]) as pool:
    print(pool.forward([1, 2, 3, 4])["total"], pool.statistics().rows, {"pyopencl", "onnx"} & sys.modules.keys())
"""
    with ServerThread(scaler()) as server:
        printed = subprocess.check_output([sys.executable, "-P", "-c", program, server.address], text=True)
    assert printed == "20.0 1 set()\n"


def work(address, number):
    with clpool.BlockingClient(address) as pool:
        return pool.forward(numbered(number, 3))


def test_worker_processes_share_a_server_on_a_real_device():
    with (
        ServerThread(scaler(), devices="auto", precision="fp32", listen=["tcp://127.0.0.1:0"]) as server,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as workers,
    ):
        for number, result in enumerate(workers.map(work, [server.address] * 6, range(6))):
            assert_scaled(result, numbered(number, 3))
        assert server.statistics().workers[0].networks["default"].kernels != "numpy"


async def test_requests_survive_a_restart_but_pins_do_not(address):
    with ServerThread(scaler(2), listen=[address]) as first:
        async with clpool.connect(address) as pool, pool.pin() as version:
            with frozen(first):
                tickets = [pool.submit_nowait(numbered(1)), pool.submit_nowait(numbered(1), version=version)]
                await until(lambda: first.statistics().outstanding == 2)
                first.__exit__()
            with pytest.raises(clpool.PoolClosed):
                await tickets[1].result()
            meanwhile = await pool.submit(numbered(2))
            with ServerThread(scaler(3), listen=[address]):
                assert_scaled(await tickets[0].result(), numbered(1), 3)
                assert_scaled(await meanwhile.result(), numbered(2), 3)
                with pytest.raises(clpool.RequestError, match="pin on version 1 was lost"):
                    await pool.forward(numbered(1), version=version)


async def test_a_pinned_request_that_waits_for_room_does_not_go_to_the_next_server(address):
    async def wait_for_room():
        with pytest.raises(clpool.PoolClosed), trio.fail_after(20):
            await pool.forward(numbered(1), version=version)

    with ServerThread(scaler(), listen=[address], max_outstanding=1) as server:
        async with clpool.connect(address) as pool, pool.pin() as version:
            with frozen(server):
                async with trio.open_nursery() as nursery:
                    unpinned = pool.submit_nowait(numbered(1))
                    nursery.start_soon(wait_for_room)
                    await trio.testing.wait_all_tasks_blocked()
                    server.__exit__()
            assert unpinned.cancel()


async def test_many_pins_may_end_behind_a_request_that_waits_for_room():
    with ServerThread(scaler(2), max_outstanding=1, allow_swap=True) as server:
        async with clpool.connect(server.address) as pool, contextlib.AsyncExitStack() as pins:
            (version,) = {await pins.enter_async_context(pool.pin()) for _ in range(sys.getrecursionlimit())}
            await pool.swap(scaled(3))

            async def pinned():
                assert_scaled(await pool.forward(numbered(1), version=version), numbered(1), 2)

            async with trio.open_nursery() as nursery:
                with frozen(server):
                    pool.submit_nowait(numbered(1))
                    nursery.start_soon(pinned)
                    await trio.testing.wait_all_tasks_blocked()
                    await pins.aclose()
            with pytest.raises(clpool.RequestError, match="only while it is pinned"):
                await pinned()


async def test_what_a_draining_server_turns_away_goes_to_its_successor(address, tmp_path, monkeypatch):
    with ServerThread(scaler(2), listen=[address]) as first:
        async with clpool.connect(address) as pool:
            with frozen(first):
                taken = await pool.submit(numbered(1))
                await until(lambda: first.statistics().outstanding)
                first.drain()
                await until(lambda: not (tmp_path / "s").exists())
                seen = count_frames(monkeypatch)
                late = await pool.submit(numbered(1))
                await until(lambda: seen[Kind.ERROR])
            with ServerThread(scaler(3), listen=[address]):
                assert_scaled(await taken.result(), numbered(1), 2)
                assert_scaled(await late.result(), numbered(1), 3)


async def test_without_a_server_requests_end_and_later_ones_may_succeed(address):
    with pytest.raises(clpool.PoolClosed, match=r"cannot connect to unix:.*s: No such file"):
        clpool.BlockingClient(address)
    with ServerThread(scaler(), listen=[address]) as server:
        async with clpool.connect(address, reconnect=0.1) as pool:
            server.__exit__()
            with pytest.raises(clpool.PoolClosed, match="the server was lost"):
                await pool.forward(numbered(1))
            with pytest.raises(clpool.PoolClosed):
                await pool.clear_cache()
            assert pool.outstanding == 0
            with ServerThread({"new": scaler(3)}, listen=[address]):
                await until(lambda: "new" in pool.networks)
                assert_scaled(await pool.forward(numbered(1)), numbered(1), 3)


async def test_a_request_past_the_message_limit_goes_in_pieces():
    x = numbered(0, 1000)
    with ServerThread(scaler(), max_request_bytes=4000, cache_bytes=1 << 20) as server:
        async with clpool.connect(server.address) as pool:
            assert_scaled(await pool.forward(x, key=range(1000)), x)
            assert_scaled(await (await pool.submit(-x, key=range(1000))).result(), x)
            with pytest.raises(clpool.PoolFull):
                pool.submit_nowait(x)


async def test_a_token_guards_every_listener_and_tls_is_verified(tmp_path, address, monkeypatch):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    (tmp_path / "token").write_text("sesame\n")
    monkeypatch.delenv("CLPOOL_TOKEN", raising=False)
    listen = [address, "tcp://127.0.0.1:0", "tls://127.0.0.1:0"]
    with ServerThread(scaler(), listen=listen, token_file="token", tls_certificate="server.pem") as server:
        for each, tls in zip(server.addresses, [None, None, trusting], strict=True):
            for token, message in [(None, "needs a token"), ("sesam", "token is wrong")]:
                with pytest.raises(clpool.RequestError, match=message):
                    clpool.BlockingClient(each, token=token, tls=tls)
            async with clpool.connect(each, token="sesame", tls=tls) as pool:
                assert_scaled(await pool.forward(numbered(0, 30_000)), numbered(0, 30_000))
        monkeypatch.setenv("CLPOOL_TOKEN", "sesame")
        with pytest.raises(clpool.PoolClosed, match="certificate verify failed"):
            clpool.BlockingClient(server.addresses[2])
        with pytest.raises(clpool.RequestError, match="would not be encrypted"):
            clpool.BlockingClient(server.addresses[1], tls=trusting)
        with clpool.BlockingClient(address) as pool:
            assert pool.statistics().rows == 90_000


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tls": True}, "SSLContext"), ({"token": 1234}, "a string, got int"), ({"devices": "cpu"}, "'devices'")],
)
def test_a_wrong_option_is_named(address, options, message):
    with pytest.raises(clpool.RequestError, match=message):
        clpool.BlockingClient(address, **options)


async def test_all_symmetries_pass_through_a_pool_that_holds_fewer_positions():
    with ServerThread(scaler().with_symmetries((2, 2), ["x", "y"]), max_outstanding=3) as server:
        async with clpool.connect(server.address) as pool:
            assert not hasattr(pool.networks["default"], "weights")
            assert_scaled(await pool.forward(numbered(1, 2), symmetry="all"), numbered(1, 2))
        assert server.statistics().rows == 16


def test_swaps_are_off_by_default_and_bounded_when_on():
    with ServerThread(scaler()) as server, clpool.BlockingClient(server.address) as pool:
        for change in (lambda: pool.swap(scaled(3)), lambda: pool.add("b", scaler()), lambda: pool.remove("default")):
            with pytest.raises(clpool.RequestError, match="--allow-swap"):
                change()
    with (
        ServerThread(scaler(), allow_swap=True, max_swap_bytes=9999) as server,
        clpool.BlockingClient(server.address) as pool,
    ):
        with pytest.raises(clpool.NetworkError, match="max_swap_bytes, 9,999"):
            pool.swap(NET)
        with pytest.raises(clpool.RequestError, match="network name"):
            pool.add("a/b\n", scaler())
        assert pool.swap(scaled(3)) == 2


async def test_other_clients_hear_of_a_swap_and_a_pin_keeps_its_tensors():
    with ServerThread(scaler(), allow_swap=True) as server:
        async with clpool.connect(server.address) as trainer, clpool.connect(server.address) as player:
            async with player.pin() as version:
                await trainer.swap("builtin:go3-0x2")
                await until(lambda: "planes" in player.networks["default"].inputs)
                assert_scaled(await player.forward(numbered(1), version=version), numbered(1))
            assert (await player.forward(np.zeros((18, 3, 3)))).version == 2


def sent(source):
    call = calls.Call("swap")
    data = memoryview(b"".join(transfer.pack(call, source, 1 << 30)))
    return calls.decode(msgspec.json.encode(call), calls.Call, "the CALL"), data


@pytest.mark.parametrize("name", ["maia-1500.onnx", "lc0-random-attention.pb.gz", "b7c96h3tfrs-test5-cnorm.bin.gz"])
def test_real_networks_cross_as_files_and_as_graphs(name):
    net = clpool.load(network_path(name))
    inputs = net.sample_inputs(2)
    for source in (net, network_path(name)):
        arrived = transfer.unpack(*sent(source), None)
        assert_close(arrived.reference(inputs), net.reference(inputs))
        assert arrived.weights.keys() == net.weights.keys()
        np.testing.assert_equal(
            arrived._symmetries and vars(arrived._symmetries), net._symmetries and vars(net._symmetries)
        )


@pytest.mark.parametrize(
    "damage",
    [
        lambda graph: graph["nodes"][-1].update(operator="Graph"),
        lambda graph: graph["nodes"][-1].update(inputs=[99]),
        lambda graph: graph["nodes"][0].update(spec=["object", [4]]),
        lambda graph: graph["samples"]["x"].update(offset=1 << 40),
        lambda graph: graph.pop("outputs"),
        lambda graph: graph.update(version=graph["version"] + 1),
        lambda graph: graph["nodes"][-1].setdefault("attributes", {}).update(newer=1),
    ],
)
def test_a_malformed_graph_is_a_network_error(damage):
    call, data = sent(scaler())
    damage(call.graph)
    with pytest.raises(clpool.NetworkError):
        transfer.unpack(call, data, None)
