"""KataGo's layers. Each method reads the next one from the file and applies it, so call order is file order.

A map is (channels, height, width). The names in the file mean nothing and need not be unique, so a weight is named
for its place in the network. Weights are views of the file's arrays, turned to (out, in, ...).
"""

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.text import Words
from clpool.formats.weights import check_count, check_variance, within
from clpool.network import layers
from clpool.network.graph import Tensor, check_shape, constant
from clpool.network.layers import add, mul, reshape, sub
from clpool.network.movement import Gather
from clpool.network.reductions import Attention, Normalize, Rotary
from clpool.network.windows import Window

_ACTIVATIONS = {f"ACTIVATION_{name.upper()}": name for name in ("identity", "relu", "mish", "silu")}

_OFF_BOARD_SCORE = -1e4  # as good as minus infinity to a softmax, and within half precision


class Board:
    """What follows from a position's mask, which says where in the map the real board lies."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self._off = sub(mask, 1)
        self.key_bias = reshape(mul(self._off, -_OFF_BOARD_SCORE), 1, 1, -1)
        # At least one point, so that a position of all zeros, such as a warm-up sends, has a finite result.
        points = layers.apply("max", layers.reduce("sum", mask, (1, 2)), 1)
        # Means over the whole map are scaled up, because a sum over it could overflow half precision.
        self._sparsity = layers.div(mask.size, points)
        self._size = mul(sub(layers.apply("sqrt", points), 14), 0.1)

    def pool(self, x: Tensor) -> Tensor:
        """`x` is zero off the board. There it counts as -1, which is below what any activation gives."""
        mean = self._mean(x)
        return layers.concat([mean, mul(mean, self._size), layers.reduce("max", add(x, self._off), (1, 2))])

    def pool_for_value(self, x: Tensor) -> Tensor:
        mean = self._mean(x)
        return layers.concat([mean, mul(mean, self._size), mul(mean, sub(mul(self._size, self._size), 0.1))])

    def normalize(self, x: Tensor, epsilon: float) -> Tensor:
        """RMS norm over all channels and the points on the board."""
        # With this factor, the mean square over the whole map is that of `x` over the board.
        factor = layers.apply("sqrt", self._sparsity)
        return layers.div(Normalize((0, 1, 2), epsilon, center=False)(mul(x, mul(self.mask, factor))), factor)

    def _mean(self, x: Tensor) -> Tensor:
        return mul(layers.reduce("mean", x, (1, 2)), self._sparsity)


class Layers:
    def __init__(self, words: Words, version: int, board: Board) -> None:
        self.words = words
        self.version = version
        self.board = board
        self._rows, self._columns = np.indices(board.mask.shape[1:], np.float32).reshape(2, -1, 1)

    def conv(self, name: str, x: Tensor, outputs: int | None = None) -> Tensor:
        weights, window = self._filters(name, x, outputs)
        with within(name):
            return layers.conv(x, weights, window=window)

    def conv_channels(self, name: str, x: Tensor, outputs: int) -> list[Tensor]:
        """A convolution for each output channel, so that only those in use are computed."""
        weights, window = self._filters(name, x, outputs)
        with within(name):
            return [layers.conv(x, layers.take(weights, range(i, i + 1)), window=window) for i in range(outputs)]

    def _filters(self, name: str, x: Tensor, outputs: int | None) -> tuple[Tensor, Window]:
        with within(name):
            self.words.word()
            height, width, inputs, count, down, across = self.words.integers(6)
            check_count("input channels", inputs, x.shape[0])
            check_count("output channels", count, outputs or count)
            if height % 2 == 0 or width % 2 == 0:
                raise NetworkError(f"expected a kernel of odd size, got {height}x{width}")
            weights = constant(self.words.array(height, width, inputs, count).transpose(3, 2, 0, 1), f"{name}.weight")
            margin = (height // 2 * down, width // 2 * across)
            return weights, Window((height, width), dilation=(down, across), before=margin, after=margin)

    def matmul(self, name: str, x: Tensor, outputs: int | None = None) -> Tensor:
        """Of a vector, or of the channels at each point of a map."""
        with within(name):
            self.words.word()
            inputs, count = self.words.integers(2)
            check_count("inputs", inputs, x.shape[0])
            check_count("outputs", count, outputs or count)
            weights = constant(self.words.array(inputs, count).T, f"{name}.weight")
            return layers.dense(x, weights) if x.rank == 1 else layers.conv(x, reshape(weights, count, inputs, 1, 1))

    def dense(self, name: str, x: Tensor, outputs: int | None = None) -> Tensor:
        """A matmul and its bias."""
        x = self.matmul(name, x, outputs)
        with within(name):
            self._open(x)
            return add(x, self._vector(f"{name}.bias", x))

    def add_matmul(self, name: str, x: Tensor, vector: Tensor) -> Tensor:
        """A matmul of `vector`, added to `x` at every point."""
        return add(x, layers.per_channel(self.matmul(name, vector, x.shape[0]), x))

    def activation(self, x: Tensor) -> Tensor:
        self.words.word()
        kind = self.words.word() if self.version >= 11 else "ACTIVATION_RELU"
        if kind not in _ACTIVATIONS:
            raise NetworkError(f"unknown activation {kind!r}; the file is damaged, or newer than clpool")
        x = layers.activation(x, _ACTIVATIONS[kind])
        return x if x.rank == 1 else mul(x, self.board.mask)

    def norm_activation(self, name: str, x: Tensor) -> Tensor:
        with within(name):
            self._open(x)
            epsilon = self.words.positive()
            has_scale, has_shift = self.words.integers(2)
            mean = self._vector(f"{name}.mean", x)
            variance = check_variance(self._vector(f"{name}.variance", x), epsilon)
            scale = self._vector(f"{name}.scale", x) if has_scale else None
            shift = self._vector(f"{name}.shift", x) if has_shift else None
            return self.activation(layers.batch_norm(x, mean, variance, scale, shift, epsilon))

    def rms_tip(self, name: str, x: Tensor) -> Tensor:
        with within(name):
            self._open(x)
            epsilon = self.words.positive()
            whole_board, group_size = self.words.integers(2)
            if group_size:
                raise NetworkError("RMS norm in groups of channels is not supported; the file is newer than clpool")
            x = self.board.normalize(x, epsilon) if whole_board else Normalize((0,), epsilon, center=False)(x)
            scale, shift = (layers.per_channel(self._vector(f"{name}.{part}", x), x) for part in ("scale", "shift"))
            return self.activation(add(mul(x, scale), shift))

    def attention(self, name: str, x: Tensor) -> Tensor:
        """Points off the board get values too, which nothing on the board ever reads."""
        with within(name):
            heads, shared, depth, width, rotary, learned = self.words.integers(6)
            check_shape((heads, depth))
            check_shape((shared, width))
        normed = self._rms(f"{name}.norm", x)

        def project(part: str, count: int, size: int) -> Tensor:
            projected = self.matmul(f"{name}.{part}", normed, count * size)
            return layers.transpose(reshape(projected, count, size, -1), 0, 2, 1)

        q, k, v = project("query", heads, depth), project("key", shared, depth), project("value", shared, width)
        with within(name):
            # The frequencies come last in the file, so the output matrix has to wait for them.
            self.words.word()
            check_count("inputs", self.words.integer(), heads * width)
            check_count("outputs", self.words.integer(), x.shape[0])
            output = constant(self.words.array(heads * width, x.shape[0]).T, f"{name}.output.weight")
            if heads % shared or (rotary and depth % 2):
                raise NetworkError(
                    f"{heads} heads of size {depth} do not fit {shared} key heads, or the rotary embedding"
                )
            if rotary and learned:
                angles = self._learned_angles(f"{name}.frequencies", shared, depth)
                owners = constant(np.arange(heads) // (heads // shared))
                q, k = _turn(q, angles if heads == shared else Gather(0)(angles, owners)), _turn(k, angles)
            elif rotary:
                angles = self._fixed_angles(depth)
                q, k = _turn(q, angles), _turn(k, angles)
            mixed = layers.transpose(Attention(depth**-0.5)(q, k, v, self.board.key_bias), 0, 2, 1)
            return layers.conv(reshape(mixed, -1, *x.shape[1:]), reshape(output, *output.shape, 1, 1))

    def feed_forward(self, name: str, x: Tensor) -> Tensor:
        with within(name):
            channels, hidden, gated = self.words.integers(3)
            check_count("channels", channels, x.shape[0])
            if not gated:
                raise NetworkError("a feed-forward block without a gate is not supported, nor is it by KataGo")
        normed = self._rms(f"{name}.norm", x)
        values = layers.activation(self.matmul(f"{name}.hidden", normed, hidden), "silu")
        gate = self.matmul(f"{name}.gate", normed, values.shape[0])
        return self.matmul(f"{name}.output", mul(values, gate), channels)

    def _rms(self, name: str, x: Tensor) -> Tensor:
        with within(name):
            self._open(x)
            normed = Normalize((0,), self.words.positive(), center=False)(x)
            return mul(normed, layers.per_channel(self._vector(f"{name}.scale", x), x))

    def _learned_angles(self, name: str, heads: int, depth: int) -> Tensor:
        """(heads, points, pairs), computed in the graph so that the frequencies stay a weight."""
        self.words.word()
        shape = (heads, depth // 2, 2)
        if (given := self.words.integers(3)) != shape:
            raise NetworkError(f"expected frequencies of shape {list(shape)}, got {list(given)}")
        frequencies = layers.transpose(constant(self.words.array(*shape), name), 0, 2, 1)
        return layers.matmul(np.hstack([self._columns, self._rows]), frequencies)

    def _fixed_angles(self, depth: int) -> Tensor:
        """(points, pairs): the first half of the pairs turn with the row, and the rest with the column."""
        self.words.word()
        pairs, half = depth // 2, depth // 4
        frequencies = self.words.positive() ** (-2 * np.arange(pairs - half) / pairs)
        return constant(np.hstack([self._rows * frequencies[:half], self._columns * frequencies]))

    def _open(self, x: Tensor) -> None:
        """The name and channel count that begin a layer with one value for each channel."""
        self.words.word()
        check_count("channels", self.words.integer(), x.shape[0])

    def _vector(self, name: str, x: Tensor) -> Tensor:
        return constant(self.words.array(x.shape[0]), name)


def _turn(x: Tensor, angles: Tensor) -> Tensor:
    return Rotary(interleaved=True)(x, layers.apply("cos", angles), layers.apply("sin", angles))
