"""What a request gives back."""

import trio

from clpool.errors import DeadlineExceeded, Error, RequestError
from clpool.log import log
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


def too_busy() -> DeadlineExceeded:
    return DeadlineExceeded("the server is too busy to answer in the time left")


def out_of_memory(rows: int) -> Error:
    return RequestError(f"there is no memory for the results of {rows:,} positions; ask for fewer at a time")


def counting_from(first: int, error: Error) -> Error:
    """The error of a piece that began at this position of a request."""
    return RequestError(f"{error}, counting from position {first}") if first and type(error) is RequestError else error


def failure(error: Exception, rows: int) -> Error:
    """What one request ends with, where work on it alone has raised. The others must not notice."""
    if isinstance(error, Error):
        return error
    if isinstance(error, MemoryError):
        return out_of_memory(rows)
    log().error("request_failed", exc_info=error)
    return RequestError(f"the request failed with {type(error).__name__}: {error}")
