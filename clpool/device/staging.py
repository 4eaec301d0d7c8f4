"""Moves a batch between its callers' arenas and a device.

Rows that lie scattered are gathered into page-locked staging memory, and their results are scattered from there. A
tensor that lies in a few long runs goes straight from the arenas to the device, or back. So does one whose rows are
evenly spaced, as those of a C client's threads are.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clpool.ipc.regions import Field, Regions, Run
from clpool.network.arrays import has_nan, is_suspect, suspect_rows
from clpool.network.graph import Array

TRANSFER_BYTES = 1 << 16
"""A copy of so many bytes takes about as long as it does to enqueue one more transfer."""

_MAX_REMEMBERED = 1024


@dataclass(slots=True)
class Staged:
    """A batch that is ready for its device. Each tensor is an array, or a list of arrays with its rows in order."""

    runs: Sequence[Run]
    inputs: list[Any]
    outputs: list[Any]
    """None for one that nobody wants."""
    to_scatter: list[Field]
    """The outputs that come back to the staging memory."""
    has_floats: bool
    """Whether an input could hold a NaN."""


class _Views(NamedTuple):
    """Of the staging memory, for batches with one header and number of rows."""

    inputs: list[tuple[Field, Array]]
    outputs: list[tuple[Field, Array] | tuple[None, None]]
    has_floats: bool


class Staging:
    """One queue's. `memory` has room for a region of `max_batch` rows, whatever its header.

    `maskable` names the outputs in which an infinity may be meant.
    """

    def __init__(self, regions: Regions, max_batch: int, memory: memoryview, maskable: Collection[str]) -> None:
        self._regions = regions
        self._max_batch = max_batch
        self._memory = memory
        self._maskable = [name in maskable for name in regions.outputs]
        self._views: dict[tuple[bytes, int], _Views] = {}

    def gather(self, runs: Sequence[Run], rows: int, least_direct: float) -> Staged:
        """Without runs, the batch is of zeros. A tensor of `least_direct` bytes or more stays in its arenas."""
        header = runs[0].region.header if runs else b""
        if len(runs) != 1 and {run.region.header for run in runs} != {header}:
            header, least_direct = self._common_header(runs), math.inf
        views = self._views.get((header, rows)) or self._make_views(header, rows)
        staged = Staged(runs, [], [], [], views.has_floats)
        for index, (field, whole) in enumerate(views.inputs):
            if rows * field.row_bytes >= least_direct:
                staged.inputs.append([part for run in runs for part in run.views(run.region.inputs[index])])
                continue
            staged.inputs.append(whole)
            row = 0
            for run in runs:
                own, count = run.region.inputs[index], run.rows * len(run.memories)
                if own.dtype is field.dtype:
                    run.gather(own, self._memory, field.start + row * field.row_bytes)
                else:
                    whole[row : row + count] = run.read(own)
                row += count
            if not runs:
                whole[...] = 0
        for wanted, output in views.outputs:
            if wanted is not None and rows * wanted.row_bytes >= least_direct:
                staged.outputs.append([part for run in runs for part in run.views(run.region.outputs[wanted.name])])
                continue
            staged.outputs.append(output)
            if wanted is not None:
                staged.to_scatter.append(wanted)
        return staged

    def _common_header(self, runs: Sequence[Run]) -> bytes:
        """It has each input in the widest type among these, and every output that any of them wants."""
        count = len(self._regions.inputs)
        columns = list(zip(*{run.region.header for run in runs} or [self._regions.widest_header], strict=True))
        return bytes([*map(min, columns[:count]), *map(max, columns[count:])])

    def _make_views(self, header: bytes, rows: int) -> _Views:
        if len(self._views) >= _MAX_REMEMBERED:
            self._views.clear()
        region, memory = self._regions.region(header, self._max_batch), self._memory
        outputs = map(region.outputs.get, self._regions.outputs)
        views = self._views[header, rows] = _Views(
            [(field, field.view(memory, 0, rows)) for field in region.inputs],
            [(None, None) if field is None else (field, field.view(memory, 0, rows)) for field in outputs],
            any(field.dtype.kind == "f" for field in region.inputs),
        )
        return views

    def scatter(self, staged: Staged) -> None:
        for field in staged.to_scatter:
            at = field.start
            for run in staged.runs:
                if (own := run.region.outputs.get(field.name)) is not None:
                    run.scatter(own, self._memory, at)
                at += run.rows * len(run.memories) * field.row_bytes

    def suspect_rows(self, staged: Staged) -> list[int]:
        """The batch's rows in which an output that their caller wants cannot be trusted."""
        found: set[int] = set()
        for index, tensor in enumerate(staged.outputs):
            for part in _parts(tensor):
                if is_suspect(part, self._maskable[index]):
                    name = list(self._regions.outputs)[index]
                    bad = np.concatenate([suspect_rows(part, self._maskable[index]) for part in _parts(tensor)])
                    wanted = [name in x.region.outputs for x in staged.runs for _ in range(len(x.memories) * x.rows)]
                    found.update(np.flatnonzero(bad & (wanted or True)).tolist())
                    break
        return sorted(found)

    def clear_nan(self, staged: Staged) -> dict[int, str]:
        """Finds the batch's rows that have a NaN in an input, with that input's name. Their values become zeros."""
        found: dict[int, str] = {}
        for name, tensor in zip(self._regions.inputs, staged.inputs, strict=True):
            row = 0
            for part in _parts(tensor):
                if has_nan(part):
                    bad = np.flatnonzero(np.isnan(part).reshape(len(part), -1).any(axis=1))
                    part[bad] = 0
                    found = dict.fromkeys((bad + row).tolist(), name) | found
                row += len(part)
        return found


def _parts(tensor: Array | list[Array] | None) -> Sequence[Array]:
    return tensor if isinstance(tensor, list) else () if tensor is None else (tensor,)


def least_direct_bytes(runs: Sequence[Run], rows: int) -> float:
    """The size from which a tensor of this batch is better sent in one transfer for each region than copied.

    It is infinite where no tensor could be so large, and so page-locking the batch's arenas would gain nothing.
    """
    least = 0
    for run in runs:
        least += len(run.memories) * TRANSFER_BYTES
    return least if runs and rows * runs[0].region.size >= runs[0].region.rows * least else math.inf
