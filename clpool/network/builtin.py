"""Seeded, untrained residual networks of any size, for checks and benchmarks."""

import math
import re

import numpy as np

from clpool.errors import NetworkError
from clpool.network import layers
from clpool.network.graph import MAX_BLOCKS, MAX_WEIGHTS, Graph, Tensor, constant, placeholder
from clpool.network.network import Network

PREFIX = "builtin:"

_NAME = re.compile(r"(?:chess|(go)([1-9][0-9]?)?)-([0-9]{1,9})x([1-9][0-9]{0,8})")


def builtin(name: str) -> Network:
    """`builtin:chess-BxC` or `builtin:go-BxC`: B blocks of C channels. `builtin:go15-BxC` has a 15x15 board."""
    match = _NAME.fullmatch(name.removeprefix(PREFIX))
    if match is None:
        raise NetworkError(
            f"no built-in network is called {name!r}; expected builtin:chess-BxC, builtin:go-BxC or builtin:go9-BxC,"
            " with B blocks of C channels, as in builtin:chess-6x64"
        )
    blocks, channels = int(match[3]), int(match[4])
    if blocks > MAX_BLOCKS or (18 * blocks + 1) * channels**2 > MAX_WEIGHTS:
        raise NetworkError(f"{name} is past the limit of {MAX_BLOCKS:,} blocks and {MAX_WEIGHTS:,} weights")
    board = int(match[2] or 19) if match[1] else 8
    planes, moves = (18, board * board + 1) if match[1] else (112, 1858)
    return Network(_residual_network(planes, board, blocks, channels, moves), name, metadata={"format": "builtin"})


def _residual_network(planes: int, board: int, blocks: int, channels: int, moves: int) -> Graph:
    rng = np.random.default_rng(0)

    def parameters(name: str, gain: float, *shape: int) -> tuple[Tensor, Tensor]:
        weights = rng.standard_normal(shape, np.float32)
        weights *= math.sqrt(gain / math.prod(shape[1:]))
        bias = 0.05 * rng.standard_normal(shape[0], np.float32)
        return constant(weights, f"{name}.weight"), constant(bias, f"{name}.bias")

    def conv(name: str, x: Tensor, outputs: int, size: int, gain: float = 2) -> Tensor:
        return layers.conv(x, *parameters(name, gain, outputs, x.shape[0], size, size))

    def dense(name: str, x: Tensor, outputs: int, gain: float) -> Tensor:
        return layers.dense(layers.reshape(x, -1), *parameters(name, gain, outputs, x.size))

    def relu(x: Tensor) -> Tensor:
        return layers.apply("relu", x)

    def head(name: str, x: Tensor, outputs: int) -> Tensor:
        # Weights that sum to zero keep a head of so few channels from being dead, whatever the seed draws.
        weights, bias = parameters(name, 2, outputs, channels, 1, 1)
        assert weights.value is not None
        centred = weights.value - weights.value.mean(1, keepdims=True)
        return relu(layers.conv(x, constant(centred, weights.name), bias))

    source = placeholder((planes, board, board))
    x = relu(conv("stem", source, channels, 3))
    for block in range(blocks):
        hidden = relu(conv(f"block{block}.first", x, channels, 3))
        # The blocks together add about as much variance as the stem gives, at any depth.
        x = relu(layers.add(conv(f"block{block}.second", hidden, channels, 3, gain=1 / blocks), x))
    policy = dense("policy.dense", head("policy.conv", x, 2), moves, gain=2)
    hidden = relu(dense("value.hidden", head("value.conv", x, 1), 256, gain=2))
    # A trained value is seldom near zero, where a relative error says nothing. Positive weights keep this one away.
    weights = constant(rng.random((1, 256), np.float32) / 100, "value.dense.weight")
    value = layers.apply("tanh", layers.dense(hidden, weights, constant([0.1], "value.dense.bias")))
    return Graph({"planes": source}, {"policy": policy, "value": value})
