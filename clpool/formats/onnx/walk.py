"""Translates the nodes that some outputs need, in a model's graph, its local functions and its nodes' subgraphs."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, defs

from clpool.errors import NetworkError
from clpool.formats.onnx.batch_indices import has_numbering, translate_numbered
from clpool.formats.onnx.empty import translate_empty
from clpool.formats.onnx.limits import Growth, PastLimit
from clpool.formats.onnx.node import Known, Node, Subgraph
from clpool.formats.onnx.operators import OPERATORS
from clpool.formats.onnx.ordering import count_nodes, needed_nodes
from clpool.formats.onnx.refusals import STANDARD_DOMAINS, Refusal, Refused, label
from clpool.formats.onnx.storage import Storage
from clpool.formats.onnx.values import BATCH_SIZES, MAX_WORK, BatchOfOneOnly, NoElements, Value, from_sizes, work
from clpool.network.graph import FLOAT, Tensor, constant, evaluate, static_value

OLDEST_OPSET = 7
NEWEST_OPSET = min(29, defs.onnx_opset_version())
MAX_NODES = 100_000
"""Counted with every call of a local function and every iteration of an unrolled loop."""
MAX_DEPTH = 32

_SMALL = 1 << 12


def _opset(imports: Iterable[OperatorSetIdProto], otherwise: int | None = None) -> int:
    opset = next((entry.version for entry in imports if entry.domain in STANDARD_DOMAINS), otherwise)
    if opset is None:
        raise NetworkError("the ONNX model states no opset; the file is truncated or damaged")
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise NetworkError(
            f"opset {opset} is {'older' if opset < OLDEST_OPSET else 'newer'} than the versions that clpool reads,"
            f" {OLDEST_OPSET} to {NEWEST_OPSET}; export the model with one of those"
        )
    return opset


@dataclass(frozen=True)
class _Scope:
    opset: int
    values: ChainMap[str, Known | Refusal | TensorProto | None]
    """Stored tensors stay as they are until they are first used. None is an argument that a call left out."""
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    places: tuple[str, ...] = ()
    """The nodes that this function or subgraph is within, the outermost first."""


class Walk:
    """One translation of a model."""

    def __init__(self, model: ModelProto, storage: Storage) -> None:
        self._graph = model.graph
        self._opset = _opset(model.opset_import)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._storage = storage
        self._nodes = 0
        self._growth = Growth()
        self.assumptions: list[tuple[Tensor, str]] = []
        """Conditions on weights, each with the node that was translated for it."""

    def outputs(self, inputs: Mapping[str, Known | Refusal], names: Sequence[str]) -> list[Known | Refusal]:
        scope = _with_initializers(_Scope(self._opset, ChainMap(dict(inputs))), self._graph)
        return self._run(self._graph.node, names, scope)

    def _run(self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: _Scope) -> list[Known | Refusal]:
        self._nodes += count_nodes(nodes) or 1
        if self._nodes > MAX_NODES:
            raise PastLimit(f"the model is past the limit of {MAX_NODES:,} nodes, with calls and loops written out")
        if len(scope.places) > MAX_DEPTH:
            raise PastLimit(f"functions and subgraphs are nested past the limit of {MAX_DEPTH}")
        for proto in needed_nodes(nodes, outputs):
            scope.values.update(zip(proto.output, self._attempt(proto, scope), strict=False))
        return [self._find(name, scope) or Refusal(reason=f"output {name!r} has no value") for name in outputs]

    def _attempt(self, proto: NodeProto, scope: _Scope) -> Sequence[Known | Refusal]:
        """A result for each of the node's outputs."""
        inner = replace(scope, places=(*scope.places, f"node {label(proto)} ({proto.op_type})"))

        def refusals(reason: object) -> list[Refusal]:
            return [Refusal(node=proto, reason=": ".join([*inner.places, str(reason)]))] * len(proto.output)

        try:
            results = self._translate(proto, inner)
            self._growth.add((x for x in results if not isinstance(x, Refusal)), self._storage.elements)
        except (PastLimit, BatchOfOneOnly) as error:
            raise type(error)(f"{inner.places[-1]}: {error}") from None
        except NetworkError as error:
            return refusals(error)
        except Refused as refused:
            return [refused.refusal] * len(proto.output)
        return [*results, *refusals(f"only its first {len(results)} output(s) can be computed")]

    def _find(self, name: str, scope: _Scope) -> Known | Refusal | None:
        if not name:
            return None
        holder = next((values for values in scope.values.maps if name in values), None)
        if holder is None:
            raise NetworkError(f"tensor {name!r} is not an input, initializer or result of a node")
        if isinstance(found := holder[name], TensorProto):
            try:
                found = self._storage.read(found, str(name))
            except NetworkError as error:  # the fault is the file's, so advice on rewriting the node would mislead
                found = Refusal(reason=": ".join([*scope.places, f"weight {name!r}", str(error)]))
            holder[name] = found
        return found

    def _translate(self, proto: NodeProto, scope: _Scope) -> Sequence[Known | Refusal]:
        inputs = [self._find(name, scope) for name in proto.input]
        attributes = {
            a.name: scope.arguments[a.ref_attr_name] if a.ref_attr_name else a
            for a in proto.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.arguments
        }
        if (function := self._functions.get((proto.domain, proto.op_type, proto.overload))) is not None:
            values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
            arguments = {a.name: a for a in function.attribute_proto} | attributes
            inner = _Scope(_opset(function.opset_import, scope.opset), ChainMap(values), arguments, scope.places)
            return self._run(function.node, function.output, inner)
        upstream = tuple(x for x in inputs if isinstance(x, Refusal))
        unsupported = proto.domain not in STANDARD_DOMAINS or proto.op_type not in OPERATORS
        if upstream or unsupported:
            named = zip(proto.input, inputs, strict=True) if len(scope.places) == 1 else ()
            sound = tuple(
                name for name, x in named if isinstance(x, Value) and not x.tensor.static and x.by_size is None
            )
            return [Refusal(upstream, proto, unsupported, sound_inputs=sound)] * len(proto.output)
        known = [x for x in inputs if not isinstance(x, Refusal)]
        subgraph = partial(self._subgraph, scope)
        node = Node(proto.op_type, scope.opset, known, proto.output, attributes, self._storage, subgraph)
        try:
            results = translate_numbered(node) if has_numbering(node) else OPERATORS[node.type](node)
        except NoElements:
            if has_numbering(node):
                raise
            results = translate_empty(node)
        self.assumptions += [(condition, scope.places[-1]) for condition in node.assumptions]
        return [_settle(x, node.operands) for x in (results if isinstance(results, Sequence) else [results])]

    def _subgraph(self, outer: _Scope, graph: GraphProto) -> Subgraph:
        scope = _with_initializers(outer, graph)

        def run(arguments: Sequence[Known]) -> list[Known]:
            if len(arguments) != len(graph.input):
                raise NetworkError(f"its subgraph takes {len(graph.input)} inputs, not {len(arguments)}")
            values = scope.values.new_child({x.name: y for x, y in zip(graph.input, arguments, strict=True)})
            results = self._run(graph.node, [x.name for x in graph.output], replace(scope, values=values))
            if refusals := [x for x in results if isinstance(x, Refusal)]:
                raise Refused(refusals)
            return [x for x in results if not isinstance(x, Refusal)]

        return run


def _with_initializers(scope: _Scope, graph: GraphProto) -> _Scope:
    if graph.sparse_initializer:
        raise NetworkError("sparse initializers are not supported; store them as ordinary tensors")
    return replace(scope, values=scope.values.new_child({t.name: t for t in graph.initializer}))


def _settle(result: Known, operands: list[Value]) -> Known:
    """Carry out shape arithmetic now, so that none of it reaches the graph."""
    if not isinstance(result, Value) or result.by_size is not None or result.drift is not None:
        return result
    tensor = result.tensor
    if given := {x.tensor: x.by_size for x in operands if x.by_size is not None}:
        on_data = any(not x.tensor.static and x.by_size is None for x in operands)
        if on_data or result.batch is not None or work(tensor) * len(BATCH_SIZES) > MAX_WORK:
            raise NetworkError("it mixes positions with each other: its result depends on how many there are")
        return from_sizes(evaluate([tensor], given)[0])
    plain = tensor.static and all(x.tensor.value is not None and not x.tensor.name for x in operands)
    if plain and tensor.op is not None and tensor.dtype != FLOAT and work(tensor) <= _SMALL:
        return Value(constant(static_value(tensor)), result.batch)
    return result
