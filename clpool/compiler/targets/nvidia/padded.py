"""How a convolution can be cut up for kernels/nvidia/conv_padded.cl, which pads its map in local memory."""

from functools import lru_cache
from typing import NamedTuple

from clpool.compiler.ops import ceil_div, round_up
from clpool.compiler.plan import Work
from clpool.compiler.targets.nvidia import costs
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.targets.nvidia.tiles import HEADER, SWIZZLE_ALIGNMENT, Layer, Pipeline, Tile

_MOST_SLICES = 36  # in a step, which is unrolled
_MOST_STAGES = 8
_MOST_PIECES = 8  # that a thread copies in a step; each takes two registers


class PaddedTile(NamedTuple):
    """A tile, and where the map lies in local memory. The kernel explains the names."""

    warps: Tile
    line: int
    eight: int
    strips: int
    span: int

    @property
    def slots(self) -> int:
        return ceil_div(self.warps.m // 64, self.strips) * self.span

    def work(self, layer: Layer) -> Work:
        return Work(self.strips, self.warps.m // 64, ceil_div(layer.n, self.warps.n))

    def task(self, layer: Layer, pipeline: Pipeline, card: Card) -> costs.Task:
        tile, slices = self.warps, layer.k_tiles * layer.window.taps
        fetched = 32 * (slices * tile.n + layer.k_tiles * self.slots)
        local = fetched + 32 * slices * (tile.n * tile.m / 64 + tile.m * tile.warps_n)
        products = 32 * slices * tile.m * tile.n / card.tensor_rate
        loop = max(products, local / costs.LOCAL_BYTES, fetched / costs.L2_BYTES)
        epilogue = tile.m * tile.n * layer.instructions / costs.LANES
        return costs.Task(loop, pipeline.steps * costs.STEP, epilogue, products)

    def __str__(self) -> str:
        return f"{self.warps}, padded"


def padded(layer: Layer, tile: Tile) -> PaddedTile | None:
    window = layer.window
    if window.stride != (1, 1) or window.taps == 1:
        return None
    down, across = window.places(*layer.shape)
    line = max(across, layer.shape[1] + max(window.before[1], window.after[1]))
    eight = line if across <= 8 < line else 8
    needed, own = ceil_div((down - 1) * line + across, 8 * eight), tile.m // 64
    strips = next(count for count in range(needed, needed + own) if count % own == 0 or own % count == 0)
    reach = (window.span(0) - 1) * line + window.span(1) - 1
    return PaddedTile(tile, line, eight, strips, (8 * min(own, strips) - 1) * eight + 8 + reach)


@lru_cache(8192)
def pipelines(layer: Layer, tile: PaddedTile, room: int) -> list[Pipeline]:
    """The pipelines that fit in `room` bytes, best first."""
    found, taps, warps = [], layer.window.taps, tile.warps
    for k in (4, 2, 1):
        if layer.k_tiles % k or k * taps > _MOST_SLICES or 2 * k * tile.slots > _MOST_PIECES * warps.threads:
            continue
        steps, size = layer.k_tiles // k, 32 * k * taps * warps.n + round_up(32 * k * tile.slots, SWIZZLE_ALIGNMENT)
        stages = min(steps, _MOST_STAGES, (room - HEADER - SWIZZLE_ALIGNMENT) // size)
        if stages >= min(steps, 3):
            found.append(Pipeline(stages, k, taps, steps, size))

    def preference(pipeline: Pipeline) -> tuple[float, ...]:
        """Four stages hide a fetch. Long steps make for few barriers."""
        cycles = pipeline.k_tiles * taps * warps.m * warps.n / 128
        return pipeline.stages < min(4, pipeline.steps), -min(cycles, 1200), pipeline.k_tiles

    return sorted(found, key=preference)
