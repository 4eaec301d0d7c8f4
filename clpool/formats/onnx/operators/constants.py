"""Operators whose results do not depend on the elements of the network's inputs."""

import math

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.node import Known, Node, Result, translates
from clpool.formats.onnx.operators.shapes import expand
from clpool.formats.onnx.storage import graph_type
from clpool.formats.onnx.values import (
    BATCH_SIZES,
    MAX_COUNT,
    Batch,
    Empty,
    Extent,
    Value,
    counting,
    from_sizes,
    keep_apart,
)
from clpool.network.graph import FLOAT, INT64, constant


@translates("Constant")
def stored(node: Node) -> Known:
    if len(node.given) != 1:
        raise NetworkError("it needs exactly one value")
    (kind,) = node.given
    value = node.attribute(kind)
    if kind == "value":
        # Some exporters keep weights in nodes. Single numbers there are part of the architecture.
        return node.storage.read(value, str(node.outputs[0]) if any(n > 1 for n in value.dims) else "")
    if kind not in ("value_float", "value_floats", "value_int", "value_ints"):
        raise NetworkError(f"a {kind} is not supported")
    array = np.array(value, FLOAT if "float" in kind else INT64)
    return Value(constant(array)) if array.size else Empty((Extent(0),), array.dtype)


@translates("ConstantOfShape")
def filled(node: Node) -> Result:
    fill = node.storage.read(node.attribute("value")) if "value" in node.given else Value(constant(np.float32(0)))
    if not isinstance(fill, Value) or fill.tensor.size != 1:
        raise NetworkError("its value must be one number")
    extents = node.extents(0)
    if Extent(0) in extents:
        return Empty(tuple(extents), fill.dtype)
    return expand(compose.regroup(fill, 0, fill.rank), extents)


@translates("EyeLike")
def identity_matrix(node: Node) -> Result:
    x = node.input(0)
    if x.rank != 2:
        raise NetworkError(f"its input must have two axes, not {x}")
    keep_apart(x, 0, 1)
    rows, columns = counting(x.shape[0], 1), counting(x.shape[1])
    diagonal = compose.apply("equal", compose.apply("sub", columns, rows), node.attribute("k"))
    return compose.cast(diagonal, graph_type(node.attribute("dtype")) if "dtype" in node.given else x.dtype)


def _numbers(extents: list[Extent], *shape: int) -> Result:
    if not extents:
        return Empty((Extent(0),), INT64)
    columns = [extent.units * BATCH_SIZES**extent.scaled for extent in extents]
    return from_sizes(np.stack(columns, 1).reshape(len(BATCH_SIZES), *shape))


def _extents(node: Node) -> list[Extent]:
    extents = list(node.maybe_empty(0).extents)
    if max(abs(math.prod(extent.units for extent in extents)), *(abs(e.units) for e in extents), 0) >> 48:
        raise NetworkError(f"a shape of {extents} is past the limit")
    return extents


@translates("Shape")
def shape(node: Node) -> Result:
    return _numbers(_extents(node)[node.attribute("start") : node.attribute("end")], -1)


@translates("Size")
def size(node: Node) -> Result:
    extents = _extents(node)
    return _numbers([Extent(math.prod(e.units for e in extents), any(e.scaled for e in extents))])


def _numbering(node: Node) -> Value:
    """A range up to a multiple of a symbolic batch size."""
    start, limits, step = node.scalar(0), node.extents(1), node.scalar(2)
    dtype = node.maybe_empty(1).dtype
    if start or len(limits) != 1 or step < 1 or limits[0].units % step or limits[0].units > MAX_COUNT:
        raise NetworkError("it mixes positions with each other: its length is not a multiple of the batch size")
    first = np.arange(0, limits[0].units, step).astype(dtype)
    return Value(constant(first), Batch(0), drift=constant(np.full(first.shape, limits[0].units).astype(dtype)))


@translates("Range")
def steps(node: Node) -> Result:
    if any(isinstance(x, Value) and x.by_size is not None for x in node.inputs):
        return _numbering(node)
    start, limit, delta = (node.scalar(i) for i in range(3))
    dtype = node.maybe_empty(0).dtype
    if not delta or not abs((limit - start) / delta) <= MAX_COUNT:
        raise NetworkError(f"a range from {start} to {limit} in steps of {delta} is past the limit")
    count = math.ceil((limit - start) / delta)
    if count < 1:
        return Empty((Extent(0),), dtype)
    with np.errstate(all="ignore"):
        first, step = node.known(0), node.known(2)
        return Value(constant((first + np.arange(count).astype(dtype) * step).astype(dtype, copy=False)))
