"""Ends the requests whose deadlines have passed."""

import math
from collections.abc import Callable, Collection
from typing import Generic, Protocol, TypeVar

import trio

_SECONDS_AN_ITEM = 1e-6  # between two searches. So searching takes a few percent of the time, at most


class Timed(Protocol):
    deadline: float


T = TypeVar("T", bound=Timed)


class Deadlines(Generic[T]):
    """Most requests end long before their deadlines. So only the earliest is kept, and `living` is searched then."""

    def __init__(self, nursery: trio.Nursery, living: Collection[T], expire: Callable[[T], object]) -> None:
        self.earliest = math.inf
        self._living = living
        self._expire = expire
        self._not_before = -math.inf
        self._timer = trio.CancelScope()
        nursery.start_soon(self._run)

    def add(self, deadline: float) -> None:
        if deadline < self.earliest and self._not_before < self.earliest:
            self.earliest = self._timer.deadline = max(deadline, self._not_before)

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        while True:
            with trio.CancelScope(deadline=self.earliest) as self._timer:
                await trio.sleep_forever()
            now = trio.current_time()
            self.earliest, self._not_before = math.inf, now + len(self._living) * _SECONDS_AN_ITEM
            # The last first, so that none is given room only to expire.
            for item in reversed([item for item in self._living if item.deadline <= now]):
                self._expire(item)
            self.add(min([item.deadline for item in self._living], default=math.inf))
