"""The lowered form of a graph: buffers, and fused ops that each fill some of them.

An op visits every (`m`, `n`) of one position, and every `g` too if it is a grouped GEMM. `n` runs along the
axis that kernels put in vector lanes. The op's anchor, if it has one, computes RESULT there; its stores then write
expressions of RESULT and of other buffers. Bias, skip connections and activations are all just such expressions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from clpool.compiler.symbols import Index, Node, clamp, literal, loads, node, within
from clpool.compiler.weights import Weights
from clpool.network.graph import FLOAT, DType
from clpool.network.windows import Pair, Window

HALF: DType = np.dtype(np.float16)
LANES = 16
"""Padded rows are a multiple of this long: the widest vector, and the depth of one tensor-core product."""


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


@dataclass(eq=False)
class Buffer:
    """`rows` rows of `extent` elements, `pitch` apart, for each position. A constant exists once for them all."""

    role: Literal["input", "output", "temporary", "constant"]
    dtype: DType
    rows: int
    extent: int
    pitch: int
    padded: bool = False
    """Each row is followed by zeros, up to a multiple of LANES."""
    scale: float = 1
    """A value is what is stored times this. A power of two above 1 lets halves hold larger activations."""
    contents: Weights | None = None
    """A constant's elements, in C order."""

    @property
    def size(self) -> int:
        """Elements from one position to the next."""
        return self.rows * self.pitch

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def typed_at_run_time(self) -> bool:
        """A float input arrives as any of the travel types."""
        return self.role == "input" and self.dtype == FLOAT

    def load(self, index: Index) -> Node:
        return node("load", FLOAT if self.dtype == HALF else self.dtype, self, index)


def result(dtype: DType = FLOAT, name: str | None = None) -> Node:
    """What the op's anchor computed. A second result has the name of the template's variable that holds it."""
    return node("result", dtype, name) if name else node("result", dtype)


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Index
    value: Node


@dataclass(frozen=True)
class Reduction:
    """RESULT combines `term` over every (`r`, `k`). If `depth` is above 1, `k` takes the vector lanes from `n`."""

    kind: Literal["sum", "prod", "max", "min"]
    count: int
    k: int
    term: Node

    @property
    def values(self) -> tuple[Node, ...]:
        return (self.term,)


@dataclass(frozen=True)
class Geometry:
    """How the rows of a convolution's result slide over the rows of its source buffer."""

    source: Buffer
    offset: int
    pitch: int
    shape: Pair
    window: Window

    @property
    def places(self) -> Pair:
        return self.window.places(*self.shape)

    def element(self, row: Index, column: Index, channel: Index) -> Node:
        """An element of the source, or zero off the map."""
        (height, width), zero = self.shape, literal(0, FLOAT)
        address = (clamp(row, height) * width + clamp(column, width)) * self.pitch + channel + self.offset
        return within(row, height, within(column, width, self.source.load(address), zero), zero)


@dataclass(frozen=True, eq=False)
class Gemm:
    """RESULT sums left(g, m, t, k) * right(g, t, k, n) over the taps `t` and the depth `k`.

    `right` is an expression, or weights of shape (groups, taps, depth, columns) that each target packs its own way.
    """

    taps: int
    k: int
    left: Node
    right: Node | Weights
    geometry: Geometry | None = None
    wide: bool = False
    """Keep the weights in fp32 at any precision: Winograd's transform back magnifies their rounding."""
    exact: bool = False
    """The result leads to a comparison or a rounding, which rules out Winograd's method."""
    sensitive: bool = False
    """The result cannot bear the error of Winograd's F(4x4, 3x3) in fp32."""
    packed: dict[tuple[Weights, DType], Buffer] = field(default_factory=dict)
    """The weights in each packing made so far, which all schedules share."""

    @property
    def values(self) -> tuple[Node, ...]:
        return (self.left, self.right) if isinstance(self.right, Node) else (self.left,)


@dataclass(frozen=True)
class Depthwise:
    """RESULT sums `weight`(t, n) times channel `n` of the source, over the taps `t` of the window at `m`."""

    geometry: Geometry
    weight: Node

    @property
    def values(self) -> tuple[Node, ...]:
        return self.geometry.source.load(Index()), self.weight


@dataclass(frozen=True)
class WinogradInput:
    """Transforms the patches of `element`(y, x, n) into `target`, as (products, patches) rows. It has no stores."""

    shape: Pair
    side: int
    element: Node
    target: Buffer

    @property
    def values(self) -> tuple[Node, ...]:
        return (self.element,)


@dataclass(frozen=True)
class WinogradOutput:
    """RESULT is transformed back from `element`(e, patch, n)."""

    shape: Pair
    side: int
    element: Node

    @property
    def values(self) -> tuple[Node, ...]:
        return (self.element,)


@dataclass(frozen=True)
class WinogradBetween:
    """As WinogradOutput. `kept`, an expression of RESULT, is then transformed into `target` for the next layer."""

    shape: Pair
    side: int
    element: Node
    kept: Node
    target: Buffer

    @property
    def values(self) -> tuple[Node, ...]:
        return self.element, self.kept


@dataclass(frozen=True)
class FusedAttention:
    """RESULT is attention for head `g`, query `m` and channel `n`, with the scores kept in registers.

    query(g, m, k), key(g, s, k), value(g, s, n) and bias(g, m, s), for keys `s` and depth `k`.
    """

    keys: int
    k: int
    scale: float
    query: Node
    key: Node
    value: Node
    bias: Node

    @property
    def values(self) -> tuple[Node, ...]:
        return self.query, self.key, self.value, self.bias


@dataclass(frozen=True)
class RowNorm:
    """RESULT is `value`(m, n), less the mean of its row if `center` is set, over the root of the row's mean square."""

    value: Node
    epsilon: float
    center: bool

    @property
    def values(self) -> tuple[Node, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Merged:
    """Several ops as one. It has no RESULT: its stores are those of theirs that must reach global memory."""

    ops: "tuple[FusedOp, ...]"

    @property
    def values(self) -> tuple[Node, ...]:
        written = {buffer for op in self.ops for buffer in op.writes()}
        return tuple(load for op in self.ops for load in op.loads() if load.args[0] not in written)


Winograd = WinogradInput | WinogradOutput | WinogradBetween
Anchor = RowNorm | Reduction | Gemm | Depthwise | Winograd | FusedAttention | Merged


@dataclass(eq=False)
class FusedOp:
    label: str
    m: int
    n: int
    anchor: Anchor | None = None
    groups: int = 1
    flops: int = 0
    """For one position, as the direct method would count them."""
    stores: list[Store] = field(default_factory=list)

    @property
    def work(self) -> int:
        """Elements that one position's share reads, roughly."""
        terms = self.anchor.count * self.anchor.k if isinstance(self.anchor, Reduction) else 1
        if isinstance(self.anchor, Depthwise):  # neighbouring points share most of a window's row
            terms = self.anchor.geometry.window.size[0] + 1
        return self.groups * self.m * self.n * terms

    def loads(self) -> Iterator[Node]:
        stored = () if isinstance(self.anchor, Merged) else (store.value for store in self.stores)
        return loads(*(self.anchor.values if self.anchor else ()), *stored)

    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.args[0] for load in self.loads()))

    def writes(self) -> list[Buffer]:
        transformed = [self.anchor.target] if isinstance(self.anchor, WinogradInput | WinogradBetween) else []
        return transformed + [store.buffer for store in self.stores]
