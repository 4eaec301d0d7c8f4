"""Operators that write into a tensor, or rank its elements.

Kernels only ever gather: each element of a result looks for its own source, so none needs atomics or a sort.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from clpool.errors import NetworkError, RequestError
from clpool.network.graph import (
    FLOAT,
    INT64,
    Array,
    DType,
    Operator,
    Tensor,
    TensorSpec,
    check_shape,
    constant,
    static_value,
)
from clpool.network.movement import Gather, check_axes, concat, reshape, stray_index
from clpool.network.pointwise import FUNCTIONS, add, apply, cast, mul
from clpool.network.reductions import Reduce, reduce

_REDUCE_KINDS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
_MOST_ROUNDS = 32


def _counting(extent: int, trailing: int = 0) -> Tensor:
    """0, 1, 2 and so on, with so many unit axes after them. Integers are exact at any precision."""
    return constant(np.arange(extent, dtype=np.int32).reshape(-1, *[1] * trailing))


def _extreme(dtype: DType, highest: bool) -> float:
    if dtype == FLOAT:
        return np.inf if highest else -np.inf
    return int(np.iinfo(dtype).max if highest else np.iinfo(dtype).min)


@dataclass(frozen=True)
class Scatter(Operator):
    """data[a, indices[a, u, b], b] = updates[a, u, b], or with a reduction the two combined.

    Inputs: data (A, slots, B), indices (A, U, B) or (1, U, 1), and updates (A, U, B). Of several writes to one slot,
    the last stands. Negative indices count from the end; one that is out of range is an error.
    """

    reduction: Literal["none", "add", "mul", "max", "min"] = "none"

    def infer(self, *inputs: Tensor) -> TensorSpec:
        data, indices, updates = inputs
        fits = data.rank == updates.rank == 3 and (data.shape[::2], data.dtype) == (updates.shape[::2], updates.dtype)
        if not fits or indices.shape not in (updates.shape, (1, updates.shape[1], 1)) or indices.dtype.kind != "i":
            raise NetworkError(f"cannot write {updates} into {data} at indices {indices}")
        if self.reduction != "none" and (self.reduction not in _REDUCE_KINDS or data.dtype.kind == "b"):
            raise NetworkError(f"cannot scatter {data.dtype} elements with the reduction {self.reduction!r}")
        extent = data.shape[1]
        if not indices.static:
            check_shape((extent, *(indices if self.reduction == "none" else updates).shape))
        elif not -extent <= (known := static_value(indices)).min() <= known.max() < extent:
            raise NetworkError(f"indices from {known.min()} to {known.max()} are outside an axis of {extent}")
        return TensorSpec(data.shape, data.dtype)

    def reference(self, *inputs: Array) -> Array:
        rows, extent = max(map(len, inputs)), inputs[0].shape[2]
        if problem := stray_index(inputs[1], extent):
            raise RequestError(problem)
        data, slots, updates = (np.broadcast_to(x, (rows, *x.shape[1:])) for x in inputs)
        row, a, _, b = np.ix_(*map(np.arange, updates.shape))
        result = data.astype(np.result_type(data, updates))
        if self.reduction == "none":
            result[row, a, slots, b] = updates
        else:
            FUNCTIONS[self.reduction].meaning.at(result, (row, a, slots, b), updates)  # type: ignore[attr-defined]
        return result

    def expand(self, *inputs: Tensor) -> Tensor:
        data, indices, updates = inputs
        lines, count, width = updates.shape
        # Both `hits` and `values` are (A, slots, writes to the slot, B).
        if indices.static:
            sources = _writers(static_value(indices), data.shape[1], last_only=self.reduction == "none")
            hits, values = constant(sources >= 0), _pick(updates, constant(np.maximum(sources, 0)))
        else:
            numbers = _counting(data.shape[1])
            slots = Gather(0)(numbers, reshape(indices, indices.shape[0], 1, count, -1))  # wraps negative ones
            hits, values = apply("equal", slots, reshape(numbers, -1, 1, 1)), reshape(updates, lines, 1, count, width)
            if self.reduction == "none" and count > 1:
                last = Reduce("max", (2,))(apply("where", hits, _counting(count, 1), -1))
                hits, values = apply("less_equal", 0, last), _pick(updates, apply("max", last, 0))
        if self.reduction == "none":
            return reshape(apply("where", hits, values, reshape(data, lines, -1, 1, width)), *data.shape)
        neutral = {"add": 0, "mul": 1}.get(self.reduction, _extreme(data.dtype, self.reduction == "min"))
        combined = reduce(_REDUCE_KINDS[self.reduction], apply("where", hits, values, neutral), [2])
        return apply(self.reduction, data, combined)


def _writers(indices: Array, extent: int, last_only: bool) -> Array:
    """For indices (A, U, B), the places along U that write to each slot, as (A, slots, writes, B), then -1s."""
    a, u, b = np.indices(indices.shape, np.int64).reshape(3, -1)
    slots = indices.ravel().astype(INT64) % extent
    targets = (a * extent + slots) * indices.shape[2] + b
    order = np.lexsort((-u, targets))
    later_writes = np.empty_like(order)
    later_writes[order] = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    depth = 1 if last_only else int(later_writes.max()) + 1
    check_shape(shape := (indices.shape[0], extent, depth, indices.shape[2]))
    sources, kept = np.full(shape, -1, np.int32), later_writes < depth
    sources[a[kept], slots[kept], later_writes[kept], b[kept]] = u[kept]
    return sources


def _pick(updates: Tensor, sources: Tensor) -> Tensor:
    """updates[a, sources[a, s, w, b], b]."""
    lines, count, width = updates.shape
    if sources.shape[::3] == (1, 1):
        return Gather(1)(updates, reshape(sources, *sources.shape[1:3]))
    flat = add(mul(add(mul(_counting(lines, 3), count), sources), width), _counting(width))
    return Gather(0)(reshape(updates, -1), flat)


@dataclass(frozen=True)
class TopIndices(Operator):
    """Where the `count` largest or smallest elements lie along an axis, best first.

    Of equal elements the earlier comes first. NaN counts as the best infinity, so that it is not hidden.
    """

    axis: int
    count: int
    largest: bool = True

    def infer(self, *inputs: Tensor) -> TensorSpec:
        (x,) = inputs
        check_axes(x, self.axis)
        if x.dtype.kind == "b" or not 1 <= self.count <= x.shape[self.axis]:
            raise NetworkError(f"cannot take the top {self.count} along axis {self.axis} of {x}")
        if not self._in_rounds(x):
            check_shape((*x.shape, x.shape[self.axis]))
        return TensorSpec((*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :]), INT64)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        if x.dtype.kind == "f":
            keys = np.where(np.isnan(x), -np.inf, -x if self.largest else x)
        else:
            keys = ~x if self.largest else x
        return np.argsort(keys, self.axis + 1, kind="stable").take(range(self.count), self.axis + 1)

    def expand(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        shape = self.infer(x).shape
        if x.dtype == FLOAT:
            x = apply("where", apply("equal", x, x), x, _extreme(FLOAT, self.largest))
        return reshape(cast(self._by_rounds(x) if self._in_rounds(x) else self._by_ranks(x), INT64), *shape)

    def _in_rounds(self, x: Tensor) -> bool:
        """A round costs two short kernels, and ranking costs the square of the axis's length."""
        return self.count <= min(_MOST_ROUNDS, max(1, x.shape[self.axis] // 64))

    def _before(self, x: Tensor, at: Tensor, y: Tensor, place: Tensor) -> Tensor:
        """Whether element x at index `at` comes before y at `place`."""
        better = apply("less", y, x) if self.largest else apply("less", x, y)
        return apply("or", better, apply("and", apply("equal", x, y), apply("less", at, place)))

    def _by_rounds(self, x: Tensor) -> Tensor:
        """Each round finds the best of the elements that come after the last one found."""
        axes, extent = (self.axis,), x.shape[self.axis]
        numbers, left = _counting(extent, x.rank - self.axis - 1), constant(True)
        found = []
        for _ in range(self.count):
            candidates = apply("where", left, x, _extreme(x.dtype, not self.largest))
            best = Reduce("max" if self.largest else "min", axes)(candidates)
            hits = apply("and", left, apply("equal", x, best))
            found.append(Reduce("min", axes)(apply("where", hits, numbers, extent - 1)))
            left = self._before(best, found[-1], x, numbers)
        return concat(found, self.axis)

    def _by_ranks(self, x: Tensor) -> Tensor:
        """An element's rank is the number of those that come before it."""
        lead, extent, rest = x.shape[: self.axis], x.shape[self.axis], x.shape[self.axis + 1 :]
        down, across = reshape(x, *lead, extent, 1, *rest), reshape(x, *lead, 1, extent, *rest)
        rows, columns = _counting(extent, len(rest) + 1), _counting(extent, len(rest))
        ranks = Reduce("sum", (self.axis + 1,))(cast(self._before(across, columns, down, rows), np.int32))
        hits = apply("equal", ranks, _counting(self.count, len(rest)))
        return Reduce("max", (self.axis,))(apply("where", hits, rows, 0))
