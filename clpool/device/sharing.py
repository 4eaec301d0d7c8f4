"""What the networks on a device share. A queue runs one batch at a time, so they can all use the same memory."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar


class Allocation(Protocol):
    @property
    def size(self) -> int: ...
    def release(self) -> None: ...


T = TypeVar("T", bound=Allocation)


class SharedBuffers(Generic[T]):
    """One queue's buffers. Each is allocated when a network finds none large enough, and freed with its last user."""

    def __init__(self) -> None:
        self._users: Counter[T] = Counter()
        self._lock = threading.Lock()

    def take(self, sizes: Sequence[int], allocate: Callable[[int], T]) -> list[T]:
        """Distinct buffers of at least these sizes. They hold whatever another network left there."""
        taken: dict[int, T] = {}
        try:
            with self._lock:
                free = sorted(self._users, key=lambda buffer: buffer.size)
                for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
                    fitting = next((i for i, buffer in enumerate(free) if buffer.size >= sizes[place]), None)
                    taken[place] = allocate(sizes[place]) if fitting is None else free.pop(fitting)
                    self._users[taken[place]] += 1
        except BaseException:
            self.give_back(taken.values())
            raise
        return [taken[place] for place in range(len(sizes))]

    def give_back(self, buffers: Iterable[T]) -> None:
        with self._lock:
            for buffer in buffers:
                self._users[buffer] -= 1
                if not self._users[buffer]:
                    del self._users[buffer]
                    buffer.release()


class FairLock:
    """A lock that its holder cannot take again ahead of a waiter, as a busy queue would do with a plain one."""

    def __init__(self) -> None:
        self._turnstile, self._lock = threading.Lock(), threading.Lock()
        self.release = self._lock.release

    def acquire(self, wait: bool = True) -> bool:
        if not self._turnstile.acquire(wait):
            return False
        acquired = self._lock.acquire(wait)
        self._turnstile.release()
        return acquired

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
