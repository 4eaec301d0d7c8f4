"""The accuracy that clpool promises, as one measure for load-time checks, commands and tests."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from clpool.network.graph import Array

Precision = Literal["fp32", "fp16"]

TOLERANCE: Mapping[Precision, float] = {"fp32": 3e-4, "fp16": 1e-2}

MASK_LEVEL = -1e4
"""A value this low, among ordinary ones, is a mask."""

_MASK_GAP = 8  # times the largest other value; without such a gap, a low value is only a large one


def masked(values: Array) -> Array:
    """Which entries are masks: the infinite ones, and those at MASK_LEVEL or below among ordinary values."""
    infinite, low = np.isinf(values), values <= MASK_LEVEL
    if not low.any():
        return np.asarray(infinite)
    ordinary = float(np.abs(values[~(infinite | low)]).max(initial=0))
    return np.asarray(infinite | (low & (values / _MASK_GAP < -ordinary)))


def error(actual: Array, expected: Array, precision: Precision) -> float:
    """One output's error, to compare with TOLERANCE. Infinite where there is a NaN, or a mask does not match.

    fp32: the largest difference over max(1, max|expected|). fp16: the relative L2 error.
    Masks are measured apart from the other entries, whose errors they would otherwise dwarf.
    """
    got, wanted = np.broadcast_arrays(np.asarray(actual, np.float64), np.asarray(expected, np.float64))
    masks = masked(wanted)
    if not masks.any():
        return _relative(got, wanted, precision)
    infinite = np.isinf(wanted)
    low = masks & ~infinite
    if (got[infinite] != wanted[infinite]).any() or (got[low] > wanted[low] / 2).any():
        return float("inf")
    return max(_relative(got[part], wanted[part], precision) for part in (~masks, low))


def _relative(got: Array, wanted: Array, precision: Precision) -> float:
    difference = got - wanted
    if not np.isfinite(difference).all():
        return float("inf")
    if precision == "fp32":
        return float(np.abs(difference).max(initial=0) / np.abs(wanted).max(initial=1))
    return float(np.linalg.norm(difference) / max(float(np.linalg.norm(wanted)), 1e-30))


def worst_error(actual: Mapping[str, Array], expected: Mapping[str, Array], precision: Precision) -> tuple[float, str]:
    """The largest error among the outputs in `actual`, and that output's name."""
    return max((error(array, expected[name], precision), name) for name, array in actual.items())
