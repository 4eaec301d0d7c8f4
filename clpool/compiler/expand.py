"""Leaves only primitives in a graph, and spells a few of those in a way that runs faster."""

from collections.abc import Callable, Sequence

from clpool.compiler import depthwise
from clpool.compiler.fusion import HALF_FROM
from clpool.network import layers
from clpool.network.graph import Graph, Shape, Tensor
from clpool.network.layers import mul, reshape
from clpool.network.movement import Concat
from clpool.network.reductions import Attention, MatMul, Normalize, Reduce
from clpool.network.windows import Conv, Taps, Window

SMALL_DENSE = 1 << 15
"""Up to this many weights, a vector times a matrix is a reduction, which shares a launch with its neighbours."""

MAX_OPERANDS = 32
"""Tensors that one expression reads. Each may be a kernel argument, of which OpenCL promises room for 128."""

_LONG_REDUCTION = 1 << 15


def expand(graph: Graph, has_kernel: Callable[[Tensor], bool]) -> Graph:
    def replace(tensor: Tensor, _: Tensor) -> Tensor | None:
        if tensor.static or tensor.op is None:
            return None
        x = tensor.inputs[0]
        match tensor.op:
            case Conv(window, groups) if groups == x.shape[0] > 1:
                fits = tensor.shape[0] == groups and max(window.span(1), window.stride[1]) <= depthwise.MAX_SPAN
                return None if fits else _depthwise(window, *tensor.inputs)
            case Conv(window, 1) if x.shape[1:] == (1, 1) and window == Window((1, 1)) and _small(tensor):
                weights = reshape(tensor.inputs[1], tensor.shape[0], -1)
                return _small_dense(x, layers.transpose(weights, 1, 0), tensor.shape)
            case MatMul() if x.size == x.shape[-1] and tensor.inputs[1].rank == 2 and _small(tensor):
                return _small_dense(x, tensor.inputs[1], tensor.shape)
            case Attention() | Normalize() if has_kernel(tensor):
                return None
            case Concat(axis) if len(tensor.inputs) > MAX_OPERANDS:
                return _concat_in_groups(tensor.inputs, axis)
        return tensor.op.expand(*tensor.inputs)

    return graph.rewrite(replace).rewrite(lambda tensor, _: _in_two_stages(tensor))


def _in_two_stages(tensor: Tensor) -> Tensor | None:
    """One work-group computes each result of a reduction, so a whole map is first reduced to its longest axis."""
    if not isinstance(op := tensor.op, Reduce) or tensor.static or tensor.size > 1:
        return None
    (x,) = tensor.inputs
    # The partial results must be stored in fp32, as a short vector is.
    axes = [axis for axis in op.axes if 1 < x.shape[axis] < HALF_FROM]
    if x.size < _LONG_REDUCTION or not axes:
        return None
    kept = max(axes, key=x.shape.__getitem__)
    return Reduce(op.kind, (kept,))(Reduce(op.kind, tuple(axis for axis in op.axes if axis != kept))(x))


def _small(layer: Tensor) -> bool:
    return layer.inputs[1].size <= SMALL_DENSE


def _small_dense(x: Tensor, matrix: Tensor, shape: Shape) -> Tensor:
    return reshape(Reduce("sum", (0,))(mul(reshape(x, -1, 1), matrix)), *shape)


def _concat_in_groups(parts: Sequence[Tensor], axis: int) -> Tensor:
    while len(parts) > 1:
        parts = [layers.concat(parts[at : at + MAX_OPERANDS], axis) for at in range(0, len(parts), MAX_OPERANDS)]
    return parts[0]


def _depthwise(window: Window, x: Tensor, weights: Tensor) -> Tensor:
    """For any window and any number of results per channel: a sum over the taps, with channels in the vector lanes."""
    taps = Taps(window, 0)(x)
    channels, height, width, count = taps.shape
    terms = mul(reshape(taps, channels, 1, height, width, count), reshape(weights, channels, -1, 1, 1, count))
    return reshape(Reduce("sum", (4,))(terms), -1, height, width)
