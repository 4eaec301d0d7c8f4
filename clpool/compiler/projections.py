"""Joins the dense layers that make an attention's queries, keys and values into one."""

from typing import NamedTuple

import numpy as np

from clpool.network import layers
from clpool.network.graph import FLOAT, Graph, Shape, Tensor
from clpool.network.movement import Reshape, Slice, Transpose
from clpool.network.pointwise import Apply
from clpool.network.reductions import Attention, MatMul
from clpool.network.windows import Conv

_MOST_STEPS = 10  # between a projection and its attention; a rotary embedding takes seven


class _Dense(NamedTuple):
    """A product with weights, or a convolution."""

    op: MatMul | Conv
    source: Tensor
    weights: Tensor
    bias: Tensor | None

    @property
    def axis(self) -> int:
        """The result's channels."""
        return 0 if isinstance(self.op, Conv) else self.source.rank - 1


def join_projections(graph: Graph) -> tuple[Graph, set[Tensor]]:
    """The new graph, and the joined layers' results, which are worth storing whole."""
    siblings: dict[Tensor, dict[Tensor, _Dense]] = {}
    for tensor in graph.tensors:
        if isinstance(tensor.op, Attention):
            origins = dict.fromkeys(_origin(x, _MOST_STEPS) for x in tensor.inputs[:3])
            parts = {x: dense for x in origins if (dense := _as_dense(x))}
            if len(parts) == len(origins) > 1 and len({(part.op, part.source) for part in parts.values()}) == 1:
                siblings.update(dict.fromkeys(parts, parts))
    joined: dict[tuple[Tensor, ...], Tensor] = {}

    def replace(new: Tensor, old: Tensor) -> Tensor | None:
        if old not in siblings or (dense := _as_dense(new)) is None:
            return None
        results, axis = tuple(siblings[old]), dense.axis
        if results not in joined:
            joined[results] = _join(dense, siblings[old])
        start = sum(result.shape[axis] for result in results[: results.index(old)])
        return Slice(axis, range(start, start + old.shape[axis]))(joined[results])

    return graph.rewrite(replace), set(joined.values())


def _origin(tensor: Tensor, steps: int) -> Tensor:
    """The one tensor that it comes from through views and arithmetic with constants, such as a rotary embedding."""
    passes = isinstance(tensor.op, Reshape | Transpose | Slice) or tensor.op in (Apply("mul"), Apply("add"))
    if not steps or not passes or _as_dense(tensor):
        return tensor
    origins = {_origin(x, steps - 1) for x in tensor.inputs if not x.static}
    return origins.pop() if len(origins) == 1 else tensor


def _as_dense(tensor: Tensor) -> _Dense | None:
    product, bias = sorted(tensor.inputs, key=lambda x: x.static) if tensor.op == Apply("add") else (tensor, None)
    op = product.op
    if not isinstance(op, MatMul | Conv) or product.static or not product.inputs[1].static:
        return None
    dense = _Dense(op, product.inputs[0], product.inputs[1], bias)
    plain = op.groups == 1 if isinstance(op, Conv) else dense.weights.rank == 2
    return dense if plain and (bias is None or (bias.static and bias.shape == _bias_shape(product, dense))) else None


def _bias_shape(result: Tensor, dense: _Dense) -> Shape:
    return (result.shape[dense.axis], *(1,) * (result.rank - 1 - dense.axis))


def _join(first: _Dense, parts: dict[Tensor, _Dense]) -> Tensor:
    weights = layers.concat([part.weights for part in parts.values()], 0 if isinstance(first.op, Conv) else 1)
    product = first.op(first.source, weights)
    if all(part.bias is None for part in parts.values()):
        return product
    biases = [part.bias or layers.tensor(np.zeros(_bias_shape(result, part), FLOAT)) for result, part in parts.items()]
    return layers.add(product, layers.concat(biases, 0))
