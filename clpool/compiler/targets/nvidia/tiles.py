"""How a layer can be cut up for kernels/nvidia/conv.cl, and which cuts are likely to be best."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clpool.compiler.ops import ceil_div, round_up
from clpool.network.graph import Array
from clpool.network.windows import Pair, Window

HEADER = 2304
"""Bytes of scratch before the ring: 128 of zeros, 128 of flags, and room for small constants."""


class Layer(NamedTuple):
    """A convolution's shape. An inner product is a 1x1 convolution."""

    shape: Pair
    window: Window
    depth: int
    columns: int
    resident: bool
    """Whether the source is in local memory already."""

    @property
    def sixteens(self) -> int:
        return ceil_div(self.depth, 16)

    @property
    def packed_sixteens(self) -> int:
        """A long inner product gets zero weights at its end, so that its steps can be long."""
        return round_up(self.sixteens, 4 if self.window.taps == 1 and self.depth > 256 else 1)


class Tile(NamedTuple):
    """A work-group is `warps` x `sides` warps, and each warp holds `held` 16-row strips of `width` columns."""

    warps: int
    sides: int
    held: int
    width: int

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.sides

    @property
    def rows(self) -> int:
        return 16 * self.warps * self.held

    @property
    def columns(self) -> int:
        return self.sides * self.width

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} by {self.warps}x{self.sides} warps"


class Ring(NamedTuple):
    """Operands come through `stages` slots of local memory, each `deep` x 16 channels of `taps` taps."""

    stages: int
    deep: int
    taps: int
    steps: int
    slot_bytes: int

    @property
    def bytes(self) -> int:
        return min(self.stages, self.steps) * self.slot_bytes

    def __str__(self) -> str:
        return f"{self.stages} stages of {16 * self.deep} channels, {self.taps} taps"


_TILES = [
    Tile(warps, sides, held, width)
    for warps, sides, held in ((4, 1, 1), (8, 1, 1), (4, 2, 1), (8, 1, 2), (12, 1, 1), (12, 1, 2), (8, 1, 3))
    for width in (32, 64, 96, 128, 192, 256)
    if held * width // 2 <= (192 if warps * sides <= 8 else 128)
]


@lru_cache(1024)
def suitable(shape: Pair, window: Window) -> bool:
    """Whether later results never read earlier rows, and a 32-bit mask can tell which taps are on the map."""
    return window.taps <= 32 and bool((np.diff(_corners(shape, window, 2)) >= 0).all())


@lru_cache(4096)
def span(shape: Pair, window: Window, rows: int) -> int:
    """The most source rows that so many consecutive rows of the result read."""
    places = int(np.prod(window.places(*shape)))
    corners = _corners(shape, window, ceil_div(rows, places) + 1)
    return (
        int((corners[rows - 1 :][:places] - corners[:places]).max()) + (window.span(0) - 1) * shape[1] + window.span(1)
    )


def _corners(shape: Pair, window: Window, positions: int) -> Array:
    """For each row of the result, the source row that its first tap reads, up to a constant."""
    position, y, x = np.indices((positions, *window.places(*shape))).reshape(3, -1)
    return np.asarray((position * shape[0] + y * window.stride[0]) * shape[1] + x * window.stride[1])


def in_runs(slices: Array, run: int) -> Array:
    """Weights, as slices of 16 channels by columns, in the order that the kernels read them.

    Within each 32, columns are ordered so that the eight sums which a lane holds are consecutive channels.
    """
    return slices.reshape(-1, run, 2, 8, slices.shape[-1] // 32, 4, 4, 2).transpose(0, 4, 6, 1, 2, 5, 7, 3)


def waves(groups: int, units: int) -> float:
    """How many work-groups' time a launch takes. After a few waves, other queues fill most of the last."""
    return ceil_div(groups, units) if groups < 2 * units else groups / units + 0.25


def cycles(layer: Layer, tile: Tile, rows: int, units: int) -> float:
    """Roughly, for so many rows of results spread over so many multiprocessors."""
    groups = ceil_div(rows, tile.rows) * ceil_div(layer.columns, tile.columns)
    multiplying = tile.rows * max(tile.width, tile.width / 2 + 56) * tile.sides / 128
    fetching = tile.columns + tile.rows * 1.2 / layer.window.taps
    looping = layer.window.taps * layer.sixteens * max(multiplying + fetching / 8, fetching, 48)
    return waves(groups, units) * (looping + 2000 + tile.rows * tile.columns / 12)


@lru_cache(1024)
def spread_tiles(layer: Layer, rows: int, units: int, threads: int | None, room: int) -> list[tuple[Tile, float]]:
    """The tiles that fit, each with its cycles."""
    # In a relay all stages share one count of threads, and of registers.
    tiles = [tile for tile in _TILES if threads is None or (tile.threads == threads and tile.held * tile.width <= 256)]
    return [(tile, cycles(layer, tile, rows, units)) for tile in tiles if rings(layer, tile, room, False)]


def whole_tile(rows: int, columns: int, threads: int) -> Tile | None:
    """The tile that covers all of a layer's results, for a chain."""
    groups, columns = threads // 128, round_up(columns, 32)
    if groups == 2 and rows <= 64 and columns % 64 == 0:
        return Tile(4, 2, 1, columns // 2)
    tile = Tile(4 * groups, 1, ceil_div(rows, 64 * groups), columns)
    return tile if tile.held * columns <= 256 else None


@lru_cache(4096)
def rings(layer: Layer, tile: Tile, room: int, bulk: bool) -> list[Ring]:
    """The rings that fit, best first. Two slots are enough only where `bulk` copies fill them alone."""
    all_taps = layer.window.taps
    depth = layer.sixteens if layer.resident else layer.packed_sixteens
    shapes = [(deep, all_taps) for deep in (8, 6, 4, 3, 2, 1) if depth % deep == 0 and deep * all_taps <= 25]
    shapes += [(1, taps) for taps in dict.fromkeys((layer.window.size[1], 1)) if taps < all_taps]
    found = []
    for deep, taps in shapes:
        source = 0 if layer.resident else span(layer.shape, layer.window, tile.rows) * (32 * deep + 16)
        size, steps = (
            32 * deep * taps * tile.columns + round_up(source, 128),
            ceil_div(layer.sixteens * all_taps, deep * taps),
        )
        found += [Ring(stages, deep, taps, steps, size) for stages in (2, 3, 4, 6)[not (bulk and layer.resident) :]]

    def preference(ring: Ring) -> tuple[float, ...]:
        # Long steps make for few barriers. A small tile takes little time over a step, so needs more on their way.
        cycles = ring.deep * ring.taps * tile.rows * tile.columns / 128
        ahead = 4 if ring.stages > ring.steps else min(4, (ring.stages - 2) * cycles / 200, ring.steps - 2)
        refetches = not layer.resident and ring.taps < all_taps
        return refetches, -min(cycles, 1200 if all_taps > 1 else 500), -ahead, ring.bytes

    return sorted((ring for ring in found if HEADER + ring.bytes <= room), key=preference)
