"""Quantised models, run in floating point.

Weights get exactly their quantised values. An activation is clamped to its range but not rounded, where the operator
that reads it gives floats again: the least error in a kernel could move a rounding by a whole step, and no device would
then agree with the reference. The true integers are there for any other reader, and cost nothing if there is none.
"""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Known, Node, Result, translates
from clpool.formats.onnx.operators.windows import convolve
from clpool.formats.onnx.storage import PACKED_BITS, graph_type, type_name
from clpool.formats.onnx.values import ZERO, Packed, Unrounded, Value, counting, keep_apart, origin
from clpool.network.graph import FLOAT, constant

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
    if not x.tensor.static:
        ends = [apply("mul", apply("sub", end, zero), scale) for end in _RANGES[code]]
        y = replace(y, unrounded=Unrounded(_clip(x, apply("min", *ends), apply("max", *ends)), scale, zero))
    return Packed(y, code) if code in PACKED_BITS else y


def _same(first: Value, second: Value) -> bool:
    return origin(first.tensor) is origin(second.tensor) and first.shape == second.shape


def _centred(q: Value, zero: Value) -> tuple[Value, Value | None]:
    """q - zero, as a numerator and perhaps a denominator."""
    if (exact := q.unrounded) is None:
        return apply("sub", compose.cast(q, FLOAT), zero), None
    if _same(exact.zero, zero):
        return exact.x, exact.scale
    return apply("add", exact.x, apply("mul", apply("sub", exact.zero, zero), exact.scale)), exact.scale


def _dequantised(node: Node, index: int, axis: int) -> Value:
    """The input at `index`, which its scale and its zero point follow."""
    q = _input(node, index)
    scale, zero = (_parameter(node, i, q, axis) for i in (index + 1, index + 2))
    x, step = _centred(q, zero)
    if step is None:
        return apply("mul", x, scale)
    return x if _same(step, scale) else apply("mul", x, apply("div", scale, step))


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
    offset = compose.cast(zero, FLOAT)
    return [replace(_rounded(x, scale, offset, TensorProto.UINT8), unrounded=Unrounded(x, scale, offset)), scale, zero]


@translates("ConvInteger", "MatMulInteger")
def integer_product(node: Node) -> Result:
    a, b = node.input(0), node.input(1)
    axes = (1, 0) if node.type == "ConvInteger" else (-2, -1)
    factors, scale = [], Value(constant(np.float32(1)))
    for index, (q, axis) in enumerate(zip((a, b), axes, strict=True)):
        x, step = _centred(q, _parameter(node, 2 + index, q, axis))
        if step is not None and step.rank:  # it may vary along the sum
            x = apply("div", x, step)
        elif step is not None:
            scale = apply("mul", scale, step) if index else step
        factors.append(x)
    y = convolve(node, factors[0], factors[1], None) if node.type == "ConvInteger" else compose.matmul(*factors)
    sums = compose.cast(apply("round", apply("div", y, scale)), np.int32)
    return replace(sums, unrounded=Unrounded(y, scale, ZERO))


@translates("QLinearMatMul")
def quantised_matmul(node: Node) -> Known:
    return _quantise(node, compose.matmul(_dequantised(node, 0, -2), _dequantised(node, 3, -1)), 6, -2)


@translates("QLinearConv")
def quantised_conv(node: Node) -> Known:
    bias = None
    if node.has(8):
        bias = apply("mul", compose.cast(node.input(8), FLOAT), apply("mul", node.real(1), node.real(4)))
    return _quantise(node, convolve(node, _dequantised(node, 0, 1), _dequantised(node, 3, 0), bias), 6, 1)
