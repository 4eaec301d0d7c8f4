"""Finds the tensors that may hold masks: the -inf or -1e9 by which networks rule out moves and attention keys."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from clpool.network.accuracy import MASK_LEVEL
from clpool.network.conditions import Double, Require
from clpool.network.graph import FLOAT, Graph, Tensor
from clpool.network.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import Reduce, Softmax

_VIEWS = (Broadcast, Reshape, Slice, Transpose)
_MOVEMENTS = (*_VIEWS, Concat, Gather, Pad, Cast, Double, Require)
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "min", "max", "where"})
_FEWEST_GATED = 4  # tensors that a board's mask multiplies: at least a trunk's and each head's


def maskable(graph: Graph, sources: Callable[[Tensor], Iterable[Tensor]] = lambda x: x.inputs) -> set[Tensor]:
    """A mask starts at an input, a huge constant or a logarithm, and lasts until a layer or an activation.

    `sources` gives the operands from which a tensor could take one.
    """
    found: set[Tensor] = set()
    for tensor in graph.tensors:
        inherits = passes_masks(tensor) and found.intersection(sources(tensor))
        if tensor.dtype == FLOAT and (_starts(tensor) or inherits):
            found.add(tensor)
    return found


def maskable_outputs(graph: Graph) -> set[str]:
    """The outputs in which an infinity may be meant."""
    tensors = maskable(graph)
    return {name for name, tensor in graph.outputs.items() if tensor in tensors}


def passes_masks(tensor: Tensor) -> bool:
    """Whether a mask in an operand is still one in the result."""
    op = tensor.op
    if isinstance(op, Apply):
        return op.function in _ARITHMETIC
    return isinstance(op, (*_MOVEMENTS, Reduce)) or (isinstance(op, Softmax) and op.log)


def gates(graph: Graph) -> set[Tensor]:
    """Factors that are 0 or at least 1: casts, and a plane of an input that multiplies every channel in many layers."""
    factors = [(x, viewed(x), t) for t in graph.tensors if t.op == Apply("mul") for x in t.inputs if not x.static]
    planes = [(x, source) for x, source, product in factors if source.op is None and 1 < x.size < product.size]
    uses = Counter(source for _, source in planes)
    casts = {x for x, source, _ in factors if isinstance(source.op, Cast)}
    return casts | {x for x, source in planes if uses[source] >= _FEWEST_GATED}


def viewed(x: Tensor) -> Tensor:
    """The tensor that it is a view of."""
    while isinstance(x.op, _VIEWS):
        x = x.inputs[0]
    return x


def _starts(tensor: Tensor) -> bool:
    if tensor.value is not None:
        # A large weight array is a layer's, and too costly to search at every swap.
        searched = not tensor.name or tensor.size <= 1 << 14
        return searched and bool(np.abs(tensor.value).max() >= -MASK_LEVEL)
    if isinstance(tensor.op, Pad):
        return abs(tensor.op.fill) >= -MASK_LEVEL
    return tensor.op is None or tensor.op == Apply("log")
