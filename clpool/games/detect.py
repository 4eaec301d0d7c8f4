"""Tells the format of an archive or a file of games from its first bytes."""

import re

from clpool.errors import RequestError

_SIGNATURES = {
    "gzip": rb"\A\x1f\x8b",
    "zstd": rb"\A(?:\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)",  # pzstd starts with a skippable frame
    "bzip2": rb"\ABZh[1-9]",
    "xz": rb"\A\xfd7zXZ",
    "zip": rb"\APK(?:\x03\x04|\x05\x06)",
    "tar": rb"(?s)\A.{257}ustar[\0 ]",
    "7z": rb"\A7z\xbc\xaf",
    "RAR": rb"\ARar!\x1a",
    "GIB": rb"\A\W*\\HS\s",
    "NGF": rb"\A.*\n\s*\d+\s*\n(?:.*\n){8,12}PM[A-Z]{2}[BW][A-Z]{4}",
    "UGF": rb"\A\W*\[Header\]",
    "SGF": rb"\(\s*;\s*[A-Za-z]+\s*\[|;\s*[BW]\[[a-z]{2}\]",
    "PGN": rb'(?i)\[\s*\w+\s+"|\b1\.\s*[a-hN][a-h]?[34]|(?:[1-8pnbrqk]+/){7}',  # or FEN
}


def format_of(head: bytes) -> str | None:
    """The name of a file's format, going by its first bytes."""
    return next((name for name, signature in _SIGNATURES.items() if re.search(signature, head[:4096])), None)


def check_format(name: str | None) -> None:
    if name in ("GIB", "NGF", "UGF"):
        raise RequestError(f"it is a Go record in the {name} format: convert it to SGF")
    if name not in (None, "SGF", "PGN"):
        raise RequestError(f"it is a {name} archive: unpack it first")
