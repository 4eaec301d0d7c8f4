"""Indices that number the positions, as in `x[arange(len(x)), squares]`.

Exporters use them to have each position index its own rows. Such a value is held as it is for the first position,
with its `drift`: what each later position adds. Only linear operators keep that exact, and only a gather or a scatter
that drifts by exactly one position's rows may consume it.
"""

from dataclasses import replace

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.node import OPERATORS, Node, Result
from clpool.formats.onnx.values import Value, line_up, mixing
from clpool.network import layers
from clpool.network.graph import constant, placeholder

_MOVES: tuple[str, ...] = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Tile")
_MOVES += ("Transpose", "Unsqueeze")
_SUMS = ("Add", "Concat", "Sub")


def _refusal() -> NetworkError:
    return NetworkError("it mixes positions with each other: its result depends on their order in the batch")


def has_numbering(node: Node) -> bool:
    return node.type not in ("Shape", "Size") and any(isinstance(x, Value) and x.drift is not None for x in node.inputs)


def translate_numbered(node: Node) -> Result:
    """The result of a node with an input that drifts."""
    values = [x for x in node.inputs if isinstance(x, Value)]
    drifting = [x.drift is not None for x in values]
    if len(values) < len(node.inputs) or any(x.by_size is not None for x in values if node.type not in _MOVES):
        raise _refusal()
    if node.type in ("Gather", "GatherND") and drifting == [False, True]:
        return _own_rows(node, *values)
    if node.type == "ScatterND" and drifting == [False, True, False]:
        return _own_writes(node, *values)
    if node.type == "Max":  # PyTorch takes it only to learn the shape that indices broadcast to
        first = _translate(node, values)
        return replace(first, drift=placeholder(first.shape, first.dtype))
    if node.type in _SUMS:
        drifts = [_drift(x) for x in values]
    elif sum(drifting) == 1 and (node.type == "Mul" or (node.type in _MOVES and drifting[0])):
        drifts = [x if x.drift is None else _drift(x) for x in values]
    else:
        raise _refusal()
    first, drift = _translate(node, values), _translate(node, drifts)
    if not drift.tensor.static or first.dtype.kind != "i" or first.dtype.itemsize < 4:
        raise _refusal()
    return replace(first, drift=drift.tensor)


def _translate(node: Node, inputs: list[Value]) -> Value:
    result = OPERATORS[node.type](node.with_inputs(inputs))
    if not isinstance(result, Value):
        raise _refusal()
    return result


def _drift(x: Value) -> Value:
    return Value(x.drift or compose.broadcast(Value(constant(np.zeros((), x.dtype))), x.shape).tensor, x.batch)


def _own_rows(node: Node, x: Value, indices: Value) -> Value:
    _check_drift(node, x, indices)
    return _translate(node, [Value(x.tensor), Value(indices.tensor, indices.batch)])


def _own_writes(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    _check_drift(node, x, indices)
    last = indices.rank - 1
    if not indices.has_batch_on(*range(last)) or updates.has_batch_on(*range(last, updates.rank)):
        raise mixing(x)
    (at, new), _ = line_up([indices, updates], [[*range(last), -1], list(range(updates.rank))])
    return Value(_translate(node, [Value(x.tensor), Value(at), Value(new)]).tensor, x.batch)


def _check_drift(node: Node, x: Value, indices: Value) -> None:
    """Each position must reach exactly its own rows of `x`."""
    if x.batch is None or indices.drift is None or not indices.drift.static:
        raise _refusal()
    # For each of the numbers that make up one index, the axis that it counts along.
    if node.type == "Gather":
        axes = np.array([x.axis(node.attribute("axis"))])
    else:
        axes = node.attribute("batch_dims", 0) + np.arange(indices.shape[-1])
    on_batch, rows = axes == x.batch.axis, x.shape[x.batch.axis]
    if x.batch.outer != 1 or not on_batch.any() or (node.fixed(indices.drift) != on_batch * rows).any():
        raise mixing(x)
    if (
        indices.tensor.static
        and node.fixed(layers.apply("and", layers.apply("less", indices.tensor, 0), on_batch)).any()
    ):
        raise mixing(x)
