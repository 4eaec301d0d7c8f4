"""What a client sends to swap or add a network: a file's contents, a serialised Network, or some weights."""

import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from clpool.errors import NetworkError, os_errors_as
from clpool.formats import load, load_bytes, load_successor
from clpool.formats.saved import deserialise, malformed_as_error, view
from clpool.network.graph import FLOAT, Array
from clpool.network.load_options import LoadOptions
from clpool.network.network import Network
from clpool.network.serialised import Stored, describe, serialise
from clpool.protocol.calls import Call


def pack(call: Call, source: object, max_bytes: int) -> list[bytes | memoryview]:
    """Describes `source` in `call`, and returns the data that go with it."""
    data: list[bytes | memoryview] = []
    source = getattr(source, "model_proto", source)
    if isinstance(source, Network):
        call.graph, data = serialise(source)
    elif isinstance(source, str | os.PathLike):
        call.label = Path(source).name.encode(errors="backslashreplace").decode()
        try:
            with Path(source).open("rb") as file:
                check_size(os.fstat(file.fileno()).st_size, max_bytes)
                data.append(file.read(max_bytes + 1))
        except OSError as error:
            raise NetworkError(f"{source}: cannot read the file: {error.strerror}") from None
    elif isinstance(source, Mapping):
        call.weights = {}
        for name, value in source.items():
            try:
                with np.errstate(over="ignore"):
                    array = np.asarray(value, FLOAT)
            except (TypeError, ValueError, RuntimeError) as error:
                raise NetworkError(f"weight {name!r}: expected an array of numbers ({error})") from None
            call.weights[str(name)] = list(array.shape)
            data.append(array.tobytes())
    else:
        data.append(_contents(source, max_bytes))
    return data


def pack_together(sources: Mapping[str, object], max_bytes: int) -> tuple[Call, list[bytes | memoryview]]:
    """One swap of several networks."""
    parts, data = [], []
    for name, source in sources.items():
        own = pack(part := Call("swap", name), source, max_bytes)
        parts.append((sum(map(len, own)), part))
        data += own
    return Call("swap", parts=parts), data


def split(call: Call, data: memoryview) -> Iterator[tuple[Call, memoryview]]:
    """A swap's call and data for each of its networks."""
    for size, part in call.parts or [(len(data), call)]:
        if part is not call and (part.path is not None or not 0 <= size <= len(data)):
            raise NetworkError("the network sent is malformed: a part of the swap lies outside its data")
        yield part, data[:size]
        data = data[size:]


def _contents(source: Any, max_bytes: int) -> bytes:
    """Of the other things that `load` takes."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "SerializeToString"):
        return bytes(source.SerializeToString())
    if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
        raise NetworkError(f"expected a Network or a path, bytes or a binary file, got {type(source).__name__}")
    contents = bytearray()
    with os_errors_as(NetworkError, "cannot read the file"):
        while len(contents) <= max_bytes and (part := source.read(1 << 20)):
            contents += part
    return bytes(contents)


def digest(network: Network) -> str:
    """SHA-256 of its operators, weights, tensors' names, symmetries and metadata, wherever it was read from."""
    sha256 = hashlib.sha256()

    def store(array: Array) -> Stored:
        sha256.update(np.ascontiguousarray(array).reshape(-1).data)
        return Stored(array.dtype.name, list(array.shape), 0)

    graph = msgspec.structs.replace(describe(network, store, sample_rows=0), description="", load_options=LoadOptions())
    sha256.update(msgspec.json.encode(graph))
    return sha256.hexdigest()


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise NetworkError(f"a network of {size:,} bytes is past the server's max_swap_bytes, {max_bytes:,}")


def unpack(call: Call, data: memoryview, old: Network | None) -> Network | dict[str, Array]:
    loading: dict[str, Any] = {"board": call.board, "outputs": call.outputs, "shapes": call.shapes}
    if (old is not None or call.graph is not None) and any(value is not None for value in loading.values()):
        raise NetworkError("board, outputs and shapes apply only to a file that is added")
    if call.path is not None:
        return load(call.path, **loading) if old is None else load_successor(call.path, old)
    if call.graph is not None:
        return deserialise(call.graph, data)
    with malformed_as_error():
        if call.weights is None:
            return load_bytes(bytes(data), call.label, old=old, **loading)
        weights, offset = {}, 0
        for name, shape in call.weights.items():
            weights[name] = view(Stored(FLOAT.name, shape, offset), data)
            offset += weights[name].nbytes
        if offset != len(data):
            raise ValueError(f"expected {offset:,} bytes of weights, got {len(data):,}")
        return weights
