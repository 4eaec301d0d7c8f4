"""The device function for a back-to-back GEMM, and its cost."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from clpool.compiler.emit import Pointer, c_literal
from clpool.compiler.function import DeviceFunction, DoesNotFit, LaunchContext, kernel_text
from clpool.compiler.ops import Buffer, FusedOp, RowNorm, ceil_div, round_up
from clpool.compiler.plan import Work
from clpool.compiler.symbols import literal, node
from clpool.compiler.targets.nvidia import costs
from clpool.compiler.targets.nvidia.b2b_fusion import BLOCK, STEP, BackToBack, FusedLayer
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.targets.nvidia.layers import instructions, matrix_weights, wgmma_macros
from clpool.network.graph import FLOAT

_CONSTANTS_AT = 256
_MOST_CONSTANTS = 20 << 10  # bytes
_STEP_BYTES = 24  # of an entry in the list of steps
_MOST_STAGES = 12
_MOST_PLACES = 3  # for steps of a source that is streamed, unless the held rows are wider anyway
_STEP_STALL, _LAYER_STALL = 75, 600  # cycles
_EXPOSED = 0.42  # of the epilogues; the rest overlaps other warpgroups' products
_NORM_INSTRUCTIONS = 4  # for each value, besides its epilogue


@dataclass(eq=False, kw_only=True)
class _LayerText(DeviceFunction):
    """The part of a back-to-back GEMM that computes one layer. Its buffers are those of the whole function."""

    whole: DeviceFunction

    def pointer(self, buffer: Buffer) -> Pointer:
        return self.whole.pointer(buffer)

    def lines(self) -> list[str]:
        macros = (f"#define {name} {value}" for name, value in self._macros.items())
        text = "\n".join([*macros, kernel_text(self.template), *self._tail])
        return [text, *(f"#undef {macro}" for macro in re.findall(r"#define (\w+)", text))]


class _BackToBackFunction(DeviceFunction):
    def add_layer(self, layer: FusedLayer, following: FusedLayer | None, scale: float) -> None:
        """Halves are stored, and held, divided by `scale`."""
        op = replace(layer.op, stores=[store for store in layer.stores if store in self.op.stores])
        kind = "norm" if layer.is_norm else "output_stationary" if layer.output_stationary else "input_stationary"
        part = _LayerText(op, self.context, f"nvidia/b2b_{kind}.cl", self.threads, self.work, whole=self)
        kept, feeds = None, following is not None and following.fed
        if following and not following.streams and (store := layer.store_of(following.source)):
            kept = node("mul", FLOAT, store.value, literal(1 / scale, FLOAT))
        blocks = op.n // BLOCK
        part.epilogue(8, 1 if layer.is_norm else scale, preload="widen8", kept=kept)
        if isinstance(op.anchor, RowNorm):
            ahead = blocks = next(count for count in (3, 2, 1) if blocks % count == 0)
            part.define(CENTER=op.anchor.center, EPSILON=_float(op.anchor.epsilon), SCALE=_float(scale))
        elif layer.output_stationary:
            ahead = min(blocks, max(1, (4 if op.n <= 256 else 2) // max(1, part.preloads)))
            if layer.streams:
                part.define(SOURCE=self.source(layer), PITCH=layer.source.pitch, DEPTH=layer.source.width // STEP)
        else:
            ahead = blocks = layer.columns // BLOCK
            part.define(K_TILES=layer.source.width // 16, GATED=bool(layer.gate), FEEDS=feeds)
            part.define(**wgmma_macros(layer.columns * len(layer.ops), "OWN_"))
        if summing := following if feeds else layer if layer.output_stationary else None:
            part.define(PARTS=summing.op.n // summing.columns, PART_N=summing.columns)
            part.define(**wgmma_macros(summing.columns, "PART_"))
        part.define(HOLDS=kept is not None, BLOCKS=blocks, AHEAD=ahead)
        # A layer shares its scope with the one that it feeds.
        self._tail += [*([] if layer.fed else ["{"]), *part.lines(), *([] if feeds else ["}"])]

    def source(self, layer: FusedLayer) -> str:
        return f"({self.pointer(layer.source.buffer).name} + {layer.source.offset})"


def back_to_back(op: FusedOp, anchor: BackToBack, context: LaunchContext) -> DeviceFunction:
    layers, threads, first = anchor.layers, anchor.threads, anchor.layers[0]
    function = _BackToBackFunction(op, context, "nvidia/b2b_gemm.cl", threads, Work(op.m, threads // 2))
    steps, held = sum(map(_steps, layers)), max(map(_held, layers))
    stage_bytes = max(map(_step_bytes, layers))
    rest = round_up(steps * _STEP_BYTES, 128) + threads * held
    room = min(_MOST_CONSTANTS, context.scratch - _CONSTANTS_AT - 128 - rest - 4 * stage_bytes)
    list_at = round_up(_CONSTANTS_AT + function.keep_constants(str(_CONSTANTS_AT), room), 128)
    stages = min(steps, _MOST_STAGES, (context.scratch - list_at - rest) // stage_bytes)
    if stages < min(steps, 2):
        raise DoesNotFit
    function.scratch = list_at + rest + stages * stage_bytes
    function.define(
        ROWS=op.m,
        STEPS=steps,
        STAGES=stages,
        STAGE_BYTES=stage_bytes,
        LIST_AT=list_at,
        HELD_AT=list_at + rest - threads * held,
        HELD=held // BLOCK,
        LIST_STEPS=" ".join(_lists(function, layers)),
        FIRST_SOURCE=function.source(first),
        FIRST_PITCH=first.source.pitch,
        FIRST_BLOCKS=0 if first.streams else first.source.width // BLOCK,
    )
    for layer, following in zip_longest(layers, layers[1:]):
        function.add_layer(layer, following, first.source.buffer.scale)
    return function


def task(anchor: BackToBack, card: Card) -> costs.Task:
    """What one work-group's rows cost."""
    rows, layers = anchor.threads // 2, anchor.layers
    weights = sum(_steps(layer) * _step_bytes(layer) for layer in layers)
    loop = max(rows * weights / card.tensor_rate, weights / costs.L2_BYTES)
    epilogues = sum(op.n * instructions(op) for op in anchor.ops)
    epilogues += sum(layer.op.n * _NORM_INSTRUCTIONS for layer in layers if layer.is_norm)
    stalls = _LAYER_STALL * len(layers) + _STEP_STALL * sum(map(_steps, layers))
    return costs.Task(loop, stalls, _EXPOSED * rows * epilogues / costs.LANES)


def _held(layer: FusedLayer) -> int:
    """The channels of each row that it needs in local memory."""
    return STEP if layer.fed else _MOST_PLACES * STEP if layer.streams else layer.source.width


def _steps(layer: FusedLayer) -> int:
    return 0 if layer.is_norm else ceil_div(layer.source.width, STEP) * layer.op.n // layer.columns


def _step_bytes(layer: FusedLayer) -> int:
    return 2 * STEP * layer.columns * len(layer.ops)


def _lists(function: DeviceFunction, layers: tuple[FusedLayer, ...]) -> Iterator[str]:
    """For each dense layer, the call of LIST that says which steps bring its weights."""
    first = 0
    for layer, following in zip_longest(layers, layers[1:]):
        if layer.is_norm or layer.fed:
            continue
        together = [layer, following] if following and following.fed else [layer]
        loops = []
        for each in together:
            across = each.op.n // each.columns, STEP * each.columns
            down = ceil_div(each.source.width, STEP), STEP * each.op.n
            loops.append((down, across) if each.output_stationary else (across, down))
        every, at = sum(inner[0] for _, inner in loops), first
        for each, (outer, inner) in zip(together, loops, strict=True):
            own, gate = (function.pointer(matrix_weights(op)).name if op else 0 for op in (each.op, each.gate))
            numbers = at, every, outer[0], inner[0], outer[1], inner[1], own, gate, 2 * STEP * each.columns
            yield f"LIST({', '.join(map(str, numbers))})"
            at += inner[0]
        first += sum(map(_steps, together))


def _float(value: float) -> str:
    return c_literal(literal(value, FLOAT).args[0], FLOAT)
