"""The file that `Network.save` writes. Numbers are little-endian.

8 bytes     MAGIC
uint64      VERSION
uint64      the length of the document, a multiple of 8
uint64      the length of the data
document    JSON, padded with spaces: the network as serialised.py describes it, with a version of its own
data        the arrays that the document refers to
32 bytes    SHA-256 of all that comes before
"""

import hashlib
import os
import struct
from pathlib import Path
from typing import Any

import msgspec

from clpool.device.disk import write_atomically
from clpool.errors import NetworkError, os_errors_as
from clpool.formats.serialised import deserialise, malformed_as_error, serialise
from clpool.formats.stream import MAX_BYTES, Stream, check_size
from clpool.network.network import Network

MAGIC = b"\x89clpool\n"
VERSION = 1

_HEADER = struct.Struct("<8sQQQ")


def save(network: Network, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise NetworkError(f"expected a path to save the network to, got {path!r}")
    graph, data = serialise(network)
    document = msgspec.json.encode(graph)
    document += b" " * (-len(document) % 8)
    pieces: list[bytes | memoryview] = [
        _HEADER.pack(MAGIC, VERSION, len(document), sum(map(len, data))),
        document,
        *data,
    ]
    contents = b"".join([*pieces, _checksum(pieces)])
    check_size(len(contents), MAX_BYTES)
    with os_errors_as(NetworkError, f"{path}: cannot write the file"):
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise NetworkError(f"{path}: cannot write the file: it is a folder or a device")
        write_atomically(target, contents)


def read_saved(stream: Stream) -> Network:
    _, version, *lengths = _HEADER.unpack(header := stream.read(_HEADER.size))
    if version != VERSION:
        raise NetworkError(
            f"the file is damaged, or a later clpool saved it: it is in format {version}, and this one reads {VERSION}"
        )
    document, data = map(stream.read, lengths)
    checksum = _checksum([header, document, data])
    if stream.read(len(checksum)) != checksum or stream.peek(1):
        raise NetworkError("the file is damaged: it does not match its checksum; copy it again")
    with malformed_as_error():
        graph = msgspec.json.decode(document, type=dict[str, Any])
    return deserialise(graph, memoryview(data))


def _checksum(pieces: list[bytes | memoryview]) -> bytes:
    sha256 = hashlib.sha256()
    for piece in pieces:
        sha256.update(piece)
    return sha256.digest()
