"""Tiles for kernels/matrix/attention.cl."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from clpool.compiler.function import DeviceFunction, LaunchContext
from clpool.compiler.ops import HALF, FusedAttention, FusedOp, ceil_div, round_up
from clpool.compiler.plan import Work
from clpool.compiler.targets.base import tuning_key
from clpool.compiler.targets.matrix.capabilities import Core
from clpool.compiler.targets.portable.transformer import define_attention

_MOST_CANDIDATES = 8
_BARRIER_SCORES = 1000  # could be computed while a work-group waits for a block of keys


class Tile(NamedTuple):
    """A work-group's queries and each sub-group's, and the keys that are staged and that are scored at a time."""

    rows: int
    own_rows: int
    block: int
    step: int

    def scratch(self, depth: int, width: int, core: Core) -> int:
        return self.block * (round_up(depth, core.fragments.k) + round_up(width, core.fragments.n)) * HALF.itemsize

    def threads(self, core: Core) -> int:
        return self.rows // self.own_rows * core.subgroup_size

    def __str__(self) -> str:
        return "{} queries by {}, {} keys by {}".format(*self)


@lru_cache(256)
def tiles(depth: int, width: int, core: Core) -> tuple[Tile, ...]:
    """None suits a head that is too wide for the registers."""
    fragments = core.fragments

    def fits(tile: Tile) -> bool:
        queries = tile.own_rows // fragments.m * ceil_div(depth, fragments.k) * fragments.left_registers
        # A score takes a register, and so does its bias or its weight.
        sums = tile.own_rows * (round_up(width, fragments.n) + 2 * tile.step) // core.subgroup_size
        return (
            tile.step % fragments.k == 0
            and 64 <= tile.threads(core) <= core.threads
            and queries + sums <= core.registers
            and tile.scratch(depth, width, core) <= core.scratch // 2
        )

    shapes = product((128, 64), (2 * fragments.m, fragments.m), (128, 64, 32), (32, 16))
    return tuple(filter(fits, map(Tile._make, shapes)))


def attention(op: FusedOp, anchor: FusedAttention, context: LaunchContext, core: Core) -> DeviceFunction:
    def work(tile: Tile) -> Work:
        return Work(op.groups * ceil_div(op.m, tile.rows), 1)

    def cost(tile: Tile) -> float:
        """In the time of one score, as fitted on an H200. Staging a key takes as long as 32 queries' scores."""
        turns = ceil_div(work(tile).groups(context.batch), core.cores)
        scores = tile.rows * round_up(anchor.keys, tile.step) * (1 + 4 / tile.own_rows + 8 / tile.step)
        return turns * (scores + ceil_div(anchor.keys, tile.block) * (32 * tile.block + _BARRIER_SCORES))

    tile = context.choose(tuning_key(op), sorted(tiles(anchor.k, op.n, core), key=cost)[:_MOST_CANDIDATES])
    scratch = tile.scratch(anchor.k, op.n, core)
    function = DeviceFunction(op, context, "matrix/attention.cl", tile.threads(core), work(tile), scratch)
    define_attention(function, anchor, 8, 2)
    function.epilogue(8)
    function.define(OWN_M=tile.own_rows // core.fragments.m, BLOCK=tile.block, STEP=tile.step)
    return function
