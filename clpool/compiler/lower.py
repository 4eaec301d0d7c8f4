"""Turns a prepared graph into fused ops. It names weights, and never reads them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from clpool.compiler import winograd
from clpool.compiler.elements import broadcast, padded, tap_source
from clpool.compiler.expand import MAX_OPERANDS
from clpool.compiler.fusion import Fuser, Placement, extent_of, point
from clpool.compiler.ops import (
    Buffer,
    Depthwise,
    FusedAttention,
    FusedOp,
    Gemm,
    Geometry,
    Reduction,
    RowNorm,
    WinogradInput,
    WinogradOutput,
    round_up,
)
from clpool.compiler.prepare import Prepared
from clpool.compiler.symbols import Index, literal, unflatten, variable
from clpool.compiler.targets.base import Target
from clpool.compiler.weights import Weights
from clpool.network import layers
from clpool.network.graph import FLOAT, Graph, Tensor
from clpool.network.movement import Reshape, Slice
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import Attention, MatMul, Normalize, Reduce
from clpool.network.windows import Conv, Window

_MAX_DEPTH = 12  # operators in one expression


@dataclass(frozen=True)
class Lowered:
    inputs: list[Buffer]
    outputs: list[Buffer]
    ops: list[FusedOp]


def lower(prepared: Prepared, target: Target) -> Lowered:
    graph, joined = prepared.graph, prepared.joined
    fuser = Fuser(target.real, target.skew_up_to, prepared.numerics, prepared.scale, prepared.statics, prepared.narrow)
    inputs = [_plain("input", x) for x in graph.inputs.values()]
    outputs = [_plain("output", x) for x in graph.outputs.values()]
    for x, placement in zip(graph.inputs.values(), inputs, strict=True):
        fuser.place(x, placement)
    uses, depths, operands = _count_uses(graph), dict[Tensor, int](), dict[Tensor, int]()

    def store(tensor: Tensor) -> None:
        fuser.materialise(tensor)
        del depths[tensor], operands[tensor]

    for tensor in graph.tensors:
        match tensor.op:
            case _ if tensor.static or tensor.op is None:
                pass
            case Conv(window, groups) if groups == tensor.inputs[0].shape[0] == tensor.shape[0] > 1:
                _depthwise(fuser, tensor, window)
            case Conv():
                _convolution(fuser, target, tensor, tensor.op)
            case MatMul():
                _matmul(fuser, tensor)
            case Reduce():
                _reduction(fuser, tensor, tensor.op)
            case Normalize():
                _row_norm(fuser, tensor, tensor.op)
            case Attention():
                _attention(fuser, tensor, tensor.op)
            case _:
                while (count := sum(operands.get(x, not x.static) for x in tensor.inputs)) > MAX_OPERANDS:
                    store(max(tensor.inputs, key=lambda x: operands.get(x, 0)))
                depths[tensor], operands[tensor] = 1 + max(depths.get(x, 0) for x in tensor.inputs), count
                # A plane of an input that every layer reads, such as a mask, is worth widening once too.
                costly = isinstance(tensor.op, Apply | Cast) or (
                    isinstance(tensor.op, Slice) and not tensor.inputs[0].op
                )
                if (costly and uses[tensor] > 1) or tensor in joined or depths[tensor] >= _MAX_DEPTH:
                    store(tensor)
    for x, placement in zip(graph.outputs.values(), outputs, strict=True):
        fuser.materialise(x, placement)
    return Lowered([p.buffer for p in inputs], [p.buffer for p in outputs], fuser.ops())


def _plain(role: Any, x: Tensor) -> Placement:
    """C order, as callers hold it."""
    axis = max((axis for axis, extent in enumerate(x.shape) if extent > 1), default=0)
    extent = extent_of(x.shape, axis)
    return Placement(Buffer(role, x.dtype, x.size // extent, extent, extent), x.shape, axis)


def _count_uses(graph: Graph) -> Mapping[Tensor, float]:
    """How often each tensor's elements would be computed, were it never stored."""
    readers, outputs = graph.readers(), list(graph.outputs.values())
    uses: dict[Tensor, float] = {}
    for tensor in reversed(graph.tensors):
        uses[tensor] = outputs.count(tensor)
        for reader in readers[tensor]:
            if isinstance(reader.op, Conv | MatMul | Reduce | Normalize):
                uses[tensor] += 1
            elif isinstance(reader.op, Attention):
                uses[tensor] += 1 if tensor in reader.inputs[:3] else 2
            else:
                repeats = (
                    reader.size / tensor.size if isinstance(reader.op, Slice) else max(1, reader.size / tensor.size)
                )
                uses[tensor] += repeats * (1 if isinstance(reader.op, Apply | Cast) else uses[reader])
    return uses


def _reduction(fuser: Fuser, tensor: Tensor, op: Reduce) -> None:
    (x,) = tensor.inputs
    lane, is_padded = fuser.lane_axis(x, avoid=op.axes)
    along = lane in op.axes
    reduced = [axis for axis in op.axes if axis != lane]
    axis = _plain("output", tensor).axis if along else lane
    columns = extent_of(tensor.shape, axis)
    rows = tensor.size // columns
    at = point(tensor.shape, axis, variable("m", rows), variable("n", columns))
    count, depth = math.prod(x.shape[a] for a in reduced), x.shape[lane] if along else 1
    moving = dict(zip(reduced, unflatten(variable("r", count), [x.shape[a] for a in reduced]), strict=True))
    if along:
        moving[lane] = variable("k", depth)
    term = fuser.read(x, tuple(moving.get(a, index) for a, index in enumerate(at)))
    fused = FusedOp(op.kind, rows, columns, Reduction(cast(Any, op.kind), count, depth, term))
    pad = tensor.dtype == FLOAT and not along and (is_padded or (rows == 1 and columns > 4))
    fuser.add_anchor(fused, tensor, at, fuser.temporary(tensor, axis, padded=pad))


def _row_norm(fuser: Fuser, tensor: Tensor, op: Normalize) -> None:
    (axis,) = op.axes
    columns = tensor.shape[axis]
    rows = tensor.size // columns
    at = point(tensor.shape, axis, variable("m", rows), variable("n", columns))
    fuser.precompute(tensor.inputs[0], axis, operands=2)  # such as a layer's result and its skip connection
    fused = FusedOp(f"norm {columns}", rows, columns, RowNorm(fuser.read(tensor.inputs[0], at), op.epsilon, op.center))
    fuser.add_anchor(fused, tensor, at, fuser.temporary(tensor, axis, padded=True))


def _depthwise(fuser: Fuser, tensor: Tensor, window: Window) -> None:
    x, weights = tensor.inputs
    channels, rows = x.shape[0], tensor.size // x.shape[0]
    at = point(tensor.shape, 0, variable("m", rows), variable("n", channels))
    weight = fuser.read(weights, (at[0], Index(), *unflatten(variable("t", window.taps), window.size)))
    anchor = Depthwise(Geometry(*fuser.matrix(x, 0), (x.shape[1], x.shape[2]), window), weight)
    fused = FusedOp(f"depthwise{window.size[0]}x{window.size[1]} {channels}", rows, channels, anchor)
    fuser.add_anchor(fused, tensor, at, fuser.temporary(tensor, 0, padded=True))


def _convolution(fuser: Fuser, target: Target, tensor: Tensor, op: Conv) -> None:
    x, weights = tensor.inputs
    groups, window = op.groups, op.window
    depth, columns, rows = weights.shape[1], tensor.shape[0] // groups, tensor.size // tensor.shape[0]
    geometry = Geometry(*fuser.matrix(x, 0), (x.shape[1], x.shape[2]), window)
    group = variable("g", groups)
    at = point(tensor.shape, 0, variable("m", rows), group * columns + variable("n", columns))
    source = tap_source(window, at[1], at[2], variable("t", window.taps))
    left = padded(x, group * depth + variable("k", depth), *source, 0, fuser.read)
    right = fuser.weights(weights).reshape(groups, columns, depth, window.taps).transpose(0, 3, 2, 1)
    label = f"conv{window.size[0]}x{window.size[1]} {x.shape[0]}>{tensor.shape[0]}"
    anchor = Gemm(window.taps, depth, left, right, geometry if groups == 1 else None)
    anchor = replace(anchor, exact=tensor in fuser.numerics.exact, sensitive=tensor in fuser.numerics.sensitive)
    fused = FusedOp(label, rows, columns, anchor, groups, op.flops(tensor))
    if target.splits_winograd(fused):
        fused = _winograd(fuser, fused, depth, geometry, right, target.winograd_side(geometry.places))
    fuser.add_anchor(fused, tensor, at, fuser.temporary(tensor, 0, padded=True))


def _winograd(fuser: Fuser, fused: FusedOp, depth: int, geometry: Geometry, weights: Weights, side: int) -> FusedOp:
    """Add the input transform and the products, and return the output transform."""
    patches, count = winograd.patches(geometry.places, side), (side + 2) ** 2

    def transformed(extent: int) -> Buffer:
        return Buffer("temporary", FLOAT, count * patches, extent, round_up(extent, 4))

    source, target = transformed(depth), transformed(fused.n)
    element = winograd.patch_element(geometry, variable("n", depth), side)
    fuser.add(FusedOp("winograd in", patches, depth, WinogradInput(geometry.places, side, element, source)))
    row = variable("g", count) * patches + variable("m", patches)
    left = source.load(row * source.pitch + variable("k", depth))
    anchor = Gemm(1, depth, left, winograd.transform_weights(weights, side), wide=True)
    products = FusedOp(f"winograd {depth}>{fused.n}", patches, fused.n, anchor, count, fused.flops)
    fuser.add_store(products, target, row * target.pitch + variable("n", fused.n))
    row = variable("e", count) * patches + variable("patch", patches)
    back = WinogradOutput(geometry.places, side, target.load(row * target.pitch + variable("n", fused.n)))
    return replace(fused, label="winograd out", anchor=back, flops=0, stores=[])


def _matmul(fuser: Fuser, tensor: Tensor) -> None:
    a, b = tensor.inputs
    depth, columns = b.shape[-2:]
    lane, deep = variable("n", columns), variable("k", depth)
    if b.static and b.size == depth * columns:
        groups, rows = 1, tensor.size // columns
        a, weights = _in_memory_order(fuser, a, fuser.weights(b).reshape(depth, columns))
        geometry = Geometry(*fuser.matrix(a, a.rank - 1), (1, rows), Window((1, 1)))
        at = point(tensor.shape, tensor.rank - 1, variable("m", rows), lane)
        left = fuser.read(a, point(a.shape, a.rank - 1, variable("m", rows), deep))
        anchor = Gemm(1, depth, left, weights.reshape(1, 1, depth, columns), geometry)
    else:
        groups, rows = math.prod(tensor.shape[:-2]), tensor.shape[-2]
        lead = unflatten(variable("g", groups), tensor.shape[:-2])
        at = (*lead, variable("m", rows), lane)
        for operand in (a, b):
            if not operand.static:
                fuser.matrix(operand, operand.rank - 1)
        left = fuser.read(a, broadcast((*lead, at[-2], deep), a))
        anchor = Gemm(1, depth, left, fuser.read(b, broadcast((*lead, variable("d", depth), lane), b)))
    fused = FusedOp(f"matmul {depth}>{columns}", rows, columns, anchor, groups, MatMul().flops(tensor))
    fuser.add_anchor(fused, tensor, at, fuser.temporary(tensor, tensor.rank - 1, padded=True))


def _in_memory_order(fuser: Fuser, a: Tensor, weights: Weights) -> tuple[Tensor, Weights]:
    """A flattened feature map is multiplied in the order of its memory, with the weights' rows moved to match."""
    source = a
    while isinstance(source.op, Reshape):
        source = source.inputs[0]
    if a.size != weights.shape[0] or source.rank < 2:
        return a, weights
    lane, _ = fuser.lane_axis(source)
    order = [*(axis for axis in range(source.rank) if axis != lane), lane]
    moved = weights.reshape(*source.shape, -1).move_axis(lane, -2).reshape(*weights.shape)
    return layers.reshape(layers.transpose(source, *order), 1, -1), moved


def _attention(fuser: Fuser, tensor: Tensor, op: Attention) -> None:
    q, k, v, *bias = tensor.inputs
    for operand in (q, k, v):
        if not operand.static:
            fuser.precompute(operand, 2)
    heads, queries, width = tensor.shape
    head, query, key = variable("g", heads), variable("m", queries), variable("s", k.shape[1])
    shared: Index = head // (heads // k.shape[0])
    deep, lane = variable("k", q.shape[2]), variable("n", width)
    anchor = FusedAttention(
        k.shape[1],
        q.shape[2],
        op.scale,
        fuser.read(q, (head, query, deep)),
        fuser.read(k, (shared, key, deep)),
        fuser.read(v, (shared, key, lane)),
        fuser.read(bias[0], broadcast((head, query, key), bias[0])) if bias else literal(0, FLOAT),
    )
    fused = FusedOp(f"attention {heads}x{width}", queries, width, anchor, heads, op.flops(tensor))
    fuser.add_anchor(fused, tensor, (head, query, lane), fuser.temporary(tensor, 2, padded=True))
