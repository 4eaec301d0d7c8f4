"""Convolution, pooling and local response normalisation, over one to three spatial axes."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.operators.shapes import repeat
from clpool.formats.onnx.values import Extent, Value, keep_apart
from clpool.network import layers
from clpool.network.graph import FLOAT, MAX_ELEMENTS, Tensor
from clpool.network.movement import Pad
from clpool.network.windows import LocalResponseNorm, MaxPoolIndices, Pool, Taps, Window


def _planes(x: Value) -> Tensor:
    """(images, channels, *points) as one map. A position may have several images: their channels are stacked."""
    if x.rank not in (3, 4):
        raise NetworkError(f"only one or two spatial axes are supported, and the input is {x}")
    keep_apart(x, *range(1, x.rank))
    return layers.reshape(x.tensor, -1, *(1, *x.shape[2:])[-2:])


def _images(planes: Tensor, x: Value) -> Value:
    """The inverse of `_planes`, for a result computed from `x`."""
    return Value(layers.reshape(planes, x.shape[0], -1, *planes.shape[5 - x.rank :]), x.batch)


class _Slide(NamedTuple):
    """A window along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0


def _window(slides: Sequence[_Slide], ceil: bool = False) -> Window:
    size, stride, dilation, before, after = zip(*[_Slide(1), *slides][-2:], strict=True)
    return Window(size, stride, dilation, before, after, ceil)


def _slides(node: Node, x: Value, size: Sequence[int]) -> list[_Slide]:
    count = x.rank - 2
    strides, dilations = (node.attribute(name) or [1] * count for name in ("strides", "dilations"))
    pads = node.attribute("pads") or [0] * 2 * count
    numbers = (*size, *strides, *dilations)
    lengths_fit = len(size) == len(strides) == len(dilations) == count and len(pads) == 2 * count
    if count < 1 or not lengths_fit or min(numbers) < 1 or max(numbers) > MAX_ELEMENTS:
        raise NetworkError(f"kernel {list(size)}, strides {strides}, dilations {dilations}, pads {pads} do not fit {x}")
    before, after = pads[:count], pads[count:]
    padding = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET"
    if padding != "NOTSET":
        totals = [
            0 if padding == "VALID" else max(0, (extent - 1) // stride * stride + (taps - 1) * dilation + 1 - extent)
            for extent, taps, stride, dilation in zip(x.shape[2:], size, strides, dilations, strict=True)
        ]
        before = [(total + (padding == "SAME_LOWER")) // 2 for total in totals]
        after = [total - first for total, first in zip(totals, before, strict=True)]
    return [_Slide(*numbers) for numbers in zip(size, strides, dilations, before, after, strict=True)]


def _pool_window(node: Node, x: Value, axes: slice = slice(None)) -> Window:
    ceil = bool(node.attribute("ceil_mode")) and node.attribute("auto_pad") in ("NOTSET", "")
    return _window(_slides(node, x, node.attribute("kernel_shape"))[axes], ceil)


def _pool(node: Node, x: Value, kind: Literal["max", "average", "average_padded"]) -> Value:
    if x.rank != 5:
        planes = _planes(x)
        return _images(Pool(kind, _pool_window(node, x))(planes), x)
    # A box is pooled across each layer, then through the layers. PyTorch writes local response norm with one.
    across, through = _pool_window(node, x, slice(1, 3)), _pool_window(node, x, slice(1))
    keep_apart(x, 1, 2, 3, 4)
    layered = compose.regroup(x, 1, 3, -1)
    layered = _images(Pool(kind, across)(_planes(layered)), layered)
    columns = layers.reshape(layered.tensor, -1, x.shape[2], layered.shape[2] * layered.shape[3])
    y = layers.transpose(Pool(kind, through)(layers.transpose(columns, 0, 2, 1)), 0, 2, 1)
    return Value(layers.reshape(y, *x.shape[:2], -1, *layered.shape[2:]), x.batch)


@translates("Conv")
def conv(node: Node) -> Result:
    return convolve(node, node.real(0), node.weights(1), node.weights(2) if node.has(2) else None)


def _check_filters(node: Node, x: Value, weights: Value) -> None:
    if x.rank not in (3, 4, 5):
        raise NetworkError(f"only one to three spatial axes are supported, and the input is {x}")
    keep_apart(x, *range(1, x.rank))
    if not weights.tensor.static or weights.batch is not None:
        raise NetworkError("convolution weights must be constant, not computed from the inputs")
    if weights.rank != x.rank or tuple(node.attribute("kernel_shape", weights.shape[2:])) != weights.shape[2:]:
        raise NetworkError(f"weights {weights} do not fit the input {x} and the stated kernel shape")


def convolve(node: Node, x: Value, weights: Value, bias: Value | None) -> Value:
    """With the node's attributes."""
    _check_filters(node, x, weights)
    return _convolve(x, weights, bias, node.attribute("group"), _slides(node, x, weights.shape[2:]))


def _convolve(x: Value, weights: Value, bias: Value | None, groups: int, slides: Sequence[_Slide]) -> Value:
    if groups * weights.shape[1] != x.shape[1] or weights.shape[0] % groups:
        raise NetworkError(f"weights {weights} in {groups} group(s) do not fit the input {x}")
    if bias is not None and bias.extents != weights.extents[:1]:
        raise NetworkError(f"a bias of {bias} does not fit weights of {weights}")
    if x.rank == 5:
        return _convolve_volume(x, weights, bias, groups, slides)
    images, window = Extent(x.shape[0]), _window(slides)
    filters = layers.reshape(repeat(weights, 0, images).tensor, -1, weights.shape[1], *window.size)
    shifts = None if bias is None else repeat(bias, 0, images).tensor
    return _images(layers.conv(_planes(x), filters, shifts, window=window, groups=groups * x.shape[0]), x)


def _convolve_volume(x: Value, weights: Value, bias: Value | None, groups: int, slides: Sequence[_Slide]) -> Value:
    """As one 2-D convolution. The taps through the layers become channels, and the padded layers one tall map."""
    through, down, across = slides
    images, channels, depth, height, width = x.shape
    rows, _ = _window([down, across]).places(height, width)
    pitch = -(-(down.before + height + down.after) // down.stride)  # the rows of the result that each layer takes up
    widths = ((0, 0), (0, 0), (down.before, pitch * down.stride - down.before - height), (0, 0))
    padded = Pad(widths)(layers.reshape(x.tensor, -1, depth, height, width))
    taps = Taps(_window([through, _Slide(1)]), 0)(layers.reshape(padded, images * channels, depth, -1))
    tall = Value(
        layers.reshape(layers.transpose(taps, 0, 3, 1, 2), images, channels * through.size, -1, width), x.batch
    )
    down = down._replace(before=0, after=(down.size - 1) * down.dilation)
    y = _convolve(tall, compose.regroup(weights, 1, 3, -1), bias, groups, [down, across])
    return compose.take(compose.regroup(y, 2, 3, -1, pitch), range(rows), 3)


@translates("ConvTranspose")
def conv_transpose(node: Node) -> Result:
    """A convolution with the mirrored kernel, over the input with zeros between its elements."""
    x, weights, groups = node.real(0), node.weights(1), node.attribute("group")
    _check_filters(node, x, weights)
    if groups < 1 or weights.shape[0] != x.shape[1] or x.shape[1] % groups:
        raise NetworkError(f"weights {weights} in {groups} group(s) do not fit the input {x}")
    count, padding = x.rank - 2, node.attribute("auto_pad")
    extra = node.attribute("output_padding") or [0] * count
    lengths = (node.attribute("output_shape") or [None] * count)[-count:]
    if not len(extra) == len(lengths) == count:
        raise NetworkError(f"output_padding and output_shape need an entry for each spatial axis of {x}")
    slides, kept = [], []
    for i, slide in enumerate(_slides(node, x, weights.shape[2:])):
        axis, extent, reach = i + 2, x.shape[i + 2], (slide.size - 1) * slide.dilation
        whole = (extent - 1) * slide.stride + 1 + reach + extra[i]
        length = extent * slide.stride if lengths[i] is None and padding.startswith("SAME") else lengths[i]
        if length is None:
            start, length = slide.before, whole - slide.before - slide.after
        else:
            start = max(0, (whole - length + (padding != "SAME_UPPER")) // 2)
        before, after = reach - start, start + length - extent * slide.stride
        if length < 1:
            raise NetworkError(f"its padding leaves nothing of axis {axis}")
        slides.append(_Slide(slide.size, 1, slide.dilation, max(before, 0), max(after, 0)))
        kept.append(range(max(-before, 0), max(-before, 0) + length))
        x = _spread(x, axis, slide.stride)
        weights = compose.take(weights, range(slide.size)[::-1], axis)
    swapped = compose.transpose(compose.regroup(weights, 0, 1, groups, -1), 0, 2, 1, *range(3, x.rank + 1))
    y = _convolve(x, compose.regroup(swapped, 0, 2, -1), node.weights(2) if node.has(2) else None, groups, slides)
    for axis, indices in enumerate(kept, 2):
        y = compose.take(y, indices, axis)
    return y


def _spread(x: Value, axis: int, stride: int) -> Value:
    """With `stride` - 1 zeros after each element along an axis."""
    if stride == 1:
        return x
    rows = layers.reshape(x.tensor, -1, 1, math.prod(x.shape[axis + 1 :]))
    spread = Pad(((0, 0), (0, stride - 1), (0, 0)))(rows)
    return Value(layers.reshape(spread, *x.shape[:axis], -1, *x.shape[axis + 1 :]), x.batch)


@translates("AveragePool")
def average_pool(node: Node) -> Result:
    return _pool(node, node.real(0), "average_padded" if node.attribute("count_include_pad") else "average")


@translates("MaxPool")
def max_pool(node: Node) -> list[Result]:
    """Indices count within one position: ONNX's also count the positions before it in the batch."""
    x = node.input(0)
    real = compose.cast(x, FLOAT)
    y = compose.cast(_pool(node, real, "max"), x.dtype)
    if not node.wants(1):
        return [y]
    planes = _planes(real)
    indices = _images(MaxPoolIndices(_pool_window(node, x))(planes), x)
    if node.attribute("storage_order"):
        _, height, width = planes.shape
        point = apply("fmod", indices, height * width)
        by_columns = apply("add", apply("mul", apply("fmod", point, width), height), apply("div", point, width))
        indices = apply("add", apply("sub", indices, point), by_columns)
    return [y, indices]


@translates("LRN")
def local_response_norm(node: Node) -> Result:
    x = node.real(0)
    planes, channels = _planes(x), x.shape[1]
    norm = LocalResponseNorm(*(node.attribute(name) for name in ("size", "alpha", "beta", "bias")))
    if x.shape[0] == 1:
        return _images(norm(planes), x)
    # With the channels first, the other images are only more points.
    swap = (1, 0, *range(2, x.rank))
    swapped = compose.transpose(x, *swap)
    y = layers.reshape(norm(layers.reshape(swapped.tensor, channels, x.shape[0], -1)), *swapped.shape)
    return compose.transpose(Value(y, swapped.batch), *swap)
