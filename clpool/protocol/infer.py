"""The payloads of INFER and RESULT. No I/O.

Everything in an INFER before its tensors is its head. A client sends the same head again and again, so both ends work
out what follows from one just once.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clpool.api.result import Result
from clpool.network.arrays import WIRE_DTYPES
from clpool.network.graph import FLOAT
from clpool.protocol.frames import HEADER, Kind, Layout, ProtocolError

NO_CACHE = 1

_INFER = struct.Struct("<IIiIdII")
_RESULT = struct.Struct("<II")
_PADDING = [bytes(-size % 8) for size in range(8)]

Buffer = bytes | bytearray | memoryview
Span = tuple[int, int]
"""An offset in a payload, and a size."""


class Parameters(NamedTuple):
    """What a request asks for, beside its tensors. A version or a timeout of 0 is none."""

    priority: int = 0
    version: int = 0
    timeout: float = 0.0
    flags: int = 0
    options: bytes = b""


class Head(NamedTuple):
    encoded: bytes
    layout: Layout
    rows: int
    header: bytes
    """A byte for each input, its wire dtype, then one for each output, 1 if it is wanted."""
    parameters: Parameters
    inputs: list[Span]
    size: int
    """Of the INFER's payload."""
    outputs: list[Span]
    """Of the outputs wanted."""
    result_head: bytes
    """The RESULT's payload up to its first output."""
    result_size: int


def make_head(layout: Layout, rows: int, header: bytes, parameters: Parameters) -> Head:
    priority, version, timeout, flags, options = parameters
    encoded = _INFER.pack(layout.id, rows, priority, version, timeout, flags, len(options)) + header + options
    encoded += _PADDING[len(encoded) % 8]
    input_sizes = []
    for (name, spec), code in zip(layout.inputs.items(), header, strict=False):
        types = WIRE_DTYPES if spec.dtype == FLOAT else (spec.dtype,)
        if code >= len(types):
            raise ProtocolError(f"input {name!r}: expected a type code below {len(types)}, got {code}")
        input_sizes.append(rows * spec.size * types[code].itemsize)
    wanted = header[len(layout.inputs) :]
    sizes = [rows * x.size * x.dtype.itemsize * want for x, want in zip(layout.outputs.values(), wanted, strict=True)]
    result_head = struct.pack(f"<II{len(sizes)}Q", 0, len(sizes), *sizes)
    inputs, size = _lay_out(len(encoded), input_sizes)
    outputs, result_size = _lay_out(len(result_head), [x for x, want in zip(sizes, wanted, strict=True) if want])
    return Head(encoded, layout, rows, header, parameters, inputs, size, outputs, result_head, result_size)


def _lay_out(at: int, sizes: list[int]) -> tuple[list[Span], int]:
    spans = []
    for size in sizes:
        spans.append((at, size))
        at += size + -size % 8
    return spans, at


def copy_head(payload: Buffer, layouts: Mapping[int, Layout]) -> bytes:
    """Only the copy is read from then on: in shared memory, the original may change at any time."""
    if len(payload) < _INFER.size:
        raise ProtocolError("the INFER is cut short")
    fixed = bytes(payload[: _INFER.size])
    network, *_, options_size = _INFER.unpack(fixed)
    if (layout := layouts.get(network)) is None:
        raise ProtocolError(f"no network has the id {network}; the GREETING lists them")
    size = _INFER.size + len(layout.inputs) + len(layout.outputs) + options_size
    if size > len(payload):
        raise ProtocolError("the INFER is cut short")
    return fixed + bytes(payload[_INFER.size : size])


def decode_head(copy: bytes, layouts: Mapping[int, Layout]) -> Head:
    """From what `copy_head` gave."""
    network, rows, priority, version, timeout, flags, _ = _INFER.unpack_from(copy)
    if flags & ~NO_CACHE or not timeout >= 0:
        raise ProtocolError(f"expected flags of 0 or 1 and a timeout of 0 or more, got {flags} and {timeout}")
    layout = layouts[network]
    wanted_at = _INFER.size + len(layout.inputs)
    options_at = wanted_at + len(layout.outputs)
    header = copy[_INFER.size : wanted_at] + bytes(map(bool, copy[wanted_at:options_at]))
    return make_head(layout, rows, header, Parameters(priority, version, timeout, flags, copy[options_at:]))


def check_size(head: Head, size: int) -> None:
    if size != head.size:
        raise ProtocolError(f"expected {head.size:,} bytes in an INFER of {head.rows} positions, got {size:,}")


def encode_infer(number: int, head: Head, data: Sequence[Buffer]) -> bytes:
    parts: list[Buffer] = [HEADER.pack(head.size, Kind.INFER, number), head.encoded]
    for part in data:
        parts += part, _PADDING[len(part) % 8]
    return b"".join(parts)


def result_start(number: int, head: Head, version: int) -> bytes:
    """A RESULT up to its first output."""
    return HEADER.pack(head.result_size, Kind.RESULT, number) + version.to_bytes(4, "little") + head.result_head[4:]


def encode_result(number: int, head: Head, version: int, outputs: Sequence[Buffer]) -> bytes:
    parts: list[Buffer] = [result_start(number, head, version)]
    for part in outputs:
        parts += part, _PADDING[len(part) % 8]
    return b"".join(parts)


def decode_result(payload: bytearray, head: Head, single: bool) -> Result:
    """Views of the payload. With `single`, they have no batch axis."""
    if len(payload) != head.result_size:
        raise ProtocolError(f"expected {head.result_size:,} bytes in the RESULT, got {len(payload):,}")
    result, lead, spans = Result(), () if single else (head.rows,), iter(head.outputs)
    result.version = _RESULT.unpack_from(payload)[0]
    for (name, spec), want in zip(head.layout.outputs.items(), head.header[len(head.inputs) :], strict=True):
        if want:
            result[name] = np.ndarray(lead + spec.shape, spec.dtype, payload, next(spans)[0])
    return result
