"""Operators that move elements and compute nothing. Axes are never negative."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from clpool.errors import NetworkError, RequestError
from clpool.network.graph import Array, Operator, Shape, Tensor, TensorSpec, constant, static_value
from clpool.network.pointwise import align, broadcast_shape


def check_axes(x: Tensor, *axes: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < x.rank for axis in axes):
        raise NetworkError(f"{list(axes)} are not distinct axes of a position of shape {list(x.shape)}")


def stray_index(indices: Array, extent: int) -> str | None:
    """What is wrong with these indices into an axis, if one is out of range."""
    for index in int(indices.min()), int(indices.max()):
        if not -extent <= index < extent:
            return f"index {index} is out of range for an axis of {extent}"
    return None


@dataclass(frozen=True)
class Reshape(Operator):
    shape: Shape

    def infer(self, *inputs: Tensor) -> TensorSpec:
        (x,) = inputs
        if math.prod(self.shape) != x.size:
            raise NetworkError(f"cannot reshape {list(x.shape)} to {list(self.shape)}")
        return TensorSpec(self.shape, x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].reshape(len(inputs[0]), *self.shape)


@dataclass(frozen=True)
class Transpose(Operator):
    order: tuple[int, ...]

    def infer(self, *inputs: Tensor) -> TensorSpec:
        (x,) = inputs
        if sorted(self.order) != list(range(x.rank)):
            raise NetworkError(f"{list(self.order)} is not an order of the axes of {list(x.shape)}")
        return TensorSpec(tuple(x.shape[axis] for axis in self.order), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].transpose(0, *(axis + 1 for axis in self.order))


@dataclass(frozen=True)
class Broadcast(Operator):
    shape: Shape

    def infer(self, *inputs: Tensor) -> TensorSpec:
        (x,) = inputs
        if broadcast_shape(x.shape, self.shape) != self.shape:
            raise NetworkError(f"cannot broadcast {list(x.shape)} to {list(self.shape)}")
        return TensorSpec(self.shape, x.dtype)

    def reference(self, *inputs: Array) -> Array:
        x, _ = align(inputs[0], np.empty((0, *self.shape)))
        return np.broadcast_to(x, (len(x), *self.shape))


@dataclass(frozen=True)
class Slice(Operator):
    """The elements at the indices of a range along one axis."""

    axis: int
    indices: range

    def infer(self, *inputs: Tensor) -> TensorSpec:
        (x,) = inputs
        check_axes(x, self.axis)
        if not self.indices or not all(0 <= self.indices[end] < x.shape[self.axis] for end in (0, -1)):
            raise NetworkError(f"{self.indices} is empty or outside axis {self.axis} of {list(x.shape)}")
        return TensorSpec((*x.shape[: self.axis], len(self.indices), *x.shape[self.axis + 1 :]), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].take(self.indices, self.axis + 1)


@dataclass(frozen=True)
class Gather(Operator):
    """Inputs: data, indices. Negative indices count from the end; one that is out of range is an error."""

    axis: int

    def infer(self, *inputs: Tensor) -> TensorSpec:
        x, indices = inputs
        check_axes(x, self.axis)
        extent = x.shape[self.axis]
        if indices.dtype.kind not in "iu":
            raise NetworkError(f"indices must be integers, not {indices.dtype}")
        if indices.static and not -extent <= (known := static_value(indices)).min() <= known.max() < extent:
            raise NetworkError(f"indices from {known.min()} to {known.max()} are outside an axis of {extent}")
        return TensorSpec((*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        if problem := stray_index(inputs[1], inputs[0].shape[self.axis + 1]):
            raise RequestError(problem)
        x, indices = inputs[0], inputs[1].astype(np.int64)
        if len(indices) == 1:
            return np.asarray(x.take(indices[0], self.axis + 1))
        x = np.broadcast_to(x, (len(indices), *x.shape[1:]))
        return np.stack([row.take(at, self.axis) for row, at in zip(x, indices, strict=True)])


@dataclass(frozen=True)
class Concat(Operator):
    axis: int

    def infer(self, *inputs: Tensor) -> TensorSpec:
        first, axis = inputs[0], self.axis
        check_axes(first, axis)
        if len({(x.rank, x.shape[:axis], x.shape[axis + 1 :], x.dtype) for x in inputs}) > 1:
            raise NetworkError(f"cannot join {' and '.join(map(str, inputs))} along axis {axis}")
        extent = sum(x.shape[axis] for x in inputs)
        return TensorSpec((*first.shape[:axis], extent, *first.shape[axis + 1 :]), first.dtype)

    def reference(self, *inputs: Array) -> Array:
        rows = max(map(len, inputs))
        return np.concatenate([np.broadcast_to(x, (rows, *x.shape[1:])) for x in inputs], self.axis + 1)


@dataclass(frozen=True)
class Pad(Operator):
    """`widths` holds, for each axis, the elements added before and after."""

    widths: tuple[tuple[int, int], ...]
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    fill: float = 0

    def infer(self, *inputs: Tensor) -> TensorSpec:
        (x,) = inputs
        if len(self.widths) != x.rank or any(min(pair) < 0 for pair in self.widths):
            raise NetworkError(f"cannot pad {list(x.shape)} by {list(self.widths)}")
        if self.mode not in ("constant", "edge", "reflect", "wrap"):
            raise NetworkError(f"unknown padding mode {self.mode!r}; use constant, edge, reflect or wrap")
        return TensorSpec(tuple(n + sum(pair) for n, pair in zip(x.shape, self.widths, strict=True)), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        widths = ((0, 0), *self.widths)
        if self.mode == "constant":
            return np.pad(inputs[0], widths, constant_values=self.fill)
        return np.pad(inputs[0], widths, self.mode)

    def expand(self, *inputs: Tensor) -> Tensor | None:
        if self.mode == "constant":
            return None
        (x,) = inputs
        for axis, (widths, extent) in enumerate(zip(self.widths, x.shape, strict=True)):
            if any(widths):
                x = Gather(axis)(x, constant(np.pad(np.arange(extent, dtype=np.int32), widths, self.mode)))
        return x


def axis_of(x: Tensor, axis: int) -> int:
    if not -x.rank <= axis < x.rank:
        raise NetworkError(f"a position of shape {list(x.shape)} has no axis {axis}")
    return axis % x.rank


def reshape(x: Tensor, *shape: int) -> Tensor:
    """One extent may be -1. A reshape of a reshape reads the original."""
    known = math.prod(n for n in shape if n != -1)
    target = tuple(int(x.size // known if n == -1 and known else n) for n in shape)
    if isinstance(x.op, Reshape):
        x = x.inputs[0]
    return x if target == x.shape else Reshape(target)(x)


def transpose(x: Tensor, *order: int) -> Tensor:
    return x if order == tuple(range(x.rank)) else Transpose(order)(x)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else Concat(axis_of(parts[0], axis))(*parts)


def take(x: Tensor, indices: range, axis: int = 0) -> Tensor:
    axis = axis_of(x, axis)
    return x if indices == range(x.shape[axis]) else Slice(axis, indices)(x)
