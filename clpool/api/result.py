"""What a request gives back."""

import trio

from clpool.errors import Error, RequestError
from clpool.network.graph import Array


class Result(dict[str, Array]):
    """A dict of output arrays, which the caller owns. `version` is the version of the network that computed them."""

    __slots__ = ("version",)
    version: int


def unwrap(outcome: Result | Error | None) -> Result:
    if isinstance(outcome, Result):
        return outcome
    if outcome is None:
        raise trio.WouldBlock
    # A fresh error each time: one may end many requests, and each raise would add to its traceback.
    raise type(outcome)(*outcome.args)


def cancellation() -> Error:
    return RequestError("the request was cancelled")


def out_of_memory(rows: int) -> Error:
    return RequestError(f"there is no memory for the results of {rows:,} positions; ask for fewer at a time")
