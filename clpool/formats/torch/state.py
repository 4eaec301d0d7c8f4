"""What a network remembers of its module, so that a swap can take new weights without another export.

A network's weights are the module's floating-point parameters and buffers. All else that the export relied on is
recorded, and a swap refuses a module in which any of it differs: the classes of the layers, the shapes of their
tensors, and the values that became constants.
"""

import base64
import inspect
import zlib
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from typing import Self

import msgspec
import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from clpool.errors import NetworkError
from clpool.network.graph import Array
from clpool.network.network import Metadata

VERSION = 1

_REMEDY = "To serve this module, swap in the network that clpool.from_torch makes of it"


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any wrappers that only pass calls on to it."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel | AveragedModel):
        return unwrap(module.module)
    if "_orig_mod" in module._modules:  # torch.compile
        return unwrap(module._orig_mod)
    return module


def submodules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each with the prefix of its tensors' names, as if there were no wrappers. A shared one comes more than once."""
    module = unwrap(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from submodules(child, f"{prefix}{name}.")


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """All parameters and buffers, persistent or not. A tied one is there under each of its names."""
    tensors = {}
    for prefix, layer in submodules(module):
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if tensor is None:
                continue
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise NetworkError(f"{prefix + name!r} has no values yet: it is lazy, or on the meta device")
            tensors[prefix + name] = tensor
    return tensors


def describe_attributes(module: nn.Module, names: Collection[str]) -> dict[str, str]:
    """The values of those plain attributes, such as "head.temperature", as text that changes when they do."""
    registered = {id(x) for x in (*module.modules(), *named_tensors(module).values())}

    def describe(value: object) -> str:
        if id(value) in registered:
            return "a part of the module"
        if value is None or isinstance(value, int | float | str | Enum | np.generic):
            return repr(value)
        if isinstance(value, torch.Tensor | np.ndarray):
            return _checksum(value)
        if isinstance(value, nn.Module):
            return describe(named_tensors(value))
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(describe, value))}]"
        if isinstance(value, dict):  # its numbers are often a run's settings, of which most do not concern the layers
            return describe([x for x in value.values() if isinstance(x, torch.Tensor | np.ndarray | nn.Module)])
        return value.__name__ if inspect.isroutine(value) else "an object"

    return {
        prefix + name: describe(value)
        for prefix, layer in submodules(module)
        for name, value in vars(layer).items()
        if prefix + name in names
    }


class Record(msgspec.Struct):
    weights: dict[str, list[str]]
    """Each weight of the network, and the other names of the module's tensor where it is tied."""
    structure: dict[str, str]
    constants: dict[str, str]
    """Checksums of the parameters and buffers that the network holds as constants."""
    attributes: dict[str, str]
    """The plain attributes that the method reads."""

    @classmethod
    def of(
        cls, module: nn.Module, weights: dict[str, list[str]], constants: Collection[str], attributes: Collection[str]
    ) -> Self:
        tensors = named_tensors(module)
        checksums = {name: _checksum(tensors[name]) for name in constants}
        return cls(weights, _structure(module), checksums, describe_attributes(module, attributes))

    def to_metadata(self) -> Metadata:
        """Compressed, since it goes to every client, and has several entries for each layer."""
        packed = base64.b64encode(zlib.compress(msgspec.json.encode(self))).decode()
        return {"module_record_version": VERSION, "module_record": packed}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, object]) -> Self:
        if "module_record" not in metadata:
            raise NetworkError(
                f"a module's weights can only be swapped into a network that came from clpool.from_torch. {_REMEDY}"
            )
        if (version := metadata.get("module_record_version")) != VERSION:
            raise NetworkError(
                f"the network records its module in format {version}, and this clpool reads {VERSION}. {_REMEDY}"
            )
        try:
            return msgspec.json.decode(zlib.decompress(base64.b64decode(str(metadata["module_record"]))), type=cls)
        except (ValueError, zlib.error) as error:
            raise NetworkError(f"the network's record of its module is damaged ({error}). {_REMEDY}") from None

    def weights_of(self, module: nn.Module) -> dict[str, Array]:
        _compare(self.structure, _structure(module), "the module has another structure than the network's")
        tensors = named_tensors(module)
        _compare(
            self.constants,
            {name: _checksum(tensors[name]) for name in self.constants},
            "the network holds a tensor as a constant, as it does integers, booleans and masks with infinities",
        )
        _compare(
            self.attributes,
            describe_attributes(module, self.attributes),
            "only parameters and buffers are swapped, and the module uses a plain attribute that has changed",
        )
        weights = {name: to_array(tensors[name]) for name in self.weights}
        for name, others in self.weights.items():
            for other in others:
                if tensors[other] is not tensors[name] and not np.array_equal(to_array(tensors[other]), weights[name]):
                    raise NetworkError(f"{name!r} and {other!r} are tied in the network, but differ here. {_REMEDY}")
        return weights


def _structure(module: nn.Module) -> dict[str, str]:
    classes = {prefix.removesuffix("."): f"a {type(layer).__name__}" for prefix, layer in submodules(module)}
    return classes | {name: f"a tensor of shape {list(x.shape)}" for name, x in named_tensors(module).items()}


def _compare(recorded: Mapping[str, str], found: Mapping[str, str], problem: str) -> None:
    for name in (*recorded, *found):
        if (old := recorded.get(name, "absent")) != (new := found.get(name, "absent")):
            raise NetworkError(f"{problem}: {repr(name) if name else 'it'} was {old}, and is now {new}. {_REMEDY}")


def to_array(tensor: torch.Tensor) -> Array:
    """A copy as a network holds it: floats as float32, and complex numbers as pairs of them, as the exporter has it."""
    tensor = tensor.detach().to_dense()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return np.asarray(tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy())


def _checksum(values: torch.Tensor | Array) -> str:
    array = values if isinstance(values, np.ndarray) else to_array(values)
    return f"an array with the checksum {zlib.crc32(array.tobytes()):08x}"
