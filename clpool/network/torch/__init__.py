"""Runs PyTorch modules, to take their weights and to check networks against them. This file imports no PyTorch."""

import sys
from typing import Any, Protocol, TypeGuard


class Module(Protocol):
    """Stands for `torch.nn.Module` in annotations, so that they need no PyTorch."""

    def named_modules(self) -> Any: ...

    def state_dict(self) -> Any: ...


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_module(source: object) -> TypeGuard[Module]:
    torch = sys.modules.get("torch")  # a program that has a module has imported it
    return torch is not None and isinstance(source, torch.nn.Module)
