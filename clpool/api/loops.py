"""Opens a pool or a client under whichever event loop is running."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar, cast

import trio

from clpool.api.aio import open_under_asyncio
from clpool.api.evaluator import Evaluator

E = TypeVar("E", bound=Evaluator[Any])


@asynccontextmanager
async def open_in_any_loop(opening: AbstractAsyncContextManager[E]) -> AsyncIterator[E]:
    """`opening` is for trio. Under asyncio the result has the same methods, though it is of another class."""
    try:
        trio.lowlevel.current_task()
    except RuntimeError:
        opening = cast(AbstractAsyncContextManager[E], open_under_asyncio(opening))
    async with opening as opened:
        yield opened
