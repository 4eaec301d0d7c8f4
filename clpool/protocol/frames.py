"""The wire protocol of docs/protocol.md: bytes in, frames out, and most kinds of frame. No I/O.

A length is checked against its limit before anything is allocated, and a buffer grows only in `feed` or `space`.
Whatever the bytes, a decoder returns or raises ProtocolError.
"""

import enum
import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from clpool.errors import DeadlineExceeded, DeviceError, Error, NetworkError, PoolClosed, PoolFull, RequestError
from clpool.network.graph import TensorSpec

VERSION = 1
MAGIC = b"CLPL"
MAX_TOKEN_BYTES = 1024
MAX_SMALL_BYTES = 1 << 16
"""The limit on a call that carries no network, and the room that a request has for all but its tensors."""

HEADER = struct.Struct("<IIQ")
_HELLO = struct.Struct("<4sI")
_LIMITS = struct.Struct("<IIIII")
_WORD = struct.Struct("<I")
_FIRST_BYTES = 1 << 20
_MAX_MESSAGE_CHARACTERS = 4000
_MAX_METADATA_BYTES = 8 << 20

_ERRORS = (RequestError, PoolFull, DeadlineExceeded, DeviceError, PoolClosed, NetworkError)
_TYPES = tuple(map(np.dtype, ("<f4", "<f2", "u1", "?", "i1", "<i2", "<i4", "<i8", "<u2", "<u4", "<u8")))


class Kind(enum.IntEnum):
    HELLO = 1
    GREETING = 2
    INFER = 3
    RESULT = 4
    ERROR = 5
    CANCEL = 6
    CALL = 7
    REPLY = 8
    MAP = 9
    UNMAP = 10
    INFER_SHARED = 11
    DONE = 12


class ProtocolError(RequestError):
    """The other end sent what the protocol does not allow."""


Frame = tuple[int, int, bytearray]
"""Its kind, its id and its payload, which belongs to the receiver."""


_NOTHING = memoryview(b"")  # an empty slice would keep all of the last read in memory
_DISCARDED = bytearray(1 << 18)  # the rest of a skipped frame is read into this, and never looked at


class Parser:
    """`limits` has the largest payload for each kind of frame that may come next."""

    def __init__(self, limits: Mapping[int, int]) -> None:
        self.limits = limits
        self._unread = memoryview(b"")
        self._header: tuple[int, int, int] | None = None
        self._payload = bytearray()
        self._filled = self._skipping = 0

    @property
    def inside_frame(self) -> bool:
        return self._header is not None or bool(self._unread or self._skipping)

    def feed(self, data: bytes | bytearray) -> None:
        self._unread = memoryview(bytes(self._unread) + data if self._unread else data)

    def next_frame(self) -> Frame | None:
        """None where more bytes are needed. After a ProtocolError, the stream is of no more use."""
        if self._skipping:
            self._unread, self._skipping = self._unread[self._skipping :], max(0, self._skipping - len(self._unread))
        unread, start = self._unread, 0
        if self._header is None:
            if len(unread) < HEADER.size:
                self._unread = memoryview(bytes(unread))  # or an idle connection would hold on to its last read
                return None
            size, kind, number = self._header = HEADER.unpack_from(unread)
            if kind not in self.limits:
                raise ProtocolError(f"expected a frame of kind {' or '.join(map(str, self.limits))}, got {kind}")
            if size > self.limits[kind]:
                raise ProtocolError(f"a {Kind(kind).name} of {size:,} bytes is past the limit of {self.limits[kind]:,}")
            start = HEADER.size
            if start + size <= len(unread):
                self._header, self._unread = None, unread[start + size :] or _NOTHING
                return kind, number, bytearray(unread[start : start + size])
        size, kind, number = self._header
        taken = unread[start : start + size - self._filled]
        self._payload[self._filled : self._filled + len(taken)] = taken
        self._filled += len(taken)
        self._unread = unread[start + len(taken) :]
        if self._filled < size:
            return None
        payload, self._payload, self._header, self._filled = self._payload, bytearray(), None, 0
        return kind, number, payload

    def repeats(self, kind: int, number: int, payload: bytes, most: int) -> list[int]:
        """After `next_frame` gave this frame: its id, and those of the next ones that differ only in an id's low half.

        Those frames are taken too, up to so many in all.
        """
        numbers, size = [number], len(payload)
        if count := min(len(self._unread) // (step := HEADER.size + size), most - 1):
            same = size, kind, number >> 32, payload
            for other in struct.iter_unpack(f"{HEADER.format}{size}s", self._unread[: count * step]):
                if (other[0], other[1], other[2] >> 32, other[3]) != same:
                    break
                numbers.append(other[2])
            self._unread = self._unread[(len(numbers) - 1) * step :] or _NOTHING
        return numbers

    @property
    def begun(self) -> tuple[int, int, memoryview] | None:
        """After `next_frame` gave None: the kind and id of a frame that is not yet whole, and what has come of it."""
        if self._header is None:
            return None
        return self._header[1], self._header[2], memoryview(self._payload[: min(self._filled, MAX_SMALL_BYTES)])

    def skip(self) -> None:
        """Drop that frame, and the rest of it as it comes."""
        assert self._header is not None
        self._skipping = self._header[0] - self._filled
        self._payload, self._header, self._filled = bytearray(), None, 0

    @property
    def capacity(self) -> int:
        """The size of the present payload's buffer after the next `space`: at most 1 MB, or twice what has come."""
        if self._header is None or self._filled < len(self._payload):
            return len(self._payload)
        return min(self._header[0], max(2 * self._filled, _FIRST_BYTES))

    def space(self) -> memoryview:
        """After `next_frame` gave None: where more of a payload may be put, to save `feed` its copy. Often empty.

        Release it before the next call, and tell `filled` how much was put there.
        """
        if self._skipping:
            return memoryview(_DISCARDED)[: self._skipping]
        if (capacity := self.capacity) > len(self._payload):
            grown = bytearray(capacity)
            grown[: self._filled] = self._payload
            self._payload = grown
        return memoryview(self._payload)[self._filled :]

    def filled(self, count: int) -> None:
        if self._skipping:
            self._skipping -= count
        else:
            self._filled += count


def frame(kind: Kind, number: int, *parts: bytes | bytearray | memoryview) -> bytes:
    return b"".join((HEADER.pack(sum(map(len, parts)), kind, number), *parts))


class Reader:
    def __init__(self, payload: bytearray, what: str) -> None:
        self._payload, self._what, self._at = memoryview(payload), what, 0

    def take(self, size: int) -> memoryview:
        self._at += size
        if self._at > len(self._payload):
            raise ProtocolError(f"{self._what} is cut short")
        return self._payload[self._at - size : self._at]

    def unpack(self, layout: struct.Struct) -> tuple[int, ...]:
        return layout.unpack(self.take(layout.size))

    def word(self) -> int:
        return self.unpack(_WORD)[0]

    def text(self) -> str:
        return str(self.take(self.word() + 1)[:-1], errors="replace")

    def rest(self) -> memoryview:
        return self._payload[self._at :]


def encode_text(text: str) -> bytes:
    data = text.encode(errors="backslashreplace")
    return _WORD.pack(len(data)) + data + b"\0"


def encode_hello(token: bytes) -> bytes:
    return frame(Kind.HELLO, 0, _HELLO.pack(MAGIC, VERSION), token)


HELLO_LIMITS: Mapping[int, int] = {Kind.HELLO: _HELLO.size + MAX_TOKEN_BYTES}


def decode_hello(payload: bytearray) -> bytes:
    """The token. A client names the newest version that it speaks, and is answered in one no newer."""
    reader = Reader(payload, "the HELLO")
    if reader.take(len(MAGIC)) != MAGIC:
        raise ProtocolError("this is a clpool server, and the HELLO is not a clpool client's")
    if (version := reader.word()) < VERSION:
        raise ProtocolError(f"this server speaks version {VERSION} of the protocol, and the client {version}")
    return bytes(reader.rest())


@dataclass(frozen=True)
class Layout:
    """A served network, as its clients know it."""

    name: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    description: str = field(default="", compare=False)
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)
    version: int = field(default=0, compare=False)
    digest: str = field(default="", compare=False)

    @cached_property
    def id(self) -> int:
        """It follows from the name and the tensors alone, so it outlives a swap of weights and a restart."""
        return int.from_bytes(hashlib.sha256(encode_text(self.name) + self._tensors()).digest()[:4], "little")

    def _tensors(self) -> bytes:
        parts = []
        for specs in (self.inputs, self.outputs):
            parts.append(_WORD.pack(len(specs)))
            for name, spec in specs.items():
                parts += [encode_text(name), *map(_WORD.pack, (_TYPES.index(spec.dtype), len(spec.shape), *spec.shape))]
        return b"".join(parts)

    def encode(self) -> bytes:
        return _WORD.pack(self.id) + encode_text(self.name) + encode_text(self.description) + self._tensors()


def describe_tensors(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    """For JSON, with the GREETING's numbers for the types."""
    return [{"name": name, "type": _TYPES.index(spec.dtype), "shape": spec.shape} for name, spec in specs.items()]


class Limits(NamedTuple):
    max_rows: int
    max_bytes: int
    """These two are the window: what a connection may have unanswered, and still be read from."""
    max_request_bytes: int
    max_swap_bytes: int


def encode_greeting(limits: Limits, layouts: Sequence[Layout], metadata: bool = False, versions: bool = False) -> bytes:
    """`metadata` and `versions` are only for a connection that has negotiated them."""
    networks = [layout.encode() for layout in layouts]
    if metadata or versions:
        documents = [msgspec.json.encode(dict(layout.metadata)) for layout in layouts]
        fits = sum(map(len, documents)) <= _MAX_METADATA_BYTES
        networks += [
            encode_text(x.decode() if fits or len(x) * len(layouts) <= _MAX_METADATA_BYTES else "{}") for x in documents
        ]
    if versions:
        networks += [_WORD.pack(layout.version) + encode_text(layout.digest) for layout in layouts]
    return frame(Kind.GREETING, 0, _LIMITS.pack(VERSION, *limits), _WORD.pack(len(layouts)), *networks)


def decode_greeting(payload: bytearray) -> tuple[Limits, list[Layout]]:
    reader = Reader(payload, "the GREETING")
    version, *limits = reader.unpack(_LIMITS)
    if version != VERSION:
        raise ProtocolError(f"the server speaks version {version} of the protocol, and this client {VERSION}")

    def spec() -> TensorSpec:
        if (code := reader.word()) >= len(_TYPES):
            raise ProtocolError(f"the GREETING has an unknown element type, {code}")
        return TensorSpec(tuple(reader.word() for _ in range(reader.word())), _TYPES[code])

    layouts = []
    for _ in range(reader.word()):
        number, name, description = reader.word(), reader.text(), reader.text()
        inputs, outputs = ({reader.text(): spec() for _ in range(reader.word())} for _ in range(2))
        layouts.append(layout := Layout(name, inputs, outputs, description))
        vars(layout)["id"] = number  # how it is made is the server's business
    if reader.rest():
        try:
            for layout in layouts:
                vars(layout)["metadata"] = msgspec.json.decode(reader.text(), type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise ProtocolError(f"cannot read the metadata in the GREETING: {error}") from None
    if reader.rest():
        for layout in layouts:
            vars(layout).update(version=reader.word(), digest=reader.text())
    return Limits(*limits), layouts


def encode_error(number: int, error: Error, characters: int = _MAX_MESSAGE_CHARACTERS) -> bytes:
    code = next(code for code, kind in enumerate(_ERRORS, 1) if isinstance(error, kind))
    return frame(Kind.ERROR, number, _WORD.pack(code), encode_text(str(error)[:characters]))


def decode_error(payload: bytearray) -> Error:
    reader = Reader(payload, "the ERROR")
    code = reader.word()
    return (_ERRORS[code - 1] if 1 <= code <= len(_ERRORS) else Error)(reader.text())


def encode_call(number: int, document: bytes, data: Sequence[bytes | memoryview] = (), kind: Kind = Kind.CALL) -> bytes:
    """The REPLY to "download" has this form too."""
    document += b" " * (-(_WORD.size + len(document)) % 8)
    return frame(kind, number, _WORD.pack(len(document)), document, *data)


def decode_call(payload: bytearray) -> tuple[memoryview, memoryview]:
    """The JSON, and the bytes after it."""
    reader = Reader(payload, "the CALL")
    return reader.take(reader.word()), reader.rest()
