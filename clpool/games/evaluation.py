"""What chess and Go share: the answer for a position, and the round trip through a pool or a client."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from clpool.errors import NetworkError, RequestError
from clpool.network.graph import Array, TensorSpec

Arrays = Mapping[str, Array]
_Position = TypeVar("_Position")

_ROUNDING = 0.02  # of a probability, in fp16 or a quantised model


@dataclass(frozen=True, slots=True)
class Evaluation:
    """A network's answer for one position. Every number is from the point of view of the side to move.

    `win`, `draw` and `loss` sum to 1. `draw` is 0 for a network with a single value, and for KataGo it is the chance of
    a game with no result. No temperature is applied to the policy.
    """

    policy: dict[str, float]
    """The probability of each legal move, the likeliest first. Moves are written as in UCI or GTP."""
    win: float
    draw: float
    loss: float
    moves_left: float | None = None
    """The plies until the game ends, from an Lc0 network that predicts them."""
    lead: float | None = None
    """The lead in points, from a KataGo network."""
    ownership: Array | None = field(default=None, compare=False)
    """From a KataGo network: (height, width) from the top left, from 1 for the mover's points to -1."""

    @property
    def best_move(self) -> str | None:
        """The likeliest move, or None if there is no legal move."""
        return next(iter(self.policy), None)


class NetworkInfo(Protocol):
    """A `clpool.Network`, or what a client knows of a served one."""

    @property
    def inputs(self) -> Mapping[str, TensorSpec]: ...
    @property
    def outputs(self) -> Mapping[str, TensorSpec]: ...
    @property
    def description(self) -> str: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...


class AnyPool(Protocol):
    """A pool or a client, async or blocking."""

    @property
    def networks(self) -> Mapping[str, NetworkInfo]: ...
    @property
    def forward(self) -> Callable[..., Any]: ...


def round_trip(
    pool: AnyPool,
    network: str | None,
    encode: Callable[[NetworkInfo], Arrays],
    decode: Callable[[NetworkInfo, Arrays], Any],
    options: Mapping[str, Any],
) -> Any:
    """The decoded answer of a blocking pool, or a coroutine that gives that of an async one."""
    networks = pool.networks
    if network is None and len(networks) == 1:
        (network,) = networks
    if network is None or network not in networks:
        raise RequestError(f"expected network= to name one of {list(networks)}, got {network!r}")
    info = networks[network]
    result = pool.forward(encode(info), network=network, **options)
    if not inspect.isawaitable(result):
        return decode(info, result)

    async def finish() -> Any:
        return decode(info, await result)

    return finish()


def as_list(positions: Any, kind: type[_Position], name: str) -> list[_Position]:
    """One position or a sequence of them, as a list."""
    found = list(positions) if isinstance(positions, Sequence) and not isinstance(positions, str) else [positions]
    for position in found:
        if not isinstance(position, kind):
            raise RequestError(f"expected a {name} or a list of them, got {type(position).__name__}")
    return found


def find_outputs(network: NetworkInfo) -> dict[str, str]:
    """Each output's full name, by its last part: Lc0's ONNX exporter calls the policy "/output/policy"."""
    return {name.rpartition("/")[2]: name for name in network.outputs}


def wrong_network(network: NetworkInfo, expected: str) -> NetworkError:
    inputs, outputs = (
        ", ".join(f"{name} {list(spec.shape)}" for name, spec in tensors.items())
        for tensors in (network.inputs, network.outputs)
    )
    return NetworkError(f"{network.description} is not {expected}: it takes {inputs} and gives {outputs}")


def output_rows(network: NetworkInfo, result: Arrays, name: str, count: int) -> Array:
    """One output of `result`, with a batch axis of `count` positions."""
    shape = network.outputs[name].shape
    if name not in result:
        raise RequestError(f"expected the result to have the output {name!r}, got {list(result)}")
    array = np.asarray(result[name])
    if array.shape != (count, *shape) and (count, array.shape) != (1, shape):
        raise RequestError(f"expected {name!r} to have the shape {[count, *shape]}, got {list(array.shape)}")
    return array.reshape(count, *shape)


def softmax(logits: Array) -> Array:
    weights: Array = np.exp(logits - logits.max(), dtype=np.float64)
    weights /= weights.sum()
    return weights


def policy_of(moves: Iterable[str], logits: Array) -> dict[str, float]:
    """The legal moves' probabilities, the likeliest first, from their logits."""
    return dict(sorted(zip(moves, softmax(logits).tolist(), strict=True), key=lambda pair: -pair[1]))


def chances_of(network: NetworkInfo, value: Array) -> tuple[float, float, float]:
    """Win, draw and loss, from those three or from one number between -1 and 1, which says nothing about draws."""
    numbers = value.ravel().tolist()
    win, draw, loss = numbers if len(numbers) == 3 else ((1 + numbers[0]) / 2, 0.0, (1 - numbers[0]) / 2)
    if min(win, draw, loss) < -_ROUNDING or abs(win + draw + loss - 1) > _ROUNDING:
        raise NetworkError(
            f"{network.description} gives the value {np.round(numbers, 3).tolist()}; expected three probabilities or"
            " a number from -1 to 1, so end its value head with a softmax or a tanh"
        )
    return min(max(win, 0.0), 1.0), draw, min(max(loss, 0.0), 1.0)
