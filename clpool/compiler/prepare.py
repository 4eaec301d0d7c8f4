"""Runs the passes over a graph. They are the only part of the compiler that may look at a weight's value."""

import hashlib
from dataclasses import dataclass

import numpy as np

from clpool.compiler.expand import expand
from clpool.compiler.fusion import HALF_FROM
from clpool.compiler.numerics import Numerics, analyse, keep_steps_wide, overflow_alarms
from clpool.compiler.ops import HALF
from clpool.compiler.passes import is_weight, simplify
from clpool.compiler.projections import join_projections, split_gates
from clpool.compiler.targets.base import Target
from clpool.compiler.underflow import underflow_alarms
from clpool.network.graph import FLOAT, Graph, Tensor, static_value
from clpool.network.indices import GuardedIndices
from clpool.network.marks import with_marks
from clpool.network.reductions import MatMul
from clpool.network.windows import Conv


@dataclass(frozen=True)
class Prepared:
    """All that lowering is given."""

    graph: Graph
    scale: float
    """Activations in fp16 are stored divided by this."""
    numerics: Numerics
    joined: set[Tensor]
    """The results of joined layers, which are worth storing whole."""
    statics: dict[Tensor, int]
    """The static tensors that the rest of the graph reads, each with the number by which a plan names it."""
    narrow: set[Tensor]
    """Those that are stored as halves even where no GEMM packs them."""

    def digest(self) -> str:
        """The same for graphs that lower alike, as two versions of a network usually do."""
        graph, marked = self.graph, (*vars(self.numerics).values(), self.joined, self.narrow)
        places = {t: place for place, t in enumerate(t for t in graph.tensors if not t.static or t in self.statics)}
        lines: list[object] = [self.scale, *([places[x] for x in xs.values()] for xs in (graph.inputs, graph.outputs))]
        for tensor in places:
            if not tensor.static:
                contents: object = tensor.op, [places[x] for x in tensor.inputs]
            elif tensor.size == 1:  # which may become a literal, or an offset
                named = is_weight(tensor)
                contents = named, None if named and tensor.dtype == FLOAT else static_value(tensor).tobytes()
            else:
                contents = "static"
            lines.append((tensor.shape, tensor.dtype.char, contents, [tensor in tensors for tensors in marked]))
        return hashlib.sha256(repr(lines).encode()).hexdigest()


def prepare(graph: Graph, target: Target, scale: float) -> Prepared:
    guarded = GuardedIndices(simplify(graph))
    graph, alarms = guarded.graph, guarded.alarms
    if target.real == HALF:
        # Underflow comes first, to see the inputs before a layer replaces them with its copy in halves.
        alarms = underflow_alarms(graph, scale) + alarms + overflow_alarms(graph)
    graph = expand(with_marks(graph, alarms), target.has_kernel)
    graph = keep_steps_wide(graph) if target.real == HALF else graph
    graph = split_gates(graph)
    graph, joined = join_projections(graph) if target.joins_projections() else (graph, set())
    reads = [(x, _packs(tensor, x)) for tensor in graph.tensors if not tensor.static for x in tensor.inputs if x.static]
    reads += [(y, False) for y in graph.outputs.values() if y.static]
    statics = {x: number for number, x in enumerate(dict.fromkeys(x for x, _ in reads))}
    narrow = {x for x in {x for x, packed in reads if not packed} if target.real == HALF and _suits_halves(x)}
    return Prepared(graph, scale, analyse(graph), joined, statics, narrow)


def _packs(layer: Tensor, x: Tensor) -> bool:
    """Whether x is a GEMM's weights, which its target packs."""
    dense = layer.op.groups == 1 if isinstance(layer.op, Conv) else isinstance(layer.op, MatMul) and x.rank == 2
    return dense and x is layer.inputs[1]


def _suits_halves(x: Tensor) -> bool:
    large = x.dtype == FLOAT and x.size >= HALF_FROM and is_weight(x)
    return large and bool(np.abs(static_value(x)).max() <= np.finfo(HALF).max)  # a mask may be larger
