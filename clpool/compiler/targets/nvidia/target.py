"""Tensor cores through inline PTX: fp16 operands and fp32 sums. What they cannot do falls to the portable target."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from math import inf

from clpool.compiler.function import DeviceFunction, LaunchContext
from clpool.compiler.ops import Buffer, Depthwise, FusedAttention, FusedOp, Gemm, Merged, RowNorm, ceil_div
from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets.base import LaunchStrategy, PeakKernel, tuning_key
from clpool.compiler.targets.nvidia import b2b_fusion, b2b_gemm, costs, layers, ranking, tiles, transformer
from clpool.compiler.targets.nvidia.b2b_fusion import BackToBack, Gated
from clpool.compiler.targets.nvidia.capabilities import GEFORCE_MMA, MMA, TURING_MMA, WGMMA, Card
from clpool.compiler.targets.nvidia.ranking import Candidate, Limits
from clpool.compiler.targets.nvidia.tiles import Layer, Tile
from clpool.compiler.targets.portable.target import Portable
from clpool.compiler.targets.portable.transformer import normalises_rows
from clpool.network.graph import DType, Tensor
from clpool.network.reductions import Normalize

_RESIDENT_COLUMNS = 128  # wider layers gain more from sharing weights among many positions than from one launch
_RESIDENT_ROWS = 384
_RESIDENT_OP = 1250  # cycles, besides its products
_MOST_CANDIDATES = 8
_LIMITS = 1, 4, 8, 16, 32, 64, 128, 256
_FURTHER_LIMITS = 48, 96, 160, 192, 384, 512
_WORTH_A_SCHEDULE = 1.15
_FULL_THREADS = 1024  # on a multiprocessor, which are enough to keep its memory busy
_TASK_BYTES = 128  # of local memory, where a persistent kernel keeps its task
_B2B_THREADS = 128, 256, 384
_PERSISTENT_SHAPES = (128, 2, 1), (128, 2, 2), (256, 2, 1), (256, 2, 2), (256, 1, 1), (384, 1, 1)
"""Threads; work-groups that a multiprocessor has room for; and those that one batch puts there."""


class Nvidia(Portable):
    name = "nvidia"
    precisions = ("fp16",)
    persistent_headers = ("nvidia/persistent.cl",)
    skew_up_to = _RESIDENT_COLUMNS
    builds_twice = True
    width = 8

    def __init__(self, caps: DeviceCaps, real: DType, quick: bool) -> None:
        super().__init__(caps, real, quick)
        assert caps.matrix_unit is not None
        unit = MMA if quick and caps.matrix_unit == WGMMA else caps.matrix_unit  # wgmma is built twice
        self.headers = ("common.cl", "nvidia/ptx.cl", "nvidia/common.cl")
        self.macros = {"SM": 75 if unit == TURING_MMA else 80}
        self._card = Card(caps.compute_units, unit == WGMMA, unit.rate)
        self._layers: dict[FusedOp, Layer | None] = {}
        self._fused: dict[tuple[tuple[FusedOp, ...], int], list[FusedOp]] = {}

    @staticmethod
    def runs_on(caps: DeviceCaps) -> bool:
        return caps.matrix_unit in (WGMMA, MMA, GEFORCE_MMA, TURING_MMA)

    def batch_limits(self, ops: Sequence[FusedOp], max_batch: int) -> list[int]:
        """A schedule takes seconds to build, so a further limit gets one only if the next would be clearly slower."""
        limits, below = [max_batch], [limit for limit in sorted((*_LIMITS, *_FURTHER_LIMITS)) if limit < max_batch]
        for last, limit in reversed(list(pairwise([0, *below]))):
            usual = (last + limit) // 2
            if limit in _LIMITS or self._time(ops, usual, limits[0]) > _WORTH_A_SCHEDULE * self._time(
                ops, usual, limit
            ):
                limits.insert(0, limit)
        return limits

    def fallbacks(self) -> dict[str, DeviceCaps]:
        return {"without wgmma": replace(self.caps, matrix_unit=MMA)} if self._card.wgmma else {}

    def peak_kernel(self) -> PeakKernel:
        macros = {**self.macros, "TENSOR_CORES": 1, **(layers.wgmma_macros(128) if self._card.wgmma else {})}
        return PeakKernel(macros, 2 * 16 * 128 * 16 // 32)  # a warp's 16 x 128 x 16 product

    def splits_winograd(self, op: FusedOp) -> bool:
        return False

    def has_kernel(self, tensor: Tensor) -> bool:
        if isinstance(tensor.op, Normalize):
            return normalises_rows(tensor, tensor.op, transformer.MAX_NORM_WIDTH)
        return max(tensor.inputs[0].shape[2], tensor.shape[2]) <= transformer.MAX_HEAD_WIDTH

    def strategies(self, ops: Sequence[FusedOp], limit: int) -> Sequence[LaunchStrategy]:
        ways = self._ways(ops, limit, limit)
        return sorted(ways, key=ways.__getitem__)

    def fuse(self, ops: Sequence[FusedOp], strategy: LaunchStrategy, limit: int) -> Sequence[FusedOp]:
        """A work-group takes all columns of its rows, so layers with few rows are faster apart."""
        if not self._card.wgmma or (strategy.gemms and not strategy.persistent):
            return ops
        if (key := (tuple(ops), strategy.b2b_threads)) not in self._fused:
            room = self.caps.local_bytes
            self._fused[key] = b2b_fusion.fuse(*key, room) if strategy.b2b_threads else b2b_fusion.fuse_gates(ops)
        chosen: list[FusedOp] = []
        for op in self._fused[key]:
            apart = op.anchor.ops if isinstance(op.anchor, Merged) else None
            if apart and self._cycles(apart, limit, limit, strategy) < self._cycles([op], limit, limit, strategy):
                chosen += apart
            else:
                chosen.append(op)
        return chosen

    def joins(self, op: FusedOp, strategy: LaunchStrategy, limit: int) -> bool:
        if strategy.persistent:
            return True
        if isinstance(op.anchor, Gemm):
            fits = tiles.whole_tile(op.m * strategy.positions, op.n, strategy.threads) is not None
            return strategy.gemms and fits and self._resides(op, strategy.positions)
        if isinstance(op.anchor, RowNorm):
            return strategy.gemms
        return super().joins(op, strategy, limit)

    def overwritable(self, op: FusedOp) -> Buffer | None:
        return op.anchor.geometry.source if isinstance(op.anchor, Gemm) and op.anchor.geometry else None

    def heavy_function(self, op: FusedOp, context: LaunchContext) -> DeviceFunction:
        if isinstance(op.anchor, BackToBack):
            return b2b_gemm.back_to_back(op, op.anchor, context)
        if isinstance(op.anchor, FusedAttention):
            return transformer.attention(op, op.anchor, context, self._card)
        if isinstance(op.anchor, RowNorm):
            return transformer.row_norm(op, op.anchor, context, self.caps)
        if layer := self._layer(op, context):
            if context.multilayer:
                return layers.whole_layer(op, layer, context, self._card)
            limits = Limits(context.scratch, context.threads, context.occupancy, context.together)
            if ways := self._candidates(op, layer, context.batch, limits):
                return layers.spread_layer(
                    op, layer, context.choose(tuning_key(op), ways[:_MOST_CANDIDATES]), context, self._card
                )
        return super().heavy_function(op, context)

    def link(self, functions: Sequence[DeviceFunction]) -> None:
        if self._card.wgmma:
            layers.prefetch_next_weights(functions)

    def _candidates(self, op: FusedOp, layer: Layer, batch: int, limits: Limits) -> list[Candidate]:
        found = ranking.candidates(
            layer, batch, self._card, limits, isinstance(op.anchor, Gemm) and not op.anchor.exact
        )
        if self.quick:  # accumulators are unrolled, so few of them make a short program
            small = [way for way in found if isinstance(way.tile, Tile) and way.tile.sums <= 32]
            return [way._replace(occupancy=1) for way in small[:1]]
        return found

    def _time(self, ops: Sequence[FusedOp], batch: int, limit: int) -> float:
        """The cycles of a batch on the schedule for `limit`."""
        return self._ways(ops, batch, limit).get(self.strategies(ops, limit)[0], inf)

    def _ways(self, ops: Sequence[FusedOp], batch: int, limit: int) -> dict[LaunchStrategy, float]:
        """The cycles of each strategy for a batch, with the tiles that suit batches of `limit`."""
        spread = [*super().strategies(ops, limit), *self._persistent_strategies()]
        ways = {way: self._cycles(self.fuse(ops, way, limit), batch, limit, way) for way in spread}
        for threads in _B2B_THREADS if self._card.wgmma else ():
            way = replace(spread[0], b2b_threads=threads)
            if len(fused := self.fuse(ops, way, limit)) < len(ops):
                ways[way] = self._cycles(fused, batch, limit, way)
        return ways | dict(self._resident_strategies(ops, batch, limit))

    def _persistent_strategies(self) -> Iterator[LaunchStrategy]:
        for threads, occupancy, together in _PERSISTENT_SHAPES:
            room = self.caps.local_bytes // occupancy - _TASK_BYTES
            yield LaunchStrategy(threads, 0, True, room, persistent=True, occupancy=occupancy, together=together)

    def _resident_strategies(
        self, ops: Sequence[FusedOp], batch: int, limit: int
    ) -> Iterator[tuple[LaunchStrategy, float]]:
        """Multi-layer kernels that keep a narrow tower's activations in local memory, each with its cycles."""
        towers, flops = [op for op in ops if self._resides(op, 1)], sum(op.flops for op in ops)
        if 2 * sum(op.flops for op in towers) <= flops:
            return
        units, rest = self.caps.compute_units, next(self._persistent_strategies())
        rows, room = max(towers, key=lambda op: op.flops).m, self.caps.local_bytes - (24 << 10)
        # Each stretch of layers that do not fit ends one launch and starts another.
        stretches = sum(1 for _ in groupby(op in towers for op in ops if isinstance(op.anchor, Gemm)))
        for count in range(1, min(_RESIDENT_ROWS // rows, limit, 6) + 1):
            waves = ceil_div(batch, count * units) if batch < 2 * count * units else batch / (count * units)
            products = len(ops) * _RESIDENT_OP + flops * count / (0.7 * self._card.tensor_rate)
            # On a small board, a layer takes longer to bring its weights through local memory than to multiply them.
            weights = sum(op.flops / op.m for op in towers) * (1 + 2 * ceil_div(count * rows, 64))
            cycles = waves * max(products, len(ops) * _RESIDENT_OP + weights / costs.LOCAL_BYTES)
            # A second batch runs at full speed on the multiprocessors that this one leaves.
            busy = cycles * max(0, 2 * batch / (waves * count * units) - 1)
            cycles = costs.Time(cycles + (stretches - 1) * costs.LAUNCH_GAP / 2, busy).expected(batch > 1)
            for warpgroups in dict.fromkeys((max(2, min(3, ceil_div(count * rows, 64))), ceil_div(count * rows, 128))):
                strategy = LaunchStrategy(128 * warpgroups, count, True, room, must_fit=True, rest=rest)
                # Ops with few flops, such as depthwise convolutions, can take longer than all that joins.
                others = [op for op in ops if not self.joins(op, strategy, limit)]
                yield strategy, max(cycles, self._cycles(others, batch, limit, rest))

    def _cycles(self, ops: Sequence[FusedOp], batch: int, limit: int, strategy: LaunchStrategy) -> float:
        """For one batch, with each op spread over the device."""
        limits, units = Limits(self.caps.local_bytes), self.caps.compute_units
        if strategy.persistent:
            limits = Limits(strategy.local_bytes, strategy.threads, strategy.occupancy, strategy.together)
        total, alike, leaves_room = 0.0, {tuning_key(op): op for op in ops}, limits.leaves_room(batch)
        for key, count in Counter(map(tuning_key, ops)).items():
            op = alike[key]
            if (layer := self._layer(op)) and (ways := self._candidates(op, layer, limit, limits)):
                options = self._candidates(op, layer, batch, limits)
                cycles = next(way.cycles for way in options if way[1:] == ways[0][1:])
                if layer.is_matrix:
                    moved = sum(buffer.bytes for buffer in (*op.reads(), *op.writes()) if buffer.role != "constant")
                    cycles += moved * batch / (units * costs.DENSE_BYTES[strategy.together if limits.threads else None])
            elif isinstance(op.anchor, Gated):  # no tile fits
                return inf
            elif isinstance(op.anchor, BackToBack):
                tasks = ceil_div(2 * op.m * batch, op.anchor.threads)
                cycles = costs.long_tasks(b2b_gemm.task(op.anchor, self._card), tasks, units).expected(leaves_room)
            else:
                cycles = _memory_bound(op, batch, units, strategy).expected(leaves_room)
            gap = costs.Time(0 if self.joins(op, strategy, limit) else costs.LAUNCH_GAP, 0).expected(leaves_room)
            total += count * (cycles + gap)
        return total if strategy.persistent else max(total, costs.LAUNCH * len(ops))

    def _layer(self, op: FusedOp, context: LaunchContext | None = None) -> Layer | None:
        """The op's shape, if it is a GEMM that the tensor-core kernels can do."""
        if isinstance(op.anchor, Gated) and (own := self._layer(op.anchor.ops[0])):
            return own._replace(n=2 * own.n, instructions=ceil_div(layers.instructions(op), 2), gated=True)
        if not isinstance(op.anchor, Gemm) or (geometry := op.anchor.geometry) is None:
            return None
        if op not in self._layers:
            found = Layer(geometry.shape, geometry.window, op.anchor.k, op.n, instructions=layers.instructions(op))
            self._layers[op] = found if tiles.suitable(geometry.shape, geometry.window) else None
        layer = self._layers[op]
        return layer._replace(resident=True) if layer and context and geometry.source in context.resident else layer

    def _resides(self, op: FusedOp, positions: int) -> bool:
        """Whether one work-group can hold the whole of a layer's result, for so many positions, in its registers."""
        return bool(self._layer(op)) and 16 <= op.m <= _RESIDENT_ROWS // positions and op.n <= _RESIDENT_COLUMNS


def _memory_bound(op: FusedOp, batch: int, units: int, strategy: LaunchStrategy) -> costs.Time:
    """An op that has no tile is bound by the loads that are under way at once, and attention also by its keys."""
    threads = strategy.threads * strategy.together if strategy.persistent else _FULL_THREADS
    if isinstance(op.anchor, Depthwise):  # its registers leave room for no more
        threads = min(threads, _FULL_THREADS // 2)
    rounds = op.work * (4 if op.flops else 1) * batch / (units * threads * 32)
    work = rounds * costs.ROUND_OF_LOADS + op.flops * batch / (units * costs.ATTENTION_FLOPS)
    latency = (
        costs.HAND_OVER + costs.START + (op.anchor.keys * costs.KEY if isinstance(op.anchor, FusedAttention) else 0)
    )
    return costs.Time(latency + work, work * threads / _FULL_THREADS)
