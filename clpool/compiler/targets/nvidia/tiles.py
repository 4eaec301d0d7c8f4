"""How a layer can be cut into tiles for kernels/nvidia/conv_*.cl and gemm.cl, and how their operands are staged."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clpool.compiler.ops import ceil_div, round_up
from clpool.compiler.targets.nvidia import costs
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.weights import Weights
from clpool.network.graph import Array
from clpool.network.windows import Pair, Window

HEADER = 3328
"""Bytes of scratch before the pipeline: 128 of zeros, 128 of mbarriers, and room for small constants."""
SWIZZLE_ALIGNMENT = 1024
_POINTWISE = Window((1, 1))
_REGISTERS = 65536  # in a multiprocessor
_OTHER_REGISTERS = 56  # a thread's, for addresses and operands
_LEAST_OTHER_REGISTERS = 40
PERSISTENT_REGISTERS = 16
"""What a tile needs in a persistent kernel, beyond what it needs in a launch of its own, so as not to spill."""


class Layer(NamedTuple):
    """A convolution's shape. A dense layer is a 1x1 convolution."""

    shape: Pair
    window: Window
    k: int
    n: int
    resident: bool = False
    """Whether the source is in local memory already."""
    instructions: int = 4
    """About how many the epilogue needs for one result."""
    gated: bool = False
    """Whether half of the `n` columns are those of a second layer, whose results meet the first's in the epilogue."""

    @property
    def m(self) -> int:
        """Rows of results in one position."""
        height, width = self.window.places(*self.shape)
        return height * width

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, 16)

    @property
    def packed_k_tiles(self) -> int:
        """A deep dense layer gets zero weights at its end, so that its steps can be long."""
        return round_up(self.k_tiles, 4 if self.window.taps == 1 and self.k > 256 else 1)

    @property
    def is_matrix(self) -> bool:
        """Whether each row of the result reads just that row of a source in global memory."""
        return self.window == _POINTWISE and not self.resident


class Tile(NamedTuple):
    """A work-group is `warps_m` x `warps_n` warps, and each warp holds `m_tiles` 16-row strips of `warp_n` columns."""

    warps_m: int
    warps_n: int
    m_tiles: int
    warp_n: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def m(self) -> int:
        return 16 * self.warps_m * self.m_tiles

    @property
    def n(self) -> int:
        return self.warps_n * self.warp_n

    @property
    def sums(self) -> int:
        """The registers that a thread needs for its accumulators."""
        return self.m_tiles * self.warp_n // 2

    def __str__(self) -> str:
        return f"{self.m}x{self.n} by {self.warps_m}x{self.warps_n} warps"


class Pipeline(NamedTuple):
    """Operands come through `stages` stages of local memory, in `steps` steps of `k_tiles` x 16 channels of `taps`."""

    stages: int
    k_tiles: int
    taps: int
    steps: int
    stage_bytes: int
    source_stages: int = 0
    source_bytes: int = 0

    @property
    def slices(self) -> int:
        """In a step. A slice is one tap of 16 channels."""
        return self.k_tiles * self.taps

    @property
    def bytes(self) -> int:
        return HEADER + min(self.stages, self.steps) * self.stage_bytes + self.source_stages * self.source_bytes

    def __str__(self) -> str:
        return f"{self.stages} stages of {16 * self.k_tiles} channels, {self.taps} taps"


_SHAPES = (4, 1, 1), (4, 1, 2), (8, 1, 1), (4, 2, 1), (4, 2, 2), (8, 1, 2), (12, 1, 1), (12, 1, 2), (8, 1, 3)
_WGMMA_TILES = [Tile(*shape, n) for shape in _SHAPES for n in (32, 64, 96, 128, 192, 256)]
# With mma.sync every warp loads both operands for itself, so a square part of the tile costs it least.
_MMA_TILES = _WGMMA_TILES + [Tile(*warps, 4, n) for warps in ((2, 2), (4, 1), (4, 2), (2, 4)) for n in (32, 64, 96)]


def registers(threads: int, occupancy: int) -> int:
    """The most that a thread can have."""
    return min(255, _REGISTERS // (threads * occupancy) // 8 * 8)


def fitting_tiles(card: Card, threads: int | None, occupancy: int) -> list[Tile]:
    """`threads` is given for a persistent kernel."""

    def fits(tile: Tile) -> bool:
        operands = 0 if card.wgmma else 4 * tile.m_tiles + tile.warp_n // 4
        needed = tile.sums + operands + _LEAST_OTHER_REGISTERS + (PERSISTENT_REGISTERS if threads else 0)
        return threads in (None, tile.threads) and needed <= registers(tile.threads, occupancy)

    return list(filter(fits, _WGMMA_TILES if card.wgmma else _MMA_TILES))


def spare_registers(tile: Tile, occupancy: int) -> int:
    return registers(tile.threads, occupancy) - tile.sums - _OTHER_REGISTERS


def whole_tile(m: int, n: int, threads: int) -> Tile | None:
    """The tile that covers all of a layer's results, for a multi-layer kernel."""
    warpgroups, n = threads // 128, round_up(n, 32)
    if warpgroups == 2 and m <= 64 and n % 64 == 0:
        return Tile(4, 2, 1, n // 2)
    tile = Tile(4 * warpgroups, 1, ceil_div(m, 64 * warpgroups), n)
    return tile if tile.sums <= 128 else None


@lru_cache(1024)
def suitable(shape: Pair, window: Window) -> bool:
    """Whether later results never read earlier rows, and a 32-bit mask can tell which taps are on the map."""
    return window.taps <= 32 and bool((np.diff(_corners(shape, window, 2)) >= 0).all())


@lru_cache(4096)
def span(shape: Pair, window: Window, rows: int) -> int:
    """The most source rows that so many consecutive rows of the result read."""
    places = int(np.prod(window.places(*shape)))
    corners = _corners(shape, window, ceil_div(rows, places) + 1)
    reach = (window.span(0) - 1) * shape[1] + window.span(1)
    return int((corners[rows - 1 :][:places] - corners[:places]).max()) + reach


def _corners(shape: Pair, window: Window, positions: int) -> Array:
    """For each row of the result, the source row that its first tap reads, up to a constant."""
    position, y, x = np.indices((positions, *window.places(*shape))).reshape(3, -1)
    return np.asarray((position * shape[0] + y * window.stride[0]) * shape[1] + x * window.stride[1])


def in_runs(slices: Weights, run: int) -> Weights:
    """Weights, as slices of 16 channels by columns, in the order that the kernels read them.

    Within each 32, columns are ordered so that the eight sums which a lane holds are consecutive channels.
    """
    return slices.reshape(-1, run, 2, 8, slices.shape[-1] // 32, 4, 4, 2).transpose(0, 4, 6, 1, 2, 5, 7, 3)


@lru_cache(8192)
def pipelines(layer: Layer, tile: Tile, room: int, wgmma: bool) -> list[Pipeline]:
    """The pipelines that fit in `room` bytes, best first."""
    if wgmma and layer.is_matrix:
        return _matrix_pipelines(layer, tile, room - SWIZZLE_ALIGNMENT)
    all_taps = layer.window.taps
    depth = layer.k_tiles if layer.resident else layer.packed_k_tiles
    most = 36 if tile.sums <= 32 and not layer.resident else 25  # slices in a step, which is unrolled
    shapes = [(k, all_taps) for k in (8, 6, 4, 3, 2, 1) if depth % k == 0 and k * all_taps <= most]
    shapes += [(1, taps) for taps in dict.fromkeys((layer.window.size[1], 1)) if taps < all_taps]
    found = []
    for k, taps in shapes:
        source = 0 if layer.resident else round_up(span(layer.shape, layer.window, tile.m) * (32 * k + 16), 128)
        steps, parts = ceil_div(layer.k_tiles * all_taps, k * taps), all_taps // taps
        # Two stages are enough only where bulk copies alone fill them.
        for stages in (2, 3, 4, 6) if wgmma and layer.resident else (3, 4, 6):
            source_stages = min(steps // parts, ceil_div(stages - 1, parts) + 1)
            found.append(Pipeline(stages, k, taps, steps, 32 * k * taps * tile.n, source_stages, source))

    def preference(pipeline: Pipeline) -> tuple[float, ...]:
        # Long steps make for few barriers. A small tile takes little time over a step, so needs more on their way.
        cycles = pipeline.slices * tile.m * tile.n / 128
        stages, steps = pipeline.stages, pipeline.steps
        ahead = 4 if stages > steps else min(4, (stages - 2) * cycles / 200, steps - 2)
        return -min(cycles, 1200 if all_taps > 1 else 500), -ahead, pipeline.bytes

    return sorted((pipeline for pipeline in found if pipeline.bytes <= room), key=preference)


def matrix_blocks(layer: Layer) -> int:
    """Blocks of 64 channels in the weights of gemm.cl."""
    blocks = ceil_div(layer.k, 64)
    return round_up(blocks, 4) if blocks > 12 else blocks


def _matrix_pipelines(layer: Layer, tile: Tile, room: int) -> list[Pipeline]:
    """A small tile needs long steps, or their barriers would take longer than their products."""
    found, total = [], matrix_blocks(layer)
    for blocks in (b for b in (1, 2, 3, 4) if total % b == 0 and (b == 1 or b * tile.m * tile.n <= 128 * 128)):
        steps, size = ceil_div(layer.k, 64 * blocks), 128 * blocks * (tile.m + tile.n)
        stages = min(steps, 8, (room - HEADER) // size)
        if stages >= min(steps, 3):
            found.append(Pipeline(stages, 4 * blocks, 1, steps, size))
    return found[::-1]


def task(layer: Layer, tile: Tile, pipeline: Pipeline, rows: int, card: Card) -> costs.Task:
    """What one tile costs, where the whole result has so many rows."""
    slices, live = pipeline.steps * pipeline.slices, min(rows, tile.m)
    source_rows = live if layer.is_matrix else 0 if layer.resident else span(layer.shape, layer.window, tile.m)
    fetched = 32 * (slices * tile.n + layer.k_tiles * source_rows)
    # Four warps share each read of the weights under wgmma.
    weight_reads = tile.m / 64 if card.wgmma else tile.warps_m
    local = fetched + 32 * slices * (tile.n * weight_reads + tile.m * tile.warps_n)
    products = 32 * slices * tile.m * tile.n / card.tensor_rate
    loop = max(products, local / costs.LOCAL_BYTES, fetched / costs.L2_BYTES)
    if not card.wgmma:
        stalls = pipeline.steps * costs.DRAINED_STEP + loop * 0.1 * 128 / tile.threads
    elif layer.is_matrix:
        stalls = pipeline.steps * costs.STEP
    else:
        stalls = pipeline.steps * costs.DRAINED_STEP + slices * tile.m_tiles * costs.STRIP
    return costs.Task(loop, stalls, max(live, 64) * tile.n * layer.instructions / costs.LANES, products)
