"""Lets a check allow for a tie that falls the other way.

A quantised network rounds its activations. Where one lies within a few units in the last place of a half, a sound
device may round it the other way than the reference does, and the outputs then move by a whole step or more.
"""

from collections.abc import Mapping

import numpy as np

from clpool.network import layers
from clpool.network.accuracy import TOLERANCE, Precision, worst_error
from clpool.network.graph import FLOAT, Array, Tensor
from clpool.network.indices import MarkingReference
from clpool.network.network import Network
from clpool.network.pointwise import Apply

_NUDGES = (2e-5, -2e-5, 2e-6, -2e-6)  # of a tensor's largest element, which is what the error of its sums follows
_MOST_NUDGED = 1024  # so that no nudge passes a fiftieth of a step
_MARGIN = 3  # a device tips some ties up and others down, and each one can tip more in the layers after it


def error_beyond_ties(
    network: Network,
    inputs: Mapping[str, Array],
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
    precision: Precision,
) -> tuple[float, str]:
    """As `worst_error`. Where that is past the tolerance, what ties can explain is taken off."""
    if (found := worst_error(actual, expected, precision))[0] <= TOLERANCE[precision]:
        return found
    return worst_error(actual, allowing(tie_allowance(network, inputs, expected), actual, expected), precision)


def tie_allowance(network: Network, inputs: Mapping[str, Array], expected: Mapping[str, Array]) -> dict[str, float]:
    """For each output, how far ties may move an element. It is 0 unless these positions have any."""
    allowance = dict.fromkeys(expected, 0.0)
    if any(map(_rounds, network._graph.tensors)):
        for nudge in _NUDGES:
            tipped = MarkingReference(_nudged(network, nudge))(inputs)
            for name, y in expected.items():
                with np.errstate(invalid="ignore"):
                    moved = np.abs(tipped[name].astype(np.float64) - y)
                allowance[name] = max(allowance[name], _MARGIN * float(moved[np.isfinite(moved)].max(initial=0)))
    return allowance


def allowing(
    allowance: Mapping[str, float], actual: Mapping[str, Array], expected: Mapping[str, Array]
) -> dict[str, Array]:
    return {name: nearest_allowed(allowance[name], y, expected[name]) for name, y in actual.items()}


def nearest_allowed(most: float, actual: Array, expected: Array) -> Array:
    """The expected output, each element moved toward the actual one by as much as is allowed."""
    if not most:
        return expected
    wide, most = expected.astype(np.float64), most if expected.dtype == FLOAT else np.floor(most)
    return np.asarray(np.fmin(np.fmax(actual, wide - most), wide + most).astype(expected.dtype))


def _rounds(tensor: Tensor) -> bool:
    return tensor.op == Apply("round") and not tensor.static


def _nudged(network: Network, nudge: float) -> Network:
    def replace(tensor: Tensor, _: Tensor) -> Tensor | None:
        if not _rounds(tensor):
            return None
        (x,) = tensor.inputs
        peak = layers.apply("min", layers.reduce("max", layers.apply("abs", x), range(x.rank)), _MOST_NUDGED)
        return layers.apply("round", layers.add(x, layers.mul(peak, nudge)))

    return Network(network._graph.rewrite(replace), network.description)
