"""One element of a view or a pointwise operator, as an expression of its inputs' elements."""

from collections.abc import Callable

from clpool.compiler.symbols import Index, Node, clamp, flatten, literal, lookup, node, unflatten, within
from clpool.network.graph import Tensor, static_value
from clpool.network.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose
from clpool.network.pointwise import Apply, Cast
from clpool.network.windows import Taps, Window

Point = tuple[Index, ...]
Reader = Callable[[Tensor, Point], Node]


def element(tensor: Tensor, at: Point, read: Reader) -> Node:
    """The tensor's element at a point. Every read stays inside its tensor, whether or not its value is used."""
    x = tensor.inputs[0]
    match tensor.op:
        case Apply(function):
            return node(function, tensor.dtype, *(read(y, broadcast(at, y)) for y in tensor.inputs))
        case Cast():
            return node("cast", tensor.dtype, read(x, at))
        case Broadcast():
            return read(x, broadcast(at, x))
        case Reshape():
            return read(x, reshaped(at, tensor, x))
        case Transpose(order):
            return read(x, tuple(at[order.index(axis)] for axis in range(x.rank)))
        case Slice(axis, indices):
            return read(x, _with(at, axis, at[axis] * indices.step + indices.start))
        case Gather(axis):
            return _gather(axis, x, tensor.inputs[1], at, read)
        case Concat(axis):
            return _concat(axis, tensor.inputs, at, read)
        case Pad():
            return _pad(tensor.op, x, at, read)
        case Taps(window, fill):
            return padded(x, at[0], *tap_source(window, at[1], at[2], at[3]), fill, read)
    raise AssertionError(f"{tensor.op} has no lowering")


def broadcast(at: Point, x: Tensor) -> Point:
    """The point of x that a broadcast reads."""
    return tuple(i if extent > 1 else Index() for i, extent in zip(at[len(at) - x.rank :], x.shape, strict=True))


def reshaped(at: Point, source: Tensor, target: Tensor) -> Point:
    """The point of `target` that has the same place in C order."""
    if [n for n in source.shape if n > 1] != [n for n in target.shape if n > 1]:
        return unflatten(flatten(at, source.shape), target.shape)
    long = iter(i for i, extent in zip(at, source.shape, strict=True) if extent > 1)
    return tuple(next(long) if extent > 1 else Index() for extent in target.shape)


def tap_source(window: Window, row: Index, column: Index, tap: Index) -> tuple[Index, Index]:
    """The row and column, perhaps off the map, that a tap sees from a place."""
    down, across = unflatten(tap, window.size)
    return (
        row * window.stride[0] + down * window.dilation[0] - window.before[0],
        column * window.stride[1] + across * window.dilation[1] - window.before[1],
    )


def padded(x: Tensor, channel: Index, row: Index, column: Index, fill: float, read: Reader) -> Node:
    """An element of a map, or `fill` off the map."""
    _, height, width = x.shape
    inside, outside = read(x, (channel, clamp(row, height), clamp(column, width))), literal(fill, x.dtype)
    return within(row, height, within(column, width, inside, outside), outside)


def _with(at: Point, axis: int, index: Index) -> Point:
    return (*at[:axis], index, *at[axis + 1 :])


def _gather(axis: int, x: Tensor, indices: Tensor, at: Point, read: Reader) -> Node:
    if indices.static and indices.size == 1:
        chosen = Index((), static_value(indices).item() % x.shape[axis])
    else:
        chosen = lookup(read(indices, at[axis : axis + indices.rank]), x.shape[axis])
    return read(x, (*at[:axis], chosen, *at[axis + indices.rank :]))


def _concat(axis: int, parts: tuple[Tensor, ...], at: Point, read: Reader) -> Node:
    # A quotient and a remainder, not a comparison and a clamp: aligned parts are then still read as vectors.
    end, value = sum(part.shape[axis] for part in parts), None
    for part in reversed(parts):
        start = end - part.shape[axis]
        inside = read(part, _with(at, axis, (at[axis] - start) % part.shape[axis]))
        value = inside if value is None else within(at[axis] // end, 1, inside, value)
        end = start
    assert value is not None
    return value


def _pad(op: Pad, x: Tensor, at: Point, read: Reader) -> Node:
    """With a constant. `expand` has turned the other modes into gathers."""
    assert op.mode == "constant"
    shifted = [index - before for index, (before, _) in zip(at, op.widths, strict=True)]
    value = read(x, tuple(map(clamp, shifted, x.shape)))
    for index, extent in zip(shifted, x.shape, strict=True):
        value = within(index, extent, value, literal(op.fill, x.dtype))
    return value
