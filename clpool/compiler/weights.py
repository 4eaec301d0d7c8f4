"""Weights as the compiler sees them: which of a graph's static tensors they come from, and the steps that pack them.

No value is read until a plan is loaded. So one plan serves every version of a network, and can be kept on disk.

    weights.pad(64, 32).reshape(9, 4, 16, 32).transpose(1, 0, 2, 3)
"""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from clpool.network.graph import FLOAT, Array, Shape


class Permute(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Each step first views its operand in C order with its own `shape`."""

    shape: Shape
    order: tuple[int, ...]

    def apply(self, array: Array) -> Array:
        return array.transpose(self.order)


class ZeroPad(msgspec.Struct, frozen=True, tag=True, array_like=True):
    shape: Shape
    padded: Shape

    def apply(self, array: Array) -> Array:
        return np.pad(array, [(0, want - have) for want, have in zip(self.padded, self.shape, strict=True)])


class Transform(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """`matrix` times the operand, in fp32."""

    shape: Shape
    matrix: tuple[tuple[float, ...], ...]

    def apply(self, array: Array) -> Array:
        return np.asarray(np.array(self.matrix, FLOAT) @ array)


Step = Permute | ZeroPad | Transform


class Weights(msgspec.Struct, frozen=True, array_like=True):
    """Its methods are those of a NumPy array. Equal packings compare equal."""

    source: int
    """A place in `Plan.tensors`."""
    shape: Shape
    steps: tuple[Step, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *shape: int) -> "Weights":
        known = math.prod(extent for extent in shape if extent != -1)
        shape = tuple(self.size // known if extent == -1 else int(extent) for extent in shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return Weights(self.source, shape, self.steps)

    def transpose(self, *order: int) -> "Weights":
        shape, moving = tuple(self.shape[axis] for axis in order), [axis for axis in order if self.shape[axis] > 1]
        return self.reshape(*shape) if moving == sorted(moving) else self._then(Permute(self.shape, order), shape)

    def move_axis(self, axis: int, to: int) -> "Weights":
        order = list(range(len(self.shape)))
        order.insert(to % len(order), order.pop(axis))
        return self.transpose(*order)

    def pad(self, *shape: int) -> "Weights":
        """With zeros after it, out to this shape in its last axes."""
        shape = (*self.shape[: -len(shape)], *shape)
        return self if shape == self.shape else self._then(ZeroPad(self.shape, shape), shape)

    def transform(self, matrix: ArrayLike) -> "Weights":
        """`matrix` times the weights, along their first axis. A packing may have one such step."""
        rows = tuple(map(tuple, np.asarray(matrix, FLOAT).tolist()))
        assert len(rows[0]) == self.shape[0]
        assert not any(isinstance(step, Transform) for step in self.steps)
        return self._then(Transform((self.shape[0], self.size // self.shape[0]), rows), (len(rows), *self.shape[1:]))

    def _then(self, step: Step, shape: Sequence[int]) -> "Weights":
        return Weights(self.source, tuple(shape), (*self.steps, step))

    def pack(self, values: Array) -> Array:
        """The steps done by NumPy, on the values of the source."""
        for step in self.steps:
            values = step.apply(values.reshape(step.shape))
        return values.reshape(self.shape)
