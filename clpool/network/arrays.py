"""Checks a caller's arrays against a network's inputs, and gives them the types that they travel in."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from clpool.errors import RequestError
from clpool.network.graph import BOOL, FLOAT, Array, DType, TensorSpec
from clpool.network.marks import marked_rows

Inputs = ArrayLike | Mapping[str, ArrayLike]

WIRE_DTYPES: tuple[DType, ...] = (FLOAT, np.dtype(np.float16), np.dtype(np.uint8))
"""What a float input may be sent to a device as, to be widened there. Bool goes as uint8."""


def check_inputs(specs: Mapping[str, TensorSpec], inputs: Inputs) -> tuple[list[Array], int, bool]:
    """The arrays in the order of `specs`, each with a batch axis; the rows; and whether the axis had to be added.

    The arrays may be the caller's own, in any memory order. A further array with no elements is ignored, since a
    network leaves out a model's inputs of width zero.
    """
    if not isinstance(inputs, Mapping):
        if len(specs) > 1:
            raise RequestError(f"expected a mapping with the inputs {list(specs)}, got one array")
        inputs = dict.fromkeys(specs, inputs)
    elif specs.keys() - inputs.keys() or not all(_is_empty(inputs[name]) for name in inputs.keys() - specs.keys()):
        raise RequestError(f"expected the inputs {list(specs)}, got {list(inputs)}")
    arrays = [_check_array(name, spec, inputs[name]) for name, spec in specs.items()]
    counts = [len(a) if a.ndim > len(spec.shape) else None for a, spec in zip(arrays, specs.values(), strict=True)]
    if len(set(counts)) > 1:
        shapes = ", ".join(f"{name!r} {list(a.shape)}" for name, a in zip(specs, arrays, strict=True))
        raise RequestError(f"expected the same number of positions in every input, got {shapes}")
    return ([a[None] for a in arrays], 1, True) if counts[0] is None else (arrays, counts[0], False)


def _sum_of_squares(array: Array) -> float | None:
    """None unless each row is contiguous, as it would then take a copy."""
    if array.flags.c_contiguous:
        return float(np.vdot(array, array))
    if not array[0].flags.c_contiguous:
        return None
    rows = array.reshape(len(array), -1)
    with np.errstate(all="ignore"):
        return float(np.vecdot(rows, rows).sum())


def has_nan(array: Array) -> bool:
    """As `np.isnan(array).any()`, in one pass and with no temporary array for what is usual."""
    if array.dtype.kind != "f":
        return False
    if array.dtype == FLOAT and (squares := _sum_of_squares(array)) is not None:
        return math.isnan(squares)  # squares are never negative, so infinities cannot cancel
    if array.dtype == WIRE_DTYPES[1]:
        return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) > 0x7C00)  # NumPy tests halves one at a time
    return bool(np.isnan(array).any())


def all_finite(array: Array) -> bool:
    """As `np.isfinite(array).all()`, in one pass and with no temporary array for what is usual."""
    if array.dtype.kind != "f":
        return True
    if array.dtype == FLOAT and (squares := _sum_of_squares(array)) is not None and math.isfinite(squares):
        return True  # a sum of squares can overflow, but never hides a NaN or an infinity
    if array.dtype == WIRE_DTYPES[1]:
        return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)  # NumPy tests halves one at a time
    return bool(np.isfinite(array).all())


def in_memory_order(array: Array) -> tuple[Array, tuple[int, ...]]:
    """A transposed view that is contiguous if any is, and the order that transposes it back."""
    order = np.argsort([-stride for stride in array.strides], kind="stable").tolist()
    return array.transpose(order), tuple(np.argsort(order).tolist())


def is_suspect(output: Array, maskable: bool) -> bool:
    """As `suspect_rows(output, maskable).any()`, and faster."""
    if output.dtype.kind != "f":
        return bool(marked_rows(output).any())
    return has_nan(output) if maskable else not all_finite(output)


def suspect_rows(output: Array, maskable: bool) -> Array:
    """For each position, whether it is marked, or holds a NaN or an infinity that cannot be a mask."""
    if output.dtype.kind != "f":
        return marked_rows(output)
    bad = np.isnan(output) if maskable else ~np.isfinite(output)
    return np.asarray(bad.reshape(len(output), -1).any(axis=1))


def _is_empty(given: ArrayLike) -> bool:
    try:
        return 0 in np.shape(given)
    except (TypeError, ValueError, RuntimeError):
        return False


def _check_array(name: str, spec: TensorSpec, given: ArrayLike) -> Array:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"input {name!r}: expected an array, got {type(given).__name__} ({error})") from None
    if array.dtype.kind not in "fiub":
        raise RequestError(f"input {name!r}: expected float, integer or bool elements, got {array.dtype}")
    if array.shape != spec.shape and (array.ndim == 0 or array.shape[1:] != spec.shape):
        batched = ", ".join(["N", *map(str, spec.shape)])
        raise RequestError(f"input {name!r}: expected shape {list(spec.shape)} or [{batched}], got {list(array.shape)}")
    if spec.dtype != FLOAT:
        return _as_whole_numbers(name, spec.dtype, array)
    if array.dtype == BOOL:
        return array.view(np.uint8)
    if array.dtype not in WIRE_DTYPES:
        try:
            with np.errstate(over="raise"):
                array = array.astype(FLOAT)
        except FloatingPointError:
            raise RequestError(f"input {name!r}: a finite value is too large for float32") from None
    if has_nan(array):
        at = np.argwhere(np.isnan(array))[0].tolist()
        raise RequestError(f"input {name!r}: expected finite values, got nan at {at} (a mask may use -inf)")
    return array


def _as_whole_numbers(name: str, dtype: DType, array: Array) -> Array:
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if (changed := converted != array).any():
        at = np.argwhere(changed)[0].tolist()
        raise RequestError(f"input {name!r}: expected values that {dtype} holds, got {array[tuple(at)]} at {at}")
    return converted
