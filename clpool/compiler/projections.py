"""Joins the dense layers that make an attention's queries, keys and values into one."""

from typing import NamedTuple

import numpy as np

from clpool.network import layers
from clpool.network.graph import FLOAT, Graph, Tensor
from clpool.network.movement import Reshape, Slice, Transpose
from clpool.network.pointwise import Apply
from clpool.network.reductions import Attention, MatMul


class _Dense(NamedTuple):
    source: Tensor
    weights: Tensor
    bias: Tensor | None


def join_projections(graph: Graph) -> tuple[Graph, set[Tensor]]:
    """The new graph, and the joined layers' results, which are worth storing whole."""
    siblings: dict[Tensor, list[Tensor]] = {}
    for tensor in graph.tensors:
        if isinstance(tensor.op, Attention):
            results = list(dict.fromkeys(map(_before_views, tensor.inputs[:3])))
            sources = {dense.source if (dense := _as_dense(result)) else None for result in results}
            if len(results) > 1 and len(sources) == 1 and None not in sources:
                siblings.update(dict.fromkeys(results, results))
    joined: dict[tuple[Tensor, ...], Tensor] = {}

    def replace(new: Tensor, old: Tensor) -> Tensor | None:
        if old not in siblings or (dense := _as_dense(new)) is None:
            return None
        results = tuple(siblings[old])
        if results not in joined:
            joined[results] = _join(dense.source, [part for part in map(_as_dense, results) if part])
        start = sum(result.shape[-1] for result in results[: results.index(old)])
        return Slice(old.rank - 1, range(start, start + old.shape[-1]))(joined[results])

    return graph.rewrite(replace), set(joined.values())


def _before_views(tensor: Tensor) -> Tensor:
    """The tensor before any change of its shape or its scale."""
    while isinstance(tensor.op, Reshape | Transpose) or (tensor.op == Apply("mul") and tensor.inputs[1].static):
        tensor = tensor.inputs[0]
    return tensor


def _as_dense(tensor: Tensor) -> _Dense | None:
    bias = None
    if tensor.op == Apply("add"):
        product, bias = sorted(tensor.inputs, key=lambda x: x.static)
        if not bias.static or product.shape != tensor.shape or bias.shape != tensor.shape[-1:]:
            return None
        tensor = product
    if isinstance(tensor.op, MatMul) and not tensor.static and tensor.inputs[1].static and tensor.inputs[1].rank == 2:
        return _Dense(tensor.inputs[0], tensor.inputs[1], bias)
    return None


def _join(source: Tensor, parts: list[_Dense]) -> Tensor:
    product = MatMul()(source, layers.concat([part.weights for part in parts], 1))
    if all(part.bias is None for part in parts):
        return product
    biases = [part.bias or layers.tensor(np.zeros(part.weights.shape[1], FLOAT)) for part in parts]
    return layers.add(product, layers.concat(biases, 0))
