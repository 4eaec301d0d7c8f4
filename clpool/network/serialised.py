"""A network as JSON and raw arrays, for a saved file or a swap through a client. formats/saved.py reads them.

A saved file has this layout, with little-endian numbers:

    8 bytes     MAGIC
    uint64      FILE_VERSION
    uint64      the length of the document, a multiple of 8
    uint64      the length of the data
    document    JSON, padded with spaces: a Document, with a version of its own
    data        the arrays that the document refers to
    32 bytes    SHA-256 of all that comes before
"""

import hashlib
import math
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from clpool.errors import NetworkError, os_errors_as
from clpool.files import write_atomically
from clpool.network.graph import Array
from clpool.network.interface import NetworkLike
from clpool.network.load_options import LoadOptions
from clpool.network.operators import NAMES

MAGIC = b"\x89clpool\n"
FILE_VERSION = 1
HEADER = struct.Struct("<8sQQQ")

GRAPH_VERSION = 1
"""It must rise when an operator or an attribute changes its meaning. Saved files of older ones must still open."""

_SAMPLE_ROWS = 16


class Stored(msgspec.Struct):
    dtype: str
    shape: list[int]
    offset: int


class Node(msgspec.Struct, omit_defaults=True):
    """An input with `spec`, a constant with `value`, or an operator on earlier nodes."""

    spec: tuple[str, list[int]] | None = None
    value: Stored | None = None
    name: str = ""
    operator: str = ""
    attributes: dict[str, Any] = {}
    inputs: list[int] = []


class Document(msgspec.Struct):
    version: int
    description: str
    nodes: list[Node]
    inputs: dict[str, int]
    outputs: dict[str, int]
    samples: dict[str, Stored]
    """The server judges half precision on these."""
    transforms: list[int]
    permutations: dict[str, Stored]
    metadata: dict[str, Any] = {}
    load_options: LoadOptions = msgspec.field(default_factory=LoadOptions)
    """For a file that later replaces it."""


def serialise(network: NetworkLike) -> tuple[dict[str, Any], list[bytes | memoryview]]:
    """The document, and the pieces of the data that it refers to."""
    data: list[bytes | memoryview] = []
    return msgspec.to_builtins(describe(network, _appender(data), _SAMPLE_ROWS)), data


def _appender(data: list[bytes | memoryview]) -> Callable[[Array], Stored]:
    end = 0

    def store(array: Array) -> Stored:
        nonlocal end
        start, end = end, end + array.nbytes + -array.nbytes % 8
        data.append(array.tobytes().ljust(end - start, b"\0"))
        return Stored(array.dtype.name, list(array.shape), start)

    return store


def describe(network: NetworkLike, store: Callable[[Array], Stored], sample_rows: int) -> Document:
    graph, symmetries = network._graph, network._symmetries
    places = {tensor: place for place, tensor in enumerate(graph.tensors)}
    nodes = []
    for tensor in graph.tensors:
        if tensor.op is not None:
            attributes = msgspec.to_builtins(tensor.op, enc_hook=_to_plain)
            inputs = [places[x] for x in tensor.inputs]
            nodes.append(Node(operator=NAMES[type(tensor.op)], attributes=_spell_out(attributes), inputs=inputs))
        elif tensor.value is not None:
            nodes.append(Node(value=store(tensor.value), name=tensor.name))
        else:
            nodes.append(Node(spec=(tensor.dtype.name, list(tensor.shape))))
    tables = {}
    if symmetries is not None:
        tables = {**{name: np.argsort(back, axis=1) for name, back in symmetries.outputs.items()}, **symmetries.inputs}
    return Document(
        GRAPH_VERSION,
        network.description,
        nodes,
        {name: places[x] for name, x in graph.inputs.items()},
        {name: places[x] for name, x in graph.outputs.items()},
        {name: store(x) for name, x in network.sample_inputs(sample_rows).items()} if sample_rows else {},
        list(symmetries.transforms) if symmetries else [],
        {name: store(table) for name, table in tables.items()},
        dict(network.metadata),
        network._load_options,
    )


def _to_plain(value: Any) -> Any:
    if isinstance(value, range):
        return [value.start, value.stop, value.step]
    return value.name if isinstance(value, np.dtype) else value.item()


def _spell_out(attributes: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, which padding may be filled with."""
    return {key: str(x) if isinstance(x, float) and not math.isfinite(x) else x for key, x in attributes.items()}


def save(network: NetworkLike, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise NetworkError(f"expected a path to save the network to, got {path!r}")
    graph, data = serialise(network)
    document = msgspec.json.encode(graph)
    document += b" " * (-len(document) % 8)
    pieces: list[bytes | memoryview] = [
        HEADER.pack(MAGIC, FILE_VERSION, len(document), sum(map(len, data))),
        document,
        *data,
    ]
    contents = b"".join([*pieces, file_checksum(pieces)])
    with os_errors_as(NetworkError, f"{path}: cannot write the file"):
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise NetworkError(f"{path}: cannot write the file: it is a folder or a device")
        write_atomically(target, contents)


def file_checksum(pieces: list[bytes | memoryview]) -> bytes:
    sha256 = hashlib.sha256()
    for piece in pieces:
        sha256.update(piece)
    return sha256.digest()
