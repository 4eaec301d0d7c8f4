"""Tensor cores through inline PTX: fp16 operands and fp32 sums. What they cannot do falls to the portable family."""

from collections.abc import Sequence
from itertools import pairwise

from clpool.compiler.families import pairs
from clpool.compiler.families.base import Chain, packed, pad_to, subject
from clpool.compiler.families.portable import Portable
from clpool.compiler.families.tiles import (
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
from clpool.compiler.plan import Work
from clpool.compiler.stage import DoesNotFit, Site, Stage
from clpool.compiler.steps import HALF, Buffer, FusedAttention, Product, Step, ceil_div, round_up
from clpool.network.graph import Array, Tensor

_RESIDENT_COLUMNS = 128  # wider layers gain more from sharing weights among many positions than from one launch
_RESIDENT_ROWS = 384


class Nvidia(Portable):
    name = "nvidia"
    headers = ("common.cl", "nvidia/ptx.cl")
    skew_up_to = _RESIDENT_COLUMNS
    width = 8

    def batch_limits(self, steps: Sequence[Step], max_batch: int) -> list[int]:
        """A network with many kinds of layer gets fewer schedules, since each takes long to build."""
        varied = len({subject(step) for step in steps if step.flops}) > 7
        return [limit for limit in ((4, 32) if varied else (1, 4, 16, 64)) if 2 * limit <= max_batch] + [max_batch]

    def splits_winograd(self, step: Step) -> bool:
        return False

    def fuses_attention(self, attention: Tensor) -> bool:
        return max(attention.inputs[0].shape[2], attention.shape[2]) <= 128

    def chains(self, steps: Sequence[Step], limit: int) -> Sequence[Chain]:
        units = self.traits.compute_units
        # Rough times in microseconds, from an H100: a launch or a relay's hand-over, and the work at its usual rate.
        flops, heavy = sum(step.flops for step in steps), sum(step.flops > 0 for step in steps)
        spread = flops * limit / (4.2e6 * units)
        ways = [(8 * heavy + 3 * (len(steps) - heavy) + spread, chain) for chain in super().chains(steps, limit)]
        if spread < 30 * heavy and limit <= 32:
            for threads in (128, 256) if spread < 1.5 * heavy else (256, 128):
                room = max(self.traits.local_bytes * threads // 256 - 2048, 46 << 10)  # 256 threads to a multiprocessor
                ways.append((3.5 * len(steps) + 1.4 * spread, Chain(threads, limit, True, room, relay=True)))
        towers = [step for step in steps if _resides(step, 1)]
        if 2 * sum(step.flops for step in towers) > flops:
            rows, room = max(towers, key=lambda step: step.flops).rows, self.traits.local_bytes - (24 << 10)
            for count in range(1, min(_RESIDENT_ROWS // rows, limit, 6) + 1):
                waves = ceil_div(limit, count * units) if limit < 2 * count * units else limit / (count * units)
                time = waves * (len(steps) + flops * count / 5e6)
                for groups in dict.fromkeys((max(2, min(3, ceil_div(count * rows, 64))), ceil_div(count * rows, 128))):
                    ways.append((time, Chain(128 * groups, count, True, room, must_fit=True)))
        return [chain for _, chain in sorted(ways, key=lambda way: way[0])]

    def joins(self, step: Step, chain: Chain, limit: int) -> bool:
        if chain.relay:
            return True
        if isinstance(step.core, Product):
            fits = whole_tile(step.rows * chain.positions, step.columns, chain.threads) is not None
            return chain.products and fits and _resides(step, chain.positions)
        return super().joins(step, chain, limit)

    def overwritable(self, step: Step) -> Buffer | None:
        return step.core.geometry.source if isinstance(step.core, Product) and step.core.geometry else None

    def heavy_stage(self, step: Step, site: Site) -> Stage:
        core = step.core
        if isinstance(core, FusedAttention):
            return self._attention(step, core, site)
        if layer := _layer(step, site):
            if site.chained and site.threads:
                whole = whole_tile(step.rows * site.rows, step.columns, site.threads)
                if whole is None or not rings(layer, whole, site.scratch, self.traits.wgmma):
                    raise DoesNotFit
                return self._on_tensor_cores(step, layer, whole, site)
            if cuts := self._cuts(step, layer, site):
                cut = site.choose(subject(step), cuts)
                if isinstance(cut, Tile):
                    return self._on_tensor_cores(step, layer, cut, site)
                return self._in_pairs(step, layer, cut, site)
        return super().heavy_stage(step, site)

    def _cuts(self, step: Step, layer: Layer, site: Site) -> list[Tile | pairs.Pairing]:
        """The ways to spread a layer over the device, best first."""
        rows, units = step.rows * site.rows, self.traits.compute_units
        times: dict[Tile | pairs.Pairing, float] = dict(spread_tiles(layer, rows, units, site.threads, site.scratch))
        if self.traits.wgmma and not site.threads:
            times |= {way: way.cycles(layer, site.rows, units) for way in pairs.pairings(layer, site.scratch)}
        return sorted(times, key=times.__getitem__)[:6]

    def link(self, stages: Sequence[Stage]) -> None:
        """On Hopper, each layer of a chain starts fetching the next one's weights, if its ring can stay clear."""
        layers = [stage for stage in stages if isinstance(stage.step.core, Product)]
        if not self.traits.wgmma or not layers:
            return
        others = round_up(max((stage.scratch for stage in stages if stage not in layers), default=0), 128)
        clear = all(others + stage.scratch <= stage.site.scratch for stage in layers)
        for stage in layers if clear else ():
            stage.define(HEADER_AT=others)
            stage.scratch += others
        for stage, following in pairwise(layers):
            layer = _layer(following.step, following.site)
            if layer and layer.resident and (clear or stages.index(following) == stages.index(stage) + 1):
                slots, slices = following.number("STAGES"), following.number("DEEP") * following.number("STEP_TAPS")
                stage.define(
                    NEXT=stage.pointer(_weights(following.step, layer, following.number("RUN"))).name,
                    NEXT_BYTES=32 * slices * round_up(layer.columns, 32),
                    NEXT_STAGES=slots,
                    NEXT_STEPS=min(slots - 1, layer.sixteens * layer.window.taps // slices),
                )
                following.define(PREFETCHED=True)

    def _on_tensor_cores(self, step: Step, layer: Layer, tile: Tile, site: Site) -> Stage:
        assert isinstance(step.core, Product)
        geometry = step.core.geometry
        assert geometry is not None
        window, options = layer.window, rings(layer, tile, site.scratch, self.traits.wgmma)
        ring = site.choose(f"{subject(step)}, ring for {tile}", options[:4])
        work = Work(step.rows, tile.rows, ceil_div(step.columns, tile.columns))
        stage = Stage(step, site, "nvidia/product.cl", tile.threads, work, HEADER + ring.bytes)
        stage.keep_constants("HEADER_AT + 256", HEADER - 256)
        stage.finisher(8)
        run = ring.taps if window.taps > 1 else ring.deep
        # Two bursts of strips share with the sums whatever registers the addresses leave.
        spare = min(255, 65536 // tile.threads) - (56 if site.threads else 36) - tile.held * tile.width // 2
        strips = ring.deep * ring.taps * tile.held
        stage.define(
            SOURCE=f"({stage.pointer(geometry.source).name} + {geometry.offset})",
            WEIGHTS=stage.pointer(_weights(step, layer, run)).name,
            RUN=run,
            RESIDENT=layer.resident,
            PITCH=geometry.pitch,
            SPAN=span(layer.shape, window, tile.rows),
            DEPTH=layer.sixteens,
            COLUMNS=round_up(step.columns, 32),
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
            IN_CHAIN=site.chained,
            MAY_BE_IN_PLACE=site.threads is not None,
            HEADER=HEADER,
            WGMMA=self.traits.wgmma,
        )
        stage.define(PREFETCHED=False, HEADER_AT=0)  # until `link` knows better
        for name in ("size", "stride", "dilation", "before"):
            stage.define(**dict(zip((f"{name.upper()}_Y", f"{name.upper()}_X"), getattr(window, name), strict=True)))
        if self.traits.wgmma:
            stage.define(**wgmma_macros(tile.width))
        return stage

    def _in_pairs(self, step: Step, layer: Layer, way: pairs.Pairing, site: Site) -> Stage:
        assert isinstance(step.core, Product)
        geometry = step.core.geometry
        assert geometry is not None
        work = Work(pairs.pairs_in_board(layer), way.pairs, ceil_div(step.columns, way.columns))
        stage = Stage(step, site, "nvidia/paired.cl", way.threads, work, way.scratch(layer))
        stage.saving = 3 * step.rows / (4 * work.units)
        stage.keep_constants(str(pairs.CONSTANTS_AT), pairs.HEADER - pairs.CONSTANTS_AT)
        stage.finisher(8)
        stage.define(
            SOURCE=f"({stage.pointer(geometry.source).name} + {geometry.offset})",
            WEIGHTS=stage.pointer(pairs.paired_weights(step.core, layer, way.columns)).name,
            PITCH=geometry.pitch,
            DEPTH=layer.sixteens,
            HEIGHT=layer.shape[0],
            WIDTH=layer.shape[1],
            LINES=way.lines(layer),
            TILE_COLUMNS=way.columns,
            COLUMN_TILES=work.times,
            DEEP=way.deep,
            STAGES=way.stages,
            ZEROS=pairs.ZEROS,
            HEADER=pairs.HEADER,
            **wgmma_macros(way.columns),
        )
        return stage

    def _attention(self, step: Step, core: FusedAttention, site: Site) -> Stage:
        depth, width = round_up(core.depth, 16), round_up(step.columns, 16)
        heads = site.rows * step.groups

        def cost(tile: Tile) -> float:
            groups = heads * ceil_div(step.rows, tile.rows)
            return ceil_div(groups, self.traits.compute_units) * (max(tile.rows, 64 * tile.held) + 48)

        tiles = [Tile(warps, 1, held, width) for warps in (4, 6, 8, 2) for held in (1, 2) if held * width <= 128]
        tiles = [Tile(site.threads // 32, 1, 1, width)] if site.threads else tiles
        tile = site.choose(subject(step), sorted(tiles, key=cost)[:6])
        scratch = 2 * (tile.rows * (depth + 8) + 64 * (depth + width + 16))
        if scratch > site.scratch:
            if site.threads:
                raise DoesNotFit
            tile, scratch = Tile(2, 1, 1, width), 2 * (32 * (depth + 8) + 64 * (depth + width + 16))
        work = Work(round_up(step.rows, tile.rows) * step.groups, tile.rows)
        stage = Stage(step, site, "nvidia/attention.cl", tile.threads, work, scratch)
        stage.reader("QUERY", core.query, "gm", ("k", core.depth), 8)
        stage.reader("KEY", core.key, "gs", ("k", core.depth), 8)
        stage.reader("VALUE", core.value, "gs", ("n", step.columns), 8)
        stage.reader("BIAS", core.bias, "gm", ("s", core.keys), 2, "-INFINITY")
        stage.finisher(2)
        stage.define(KEYS=core.keys, DEPTH=core.depth, WIDTH=step.columns, HELD=tile.held, SCALE=f"{core.scale:.9e}f")
        return stage


def wgmma_macros(columns: int) -> dict[str, str]:
    """The parts of the instruction that depend on its width, which the preprocessor cannot count out."""
    sums = range(columns // 2)
    rest = "{{%{},%{},%{},%{}}},%{}".format(*range(len(sums), len(sums) + 5))
    return {
        "SHAPE": f'"m64n{columns}k16"',
        "SLOTS": f'"{{{",".join(f"%{i}" for i in sums)}}},{rest}"',
        "SUMS(s)": ", ".join(f'"+f"(s[{i}])' for i in sums),
    }


def _layer(step: Step, site: Site | None = None) -> Layer | None:
    """The step's shape, if it is a product that the tensor-core kernel can do."""
    core = step.core
    if (
        not isinstance(core, Product)
        or core.geometry is None
        or not suitable(core.geometry.shape, core.geometry.window)
    ):
        return None
    resident = site is not None and core.geometry.source in site.resident
    return Layer(core.geometry.shape, core.geometry.window, core.depth, step.columns, resident)


def _resides(step: Step, positions: int) -> bool:
    """Whether one work-group can hold the whole of a layer's result, for so many positions, in its registers."""
    return bool(_layer(step)) and 16 <= step.rows <= _RESIDENT_ROWS // positions and step.columns <= _RESIDENT_COLUMNS


def _weights(step: Step, layer: Layer, run: int) -> Buffer:
    assert isinstance(step.core, Product)
    taps, columns = layer.window.taps, round_up(step.columns, 32)
    # Over a resident source, an inner product's runs divide its true depth, and perhaps not the packed one.
    depth = 16 * round_up(layer.packed_sixteens, run if taps == 1 else 1)

    def pack(weights: Array) -> Array:
        slices = pad_to(weights[0].astype(HALF), depth, columns).reshape(taps, -1, 16, columns).swapaxes(0, 1)
        return in_runs(slices, run)

    return packed(step.core, run, taps * depth * columns, HALF, pack)
