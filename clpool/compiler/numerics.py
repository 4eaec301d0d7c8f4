"""Finds where a graph cannot bear extra rounding error, and keeps an fp16 overflow visible.

A kernel that stores a value too large for fp16 stores NaN, which then reaches the outputs of that position alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

from clpool.network import layers
from clpool.network.graph import FLOAT, Graph, Tensor
from clpool.network.marks import alarm_unless
from clpool.network.masks import gates, maskable
from clpool.network.movement import Reshape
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
    return Numerics(exact, exact | bounded, _holds_masks(graph) | _before_steps(graph))


def _holds_masks(graph: Graph) -> set[Tensor]:
    """An input may be a mask, but not where it gates activations or feeds a small dense layer, which `expand` has made
    a sum of products. A trunk has both, and would take twice the memory traffic in fp32.
    """
    factors = gates(graph)

    def sources(tensor: Tensor) -> list[Tensor]:
        if isinstance(tensor.op, Reduce) and tensor.op.kind == "sum" and (terms := tensor.inputs[0]).op == Apply("mul"):
            return [] if any(x.static and x.shape == terms.shape for x in terms.inputs) else [terms]
        gated = tensor.op == Apply("mul") and not any(x.static for x in tensor.inputs)
        return [x for x in tensor.inputs if not (gated and x in factors and x.size < tensor.size)]

    return maskable(graph, sources)


def keep_steps_wide(graph: Graph) -> Graph:
    """A layer copies its operand into halves, for all later readers. Give it a view to copy, where a step reads too."""
    wide = _before_steps(graph)

    def replace(new: Tensor, old: Tensor) -> Tensor | None:
        if new.op is None or not _is_gemm(old) or not wide.intersection(old.inputs):
            return None
        pairs = zip(new.inputs, old.inputs, strict=True)
        return new.op(*(Reshape(x.shape)(x) if was in wide else x for x, was in pairs))

    return graph.rewrite(replace)


def overflow_alarms(graph: Graph) -> list[Tensor]:
    """Alarms for each NaN that a comparison or a cast would hide."""
    after_gemm: set[Tensor] = set()
    hidden: dict[Tensor, None] = {}
    for tensor in graph.tensors:
        if not tensor.static and (_is_gemm(tensor) or after_gemm.intersection(tensor.inputs)):
            after_gemm.add(tensor)
            if tensor.dtype != FLOAT:
                hidden.update((x, None) for x in tensor.inputs if x.dtype == FLOAT and x in after_gemm)
    return [alarm_unless(layers.apply("equal", x, x)) for x in hidden]


def _upstream(graph: Graph, starts: Callable[[Tensor], bool], passes: Callable[[Tensor], bool]) -> set[Tensor]:
    """The float operands of each tensor that `starts`, and their operands in turn through each that `passes`."""
    found: set[Tensor] = set()
    for tensor in reversed(graph.tensors):
        if not tensor.static and (starts(tensor) or (tensor in found and passes(tensor))):
            found.update(x for x in tensor.inputs if x.dtype == FLOAT and not x.static)
    return found


def _before_steps(graph: Graph) -> set[Tensor]:
    return _upstream(graph, _is_step, lambda x: not _is_gemm(x))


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
