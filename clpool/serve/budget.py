"""Counts the bytes that a server holds for its clients, and keeps them near `max_held_bytes`.

Past the limit, each connection may still have one small request, so that no client can shut the others out. Large ones
queue for a single turn. Without that turn, half-read requests could fill the server and none could finish.
"""

import trio

from clpool.errors import PoolFull

SMALL_BYTES = 1 << 18
MOST_TRANSFORMS = 8
"""The copies of a position that symmetry="all" makes."""
_POLL_SECONDS = 0.01  # only the first in the queue polls, which spares every release a check for waiters


class Memory:
    """A connection is known by the cancel scope that ends it."""

    def __init__(self, limit: int, turn_seconds: float) -> None:
        self.limit = limit
        self.held = 0
        self.turn: trio.CancelScope | None = None
        """The connection that may pass the limit. It sets this to None before it reads its next request."""
        self._turn_seconds = turn_seconds
        self._turn_ends = 0.0
        self._queue = trio.StrictFIFOLock()

    def is_half_full(self) -> bool:
        return 2 * self.held > self.limit

    async def wait_for_room(self, connection: trio.CancelScope) -> None:
        """Before taking more for a large request. A connection that keeps others waiting too long is closed."""
        if self.held <= self.limit or self.turn is connection:
            return
        async with self._queue:
            while self.held > self.limit:
                if self.turn is None:
                    self.turn, self._turn_ends = connection, trio.current_time() + self._turn_seconds
                    return
                if trio.current_time() > self._turn_ends:
                    self.turn.cancel()
                await trio.sleep(_POLL_SECONDS)


class Reservation:
    """The bytes of one HTTP request, until its response has left. HTTP is refused where the sockets would wait."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._size = 0

    def grow(self, size: int) -> None:
        memory = self._memory
        if self._size + size > SMALL_BYTES and memory.held - self._size > memory.limit:
            raise PoolFull(f"the server's memory for requests is full (max_held_bytes={memory.limit}); try again")
        memory.held += size
        self._size += size

    def release(self) -> None:
        self._memory.held -= self._size
        self._size = 0
