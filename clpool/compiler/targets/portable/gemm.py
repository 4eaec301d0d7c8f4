"""Tiles for kernels/portable/gemm.cl."""

from typing import NamedTuple

from clpool.compiler.emit import scaled
from clpool.compiler.function import DeviceFunction, DoesNotFit, LaunchContext
from clpool.compiler.ops import FusedOp, Gemm, ceil_div, round_up
from clpool.compiler.plan import Work
from clpool.compiler.symbols import Node, flatten, variable
from clpool.compiler.targets.base import Target, packed, shares_right, tuning_key
from clpool.compiler.targets.portable.capabilities import INTEL_GPU_ACCUMULATORS
from clpool.network.graph import FLOAT, DType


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
        """For one stage."""
        return 4 * (self.depth * (self.rows + self.columns) + 32)

    def __str__(self) -> str:
        return "{}x{}x{} by {}x{}".format(*self)


_MOST_CANDIDATES = 6
_TALL_TILE = Tile(128, 32, 16, 8, 4)
"""On older Intel GPUs it spills in a long epilogue, such as Mish with two stores."""
_TILES = [
    Tile(128, 64, 16, 8, 8),
    Tile(64, 128, 16, 8, 8),
    Tile(64, 128, 8, 8, 8),
    Tile(128, 128, 8, 8, 8),
    Tile(64, 96, 16, 4, 12),
    Tile(64, 64, 16, 8, 4),
    Tile(64, 64, 16, 4, 4),
    _TALL_TILE,
    Tile(64, 32, 32, 4, 4),
    Tile(32, 64, 32, 4, 4),
    Tile(32, 32, 32, 4, 4),
    Tile(128, 8, 16, 4, 4),
]
_SMALL_TILES = [Tile(32, 16, 8, 4, 4), Tile(16, 16, 8, 4, 4), Tile(8, 8, 4, 4, 4), Tile(4, 4, 4, 4, 4)]
"""For devices whose work-groups or local memory are too small for any of those. The last runs anywhere."""


def gemm(op: FusedOp, anchor: Gemm, context: LaunchContext, target: Target) -> DeviceFunction:
    caps = target.caps

    def work(tile: Tile) -> Work:
        stride = op.m if shares_right(anchor) else round_up(op.m, tile.rows)
        return Work(stride, tile.rows, op.groups * ceil_div(op.n, tile.columns))

    def cost(tile: Tile) -> float:
        # A compute unit runs about 256 work-items at full speed; fewer take as long as that many.
        load = max(256, ceil_div(work(tile).groups(context.batch), caps.compute_units) * tile.threads)
        own = tile.own_rows * tile.own_columns + 2 * (tile.own_rows + tile.own_columns)
        fetch = 24 * (tile.rows + tile.columns) / tile.threads
        barriers = tile.threads / tile.depth  # while a large work-group waits, there are few others to run
        return load * (own + fetch + barriers) * round_up(anchor.k, tile.depth)

    def fits(tile: Tile) -> bool:
        allowed = tile.threads <= caps.max_threads and context.threads in (None, tile.threads)
        spills = tile.own_rows * tile.own_columns > caps.max_accumulators
        spills = spills or (tile == _TALL_TILE and caps.max_accumulators <= INTEL_GPU_ACCUMULATORS)
        return allowed and not spills and tile.scratch <= context.scratch

    fitting = list(filter(fits, _TILES)) or list(filter(fits, _SMALL_TILES))
    if not fitting:
        raise DoesNotFit
    if target.quick:  # a work-item's accumulators are unrolled, so few of them make a short program
        fitting = [tile for tile in fitting if tile.own_rows * tile.own_columns == 16] or fitting
    tile = context.choose(tuning_key(op), sorted(fitting, key=cost)[:_MOST_CANDIDATES])
    # A second stage saves a barrier in each step, which is worth less than room for four work-groups.
    stages = 2 if context.threads is None and 8 * tile.scratch <= context.scratch else 1
    function = DeviceFunction(op, context, "portable/gemm.cl", tile.threads, work(tile), stages * tile.scratch)
    function.saving = op.flops / (2 * op.groups * op.m * op.n * anchor.taps * anchor.k)
    columns = op.n if isinstance(anchor.right, Node) else round_up(op.n, 4)
    _operand(function, "LEFT", anchor.left, "gmt", ("k", anchor.k))
    _operand(function, "RIGHT", right_operand(op, anchor, target.real), "gtd", ("n", columns))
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
        STAGES=stages,
    )
    return function


def right_operand(op: FusedOp, anchor: Gemm, real: DType) -> Node:
    if isinstance(anchor.right, Node):
        return anchor.right
    weights = anchor.right.pad(round_up(op.n, 4))
    at = flatten(list(map(variable, "gtdn", weights.shape)), weights.shape)
    return packed(anchor, weights, FLOAT if anchor.wide else real).load(at)


def _operand(function: DeviceFunction, name: str, value: Node, variables: str, lane: tuple[str, int]) -> None:
    if (scale := function.halves_reader(name, value, variables, lane, 4)) is None:
        function.reader(name, value, variables, lane, 4)
    kind, floats = ("float4", "(x)") if scale is None else ("halves4", scaled("widen4(x)", scale))
    function.define(**{f"{name}_TYPE": kind, f"{name}_FLOATS(x)": floats})
