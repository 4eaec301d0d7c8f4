"""What the reader knows about one ONNX tensor: its elements for a batch of one, and where a larger batch would lie.

A model whose batch is fixed at 1 is a function of one position as it stands, so none of its values has a Batch.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clpool.errors import NetworkError
from clpool.network import layers
from clpool.network.conditions import Require
from clpool.network.graph import (
    FLOAT,
    Array,
    DType,
    Shape,
    Tensor,
    constant,
    in_order,
    placeholder,
    static_value,
    weight_names,
)
from clpool.network.windows import Conv, LocalResponseNorm, MaxPoolIndices, Pool, Taps

MAX_RANK = 16
MAX_WORK = 1 << 26
"""Roughly the most arithmetic that the reader does to learn one shape, index list or mask."""
MAX_COUNT = 1 << 20
"""The longest range of numbers that the reader writes out."""

MAX_PARTS = 1 << 12
"""The most tensors in a sequence."""
MAX_STEPS = 1 << 10
"""The most turns of a loop, or steps of a recurrent layer. Each is written out."""

BATCH_SIZES = np.array([*range(1, 18), 64, 255, 4096], np.int64)
"""Shape arithmetic on a symbolic batch is carried out for each of these sizes."""


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise NetworkError(f"a tensor of {rank} axes is past the limit of {MAX_RANK}")


class BatchOfOneOnly(NetworkError):
    """The inputs declare a batch of any size, but a node has the size 1 baked in."""


class NoElements(NetworkError):
    """A translator has met a tensor with no elements, and leaves its node to `translate_empty`."""


@dataclass(frozen=True)
class Batch:
    """The batch is a factor of one axis: read in row-major order, that axis is (outer, positions, the rest)."""

    axis: int
    outer: int = 1
    size: int | None = None
    """The number of positions, where the model fixes it."""


class Extent(NamedTuple):
    """An entry of a shape: `units`, or with `scaled`, `units` times a symbolic batch size."""

    units: int
    scaled: bool = False

    def per_position(self, batch: Batch) -> int | None:
        """What this is for a batch of one, if it can be a multiple of the batch size."""
        if self.scaled or self.units == 0:
            return self.units
        return self.units // batch.size if batch.size and self.units % batch.size == 0 else None

    def __repr__(self) -> str:
        if not self.scaled:
            return str(self.units)
        return "N" if self.units == 1 else f"{self.units}N"


@dataclass(frozen=True, eq=False)
class Value:
    tensor: Tensor
    batch: Batch | None = None
    by_size: Array | None = None
    """For numbers computed from a symbolic batch size: the elements at each of BATCH_SIZES. `tensor` stands in."""
    drift: Tensor | None = None
    """For indices that number the positions: what each one adds to the elements of the one before it.

    Not static where that is unknown.
    """
    rounded: "Value | None" = None
    """For the result of a cast to 16-bit floats: its true elements, for another cast to read."""

    def __post_init__(self) -> None:
        check_rank(self.rank)

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def extents(self) -> list[Extent]:
        """The shape as ONNX sees it."""
        extents = [Extent(n) for n in self.shape]
        if (batch := self.batch) is not None:
            extents[batch.axis] = Extent(self.shape[batch.axis] * (batch.size or 1), batch.size is None)
        return extents

    def axis(self, axis: int) -> int:
        return wrap_axis(axis, self.rank)

    def has_batch_on(self, *axes: int) -> bool:
        return self.batch is not None and self.batch.axis in axes

    def __str__(self) -> str:
        return str(self.extents)


ZERO = Value(constant(np.float32(0)))


@dataclass(frozen=True)
class Packed:
    """A tensor of a type that only quantisation uses, such as INT4 or FLOAT8E5M2, in a wider type."""

    value: Value
    code: int


@dataclass(frozen=True)
class Empty:
    """A tensor with no elements. Graphs have none, but shape arithmetic makes them and joins them to others."""

    extents: tuple[Extent, ...]
    dtype: DType

    def __post_init__(self) -> None:
        check_rank(len(self.extents))

    @property
    def shape(self) -> Shape:
        return tuple(extent.units for extent in self.extents)


@dataclass(frozen=True)
class Parts:
    """A sequence of tensors."""

    items: tuple[Value | Empty, ...]

    def __post_init__(self) -> None:
        if len(self.items) > MAX_PARTS:
            raise NetworkError(f"a sequence is past the limit of {MAX_PARTS:,} parts")

    @classmethod
    def of(cls, items: Iterable["Value | Empty | Packed | Parts"]) -> "Parts":
        items = list(items)
        if len(tensors := tuple(x for x in items if isinstance(x, Value | Empty))) < len(items):
            raise NetworkError("a sequence can hold only ordinary tensors")
        return cls(tensors)


def wrap_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise NetworkError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def wrap_axes(axes: list[int], rank: int) -> list[int]:
    wrapped = [wrap_axis(axis, rank) for axis in axes]
    if len(set(wrapped)) < len(wrapped):
        raise NetworkError(f"the axes {axes} are not distinct")
    return wrapped


def from_sizes(by_size: Array) -> Value:
    """The value that has these elements at each of BATCH_SIZES."""
    if (by_size == by_size[0]).all():
        return Value(constant(by_size[0]))
    return Value(placeholder(by_size.shape[1:], by_size.dtype), by_size=by_size)


def counting(extent: int, trailing: int = 0) -> Value:
    """0, 1, 2 and so on, with so many unit axes after them."""
    if extent > MAX_COUNT:
        raise NetworkError(f"a list of {extent:,} indices is past the limit of {MAX_COUNT:,}")
    return Value(constant(np.arange(extent, dtype=np.int64).reshape(-1, *[1] * trailing)))


def work(tensor: Tensor) -> int:
    """Roughly what it costs to compute a tensor with NumPy, from its graph's constants and inputs."""
    total = 0
    for t in in_order([tensor]):
        if isinstance(t.op, Conv | Pool | MaxPoolIndices | LocalResponseNorm | Taps):
            window = t.op.window
            padding = math.prod(
                1 + sum(sides) for sides in zip(window.before, window.after, window.stride, strict=True)
            )
            total += (t.size + 1000) * window.taps + t.inputs[0].size * padding
        if t.op is not None:
            total += t.size + t.op.flops(t)
    return total


def elements(tensor: Tensor) -> Array:
    """The elements of a static tensor. A caller that builds on them must say so, with `assuming` or `Node.fixed`."""
    check_work(tensor)
    return static_value(tensor)


def check_work(tensor: Tensor) -> None:
    if work(tensor) > MAX_WORK:
        raise NetworkError(f"a constant of {tensor} is needed at load, and the work to compute it is past the limit")


def follows_weights(indices: Tensor) -> bool:
    """Whether static indices must stay a computation, for a swap to repeat. Their work is limited all the same."""
    if found := bool(weight_names(indices)):
        check_work(indices)
    return found


def assuming(x: Tensor, condition: Tensor, what: str) -> Tensor:
    """x, for as long as a condition on weights holds. `what` is the use that the reader has made of them."""
    if not (names := weight_names(condition)):
        return x
    return Require(f"the weights {names[:4]} {what}, which a swap cannot change; load a file with the new ones")(
        x, condition
    )


def mixing(x: Value) -> NetworkError:
    assert x.batch is not None
    return NetworkError(
        f"it mixes positions with each other: it works across axis {x.batch.axis} of {x}, where the batch lies"
    )


def keep_apart(x: Value, *axes: int) -> None:
    """Refuse to work across these axes if the batch lies on one."""
    if x.has_batch_on(*axes):
        raise mixing(x)


def line_up(values: list[Value], axes: list[list[int]]) -> tuple[list[Tensor], Batch | None]:
    """Check that the operands of one operation hold the same positions in the same places.

    `axes` gives, for each axis of each operand, the axis of the result that it runs along. Returns each operand's
    tensor for one position, and the result's batch.
    """
    batched = [(x, x.batch, places) for x, places in zip(values, axes, strict=True) if x.batch is not None]
    if not batched:
        return [x.tensor for x in values], None
    leader, batch, places = min(batched, key=lambda entry: entry[0].tensor.static)
    place = places[batch.axis]
    tensors = [
        _follow(x, own.index(place) if place in own else None, leader, batch)
        for x, own in zip(values, axes, strict=True)
    ]
    return tensors, Batch(place, batch.outer, batch.size)


def _follow(x: Value, axis: int | None, leader: Value, batch: Batch) -> Tensor:
    """`x` for one position, where its `axis` runs along the batch axis of `leader`."""
    extent = leader.shape[batch.axis]
    if x.batch is not None:
        same_axis = x.batch.axis == axis and x.shape[axis] == extent
        # A constant that was expanded along the axis fits any order of its factors.
        expanded = x.tensor.static and x.drift is None
        if same_axis and x.batch.outer == batch.outer:
            return x.tensor
        if same_axis and expanded and (same := _repeated(x.tensor, x.batch.axis)):
            return same
        raise NetworkError(f"it mixes positions with each other: the batches of {leader} and {x} do not line up")
    if axis is None or x.shape[axis] == 1:
        return x.tensor
    if batch.size and x.tensor.static and x.shape[axis] == extent * batch.size:
        rows = layers.reshape(x.tensor, math.prod(x.shape[:axis]) * batch.outer, batch.size, -1)
        if same := _repeated(rows, 1):
            return layers.reshape(layers.take(same, range(1), 1), *x.shape[:axis], extent, *x.shape[axis + 1 :])
    raise NetworkError(
        f"it mixes positions with each other: a constant of shape {x} varies along the batch axis of {leader}"
    )


def _repeated(tensor: Tensor, axis: int) -> Tensor | None:
    """The tensor, if it is the same all along the axis. Equal rows can come out of BLAS with different rounding."""
    first = layers.take(tensor, range(1), axis)
    same = layers.apply("equal", tensor, first)
    if tensor.dtype == FLOAT:
        sizes = np.abs(elements(first))
        scale = min(float(np.median(finite)), 1) if (finite := sizes[np.isfinite(sizes)]).size else 0
        slack = layers.mul(layers.add(layers.apply("abs", first), scale), 1e-5)
        same = layers.apply("or", same, layers.apply("less", layers.apply("abs", layers.sub(tensor, first)), slack))
    return assuming(tensor, same, "are the same for each position of the batch") if elements(same).all() else None
