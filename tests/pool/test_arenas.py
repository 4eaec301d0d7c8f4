"""The pool's own arena grows and shrinks with what is in flight, whatever results its callers hold."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import clpool
from clpool.api.allocator import SMALLEST_ARENA
from tests.pool.helpers import frozen, pids, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")

WIDTH = 1024
LARGE = 64  # positions whose result is handed over without a copy


def doubler():
    return clpool.Builder(WIDTH, "x").mul(2.0).output("y").build()


def filled(value, rows):
    return np.full((rows, WIDTH), value, np.float32)


def arenas(pid):
    """The size of each that a process has mapped, by its inode."""
    lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "clpool-arena" in line]
    spans = {inode: [int(end, 16) for end in span.split("-")] for span, _, _, _, inode, *_ in lines}
    return {inode: end - start for inode, (start, end) in spans.items()}


@pytest.fixture
def own_arenas(monkeypatch):
    """The sizes of those that this test has mapped."""
    monkeypatch.setattr("clpool.api.allocator.REVIEW_SECONDS", 0.02)
    earlier = arenas(os.getpid())
    return lambda: [size for inode, size in arenas(os.getpid()).items() if inode not in earlier]


async def test_results_outlive_the_arenas_that_they_came_in(own_arenas):
    rng, held = random.Random(0), []

    async def burst(requests):
        values = [(rng.randrange(10**6), rng.choice([1, 3, LARGE, 3 * LARGE])) for _ in range(requests)]
        with frozen(pool):
            tickets = [pool.submit_nowait(filled(*value)) for value in values]
            assert sum(own_arenas()) >= 8 * WIDTH * pool.outstanding
        held.extend([(value, (await ticket.result())["y"]) for (value, _), ticket in zip(values, tickets, strict=True)])

    def intact():
        return all((y == 2 * value).all() for value, y in held)

    async with clpool.open_pool(doubler(), devices="numpy") as pool:
        (device,) = pids(pool)
        for requests in 5, 60, 10, 30:
            await burst(requests)
            assert intact()
            held = rng.sample(held, len(held) // 3)
            await until(lambda: sum(arenas(device).values()) <= SMALLEST_ARENA)
            assert intact()
        held.clear()
        await until(lambda: own_arenas() == [SMALLEST_ARENA])
        await burst(10)
    assert intact()
    assert own_arenas()
    held.clear()
    assert not own_arenas()


async def test_a_cancelled_request_keeps_its_region_while_a_device_may_write_there():
    async with clpool.open_pool(doubler(), devices="numpy") as pool:
        for rows in 1, LARGE:
            await pool.forward(filled(0, 4 * rows))
            with frozen(pool):
                cancelled = pool.submit_nowait(filled(1, rows))
                await until(lambda: not pool.statistics().queued)
                cancelled.cancel()
                later = pool.submit_nowait(filled(2, 2 * rows))  # its inputs would lie where those outputs go
            assert ((await later.result())["y"] == 4).all()


async def test_where_no_larger_arena_can_be_made_only_the_large_request_fails(monkeypatch):
    def refuse(*_):
        raise OSError(24, "Too many open files")

    async with clpool.open_pool(doubler(), devices="numpy") as pool:
        with monkeypatch.context() as patch:
            patch.setattr("clpool.ipc.arena.Arena.create", refuse)
            with pytest.raises(clpool.RequestError, match="no memory for 64 positions"):
                await pool.forward(filled(1, LARGE))
            assert ((await pool.forward(filled(1, 1)))["y"] == 2).all()
        assert ((await pool.forward(filled(1, LARGE)))["y"] == 2).all()
        assert pool.outstanding == 0
