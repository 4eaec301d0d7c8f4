"""Device functions for attention and for layer norm, which need no sub-groups."""

from typing import NamedTuple

from clpool.compiler.function import DeviceFunction, LaunchContext
from clpool.compiler.ops import FusedAttention, FusedOp, RowNorm, ceil_div, round_up
from clpool.compiler.plan import DeviceCaps, Work
from clpool.compiler.targets.base import tuning_key
from clpool.compiler.targets.portable.capabilities import INTEL_GPU_ACCUMULATORS
from clpool.network.graph import Tensor
from clpool.network.reductions import Normalize

NORM_SHARE = 32
"""The most elements of a row that a work-item should hold."""
_MOST_CANDIDATES = 6


class AttentionTile(NamedTuple):
    """Each of `threads` work-items takes `own` queries, and `block` keys are in local memory at a time."""

    threads: int
    own: int
    block: int

    def scratch(self, depth: int, width: int) -> int:
        return 4 * self.block * (round_up(depth, 4) + round_up(width, 4))

    def __str__(self) -> str:
        return "{} x {} queries, {} keys".format(*self)


def attention_tiles(depth: int, width: int, caps: DeviceCaps) -> list[AttentionTile]:
    """None suits a head whose query and sums do not fit in one work-item's registers."""
    sizes = [threads for threads in (64, 128, 32) if threads <= caps.max_threads] or [caps.max_threads]
    owns = [own for own in (2, 1) if own * (depth + width) <= 2 * caps.max_accumulators]
    tiles = [AttentionTile(threads, own, block) for own in owns for threads in sizes for block in (32, 64)]
    return [tile for tile in tiles if tile.scratch(depth, width) <= caps.local_bytes // 2]


def attention(op: FusedOp, anchor: FusedAttention, context: LaunchContext, caps: DeviceCaps) -> DeviceFunction:
    def work(tile: AttentionTile) -> Work:
        return Work(op.groups * ceil_div(op.m, tile.threads * tile.own), 1)

    def cost(tile: AttentionTile) -> float:
        """For one key. Its loads from local memory take longer than one query's products."""
        groups = ceil_div(work(tile).groups(context.batch), caps.compute_units)
        load = max(128, groups * round_up(tile.threads, caps.subgroup_size))  # fewer work-items take no less time
        return load * (tile.own + 1.5 + 16 / tile.threads)

    tile = context.choose(tuning_key(op), sorted(attention_tiles(anchor.k, op.n, caps), key=cost)[:_MOST_CANDIDATES])
    scratch = tile.scratch(anchor.k, op.n)
    function = DeviceFunction(op, context, "portable/attention.cl", tile.threads, work(tile), scratch)
    define_attention(function, anchor, 4, 4)
    function.epilogue(4)
    # With Intel's few registers, a branch round the rescaling makes the sums spill.
    function.define(OWN=tile.own, BLOCK=tile.block, LAZY=caps.max_accumulators > INTEL_GPU_ACCUMULATORS)
    return function


def define_attention(
    function: DeviceFunction, anchor: FusedAttention, width: int, value_width: int, bias_width: int | None = None
) -> None:
    """The operands and sizes that every attention template has."""
    function.reader("QUERY", anchor.query, "gm", ("k", anchor.k), width)
    function.reader("KEY", anchor.key, "gs", ("k", anchor.k), width)
    function.reader("VALUE", anchor.value, "gs", ("n", function.op.n), value_width)
    function.reader("BIAS", anchor.bias, "gm", ("s", anchor.keys), bias_width or width, "-INFINITY")
    function.define(KEYS=anchor.keys, DEPTH=anchor.k, WIDTH=function.op.n, SCALE=f"{anchor.scale:.9e}f")


def normalises_rows(tensor: Tensor, op: Normalize, longest: int) -> bool:
    """Whether it works along one axis, which is whole vectors of 8 and no longer than that."""
    return len(op.axes) == 1 and tensor.shape[op.axes[0]] in range(8, longest + 1, 8)


def row_norm(op: FusedOp, anchor: RowNorm, context: LaunchContext, threads: int) -> DeviceFunction:
    parts = min(threads, 1 << (ceil_div(op.n, NORM_SHARE) - 1).bit_length())
    function = DeviceFunction(op, context, "portable/norm.cl", threads, Work(op.m, threads // parts), 4 * threads)
    define_norm(function, anchor, parts)
    return function


def define_norm(function: DeviceFunction, anchor: RowNorm, parts: int) -> None:
    """The operand, the epilogue and the sizes that every norm template has."""
    function.reader("VALUE", anchor.value, "m", ("n", function.op.n), 8)
    function.epilogue(8)
    function.define(PARTS=parts, CENTER=anchor.center, EPSILON=f"{anchor.epsilon:.9e}f")
