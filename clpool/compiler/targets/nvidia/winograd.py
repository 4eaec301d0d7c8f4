"""How a 3x3 layer can be cut up for kernels/nvidia/winograd.cl, and its weights for that."""

from math import gcd
from typing import NamedTuple

from clpool.compiler.ops import HALF, Buffer, Gemm, ceil_div, round_up
from clpool.compiler.plan import Work
from clpool.compiler.targets.base import packed
from clpool.compiler.targets.nvidia import costs
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.targets.nvidia.tiles import PERSISTENT_REGISTERS, Layer, in_runs, registers
from clpool.compiler.weights import Weights

ZEROS = 640
CONSTANTS_AT = ZEROS + 128  # after the mbarriers
HEADER = CONSTANTS_AT + 2304

_WGMMA_SHAPES = (384, 128), (384, 96), (256, 192), (256, 160), (256, 128), (256, 96), (256, 64), (128, 128), (128, 64)
"""Threads and columns."""
_MMA_WARPS = (128, 2, 2), (64, 2, 1), (96, 1, 1), (64, 1, 1), (128, 1, 1), (32, 2, 1), (64, 2, 2)
_MMA_SHAPES = [(threads, *shape) for threads in (256, 128) for shape in _MMA_WARPS]
"""Threads, columns, strips to a warp, and warps side by side."""
_MOST_ROUNDS = 32
_TRANSFORM = (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (1, 0, 0), (0, 0, 1)
"""From the three weights of a line to its two sums in each of the two passes."""
_PART_STALL = 2_700  # cycles


class WinogradTile(NamedTuple):
    """Each warp takes `m_tiles` strips of 16 pairs of results, by its part of `n` columns."""

    threads: int
    n: int
    k_tiles: int
    stages: int
    m_tiles: int = 1
    warps_n: int = 1

    @property
    def sums(self) -> int:
        """The registers that a thread needs for its accumulators."""
        return self.n // self.warps_n * self.m_tiles

    @property
    def pairs(self) -> int:
        return self.threads // 2 // self.warps_n * self.m_tiles

    def lines(self, layer: Layer) -> int:
        """The most lines of the board that a tile reads."""
        across = ceil_div(layer.shape[1], 2)
        return ceil_div(across - gcd(across, self.pairs) + self.pairs, across) + 2

    def scratch(self, layer: Layer) -> int:
        width = layer.shape[1]
        line = ceil_div(width, 2) * (64 * self.k_tiles + 16) + (0 if width % 2 else 128)
        # The result beyond the end of an odd line is dropped, but it reads a place past the buffers.
        return HEADER + self.stages * 6 * 32 * self.n + 2 * (128 + self.lines(layer) * line) + 128

    def work(self, layer: Layer) -> Work:
        return Work(layer.shape[0] * ceil_div(layer.shape[1], 2), self.pairs, ceil_div(layer.n, self.n))

    def task(self, layer: Layer, card: Card) -> costs.Task:
        slices = 12 * layer.k_tiles
        passes = 1 if card.wgmma else 2  # that fetch the source
        fetched = 32 * (slices * self.n + passes * layer.k_tiles * self.lines(layer) * layer.shape[1])
        # Each product loads one and a half strips of the source, on average.
        local = fetched + 32 * slices * self.pairs * (
            self.n / (64 if card.wgmma else 16 * self.m_tiles) + 1.5 * self.warps_n
        )
        products = 32 * slices * self.pairs * self.n / card.tensor_rate
        loop = max(products, local / costs.LOCAL_BYTES, fetched / costs.L2_BYTES)
        parts = layer.k_tiles / self.k_tiles
        if card.wgmma:  # each part ends with a butterfly on all the sums
            stalls = parts * (_PART_STALL + self.threads * self.n / costs.LANES)
        else:
            stalls = parts * 400 + loop * 0.3 * 128 / self.threads
        return costs.Task(loop, stalls, 2 * self.pairs * self.n * (layer.instructions + 2) / costs.LANES, products)

    def __str__(self) -> str:
        name = f"{self.pairs} pairs by {self.n}, {16 * self.k_tiles} channels, {self.stages} stages"
        return f"{name}, {self.threads} threads" if self.m_tiles > 1 else name


def fitting_tiles(
    layer: Layer, room: int, only_threads: int | None = None, occupancy: int = 1, wgmma: bool = True
) -> list[WinogradTile]:
    """For each shape of tile, the longest parts and then the longest pipeline that fit."""
    window = layer.window
    plain = (window.size, window.stride, window.dilation, window.before) == ((3, 3), (1, 1), (1, 1), (1, 1))
    if not plain or window.places(*layer.shape) != layer.shape:
        return []

    def fits(way: WinogradTile) -> bool:
        needed = way.n + 40 if wgmma else way.sums + way.n // way.warps_n // 2 + 12 * way.m_tiles + 40
        needed += PERSISTENT_REGISTERS if only_threads else 0
        if only_threads not in (None, way.threads) or needed > registers(way.threads, occupancy):
            return False
        lines_in_round = way.threads // (layer.shape[1] * 2 * way.k_tiles)
        return way.lines(layer) <= _MOST_ROUNDS * lines_in_round and way.scratch(layer) <= room

    if not wgmma:
        depths = [deep for deep in (2, 1) if layer.k_tiles % deep == 0]
        shapes = (WinogradTile(threads, n, deep, 2, *warps) for threads, n, *warps in _MMA_SHAPES for deep in depths)
        return list(filter(fits, shapes))
    if occupancy > 1:  # such tiles are so narrow that local memory takes longer than the direct method's products
        return []
    found = []
    for threads, columns in _WGMMA_SHAPES:
        ways = (
            WinogradTile(threads, columns, deep, stages)
            for deep in (4, 3, 2)
            for stages in (4, 3)
            if layer.k_tiles % deep == 0
        )
        if way := next(filter(fits, ways), None):
            found.append(way)
    return found


def transformed_weights(anchor: Gemm, layer: Layer, columns: int) -> Buffer:
    """All tiles whose `columns` divide the layer's share one packing."""
    assert isinstance(anchor.right, Weights)
    depth, all_columns = 16 * layer.k_tiles, round_up(layer.n, columns)
    slices = anchor.right.pad(depth, all_columns).reshape(3, 3, -1).transpose(1, 0, 2).transform(_TRANSFORM)
    # From pass, sum, line, step, channel, column.
    steps = slices.reshape(2, 2, 3, -1, 16, all_columns).transpose(0, 3, 2, 1, 4, 5)
    return packed(anchor, in_runs(steps, 6), HALF)
