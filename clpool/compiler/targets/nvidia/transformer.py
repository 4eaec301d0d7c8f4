"""Device functions for attention and for layer norm."""

from typing import NamedTuple

from clpool.compiler.function import DeviceFunction, DoesNotFit, LaunchContext
from clpool.compiler.ops import FusedAttention, FusedOp, RowNorm, ceil_div, round_up
from clpool.compiler.plan import DeviceCaps, Work
from clpool.compiler.targets.base import tuning_key
from clpool.compiler.targets.nvidia.tiles import registers
from clpool.compiler.targets.portable.transformer import define_attention, define_norm

MAX_HEAD_WIDTH = 128
MAX_NORM_WIDTH = 8192  # 128 threads hold a row in 64 registers each


class AttentionTile(NamedTuple):
    """A work-group takes `heads` heads, with `warps` warps for each, and `m_tiles` strips of 16 queries to a warp."""

    heads: int
    warps: int
    m_tiles: int

    @property
    def threads(self) -> int:
        return 32 * self.heads * self.warps

    @property
    def m(self) -> int:
        return 16 * self.warps * self.m_tiles

    def __str__(self) -> str:
        return f"{self.heads} x {self.m} queries by {self.warps} warps"


def attention(op: FusedOp, anchor: FusedAttention, context: LaunchContext, caps: DeviceCaps) -> DeviceFunction:
    depth, width = round_up(anchor.k, 16), round_up(op.n, 16)

    def scratch(tile: AttentionTile) -> int:
        return 2 * tile.heads * ((tile.m + 64) * (depth + 8) + 64 * (width + 8))

    def fits(tile: AttentionTile) -> bool:
        # Strips cost registers for their sums and their bias, beside a fixed number for the scores.
        roomy = tile.m_tiles * (width // 2 + 32) + 96 <= registers(tile.threads, context.occupancy)
        shared = tile.threads == context.threads if context.threads else tile.heads == 1
        return (
            shared and op.groups % tile.heads == 0 and scratch(tile) <= context.scratch and (roomy or tile.m_tiles == 1)
        )

    def cost(tile: AttentionTile) -> float:
        """In the time of one query. A task of a persistent kernel has nothing beside it to hide its latency."""
        tasks = context.batch * op.groups // tile.heads * ceil_div(op.m, tile.m)
        latency = 400 * 64 // round_up(anchor.keys, 64) if context.persistent else 0
        return ceil_div(tasks, caps.compute_units) * (
            tile.heads * 48 + max(tile.heads * tile.m, 64 * tile.m_tiles) + latency
        )

    tiles = [AttentionTile(heads, warps, m) for heads in (1, 2, 4) for warps in (4, 6, 8, 2, 12) for m in (1, 2)]
    if not (fitting := sorted(filter(fits, tiles), key=cost)):
        raise DoesNotFit
    tile = context.choose(tuning_key(op), fitting[:6])
    work = Work(round_up(op.m, tile.m) * op.groups, tile.m * tile.heads)
    function = DeviceFunction(op, context, "nvidia/attention.cl", tile.threads, work, scratch(tile))
    define_attention(function, anchor, 8, 8)
    function.epilogue(2)
    function.define(HEADS=tile.heads, M_TILES=tile.m_tiles)
    return function


def row_norm(op: FusedOp, anchor: RowNorm, context: LaunchContext, caps: DeviceCaps) -> DeviceFunction:
    threads, chunks, rows = context.threads or 128, op.n // 8, op.m * context.batch
    units = 1 if context.multilayer else caps.compute_units
    # A warp to a row needs no barrier, but a long row needs more registers than a warp has.
    parts = min(1 << (chunks - 1).bit_length(), 32 if chunks <= 128 else threads & -threads)
    # A lone launch has many work-groups on each multiprocessor. Elsewhere, one must keep many loads under way itself.
    vectors = (8 if registers(threads, context.occupancy) > 128 else 4) if context.threads else 2
    passes = max(1, min(vectors // ceil_div(chunks, parts), ceil_div(rows, units * threads // parts)))
    work = Work(op.m, passes * threads // parts)
    function = DeviceFunction(op, context, "nvidia/norm.cl", threads, work, 8 * passes * threads // 32)
    if context.persistent:
        function.scratch = round_up(function.scratch, 32)
        function.scratch += function.keep_constants(str(function.scratch), context.scratch - function.scratch)
    define_norm(function, anchor, parts)
    function.define(PASSES=passes)
    return function
