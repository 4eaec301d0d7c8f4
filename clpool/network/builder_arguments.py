"""Checks what a user passes to the Builder, and turns it into the graph's own types."""

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clpool.errors import NetworkError
from clpool.network.graph import FLOAT, Array, DType, Shape, Tensor, constant, element_type
from clpool.network.windows import Pair, Window

Sizes = int | Sequence[int]
Padding = Literal["same", "same_lower", "valid"] | int | Sequence[Sizes]


def own_array(values: ArrayLike, dtype: DType | None = None, *, copy: bool = True) -> Array:
    try:
        given = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise NetworkError(f"expected an array, got {type(values).__name__} ({error})") from None
    if given.dtype.kind not in "fiub":
        raise NetworkError(f"expected an array of numbers, got {type(values).__name__} of {given.dtype}")
    with np.errstate(all="ignore"):
        array = given.astype(dtype or (FLOAT if given.dtype.kind == "f" else given.dtype), order="C", copy=copy)
    if array.dtype != FLOAT and not np.array_equal(array, given):
        raise NetworkError(f"the operand has values that {dtype} does not hold; cast to a float first")
    if not array.ndim and np.isnan(array):
        raise NetworkError("expected a number, got NaN")
    return array


def as_weight(values: ArrayLike, name: str, shape: Sequence[int | str]) -> Tensor:
    """A word in `shape` stands for any extent."""
    array = own_array(values, FLOAT)
    if array.ndim != len(shape) or any(n != m for n, m in zip(shape, array.shape, strict=True) if isinstance(n, int)):
        raise NetworkError(f"expected {name} of shape [{', '.join(map(str, shape))}], got {list(array.shape)}")
    return constant(array, name)


def as_type(dtype: DTypeLike) -> DType:
    try:
        return element_type(dtype)
    except TypeError:
        raise NetworkError(f"{dtype!r} is not an element type that NumPy knows") from None


def as_integer(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise NetworkError(f"expected a whole number, got {value!r}") from None


def as_real(value: Any) -> float:
    if not isinstance(value, Real) or math.isnan(value):
        raise NetworkError(f"expected a number, got {value!r}")
    return float(value)


def as_integers(values: Sizes) -> Shape:
    return tuple(map(as_integer, values if isinstance(values, Sequence | np.ndarray) else [values]))


def as_pair(values: Sizes) -> Pair:
    numbers = as_integers(values)
    if len(numbers) not in (1, 2):
        raise NetworkError(f"expected one whole number or a pair, got {values!r}")
    return numbers[0], numbers[-1]


def as_window(x: Tensor, size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes, ceil: bool = False) -> Window:
    if x.rank != 3:
        raise NetworkError("expected a feature map of shape [channels, height, width]")
    bare = Window(as_pair(size), as_pair(stride), as_pair(dilation))
    match padding:
        case str("same" | "same_lower"):
            # Enough for a result of ceil(extent / stride). An odd one goes after for "same", and otherwise before.
            totals = [max(0, bare.span(axis) - 1 - (x.shape[1 + axis] - 1) % bare.stride[axis]) for axis in (0, 1)]
            sides = [(total // 2, total - total // 2)[:: 1 if padding == "same" else -1] for total in totals]
        case str("valid"):
            sides = [(0, 0), (0, 0)]
        case [vertical, horizontal]:
            sides = [as_pair(vertical), as_pair(horizontal)]
        case int() | np.integer():
            sides = [as_pair(int(padding))] * 2
        case _:
            raise NetworkError(
                'padding must be "same", "same_lower", "valid", a number, (vertical, horizontal)'
                f" or ((top, bottom), (left, right)); got {padding!r}"
            )
    before, after = zip(*sides, strict=True)
    return Window(bare.size, bare.stride, bare.dilation, before, after, ceil)
