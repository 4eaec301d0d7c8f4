"""Reuses a plan for new weights, so that a swap only lowers the graph and packs the weights.

Whether a plan fits is judged on the lowered form, since folding and the types of constants can depend on values.
"""

import hashlib
import io
import pickle
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from clpool.compiler.compile import Compiler
from clpool.compiler.ops import Buffer
from clpool.compiler.plan import Plan
from clpool.network.graph import Array

_MOST_TEMPLATES = 16

_Step = tuple[int, int, Callable[[Array], Array] | None]
"""How a constant is made: its offset, its place among a graph's values, and how an array there is packed."""


@dataclass(frozen=True)
class Planned:
    outline: Plan
    """It may lack its weights."""
    with_weights: Callable[[], Plan]


class Plans:
    """Remembers the latest plans, without their weights. Any thread may use it."""

    def __init__(self) -> None:
        self._templates: dict[Hashable, tuple[Plan, list[_Step]]] = {}
        self._lock = threading.Lock()

    def plan(self, compiler: Compiler, max_batch: int, tuning: Mapping[str, str]) -> Planned:
        """The compiler must not have planned yet."""
        target, (digest, values) = compiler.target, _fingerprint(compiler)
        key = digest, target.name, target.caps, target.real, target.quick, max_batch, frozenset(tuning.items())
        if template := self._templates.get(key):
            return Planned(template[0], partial(_fill, *template, values))
        plan = compiler.plan(compiler.batch_limits(max_batch), tuning)
        if (recipe := _recipe(compiler, values)) is not None:
            with self._lock:
                self._templates[key] = replace(plan, weights=()), recipe
                if len(self._templates) > _MOST_TEMPLATES:
                    del self._templates[next(iter(self._templates))]
        return Planned(plan, lambda: plan)


def _fingerprint(compiler: Compiler) -> tuple[Hashable, list[Array | Buffer]]:
    """A digest of all in the lowered graph but its values, and those values in a fixed order."""
    file, values = io.BytesIO(), list[Array | Buffer]()
    try:
        _Stripper(file, values).dump(compiler._lowered)
    except RecursionError:
        return object(), []
    return hashlib.sha256(file.getbuffer()).digest(), values


class _Stripper(pickle.Pickler):
    """Pickle walks the ops, and numbers shared objects. What it writes is only hashed, never loaded."""

    def __init__(self, file: io.BytesIO, values: list[Array | Buffer]) -> None:
        super().__init__(file, protocol=5)
        self._values = values

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, np.ndarray):
            self._values.append(thing)
            return str, (repr((thing.shape, thing.dtype)),)
        if isinstance(thing, Buffer) and thing.contents:
            self._values.append(thing)
            return str, (repr(replace(thing, contents=None, packed_from=None)),)
        return NotImplemented


def _recipe(compiler: Compiler, values: Sequence[Array | Buffer]) -> list[_Step] | None:
    """None if a constant was made in some way that cannot be repeated."""
    places, recipe = {id(value): place for place, value in enumerate(values)}, list[_Step]()
    for buffer, offset in compiler._offsets.items():
        source, pack = buffer.packed_from or (buffer, None)
        if id(source) not in places:
            return None
        recipe.append((offset, places[id(source)], pack))
    return recipe


def _fill(plan: Plan, recipe: Sequence[_Step], values: Sequence[Array | Buffer]) -> Plan:
    def contents(step: _Step) -> tuple[int, Array]:
        offset, place, pack = step
        if isinstance(value := values[place], Buffer):
            assert value.contents is not None
            return offset, value.contents()
        assert pack is not None
        return offset, pack(value)

    with ThreadPoolExecutor(thread_name_prefix="clpool-pack") as packers:
        return replace(plan, weights=tuple(packers.map(contents, recipe)))
