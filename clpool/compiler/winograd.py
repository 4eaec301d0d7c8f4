"""The host's part of Winograd's F(4x4, 3x3), which gets a 4x4 patch from 36 products where the direct way needs 144.

It interpolates at 0, 1, -1, 2, -2 and infinity; kernels/winograd.cl holds the matching data transforms.
"""

import numpy as np

from clpool.compiler.ops import FusedOp, Gemm, Geometry, ceil_div, round_up
from clpool.compiler.symbols import Index, Node, clamp, literal, variable, within
from clpool.network.graph import FLOAT, Array
from clpool.network.windows import Pair

_POINTS = (0, 1, -1, 2, -2)


def patches(places: Pair) -> int:
    return ceil_div(places[0], 4) * ceil_div(places[1], 4)


def saving(op: FusedOp) -> float:
    """How many times fewer multiplications the step would need; 0 where the method does not apply."""
    if not isinstance(op.anchor, Gemm) or (geometry := op.anchor.geometry) is None or op.anchor.sensitive:
        return 0
    window = geometry.window
    if (window.size, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return 0
    return 9 * op.m / (36 * patches(geometry.places))


def patch_element(geometry: Geometry, channel: Index) -> Node:
    """The source's element at the variables `y` and `x`, which count from the first patch's corner."""
    (height, width), window, zero = geometry.shape, geometry.window, literal(0, FLOAT)
    row = variable("y", round_up(geometry.places[0], 4) + 2) - window.before[0]
    column = variable("x", round_up(geometry.places[1], 4) + 2) - window.before[1]
    address = (clamp(row, height) * width + clamp(column, width)) * geometry.pitch + channel + geometry.offset
    return within(row, height, within(column, width, geometry.source.load(address), zero), zero)


def patch_counts(places: Pair) -> dict[str, int]:
    """What the kernels need to know of the result's shape."""
    return {"HEIGHT": places[0], "WIDTH": places[1], "ACROSS": ceil_div(places[1], 4), "PATCHES": patches(places)}


def transform_weights(weights: Array) -> Array:
    """(1, 9, depth, columns) to (36, depth, columns)."""
    rows = [[p**power / np.prod([p - q for q in _POINTS if q != p]) for power in range(3)] for p in _POINTS]
    line = np.array([*rows, [0, 0, 1]])
    return np.asarray(np.kron(line, line).astype(FLOAT) @ weights.reshape(9, -1)).reshape(36, *weights.shape[2:])
