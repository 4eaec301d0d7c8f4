"""Lc0's networks: a convolutional tower or a transformer with its heads, or an ONNX model in Lc0's wrapper."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from functools import partial

from clpool.errors import NetworkError
from clpool.formats import samplers
from clpool.formats.lc0.header import Net, read_architecture, read_provenance
from clpool.formats.lc0.heads import Heads
from clpool.formats.protobuf import Message
from clpool.formats.weights import within
from clpool.network.graph import Graph, Tensor, placeholder
from clpool.network.network import Metadata, Network

_ONNX_MODEL, _ONNX_INPUT = 1, 3
_ONNX_OUTPUTS = {"policy": 6, "value": 4, "wdl": 5, "moves_left": 7}


def read_lc0(data: bytes, name: str, outputs: Sequence[str] | None = None) -> Network:
    """Without `outputs`, the network has the heads that Lc0 plays with by default."""
    net = Message(data)
    provenance = read_provenance(net)
    if Net.ONNX in net:
        graph, architecture = _embedded(net.message(Net.ONNX), name, outputs)
    elif Net.WEIGHTS in net:
        graph, architecture = _native(net, outputs)
    else:
        raise NetworkError("the file is truncated or damaged: it has an Lc0 header but no weights")
    input_format = provenance["input_format"]
    sampler = partial(samplers.lc0, classical=input_format == 1)
    return Network(graph, f"{name} (Lc0, input format {input_format})", sampler, {**provenance, **architecture})


def _native(net: Message, outputs: Sequence[str] | None) -> tuple[Graph, Metadata]:
    architecture = read_architecture(net)
    planes = placeholder(samplers.LC0_PLANES)
    heads = Heads(planes, net.message(Net.WEIGHTS), architecture)
    builders = heads.default | heads.optional
    built = {name: builders[name]() for name in _checked(outputs or heads.default, builders)}
    declared = {key: value for key, value in asdict(architecture).items() if value != ""}
    return Graph({"planes": planes}, built), {**declared, "heads": " ".join(builders)}


def _embedded(wrapper: Message, name: str, outputs: Sequence[str] | None) -> tuple[Graph, Metadata]:
    """The model, with its tensors under the names that every other Lc0 network gives them."""
    from clpool.formats.onnx import read_onnx

    def find(tensors: Mapping[str, Tensor], field: int) -> Tensor:
        if (wanted := wrapper.text(field)) not in tensors:
            raise NetworkError(f"the file names the tensor {wanted!r}, but the model has {list(tensors)}")
        return tensors[wanted]

    heads = [key for key, field in _ONNX_OUTPUTS.items() if wrapper.data(field)]
    with within("embedded ONNX model"):
        graph = read_onnx(bytes(wrapper.data(_ONNX_MODEL)), None, name)._graph
        planes = find(graph.inputs, _ONNX_INPUT)
        if planes.shape != samplers.LC0_PLANES:
            raise NetworkError(f"expected an input of shape {list(samplers.LC0_PLANES)}, got {list(planes.shape)}")
        found = {key: find(graph.outputs, _ONNX_OUTPUTS[key]) for key in _checked(outputs or heads, heads)}
        return Graph({"planes": planes}, found), {
            "body": "onnx",
            "value": "wdl" if "wdl" in heads else "scalar",
            "moves_left": "moves_left" in heads,
            "heads": " ".join(heads),
        }


def _checked(wanted: Collection[str], heads: Collection[str]) -> Collection[str]:
    for name in wanted:
        if name not in heads:
            raise NetworkError(f"there is no output named {name!r}; the file has {list(heads)}")
    return wanted
