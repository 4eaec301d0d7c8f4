"""Work-groups of one item, explicit vectors and register tiles, for CPU runtimes."""

from collections.abc import Sequence
from typing import NamedTuple

from clpool.compiler import winograd
from clpool.compiler.function import DeviceFunction, LaunchContext
from clpool.compiler.ops import FusedOp, Gemm, ceil_div, round_up
from clpool.compiler.plan import DeviceCaps, Work
from clpool.compiler.symbols import Node, flatten, variable
from clpool.compiler.targets.base import LaunchStrategy, Target, packed, shares_right, tuning_key
from clpool.compiler.targets.portable.target import Portable
from clpool.network.graph import FLOAT, DType

_LAUNCH_FLOPS = 12_000_000  # a layer with less work than this gains less from more cores than a launch costs
_TRANSFORM_BYTES = 72 * 64  # a vector of padding after each plane of Winograd's two scratch arrays
_FEW_PATCHES = 4  # with no more, a Winograd layer waits for its weights, and three rows of sums fit in registers
_AMPLE_WEIGHTS = 512 << 20  # bytes; past this, halving them is worth up to a tenth of the speed
_CACHED_WEIGHTS = 24 << 20  # bytes that every core may stream through again and again, from the shared cache


class Block(NamedTuple):
    """`rows` of the left matrix are gathered at a time, and multiplied `held` at a time."""

    rows: int
    held: int

    def __str__(self) -> str:
        return f"{self.rows} rows by {self.held}"


class Cpu(Target):
    name = "cpu"
    threads = 1
    span = 2048

    def __init__(self, caps: DeviceCaps, real: DType, quick: bool) -> None:
        super().__init__(caps, real, quick)
        self.width = max(4, min(16, caps.vector_width))
        self._registers = 16 if self.width == 8 else 32  # AVX2 has 16; AVX-512 and NEON have 32
        self._spares_memory = False
        """Set by `strategies`, which sees the whole network before any layer gets its function."""

    @staticmethod
    def runs_on(caps: DeviceCaps) -> bool:
        return caps.is_cpu

    def batch_limits(self, ops: Sequence[FusedOp], max_batch: int) -> list[int]:
        cores = self.caps.compute_units
        return [limit for limit in dict.fromkeys((1, max(1, cores // 2))) if limit < max_batch] + [max_batch]

    def strategies(self, ops: Sequence[FusedOp], limit: int) -> Sequence[LaunchStrategy]:
        cores, local = self.caps.compute_units, self.caps.local_bytes // 2
        products = [(op, op.anchor) for op in ops if isinstance(op.anchor, Gemm)]
        weights = sum(4 * (36 if self._transforms(s) else c.taps) * c.k * s.n for s, c in products)
        self._spares_memory = weights > _AMPLE_WEIGHTS
        heaviest = max((op for op, _ in products), key=lambda op: op.flops, default=None)
        # A work-group needs so many rows or patches to hide the time that the weights take to arrive.
        wanted = 32 if self.width == 16 else 16
        units = wanted if heaviest is None else heaviest.m // (16 if self._transforms(heaviest) else 1)
        best = min(wanted // 4, ceil_div(wanted, max(1, units)), ceil_div(limit, cores))
        counts = dict.fromkeys((best, 1, 2, 4, 8))
        whole = [LaunchStrategy(1, positions, True, local) for positions in counts]
        layered = [LaunchStrategy(1, 1, False, local)]
        light = sum(op.flops for op in ops) < _LAUNCH_FLOPS * len(products)
        return whole + layered if weights <= _CACHED_WEIGHTS and (2 * limit > cores or light) else layered + whole

    def joins(self, op: FusedOp, strategy: LaunchStrategy, limit: int) -> bool:
        if isinstance(op.anchor, Gemm):
            return strategy.gemms and self._row_bytes(op, op.anchor) * 2 <= self.caps.local_bytes // 2
        return strategy.gemms or limit >= self.caps.compute_units or op.work <= 1 << 17

    def heavy_function(self, op: FusedOp, context: LaunchContext) -> DeviceFunction:
        anchor = op.anchor
        assert isinstance(anchor, Gemm)
        if self._row_bytes(op, anchor) * 2 > context.scratch:
            return Portable(self.caps, self.real, self.quick).heavy_function(op, context)
        geometry = anchor.geometry if self._transforms(op) else None
        units = winograd.patches(geometry.places) if geometry else op.m
        few = geometry is not None and units * context.batch <= _FEW_PATCHES
        few = few and _FEW_PATCHES * self._row_bytes(op, anchor) + _TRANSFORM_BYTES <= context.scratch
        half = few or self._expands_weights(op, anchor, context)
        if few:
            vectors = min(self._registers // 16, self._vectors(op))
            block = Block(units * context.batch, units * context.batch)
        else:
            vectors = self._vectors(op)
            block = self._block(op, anchor, context, units, vectors)
        blocks = ceil_div(op.n, vectors * self.width)
        stride = units if shares_right(anchor) else round_up(units, block.rows)
        tiles = ceil_div(context.batch * stride, block.rows) * op.groups
        parts = 1 if context.multilayer else min(blocks, ceil_div(self.caps.compute_units, tiles))
        template = "cpu/winograd.cl" if geometry else "cpu/gemm.cl"
        function = DeviceFunction(op, context, template, 1, Work(stride, block.rows, op.groups * parts))
        function.headers = ("cpu/multiply.cl", "winograd.cl")
        function.scratch = block.rows * self._row_bytes(op, anchor) + _TRANSFORM_BYTES
        function.scratch += self._plane_bytes(op, anchor) if half and not few else 0
        if geometry:
            element = winograd.patch_element(geometry, variable("k", anchor.k))
            function.reader("ELEMENT", element, "yx", ("k", anchor.k), self.width)
            function.saving = winograd.saving(op)
            function.define(HALF_TRANSFORMED=half, FEW_PATCHES=few, **winograd.patch_counts(geometry.places))
        else:
            function.reader("LEFT", anchor.left, "gmt", ("k", anchor.k), self.width)
        right, columns = self._right(op, anchor, vectors * self.width, half)
        function.reader("RIGHT", right, "gtd", ("n", columns), self.width)
        if half:
            function.define(WEIGHTS=function.pointer(right.args[0]).name)
        function.epilogue(self.width)
        function.define(
            vector=f"float{self.width}",
            LANES=self.width,
            STRIDE=stride,
            TAPS=anchor.taps,
            DEPTH=anchor.k,
            BLOCK=block.rows,
            HELD=block.held,
            VECTORS=vectors,
            PARTS=parts,
            RIGHT_CHUNKS=ceil_div(columns, self.width),
        )
        return function

    def _transforms(self, op: FusedOp) -> bool:
        """Whether the op is done by Winograd's method: its transforms must be paid for by the products saved."""
        anchor = op.anchor
        if self.quick or not isinstance(anchor, Gemm) or (saving := winograd.saving(op)) < 1.5 or anchor.k > 768:
            return False
        return 1 / saving + 8 / anchor.k + 8 / op.n < 1.1

    def _expands_weights(self, op: FusedOp, anchor: Gemm, context: LaunchContext) -> bool:
        """Whether a Winograd layer's weights are stored half transformed, and finished in scratch."""
        room = context.scratch - _TRANSFORM_BYTES - self._plane_bytes(op, anchor)
        return self._spares_memory and self._transforms(op) and room >= 2 * self._row_bytes(op, anchor)

    def _plane_bytes(self, op: FusedOp, anchor: Gemm) -> int:
        return 4 * anchor.k * self._vectors(op) * self.width

    def _vectors(self, op: FusedOp) -> int:
        """Vectors across one register tile."""
        chunks = ceil_div(op.n, self.width)
        options = (4, 3, 2, 5, 1) if self._registers == 32 else (2, 3, 1)
        return min(options, key=lambda count: round_up(chunks, count) * (1.5 if count == 1 else 1))

    def _row_bytes(self, op: FusedOp, anchor: Gemm) -> int:
        depth = round_up(anchor.k, self.width)
        if self._transforms(op):
            return 4 * 36 * (depth + self._vectors(op) * self.width)
        return 4 * anchor.taps * depth

    def _block(self, op: FusedOp, anchor: Gemm, context: LaunchContext, units: int, vectors: int) -> Block:
        total = units * (context.batch if shares_right(anchor) else 1)
        cores = 1 if context.multilayer else self.caps.compute_units
        plane = self._plane_bytes(op, anchor) if self._expands_weights(op, anchor, context) else 0
        room = (context.scratch - _TRANSFORM_BYTES - plane) // self._row_bytes(op, anchor)
        most_held = min(4 if self.quick else 12, (self._registers - vectors - 1) // vectors)

        def cost(block: Block) -> float:
            # Rows on the busiest core, times a penalty for few accumulators and one for rereading the weights.
            full, rest = divmod(total, block.rows)
            sizes = [block.rows] * full + [round_up(rest, block.held)] * (rest > 0)
            busiest = sum(sizes[:: max(1, cores // op.groups)])
            reread = 4 * len(sizes) / sum(sizes)
            return busiest * (1 + 2 / (block.held * vectors) + max(0, 8 / (block.held * vectors) - 1) + reread)

        options = [
            Block(held * times, held)
            for held in range(1, most_held + 1)
            for times in range(1, 32 // held + 1)
            if held * times <= room and held * (times - 1) < total
        ]
        return context.choose(tuning_key(op), sorted(options, key=cost)[:6])

    def _right(self, op: FusedOp, anchor: Gemm, panel: int, half: bool) -> tuple[Node, int]:
        """Weights lie in the order that they are read: by panel of columns, then by tap and depth."""
        if isinstance(anchor.right, Node):
            return anchor.right, op.n
        transforms, columns = self._transforms(op), round_up(op.n, panel)
        taps = 18 if half else 36 if transforms else anchor.taps
        together = 3 if half else 1  # taps that are read for one depth
        shape = (op.groups, columns // panel, taps // together, anchor.k, together, panel)
        weights = anchor.right.pad(columns)
        if transforms:
            weights = winograd.half_transform_weights(weights) if half else winograd.transform_weights(weights)
        panels = weights.reshape(op.groups, -1, together, anchor.k, shape[1], panel).transpose(0, 4, 1, 3, 2, 5)
        block, inside = divmod(variable("n", columns), panel)
        line, tap = divmod(variable("t", taps), together)
        at = [variable("g", op.groups), block, line, variable("d", anchor.k), tap, inside]
        return packed(anchor, panels, FLOAT).load(flatten(at, shape)), columns
