"""The cost model that ranks tiles and launch strategies. Times are cycles of one multiprocessor.

The tensor-core rate and the count of multiprocessors come from the device. The constants here differ little between
NVIDIA's generations, and were fitted on an H100.
"""

from typing import NamedTuple

from clpool.compiler.ops import ceil_div

LAUNCH = 14_000
"""The host's time for one launch. The device works meanwhile, so this is a floor, and is not added."""
LAUNCH_GAP = 2_500
"""From the end of one launch to the start of the next."""
HAND_OVER = 2_500
"""In a persistent kernel, from the end of a task to the start of one that waited for it."""
MEMORY_LATENCY = 1_200
"""What a task waits for its first operands."""
L2_BYTES = 48
"""What one multiprocessor can fetch in a cycle."""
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


def spread(task: Task, count: int, units: int, together: int, persistent: bool) -> float:
    """The time of `count` tasks on `units` multiprocessors, each of which runs up to `together` at once."""
    alone = MEMORY_LATENCY + task.loop + task.stalls + task.epilogue + HAND_OVER * persistent
    # A persistent kernel fills the last wave with the next op's tasks. After a few waves, other queues mostly do.
    turns = (
        max(1, count / units) if persistent else ceil_div(count, units) if count < 3 * units else count / units + 0.25
    )
    sharing = max(task.loop + task.epilogue / 2, (alone + task.loop * (together - 1) / 2) / together)
    return alone + (turns - 1) * sharing
