"""The bodies of the Open Inference Protocol, version 2, with its binary tensor extension. No I/O."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from clpool.api.result import Result
from clpool.errors import RequestError
from clpool.network.graph import Array, TensorSpec
from clpool.protocol import calls

_TYPES = {
    "BOOL": np.dtype(np.bool_),
    **{f"{kind.upper()}{bits}": np.dtype(f"{kind}{bits}") for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}

_Natural = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class _InputParameters(msgspec.Struct):
    binary_data_size: _Natural | None = None


class _Input(msgspec.Struct):
    name: str
    shape: Annotated[list[_Natural], msgspec.Meta(max_length=32)]
    datatype: str
    data: list[Any] | None = None
    parameters: _InputParameters = msgspec.field(default_factory=_InputParameters)


class _OutputParameters(msgspec.Struct):
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str = ""


class _Output(msgspec.Struct):
    name: str
    parameters: _OutputParameters = msgspec.field(default_factory=_OutputParameters)


class _Parameters(msgspec.Struct):
    binary_data_output: bool = False
    timeout: _Natural = 0
    """In microseconds, as in Triton."""
    symmetry: int | str | None = None
    seed: int | None = None
    cache: bool | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


class Inference(NamedTuple):
    id: str | None
    inputs: dict[str, Array]
    outputs: dict[str, bool]
    """Those asked for, and whether each goes back as binary."""
    options: dict[str, Any]
    timeout: float | None


def describe(specs: Mapping[str, TensorSpec]) -> list[dict[str, object]]:
    return [{"name": name, "datatype": _NAMES[spec.dtype], "shape": [-1, *spec.shape]} for name, spec in specs.items()]


def decode_request(body: bytearray, json_size: int, outputs: Mapping[str, TensorSpec]) -> Inference:
    if json_size > len(body):
        raise RequestError(f"Inference-Header-Content-Length is {json_size}, but the body has {len(body)} bytes")
    request = calls.decode(memoryview(body)[:json_size], _Request, "the request")
    inputs, at = {}, json_size
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size
        if tensor.name in inputs:
            raise RequestError(f"input {tensor.name!r} is given twice")
        inputs[tensor.name] = _array(tensor, None if size is None else body[at : at + size])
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


def _array(tensor: _Input, raw: bytearray | None) -> Array:
    if (dtype := _TYPES.get(tensor.datatype)) is None:
        raise RequestError(f"input {tensor.name!r}: expected a datatype among {list(_TYPES)}, got {tensor.datatype!r}")
    if (raw is None) == (tensor.data is None):
        raise RequestError(f"input {tensor.name!r}: expected either data or binary_data_size")
    try:
        # Numbers in JSON keep their values, and the pool converts and checks them as it would any caller's.
        array = np.array(tensor.data) if raw is None else np.frombuffer(raw, dtype)
        if array.size != math.prod(tensor.shape):
            raise ValueError(f"expected {math.prod(tensor.shape)} elements for shape {tensor.shape}, got {array.size}")
        return array.reshape(tensor.shape)
    except ValueError as error:
        raise RequestError(f"input {tensor.name!r}: {error}") from None


def encode_response(name: str, inference: Inference, result: Result, single: bool) -> tuple[bytes, list[bytes]]:
    """The JSON, and the binary tensors that follow it."""
    outputs, binaries = [], []
    for output, binary in inference.outputs.items():
        array = result[output]
        entry: dict[str, object] = {"name": output, "datatype": _NAMES[array.dtype], "shape": array.shape[single:]}
        if binary:
            entry["parameters"] = {"binary_data_size": array.nbytes}
            binaries.append(array.tobytes())
        else:
            entry["data"] = array.ravel().tolist()
        outputs.append(entry)
    response = {"model_name": name, "model_version": str(result.version), "outputs": outputs}
    return msgspec.json.encode(response if inference.id is None else response | {"id": inference.id}), binaries
