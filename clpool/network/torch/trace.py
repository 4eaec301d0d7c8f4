"""Digests of the operations by which a method reaches its results, to tell whether it still does what was exported.

A digest covers an operation, its plain arguments, and the digests of its tensors. A tensor from outside the run counts
by its name alone. So any setting, hook or global that takes part changes the digests, and new weights do not. Neither
do the module's device and floating-point type, or operations that lead to no result, such as those of a logging hook.
"""

import hashlib
import traceback
from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from clpool.network.torch.arrays import checksum
from clpool.network.torch.branches import Path
from clpool.network.torch.call import Call, Tensors
from clpool.network.torch.replica import tensors_in
from clpool.network.torch.source_lines import describe_frame, users_frame
from clpool.network.torch.state import held_tensors, named_tensors, without_device
from clpool.network.torch.substitutes import Substitutes

_CONVERSIONS = frozenset(
    ["to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type", "type_as", "contiguous", "detach"]
)
_LIMITS = {
    getattr(torch.finfo(dtype), limit): limit
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    for limit in ("min", "max", "eps")
}
"""Masks and clamps take these from their tensors' type."""


@dataclass(eq=False)
class _Step:
    digest: str
    operands: Sequence["_Step"] = ()
    source: str | None = None
    """The name of a tensor from outside the run."""
    operation: str = ""
    frame: traceback.FrameSummary | None = None
    of_state: bool = False
    """Whether it follows from parameters and buffers alone."""


@dataclass
class Trace:
    digest: str
    steps: dict[str, str]
    """By digest, in order, where each operation is."""
    outside: Tensors
    """The tensors that the results depend on, and that are neither inputs nor the module's parameters and buffers."""


def trace(call: Call, inputs: Tensors, paths: Sequence[Path], outputs: Collection[str]) -> Trace:
    """Of all the paths, whichever one the inputs take."""
    registered = named_tensors(call.module)
    answers = {answer for path in paths for answer in path.items()}
    recorder, ends = _Recorder(registered), []
    for path in sorted(paths, key=lambda path: list(path.values())):
        with call.isolated() as (own, copies):
            recorder.names = held_tensors(own.module) | {id(x): f"input {name}" for name, x in inputs.items()}
            with copies, recorder:
                results = own(inputs, run := Substitutes(path))
            forks = [run.tested[at] for at, answer in path.items() if (at, not answer) in answers]
            ends += [recorder.step_of(x) for x in (*(results[name] for name in outputs), *forks)]
    needed, stack = set(ends), list(ends)
    while stack:
        found = set(stack.pop().operands) - needed
        needed |= found
        stack += found
    steps = [step for step in recorder.steps if step in needed]
    return Trace(
        _digest([step.digest for step in ends]),
        {step.digest: step.operation + describe_frame(step.frame) for step in steps if step.operation},
        {
            step.source: recorder.sources[step.source]
            for step in steps
            if step.source and step.source not in registered and not step.source.startswith("input ")
        },
    )


def _digest(parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, registered: Container[str]) -> None:
        super().__init__()
        self._registered = registered
        self.steps: list[_Step] = []
        self.sources: Tensors = {}
        self.names: dict[int, str] = {}
        """By id, of the tensors from outside the run."""
        self._known: dict[int, tuple[torch.Tensor, _Step, int]] = {}
        """Each tensor, the step that made it, and how often its memory had been written to by then."""
        self._writes: defaultdict[int, list[_Step]] = defaultdict(list)
        self._unnamed = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(sorted((kwargs or {}).items()))
        tensors = tensors_in((*args, *kwargs.values()))
        with torch._C.DisableTorchFunction():  # other modes need not see what is only read here
            operands, versions = [self.step_of(x) for x in tensors], list(map(_version, tensors))
        result = function(*args, **kwargs)
        if function is torch.Tensor.item and isinstance(result, float) and operands[0].of_state:
            # An export follows this number, so it counts by its steps, and may change with the weights.
            return 1 - int(operands[0].digest, 16) / 16 ** len(operands[0].digest) / 2
        with torch._C.DisableTorchFunction():
            written = [x for x, version in zip(tensors, versions, strict=True) if _version(x) != version]
            if (results := tensors_in([result])) or written:
                name = getattr(function, "__name__", "")
                name = function.__self__.__name__ if name == "__get__" else name
                self._record(name, (*args, *kwargs.items()), operands, results, written)
        return result

    def _record(
        self, name: str, arguments: Any, operands: list[_Step], results: list[torch.Tensor], written: list[torch.Tensor]
    ) -> None:
        if name == "_cudnn_rnn_flatten_weight":  # it only moves an LSTM's weights, and only on a GPU
            return
        if name in _CONVERSIONS and _plain(results[0].dtype) == _plain(arguments[0].dtype):
            self._note(results[0], operands[0])
            return
        plain = _plain(results[0].dtype if name in _CONVERSIONS else arguments)
        step = self._add([name, plain], operands, operation=f"`{name}`", frame=users_frame())
        for x in written:
            self._writes[_memory(x)].append(step)
        for at, x in enumerate(results):
            self._note(x, step if len(results) == 1 else self._add(at, [step]))

    def step_of(self, tensor: torch.Tensor) -> _Step:
        if id(tensor) not in self._known:
            if (name := self.names.get(id(tensor))) is None:
                name, self._unnamed = f"unnamed.{self._unnamed}", self._unnamed + 1
            self.sources[name] = tensor
            self._note(tensor, self._add([name, _plain(tensor.dtype), tuple(tensor.shape)], (), source=name))
        _, step, seen = self._known[id(tensor)]
        writes = self._writes[_memory(tensor)][seen:]
        return self._add("written", [step, *writes]) if writes else step

    def _note(self, tensor: torch.Tensor, step: _Step) -> None:
        self._known[id(tensor)] = tensor, step, len(self._writes[_memory(tensor)])

    def _add(self, what: object, operands: Sequence[_Step], **details: Any) -> _Step:
        step = _Step(_digest([what, [x.digest for x in operands]]), operands, **details)
        step.of_state = step.source in self._registered if step.source else all(x.of_state for x in operands)
        self.steps.append(step)
        return step


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else id(tensor)


def _plain(value: Any) -> object:
    """What counts of an argument. A tensor counts by its step."""
    if isinstance(value, torch.Tensor):
        return "tensor"
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, slice):
        return ["slice", _plain([value.start, value.stop, value.step])]
    if isinstance(value, np.ndarray):
        return [value.shape, checksum(value)]
    if isinstance(value, torch.dtype):
        return "float" if value.is_floating_point else str(value)
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, float):
        return _LIMITS.get(value, value)
    if isinstance(value, str | torch.device):
        return without_device(value)
    plain = value is None or value is ... or isinstance(value, int | complex | range | Enum)
    return value if plain else type(value).__name__
