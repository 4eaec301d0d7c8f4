"""Lc0's layers. The file states no shapes: each follows from an array's length and the tensor that it applies to."""

import math

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.protobuf import Message
from clpool.formats.weights import check_count, check_variance, within
from clpool.network import layers
from clpool.network.graph import FLOAT, Array, Tensor, check_shape, constant
from clpool.network.reductions import Normalize

_EPSILON = 1e-5

# Fields of a Layer, and the values of its encoding.
_LOW, _HIGH, _DATA, _ENCODING = 1, 2, 3, 4
_LINEAR16, _FLOAT16, _BFLOAT16, _FLOAT32 = 1, 2, 3, 4

# Fields of a ConvBlock. Lc0 calls the variances "stddivs".
_WEIGHTS, _BIASES, _MEANS, _VARIANCES, _SCALES, _SHIFTS = 1, 2, 3, 4, 5, 6


def convolution(name: str, x: Tensor, block: Message, size: int, outputs: int | None = None) -> Tensor:
    """A ConvBlock, which may have a bias, a batch norm or both."""
    y = layers.conv(x, matrix(f"{name}.weight", block.message(_WEIGHTS), outputs, x.shape[0], size, size))

    def vector(part: str, field: int) -> Tensor:
        return matrix(f"{name}.{part}", block.message(field), y.shape[0])

    if has_weights(block, _BIASES):
        y = layers.add(y, layers.per_channel(vector("bias", _BIASES), y))
    if not has_weights(block, _MEANS):
        return y
    mean, variance = vector("mean", _MEANS), check_variance(vector("variance", _VARIANCES), _EPSILON)
    scale, shift = (vector("scale", _SCALES), vector("shift", _SHIFTS)) if has_weights(block, _SHIFTS) else (None, None)
    return layers.batch_norm(y, mean, variance, scale, shift, _EPSILON)


def dense(name: str, x: Tensor, parent: Message, field: int, outputs: int | None = None) -> Tensor:
    """Along the last axis. The bias is the field after the weights."""
    weights = matrix(f"{name}.weight", parent.message(field), outputs, x.shape[-1])
    return layers.dense(x, weights, matrix(f"{name}.bias", parent.message(field + 1), weights.shape[0]))


def layer_norm(name: str, x: Tensor, parent: Message, field: int, epsilon: float) -> Tensor:
    """Along the last axis. The shifts are the field after the scales."""
    scale = matrix(f"{name}.scale", parent.message(field), x.shape[-1])
    shift = matrix(f"{name}.shift", parent.message(field + 1), x.shape[-1])
    return layers.add(layers.mul(Normalize((x.rank - 1,), epsilon, center=True)(x), scale), shift)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "squared_relu":
        positive = layers.activation(x, "relu")
        return layers.mul(positive, positive)
    return layers.activation(x, activation)


def has_weights(parent: Message, field: int) -> bool:
    return bool(parent.message(field).data(_DATA))


def matrix(name: str, layer: Message, *shape: int | None) -> Tensor:
    """A weight of this shape. One extent may be None, and is then as long as the data makes it."""
    with within(name):
        values = _decode(layer)
        missing = max(1, round(values.size / math.prod(filter(None, shape))))
        extents = [extent or missing for extent in shape]
        check_count("numbers", values.size, math.prod(extents))
    return constant(values.reshape(extents), name)


def _decode(layer: Message) -> Array:
    encoding, data = layer.integer(_ENCODING) or _LINEAR16, layer.data(_DATA)
    if encoding > _FLOAT32:
        raise NetworkError(f"unknown encoding {encoding}; the file is damaged, or newer than clpool")
    count, spare = divmod(len(data), 4 if encoding == _FLOAT32 else 2)
    if not count or spare:
        raise NetworkError("the file is damaged: these weights are missing or incomplete")
    check_shape((count,))
    if encoding in (_FLOAT16, _FLOAT32):
        with np.errstate(invalid="ignore"):
            return np.frombuffer(data, "<f2" if encoding == _FLOAT16 else "<f4").astype(FLOAT)
    codes = np.frombuffer(data, "<u2")
    if encoding == _BFLOAT16:
        return (codes.astype(np.uint32) << 16).view(FLOAT)
    low, high = layer.real(_LOW), layer.real(_HIGH)
    with np.errstate(all="ignore"):
        return np.asarray(codes * ((high - low) / 0xFFFF) + low, FLOAT)
