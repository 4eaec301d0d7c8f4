"""GEMMs, convolutions and attention on any vendor's matrix unit. Everything else is the portable target's."""

from clpool.compiler.function import DeviceFunction, LaunchContext
from clpool.compiler.ops import FusedAttention, FusedOp, Gemm
from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets.base import PeakKernel
from clpool.compiler.targets.matrix import attention, gemm
from clpool.compiler.targets.matrix.capabilities import FRAGMENTS, Core
from clpool.compiler.targets.nvidia.capabilities import TURING_MMA
from clpool.compiler.targets.portable.target import Portable
from clpool.network.graph import DType, Tensor
from clpool.network.reductions import Attention


class Matrix(Portable):
    name = "matrix"
    precisions = ("fp16",)
    needs_contest = True

    def __init__(self, caps: DeviceCaps, real: DType, quick: bool) -> None:
        super().__init__(caps, real, quick)
        self._core = Core.of(caps)
        self._headers = (*self._core.fragments.headers, "matrix/common.cl")
        self._macros = {"SUBGROUP": caps.subgroup_size, **self._core.fragments.macros}
        if caps.matrix_unit == TURING_MMA:
            self._macros["SM"] = 75

    @staticmethod
    def runs_on(caps: DeviceCaps) -> bool:
        return caps.matrix_unit is not None and caps.matrix_unit.instruction in FRAGMENTS

    def peak_kernel(self) -> PeakKernel:
        fragments = self._core.fragments
        flops = 4 * 2 * fragments.m * fragments.n * fragments.k // self.caps.subgroup_size  # four fragments of sums
        return PeakKernel(self._macros, flops, self._headers)

    def splits_winograd(self, op: FusedOp) -> bool:
        return False

    def has_kernel(self, tensor: Tensor) -> bool:
        if isinstance(tensor.op, Attention) and attention.tiles(tensor.inputs[0].shape[2], tensor.shape[2], self._core):
            return True
        return super().has_kernel(tensor)

    def heavy_function(self, op: FusedOp, context: LaunchContext) -> DeviceFunction:
        anchor, core = op.anchor, self._core
        if isinstance(anchor, Gemm) and gemm.suits(anchor) and gemm.tiles(core, self.quick):
            function = gemm.gemm(op, anchor, context, core, self.quick)
        elif isinstance(anchor, FusedAttention) and attention.tiles(anchor.k, op.n, core):
            function = attention.attention(op, anchor, context, core)
        else:
            return super().heavy_function(op, context)
        function.headers, function.header_macros = self._headers, self._macros
        return function
