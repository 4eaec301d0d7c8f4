"""Makes an index out of range, or a broken condition, mark its own position and leave the rest of the batch alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from clpool.network import layers
from clpool.network.conditions import Require
from clpool.network.graph import FLOAT, Array, Graph, Tensor, evaluate, in_order, static_value
from clpool.network.marks import alarm_unless, with_marks
from clpool.network.movement import Broadcast, Concat, Gather, Reshape, Slice, Transpose, stray_index
from clpool.network.network import Network
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import Reduce
from clpool.network.selection import Scatter, TopIndices

Bounds = tuple[float, float]


class GuardedIndices:
    """`graph` reads element 0 for an index that is out of range, and has no Require. `alarms` tell what that hides.

    Indices that are sure to be in range cost nothing.
    """

    def __init__(self, graph: Graph) -> None:
        self.alarms: list[Tensor] = []
        self._checks: list[tuple[Tensor, Callable[[Array], str | None]]] = []
        self._safe: dict[tuple[Tensor, int], Tensor] = {}
        lookups = [t for t in graph.tensors if isinstance(t.op, Gather | Scatter) and not t.inputs[1].static]
        bounds = _bounds([t.inputs[1] for t in lookups])
        doubtful = {t for t in lookups if not _within(bounds[t.inputs[1]], _extent(t))}
        self.graph = graph.rewrite(lambda new, old: self._guard(new) if old in doubtful else self._require(new))

    def strays(self, inputs: Mapping[str, Array]) -> dict[int, str]:
        """By row, what is wrong with each of these positions that raises an alarm."""
        found: dict[int, str] = {}
        names = {x: name for name, x in self.graph.inputs.items()}
        given = {x: inputs[name].astype(x.dtype, copy=False) for x, name in names.items()}
        for (tensor, check), rows in zip(self._checks, evaluate([x for x, _ in self._checks], given), strict=True):
            for row, values in enumerate(rows):
                if row not in found and (problem := check(values)):
                    sources = ", ".join(repr(names[x]) for x in in_order([tensor]) if x in names)
                    found[row] = f"{problem}; it comes from input {sources}"
        return found

    def _guard(self, lookup: Tensor) -> Tensor:
        data, indices, *updates = lookup.inputs
        if (key := (indices, extent := _extent(lookup))) not in self._safe:
            limits = np.iinfo(indices.dtype)
            clipped = layers.clip(indices, max(-extent, limits.min), min(extent - 1, limits.max))
            inside = layers.apply("equal", clipped, indices)
            self.alarms.append(alarm_unless(inside))
            self._checks.append((indices, partial(stray_index, extent=extent)))
            self._safe[key] = layers.apply("where", inside, indices, 0)
        assert lookup.op is not None
        return lookup.op(data, self._safe[key], *updates)

    def _require(self, tensor: Tensor) -> Tensor | None:
        if not isinstance(op := tensor.op, Require):
            return None
        x, condition = tensor.inputs
        if not condition.static:
            self.alarms.append(alarm_unless(condition))
            self._checks.append((condition, lambda holds: None if holds.all() else op.problem))
        return x


class MarkingReference:
    """As `network.reference`, but a position with an index out of range is marked, as it is on a device."""

    def __init__(self, network: Network) -> None:
        guarded = GuardedIndices(network._graph)
        self.strays = guarded.strays
        self._outputs = network.outputs
        self._network = Network(with_marks(guarded.graph, guarded.alarms), network.description)

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return {name: y.view(self._outputs[name].dtype) for name, y in self._network.reference(inputs).items()}


def _extent(lookup: Tensor) -> int:
    return lookup.inputs[0].shape[lookup.op.axis if isinstance(lookup.op, Gather) else 1]


def _within(bounds: Bounds, extent: int) -> bool:
    return -extent <= bounds[0] <= bounds[1] < extent


def _bounds(results: Sequence[Tensor]) -> dict[Tensor, Bounds]:
    """What each integer is sure to lie between. It proves the results of ArgMax, TopK and a clamp to be in range.

    A float has no bounds, since it may be NaN.
    """
    found: dict[Tensor, Bounds] = {}
    for tensor in in_order(results):
        low, high = whole = _range_of_type(tensor)
        if tensor.dtype != FLOAT and tensor.static:
            low, high = (value := static_value(tensor)).min().item(), value.max().item()
        elif tensor.dtype != FLOAT:
            low, high = _follow(tensor, [found[x] for x in tensor.inputs]) or whole
        found[tensor] = (low, high) if whole[0] <= low <= high <= whole[1] else whole  # past that, it may wrap
    return found


def _range_of_type(x: Tensor) -> Bounds:
    if x.dtype == FLOAT:
        return -math.inf, math.inf
    return (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _follow(tensor: Tensor, operands: list[Bounds]) -> Bounds | None:
    lows, highs = [low for low, _ in operands], [high for _, high in operands]
    match tensor.op:
        case Broadcast() | Gather() | Reshape() | Slice() | Transpose() | Require() | Reduce("min" | "max"):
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
        case Apply("add"):
            return sum(lows), sum(highs)
        case Apply("mul"):
            products = [a * b for a in operands[0] for b in operands[1]]
            return min(products), max(products)
    return None
