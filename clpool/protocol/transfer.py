"""A network or some weights as JSON and raw arrays, for a swap through a client. Nothing is pickled.

A graph is rebuilt through its operators, which check it as they would a file's.
"""

import dataclasses
import functools
import hashlib
import io
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np

from clpool.errors import NetworkError, os_errors_as
from clpool.formats import load, load_bytes, load_successor
from clpool.network.graph import FLOAT, Array, Graph, Operator, Tensor, constant, element_type, placeholder
from clpool.network.load_options import LoadOptions, load_options
from clpool.network.network import Network
from clpool.network.operators import NAMES, OPERATORS
from clpool.protocol.calls import Call

GRAPH_VERSION = 1
"""It must rise when an operator or an attribute changes its meaning. A server refuses any that it does not know."""

_SAMPLE_ROWS = 16
_REMEDY = "send a file, or use the same release of clpool at both ends"


class _Stored(msgspec.Struct):
    dtype: str
    shape: list[int]
    offset: int


class _Node(msgspec.Struct, omit_defaults=True):
    """An input with `spec`, a constant with `value`, or an operator on earlier nodes."""

    spec: tuple[str, list[int]] | None = None
    value: _Stored | None = None
    name: str = ""
    operator: str = ""
    attributes: dict[str, Any] = {}
    inputs: list[int] = []


class _Graph(msgspec.Struct):
    version: int
    description: str
    nodes: list[_Node]
    inputs: dict[str, int]
    outputs: dict[str, int]
    samples: dict[str, _Stored]
    """The server judges half precision on these."""
    transforms: list[int]
    permutations: dict[str, _Stored]
    metadata: dict[str, Any] = {}
    load_options: LoadOptions = msgspec.field(default_factory=LoadOptions)
    """For a file that later replaces it."""


def pack(call: Call, source: object, max_bytes: int) -> list[bytes | memoryview]:
    """Describes `source` in `call`, and returns the data that go with it."""
    data: list[bytes | memoryview] = []
    source = getattr(source, "model_proto", source)
    if isinstance(source, Network):
        call.graph = msgspec.to_builtins(_describe(source, _appender(data), _SAMPLE_ROWS))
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

    def store(array: Array) -> _Stored:
        sha256.update(np.ascontiguousarray(array).reshape(-1).data)
        return _Stored(array.dtype.name, list(array.shape), 0)

    graph = msgspec.structs.replace(
        _describe(network, store, sample_rows=0), description="", load_options=LoadOptions()
    )
    sha256.update(msgspec.json.encode(graph))
    return sha256.hexdigest()


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise NetworkError(f"a network of {size:,} bytes is past the server's max_swap_bytes, {max_bytes:,}")


def _appender(data: list[bytes | memoryview]) -> Callable[[Array], _Stored]:
    end = 0

    def store(array: Array) -> _Stored:
        nonlocal end
        start, end = end, end + array.nbytes + -array.nbytes % 8
        data.append(array.tobytes().ljust(end - start, b"\0"))
        return _Stored(array.dtype.name, list(array.shape), start)

    return store


def _describe(network: Network, store: Callable[[Array], _Stored], sample_rows: int) -> _Graph:
    graph, symmetries = network._graph, network._symmetries
    places = {tensor: place for place, tensor in enumerate(graph.tensors)}
    nodes = []
    for tensor in graph.tensors:
        if tensor.op is not None:
            attributes = msgspec.to_builtins(tensor.op, enc_hook=_to_plain)
            inputs = [places[x] for x in tensor.inputs]
            nodes.append(_Node(operator=NAMES[type(tensor.op)], attributes=_spell_out(attributes), inputs=inputs))
        elif tensor.value is not None:
            nodes.append(_Node(value=store(tensor.value), name=tensor.name))
        else:
            nodes.append(_Node(spec=(tensor.dtype.name, list(tensor.shape))))
    tables = {}
    if symmetries is not None:
        tables = {**{name: np.argsort(back, axis=1) for name, back in symmetries.outputs.items()}, **symmetries.inputs}
    return _Graph(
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


def _from_plain(kind: type, value: Any) -> Any:
    return range(*value) if kind is range else element_type(value)


def unpack(call: Call, data: memoryview, old: Network | None) -> Network | dict[str, Array]:
    loading: dict[str, Any] = {"board": call.board, "outputs": call.outputs, "shapes": call.shapes}
    if (old is not None or call.graph is not None) and any(value is not None for value in loading.values()):
        raise NetworkError("board, outputs and shapes apply only to a file that is added")
    if call.path is not None:
        return load(call.path, **loading) if old is None else load_successor(call.path, old)
    try:
        if call.graph is not None:
            if (version := call.graph.get("version")) != GRAPH_VERSION:
                raise NetworkError(f"the server reads graphs of version {GRAPH_VERSION}, got {version!r}; {_REMEDY}")
            return _rebuild(msgspec.convert(call.graph, _Graph), data)
        if call.weights is None:
            return load_bytes(bytes(data), call.label, old=old, **loading)
        weights, offset = {}, 0
        for name, shape in call.weights.items():
            weights[name] = _view(_Stored(FLOAT.name, shape, offset), data)
            offset += weights[name].nbytes
        if offset != len(data):
            raise ValueError(f"expected {offset:,} bytes of weights, got {len(data):,}")
        return weights
    except (ValueError, TypeError, LookupError, ArithmeticError, msgspec.ValidationError) as error:
        raise NetworkError(f"the network sent is malformed: {error}") from None


def _view(stored: _Stored, data: memoryview) -> Array:
    if min(stored.shape, default=0) < 0:
        raise ValueError(f"{stored.shape} is not a valid shape")
    array = np.frombuffer(data, element_type(stored.dtype), math.prod(stored.shape), stored.offset)
    return array.reshape(stored.shape)


def _rebuild(graph: _Graph, data: memoryview) -> Network:
    tensors: list[Tensor] = []
    for node in graph.nodes:
        if node.spec is not None:
            tensors.append(placeholder(node.spec[1], node.spec[0]))
        elif node.value is not None:
            tensors.append(constant(_view(node.value, data), node.name))
        else:
            tensors.append(_operator(node)(*(tensors[place] for place in node.inputs)))
    inputs, outputs = ({name: tensors[place] for name, place in side.items()} for side in (graph.inputs, graph.outputs))
    samples = {name: _view(graph.samples[name], data) for name in inputs}
    network = Network(Graph(inputs, outputs), graph.description, functools.partial(_repeat, samples), graph.metadata)
    network._load_options = load_options(**vars(graph.load_options))
    if not graph.transforms:
        return network
    tables = {name: _view(stored, data) for name, stored in graph.permutations.items()}
    return network.with_symmetries((1, 1), tables, graph.transforms)  # given every table, it needs no true board


def _operator(node: _Node) -> Operator:
    kind = OPERATORS.get(node.operator)
    if kind is None or not node.attributes.keys() <= {field.name for field in dataclasses.fields(cast(Any, kind))}:
        raise NetworkError(f"the server has no operator {node.operator!r} with {list(node.attributes)}; {_REMEDY}")
    return msgspec.convert(node.attributes, kind, strict=False, dec_hook=_from_plain)


def _repeat(samples: Mapping[str, Array], _: np.random.Generator, rows: int) -> dict[str, Array]:
    return {name: np.resize(x, (rows, *x.shape[1:])) for name, x in samples.items()}
