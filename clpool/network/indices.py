"""Finds run-time indices that are out of range, which kernels clamp without a word."""

import math
from collections.abc import Sequence

import numpy as np

from clpool.network.graph import FLOAT, Array, Graph, Tensor, evaluate, in_order, static_value
from clpool.network.movement import Broadcast, Concat, Gather, Reshape, Slice, Transpose
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import Reduce
from clpool.network.selection import Scatter, TopIndices

Bounds = tuple[float, float]

_CHEAP_WORK = 1 << 10  # elements and flops for one position


class IndexCheck:
    """Computes, with NumPy, those of a graph's indices that might be out of range. It reports only the first one."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = list(graph.inputs.values())
        self._names = {x: name for name, x in graph.inputs.items()}
        extents: dict[Tensor, int] = {}
        for tensor in graph.tensors:
            if isinstance(tensor.op, Gather | Scatter) and not (indices := tensor.inputs[1]).static:
                extent = tensor.inputs[0].shape[tensor.op.axis if isinstance(tensor.op, Gather) else 1]
                extents[indices] = min(extent, extents.get(indices, extent))
        bounds = _bounds(list(extents))
        self._all = {x: n for x, n in extents.items() if not -n <= bounds[x][0] <= bounds[x][1] < n}
        self._cheap = {x: n for x, n in self._all.items() if _is_cheap(x)}
        self._sources = {False: set(in_order(self._cheap)), True: set(in_order(self._all))}

    def check(self, inputs: Sequence[Array], *, thorough: bool = False) -> str | None:
        """A warning if these positions have an index out of range, and none has been found before.

        Indices that follow from the inputs in a few steps cost little enough to check in every batch. `thorough` also
        checks those that take the network's layers to compute.
        """
        if not (watched := self._all if thorough else self._cheap):
            return None
        sources = {x: array for x, array in zip(self._inputs, inputs, strict=True) if x in self._sources[thorough]}
        given = {x: array.astype(x.dtype, copy=False) for x, array in sources.items()}
        for (tensor, extent), indices in zip(watched.items(), evaluate(watched, given), strict=True):
            if int(indices.min()) < -extent or int(indices.max()) >= extent:
                self._all, self._cheap = {}, {}
                names = ", ".join(repr(self._names[x]) for x in in_order([tensor]) if x in self._names)
                return (  # without the index, so that the pool can tell that another device says the same
                    f"a gather or scatter index that comes from input {names} is out of range for an axis of {extent}."
                    " Such indices are clamped to the axis. This warning is given only once"
                )
        return None


def _is_cheap(indices: Tensor) -> bool:
    steps = [t for t in in_order([indices]) if t.op is not None and not isinstance(t.op, Reshape)]
    return sum(t.size + t.op.flops(t) for t in steps if t.op is not None) <= _CHEAP_WORK


def _bounds(results: Sequence[Tensor]) -> dict[Tensor, Bounds]:
    """What each element is sure to lie between. It proves the results of ArgMax, TopK and a clamp to be in range."""
    found: dict[Tensor, Bounds] = {}
    for tensor in in_order(results):
        low, high = whole = _range_of_type(tensor)
        if not tensor.static:
            low, high = _follow(tensor, [found[x] for x in tensor.inputs]) or whole
        elif tensor.dtype != FLOAT or tensor.size == 1:
            low, high = (value := static_value(tensor)).min().item(), value.max().item()
        found[tensor] = (low, high) if whole[0] <= low <= high <= whole[1] else whole  # past that, it may wrap
    return found


def _range_of_type(x: Tensor) -> Bounds:
    if x.dtype == FLOAT:
        return -math.inf, math.inf
    return (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _follow(tensor: Tensor, operands: list[Bounds]) -> Bounds | None:
    lows, highs = [low for low, _ in operands], [high for _, high in operands]
    exact = tensor.dtype != FLOAT
    match tensor.op:
        case Broadcast() | Gather() | Reshape() | Slice() | Transpose() | Reduce("min" | "max"):
            return operands[0]
        case Cast() if tensor.dtype.kind != "b":
            return operands[0]
        case Concat():
            return min(lows), max(highs)
        case TopIndices(axis):
            return 0, tensor.inputs[0].shape[axis] - 1
        case Apply("where"):
            return min(lows[1:]), max(highs[1:])
        case Apply("min"):
            return min(lows), min(highs)
        case Apply("max"):
            return max(lows), max(highs)
        case Apply("add") if exact:
            return sum(lows), sum(highs)
        case Apply("mul") if exact:
            products = [a * b for a in operands[0] for b in operands[1]]
            return min(products), max(products)
    return None
