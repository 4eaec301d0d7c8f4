"""Every error that clpool raises on purpose."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base of all of clpool's errors."""


class NetworkError(Error):
    """A network cannot be read or built, because its file is bad or it uses something that clpool does not support."""


class RequestError(Error):
    """A call had a wrong name, shape, type or value. Other requests are not affected."""


class PoolFull(Error):
    """The pool has no room now, and the caller chose not to wait."""


class DeadlineExceeded(Error):
    """A request's timeout passed before its result was ready."""


class DeviceError(Error):
    """A device is missing, or failed in a way that the pool could not recover from."""


class PoolClosed(Error):
    """The pool was used after it closed, or closed before answering."""


@contextlib.contextmanager
def os_errors_as(kind: type[Error], what: str) -> Iterator[None]:
    """For work that needs descriptors, processes or shared memory, any of which the host may have run out of."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error.strerror or error}") from error


def first_error(error: BaseException) -> BaseException:
    """From inside any groups, since tasks that fail together have one cause."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
