"""The payloads that carry requests and their results, through the socket or in an arena. No I/O.

Everything in an INFER before its tensors is its record. A client sends the same record again and again, so both ends
work out what follows from one just once.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clpool.api.record import Record
from clpool.api.result import Result
from clpool.api.signature import as_bytes
from clpool.ipc.regions import Field, Region
from clpool.network.arrays import WIRE_DTYPES
from clpool.network.graph import FLOAT
from clpool.protocol.frames import HEADER, Kind, Layout, ProtocolError, Reader, encode_text, frame

NO_CACHE = 1

_FIXED = struct.Struct("<IIiIdII")
_RESULT = struct.Struct("<II")
_WORD = struct.Struct("<I")
_PADDING = [bytes(-size % 8) for size in range(8)]

Buffer = bytes | bytearray | memoryview


class Parameters(NamedTuple):
    """What a request asks for, beside its tensors. A version or a timeout of 0 is none."""

    priority: int = 0
    version: int = 0
    timeout: float = 0.0
    flags: int = 0
    options: bytes = b""


def encode_record(layout: Layout, rows: int, header: bytes, parameters: Parameters) -> bytes:
    priority, version, timeout, flags, options = parameters
    encoded = _FIXED.pack(layout.id, rows, priority, version, timeout, flags, len(options)) + header + options
    return encoded + _PADDING[len(encoded) % 8]


def record_size(start: Buffer, layouts: Mapping[int, Layout]) -> int:
    """With its padding, from the start of a payload."""
    if len(start) < _FIXED.size:
        raise ProtocolError("the INFER is cut short")
    network, *_, options_size = _FIXED.unpack_from(start)
    if (layout := layouts.get(network)) is None:
        raise ProtocolError(f"no network has the id {network}; the GREETING lists them")
    size: int = _FIXED.size + len(layout.inputs) + len(layout.outputs) + options_size
    return size + -size % 8


def decode_record(encoded: bytes, layouts: Mapping[int, Layout]) -> tuple[Layout, int, bytes, Parameters]:
    """The arguments of `encode_record`."""
    if len(encoded) != (size := record_size(encoded, layouts)):
        raise ProtocolError("the INFER is cut short" if len(encoded) < size else "the INFER has bytes after its record")
    network, rows, priority, version, timeout, flags, options_size = _FIXED.unpack_from(encoded)
    if flags & ~NO_CACHE or not timeout >= 0:
        raise ProtocolError(f"expected flags of 0 or 1 and a timeout of 0 or more, got {flags} and {timeout}")
    layout = layouts[network]
    wanted_at = _FIXED.size + len(layout.inputs)
    options_at = wanted_at + len(layout.outputs)
    codes = encoded[_FIXED.size : wanted_at]
    for (name, spec), code in zip(layout.inputs.items(), codes, strict=True):
        if code >= (types := len(WIRE_DTYPES) if spec.dtype == FLOAT else 1):
            raise ProtocolError(f"input {name!r}: expected a type code below {types}, got {code}")
    header = codes + bytes(map(bool, encoded[wanted_at:options_at]))
    return layout, rows, header, Parameters(priority, version, timeout, flags, encoded[options_at:][:options_size])


def _spans(fields: Iterable[Field], at: int) -> tuple[list[slice], int]:
    """Where tensors lie in a payload, from this offset, and where the payload ends."""
    spans = []
    for field in fields:
        spans.append(slice(at, end := at + field.end - field.start))
        at = end + -end % 8
    return spans, at


def _padded(parts: Iterable[Buffer]) -> list[Buffer]:
    return [piece for part in parts for piece in (part, _PADDING[len(part) % 8])]


def encode_infer(number: int, record: bytes, data: Sequence[Buffer]) -> bytes:
    return frame(Kind.INFER, number, record, *_padded(data))


def split_inputs(payload: Buffer, start: int, region: Region) -> list[memoryview]:
    """The bytes of each input of an INFER, whose record ends at `start`."""
    spans, size = _spans(region.inputs, start)
    if len(payload) != size:
        raise ProtocolError(f"expected {size:,} bytes in an INFER of {region.rows} positions, got {len(payload):,}")
    return list(map(memoryview(payload).__getitem__, spans))


def encode_result(number: int, names: Iterable[str], result: Result) -> bytes:
    """`names` has all of the network's outputs, and `result` those that are wanted, in the same order."""
    sizes = [result[name].nbytes if name in result else 0 for name in names]
    start = struct.pack(f"<II{len(sizes)}Q", result.version, len(sizes), *sizes)
    return frame(Kind.RESULT, number, start, *_padded(as_bytes(result.values())))


def decode_result(payload: bytearray, record: Record) -> Result:
    """Views of the payload."""
    outputs = record.region.outputs
    spans, size = _spans(outputs.values(), _RESULT.size + 8 * len(record.model.outputs))
    if len(payload) != size:
        raise ProtocolError(f"expected {size:,} bytes in the RESULT, got {len(payload):,}")
    result, places = Result(), dict(zip(outputs, spans, strict=True))
    result.version = _RESULT.unpack_from(payload)[0]
    for name, shape, dtype, _, _ in record.results:
        result[name] = np.ndarray(shape, dtype, payload, places[name].start)
    return result


def encode_done(addresses: Sequence[int], version: int) -> bytes:
    count = len(addresses)
    return struct.pack(f"{HEADER.format}II{count}Q", 8 + 8 * count, Kind.DONE, 0, version, count, *addresses)


def decode_done(payload: bytearray) -> tuple[int, tuple[int, ...]]:
    """The version, and the addresses."""
    version, count = Reader(payload, "the DONE").unpack(_RESULT)
    if len(payload) != 8 + 8 * count:
        raise ProtocolError(f"expected {count} addresses in the DONE")
    return version, struct.unpack_from(f"<{count}Q", payload, 8)


def encode_map(size: int, base: int = 0, name: str | None = None) -> bytes:
    """A client's has only a size. A server's has a name too, and a base of 0 if it refuses."""
    return frame(Kind.MAP, base, _WORD.pack(size), b"" if name is None else encode_text(name))


def decode_map(payload: bytearray) -> tuple[int, str]:
    reader = Reader(payload, "the MAP")
    return reader.word(), reader.text() if reader.rest() else ""
