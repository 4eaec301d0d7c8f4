"""The ways to run a network on an OpenCL device, from the fastest down to plain kernels that run anywhere."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import pyopencl as cl

from clpool.compiler.compile import Compiler, Planned
from clpool.compiler.plan import DeviceCaps, Plan, Schedule
from clpool.compiler.targets import choose_target
from clpool.device.compile_workers import Build, Builders
from clpool.device.executor import DeviceQueue, Loaded, WorkGroupTooLarge, check_memory
from clpool.device.plans import cached_plan
from clpool.device.programs import Programs
from clpool.device.tuning import database
from clpool.device.watcher import Watcher
from clpool.errors import DeviceError, Error
from clpool.network.accuracy import Precision
from clpool.network.graph import Graph

_LARGE_FLOPS = 3e8  # for one position


class Device(Protocol):
    device: cl.Device
    context: cl.Context
    programs: Programs
    builders: Builders
    caps: DeviceCaps

    def queue(self, number: int) -> DeviceQueue: ...
    def tuning_key(self, graph: Graph, precision: Precision, family: str) -> database.Key: ...


@dataclass(eq=False)
class KernelVariant:
    """One target's fused or quick kernels, under some capabilities. It is compiled on first use."""

    device: Device
    graph: Graph
    precision: Precision
    headroom: bool
    family: str
    name: str
    caps: DeviceCaps
    quick: bool
    _planned: tuple[int, Plan] | None = None
    _partly_loaded: tuple[Plan, Loaded] | None = None

    def build_seconds(self, max_batch: int) -> float:
        if not self.quick and self._is_large_and_new(max_batch):
            return math.inf
        return self.device.builders.seconds(self._plan(max_batch).sources())

    def start_build(self, max_batch: int, *, urgent: bool) -> None:
        if urgent or self.device.builders.ample:
            self._submit(max_batch, urgent, {})

    def build(self, max_batch: int, watcher: Watcher | None = None) -> None:
        ready: list[int] = []

        def progress() -> None:
            # On a CPU, two sets of weights and the builders would all be in the host's memory at once.
            if watcher and not self.caps.is_cpu and len(now := self._ready_limits(self._plan(max_batch))) > len(ready):
                ready[:] = now
                watcher.schedule_built()

        self.device.builders.wait(self._submit(max_batch, not watcher, watcher.demand if watcher else {}), progress)
        if self._is_large_and_new(max_batch):
            self.device.programs.remember(self._built_fact(max_batch))

    def load(self, max_batch: int, *, partly: bool = False) -> Loaded:
        """A built kernel may allow a smaller work-group than its device does: the network is then planned for that."""
        device = self.device
        while True:
            if not partly:
                self.build(max_batch)
            plan, earlier = self._plan(max_batch), self._partly_loaded
            limits = self._ready_limits(plan) if partly else None
            weights = earlier[1].weights if earlier and earlier[0] is plan else None
            try:
                loaded = Loaded(device.context, device.programs, plan, device.queue, limits, weights)
            except WorkGroupTooLarge as error:
                if partly or error.allowed >= self.caps.max_threads:
                    raise
                self.caps, self._planned = replace(self.caps, max_threads=error.allowed), None
            else:
                self._partly_loaded = (plan, loaded) if partly else None
                return loaded

    def _submit(self, max_batch: int, urgent: bool, demand: Mapping[int, int]) -> Build:
        def planned(schedule: Schedule) -> None:
            if builders.ample and not urgent:
                builders.submit(schedule.sources(), urgent=False)

        builders = self.device.builders
        with builders.expecting_work() if self._is_large_and_new(max_batch) else contextlib.nullcontext():
            check_memory(self.device.device, plan := self._plan(max_batch, planned))
            if urgent or builders.ample:
                return builders.submit(plan.sources(), urgent=urgent)
            schedules = [(x.sources(), sizes) for x, sizes in zip(plan.schedules, plan.batch_sizes(), strict=True)]
            return builders.submit(plan.sources(), urgent=False, need=partial(_need, schedules, demand))

    def _ready_limits(self, plan: Plan) -> list[int]:
        return [x.limit for x in plan.schedules if all(map(self.device.programs.is_ready, x.sources()))]

    def _is_large_and_new(self, max_batch: int) -> bool:
        """Whether planning takes half a second or more, and would most likely show that nothing is built yet."""
        large = not self.caps.is_cpu and self.graph.flops >= _LARGE_FLOPS
        return large and not self.device.programs.remembers(self._built_fact(max_batch))

    def _built_fact(self, max_batch: int) -> str:
        return f"built: {self.name}, {max_batch}, {self.headroom}, {self._key}"

    @cached_property
    def _key(self) -> database.Key:
        return self.device.tuning_key(self.graph, self.precision, self.family)

    def _plan(self, max_batch: int, planned: Planned = lambda _: None) -> Plan:
        if self._planned is None or self._planned[0] != max_batch:
            tuning = {} if self.quick else database.shipped(self._key) | database.stored(self._key)
            try:
                compiler = Compiler(
                    self.graph, self.caps, self.precision, self.family, quick=self.quick, headroom=self.headroom
                )
                self._planned = max_batch, cached_plan(self.device.programs, compiler, max_batch, tuning, planned)
            except (Error, MemoryError):
                raise
            except Exception as error:  # a simpler variant may well have a plan
                raise DeviceError(f"no plan for the {self.name} suits this device ({error!r})") from error
        return self._planned[1]


def _need(schedules: Sequence[tuple[set[str], range]], demand: Mapping[int, int], source: str) -> float:
    """The positions that the source's schedules would have served so far.

    Among equals the smallest batches come first, since they lose the most to a launch for each layer.
    """
    served, own = dict(demand), [sizes for sources, sizes in schedules if source in sources]
    return sum(rows * served[rows] for sizes in own for rows in served if rows in sizes) + 1 / (1 + own[0][-1])


def variants(device: Device, graph: Graph, precision: Precision, kernels: str, headroom: bool) -> list[KernelVariant]:
    """Best first. A target that was asked for by name gives way to no other."""
    caps = device.caps
    best = choose_target(caps, precision, kernels, False).name
    ways: list[tuple[str, str, DeviceCaps, bool]] = []
    for family in dict.fromkeys([best, "portable" if kernels == "auto" else best]):
        ways.append((family, f"fused {family} kernels", caps, False))
        for words, lesser in choose_target(caps, precision, family, False).fallbacks().items():
            ways.append((family, f"fused {family} kernels {words}", lesser, False))
        ways.append((family, f"per-layer {family} kernels", caps, True))
    if ways[-1][0] == "portable" and caps.max_threads > 1:
        ways.append(("portable", "plain kernels", replace(caps, max_threads=1), True))
    return [KernelVariant(device, graph, precision, headroom, *way) for way in ways]
