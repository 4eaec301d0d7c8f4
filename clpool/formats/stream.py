"""A file's unpacked bytes, taken once and in order, within the size limits.

Readers hold only the piece that they are parsing, so a load needs little more memory than its weights.
"""

import math
from io import BufferedIOBase

from clpool.errors import NetworkError
from clpool.network.graph import MAX_WEIGHTS, Shape, check_shape

MAX_BYTES = 1 << 32
"""The largest file, after unpacking."""

MAX_GAP = 1 << 20
"""The longest run of white space in a text file."""

_PIECE = 1 << 16
_LARGEST_PIECE = 1 << 24


def truncated() -> NetworkError:
    return NetworkError("the file is truncated: it ends before the network does; copy or download it again")


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise NetworkError(f"the file holds {size:,} bytes or more, which is past the limit of {limit:,}")


class Stream:
    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file
        self._buffer = b""
        self._at = 0
        self._unpacked = 0
        self._weights = 0

    def peek(self, count: int) -> bytes:
        """The next bytes, which stay unread. There are fewer than `count` only where the file ends."""
        missing = self._at + count - len(self._buffer)
        if missing > 0:
            check_size(self._unpacked + missing, MAX_BYTES)
            pieces = [self._buffer[self._at :]]
            # `read` allocates all that it is asked for, and a damaged file may claim any length.
            while missing > 0 and (piece := self._file.read(min(max(missing, _PIECE), _LARGEST_PIECE))):
                pieces.append(piece)
                missing -= len(piece)
                self._unpacked += len(piece)
            self._buffer, self._at = b"".join(pieces), 0
        return self._buffer[self._at : self._at + count]

    def read(self, count: int) -> bytes:
        data = self.peek(count)
        if len(data) < count:
            raise truncated()
        self._at += count
        return data

    def skip(self, prefix: bytes) -> bool:
        """Pass over `prefix` if it comes next."""
        return self.peek(len(prefix)) == prefix and bool(self.read(len(prefix)))

    def skip_space(self) -> bytes:
        """Pass over white space, and return it."""
        gap = bytearray()
        while len(gap) <= MAX_GAP:
            ahead = self.peek(256)
            rest = ahead.lstrip()
            gap += self.read(len(ahead) - len(rest))
            if rest or not ahead:
                return bytes(gap)
        raise NetworkError(f"a run of white space is past the limit of {MAX_GAP:,} bytes")

    def line(self, limit: int) -> bytes:
        """The rest of the line, without its end."""
        pieces, length = [], 0
        while length <= limit:
            piece, end, _ = self.peek(_PIECE).partition(b"\n")
            pieces.append(self.read(len(piece)))
            length += len(piece)
            if end or not piece:
                return b"".join(pieces)
        raise NetworkError(f"the line is longer than the {limit:,} bytes that its weights could need")

    def count_weights(self, shape: Shape) -> int:
        """The elements in an array that is about to be allocated, which must keep the network within its limits."""
        check_shape(shape)
        self._weights += math.prod(shape)
        if self._weights > MAX_WEIGHTS:
            raise NetworkError(f"the network is past the limit of {MAX_WEIGHTS:,} weights")
        return math.prod(shape)
