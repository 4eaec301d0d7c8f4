"""What a request may ask for beside its inputs, and the checks of that which pools and clients share."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypedDict

import numpy as np

from clpool.errors import RequestError

_LARGEST = 1 << 63

Key = bytes | str | int
Symmetry = int | Sequence[int] | Literal["random", "all"]


class RequestOptions(TypedDict, total=False):
    network: str | None
    """Its name. Needed where the pool has several."""
    outputs: str | Iterable[str] | None
    """Only these are read back from the device."""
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
    """What the cache knows each position by, in place of its exact input."""


def read_options(options: RequestOptions) -> tuple[int, float | None]:
    """The priority and the timeout. The other options can only be judged against a network."""
    if not options.keys() <= RequestOptions.__optional_keys__:
        unknown = sorted(options.keys() - RequestOptions.__optional_keys__)
        raise RequestError(f"expected options among {list(RequestOptions.__annotations__)}, got {unknown}")
    priority, timeout = options.get("priority", 0), options.get("timeout")
    if not isinstance(priority, int | np.integer):
        raise RequestError(f"expected an integer priority, got {priority!r}")
    if timeout is not None and not (isinstance(timeout, int | float | np.integer | np.floating) and timeout >= 0):
        raise RequestError(f"expected a timeout of 0 seconds or more, got {timeout!r}")
    # Python's integers have no bound, and the pool computes with both of these as floats.
    seconds = None if timeout is None or (isinstance(timeout, int) and timeout > _LARGEST) else float(timeout)
    return max(-_LARGEST, min(int(priority), _LARGEST)), seconds


def seeded(seed: object) -> np.random.Generator:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise RequestError(f"expected a seed of 0 or more, got {seed!r}")
    return np.random.default_rng(seed)


def bad_callback(callback: object) -> RequestError:
    return RequestError(f"expected a function as the callback, got {callback!r}")


def bad_keys(positions: int) -> RequestError:
    return RequestError(f"expected key= to give bytes, a string or an integer for each of {positions} positions")


def bad_name(name: object) -> RequestError:
    return RequestError(f"expected a string to name a network, got {name!r}")


def unknown_network(name: object, known: Iterable[str]) -> RequestError:
    if name is None:
        return RequestError(f"expected network= to name one of {list(known)}")
    return RequestError(f"expected one of the networks {list(known)}, got {name!r}")
