"""The tuples, dicts, named tuples and dataclasses in which a method takes and returns its tensors."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class Leaf:
    """The place of a tensor. The names in {"state": (h, c)} are state_0 and state_1."""

    name: str


@dataclass(frozen=True)
class Constant:
    """A part that holds no tensor."""

    name: str
    value: Any


@dataclass(frozen=True)
class Branch:
    kind: Any
    """The container's class, or the TreeSpec of a class that is registered with PyTorch."""
    parts: dict[Any, "Nesting"]


Nesting = Leaf | Constant | Branch


def parts_of(value: Any) -> tuple[Any, Mapping[Any, Any]] | None:
    """A container's kind, and its parts by key, field or index. None for anything else."""
    kind = type(value)
    if isinstance(value, Mapping):
        return dict if kind is defaultdict else kind, value
    if isinstance(value, tuple | list | deque):
        return kind, dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_dataclass(value) and not isinstance(value, type):
        return kind, {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, SimpleNamespace):
        return kind, vars(value)
    if kind in pytree.SUPPORTED_NODES:
        found, spec = pytree.tree_flatten_with_path(value, is_leaf=lambda part: part is not value)
        return spec, {astuple(path[0])[0]: part for path, part in found}
    return None


def flatten(value: Any, is_leaf: Callable[[Any], bool], name: str = "") -> tuple[Nesting, list[tuple[str, Any]]]:
    """The nesting of `value`, and its leaves with their names."""
    if is_leaf(value):
        return Leaf(name), [(name, value)]
    kind, parts = parts_of(value) or (None, {})
    found = {key: flatten(part, is_leaf, f"{name}_{key}" if name else str(key)) for key, part in parts.items()}
    if leaves := [leaf for _, below in found.values() for leaf in below]:
        return Branch(kind, {key: nesting for key, (nesting, _) in found.items()}), leaves
    return Constant(name, value), []


def constants(nesting: Nesting) -> list[Constant]:
    if isinstance(nesting, Branch):
        return [constant for part in nesting.parts.values() for constant in constants(part)]
    return [nesting] if isinstance(nesting, Constant) else []


def unflatten(nesting: Nesting, values: Mapping[str, Any]) -> Any:
    """`values` has each leaf by name, and any constants that are to be replaced."""
    if isinstance(nesting, Leaf):
        return values[nesting.name]
    if isinstance(nesting, Constant):
        return values.get(nesting.name, nesting.value)
    kind, parts = nesting.kind, [unflatten(part, values) for part in nesting.parts.values()]
    if kind is tuple:
        return tuple(parts)
    if not isinstance(kind, type):
        return pytree.tree_unflatten(parts, kind)
    if issubclass(kind, tuple | list | deque):
        return getattr(kind, "_make", kind)(parts)
    named = dict(zip(nesting.parts, parts, strict=True))
    if issubclass(kind, Mapping):
        make: Callable[..., Any] = kind
        return make(**named) if is_dataclass(kind) else make(named)
    container = kind.__new__(kind)  # its fields have been through __post_init__ once
    for key, part in named.items():
        object.__setattr__(container, key, part)
    return container
