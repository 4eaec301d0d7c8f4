"""A game as it was read from a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO, Generic, TypeVar

from clpool.errors import RequestError

MAX_PLIES = 4000
"""Each position holds its history, so a game's memory grows with the square of its length."""

Source = str | os.PathLike[str] | BinaryIO
_Position = TypeVar("_Position")


@dataclass(frozen=True, slots=True)
class Game(Generic[_Position]):
    """The main line of a game. `moves[i]` leads from `positions[i]` to `positions[i + 1]`."""

    title: str
    """The players, or an EPD line's `id`. It is empty if the file names neither."""
    positions: list[_Position] = field(default_factory=list)
    moves: list[str] = field(default_factory=list)
    error: str | None = None
    """Why the game could not be read. Such a game has no positions."""


def title_of(**players: str) -> str:
    """For example "Fischer (White) vs Spassky (Black)"."""
    return " vs ".join(f"{name} ({side})" for side, name in players.items() if name.strip("? "))


def check_length(plies: int) -> None:
    if plies > MAX_PLIES:
        raise RequestError(f"the game is longer than the limit of {MAX_PLIES:,} plies")


def ending_in_error(games: Iterator[Game[_Position]]) -> Iterator[Game[_Position]]:
    """What keeps the rest of a file from being read becomes the error of its last Game."""
    try:
        yield from games
    except RequestError as error:
        yield Game("", error=str(error))


@contextmanager
def opened(source: Source) -> Iterator[BinaryIO]:
    """A file that the caller opened stays open."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            yield file
    else:
        yield source
