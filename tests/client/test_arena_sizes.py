"""Shared memory follows what a Python client has in flight, stays within its limit, and is given back."""

import contextlib
import gc
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import trio.testing

import clpool
from clpool.api import allocator
from clpool.protocol.frames import Kind
from tests.pool.helpers import assert_scaled, frozen, numbered, pids, scaler, wait_until
from tests.serve.servers import RawClient, ServerThread, count_frames

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MB = 1 << 20
LIMIT = 8 * MB


@pytest.fixture(scope="module")
def server():
    with ServerThread(scaler(), max_outstanding=1 << 16, max_shared_bytes=LIMIT) as running:
        yield running


def shared_bytes(server):
    return server.holdings().get("shared bytes", 0)


def client_arenas(*processes):
    """The size of each client's arena that these processes have mapped or open, by inode."""
    sizes = {}
    for pid in processes:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if "memfd:clpool-client" in line:
                start, end = (int(number, 16) for number in line.split()[0].split("-"))
                sizes[int(line.split()[4])] = end - start
        for file in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                if "memfd:clpool-client" in os.readlink(file):
                    sizes[status.st_ino] = status.st_size
    return sizes


def test_after_its_first_request_a_client_sends_no_tensor_through_its_socket(server, monkeypatch):
    monkeypatch.setattr(allocator, "REVIEW_SECONDS", 1000)
    seen = count_frames(monkeypatch)
    with clpool.BlockingClient(server.address) as pool:
        for number in range(10):
            assert_scaled(pool.forward(numbered(number)), numbered(number))
        futures = [pool.submit(numbered(number, 1 + number % 3)) for number in range(100)]
        for number, future in enumerate(futures):
            assert_scaled(future.result(60), numbered(number, 1 + number % 3))
    assert (seen[Kind.INFER], seen[Kind.RESULT], seen[Kind.MAP]) == (1, 1, 2)


async def test_an_arena_grows_with_the_load_shrinks_after_it_and_goes_when_the_client_is_idle(server, mock_clock):
    processes, large = [os.getpid(), *pids(server)], numbered(0, 30_000)

    async def size_settles(x, least, most):
        """With a review after each request."""
        for _ in range(1000):
            if x is not None:
                assert_scaled(await pool.forward(x), x)
            if least <= shared_bytes(server) == sum(client_arenas(*processes).values()) <= most:
                return
            mock_clock.jump(allocator.REVIEW_SECONDS)
            await trio.testing.wait_all_tasks_blocked(0.005)
        pytest.fail(f"the client has {shared_bytes(server):,} bytes")

    async with clpool.connect(server.address) as pool:
        await size_settles(large, MB, 4 * MB)
        kept = await pool.forward(large)
        with RawClient(server.address) as other:  # it takes the rest, so that there is no room for a second arena
            rest = LIMIT - shared_bytes(server)
            assert other.share_memory(rest)
            await size_settles(numbered(1), rest + allocator.SMALLEST_ARENA, rest + allocator.SMALLEST_ARENA)
        await size_settles(None, 0, 0)
        await size_settles(numbered(2), 1, MB)
    assert_scaled(kept, large)


def test_the_limit_on_shared_memory_is_never_passed_and_the_rest_goes_through_the_socket(monkeypatch):
    limit, seen = 3 * allocator.SMALLEST_ARENA, count_frames(monkeypatch)
    with ServerThread(scaler(), max_shared_bytes=limit) as server:
        with RawClient(server.address) as first, RawClient(server.address) as second:
            assert first.share_memory(limit + 1) is None
            assert first.share_memory(limit - 4096) is not None
            assert second.share_memory(4097) is None
            assert second.share_memory(4096) is not None
        wait_until(lambda: server.holdings() == {})
        clients = [clpool.BlockingClient(server.address, reconnect=0) for _ in range(4)]
        for rows in (1, 1, 100, 1000):
            with frozen(server):
                futures = [(pool.submit(numbered(n, rows)), n) for pool in clients for n in range(3)]
                assert shared_bytes(server) <= limit
            for future, number in futures:
                assert_scaled(future.result(60), numbered(number, rows))
            assert sum(client_arenas(os.getpid()).values()) <= limit
        assert seen[Kind.DONE] > 0
        for pool in clients:
            pool.close()
        wait_until(lambda: server.holdings() == {})


@pytest.mark.parametrize("end", ["closed", "collected", "abandoned with requests in flight"])
def test_a_client_leaves_nothing_behind(server, end):
    def footprint():
        return len(os.listdir("/proc/self/fd")), threading.active_count(), client_arenas(os.getpid(), *pids(server))

    gc.collect()
    wait_until(lambda: server.holdings() == {} and not footprint()[2])
    files, threads, _ = footprint()
    pool = clpool.BlockingClient(server.address)
    results = [pool.forward(numbered(0, rows)) for rows in (1, 1, 10_000, 10_000)]
    if end == "closed":
        pool.close()
    elif end == "collected":
        del pool
        gc.collect()
    else:
        with frozen(server), pytest.raises(KeyboardInterrupt), pool:  # noqa: PT012
            pool.submit(numbered(0, 100))
            wait_until(lambda: server.statistics().outstanding)
            raise KeyboardInterrupt
    wait_until(lambda: (now := footprint())[0] <= files and now[1] <= threads and not now[2])
    wait_until(lambda: server.holdings() == {})
    np.testing.assert_equal(results[-1]["y"], 2 * numbered(0, 10_000))
