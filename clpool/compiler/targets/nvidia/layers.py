"""Device functions for convolutions and dense layers on tensor cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from clpool.compiler.function import DeviceFunction, DoesNotFit, LaunchContext
from clpool.compiler.ops import HALF, Buffer, FusedOp, Gemm, Geometry, ceil_div, round_up
from clpool.compiler.plan import Work
from clpool.compiler.symbols import find, loads
from clpool.compiler.targets.base import packed, tuning_key
from clpool.compiler.targets.nvidia import padded, tiles, winograd
from clpool.compiler.targets.nvidia.b2b_fusion import Gated
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.targets.nvidia.padded import PaddedTile
from clpool.compiler.targets.nvidia.ranking import Candidate
from clpool.compiler.targets.nvidia.split_k import SplitTile
from clpool.compiler.targets.nvidia.tiles import HEADER, Layer, Pipeline, Tile
from clpool.compiler.targets.nvidia.winograd import WinogradTile
from clpool.compiler.weights import Weights

_ACTIVATION_INSTRUCTIONS = {"mish": 10, "silu": 4, "sigmoid": 5, "gelu_tanh": 9, "gelu": 30, "tanh": 16, "elu": 5}


@dataclass(eq=False, kw_only=True)
class DirectFunction(DeviceFunction):
    """A layer by the direct method, whose operands come through a pipeline."""

    layer: Layer
    pipeline: Pipeline

    @property
    def run(self) -> int:
        """The slices of weights that lie together for each block of columns."""
        return self.pipeline.taps if self.layer.window.taps > 1 else self.pipeline.k_tiles


def spread_layer(op: FusedOp, layer: Layer, way: Candidate, context: LaunchContext, card: Card) -> DeviceFunction:
    if isinstance(way.tile, WinogradTile):
        function = _winograd(op, layer, way.tile, context, card, way.occupancy)
    elif isinstance(way.tile, SplitTile):
        function = _split(op, layer, way.tile, context)
    elif isinstance(way.tile, PaddedTile):
        function = _padded(op, layer, way.tile, context, way.occupancy, way.scratch)
    elif card.wgmma and layer.is_matrix:
        function = _matrix(op, layer, way.tile, context, way.occupancy, way.scratch)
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
    """Have each layer of a multi-layer kernel start fetching the next one's weights, if its pipeline stays clear.

    Where there is room for two pipelines, the layers take turns, so that the fetch has a whole layer's time.
    """
    if not (layers := [function for function in functions if isinstance(function, DirectFunction)]):
        return
    others = round_up(max((function.scratch for function in functions if function not in layers), default=0), 128)
    even, odd = (round_up(max((layer.scratch for layer in layers[i::2]), default=0), 128) for i in (0, 1))
    room = layers[0].context.scratch
    clear = others + max(even, odd) <= room
    starts = (others, others + even) if others + even + odd <= room else (others, others) if clear else (0, 0)
    for i, function in enumerate(layers):
        function.define(HEADER_AT=starts[i % 2])
        function.scratch += starts[i % 2]
    for i, (function, following) in enumerate(pairwise(layers), 1):
        layer, pipeline = following.layer, following.pipeline
        if layer.resident and (clear or functions.index(following) == functions.index(function) + 1):
            stages, slices = pipeline.stages, pipeline.slices
            function.define(
                NEXT=function.pointer(_weights(following.op, layer, following.run)).name,
                NEXT_AT=starts[i % 2],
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
    options = tiles.pipelines(layer, tile, room, card.wgmma and not layer.is_matrix)
    pipeline = context.choose(f"{tuning_key(op)}, ring for {tile}", options[:4])
    work = Work(op.m, tile.m, ceil_div(op.n, tile.n))
    template = "nvidia/conv_wgmma.cl" if card.wgmma else "nvidia/conv_mma.cl"
    function = DirectFunction(op, context, template, tile.threads, work, pipeline.bytes, layer=layer, pipeline=pipeline)
    spare, strips = tiles.spare_registers(tile, occupancy), pipeline.slices * tile.m_tiles
    # Two bursts of strips share with the preloads whatever registers the sums and addresses leave.
    _define_tile(function, layer, tile, pipeline, spare, 0 if context.multilayer else spare - 48)
    _define_window(function, layer)
    function.define(
        WEIGHTS=function.pointer(_weights(op, layer, function.run)).name,
        RUN=function.run,
        RESIDENT=layer.resident,
        SPAN=tiles.span(layer.shape, layer.window, tile.m),
        STEP_TAPS=pipeline.taps,
        SOURCE_STAGES=pipeline.source_stages,
        SOURCE_BYTES=pipeline.source_bytes,
    )
    if card.wgmma:
        free = spare + (0 if context.threads else 20)
        # If a step were one burst, the next would be loaded over it, and ptxas would make every product wait.
        most = min(6, free // 8, strips if pipeline.steps == 1 else strips // 2)
        burst = max(n for n in range(1, max(most, 1) + 1) if strips % n == 0)
        function.define(BURST=burst, PREFETCHED=False, **wgmma_macros(tile.warp_n))
    else:
        function.define(LOAD_EARLY=spare >= 8 * tile.m_tiles + tile.warp_n // 2)
    return function


def _matrix(op: FusedOp, layer: Layer, tile: Tile, context: LaunchContext, occupancy: int, room: int) -> DeviceFunction:
    pipeline = context.choose(f"{tuning_key(op)}, ring for {tile}", tiles.pipelines(layer, tile, room, True)[:4])
    work, scratch = Work(op.m, tile.m, ceil_div(layer.n, tile.n)), pipeline.bytes + tiles.SWIZZLE_ALIGNMENT
    function = DeviceFunction(op, context, "nvidia/gemm.cl", tile.threads, work, scratch)
    spare = tiles.spare_registers(tile, occupancy)
    _define_tile(function, layer, tile, pipeline, spare, spare)
    gate, own = op.anchor.ops if isinstance(op.anchor, Gated) else (op, op)
    function.define(WEIGHTS=function.pointer(matrix_weights(own)).name, RUN=4, LEADING=pipeline.slices)
    function.define(GATE=function.pointer(matrix_weights(gate)).name, **wgmma_macros(tile.warp_n))
    return function


def _padded(
    op: FusedOp, layer: Layer, tile: PaddedTile, context: LaunchContext, occupancy: int, room: int
) -> DeviceFunction:
    pipeline = context.choose(f"{tuning_key(op)}, ring for {tile}", padded.pipelines(layer, tile, room))
    warps, scratch = tile.warps, pipeline.bytes + tiles.SWIZZLE_ALIGNMENT
    function = DeviceFunction(op, context, "nvidia/conv_padded.cl", warps.threads, tile.work(layer), scratch)
    spare = tiles.spare_registers(warps, occupancy)
    _define_tile(function, layer, warps, pipeline, spare, spare)
    _define_window(function, layer)
    function.define(
        WEIGHTS=function.pointer(_weights(op, layer, pipeline.taps)).name,
        RUN=pipeline.taps,
        LEADING=ceil_div(pipeline.slices, 3),
        LINE=tile.line,
        EIGHT=tile.eight,
        STRIPS=tile.strips,
        SPAN=tile.span,
        **wgmma_macros(warps.warp_n),
    )
    return function


def _define_tile(
    function: DeviceFunction, layer: Layer, tile: Tile, pipeline: Pipeline, spare: int, spare_in_loop: int
) -> None:
    """For tile.cl. The epilogue's preloads may have `spare` registers, or fewer if they come before the main loop."""
    columns = tile.warp_n // (2 if layer.gated else 1)
    _begin(function, "HEADER_AT + 256", HEADER - 256, columns * tile.warps_n)
    lane_rows, row_registers = 2 * tile.m_tiles, function.preloads * columns // 8
    early = 0 < lane_rows * row_registers <= spare_in_loop
    function.define(
        K_TILES=layer.k_tiles,
        COLUMNS=round_up(function.op.n, 32),
        WARPS_M=tile.warps_m,
        M_TILES=tile.m_tiles,
        WARP_N=columns,
        STAGES=pipeline.stages,
        SLICES=pipeline.slices,
        GATED=layer.gated,
        GATE="WEIGHTS",
        EARLY=early,
        AHEAD=lane_rows if early else max(1, min(lane_rows, spare // max(1, row_registers))),
        HEADER=HEADER,
        HEADER_AT=0,
    )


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
    anchor = op.anchor.ops[0].anchor if isinstance(op.anchor, Gated) else op.anchor
    assert isinstance(anchor, Gemm)
    assert anchor.geometry is not None
    return anchor.geometry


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
