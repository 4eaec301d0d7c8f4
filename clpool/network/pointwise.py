"""Operators whose every result element depends on one element of each input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clpool.errors import NetworkError
from clpool.network.graph import BOOL, FLOAT, Array, DType, Operator, Shape, Tensor, TensorSpec, constant, element_type

Operand = Tensor | ArrayLike


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise NetworkError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast") from None


def align(*arrays: Array) -> list[Array]:
    """Give batched arrays one rank, so that they broadcast as single positions do."""
    rank = max(array.ndim for array in arrays)
    return [np.expand_dims(array, tuple(range(1, 1 + rank - array.ndim))) for array in arrays]


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _divide(x: Array, y: Array) -> Array:
    """Integers round toward zero, as in C and ONNX."""
    return np.asarray(x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y)


@dataclass(frozen=True)
class Function:
    arity: int
    meaning: Callable[..., Array]
    takes: Literal["f", "fiu", "fiub", "iu", "iub", "b"] = "f"
    """The NumPy kinds that its operands may have. They all have one type, but for the condition of `where`."""
    compares: bool = False
    integer_code: str = ""
    """OpenCL C for integer operands, where C has no infix operator. For floats it is OP_NAME in kernels/common.cl."""


FUNCTIONS = {
    "add": Function(2, np.add, "fiu"),
    "sub": Function(2, np.subtract, "fiu"),
    "mul": Function(2, np.multiply, "fiu"),
    # A CPU traps on both x / 0 and INT_MIN / -1.
    "div": Function(2, _divide, "fiu", integer_code="{1} == 0 ? 0 : {1} < 0 && {1} == -1 ? -{0} : {0} / {1}"),
    "fmod": Function(2, np.fmod, "fiu", integer_code="{1} == 0 || ({1} < 0 && {1} == -1) ? 0 : {0} % {1}"),
    "max": Function(2, np.maximum, "fiu", integer_code="max({0}, {1})"),
    "min": Function(2, np.minimum, "fiu", integer_code="min({0}, {1})"),
    "neg": Function(1, np.negative, "fiu", integer_code="-{0}"),
    "abs": Function(1, np.abs, "fiu", integer_code="abs({0})"),
    "sign": Function(1, np.sign, "fiu", integer_code="({0} > 0) - ({0} < 0)"),
    "pow": Function(2, np.power),
    "sqrt": Function(1, np.sqrt),
    "exp": Function(1, np.exp),
    "log": Function(1, np.log),
    "sin": Function(1, np.sin),
    "cos": Function(1, np.cos),
    "tan": Function(1, np.tan),
    "asin": Function(1, np.arcsin),
    "acos": Function(1, np.arccos),
    "atan": Function(1, np.arctan),
    "sinh": Function(1, np.sinh),
    "cosh": Function(1, np.cosh),
    "asinh": Function(1, np.arcsinh),
    "acosh": Function(1, np.arccosh),
    "atanh": Function(1, np.arctanh),
    "expm1": Function(1, np.expm1),
    "log1p": Function(1, np.log1p),
    "erf": Function(1, _erf),
    "floor": Function(1, np.floor),
    "ceil": Function(1, np.ceil),
    "round": Function(1, np.rint),
    "relu": Function(1, lambda x: np.maximum(x, 0)),
    "prelu": Function(2, lambda x, slope: np.where(x < 0, x * slope, x)),
    "elu": Function(2, lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x)),
    "tanh": Function(1, np.tanh),
    "sigmoid": Function(1, _sigmoid),
    "silu": Function(1, lambda x: x * _sigmoid(x)),
    "softplus": Function(1, lambda x: np.logaddexp(0, x)),
    "mish": Function(1, lambda x: x * np.tanh(np.logaddexp(0, x))),
    "gelu": Function(1, lambda x: x * (1 + _erf(x * math.sqrt(0.5))) / 2),
    "gelu_tanh": Function(1, lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    "equal": Function(2, np.equal, "fiub", compares=True),
    "less": Function(2, np.less, "fiu", compares=True),
    "less_equal": Function(2, np.less_equal, "fiu", compares=True),
    "not": Function(1, np.logical_not, "b", integer_code="!{0}"),
    "and": Function(2, np.bitwise_and, "iub"),
    "or": Function(2, np.bitwise_or, "iub"),
    "xor": Function(2, np.bitwise_xor, "iub", integer_code="{0} ^ {1}"),
    # A count that is negative, or the type's width or more, shifts every bit out.
    "shift_left": Function(2, np.left_shift, "iu", integer_code="(ulong){1} < 64 ? (ulong){0} << {1} : 0"),
    "shift_right": Function(
        2, np.right_shift, "iu", integer_code="(ulong){1} < 8 * sizeof({0}) ? {0} >> {1} : -({0} < 0)"
    ),
    "where": Function(3, np.where, "fiub"),
}


@dataclass(frozen=True)
class Apply(Operator):
    """One of FUNCTIONS, on operands that broadcast against each other."""

    function: str

    def infer(self, *inputs: Tensor) -> TensorSpec:
        function = FUNCTIONS[self.function]
        if len(inputs) != function.arity:
            raise NetworkError(f"{self.function} takes {function.arity} operands, not {len(inputs)}")
        dtype = inputs[-1].dtype
        expected = [BOOL, dtype, dtype] if self.function == "where" else [dtype] * len(inputs)
        if [x.dtype for x in inputs] != expected or dtype.kind not in function.takes:
            raise NetworkError(f"{self.function} cannot take {' and '.join(str(x.dtype) for x in inputs)}")
        return TensorSpec(broadcast_shape(*(x.shape for x in inputs)), BOOL if function.compares else dtype)

    def reference(self, *inputs: Array) -> Array:
        return FUNCTIONS[self.function].meaning(*align(*inputs))


@dataclass(frozen=True)
class Cast(Operator):
    """A change of element type. Floats become integers by rounding toward zero."""

    dtype: DType

    def infer(self, *inputs: Tensor) -> TensorSpec:
        return TensorSpec(inputs[0].shape, self.dtype)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].astype(self.dtype)


def tensor(x: Operand, dtype: DTypeLike = FLOAT) -> Tensor:
    return x if isinstance(x, Tensor) else constant(np.asarray(x, dtype))


def apply(function: str, *operands: Operand) -> Tensor:
    """A pointwise function. Numbers and arrays take the type of the tensors beside them."""
    values = operands[1:] if function == "where" else operands
    dtype = next((x.dtype for x in values if isinstance(x, Tensor)), FLOAT)
    return Apply(function)(*(tensor(x, dtype) for x in operands))


def add(x: Operand, y: Operand) -> Tensor:
    return apply("add", x, y)


def sub(x: Operand, y: Operand) -> Tensor:
    return apply("sub", x, y)


def mul(x: Operand, y: Operand) -> Tensor:
    return apply("mul", x, y)


def div(x: Operand, y: Operand) -> Tensor:
    return apply("div", x, y)


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    return x if x.dtype == element_type(dtype) else Cast(element_type(dtype))(x)
