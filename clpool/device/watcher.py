"""What a background build tells the loader, and asks of it."""

from collections.abc import Mapping
from typing import Protocol


class Watcher(Protocol):
    @property
    def demand(self) -> Mapping[int, int]:
        """By rows, how many batches have been served. Other threads change it."""

    def schedule_built(self) -> None:
        """Called whenever more schedules are ready, but not all."""
