"""Stands in for calls that are common in research code and that PyTorch's exporter refuses or gets wrong."""

import linecache
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, NoReturn

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from clpool.errors import NetworkError
from clpool.network.torch.replica import tensors_in

Condition = tuple[CodeType, int, int]
"""One test of a tensor's truth: the code, the instruction in it, and how often a run has been there, this time too."""

MAX_CONDITIONS = 500
"""In one run. A loop that was given a contrary answer might never end."""

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_USED_IN_MESSAGES = ("__format__", "__repr__", "__get__", "size")


def describe(condition: Condition) -> str:
    code, instruction, _ = condition
    line = next(line or 0 for start, end, line in code.co_lines() if start <= instruction < end)
    return f"`{linecache.getline(code.co_filename, line).strip()}` ({code.co_filename}, line {line})"


def too_many_branches(condition: Condition) -> NetworkError:
    return NetworkError(
        f"it branches too often on a tensor's values, as at {describe(condition)};"
        " use torch.where, and a fixed number of steps in loops"
    )


@dataclass(frozen=True)
class NumpyResult:
    """What `tensor.numpy()` gives. A method may return it, as EfficientZero's do, but not compute with it."""

    tensor: torch.Tensor

    def __getattr__(self, name: str) -> NoReturn:
        raise NetworkError(f"it uses NumPy's {name!r} on a tensor's values, which no export can follow; use PyTorch's")


def _attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """The exporter needs an axis for heads."""
    attend = functional.scaled_dot_product_attention
    if query.dim() >= 4:
        return attend(query, key, value, *args, **kwargs)
    return _attention(query[None], key[None], value[None], *args, **kwargs)[0]


def _distances(x1: Any, x2: Any, p: float = 2.0, compute_mode: str = "") -> Any:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


def _embedding(indices: Any, table: Any, *args: Any, **kwargs: Any) -> Any:
    """A negative index must fail, as in PyTorch. In ONNX it counts from the end."""
    return functional.embedding(torch.where(indices < 0, table.shape[0], indices), table, *args, **kwargs)


def _one_hot(tensor: Any, num_classes: int = -1) -> Any:
    """A class out of range must fail, as in PyTorch. In ONNX it gives zeros, so it goes through a lookup first."""
    if num_classes > 0:
        tensor = torch.arange(num_classes, device=tensor.device)[torch.where(tensor < 0, num_classes, tensor)[None]][0]
    return functional.one_hot(tensor, num_classes)


_SUBSTITUTES: dict[object, Callable[..., Any]] = {
    torch.Tensor.data.__get__: torch.Tensor.detach,
    torch.Tensor.numpy: lambda tensor, force=False: NumpyResult(tensor),
    torch.cdist: _distances,
    functional.embedding: _embedding,
    functional.one_hot: _one_hot,
    functional.scaled_dot_product_attention: _attention,
}


class Substitutes(TorchFunctionMode):  # type: ignore[misc]
    """For one run. The conditions in `answers` are answered without a look at their tensors."""

    def __init__(self, answers: Mapping[Condition, bool]) -> None:
        super().__init__()
        self.conditions: dict[Condition, bool] = {}
        self.tested: dict[Condition, torch.Tensor] = {}
        self.last_condition: Condition | None = None
        """None if a tensor has been computed or read since."""
        self.half = False
        """Whether anything was computed in fp16 or bf16, as under autocast."""
        self.conditions_before_integers = 0
        """How many had been met at the last step that took or gave integers."""
        self._answers = answers
        self._visits: Counter[tuple[CodeType, int]] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.__bool__:
            caller = sys._getframe(1)
            place = caller.f_code, caller.f_lasti
            self._visits[place] += 1
            self.last_condition = condition = (*place, self._visits[place])
            if len(self.conditions) >= MAX_CONDITIONS:
                raise too_many_branches(condition)
            self.tested[condition] = args[0]
            self.conditions[condition] = self._answers[condition] if condition in self._answers else bool(args[0])
            return self.conditions[condition]
        if getattr(function, "__name__", "") not in _USED_IN_MESSAGES:
            self.last_condition = None
        result = _SUBSTITUTES.get(function, function)(*args, **(kwargs or {}))
        if any(x.dtype in _INTEGERS for x in tensors_in((*args, *(kwargs or {}).values(), result))):
            self.conditions_before_integers = len(self.conditions)
        self.half |= isinstance(result, torch.Tensor) and result.dtype in (torch.float16, torch.bfloat16)
        return result
