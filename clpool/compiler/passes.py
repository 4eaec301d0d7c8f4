"""Graph-to-graph rewrites. Static tensors stay unevaluated: lowering folds each into one constant.

Folding moves a result by a few units in its last place. It is left out wherever that could matter: with constants so
large or small that they round or overflow the operand, and ahead of a comparison or a rounding.
"""

from collections.abc import Callable

import numpy as np

from clpool.compiler.patterns import plain_forms, recognise
from clpool.network import layers
from clpool.network.graph import FLOAT, Graph, Tensor, static_value, weight_names
from clpool.network.movement import Gather, Reshape, Transpose
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import Attention, MatMul, Softmax
from clpool.network.windows import Conv

_LARGEST_SHIFT = 256.0  # adding this much rounds an operand by 2e-5, a small part of the fp32 tolerance
_SCALES = (2.0**-10, 2.0**12)  # a scale's largest element; between these, ordinary weights stay in fp16's range
_STEPS = frozenset({"floor", "ceil", "round", "sign", "fmod", "equal", "less", "less_equal"})


def is_weight(tensor: Tensor) -> bool:
    """Whether a static tensor depends on a named constant, which a swap may replace."""
    return bool(weight_names(tensor))


def ahead_of_steps(graph: Graph) -> set[Tensor]:
    """The tensors that reach a comparison or a rounding with no further layer between, so that their last bits count.

    A layer's result may be among them; its operands are not.
    """
    found: set[Tensor] = set()
    for tensor in reversed(graph.tensors):
        op = tensor.op
        step = (isinstance(op, Apply) and op.function in _STEPS) or (isinstance(op, Cast) and op.dtype != FLOAT)
        if step or (tensor in found and not isinstance(op, Conv | MatMul | Attention)):
            found.update(x for x in tensor.inputs if x.dtype == FLOAT)
    return found


def simplify(graph: Graph) -> Graph:
    """Fold scales and shifts into the layers before them, and recognise operators that are spelled out."""
    graph = plain_forms(graph)
    graph = recognise(graph, ahead_of_steps(graph))
    readers, outputs = graph.readers(), set(graph.outputs.values())
    rewriter, exact = _Rewriter(), ahead_of_steps(graph)

    def replace(new: Tensor, old: Tensor) -> Tensor:
        if not new.static and new.dtype == FLOAT and old not in exact:
            rules: tuple[Callable[[Tensor], Tensor | None], ...] = (
                rewriter.fold_scale,
                rewriter.fold_shift,
                rewriter.find_attention,
            )
            new = next((found for rule in rules if (found := rule(new))), new)
        if len(readers[old]) + (old in outputs) > 1:
            rewriter.shared.add(new)
        return new

    return graph.rewrite(replace)


def _with_static(tensor: Tensor, function: str) -> tuple[Tensor, Tensor] | None:
    """(x, c) where the tensor is x + c for "add", or x * c for "mul", however it is spelled, and c is static."""
    if not isinstance(tensor.op, Apply) or len(tensor.inputs) != 2:
        return None
    x, c = tensor.inputs
    if tensor.op.function == function and x.static:
        x, c = c, x
    if not c.static or x.shape != tensor.shape:
        return None
    if tensor.op.function == function:
        return x, c
    if (function, tensor.op.function) == ("add", "sub"):
        return x, layers.apply("neg", c)
    return (x, layers.div(1, c)) if (function, tensor.op.function) == ("mul", "div") else None


def _foldable(tensor: Tensor, function: str) -> tuple[Tensor, Tensor] | None:
    """As `_with_static`, where the constant is of ordinary size."""
    if found := _with_static(tensor, function):
        low, high = _SCALES if function == "mul" else (0, _LARGEST_SHIFT)
        if low <= np.abs(static_value(found[1])).max() <= high:
            return found
    return None


def _long_axes(tensor: Tensor) -> list[int]:
    return [extent for extent in tensor.shape if extent > 1]


def _only_along(c: Tensor, x: Tensor, axis: int) -> bool:
    """Whether c, broadcast against x, varies along that axis alone."""
    return c.size == ((1,) * (x.rank - c.rank) + c.shape)[axis]


def _shared_heads(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values from before a gather that repeats each head for a group of queries, as Attention does."""

    def repeats(x: Tensor) -> int:
        if x.op != Gather(0) or not (indices := x.inputs[1]).static or indices.rank != 1:
            return 0
        count = indices.size // x.inputs[0].shape[0]
        return count if np.array_equal(static_value(indices), np.arange(x.inputs[0].shape[0]).repeat(count)) else 0

    return (k.inputs[0], v.inputs[0]) if repeats(k) == repeats(v) > 0 else (k, v)


class _Rewriter:
    """The rules that take a tensor apart, and so must leave alone what something else reads."""

    def __init__(self) -> None:
        self.shared: set[Tensor] = set()

    def fold_shift(self, tensor: Tensor) -> Tensor | None:
        outer = _foldable(tensor, "add")
        if outer and outer[0] not in self.shared and (inner := _foldable(outer[0], "add")):
            return layers.add(inner[0], layers.add(inner[1], outer[1]))
        return None

    def fold_scale(self, tensor: Tensor) -> Tensor | None:
        found = _foldable(tensor, "mul")
        return self._scaled(*found) if found else None

    def _scaled(self, x: Tensor, c: Tensor) -> Tensor | None:
        """x * c with no multiplication of its own, if c can go into x's weights."""
        if x in self.shared:
            return None
        if shifted := _foldable(x, "add"):
            inner = self._scaled(shifted[0], c)
            return layers.add(inner, layers.mul(shifted[1], c)) if inner else None
        if scaled := _foldable(x, "mul"):
            return layers.mul(scaled[0], layers.mul(scaled[1], c))
        match x.op:
            case Conv() if _only_along(c, x, 0):
                return x.op(x.inputs[0], layers.mul(x.inputs[1], layers.reshape(c, -1, 1, 1, 1)))
            case MatMul() if x.inputs[1].static and _only_along(c, x, -1):
                return x.op(x.inputs[0], layers.mul(x.inputs[1], layers.reshape(c, -1)))
            case Reshape() if len(_long_axes(x)) == 1 and _long_axes(x) == _long_axes(x.inputs[0]):
                source = x.inputs[0]
                inner = self._scaled(source, layers.reshape(c, *(source.shape if c.size > 1 else ())))
                return x.op(inner) if inner else None
        return None

    def _scaled_terms(self, x: Tensor, c: Tensor) -> Tensor | None:
        """x * c for one number c, where x is a sum of two scaled terms, as a rotary embedding is."""
        if x.op != Apply("add") or x in self.shared or not _foldable(layers.mul(x, c), "mul"):
            return None
        first, second = (self._scaled(term, c) for term in x.inputs)
        return layers.add(first, second) if first and second else None

    def find_attention(self, tensor: Tensor) -> Tensor | None:
        """softmax(q k' * scale + bias) v, with the scale and the bias optional."""
        if not isinstance(tensor.op, MatMul) or tensor.rank != 3:
            return None
        weights, v = tensor.inputs
        if weights.op != Softmax(2) or weights in self.shared or v.rank != 3:
            return None
        scores = weights.inputs[0]
        splits: list[tuple[Tensor, ...]] = [(scores,)]
        if scores.op == Apply("add") and scores not in self.shared:
            splits = [scores.inputs, scores.inputs[::-1]]
        for product, *bias in splits:
            factor, found = None, _with_static(product, "mul")
            if found and found[1].size == 1 and product not in self.shared:
                product, factor = found
            if not isinstance(product.op, MatMul) or product in self.shared or product.shape != scores.shape:
                continue
            q, turned = product.inputs
            if q.rank == turned.rank == 3 and q.shape[0] == tensor.shape[0] and turned.shape[0] == v.shape[0]:
                if factor and is_weight(factor):
                    q, factor = self._scaled_terms(q, factor) or layers.mul(q, factor), None
                scale = static_value(factor).item() if factor else 1.0
                turn = Transpose((0, 2, 1))
                k = turned.inputs[0] if turned.op == turn else turn(turned)
                return Attention(scale)(q, *_shared_heads(k, v), *bias)
        return None
