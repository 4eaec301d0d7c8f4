"""The operations on values that every ONNX operator is composed from. Axes are ONNX's, and never negative.

Each one carries the batch to its result or refuses to mix positions. Each also leaves one unit axis, as a rule the
batch's, out of the graph operator and puts it back with a reshape. Consecutive reshapes cancel, so the graph holds
(C, H, W) maps and plain vectors with nothing between them.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from numpy.typing import DTypeLike

from clpool.errors import NetworkError
from clpool.formats.onnx.values import Batch, Value, check_work, elements, follows_weights, keep_apart, line_up, mixing
from clpool.network import layers
from clpool.network.conditions import Require
from clpool.network.graph import Shape, Tensor, constant
from clpool.network.movement import Broadcast, Gather
from clpool.network.pointwise import broadcast_shape
from clpool.network.reductions import Normalize, Softmax


def _spare_axis(shape: Shape, busy: Collection[int] = ()) -> int | None:
    """The first unit axis that an operation does not need. A last one is what a reduction kept, and stays."""
    return next((axis for axis, n in enumerate(shape[:-1] or shape) if n == 1 and axis not in busy), None)


def _without(x: Tensor, axis: int | None, rank: int | None = None) -> Tensor:
    """With `rank`, the axis counts in a shape of that rank that `x` broadcasts to."""
    if axis is None or (own := axis - (rank or x.rank) + x.rank) < 0:
        return x
    return layers.reshape(x, *x.shape[:own], *x.shape[own + 1 :])


def _with(x: Tensor, axis: int | None) -> Tensor:
    return x if axis is None else layers.reshape(x, *x.shape[:axis], 1, *x.shape[axis:])


def _shifted(axis: int, spare: int | None) -> int:
    return axis - (spare is not None and spare < axis)


def moved(batch: Batch | None, to: Callable[[int], int]) -> Batch | None:
    return None if batch is None else replace(batch, axis=to(batch.axis))


def pointwise(build: Callable[..., Tensor], *values: Value) -> Value:
    """`build` takes the operands' tensors, and works element by element."""
    rank = max(x.rank for x in values)
    tensors, batch = line_up(list(values), [list(range(rank - x.rank, rank)) for x in values])
    spare = _spare_axis(broadcast_shape(*(x.shape for x in tensors)))
    return Value(_with(build(*(_without(x, spare, rank) for x in tensors)), spare), batch)


def apply(function: str, *operands: Value | float) -> Value:
    """One of the graph's pointwise functions. Numbers take the type of the values beside them."""

    def build(*tensors: Tensor) -> Tensor:
        rest = iter(tensors)
        return layers.apply(function, *(next(rest) if isinstance(x, Value) else x for x in operands))

    return pointwise(build, *(x for x in operands if isinstance(x, Value)))


def require(x: Value, condition: Value, problem: str) -> Value:
    """x, where a request or a swap that breaks the condition is refused."""
    if condition.tensor.static:
        check_work(condition.tensor)
    return Value(Require(problem)(x.tensor, condition.tensor), x.batch)


def cast(x: Value, dtype: DTypeLike) -> Value:
    return pointwise(lambda tensor: layers.cast(tensor, dtype), x)


def broadcast(x: Value, shape: Shape) -> Value:
    """To a shape for one position, which leaves the batch's axis as it is."""
    batch = moved(x.batch, lambda axis: axis + len(shape) - x.rank)
    if math.prod(shape) == x.tensor.size:
        return Value(layers.reshape(x.tensor, *shape), batch)
    spare = _spare_axis(shape)
    lean = tuple(n for axis, n in enumerate(shape) if axis != spare)
    return Value(_with(Broadcast(lean)(_without(x.tensor, spare, len(shape))), spare), batch)


def regroup(x: Value, start: int, stop: int, *extents: int) -> Value:
    """Put these extents in place of the axes from `start` up to `stop`. The batch may be merged, but not split."""
    tensor = layers.reshape(x.tensor, *x.shape[:start], *extents, *x.shape[stop:])
    if x.batch is None or x.batch.axis < start:
        return Value(tensor, x.batch)
    if x.batch.axis >= stop:
        return Value(tensor, replace(x.batch, axis=x.batch.axis + len(extents) - (stop - start)))
    if len(extents) != 1:
        raise mixing(x)
    return Value(tensor, replace(x.batch, axis=start, outer=x.batch.outer * math.prod(x.shape[start : x.batch.axis])))


def unsqueeze(x: Value, *axes: int) -> Value:
    """The axes count in the result."""
    for axis in sorted(axes):
        x = regroup(x, axis, axis, 1)
    return x


def squeeze(x: Value, *axes: int) -> Value:
    for axis in sorted(axes, reverse=True):
        x = regroup(x, axis, axis + 1)
    return x


def transpose(x: Value, *order: int) -> Value:
    if sorted(order) != list(range(x.rank)):
        raise NetworkError(f"{list(order)} is not an order of the axes of {x}")
    spare = _spare_axis(x.shape)
    lean = layers.transpose(_without(x.tensor, spare), *(_shifted(axis, spare) for axis in order if axis != spare))
    return Value(layers.reshape(lean, *(x.shape[axis] for axis in order)), moved(x.batch, order.index))


def along(x: Value, axes: Sequence[int], build: Callable[[Tensor, tuple[int, ...]], Tensor]) -> Value:
    """An operation across some axes that keeps the rank. `build` takes a tensor and what the axes are in it."""
    keep_apart(x, *axes)
    spare = _spare_axis(x.shape, axes)
    lean = build(_without(x.tensor, spare), tuple(_shifted(axis, spare) for axis in axes))
    return Value(_with(lean, spare), x.batch)


def reduce(kind: str, x: Value, axes: Sequence[int]) -> Value:
    """The reduced axes stay, with length 1."""
    return along(x, axes, lambda tensor, at: layers.reduce(kind, tensor, at, keep=True)) if axes else x


def softmax(x: Value, axis: int, log: bool = False) -> Value:
    return along(x, [axis], lambda tensor, at: Softmax(at[0], log)(tensor))


def normalize(x: Value, axes: Sequence[int], epsilon: float, center: bool) -> Value:
    return along(x, axes, lambda tensor, at: Normalize(at, epsilon, center)(tensor))


def take(x: Value, indices: range, axis: int) -> Value:
    return along(x, [axis], lambda tensor, at: layers.take(tensor, indices, at[0]))


def gather(x: Value, indices: Value, axis: int) -> Value:
    keep_apart(x, axis)
    end = axis + indices.rank
    places = [*range(axis), -1, *range(end, x.rank + indices.rank - 1)]
    (data, at), batch = line_up([x, indices], [places, list(range(axis, end))])
    shape = (*data.shape[:axis], *at.shape, *data.shape[axis + 1 :])
    if at.static and at.dtype.kind in "iu" and not follows_weights(at):
        known, extent = elements(at), data.shape[axis]
        if known.size == 1 and -extent <= (index := known.item()) < extent:
            one = take(Value(data), range(index % extent, index % extent + 1), axis)
            return Value(layers.reshape(one.tensor, *shape), batch)
        at = constant(known)
    spare = _spare_axis(data.shape, [axis])
    lean = Gather(_shifted(axis, spare))(_without(data, spare), _without(at, _spare_axis(at.shape)))
    return Value(layers.reshape(lean, *shape), batch)


def concat(parts: Sequence[Value], axis: int) -> Value:
    """Along an axis that holds no batch."""
    if len({x.rank for x in parts}) > 1:
        raise NetworkError(f"cannot join tensors of different ranks: {', '.join(map(str, parts))}")
    for x in parts:
        keep_apart(x, axis)
    tensors, batch = line_up(list(parts), [list(range(x.rank)) for x in parts])
    spare = _spare_axis(tuple(map(max, zip(*(x.shape for x in tensors), strict=True))), [axis])
    return Value(_with(layers.concat([_without(x, spare) for x in tensors], _shifted(axis, spare)), spare), batch)


def stack(parts: Sequence[Value], axis: int) -> Value:
    """Along a new axis."""
    return concat([unsqueeze(x, axis) for x in parts], axis)


def unstack(x: Value, axis: int) -> list[Value]:
    return [squeeze(take(x, range(index, index + 1), axis), axis) for index in range(x.shape[axis])]


def matmul(a: Value, b: Value) -> Value:
    """As numpy.matmul."""
    if not a.rank or not b.rank:
        raise NetworkError(f"cannot multiply matrices {a} and {b}")
    keep_apart(a, a.rank - 1)
    keep_apart(b, max(b.rank - 2, 0))
    if b.rank == 1:
        y = matmul(a, unsqueeze(b, 1))
        return squeeze(y, y.rank - 1)
    if a.rank == 1:
        y = matmul(unsqueeze(a, 0), b)
        return squeeze(y, y.rank - 2)
    rank = max(a.rank, b.rank)
    places = [[*range(rank - a.rank, rank - 1), -1], [*range(rank - b.rank, rank - 2), -1, rank - 1]]
    (left, right), batch = line_up([a, b], places)
    if right.rank == 2:
        spare = _spare_axis(left.shape)
    else:
        spare = _spare_axis((*broadcast_shape(left.shape[:-2], right.shape[:-2]), 0))
        right = _without(right, spare, rank)
    return Value(_with(layers.matmul(_without(left, spare, rank), right), spare), batch)
