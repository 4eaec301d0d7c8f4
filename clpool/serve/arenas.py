"""The arenas that a server shares with its local clients, within `max_shared_bytes`."""

from clpool.api.allocator import LARGEST_ARENA
from clpool.ipc.arena import Arena
from clpool.pool.lifecycle import Lifecycle
from clpool.serve import descriptors

_MOST_WINDOWS = 4  # an arena is at most so many times what its client may have unanswered
_MANY_ARENAS = 32  # among more, each takes at most half of what is left, so that small ones still find room


class SharedMemory:
    """An arena counts in full from when it is made, since its client may touch any of it."""

    def __init__(self, limit: int, window: int, lifecycle: Lifecycle) -> None:
        self.limit = limit
        self.used = 0
        self._largest = min(_MOST_WINDOWS * window + (1 << 20), LARGEST_ARENA)
        self._lifecycle = lifecycle

    def open(self, size: int) -> Arena | None:
        """None where the client must do without."""
        left = (self.limit - self.used) // (2 if len(self._lifecycle.arenas) > _MANY_ARENAS else 1)
        if not 0 < size <= min(self._largest, left):
            return None
        try:
            arena = self._lifecycle.open_arena(size, "client")
        except OSError:
            return None
        arena.trusted = False
        self.used += size
        if all(map(descriptors.allows_shared_memory, arena.files)):
            return arena
        self.close(arena)
        return None

    def close(self, arena: Arena) -> None:
        self.used -= arena.size
        self._lifecycle.close_arena(arena)
