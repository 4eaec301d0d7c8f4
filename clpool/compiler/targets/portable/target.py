"""Tiled OpenCL C 1.2, for any GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from clpool.compiler import winograd
from clpool.compiler.function import DeviceFunction, DoesNotFit, LaunchContext
from clpool.compiler.ops import Depthwise, FusedOp, Gemm, Reduction, WinogradInput, WinogradOutput, ceil_div, round_up
from clpool.compiler.plan import DeviceCaps, Work
from clpool.compiler.symbols import Node, flatten, variable
from clpool.compiler.targets.base import LaunchStrategy, Target, packed, pad_to, shares_right, tuning_key
from clpool.network.graph import FLOAT, DType
from clpool.network.windows import Pair


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.own_rows * self.own_columns)

    @property
    def scratch(self) -> int:
        return 4 * self.depth * (self.rows + 4 + self.columns)

    def __str__(self) -> str:
        return "{}x{}x{} by {}x{}".format(*self)


_MOST_CANDIDATES = 6
_TILES = [
    Tile(64, 128, 16, 8, 8),
    Tile(128, 64, 16, 8, 8),
    Tile(64, 128, 8, 8, 8),
    Tile(128, 128, 8, 8, 8),
    Tile(64, 96, 16, 4, 12),
    Tile(64, 64, 16, 8, 4),
    Tile(64, 64, 16, 4, 4),
    Tile(128, 32, 16, 8, 4),
    Tile(64, 32, 32, 4, 4),
    Tile(32, 64, 32, 4, 4),
    Tile(32, 32, 32, 4, 4),
    Tile(128, 8, 16, 4, 4),
]
_SMALL_TILES = [Tile(32, 16, 8, 4, 4), Tile(16, 16, 8, 4, 4), Tile(8, 8, 4, 4, 4), Tile(4, 4, 4, 4, 4)]
"""For devices whose work-groups or local memory are too small for any of those. The last runs anywhere."""


class Portable(Target):
    name = "portable"
    width = 4

    def __init__(self, caps: DeviceCaps, real: DType, quick: bool) -> None:
        super().__init__(caps, real, quick)
        self.threads = min(256, 1 << caps.max_threads.bit_length() - 1)
        self.span = 2 * self.threads

    def batch_limits(self, ops: Sequence[FusedOp], max_batch: int) -> list[int]:
        return [limit for limit in (4, 32) if 2 * limit <= max_batch] + [max_batch]

    def strategies(self, ops: Sequence[FusedOp], limit: int) -> Sequence[LaunchStrategy]:
        room = min(8 << 10, self.caps.local_bytes // 4)
        return [LaunchStrategy(threads, 1, False, room) for threads in (self.threads, self.threads // 2) if threads]

    def joins(self, op: FusedOp, strategy: LaunchStrategy, limit: int) -> bool:
        """One work-group to a position is too few for a large op, unless the batch brings many."""
        most = 1 << 18 if limit >= self.caps.compute_units else 1 << 16
        return isinstance(op.anchor, Reduction | Depthwise | None) and op.work <= most

    def splits_winograd(self, op: FusedOp) -> bool:
        return (
            not self.quick and isinstance(op.anchor, Gemm) and winograd.saving(op) > 2 and min(op.anchor.k, op.n) >= 96
        )

    def winograd_side(self, places: Pair) -> int:
        """Larger patches need more registers, and lose a little of fp32's precision, which fp16 does not have."""
        sides = (4,) if self.real == FLOAT or self.caps.max_accumulators < 64 else (4, 5)
        return min(sides, key=lambda side: winograd.products(places, side))

    def heavy_function(self, op: FusedOp, context: LaunchContext) -> DeviceFunction:
        if isinstance(op.anchor, Gemm):
            return self._gemm(op, op.anchor, context)
        assert isinstance(op.anchor, WinogradInput | WinogradOutput)
        return self._transform(op, op.anchor, context)

    def _gemm(self, op: FusedOp, anchor: Gemm, context: LaunchContext) -> DeviceFunction:
        def work(tile: Tile) -> Work:
            stride = op.m if shares_right(anchor) else round_up(op.m, tile.rows)
            return Work(stride, tile.rows, op.groups * ceil_div(op.n, tile.columns))

        def cost(tile: Tile) -> float:
            # A compute unit runs about 256 work-items at full speed; fewer take as long as that many.
            load = max(256, ceil_div(work(tile).groups(context.batch), self.caps.compute_units) * tile.threads)
            own = tile.own_rows * tile.own_columns + 2 * (tile.own_rows + tile.own_columns)
            fetch = 24 * (tile.rows + tile.columns) / tile.threads
            barriers = tile.threads / tile.depth  # while a large work-group waits, there are few others to run
            return load * (own + fetch + barriers) * round_up(anchor.k, tile.depth)

        def fits(tile: Tile) -> bool:
            allowed = tile.threads <= self.caps.max_threads and context.threads in (None, tile.threads)
            spills = tile.own_rows * tile.own_columns > self.caps.max_accumulators
            return allowed and not spills and tile.scratch <= context.scratch

        fitting = list(filter(fits, _TILES)) or list(filter(fits, _SMALL_TILES))
        if not fitting:
            raise DoesNotFit
        if self.quick:  # a work-item's accumulators are unrolled, so few of them make a short program
            fitting = [tile for tile in fitting if tile.own_rows * tile.own_columns == 16] or fitting
        tile = context.choose(tuning_key(op), sorted(fitting, key=cost)[:_MOST_CANDIDATES])
        function = DeviceFunction(op, context, "portable/gemm.cl", tile.threads, work(tile), tile.scratch)
        function.saving = op.flops / (2 * op.groups * op.m * op.n * anchor.taps * anchor.k)
        function.reader("LEFT", anchor.left, "gmt", ("k", anchor.k), 4)
        function.reader("RIGHT", self.right_operand(op, anchor), "gtd", ("n", op.n), 4)
        function.epilogue(4)
        function.define(
            STRIDE=work(tile).units,
            TAPS=anchor.taps,
            DEPTH=anchor.k,
            TILE_ROWS=tile.rows,
            TILE_COLUMNS=tile.columns,
            TILE_DEPTH=tile.depth,
            OWN_ROWS=tile.own_rows,
            OWN_COLUMNS=tile.own_columns,
        )
        return function

    def right_operand(self, op: FusedOp, anchor: Gemm) -> Node:
        if isinstance(anchor.right, Node):
            return anchor.right
        shape = (op.groups, anchor.taps, anchor.k, round_up(op.n, 4))
        dtype = FLOAT if anchor.wide else self.real
        weights = packed(anchor, "rows", math.prod(shape), dtype, lambda right: pad_to(right, shape[-1]))
        return weights.load(flatten(list(map(variable, "gtdn", (*shape[:3], op.n))), shape))

    def _transform(self, op: FusedOp, anchor: WinogradInput | WinogradOutput, context: LaunchContext) -> DeviceFunction:
        threads, chunks = min(128, self.threads), ceil_div(op.n, 2)
        inward = isinstance(anchor, WinogradInput)
        template = "portable/winograd_in.cl" if inward else "portable/winograd_out.cl"
        work = Work(winograd.patches(anchor.shape, anchor.side) * chunks, threads)
        function = DeviceFunction(op, context, template, threads, work, headers=("winograd.cl",))
        function.reader("ELEMENT", anchor.element, "yx" if inward else ["e", "patch"], ("n", op.n), 2)
        transform = ("WINOGRAD_FORWARD" if inward else "WINOGRAD_BACK") + ("_5" if anchor.side == 5 else "")
        function.define(SIDE=anchor.side, TRANSFORM=transform, **winograd.patch_counts(anchor.shape, anchor.side))
        if isinstance(anchor, WinogradInput):
            function.define(CHUNKS=chunks, TARGET=function.pointer(anchor.target).name, PITCH=anchor.target.pitch)
        else:
            function.epilogue(2)
        return function
