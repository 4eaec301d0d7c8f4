"""Reductions and softmax."""

import math
from typing import Literal

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.operators.indexing import take_along
from clpool.formats.onnx.values import NoElements, Value, counting, keep_apart, wrap_axes
from clpool.network.graph import FLOAT, INT64, constant
from clpool.network.selection import TopIndices

_PLAIN = {"Sum": "sum", "Prod": "prod", "Max": "max", "Min": "min"}
_LARGEST = float(np.finfo(FLOAT).max)


def _reduce(kind: str, x: Value, axes: list[int]) -> Value:
    match kind:
        case "Mean" if x.dtype == FLOAT:
            return compose.reduce("mean", x, axes)
        case "Mean":
            total = compose.reduce("sum", x if x.dtype.itemsize == 8 else compose.cast(x, INT64), axes)
            return compose.cast(apply("div", total, math.prod(x.shape[axis] for axis in axes)), x.dtype)
        case "L1":
            return compose.reduce("sum", apply("abs", x), axes)
        case "SumSquare":
            return compose.reduce("sum", apply("mul", x, x), axes)
        case "L2":
            return compose.cast(apply("sqrt", _reduce("SumSquare", compose.cast(x, FLOAT), axes)), x.dtype)
        case "LogSum":
            return apply("log", compose.reduce("sum", x, axes))
        case "LogSumExp":
            peak = compose.reduce("max", compose.cast(x, FLOAT), axes)
            peak = apply("where", apply("less_equal", apply("abs", peak), _LARGEST), peak, 0)
            return apply("add", _reduce("LogSum", apply("exp", apply("sub", x, peak)), axes), peak)
    return compose.reduce(_PLAIN[kind], x, axes)


@translates(*(f"Reduce{kind}" for kind in (*_PLAIN, "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")))
def reduction(node: Node) -> Result:
    x = node.input(0)
    axes = wrap_axes(node.integers(1, "axes"), x.rank)
    if not axes and not node.attribute("noop_with_empty_axes"):
        axes = list(range(x.rank))
    y = _reduce(node.type.removeprefix("Reduce"), x, axes)
    return y if node.attribute("keepdims") else compose.squeeze(y, *axes)


@translates("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node) -> Result:
    x = node.real(0)
    return compose.reduce("max" if node.type == "GlobalMaxPool" else "mean", x, range(2, x.rank))


def _place_of(extreme: Literal["max", "min"], x: Value, axis: int, last: bool = False) -> Value:
    """A NaN counts as the extreme, as in NumPy and PyTorch."""
    hits = apply("equal", x, compose.reduce(extreme, x, [axis]))
    if x.dtype == FLOAT:
        hits = apply("or", hits, apply("not", apply("equal", x, x)))
    candidates = apply("where", hits, counting(x.shape[axis], x.rank - axis - 1), 0 if last else x.shape[axis] - 1)
    return compose.reduce("max" if last else "min", candidates, [axis])


@translates("ArgMax", "ArgMin")
def arg_extreme(node: Node) -> Result:
    x = node.input(0)
    axis, last = x.axis(node.attribute("axis")), node.attribute("select_last_index")
    y = _place_of("max" if node.type == "ArgMax" else "min", x, axis, last)
    return y if node.attribute("keepdims") else compose.squeeze(y, axis)


@translates("TopK")
def top(node: Node) -> list[Result]:
    x = node.input(0)
    axis, counts = x.axis(node.attribute("axis")), node.integers(1, "k")
    if len(counts) != 1:
        raise NetworkError(f"it needs one k, not {counts}")
    if counts == [0]:
        raise NoElements("it picks no elements")
    largest = bool(node.attribute("largest", 1))
    indices = compose.along(x, [axis], lambda tensor, at: TopIndices(at[0], counts[0], largest)(tensor))
    return [Value(take_along(x.tensor, Value(indices.tensor), axis), x.batch), indices]


def _distribution(node: Node, x: Value, axis: int) -> Value:
    if node.type != "Hardmax":
        return compose.softmax(x, axis, node.type == "LogSoftmax")
    return compose.cast(apply("equal", _place_of("max", x, axis), counting(x.shape[axis], x.rank - axis - 1)), FLOAT)


@translates("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: Node) -> Result:
    x = node.real(0)
    axis = x.axis(node.attribute("axis"))
    if node.opset >= 13:
        return _distribution(node, x, axis)
    # Older opsets take all the axes from `axis` on as one.
    keep_apart(x, *range(axis, x.rank))
    y = _distribution(node, compose.regroup(x, axis, x.rank, -1), axis)
    return compose.regroup(y, axis, axis + 1, *x.shape[axis:])


@translates("CumSum", "CumProd")
def running_total(node: Node) -> Result:
    x, axes = node.input(0), node.integers(1)
    if len(axes) != 1:
        raise NetworkError(f"it needs one axis, not {axes}")
    axis, reverse = x.axis(axes[0]), node.attribute("reverse")
    keep_apart(x, axis)
    extent = x.shape[axis]
    combine, identity = ("add", 0) if node.type == "CumSum" else ("mul", 1)

    def shifted(y: Value, distance: int) -> Value:
        filler = Value(constant(np.full((), identity, x.dtype)))
        filler = Value(compose.broadcast(filler, (*x.shape[:axis], distance, *x.shape[axis + 1 :])).tensor, x.batch)
        if distance == extent:
            return filler
        kept = compose.take(y, range(distance, extent) if reverse else range(extent - distance), axis)
        return compose.concat([kept, filler] if reverse else [filler, kept], axis)

    y = shifted(x, 1) if node.attribute("exclusive") else x
    for step in range(math.ceil(math.log2(extent))):
        y = apply(combine, y, shifted(y, 1 << step))
    return y
