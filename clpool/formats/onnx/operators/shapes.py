"""Operators that change a tensor's shape, and so move the batch about."""

import math
from dataclasses import replace

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.node import Known, Node, Result, translates
from clpool.formats.onnx.values import Batch, BatchOfOneOnly, Extent, NoElements, Value, check_rank, wrap_axes
from clpool.network import layers
from clpool.network.pointwise import broadcast_shape


@translates("Identity")
def identity(node: Node) -> Known:
    return node.argument(0)


@translates("Reshape")
def reshape(node: Node) -> Result:
    x, target = node.input(0), node.extents(1)
    check_rank(len(target))
    if not node.attribute("allowzero"):
        target = [x.extents[i] if e == Extent(0) and i < x.rank else e for i, e in enumerate(target)]
    misfit = NetworkError(f"cannot reshape {x} to {target}")
    free = [axis for axis, extent in enumerate(target) if extent.units < 1]
    scaled = [axis for axis, extent in enumerate(target) if extent.scaled]
    symbolic = any(extent.scaled for extent in x.extents)
    if len(free) > 1 or any(target[axis].units != -1 for axis in free) or len(scaled) > symbolic:
        raise misfit
    total = math.prod(extent.units for extent in x.extents)
    stated = abs(math.prod(extent.units for extent in target))
    shape = [total // stated if extent.units < 0 else extent.units for extent in target]
    if math.prod(shape) != total:
        raise misfit
    if x.batch is None:
        return Value(layers.reshape(x.tensor, *shape))
    if symbolic and not scaled and not free:
        raise BatchOfOneOnly(str(misfit))
    # A reshape keeps the row-major order, so as many runs of elements come before the batch as did in the input.
    runs, size = math.prod(x.shape[: x.batch.axis]) * x.batch.outer, x.batch.size or 1
    for axis in (scaled or free) if symbolic else range(len(shape)):
        outer, rest = divmod(runs, math.prod(shape[:axis]))
        if not rest and shape[axis] % (outer * size) == 0:
            shape[axis] //= size
            return Value(layers.reshape(x.tensor, *shape), replace(x.batch, axis=axis, outer=outer))
    raise NetworkError(f"it mixes positions with each other: reshaping {x} to {target} spreads the batch over axes")


@translates("Flatten")
def flatten(node: Node) -> Result:
    x, axis = node.input(0), node.attribute("axis")
    axis = axis if axis == x.rank else x.axis(axis)
    return compose.regroup(compose.regroup(x, axis, x.rank, -1), 0, axis, -1)


@translates("Squeeze")
def squeeze(node: Node) -> Result:
    x = node.input(0)
    if not node.has(1) and "axes" not in node.given:
        return compose.squeeze(x, *(axis for axis, extent in enumerate(x.extents) if extent == Extent(1)))
    axes = wrap_axes(node.integers(1, "axes"), x.rank)
    if any(x.extents[axis] != Extent(1) for axis in axes):
        error = BatchOfOneOnly if all(x.extents[axis].units == 1 for axis in axes) else NetworkError
        raise error(f"the axes {axes} of {x} are not all of length 1")
    return compose.squeeze(x, *axes)


@translates("Unsqueeze")
def unsqueeze(node: Node) -> Result:
    x, axes = node.input(0), node.integers(1, "axes")
    return compose.unsqueeze(x, *wrap_axes(axes, x.rank + len(axes)))


@translates("Transpose")
def transpose(node: Node) -> Result:
    x = node.input(0)
    return compose.transpose(x, *node.attribute("perm", reversed(range(x.rank))))


def expand(x: Value, target: list[Extent]) -> Value:
    """Broadcast `x` against a shape. Where that is symbolic, each position gets its own copy of a constant."""
    check_rank(len(target))
    if any(extent.units < 1 for extent in target):
        raise NetworkError(f"cannot expand {x} to {target}")
    target = [Extent(1)] * (x.rank - len(target)) + target
    x = compose.unsqueeze(x, *range(len(target) - x.rank))
    shape, batch = [extent.units for extent in target], x.batch
    for axis, extent in enumerate(target):
        if x.has_batch_on(axis):
            fits, shape[axis] = extent in (Extent(1), x.extents[axis]), 1
        elif extent.scaled:
            fits, batch = batch is None and x.shape[axis] == 1, Batch(axis)
        else:
            fits = True
        if not fits:
            raise NetworkError(f"it mixes positions with each other: it expands {x} to {target}")
    if max(shape, default=1) >> 31:
        raise NetworkError(f"a tensor of shape {target} is past the limit")
    return Value(compose.broadcast(x, broadcast_shape(x.shape, tuple(shape))).tensor, batch)


@translates("Expand")
def expand_node(node: Node) -> Result:
    if Extent(0) in node.extents(1):
        raise NoElements("it makes no copies")
    return expand(node.input(0), node.extents(1))


def repeat(x: Value, axis: int, times: Extent, each: bool = False) -> Value:
    """Repeat a whole axis, or with `each` every element along it."""
    if times == Extent(1):
        return x
    new = axis + each
    target = [times if i == new else Extent(1) for i in range(x.rank + 1)]
    return compose.regroup(expand(compose.unsqueeze(x, new), target), axis, axis + 2, -1)


@translates("Tile")
def tile(node: Node) -> Result:
    x, repeats = node.input(0), node.extents(1)
    if len(repeats) != x.rank:
        raise NetworkError(f"cannot tile {x} by {repeats}")
    if Extent(0) in repeats:
        raise NoElements("it makes no copies")
    for axis, times in enumerate(repeats):
        x = repeat(x, axis, times)
    return x


@translates("DepthToSpace", "SpaceToDepth")
def blocks(node: Node) -> Result:
    x, block, depth_first = node.input(0), node.attribute("blocksize"), node.choice("mode", "DCR", "CRD") == "DCR"
    if x.rank != 4 or block < 1:
        raise NetworkError(f"cannot move blocks of {block} in {x}")
    if node.type == "DepthToSpace":
        x = compose.regroup(x, 1, 2, *((block, block, -1) if depth_first else (-1, block, block)))
        x = compose.transpose(x, *((0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3)))
        return compose.regroup(compose.regroup(x, 4, 6, -1), 2, 4, -1)
    x = compose.regroup(compose.regroup(x, 3, 4, -1, block), 2, 3, -1, block)
    x = compose.transpose(x, *((0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)))
    return compose.regroup(x, 1, 4, -1)
