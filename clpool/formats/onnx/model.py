"""Parses a model, picks its outputs, and finds the reading of its batch under which it is a function of a position."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import IR_VERSION, ModelProto, TensorProto

from clpool.errors import NetworkError
from clpool.formats.lc0 import exported
from clpool.formats.onnx.inputs import Input, declared_dims, named_extents, read_input
from clpool.formats.onnx.layouts import layouts
from clpool.formats.onnx.node import Known
from clpool.formats.onnx.refusals import Refusal, explain, is_sampled
from clpool.formats.onnx.storage import Storage
from clpool.formats.onnx.values import BatchOfOneOnly, Empty, Value, assuming
from clpool.formats.onnx.walk import Walk
from clpool.formats.weights import within
from clpool.log import log
from clpool.network import layers
from clpool.network.casts import with_checked_casts
from clpool.network.graph import Graph, Tensor, in_order, weight_names
from clpool.network.load_options import LoadOptions, check_names
from clpool.network.network import Metadata, Network

_NO_OPTIONS = LoadOptions()
_MADE_BY_EXPORTER = re.compile(r"(?:onnx::\w+|val)_\d+")


def read_onnx(
    data: bytes, folders: Sequence[Path] | None, description: str, options: LoadOptions = _NO_OPTIONS
) -> Network:
    """The network in a serialised ONNX model. External data may lie in `folders` or below them."""
    model = _parse(data)
    declared = [info.name for info in model.graph.output]
    inner = {name for node in model.graph.node for name in node.output}
    check_names("outputs", (name for name in options.outputs or () if name not in inner), declared)
    inputs, others = _inputs(model, options)
    reading = _Reading(model, folders or (), others, options.outputs or declared, options.outputs is None)
    try:
        graph, left_out, places = reading.batched(inputs)
    except NetworkError:
        if not _may_lack_batch_axis(model, inputs):
            raise
        whole = {name: x if name in options.shapes else x.whole() for name, x in inputs.items()}
        graph, left_out, places = reading.graph(whole, False)
    if left_out:
        log().warning("outputs_left_out", network=description, outputs=left_out, remedy="name the others in outputs=")
    files = {str(x.value) for tensor in model.graph.initializer for x in tensor.external_data if x.key == "location"}
    external = {"external_data": "\n".join(sorted(files))} if files else {}
    metadata = {**_metadata(model), **places, **external}
    if not metadata.get("input_format") and (model.producer_name == "Lc0" or "/input/planes" in graph.inputs):
        metadata["input_format"] = exported.input_format(graph)
    return Network(with_checked_casts(graph), description, metadata=metadata)


def _parse(data: bytes) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(data)
    except DecodeError:
        raise NetworkError("the ONNX model is truncated or damaged: it does not parse") from None
    if not model.HasField("graph"):
        raise NetworkError("the ONNX model is truncated or damaged: it has no graph")
    if model.ir_version > IR_VERSION:
        raise NetworkError(
            f"ONNX format version {model.ir_version} is newer than the installed onnx package reads, {IR_VERSION}"
        )
    for infos in (model.graph.input, model.graph.output):
        names = [info.name for info in infos]
        # Protobuf hands over a string that is not UTF-8 as bytes.
        if len(set(names)) < len(names) or not all(name and isinstance(name, str) for name in names):
            raise NetworkError(f"the names of inputs and of outputs must be distinct text, got {names}")
    return model


def _metadata(model: ModelProto) -> Metadata:
    own = {str(entry.key): str(entry.value) for entry in model.metadata_props}
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    producer = {"producer": str(model.producer_name), "producer_version": str(model.producer_version)}
    folded = {"folded_weight": name} if (name := _folded_weight(model)) else {}
    return {**own, "format": "onnx", "opset": opset, **producer, **folded}


def _folded_weight(model: ModelProto) -> str | None:
    """A layer's weight that one of PyTorch's exporters has transposed, or has folded a batch norm into."""
    stored = {tensor.name for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and stored.intersection(node.input[1:2]):
            fused = any("FuseBatchNorm" in str(entry.value) for entry in node.metadata_props)
            if fused or _MADE_BY_EXPORTER.fullmatch(str(node.input[1])):
                return str(node.input[1])
    return None


def _inputs(model: ModelProto, options: LoadOptions) -> tuple[dict[str, Input], dict[str, Empty | Refusal]]:
    """The network's inputs, and the model's other ones: those without elements, and those that cannot be read."""
    stored = {tensor.name for tensor in model.graph.initializer}
    infos = [info for info in model.graph.input if info.name not in stored]
    check_names("shapes", options.shapes, [info.name for info in infos])
    extents = named_extents(infos, options.shapes)
    inputs: dict[str, Input] = {}
    others: dict[str, Empty | Refusal] = {}
    for info in infos:
        try:
            found = read_input(info, options, extents)
        except NetworkError as error:
            others[info.name] = Refusal(reason=f"input {info.name!r}: {error}")
        else:
            if isinstance(found, Input):
                inputs[info.name] = found
            else:
                others[info.name] = found
    return inputs, others


def _may_lack_batch_axis(model: ModelProto, inputs: Mapping[str, Input]) -> bool:
    """Whether the inputs' shapes are fixed, and no output is declared to begin with the first extent of them all."""
    sizes = {x.size for x in inputs.values() if x.axis is not None}
    outputs = [declared_dims(info) for info in model.graph.output]
    if None in sizes or sizes <= {1} or None in outputs:
        return False
    return len(sizes) > 1 or not any(dims and dims[0] in sizes for dims in outputs)


@dataclass(frozen=True)
class _Reading:
    model: ModelProto
    folders: Sequence[Path]
    other_inputs: Mapping[str, Empty | Refusal]
    outputs: Sequence[str]
    may_leave_out: bool

    def batched(self, inputs: Mapping[str, Input]) -> tuple[Graph, dict[str, str], dict[str, str]]:
        sizes = {name: x.size for name, x in inputs.items() if x.axis is not None}
        if len(distinct := set(sizes.values())) > 1 and distinct != {None, 1}:
            found = ", ".join(f"{name!r} has {size or 'any number'}" for name, size in sizes.items())
            raise NetworkError(
                f"every input needs the same number of positions on its first axis, but {found};"
                " for an input with no batch axis, give its whole shape in shapes="
            )
        try:
            return self.graph(inputs, tracked=bool(distinct - {1}))
        except BatchOfOneOnly:
            return self.graph(inputs, tracked=False)

    def graph(self, inputs: Mapping[str, Input], tracked: bool) -> tuple[Graph, dict[str, str], dict[str, str]]:
        """The graph, why it leaves outputs out, and the tensors' layouts. `tracked` is False for a batch of 1."""
        values = {name: x.value(tracked) for name, x in inputs.items()}
        storage = Storage(self.folders)
        for info in self.model.graph.input:
            if info.name in values and info.type.tensor_type.elem_type == TensorProto.DOUBLE:
                values[info.name] = storage.doubles(values[info.name])
        walk = Walk(self.model, storage)
        results = dict(zip(self.outputs, walk.outputs({**values, **self.other_inputs}, self.outputs), strict=True))
        left_out = {name: reason for name, x in results.items() if (reason := _reason_to_leave_out(x))}
        others = [x for name, x in results.items() if name not in left_out]
        if not self.may_leave_out or all(isinstance(x, Value) and x.tensor.static for x in others):
            left_out = {}
        kept = {name: x for name, x in results.items() if name not in left_out}
        if refusals := [x for x in kept.values() if isinstance(x, Refusal)]:
            raise NetworkError(explain(refusals))
        outputs = {}
        for name, result in kept.items():
            with within(f"output {name!r}"):
                outputs[name] = _position(result, tracked)
        outputs = _with_assumptions(outputs, walk.assumptions)
        places = layouts(inputs, {name: x for name, x in kept.items() if isinstance(x, Value)}, tracked)
        return Graph({name: x.position for name, x in inputs.items()}, outputs), left_out, places


def _with_assumptions(outputs: dict[str, Tensor], assumptions: Sequence[tuple[Tensor, str]]) -> dict[str, Tensor]:
    """A weight that served only to settle a shape is not in the network, so no swap can name it."""
    swappable = {x.name for x in in_order(outputs.values())}
    if any(swappable.intersection(weight_names(condition)) for condition, _ in assumptions):
        for condition, node in assumptions:
            what = f"settled the shape or a setting of {node} at load"
            outputs = {name: assuming(y, condition, what) for name, y in outputs.items()}
    return outputs


def _reason_to_leave_out(result: Known | Refusal) -> str:
    if isinstance(result, Refusal) and is_sampled(result):
        return "it is sampled at random"
    return "it has no elements" if isinstance(result, Empty) else ""


def _position(result: Known | Refusal, tracked: bool) -> Tensor:
    """An output without its batch axis. One that has none, or shares it with other things, keeps its shape."""
    if not isinstance(result, Value):
        raise NetworkError(
            "it has no elements"
            if isinstance(result, Empty)
            else "it is a sequence, or of a type that is not supported"
        )
    if result.by_size is not None or result.drift is not None:
        raise NetworkError("it mixes positions with each other: it depends on their number or their order")
    if tracked and result.batch is None:
        return result.tensor
    axis = 0 if result.batch is None else result.batch.axis
    return layers.reshape(result.tensor, *(n for i, n in enumerate(result.shape) if (i, n) != (axis, 1)))
