"""Streams a file of games as text. Collections join files from many programs, so each game is decoded by itself."""

import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from clpool.errors import RequestError
from clpool.games.detect import check_format, format_of

MAX_GAME_BYTES = 32 << 20

_BLOCK = 1 << 16
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What lies between the names and comments that are not ASCII. The moves would outweigh those in chardet's statistics.
# A bracket or a brace after a high byte is kept, as it may be half of a character, unless it ends an SGF value.
_NOTATION = re.compile(rb'(?:(?<=[\x80-\xff])(?!\]\s*(?:[;()]|\w+\[))([\[\]{}])|[\[\]"{}])[ -~\s]*(?:[\[\]"{}]|\Z)')
_WESTERN_WORD = b"\nde\n"  # takes its place, so that a close call goes to Latin-1, the default of both formats


def split(file: BinaryIO, start: re.Pattern[bytes]) -> Iterator[bytes]:
    """The file's bytes, cut before each match of `start`. UTF-16 has no match, and so comes in one piece."""
    pending, block = b"", file.read(_BLOCK)
    check_format(format_of(block))
    while block:
        pending, done = pending + block, 0
        for match in start.finditer(pending, 1):
            yield pending[done : match.start()]
            done = match.start()
        pending = pending[done:]
        if len(pending) > MAX_GAME_BYTES:
            raise RequestError(f"no new game starts within the limit of {MAX_GAME_BYTES >> 20} MiB")
        block = file.read(min(max(_BLOCK, len(pending)), MAX_GAME_BYTES + 1 - len(pending)))
    yield pending


def decode(data: bytes, legacy: Sequence[str], declared: bytes = b"") -> str:
    """Text with Unix line endings, from Unicode, one of the `legacy` character sets, or the one that is declared."""
    try:
        import chardet
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("game files need chardet: run `pip install 'clpool[chess,go]'`") from error

    # chardet takes a declaration in HTML's form. It widens the character set to its superset, or overrules a false one.
    sample = (b"<meta charset=%b>" % declared if declared else b"") + _NOTATION.sub(rb"\1" + _WESTERN_WORD, data)
    found = chardet.detect(sample, prefer_superset=True, include_encodings=None if declared else [*_UNICODE, *legacy])
    text = data.decode(found["encoding"] or "utf-8", "replace")
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "")  # joined files have byte-order marks inside too
