"""The callers' arenas, as a device process has them mapped."""

import contextlib
import itertools
import operator
import os
import queue
import threading

import numpy as np

from clpool.device.backend import Backend, Pin
from clpool.device.messages import Attach, Detach, Runs
from clpool.ipc.arena import OFFSET_BITS, OFFSET_MASK, Arena
from clpool.ipc.regions import Region, Regions, Run, StridedRun
from clpool.ipc.subprocess import ControlChannel

_MOST_PINNED_BYTES = 512 << 20
_MOST_PADDING = 1024  # the C client's regions are whole blocks of this size
_STRIDED_ROWS = 8  # on average, in each of a batch's strided runs. Shorter ones cost more than taking rows one by one


class Arenas:
    """`listen` and `pin_forever` each want a thread. Any thread may call the others."""

    def __init__(self, backend: Backend, out_of_memory: type[Exception]) -> None:
        self.mapped: dict[int, Arena] = {}
        self.pinned: dict[Arena, Pin] = {}
        self._backend = backend
        self._out_of_memory = out_of_memory
        self._attached = threading.Condition()
        self._asked: set[Arena] = set()
        self._changes: queue.SimpleQueue[Arena] = queue.SimpleQueue()

    def locate(self, described: Runs, regions: Regions) -> tuple[list[Run], set[Arena]]:
        """A batch's runs, and the arenas that they lie in. `described_rows` gives the order of their rows."""
        runs: list[Run] = []
        used: set[Arena] = set()
        for (header, region_rows, first, rows), addresses in described:
            region = regions.region(header, region_rows)
            if len(addresses) >= _STRIDED_ROWS:
                addresses = sorted(addresses)
                if region_rows == 1 and (spaced := _evenly_spaced(addresses, region)):
                    runs += [StridedRun(region, self._memories([at], used), 0, n, stride) for at, n, stride in spaced]
                    continue
            runs.append(Run(region, self._memories(addresses, used), first, rows))
        return runs, used

    def _memories(self, addresses: list[int], used: set[Arena]) -> list[memoryview]:
        """Each begins at its address. Their arenas are added to `used`."""
        memories, number = [], 0
        for address in addresses:
            if address >> OFFSET_BITS != number:
                number = address >> OFFSET_BITS
                used.add(arena := self.mapped.get(number) or self._wait_for(number))
            memories.append(arena.memory[address & OFFSET_MASK :])
        return memories

    def _wait_for(self, number: int) -> Arena:
        """A batch can overtake the news of its arenas, which come on a socket of their own."""
        with self._attached:
            self._attached.wait_for(lambda: number in self.mapped)
            return self.mapped[number]

    def are_pinned(self, arenas: set[Arena]) -> bool:
        """Whether they are all page-locked. If not they soon will be. That takes milliseconds, so no batch waits."""
        if arenas <= self.pinned.keys():
            return True
        for arena in arenas - self._asked:
            self._asked.add(arena)
            self._changes.put(arena)
        return False

    def listen(self, channel: ControlChannel) -> None:
        while True:
            self._obey(*channel.receive_with_files())

    def _obey(self, messages: list[Attach | Detach], files: list[int]) -> None:
        descriptors = iter(files)
        for message in messages:
            if isinstance(message, Detach):
                self._changes.put(self.mapped.pop(message.number))
                continue
            arena = Arena(message.number, message.size, message.name, next(descriptors, None))
            arena.trusted = message.trusted
            with self._attached:
                self.mapped[arena.number] = arena
                self._attached.notify_all()
        for file in files:
            os.close(file)

    def pin_forever(self) -> None:
        while True:
            self._change(self._changes.get())

    def _change(self, arena: Arena) -> None:
        if arena.number not in self.mapped:
            self._asked.discard(arena)
            if (pin := self.pinned.pop(arena, None)) is not None:
                pin.release()
                self._asked = set(self.pinned)  # those that found no room may ask again
        elif arena not in self.pinned and arena.size + sum(other.size for other in self.pinned) <= _MOST_PINNED_BYTES:
            with contextlib.suppress(self._out_of_memory):  # its rows are then copied
                self.pinned[arena] = self._backend.pin(np.frombuffer(arena.memory, np.uint8), in_use=True)


def described_rows(described: Runs) -> list[int]:
    """For each row of the runs that `locate` gives, its place in the batch as the pool described that."""
    places: list[int] = []
    for (*_, rows), addresses in described:
        start, order = len(places), list(range(len(addresses)))
        if len(addresses) >= _STRIDED_ROWS:
            order.sort(key=addresses.__getitem__)
        places += [start + place * rows + row for place in order for row in range(rows)]
    return places


def _evenly_spaced(addresses: list[int], region: Region) -> list[tuple[int, int, int]] | None:
    """Divides sorted addresses into runs, each as its first, their count and their stride. None if it takes many.

    A run has nothing but padding between its regions, and so lies in one arena.
    """
    gaps = list(map(operator.sub, addresses[1:], addresses))
    if not region.size <= (stride := min(gaps)) <= region.size + _MOST_PADDING:
        return None
    if (len(addresses) - gaps.count(stride)) * _STRIDED_ROWS > len(addresses):
        return None
    starts = [0, *[place for place, gap in enumerate(gaps, 1) if gap != stride], len(addresses)]
    return [(addresses[start], end - start, stride) for start, end in itertools.pairwise(starts)]
