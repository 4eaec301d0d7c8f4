"""From a graph to a plan."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from clpool.compiler.function import Chooser
from clpool.compiler.lower import Lowered, lower
from clpool.compiler.memory import Slots
from clpool.compiler.ops import Buffer, round_up
from clpool.compiler.plan import WEIGHT_ALIGNMENT, Constant, DeviceCaps, Launch, Plan, Schedule
from clpool.compiler.prepare import prepare
from clpool.compiler.schedule import Kernel, schedule
from clpool.compiler.source import kernel_source, locate, skips_empty
from clpool.compiler.targets import choose_target
from clpool.compiler.targets.base import flops_by_key
from clpool.network.accuracy import Precision
from clpool.network.graph import Graph

T = TypeVar("T")
Planned = Callable[[Schedule], object]
"""Is given each schedule as soon as it is planned, so that its programs can be built meanwhile."""
_HEADROOM = 32


class Compiler:
    """Lowers a graph once; plans for any batch limits and tuning then share the lowering and the weights' offsets.

    With `quick`, plans are slower but build sooner: each fused op is one small program, for every batch size.
    With `headroom`, fp16 activations can be 32 times as large, and those below 0.002 are less precise.
    """

    def __init__(
        self,
        graph: Graph,
        caps: DeviceCaps,
        precision: Precision,
        kernels: str = "auto",
        *,
        quick: bool = False,
        headroom: bool = False,
    ) -> None:
        self.target = choose_target(caps, precision, kernels, quick)
        with np.errstate(over="ignore"):  # a weight too large for fp16 shows in the accuracy check
            self._prepared = prepare(graph, self.target, _HEADROOM if headroom else 1)
        self.tensors = tuple(self._prepared.statics)
        self._offsets: dict[Buffer, int] = {}
        self._weight_bytes = 0

    def key(self) -> str:
        """Compilers with the same key make the same plans, apart from their `tensors`."""
        target = self.target
        return repr((target.name, target.caps, target.real.name, target.quick, self._prepared.digest()))

    @cached_property
    def _lowered(self) -> Lowered:
        lowered = lower(self._prepared, self.target)
        return replace(lowered, ops=self.target.merge(lowered.ops))

    def batch_limits(self, max_batch: int) -> list[int]:
        return [max_batch] if self.target.quick else self.target.batch_limits(self._lowered.ops, max_batch)

    def plan(self, limits: Sequence[int], tuning: Mapping[str, str], planned: Planned = lambda _: None) -> Plan:
        """A schedule for each of the ascending batch limits. Weights keep their offsets from an earlier plan."""
        lowered, choices = self._lowered, dict[str, tuple[str, ...]]()
        slots = Slots([*lowered.inputs, *lowered.outputs], limits[-1])
        schedules: list[Schedule] = []
        for limit in limits:
            kernels = schedule(lowered.ops, self.target, limit, _chooser(limit, tuning, choices))
            assigned = slots.assign([_needs(kernel, limit) for kernel in kernels])
            launches = tuple(self._launch(kernel, assigned) for kernel in kernels)
            if schedules and schedules[-1].launches == launches:
                schedules[-1] = replace(schedules[-1], limit=limit)
            else:
                schedules.append(Schedule(limit, launches))
                planned(schedules[-1])
        read = {at for own in schedules for launch in own.launches for at in launch.constants}
        constants = tuple(
            Constant(at, b.dtype.name, b.contents) for b, at in self._offsets.items() if at in read and b.contents
        )
        # The tuning keys that hold the most work come first.
        flops = flops_by_key(lowered.ops)
        shares = {key: max((n for name, n in flops.items() if name in key), default=0) for key in choices}
        choices = dict(sorted(choices.items(), key=lambda item: -shares[item[0]]))
        sizes = tuple(slots.sizes)
        return Plan(self.target.name, sizes, constants, self._weight_bytes, tuple(schedules), choices, self.tensors)

    def _launch(self, kernel: Kernel, slots: Mapping[Buffer, int]) -> Launch:
        constants = dict.fromkeys(b for function in kernel.functions for b in function.operands if b.role == "constant")
        for buffer in constants:
            if buffer not in self._offsets:
                self._offsets[buffer] = self._weight_bytes
                self._weight_bytes += round_up(buffer.bytes, WEIGHT_ALIGNMENT)
        outer, first, located = kernel.outer(), kernel.functions[0], locate(kernel, self._offsets)
        labels = Counter(function.op.label for function in kernel.functions)
        return Launch(
            label=", ".join(f"{count} x {label}" if count > 1 else label for label, count in labels.items()),
            source=kernel_source(kernel, self.target, located),
            threads=first.threads,
            work=kernel.work,
            max_groups=self.target.caps.compute_units * first.context.together if first.context.persistent else None,
            counter_bytes=kernel.counter_bytes,
            bases=tuple(at // WEIGHT_ALIGNMENT for at in located.bases),
            buffers=tuple(slots[buffer] for buffer in outer),
            typed_inputs=tuple(slots[buffer] for buffer in outer if buffer.typed_at_run_time),
            flops=sum(function.op.flops for function in kernel.functions),
            executed_flops=sum(round(function.op.flops / function.saving) for function in kernel.functions),
            traffic=sum(buffer.bytes for buffer in outer if buffer is not kernel.workspace),
            weight_bytes=sum(buffer.bytes for buffer in constants),
            constants=tuple(self._offsets[buffer] for buffer in constants),
            skips_empty=skips_empty(kernel, self.target),
        )


def _needs(kernel: Kernel, limit: int) -> dict[Buffer, int]:
    groups = kernel.share.groups(limit) if kernel.share else 1
    return {buffer: buffer.bytes * (groups if buffer is kernel.workspace else limit) for buffer in kernel.outer()}


def _chooser(limit: int, tuning: Mapping[str, str], choices: dict[str, tuple[str, ...]]) -> Chooser:
    def choose(name: str, candidates: Sequence[T]) -> T:
        key = f"batch {limit}: {name}"
        named = {str(candidate): candidate for candidate in candidates}
        chosen = tuning[key] if tuning.get(key) in named else str(candidates[0])
        if len(named) > 1:
            choices[key] = (chosen, *(other for other in named if other != chosen))
        return named[chosen]

    return choose
