"""The bodies of the Open Inference Protocol, version 2, with its binary tensor extension. No I/O."""

import codecs
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple, cast

import msgspec
import numpy as np

from clpool.api.result import Result
from clpool.api.signature import as_bytes
from clpool.errors import RequestError
from clpool.network.graph import Array, TensorSpec
from clpool.protocol import calls
from clpool.serve import json_tensors

_TYPES = {
    "BOOL": np.dtype(np.bool_),
    **{f"{kind.upper()}{bits}": np.dtype(f"{kind}{bits}") for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}

_Natural = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
_Shape = Annotated[list[_Natural], msgspec.Meta(max_length=32)]
_Name = Annotated[str, msgspec.Meta(max_length=4096)]

# These two bound what the JSON round the tensors can come to as Python objects.
_MAX_OBJECTS = 4096
_MAX_SHAPE_BYTES = 1 << 14

_NULL = msgspec.Raw(b"null")


class _InputParameters(msgspec.Struct):
    binary_data_size: _Natural | None = None


class _Input(msgspec.Struct):
    name: _Name
    shape: msgspec.Raw
    datatype: _Name
    data: msgspec.Raw = _NULL
    parameters: _InputParameters = msgspec.field(default_factory=_InputParameters)


class _OutputParameters(msgspec.Struct):
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: _Name = ""


class _Output(msgspec.Struct):
    name: _Name
    parameters: _OutputParameters = msgspec.field(default_factory=_OutputParameters)


class _Parameters(msgspec.Struct):
    binary_data_output: bool = False
    timeout: _Natural = 0
    """In microseconds, as in Triton."""
    symmetry: int | _Name | None = None
    seed: int | None = None
    cache: bool | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    id: _Name | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


class JsonTensor(NamedTuple):
    """An input whose numbers are still text."""

    name: str
    shape: list[int]
    text: bytes

    def pieces(self) -> Iterator[Array]:
        """The numbers keep their values, and the pool converts and checks them as it would any caller's."""
        with _blaming(self.name):
            yield from json_tensors.read(self.text)

    def join(self, pieces: list[Array]) -> Array:
        with _blaming(self.name):
            return np.concatenate(pieces).reshape(self.shape)


class Inference(NamedTuple):
    id: str | None
    inputs: dict[str, Array | JsonTensor]
    outputs: dict[str, bool]
    """Those asked for, and whether each goes back as binary."""
    options: dict[str, Any]
    timeout: float | None


def describe(specs: Mapping[str, TensorSpec]) -> list[dict[str, object]]:
    return [{"name": name, "datatype": _NAMES[spec.dtype], "shape": [-1, *spec.shape]} for name, spec in specs.items()]


def decode_request(body: bytearray, json_size: int, outputs: Mapping[str, TensorSpec]) -> Inference:
    if json_size > len(body):
        raise RequestError(f"Inference-Header-Content-Length is {json_size}, but the body has {len(body)} bytes")
    if body.count(b"{", 0, json_size) > _MAX_OBJECTS:
        raise RequestError(f"the request is past the limit of {_MAX_OBJECTS:,} JSON objects")
    start = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0  # a file that was saved on Windows
    request = calls.decode(memoryview(body)[start:json_size], _Request, "the request")
    inputs, at = {}, json_size
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size
        if tensor.name in inputs:
            raise RequestError(f"input {tensor.name!r} is given twice")
        inputs[tensor.name] = _input(tensor, None if size is None else body[at : at + size])
        at += size or 0
    if at != len(body):
        raise RequestError(f"expected {at - json_size} bytes after the JSON, got {len(body) - json_size}")
    parameters, wanted = request.parameters, {}
    for output in request.outputs or map(_Output, outputs):
        if output.parameters.classification or output.parameters.shared_memory_region:
            raise RequestError(f"output {output.name!r}: classification and shared memory are not supported")
        binary = output.parameters.binary_data
        wanted[output.name] = parameters.binary_data_output if binary is None else binary
    options = {name: x for name in ("symmetry", "seed", "cache") if (x := getattr(parameters, name)) is not None}
    return Inference(request.id, inputs, wanted, options | {"outputs": list(wanted)}, parameters.timeout / 1e6 or None)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RequestError(f"input {name!r}: {error}") from None


def _input(tensor: _Input, raw: bytearray | None) -> Array | JsonTensor:
    with _blaming(tensor.name):
        if (dtype := _TYPES.get(tensor.datatype)) is None:
            raise ValueError(f"expected a datatype among {list(_TYPES)}, got {tensor.datatype!r}")
        if (raw is None) == (tensor.data == _NULL):
            raise ValueError("expected either data or binary_data_size")
        if len(tensor.shape) > _MAX_SHAPE_BYTES:
            raise ValueError("expected a shape of at most 32 axes")
        shape: list[int] = calls.decode(bytes(tensor.shape), cast(Any, _Shape), f"the shape of {tensor.name!r}")
        text = bytes(tensor.data)
        size = json_tensors.count(text) if raw is None else np.frombuffer(raw, dtype).size
        if size != math.prod(shape):
            raise ValueError(f"expected {math.prod(shape)} elements for shape {shape}, got {size}")
        return JsonTensor(tensor.name, shape, text) if raw is None else np.frombuffer(raw, dtype).reshape(shape)


def parsed_bytes(inference: Inference, inputs: Mapping[str, TensorSpec]) -> int:
    """What the inputs that came as JSON will take in the network's own types."""
    return sum(
        math.prod(tensor.shape) * spec.dtype.itemsize
        for name, spec in inputs.items()
        if isinstance(tensor := inference.inputs.get(name), JsonTensor)
    )


def response_bytes(inference: Inference, outputs: Mapping[str, TensorSpec], rows: int) -> int:
    """At most so many, for the tensors of the response."""
    return rows * sum(
        spec.size * (spec.dtype.itemsize if inference.outputs[name] else json_tensors.MOST_BYTES_A_NUMBER)
        for name, spec in outputs.items()
        if name in inference.outputs
    )


def encode_document(name: str, inference: Inference, result: Result, single: bool) -> Iterator[bytes]:
    """The response's JSON, in pieces."""
    response = {"model_name": name, "model_version": str(result.version)}
    yield _left_open(response if inference.id is None else response | {"id": inference.id}) + b',"outputs":['
    for place, (output, binary) in enumerate(inference.outputs.items()):
        array = result[output]
        entry: dict[str, object] = {"name": output, "datatype": _NAMES[array.dtype], "shape": array.shape[single:]}
        if place:
            yield b","
        if binary:
            yield msgspec.json.encode(entry | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            yield _left_open(entry) + b',"data":'
            yield from json_tensors.write(array)
            yield b"}"
    yield b"]}"


def _left_open(fields: Mapping[str, object]) -> bytes:
    return msgspec.json.encode(fields).removesuffix(b"}")


def encode_binaries(inference: Inference, result: Result) -> list[memoryview]:
    """The tensors that follow the JSON."""
    return as_bytes(result[name] for name, binary in inference.outputs.items() if binary)
