"""Finds room for requests in a caller's arena, and says how large the arena should be.

An arena never changes its size. Its owner switches to a larger or a smaller one, and the old one is retired when its
last request has ended. So shared memory follows what is in flight.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from clpool.api.alarm import Alarm
from clpool.ipc.arena import OFFSET_BITS, Arena

SMALLEST_ARENA = 1 << 16
LARGEST_ARENA = 1 << 31
REVIEW_SECONDS = 2.0

_HEADROOM = 2  # a new arena is so many times what is in flight
_TOO_LARGE = 8  # times the most that has been in flight for REVIEW_SECONDS


@dataclass(slots=True)
class _Heap:
    """An arena's regions. One that is freed goes whole to the next request of its size, while its pages are cached."""

    arena: Arena
    gaps: list[tuple[int, int]]
    """Where each starts and ends."""
    used: dict[int, int] = field(default_factory=dict)
    """By address, the size of each region that has a request or is lent."""
    freed: dict[int, list[int]] = field(default_factory=dict)
    """By size, the addresses of those that have not joined the gaps."""
    requests: int = 0

    def carve(self, size: int) -> int:
        """First fit. Returns 0 if there is no room."""
        for place, (start, end) in enumerate(self.gaps):
            if end - start >= size:
                self.gaps[place : place + 1] = [(start + size, end)] if end - start > size else []
                return start
        if not any(self.freed.values()):
            return 0
        self.merge()
        return self.carve(size)

    def merge(self) -> None:
        self.freed, self.gaps, start = {}, [], self.arena.base
        for address, size in [*sorted(self.used.items()), (self.arena.base + self.arena.size, 0)]:
            if address > start:
                self.gaps.append((start, address))
            start = address + size


class Allocator:
    """Sizes are multiples of the regions' alignment. `retire` is given each arena that is done with."""

    def __init__(self, retire: Callable[[Arena], object]) -> None:
        self.arena: Arena | None = None
        """Where new regions go."""
        self.returned: deque[tuple[int, int]] = deque()
        """Any thread may add the address and size of a lent region that is no longer in use."""
        self._retire = retire
        self._heap: _Heap | None = None
        self._heaps: dict[int, _Heap] = {}
        self._bytes = self._peak = 0
        self._switched = Alarm()

    def allocate(self, size: int) -> int:
        """The address of a new region, or 0 if the arena has no room."""
        if (heap := self._heap) is None:
            return 0
        while self.returned:
            address, lent_size = self.returned.popleft()
            if heap.used.pop(address, 0):
                heap.freed.setdefault(lent_size, []).append(address)
        if freed := heap.freed.get(size):
            address = freed.pop()
        elif not (address := heap.carve(size)):
            return 0
        heap.used[address] = size
        heap.requests += 1
        self._bytes += size
        if self._bytes > self._peak:
            self._peak = self._bytes
        return address

    def memory(self, address: int) -> memoryview:
        """Of the arena that a region lies in."""
        return self._heaps[address >> OFFSET_BITS].arena.memory

    def free(self, address: int, size: int, lent: bool = False) -> None:
        """A region's request has ended. One that is `lent` stays in use until it has been `returned`."""
        heap = self._heaps[address >> OFFSET_BITS]
        if not lent:
            del heap.used[address]
            heap.freed.setdefault(size, []).append(address)
        heap.requests -= 1
        self._bytes -= size
        if heap is not self._heap and not heap.requests:
            self._drop(heap)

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
        old, self.arena, self._heap = self._heap, arena, None
        self._switched.ring()
        if arena is not None:
            self._heap = self._heaps[arena.number] = _Heap(arena, [(arena.base, arena.base + arena.size)])
        if old is not None and not old.requests:
            self._drop(old)

    def close(self) -> None:
        """Retire every arena, whatever is in it."""
        self.arena = self._heap = None
        for heap in list(self._heaps.values()):
            self._drop(heap)

    def _drop(self, heap: _Heap) -> None:
        arena = heap.arena
        del self._heaps[arena.number]
        if not heap.requests:  # a lent region or a fork keeps the mapping, but need not keep its pages
            heap.merge()
            for start, end in heap.gaps:
                arena.discard(start - arena.base, end - arena.base)
        self._retire(arena)


def _rounded(size: int) -> int:
    return min(size + -size % SMALLEST_ARENA, LARGEST_ARENA)
