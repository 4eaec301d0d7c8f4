"""The deadlines of many requests, in order. No I/O."""

import heapq
import itertools
import math
from typing import Generic

from clpool.api.request import M, Request


class Deadlines(Generic[M]):
    """Ended requests stay in the heap until they outnumber the others."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Request[M]]] = []
        self._alive = 0
        self._serial = itertools.count()

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, request: Request[M]) -> None:
        if len(self._heap) > 2 * self._alive + 16:
            self._heap = sorted(entry for entry in self._heap if not entry[2].ended)
            self._alive = len(self._heap)
        heapq.heappush(self._heap, (request.deadline, next(self._serial), request))

    def earliest(self) -> float:
        while self._heap and self._heap[0][2].ended:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_expired(self, now: float) -> list[Request[M]]:
        expired = []
        while self.earliest() <= now:
            expired.append(heapq.heappop(self._heap)[2])
        return expired
