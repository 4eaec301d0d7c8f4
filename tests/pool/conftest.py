"""The interface tests get their pool from these fixtures. Another implementation joins by adding a parameter."""

import contextlib
import functools

import pytest
import trio.testing

import clpool
from tests.serve.servers import ServerThread

# The interface is the same on every device, and this one starts soonest. test_opencl.py uses the real ones.
OPENERS = {"embedded": functools.partial(clpool.open_pool, devices="numpy")}
BLOCKING_OPENERS = {"embedded": functools.partial(clpool.BlockingPool, devices="numpy")}


@pytest.fixture
def clock():
    """It runs like a real one, and a test makes it jump past a timeout."""
    return trio.testing.MockClock(rate=1)


@pytest.fixture
def serve():
    """`serve(networks, **pool_options)` is the address of a server that lasts as long as the test."""
    with contextlib.ExitStack() as servers:
        yield (
            lambda networks, **options: (
                servers.enter_context(ServerThread(networks, allow_swap=True, **options)).address
            )
        )


TRANSPORTS = {"client": {}, "socket": {"max_shared_bytes": 0}}


@pytest.fixture(params=[*OPENERS, *TRANSPORTS])
def open_pool(request, serve):
    """`open_pool(networks, **pool_options)` is an async context manager."""
    if request.param in OPENERS:
        return OPENERS[request.param]
    return lambda networks, **options: clpool.connect(serve(networks, **options, **TRANSPORTS[request.param]))


@pytest.fixture(params=[*BLOCKING_OPENERS, "client"])
def open_blocking(request, serve):
    """`open_blocking(networks, **pool_options)` is a context manager."""
    if request.param == "client":
        return lambda networks, **options: clpool.BlockingClient(serve(networks, **options))
    return BLOCKING_OPENERS[request.param]
