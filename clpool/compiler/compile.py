"""From a graph to a plan."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np

from clpool.compiler.function import Chooser
from clpool.compiler.lower import lower
from clpool.compiler.memory import Slots
from clpool.compiler.ops import Buffer, round_up
from clpool.compiler.plan import WEIGHT_ALIGNMENT, DeviceCaps, Launch, Plan, Schedule
from clpool.compiler.schedule import Kernel, schedule
from clpool.compiler.source import kernel_source, locate, skips_empty
from clpool.compiler.targets import choose_target
from clpool.compiler.targets.base import flops_by_key
from clpool.network.accuracy import Precision
from clpool.network.graph import Array, Graph

T = TypeVar("T")
_HEADROOM = 32


class Compiler:
    """Lowers a graph once; plans for any batch limits and tuning then share the lowering and the packed weights.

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
            lowered = lower(graph, self.target, _HEADROOM if headroom else 1)
        self._lowered = replace(lowered, ops=self.target.merge(lowered.ops))
        self._offsets: dict[Buffer, int] = {}
        self._weights: tuple[tuple[int, Array], ...] = ()
        self._weight_bytes = 0

    def batch_limits(self, max_batch: int) -> list[int]:
        return [max_batch] if self.target.quick else self.target.batch_limits(self._lowered.ops, max_batch)

    def plan(self, limits: Sequence[int], tuning: Mapping[str, str]) -> Plan:
        """A schedule for each of the ascending batch limits. A later plan's weights extend an earlier one's."""
        lowered, choices = self._lowered, dict[str, tuple[str, ...]]()
        slots = Slots([*lowered.inputs, *lowered.outputs], limits[-1])
        schedules: list[Schedule] = []
        jobs: list[tuple[int, Future[Array]]] = []
        with ThreadPoolExecutor(thread_name_prefix="clpool-pack") as packers:
            for limit in limits:
                kernels = schedule(lowered.ops, self.target, limit, _chooser(limit, tuning, choices))
                assigned = slots.assign([_needs(kernel, limit) for kernel in kernels])
                launches = tuple(self._launch(kernel, assigned) for kernel in kernels)
                if schedules and schedules[-1].launches == launches:
                    schedules[-1] = replace(schedules[-1], limit=limit)
                else:
                    schedules.append(Schedule(limit, launches))
                # One schedule's weights are packed while the next is made.
                fresh = list(self._offsets.items())[len(self._weights) + len(jobs) :]
                jobs += [(at, packers.submit(buffer.contents)) for buffer, at in fresh if buffer.contents]
        self._weights += tuple((at, job.result()) for at, job in jobs)
        # The tuning keys that hold the most work come first.
        flops = flops_by_key(lowered.ops)
        shares = {key: max((n for name, n in flops.items() if name in key), default=0) for key in choices}
        choices = dict(sorted(choices.items(), key=lambda item: -shares[item[0]]))
        return Plan(self.target.name, tuple(slots.sizes), self._weights, self._weight_bytes, tuple(schedules), choices)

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
