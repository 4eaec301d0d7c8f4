"""Quantised models, run in floating point. Every tensor holds the very values that the integers stand for."""

import numpy as np
from onnx import TensorProto, helper

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Known, Node, Result, translates
from clpool.formats.onnx.operators.windows import convolve
from clpool.formats.onnx.storage import PACKED_BITS, graph_type, type_name
from clpool.formats.onnx.values import ZERO, Packed, Value, counting, keep_apart
from clpool.network.graph import FLOAT

_RANGES = {
    getattr(TensorProto, f"{sign}INT{bits}"): (0, (1 << bits) - 1) if sign else (-1 << bits - 1, (1 << bits - 1) - 1)
    for sign in ("", "U")
    for bits in (2, 4, 8, 16)
}


def _input(node: Node, index: int) -> Value:
    given = node.argument(index)
    return node.operand(given.value) if isinstance(given, Packed) else node.input(index)


def _parameter(node: Node, index: int, x: Value, axis: int) -> Value:
    """A scale or a zero point as floats that broadcast against `x`: for all of it, along an axis, or for each block."""
    if not node.has(index):
        return ZERO
    given, block = compose.cast(_input(node, index), FLOAT), node.attribute("block_size")
    if given.tensor.size == 1 and given.batch is None:
        return compose.regroup(given, 0, given.rank)
    axis = x.axis(axis)
    if block:
        keep_apart(x, axis)
        if block < 0 or given.rank != x.rank or given.shape[axis] != -(-x.shape[axis] // block):
            raise NetworkError(f"input {index}, {given}, does not fit {x} in blocks of {block}")
        return compose.gather(given, apply("div", counting(x.shape[axis]), block), axis)
    return compose.unsqueeze(given, *range(1, x.rank - axis)) if given.rank == 1 else given


def _clip(x: Value, low: Value | float, high: Value | float) -> Value:
    return apply("min", apply("max", x, low), high)


def _rounded(x: Value, scale: Value, zero: Value, code: int) -> Value:
    steps = _clip(apply("add", apply("round", apply("div", x, scale)), zero), *_RANGES[code])
    return compose.cast(steps, np.int8 if code in PACKED_BITS else graph_type(code))


def _quantise(node: Node, x: Value, index: int, axis: int) -> Known:
    """With the scale at input `index`, and the zero point after it."""
    given = node.argument(index + 1) if node.has(index + 1) else None
    if isinstance(given, Packed):
        code = given.code
    elif given is not None:
        code = helper.np_dtype_to_tensor_dtype(node.input(index + 1).dtype)
    else:
        code = node.attribute("output_dtype") or TensorProto.UINT8
    if code not in _RANGES:
        raise NetworkError(f"quantising to {type_name(code)} is not supported")
    scale, zero = (_parameter(node, i, x, axis) for i in (index, index + 1))
    y = _rounded(x, scale, zero, code)
    return Packed(y, code) if code in PACKED_BITS else y


def _centred(node: Node, q: Value, index: int, axis: int) -> Value:
    """Less the zero point at input `index`."""
    return apply("sub", compose.cast(q, FLOAT), _parameter(node, index, q, axis))


def _dequantised(node: Node, index: int, axis: int) -> Value:
    """The input at `index`, which its scale and its zero point follow."""
    q = _input(node, index)
    return apply("mul", _centred(node, q, index + 2, axis), _parameter(node, index + 1, q, axis))


@translates("QuantizeLinear")
def quantise(node: Node) -> Known:
    return _quantise(node, compose.cast(node.input(0), FLOAT), 1, node.attribute("axis", 1))


@translates("DequantizeLinear")
def dequantise(node: Node) -> Result:
    return _dequantised(node, 0, node.attribute("axis", 1))


@translates("DynamicQuantizeLinear")
def quantise_dynamically(node: Node) -> list[Result]:
    """Each position gets its own range, as in a batch of 1."""
    x = node.real(0)
    flat = compose.regroup(Value(x.tensor), 0, x.rank, -1)
    low, high = (apply(kind, compose.squeeze(compose.reduce(kind, flat, [0]), 0), 0) for kind in ("min", "max"))
    span = apply("sub", high, low)
    scale = apply("where", apply("equal", span, 0), 1, apply("div", span, 255))
    zero = _rounded(apply("neg", low), scale, ZERO, TensorProto.UINT8)
    return [_rounded(x, scale, compose.cast(zero, FLOAT), TensorProto.UINT8), scale, zero]


@translates("ConvInteger", "MatMulInteger")
def integer_product(node: Node) -> Result:
    axes = (1, 0) if node.type == "ConvInteger" else (-2, -1)
    a, b = (_centred(node, node.input(index), 2 + index, axis) for index, axis in enumerate(axes))
    return compose.cast(convolve(node, a, b, None) if node.type == "ConvInteger" else compose.matmul(a, b), np.int32)


@translates("QLinearMatMul")
def quantised_matmul(node: Node) -> Known:
    return _quantise(node, compose.matmul(_dequantised(node, 0, -2), _dequantised(node, 3, -1)), 6, -2)


@translates("QLinearConv")
def quantised_conv(node: Node) -> Known:
    bias = None
    if node.has(8):
        bias = apply("mul", compose.cast(node.input(8), FLOAT), apply("mul", node.real(1), node.real(4)))
    return _quantise(node, convolve(node, _dequantised(node, 0, 1), _dequantised(node, 3, 0), bias), 6, 1)
