"""Tensors as JSON arrays, a piece at a time. As Python objects, a whole one would take many times its size. No I/O."""

from collections.abc import Iterator

import msgspec
import numpy as np

from clpool.network.graph import Array

MOST_BYTES_A_NUMBER = 25
"""Of text, with its comma."""

_PIECE_BYTES = 1 << 16
_PIECE_NUMBERS = 1 << 13
_MAX_DEPTH = 32
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[],{"'))
_NUMBERS = msgspec.json.Decoder(list[int | float | bool])


def count(text: bytes) -> int:
    """The elements of a well-formed JSON value. Raises ValueError unless it is a flat or evenly nested array."""
    structure = text.translate(None, _NOT_STRUCTURE)
    if b'"' in structure or b"{" in structure:
        raise ValueError("expected float, integer or bool elements")
    depth = len(structure[:_MAX_DEPTH]) - len(structure[:_MAX_DEPTH].lstrip(b"["))
    expected = b""
    for level in range(1, depth + 1):  # from the first innermost array outwards
        size = structure.find(b"]" * level) + level - (depth - level)
        expected = b"[" + (expected + b",") * ((size - 1) // (len(expected) + 1) - 1) + expected + b"]"
    if not depth or structure != expected:
        raise ValueError("expected data to be an array, either flat or with rows of equal length")
    return structure.count(b",") + 1 if text.strip(b"[], \t\r\n") else 0


def read(text: bytes) -> Iterator[Array]:
    """The elements of an array that `count` has passed, as flat arrays. Raises ValueError for a null."""
    start = 0
    while start < len(text):
        end = text.find(b",", start + _PIECE_BYTES)
        end = len(text) if end < 0 else end
        try:
            numbers = _NUMBERS.decode(b"[" + text[start:end].translate(None, b"[]") + b"]")
        except msgspec.DecodeError:
            raise ValueError("expected float, integer or bool elements") from None
        if (piece := np.array(numbers)).dtype == object:
            raise ValueError("an integer is too large for 64 bits")
        yield piece
        start = end + 1


def write(array: Array) -> Iterator[bytes]:
    """A flat array. JSON has no infinity, so a masked entry becomes the nearest finite float32."""
    flat = array.ravel()
    yield b"["
    for start in range(0, flat.size, _PIECE_NUMBERS):
        piece = np.nan_to_num(flat[start : start + _PIECE_NUMBERS], nan=np.nan)
        numbers = msgspec.json.encode(piece.tolist())[1:-1]
        yield b"," + numbers if start else numbers
    yield b"]"
