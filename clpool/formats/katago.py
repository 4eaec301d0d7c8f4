"""KataGo's networks, binary or text: the header, the trunk's blocks and the two heads, in file order."""

from collections.abc import Sequence
from functools import partial

from clpool.errors import NetworkError
from clpool.formats import samplers
from clpool.formats.katago_layers import Board, Layers
from clpool.formats.stream import Stream
from clpool.formats.text import Words
from clpool.formats.weights import check_blocks, check_count, within
from clpool.network import layers
from clpool.network.graph import Graph, Tensor, placeholder
from clpool.network.load_options import check_names
from clpool.network.network import Metadata, Network
from clpool.network.windows import Pair

VERSIONS = range(8, 18)
MAX_NESTING = 8

# In file order, with the values that hold before version 13, which states them.
_MULTIPLIERS = {
    "td_score_multiplier": 20.0,
    "score_mean_multiplier": 20.0,
    "score_stdev_multiplier": 20.0,
    "lead_multiplier": 20.0,
    "variance_time_multiplier": 40.0,
    "shortterm_value_error_multiplier": 0.25,
    "shortterm_score_error_multiplier": 30.0,
}
_POLICIES = ("policy", "policy_optimistic")  # the first policy channels. Any others are Q values
_FEATURE_FLAGS = ("prefer_pass_alive_under_suicide_rules", "prefer_exclude_territory_adjacent_to_atari")


def read_katago(stream: Stream, name: str, board: Pair, outputs: Sequence[str] | None = None) -> Network:
    """The optimistic policy is there only if `outputs` names it."""
    words = Words(stream)
    version, inputs, metadata = _header(words, board)
    read = Layers(words, version, Board(layers.take(inputs["spatial"], range(1))))
    trunk = _Trunk(read).read(inputs)
    heads = _policy_head(read, trunk) | _value_head(read, trunk)
    metadata = {**metadata, "heads": " ".join(heads)}
    check_names("outputs", outputs or (), heads)
    if "policy_optimistic" not in (outputs or ()):
        heads.pop("policy_optimistic", None)
    if not words.at_end():
        raise NetworkError("the file is damaged: more data follows the value head")
    sampler = partial(samplers.katago, {key: x.shape for key, x in inputs.items()})
    network = Network(Graph(inputs, heads), f"{name} (KataGo version {version})", sampler, metadata)
    return network.with_symmetries(board, ["spatial", *(head for head in _POLICIES if head in heads), "ownership"])


def _header(words: Words, board: Pair) -> tuple[int, dict[str, Tensor], Metadata]:
    name = words.word()
    version = words.integer()
    if version not in VERSIONS:
        age = "newer" if version > VERSIONS[-1] else "older"
        raise NetworkError(
            f"KataGo format version {version} is {age} than clpool reads: {VERSIONS[0]} to {VERSIONS[-1]}"
        )
    with within("header"):
        planes, features = words.integers(2)
        inputs = {"spatial": placeholder((planes, *board)), "global": placeholder((features,))}
        multipliers = {key: words.positive() for key in _MULTIPLIERS} if version >= 13 else _MULTIPLIERS
        encoder, flags = 0, dict.fromkeys(_FEATURE_FLAGS, False)
        if version >= 15:
            encoder = _option(words, "metadata encoder", 0, 1)
            flags = {key: bool(_option(words, "feature flag", 0, 1)) for key in _FEATURE_FLAGS}
            _reserved(words, 5)
        if encoder:
            inputs["metadata"] = placeholder((192,))
    metadata: Metadata = {"format": "katago", "name": name, "version": version, "metadata_encoder_version": encoder}
    return version, inputs, {**metadata, **multipliers, **flags}


def _option(words: Words, what: str, *known: int) -> int:
    value = words.integer()
    if value not in known:
        raise NetworkError(f"unknown {what} {value}; the file is damaged, or newer than clpool")
    return value


def _reserved(words: Words, count: int) -> None:
    for _ in range(count):
        _option(words, "option", 0)


class _Trunk:
    def __init__(self, read: Layers) -> None:
        self._read = read
        self._blocks = 0

    def read(self, inputs: dict[str, Tensor]) -> Tensor:
        read, rms_tip = self._read, 0
        with within("trunk"):
            read.words.word()
            blocks, channels, *_ = read.words.integers(6)
            if read.version >= 15:
                rms_tip = _option(read.words, "kind of final norm", 0, 1)
                _reserved(read.words, 5)
        x = read.add_matmul("global", read.conv("stem", inputs["spatial"], channels), inputs["global"])
        if "metadata" in inputs:
            read.words.word()
            check_count("metadata inputs", read.words.integer(), inputs["metadata"].size)
            hidden = read.activation(read.dense("metadata.first", inputs["metadata"]))
            hidden = read.activation(read.dense("metadata.second", hidden))
            x = read.add_matmul("metadata.output", x, hidden)
        x = self._stack("", x, blocks, depth=0)
        return read.rms_tip("tip", x) if rms_tip else read.norm_activation("tip", x)

    def _stack(self, prefix: str, x: Tensor, count: int, depth: int) -> Tensor:
        self._blocks += count
        check_blocks(self._blocks)
        if depth > MAX_NESTING:
            raise NetworkError(f"blocks are nested past the limit of {MAX_NESTING} levels")
        for index in range(count):
            x = layers.add(self._block(f"{prefix}block{index}", x, depth), x)
        return x

    def _block(self, name: str, x: Tensor, depth: int) -> Tensor:
        """What the block adds to `x`."""
        read = self._read
        kind = read.words.word()
        read.words.word()
        match kind:
            case "transformer_attention_block":
                return read.attention(name, x)
            case "transformer_ffn_block":
                return read.feed_forward(name, x)
            case "ordinary_block":
                y = read.conv(f"{name}.first", read.norm_activation(f"{name}.first_norm", x))
            case "gpool_block":
                normed = read.norm_activation(f"{name}.first_norm", x)
                y = read.conv(f"{name}.first", normed)
                y = read.add_matmul(f"{name}.pool_bias", y, _pooled(read, name, normed))
            case "nested_bottleneck_block":
                count = read.words.integer()
                y = read.conv(f"{name}.first", read.norm_activation(f"{name}.first_norm", x))
                y = self._stack(f"{name}.", y, count, depth + 1)
            case _:
                raise NetworkError(f"{name}: unknown kind of block {kind!r}; the file is damaged, or newer than clpool")
        return read.conv(f"{name}.second", read.norm_activation(f"{name}.second_norm", y), x.shape[0])


def _pooled(read: Layers, name: str, x: Tensor) -> Tensor:
    return read.board.pool(read.norm_activation(f"{name}.pool_norm", read.conv(f"{name}.pool", x)))


def _policy_head(read: Layers, trunk: Tensor) -> dict[str, Tensor]:
    """Each policy, at each point and then for the pass."""
    with within("policy"):
        read.words.word()
        channels = 1 if read.version < 12 else 2 if read.version < 16 else 4
        if read.version >= 17:
            channels = _option(read.words, "number of policy channels", 2, 4)
            _reserved(read.words, 3)
    x = read.conv("policy.first", trunk)
    pooled = _pooled(read, "policy", trunk)
    x = read.norm_activation("policy.norm", read.add_matmul("policy.pool_bias", x, pooled))
    points = read.conv_channels("policy.output", x, channels)
    if read.version >= 15:
        pooled = read.activation(read.dense("policy.pass_hidden", pooled))
    passing = read.matmul("policy.pass", pooled, channels)
    return {
        name: layers.concat([layers.reshape(points[i], -1), layers.take(passing, range(i, i + 1))])
        for i, name in enumerate(_POLICIES[:channels])
    }


def _value_head(read: Layers, trunk: Tensor) -> dict[str, Tensor]:
    with within("value"):
        read.words.word()
        if read.version >= 17:
            _reserved(read.words, 3)
    x = read.norm_activation("value.norm", read.conv("value.first", trunk))
    hidden = read.activation(read.dense("value.hidden", read.board.pool_for_value(x)))
    return {
        "value": read.dense("value.output", hidden, 3),
        "score": read.dense("score.output", hidden, 6 if read.version >= 9 else 4),
        "ownership": layers.reshape(read.conv("ownership.output", x, 1), *x.shape[1:]),
    }
