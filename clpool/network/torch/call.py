"""One method of a module, as a function from named tensors that lead with the batch axis, to named tensors."""

import copy
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from clpool.errors import NetworkError
from clpool.network.torch.nesting import Nesting, constants, flatten, parts_of, unflatten
from clpool.network.torch.replica import CopyOnUse, replica
from clpool.network.torch.state import unwrap
from clpool.network.torch.substitutes import NumpyResult, Substitutes

Tensors = dict[str, torch.Tensor]

_MAX_LAYOUTS = 64


@dataclass(frozen=True)
class Arguments:
    nesting: Nesting
    """Of a dict from the names of the method's parameters to their values."""
    examples: Tensors
    """Each with its batch axis first."""
    axes: dict[str, int]
    """Where the method takes each tensor's batch axis."""


class Call:
    """The module is a replica in eval mode."""

    def __init__(self, module: nn.Module, method: str, arguments: Arguments) -> None:
        self.module, self.method, self.arguments = module, method, arguments
        self.function, self.signature = find_method(module, method)
        self.examples = {name: _fit(x, module) for name, x in arguments.examples.items()}
        self.outputs: dict[str, str] = {}
        """For each wanted output, its name in the method's result. Until it is set, all are wanted."""

    @contextmanager
    def isolated(self) -> Iterator[tuple["Call", CopyOnUse]]:
        """The same call of a further replica, for a run that is to leave no trace."""
        with replica(self.module) as (module, copies):
            call = copy.copy(self)
            call.module, (call.function, _) = module, find_method(module, self.method)
            yield call, copies

    def repeated(self, rows: int, position: Tensors | None = None) -> Tensors:
        """A batch of one position, by default the example's first."""
        return {name: torch.cat([x[:1]] * rows) for name, x in (position or self.examples).items()}

    def result(self, tensors: Tensors, substitutes: Substitutes | None = None) -> Any:
        """What the method returns for tensors that are laid out as it takes them."""
        # Copies, since the method may change them in place.
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
        bound = inspect.BoundArguments(self.signature, unflatten(self.arguments.nesting, copies))
        with substitutes or Substitutes({}):
            return self.function(*bound.args, **bound.kwargs)

    def laid_out(self, inputs: Tensors) -> Tensors:
        return {name: x.movedim(0, self.arguments.axes[name]) for name, x in inputs.items()}

    def __call__(self, inputs: Tensors, substitutes: Substitutes | None = None) -> Tensors:
        """The wanted outputs, in the shapes that the method gives them."""
        _, leaves = flatten_result(self.result(self.laid_out(inputs), substitutes))
        results = {name: y.tensor if isinstance(y, NumpyResult) else y for name, y in leaves.items()}
        if not self.outputs:
            return results
        if not results.keys() >= set(self.outputs.values()):
            raise NetworkError(f"the method returns {list(results)}, but {list(self.outputs.values())} are wanted")
        return {name: results[source] for name, source in self.outputs.items()}

    def attempt(self, inputs: Tensors, substitutes: Substitutes | None = None) -> Tensors | Exception:
        """The outputs, or what the user's code raised. The module is left as it was."""
        try:
            with self.isolated() as (call, copies), copies:
                return call(inputs, substitutes)
        except NetworkError:
            raise
        except Exception as error:
            return error


def failure(error: Exception) -> NetworkError:
    return NetworkError(f"it fails on the example: {type(error).__name__}: {error}")


def find_method(module: nn.Module, method: str) -> tuple[Callable[..., Any], inspect.Signature]:
    """`forward` is a call of the module itself, so that its hooks run, and those of its wrappers."""
    try:
        found = module if method == "forward" else operator.attrgetter(method)(unwrap(module))
    except (AttributeError, TypeError):
        found = None
    if not callable(found):
        raise NetworkError(f"the module has no method or submodule named {method!r}")
    return found, inspect.signature(unwrap(found).forward if isinstance(found, nn.Module) else found)


def call_like(module: nn.Module, method: str, example: object) -> Call:
    """Where several axes of a tensor have the length of the batch, the batch is on the one that the method can take."""
    arguments = _bind(find_method(module, method)[1], example).arguments
    nesting, leaves = flatten(arguments, lambda x: isinstance(x, torch.Tensor | np.ndarray))
    if not leaves:
        raise NetworkError("the example has no tensor")
    _check_names("inputs", nesting, leaves)
    tensors = {name: torch.tensor(x.copy()) if isinstance(x, np.ndarray) else x.detach() for name, x in leaves}

    def with_axes(choice: Sequence[int]) -> Call:
        axes = dict(zip(tensors, choice, strict=True))
        return Call(module, method, Arguments(nesting, {n: x.movedim(axes[n], 0) for n, x in tensors.items()}, axes))

    def takes_batches(call: Call) -> bool:
        return not any(isinstance(call.attempt(call.repeated(rows)), Exception) for rows in (2, 3))

    choices = list(itertools.islice(itertools.product(*_possible_axes(tensors)), _MAX_LAYOUTS))
    found = next(filter(takes_batches, map(with_axes, choices)), None) if len(choices) > 1 else None
    return found or with_axes(choices[0])


def _bind(signature: inspect.Signature, example: object) -> inspect.BoundArguments:
    """A mapping is the arguments by name if its keys are all names of parameters, and otherwise one argument."""
    try:
        if isinstance(example, Mapping) and example.keys() <= signature.parameters.keys():
            return signature.bind(**example)
        several = isinstance(example, tuple | list) and not (hasattr(example, "_fields") and _takes_one(signature))
        return signature.bind(*example) if several else signature.bind(example)  # type: ignore[misc]
    except TypeError as error:
        raise NetworkError(f"the example does not fit the parameters {list(signature.parameters)}: {error}") from None


def _takes_one(signature: inspect.Signature) -> bool:
    return sum(parameter.default is parameter.empty for parameter in signature.parameters.values()) == 1


def _check_names(side: str, nesting: Nesting, leaves: list[tuple[str, Any]]) -> None:
    names = [name for name, _ in leaves] + [constant.name for constant in constants(nesting)]
    if len(set(names)) < len(names):
        raise NetworkError(f"the {side} need distinct names, but would be called {names}")


def _fit(x: torch.Tensor, module: nn.Module) -> torch.Tensor:
    """The tensor on the module's device, and if it holds floats, in a type that the module has."""
    state = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
    if state and x.device not in {tensor.device for tensor in state}:
        x = x.to(state[0].device)
    if state and x.is_floating_point() and x.dtype not in {tensor.dtype for tensor in state}:
        x = x.to(state[0].dtype)
    return x


def _possible_axes(tensors: Tensors) -> list[list[int]]:
    """The first tensor leads with the batch. Another may have it later, as an LSTM's (layers, batch, width) does."""
    rows = next(iter(tensors.values())).shape[:1]
    for name, x in tensors.items():
        if not x.dim() or not x.numel() or rows[0] not in x.shape:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
            raise NetworkError(
                f"every tensor of the example needs a batch axis of one length; {name!r} lacks it: {shapes}"
            )
    return [[0], *([axis for axis, n in enumerate(x.shape) if n == rows[0]] for x in [*tensors.values()][1:])]


def flatten_result(result: Any) -> tuple[Nesting, dict[str, torch.Tensor | NumpyResult]]:
    """Plain Python values, such as None or a list of zeros for rewards, are no outputs."""

    def is_leaf(value: object) -> bool:
        return isinstance(value, torch.Tensor | NumpyResult)

    has_names = not is_leaf(result) and (
        isinstance(result, Mapping) or is_dataclass(result) or hasattr(result, "_fields")
    )
    nesting, leaves = flatten(result, is_leaf, "" if has_names else "output")
    for constant in constants(nesting):
        _, others = flatten(constant.value, _is_object, constant.name)
        for name, other in others:
            raise NetworkError(
                f"the result {name!r} is a {type(other).__name__}, not a tensor;"
                " give `method=` a method that returns tensors, such as a distribution's logits"
            )
    _check_names("outputs", nesting, leaves)
    return nesting, dict(leaves)


def _is_object(value: object) -> bool:
    return not (value is None or isinstance(value, int | float | str) or parts_of(value))


def choose_outputs(results: Sequence[str], outputs: Sequence[str | None] | None) -> dict[str, str]:
    """For each output that `from_torch` was asked for, its name in the method's result."""
    names = [name for name in (results if outputs is None else outputs) if name is not None]
    if isinstance(outputs, str) or len(set(names)) < len(names) or not all(isinstance(n, str) and n for n in names):
        raise NetworkError(f"`outputs` must be a list of distinct names, got {outputs!r}")
    if not names or not results:
        raise NetworkError("the network would have no outputs: the method must return a tensor that is wanted")
    if outputs is None or (len(names) == len(outputs) and set(results) >= set(names)):
        return {name: name for name in names}
    if len(outputs) != len(results):
        raise NetworkError(
            f"`outputs` is {list(outputs)}, but the method returns {list(results)};"
            " pick among those, or give one name for each, with None for any to leave out"
        )
    return {name: source for name, source in zip(outputs, results, strict=True) if name is not None}
