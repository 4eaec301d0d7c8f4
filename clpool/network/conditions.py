"""Operators that compute nothing on a device, and say what must hold for a graph to mean what its file does."""

from dataclasses import dataclass

import numpy as np

from clpool.errors import NetworkError, RequestError
from clpool.network.graph import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    Array,
    Operator,
    Tensor,
    TensorSpec,
    static_value,
    weight_names,
)
from clpool.network.pointwise import cast


@dataclass(frozen=True)
class Require(Operator):
    """Inputs: a tensor, which is the result, and a condition whose every element must be true.

    A condition on weights refuses the swap that breaks it, and one on inputs fails the request. `problem` says why.
    """

    problem: str

    def infer(self, *inputs: Tensor) -> TensorSpec:
        x, condition = inputs
        if condition.dtype != BOOL:
            raise NetworkError(f"a condition must hold bools, not {condition.dtype}")
        if condition.static and not static_value(condition).all():
            raise NetworkError(self.problem)
        return TensorSpec(x.shape, x.dtype)

    def reference(self, *inputs: Array) -> Array:
        if not inputs[1].all():
            raise RequestError(self.problem)
        return inputs[0]

    def expand(self, *inputs: Tensor) -> Tensor:
        return inputs[0]


def as_divisor(x: Tensor) -> Tensor:
    """x, which must not be an integer zero. Floats have a result for that."""
    if x.dtype == FLOAT:
        return x
    checked = Require("an integer is divided by zero")(x, cast(x, BOOL))
    return checked if not x.static or weight_names(x) else x


@dataclass(frozen=True)
class Double(Operator):
    """Floats from which the reference goes on in float64, until a Cast. Devices compute in float32 all the same.

    A constant has a second input: the bits of its doubles. They count until a swap replaces the constant.
    """

    def infer(self, *inputs: Tensor) -> TensorSpec:
        x, *bits = inputs
        if len(bits) > 1 or any((b.shape, b.dtype, x.dtype) != (x.shape, INT64, FLOAT) for b in bits):
            raise NetworkError(f"cannot make doubles of {' and '.join(map(str, inputs))}")
        return TensorSpec(x.shape, FLOAT)

    def reference(self, *inputs: Array) -> Array:
        x, *bits = inputs
        if not bits:
            return x.astype(DOUBLE)
        exact = bits[0].view(DOUBLE)
        return np.where(exact.astype(FLOAT) == x, exact, x)

    def expand(self, *inputs: Tensor) -> Tensor:
        return cast(inputs[0], FLOAT)

    @property
    def widens(self) -> bool:
        return True
