"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import TensorProto

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.storage import graph_type
from clpool.formats.onnx.values import Empty, Value, check_work
from clpool.network import layers
from clpool.network.conditions import as_divisor
from clpool.network.graph import BOOL, FLOAT, INT64, Tensor, constant
from clpool.network.movement import Gather
from clpool.network.pointwise import Cast

_SAME_NAME = (
    *("Abs", "Add", "And", "Ceil", "Cos", "Equal", "Erf", "Exp", "Floor", "Less", "Log", "Mish", "Mul", "Neg"),
    *("Not", "Or", "Round", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Sub", "Tanh", "Where", "Xor"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Expm1", "Log1p", "Sinh", "Tan"),
)
_FUNCTIONS = {name: name.lower() for name in _SAME_NAME} | {"LessOrEqual": "less_equal"}
_FUNCTIONS |= {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_VARIADIC = {"Max": "max", "Min": "min", "Sum": "add", "Mean": "add"}
# A bfloat16 may be smaller still, but its step would then be one that a device flushes to zero.
_SHORT_FLOATS = {TensorProto.FLOAT16: (10, -14, 15), TensorProto.BFLOAT16: (7, -119, 127)}


def _inputs(node: Node) -> list[Value]:
    return [node.input(i) for i in range(len(node.inputs))]


@translates(*_FUNCTIONS)
def function(node: Node) -> Result:
    return apply(_FUNCTIONS[node.type], *_inputs(node))


@translates(*_MIRRORED)
def mirrored(node: Node) -> Result:
    return apply(_MIRRORED[node.type], node.input(1), node.input(0))


@translates(*_VARIADIC)
def variadic(node: Node) -> Result:
    total = reduce(lambda x, y: apply(_VARIADIC[node.type], x, y), _inputs(node))
    return apply("div", compose.cast(total, FLOAT), len(node.inputs)) if node.type == "Mean" else total


@translates("BitwiseNot")
def complement(node: Node) -> Result:
    x = node.input(0)
    if x.dtype == FLOAT:
        raise NetworkError("its input must hold integers")
    return apply("xor", x, Value(constant(~np.zeros((), x.dtype))))


@translates("BitShift")
def shift(node: Node) -> Result:
    return apply(f"shift_{node.choice('direction', 'LEFT', 'RIGHT').lower()}", *_inputs(node))


def _operands_of_division(node: Node) -> list[Value]:
    x, divisor = _inputs(node)
    if divisor.dtype != FLOAT and divisor.tensor.static:
        check_work(divisor.tensor)
    return [x, divisor if divisor.by_size is not None else Value(as_divisor(divisor.tensor), divisor.batch)]


@translates("Div")
def divide(node: Node) -> Result:
    return apply("div", *_operands_of_division(node))


@translates("Mod")
def modulo(node: Node) -> Result:
    x, divisor = _operands_of_division(node)
    rest = apply("fmod", x, divisor)
    if node.attribute("fmod") or x.dtype.kind == "u":
        return rest
    signs_differ = apply("less", apply("mul", apply("sign", rest), apply("sign", divisor)), 0)
    return apply("where", signs_differ, apply("add", rest, divisor), rest)


@translates("Pow")
def power(node: Node) -> Result:
    x, exponent = _inputs(node)
    y = apply("pow", compose.cast(x, FLOAT), compose.cast(exponent, FLOAT))
    if x.dtype == FLOAT:
        return y
    whole = compose.cast(exponent, INT64)
    exact = _whole_power(x, whole)
    if exponent.dtype != FLOAT:
        return exact
    # A device's pow may fall a few units in the last place short of a whole number, such as a cube root.
    nearest = apply("round", y)
    close = apply("less_equal", apply("abs", apply("sub", y, nearest)), apply("mul", apply("abs", y), 2e-6))
    inexact = compose.cast(apply("where", close, nearest, y), x.dtype)
    return apply("where", apply("equal", compose.cast(whole, FLOAT), exponent), exact, inexact)


def _whole_power(x: Value, exponent: Value) -> Value:
    """By repeated squaring. Past the 63rd power only 0, 1 and -1 do not overflow, so only the parity counts."""
    count = apply("abs", exponent)
    count = apply("min", count, apply("add", apply("and", count, 1), 62))
    y, square = Value(constant(np.ones((), x.dtype))), x
    for bit in range(6):
        y = apply("where", compose.cast(apply("and", count, 1 << bit), BOOL), apply("mul", y, square), y)
        square = apply("mul", square, square)
    return apply("where", apply("less", exponent, 0), apply("div", 1, y), y)


@translates("Cast", "CastLike")
def cast(node: Node) -> Result:
    code = node.attribute("to")
    dtype = graph_type(code) if node.type == "Cast" else node.maybe_empty(1).dtype
    if isinstance(given := node.maybe_empty(0), Empty):
        return Empty(given.extents, dtype)
    x = node.operand(given.rounded or given)
    if code == TensorProto.DOUBLE:
        return node.storage.doubles(x)
    if code and dtype == FLOAT and node.storage.has_doubles:
        x = Value(Cast(FLOAT)(x.tensor), x.batch)
    y = compose.cast(x, dtype)
    if code not in _SHORT_FLOATS or x.by_size is not None:
        return y
    rounded = compose.pointwise(lambda tensor: _to_short_floats(tensor, *_SHORT_FLOATS[code]), y)
    return replace(y, rounded=rounded)


def _to_short_floats(x: Tensor, digits: int, lowest: int, highest: int) -> Tensor:
    """Rounded to floats with so many binary digits after the point, and exponents in this range."""
    size = layers.apply("abs", x)
    exponent = layers.apply("floor", layers.mul(layers.apply("log", size), 1 / math.log(2)))
    place = layers.apply(
        "where", layers.apply("less", lowest, exponent), layers.apply("min", exponent, highest), lowest
    )
    steps = constant(2.0 ** np.arange(lowest - digits, highest - digits + 1))
    step = Gather(0)(steps, layers.clip(layers.cast(layers.sub(place, lowest), np.int32), 0, highest - lowest))
    y = layers.mul(layers.apply("round", layers.div(x, step)), step)
    fits = layers.apply("less_equal", layers.apply("abs", y), (2 - 2.0**-digits) * 2.0**highest)
    return layers.apply("where", fits, y, layers.mul(x, math.inf))


@translates("Clip")
def clip(node: Node) -> Result:
    x = node.real(0) if node.given else node.input(0)
    for index, side, bound in ((1, "min", "max"), (2, "max", "min")):
        if side in node.given:
            x = apply(bound, x, node.attribute(side))
        elif node.has(index):
            x = apply(bound, x, node.input(index))
    return x


@translates("Relu")
def relu(node: Node) -> Result:
    x = node.input(0)
    return apply("relu", x) if x.dtype == FLOAT else apply("max", x, 0)


@translates("PRelu")
def prelu(node: Node) -> Result:
    return apply("prelu", node.input(0), node.weights(1))


@translates("Dropout")
def dropout(node: Node) -> list[Result]:
    if node.has(2) and node.scalar(2) and (not node.has(1) or node.scalar(1)):
        raise NetworkError("it is in training mode; export the model in evaluation mode")
    x = node.input(0)
    return [x, Value(compose.broadcast(Value(constant(True)), x.shape).tensor, x.batch)]


def _selu(x: Tensor, node: Node) -> Tensor:
    return layers.mul(layers.apply("elu", x, node.attribute("alpha")), node.attribute("gamma"))


def _celu(x: Tensor, node: Node) -> Tensor:
    alpha = node.attribute("alpha")
    below = layers.mul(layers.sub(layers.apply("exp", layers.div(x, alpha)), 1), alpha)
    return layers.add(layers.apply("relu", x), layers.apply("min", below, 0))


def _hard_sigmoid(x: Tensor, node: Node) -> Tensor:
    return layers.clip(layers.add(layers.mul(x, node.attribute("alpha")), node.attribute("beta")), 0, 1)


def _gelu(x: Tensor, node: Node) -> Tensor:
    return layers.apply("gelu" if node.choice("approximate", "none", "tanh") == "none" else "gelu_tanh", x)


def _swish(x: Tensor, node: Node) -> Tensor:
    alpha = node.attribute("alpha")
    return layers.apply("silu", x) if alpha == 1 else layers.mul(x, layers.apply("sigmoid", layers.mul(x, alpha)))


def _shrink(x: Tensor, node: Node) -> Tensor:
    limit, bias = node.attribute("lambd"), node.attribute("bias")
    moved = layers.apply("where", layers.apply("less", x, -limit), layers.add(x, bias), layers.sub(x, bias))
    return layers.apply("where", layers.apply("less_equal", layers.apply("abs", x), limit), 0, moved)


def _is_infinite(x: Tensor, node: Node) -> Tensor:
    sides = (("detect_negative", -math.inf), ("detect_positive", math.inf))
    found = [layers.apply("equal", x, infinity) for side, infinity in sides if node.attribute(side)]
    return reduce(lambda a, b: layers.apply("or", a, b), found) if found else layers.apply("less", x, -math.inf)


_OF_FLOATS: dict[str, Callable[[Tensor, Node], Tensor]] = {
    "Celu": _celu,
    "Elu": lambda x, node: layers.apply("elu", x, node.attribute("alpha")),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x, _: layers.activation(x, "hard_swish"),
    "IsInf": _is_infinite,
    "IsNaN": lambda x, _: layers.apply("not", layers.apply("equal", x, x)),
    "LeakyRelu": lambda x, node: layers.apply("prelu", x, node.attribute("alpha")),
    "Reciprocal": lambda x, _: layers.div(1, x),
    "Selu": _selu,
    "Shrink": _shrink,
    "Softsign": lambda x, _: layers.div(x, layers.add(layers.apply("abs", x), 1)),
    "Swish": _swish,
    "ThresholdedRelu": lambda x, node: layers.apply("where", layers.apply("less", node.attribute("alpha"), x), x, 0),
}


@translates(*_OF_FLOATS)
def of_floats(node: Node) -> Result:
    return compose.pointwise(lambda x: _OF_FLOATS[node.type](x, node), node.real(0))


@translates("GeGLU", "SwiGLU")
def gated(node: Node) -> Result:
    gate = _gelu if node.type == "GeGLU" else _swish
    return compose.pointwise(lambda x, y: layers.mul(gate(x, node), y), node.real(0), node.real(1))
