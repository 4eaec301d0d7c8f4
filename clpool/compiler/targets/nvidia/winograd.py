"""How a 3x3 layer can be cut up for kernels/nvidia/winograd.cl, and its weights for that."""

from math import gcd
from typing import NamedTuple

import numpy as np

from clpool.compiler.ops import HALF, Buffer, Gemm, ceil_div, round_up
from clpool.compiler.targets.base import packed, pad_to
from clpool.compiler.targets.nvidia.tiles import Layer, in_runs, waves
from clpool.network.graph import Array

ZEROS = 640
CONSTANTS_AT = ZEROS + 128  # after the flags
HEADER = CONSTANTS_AT + 2048

_SHAPES = (384, 128), (256, 192), (256, 160)  # threads and columns that fill the registers
_MOST_ROUNDS = 32
_BUSY_BATCH = 128  # such batches come several at a time, and one takes the multiprocessors that another leaves


class Pairing(NamedTuple):
    """A work-group takes a pair of results for each two threads, by so many columns."""

    threads: int
    columns: int
    deep: int
    stages: int

    @property
    def pairs(self) -> int:
        return self.threads // 2

    def lines(self, layer: Layer) -> int:
        """The most lines of the board that a tile reads."""
        across = ceil_div(layer.shape[1], 2)
        return ceil_div(across - gcd(across, self.pairs) + self.pairs, across) + 2

    def scratch(self, layer: Layer) -> int:
        width = layer.shape[1]
        line = ceil_div(width, 2) * (64 * self.deep + 16) + (0 if width % 2 else 128)
        # The result beyond the end of an odd line is dropped, but it reads a place past the buffers.
        return HEADER + self.stages * 6 * 32 * self.columns + 2 * (128 + self.lines(layer) * line) + 128

    def cycles(self, layer: Layer, positions: int, units: int) -> float:
        """On the scale of `tiles.cycles`."""
        groups = ceil_div(positions * pairs_in_board(layer), self.pairs) * ceil_div(layer.columns, self.columns)
        looping = 12 * layer.sixteens * self.pairs * self.columns / 128 * (1.1 + 0.6 / self.deep)
        turns = waves(groups, units)
        if positions >= _BUSY_BATCH:
            turns = min(turns, max(0.75, groups / units + 0.1))
        return turns * (looping + 3000 + self.pairs * self.columns / 6)

    def __str__(self) -> str:
        return f"{self.pairs} pairs by {self.columns}, {16 * self.deep} channels, {self.stages} stages"


def pairs_in_board(layer: Layer) -> int:
    return layer.shape[0] * ceil_div(layer.shape[1], 2)


def pairings(layer: Layer, room: int) -> list[Pairing]:
    """For each shape of tile, the longest parts and then the longest ring that fit."""
    window = layer.window
    plain = (window.size, window.stride, window.dilation, window.before) == ((3, 3), (1, 1), (1, 1), (1, 1))
    if not plain or window.places(*layer.shape) != layer.shape:
        return []

    def fits(way: Pairing) -> bool:
        lines_in_round = way.threads // (layer.shape[1] * 2 * way.deep)
        return way.lines(layer) <= _MOST_ROUNDS * lines_in_round and way.scratch(layer) <= room

    found = []
    for threads, columns in _SHAPES:
        ways = (
            Pairing(threads, columns, deep, stages)
            for deep in (4, 3, 2)
            for stages in (4, 3)
            if layer.sixteens % deep == 0
        )
        if way := next(filter(fits, ways), None):
            found.append(way)
    return found


def paired_weights(anchor: Gemm, layer: Layer, columns: int) -> Buffer:
    depth, all_columns = 16 * layer.sixteens, round_up(layer.columns, columns)

    def pack(weights: Array) -> Array:
        left, middle, right = pad_to(weights[0], depth, all_columns).reshape(3, 3, depth, -1).swapaxes(0, 1)
        outer = left + right
        slices = np.array([[(outer + middle) / 2, (outer - middle) / 2], [left, right]], HALF)
        # From pass, sum, line, step, channel, tile, column.
        tiled = slices.reshape(2, 2, 3, -1, 16, all_columns // columns, columns).transpose(5, 0, 3, 2, 1, 4, 6)
        return in_runs(tiled, 6)

    return packed(anchor, ("pairs", columns), 12 * depth * all_columns, HALF, pack)
