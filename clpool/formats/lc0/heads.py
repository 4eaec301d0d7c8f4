"""The policy, value and moves-left heads, on either kind of body."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from clpool.errors import NetworkError
from clpool.formats.lc0 import policy
from clpool.formats.lc0.header import Architecture, Weights
from clpool.formats.lc0.tower import tower
from clpool.formats.lc0.transformer import Encoder, smolgen_matrix, tokens, transformer
from clpool.formats.lc0.weights import activate, convolution, dense, has_weights, matrix
from clpool.formats.protobuf import Message
from clpool.network import layers
from clpool.network.graph import Array, Tensor, constant
from clpool.network.movement import Gather, Pad
from clpool.network.reductions import Softmax


class _PolicyFields(NamedTuple):
    dense: int
    """The classical head's last layer, or the attention head's embedding."""
    query: int
    key: int
    promotions: int
    encoders: int
    attention_heads: int
    first_conv: int
    conv: int


class _ValueFields(NamedTuple):
    embedding: int
    conv: int
    hidden: int
    dense: int


# A file with one head of each kind keeps them among the other weights. Otherwise each head has a message of its own.
_SOLE_POLICY, _OWN_POLICY = _PolicyFields(4, 17, 19, 22, 21, 24, 11, 3), _PolicyFields(1, 3, 5, 7, 8, 9, 10, 11)
_SOLE_VALUE, _OWN_VALUE = _ValueFields(29, 6, 7, 9), _ValueFields(1, 11, 3, 5)
_MOVES_LEFT = _ValueFields(31, 12, 13, 15)

# Fields of the messages that list the heads.
_SHARED_EMBEDDING, _VANILLA, _WINNER = 1, 3, 1
_OTHER_POLICIES = {"policy_optimistic": 4, "policy_soft": 5, "policy_opponent": 6}
_OTHER_VALUES = {"value_q": 2, "value_st": 3}


class Heads:
    """The body, and what can be put on it. A head's weights are read only when it is built.

    `default` and `optional` map the names of outputs to functions that build them. The default heads are those that
    Lc0 plays with unless it is told otherwise.
    """

    def __init__(self, planes: Tensor, weights: Message, architecture: Architecture) -> None:
        self._weights, self._architecture = weights, architecture
        self._activate = partial(activate, activation=architecture.activation)
        self._smolgen = smolgen_matrix(weights)
        self._is_transformer = architecture.body == "transformer"
        if not self._is_transformer:
            self._top = tower(planes, weights, architecture.activation)
        elif architecture.policy == "attention":
            self._top = transformer(planes, weights, architecture, self._smolgen)
        else:
            raise NetworkError(f"the file is damaged: a transformer cannot have a {architecture.policy} policy head")

        policies, values = weights.message(Weights.POLICY_HEADS), weights.message(Weights.VALUE_HEADS)
        vanilla = (policies.message(_VANILLA), _OWN_POLICY) if _VANILLA in policies else (weights, _SOLE_POLICY)
        winner = (values.message(_WINNER), _OWN_VALUE) if _WINNER in values else (weights, _SOLE_VALUE)
        self.default: dict[str, Callable[[], Tensor]] = {"policy": partial(self._policy, "policy", *vanilla)}
        if architecture.value == "wdl":
            self.default["wdl"] = lambda: Softmax(0)(self._vector("value", *winner, 3))
        else:
            self.default["value"] = partial(self._scalar, "value", *winner, "tanh")
        if architecture.moves_left:
            self.default["moves_left"] = partial(self._scalar, "moves_left", weights, _MOVES_LEFT, "relu")
        self.optional: dict[str, Callable[[], Tensor]] = {}
        for name, field in _OTHER_POLICIES.items():
            if field in policies:
                self.optional[name] = partial(self._policy, name, policies.message(field), _OWN_POLICY)
        for name, field in _OTHER_VALUES.items():
            if field in values:
                self.optional[name] = partial(self._other_value, name, values.message(field))

    def _other_value(self, name: str, head: Message) -> Tensor:
        """The file declares the format of the main value head only. For another, the size of its last layer tells."""
        logits = self._vector(name, head, _OWN_VALUE, None)
        if logits.size not in (1, 3):
            raise NetworkError(f"{name}: the file is damaged: a value head has 1 or 3 outputs, not {logits.size}")
        return Softmax(0)(logits) if logits.size == 3 else activate(logits, "tanh")

    def _scalar(self, name: str, head: Message, fields: _ValueFields, activation: str) -> Tensor:
        return activate(self._vector(name, head, fields, 1), activation)

    def _vector(self, name: str, head: Message, fields: _ValueFields, outputs: int | None) -> Tensor:
        """A few channels for each square, and two dense layers on all of them."""
        if self._is_transformer:
            x = dense(f"{name}.embedding", self._top, head, fields.embedding)
        else:
            x = convolution(f"{name}.conv", self._top, head.message(fields.conv), 1)
        hidden = dense(f"{name}.hidden", layers.reshape(self._activate(x), -1), head, fields.hidden)
        return dense(f"{name}.dense", self._activate(hidden), head, fields.dense, outputs)

    def _policy(self, name: str, head: Message, fields: _PolicyFields) -> Tensor:
        if self._architecture.policy == "attention":
            return self._attention_policy(name, head, fields)
        if self._architecture.policy == "convolution":
            x = convolution(f"{name}.first", self._top, head.message(fields.first_conv), 3)
            x = convolution(f"{name}.second", self._activate(x), head.message(fields.conv), 3, 80)
            return _pick(x, policy.convolution_indices())
        x = self._activate(convolution(f"{name}.conv", self._top, head.message(fields.conv), 1))
        return dense(f"{name}.dense", layers.reshape(x, -1), head, fields.dense, policy.MOVES)

    def _attention_policy(self, name: str, head: Message, fields: _PolicyFields) -> Tensor:
        if has_weights(head, fields.dense):
            x = self._policy_embedding(name, head, fields.dense)
        else:
            x = self._shared_policy_embedding
        encoder = Encoder(
            heads=head.integer(fields.attention_heads),
            activation=self._architecture.feed_forward_activation if self._is_transformer else "selu",
            smolgen_activation=self._architecture.smolgen_activation if self._is_transformer else "identity",
            smolgen=self._smolgen,
        )
        x = encoder.stack(f"{name}.encoder", x, head.repeated(fields.encoders))
        queries = dense(f"{name}.query", x, head, fields.query)
        width = queries.shape[1]
        keys = dense(f"{name}.key", x, head, fields.key, width)
        scores = layers.mul(layers.matmul(queries, layers.transpose(keys, 1, 0)), width**-0.5)
        # Rows for the queen, rook and bishop, and a fourth that all three share.
        rows = matrix(f"{name}.promotion.weight", head.message(fields.promotions), 4, width)
        by_piece = layers.add(layers.take(rows, range(3)), layers.take(rows, range(3, 4)))
        bonuses = layers.dense(layers.take(keys, range(56, 64)), by_piece)
        squares, promotions = policy.attention_indices()
        padded = Pad(((len(squares) - len(promotions), 0),))(_pick(bonuses, promotions))
        return layers.add(_pick(scores, squares), padded)

    @cached_property
    def _shared_policy_embedding(self) -> Tensor:
        policies = self._weights.message(Weights.POLICY_HEADS)
        if has_weights(policies, _SHARED_EMBEDDING):
            return self._policy_embedding("policies", policies, _SHARED_EMBEDDING)
        return self._policy_embedding("policies", self._weights, _SOLE_POLICY.dense)

    def _policy_embedding(self, name: str, parent: Message, field: int) -> Tensor:
        if self._is_transformer:
            return self._activate(dense(f"{name}.embedding", self._top, parent, field))
        return activate(dense(f"{name}.embedding", tokens(self._top), parent, field), "selu")


def _pick(x: Tensor, indices: Array) -> Tensor:
    return Gather(0)(layers.reshape(x, -1), constant(indices))
