"""Moves a batch between its callers' arenas and a device.

Rows that lie scattered are gathered into page-locked staging memory, and their results are scattered from there. A
tensor that lies in a few long runs goes straight from the arenas to the device, or back.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from clpool.ipc.regions import Field, Region, Regions, Run
from clpool.network.arrays import has_nan, is_suspect, suspect_rows
from clpool.network.graph import Array

TRANSFER_BYTES = 1 << 16
"""A copy of so many bytes takes about as long as it does to enqueue one more transfer."""

_Parts = list[Array]
"""One tensor of a batch, in order."""


class Staged(NamedTuple):
    """A batch that is ready for its device."""

    runs: Sequence[Run]
    inputs: list[_Parts]
    outputs: list[_Parts | None]
    to_scatter: list[Field]
    """The outputs that come back to the staging memory."""


class Staging:
    """One queue's. `memory` has room for a region of `max_batch` rows, whatever its header.

    `maskable` names the outputs in which an infinity may be meant.
    """

    def __init__(self, regions: Regions, max_batch: int, memory: memoryview, maskable: Collection[str]) -> None:
        self._regions = regions
        self._max_batch = max_batch
        self._memory = memory
        self._maskable = maskable

    def is_worth_pinning(self, runs: Sequence[Run], rows: int) -> bool:
        """Whether any of this batch's tensors could go without a copy, if its arenas were page-locked."""
        return rows * runs[0].region.size >= runs[0].region.rows * _least_bytes(runs)

    def gather(self, runs: Sequence[Run], rows: int, pinned: bool) -> Staged:
        """Without runs, the batch is of zeros. `pinned` says whether all the runs' arenas are page-locked."""
        memory, staging = self._memory, self._common_region(runs)
        least = _least_bytes(runs) if pinned else np.inf
        alike = all(run.region.header == staging.header for run in runs)
        inputs: list[_Parts] = []
        for index, field in enumerate(staging.inputs):
            if alike and rows * field.row_bytes >= least:
                inputs.append([view for run in runs for view in run.views(run.region.inputs[index])])
                continue
            inputs.append([whole := field.view(memory, 0, 0, rows)])
            row = 0
            for run in runs:
                own, count = run.region.inputs[index], run.rows * len(run.addresses)
                if own.dtype is field.dtype:
                    run.gather(own, memory, field.start + row * field.row_bytes)
                else:
                    whole[row : row + count] = run.read(own)
                row += count
            if not runs:
                whole[...] = 0
        outputs: list[_Parts | None] = []
        to_scatter = []
        for name in self._regions.outputs:
            if (wanted := staging.outputs.get(name)) is None:
                outputs.append(None)
            elif alike and rows * wanted.row_bytes >= least:
                outputs.append([view for run in runs for view in run.views(run.region.outputs[name])])
            else:
                outputs.append([wanted.view(memory, 0, 0, rows)])
                to_scatter.append(wanted)
        return Staged(runs, inputs, outputs, to_scatter)

    def _common_region(self, runs: Sequence[Run]) -> Region:
        """It has each input in the widest type among the runs, and every output that any of them wants."""
        count = len(self._regions.inputs)
        headers = {run.region.header for run in runs} or {bytes(count) + self._regions.all_outputs}
        if len(headers) == 1:
            return self._regions.region(headers.pop(), self._max_batch)
        columns = list(zip(*headers, strict=True))
        return self._regions.region(bytes([*map(min, columns[:count]), *map(max, columns[count:])]), self._max_batch)

    def scatter(self, staged: Staged) -> None:
        for field in staged.to_scatter:
            at = field.start
            for run in staged.runs:
                if (own := run.region.outputs.get(field.name)) is not None:
                    run.scatter(own, self._memory, at)
                at += run.rows * len(run.addresses) * field.row_bytes

    def suspect_rows(self, staged: Staged) -> list[int]:
        """The batch's rows in which an output that their caller wants cannot be trusted."""
        found: set[int] = set()
        for name, parts in zip(self._regions.outputs, staged.outputs, strict=True):
            maskable = name in self._maskable
            if parts and any(is_suspect(part, maskable) for part in parts):
                bad = np.concatenate([suspect_rows(part, maskable) for part in parts])
                wanted = [
                    name in run.region.outputs for run in staged.runs for _ in range(len(run.addresses) * run.rows)
                ]
                found.update(np.flatnonzero(bad & (wanted or True)).tolist())
        return sorted(found)

    def clear_nan(self, staged: Staged) -> dict[int, str]:
        """Finds the batch's rows that have a NaN in an input, with that input's name. Their values become zeros."""
        found: dict[int, str] = {}
        for name, parts in zip(self._regions.inputs, staged.inputs, strict=True):
            row = 0
            for part in parts:
                if has_nan(part):
                    bad = np.flatnonzero(np.isnan(part).reshape(len(part), -1).any(axis=1))
                    part[bad] = 0
                    found = dict.fromkeys((bad + row).tolist(), name) | found
                row += len(part)
        return found


def _least_bytes(runs: Sequence[Run]) -> int:
    """The size from which a tensor of this batch is better sent in one transfer for each region than copied."""
    return (sum([len(run.addresses) for run in runs]) - 1) * TRANSFER_BYTES
