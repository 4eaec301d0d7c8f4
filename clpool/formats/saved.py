"""Reads a network that network/serialised.py wrote. Nothing is unpickled.

A graph is rebuilt through its operators, which check it as they would any other file's.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import msgspec
import numpy as np

from clpool.errors import NetworkError
from clpool.formats.stream import Stream
from clpool.network.graph import Array, Graph, Operator, Tensor, constant, element_type, placeholder
from clpool.network.load_options import load_options
from clpool.network.network import Network
from clpool.network.operators import OPERATORS
from clpool.network.serialised import FILE_VERSION, GRAPH_VERSION, HEADER, Document, Node, Stored, file_checksum

_REMEDY = "use the release of clpool that wrote it, or a later one"


def read_saved(stream: Stream) -> Network:
    _, version, *lengths = HEADER.unpack(header := stream.read(HEADER.size))
    if version != FILE_VERSION:
        raise NetworkError(
            f"the file is damaged, or a later clpool saved it: it is in format {version}, not {FILE_VERSION}"
        )
    document, data = map(stream.read, lengths)
    checksum = file_checksum([header, document, data])
    if stream.read(len(checksum)) != checksum or stream.peek(1):
        raise NetworkError("the file is damaged: it does not match its checksum; copy it again")
    with malformed_as_error():
        graph = msgspec.json.decode(document, type=dict[str, Any])
    return deserialise(graph, memoryview(data))


def deserialise(document: dict[str, Any], data: memoryview) -> Network:
    """The network's arrays are views of `data`."""
    if (version := document.get("version")) != GRAPH_VERSION:
        raise NetworkError(f"this clpool reads graphs of version {GRAPH_VERSION}, got {version!r}; {_REMEDY}")
    with malformed_as_error():
        return _rebuild(msgspec.convert(document, Document), data)


@contextmanager
def malformed_as_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, msgspec.DecodeError) as error:
        raise NetworkError(f"the network is malformed: {error}") from None


def _from_plain(kind: type, value: Any) -> Any:
    return range(*value) if kind is range else element_type(value)


def view(stored: Stored, data: memoryview) -> Array:
    if min(stored.shape, default=0) < 0:
        raise ValueError(f"{stored.shape} is not a valid shape")
    array = np.frombuffer(data, element_type(stored.dtype), math.prod(stored.shape), stored.offset)
    return array.reshape(stored.shape)


def _rebuild(graph: Document, data: memoryview) -> Network:
    tensors: list[Tensor] = []
    for node in graph.nodes:
        if node.spec is not None:
            tensors.append(placeholder(node.spec[1], node.spec[0]))
        elif node.value is not None:
            tensors.append(constant(view(node.value, data), node.name))
        else:
            tensors.append(_operator(node)(*(tensors[place] for place in node.inputs)))
    inputs, outputs = ({name: tensors[place] for name, place in side.items()} for side in (graph.inputs, graph.outputs))
    samples = {name: view(graph.samples[name], data) for name in inputs}
    network = Network(Graph(inputs, outputs), graph.description, functools.partial(_repeat, samples), graph.metadata)
    network._load_options = load_options(**vars(graph.load_options))
    if not graph.transforms:
        return network
    tables = {name: view(stored, data) for name, stored in graph.permutations.items()}
    return network.with_symmetries((1, 1), tables, graph.transforms)  # given every table, it needs no true board


def _operator(node: Node) -> Operator:
    kind = OPERATORS.get(node.operator)
    if kind is None or not node.attributes.keys() <= {field.name for field in dataclasses.fields(cast(Any, kind))}:
        raise NetworkError(f"this clpool has no operator {node.operator!r} with {list(node.attributes)}; {_REMEDY}")
    return msgspec.convert(node.attributes, kind, strict=False, dec_hook=_from_plain)


def _repeat(samples: Mapping[str, Array], _: np.random.Generator, rows: int) -> dict[str, Array]:
    return {name: np.resize(x, (rows, *x.shape[1:])) for name, x in samples.items()}
