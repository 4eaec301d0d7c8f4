"""Finds back-to-back GEMMs for kernels/nvidia/b2b_gemm.cl: runs of dense layers and norms that treat rows apart.

Between two attentions of a transformer, that is the output projection, the MLP, both norms, and the next Q, K and V.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from clpool.compiler.ops import HALF, Buffer, FusedOp, Gemm, Merged, RowNorm, Store, result
from clpool.compiler.symbols import Index, Node, Substitution, literal, loads, node, variable
from clpool.compiler.targets.nvidia.tiles import registers
from clpool.network.graph import FLOAT
from clpool.network.windows import Window

BLOCK = 32
"""Channels. Every width in a back-to-back GEMM is a multiple of this."""
STEP = 64
"""The channels of weights in one stage of the pipeline."""
_OTHER_REGISTERS = 44
_WIDTHS = 192, 160, 128, 96, 64, 32  # of one instruction
_LEAST_PIPELINE = 4 * 2 * STEP * _WIDTHS[0]  # bytes
_HEADER = 16 << 10
_MOST_LAYERS = 10  # which bounds the size of a kernel
_MOST_BEFORE_STREAM = 4  # such a layer gains little by joining, and shorter kernels recur more often in a network


class Rows(NamedTuple):
    """Rows of `width` halves in a buffer."""

    buffer: Buffer
    offset: int
    pitch: int
    width: int


@dataclass(frozen=True, eq=False)
class FusedLayer:
    """A norm, a dense layer, or a gated pair of dense layers, whose results meet in the second one's epilogue."""

    op: FusedOp
    source: Rows
    stores: tuple[Store, ...]
    gate: FusedOp | None = None
    columns: int = 0
    """A dense layer's results in one step."""
    output_stationary: bool = False
    """Whether all its sums stay in registers. Otherwise all its source does."""
    fed: bool = False
    """Whether it takes its source from the layer before as that is computed, as in a fused MLP."""

    @property
    def ops(self) -> tuple[FusedOp, ...]:
        return (self.gate, self.op) if self.gate else (self.op,)

    @property
    def is_norm(self) -> bool:
        return isinstance(self.op.anchor, RowNorm)

    @property
    def streams(self) -> bool:
        """Whether it reads its source from global memory as it goes."""
        return self.output_stationary and not self.fed

    @property
    def loads(self) -> list[Node]:
        return list(loads(*(store.value for store in self.stores)))

    def store_of(self, rows: Rows) -> Store | None:
        """The store that writes each result to its own place in those rows."""
        wanted = rows.buffer, _index(rows, self.op.m), rows.width
        return next((store for store in self.stores if (store.buffer, store.index, self.op.n) == wanted), None)

    def registers(self, columns: int) -> int:
        """For the source, the sums and the epilogue's loads, where it is input-stationary with steps of `columns`."""
        skips = sum((load.args[0].role, load.args[0].dtype) == ("temporary", HALF) for load in self.loads)
        return self.source.width // 4 + columns * (2 * len(self.ops) + min(skips, 2)) // 4


@dataclass(frozen=True, eq=False)
class BackToBack(Merged):
    """The ops, with the way that work-groups of `threads` compute each."""

    layers: tuple[FusedLayer, ...]
    threads: int


@dataclass(frozen=True, eq=False)
class Gated(Merged):
    """Two dense layers over one source, as in SwiGLU. The epilogue has the first one's result as `gate`."""


def fuse_gates(ops: Sequence[FusedOp]) -> list[FusedOp]:
    """The ops, with each gated pair made into one for kernels/nvidia/gemm.cl."""
    fused = []
    for layer in _layers(ops, Counter(buffer for op in ops for buffer in op.reads())):
        if isinstance(layer, FusedLayer) and layer.gate:
            op, flops = layer.op, 2 * layer.op.flops
            fused.append(FusedOp(f"gated {op.label}", op.m, op.n, Gated(layer.ops), 1, flops, list(layer.stores)))
        else:
            fused.append(layer if isinstance(layer, FusedOp) else layer.op)
    return fused


def fuse(ops: Sequence[FusedOp], threads: int, local_bytes: int) -> list[FusedOp]:
    """The ops, with each run of two or more made into one."""
    readers = Counter(buffer for op in ops for buffer in op.reads())
    spare = registers(threads, 1) - _OTHER_REGISTERS
    widest = (local_bytes - _HEADER - _LEAST_PIPELINE) // threads
    runs: list[list[FusedLayer] | FusedOp] = []
    for layer in _layers(ops, readers):
        last = runs[-1] if runs and isinstance(runs[-1], list) else []
        if isinstance(layer, FusedOp):
            # An op that needs nothing from the latest run goes before it, and so does not end it.
            written = {store.buffer for earlier in last for store in earlier.stores}
            runs.insert(-1 if last and written.isdisjoint(layer.reads()) else len(runs), layer)
        elif last and (longer := _extended(last, layer, spare, widest)):
            runs[-1] = longer
        elif placed := _placed(layer, spare, widest):
            runs.append([placed])
        else:
            runs += layer.ops
    fused: list[FusedOp] = []
    for run in runs:
        if isinstance(run, FusedOp):
            fused.append(run)
        elif (run[1:] or run[0].gate) and not all(layer.is_norm for layer in run):
            fused.append(_merged(run, readers, threads))
        else:
            fused += (layer.op for layer in run)
    return fused


def _layers(ops: Sequence[FusedOp], readers: Counter[Buffer]) -> list[FusedLayer | FusedOp]:
    found: list[FusedLayer | FusedOp] = []
    for op in ops:
        source = _source(op)
        if source is None or op.n % BLOCK or source.width % BLOCK:
            found.append(op)
            continue
        layer = FusedLayer(op, source, tuple(op.stores))
        if found and isinstance(last := found[-1], FusedLayer) and (gated := _gated(last, layer, readers)):
            found[-1] = gated
        else:
            found.append(layer)
    return found


def _source(op: FusedOp) -> Rows | None:
    anchor = op.anchor
    if isinstance(anchor, Gemm) and (geometry := anchor.geometry) and geometry.window == Window((1, 1)):
        return Rows(geometry.source, geometry.offset, geometry.pitch, anchor.k)
    if isinstance(anchor, RowNorm) and anchor.value.op == "load":
        buffer, index = anchor.value.args
        rows = Rows(buffer, 0, buffer.size // op.m, op.n)
        whole = (buffer.role, buffer.dtype) == ("temporary", HALF) and buffer.size % (8 * op.m) == 0
        return rows if whole and index == _index(rows, op.m) else None
    return None


def _index(rows: Rows, count: int) -> Index:
    return variable("m", count) * rows.pitch + variable("n", rows.width) + rows.offset


def _gated(first: FusedLayer, second: FusedLayer, readers: Counter[Buffer]) -> FusedLayer | None:
    """The two as one, if only the second one's epilogue needs the first one's results, each in its place."""
    alike = (first.source, first.op.m, first.op.n) == (second.source, second.op.m, second.op.n)
    if not alike or first.gate or first.is_norm or second.is_norm:
        return None
    gate = node("mul", FLOAT, result(name="gate"), literal(first.source.buffer.scale, FLOAT))
    renamed = Substitution({}, {result(): gate})
    values = {store.buffer.load(store.index): renamed.value(store.value) for store in first.stores}
    written = set(first.op.writes())
    if {load for load in second.loads if load.args[0] in written} != set(values):
        return None
    if any(buffer.role == "output" or readers[buffer] > 1 for buffer in written):
        return None
    joined = Substitution({}, values)
    stores = tuple(Store(store.buffer, joined.index(store.index), joined.value(store.value)) for store in second.stores)
    return replace(second, stores=stores, gate=first.op)


def _placed(layer: FusedLayer, spare: int, widest: int) -> FusedLayer | None:
    """The layer with its way chosen, if it fits in `spare` registers and in held rows of `widest` channels."""
    n, k = layer.op.n, layer.source.width
    if layer.is_norm:
        return layer if k <= widest else None
    widths = [width // len(layer.ops) for width in _WIDTHS if width % (BLOCK * len(layer.ops)) == 0]
    fitting = [columns for columns in widths if n % columns == 0 and layer.registers(columns) <= spare]
    if k <= widest and fitting:
        return replace(layer, columns=fitting[0])
    return _output_stationary(layer, spare - STEP // 4) if widest >= 2 * STEP else None


def _output_stationary(layer: FusedLayer, spare: int, avoid: int = 0) -> FusedLayer | None:
    if layer.gate or layer.is_norm or layer.source.width % STEP or layer.op.n // 2 > spare:
        return None
    columns = next(width for width in _WIDTHS if layer.op.n % width == 0 and width != avoid)
    return replace(layer, output_stationary=True, columns=columns)


def _extended(run: list[FusedLayer], layer: FusedLayer, spare: int, widest: int) -> list[FusedLayer] | None:
    last = run[-1]
    if len(run) == _MOST_LAYERS or layer.op.m != last.op.m or not last.store_of(layer.source):
        return None
    # What an epilogue reads of the run's own results, the same work-item must have stored.
    written = {store.buffer for earlier in run for store in earlier.stores}
    own = {store.buffer.load(store.index) for earlier in run if earlier.op.n == layer.op.n for store in earlier.stores}
    if any(load.args[0] in written and load not in own for load in layer.loads):
        return None
    is_hidden = not last.is_norm and not last.output_stationary and last.op.n > layer.op.n
    # If two products in one loop have the same width, ptxas 13.0 loads the second one's source over the first one's.
    if is_hidden and (fed := _output_stationary(layer, spare - last.registers(STEP), avoid=STEP * len(last.ops))):
        return [*run[:-1], replace(last, columns=STEP), replace(fed, fed=True)]
    placed = _placed(layer, spare, widest)
    return [*run, placed] if placed and not (placed.streams and len(run) > _MOST_BEFORE_STREAM) else None


def _merged(layers: Sequence[FusedLayer], readers: Counter[Buffer], threads: int) -> FusedOp:
    """A result that only the next layer needs, and that it takes from local memory, is no longer stored."""
    ops = tuple(op for layer in layers for op in layer.ops)
    inside = Counter(buffer for op in ops for buffer in op.reads())
    needed = {load.args[0] for layer in layers for load in layer.loads}
    needed |= {layer.source.buffer for layer in layers if layer.streams}
    stores = [
        store
        for layer in layers
        for store in layer.stores
        if store.buffer in needed or store.buffer.role == "output" or readers[store.buffer] > inside[store.buffer]
    ]
    label, flops = " + ".join(op.label for op in ops), sum(op.flops for op in ops)
    return FusedOp(label, ops[0].m, ops[-1].n, BackToBack(ops, tuple(layers), threads), flops=flops, stores=stores)
