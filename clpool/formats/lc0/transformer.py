"""Lc0's transformers: the embedding and the encoder layers. Each square is a token, so activations are (64, width)."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.lc0 import policy
from clpool.formats.lc0.header import Architecture, Weights
from clpool.formats.lc0.tower import tower
from clpool.formats.lc0.weights import activate, dense, has_weights, layer_norm, matrix
from clpool.formats.protobuf import Message
from clpool.formats.weights import check_blocks
from clpool.network import layers
from clpool.network.graph import FLOAT, Tensor, constant
from clpool.network.reductions import Attention

_SQUARES = 64
_PIECE_PLANES = 12
_EPSILON = 1e-3
_MAP_ENCODER_EPSILON = 1e-6


class _Encoder(IntEnum):
    ATTENTION = 1
    ATTENTION_NORM = 2
    FEED_FORWARD = 4
    FEED_FORWARD_NORM = 5


class _Attention(IntEnum):
    QUERY = 1
    KEY = 3
    VALUE = 5
    OUTPUT = 7
    SMOLGEN = 9


_RELATIVE_POSITION_FIELDS = (10, 11, 12)


class _Smolgen(IntEnum):
    COMPRESS = 1
    FIRST = 2
    FIRST_NORM = 4
    SECOND = 6
    SECOND_NORM = 8


def tokens(x: Tensor) -> Tensor:
    """(channels, 8, 8) as (64, channels)."""
    return layers.reshape(layers.transpose(x, 1, 2, 0), _SQUARES, -1)


def smolgen_matrix(weights: Message) -> Tensor | None:
    """The last step of smolgen, from a head's vector to its (query, key) biases. All layers share it."""
    if not has_weights(weights, Weights.SMOLGEN):
        return None
    return matrix("smolgen.weight", weights.message(Weights.SMOLGEN), _SQUARES**2, None)


def transformer(planes: Tensor, weights: Message, architecture: Architecture, smolgen: Tensor | None) -> Tensor:
    layer_messages = weights.repeated(Weights.ENCODERS)
    if not layer_messages:
        raise NetworkError("the file is damaged: it declares a transformer, but has no encoder layers")
    is_dense = architecture.embedding == "dense"
    encoder = Encoder(
        heads=weights.integer(Weights.ATTENTION_HEADS),
        activation=architecture.feed_forward_activation,
        smolgen_activation=architecture.smolgen_activation,
        smolgen=smolgen,
        branch_scale=(2 * len(layer_messages)) ** -0.25,  # as in DeepNorm
        epsilon=_EPSILON if is_dense else _MAP_ENCODER_EPSILON,
    )
    if Weights.BLOCKS in weights:  # a tower in front takes the place of the position channels
        x = tokens(tower(planes, weights, architecture.activation))
    else:
        x = tokens(planes)
        x = layers.concat([x, _dense_position_channels(x, weights) if is_dense else _position_map()], axis=1)
    x = activate(dense("embedding", x, weights, Weights.EMBEDDING), architecture.activation)
    if is_dense:
        x = layer_norm("embedding.norm", x, weights, Weights.EMBEDDING_NORM, _EPSILON)
    for name, field, combine in (
        ("factors", Weights.GATE_FACTORS, layers.mul),
        ("offsets", Weights.GATE_OFFSETS, layers.add),
    ):
        if has_weights(weights, field):
            gate = matrix(f"embedding.gate.{name}", weights.message(field), x.shape[1], _SQUARES)
            x = combine(x, layers.transpose(gate, 1, 0))
    if is_dense:
        x = encoder.feed_forward(
            "embedding", x, weights, Weights.EMBEDDING_FEED_FORWARD, Weights.EMBEDDING_FEED_FORWARD_NORM
        )
    return encoder.stack("encoder", x, layer_messages)


def _position_map() -> Tensor:
    """A square's channel for another square is 1 where a queen or a knight could go there, and -1 for itself."""
    channels = -np.eye(_SQUARES, dtype=FLOAT)
    for move in policy.moves():
        channels[move.source, move.target] = 1
    return constant(channels)


def _dense_position_channels(x: Tensor, weights: Message) -> Tensor:
    pieces = layers.reshape(layers.take(x, range(_PIECE_PLANES), axis=1), -1)
    return _split("embedding.position", dense("embedding.position", pieces, weights, Weights.POSITION_DENSE), _SQUARES)


def _split(name: str, x: Tensor, parts: int) -> Tensor:
    """The last axis as (parts, rest)."""
    if not parts or x.shape[-1] % parts:
        raise NetworkError(f"{name}: the file is damaged: {x.shape[-1]} channels do not split into {parts} parts")
    return layers.reshape(x, *x.shape[:-1], parts, -1)


@dataclass(frozen=True)
class Encoder:
    """The settings that the layers of one stack share. The defaults are those of a policy head's stack."""

    heads: int
    activation: str
    smolgen_activation: str
    smolgen: Tensor | None
    branch_scale: float = 1
    epsilon: float = _MAP_ENCODER_EPSILON

    def stack(self, prefix: str, x: Tensor, layer_messages: list[memoryview]) -> Tensor:
        check_blocks(len(layer_messages))
        for index, layer in enumerate(map(Message, layer_messages)):
            name = f"{prefix}{index}"
            attended = self._attention(f"{name}.attention", x, layer.message(_Encoder.ATTENTION))
            x = self._residual(f"{name}.attention", x, attended, layer, _Encoder.ATTENTION_NORM)
            x = self.feed_forward(name, x, layer, _Encoder.FEED_FORWARD, _Encoder.FEED_FORWARD_NORM)
        return x

    def feed_forward(self, prefix: str, x: Tensor, parent: Message, field: int, norm_field: int) -> Tensor:
        """Two dense layers, in fields 1 and 3 of their message, with the residual connection and its norm."""
        name, message = f"{prefix}.feed_forward", parent.message(field)
        hidden = activate(dense(f"{name}.first", x, message, 1), self.activation)
        return self._residual(name, x, dense(f"{name}.second", hidden, message, 3, x.shape[1]), parent, norm_field)

    def _residual(self, name: str, x: Tensor, branch: Tensor, parent: Message, norm_field: int) -> Tensor:
        if self.branch_scale != 1:
            branch = layers.mul(branch, self.branch_scale)
        return layer_norm(f"{name}.norm", layers.add(branch, x), parent, norm_field, self.epsilon)

    def _attention(self, name: str, x: Tensor, message: Message) -> Tensor:
        if any(field in message for field in _RELATIVE_POSITION_FIELDS):
            raise NetworkError(f"{name} has relative position weights, which neither Lc0 nor clpool reads")

        def by_head(part: str, field: int, width: int | None) -> Tensor:
            projected = dense(f"{name}.{part}", x, message, field, width)
            return layers.transpose(_split(name, projected, self.heads), 1, 0, 2)

        queries = by_head("query", _Attention.QUERY, None)
        width = self.heads * queries.shape[2]
        operands = [queries, by_head("key", _Attention.KEY, width), by_head("value", _Attention.VALUE, width)]
        if _Attention.SMOLGEN in message:
            operands.append(self._smolgen(f"{name}.smolgen", x, message.message(_Attention.SMOLGEN)))
        attended = Attention(queries.shape[2] ** -0.5)(*operands)
        joined = layers.reshape(layers.transpose(attended, 1, 0, 2), _SQUARES, width)
        return dense(f"{name}.output", joined, message, _Attention.OUTPUT, x.shape[1])

    def _smolgen(self, name: str, x: Tensor, message: Message) -> Tensor:
        """Biases of (heads, query, key) for the attention scores, computed from the whole board."""
        if self.smolgen is None:
            raise NetworkError(f"{name}: the file is damaged: the matrix that all layers share is missing")
        compress = matrix(f"{name}.compress.weight", message.message(_Smolgen.COMPRESS), None, x.shape[1])
        y = layers.reshape(layers.dense(x, compress), -1)
        for part, field, norm_field, outputs in (
            ("first", _Smolgen.FIRST, _Smolgen.FIRST_NORM, None),
            ("second", _Smolgen.SECOND, _Smolgen.SECOND_NORM, self.heads * self.smolgen.shape[1]),
        ):
            y = activate(dense(f"{name}.{part}", y, message, field, outputs), self.smolgen_activation)
            y = layer_norm(f"{name}.{part}.norm", y, message, norm_field, _EPSILON)
        biases = layers.dense(layers.reshape(y, self.heads, -1), self.smolgen)
        return layers.reshape(biases, self.heads, _SQUARES, _SQUARES)
