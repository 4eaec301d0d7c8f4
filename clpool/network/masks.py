"""Finds the tensors that may hold masks: the -inf or -1e9 by which networks rule out moves and attention keys."""

import numpy as np

from clpool.network.accuracy import MASK_LEVEL
from clpool.network.conditions import Double, Require
from clpool.network.graph import FLOAT, Graph, Tensor
from clpool.network.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import Reduce, Softmax

_MOVEMENTS = (Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose, Cast, Double, Require)
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "min", "max", "where"})


def maskable(graph: Graph) -> set[Tensor]:
    """A mask starts at an input, a huge constant or a logarithm, and lasts until a layer or an activation."""
    found: set[Tensor] = set()
    for tensor in graph.tensors:
        if tensor.dtype == FLOAT and (_starts(tensor) or (passes_masks(tensor) and found.intersection(tensor.inputs))):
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


def _starts(tensor: Tensor) -> bool:
    if tensor.value is not None:
        # A large weight array is a layer's, and too costly to search at every swap.
        searched = not tensor.name or tensor.size <= 1 << 14
        return searched and bool(np.abs(tensor.value).max() >= -MASK_LEVEL)
    if isinstance(tensor.op, Pad):
        return abs(tensor.op.fill) >= -MASK_LEVEL
    return tensor.op is None or tensor.op == Apply("log")
