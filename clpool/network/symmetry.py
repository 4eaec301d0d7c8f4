"""A board's symmetries, as permutations of a network's inputs and outputs.

Transform t flips the rows if t & 1, then flips the columns if t & 2, then transposes if t & 4. A permutation acts on
a position's last axes, flattened: element i of the turned tensor is element permutation[i] of the original.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from clpool.errors import NetworkError
from clpool.network.graph import Array, Shape, TensorSpec

Tensors = Iterable[str] | Mapping[str, ArrayLike | None]

_SMALL_POSITION = 512  # elements. Up to this, an index for each one costs less than a call for each position
_LARGE_BATCH = 100_000  # elements. From this on, packing planes into bits saves more than its calls cost


@dataclass(frozen=True, eq=False)
class Symmetries:
    """Each table has a row for each of `transforms`."""

    transforms: tuple[int, ...]
    inputs: Mapping[str, Array]
    """What turns an input."""
    outputs: Mapping[str, Array]
    """What turns an output back."""


def declare(
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    board: Sequence[int],
    tensors: Tensors,
    transforms: Iterable[int] | None,
) -> Symmetries:
    if np.shape(board) != (2,) or np.asarray(board).dtype.kind not in "iu" or min(board) < 1:
        raise NetworkError(f"expected a board of (rows, columns), got {board!r}")
    shape = int(board[0]), int(board[1])
    possible = range(8 if shape[0] == shape[1] else 4)
    chosen = tuple(possible if transforms is None else transforms)
    if not chosen or len(set(chosen)) < len(chosen) or any(t not in possible for t in chosen):
        raise NetworkError(f"expected distinct transforms from {list(possible)} for this board, got {list(chosen)}")
    chosen = tuple(map(int, chosen))
    given = (
        tensors if isinstance(tensors, Mapping) else dict.fromkeys([tensors] if isinstance(tensors, str) else tensors)
    )
    if unknown := [name for name in given if name not in inputs and name not in outputs]:
        raise NetworkError(f"expected tensors among {[*inputs, *outputs]}, got {unknown}")
    if not any(name in inputs for name in given):
        raise NetworkError(f"expected at least one of the inputs {list(inputs)} to follow the board")

    def tables(specs: Mapping[str, TensorSpec]) -> dict[str, Array]:
        return {
            name: _from_shape(name, spec.shape, shape, chosen)
            if (table := given[name]) is None
            else _checked(name, spec.shape, np.array(table), len(chosen))
            for name, spec in specs.items()
            if name in given
        }

    return Symmetries(chosen, tables(inputs), {name: np.argsort(t, axis=1) for name, t in tables(outputs).items()})


def _from_shape(name: str, shape: Shape, board: tuple[int, int], transforms: Sequence[int]) -> Array:
    points, last = math.prod(board), shape[-1] if shape else 0
    grid = np.arange(points).reshape(board)
    turned = np.stack([_turn(grid, t).ravel() for t in transforms])
    if shape[-2:] == board:
        return turned
    if last % points == 0 and last:  # one or more whole boards, flattened
        return np.concatenate([turned + start for start in range(0, last, points)], axis=1)
    if points < last < 2 * points:  # a board, then moves such as passing, which stay where they are
        return np.concatenate([turned, np.tile(np.arange(points, last), (len(transforms), 1))], axis=1)
    if last == board[1] and all(t < 4 for t in transforms):  # an element for each column
        return np.stack([_turn(grid[:1], t).ravel() for t in transforms])
    raise NetworkError(
        f"{name!r}: expected a shape that ends in {list(board)} or in the board's {points} points, got {list(shape)};"
        " for any other layout, give its permutations"
    )


def _turn(grid: Array, transform: int) -> Array:
    flipped = grid[:: -1 if transform & 1 else 1, :: -1 if transform & 2 else 1]
    return flipped.T if transform & 4 else flipped


def _checked(name: str, shape: Shape, table: Array, count: int) -> Array:
    sizes = [math.prod(shape[axis:]) for axis in range(len(shape))]
    if table.ndim != 2 or len(table) != count or table.shape[1] not in sizes or table.dtype.kind not in "iu":
        raise NetworkError(
            f"{name!r}: expected {count} rows of integers, as long as one of {sizes},"
            f" got {table.dtype}{list(table.shape)}"
        )
    if (np.sort(table, axis=1) != np.arange(table.shape[1])).any():
        raise NetworkError(f"{name!r}: expected each row to be a permutation of 0 to {table.shape[1] - 1}")
    return table


def permute(array: Array, table: Array, choices: Array) -> Array:
    """A new array, with each position permuted by the row of `table` that `choices` has for it."""
    flat = array.reshape(len(array), -1, table.shape[1])
    if flat.dtype == np.uint8 and flat.shape[1] >= 8 and flat.size >= _LARGE_BATCH and flat.max() <= 1:
        return _permute_bits(flat, table, choices).reshape(array.shape)
    if len(array) > 1 and flat[0].size <= _SMALL_POSITION:
        starts = np.arange(0, flat.size, table.shape[1]).reshape(len(flat), -1, 1)
        return np.reshape(flat.take(starts + table[choices, None]), array.shape)
    result = np.empty(flat.shape, flat.dtype)
    for source, target, choice in zip(flat, result, choices.tolist(), strict=True):
        source.take(table[choice], axis=1, out=target, mode="clip")  # the default mode would copy `out`
    return result.reshape(array.shape)


def _permute_bits(planes: Array, table: Array, choices: Array) -> Array:
    """NumPy gathers one element at a time. So planes of zeros and ones go eight at once, as the bits of a byte."""
    step = math.ceil(planes.shape[1] / 8)
    groups = [slice(first, first + step) for first in range(0, planes.shape[1], step)]
    packed = planes[:, groups[0]].copy()
    for bit, group in enumerate(groups[1:], 1):
        shifted = planes[:, group] * np.uint8(1 << bit)
        packed[:, : shifted.shape[1]] |= shifted
    packed, result = permute(packed, table, choices), np.empty_like(planes)
    for group in groups:
        target = result[:, group]
        np.bitwise_and(packed[:, : target.shape[1]], 1, out=target)
        packed >>= 1
    return result
