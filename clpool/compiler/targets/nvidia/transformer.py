"""Device functions for attention and for layer norm."""

from typing import NamedTuple

from clpool.compiler.function import DeviceFunction, DoesNotFit, LaunchContext
from clpool.compiler.ops import FusedAttention, FusedOp, RowNorm, ceil_div, round_up
from clpool.compiler.plan import DeviceCaps, Work
from clpool.compiler.targets.base import tuning_key
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.targets.nvidia.tiles import registers
from clpool.compiler.targets.portable.transformer import define_attention, define_norm

MAX_HEAD_WIDTH = 128
MAX_NORM_WIDTH = 8192  # 128 threads hold a row in 64 registers each
_ATTENTION_THREADS = 512  # on a multiprocessor. More are no faster, as each then has too few registers


class AttentionTile(NamedTuple):
    """A work-group takes `heads` heads, with `warps` warps for each. A warp takes 16 queries in each pass."""

    heads: int
    warps: int
    passes: int

    @property
    def threads(self) -> int:
        return 32 * self.heads * self.warps

    @property
    def m(self) -> int:
        return 16 * self.warps * self.passes

    def __str__(self) -> str:
        return f"{self.heads} x {self.m} queries by {self.warps} warps"


def attention(op: FusedOp, anchor: FusedAttention, context: LaunchContext, card: Card) -> DeviceFunction:
    depth, width, keys = round_up(anchor.k, 16), round_up(op.n, 16), round_up(anchor.keys, 16)
    by_row = "m" in anchor.bias.free
    key_bytes = 2 * (depth + width) + (0 if by_row else 8)

    def stage(tile: AttentionTile) -> int:
        """The keys in local memory at a time: all, or equal parts that leave room for another work-group."""
        room = context.scratch // (tile.heads * key_bytes) // 16 * 16
        if room < keys and not context.threads:
            room = round_up(room // 2 - 16, 16)
        return room and round_up(ceil_div(keys, ceil_div(keys, room)), 16)

    def fits(tile: AttentionTile) -> bool:
        shared = tile.threads == context.threads if context.threads else tile.heads == 1
        return shared and op.groups % tile.heads == 0 and stage(tile) >= (keys if tile.passes > 1 else 16)

    def has_registers(tile: AttentionTile, block: int, occupancy: int) -> bool:
        """For a strip's queries and sums, and a block's scores and weights."""
        return depth // 4 + width // 2 + 3 * block // 4 + 32 <= registers(tile.threads, occupancy)

    def occupancy(tile: AttentionTile) -> int:
        """A task of a persistent kernel counts as having nothing beside it."""
        most = min(_ATTENTION_THREADS // tile.threads, context.scratch // (tile.heads * stage(tile) * key_bytes))
        return 1 if context.threads else next((n for n in range(most, 1, -1) if has_registers(tile, 32, n)), 1)

    def cost(tile: AttentionTile) -> float:
        """In the time of one query. Staging a head takes as long as 96, and a pass takes at least 128."""
        tasks = ceil_div(context.batch * op.groups // tile.heads * ceil_div(op.m, tile.m), card.compute_units)
        sparse = not context.threads and tasks > 1 and occupancy(tile) * tile.threads < _ATTENTION_THREADS
        busy = tasks * tile.heads * (96 + tile.m) * (1.3 if sparse else 1)
        latency = 400 * 64 // round_up(anchor.keys, 64) if context.persistent else 0
        return max(busy, ceil_div(tasks, occupancy(tile)) * (tile.heads * 96 + 128 * tile.passes)) + tasks * latency

    tiles = [
        AttentionTile(heads, warps, passes)
        for heads in (1, 2, 4)
        for warps in (8, 4, 12, 6, 2)
        for passes in dict.fromkeys(ceil_div(op.m, 16 * warps * parts) for parts in (1, 2, 3, op.m))
    ]
    if not (fitting := sorted(filter(fits, tiles), key=lambda tile: (cost(tile), tile.heads * tile.m))):
        raise DoesNotFit
    tile = context.choose(tuning_key(op), fitting[:6])
    head_bytes = stage(tile) * key_bytes
    work = Work(op.groups * ceil_div(op.m, tile.m), tile.heads)
    function = DeviceFunction(op, context, "nvidia/attention.cl", tile.threads, work, tile.heads * head_bytes)
    function.occupancy = occupancy(tile)
    wgmma, together = card.wgmma and tile.warps % 4 == 0, max(context.occupancy, function.occupancy)
    # If two products in one loop have the same width, ptxas 13.0 may load the second one's source over the first one's.
    blocks = [block for block in (64, 48, 32) if not (wgmma and block == width)]
    block = next((block for block in blocks if has_registers(tile, block, together)), blocks[-1])
    first = (stage(tile) - 1) % block + 1
    depth_vector, width_vector = (4 if extent % 32 else 8 for extent in (depth, width))
    define_attention(function, anchor, depth_vector, width_vector, 4)
    function.epilogue(width_vector)
    function.define(HEADS=tile.heads, WARPS=tile.warps, PASSES=tile.passes, HEAD_BYTES=head_bytes, WGMMA=wgmma)
    function.define(STAGE=stage(tile), FIRST_BLOCK=first, BLOCK=block, BIAS_BY_ROW=by_row)
    function.define(DEPTH_VECTOR=depth_vector, WIDTH_VECTOR=width_vector)
    if wgmma:
        products = {"FIRST_SCORES": (first, False), "SCORES": (block, False), "VALUES": (width, True)}
        function.define(**{f"ADD_{name}(sums, a, b)": _wgmma(*shape) for name, shape in products.items()})
    return function


def _wgmma(columns: int, transposed: bool) -> str:
    """The statement that starts sums += a * b, where `a` is four registers and `b` a descriptor."""
    count = columns // 2
    sums, left = (",".join(f"%{i}" for i in numbers) for numbers in (range(count), range(count, count + 4)))
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16"
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    inputs = ", ".join([*(f'"r"(a[{i}])' for i in range(4)), '"l"(b)'])
    text = f"{name} {{{sums}}},{{{left}}},%{count + 4},1,1,1,{transposed:d};"
    return f'__asm__ volatile(HIDDEN("{text}") : {outputs} : {inputs})'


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
