"""What a request may ask for beside its inputs, and the checks of that which pools and clients share."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from clpool.errors import RequestError

_MOST_PRIORITY = (1 << 31) - 1
_NEVER_SECONDS = 1e9
_NUMBERS = int, float, np.integer, np.floating
_PLAIN_TYPES = str, int, bool, type(None)

Key = bytes | str | int
Symmetry = int | Sequence[int] | Literal["random", "all"]


class RequestOptions(TypedDict, total=False):
    network: str | None
    """The name of the network, if the pool has several."""
    outputs: str | Iterable[str] | None
    """The outputs that are wanted, in the order that the result is to have. Only these are read from the device."""
    priority: int
    """Higher goes first. The default is 0."""
    timeout: float | None
    """Seconds from the call until DeadlineExceeded, the wait for admission included."""
    version: int | None
    """A pinned version, in place of the newest."""
    symmetry: Symmetry | None
    """A transform, one for each position, "random" or "all". Results are turned back, and under "all" averaged."""
    seed: int | None
    """For symmetry="random", in place of the pool's generator."""
    cache: bool
    """False neither reads nor fills the cache."""
    key: Key | Sequence[Key] | None
    """What the cache knows each position by, in place of its exact input: one key, or one for each position."""


def read_priority(options: RequestOptions) -> int:
    """This also refuses unknown options. The others can only be judged against a network."""
    if not options.keys() <= RequestOptions.__optional_keys__:
        unknown = sorted(options.keys() - RequestOptions.__optional_keys__)
        raise RequestError(f"expected options among {list(RequestOptions.__annotations__)}, got {unknown}")
    if not isinstance(priority := options.get("priority", 0), int | np.integer):
        raise RequestError(f"expected an integer priority, got {priority!r}")
    return max(-_MOST_PRIORITY, min(int(priority), _MOST_PRIORITY))


def read_timeout(timeout: float) -> float:
    if not (isinstance(timeout, _NUMBERS) and timeout >= 0):
        raise RequestError(f"expected a timeout of 0 seconds or more, got {timeout!r}")
    return float(timeout) if timeout < _NEVER_SECONDS else math.inf


def is_reusable(options: RequestOptions) -> bool:
    """Whether other requests are likely to have the same options, and whether they are safe to compare and keep."""
    plain = all(type(value) in _PLAIN_TYPES for name, value in options.items() if name != "outputs")
    outputs = options.get("outputs")
    return plain and type(outputs) in (*_PLAIN_TYPES, tuple) and options.get("key") is None


def options_for(piece: slice, rows: int, options: RequestOptions) -> RequestOptions:
    """The options for some of a request's positions."""
    own: Any = dict(options)
    for name in ("symmetry", "key"):
        value = own[name].tolist() if isinstance(own.get(name), np.ndarray) else own.get(name)
        if isinstance(value, list | tuple | range) and len(value) == rows:
            own[name] = value[piece]
    if isinstance(own.get("seed"), int | np.integer):
        own["seed"] += piece.start
    return own  # type: ignore[no-any-return]


def seeded(seed: object) -> np.random.Generator:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise RequestError(f"expected a seed of 0 or more, got {seed!r}")
    return np.random.default_rng(seed)


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise RequestError(f"expected a function as the callback, got {callback!r}")


def bad_keys(positions: int) -> RequestError:
    return RequestError(f"expected key= to give bytes, a string or an integer for each of {positions} positions")


def bad_name(name: object) -> RequestError:
    return RequestError(f"expected a string to name a network, got {name!r}")


def unknown_network(name: object, known: Iterable[str]) -> RequestError:
    if name is None:
        return RequestError(f"expected network= to name one of {list(known)}")
    return RequestError(f"expected one of the networks {list(known)}, got {name!r}")
