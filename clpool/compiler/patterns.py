"""Recognises operators that an exporter has spelled out: powers, activations, norms and fixed shuffles.

A pattern may rest on the value of a weight, such as an epsilon. Each version of a network is matched afresh.
"""

from collections.abc import Collection

import numpy as np

from clpool.network import layers
from clpool.network.conditions import Double
from clpool.network.graph import FLOAT, Graph, Tensor, static_value
from clpool.network.movement import Gather, Slice
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import Normalize, Reduce

_GATE_SCALES = (2.0**-6, 2.0**6)


def plain_forms(graph: Graph) -> Graph:
    """Rewrites that round no result differently, or make it more exact."""
    return graph.rewrite(lambda tensor, _: None if tensor.static else _plain_form(tensor))


def recognise(graph: Graph, exact: Collection[Tensor]) -> Graph:
    """Rewrites that move a result by a few units in its last place, and so leave the `exact` tensors alone."""

    def replace(new: Tensor, old: Tensor) -> Tensor | None:
        if new.static or new.dtype != FLOAT or old in exact:
            return None
        return _gated_activation(new) or _mish_from_exp(new) or _norm(new)

    return graph.rewrite(replace)


def _plain_form(tensor: Tensor) -> Tensor | None:
    match tensor.op, tensor.inputs:
        case Double() | Cast(), (x, *_):  # only the reference has doubles
            return layers.cast(x, tensor.dtype)
        case Apply("pow"), (x, exponent) if x.shape == tensor.shape:
            square = layers.mul(x, x)
            powers = {0.5: layers.apply("sqrt", x), 1: x, 2: square, 3: layers.mul(square, x)}
            return powers.get(_number(exponent))
        case Gather(axis), (x, indices) if indices.static and indices.shape == (x.shape[axis],):
            return _swapped(x, axis, static_value(indices).tolist())
    return None


def _swapped(x: Tensor, axis: int, indices: list[int]) -> Tensor | None:
    """As a view, where a gather swaps neighbours or halves, as in a rotary embedding. Kernels read that in vectors."""
    half = len(indices) // 2
    for split, side in ((half, 2), 1), ((2, half), 0):
        if indices == np.flip(np.arange(2 * half).reshape(split), side).ravel().tolist():
            paired = layers.reshape(x, *x.shape[:axis], *split, *x.shape[axis + 1 :])
            return layers.reshape(Slice(axis + side, range(1, -1, -1))(paired), *x.shape)
    return None


def _gated_activation(tensor: Tensor) -> Tensor | None:
    """x * sigmoid(c x) or x * tanh(softplus(c x)). With a c of 8, KataGo keeps its activations within fp16."""
    for x, gate in _either_way(tensor, "mul"):
        name, inner = "silu", _operand(gate, "sigmoid")
        if inner is None:
            name, inner = "mish", _operand(_operand(gate, "tanh"), "softplus")
        if inner is x:
            return layers.apply(name, x)
        for y, c in _either_way(inner, "mul"):
            if inner and y is x and _GATE_SCALES[0] <= _number(c) <= _GATE_SCALES[1]:
                return layers.mul(layers.apply(name, inner), layers.div(1, c))
    return None


def _mish_from_exp(tensor: Tensor) -> Tensor | None:
    """x / (1 + 2 / (e (e + 2))), where e is exp(x), as Lc0 writes it."""
    if tensor.op != Apply("div"):
        return None
    x, divisor = tensor.inputs
    for e, other in _either_way(_divisor_of(2, _plus(divisor, 1)), "mul"):
        if _operand(e, "exp") is x and _plus(other, 2) is e and x.shape == tensor.shape:
            return layers.apply("mish", x)
    return None


def _norm(tensor: Tensor) -> Tensor | None:
    """x / sqrt(mean(x x) + epsilon), or x times the reciprocal of that root. x may be y - mean(y)."""
    quotients = [(x, _divisor_of(1, factor)) for x, factor in _either_way(tensor, "mul")]
    for x, root in [tensor.inputs] if tensor.op == Apply("div") else quotients:
        for mean, epsilon in _either_way(_operand(root, "sqrt"), "add"):
            if not (isinstance(op := mean.op, Reduce) and op.kind == "mean" and _number(epsilon) >= 0):
                continue
            if x and x.shape == tensor.shape and (x, x) in _either_way(mean.inputs[0], "mul"):
                centred = x.op == Apply("sub") and (x.inputs[1].op, x.inputs[1].inputs) == (op, x.inputs[:1])
                return Normalize(op.axes, _number(epsilon), centred)(x.inputs[0] if centred else x)
    return None


def _number(x: Tensor) -> float:
    """NaN, unless it is one static number."""
    return float(static_value(x).item()) if x.static and x.size == 1 else np.nan


def _operand(x: Tensor | None, function: str) -> Tensor | None:
    return x.inputs[0] if x and x.op == Apply(function) else None


def _either_way(x: Tensor | None, function: str) -> list[tuple[Tensor, Tensor]]:
    """Its two operands in both orders, if it is that function."""
    return [(x.inputs[0], x.inputs[1]), (x.inputs[1], x.inputs[0])] if x and x.op == Apply(function) else []


def _plus(x: Tensor | None, number: float) -> Tensor | None:
    """y, if x is y + number."""
    return next((y for y, c in _either_way(x, "add") if _number(c) == number), None)


def _divisor_of(number: float, x: Tensor | None) -> Tensor | None:
    """y, if x is number / y."""
    return x.inputs[1] if x and x.op == Apply("div") and _number(x.inputs[0]) == number else None
