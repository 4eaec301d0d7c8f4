"""Turns the arguments of a module's method into a request, and the answer into what the method would return."""

import copy
import inspect
import pickle
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import nn

from clpool.client.blocking import BlockingClient
from clpool.errors import NetworkError, RequestError
from clpool.network.graph import Array, Shape
from clpool.network.network import Network
from clpool.network.torch.call import Call, Tensors, call_like, flatten_result
from clpool.network.torch.eval_mode import in_eval_mode
from clpool.network.torch.nesting import Branch, Constant, Leaf, Nesting, constants, parts_of, unflatten
from clpool.network.torch.probe import another_position
from clpool.network.torch.record import Record
from clpool.network.torch.substitutes import NumpyResult

_SCALARS = (type(None), bool, int, float, str)
_VARIADIC: dict[object, object] = {inspect.Parameter.VAR_POSITIONAL: (), inspect.Parameter.VAR_KEYWORD: {}}

Rows = int | None
"""The number of positions in a call. None for one position without a batch axis."""


@dataclass(frozen=True)
class _Output:
    axis: int | None
    """Where the method has the batch. None if the output is the same for any batch."""
    shapes: dict[Rows, Shape]
    """For up to three positions, where the method takes so many. `squeeze()` makes one position a special case."""
    cast: torch.dtype | None
    """The method's type, where the network has another."""
    numpy: bool
    as_served: bool
    """Whether it is a tensor with just the network's shape and type, for any batch."""

    def restore(self, array: Array, rows: Rows) -> Any:
        if rows is None or rows == 1:
            if (shape := self.shapes.get(rows, array.shape)) != array.shape:
                array = array.reshape(shape)
        elif self.axis is None:
            array = array[0, ...]
        elif two := self.shapes.get(2):
            array = np.ascontiguousarray(np.moveaxis(array, 0, self.axis)) if self.axis else array
            array = array.reshape(*two[: self.axis], two[self.axis] // 2 * rows, *two[self.axis + 1 :])
        tensor = torch.from_numpy(array) if self.cast is None else torch.from_numpy(array).to(self.cast)
        return tensor.numpy() if self.numpy else tensor


@dataclass(frozen=True)
class Method:
    """It is pickled for each actor, so it holds no tensor and no part of the module."""

    name: str
    signature: inspect.Signature
    """Without annotations, and with None for each default."""
    arguments: dict[str, Nesting]
    """For each parameter: as in the example, or else its default."""
    omittable: frozenset[str]
    inputs: dict[str, tuple[int, int]]
    """Each one's batch axis, and its rank with that."""
    result: Nesting
    outputs: dict[str, _Output]
    fresh: dict[str, Callable[[int], Any]]
    """Makes the result's other values that a caller could change, or that follow the number of positions."""
    takes_unbatched: bool

    @cached_property
    def _positional(self) -> list[Nesting] | None:
        """The arguments of a call that gives just the required parameters, by position. None if those are too few."""
        positional = (p for p in self.signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
        required = [parameter.name for parameter in positional if parameter.default is parameter.empty]
        others = [parameter for parameter in self.arguments if parameter not in required]
        return [self.arguments[name] for name in required] if self.omittable.issuperset(others) else None

    @cached_property
    def _pack(self) -> Callable[[dict[str, Any]], Any]:
        """Makes the result of its parts, by name."""
        match self.result:
            case Leaf(name):
                return itemgetter(name)
            case Branch(kind, parts) if kind is tuple and len(parts) > 1:
                if len(names := [part.name for part in parts.values() if isinstance(part, Leaf)]) == len(parts):
                    return itemgetter(*names)
        return partial(unflatten, self.result)

    def call(self, client: BlockingClient, network: str | None, /, *args: Any, **kwargs: Any) -> Any:
        """An actor's thread has just slept, so each function that it enters here costs microseconds of cache misses."""
        nestings = self._positional
        if kwargs or nestings is None or len(args) != len(nestings):
            nestings, args = self._bind(args, kwargs)
        arrays: dict[str, Array] = {}
        for place, nesting in enumerate(nestings):
            self._collect(nesting, args[place], arrays)
        rows = None  # the pool checks the shapes, and that the inputs agree on this
        for name, (axis, rank) in self.inputs.items():
            if (array := arrays[name]).ndim == rank:
                rows = array.shape[axis]
                if axis:
                    array = arrays[name] = np.moveaxis(array, axis, 0)
            elif array.ndim != rank - 1 or not self.takes_unbatched:
                raise RequestError(
                    f"{self.name}: expected {name!r} to have {rank} axes, as in the example, got {list(array.shape)}"
                )
        inputs = arrays if len(arrays) > 1 else array
        values: dict[str, Any] = client.forward(inputs) if network is None else client.forward(inputs, network=network)
        for name, output in self.outputs.items():
            values[name] = torch.from_numpy(values[name]) if output.as_served else output.restore(values[name], rows)
        for name, make in self.fresh.items():
            values[name] = make(1 if rows is None else rows)
        return self._pack(values)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Nesting], tuple[Any, ...]]:
        given = self.signature.bind(*args, **kwargs).arguments
        for parameter in self.arguments:
            if parameter not in given and parameter not in self.omittable:
                raise RequestError(f"{self.name}: expected the argument {parameter!r}, as in the example")
        return [self.arguments[parameter] for parameter in given], tuple(given.values())

    def _collect(self, nesting: Nesting, value: Any, arrays: dict[str, Array]) -> None:
        if isinstance(nesting, Leaf):
            if isinstance(value, torch.Tensor):
                try:
                    arrays[nesting.name] = value.numpy()
                except (TypeError, RuntimeError):  # it is on a GPU, needs gradients, or has a type that NumPy lacks
                    arrays[nesting.name] = (value.float() if value.is_floating_point() else value).numpy(force=True)
            elif isinstance(value, np.ndarray | np.generic):
                arrays[nesting.name] = np.asarray(value)
            else:
                raise RequestError(f"{self.name}: expected a tensor for {nesting.name!r}, got {type(value).__name__}")
        elif isinstance(nesting, Constant):
            if not _same(nesting.value, value):
                got = "a tensor" if isinstance(value, torch.Tensor | np.ndarray) else reprlib.repr(value)
                raise RequestError(
                    f"{self.name}: {nesting.name!r} is fixed at {reprlib.repr(nesting.value)}, as in the example, but"
                    f" is {got}; only the example's tensors can differ between calls"
                )
        else:
            _, parts = parts_of(value) or (None, {})
            if parts.keys() != nesting.parts.keys():
                raise RequestError(
                    f"{self.name}: expected an argument with the parts {list(nesting.parts)}, as in the example, got a"
                    f" {type(value).__name__} with {list(parts)}"
                )
            for key, part in nesting.parts.items():
                self._collect(part, parts[key], arrays)


def _same(fixed: Any, value: Any) -> bool:
    """An object without an `==` of its own has another identity in each process, so its contents decide."""
    if type(fixed) in _SCALARS:
        return isinstance(value, (*_SCALARS, np.generic)) and bool(fixed == value)
    try:
        return bool(fixed == value) or pickle.dumps(fixed) == pickle.dumps(value)
    except (TypeError, ValueError, RuntimeError, AttributeError, pickle.PicklingError):
        return False


def describe_method(original: nn.Module, name: str, example: object, network: Network) -> Method:
    """Of the method that `network` was exported from."""
    recorded = Record.from_metadata(network.metadata).call
    assert recorded is not None
    with in_eval_mode(original) as module:
        call = call_like(module, name, example)
        results = _results(call)
    nesting, leaves = results[recorded.rows]
    if left_out := [output for output in leaves if output not in network.outputs]:
        raise NetworkError(
            f"{name}: the results {left_out} are sampled at random or are empty, so no network has them; share a"
            " method that returns the logits, and sample in the caller"
        )
    outputs = {}
    for output, leaf in leaves.items():
        axis, spec, numpy = recorded.outputs[output][1], network.outputs[output], isinstance(leaf, NumpyResult)
        shapes = {rows: tuple(_tensor(found[output]).shape) for rows, (_, found) in results.items()}
        cast = None if str(_tensor(leaf).dtype) == f"torch.{spec.dtype}" else _tensor(leaf).dtype
        same = all(shape == ((rows, *spec.shape) if rows else spec.shape) for rows, shape in shapes.items())
        outputs[output] = _Output(axis, shapes, cast, numpy, axis == 0 and same and cast is None and not numpy)
    values = {rows: {x.name: x.value for x in constants(found)} for rows, (found, _) in results.items() if rows}
    makers = {x.name: _maker(name, x, {rows: v[x.name] for rows, v in values.items()}) for x in constants(nesting)}
    inputs = {key: (call.arguments.axes[key], x.dim()) for key, x in call.examples.items()}
    fresh = {key: make for key, make in makers.items() if make is not None}
    return Method(name, *_parameters(call), inputs, nesting, outputs, fresh, None in results)


def _tensor(leaf: torch.Tensor | NumpyResult) -> torch.Tensor:
    return leaf.tensor if isinstance(leaf, NumpyResult) else leaf


def _results(call: Call) -> dict[Rows, tuple[Nesting, dict[str, Any]]]:
    """What the method returns for each kind of batch that it takes."""

    def run(tensors: Tensors) -> tuple[Nesting, dict[str, Any]] | None:
        with suppress(Exception), call.isolated() as (own, copies), copies:
            return flatten_result(own.result(tensors))
        return None

    found: dict[Rows, Any] = {rows: run(call.laid_out(call.repeated(rows))) for rows in (1, 2, 3)}
    if not (found[2] and found[3]):
        found[2] = found[3] = None
    # Without its batch axis, a position may mean something else, as it does to a softmax over axis 1.
    position = {name: another_position(x) for name, x in call.examples.items()}
    batched, unbatched = run(call.laid_out(position)), run({name: x[0] for name, x in position.items()})
    if batched and unbatched and batched[1].keys() == unbatched[1].keys():
        pairs = [[_tensor(side[1][name]).flatten().double() for side in (batched, unbatched)] for name in batched[1]]
        if all(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-5, equal_nan=True) for a, b in pairs):
            found[None] = unbatched
    return {rows: result for rows, result in found.items() if result}


def _maker(method: str, constant: Constant, by_rows: Mapping[int, Any]) -> Callable[[int], Any] | None:
    """None for a value that all calls can share."""
    value = constant.value
    if all(other == value for other in by_rows.values()):
        return None if isinstance(value, _SCALARS) else partial(_copy, value)
    if all(other == rows for rows, other in by_rows.items()):
        return int
    if isinstance(value, list | tuple) and all(other == value[:1] * rows for rows, other in by_rows.items()):
        return partial(_repeat, value[:1])
    raise NetworkError(f"{method}: the result {constant.name!r} differs between calls, and is not a tensor")


def _copy(value: Any, _: int) -> Any:
    return copy.deepcopy(value)


def _repeat(one: Any, rows: int) -> Any:
    return one * rows if isinstance(one[0], _SCALARS) else type(one)(copy.deepcopy(one[0]) for _ in range(rows))


def _parameters(call: Call) -> tuple[inspect.Signature, dict[str, Nesting], frozenset[str]]:
    """The fields `signature`, `arguments` and `omittable` of a Method."""
    assert isinstance(call.arguments.nesting, Branch)
    given, plain, arguments, omittable = call.arguments.nesting.parts, [], {}, set()
    for name, parameter in call.signature.parameters.items():
        default = _VARIADIC.get(parameter.kind, parameter.default)
        arguments[name] = nesting = copy.deepcopy(given[name]) if name in given else Constant(name, _portable(default))
        if name not in given or (isinstance(nesting, Constant) and _same(nesting.value, default)):
            omittable.add(name)
        has_default = parameter.default is not parameter.empty
        plain.append(parameter.replace(annotation=parameter.empty, default=None if has_default else parameter.empty))
    return inspect.Signature(plain), arguments, frozenset(omittable)


def _portable(default: object) -> object:
    """A default that actors cannot be sent, such as a lambda, can only be left out."""
    try:
        return pickle.loads(pickle.dumps(default))
    except (TypeError, AttributeError, pickle.PicklingError):
        return inspect.Parameter.empty
