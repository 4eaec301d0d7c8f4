"""Functions that compose operators into the layers that readers and the builder speak of.

Operands may be tensors, arrays or numbers. Axes may be negative, and never count the batch.
"""

from clpool.errors import NetworkError
from clpool.network.graph import Tensor
from clpool.network.movement import axis_of, concat, reshape, take, transpose
from clpool.network.pointwise import Operand, add, apply, cast, div, mul, sub, tensor
from clpool.network.reductions import MatMul, reduce
from clpool.network.windows import Conv, Pair, Window

__all__ = ["Operand", "add", "apply", "axis_of", "cast", "concat", "div", "mul"]
__all__ += ["reduce", "reshape", "sub", "take", "tensor", "transpose"]

_PLAIN_ACTIVATIONS = ("relu", "tanh", "sigmoid", "silu", "mish", "gelu", "gelu_tanh", "softplus")
_COMPOSED_ACTIVATIONS = ("identity", "leaky_relu", "relu6", "elu", "selu", "hard_sigmoid", "hard_swish")
ACTIVATIONS = _PLAIN_ACTIVATIONS + _COMPOSED_ACTIVATIONS


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return apply("min", apply("max", x, low), high)


def activation(x: Tensor, name: str, alpha: float | None = None) -> Tensor:
    """One of ACTIVATIONS. `alpha` is the slope of leaky_relu and hard_sigmoid, and the depth of elu."""
    match name:
        case "identity":
            return x
        case "leaky_relu":
            return apply("prelu", x, 0.01 if alpha is None else alpha)
        case "relu6":
            return clip(x, 0, 6)
        case "elu":
            return apply("elu", x, 1 if alpha is None else alpha)
        case "selu":
            return mul(apply("elu", x, 1.6732632423543772), 1.0507009873554805)
        case "hard_sigmoid":
            return clip(add(mul(x, 1 / 6 if alpha is None else alpha), 0.5), 0, 1)
        case "hard_swish":
            return mul(x, activation(x, "hard_sigmoid"))
        case _ if name in _PLAIN_ACTIVATIONS:
            return apply(name, x)
    raise NetworkError(f"unknown activation {name!r}; use one of {', '.join(ACTIVATIONS)}")


def per_channel(values: Operand, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the first axis of `x`."""
    return reshape(tensor(values), -1, *[1] * (x.rank - 1))


def conv(
    x: Tensor, weights: Operand, bias: Operand | None = None, *, window: Window | None = None, groups: int = 1
) -> Tensor:
    """Weights are (out, in / groups, height, width). Without a window, the map keeps its size."""
    weights = tensor(weights)
    if weights.rank != 4:
        raise NetworkError(f"convolution weights must be [out, in, height, width], got {list(weights.shape)}")
    y = Conv(window or same_size((weights.shape[2], weights.shape[3])), groups)(x, weights)
    return y if bias is None else add(y, per_channel(bias, y))


def same_size(size: Pair) -> Window:
    return Window(size, before=((size[0] - 1) // 2, (size[1] - 1) // 2), after=(size[0] // 2, size[1] // 2))


def matmul(a: Operand, b: Operand) -> Tensor:
    """As numpy.matmul: either side may be a vector."""
    a, b = tensor(a), tensor(b)
    y = MatMul()(reshape(a, 1, -1) if a.rank == 1 else a, reshape(b, -1, 1) if b.rank == 1 else b)
    return reshape(y, *y.shape[:-2], *y.shape[-2:-1] * (a.rank > 1), *y.shape[-1:] * (b.rank > 1))


def dense(x: Tensor, weights: Operand, bias: Operand | None = None) -> Tensor:
    """An inner product along the last axis. Weights are (out, in)."""
    y = matmul(x, transpose(tensor(weights), 1, 0))
    return y if bias is None else add(y, bias)


def batch_norm(
    x: Tensor,
    mean: Operand,
    variance: Operand,
    scale: Operand | None = None,
    shift: Operand | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Along the first axis. The compiler folds it into a convolution or inner product before it."""
    factor = div(1 if scale is None else scale, apply("sqrt", add(variance, epsilon)))
    offset = sub(0 if shift is None else shift, mul(mean, factor))
    return add(mul(x, per_channel(factor, x)), per_channel(offset, x))
