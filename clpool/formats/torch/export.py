"""Takes a module through torch.export and ONNX to a Network whose weights have the module's names."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from onnx import GraphProto, ModelProto, NodeProto
from onnx_ir.passes.common import CommonSubexpressionEliminationPass
from torch import nn

from clpool.errors import NetworkError
from clpool.formats.onnx import read_onnx
from clpool.formats.torch.rewrites import rewrite
from clpool.network.graph import Graph, Tensor, constant
from clpool.network.network import Network
from clpool.network.torch import arguments
from clpool.network.torch.arrays import CHECKSUM, checksum
from clpool.network.torch.branches import Path, find_paths, run_paths
from clpool.network.torch.call import Call, Tensors, call_like
from clpool.network.torch.comparison import check_agreement, take_samples
from clpool.network.torch.eval_mode import attributes_read, in_eval_mode
from clpool.network.torch.probe import Probe, probe
from clpool.network.torch.record import Record, RecordedCall
from clpool.network.torch.source_lines import RecordOrigins, explain
from clpool.network.torch.state import describe_attributes, named_tensors, structure, unwrap
from clpool.network.torch.swap import derived_from_state, warmed_up
from clpool.network.torch.trace import trace

_OPSET = 23  # the first with operators for attention and RMS norm, which the compiler has fused kernels for
# In ONNX, inputs, outputs and all other tensors share one set of names.
_INPUT, _OUTPUT = "input:", "output:"


def export_network(original: nn.Module, example: object, method: str, outputs: Sequence[str | None] | None) -> Network:
    kind = type(unwrap(original)).__name__
    try:
        with in_eval_mode(original) as module, _quiet():
            call = call_like(module, method, example)
            found = probe(call, outputs)
            samples = take_samples(call, found.rows, found.layouts)
            with warmed_up(call, found.rows) as warm:
                graph, record, used = _graph_and_record(warm, found, original)
            assert record.call is not None
            record.call.derived = derived_from_state(call, record.call, used)
        metadata = {"format": "torch", "class": kind, "method": method, **record.to_metadata()}
        network = Network(graph, f"{kind}.{method} (PyTorch)", metadata=metadata)
        check_agreement(network, samples)
    except NetworkError as error:
        raise NetworkError(f"{kind}.{method}: {error}") from error.__cause__
    return network


def _graph_and_record(call: Call, found: Probe, original: nn.Module) -> tuple[Graph, Record, Tensors]:
    """With them come the tensors that the graph was made of."""
    module, inputs = call.module, call.repeated(found.rows)
    paths = find_paths(call, inputs)
    with call.isolated() as (own, _):
        model, lifted = _export(_Exported(own, found, paths), inputs)
    description = f"{type(unwrap(module)).__name__}.{call.method}"
    graph = read_onnx(model.SerializeToString(), None, description)._graph
    outputs = [name.removeprefix(_OUTPUT) for name in graph.outputs]
    if mixed := found.mixed.intersection(outputs):
        raise NetworkError(
            f"it mixes positions with each other: {sorted(mixed)} depend on the rest of the batch. Look for a"
            " softmax or a mean over axis 0, or a batch norm without running statistics"
        )

    traced = trace(call, inputs, paths, outputs)
    outside = set(map(id, traced.outside.values()))
    if escaped := [name for name, x in named_tensors(original).items() if id(x) in outside]:
        raise NetworkError(f"it reaches its own {escaped[0]!r} through a global or a cache; reach it through `self`")
    tensors = named_tensors(module) | traced.outside
    sources = _sources(lifted, tensors)
    stored = {tensor.name for tensor in graph.tensors} & sources.keys()
    weights = {sources[name][0]: sources[name][1:] for name in sorted(stored)}
    swappable = {alias for name in stored for alias in sources[name]}
    needed = {alias for name in _needed(model.graph, graph.outputs) & sources.keys() for alias in sources[name]}
    constants = {name: checksum(tensors[name]) for name in sorted((needed | traced.outside.keys()) - swappable)}

    def rename(tensor: Tensor, _: Tensor) -> Tensor | None:
        if not tensor.name or tensor.value is None:
            return None
        return constant(tensor.value, sources[tensor.name][0] if tensor.name in sources else "")

    graph = graph.rewrite(rename)
    graph = Graph(
        {name.removeprefix(_INPUT): x for name, x in graph.inputs.items()},
        dict(zip(outputs, graph.outputs.values(), strict=True)),
    )
    recorded = RecordedCall(
        *arguments.encode(call.arguments),
        found.rows,
        {name: (call.outputs[name], found.layouts[name].axis) for name in outputs},
        traced.digest,
        list(traced.steps),
    )
    used = {name: tensors[name].data for name in (*weights, *constants)}
    return graph, Record(weights, structure(module), constants, _settings(call, inputs, paths), recorded), used


def _settings(call: Call, inputs: Tensors, paths: list[Path]) -> dict[str, str]:
    """The plain attributes that the method reads and leaves unchanged. Tensors are the trace's concern."""
    with call.isolated() as (own, copies), copies:
        names = attributes_read(own.module, partial(run_paths, own, inputs, paths))
        after = describe_attributes(own.module, names)
    before = describe_attributes(call.module, names)
    return {name: value for name, value in before.items() if value == after[name] and CHECKSUM not in value}


class _Exported(nn.Module):  # type: ignore[misc]
    """The exporter takes a module's `forward`, and lifts the tensors of its submodules."""

    def __init__(self, call: Call, found: Probe, paths: list[Path]) -> None:
        super().__init__()
        self.module, self.call, self.found, self.paths = call.module, call, found, paths

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with RecordOrigins():
            results = run_paths(self.call, dict(zip(self.call.examples, inputs, strict=True)), self.paths)
        return tuple(layout.batch_first(results[name], self.found.rows) for name, layout in self.found.layouts.items())


def _export(wrapper: _Exported, inputs: Tensors) -> tuple[ModelProto, Tensors]:
    """The ONNX model, and the tensors that its initializers were made of."""
    try:
        program = torch.export.export(wrapper, tuple(inputs.values()), strict=False)
        rewrite(program)
        exported = torch.onnx.export(
            program,
            input_names=[_INPUT + name for name in inputs],
            output_names=[_OUTPUT + name for name in wrapper.found.layouts],
            opset_version=_OPSET,
            optimize=False,  # it would fold batch norm and other weights into new constants
            verbose=False,
        )
    except Exception as error:
        raise NetworkError(explain(error)) from error
    if len(wrapper.paths) > 1:  # each has computed for itself what they have in common
        CommonSubexpressionEliminationPass()(exported.model)
    lifted = program.state_dict | program.constants
    return exported.model_proto, {name: x for name, x in lifted.items() if isinstance(x, torch.Tensor)}


def _sources(lifted: Tensors, tensors: Tensors) -> dict[str, list[str]]:
    """For each initializer that is one of `tensors`, its names there."""

    def memory(tensor: torch.Tensor) -> tuple[object, ...]:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    names = defaultdict(list)
    for name, tensor in tensors.items():
        names[memory(tensor)].append(name)
    return {name: names[memory(x)] for name, x in lifted.items() if memory(x) in names}


def _needed(graph: GraphProto, outputs: Collection[str]) -> set[str]:
    """The tensors on whose values these outputs depend."""

    def operands(node: NodeProto) -> list[str]:
        nested = [name for attribute in node.attribute for inner in attribute.g.node for name in operands(inner)]
        return [*node.input[: {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.op_type)], *nested]

    needed = set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(operands(node))
    return needed


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals, and about each operator of torchvision where that is absent."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnx_ir", "onnxscript"))}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
