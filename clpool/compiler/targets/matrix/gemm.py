"""Tiles for kernels/matrix/gemm.cl, and the order of its weights."""

from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from clpool.compiler.function import DeviceFunction, LaunchContext, is_stored_as_halves
from clpool.compiler.ops import HALF, FusedOp, Gemm, ceil_div, round_up
from clpool.compiler.plan import Work
from clpool.compiler.symbols import Node, flatten, variable
from clpool.compiler.targets.base import packed, tuning_key
from clpool.compiler.targets.matrix.capabilities import Core
from clpool.compiler.weights import Weights

_STEP = 32  # channels
_STEP_BYTES = _STEP * HALF.itemsize
_MOST_CANDIDATES = 8

# The cost model, in cycles of one core. It was fitted on an H200, and no other vendor's card has been timed.
_MOVE_CYCLES = 0.55
"""To move one step of a row or a column into local memory, or from there to a sub-group."""
_LATENCY_CYCLES = 350
"""What a step waits for its operands, where no other work-group fills the time."""
_END_STEPS = 6
"""The first fetch and the epilogue take as long as this many steps."""
_MANY_SUMS = 1.5
"""The factor on those if a tile's sums leave registers for few other work-groups, which would hide them."""
_LARGE_GROUP = 1.15
"""The factor on a step if more than 128 work-items wait at its barrier."""


class Tile(NamedTuple):
    """A work-group's rows and columns, and each sub-group's."""

    rows: int
    columns: int
    own_rows: int
    own_columns: int

    @property
    def subgroups(self) -> int:
        return self.rows * self.columns // (self.own_rows * self.own_columns)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * _STEP_BYTES

    def sums(self, core: Core) -> int:
        """The accumulators of one work-item."""
        return self.own_rows * self.own_columns // core.subgroup_size

    def __str__(self) -> str:
        return "{}x{} by {}x{}".format(*self)


def suits(anchor: Gemm) -> bool:
    """Whether it multiplies rows of halves by weights."""
    return not isinstance(anchor.right, Node) and is_stored_as_halves(anchor.left, ("k", anchor.k), 8)


@cache
def tiles(core: Core, quick: bool) -> tuple[Tile, ...]:
    def fits(tile: Tile) -> bool:
        threads, fragments = tile.subgroups * core.subgroup_size, core.fragments
        if tile.rows % tile.own_rows or tile.columns % tile.own_columns or threads not in (128, 192, 256):
            return False
        operands = tile.own_rows // fragments.m * fragments.left_registers + tile.stage_bytes // (4 * threads)
        return (
            tile.own_rows % fragments.m == tile.own_columns % fragments.n == 0
            and threads <= core.threads
            and tile.stage_bytes <= core.scratch
            and tile.sums(core) + operands + 8 <= core.registers  # and a right fragment
            and (tile.sums(core) <= 32 or not quick)  # they are unrolled, so few of them make a short program
        )

    shapes = product((128, 64, 32), (32, 64, 96, 128, 192), (8, 16, 32, 64), (16, 24, 32, 48, 64, 96))
    return tuple(filter(fits, map(Tile._make, shapes)))


def gemm(op: FusedOp, anchor: Gemm, context: LaunchContext, core: Core, quick: bool) -> DeviceFunction:
    steps = ceil_div(anchor.k, _STEP) * anchor.taps
    tile = context.choose(tuning_key(op), _ranked(core, quick, op.m * context.batch, op.n, op.groups, steps))
    threads, stages = tile.subgroups * core.subgroup_size, min(2, core.scratch // tile.stage_bytes)
    work = Work(op.m, tile.rows, op.groups * ceil_div(op.n, tile.columns))
    function = DeviceFunction(op, context, "matrix/gemm.cl", threads, work, stages * tile.stage_bytes)
    scale = function.halves_reader("LEFT", anchor.left, "gmt", ("k", anchor.k), 8)
    assert scale is not None
    function.halves_reader("RIGHT", _weights(op, anchor), ["g", "step", "n"], ("k", _STEP), 8)
    function.epilogue(8, scale)
    function.define(TAPS=anchor.taps, DEPTH=anchor.k, TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, STAGES=stages)
    function.define(OWN_M=tile.own_rows // core.fragments.m, OWN_N=tile.own_columns // core.fragments.n)
    return function


@lru_cache(1024)
def _ranked(core: Core, quick: bool, rows: int, columns: int, groups: int, steps: int) -> list[Tile]:
    def cycles(tile: Tile) -> float:
        count = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * groups
        turns = ceil_div(count, core.cores) if count < 2 * core.cores else count / core.cores + 0.5
        products = 2 * _STEP * tile.rows * tile.columns / core.rate
        moves = tile.rows + tile.columns + tile.subgroups * (tile.own_rows + tile.own_columns)
        step = products + _MOVE_CYCLES * moves
        if tile.subgroups * core.subgroup_size > 128:
            step *= _LARGE_GROUP
        ends = _END_STEPS * (_MANY_SUMS if tile.sums(core) > core.registers // 2 else 1)
        return (steps + ends) * (_LATENCY_CYCLES + turns * step)

    return sorted(tiles(core, quick), key=cycles)[:_MOST_CANDIDATES]


def _weights(op: FusedOp, anchor: Gemm) -> Node:
    """By step, and then by column. The steps go through the taps of 32 channels, and then of the next 32."""
    depth, columns = round_up(anchor.k, _STEP), round_up(op.n, 8)
    shape = op.groups, depth // _STEP * anchor.taps, columns, _STEP
    assert isinstance(anchor.right, Weights)
    slabs = anchor.right.pad(depth, columns).reshape(op.groups, anchor.taps, -1, _STEP, columns)
    at = list(map(variable, ["g", "step", "n", "k"], shape))
    return packed(anchor, slabs.transpose(0, 2, 1, 4, 3), HALF).load(flatten(at, shape))
