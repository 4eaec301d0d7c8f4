"""A module's layers, tensors and attributes by name, as if there were no wrappers."""

import inspect
from collections import deque
from collections.abc import Collection, Iterator
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from clpool.errors import NetworkError
from clpool.network.torch.arrays import checksum
from clpool.network.torch.replica import MAX_DEPTH, MAX_ITEMS, is_helper


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside, if this is a wrapper that only passes calls on to it."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel | AveragedModel):
        return module.module
    return module._orig_mod if "_orig_mod" in module._modules else None  # torch.compile


def unwrap(module: nn.Module) -> nn.Module:
    return module if (inner := wrapped(module)) is None else unwrap(inner)


def submodules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each with the prefix of its tensors' names. A shared one comes more than once."""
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


def structure(module: nn.Module) -> dict[str, str]:
    classes = {prefix.removesuffix("."): f"a {type(layer).__name__}" for prefix, layer in submodules(module)}
    return classes | {name: f"a tensor of shape {list(x.shape)}" for name, x in named_tensors(module).items()}


def held_tensors(module: nn.Module) -> dict[int, str]:
    """By id, a name for each tensor in the layers, and in the containers and helper objects that they hold."""
    names = {id(x): name for name, x in reversed(named_tensors(module).items())}
    queue = deque((prefix, layer, 0) for prefix, layer in submodules(module))
    seen = set()
    while queue:
        prefix, value, depth = queue.popleft()
        if isinstance(value, torch.Tensor):
            names.setdefault(id(value), prefix.removesuffix("."))
        elif depth <= MAX_DEPTH and id(value) not in seen:
            seen.add(id(value))
            for key, item in _parts(value):
                step = "" if key in ("_parameters", "_buffers", "_modules") else f"{without_device(key)}."
                queue.append((prefix + step, item, depth + bool(step)))
    return names


def _parts(value: Any) -> list[tuple[object, Any]]:
    if isinstance(value, dict):
        return [(key, item) for key, item in islice(value.items(), MAX_ITEMS) if isinstance(key, str | int)]
    if isinstance(value, list | tuple | deque):
        return list(enumerate(islice(value, MAX_ITEMS)))
    return list(vars(value).items()) if is_helper(value) else []


def without_device(value: object) -> object:
    """A module may move to another device between two swaps."""
    named = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda", "mps", "xpu")
    return "device" if named or isinstance(value, torch.device) else value


def describe_attributes(module: nn.Module, names: Collection[str]) -> dict[str, str]:
    """The values of those plain attributes, such as "head.temperature", as text that changes when they do."""
    registered = {id(x) for x in (*module.modules(), *named_tensors(module).values())}

    def describe(value: object) -> str:
        if id(value) in registered:
            return "a part of the module"
        if value is None or isinstance(value, int | float | str | Enum | np.generic):
            return repr(value)
        if isinstance(value, torch.Tensor | np.ndarray):
            return checksum(value)
        if isinstance(value, nn.Module):
            return describe(named_tensors(value))
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(describe, value))}]"
        if isinstance(value, dict):  # its numbers are often a run's settings, of which most do not concern the layers
            return describe([x for x in value.values() if isinstance(x, torch.Tensor | np.ndarray | nn.Module)])
        if inspect.isroutine(value) and not isinstance(value, partial):  # which is a routine only from Python 3.14
            return getattr(value, "__name__", "an object")
        return "an object"

    return {
        prefix + name: describe(value)
        for prefix, layer in submodules(module)
        for name, value in vars(layer).items()
        if prefix + name in names
    }
