"""The ways to run a network on an OpenCL device, from the fastest down to plain kernels that run anywhere."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import pyopencl as cl

from clpool.compiler.compile import Compiler
from clpool.compiler.plan import DeviceCaps, Plan
from clpool.compiler.targets import choose_target
from clpool.device.compile_workers import Builders
from clpool.device.executor import DeviceQueue, Loaded, WorkGroupTooLarge, check_memory
from clpool.device.plans import cached_plan
from clpool.device.programs import Programs
from clpool.device.tuning import database
from clpool.errors import DeviceError, Error
from clpool.network.accuracy import Precision
from clpool.network.graph import Graph

_LARGE_FLOPS = 1e9  # for one position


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

    def build_seconds(self, max_batch: int) -> float:
        if not self.quick and self._is_large_and_new(max_batch):
            return math.inf
        return self.device.builders.seconds(self._plan(max_batch).sources())

    def build(self, max_batch: int, *, background: bool) -> None:
        def sources() -> list[str]:
            check_memory(self.device.device, self._plan(max_batch))
            return self._plan(max_batch).sources()

        new = self._is_large_and_new(max_batch)
        self.device.builders.build(sources, background=background, start_early=new)
        if new:
            self.device.programs.remember(self._built_fact(max_batch))

    def load(self, max_batch: int) -> Loaded:
        """A built kernel may allow a smaller work-group than its device does: the network is then planned for that."""
        while True:
            self.build(max_batch, background=False)
            plan, self._planned = self._plan(max_batch), None
            try:
                return Loaded(self.device.context, self.device.programs, plan, self.device.queue)
            except WorkGroupTooLarge as error:
                if error.allowed >= self.caps.max_threads:
                    raise
                self.caps = replace(self.caps, max_threads=error.allowed)

    def _is_large_and_new(self, max_batch: int) -> bool:
        """Whether planning takes a second or so, and would most likely show that the programs are not built yet."""
        large = not self.caps.is_cpu and self.graph.flops >= _LARGE_FLOPS
        return large and not self.device.programs.remembers(self._built_fact(max_batch))

    def _built_fact(self, max_batch: int) -> str:
        key = self.device.tuning_key(self.graph, self.precision, self.family)
        return f"built: {self.name}, {max_batch}, {self.headroom}, {key}"

    def _plan(self, max_batch: int) -> Plan:
        if self._planned is None or self._planned[0] != max_batch:
            key = self.device.tuning_key(self.graph, self.precision, self.family)
            tuning = {} if self.quick else database.shipped(key) | database.stored(key)
            try:
                compiler = Compiler(
                    self.graph, self.caps, self.precision, self.family, quick=self.quick, headroom=self.headroom
                )
                self._planned = max_batch, cached_plan(self.device.programs, compiler, max_batch, tuning)
            except (Error, MemoryError):
                raise
            except Exception as error:  # a simpler variant may well have a plan
                raise DeviceError(f"no plan for the {self.name} suits this device ({error!r})") from error
        return self._planned[1]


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
