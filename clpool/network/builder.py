"""Builds a network from arrays that an engine already holds, one layer after another."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Concatenate, Literal, ParamSpec, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clpool.errors import NetworkError
from clpool.network import layers
from clpool.network.builder_arguments import (
    Padding,
    Sizes,
    as_integer,
    as_integers,
    as_pair,
    as_real,
    as_type,
    as_weight,
    as_window,
    own_array,
)
from clpool.network.casts import with_checked_casts
from clpool.network.conditions import as_divisor
from clpool.network.graph import BOOL, FLOAT, DType, Graph, Shape, Tensor, constant, placeholder
from clpool.network.movement import Gather, Pad
from clpool.network.network import Network
from clpool.network.reductions import Attention, Normalize, Rotary, Softmax
from clpool.network.windows import LocalResponseNorm, MaxPoolIndices, Pool, Window

_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_FUNCTIONS = (
    *("add", "sub", "mul", "div", "fmod", "pow", "max", "min", "equal", "less", "less_equal", *_MIRRORED),
    *("neg", "abs", "sign", "sqrt", "exp", "log", "sin", "cos", "erf", "floor", "ceil", "round"),
    *("not", "and", "or", "xor"),
)

_B = TypeVar("_B", bound="Builder")
_P = ParamSpec("_P")
_R = TypeVar("_R")


def _step(method: Callable[Concatenate[_B, _P], _R]) -> Callable[Concatenate[_B, _P], _R]:
    """Make a method's errors say which step failed, and on what."""

    @functools.wraps(method)
    def step(self: _B, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return method(self, *args, **kwargs)
        except NetworkError as error:
            raise NetworkError(f"{method.__name__} on {self._tip}: {error}") from None

    return step


@dataclass
class _Shared:
    """What the branches of one network have in common."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)


class Builder:
    """A network under construction, and the tensor that the next layer will be applied to.

    Each layer moves the builder on to its result and returns the builder, so calls can be chained. Shapes and axes
    are those of one position, and a feature map is (channels, height, width). Arrays are copied. A layer's weights are
    named "NAME.weight", "NAME.bias" and so on. Without `name`, NAME counts the layers of its kind: "conv0", "conv1".

    The arguments describe the first input. A float input also takes uint8, bool and float16 arrays. Arrays must be
    finite, so mask with a number such as -1e4. A mistake raises NetworkError at the step that makes it.
    """

    def __init__(self, shape: Sizes, name: str = "input", dtype: DTypeLike = np.float32) -> None:
        self._shared = _Shared()
        self._tip = self._new_input(shape, name, dtype)

    def __repr__(self) -> str:
        return f"<clpool.Builder at {self._tip}>"

    @property
    def shape(self) -> Shape:
        """The shape of the current tensor."""
        return self._tip.shape

    def branch(self) -> Self:
        """Return a second builder at the current tensor. Layers added to one do not affect the other."""
        return self._at(self._tip)

    def input(self, shape: Sizes, name: str, dtype: DTypeLike = np.float32) -> Self:
        """Add another input to the network, and return a branch that starts at it."""
        return self._at(self._new_input(shape, name, dtype))

    def constant(self, values: ArrayLike, *, name: str | None = None) -> Self:
        """Return a branch that starts at an array, such as a table to gather from. `name` names that weight."""
        return self._at(constant(own_array(values), self._name("constant", name)))

    def output(self, name: str) -> Self:
        """Make the current tensor an output."""
        _register("output", self._shared.outputs, name, self._tip)
        return self

    def build(self, description: str = "built network") -> Network:
        """Return the Network, with the inputs and outputs of every branch."""
        if not self._shared.outputs:
            raise NetworkError("the network has no outputs; name one with Builder.output")
        graph = Graph(self._shared.inputs, self._shared.outputs)
        if repeated := [name for name, count in Counter(t.name for t in graph.tensors).items() if name and count > 1]:
            raise NetworkError(f"several weights are named {repeated}; give each layer a name of its own")
        return Network(with_checked_casts(graph), description)

    @contextmanager
    def residual(self) -> Iterator[Self]:
        """Add the tensor from before the `with` block to the result of the layers inside it."""
        skip = self._tip
        yield self
        if self.shape != skip.shape:
            raise NetworkError(
                f"a residual block must keep its shape, but {list(skip.shape)} became {list(self.shape)}"
            )
        self._tip = layers.add(self._tip, skip)

    @_step
    def conv(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = "same",
        dilation: Sizes = 1,
        groups: int = 1,
        name: str | None = None,
    ) -> Self:
        """Apply a convolution, with weights of shape (out, in / groups, height, width).

        `stride` and `dilation` are a number or (vertical, horizontal). `padding` is "valid" for none, a number for
        every side, (vertical, horizontal), or ((top, bottom), (left, right)). With "same" or "same_lower", the result
        has ceil(extent / stride) points a side, and an odd row or column of padding goes at the end or at the start.
        """
        name = self._name("conv", name)
        kernel = as_weight(weight, f"{name}.weight", ("out", "in", "height", "width"))
        window = as_window(self._tip, kernel.shape[2:], stride, padding, dilation)
        offsets = None if bias is None else as_weight(bias, f"{name}.bias", kernel.shape[:1])
        return self._push(layers.conv(self._tip, kernel, offsets, window=window, groups=as_integer(groups)))

    @_step
    def dense(self, weight: ArrayLike, bias: ArrayLike | None = None, *, name: str | None = None) -> Self:
        """Apply a fully connected layer, with weights of shape (out, in).

        It works along the last axis if that has `in` elements, and otherwise flattens the tensor, channel first.
        """
        name = self._name("dense", name)
        matrix = as_weight(weight, f"{name}.weight", ("out", "in"))
        x = self._tip if self.shape[-1:] == matrix.shape[1:] else layers.reshape(self._tip, -1)
        if x.shape[-1] != matrix.shape[1]:
            raise NetworkError(
                f"weights of shape {list(matrix.shape)} fit neither the last axis nor all {x.size} values"
            )
        offsets = None if bias is None else as_weight(bias, f"{name}.bias", matrix.shape[:1])
        return self._push(layers.dense(x, matrix, offsets))

    @_step
    def matmul(self, other: "Builder | ArrayLike") -> Self:
        """Multiply the current tensor by `other`, like numpy.matmul.

        For an array on the left, use `b.constant(array).matmul(b)`.
        """
        return self._push(layers.matmul(self._tip, self._operand(other, FLOAT)))

    @_step
    def batch_norm(
        self,
        mean: ArrayLike,
        variance: ArrayLike,
        scale: ArrayLike | None = None,
        shift: ArrayLike | None = None,
        *,
        epsilon: float = 1e-5,
        name: str | None = None,
    ) -> Self:
        """Compute `(x - mean) / sqrt(variance + epsilon) * scale + shift`, with values along the first axis."""
        name, channels, epsilon = self._name("batch_norm", name), self.shape[:1], as_real(epsilon)
        means, variances = as_weight(mean, f"{name}.mean", channels), as_weight(variance, f"{name}.variance", channels)
        if not own_array(variance).min() + epsilon > 0:
            raise NetworkError("every variance plus epsilon must be positive")
        scales = None if scale is None else as_weight(scale, f"{name}.scale", channels)
        shifts = None if shift is None else as_weight(shift, f"{name}.shift", channels)
        return self._push(layers.batch_norm(self._tip, means, variances, scales, shifts, epsilon))

    @_step
    def layer_norm(
        self,
        scale: ArrayLike | None = None,
        shift: ArrayLike | None = None,
        *,
        axes: Sizes = -1,
        epsilon: float = 1e-5,
        name: str | None = None,
    ) -> Self:
        """Normalise to zero mean and unit variance over `axes`. `scale` and `shift` have those axes' shape."""
        return self._normalize(self._name("layer_norm", name), scale, shift, axes, epsilon, center=True)

    @_step
    def rms_norm(
        self,
        scale: ArrayLike | None = None,
        shift: ArrayLike | None = None,
        *,
        axes: Sizes = -1,
        epsilon: float = 1e-5,
        name: str | None = None,
    ) -> Self:
        """Normalise to unit mean square over `axes`. `scale` and `shift` have those axes' shape."""
        return self._normalize(self._name("rms_norm", name), scale, shift, axes, epsilon, center=False)

    @_step
    def lrn(
        self, size: int, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, across_channels: bool = True
    ) -> Self:
        """Apply local response normalisation, which is `x / (bias + alpha * mean square) ** beta`.

        The mean is over `size` channels, or else over a `size` x `size` square within each channel.
        """
        norm = LocalResponseNorm(as_integer(size), as_real(alpha), as_real(beta), as_real(bias), bool(across_channels))
        return self._push(norm(self._tip))

    @_step
    def activation(self, function: str, alpha: float | None = None) -> Self:
        """Apply an activation function.

        `function` is "identity", "relu", "leaky_relu", "relu6", "tanh", "sigmoid", "elu", "selu", "silu", "mish",
        "gelu", "gelu_tanh", "softplus", "hard_sigmoid" or "hard_swish". `alpha` is the slope of leaky_relu (0.01) and
        hard_sigmoid (1/6), and the depth of elu (1).
        """
        if alpha is not None and function not in ("leaky_relu", "hard_sigmoid", "elu"):
            raise NetworkError(f"{function!r} takes no alpha")
        return self._push(layers.activation(self._tip, function, None if alpha is None else as_real(alpha)))

    @_step
    def prelu(self, slope: ArrayLike, *, name: str | None = None) -> Self:
        """Apply ReLU with a slope below zero. Give a single slope, or one for each channel."""
        slopes = own_array(slope).reshape(-1)
        weights = as_weight(slopes, f"{self._name('prelu', name)}.slope", (1,) if slopes.size == 1 else self.shape[:1])
        return self._push(layers.apply("prelu", self._tip, layers.per_channel(weights, self._tip)))

    @_step
    def clip(self, low: float, high: float) -> Self:
        """Limit each element to the range from `low` to `high`. Either bound may be infinite."""
        return self._push(layers.clip(self._tip, *(self._operand(x, self._tip.dtype) for x in (low, high))))

    @_step
    def softmax(self, axis: int = -1, *, log: bool = False) -> Self:
        """Apply softmax along an axis, or log-softmax if `log` is true."""
        return self._push(Softmax(self._axis(axis), bool(log))(self._tip))

    @_step
    def pool(
        self,
        kind: Literal["max", "max_indices", "average", "average_padded", "stochastic"],
        size: Sizes | None = None,
        *,
        stride: Sizes | None = None,
        padding: Padding = "valid",
        dilation: Sizes = 1,
        ceil: bool = False,
    ) -> Self:
        """Pool a feature map. The window is the whole map unless `size` is given, and `stride` defaults to `size`.

        Sizes and `padding` are as for `conv`. With `ceil`, a last window may overhang the edge.

        "average" leaves the padding out of its count, and "average_padded" counts it. "max_indices" gives where the
        first largest element lies, as an int64 index into the position's flattened feature map. "stochastic" is that
        method's form for inference: the sum of squares over the sum.
        """
        x = self._tip
        extent = x.shape[1:] if size is None else size
        window = as_window(x, extent, extent if stride is None else stride, padding, dilation, bool(ceil))
        if kind == "max_indices":
            return self._push(MaxPoolIndices(window)(x))
        if kind in ("max", "average") and window == Window(window.size, window.size) and window.size == x.shape[1:]:
            return self._push(layers.reduce("max" if kind == "max" else "mean", x, (1, 2), keep=True))
        return self._push(Pool(kind, window)(x))

    @_step
    def attention(
        self,
        keys: "Builder | ArrayLike",
        values: "Builder | ArrayLike",
        bias: "Builder | ArrayLike | None" = None,
        *,
        scale: float | None = None,
    ) -> Self:
        """Apply scaled dot-product attention, with the current tensor as the queries.

        All three are (heads, points, depth). Consecutive query heads share a head of keys and values if those have
        fewer. `bias` broadcasts to (heads, queries, keys), and `scale` is 1 / sqrt(depth) unless given.
        """
        operands = [self._operand(x, FLOAT) for x in (keys, values, bias) if x is not None]
        scale = self.shape[self._axis(-1)] ** -0.5 if scale is None else as_real(scale)
        return self._push(Attention(scale)(self._tip, *operands))

    @_step
    def rotary(self, angles: "Builder | ArrayLike", *, interleaved: bool = True) -> Self:
        """Rotate pairs of channels on the last axis by `angles`, in radians, which broadcast to (..., depth / 2).

        Pair p is channels 2p and 2p + 1 if `interleaved`, or else p and p + depth / 2.
        """
        turns, rotary = self._operand(angles, FLOAT), Rotary(bool(interleaved))
        return self._push(rotary(self._tip, layers.apply("cos", turns), layers.apply("sin", turns)))

    def add(self, other: "Builder | ArrayLike") -> Self:
        """Add a branch, an array or a number to the current tensor."""
        return self.apply("add", other)

    def mul(self, other: "Builder | ArrayLike") -> Self:
        """Multiply the current tensor by a branch, an array or a number."""
        return self.apply("mul", other)

    @_step
    def apply(self, function: str, *others: "Builder | ArrayLike") -> Self:
        """Apply an elementwise function to the current tensor and `others`, which broadcast as in NumPy.

        - Of two operands: "add", "sub", "mul", "div", "fmod", "pow", "max" and "min".
        - Of two, giving bool: "equal", "less", "less_equal", "greater" and "greater_equal".
        - Of one: "neg", "abs", "sign", "sqrt", "exp", "log", "sin", "cos", "erf", "floor", "ceil" and "round".
        - Of bools: "not", "and", "or" and "xor".

        Tensors must have one type, and arrays and numbers take it. An integer division by zero fails its request.
        """
        if function not in _FUNCTIONS:
            raise NetworkError(f"unknown function {function!r}; use one of {', '.join(_FUNCTIONS)}")
        operands = [self._tip, *(self._operand(x, self._tip.dtype) for x in others)]
        if function in ("div", "fmod"):
            operands[1:] = map(as_divisor, operands[1:])
        if function in _MIRRORED:
            return self._push(layers.apply(_MIRRORED[function], *reversed(operands)))
        return self._push(layers.apply(function, *operands))

    @_step
    def where(self, condition: "Builder | ArrayLike", otherwise: "Builder | ArrayLike") -> Self:
        """Keep the elements where `condition` is not zero, and take the rest from `otherwise`."""
        keep = layers.cast(self._operand(condition), BOOL)
        return self._push(layers.apply("where", keep, self._tip, self._operand(otherwise, self._tip.dtype)))

    @_step
    def cast(self, dtype: DTypeLike) -> Self:
        """Change the element type. Every float type means float32, because the pool chooses the precision.

        Floats become integers by rounding toward zero. One that is out of range fails its request.
        """
        return self._push(layers.cast(self._tip, as_type(dtype)))

    @_step
    def reduce(
        self, kind: Literal["sum", "mean", "prod", "max", "min"], axes: Sizes, *, keepdims: bool = False
    ) -> Self:
        """Take the "sum", "mean", "prod", "max" or "min" over `axes`."""
        return self._push(layers.reduce(kind, self._tip, as_integers(axes), keep=keepdims))

    @_step
    def reshape(self, *shape: int) -> Self:
        """Give the tensor a new shape, in which one extent may be -1."""
        return self._push(layers.reshape(self._tip, *as_integers(shape)))

    @_step
    def transpose(self, *order: int) -> Self:
        """Put the axes in this order."""
        return self._push(layers.transpose(self._tip, *map(self._axis, order)))

    @_step
    def concat(self, *others: "Builder | ArrayLike", axis: int = 0) -> Self:
        """Append `others` to the current tensor."""
        parts = [self._tip, *(self._operand(x, self._tip.dtype) for x in others)]
        return self._push(layers.concat(parts, self._axis(axis)))

    @_step
    def split(self, sizes: Sizes, *, axis: int = 0) -> list[Self]:
        """Return a branch for each part, and leave the current tensor as it is.

        `sizes` is a number of equal parts, or a list of their sizes.
        """
        extent, lengths = self.shape[self._axis(axis)], as_integers(sizes)
        if np.ndim(sizes) == 0 and 0 < lengths[0] <= extent:
            lengths = (extent // lengths[0],) * lengths[0]
        if sum(lengths) != extent:
            raise NetworkError(f"cannot split an axis of {extent} into {sizes}")
        starts = [sum(lengths[:index]) for index in range(len(lengths))]
        return [
            self._at(layers.take(self._tip, range(at, at + n), axis)) for at, n in zip(starts, lengths, strict=True)
        ]

    @_step
    def slice(self, start: int | None, stop: int | None, step: int = 1, *, axis: int = 0) -> Self:
        """Take `[start:stop:step]` along one axis."""
        if step == 0:
            raise NetworkError("the step cannot be zero")
        start, stop = (None if end is None else as_integer(end) for end in (start, stop))
        indices = range(self.shape[self._axis(axis)])[start : stop : as_integer(step)]
        return self._push(layers.take(self._tip, indices, axis))

    @_step
    def gather(self, indices: "Builder | ArrayLike", *, axis: int = 0) -> Self:
        """Select elements along an axis, like numpy.take. An index out of range fails its request."""
        return self._push(Gather(self._axis(axis))(self._tip, self._operand(indices)))

    @_step
    def pad(
        self,
        widths: Sequence[Sizes],
        mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
        fill: float = 0,
    ) -> Self:
        """Pad the tensor. `widths` has an entry for each axis: (before, after), or one number for both."""
        if not isinstance(widths, Sequence | np.ndarray):
            raise NetworkError(f"expected a width for each axis, got {widths!r}")
        fill = float(own_array(as_real(fill), self._tip.dtype))
        return self._push(Pad(tuple(map(as_pair, widths)), mode, fill)(self._tip))

    def _push(self, tensor: Tensor) -> Self:
        self._tip = tensor
        return self

    def _at(self, tensor: Tensor) -> Self:
        other = object.__new__(type(self))
        other._shared, other._tip = self._shared, tensor
        return other

    def _new_input(self, shape: Sizes, name: str, dtype: DTypeLike) -> Tensor:
        return _register("input", self._shared.inputs, name, placeholder(as_integers(shape), as_type(dtype)))

    def _name(self, kind: str, given: str | None) -> str:
        if given:
            return str(given)
        self._shared.counts[kind] += 1
        return f"{kind}{self._shared.counts[kind] - 1}"

    def _axis(self, axis: int) -> int:
        return layers.axis_of(self._tip, as_integer(axis))

    def _operand(self, given: "Builder | ArrayLike", dtype: DType | None = None) -> Tensor:
        """A branch's current tensor, or a constant. Arrays of floats become weights; single numbers do not."""
        if isinstance(given, Builder):
            if given._shared is not self._shared:
                raise NetworkError("that builder belongs to another network; add inputs with Builder.input")
            return given._tip
        array = own_array(given, dtype)
        return constant(array, self._name("constant", None) if array.ndim and array.dtype.kind == "f" else "")

    def _normalize(
        self, name: str, scale: ArrayLike | None, shift: ArrayLike | None, axes: Sizes, epsilon: float, *, center: bool
    ) -> Self:
        if (epsilon := as_real(epsilon)) < 0:
            raise NetworkError(f"epsilon cannot be {epsilon}")
        over = tuple(sorted(map(self._axis, as_integers(axes))))
        x = Normalize(over, epsilon, center)(self._tip)
        spread = [extent if axis in over else 1 for axis, extent in enumerate(x.shape)]
        for part, values, combine in (("scale", scale, layers.mul), ("shift", shift, layers.add)):
            if values is not None:
                weights = as_weight(values, f"{name}.{part}", [x.shape[axis] for axis in over])
                x = combine(x, layers.reshape(weights, *spread))
        return self._push(x)


def _register(kind: str, tensors: dict[str, Tensor], name: str, tensor: Tensor) -> Tensor:
    if not isinstance(name, str) or not name or name in tensors:
        raise NetworkError(f"each {kind} needs a name of its own, got {name!r}; the network has {list(tensors)}")
    tensors[name] = tensor
    return tensor
