"""An Allocator over real arenas, through its public methods."""

import itertools
import random

import pytest
import trio

from clpool.api.allocator import LARGEST_ARENA, REVIEW_SECONDS, SMALLEST_ARENA, Allocator
from clpool.ipc.arena import OFFSET_BITS, OFFSET_MASK, Arena
from clpool.ipc.regions import ALIGNMENT


class Owner:
    """Does with an allocator what a caller does."""

    def __init__(self):
        self.allocator = Allocator(self.retire)
        self.open = {}
        self._numbers = itertools.count(1)

    def retire(self, arena):
        self.open.pop(arena.number).close()

    def resize(self, size):
        arena = Arena.create(next(self._numbers), size, "test") if size else None
        if arena is not None:
            self.open[arena.number] = arena
        self.allocator.switch(arena)

    def allocate(self, size):
        if not (address := self.allocator.allocate(size)):
            self.resize(self.allocator.size_to_fit(size))
            address = self.allocator.allocate(size)
        assert address >> OFFSET_BITS == self.allocator.arena.number
        return address


@pytest.fixture
def owner():
    yield (owner := Owner())
    owner.allocator.close()
    assert (owner.open, owner.allocator.allocate(ALIGNMENT)) == ({}, 0)


@pytest.mark.parametrize("seed", range(8))
def test_regions_keep_their_bytes_and_arenas_retire_with_their_last_request(owner, seed):
    rng, allocator = random.Random(seed), owner.allocator
    sizes = [ALIGNMENT * rng.choice([1, 2, 5, rng.randint(1, 500)]) for _ in range(2 + 4 * seed)]
    living, lent = [], []
    for step in range(1500):
        action = rng.random()
        if action < (0.6 if step // 250 % 2 == 0 else 0.3):
            address = owner.allocate(size := rng.choice(sizes))
            assert address % ALIGNMENT == 0
            view = allocator.memory(address)[address & OFFSET_MASK :][:size]
            view[:] = contents = step.to_bytes(4) * (size // 4)
            living.append((address, view, contents))
        elif action < 0.9 and living:
            address, view, contents = region = living.pop(rng.randrange(len(living)))
            assert bytes(view) == contents
            allocator.free(address, len(view), lent=(lends := rng.random() < 0.2))
            if lends:
                lent.append(region)
        elif action < 0.98 and lent:
            address, view, contents = lent.pop(rng.randrange(len(lent)))
            assert bytes(view) == contents
            allocator.returned.append((address, len(view)))
        elif action > 0.99:
            owner.resize(rng.choice([0, 1, 4]) * SMALLEST_ARENA)
        current = {allocator.arena.number} if allocator.arena else set()
        assert owner.open.keys() == current | {address >> OFFSET_BITS for address, _, _ in living}
    allocator.close()
    assert all(bytes(view) == contents for _, view, contents in living + lent)


@pytest.mark.parametrize("seed", range(4))
def test_room_that_was_freed_or_returned_in_any_order_is_whole_again(owner, seed):
    rng, allocator, regions = random.Random(seed), owner.allocator, []
    owner.resize(SMALLEST_ARENA)
    while address := allocator.allocate(size := ALIGNMENT * rng.randint(1, 40)):
        regions.append((address, size))
    assert sum(size for _, size in regions) > 0.8 * SMALLEST_ARENA
    rng.shuffle(regions)
    for place, region in enumerate(regions):
        allocator.free(*region, lent=place < 5)
    for region in regions[:5]:
        assert not allocator.allocate(SMALLEST_ARENA)
        allocator.returned.append(region)
    assert allocator.allocate(SMALLEST_ARENA) == allocator.arena.base


def test_a_steady_load_of_mixed_sizes_keeps_its_arena_small(owner):
    rng, living, peak = random.Random(0), [], 0
    for _ in range(5000):
        living.append((owner.allocate(size := ALIGNMENT * rng.randint(1, 300)), size))
        peak = max(peak, sum(size for _, size in living))
        if len(living) > 30:
            owner.allocator.free(*living.pop(rng.randrange(len(living))))
    assert owner.allocator.arena.size <= 4 * peak
    assert owner.allocator.size_to_fit(1 << 40) == LARGEST_ARENA


@pytest.mark.parametrize("idle_size", [0, SMALLEST_ARENA])
async def test_an_arena_shrinks_to_what_is_in_flight_and_then_rests(owner, idle_size, autojump_clock):
    allocator, large, small = owner.allocator, 64 * SMALLEST_ARENA, SMALLEST_ARENA
    async with trio.open_nursery() as nursery:
        nursery.start_soon(allocator.shrink_forever, idle_size, owner.resize)
        for _ in range(20):  # bursts, with pauses shorter than a review
            allocator.free(owner.allocate(large), large)
            await trio.sleep(REVIEW_SECONDS / 3)
            assert allocator.arena.number == 1
        address = owner.allocate(small)
        await trio.sleep(3 * REVIEW_SECONDS)
        assert small <= allocator.arena.size <= 8 * small
        assert 1 in owner.open
        allocator.free(address, small)
        await trio.sleep(3 * REVIEW_SECONDS)
        assert sum(arena.size for arena in owner.open.values()) == idle_size
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")
        nursery.cancel_scope.cancel()
