"""Finds run-time indices that are out of range, which kernels clamp without a word."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from clpool.network import layers
from clpool.network.graph import FLOAT, Array, Graph, Tensor, evaluate, in_order, static_value
from clpool.network.marks import alarm_unless, with_marks
from clpool.network.movement import Broadcast, Concat, Gather, Reshape, Slice, Transpose, stray_index
from clpool.network.network import Network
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


class GuardedIndices:
    """`graph` reads element 0 for an index that is out of range, and `alarms` tell where it did.

    Indices that are sure to be in range cost nothing.
    """

    def __init__(self, graph: Graph) -> None:
        self.alarms: list[Tensor] = []
        self._checked: dict[tuple[Tensor, int], Tensor] = {}
        lookups = [t for t in graph.tensors if isinstance(t.op, Gather | Scatter) and not t.inputs[1].static]
        bounds = _bounds([t.inputs[1] for t in lookups])
        doubtful = {t for t in lookups if not _within(bounds[t.inputs[1]], _extent(t))}
        self.graph = graph.rewrite(lambda new, old: self._guard(new) if old in doubtful else None)

    def strays(self, inputs: Mapping[str, Array]) -> dict[int, str]:
        """By row, what is wrong with each of these positions that has an index out of range."""
        found: dict[int, str] = {}
        names = {x: name for name, x in self.graph.inputs.items()}
        given = {x: inputs[name].astype(x.dtype, copy=False) for x, name in names.items()}
        for (tensor, extent), rows in zip(self._checked, evaluate([x for x, _ in self._checked], given), strict=True):
            for row, indices in enumerate(rows):
                if row not in found and (problem := stray_index(indices, extent)):
                    sources = ", ".join(repr(names[x]) for x in in_order([tensor]) if x in names)
                    found[row] = f"{problem}; it comes from input {sources}"
        return found

    def _guard(self, lookup: Tensor) -> Tensor:
        data, indices, *updates = lookup.inputs
        if (key := (indices, extent := _extent(lookup))) not in self._checked:
            limits = np.iinfo(indices.dtype)
            clipped = layers.clip(indices, max(-extent, limits.min), min(extent - 1, limits.max))
            inside = layers.apply("equal", clipped, indices)
            self.alarms.append(alarm_unless(inside))
            self._checked[key] = layers.apply("where", inside, indices, 0)
        assert lookup.op is not None
        return lookup.op(data, self._checked[key], *updates)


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
