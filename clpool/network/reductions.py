"""Operators that combine whole axes: reductions, normalisations and matrix products. Axes are never negative."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from clpool.errors import NetworkError
from clpool.network.graph import FLOAT, Array, Operator, Tensor, TensorSpec
from clpool.network.movement import Broadcast, Slice, axis_of, check_axes, reshape, transpose
from clpool.network.pointwise import add, align, apply, broadcast_shape, div, mul, sub


def _check_float(*inputs: Tensor) -> None:
    for x in inputs:
        if x.dtype != FLOAT:
            raise NetworkError(f"expected a float tensor, got {x}")


@dataclass(frozen=True)
class Reduce(Operator):
    """The reduced axes stay, with length 1."""

    kind: Literal["sum", "mean", "prod", "max", "min"]
    axes: tuple[int, ...]

    def infer(self, *inputs: Tensor) -> TensorSpec:
        (x,) = inputs
        check_axes(x, *self.axes)
        if self.kind not in ("sum", "mean", "prod", "max", "min"):
            raise NetworkError(f"unknown reduction {self.kind!r}; use sum, mean, prod, max or min")
        if x.dtype.kind not in {"mean": "f", "max": "fiub", "min": "fiub"}.get(self.kind, "fiu"):
            raise NetworkError(f"cannot take the {self.kind} of {x.dtype} elements")
        return TensorSpec(tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(getattr(np, self.kind)(inputs[0], tuple(axis + 1 for axis in self.axes), keepdims=True))

    def expand(self, *inputs: Tensor) -> Tensor | None:
        return _mean(inputs[0], self.axes) if self.kind == "mean" else None


def _mean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    total = Reduce("sum", axes)(x)
    return mul(total, total.size / x.size)


@dataclass(frozen=True)
class Softmax(Operator):
    axis: int
    log: bool = False

    def infer(self, *inputs: Tensor) -> TensorSpec:
        _check_float(*inputs)
        check_axes(inputs[0], self.axis)
        return TensorSpec(inputs[0].shape, FLOAT)

    def reference(self, *inputs: Array) -> Array:
        x = inputs[0] - inputs[0].max(self.axis + 1, keepdims=True)
        total = np.exp(x).sum(self.axis + 1, keepdims=True)
        return np.asarray(x - np.log(total) if self.log else np.exp(x) / total)

    def expand(self, *inputs: Tensor) -> Tensor:
        # The differences are written twice: computing them again is cheaper than storing them.
        (x,) = inputs
        peak = Reduce("max", (self.axis,))(x)
        total = Reduce("sum", (self.axis,))(apply("exp", sub(x, peak)))
        return sub(sub(x, peak), apply("log", total)) if self.log else mul(apply("exp", sub(x, peak)), div(1, total))


@dataclass(frozen=True)
class Normalize(Operator):
    """Layer norm where `center` is set, and RMS norm otherwise. Scale and shift are operators of their own."""

    axes: tuple[int, ...]
    epsilon: float
    center: bool

    def infer(self, *inputs: Tensor) -> TensorSpec:
        _check_float(*inputs)
        check_axes(inputs[0], *self.axes)
        return TensorSpec(inputs[0].shape, FLOAT)

    def reference(self, *inputs: Array) -> Array:
        x, axes = inputs[0], tuple(axis + 1 for axis in self.axes)
        if self.center:
            x = x - x.mean(axes, keepdims=True)
        return np.asarray(x / np.sqrt((x * x).mean(axes, keepdims=True) + self.epsilon))

    def expand(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        mean = _mean(x, self.axes) if self.center else None
        first, second = (sub(x, mean), sub(x, mean)) if mean else (x, x)
        return mul(second, div(1, apply("sqrt", add(_mean(mul(first, first), self.axes), self.epsilon))))


@dataclass(frozen=True)
class MatMul(Operator):
    """(..., m, k) times (..., k, n), with leading axes that broadcast. Either side may be static."""

    def infer(self, *inputs: Tensor) -> TensorSpec:
        a, b = inputs
        _check_float(a, b)
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
            raise NetworkError(f"cannot multiply matrices {list(a.shape)} and {list(b.shape)}")
        return TensorSpec((*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), FLOAT)

    def reference(self, *inputs: Array) -> Array:
        a, b = inputs
        if b.shape[:-2] == (1,):  # one product for the whole batch is much faster than one for each position
            return np.asarray(a.reshape(-1, a.shape[-1]) @ b[0]).reshape(*a.shape[:-1], -1)
        return np.asarray(np.matmul(*align(a, b)))

    def flops(self, result: Tensor) -> int:
        return 2 * result.size * result.inputs[0].shape[-1]


@dataclass(frozen=True)
class Attention(Operator):
    """softmax(scale * q k' + bias) v.

    Inputs: q (heads, queries, depth), k (shared heads, keys, depth), v (shared heads, keys, width), and optionally
    a bias that broadcasts to (heads, queries, keys). Consecutive query heads share one head of k and v.
    """

    scale: float

    def infer(self, *inputs: Tensor) -> TensorSpec:
        q, k, v, *bias = inputs
        _check_float(*inputs)
        ranks_fit = q.rank == k.rank == v.rank == 3
        if not ranks_fit or q.shape[0] % k.shape[0] or q.shape[2] != k.shape[2] or k.shape[:2] != v.shape[:2]:
            raise NetworkError(f"queries {q}, keys {k} and values {v} do not fit each other")
        scores = (*q.shape[:2], k.shape[1])
        if bias and broadcast_shape(bias[0].shape, scores) != scores:
            raise NetworkError(f"a bias of {bias[0]} does not fit attention scores of shape {list(scores)}")
        return TensorSpec((*q.shape[:2], v.shape[2]), FLOAT)

    def reference(self, *inputs: Array) -> Array:
        q, k, v, *bias = align(*inputs)
        k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return np.asarray(Softmax(2).reference(self.scale * (q @ k.swapaxes(2, 3)) + sum(bias)) @ v)

    def expand(self, *inputs: Tensor) -> Tensor:
        """For a target with no attention kernel."""
        q, k, v, *bias = inputs
        shared, scores_shape = k.shape[0], (*q.shape[:2], k.shape[1])
        scores = MatMul()(reshape(q, shared, -1, q.shape[2]), transpose(k, 0, 2, 1))
        scores = mul(reshape(scores, *scores_shape), self.scale)
        scores = add(scores, bias[0]) if bias else scores
        # Dividing after the second product touches far fewer elements than dividing the weights.
        weights = apply("exp", sub(scores, Reduce("max", (2,))(scores)))
        mixed = MatMul()(reshape(weights, shared, -1, k.shape[1]), v)
        return mul(reshape(mixed, *q.shape[:2], -1), div(1, Reduce("sum", (2,))(weights)))

    def flops(self, result: Tensor) -> int:
        q, k = result.inputs[:2]
        return 2 * (q.size + result.size) * k.shape[1]


@dataclass(frozen=True)
class Rotary(Operator):
    """Turns pairs of channels, on the last axis, by an angle each.

    Inputs: x (..., depth), and the cosines and sines, which broadcast to (..., depth / 2).
    Pair p is channels (2p, 2p + 1) where `interleaved` is set, and (p, p + depth / 2) otherwise.
    """

    interleaved: bool = True

    def infer(self, *inputs: Tensor) -> TensorSpec:
        x, cos, sin = inputs
        _check_float(*inputs)
        pairs = (*x.shape[:-1], x.shape[-1] // 2) if x.rank and x.shape[-1] % 2 == 0 else None
        if pairs is None or broadcast_shape(cos.shape, sin.shape, pairs) != pairs:
            raise NetworkError(f"cosines {cos} and sines {sin} do not fit the channel pairs of {x}")
        return TensorSpec(x.shape, FLOAT)

    def reference(self, *inputs: Array) -> Array:
        x, cos, sin = align(*inputs)
        a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else np.split(x, 2, -1)
        turned = np.stack([a * cos - b * sin, a * sin + b * cos], -1 if self.interleaved else -2)
        return turned.reshape(*turned.shape[:-2], -1)

    def expand(self, *inputs: Tensor) -> Tensor:
        """x * cos + (x with each pair swapped) * (-sin, sin)."""
        x, cos, sin = inputs
        pairs = x.shape[-1] // 2
        split, side = ((pairs, 2), -1) if self.interleaved else ((2, pairs), -2)

        def per_channel(table: Tensor, signs: tuple[int, int]) -> Tensor:
            table = Broadcast((*table.shape[:-1], pairs))(table)
            lead = table.shape[:-1]
            column = reshape(table, *lead, *((pairs, 1) if self.interleaved else (1, pairs)))
            return reshape(mul(column, np.reshape(signs, (2,) if self.interleaved else (2, 1))), *lead, -1)

        paired = reshape(x, *x.shape[:-1], *split)
        swapped = reshape(Slice(paired.rank + side, range(1, -1, -1))(paired), *x.shape)
        return add(mul(x, per_channel(cos, (1, 1))), mul(swapped, per_channel(sin, (-1, 1))))


def reduce(kind: Any, x: Tensor, axes: Iterable[int], *, keep: bool = False) -> Tensor:
    """`kind` is one of Reduce's. Without `keep`, the reduced axes are dropped."""
    reduced = tuple(sorted(axis_of(x, axis) for axis in axes))
    y = Reduce(kind, reduced)(x)
    return y if keep else reshape(y, *(n for axis, n in enumerate(x.shape) if axis not in reduced))
