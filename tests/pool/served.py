"""A server on a faulty device, in the test's own event loop."""

import contextlib

import trio

from clpool.pool.opening import open_session
from clpool.serve.listeners import open_listeners
from clpool.serve.server import Server
from clpool.serve.settings import server_settings
from tests.pool.faults import open_faulty
from tests.pool.helpers import scaler


@contextlib.asynccontextmanager
async def served(device, listen="tcp://127.0.0.1:0", **options):
    """The server's own pool, and its address."""
    settings = server_settings(listen=[listen])
    with open_listeners(settings) as listeners:
        async with (
            open_faulty(scaler(), device, opener=open_session, **options) as pool,
            trio.open_nursery() as nursery,
        ):
            server = Server(pool, settings, listeners)
            nursery.start_soon(server.run)
            yield server.service.pool, str(*listeners.sockets)
            nursery.cancel_scope.cancel()
