"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.storage import graph_type
from clpool.formats.onnx.values import ZERO, Empty, Value, elements, origin
from clpool.network import layers
from clpool.network.graph import FLOAT, Tensor, constant
from clpool.network.pointwise import Apply

_SAME_NAME = (
    *("Abs", "Add", "And", "Ceil", "Cos", "Div", "Equal", "Erf", "Exp", "Floor", "Less", "Log", "Mish", "Neg"),
    *("Not", "Or", "Round", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Sub", "Tanh", "Where", "Xor"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Expm1", "Log1p", "Sinh", "Tan"),
)
_FUNCTIONS = {name: name.lower() for name in _SAME_NAME} | {"LessOrEqual": "less_equal"}
_FUNCTIONS |= {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_VARIADIC = {"Max": "max", "Min": "min", "Sum": "add", "Mean": "add"}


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


@translates("Mod")
def modulo(node: Node) -> Result:
    x, divisor = _inputs(node)
    rest = apply("fmod", x, divisor)
    if node.attribute("fmod") or x.dtype.kind == "u":
        return rest
    signs_differ = apply("less", apply("mul", apply("sign", rest), apply("sign", divisor)), 0)
    return apply("where", signs_differ, apply("add", rest, divisor), rest)


@translates("Pow")
def power(node: Node) -> Result:
    x, exponent = _inputs(node)
    single = exponent.tensor.static and exponent.tensor.size == 1 and exponent.batch is None
    match elements(exponent.tensor).item() if single and exponent.rank <= x.rank else None:
        case 1:
            return x
        case 2:
            return apply("mul", x, x)
        case 3:
            return apply("mul", apply("mul", x, x), x)
        case 0.5:
            return compose.cast(apply("sqrt", compose.cast(x, FLOAT)), x.dtype)
    y = apply("pow", compose.cast(x, FLOAT), compose.cast(exponent, FLOAT))
    if x.dtype == FLOAT:
        return y
    # A device's pow may fall a few units in the last place short of a whole number.
    nearest = apply("round", y)
    close = apply("less_equal", apply("abs", apply("sub", y, nearest)), apply("mul", apply("abs", y), 2e-6))
    return compose.cast(apply("where", close, nearest, y), x.dtype)


@translates("Cast", "CastLike")
def cast(node: Node) -> Result:
    dtype = graph_type(node.attribute("to")) if node.type == "Cast" else node.maybe_empty(1).dtype
    x = node.maybe_empty(0)
    if isinstance(x, Empty):
        return Empty(x.extents, dtype)
    if (exact := x.unrounded) is not None and dtype == FLOAT:
        return replace(apply("add", apply("div", exact.x, exact.scale), exact.zero), unrounded=exact)
    return compose.cast(node.input(0), dtype)


@translates("Mul")
def multiply(node: Node) -> Result:
    """Dynamic quantisation ends in (sums / scale) * (scale * c). Without the scale, no kernel searches for a range."""
    x, y = _inputs(node)
    product, exact = origin(y.tensor), x.unrounded
    if exact and x.dtype == FLOAT and exact.zero is ZERO and product.op == Apply("mul") and y.batch is None:
        for scale, c in (product.inputs, product.inputs[::-1]):
            if origin(scale) is origin(exact.scale.tensor) and scale.size == 1:
                return apply("mul", exact.x, Value(layers.reshape(c, *y.shape)))
    return apply("mul", x, y)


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
