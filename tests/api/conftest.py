"""These tests run against an embedded pool and against clients."""

from tests.pool.conftest import open_blocking, open_pool, serve

__all__ = ["open_blocking", "open_pool", "serve"]
