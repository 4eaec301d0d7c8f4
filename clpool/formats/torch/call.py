"""One method of a module, as a function from named tensors that lead with the batch axis, to named tensors."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from clpool.errors import NetworkError
from clpool.formats.torch.borrowing import borrowed
from clpool.formats.torch.state import unwrap
from clpool.formats.torch.substitutes import NumpyResult, Substitutes

Tensors = dict[str, torch.Tensor]


class Call:
    """`examples` has the example's tensors, each with its batch axis first."""

    def __init__(self, module: nn.Module, example: object, method: str, outputs: Sequence[str | None] | None) -> None:
        self.module, self._outputs = module, outputs
        self._function = _find_method(module, method)
        self._arguments = _bind(self._function, example)
        names, self._leaves, self._tree = _flatten(dict(self._arguments.arguments))
        self._places = {name: at for at, name in enumerate(names) if _is_array(self._leaves[at])}
        if not self._places:
            raise NetworkError("the example has no tensor")
        if len(set(names)) < len(names):
            raise NetworkError(f"the inputs need distinct names, but would be called {names}")
        tensors = {name: _fit(self._leaves[at], module) for name, at in self._places.items()}
        self._axes = _input_axes(tensors)
        self.examples = {name: x.movedim(self._axes[name], 0) for name, x in tensors.items()}

    def repeated(self, rows: int) -> Tensors:
        """A batch of the example's first position."""
        return {name: torch.cat([x[:1]] * rows) for name, x in self.examples.items()}

    def __call__(self, inputs: Tensors, substitutes: Substitutes | None = None) -> Tensors:
        """The wanted outputs, in the shapes that the method gives them. The module must be borrowed."""
        leaves = list(self._leaves)
        for name, x in inputs.items():  # a copy, since the method may change it in place
            leaves[self._places[name]] = x.movedim(0, self._axes[name]).clone(memory_format=torch.contiguous_format)
        self._arguments.arguments = pytree.tree_unflatten(leaves, self._tree)
        with substitutes or Substitutes({}):
            result = self._function(*self._arguments.args, **self._arguments.kwargs)
        return _select(_named_results(result), self._outputs)

    def attempt(self, inputs: Tensors, substitutes: Substitutes | None = None) -> Tensors | Exception:
        """The outputs, or what the user's code raised."""
        try:
            with borrowed(self.module):
                return self(inputs, substitutes)
        except NetworkError:
            raise
        except Exception as error:
            return error


def _find_method(module: nn.Module, method: str) -> Callable[..., Any]:
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise NetworkError("PyTorch's exporter does not take TorchScript; pass the module as it was before torch.jit")
    try:
        found = module if method == "forward" else operator.attrgetter(method)(module)
    except (AttributeError, TypeError):
        found = None
    if not callable(found):
        raise NetworkError(f"the module has no method or submodule named {method!r}")
    function: Callable[..., Any] = unwrap(found) if isinstance(found, nn.Module) else found
    return function


def _bind(function: Callable[..., Any], example: object) -> inspect.BoundArguments:
    """A mapping is the arguments by name if its keys are all names of parameters, and otherwise one argument."""
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    try:
        if isinstance(example, Mapping) and example.keys() <= signature.parameters.keys():
            return signature.bind(**example)
        return signature.bind(*example) if isinstance(example, tuple | list) else signature.bind(example)
    except TypeError as error:
        raise NetworkError(f"the example does not fit the parameters {list(signature.parameters)}: {error}") from None


def _flatten(tree: object) -> tuple[list[str], list[Any], Any]:
    """Names, leaves and structure. The names in {"state": (h, c)} are state_0 and state_1."""
    found, structure = pytree.tree_flatten_with_path(tree)
    names = ["_".join(str(*astuple(key)) for key in path) for path, _ in found]
    return names, [leaf for _, leaf in found], structure


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _fit(array: Any, module: nn.Module) -> torch.Tensor:
    """The tensor on the module's device, and if it holds floats, in a type that the module has."""
    x = torch.tensor(array) if isinstance(array, np.ndarray) else array.detach()
    state = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
    if state and x.device not in {tensor.device for tensor in state}:
        x = x.to(state[0].device)
    if state and x.is_floating_point() and x.dtype not in {tensor.dtype for tensor in state}:
        x = x.to(state[0].dtype)
    return x


def _input_axes(tensors: Tensors) -> dict[str, int]:
    """The first tensor leads with the batch. Another may have it later, as an LSTM's (layers, batch, width) does."""
    rows = next(iter(tensors.values())).shape[:1]
    for name, x in tensors.items():
        if not x.dim() or not x.numel() or rows[0] not in x.shape:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
            raise NetworkError(
                f"every tensor of the example needs a batch axis of one length; {name!r} lacks it: {shapes}"
            )
    return {name: x.shape.index(rows[0]) for name, x in tensors.items()}


def _named_results(result: Any) -> Tensors:
    """Plain Python values, such as None or a list of zeros for rewards, are no outputs."""
    if isinstance(result, NumpyResult):
        result = result.tensor
    if is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    names, leaves, _ = _flatten(dict(result) if isinstance(result, Mapping) else {"output": result})
    leaves = [leaf.tensor if isinstance(leaf, NumpyResult) else leaf for leaf in leaves]
    for name, leaf in zip(names, leaves, strict=True):
        if not (leaf is None or isinstance(leaf, torch.Tensor | int | float | str)):
            raise NetworkError(
                f"the result {name!r} is a {type(leaf).__name__}, not a tensor;"
                " give `method=` a method that returns tensors, such as a distribution's logits"
            )
    tensors = [(name, leaf) for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, torch.Tensor)]
    if len(dict(tensors)) < len(tensors):
        raise NetworkError(f"the outputs need distinct names, but would be called {names}")
    return dict(tensors)


def _select(results: Tensors, outputs: Sequence[str | None] | None) -> Tensors:
    if outputs is not None:
        names = [name for name in outputs if name is not None]
        if isinstance(outputs, str) or len(set(names)) < len(names) or not all(isinstance(n, str) and n for n in names):
            raise NetworkError(f"`outputs` must be a list of distinct names, got {outputs!r}")
        if len(names) == len(outputs) and results.keys() >= set(names):
            results = {name: results[name] for name in names}
        elif len(outputs) == len(results):
            results = {name: y for name, y in zip(outputs, results.values(), strict=True) if name is not None}
        else:
            raise NetworkError(
                f"`outputs` is {list(outputs)}, but the method returns {list(results)};"
                " pick among those, or give one name for each, with None for any to leave out"
            )
    if not results:
        raise NetworkError("the network would have no outputs: the method must return a tensor that is wanted")
    return results
