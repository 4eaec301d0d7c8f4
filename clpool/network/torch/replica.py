"""A copy of a user's module to run, so that the module itself stays as it was, and other threads can go on using it.

`copy.deepcopy` would not do. Modules hold locks, optimisers and replay buffers, and closures over their own layers.
"""

import copy
import functools
import operator
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

MAX_DEPTH = 5
MAX_ITEMS = 1024
"""How far below a layer's attributes, and up to what length of a container, the objects that it holds are followed."""

_CONTAINERS = (dict, OrderedDict, list, set)  # whose own `copy` is quicker


def tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    """Those among the arguments or the results of one of PyTorch's functions."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def is_helper(value: object) -> bool:
    """Whether it is a layer, or a plain object of the user's. Queues, files and the like are neither."""
    if isinstance(value, nn.Module | SimpleNamespace):
        return True
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if library in sys.stdlib_module_names and library != "argparse":
        return False
    owns_more = hasattr(kind, "__del__") or isinstance(value, type | torch.Tensor | torch.optim.Optimizer)
    return bool(kind.__dictoffset__) and not owns_more


class CopyOnUse(TorchFunctionMode):  # type: ignore[misc]
    """Gives each older tensor a copy of its values when it is first used, wherever it is held."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, torch.Tensor] = {}
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((*args, *(kwargs or {}).values())):
            if id(tensor) not in self._seen:
                self._seen[id(tensor)] = tensor
                self._originals.append((tensor, original := tensor.data))
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = original.clone()
        result = function(*args, **(kwargs or {}))
        self._seen.update((id(tensor), tensor) for tensor in tensors_in([result]))
        return result

    def restore(self) -> None:
        for tensor, original in self._originals:
            tensor.data = original


@contextmanager
def replica(module: nn.Module) -> Iterator[tuple[nn.Module, CopyOnUse]]:
    """The copy shares its tensors' memory with the module, so its code must run under the mode that comes with it.

    Gradients are off in the block, and PyTorch's random generators are put back after it.
    """
    gpus = {x.device for x in module.parameters() if x.is_cuda}
    copies = CopyOnUse()
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(gpus, device_type="cuda"):
            yield _Copier().copy(module, 0), copies
    finally:
        copies.restore()


class _Copier:
    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}
        """The original is kept too, so that its id is not used again."""

    def copy(self, value: Any, depth: int) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if (known := self._made.get(id(value))) is not None:
            return known[1]
        if type(value) in _CONTAINERS and not value:  # each layer has a dozen, for its hooks
            return self._keep(value, type(value)())
        if isinstance(value, nn.Module):
            return self._object(value, 0)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if depth > MAX_DEPTH:
            return value
        if isinstance(value, dict | list | set | deque | tuple):
            return self._container(value, depth + 1 if len(value) <= MAX_ITEMS else MAX_DEPTH + 1)
        if isinstance(value, FunctionType):
            return self._function(value, depth + 1)
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__, depth), self.copy(value.__self__, depth))
        if type(value) is functools.partial:
            function, args, keywords = self._container((value.func, value.args, value.keywords), depth)
            return functools.partial(function, *args, **keywords)
        if type(value) is weakref.ref and isinstance(target := value(), nn.Module | torch.Tensor):
            return weakref.ref(self.copy(target, depth))
        return self._object(value, depth) if is_helper(value) else value

    def _keep(self, value: Any, made: Any) -> Any:
        self._made[id(value)] = value, made
        return made

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        alias = tensor.clone() if tensor.is_inference() else tensor.data  # an inference tensor is read-only here
        if isinstance(tensor, nn.Parameter):
            alias = torch.Tensor._make_subclass(type(tensor), alias, tensor.requires_grad)
        vars(alias).update(vars(tensor))
        return self._keep(tensor, alias)

    def _object(self, value: Any, depth: int) -> Any:
        try:
            base: Any = SimpleNamespace if isinstance(value, SimpleNamespace) else object
            made = self._keep(value, base.__new__(type(value)))
        except TypeError:  # part of it is written in C
            return value
        for name, part in vars(value).copy().items():
            vars(made)[name] = self.copy(part, depth + 1)
        for kind in type(value).__mro__:
            for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
                if isinstance(slot, MemberDescriptorType):
                    with suppress(AttributeError):  # it is empty
                        slot.__set__(made, self.copy(slot.__get__(value), depth + 1))
        return made

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            items = [self.copy(item, depth) for item in value]
            same = all(map(operator.is_, items, value))
            return value if same else getattr(type(value), "_make", type(value))(items)
        items = list(value.items() if isinstance(value, dict) else value)
        try:
            made = self._keep(value, value.copy() if type(value) in _CONTAINERS else copy.copy(value))
            if isinstance(made, dict):
                for key, item in items:
                    if (new_key := self.copy(key, depth)) is not key:
                        del made[key]
                    made[new_key] = self.copy(item, depth)
            else:
                made.clear()
                (made.update if isinstance(made, set) else made.extend)([self.copy(item, depth) for item in items])
        except (TypeError, KeyError, AttributeError):  # a subclass that is frozen, or that cannot be copied
            return self._keep(value, value)
        return made

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        if not function.__closure__ and not function.__defaults__:
            return function
        old = function.__closure__ or ()
        new = [cell for cell in old if id(cell) not in self._made]
        for cell in new:
            self._keep(cell, CellType())
        cells = tuple(self._made[id(cell)][1] for cell in old)
        made: FunctionType = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        self._keep(function, made)
        made.__defaults__ = self.copy(function.__defaults__, depth)
        made.__kwdefaults__ = self.copy(function.__kwdefaults__, depth)
        vars(made).update(vars(function))
        for cell in new:
            with suppress(ValueError):  # it is empty
                self._made[id(cell)][1].cell_contents = self.copy(cell.cell_contents, depth)
        return made
