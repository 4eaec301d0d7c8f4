"""Takes a module through torch.export and ONNX to a Network whose weights have the module's names."""

import logging
import threading
import warnings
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
from clpool.formats.torch.borrowing import attributes_read, borrowed, outside_parameters
from clpool.formats.torch.branches import Path, find_paths, run_paths
from clpool.formats.torch.call import Call, Tensors
from clpool.formats.torch.origins import RecordOrigins, explain
from clpool.formats.torch.probe import Probe, disagreements, probe
from clpool.formats.torch.rewrites import rewrite
from clpool.formats.torch.state import Record, named_tensors, unwrap
from clpool.log import log
from clpool.network.graph import Graph, Tensor, constant
from clpool.network.network import Network

_OPSET = 23  # the first with operators for attention and RMS norm, which the compiler has fused kernels for
# In ONNX, inputs, outputs and all other tensors share one set of names.
_INPUT, _OUTPUT = "input:", "output:"

_one_at_a_time = threading.Lock()  # the exporter and `borrowed` change global state while they run


def export_network(module: nn.Module, example: object, method: str, outputs: Sequence[str | None] | None) -> Network:
    module = unwrap(module)
    description = f"{type(module).__name__}.{method}"
    try:
        with _one_at_a_time, _quiet():
            named_tensors(module)  # refuses a lazy module, which a run would change
            call = Call(module, example, method, outputs)
            found = probe(call)
            inputs = call.repeated(found.rows)
            paths = find_paths(call, inputs)
            run = partial(run_paths, call, inputs, paths)
            attributes, outside = attributes_read(module, run), outside_parameters(module, run)
            with borrowed(module):
                model, sources = _export(_Exported(call, found, paths), inputs)
        graph = read_onnx(model.SerializeToString(), None, description)._graph
        if mixed := [name for name in found.mixed if _OUTPUT + name in graph.outputs]:
            raise NetworkError(
                f"it mixes positions with each other: {sorted(mixed)} depend on the rest of the batch. Look for a"
                " softmax or a mean over axis 0, or a batch norm without running statistics"
            )
    except NetworkError as error:
        raise NetworkError(f"{description}: {error}") from error.__cause__
    if outside:
        remedy = "keep layers in attributes or an nn.ModuleList, not in a plain list, another object or a global"
        log().warning("parameters_outside_module", network=description, shapes=outside, remedy=remedy)

    def rename(tensor: Tensor, _: Tensor) -> Tensor | None:
        if not tensor.name or tensor.value is None:
            return None
        return constant(tensor.value, sources[tensor.name][0] if tensor.name in sources else "")

    stored = {tensor.name for tensor in graph.tensors} & sources.keys()
    weights = {sources[name][0]: sources[name][1:] for name in sorted(stored)}
    baked = (_needed(model.graph, graph.outputs) & sources.keys()) - stored
    record = Record.of(module, weights, [alias for name in sorted(baked) for alias in sources[name]], attributes)
    graph = graph.rewrite(rename)
    graph = Graph(
        {name.removeprefix(_INPUT): x for name, x in graph.inputs.items()},
        {name.removeprefix(_OUTPUT): y for name, y in graph.outputs.items()},
    )
    metadata = {"format": "torch", "class": type(module).__name__, "method": method, **record.to_metadata()}
    network = Network(graph, f"{description} (PyTorch)", metadata=metadata)
    if differing := disagreements(network, found):
        log().warning("export_differs_from_module", network=description, outputs=differing)
    return network


class _Exported(nn.Module):  # type: ignore[misc]
    """The exporter takes a module's `forward`, and lifts the tensors of its submodules."""

    def __init__(self, call: Call, found: Probe, paths: list[Path]) -> None:
        super().__init__()
        self.module, self.call, self.found, self.paths = call.module, call, found, paths

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with RecordOrigins():
            results = run_paths(self.call, dict(zip(self.call.examples, inputs, strict=True)), self.paths)
        return tuple(layout.batch_first(results[name], self.found.rows) for name, layout in self.found.layouts.items())


def _export(wrapper: _Exported, inputs: Tensors) -> tuple[ModelProto, dict[str, list[str]]]:
    """The ONNX model, and for each initializer that is a parameter or buffer, its names in the module."""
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

    def memory(tensor: torch.Tensor) -> tuple[object, ...]:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    names = defaultdict(list)
    for name, tensor in named_tensors(wrapper.module).items():
        names[memory(tensor)].append(name)
    lifted = {k: v for k, v in (program.state_dict | program.constants).items() if isinstance(v, torch.Tensor)}
    return exported.model_proto, {name: names[memory(x)] for name, x in lifted.items() if memory(x) in names}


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
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
