"""Finds the positions that are too small for fp16, whose numbers below 6e-5 lose their digits one by one.

That loss is an absolute error of 3e-8, which the next bias drowns. So only a path with no bias on it matters, from a
source of small values to an output or to something that magnifies them, such as a normalisation. Most networks have no
such path, and get no alarm. Layers scale all positions alike, so one alarm at a source covers the layers after it.
"""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np

from clpool.compiler.fusion import HALF_FROM
from clpool.compiler.ops import HALF
from clpool.network import layers
from clpool.network.accuracy import masked
from clpool.network.graph import BOOL, FLOAT, Array, Graph, Tensor, constant, static_value
from clpool.network.marks import any_alarm
from clpool.network.masks import gates, viewed
from clpool.network.movement import Gather, Slice
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import Attention, MatMul, Normalize, Softmax
from clpool.network.selection import TopIndices
from clpool.network.windows import Conv

_DECAYS = frozenset({"exp", "sigmoid", "softplus"})  # tiny for operands of ordinary size
_FAR_FROM_ZERO = frozenset({"cos", "cosh", "acos", "acosh", "log", "floor", "ceil", "round", "sign"})  # or exactly 0
_MAGNIFIES = frozenset({"log", "sqrt", "pow", "floor", "ceil", "sign"})
_MOST_BRANCH_GAIN = 4
_MOST_INNER_FLOOR = 16  # times the least normal number
_ROW_MARGIN = 16  # a row this far below the floor is still right to a hundredth


def underflow_alarms(graph: Graph, scale: float) -> list[Tensor]:
    """Alarms for a graph whose halves are stored divided by `scale`."""
    least = float(np.finfo(HALF).smallest_normal) * scale
    masks = gates(graph)
    gains = _unbiased(graph, masks, least)
    # With so small an epsilon, one small row becomes full size, whatever the others hold.
    norms = {
        t.inputs[0]: t.op.axes
        for t in graph.tensors
        if isinstance(t.op, Normalize) and t.op.epsilon < least**2 and t.inputs[0] in gains
    }
    # Such a row may be all zeros by then, so its source is checked too, each element or each row by itself.
    by_rows = any(len(axes) < sum(extent > 1 for extent in x.shape) for x, axes in norms.items())
    alarms = []
    for tensor, floor in _floors(graph, masks, gains, least).items():
        if tensor.op is None:  # the check at load has inputs of 1, and so answers for those
            alarms.append(_alarm(tensor, range(tensor.rank), min(floor, 1.0)))
            alarms += [_alarm(tensor, (), min(floor, 1.0) / _ROW_MARGIN)] if by_rows else []
        elif _is_embedding(tensor):
            alarms += _embedding_alarms(tensor, min(floor, _MOST_INNER_FLOOR * least), by_rows)
        elif _is_source(tensor, masks):  # computed afresh, since what is stored may have become 0
            alarms.append(_alarm(tensor.op(*tensor.inputs), range(tensor.rank), min(floor, _MOST_INNER_FLOOR * least)))
    return alarms + [_alarm(x, axes, least / 4) for x, axes in norms.items()] + _mask_alarms(graph, masks, least)


def _mask_alarms(graph: Graph, masks: Collection[Tensor], least: float) -> list[Tensor]:
    """A plane that was taken for a board's mask must be large enough to multiply a value at every one of its uses."""
    factors = (x for t in graph.tensors if _function(t) == "mul" for x in t.inputs if x in masks)
    uses = Counter(_plane(x) for x in factors if viewed(x).op is None)
    return [_alarm(plane, range(plane.rank), least ** (1 / count)) for plane, count in uses.items()]


def _plane(x: Tensor) -> Tensor:
    """The input, or the slice of one, that x has the elements of."""
    while x.op is not None and not isinstance(x.op, Slice):
        x = x.inputs[0]
    return x


def _alarm(x: Tensor, axes: range | tuple[int, ...], floor: float) -> Tensor:
    """For a largest magnitude between 0 and `floor`. It has no comparison, which would rule out Winograd's method."""
    size = layers.apply("abs", x)
    peak = layers.reduce("max", size, axes) if axes else size
    # As a weight, the floor is in no kernel's source, and a swap builds nothing.
    share = layers.apply("min", layers.div(peak, constant(floor, "underflow floor")), 1)
    return _alarm_for_fractions(share)


def _alarm_for_fractions(share: Tensor) -> Tensor:
    return any_alarm(layers.apply("sqrt", layers.mul(share, layers.sub(share, 1))))


def _embedding_alarms(lookup: Tensor, floor: float, by_rows: bool) -> list[Tensor]:
    """The table may be stored in halves, so its rows are judged now. It needs no alarm if none of them is tiny."""
    assert isinstance(lookup.op, Gather)
    table, indices = lookup.inputs
    others = [axis for axis in range(table.rank) if axis != lookup.op.axis]
    peaks = layers.reduce("max", layers.apply("abs", table), others) if others else layers.apply("abs", table)
    large = layers.cast(layers.apply("less_equal", constant(floor, "underflow floor"), peaks), FLOAT)
    shares = layers.mul(layers.add(layers.apply("sign", peaks), large), 0.5)  # 0 for zeros, a half for a tiny row, or 1
    if not (static_value(shares) % 1).any():
        return []
    picked = Gather(0)(shares, indices)
    whole = picked if by_rows or not picked.rank else layers.reduce("max", picked, range(picked.rank))
    return [_alarm_for_fractions(whole)]


def _unbiased(graph: Graph, masks: Collection[Tensor], least: float) -> dict[Tensor, float]:
    """The tensors that can be tiny throughout a position, each with the most that it magnifies an earlier one."""
    gains: dict[Tensor, float] = {}
    for tensor in graph.tensors:
        if tensor.static or tensor.dtype != FLOAT:
            continue
        # A cast may give zeros.
        if tensor.op is None or isinstance(tensor.op, Cast) or _is_embedding(tensor) or _function(tensor) in _DECAYS:
            gains[tensor] = 1
        elif small := [x for x in _factors(tensor, masks) if x in gains]:
            gain = max(1, *(gains[x] * _gain(tensor, x) for x in small))
            terms = tensor.inputs if _function(tensor) in ("add", "sub") else ()
            if all(x in gains or (x.static and _size(_without_masks(static_value(x))) < least * gain) for x in terms):
                gains[tensor] = gain
    return gains


def _floors(graph: Graph, masks: Collection[Tensor], gains: dict[Tensor, float], least: float) -> dict[Tensor, float]:
    """For each tensor whose size matters, the least that keeps all the halves after it normal."""
    readers, outputs = graph.readers(), set(graph.outputs.values())
    places = {tensor: place for place, tensor in enumerate(graph.tensors)}
    floors = dict.fromkeys((y for y in graph.outputs.values() if y in gains), 0.0)
    for tensor in reversed(graph.tensors):
        for x in gains.keys() & _magnified(tensor):
            floors.setdefault(x, 0)
        if (operand := _normalised(tensor)) and operand in gains:
            # The result counts as full size, so a large epsilon must not leave it less than the root of `least`.
            epsilon = tensor.op.epsilon if isinstance(tensor.op, Normalize) else 0
            floors[operand] = max(floors.get(operand, 0), least, math.sqrt(least * epsilon))
        if tensor not in floors:
            continue
        kept = tensor.op is not None and tensor.size >= HALF_FROM and len(readers[tensor]) + (tensor in outputs) > 1
        factors = [x for x in _factors(tensor, masks) if x in gains]
        small = [x for x in factors if not _is_branch(x, tensor, gains, places)]
        layer = any(t in floors and isinstance(t.op, Conv | MatMul | Attention) for t in (tensor, *readers[tensor]))
        if kept or layer or small != factors or (_is_embedding(tensor) and tensor.inputs[0].size >= HALF_FROM):
            floors[tensor] = max(floors[tensor], least)
        floor = floors[tensor] ** (1 / len(small)) if isinstance(tensor.op, MatMul) else floors[tensor]
        for x in small:
            floors[x] = max(floors.get(x, 0), floor / gain if (gain := _gain(tensor, x)) else 0)
    return {tensor: floors[tensor] for tensor in graph.tensors if floors.get(tensor)}


def _function(tensor: Tensor) -> str:
    return tensor.op.function if isinstance(tensor.op, Apply) else ""


def _is_embedding(tensor: Tensor) -> bool:
    return isinstance(tensor.op, Gather) and tensor.inputs[0].static


def _is_source(tensor: Tensor, masks: Collection[Tensor]) -> bool:
    """Whether it can be far smaller than its operands."""
    match tensor.op:
        case Apply("mul"):
            return not any(x.static or x in masks for x in tensor.inputs)
        case Apply(function):
            return function in _DECAYS or function == "pow"
    return isinstance(tensor.op, Slice) and tensor.inputs[0].op is None


def _factors(tensor: Tensor, masks: Collection[Tensor]) -> tuple[Tensor, ...]:
    """The operands that can make it tiny by being so."""
    match tensor.op:
        case _ if isinstance(tensor.op, Softmax) or _normalised(tensor):
            return ()
        case Attention():
            return tensor.inputs[2:3]
        case Apply("mul"):
            return tuple(x for x in tensor.inputs if x not in masks)
        case Apply("div" | "pow"):
            return tensor.inputs[:1]
    return () if _function(tensor) in _DECAYS | _FAR_FROM_ZERO else tensor.inputs


def _magnified(tensor: Tensor) -> tuple[Tensor, ...]:
    """The operands whose relative error it can turn into an absolute one."""
    if _function(tensor) == "div":
        return tensor.inputs[1:]
    steps = isinstance(tensor.op, TopIndices) or tensor.dtype == BOOL
    return tensor.inputs if steps or _function(tensor) in _MAGNIFIES else ()


def _normalised(tensor: Tensor) -> Tensor | None:
    """The operand that it divides by something computed, however that is spelled."""
    match tensor.op, tensor.inputs:
        case Normalize(), (x,):
            return x
        case Apply("div"), (x, divisor) if not divisor.static:
            return x
        case Apply("mul"), (a, b):
            for x, factor in (a, viewed(b)), (b, viewed(a)):
                if not factor.static and _function(factor) == "div" and factor.inputs[0].static:
                    return x
    return None


def _is_branch(x: Tensor, total: Tensor, gains: dict[Tensor, float], places: dict[Tensor, int]) -> bool:
    """Whether x is added to a tensor that it was computed from, which then drowns its error as a bias would."""
    if _function(total) != "add" or (skip := total.inputs[total.inputs[0] is x]) not in gains or skip is x:
        return False
    seen, frontier = {x}, {x}
    while frontier := {y for t in frontier for y in t.inputs if places[y] >= places[skip]} - seen:
        seen |= frontier
    return skip in seen and gains[x] <= _MOST_BRANCH_GAIN * gains[skip]


def _gain(tensor: Tensor, x: Tensor) -> float:
    """About how many times as large it is as its operand x."""
    function, weights = _function(tensor), next((w for w in tensor.inputs if w.static), None)
    if weights is not None and isinstance(tensor.op, Conv | MatMul):
        return _size(static_value(weights)) * math.sqrt(tensor.op.flops(tensor) / (2 * tensor.size))
    if weights is not None and function in ("mul", "div"):
        size = _size(static_value(weights))
        return 1 / size if function == "div" and size else size
    return 1


def _without_masks(values: Array) -> Array:
    return np.where(masked(values), 0, values)


def _size(values: Array) -> float:
    """The root mean square, in one pass, since a swap waits for it."""
    flat = values.ravel("K")
    return math.sqrt(np.vdot(flat, flat) / flat.size)
