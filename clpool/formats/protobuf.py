"""As much of the protobuf encoding as it takes to frame a file and to read Lc0's few messages without copying."""

import io
import struct
from collections import defaultdict

from clpool.errors import NetworkError
from clpool.formats.stream import Stream, check_size, truncated

MAX_MESSAGE_BYTES = (1 << 31) - 1
"""Protobuf's own limit."""

MAX_FIELDS = 1 << 16

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_PIECE = 1 << 18
_HEADER_BYTES = 20  # two varints


def read_message(stream: Stream) -> bytes:
    """The rest of the file, which is one message. Each field's stated length is checked before it is read."""
    message = io.BytesIO()
    for _ in range(MAX_FIELDS):
        header = stream.peek(_HEADER_BYTES)
        if not header:
            return message.getvalue()
        *_, end = _field(memoryview(header), 0)
        check_size(message.tell() + end, MAX_MESSAGE_BYTES)
        for start in range(0, end, _PIECE):  # one field may hold the whole network, which is then copied only once
            message.write(stream.read(min(_PIECE, end - start)))
    raise _damaged(f"a message is past the limit of {MAX_FIELDS:,} fields")


class Message:
    """Fields by number. One that is absent reads as zero, or as empty."""

    def __init__(self, data: bytes | memoryview) -> None:
        view, at = memoryview(data), 0
        self._fields: dict[int, list[tuple[int, memoryview]]] = defaultdict(list)
        for _ in range(MAX_FIELDS):
            if at == len(view):
                return
            number, kind, start, at = _field(view, at)
            if at > len(view):
                raise _damaged(f"field {number} runs past the end of its message")
            self._fields[number].append((kind, view[start:at]))
        raise _damaged(f"a message is past the limit of {MAX_FIELDS:,} fields")

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def integer(self, number: int) -> int:
        return _varint(self._last(number, _VARINT, b"\0"), 0)[0]

    def real(self, number: int) -> float:
        return float(struct.unpack("<f", self._last(number, _FIXED32, bytes(4)))[0])

    def data(self, number: int) -> memoryview:
        return self._last(number, _BYTES, b"")

    def text(self, number: int) -> str:
        return str(self.data(number), "utf-8", "replace")

    def message(self, number: int) -> "Message":
        return Message(self.data(number))

    def repeated(self, number: int) -> list[memoryview]:
        return self._all(number, _BYTES)

    def _last(self, number: int, kind: int, default: bytes) -> memoryview:
        return (self._all(number, kind) or [memoryview(default)])[-1]

    def _all(self, number: int, kind: int) -> list[memoryview]:
        found = self._fields.get(number, [])
        if any(given != kind for given, _ in found):
            raise _damaged(f"field {number} has the wrong type")
        return [value for _, value in found]


def _field(data: memoryview, at: int) -> tuple[int, int, int, int]:
    """The number and wire type of the field at `at`, and where its value starts and ends."""
    key, start = _varint(data, at)
    number, kind = divmod(key, 8)
    if number == 0 or kind not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
        raise _damaged(f"{bytes(data[at:start])!r} begins no protobuf field")
    if kind in (_FIXED32, _FIXED64):
        return number, kind, start, start + (4 if kind == _FIXED32 else 8)
    value, after = _varint(data, start)
    return (number, kind, start, after) if kind == _VARINT else (number, kind, after, after + value)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, at + index + 1
    raise truncated() if at + 10 > len(data) else _damaged("an integer is longer than ten bytes")


def _damaged(why: str) -> NetworkError:
    return NetworkError(f"the file is damaged: {why}")
