"""Joins the dense layers that make an attention's queries, keys and values, and splits those of a gated unit."""

from collections.abc import Callable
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

    @property
    def weights_axis(self) -> int:
        """The same channels in the weights."""
        return 0 if isinstance(self.op, Conv) else 1


def join_projections(graph: Graph) -> tuple[Graph, set[Tensor]]:
    """The new graph, and the joined layers' results, which are worth storing whole."""
    siblings: dict[Tensor, dict[Tensor, _Dense]] = {}
    for tensor in graph.tensors:
        if isinstance(tensor.op, Attention):
            origins = dict.fromkeys(_origin(x, _turns) for x in tensor.inputs[:3])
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


def split_gates(graph: Graph) -> Graph:
    """A layer for each half, where one layer's halves are multiplied, as in SwiGLU. The product is then an epilogue."""
    readers, outputs = graph.readers(), set(graph.outputs.values())
    halves: set[Tensor] = set()
    for tensor in graph.tensors:
        if tensor.op == Apply("mul"):
            first, second = (_origin(x, lambda y: isinstance(y.op, Apply)) for x in tensor.inputs)
            if _is_half(first) and _is_half(second) and (whole := first.inputs[0]) not in outputs:
                halves |= {first, second} if set(readers[whole]) == {first, second} and first is not second else set()

    def replace(new: Tensor, old: Tensor) -> Tensor | None:
        if old not in halves or not isinstance(new.op, Slice) or (dense := _as_dense(new.inputs[0])) is None:
            return None
        product = dense.op(dense.source, Slice(dense.weights_axis, new.op.indices)(dense.weights))
        return layers.add(product, Slice(0, new.op.indices)(dense.bias)) if dense.bias else product

    return graph.rewrite(replace)


def _is_half(tensor: Tensor) -> bool:
    """Whether it is half the channels of a layer's result."""
    if not isinstance(tensor.op, Slice) or (dense := _as_dense(whole := tensor.inputs[0])) is None:
        return False
    return tensor.op.axis == dense.axis and 2 * tensor.size == whole.size


def _origin(tensor: Tensor, passes: Callable[[Tensor], bool], steps: int = _MOST_STEPS) -> Tensor:
    """The one tensor that it comes from, through constants and operators that `passes` accepts."""
    if not steps or not passes(tensor) or _as_dense(tensor):
        return tensor
    origins = {_origin(x, passes, steps - 1) for x in tensor.inputs if not x.static}
    return origins.pop() if len(origins) == 1 else tensor


def _turns(tensor: Tensor) -> bool:
    """Whether it could be part of a rotary embedding."""
    return isinstance(tensor.op, Reshape | Transpose | Slice) or tensor.op in (Apply("mul"), Apply("add"))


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
    weights = layers.concat([part.weights for part in parts.values()], first.weights_axis)
    product = first.op(first.source, weights)
    if all(part.bias is None for part in parts.values()):
        return product
    biases = [part.bias or layers.tensor(np.zeros(_bias_shape(result, part), FLOAT)) for result, part in parts.items()]
    return layers.add(product, layers.concat(biases, 0))
