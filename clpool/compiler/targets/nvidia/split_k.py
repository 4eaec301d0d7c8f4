"""How a layer with few results can be cut up for kernels/nvidia/split_k.cl."""

from typing import NamedTuple

from clpool.compiler.ops import ceil_div
from clpool.compiler.plan import Work
from clpool.compiler.targets.nvidia import costs
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.targets.nvidia.tiles import HEADER, Layer, registers

_SHAPES = (1, 8), (1, 16), (1, 32), (1, 64), (2, 8), (2, 16), (2, 32), (4, 16)
"""Strips of 16 rows, and columns."""
_OTHER_REGISTERS = 48
_MOST_HELD = 12  # parts in a round, which is unrolled
_MOST_TASKS = 4  # for each multiprocessor; with more, sharing operands through local memory always wins


class SplitTile(NamedTuple):
    """Each warp takes `held` parts of 32 channels in each of `rounds` rounds."""

    threads: int
    m_tiles: int
    n: int
    held: int
    rounds: int

    @property
    def m(self) -> int:
        return 16 * self.m_tiles

    @property
    def scratch(self) -> int:
        return HEADER + 4 * self.threads // 32 * self.m * (self.n | 8)

    def work(self, layer: Layer) -> Work:
        return Work(layer.m, self.m, ceil_div(layer.n, self.n))

    def task(self, layer: Layer, rows: int, card: Card) -> costs.Task:
        slices = layer.k_tiles * layer.window.taps
        fetched = 32 * slices * (self.n + min(rows, self.m))
        loop = max(32 * slices * self.m * self.n / card.tensor_rate, fetched / costs.L2_BYTES_TO_REGISTERS)
        return costs.Task(loop, (self.rounds - 1) * costs.MEMORY_LATENCY, self.threads)

    def __str__(self) -> str:
        return f"{self.m}x{self.n} split over {self.threads // 32} warps"


def fitting_tiles(
    layer: Layer, batch: int, units: int, room: int, only_threads: int | None, occupancy: int
) -> list[SplitTile]:
    found, parts = [], layer.window.taps * ceil_div(layer.k_tiles, 2)
    for threads in [only_threads] if only_threads else (128, 256):
        for m_tiles, n in _SHAPES:
            spare = registers(threads, occupancy) - _OTHER_REGISTERS - m_tiles * n // 2
            if (most := min(_MOST_HELD, spare // (8 * m_tiles + n // 2))) < 1:
                continue
            own = ceil_div(parts, threads // 32)
            rounds = ceil_div(own, most)
            tile = SplitTile(threads, m_tiles, n, ceil_div(own, rounds), rounds)
            # A tile that is wider than 32 columns must not read weights past the last.
            in_range = n < layer.n + 8 and (n <= 32 or layer.n % n == 0)
            if in_range and tile.scratch <= room and tile.work(layer).groups(batch) <= _MOST_TASKS * units:
                found.append(tile)
    return found
