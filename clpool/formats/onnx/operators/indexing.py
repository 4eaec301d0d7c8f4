"""Operators that pick, join and pad elements."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.values import (
    MAX_COUNT,
    Empty,
    Extent,
    NoElements,
    Value,
    counting,
    elements,
    keep_apart,
    line_up,
    mixing,
    wrap_axes,
    wrap_axis,
)
from clpool.network.graph import INT64, Shape, Tensor
from clpool.network.movement import Pad

_FAR = 10**9  # what tf2onnx writes for "to the end"; other exporters write more


def _part(x: Value, indices: range, axis: int) -> Result:
    """On the batch's axis, `indices` count in a batch of one, and must cover whole copies of the batch."""
    if not indices:
        return Empty((*x.extents[:axis], Extent(0), *x.extents[axis + 1 :]), x.dtype)
    if x.batch is None or x.batch.axis != axis:
        return compose.take(x, indices, axis)
    inner = x.shape[axis] // x.batch.outer
    if indices.step != 1 or indices.start % inner or indices.stop % inner:
        raise mixing(x)
    return Value(compose.take(Value(x.tensor), indices, axis).tensor, replace(x.batch, outer=len(indices) // inner))


def _bound(x: Value, axis: int, extent: Extent) -> int:
    """An index or length along an axis, as it is in a batch of one."""
    if x.batch is None or x.batch.axis != axis:
        if extent.scaled:
            raise NetworkError(f"it mixes positions with each other: it cuts axis {axis} of {x} by the batch size")
        return extent.units
    if not extent.scaled and abs(extent.units) >= (x.extents[axis].units if x.batch.size else _FAR):
        return extent.units
    if (units := extent.per_position(x.batch)) is None:
        raise mixing(x)
    return units


@translates("Slice")
def cut(node: Node) -> Result:
    x = node.input(0)
    starts, ends = node.extents(1, "starts"), node.extents(2, "ends")
    axes = wrap_axes(node.integers(3, "axes") or list(range(len(starts))), x.rank)
    steps = node.integers(4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise NetworkError(f"starts {starts}, ends {ends}, axes {axes} and steps {steps} do not fit each other")
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        extent = x.shape[axis]
        first = max(_bound(x, axis, start), -extent)  # ONNX clamps it to the first element, also going backwards
        part = _part(x, range(extent)[first : _bound(x, axis, end) : max(-extent - 1, min(step, extent + 1))], axis)
        if isinstance(part, Empty):
            raise NoElements("its result has no elements")
        x = part
    return x


@translates("Split")
def split(node: Node) -> list[Result]:
    x, count = node.input(0), len(node.outputs)
    axis = x.axis(node.attribute("axis"))
    extent = x.shape[axis]
    sizes = [_bound(x, axis, size) for size in node.extents(1, "split")]
    if not sizes:
        if extent % count:
            keep_apart(x, axis)
        size = -(-extent // count)
        sizes = [max(0, min(size, extent - size * i)) for i in range(count)]
    if len(sizes) != count or node.attribute("num_outputs", count) != count or min(sizes) < 0 or sum(sizes) != extent:
        raise NetworkError(f"cannot split axis {axis} of {x} into {count} parts of {sizes}")
    return [_part(x, range(start, stop), axis) for start, stop in pairwise(accumulate(sizes, initial=0))]


@translates("Concat")
def concat(node: Node) -> Result:
    parts = [node.input(i) for i, x in enumerate(node.inputs) if not isinstance(x, Empty)]
    if not parts:
        raise NoElements("its inputs have no elements")
    return join(parts, parts[0].axis(node.attribute("axis")))


def join(parts: list[Value], axis: int) -> Value:
    first = parts[0]
    if first.batch is None or first.batch.axis != axis:
        return compose.concat(parts, axis)
    # Copies of the batch, one after another: the symmetries of a board, say.
    outers = [x.batch.outer if x.batch is not None and x.batch.axis == axis else 0 for x in parts]
    if not all(outers) or len({x.shape[axis] // outer for x, outer in zip(parts, outers, strict=True)}) > 1:
        raise mixing(first)
    return Value(compose.concat([Value(x.tensor) for x in parts], axis).tensor, replace(first.batch, outer=sum(outers)))


@translates("Gather")
def gather(node: Node) -> Result:
    x = node.input(0)
    return compose.gather(x, node.input(1), x.axis(node.attribute("axis")))


def _coordinate(shape: Shape, axis: int) -> Value:
    """Each element's index along one axis, ready to broadcast to `shape`."""
    return counting(shape[axis], len(shape) - axis - 1)


def _in_range(indices: Value, extent: int) -> Value:
    """Indices from 0 up to `extent`, by the rules of the graph's Gather."""
    if indices.dtype.kind != "i":
        raise NetworkError(f"indices must be signed integers, not {indices.dtype}")
    if indices.tensor.static and not -extent <= (known := elements(indices.tensor)).min() <= known.max() < extent:
        raise NetworkError(f"indices from {known.min()} to {known.max()} are outside an axis of {extent}")
    if extent <= MAX_COUNT and not indices.tensor.static:  # as a gather, so that an error gives the very index
        return compose.gather(counting(extent), indices, 0)
    indices = compose.cast(indices, INT64)
    wrapped = compose.apply("where", compose.apply("less", indices, 0), compose.apply("add", indices, extent), indices)
    inside = compose.apply("equal", compose.apply("min", compose.apply("max", wrapped, 0), extent - 1), wrapped)
    return compose.require(wrapped, inside, f"an index is out of range for an axis of {extent}")


def coordinates_of(indices: Tensor, extents: Shape) -> list[Value]:
    """The last axis of `indices` holds a coordinate for each of these extents."""
    columns = compose.unstack(Value(indices), indices.rank - 1)
    return [_in_range(column, extent) for column, extent in zip(columns, extents, strict=True)]


def flat_index(shape: Shape, coordinates: list[Value]) -> Value:
    """The place in row-major order among the leading axes of `shape`."""
    flat = coordinates[0]
    for extent, coordinate in zip(shape[1:], coordinates[1:], strict=False):
        flat = compose.apply("add", compose.apply("mul", flat, extent), coordinate)
    return flat


def _pick(data: Tensor, coordinates: list[Value]) -> Tensor:
    """Index the leading axes of `data` with one coordinate each, as NumPy does with arrays."""
    flat = flat_index(data.shape, coordinates)
    return compose.gather(compose.regroup(Value(data), 0, len(coordinates), -1), flat, 0).tensor


@translates("GatherElements")
def gather_elements(node: Node) -> Result:
    x, indices = node.input(0), node.input(1)
    axis = x.axis(node.attribute("axis"))
    keep_apart(x, axis)
    places = [-1 if i == axis else i for i in range(x.rank)]
    (data, at), batch = line_up([x, indices], [places, list(range(indices.rank))])
    if at.rank != data.rank or any(at.shape[i] > data.shape[i] for i in places if i >= 0):
        raise NetworkError(f"indices {indices} do not fit {x}")
    if batch is not None and batch.axis != axis and (x.batch is None or indices.batch is None):
        alone = indices if indices.batch is None else x
        if not batch.size or alone.shape[batch.axis] == 1:
            raise NetworkError(f"it mixes positions with each other: the batches of {x} and {indices} do not line up")
    return Value(take_along(data, _in_range(Value(at), data.shape[axis]), axis), batch)


def take_along(data: Tensor, indices: Value, axis: int) -> Tensor:
    """As numpy.take_along_axis, for indices that are in range and not negative."""
    return _pick(data, [indices if i == axis else _coordinate(indices.shape, i) for i in range(indices.rank)])


@translates("GatherND")
def gather_nd(node: Node) -> Result:
    x, indices, shared = node.input(0), node.input(1), node.attribute("batch_dims", 0)
    if not 0 <= shared < indices.rank or shared + indices.shape[-1] > x.rank:
        raise NetworkError(f"indices {indices} with {shared} shared axes do not fit {x}")
    last, end = indices.rank - 1, shared + indices.shape[-1]
    keep_apart(x, *range(shared, end))
    keep_apart(indices, last)
    places = [*range(shared), *[-1] * (end - shared), *range(last, last + x.rank - end)]
    (data, at), batch = line_up([x, indices], [places, [*range(last), -1]])
    if data.shape[:shared] != at.shape[:shared]:
        raise NetworkError(f"indices {indices} with {shared} shared axes do not fit {x}")
    coordinates = [_coordinate(at.shape[:-1], axis) for axis in range(shared)]
    return Value(_pick(data, [*coordinates, *coordinates_of(at, data.shape[shared:end])]), batch)


@translates("OneHot")
def one_hot(node: Node) -> Result:
    indices, depth, values = node.input(0), node.scalar(1), node.input(2)
    if not 1 <= depth < math.inf or values.shape != (2,):
        raise NetworkError(f"expected a positive depth and two values, got {depth} and {values}")
    axis, depth = wrap_axis(node.attribute("axis"), indices.rank + 1), int(depth)
    indices = compose.cast(compose.unsqueeze(indices, axis), INT64)
    if node.opset >= 11:
        negative = compose.apply("less", indices, 0)
        indices = compose.apply("where", negative, compose.apply("add", indices, depth), indices)
    hot = compose.apply("equal", indices, counting(depth, indices.rank - axis - 1))
    return compose.apply("where", hot, compose.take(values, range(1, 2), 0), compose.take(values, range(1), 0))


@translates("Trilu")
def triangle(node: Node) -> Result:
    x, diagonal = node.input(0), node.integers(1) or [0]
    rows, columns = x.axis(-2), x.axis(-1)
    keep_apart(x, rows, columns)
    offsets = compose.apply("sub", _coordinate(x.shape, columns), _coordinate(x.shape, rows))
    k = max(-_FAR, min(diagonal[0], _FAR))
    kept = compose.apply("less_equal", *((k, offsets) if node.attribute("upper") else (offsets, k)))
    return compose.apply("where", kept, x, 0)


@translates("Pad")
def pad(node: Node) -> Result:
    x, pads = node.input(0), node.integers(1, "pads")
    axes = wrap_axes(node.integers(3), x.rank) if node.has(3) else list(range(x.rank))
    if len(pads) != 2 * len(axes):
        raise NetworkError(f"cannot pad the axes {axes} of {x} by {pads}")
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    given = node.known(2) if node.has(2) else np.array([node.attribute("value", 0)])
    with np.errstate(all="ignore"):
        fill = given.astype(x.dtype)[0].item() if given.size else 0
    if isinstance(fill, bool):  # a graph sent to a server has only numbers here
        fill = int(fill)
    if math.isnan(fill):
        raise NetworkError("it pads with NaN")
    sides = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    widths = {
        axis: (max(before, 0), max(after, 0)) for axis, (before, after) in sides.items() if max(before, after) > 0
    }

    def crop(y: Value) -> Value:
        for axis, (before, after) in sides.items():
            if min(before, after) < 0:
                y = compose.take(y, range(y.shape[axis])[max(-before, 0) : after if after < 0 else None], axis)
        return y

    def widen(y: Value) -> Value:
        return compose.along(y, list(widths), build) if widths else y

    def build(tensor: Tensor, at: tuple[int, ...]) -> Tensor:
        placed = dict(zip(at, widths.values(), strict=True))
        return Pad(tuple(placed.get(axis, (0, 0)) for axis in range(tensor.rank)), mode, fill)(tensor)

    # Negative padding may reach into the fill on the other side. The other modes copy from what it leaves.
    return crop(widen(x)) if mode == "constant" else widen(crop(x))
