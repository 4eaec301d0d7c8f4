"""Finds room for requests in a caller's arena, and says how large the arena should be.

An arena never changes its size. Its owner switches to a larger or a smaller one, and the old one is retired when its
last request has ended. So shared memory follows what is in flight.
"""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import trio

from clpool.api.alarm import Alarm
from clpool.ipc.arena import OFFSET_BITS, OFFSET_MASK, Arena

SMALLEST_ARENA = 1 << 16
LARGEST_ARENA = 1 << 31
REVIEW_SECONDS = 2.0

_BLOCK_BITS = 8  # regions are whole blocks of 256 bytes
_HEADROOM = 2  # a new arena is so many times what is in flight
_TOO_LARGE = 8  # times the most that has been in flight for REVIEW_SECONDS


@dataclass(slots=True)
class _Blocks:
    arena: Arena
    used: bytearray
    """A byte for each block, 0 if it is free."""
    regions: int = 0
    search_from: int = 0


class Allocator:
    """First fit, so that a quiet caller keeps to the same few pages. `retire` is given each arena that is done with."""

    def __init__(self, retire: Callable[[Arena], object]) -> None:
        self.arena: Arena | None = None
        """Where new regions go."""
        self.returned: deque[tuple[int, int]] = deque()
        """Any thread may add the address and size of a lent region that is no longer in use."""
        self._retire = retire
        self._blocks: dict[int, _Blocks] = {}
        self._bytes = self._peak = 0
        self._switched = Alarm()

    def allocate(self, size: int) -> int:
        """The address of a new region, or 0 if the arena has no room."""
        if self.arena is None:
            return 0
        while self.returned:
            self._clear(*self.returned.popleft())
        blocks, count = self._blocks[self.arena.number], -(-size >> _BLOCK_BITS)
        free = bytes(count)
        if (first := blocks.used.find(free, blocks.search_from)) < 0 and (first := blocks.used.find(free)) < 0:
            return 0
        blocks.search_from = end = first + count
        blocks.used[first:end] = b"\1" * count
        blocks.regions += 1
        self._bytes += size
        if self._bytes > self._peak:
            self._peak = self._bytes
        return self.arena.base + (first << _BLOCK_BITS)

    def memory(self, address: int) -> memoryview:
        """Of the arena that a region lies in."""
        return self._blocks[address >> OFFSET_BITS].arena.memory

    def free(self, address: int, size: int, lent: bool = False) -> None:
        """A region's request has ended. One that is `lent` stays in use until it has been `returned`."""
        if not lent:
            self._clear(address, size)
        blocks = self._blocks[address >> OFFSET_BITS]
        blocks.regions -= 1
        self._bytes -= size
        if not blocks.regions and blocks.arena is not self.arena:
            self._drop(blocks)

    def _clear(self, address: int, size: int) -> None:
        if (blocks := self._blocks.get(address >> OFFSET_BITS)) is not None:
            first, count = (address & OFFSET_MASK) >> _BLOCK_BITS, -(-size >> _BLOCK_BITS)
            blocks.used[first : first + count] = bytes(count)
            if first < blocks.search_from:
                blocks.search_from = first

    def size_to_fit(self, size: int) -> int:
        """The size of the arena to switch to, where this one has no room for so many bytes."""
        return _rounded(_HEADROOM * max(self._bytes + size, self.arena.size if self.arena else 0))

    @trio.lowlevel.enable_ki_protection
    async def shrink_forever(self, idle_size: int, resize: Callable[[int], object]) -> None:
        """Call `resize` with a smaller size whenever the arena has been far too large. At `idle_size` this sleeps."""
        while True:
            while self.arena is None or self.arena.size <= idle_size:
                await self._switched.wait()
            self._peak = self._bytes
            await trio.sleep(REVIEW_SECONDS)
            size = max(idle_size, _rounded(_HEADROOM * self._peak))
            if self.arena is not None and max(size, _TOO_LARGE * self._peak) < self.arena.size:
                resize(size)

    def switch(self, arena: Arena | None) -> None:
        old, self.arena = self.arena, arena
        self._switched.ring()
        if arena is not None:
            self._blocks[arena.number] = _Blocks(arena, bytearray(arena.size >> _BLOCK_BITS))
        if old is not None and not self._blocks[old.number].regions:
            self._drop(self._blocks[old.number])

    def close(self) -> None:
        """Retire every arena, whatever is in it."""
        self.arena = None
        for blocks in list(self._blocks.values()):
            self._drop(blocks)

    def _drop(self, blocks: _Blocks) -> None:
        del self._blocks[blocks.arena.number]
        if not blocks.regions and 1 in blocks.used:  # a lent region keeps the mapping, but need not keep every page
            for free in re.finditer(b"\0+", blocks.used):
                blocks.arena.discard(free.start() << _BLOCK_BITS, free.end() << _BLOCK_BITS)
        self._retire(blocks.arena)


def _rounded(size: int) -> int:
    return min(size + -size % SMALLEST_ARENA, LARGEST_ARENA)
