"""Device functions for convolutions and dense layers on tensor cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from clpool.compiler.function import DeviceFunction, DoesNotFit, LaunchContext
from clpool.compiler.ops import HALF, Buffer, FusedOp, Gemm, Geometry, ceil_div, round_up
from clpool.compiler.plan import Work
from clpool.compiler.symbols import find, loads
from clpool.compiler.targets.base import packed, tuning_key
from clpool.compiler.targets.nvidia import costs, split_k, tiles, winograd
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.targets.nvidia.split_k import SplitTile
from clpool.compiler.targets.nvidia.tiles import HEADER, Layer, Pipeline, Tile
from clpool.compiler.targets.nvidia.winograd import WinogradTile
from clpool.compiler.weights import Weights

_ACTIVATION_INSTRUCTIONS = {"mish": 10, "silu": 4, "sigmoid": 5, "gelu_tanh": 9, "gelu": 30, "tanh": 16, "elu": 5}
_LONGEST_PERSISTENT_EPILOGUE = 3000  # instructions
_FEW_SUMS = 64  # with which a tile is kept whatever its epilogue, so that every layer has one


class Limits(NamedTuple):
    """What a layer's tile must fit in."""

    scratch: int
    threads: int | None = None
    """Set where it shares a persistent kernel with other ops, like the two below."""
    occupancy: int = 1
    together: int = 1


class Candidate(NamedTuple):
    cycles: float
    tile: Tile | WinogradTile | SplitTile
    occupancy: int
    scratch: int

    def __str__(self) -> str:
        return f"{self.tile}, {self.occupancy} to a multiprocessor" if self.occupancy > 1 else str(self.tile)


@dataclass(eq=False, kw_only=True)
class DirectFunction(DeviceFunction):
    """A layer by the direct method, whose operands come through a pipeline."""

    layer: Layer
    pipeline: Pipeline

    @property
    def run(self) -> int:
        """The slices of weights that lie together for each block of columns."""
        return self.pipeline.taps if self.layer.window.taps > 1 else self.pipeline.k_tiles


@lru_cache(4096)
def candidates(layer: Layer, batch: int, card: Card, limits: Limits, allow_winograd: bool) -> list[Candidate]:
    """The ways to spread a layer over the device, best first."""
    found, rows, persistent = [], layer.m * batch, limits.threads is not None
    for occupancy in [limits.occupancy] if persistent else (1, 2):
        room = limits.scratch if persistent else limits.scratch // occupancy
        tasks: list[tuple[Tile | WinogradTile | SplitTile, costs.Task, int]] = []
        for tile in tiles.fitting_tiles(card, limits.threads, occupancy):
            if tile.n < 2 * round_up(layer.n, 32) and (options := tiles.pipelines(layer, tile, room, card.wgmma)):
                count = ceil_div(rows, tile.m) * ceil_div(layer.n, tile.n)
                tasks.append((tile, tiles.task(layer, tile, options[0], rows, card), count))
        for split in split_k.fitting_tiles(layer, batch, card.compute_units, room, limits.threads, occupancy):
            tasks.append((split, split.task(layer, rows, card), split.work(layer).groups(batch)))
        if allow_winograd:
            for way in winograd.fitting_tiles(layer, room, limits.threads, occupancy, card.wgmma):
                tasks.append((way, way.task(layer, card), way.work(layer).groups(batch)))
        for shape, task, count in tasks:
            if persistent and not isinstance(shape, SplitTile) and _is_too_long(shape.sums, layer):
                continue
            together = limits.together if persistent else occupancy
            cycles = costs.spread(task, count, batch, card.compute_units, together, persistent)
            found.append(Candidate(cycles, shape, occupancy, room))
    return sorted(found, key=lambda candidate: candidate.cycles)


def _is_too_long(sums: int, layer: Layer) -> bool:
    """An epilogue is unrolled over a thread's sums. With several long ones, a kernel spills and takes 20 s to build."""
    return sums > _FEW_SUMS and sums * layer.instructions > _LONGEST_PERSISTENT_EPILOGUE


def spread_layer(op: FusedOp, layer: Layer, way: Candidate, context: LaunchContext, card: Card) -> DeviceFunction:
    if isinstance(way.tile, WinogradTile):
        function = _winograd(op, layer, way.tile, context, card, way.occupancy)
    elif isinstance(way.tile, SplitTile):
        function = _split(op, layer, way.tile, context)
    else:
        function = _direct(op, layer, way.tile, context, card, way.occupancy, way.scratch)
    function.occupancy = way.occupancy
    return function


def whole_layer(op: FusedOp, layer: Layer, context: LaunchContext, card: Card) -> DeviceFunction:
    """One work-group computes all of the layer for its positions."""
    assert context.threads
    tile = tiles.whole_tile(op.m * context.batch, op.n, context.threads)
    if tile is None or not tiles.pipelines(layer, tile, context.scratch, False if layer.is_matrix else card.wgmma):
        raise DoesNotFit
    return _direct(op, layer, tile, context, card, 1, context.scratch)


def prefetch_next_weights(functions: Sequence[DeviceFunction]) -> None:
    """Have each layer of a multi-layer kernel start fetching the next one's weights, if its pipeline stays clear."""
    layers = [function for function in functions if isinstance(function, DirectFunction)]
    others = round_up(max((function.scratch for function in functions if function not in layers), default=0), 128)
    clear = all(others + function.scratch <= function.context.scratch for function in layers)
    for function in layers if clear else ():
        function.define(HEADER_AT=others)
        function.scratch += others
    for function, following in pairwise(layers):
        layer, pipeline = following.layer, following.pipeline
        if layer.resident and (clear or functions.index(following) == functions.index(function) + 1):
            stages, slices = pipeline.stages, pipeline.k_tiles * pipeline.taps
            function.define(
                NEXT=function.pointer(_weights(following.op, layer, following.run)).name,
                NEXT_BYTES=32 * slices * round_up(layer.n, 32),
                NEXT_STAGES=stages,
                NEXT_STEPS=min(stages - 1, layer.k_tiles * layer.window.taps // slices),
            )
            following.define(PREFETCHED=True)


def instructions(op: FusedOp) -> int:
    """About how many the epilogue needs for one result."""
    values = [store.value for store in op.stores]
    activations = sum(cost * len(list(find(name, *values))) for name, cost in _ACTIVATION_INSTRUCTIONS.items())
    return 3 * len(values) + 2 * len(list(loads(*values))) + activations


def wgmma_macros(columns: int, prefix: str = "") -> dict[str, str]:
    """The parts of the instruction that depend on its width, which the preprocessor cannot count out."""
    count = columns // 2
    sums = ",".join(f"%{i}" for i in range(count))
    return {
        f"{prefix}SHAPE": f'"m64n{columns}k16"',
        f"{prefix}OPERANDS": '"{{{}}},{{%{},%{},%{},%{}}},%{}"'.format(sums, *range(count, count + 5)),
        f"{prefix}LOCAL_OPERANDS": f'"{{{sums}}},%{count},%{count + 1}"',
        f"{prefix}SUMS(s)": ", ".join(f'"+f"(s[{i}])' for i in range(count)),
    }


def _direct(
    op: FusedOp, layer: Layer, tile: Tile, context: LaunchContext, card: Card, occupancy: int, room: int
) -> DeviceFunction:
    as_matrix = card.wgmma and layer.is_matrix and not context.multilayer
    options = tiles.pipelines(layer, tile, room, as_matrix if layer.is_matrix else card.wgmma)
    pipeline = context.choose(f"{tuning_key(op)}, ring for {tile}", options[:4])
    work = Work(op.m, tile.m, ceil_div(op.n, tile.n))
    template = "nvidia/gemm.cl" if as_matrix else "nvidia/conv_wgmma.cl" if card.wgmma else "nvidia/conv_mma.cl"
    function = DirectFunction(op, context, template, tile.threads, work, pipeline.bytes, layer=layer, pipeline=pipeline)
    _begin(function, "HEADER_AT + 256", HEADER - 256, tile.n)
    # Two bursts of strips share with the preloads whatever registers the sums and addresses leave.
    spare, row_registers = tiles.spare_registers(tile, occupancy), function.preloads * tile.warp_n // 8
    lane_rows = 2 * tile.m_tiles
    early = 0 < lane_rows * row_registers <= spare - (0 if as_matrix else 48) and not context.multilayer
    function.define(
        K_TILES=layer.k_tiles,
        COLUMNS=round_up(op.n, 32),
        WARPS_M=tile.warps_m,
        M_TILES=tile.m_tiles,
        WARP_N=tile.warp_n,
        STAGES=pipeline.stages,
        EARLY=early,
        AHEAD=lane_rows if early else max(1, min(lane_rows, spare // max(1, row_registers))),
        HEADER=HEADER,
        HEADER_AT=0,
        **(wgmma_macros(tile.warp_n) if card.wgmma else {}),
    )
    if as_matrix:
        function.scratch += tiles.SWIZZLE_ALIGNMENT
        function.define(WEIGHTS=function.pointer(matrix_weights(op)).name, BLOCKS=pipeline.k_tiles // 4)
    else:
        _define_pipeline(function, tile, spare + (0 if context.threads else 20))
    if not card.wgmma:
        function.define(LOAD_EARLY=spare >= 8 * tile.m_tiles + tile.warp_n // 2)
    return function


def _define_pipeline(function: DirectFunction, tile: Tile, spare: int) -> None:
    layer, pipeline, run = function.layer, function.pipeline, function.run
    window, strips = layer.window, pipeline.k_tiles * pipeline.taps * tile.m_tiles
    function.define(
        WEIGHTS=function.pointer(_weights(function.op, layer, run)).name,
        RUN=run,
        RESIDENT=layer.resident,
        SPAN=tiles.span(layer.shape, window, tile.m),
        STEP_K=pipeline.k_tiles,
        STEP_TAPS=pipeline.taps,
        SOURCE_STAGES=pipeline.source_stages,
        SOURCE_BYTES=pipeline.source_bytes,
        BURST=max(n for n in range(1, 7) if strips % n == 0 and (n == 1 or 8 * n <= spare)),
        PREFETCHED=False,
    )
    _define_window(function, layer)


def _define_window(function: DeviceFunction, layer: Layer) -> None:
    window = layer.window
    function.define(HEIGHT=layer.shape[0], WIDTH=layer.shape[1], ACROSS=window.places(*layer.shape)[1])
    for name in ("size", "stride", "dilation", "before"):
        function.define(**dict(zip((f"{name.upper()}_Y", f"{name.upper()}_X"), getattr(window, name), strict=True)))


def _split(op: FusedOp, layer: Layer, tile: SplitTile, context: LaunchContext) -> DeviceFunction:
    function = DeviceFunction(op, context, "nvidia/split_k.cl", tile.threads, tile.work(layer), tile.scratch)
    _begin(function, "0", HEADER, tile.n)
    _define_window(function, layer)
    # These are the packings that larger batches use, so the weights are held once.
    run, k_tiles = (4, 4 * tiles.matrix_blocks(layer)) if layer.window.taps == 1 else (layer.window.taps, None)
    function.define(
        WEIGHTS=function.pointer(_weights(op, layer, run, k_tiles)).name,
        RUN=run,
        K_TILES=layer.k_tiles,
        COLUMNS=round_up(op.n, 32),
        M_TILES=tile.m_tiles,
        TILE_N=tile.n,
        OWN=tile.held,
        ROUNDS=tile.rounds,
        HEADER=HEADER,
    )
    return function


def _winograd(
    op: FusedOp, layer: Layer, tile: WinogradTile, context: LaunchContext, card: Card, occupancy: int
) -> DeviceFunction:
    assert isinstance(op.anchor, Gemm)
    work, template = tile.work(layer), "nvidia/winograd.cl" if card.wgmma else "nvidia/winograd_mma.cl"
    function = DeviceFunction(op, context, template, tile.threads, work, tile.scratch(layer))
    function.saving = 3 * op.m / (4 * work.units)
    _begin(function, str(winograd.CONSTANTS_AT), winograd.HEADER - winograd.CONSTANTS_AT, tile.n)
    spare = tiles.registers(tile.threads, occupancy) - tile.sums - 32
    function.define(
        WEIGHTS=function.pointer(winograd.transformed_weights(op.anchor, layer, tile.n)).name,
        K_TILES=layer.k_tiles,
        HEIGHT=layer.shape[0],
        WIDTH=layer.shape[1],
        LINES=tile.lines(layer),
        M_TILES=tile.m_tiles,
        TILE_N=tile.n,
        WARPS_N=tile.warps_n,
        N_TILES=work.times,
        PART_K=tile.k_tiles,
        STAGES=tile.stages,
        AHEAD=max(1, min(4 * tile.m_tiles, spare // max(1, function.preloads * tile.n // tile.warps_n // 8))),
        ZEROS=winograd.ZEROS,
        HEADER=winograd.HEADER,
        **(wgmma_macros(tile.n) if card.wgmma else {}),
    )
    return function


def _begin(function: DeviceFunction, constants_at: str, room: int, columns: int) -> None:
    """Define the source and the epilogue."""
    geometry = _geometry(function.op)
    function.keep_constants(constants_at, room, columns)
    function.define(SOURCE=f"({function.pointer(geometry.source).name} + {geometry.offset})", PITCH=geometry.pitch)
    function.epilogue(8, geometry.source.scale, preload="widen8")


def _geometry(op: FusedOp) -> Geometry:
    assert isinstance(op.anchor, Gemm)
    assert op.anchor.geometry is not None
    return op.anchor.geometry


def matrix_weights(op: FusedOp) -> Buffer:
    """A dense layer's weights, as gemm.cl reads them."""
    assert isinstance(op.anchor, Gemm)
    layer = Layer(_geometry(op).shape, _geometry(op).window, op.anchor.k, op.n)
    return _weights(op, layer, 4, 4 * tiles.matrix_blocks(layer))


def _weights(op: FusedOp, layer: Layer, run: int, k_tiles: int | None = None) -> Buffer:
    assert isinstance(op.anchor, Gemm)
    assert isinstance(op.anchor.right, Weights)
    taps, columns = layer.window.taps, round_up(op.n, 32)
    # Over a resident source, a dense layer's runs divide its true depth, and perhaps not the packed one.
    depth = 16 * (k_tiles or round_up(layer.packed_k_tiles, run if taps == 1 else 1))
    slices = op.anchor.right.pad(depth, columns).reshape(taps, -1, 16, columns).transpose(1, 0, 2, 3)
    return packed(op.anchor, tiles.in_runs(slices, run), HALF)
