"""Fails a position whose result would depend on a float that its integer type cannot hold, which ONNX leaves undefined.

Models often make such an integer and then discard it, as `log2(x).long().clamp(min=0)` does where x is 0. So the
integer arithmetic after a cast is done twice, with a different substitute for each such float, and the two must agree.
"""

import numpy as np

from clpool.network import layers
from clpool.network.conditions import Require
from clpool.network.graph import FLOAT, Graph, Tensor, constant
from clpool.network.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import MatMul, Reduce
from clpool.network.windows import Conv, Pool

_MOVEMENTS = (Broadcast, Concat, Reshape, Slice, Transpose, Cast)
_STAY_FINITE = frozenset({"add", "sub", "mul", "min", "max", "round", "relu", "prelu", "sigmoid", "tanh"})
_PROBLEM = "a float that is NaN or out of range is cast to an integer"


def with_checked_casts(graph: Graph) -> Graph:
    if not any(map(_truncates, graph.tensors)):
        return graph
    readers, outputs, finite = graph.readers(), set(graph.outputs.values()), _finite(graph)
    twins: dict[Tensor, Tensor] = {}

    def replace(new: Tensor, old: Tensor) -> Tensor | None:
        if _truncates(old) and not (old.inputs[0] in finite and _is_clipped(old)):
            new, twin = _with_substitutes(new)
        elif new.op is not None and any(x in twins for x in old.inputs):
            twin = new.op(*(twins.get(was, x) for x, was in zip(new.inputs, old.inputs, strict=True)))
        else:
            return None
        if old in outputs or not all(map(_is_integer_arithmetic, readers[old])):
            return Require(_PROBLEM)(new, layers.apply("equal", new, twin))
        twins[old] = twin
        return new

    return graph.rewrite(replace)


def _truncates(tensor: Tensor) -> bool:
    to_integers = isinstance(tensor.op, Cast) and tensor.dtype.kind in "iu"
    return to_integers and tensor.inputs[0].dtype == FLOAT


def _is_integer_arithmetic(tensor: Tensor) -> bool:
    return tensor.dtype != FLOAT and isinstance(tensor.op, (Apply, *_MOVEMENTS))


def _with_substitutes(cast: Tensor) -> tuple[Tensor, Tensor]:
    """One saturates. The other goes about half as far, or for NaN to the opposite end."""
    (x,), low, high = cast.inputs, int(np.iinfo(cast.dtype).min), int(np.iinfo(cast.dtype).max)
    from_low, to_high = layers.apply("less_equal", low, layers.apply("ceil", x)), layers.apply("less", x, high + 1.0)
    fits = layers.apply("and", from_low, to_high)

    def substituted(above: int, below: int, nan: int) -> Tensor:
        negative = layers.apply("where", to_high, constant(cast.dtype.type(below)), nan)
        return layers.apply("where", fits, cast, layers.apply("where", from_low, above, negative))

    return substituted(high, low, low), substituted(high // 2 - 1, low // 2 + 1, high)


def _is_clipped(cast: Tensor) -> bool:
    """Whether its operand has just been limited to the range of its type, as in a quantised model."""
    (x,), limits = cast.inputs, np.iinfo(cast.dtype)
    for function in ("min", "max"):
        if x.op != Apply(function) or (bound := x.inputs[1]).value is None or bound.name:
            return False
        if not limits.min <= bound.value.min().item() <= bound.value.max().item() <= limits.max:
            return False
        x = x.inputs[0]
    return True


def _finite(graph: Graph) -> set[Tensor]:
    """The tensors that ordinary layers compute from integers and finite constants alone."""
    found: set[Tensor] = set()
    for tensor in graph.tensors:
        match tensor.op:
            case None:
                safe = tensor.value is not None and bool(tensor.name or np.isfinite(tensor.value).all())
            case Apply(function):
                safe = function in _STAY_FINITE or (function == "div" and tensor.inputs[1].static)
            case op:
                safe = isinstance(op, (*_MOVEMENTS, Conv, MatMul, Pad, Pool, Reduce))
        if tensor.dtype != FLOAT or (safe and found.issuperset(tensor.inputs)):
            found.add(tensor)
    return found
