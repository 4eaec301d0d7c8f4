"""A batch's way from its callers' regions to a device and back, however those lie in their arenas."""

import contextlib
import math
import random

import numpy as np
import pytest

import clpool
from clpool.device.arenas import Arenas, described_rows
from clpool.device.backend import NumpyRuntime
from clpool.device.staging import Staging
from clpool.ipc.arena import OFFSET_MASK, Arena
from clpool.ipc.regions import Regions, StridedRun
from tests.runtimes import TARGETS, runtime_for

MAX_BATCH, ARENA_BYTES, FILLER = 64, 1 << 20, 0x5A
HEADERS = [bytes([code, *wanted]) for code in range(3) for wanted in ((1, 1), (1, 0), (0, 1))]


def network():
    planes = clpool.Builder((3, 5, 7), "planes")
    return planes.mul(2.0).output("twice").reshape(105).slice(0, 1).output("first").build()


@contextlib.contextmanager
def mapped(runtime):
    arenas = Arenas(runtime, MemoryError)
    with contextlib.ExitStack() as stack:
        for number in 1, 2:
            arena = arenas.mapped[number] = Arena.create(number, ARENA_BYTES, "test")
            stack.callback(arena.close)
            stack.callback(runtime.pin(np.frombuffer(arena.memory, np.uint8), in_use=True).release)
        yield arenas


def places_for(rng, size, count):
    """Side by side, but for a few jumps, in any order."""
    stride, addresses, at = size + rng.choice([0, 64, 1024, 4096]), [], 1 << 32
    jumps = rng.sample(range(count), min(count, rng.choice([0, 1, 2, count])))
    for place in range(count):
        at += stride + (64 * rng.randint(1, 20) if place in jumps else 0)
        at += (1 << 32) * (place in jumps[:1])
        addresses.append(at)
    return rng.sample(addresses, count)


@pytest.mark.parametrize("least_direct", [0, math.inf], ids=["direct", "copied"])
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_each_region_gets_its_own_results_and_nothing_else_is_written(target, least_direct):
    net, runtime, rng, strided = network(), runtime_for(target), random.Random(0), 0
    regions = Regions(net.inputs, net.outputs)
    executor = runtime.load(net._graph, max_batch=MAX_BATCH).executor()
    memory = memoryview(bytearray(regions.region(regions.widest_header, MAX_BATCH).size))
    staging = Staging(regions, MAX_BATCH, memory, maskable=())
    with mapped(runtime) as arenas:
        for _ in range(40):
            region = regions.region(header := rng.choice(HEADERS), rows := rng.choice([1, 1, 1, 2]))
            addresses = places_for(rng, region.size, rng.randint(1, MAX_BATCH // rows))
            expected = {number: memoryview(bytearray([FILLER]) * ARENA_BYTES) for number in arenas.mapped}
            for number, arena in arenas.mapped.items():
                arena.memory[:] = expected[number]
            for address in addresses:
                own, wanted = (
                    x[address & OFFSET_MASK :] for x in (arenas.mapped[address >> 32].memory, expected[address >> 32])
                )
                planes = np.reshape(list(rng.randbytes(105 * rows)), (rows, 3, 5, 7))
                for place in own, wanted:
                    region.inputs[0].view(place, 0, rows)[...] = planes
                for name, field in region.outputs.items():
                    field.view(wanted, 0, rows)[...] = net.reference(planes)[name]

            runs, _ = arenas.locate([((header, rows, 0, rows), addresses)], regions)
            strided += isinstance(runs[0], StridedRun)
            staged = staging.gather(runs, rows * len(addresses), least_direct)
            executor.start(staged.inputs, staged.outputs)
            executor.wait()
            staging.scatter(staged)
            assert all(bytes(arena.memory) == bytes(expected[number]) for number, arena in arenas.mapped.items())
    assert 5 < strided < 35


@pytest.mark.parametrize("seed", range(20))
def test_a_bad_row_is_reported_at_its_place_in_the_pools_order(seed):
    net, rng = network(), random.Random(seed)
    regions = Regions(net.inputs, net.outputs)
    region = regions.region(header := regions.widest_header, 1)
    addresses = places_for(rng, region.size, 40)
    described = [((header, 1, 0, 1), part) for part in (addresses[:3], sorted(addresses[3:], reverse=True))]
    addresses, bad = [*described[0][1], *described[1][1]], rng.sample(range(40), 2)
    staging = Staging(regions, MAX_BATCH, memoryview(bytearray(MAX_BATCH * region.size)), maskable=())
    with mapped(NumpyRuntime()) as arenas:
        for field, row in zip((region.inputs[0], region.outputs["twice"]), bad, strict=True):
            memory = arenas.mapped[addresses[row] >> 32].memory[addresses[row] & OFFSET_MASK :]
            field.view(memory, 0, 1)[0, 2, 4, 6] = np.nan
        staged, places = staging.gather(arenas.locate(described, regions)[0], 40, 0), described_rows(described)
        assert [places[row] for row in (*staging.clear_nan(staged), *staging.suspect_rows(staged))] == bad
