"""Leela Zero's networks: a version, then one array a line. Every shape follows from the lengths of the lines."""

import math
from functools import partial

from clpool.errors import NetworkError
from clpool.formats import samplers
from clpool.formats.stream import Stream, truncated
from clpool.formats.text import Words, decimals
from clpool.formats.weights import check_blocks, check_variance, within
from clpool.network import layers
from clpool.network.graph import MAX_ELEMENTS, Array, Graph, Tensor, constant, placeholder
from clpool.network.network import Metadata, Network

_PLANES, _WHITE_TO_MOVE = 18, 17
_LC0_PLANES = 112
_EPSILON = 1e-5
_MAX_CHANNELS = math.isqrt(MAX_ELEMENTS // 9)
_MAX_HEAD_WEIGHTS = 1 << 20  # enough for the policy layer of a 25x25 board
_NUMBER_BYTES = 40

_Unit = list[Tensor]
"""A convolution's weights and bias, and its norm's mean and variance."""


class _Lines:
    def __init__(self, stream: Stream, number: int) -> None:
        self._stream = stream
        self.number = number

    def read(self, most: int) -> Array:
        """The next line that is not blank. One far too long for `most` numbers is refused unparsed."""
        self.number += self._stream.skip_space().count(b"\n")
        with within(f"line {self.number}"):
            line = self._stream.line(_NUMBER_BYTES * most + 4096)
            if not line:
                raise truncated()
            numbers = decimals(line, maybe_cut=not self._stream.peek(1))
            self._stream.count_weights(numbers.shape)
            return numbers

    def weight(self, name: str, *shape: int, numbers: Array | None = None) -> Tensor:
        """From the next line, unless it has been read already and is given."""
        count = math.prod(shape)
        numbers = self.read(count) if numbers is None else numbers
        with within(f"line {self.number}"):
            if numbers.size != count:
                self.check_not_cut()
                raise NetworkError(f"expected {count:,} numbers for {name}, got {numbers.size:,}")
            return constant(numbers.reshape(shape), name)

    def unit(self, name: str, *shape: int, weights: Array | None = None, bias: Array | None = None) -> _Unit:
        return [
            self.weight(f"{name}.weight", *shape, numbers=weights),
            self.weight(f"{name}.bias", shape[0], numbers=bias),
            self.weight(f"{name}.mean", shape[0]),
            check_variance(self.weight(f"{name}.variance", shape[0]), _EPSILON),
        ]

    def dense(self, name: str, outputs: int, inputs: int, weights: Array | None = None) -> tuple[Tensor, Tensor]:
        return self.weight(f"{name}.weight", outputs, inputs, numbers=weights), self.weight(f"{name}.bias", outputs)

    def check_not_cut(self) -> None:
        if not self._stream.peek(1):
            raise truncated()


def read_leela_zero(stream: Stream, name: str) -> Network:
    first_line = 1 + stream.skip_space().count(b"\n")
    version = stream.line(1024).strip().decode()
    if version not in ("1", "2"):
        raise NetworkError(f"Leela Zero format version {version} is unknown, or newer than clpool reads: 1 and 2")
    lines = _Lines(stream, first_line)
    stem = _stem(lines)
    channels = stem[0].shape[0]
    blocks: list[tuple[_Unit, _Unit]] = []
    shape = (channels, channels, 3, 3)
    while (weights := lines.read(math.prod(shape))).size != 2 * channels:
        block = f"block{len(blocks)}"
        blocks.append((lines.unit(f"{block}.first", *shape, weights=weights), lines.unit(f"{block}.second", *shape)))
        check_blocks(len(blocks))
    policy_unit = lines.unit("policy.conv", 2, channels, 1, 1, weights=weights)

    # The engine can be compiled for other boards. With p points, this layer has 2p(p + 1) weights.
    weights = lines.read(_MAX_HEAD_WEIGHTS)
    side = max(2, math.isqrt(math.isqrt(weights.size // 2)))
    planes = placeholder((_PLANES, side, side))
    x = _relu(_convolve(planes, stem))
    for first, second in blocks:
        x = _relu(layers.add(_convolve(_relu(_convolve(x, first)), second), x))
    policy = layers.reshape(_relu(_convolve(x, policy_unit)), -1)
    policy = layers.dense(policy, *lines.dense("policy.dense", side * side + 1, policy.size, weights))
    value = _value_head(lines, x)
    if not Words(stream).at_end():
        raise NetworkError(f"expected the network to end at line {lines.number}, but more follows")
    if version == "2":  # its value is Black's; every network here gives the mover's
        white = layers.take(layers.reshape(layers.take(planes, range(_WHITE_TO_MOVE, _PLANES)), -1), range(1))
        value = layers.mul(value, layers.sub(1, layers.mul(white, 2)))
    graph = Graph({"planes": planes}, {"policy": policy, "value": value})
    metadata: Metadata = {"format": "leela_zero", "version": int(version)}
    network = Network(graph, f"{name} (Leela Zero version {version})", partial(samplers.leela_zero, side), metadata)
    return network.with_symmetries((side, side), ["planes", "policy"])


def _stem(lines: _Lines) -> _Unit:
    weights, bias = lines.read(9 * _PLANES * _MAX_CHANNELS), lines.read(_MAX_CHANNELS)
    lines.check_not_cut()
    if weights.size == 9 * _LC0_PLANES * bias.size:
        raise NetworkError("this is a chess network in Lc0's old text format, which Lc0 has dropped too; use a .pb.gz")
    if weights.size != 9 * _PLANES * bias.size:
        raise NetworkError(
            f"expected a Leela Zero network to begin with {9 * _PLANES} weights for each bias,"
            f" got {weights.size:,} weights and then {bias.size:,} biases"
        )
    return lines.unit("stem", bias.size, _PLANES, 3, 3, weights=weights, bias=bias)


def _value_head(lines: _Lines, x: Tensor) -> Tensor:
    x = layers.reshape(_relu(_convolve(x, lines.unit("value.conv", 1, x.shape[0], 1, 1))), -1)
    weights = lines.read(_MAX_HEAD_WEIGHTS)
    x = _relu(layers.dense(x, *lines.dense("value.hidden", max(1, round(weights.size / x.size)), x.size, weights)))
    return layers.activation(layers.dense(x, *lines.dense("value.dense", 1, x.size)), "tanh")


def _convolve(x: Tensor, unit: _Unit) -> Tensor:
    weights, bias, mean, variance = unit
    return layers.batch_norm(layers.conv(x, weights, bias), mean, variance, epsilon=_EPSILON)


def _relu(x: Tensor) -> Tensor:
    return layers.activation(x, "relu")
