"""Finds where a graph cannot bear extra rounding error, and keeps an fp16 overflow visible.

A kernel that stores a value too large for fp16 stores NaN, which then reaches the outputs of that position alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clpool.network import layers
from clpool.network.graph import FLOAT, Graph, Tensor
from clpool.network.masks import maskable
from clpool.network.pointwise import FUNCTIONS, Apply, Cast
from clpool.network.reductions import Attention, MatMul, Reduce
from clpool.network.windows import Conv

_ROUNDING = frozenset({"floor", "ceil", "round", "sign", "fmod"})
_BOUNDED = frozenset({"tanh", "sigmoid", "erf", "sin", "cos", "atan"})


@dataclass(frozen=True)
class Numerics:
    exact: set[Tensor]
    """Tensors that lead to a comparison or a rounding, where the least error can change a result by a whole step."""
    sensitive: set[Tensor]
    """Those, and feature maps that lead to a bounded function such as tanh.

    Winograd's error follows the largest value in a patch. A bounded function shrinks that value, and not the error.
    """
    wide: set[Tensor]
    """Tensors to store in fp32 at any precision: masks, and the direct operands of comparisons and roundings."""


def analyse(graph: Graph) -> Numerics:
    exact = _upstream(graph, _is_step, lambda _: True)
    bounded = _upstream(graph, _is_bounded, lambda x: not isinstance(x.op, MatMul | Attention) and not _pools(x))
    return Numerics(exact, exact | bounded, maskable(graph) | _upstream(graph, _is_step, lambda x: not _is_gemm(x)))


def can_report_overflow(graph: Graph) -> bool:
    """False for a network whose outputs are all integers or booleans, which have no NaN."""
    return any(y.dtype == FLOAT for y in graph.outputs.values())


def expose_overflow(graph: Graph) -> Graph:
    """The graph, changed so that a NaN which a comparison or a cast would hide reaches every float output."""
    after_gemm: set[Tensor] = set()
    hidden: dict[Tensor, None] = {}
    for tensor in graph.tensors:
        if not tensor.static and (_is_gemm(tensor) or after_gemm.intersection(tensor.inputs)):
            after_gemm.add(tensor)
            if tensor.dtype != FLOAT:
                hidden.update((x, None) for x in tensor.inputs if x.dtype == FLOAT and x in after_gemm)
    if not hidden:
        return graph
    flag = layers.tensor(0)
    for x in hidden:
        flag = layers.add(flag, layers.reduce("sum", _zero_or_nan(x), range(x.rank)) if x.rank else _zero_or_nan(x))
    outputs = {name: layers.add(y, flag) if y.dtype == FLOAT else y for name, y in graph.outputs.items()}
    return Graph(graph.inputs, outputs)


def _zero_or_nan(x: Tensor) -> Tensor:
    return layers.apply("where", layers.apply("equal", x, x), 0, np.nan)


def _upstream(graph: Graph, starts: Callable[[Tensor], bool], passes: Callable[[Tensor], bool]) -> set[Tensor]:
    """The float operands of each tensor that `starts`, and their operands in turn through each that `passes`."""
    found: set[Tensor] = set()
    for tensor in reversed(graph.tensors):
        if not tensor.static and (starts(tensor) or (tensor in found and passes(tensor))):
            found.update(x for x in tensor.inputs if x.dtype == FLOAT and not x.static)
    return found


def _is_step(tensor: Tensor) -> bool:
    if isinstance(tensor.op, Apply):
        return tensor.op.function in _ROUNDING or FUNCTIONS[tensor.op.function].compares
    return isinstance(tensor.op, Cast) and tensor.dtype != FLOAT


def _is_bounded(tensor: Tensor) -> bool:
    return isinstance(tensor.op, Apply) and tensor.op.function in _BOUNDED


def _is_gemm(tensor: Tensor) -> bool:
    return isinstance(tensor.op, Conv | MatMul | Attention)


def _pools(tensor: Tensor) -> bool:
    """Whether it combines the whole board, so that its result follows the largest value too."""
    return isinstance(tensor.op, Reduce) and tensor.shape[1:] == (1,) * (tensor.rank - 1)
