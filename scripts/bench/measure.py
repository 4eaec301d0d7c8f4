"""What the benchmarks share: random positions with their right answers, and timing loops round a pool."""

import time
from collections.abc import Awaitable, Callable, Mapping

import numpy as np
import trio

import clpool
from clpool.bench.traffic import narrowed
from clpool.network.accuracy import Precision, worst_error
from clpool.network.graph import Array

Arrays = Mapping[str, Array]
Forward = Callable[[Arrays], Awaitable[Arrays]]


class Workload:
    """A batch of random positions, and the reference's answers for some rows spread over it."""

    def __init__(self, net: clpool.Network, rows: int, *, uint8: bool = True) -> None:
        self.rows = rows
        self.batch = {name: narrowed(x) if uint8 else x for name, x in net.sample_inputs(rows).items()}
        self.checked = np.unique(np.linspace(0, rows - 1, 4 if net._graph.flops > 2e9 else 16).astype(int))
        self._expected = net.reference({name: x[self.checked] for name, x in self.batch.items()})

    def batch_error(self, outputs: Arrays, precision: Precision) -> float:
        return worst_error({name: y[self.checked] for name, y in outputs.items()}, self._expected, precision)[0]


async def sustained(forward: Forward, work: Workload, callers: int, seconds: float) -> tuple[float, list[Arrays]]:
    """Positions a second with so many batches in flight, until the last has ended, and each caller's last result."""
    answered = 0
    last: list[Arrays] = []

    async def call(until: float) -> None:
        nonlocal answered
        while True:
            result = await forward(work.batch)
            answered += work.rows
            if time.perf_counter() > until:
                last.append({name: y.copy() for name, y in result.items()})
                return

    started = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for _ in range(callers):
            nursery.start_soon(call, started + seconds)
    return answered / (time.perf_counter() - started), last
