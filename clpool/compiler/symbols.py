"""Symbolic indices and values: what a kernel computes for one element, before it is C.

An Index is a linear sum of integer nodes. It simplifies as it is built, using the range of each variable, so
that reshapes and transposes cancel and unit strides can be seen. Nodes are interned: equal means identical.
"""

import math
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from clpool.network.graph import BOOL, DType

INDEX: DType = np.dtype(np.int32)


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    args: tuple[Any, ...]
    dtype: DType
    free: frozenset[str]
    """The variables that it depends on, and "result" if it depends on what an op's anchor computed."""
    rank: int
    """Orders the terms of a sum alike in every process, so that equal graphs give equal source."""

    @cached_property
    def below(self) -> Mapping[str, dict["Node", None]]:
        """By kind, the nodes that it depends on, depth first. A planner asks for them again and again."""
        found: dict[str, dict[Node, None]] = {}
        stack = [self]
        while stack:
            if (current := stack.pop()) in found.get(current.op, ()):
                continue
            if current is not self:
                found.setdefault(current.op, {})[current] = None
            for arg in reversed(current.args):
                if isinstance(arg, Node):
                    stack.append(arg)
                elif isinstance(arg, Index):
                    stack.extend(atom for atom, _ in arg.terms)
        return found


_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def node(op: str, dtype: DType, *args: Any) -> Node:
    found = _interned.get((op, dtype, args))
    if found is None:
        symbolic = [arg for arg in args if isinstance(arg, Node | Index)]
        free = frozenset([args[0]] if op == "variable" else [op] if op == "result" else ()).union(
            *(arg.free for arg in symbolic)
        )
        parts = [
            arg.rank if isinstance(arg, Node | Index) else arg if isinstance(arg, int | str) else 0 for arg in args
        ]
        found = _interned[op, dtype, args] = Node(op, args, dtype, free, zlib.crc32(repr((op, parts)).encode()))
    return found


@dataclass(frozen=True)
class Index:
    """offset + the sum of factor * atom. An atom's last argument is the count of its values, from zero up."""

    terms: tuple[tuple[Node, int], ...] = ()
    offset: int = 0

    @property
    def low(self) -> int:
        return self.offset + sum(min(0, factor * (atom.args[-1] - 1)) for atom, factor in self.terms)

    @property
    def high(self) -> int:
        return self.offset + sum(max(0, factor * (atom.args[-1] - 1)) for atom, factor in self.terms)

    @property
    def free(self) -> frozenset[str]:
        return frozenset().union(*(atom.free for atom, _ in self.terms))

    @property
    def rank(self) -> int:
        return hash((self.offset, *((atom.rank, factor) for atom, factor in self.terms)))

    @property
    def alignment(self) -> int:
        """The largest number known to divide every value; 0 for the index 0."""
        return math.gcd(self.offset, *(factor for _, factor in self.terms))

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return _sum([*self.terms, *other.terms], self.offset + other.offset)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, scale: int) -> "Index":
        return _sum([(atom, factor * scale) for atom, factor in self.terms], self.offset * scale)

    def __floordiv__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole, rest
        for unit in sorted({math.gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
            coarse, fine = rest._split(unit)
            if fine.high < unit:
                quotient, remainder = divmod(coarse, divisor // unit)
                return whole + quotient, remainder * unit + fine
        return whole + _quotient(rest, divisor), _remainder(rest, divisor)

    def _split(self, unit: int) -> tuple["Index", "Index"]:
        """(a, b) with self = a * unit + b, where b is never negative."""
        rest = Index(tuple(term for term in self.terms if term[1] % unit), self.offset)
        carried = rest.low // unit
        whole = Index(tuple((atom, factor // unit) for atom, factor in self.terms if factor % unit == 0), carried)
        return whole, rest - carried * unit

    def _lone(self, op: str) -> "tuple[Index, int] | None":
        """The dividend and divisor, if the index is one quotient or remainder, as `op` says, and nothing else."""
        if len(self.terms) == 1 and self.offset == 0 and self.terms[0][1] == 1 and self.terms[0][0].op == op:
            return self.terms[0][0].args[:2]
        return None


def _atom(op: str, *args: Any) -> Index:
    return Index(((node(op, INDEX, *args), 1),)) if args[-1] > 1 else Index()


def _quotient(index: Index, divisor: int) -> Index:
    if (inner := index._lone("quotient")) is not None:
        return inner[0] // (inner[1] * divisor)
    if (inner := index._lone("remainder")) is not None and inner[1] % divisor == 0:
        return inner[0] // divisor % (inner[1] // divisor)
    return _atom("quotient", index, divisor, index.high // divisor + 1)


def _remainder(index: Index, divisor: int) -> Index:
    if (inner := index._lone("remainder")) is not None and inner[1] % divisor == 0:
        return inner[0] % divisor
    return _atom("remainder", index, divisor)


def _sum(terms: Iterable[tuple[Node, int]], offset: int) -> Index:
    factors: dict[Node, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    for atom, factor in factors.items():
        if factor and atom.op == "remainder":  # x // d * d + x % d is x
            whole, divisor = atom.args
            quotient = _quotient(whole, divisor)
            if quotient.terms and all(factors.get(a) == f * divisor * factor for a, f in quotient.terms):
                gone = {atom, *(a for a, _ in quotient.terms)}
                kept = [term for term in factors.items() if term[0] not in gone]
                joined = [(a, f * factor) for a, f in whole.terms]
                return _sum(kept + joined, offset + (whole.offset - quotient.offset * divisor) * factor)
    kept = [term for term in factors.items() if term[1]]
    return Index(tuple(sorted(kept, key=lambda term: (-abs(term[1]), term[0].rank))), offset)


def variable(name: str, extent: int) -> Index:
    return _atom("variable", name, extent)


def clamp(index: Index, extent: int) -> Index:
    """The nearest of 0 to extent - 1."""
    if index.high <= 0 or index.low >= extent - 1:
        return Index((), 0 if index.high <= 0 else extent - 1)
    return index if index.low >= 0 and index.high < extent else _atom("clamp", index, extent)


def lookup(value: Node, extent: int) -> Index:
    """An integer value used as an index: negative ones count from the end, and the rest is clamped."""
    return _atom("lookup", value, extent)


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    flat = Index()
    for part, extent in zip(index, shape, strict=True):
        flat = flat * extent + part
    return flat


def unflatten(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    parts = []
    for extent in reversed(shape[1:]):
        flat, part = divmod(flat, extent)
        parts.append(part)
    return (flat if shape[0] > 1 else Index(), *reversed(parts)) if shape else ()


def literal(value: float, dtype: DType) -> Node:
    return node("literal", dtype, repr(np.asarray(value).astype(dtype).item()))


def within(index: Index, extent: int, inside: Node, outside: Node) -> Node:
    """`inside` where the index is one of 0 to extent - 1, and `outside` elsewhere."""
    if index.low >= 0 and index.high < extent:
        return inside
    if index.high < 0 or index.low >= extent:
        return outside
    return node("where", inside.dtype, node("within", BOOL, index, extent), inside, outside)


class Substitution:
    """Rebuilds expressions with some variables or atoms replaced by indices, and some nodes by others."""

    def __init__(
        self,
        variables: Mapping[str, Index],
        nodes: Mapping[Node, Node] | None = None,
        atoms: Mapping[Node, Index] | None = None,
    ) -> None:
        self._variables = variables
        self._values = dict(nodes or {})
        self._atoms = dict(atoms or {})

    def index(self, index: Index) -> Index:
        parts = [(self._atom(atom), factor) for atom, factor in index.terms]
        terms = [(atom, inner * factor) for part, factor in parts for atom, inner in part.terms]
        return _sum(terms, index.offset + sum(part.offset * factor for part, factor in parts))

    def value(self, value: Node) -> Node:
        if value not in self._values:
            args = [
                self.value(arg) if isinstance(arg, Node) else self.index(arg) if isinstance(arg, Index) else arg
                for arg in value.args
            ]
            self._values[value] = node(value.op, value.dtype, *args)
        return self._values[value]

    def _atom(self, atom: Node) -> Index:
        if atom not in self._atoms:
            first, second = atom.args[:2]
            match atom.op:
                case "variable":
                    result = self._variables.get(first, Index(((atom, 1),)))
                case "quotient":
                    result = self.index(first) // second
                case "remainder":
                    result = self.index(first) % second
                case "clamp":
                    result = clamp(self.index(first), second)
                case _:
                    result = lookup(self.value(first), second)
            self._atoms[atom] = result
        return self._atoms[atom]


def unclamped(index: Index, guards: Iterable[Node]) -> Index:
    """The index as it is wherever these `within` conditions hold."""
    return Substitution({}, atoms={node("clamp", INDEX, *guard.args): guard.args[0] for guard in guards}).index(index)


def loads(*roots: Node) -> Iterator[Node]:
    """Every distinct load in the expressions, those inside indices included. A load's args are (buffer, index)."""
    return find("load", *roots)


def find(op: str, *roots: Node) -> Iterator[Node]:
    """Every distinct node of one kind in the expressions, those inside indices included."""
    found: dict[Node, None] = {}
    for root in roots:
        if root.op == op:
            found[root] = None
        found |= root.below.get(op, {})
    return iter(found)
