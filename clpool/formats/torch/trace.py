"""Digests of the operations by which a method reaches its results, to tell whether it still does what was exported.

A digest covers an operation, its plain arguments, and the digests of its tensors. A tensor from outside the run counts
by its name alone. So any setting, hook or global that takes part changes the digests, and new weights do not. Neither
do the module's device and floating-point type, or operations that lead to no result, such as those of a logging hook.
"""

import hashlib
import traceback
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from clpool.formats.torch.arrays import checksum
from clpool.formats.torch.branches import Path
from clpool.formats.torch.call import Call, Tensors
from clpool.formats.torch.eval_mode import preserved, tensors_in
from clpool.formats.torch.source_lines import describe_frame, users_frame
from clpool.formats.torch.state import held_objects, named_tensors, without_device
from clpool.formats.torch.substitutes import Substitutes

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
    names = {id(x): name for name, x in held_objects(call.module) if isinstance(x, torch.Tensor)}
    names |= {id(x): name for name, x in reversed(registered.items())}
    names |= {id(x): f"input {name}" for name, x in inputs.items()}
    answers = {answer for path in paths for answer in path.items()}
    recorder, ends = _Recorder(names), []
    for path in sorted(paths, key=lambda path: list(path.values())):
        with preserved(call.module) as copies, copies, recorder:
            results = call(inputs, run := Substitutes(path))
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
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.sources: Tensors = {}
        self._names = names
        self._known: dict[int, tuple[torch.Tensor, _Step, int]] = {}
        """Each tensor, the step that made it, and how often its memory had been written to by then."""
        self._writes: defaultdict[int, list[_Step]] = defaultdict(list)
        self._unnamed = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = list(tensors_in((args, kwargs)))
        operands, versions = [self.step_of(x) for x in tensors], list(map(_version, tensors))
        result = function(*args, **(kwargs or {}))
        results = list(tensors_in(result))
        written = [x for x, version in zip(tensors, versions, strict=True) if _version(x) != version]
        if not results and not written:
            return result
        name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
        if name in _CONVERSIONS and _plain(result.dtype) == _plain(args[0].dtype):
            self._note(result, operands[0])
            return result
        plain = _plain(result.dtype if name in _CONVERSIONS else (args, sorted((kwargs or {}).items())))
        step = self._add([name, plain], operands, operation=f"`{name}`", frame=users_frame())
        for x in written:
            self._writes[_memory(x)].append(step)
        for at, x in enumerate(results):
            self._note(x, step if len(results) == 1 else self._add(at, [step]))
        return result

    def step_of(self, tensor: torch.Tensor) -> _Step:
        if id(tensor) not in self._known:
            if (name := self._names.get(id(tensor))) is None:
                name, self._unnamed = f"unnamed.{self._unnamed}", self._unnamed + 1
            self.sources[name] = tensor
            self._note(tensor, self._add([name, _plain(tensor.dtype), tuple(tensor.shape)], (), source=name))
        _, step, seen = self._known[id(tensor)]
        writes = self._writes[_memory(tensor)][seen:]
        return self._add("written", [step, *writes]) if writes else step

    def _note(self, tensor: torch.Tensor, step: _Step) -> None:
        self._known[id(tensor)] = tensor, step, len(self._writes[_memory(tensor)])

    def _add(self, what: object, operands: Sequence[_Step], **details: Any) -> _Step:
        self.steps.append(step := _Step(_digest([what, [x.digest for x in operands]]), operands, **details))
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
