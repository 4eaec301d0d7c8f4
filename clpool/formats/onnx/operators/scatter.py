"""Writes into a tensor."""

import math
from typing import Any

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.operators.indexing import coordinates_of, flat_index
from clpool.formats.onnx.values import Batch, Empty, Value, elements, follows_weights, keep_apart, line_up
from clpool.network import layers
from clpool.network.graph import FLOAT, Tensor, constant
from clpool.network.movement import Broadcast
from clpool.network.selection import Scatter


def _scatter(node: Node, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The operands have the shapes that the graph's Scatter takes."""
    reduction = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if indices.static and not follows_weights(indices):
        indices = constant(elements(indices))
    if reduction != "mean":
        if data.dtype.kind == "b" and reduction != "none":
            logical: Any = "min" if reduction in ("mul", "min") else "max"
            return layers.cast(
                Scatter(logical)(layers.cast(data, np.uint8), indices, layers.cast(updates, np.uint8)), bool
            )
        return Scatter(reduction)(data, indices, updates)
    wide = data.dtype if data.dtype == FLOAT or data.dtype.itemsize == 8 else np.dtype(np.int64)
    one = constant(np.ones((), wide))
    total = Scatter("add")(layers.cast(data, wide), indices, layers.cast(updates, wide))
    count = Scatter("add")(Broadcast(data.shape)(one), indices, Broadcast(updates.shape)(one))
    mean = layers.div(total, count)
    if data.dtype.kind == "i":  # it rounds down, and a division toward zero
        mean = layers.sub(mean, layers.cast(layers.apply("less", layers.apply("fmod", total, count), 0), wide))
    return layers.cast(mean, data.dtype)


def _check_batches(batch: Batch | None, *operands: Value) -> None:
    """An operand with no batch of its own must be a constant with a row for each position."""
    if batch is not None and not batch.size and any(x.batch is None for x in operands):
        raise NetworkError(f"it mixes positions with each other: the batches of {', '.join(map(str, operands))} differ")


@translates("Scatter", "ScatterElements")
def scatter_elements(node: Node) -> Result:
    if isinstance(node.maybe_empty(1), Empty):
        return node.maybe_empty(0)
    x, indices, updates = map(node.input, range(3))
    axis = x.axis(node.attribute("axis"))
    if not x.rank == indices.rank == updates.rank:
        raise NetworkError(f"cannot write {updates} into {x} at indices {indices}")
    for operand in (x, indices, updates):
        keep_apart(operand, axis)
    (data, at, new), batch = line_up([x, indices, updates], [list(range(x.rank))] * 3)
    _check_batches(batch, x, indices, updates)
    others = [i for i in range(x.rank) if i != axis]
    if at.shape != new.shape or any(at.shape[i] > data.shape[i] for i in others):
        raise NetworkError(f"cannot write {updates} into {x} at indices {indices}")
    if batch is not None and any(y.extents[batch.axis] != x.extents[batch.axis] for y in (indices, updates)):
        raise NetworkError(f"it mixes positions with each other: the batches of {x} and {indices} do not line up")

    def write(whole: Tensor) -> Tensor:
        """The indices may cover only a corner of the other axes."""
        if (short := next((i for i in others if at.shape[i] < whole.shape[i]), None)) is not None:
            corner = write(layers.take(whole, range(at.shape[short]), short))
            return layers.concat([corner, layers.take(whole, range(at.shape[short], whole.shape[short]), short)], short)
        lines = (layers.reshape(y, math.prod(at.shape[:axis]), y.shape[axis], -1) for y in (whole, at, new))
        return layers.reshape(_scatter(node, *lines), *whole.shape)

    return Value(write(data), batch)


@translates("ScatterND")
def scatter_nd(node: Node) -> Result:
    if isinstance(node.maybe_empty(2), Empty):
        return node.maybe_empty(0)
    x, indices, updates = map(node.input, range(3))
    last = indices.axis(-1)
    depth = indices.shape[last]
    misfit = NetworkError(f"cannot write {updates} into {x} at indices {indices}")
    if depth > x.rank or updates.rank != last + x.rank - depth:
        raise misfit
    keep_apart(x, *range(depth))
    keep_apart(indices, *range(indices.rank))
    keep_apart(updates, *range(last))
    places = [[*[-1] * indexed, *range(depth, x.rank)] for indexed in (depth, last)]
    (data, new), batch = line_up([x, updates], places)
    _check_batches(batch, x, updates)
    if new.shape != (*indices.shape[:last], *data.shape[depth:]):
        raise misfit
    flat = flat_index(data.shape, coordinates_of(indices.tensor, data.shape[:depth])).tensor
    width = math.prod(data.shape[depth:])
    rows = (layers.reshape(data, 1, -1, width), layers.reshape(flat, 1, -1, 1), layers.reshape(new, 1, -1, width))
    return Value(layers.reshape(_scatter(node, *rows), *data.shape), batch)
