"""Operators that slide a window over a map of shape (channels, height, width)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from clpool.errors import NetworkError
from clpool.network.graph import FLOAT, INT64, Array, Operator, Tensor, TensorSpec, check_shape, constant
from clpool.network.movement import reshape
from clpool.network.pointwise import add, apply, div, mul
from clpool.network.reductions import Reduce, reduce

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Each pair is (along the height, along the width)."""

    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)
    ceil: bool = False
    """Keep a last window that overhangs the padding, provided that it starts before the map ends."""

    def __post_init__(self) -> None:
        if min(*self.size, *self.stride, *self.dilation) < 1 or min(*self.before, *self.after) < 0:
            raise NetworkError(f"sizes, strides and dilations must be positive, and padding not negative: {self}")

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def places(self, height: int, width: int) -> Pair:
        """The height and width of the result."""
        counts = []
        for axis, extent in enumerate((height, width)):
            room, stride = extent + self.before[axis] + self.after[axis] - self.span(axis), self.stride[axis]
            count = (-(-room // stride) if self.ceil else room // stride) + 1
            if self.ceil and (count - 1) * stride >= extent + self.before[axis]:
                count -= 1
            if count < 1:
                raise NetworkError(
                    f"a {self.span(0)}x{self.span(1)} window does not fit a {height}x{width} feature map"
                )
            counts.append(count)
        return counts[0], counts[1]

    def infer(self, x: Tensor) -> Pair:
        if x.rank != 3 or x.dtype != FLOAT:
            raise NetworkError(f"expected a float feature map of shape [channels, height, width], got {x}")
        check_shape((x.shape[0], *(x.shape[1 + i] + self.before[i] + self.after[i] for i in (0, 1))))
        return self.places(*x.shape[1:])

    def views(self, x: Array, fill: float, overhang: float | None = None) -> Iterator[Array]:
        """For each tap in row-major order, what it sees at every place. `overhang` fills what `ceil` adds."""
        places, lead = self.places(*x.shape[-2:]), [(0, 0)] * (x.ndim - 2)
        x = np.pad(x, [*lead, *zip(self.before, self.after, strict=True)], constant_values=fill)
        if self.ceil:
            extra = [(0, step) for step in self.stride]
            x = np.pad(x, [*lead, *extra], constant_values=fill if overhang is None else overhang)
        for i, j in np.ndindex(self.size):
            view = x[..., i * self.dilation[0] :: self.stride[0], j * self.dilation[1] :: self.stride[1]]
            yield view[..., : places[0], : places[1]]


@dataclass(frozen=True)
class Taps(Operator):
    """A view of a map as (channels, height, width, taps): what a window sees at each place."""

    window: Window
    fill: float

    def infer(self, *inputs: Tensor) -> TensorSpec:
        (x,) = inputs
        return TensorSpec((x.shape[0], *self.window.infer(x), self.window.taps), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return np.stack(list(self.window.views(inputs[0], self.fill)), -1)


@dataclass(frozen=True)
class Conv(Operator):
    """Inputs: a map, and static weights (out, in / groups, height, width). A bias is an addition of its own."""

    window: Window
    groups: int = 1

    def infer(self, *inputs: Tensor) -> TensorSpec:
        x, weights = inputs
        places = self.window.infer(x)
        if self.window.ceil:
            raise NetworkError("a convolution's window cannot overhang its padding")
        if not weights.static:
            raise NetworkError("convolution weights must be constant, not computed from the inputs")
        if (
            weights.dtype != FLOAT
            or weights.shape[2:] != self.window.size
            or weights.shape[1] * self.groups != x.shape[0]
            or weights.shape[0] % self.groups
        ):
            raise NetworkError(
                f"weights {weights} in {self.groups} group(s) do not fit a feature map of {x.shape[0]} channels"
            )
        return TensorSpec((weights.shape[0], *places), FLOAT)

    def reference(self, *inputs: Array) -> Array:
        x, (weights,) = inputs
        window, rows, places = self.window, len(x), self.window.places(*x.shape[2:])
        padded = np.pad(x, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
        seen = sliding_window_view(padded, (window.span(0), window.span(1)), (2, 3))
        seen = seen[:, :, :: window.stride[0], :: window.stride[1], :: window.dilation[0], :: window.dilation[1]]
        columns = seen.transpose(1, 4, 5, 0, 2, 3).reshape(self.groups, -1, rows * math.prod(places))
        total = weights.reshape(self.groups, -1, columns.shape[1]) @ columns
        return np.asarray(total.reshape(-1, rows, *places).swapaxes(0, 1))

    def flops(self, result: Tensor) -> int:
        return 2 * result.size * math.prod(result.inputs[1].shape[1:])


@dataclass(frozen=True)
class Pool(Operator):
    """`average` leaves the padding out of the count, and `average_padded` counts it.

    `stochastic` is that method's inference form: the sum of squares over the sum, and 0 where the sum is 0.
    """

    kind: Literal["max", "average", "average_padded", "stochastic"]
    window: Window

    def infer(self, *inputs: Tensor) -> TensorSpec:
        if self.kind not in ("max", "average", "average_padded", "stochastic"):
            raise NetworkError(f"unknown pooling {self.kind!r}; use max, average, average_padded or stochastic")
        places = self.window.infer(inputs[0])
        return TensorSpec((inputs[0].shape[0], *places), FLOAT)

    def counts(self, height: int, width: int) -> Array:
        """What an average divides by, at each place."""
        views = self.window.views(np.ones((height, width), FLOAT), self.kind == "average_padded", overhang=0)
        return np.asarray(sum(views))

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        if self.kind == "max":
            return np.asarray(np.max(list(self.window.views(x, -np.inf)), 0))
        total = np.asarray(sum(self.window.views(x, 0)))
        if self.kind == "stochastic":
            return np.where(total == 0, 0, sum(self.window.views(x * x, 0)) / total)
        return np.asarray(total / self.counts(*x.shape[2:]))

    def expand(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if self.kind == "max":
            return reduce("max", Taps(self.window, -np.inf)(x), [3])
        total = reduce("sum", Taps(self.window, 0)(x), [3])
        if self.kind == "stochastic":
            taps = Taps(self.window, 0)(x)
            return apply("where", apply("equal", total, 0), 0, div(reduce("sum", mul(taps, taps), [3]), total))
        return div(total, self.counts(*x.shape[1:]))


@dataclass(frozen=True)
class MaxPoolIndices(Operator):
    """Where each window's first maximum lies, as an index into the position's flattened map."""

    window: Window

    def infer(self, *inputs: Tensor) -> TensorSpec:
        places = self.window.infer(inputs[0])
        return TensorSpec((inputs[0].shape[0], *places), INT64)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        best = np.argmax(list(self.window.views(x, -np.inf)), 0)
        indices = np.arange(x[0].size).reshape(1, *x.shape[1:])
        return np.asarray(np.take_along_axis(np.array(list(self.window.views(indices, 0))), best[None], 0)[0])

    def expand(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        channels, height, width = x.shape
        points = np.arange(height * width, dtype=INT64).reshape(height, width)
        sources = constant(np.stack(list(self.window.views(points, x.size)), -1))
        taps = Taps(self.window, -np.inf)(x)
        first = reduce("min", apply("where", apply("equal", taps, Reduce("max", (3,))(taps)), sources, x.size), [3])
        return add(first, np.arange(channels).reshape(-1, 1, 1) * points.size)


@dataclass(frozen=True)
class LocalResponseNorm(Operator):
    """x / (bias + alpha * mean square) ** beta, over `size` channels or a `size` x `size` square, zero padded."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0
    across_channels: bool = True

    @property
    def window(self) -> Window:
        """Across channels it slides over the map seen as (1, channels, points)."""
        width = 1 if self.across_channels else self.size
        before, after = ((self.size - 1) // 2, (width - 1) // 2), (self.size // 2, width // 2)
        return Window((self.size, width), before=before, after=after)

    def infer(self, *inputs: Tensor) -> TensorSpec:
        self.window.infer(inputs[0])
        return TensorSpec(inputs[0].shape, FLOAT)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        squares = (x * x).reshape(*x.shape[:2], -1) if self.across_channels else x * x
        mean = np.reshape(sum(self.window.views(squares, 0)), x.shape) / self.window.taps
        return np.asarray(x / (self.bias + self.alpha * mean) ** self.beta)

    def expand(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        taps = Taps(self.window, 0)(reshape(x, 1, x.shape[0], -1) if self.across_channels else x)
        total = reshape(reduce("sum", mul(taps, taps), [3]), *x.shape)
        return mul(x, apply("pow", add(mul(total, self.alpha / self.window.taps), self.bias), -self.beta))
