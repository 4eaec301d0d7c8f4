"""The cost model that ranks tiles and launch strategies. Times are cycles of one multiprocessor.

The tensor-core rate and the count of multiprocessors come from the device. The constants here differ little between
NVIDIA's generations, and were fitted on an H100 and an H200.
"""

from typing import NamedTuple

from clpool.compiler.ops import ceil_div

LAUNCH = 14_000
"""The host's time for one launch. The device works meanwhile, so this is a floor, and is not added."""
LAUNCH_GAP = 9_000
"""What the device loses between two launches, while one drains and the next starts with cold caches."""
LONG_LAUNCH = 60_000
"""The cost of a longer launch already counts its last wave, so it is charged only a quarter of that gap."""
OVERLAP = 0.95
"""The factor on a strategy's time if it leaves room for a second batch. Two in flight then gain a quarter or more."""
BACK_TO_BACK = 0.9
"""The same for launches with back-to-back GEMMs. Their rival is a long persistent kernel, which misses its estimate."""
HAND_OVER = 2_500
"""In a persistent kernel, from the end of a task to the start of one that waited for it."""
MEMORY_LATENCY = 1_200
"""What a task waits for its first operands."""
L2_BYTES = 48
"""What one multiprocessor can fetch in a cycle."""
L2_BYTES_TO_REGISTERS = 36
"""The same, where each lane loads a short piece of its own."""
DENSE_BYTES = 30
"""A dense layer is too shallow to hide its source and results: so many bytes of them cost a multiprocessor a cycle."""
LOCAL_BYTES = 128
"""What local memory can move in a cycle."""
LANES = 96
"""Arithmetic instructions that an epilogue gets through in a cycle, of the 128 that a multiprocessor could."""


class Task(NamedTuple):
    """What one work-group asks of its multiprocessor."""

    loop: float
    """The main loop, at the rate of the unit that limits it: tensor cores, local memory or the L2 cache."""
    stalls: float
    """Waits within that loop, which another work-group could fill."""
    epilogue: float


def launched(cycles: float) -> float:
    """The time of an op that has a launch to itself."""
    return cycles + (LAUNCH_GAP if cycles < LONG_LAUNCH else LAUNCH_GAP / 4)


def long_tasks(task: Task, count: int, units: int) -> float:
    """A launch of a few long tasks leaves much of its last wave idle. Half the time, a second batch uses that."""
    waves = (ceil_div(count, units) + max(count / units, 0.5)) / 2
    return waves * (MEMORY_LATENCY + task.loop + task.stalls + task.epilogue)


def spread(task: Task, count: int, batch: int, units: int, together: int, persistent: bool) -> float:
    """The time of a batch's `count` tasks on `units` multiprocessors, each of which runs up to `together` at once."""
    alone = MEMORY_LATENCY + task.loop + task.stalls + task.epilogue + HAND_OVER * persistent
    if persistent:
        # The next op's tasks fill the last wave, but only those of positions that are finished. Tasks go to whichever
        # work-group is free, so even a few of them can meet on one multiprocessor.
        turns = max(count / units, ceil_div(count, batch * units), together if 4 * count > units else 1)
    elif count < 3 * units:
        turns = ceil_div(count, units)
    else:
        turns = count / units + 0.25  # other queues mostly fill the last wave
    hidden_by_half = (task.stalls + task.epilogue) / 2
    sharing = max(task.loop + hidden_by_half, (alone + task.loop * (together - 1) / 2) / together)
    return alone + (turns - 1) * sharing
