"""Tensor cores through inline PTX: fp16 operands and fp32 sums. What they cannot do falls to the portable family."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from clpool.compiler.function import DeviceFunction, DoesNotFit, LaunchContext
from clpool.compiler.ops import HALF, Buffer, FusedAttention, FusedOp, Gemm, ceil_div, round_up
from clpool.compiler.plan import DeviceCaps, Work
from clpool.compiler.targets.base import LaunchStrategy, packed, pad_to, tuning_key
from clpool.compiler.targets.nvidia import winograd
from clpool.compiler.targets.nvidia.tiles import (
    HEADER,
    Layer,
    Tile,
    in_runs,
    rings,
    span,
    spread_tiles,
    suitable,
    whole_tile,
)
from clpool.compiler.targets.portable.target import Portable
from clpool.network.graph import Array, DType, Tensor

_RESIDENT_COLUMNS = 128  # wider layers gain more from sharing weights among many positions than from one launch
_RESIDENT_ROWS = 384


class Nvidia(Portable):
    name = "nvidia"
    headers = ("common.cl", "nvidia/ptx.cl")
    skew_up_to = _RESIDENT_COLUMNS
    width = 8

    def __init__(self, caps: DeviceCaps, real: DType, quick: bool) -> None:
        super().__init__(replace(caps, wgmma=False) if quick else caps, real, quick)  # wgmma is built twice

    def batch_limits(self, ops: Sequence[FusedOp], max_batch: int) -> list[int]:
        """A network with many kinds of layer gets fewer schedules, since each takes long to build."""
        varied = len({tuning_key(op) for op in ops if op.flops}) > 7
        return [limit for limit in ((4, 32) if varied else (1, 4, 16, 64)) if 2 * limit <= max_batch] + [max_batch]

    def splits_winograd(self, op: FusedOp) -> bool:
        return False

    def fuses_attention(self, attention: Tensor) -> bool:
        return max(attention.inputs[0].shape[2], attention.shape[2]) <= 128

    def strategies(self, ops: Sequence[FusedOp], limit: int) -> Sequence[LaunchStrategy]:
        units = self.caps.compute_units
        # Rough times in microseconds, from an H100: a launch or a relay's hand-over, and the work at its usual rate.
        flops, heavy = sum(op.flops for op in ops), sum(op.flops > 0 for op in ops)
        spread = flops * limit / (4.2e6 * units)
        ways = [(8 * heavy + 3 * (len(ops) - heavy) + spread, strategy) for strategy in super().strategies(ops, limit)]
        if spread < 30 * heavy and limit <= 32:
            for threads in (128, 256) if spread < 1.5 * heavy else (256, 128):
                room = max(self.caps.local_bytes * threads // 256 - 2048, 46 << 10)  # 256 threads to a multiprocessor
                ways.append(
                    (3.5 * len(ops) + 1.4 * spread, LaunchStrategy(threads, limit, True, room, persistent=True))
                )
        towers = [op for op in ops if _resides(op, 1)]
        if 2 * sum(op.flops for op in towers) > flops:
            rows, room = max(towers, key=lambda op: op.flops).m, self.caps.local_bytes - (24 << 10)
            for count in range(1, min(_RESIDENT_ROWS // rows, limit, 6) + 1):
                waves = ceil_div(limit, count * units) if limit < 2 * count * units else limit / (count * units)
                time = waves * (len(ops) + flops * count / 5e6)
                for groups in dict.fromkeys((max(2, min(3, ceil_div(count * rows, 64))), ceil_div(count * rows, 128))):
                    ways.append((time, LaunchStrategy(128 * groups, count, True, room, must_fit=True)))
        return [strategy for _, strategy in sorted(ways, key=lambda way: way[0])]

    def joins(self, op: FusedOp, strategy: LaunchStrategy, limit: int) -> bool:
        if strategy.persistent:
            return True
        if isinstance(op.anchor, Gemm):
            fits = whole_tile(op.m * strategy.positions, op.n, strategy.threads) is not None
            return strategy.gemms and fits and _resides(op, strategy.positions)
        return super().joins(op, strategy, limit)

    def overwritable(self, op: FusedOp) -> Buffer | None:
        return op.anchor.geometry.source if isinstance(op.anchor, Gemm) and op.anchor.geometry else None

    def heavy_function(self, op: FusedOp, context: LaunchContext) -> DeviceFunction:
        anchor = op.anchor
        if isinstance(anchor, FusedAttention):
            return self._attention(op, anchor, context)
        if layer := _layer(op, context):
            if context.multilayer and context.threads:
                whole = whole_tile(op.m * context.batch, op.n, context.threads)
                if whole is None or not rings(layer, whole, context.scratch, self.caps.wgmma):
                    raise DoesNotFit
                return self._on_tensor_cores(op, layer, whole, context)
            if cuts := self._cuts(op, layer, context):
                cut = context.choose(tuning_key(op), cuts)
                if isinstance(cut, Tile):
                    return self._on_tensor_cores(op, layer, cut, context)
                return self._in_pairs(op, layer, cut, context)
        return super().heavy_function(op, context)

    def _cuts(self, op: FusedOp, layer: Layer, context: LaunchContext) -> list[Tile | winograd.Pairing]:
        """The ways to spread a layer over the device, best first."""
        rows, units = op.m * context.batch, self.caps.compute_units
        times: dict[Tile | winograd.Pairing, float] = dict(
            spread_tiles(layer, rows, units, context.threads, context.scratch)
        )
        if self.quick:
            times = {tile: t for tile, t in times.items() if isinstance(tile, Tile) and tile.held * tile.width <= 64}
        if self.caps.wgmma and not context.threads and isinstance(op.anchor, Gemm) and not op.anchor.exact:
            times |= {way: way.cycles(layer, context.batch, units) for way in winograd.pairings(layer, context.scratch)}
        return sorted(times, key=times.__getitem__)[:6]

    def link(self, functions: Sequence[DeviceFunction]) -> None:
        """On Hopper, each layer of a chain starts fetching the next one's weights, if its ring can stay clear."""
        layers = [function for function in functions if isinstance(function.op.anchor, Gemm)]
        if not self.caps.wgmma or not layers:
            return
        others = round_up(max((function.scratch for function in functions if function not in layers), default=0), 128)
        clear = all(others + function.scratch <= function.context.scratch for function in layers)
        for function in layers if clear else ():
            function.define(HEADER_AT=others)
            function.scratch += others
        for function, following in pairwise(layers):
            layer = _layer(following.op, following.context)
            if layer and layer.resident and (clear or functions.index(following) == functions.index(function) + 1):
                slots, slices = following.number("STAGES"), following.number("DEEP") * following.number("STEP_TAPS")
                function.define(
                    NEXT=function.pointer(_weights(following.op, layer, following.number("RUN"))).name,
                    NEXT_BYTES=32 * slices * round_up(layer.columns, 32),
                    NEXT_STAGES=slots,
                    NEXT_STEPS=min(slots - 1, layer.sixteens * layer.window.taps // slices),
                )
                following.define(PREFETCHED=True)

    def _on_tensor_cores(self, op: FusedOp, layer: Layer, tile: Tile, context: LaunchContext) -> DeviceFunction:
        assert isinstance(op.anchor, Gemm)
        geometry = op.anchor.geometry
        assert geometry is not None
        window, options = layer.window, rings(layer, tile, context.scratch, self.caps.wgmma)
        ring = context.choose(f"{tuning_key(op)}, ring for {tile}", options[:4])
        work = Work(op.m, tile.rows, ceil_div(op.n, tile.columns))
        function = DeviceFunction(op, context, "nvidia/conv.cl", tile.threads, work, HEADER + ring.bytes)
        function.keep_constants("HEADER_AT + 256", HEADER - 256)
        function.epilogue(8, geometry.source.scale)
        run = ring.taps if window.taps > 1 else ring.deep
        # Two bursts of strips share with the sums whatever registers the addresses leave.
        spare = min(255, 65536 // tile.threads) - (56 if context.threads else 36) - tile.held * tile.width // 2
        strips = ring.deep * ring.taps * tile.held
        function.define(
            SOURCE=f"({function.pointer(geometry.source).name} + {geometry.offset})",
            WEIGHTS=function.pointer(_weights(op, layer, run)).name,
            RUN=run,
            RESIDENT=layer.resident,
            PITCH=geometry.pitch,
            SPAN=span(layer.shape, window, tile.rows),
            DEPTH=layer.sixteens,
            COLUMNS=round_up(op.n, 32),
            HEIGHT=layer.shape[0],
            WIDTH=layer.shape[1],
            ACROSS=geometry.places[1],
            WARPS=tile.warps,
            HELD=tile.held,
            OWN_COLUMNS=tile.width,
            STAGES=ring.stages,
            DEEP=ring.deep,
            STEP_TAPS=ring.taps,
            BURST=max(n for n in range(1, 7) if strips % n == 0 and (n == 1 or 8 * n <= spare)),
            IN_CHAIN=context.multilayer,
            MAY_BE_IN_PLACE=context.threads is not None,
            HEADER=HEADER,
            WGMMA=self.caps.wgmma,
        )
        function.define(PREFETCHED=False, HEADER_AT=0)  # until `link` knows better
        for name in ("size", "stride", "dilation", "before"):
            function.define(**dict(zip((f"{name.upper()}_Y", f"{name.upper()}_X"), getattr(window, name), strict=True)))
        if self.caps.wgmma:
            function.define(**wgmma_macros(tile.width))
        return function

    def _in_pairs(self, op: FusedOp, layer: Layer, way: winograd.Pairing, context: LaunchContext) -> DeviceFunction:
        assert isinstance(op.anchor, Gemm)
        geometry = op.anchor.geometry
        assert geometry is not None
        work = Work(winograd.pairs_in_board(layer), way.pairs, ceil_div(op.n, way.columns))
        function = DeviceFunction(op, context, "nvidia/winograd.cl", way.threads, work, way.scratch(layer))
        function.saving = 3 * op.m / (4 * work.units)
        function.keep_constants(str(winograd.CONSTANTS_AT), winograd.HEADER - winograd.CONSTANTS_AT)
        function.epilogue(8, geometry.source.scale)
        function.define(
            SOURCE=f"({function.pointer(geometry.source).name} + {geometry.offset})",
            WEIGHTS=function.pointer(winograd.paired_weights(op.anchor, layer, way.columns)).name,
            PITCH=geometry.pitch,
            DEPTH=layer.sixteens,
            HEIGHT=layer.shape[0],
            WIDTH=layer.shape[1],
            LINES=way.lines(layer),
            TILE_COLUMNS=way.columns,
            COLUMN_TILES=work.times,
            DEEP=way.deep,
            STAGES=way.stages,
            ZEROS=winograd.ZEROS,
            HEADER=winograd.HEADER,
            **wgmma_macros(way.columns),
        )
        return function

    def _attention(self, op: FusedOp, anchor: FusedAttention, context: LaunchContext) -> DeviceFunction:
        depth, width = round_up(anchor.k, 16), round_up(op.n, 16)
        heads = context.batch * op.groups

        def cost(tile: Tile) -> float:
            groups = heads * ceil_div(op.m, tile.rows)
            return ceil_div(groups, self.caps.compute_units) * (max(tile.rows, 64 * tile.held) + 48)

        tiles = [Tile(warps, 1, held, width) for warps in (4, 6, 8, 2) for held in (1, 2) if held * width <= 128]
        tiles = [Tile(context.threads // 32, 1, 1, width)] if context.threads else tiles
        tile = context.choose(tuning_key(op), sorted(tiles, key=cost)[:6])
        scratch = 2 * (tile.rows * (depth + 8) + 64 * (depth + width + 16))
        if scratch > context.scratch:
            if context.threads:
                raise DoesNotFit
            tile, scratch = Tile(2, 1, 1, width), 2 * (32 * (depth + 8) + 64 * (depth + width + 16))
        work = Work(round_up(op.m, tile.rows) * op.groups, tile.rows)
        function = DeviceFunction(op, context, "nvidia/attention.cl", tile.threads, work, scratch)
        function.reader("QUERY", anchor.query, "gm", ("k", anchor.k), 8)
        function.reader("KEY", anchor.key, "gs", ("k", anchor.k), 8)
        function.reader("VALUE", anchor.value, "gs", ("n", op.n), 8)
        function.reader("BIAS", anchor.bias, "gm", ("s", anchor.keys), 2, "-INFINITY")
        function.epilogue(2)
        function.define(KEYS=anchor.keys, DEPTH=anchor.k, WIDTH=op.n, HELD=tile.held, SCALE=f"{anchor.scale:.9e}f")
        return function


def wgmma_macros(columns: int) -> dict[str, str]:
    """The parts of the instruction that depend on its width, which the preprocessor cannot count out."""
    sums = range(columns // 2)
    rest = "{{%{},%{},%{},%{}}},%{}".format(*range(len(sums), len(sums) + 5))
    return {
        "SHAPE": f'"m64n{columns}k16"',
        "SLOTS": f'"{{{",".join(f"%{i}" for i in sums)}}},{rest}"',
        "SUMS(s)": ", ".join(f'"+f"(s[{i}])' for i in sums),
    }


def _layer(op: FusedOp, context: LaunchContext | None = None) -> Layer | None:
    """The step's shape, if it is a product that the tensor-core kernel can do."""
    anchor = op.anchor
    if (
        not isinstance(anchor, Gemm)
        or anchor.geometry is None
        or not suitable(anchor.geometry.shape, anchor.geometry.window)
    ):
        return None
    resident = context is not None and anchor.geometry.source in context.resident
    return Layer(anchor.geometry.shape, anchor.geometry.window, anchor.k, op.n, resident)


def _resides(op: FusedOp, positions: int) -> bool:
    """Whether one work-group can hold the whole of a layer's result, for so many positions, in its registers."""
    return bool(_layer(op)) and 16 <= op.m <= _RESIDENT_ROWS // positions and op.n <= _RESIDENT_COLUMNS


def _weights(op: FusedOp, layer: Layer, run: int) -> Buffer:
    assert isinstance(op.anchor, Gemm)
    taps, columns = layer.window.taps, round_up(op.n, 32)
    # Over a resident source, an inner product's runs divide its true depth, and perhaps not the packed one.
    depth = 16 * round_up(layer.packed_sixteens, run if taps == 1 else 1)

    def pack(weights: Array) -> Array:
        slices = pad_to(weights[0].astype(HALF), depth, columns).reshape(taps, -1, 16, columns).swapaxes(0, 1)
        return in_runs(slices, run)

    return packed(op.anchor, run, taps * depth * columns, HALF, pack)
