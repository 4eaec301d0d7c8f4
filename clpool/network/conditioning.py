"""Finds how well float32 determines one position's results, by running the reference with noise at every rounding.

The noise is ten or more times what a sound device adds. So where the results hardly move, no order of the sums, and no
choice of algorithm, can explain a large error.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clpool.network.accuracy import error
from clpool.network.conditions import Require
from clpool.network.graph import FLOAT, Array, Operator, Tensor, TensorSpec
from clpool.network.indices import MarkingReference
from clpool.network.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose
from clpool.network.network import Network
from clpool.network.pointwise import Apply, Cast
from clpool.network.reductions import MatMul, Reduce
from clpool.network.windows import Conv

_PAIRS = 4  # of runs with opposite noise, so that each tie falls both ways
_NOISE = 1e-5  # of each element
_CONVOLUTION_NOISE = 1e-6  # of the largest element, since Winograd's method spreads its error over the others
_EXTREME = 2.0**40  # the cube of a larger value overflows, and that of one as much below 1 is near to underflowing
_EXACT_WHOLE_NUMBERS = 256  # up to this, sums and products leave them exact, as a mask's (x - 1) * 1e9 needs
_EXACT_OPERATORS = Broadcast, Cast, Concat, Gather, Pad, Require, Reshape, Slice, Transpose
_EXACT_FUNCTIONS = [*map(Apply, ("abs", "ceil", "floor", "max", "min", "neg", "relu", "round", "sign", "where"))]
_SUMS_AND_PRODUCTS = Apply("add"), Apply("sub"), Apply("mul")


class Conditioning(NamedTuple):
    spread: dict[str, float]
    """How far the noise moves each output, as `accuracy.error` measures fp32. Infinite if it changes an integer."""
    extreme: bool
    """Whether a tensor is so large or small that a kernel's own steps may leave the range of float32."""


@dataclass(frozen=True, eq=False)
class _Noise(Operator):
    rng: np.random.Generator
    peaks: list[float]
    """Collects the largest magnitude of each tensor."""
    exact_up_to: int = 0
    of_peak: float = 0

    def infer(self, *inputs: Tensor) -> TensorSpec:
        return TensorSpec(inputs[0].shape, FLOAT)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        sizes = np.where(np.isfinite(x), np.abs(x), 0)
        self.peaks.append(peak := float(sizes.max()))
        sizes[(sizes <= self.exact_up_to) & (sizes == np.rint(sizes))] = 0
        drawn = self.rng.standard_normal((1, *x.shape[1:]), np.float32)
        return np.asarray(x + np.concatenate([drawn, -drawn])[: len(x)] * (_NOISE * sizes + self.of_peak * peak))


def conditioning(network: Network, position: Mapping[str, Array]) -> Conditioning:
    """`position` is a batch of one."""
    rng, peaks = np.random.default_rng(0), list[float]()
    on_all, on_fractions = _Noise(rng, peaks), _Noise(rng, peaks, _EXACT_WHOLE_NUMBERS)
    on_map = _Noise(rng, peaks, of_peak=_CONVOLUTION_NOISE)

    def replace(tensor: Tensor, _: Tensor) -> Tensor | None:
        op = tensor.op
        if op is None or tensor.static or tensor.dtype != FLOAT or _is_exact(op):
            return None
        # The compiler may move a scale or a shift across an operator, so operands get noise as well as results.
        before = on_map if isinstance(op, Conv) else on_fractions
        after = on_fractions if isinstance(op, MatMul | Reduce) or op in _SUMS_AND_PRODUCTS else on_all
        return after(op(*(x if x.static or x.dtype != FLOAT else before(x) for x in tensor.inputs)))

    noisy = MarkingReference(Network(network._graph.rewrite(replace), network.description))
    pair = {name: np.repeat(x, 2, axis=0) for name, x in position.items()}
    runs, spread = [noisy(pair) for _ in range(_PAIRS)], {}
    for name, expected in MarkingReference(network)(position).items():
        moved = np.concatenate([run[name] for run in runs])
        changed = np.inf if (moved != expected).any() else 0
        spread[name] = error(moved, expected, "fp32") if expected.dtype == FLOAT else changed
    return Conditioning(spread, any(peak and not 1 / _EXTREME < peak < _EXTREME for peak in peaks))


def _is_exact(op: Operator) -> bool:
    return isinstance(op, _EXACT_OPERATORS) or op in _EXACT_FUNCTIONS
