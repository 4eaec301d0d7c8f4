"""Timeouts for many requests, from one task."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import trio

from clpool.errors import DeadlineExceeded, Error


class Timed(Protocol):
    ended: bool
    arrived: float
    deadline: float


T = TypeVar("T", bound=Timed)


class Deadlines(Generic[T]):
    """Ended requests stay in the heap until they outnumber the living."""

    def __init__(self, end: Callable[[T, Error], object]) -> None:
        self._end = end
        self._heap: list[tuple[float, int, T]] = []
        self._alive = 0
        self._serial = itertools.count()
        self._alarm = trio.CancelScope()

    def add(self, request: T) -> None:
        if len(self._heap) > 2 * self._alive + 16:
            self._heap = sorted(entry for entry in self._heap if not entry[2].ended)
            self._alive = len(self._heap)
        heapq.heappush(self._heap, (request.deadline, next(self._serial), request))
        if request.deadline < self._alarm.deadline:
            self._alarm.deadline = request.deadline

    @trio.lowlevel.enable_ki_protection
    async def enforce(self) -> None:
        while True:
            with trio.CancelScope(deadline=self._heap[0][0] if self._heap else math.inf) as self._alarm:
                await trio.sleep_forever()
            now = trio.current_time()
            while self._heap and (self._heap[0][0] <= now or self._heap[0][2].ended):
                request = heapq.heappop(self._heap)[2]
                if not request.ended:
                    self._end(request, DeadlineExceeded(f"no result after {now - request.arrived:.3g} s"))
