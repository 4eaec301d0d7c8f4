"""Finds the files of games in folders and archives, and streams each without unpacking it to the disk."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any, BinaryIO, NamedTuple

from clpool.errors import RequestError
from clpool.games.detect import format_of

MAX_EXPANSION = 200
"""An archive may expand to this many times its size, or to `ANY_EXPANSION_BYTES` if that is more."""
ANY_EXPANSION_BYTES = 64 << 20
MAX_LAYERS = 4
"""A .tar.gz has two."""

CHESS_SUFFIXES = ("pgn", "fen", "epd")
GO_SUFFIXES = ("sgf", "sgfs", "gib", "ngf", "ugf", "ugi")  # the last four are there to be reported, and not passed over


class Member(NamedTuple):
    """A file of games. `file` can be read until the next Member is asked for."""

    name: str
    file: BinaryIO
    format: str | None
    """As `format_of` names it."""


class Unreadable(NamedTuple):
    name: str
    cause: str


def files_in(folder: str, suffixes: Sequence[str]) -> list[str]:
    """The files of games and the archives in a folder and in those below it, in the order of their names."""

    def refuse(error: OSError) -> None:
        raise RequestError(f"cannot read {error.filename}: {error.strerror}")

    paths = [Path(parent, name) for parent, _, names in os.walk(folder, onerror=refuse) for name in names]
    return [str(path) for path in sorted(paths) if _is_wanted(str(path.relative_to(folder)), suffixes)]


def _is_wanted(name: str, suffixes: Sequence[str]) -> bool:
    """Hidden files are not. macOS adds one named "._NAME" beside each file."""
    pattern = rf"\.(?:(?:{'|'.join(suffixes)}|tar)(?:\.(?:gz|zst|bz2|xz))?|zip|tgz)\Z"
    is_hidden = any(part.startswith(".") and part != ".." for part in PurePath(name).parts)
    return bool(re.search(pattern, name, re.IGNORECASE)) and not is_hidden


class Unpacker:
    """Opens one file, which may be compressed or an archive."""

    def __init__(self, file: io.BufferedReader, suffixes: Sequence[str]) -> None:
        self._file, self._suffixes = file, suffixes
        self._size = os.fstat(file.fileno()).st_size if file.seekable() else 0
        self._read = self._expanded = 0

    def members(self, name: str) -> Iterator[Member | Unreadable]:
        return self._unpack(name, lambda: self._file, layers=0)

    def _unpack(self, name: str, open_file: Callable[[], Any], layers: int) -> Iterator[Member | Unreadable]:
        try:
            with _naming_damage():
                source = open_file()
                file = io.BufferedReader(_Metered(source, self._count_expanded if layers else self._count_read))
                kind = format_of(file.peek())
                if kind not in (*_DECOMPRESSORS, "zip", "tar"):
                    yield Member(name, file, kind)
                elif layers == MAX_LAYERS:
                    raise RequestError(f"archives are nested deeper than the limit of {MAX_LAYERS}")
                elif kind in _DECOMPRESSORS:
                    yield from self._unpack(name, lambda: _DECOMPRESSORS[kind](file), layers + 1)
                else:
                    entries = self._zip_entries(source, layers) if kind == "zip" else _tar_entries(file, self._suffixes)
                    for inner, open_inner in entries:
                        yield from self._unpack(f"{name}/{inner}", open_inner, layers + 1)
                        if self._expanded > self._limit:
                            return  # the member that passed the limit has said so
        except RequestError as error:
            yield Unreadable(name, str(error))

    def _zip_entries(self, file: IO[bytes], layers: int) -> Iterator[tuple[str, Callable[[], Any]]]:
        if layers or not self._size:  # its list of files is at its end
            raise RequestError("a zip archive cannot be read from a pipe or from another archive: unpack it first")
        with zipfile.ZipFile(file) as archive:
            entries = [entry for entry in archive.infolist() if _is_wanted(entry.filename, self._suffixes)]
            self._check_expansion(sum(entry.file_size for entry in entries))
            for entry in entries:
                yield entry.filename, partial(archive.open, entry)

    @property
    def _limit(self) -> int:
        """A pipe's size is what has come through it so far."""
        return max(ANY_EXPANSION_BYTES, MAX_EXPANSION * (self._size or self._read))

    def _count_read(self, count: int) -> None:
        self._read += count

    def _count_expanded(self, count: int) -> None:
        self._expanded += count
        self._check_expansion(self._expanded)

    def _check_expansion(self, size: int) -> None:
        if size > self._limit:
            raise RequestError(f"the archive expands past the limit of {MAX_EXPANSION} times its size: unpack it first")


def _tar_entries(file: IO[bytes], suffixes: Sequence[str]) -> Iterator[tuple[str, Callable[[], Any]]]:
    with tarfile.open(fileobj=file, mode="r|") as archive:
        while entry := archive.next():
            if entry.isfile() and _is_wanted(entry.name, suffixes):
                yield entry.name, partial(archive.extractfile, entry)
            archive.members.clear()  # type: ignore[attr-defined]  # or memory would grow with the number of files
    # tarfile takes a damaged header for the end, and a decompressor checks its sum only at the real one.
    while padding := file.read(1 << 16):
        if any(padding):
            raise RequestError("it cannot be read to its end: a tar header is damaged")


def _open_zstd(file: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(file)


_DECOMPRESSORS: dict[str | None, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "zstd": _open_zstd,
    "bzip2": bz2.open,
    "xz": lzma.open,
}


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # each library has its own errors, and zipfile raises built-in ones too
        raise RequestError(f"it cannot be read: {error}") from None


class _Metered(io.RawIOBase):
    """Reports how many bytes are read from a file."""

    def __init__(self, file: IO[bytes], count: Callable[[int], None]) -> None:
        self._file, self._count = file, count

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _naming_damage():
            data = self._file.read(len(buffer))
        self._count(len(data))
        buffer[: len(data)] = data
        return len(data)
