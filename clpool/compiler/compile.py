"""From a graph to a plan."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np

from clpool.compiler.families import choose_family
from clpool.compiler.families.base import flops_by_subject
from clpool.compiler.lower import lower
from clpool.compiler.memory import Slots
from clpool.compiler.plan import WEIGHT_ALIGNMENT, Launch, Plan, Schedule, Traits
from clpool.compiler.schedule import Bundle, schedule
from clpool.compiler.source import kernel_source, locate
from clpool.compiler.stage import Chooser
from clpool.compiler.steps import Buffer, round_up
from clpool.network.accuracy import Precision
from clpool.network.graph import Array, Graph

T = TypeVar("T")


class Compiler:
    """Lowers a graph once; plans for any batch limits and tuning then share the lowering and the packed weights."""

    def __init__(self, graph: Graph, traits: Traits, precision: Precision, kernels: str = "auto") -> None:
        self.family = choose_family(traits, precision, kernels)
        with np.errstate(over="ignore"):  # a weight too large for fp16 shows in the accuracy check
            self._lowered = lower(graph, self.family)
        self._offsets: dict[Buffer, int] = {}
        self._weights: tuple[tuple[int, Array], ...] = ()
        self._weight_bytes = 0

    def batch_limits(self, max_batch: int) -> list[int]:
        return self.family.batch_limits(self._lowered.steps, max_batch)

    def plan(self, limits: Sequence[int], tuning: Mapping[str, str]) -> Plan:
        """A schedule for each of the ascending batch limits. A later plan's weights extend an earlier one's."""
        lowered, choices = self._lowered, dict[str, tuple[str, ...]]()
        slots = Slots([*lowered.inputs, *lowered.outputs], limits[-1])
        schedules: list[Schedule] = []
        jobs: list[tuple[int, Future[Array]]] = []
        with ThreadPoolExecutor(thread_name_prefix="clpool-pack") as packers:
            for limit in limits:
                bundles = schedule(lowered.steps, self.family, limit, _chooser(limit, tuning, choices))
                assigned = slots.assign([_needs(bundle, limit) for bundle in bundles])
                launches = tuple(self._launch(bundle, assigned) for bundle in bundles)
                if schedules and schedules[-1].launches == launches:
                    schedules[-1] = replace(schedules[-1], limit=limit)
                else:
                    schedules.append(Schedule(limit, launches))
                # One schedule's weights are packed while the next is made.
                fresh = list(self._offsets.items())[len(self._weights) + len(jobs) :]
                jobs += [(at, packers.submit(buffer.contents)) for buffer, at in fresh if buffer.contents]
        self._weights += tuple((at, job.result()) for at, job in jobs)
        # The subjects that hold the most work come first.
        flops = flops_by_subject(lowered.steps)
        shares = {key: max((n for name, n in flops.items() if name in key), default=0) for key in choices}
        choices = dict(sorted(choices.items(), key=lambda item: -shares[item[0]]))
        return Plan(self.family.name, tuple(slots.sizes), self._weights, self._weight_bytes, tuple(schedules), choices)

    def _launch(self, bundle: Bundle, slots: Mapping[Buffer, int]) -> Launch:
        constants = dict.fromkeys(b for stage in bundle.stages for b in stage.operands if b.role == "constant")
        for buffer in constants:
            if buffer not in self._offsets:
                self._offsets[buffer] = self._weight_bytes
                self._weight_bytes += round_up(buffer.bytes, WEIGHT_ALIGNMENT)
        outer, first, located = bundle.outer(), bundle.stages[0], locate(bundle, self._offsets)
        labels = Counter(stage.step.label for stage in bundle.stages)
        return Launch(
            label=", ".join(f"{count} x {label}" if count > 1 else label for label, count in labels.items()),
            source=kernel_source(bundle, self.family.headers, located),
            threads=first.threads,
            work=bundle.work,
            relay=bundle.relay,
            bases=tuple(at // WEIGHT_ALIGNMENT for at in located.bases),
            buffers=tuple(slots[buffer] for buffer in outer),
            typed_inputs=tuple(slots[buffer] for buffer in outer if buffer.typed_at_run_time),
            flops=sum(stage.step.flops for stage in bundle.stages),
            executed_flops=sum(round(stage.step.flops / stage.saving) for stage in bundle.stages),
            traffic=sum(buffer.bytes for buffer in outer if buffer is not bundle.workspace),
            weight_bytes=sum(buffer.bytes for buffer in constants),
        )


def _needs(bundle: Bundle, limit: int) -> dict[Buffer, int]:
    groups = bundle.share.groups(limit) if bundle.share else 1
    return {buffer: buffer.bytes * (groups if buffer is bundle.workspace else limit) for buffer in bundle.outer()}


def _chooser(limit: int, tuning: Mapping[str, str], choices: dict[str, tuple[str, ...]]) -> Chooser:
    def choose(name: str, candidates: Sequence[T]) -> T:
        key = f"batch {limit}: {name}"
        named = {str(candidate): candidate for candidate in candidates}
        chosen = tuning[key] if tuning.get(key) in named else str(candidates[0])
        if len(named) > 1:
            choices[key] = (chosen, *(other for other in named if other != chosen))
        return named[chosen]

    return choose
