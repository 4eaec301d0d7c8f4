"""What all targets share: the questions that the compiler asks them, and the ops that need no GEMM."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from clpool.compiler import depthwise
from clpool.compiler.emit import c_literal, c_type
from clpool.compiler.function import DeviceFunction, LaunchContext, widest_store
from clpool.compiler.ops import Buffer, Depthwise, FusedOp, Gemm, Reduction, ceil_div, round_up
from clpool.compiler.plan import DeviceCaps, Work
from clpool.compiler.symbols import literal, loads
from clpool.compiler.weights import Weights
from clpool.network.accuracy import Precision
from clpool.network.graph import BOOL, FLOAT, DType, Tensor
from clpool.network.windows import Pair


class Probes(Protocol):
    """What a target can find out about a device, beyond the limits that every device reports."""

    name: str
    extensions: Collection[str]

    def subgroup_sizes(self) -> list[int]:
        """Those that an Intel device lets a kernel require."""

    def query(self, name: str, extension: str | None = None) -> int | None:
        """A property, by pyopencl's name. None if the device lacks the extension that defines it."""

    def holds(self, local_bytes: int) -> bool:
        """Whether a static local array of this size works."""

    def multiplies(self, caps: DeviceCaps) -> bool:
        """Whether a small convolution in fp16 comes out right with these capabilities."""


@dataclass(frozen=True)
class LaunchStrategy:
    """A way to run consecutive ops in one launch: each work-group takes `positions` through all of them."""

    threads: int
    positions: int
    gemms: bool
    """Whether convolutions and matrix products join in."""
    local_bytes: int
    """Local memory for the buffers between the ops; the rest is scratch. If persistent, the scratch."""
    must_fit: bool = False
    """Whether the way is worth nothing if those buffers spill to global memory."""
    persistent: bool = False
    """Instead, every op is cut into tasks for the whole device, which wait inside the launch for their inputs."""
    occupancy: int = 1
    """How many work-groups of a persistent kernel a compute unit has room for."""
    together: int = 1
    """How many of those belong to one batch. The others are left to the next batch."""
    rest: "LaunchStrategy | None" = None
    """A persistent strategy for the ops that do not join, which otherwise get a launch each."""
    b2b_threads: int = 0
    """If set, runs of dense layers and norms become back-to-back GEMMs, for work-groups of this size."""

    def __str__(self) -> str:
        if self.b2b_threads:
            return f"back-to-back GEMMs, {self.b2b_threads} threads"
        if self.persistent:
            return f"persistent, {self.threads} threads, {self.together} of {self.occupancy} work-groups"
        return f"{'all' if self.gemms else 'small'} steps, {self.positions} positions, {self.threads} threads"


class PeakKernel(NamedTuple):
    """How to build kernels/limits.cl, after the target's headers, so that it measures the best arithmetic rate."""

    macros: Mapping[str, object]
    flops: int
    """For one work-item in one round."""
    headers: tuple[str, ...] = ()


class Target(ABC):
    name: str
    precisions: tuple[Precision, ...] = ("fp32", "fp16")
    needs_contest = False
    """Whether "auto" takes it only once it has proved right and faster than the usual one; see device/contest.py."""
    headers: tuple[str, ...] = ("common.cl", "halves.cl")
    persistent_headers: tuple[str, ...] = ()
    builds_twice = False
    """Whether a kernel's first binary is rewritten and built again; see nvidia/retarget.py and nvidia/inlining.py."""
    skew_up_to = 0
    width: int
    """Floats in the widest vector that elementwise ops and reductions use."""
    threads: int
    span: int
    """Vectors for one work-group of an elementwise op."""

    def __init__(self, caps: DeviceCaps, real: DType, quick: bool) -> None:
        self.caps = caps
        self.real = real
        self.macros: dict[str, int] = {}
        self.quick = quick
        """Whether to prefer kernels that build soon to kernels that run fast."""

    @staticmethod
    def runs_on(caps: DeviceCaps) -> bool:
        return True

    @abstractmethod
    def batch_limits(self, ops: Sequence[FusedOp], max_batch: int) -> list[int]:
        """The batch sizes that get schedules of their own."""

    @abstractmethod
    def strategies(self, ops: Sequence[FusedOp], limit: int) -> Sequence[LaunchStrategy]:
        """Best first. One of them must not have `must_fit`."""

    @abstractmethod
    def joins(self, op: FusedOp, strategy: LaunchStrategy, limit: int) -> bool: ...

    @abstractmethod
    def heavy_function(self, op: FusedOp, context: LaunchContext) -> DeviceFunction:
        """The device function for an op that is not elementwise, a reduction or a depthwise convolution."""

    def has_kernel(self, tensor: Tensor) -> bool:
        """Whether an attention or a normalisation runs as one op, and need not be spelled out."""
        return False

    def fallbacks(self) -> dict[str, DeviceCaps]:
        """Lesser capabilities to try if this target's best kernels fail, by the words that describe them."""
        return {}

    def peak_kernel(self) -> PeakKernel:
        width = max(4, min(16, self.caps.vector_width)) if self.caps.is_cpu else 4
        return PeakKernel({"vector": f"float{width}"}, 2 * 12 * width)  # twelve independent multiply-adds

    def joins_projections(self) -> bool:
        """Whether an attention's Q, K and V come from one GEMM."""
        return False

    def splits_winograd(self, op: FusedOp) -> bool:
        """Whether a convolution should become three ops: a transform, GEMMs, and a transform back."""
        return False

    def winograd_side(self, places: Pair) -> int:
        """The side of the patches that those work on."""
        return 4

    def merge(self, ops: list[FusedOp]) -> list[FusedOp]:
        """The lowered ops, with any that one device function can do together made into one."""
        return ops

    def fuse(self, ops: Sequence[FusedOp], strategy: LaunchStrategy, limit: int) -> Sequence[FusedOp]:
        """As `merge`, where it depends on the strategy and on the batch whether ops are better done together."""
        return ops

    def overwritable(self, op: FusedOp) -> Buffer | None:
        """A buffer that the op, in a multi-layer kernel, has finished reading before it stores anything."""
        return None

    def link(self, functions: Sequence[DeviceFunction]) -> None:
        """Let the functions of one multi-layer kernel help each other."""
        return

    def function(self, op: FusedOp, context: LaunchContext) -> DeviceFunction:
        if op.anchor is None:
            return self._elementwise(op, context)
        if isinstance(op.anchor, Reduction):
            return self._reduction(op, op.anchor, context)
        if isinstance(op.anchor, Depthwise):
            return self._depthwise(op, op.anchor, context)
        return self.heavy_function(op, context)

    def _elementwise(self, op: FusedOp, context: LaunchContext) -> DeviceFunction:
        width, threads = widest_store(op, self.width), context.threads or self.threads
        items = op.m * ceil_div(op.n, width)
        span = self._span(items, threads, context, self.span * threads // self.threads)
        function = DeviceFunction(op, context, "portable/elementwise.cl", threads, Work(items, span))
        function.epilogue(width)
        # A transpose reads best with neighbouring work-items on neighbouring rows.
        strides = [
            factor
            for load in loads(*(store.value for store in op.stores))
            if load.args[0].role == "input"
            for atom, factor in load.args[1].terms
            if atom.args[0] == "n"
        ]
        function.define(SPAN=span, ROWS_FIRST=threads > 1 and max(strides, default=1) > 1)
        return function

    def _reduction(self, op: FusedOp, anchor: Reduction, context: LaunchContext) -> DeviceFunction:
        dtype, threads, along = anchor.term.dtype, context.threads or self.threads, anchor.k > 1
        extent = anchor.k if along else op.n
        width = min(self.width, 1 << extent.bit_length() - 1) if dtype == FLOAT else 1
        if not along:
            width = min(width, widest_store(op, self.width) if op.m > 1 else width)
        items = op.m * ceil_div(op.n, 1 if along else width)
        terms = anchor.count * ceil_div(anchor.k, width)
        # Work-items share one result's terms until the work-group, or the device, is busy.
        busy, parts = self._busy(threads, context), 1
        while threads % (2 * parts) == 0 and 4 * parts <= terms and parts < 128:
            if items * context.batch * 2 * parts > busy and not (along and parts < 8):
                break
            parts *= 2
        passes = max(1, self.span // terms) if threads == 1 else 1
        if context.persistent:
            passes = ceil_div(self._items_per_task(items, context), threads // parts)
        function = DeviceFunction(op, context, "portable/reduce.cl", threads, Work(items, threads // parts * passes))
        function.scratch = threads * (1 if along else width) * dtype.itemsize if parts > 1 else 0
        identity = c_literal(literal(_identity(anchor.kind, dtype), dtype).args[0], dtype)
        lane = ("k", anchor.k) if along else ("n", op.n)
        function.reader("TERM", anchor.term, ["m", "r", "n"] if along else ["m", "r"], lane, width, identity)
        function.epilogue(1 if along else width)
        function.define(
            TERMS=terms,
            DEEP=ceil_div(anchor.k, width),
            ALONG=along,
            LANES=width,
            PARTS=parts,
            PASSES=passes,
            vector=c_type(dtype, width),
            total=c_type(dtype, 1 if along else width),
            IDENTITY=identity,
            COMBINE=f"COMBINE_{anchor.kind.upper()}",
        )
        return function

    def _depthwise(self, op: FusedOp, anchor: Depthwise, context: LaunchContext) -> DeviceFunction:
        width, threads = widest_store(op, self.width), context.threads or self.threads
        (down, across), busy = anchor.geometry.places, self._busy(threads, context)
        runs = [1] if self.quick else depthwise.runs(across)
        items = {run: down * ceil_div(across, run) * ceil_div(op.n, width) for run in runs}
        # The longest run that leaves enough work-items to keep the device busy, or else the shortest.
        run = context.choose(tuning_key(op), sorted(runs, key=lambda run: -min(items[run] * context.batch, busy)))
        span = self._span(items[run], threads, context, max(threads, self.span // (run * anchor.geometry.window.taps)))
        function = DeviceFunction(op, context, "portable/depthwise.cl", threads, Work(items[run], span))
        function.reader("LINE", depthwise.line(anchor.geometry, run, op.n), ["y", "down", "x"], ("n", op.n), width)
        function.reader("WEIGHT", anchor.weight, "t", ("n", op.n), width)
        function.epilogue(width)
        function.define(vector=c_type(FLOAT, width), SPAN=span, RUN=run, **depthwise.sizes(anchor.geometry))
        return function

    def _busy(self, threads: int, context: LaunchContext) -> int:
        """The work-items that it takes to occupy all that an op may use of the device."""
        if context.multilayer:
            return threads
        return threads * self.caps.compute_units * (context.together if context.persistent else 4)

    def _span(self, items: int, threads: int, context: LaunchContext, alone: int) -> int:
        """What a work-group takes at a time of a position's `items`: `alone`, if the op has a launch to itself."""
        if context.persistent:
            return round_up(self._items_per_task(items, context), threads)
        return items * context.batch if context.multilayer else alone

    def _items_per_task(self, items: int, context: LaunchContext) -> int:
        """In a persistent kernel a task costs much to start, so each work-group gets about one."""
        return ceil_div(items * context.batch, self.caps.compute_units * context.together)


def packed(anchor: Gemm, weights: Weights, dtype: DType) -> Buffer:
    """A buffer for a packing of the GEMM's weights. All schedules that ask for that packing share it."""
    buffer = Buffer("constant", dtype, 1, weights.size, weights.size, contents=weights.reshape(-1))
    return anchor.packed.setdefault((weights.reshape(-1), dtype), buffer)


def shares_right(anchor: Gemm) -> bool:
    """Whether all positions multiply by the same matrix, so that one tile may span several."""
    return isinstance(anchor.right, Weights) or all(load.args[0].role == "constant" for load in loads(anchor.right))


def tuning_key(op: FusedOp) -> str:
    """Names an op's shape for the tuner: ops of one name get one tile."""
    return f"{op.label}, {op.groups} x {op.m} rows"


def flops_by_key(ops: Sequence[FusedOp]) -> Counter[str]:
    flops = Counter[str]()
    for op in ops:
        flops[tuning_key(op)] += op.flops
    return flops


def _identity(kind: str, dtype: DType) -> float:
    if kind in ("sum", "prod") or dtype == BOOL:
        return kind in ("prod", "min")
    low, high = (-np.inf, np.inf) if dtype == FLOAT else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if kind == "max" else high
