"""What an Lc0 file declares about its network, with the corrections that Lc0 makes to older files."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from clpool.errors import NetworkError
from clpool.formats.protobuf import Message
from clpool.network.network import Metadata

LATEST_ENGINE = (0, 33, 0)
_ANY_ENGINE = (97, 98, 99)  # not a version, but a mark that Lc0 accepts


class Net(IntEnum):
    LICENSE = 2
    MINIMUM_ENGINE = 3
    FORMAT = 4
    TRAINING = 5
    WEIGHTS = 10
    ONNX = 11


class _Format(IntEnum):
    INPUT = 1
    STRUCTURE = 3
    POLICY = 4
    VALUE = 5
    MOVES_LEFT = 6
    ACTIVATION = 7
    SMOLGEN_ACTIVATION = 8
    FEED_FORWARD_ACTIVATION = 9
    EMBEDDING = 10


class Weights(IntEnum):
    """Where a field holds a matrix or a norm's scales, the next one holds the biases."""

    STEM = 1
    BLOCKS = 2
    ENCODERS = 27
    ATTENTION_HEADS = 28
    EMBEDDING = 25
    GATE_FACTORS = 33
    GATE_OFFSETS = 34
    SMOLGEN = 35
    POSITION_DENSE = 37
    EMBEDDING_NORM = 39
    EMBEDDING_FEED_FORWARD = 41
    EMBEDDING_FEED_FORWARD_NORM = 42
    VALUE_HEADS = 44
    POLICY_HEADS = 45


_OLD_TOWERS, _TOWER, _SE_TOWER, _TRANSFORMER, _MULTI_HEAD_TRANSFORMERS = (0, 1, 2), 3, 4, 6, (7, 134)
_ACTIVATIONS = {1: "mish", 2: "relu", 3: "identity", 4: "tanh", 5: "sigmoid", 6: "selu", 7: "silu", 8: "squared_relu"}


@dataclass(frozen=True)
class Architecture:
    body: str
    """One of "convolution" and "transformer". A convolutional body leaves the last three fields empty."""
    policy: str
    value: str
    moves_left: bool
    activation: str
    embedding: str = ""
    """A transformer's position embedding: either "map" or "dense"."""
    feed_forward_activation: str = ""
    smolgen_activation: str = ""


def read_provenance(net: Message) -> Metadata:
    """What every Lc0 file has, whether it holds weights or an ONNX model. A file that is too new is refused."""
    engine = tuple(map(net.message(Net.MINIMUM_ENGINE).integer, (1, 2, 3)))
    needed, latest = (".".join(map(str, version)) for version in (engine, LATEST_ENGINE))
    if engine > LATEST_ENGINE and engine != _ANY_ENGINE:
        raise NetworkError(f"the file needs Lc0 version {needed}, which is newer than clpool reads: up to {latest}")
    optional: dict[str, str | int] = {
        "minimum_version": needed if Net.MINIMUM_ENGINE in net else "",
        "license": net.text(Net.LICENSE),
        "training_steps": net.message(Net.TRAINING).integer(1),
        "engine_options": net.message(Net.TRAINING).text(6),
    }
    given = {key: value for key, value in optional.items() if value}
    return {"format": "lc0", "input_format": _format(net).integer(_Format.INPUT) or 1, **given}


def read_architecture(net: Message) -> Architecture:
    form, weights = _format(net), net.message(Net.WEIGHTS)

    def choose(field: _Format, choices: Mapping[int, str]) -> str:
        if (given := form.integer(field)) not in choices:
            what = field.name.lower().replace("_", " ")
            raise NetworkError(f"unknown {what} format {given}; the file is damaged, or newer than clpool")
        return choices[given]

    structure = form.integer(_Format.STRUCTURE)
    if structure not in (*_OLD_TOWERS, _TOWER, _SE_TOWER, _TRANSFORMER, *_MULTI_HEAD_TRANSFORMERS):
        raise NetworkError(f"unknown network structure {structure}; the file is damaged, or newer than clpool")
    activation = choose(_Format.ACTIVATION, {0: "relu", 1: "mish"})
    moves_left = choose(_Format.MOVES_LEFT, {0: "no", 1: "yes"}) == "yes"
    if structure in _OLD_TOWERS:  # they predate the fields for the heads
        return Architecture("convolution", "classical", "scalar", moves_left, activation)
    policy = choose(_Format.POLICY, {1: "classical", 2: "convolution", 3: "attention"})
    value = choose(_Format.VALUE, {1: "scalar", 2: "wdl"})
    # The first transformers predate their own structure, and the fields for their activations.
    mislabelled = structure == _SE_TOWER and Weights.ENCODERS in weights
    if structure in (_TOWER, _SE_TOWER) and not mislabelled:
        return Architecture("convolution", policy, value, moves_left, activation)
    if mislabelled and Weights.SMOLGEN in weights:
        feed_forward, smolgen = "squared_relu", "silu"
    else:
        feed_forward = choose(_Format.FEED_FORWARD_ACTIVATION, {0: activation, **_ACTIVATIONS})
        smolgen = choose(_Format.SMOLGEN_ACTIVATION, {0: activation, **_ACTIVATIONS})
    if structure not in _MULTI_HEAD_TRANSFORMERS and Weights.POLICY_HEADS in weights and Weights.VALUE_HEADS in weights:
        embedding = "dense"
    else:
        embedding = choose(_Format.EMBEDDING, {0: "map", 1: "map", 2: "dense"})
    return Architecture("transformer", policy, value, moves_left, activation, embedding, feed_forward, smolgen)


def _format(net: Message) -> Message:
    return net.message(Net.FORMAT).message(2)
