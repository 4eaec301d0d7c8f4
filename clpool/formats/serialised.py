"""A network as JSON and raw arrays, for a saved file or a swap through a client. Nothing is pickled.

A graph is rebuilt through its operators, which check it as they would a file's.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import msgspec
import numpy as np

from clpool.errors import NetworkError
from clpool.network.graph import Array, Graph, Operator, Tensor, constant, element_type, placeholder
from clpool.network.load_options import LoadOptions, load_options
from clpool.network.network import Network
from clpool.network.operators import NAMES, OPERATORS

GRAPH_VERSION = 1
"""It must rise when an operator or an attribute changes its meaning. Saved files of older ones must still open."""

_SAMPLE_ROWS = 16
_REMEDY = "use the release of clpool that wrote it, or a later one"


class Stored(msgspec.Struct):
    dtype: str
    shape: list[int]
    offset: int


class _Node(msgspec.Struct, omit_defaults=True):
    """An input with `spec`, a constant with `value`, or an operator on earlier nodes."""

    spec: tuple[str, list[int]] | None = None
    value: Stored | None = None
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
    samples: dict[str, Stored]
    """The server judges half precision on these."""
    transforms: list[int]
    permutations: dict[str, Stored]
    metadata: dict[str, Any] = {}
    load_options: LoadOptions = msgspec.field(default_factory=LoadOptions)
    """For a file that later replaces it."""


def serialise(network: Network) -> tuple[dict[str, Any], list[bytes | memoryview]]:
    """The document, and the pieces of the data that it refers to."""
    data: list[bytes | memoryview] = []
    return msgspec.to_builtins(describe(network, _appender(data), _SAMPLE_ROWS)), data


def deserialise(document: dict[str, Any], data: memoryview) -> Network:
    """The network's arrays are views of `data`."""
    if (version := document.get("version")) != GRAPH_VERSION:
        raise NetworkError(f"this clpool reads graphs of version {GRAPH_VERSION}, got {version!r}; {_REMEDY}")
    with malformed_as_error():
        return _rebuild(msgspec.convert(document, _Graph), data)


@contextmanager
def malformed_as_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, msgspec.DecodeError) as error:
        raise NetworkError(f"the network is malformed: {error}") from None


def _appender(data: list[bytes | memoryview]) -> Callable[[Array], Stored]:
    end = 0

    def store(array: Array) -> Stored:
        nonlocal end
        start, end = end, end + array.nbytes + -array.nbytes % 8
        data.append(array.tobytes().ljust(end - start, b"\0"))
        return Stored(array.dtype.name, list(array.shape), start)

    return store


def describe(network: Network, store: Callable[[Array], Stored], sample_rows: int) -> _Graph:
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


def view(stored: Stored, data: memoryview) -> Array:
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


def _operator(node: _Node) -> Operator:
    kind = OPERATORS.get(node.operator)
    if kind is None or not node.attributes.keys() <= {field.name for field in dataclasses.fields(cast(Any, kind))}:
        raise NetworkError(f"this clpool has no operator {node.operator!r} with {list(node.attributes)}; {_REMEDY}")
    return msgspec.convert(node.attributes, kind, strict=False, dec_hook=_from_plain)


def _repeat(samples: Mapping[str, Array], _: np.random.Generator, rows: int) -> dict[str, Array]:
    return {name: np.resize(x, (rows, *x.shape[1:])) for name, x in samples.items()}
