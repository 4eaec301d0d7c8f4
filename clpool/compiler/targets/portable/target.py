"""Tiled OpenCL C 1.2, for any GPU."""

from collections.abc import Sequence

from clpool.compiler import winograd
from clpool.compiler.function import DeviceFunction, LaunchContext
from clpool.compiler.ops import HALF, Depthwise, FusedAttention, FusedOp, Gemm, Reduction, RowNorm
from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets.base import LaunchStrategy, Target
from clpool.compiler.targets.portable import gemm, transformer, transforms
from clpool.network.graph import FLOAT, DType, Tensor
from clpool.network.reductions import Normalize
from clpool.network.windows import Pair


class Portable(Target):
    name = "portable"
    width = 4

    def __init__(self, caps: DeviceCaps, real: DType, quick: bool) -> None:
        super().__init__(caps, real, quick)
        self.threads = min(256, 1 << caps.max_threads.bit_length() - 1)
        self.span = 2 * self.threads
        if real == HALF and not caps.is_cpu:
            self.headers += ("portable/native.cl",)

    def batch_limits(self, ops: Sequence[FusedOp], max_batch: int) -> list[int]:
        return [limit for limit in (4, 32) if 2 * limit <= max_batch] + [max_batch]

    def strategies(self, ops: Sequence[FusedOp], limit: int) -> Sequence[LaunchStrategy]:
        room = min(8 << 10, self.caps.local_bytes // 4)
        return [LaunchStrategy(threads, 1, False, room) for threads in (self.threads, self.threads // 2) if threads]

    def joins(self, op: FusedOp, strategy: LaunchStrategy, limit: int) -> bool:
        """One work-group to a position is too few for a large op, unless the batch brings many."""
        most = 1 << 18 if limit >= self.caps.compute_units else 1 << 16
        return isinstance(op.anchor, Reduction | Depthwise | RowNorm | None) and op.work <= most

    def splits_winograd(self, op: FusedOp) -> bool:
        """A narrow layer gains too little to pay for two more launches."""
        if self.quick or not isinstance(op.anchor, Gemm):
            return False
        return winograd.saving(op) > 2 and min(op.anchor.k, op.n) >= 64 and op.anchor.k * op.n >= 96 * 96

    def winograd_side(self, places: Pair) -> int:
        """Larger patches need more registers, and lose a little of fp32's precision, which fp16 does not have."""
        sides = (4,) if self.real == FLOAT or self.caps.max_accumulators < 64 else (4, 5)
        return min(sides, key=lambda side: winograd.products(places, side))

    def merge(self, ops: list[FusedOp]) -> list[FusedOp]:
        return transforms.merge(ops, self.caps)

    def joins_projections(self) -> bool:
        return True

    def has_kernel(self, tensor: Tensor) -> bool:
        if isinstance(tensor.op, Normalize):
            return transformer.normalises_rows(tensor, tensor.op, self.threads * transformer.NORM_SHARE)
        return bool(transformer.attention_tiles(tensor.inputs[0].shape[2], tensor.shape[2], self.caps))

    def heavy_function(self, op: FusedOp, context: LaunchContext) -> DeviceFunction:
        if isinstance(op.anchor, Gemm):
            return gemm.gemm(op, op.anchor, context, self)
        if isinstance(op.anchor, FusedAttention):
            return transformer.attention(op, op.anchor, context, self.caps)
        if isinstance(op.anchor, RowNorm):
            return transformer.row_norm(op, op.anchor, context, context.threads or self.threads)
        return transforms.transform(op, context, self.caps, min(128, self.threads))
