"""The attributes of a module that go with a SharedModule to its actors: settings such as `action_size`, not weights."""

import inspect
import io
import pickle
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from clpool.network.torch.state import unwrap

_MAX_BYTES = 1 << 20
"""Of one attribute, pickled. A larger one is data, such as a replay buffer."""

_PYTORCHS_OWN = frozenset(dir(nn.Module()))


class _NotPlain(Exception):
    pass


class _Bounded(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_BYTES:
            raise _NotPlain
        return super().write(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module | nn.Parameter | torch.optim.Optimizer):
            raise _NotPlain
        if isinstance(value, torch.Tensor):
            if value.nbytes > _MAX_BYTES:
                raise _NotPlain
            return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def plain_attributes(module: nn.Module) -> dict[str, bytes]:
    """Pickled one by one, so that an actor needs only the classes of those that it reads."""
    module, found = unwrap(module), {}
    for name in {*dir(module)} - _PYTORCHS_OWN - {*module._modules, *module._parameters, *module._buffers}:
        with suppress(Exception):  # a property may raise anything, and so may an object that cannot be pickled
            if not name.startswith("__") and not inspect.ismethod(value := getattr(module, name)):
                file = _Bounded()
                _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(torch.device("cpu") if name == "device" else value)
                found[name] = file.getvalue()
    return found
