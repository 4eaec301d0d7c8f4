"""The host's part of Winograd's F(4x4, 3x3), which gets a 4x4 patch from 36 products where the direct way needs 144.

It interpolates at 0, 1, -1, 2, -2 and infinity; kernels/winograd.cl holds the matching data transforms.
With a `side` of 5 it is F(5x5, 3x3), which adds the point 1/2 and suits boards of 9, 15 and 19 better.
"""

from functools import cache

import numpy as np

from clpool.compiler.ops import FusedOp, Gemm, Geometry, ceil_div, round_up
from clpool.compiler.symbols import Index, Node, variable
from clpool.compiler.weights import Weights
from clpool.network.graph import Array
from clpool.network.windows import Pair

_POINTS = (0, 1, -1, 2, -2, 0.5)


def patches(places: Pair, side: int = 4) -> int:
    return ceil_div(places[0], side) * ceil_div(places[1], side)


def products(places: Pair, side: int = 4) -> int:
    """For one pair of channels on the whole board."""
    return (side + 2) ** 2 * patches(places, side)


def saving(op: FusedOp) -> float:
    """How many times fewer multiplications the step would need; 0 where the method does not apply."""
    if not isinstance(op.anchor, Gemm) or (geometry := op.anchor.geometry) is None or op.anchor.sensitive:
        return 0
    window = geometry.window
    if (window.size, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return 0
    return 9 * op.m / products(geometry.places)


def patch_element(geometry: Geometry, channel: Index, side: int = 4) -> Node:
    """The source's element at the variables `y` and `x`, which count from the first patch's corner."""
    window = geometry.window
    row = variable("y", round_up(geometry.places[0], side) + 2) - window.before[0]
    column = variable("x", round_up(geometry.places[1], side) + 2) - window.before[1]
    return geometry.element(row, column, channel)


def patch_counts(places: Pair, side: int = 4) -> dict[str, int]:
    """What the kernels need to know of the result's shape."""
    height, width = places
    return {"HEIGHT": height, "WIDTH": width, "ACROSS": ceil_div(width, side), "PATCHES": patches(places, side)}


def transform_weights(weights: Weights, side: int = 4) -> Weights:
    """(1, 9, depth, columns) to (products of a patch, 1, depth, columns)."""
    line = _weight_transform(side)
    return weights.reshape(9, 1, *weights.shape[2:]).transform(np.kron(line, line))


def half_transform_weights(weights: Weights) -> Weights:
    """(1, 9, depth, columns) to (6, 3, depth, columns): transformed along y, and not along x."""
    return weights.reshape(3, 3, *weights.shape[2:]).transform(_weight_transform(4))


@cache
def _weight_transform(side: int) -> Array:
    points = _POINTS[: side + 1]
    rows = [[p**power / np.prod([p - q for q in points if q != p]) for power in range(3)] for p in points]
    return np.array([*rows[:5], [0, 0, 1], *rows[5:]])
