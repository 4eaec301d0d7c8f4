"""Decides where each tensor lives, and which fused op writes it.

A view or a pointwise result is only an expression until something needs it in memory. It is then stored by the
op that computes its operands, if each element needs just that op's element; failing that, by an op of its own.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from clpool.compiler.elements import Point, element, reshaped
from clpool.compiler.numerics import Numerics
from clpool.compiler.ops import HALF, LANES, Buffer, FusedOp, Store, result, round_up
from clpool.compiler.passes import is_weight
from clpool.compiler.symbols import Index, Node, Substitution, find, flatten, literal, loads, unflatten, variable
from clpool.compiler.weights import Weights
from clpool.network.graph import FLOAT, DType, Shape, Tensor, static_value
from clpool.network.movement import Reshape, Transpose
from clpool.network.pointwise import Apply, Cast

HALF_FROM = 4096  # smaller tensors stay in fp32, which costs nothing and keeps the range of sums and statistics
_MAX_STORES = 12  # with the limit on an expression's depth, this bounds the size of one kernel


def without(items: Sequence[int], axis: int) -> Shape:
    return (*items[:axis], *items[axis + 1 :])


def point(shape: Shape, axis: int, row: Index, lane: Index) -> Point:
    """The point at `lane` along one axis, and at `row` through all the others in order."""
    rest = unflatten(row, without(shape, axis))
    return (*rest[:axis], lane, *rest[axis:]) if shape else ()


def extent_of(shape: Shape, axis: int) -> int:
    return shape[axis] if shape else 1


@dataclass(frozen=True)
class Placement:
    """A tensor in a buffer, with `axis` along the rows and its other axes, in order, numbering them."""

    buffer: Buffer
    shape: Shape
    axis: int

    def address(self, at: Point) -> Index:
        if not at:
            return Index()
        row = flatten([*at[: self.axis], *at[self.axis + 1 :]], without(self.shape, self.axis))
        return row * self.buffer.pitch + at[self.axis]


class Fuser:
    def __init__(
        self,
        real: DType,
        skew_up_to: int,
        numerics: Numerics,
        scale: float,
        statics: Mapping[Tensor, int],
        narrow: Collection[Tensor],
    ) -> None:
        """Padded rows of at most `skew_up_to` elements get 8 more, which spreads them over local memory's banks."""
        self.real = real
        self.numerics = numerics
        self._scale = scale
        self._statics = statics
        self._narrow = narrow
        self._skew_up_to = skew_up_to
        self._placements: dict[Tensor, Placement] = {}
        self._homes: dict[Tensor, tuple[FusedOp, Point]] = {}
        self._constants: dict[tuple[Tensor, int], Placement] = {}
        self._writers: dict[Buffer, FusedOp] = {}
        self._order: dict[FusedOp, int] = {}
        self._clock = count()
        self._read: set[FusedOp] = set()

    def ops(self) -> list[FusedOp]:
        """The ops in a valid order, less the stores that nothing reads."""
        needed: set[Buffer] = set()
        kept = []
        for op in sorted(self._order, key=self._order.__getitem__, reverse=True):
            op.stores = [s for s in op.stores if s.buffer in needed or s.buffer.role == "output"]
            if op.stores or needed.intersection(op.writes()):
                needed.update(op.reads())
                kept.append(op)
        return kept[::-1]

    def read(self, tensor: Tensor, at: Point) -> Node:
        if placement := self._placements.get(tensor):
            return placement.buffer.load(placement.address(at))
        if not tensor.static:
            return element(tensor, at, self.read)
        if tensor.size == 1 and not is_weight(tensor):
            return literal(static_value(tensor).item(), tensor.dtype)
        lanes = [axis for name in "nk" for axis, index in enumerate(at) if name in index.free]
        placement = self._constant(tensor, lanes[-1] if lanes else max(tensor.rank - 1, 0))
        return placement.buffer.load(placement.address(at))

    def weights(self, tensor: Tensor) -> Weights:
        """The tensor must be one that the graph reads. Any other has to be made by a pass, in prepare.py."""
        return Weights(self._statics[tensor], tensor.shape)

    def place(self, tensor: Tensor, placement: Placement) -> None:
        self._placements[tensor] = placement

    def temporary(self, tensor: Tensor, axis: int, *, padded: bool, dtype: DType | None = None) -> Placement:
        extent = extent_of(tensor.shape, axis)
        if dtype is None:
            large = tensor.size >= HALF_FROM or (padded and tensor.size > extent)
            dtype = self.real if tensor.dtype == FLOAT and large and tensor not in self.numerics.wide else tensor.dtype
        pitch = round_up(extent, LANES) if padded else extent
        if padded and pitch <= self._skew_up_to and tensor.size > extent:
            pitch += 8
        scale = self._scale if dtype == HALF else 1
        buffer = Buffer("temporary", dtype, tensor.size // extent, extent, pitch, padded, scale)
        return Placement(buffer, tensor.shape, axis)

    def add(self, op: FusedOp) -> None:
        self._order[op] = next(self._clock)
        self._note(op)

    def add_anchor(self, op: FusedOp, tensor: Tensor, at: Point, placement: Placement) -> None:
        """Add an op whose anchor computes the tensor's element at that point."""
        self.add(op)
        self._store(op, tensor, at, placement, result(tensor.dtype))

    def add_store(self, op: FusedOp, buffer: Buffer, index: Index) -> None:
        """Add an op whose anchor's result is no tensor of the graph."""
        op.stores.append(Store(buffer, index, result()))
        self.add(op)

    def materialise(self, tensor: Tensor, placement: Placement | None = None) -> None:
        """Have the tensor written to the placement or, without one, to a layout that suits what it reads."""
        if placement is None:
            axis, padded = self.lane_axis(tensor)
            placement = self.temporary(tensor, axis, padded=padded and tensor.dtype == FLOAT)
        if self._fuse(tensor, placement):
            return
        columns = extent_of(tensor.shape, placement.axis)
        op = FusedOp("map", tensor.size // columns, columns)
        at = point(tensor.shape, placement.axis, variable("m", op.m), variable("n", columns))
        self.add(op)
        self._store(op, tensor, at, placement, self.read(tensor, at))

    def precompute(self, tensor: Tensor, axis: int, operands: int = 1) -> None:
        """Have arithmetic on up to so many ops' results done in an epilogue, and not by each tile that reads it."""
        extent = tensor.shape[axis]
        value = self.read(
            tensor, point(tensor.shape, axis, variable("m", tensor.size // extent), variable("k", extent))
        )
        varying = [load for load in loads(value) if load.args[0].role != "constant"]
        if value.op != "load" and 0 < len(varying) <= operands:
            self._fuse(tensor, self.temporary(tensor, axis, padded=False))

    def matrix(self, tensor: Tensor, axis: int) -> tuple[Buffer, int, int]:
        """The buffer, offset and pitch of the tensor as evenly spaced, zero-padded rows. Copies it if need be."""
        extent = tensor.shape[axis]
        rows = tensor.size // extent
        row, lane = variable("m", rows), variable("k", extent)
        value = self.read(tensor, point(tensor.shape, axis, row, lane))
        if value.op == "load":
            buffer, index = value.args
            pitch = buffer.size // rows
            whole = buffer.padded and (buffer.extent, buffer.pitch, index.offset) == (extent, pitch, 0)
            if (
                (buffer.role, buffer.dtype, buffer.size) == ("temporary", self.real, rows * pitch)
                and index == row * pitch + lane + index.offset
                and (whole or (extent % LANES == 0 and math.gcd(pitch, index.offset) % 8 == 0))
            ):
                return buffer, index.offset, pitch
        placement = self.temporary(tensor, axis, padded=True, dtype=self.real)
        self.materialise(tensor, placement)
        return placement.buffer, 0, placement.buffer.pitch

    def lane_axis(self, tensor: Tensor, avoid: Sequence[int] = ()) -> tuple[int, bool]:
        """The axis along which the tensor's operands are best read as vectors, and whether they are padded there."""
        names = [f"axis{axis}" for axis in range(tensor.rank)]
        value = self.read(tensor, tuple(map(variable, names, tensor.shape)))
        operands = [load.args for load in loads(value) if load.args[0].role != "constant"]
        middle = {name: Index((), (extent - 1) // 4 * 2) for name, extent in zip(names, tensor.shape, strict=True)}
        here = Substitution(middle)
        ranked = []
        for axis, (name, extent) in enumerate(zip(names, tensor.shape, strict=True)):
            there = Substitution({**middle, name: middle[name] + 1})
            strides = [(buffer, there.index(index) - here.index(index)) for buffer, index in operands]
            scattered = sum(buffer.size for buffer, stride in strides if stride not in (Index(), Index((), 1)))
            along = [buffer for buffer, stride in strides if stride == Index((), 1)]
            preference = (extent > 1, -scattered, min(extent, 8), axis not in avoid, len(along), axis)
            ranked.append((preference, axis, any(buffer.padded for buffer in along)))
        return max(ranked)[1:] if ranked else (0, False)

    def _fuse(self, tensor: Tensor, placement: Placement) -> bool:
        """Store the tensor in the epilogue of an op that visits its elements, if there is one."""
        for op, at in sorted(self._find_homes(tensor), key=lambda home: -self._order[home[0]]):
            if value := self._inside(op, self.read(tensor, at)):
                self._store(op, tensor, at, placement, value)
                return True
        return False

    def _constant(self, tensor: Tensor, axis: int) -> Placement:
        if (tensor, axis) not in self._constants:
            extent = extent_of(tensor.shape, axis)
            weights = self.weights(tensor)
            rows = (weights.move_axis(axis, -1) if tensor.rank else weights).reshape(-1, extent)
            pitch = round_up(extent, LANES) if extent > 4 or rows.size == extent else extent
            dtype = HALF if tensor in self._narrow else tensor.dtype
            buffer = Buffer("constant", dtype, rows.shape[0], extent, pitch, contents=rows.pad(pitch))
            self._constants[tensor, axis] = Placement(buffer, tensor.shape, axis)
        return self._constants[tensor, axis]

    def _find_homes(self, tensor: Tensor) -> Iterator[tuple[FusedOp, Point]]:
        """Ops that visit each of the tensor's elements once, with the point that they visit."""
        if tensor in self._placements or tensor.static:
            yield from [self._homes[tensor]] if tensor in self._homes else []
        elif isinstance(tensor.op, Transpose):
            for op, at in self._find_homes(tensor.inputs[0]):
                yield op, tuple(at[axis] for axis in tensor.op.order)
        elif isinstance(tensor.op, Reshape | Apply | Cast):
            for x in dict.fromkeys(x for x in tensor.inputs if x.size == tensor.size):
                for op, at in self._find_homes(x):
                    yield op, reshaped(at, x, tensor)

    def _inside(self, op: FusedOp, value: Node) -> Node | None:
        """The value as the op would compute it, or None if it cannot. May move the op later."""
        own = {store.buffer.load(store.index): store.value for store in op.stores}
        writers = [self._writers.get(load.args[0]) for load in loads(value) if load not in own]
        fused = Substitution({}, own).value(value)
        indexed = any("result" in lookup.free for lookup in find("lookup", fused))
        if op in writers or indexed or len(own) >= _MAX_STORES:
            return None
        if any(writer and self._order[writer] > self._order[op] for writer in writers):
            if op in self._read:
                return None
            self._order[op] = next(self._clock)
        return fused

    def _store(self, op: FusedOp, tensor: Tensor, at: Point, placement: Placement, value: Node) -> None:
        op.stores.append(Store(placement.buffer, placement.address(at), value))
        self._note(op)
        if placement.buffer.role != "output" or tensor not in self._placements:
            self._placements[tensor] = placement
            self._homes[tensor] = op, at

    def _note(self, op: FusedOp) -> None:
        self._writers.update(dict.fromkeys(op.writes(), op))
        self._read.update(self._writers[buffer] for buffer in op.reads() if buffer in self._writers)
