"""The cost model that ranks tiles and launch strategies. Times are cycles of one multiprocessor.

The tensor-core rate and the count of multiprocessors come from the device. The constants here differ little between
NVIDIA's generations. They were fitted on an H200, to whole networks with one batch in flight and with two.
"""

from typing import NamedTuple

from clpool.compiler.ops import ceil_div
from clpool.compiler.targets.nvidia.capabilities import Card

LAUNCH = 24_000
"""A slow host's time for one launch. The device works meanwhile, so this is a floor, and is not added."""
LAUNCH_GAP = 13_500
"""What a batch loses between two launches, while one drains and the next starts with cold caches."""
SHARED = 0.45
"""Each of two batches that run together takes half its time alone, and this share of the time that it is busy."""
HAND_OVER = 2_000
"""In a persistent kernel, from the end of a task to the start of one that waited for it."""
START = 400
"""What a task waits for its first operands, beyond the time that it takes to fetch them."""
MEMORY_LATENCY = 1_200
"""A load that nothing hides."""
STEP = 40
"""What a main loop loses at the barrier of a step, if its products run on meanwhile."""
DRAINED_STEP = 190
"""The same, if they come from registers, and so must end with the step."""
STRIP = 14
"""What it loses for each strip of the source whose addresses it must find, and which it then loads."""
L2_BYTES = 48
"""What one multiprocessor can fetch in a cycle."""
L2_BYTES_TO_REGISTERS = 36
"""The same, where each lane loads a short piece of its own."""
DENSE_BYTES = {1: 30, 2: 40, None: 110}
"""A dense layer is too shallow to hide its source and results: so many bytes of them cost a multiprocessor a cycle.
That depends on how many work-groups of a persistent kernel it has. None stands for a launch of the layer's own."""
LOCAL_BYTES = 128
"""What local memory can move in a cycle."""
LANES = 80
"""Arithmetic instructions that an epilogue gets through in a cycle, of the 128 that a multiprocessor could."""
POWER_LIMIT = {1: 1.28, 2: 1.38}
"""When wgmma keeps every multiprocessor busy, the clock falls until its products take so many times as long. Two
work-groups to a multiprocessor have smaller tiles, which move more bytes."""
ROUND_OF_LOADS = 1_950
"""In a norm, a reduction or an elementwise op, the time in which each work-item gets through 32 elements."""
ATTENTION_FLOPS = 800
"""What attention gets through in a cycle, apart from its loads."""
KEY = 25
"""What each key adds to the latency of attention."""


class Task(NamedTuple):
    """What one work-group asks of its multiprocessor."""

    loop: float
    """The main loop, at the rate of the unit that limits it: tensor cores, local memory or the L2 cache."""
    stalls: float
    """Waits within that loop, which another work-group could fill."""
    epilogue: float
    products: float = 0
    """The main loop, at the rate of the tensor cores."""

    @property
    def cycles(self) -> float:
        return START + self.loop + self.stalls + self.epilogue


class Time(NamedTuple):
    """What a batch takes."""

    alone: float
    busy: float
    """The part of that in which the multiprocessors are kept busy."""

    def expected(self, leaves_room: bool) -> float:
        """The mean of its time alone and its time as one of two."""
        paired = self.alone / 2 + SHARED * self.busy if leaves_room else self.alone
        return (self.alone + paired) / 2


def long_tasks(task: Task, count: int, units: int) -> Time:
    """A launch of a few long tasks leaves much of its last wave idle."""
    each = task.cycles
    return Time(ceil_div(count, units) * each, count / units * each)


def spread(task: Task, count: int, batch: int, card: Card, together: int, persistent: bool) -> Time:
    """A batch's `count` tasks, of which each multiprocessor runs up to `together` at once."""
    units, each = card.compute_units, task.cycles + HAND_OVER * persistent
    if persistent:
        # The next op's tasks fill the last wave, but only those of positions that are finished. Tasks go to whichever
        # work-group is free, so even a few of them can meet on one multiprocessor.
        turns = max(
            count / units, ceil_div(count, batch * units), together if 4 * count > units else (1 + together) / 2
        )
    elif count < 3 * units:
        turns = ceil_div(count, units)
    else:
        turns = count / units + 0.25
    further = max(task.loop, (each + task.loop * (together - 1) / 3) / together)
    alone, busy = each + (turns - 1) * further, count / units * (task.loop if persistent or together > 1 else each)
    sustained = task.products * POWER_LIMIT[together] + task.stalls / 4 + task.epilogue / 2
    least = count / units * sustained if card.wgmma else 0
    # A soft maximum, so that tiles near the limit keep their order.
    return Time((alone**8 + least**8) ** (1 / 8), max(busy, least))
