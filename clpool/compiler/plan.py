"""What the compiler is told of a device, and the plan that it hands back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from clpool.compiler.weights import Weights

WEIGHT_ALIGNMENT = 128
"""Bytes. Every constant starts on a multiple of this, and a launch's `bases` count in it."""


@dataclass(frozen=True)
class MatrixUnit:
    """Hardware with which a sub-group multiplies small matrices of halves, and sums in fp32."""

    instruction: str
    rate: int
    """The floating-point operations that one compute unit sustains in a cycle."""


@dataclass(frozen=True)
class DeviceCaps:
    is_cpu: bool
    compute_units: int
    local_bytes: int
    """The largest static local array that works, which on NVIDIA is more than the device reports."""
    max_threads: int
    vector_width: int
    """Floats in one of a CPU's vector registers."""
    max_accumulators: int = 64
    """The most sums that one work-item of a portable tile can keep without spilling registers."""
    subgroup_size: int = 32
    """The work-items of a GPU that run in step. With a matrix unit, those that share one instruction."""
    matrix_unit: MatrixUnit | None = None


@dataclass(frozen=True)
class Work:
    """How many work-groups a batch needs: each position brings `units`, and a group takes `per_group` of them."""

    units: int
    per_group: int
    times: int = 1
    cores: int = 1
    """Where there are units enough, the count is rounded up to a multiple of this."""

    def groups(self, rows: int) -> int:
        rounds = -(-rows * self.units // (self.per_group * self.cores))
        return min(rounds * self.cores, rows * self.units) * self.times


@dataclass(frozen=True)
class Launch:
    """The kernel `run` in `source`, called as run(rows, weights, bases..., buffers..., item sizes...)."""

    label: str
    source: str
    threads: int
    work: tuple[Work, ...]
    max_groups: int | None
    """A persistent kernel's work-groups take one task after another, so it needs no more than this."""
    counter_bytes: int
    """A persistent kernel takes, after the buffers, one of this size that starts as zeros and that it alone changes."""
    bases: tuple[int, ...]
    buffers: tuple[int, ...]
    typed_inputs: tuple[int, ...]
    """The inputs whose item size, this batch, follows the buffers."""
    flops: int
    """For one position, as the direct method would count them."""
    executed_flops: int
    """Fewer, where Winograd's method is used."""
    traffic: int
    """Bytes of global memory that one position reads and writes."""
    weight_bytes: int
    constants: tuple[int, ...] = ()
    """The offsets of the weights that it reads. Each lies at a fixed distance from the nearest base before it."""
    skips_empty: bool = False
    """Whether it returns at once for a batch of no rows, however many work-groups it is given."""

    def groups(self, rows: int) -> int:
        total = 0
        for work in self.work:
            total += work.groups(rows)
            if self.max_groups and total >= self.max_groups:
                return self.max_groups
        return total

    def groups_among(self, rows: int, batches: int) -> int:
        """The work-groups for one of several batches that are on the device together.

        Those of a persistent kernel that find no task in one op wait for the next, and keep other batches' off their
        multiprocessors. So it gets enough for its usual op, and for wider ones only its share of the room for two.
        """
        if not self.max_groups:
            return self.groups(rows)
        tasks = sorted(work.groups(rows) for work in self.work)
        return min(self.max_groups, tasks[-1], max(tasks[len(tasks) // 2], 2 * self.max_groups // batches))


@dataclass(frozen=True)
class Schedule:
    """The launches for batches of up to `limit` positions."""

    limit: int
    launches: tuple[Launch, ...]

    def sources(self) -> set[str]:
        return {launch.source for launch in self.launches}


@dataclass(frozen=True)
class Constant:
    offset: int
    """In bytes, among the plan's weights."""
    dtype: str
    contents: Weights

    @property
    def bytes(self) -> int:
        return self.contents.size * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Plan:
    target: str
    buffer_bytes: tuple[int, ...]
    """One queue's buffers: the inputs, then the outputs, then the rest."""
    constants: tuple[Constant, ...]
    weight_bytes: int
    schedules: tuple[Schedule, ...]
    choices: Mapping[str, tuple[str, ...]]
    """What a tuner may vary: for each tuning key, the candidate in use and then the others. Most work first."""
    tensors: Sequence[Any] = field(compare=False, repr=False)
    """The graph's static tensors, which the constants are packed from. Nothing else here depends on their values."""

    def batch_sizes(self) -> list[range]:
        """Those that each schedule is for."""
        return [range(a + 1, b + 1) for a, b in pairwise((0, *(schedule.limit for schedule in self.schedules)))]

    def sources(self) -> list[str]:
        return list(dict.fromkeys(launch.source for schedule in self.schedules for launch in schedule.launches))
