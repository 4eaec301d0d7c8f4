"""The games in the files, folders and archives that `clpool analyse` is given."""

import os
from collections.abc import Callable, Iterator, Sequence
from io import BufferedReader
from typing import Any, BinaryIO, NamedTuple

from clpool.cli.output import complain
from clpool.errors import RequestError
from clpool.games import go
from clpool.games.archives import CHESS_SUFFIXES, GO_SUFFIXES, Member, Unpacker, files_in
from clpool.games.detect import check_format
from clpool.games.evaluation import NetworkInfo
from clpool.games.records import Game


class Entry(NamedTuple):
    file: str
    place: int
    """Among the file's games, from 1."""
    game: Game[Any]


class Inputs:
    """A file that cannot be read is reported on standard error, and the others go on."""

    def __init__(
        self, paths: Sequence[str], read: Callable[[BinaryIO], Iterator[Game[Any]]], network: NetworkInfo
    ) -> None:
        self._read, self._network, self._is_go = read, network, go.fits(network)
        self._suffixes = GO_SUFFIXES if self._is_go else CHESS_SUFFIXES
        self.failures = 0
        self._paths = [file for path in paths for file in (self._listed(path) if os.path.isdir(path) else [path])]
        self.size = sum(map(_size, self._paths))
        """Of all the files as they are stored. A pipe counts as empty."""
        self._done = 0
        self._file: BufferedReader | None = None

    @property
    def done(self) -> int:
        """How much of `size` has been read."""
        file = self._file
        return min(self.size, self._done + (file.tell() if file and not file.closed and file.seekable() else 0))

    def __iter__(self) -> Iterator[Entry]:
        for path in self._paths:
            try:
                self._file = open(0, "rb", closefd=False) if path == "-" else open(path, "rb")  # noqa: SIM115
            except OSError as error:
                self._fail(f"cannot read {path}: {error.strerror}")
                continue
            with self._file:
                member = None
                for member in Unpacker(self._file, self._suffixes).members(path):
                    if isinstance(member, Member):
                        yield from self._entries(member)
                    else:
                        self._fail(f"{member.name}: {member.cause}")
                if not member:
                    self._fail_as_empty(path)
            self._done += _size(path)

    def _entries(self, member: Member) -> Iterator[Entry]:
        formats, theirs, ours = ("SGF", "chess", "Go") if self._is_go else ("PGN, FEN or EPD", "Go", "chess")
        if member.format == ("PGN" if self._is_go else "SGF"):
            self._fail(f"{member.name} has games of {theirs}, but {self._network.description} is a {ours} network")
            return
        try:
            check_format(member.format)
        except RequestError as error:
            self._fail(f"{member.name}: {error}")
            return
        place = 0
        for place, game in enumerate(self._read(member.file), 1):
            yield Entry(member.name, place, game)
        if not place:
            self._fail(f"{member.name} has no games: expected {formats}")

    def _listed(self, folder: str) -> list[str]:
        if not (files := files_in(folder, self._suffixes)):
            self._fail_as_empty(folder)
        return files

    def _fail_as_empty(self, path: str) -> None:
        self._fail(f"{path} has no file whose name ends in {'.sgf' if self._is_go else '.pgn, .fen or .epd'}")

    def _fail(self, message: str) -> None:
        complain("error", message)
        self.failures += 1


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0
