"""The child process behind a BenchmarkRunner: builds schedules, checks what they compute, and times them."""

import platform
import statistics
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from itertools import product

import numpy as np

from clpool.compiler.compile import Compiler
from clpool.compiler.plan import Launch
from clpool.device import enumeration
from clpool.device.audit import finite_reference
from clpool.device.executor import Executor, Loaded
from clpool.device.runtime import Runtime
from clpool.device.tuning import database
from clpool.device.tuning.roofline import measure_roofline
from clpool.device.tuning.runner import Job, LaunchTime, Opened
from clpool.errors import DeviceError, Error
from clpool.ipc.subprocess import ControlChannel, unpack
from clpool.network.accuracy import TOLERANCE, Precision
from clpool.network.graph import Array
from clpool.network.network import Network
from clpool.network.ties import error_beyond_ties

_POSITIONS = 5  # distinct ones; an odd count, so that no tile of a batch repeats the one before
_TIMING_SECONDS = 0.15
_APPLE_TICK_SECONDS = 1 / 24e6  # Apple's runtime gives events' times in the clock's own ticks, and not nanoseconds


class Benchmarks:
    def __init__(self, job: Job, network: Network) -> None:
        assert job.device._address is not None
        self._runtime, self._network = Runtime(enumeration.find(job.device._address)), network
        usual: Precision = "fp16" if self._runtime.prefers_fp16 else "fp32"
        self._precision = usual if job.precision == "auto" else job.precision
        max_batch, kernels = job.max_batch or self._runtime.default_max_batch(network._graph), job.kernels
        contest = self._runtime.contest(network, self._precision, False, max_batch)
        if kernels == "auto" and contest:  # whichever a pool would run
            with suppress(DeviceError):
                kernels = contest.variant.family if contest.hold() else kernels
        self._compiler = Compiler(network._graph, self._runtime.caps, self._precision, kernels)
        target = self._compiler.target
        limits = self._compiler.batch_limits(max_batch)
        queues = 1 if self._runtime.caps.is_cpu else self._runtime.default_queues
        self.opened = Opened(self._runtime.tuning_key(network._graph, self._precision, target.name), limits, queues)
        self._inputs = network.sample_inputs(_POSITIONS)
        self._expected = finite_reference(network, self._inputs)

    def choices(self, limit: int, tuning: Mapping[str, str]) -> Mapping[str, tuple[str, ...]]:
        return self._compiler.plan([limit], tuning).choices

    def compare(self, limit: int, old: Mapping[str, str], new: Mapping[str, str], queues: int) -> tuple[float, float]:
        with ExitStack() as stack:
            rivals = [self._checked(stack, limit, limit, tuning, queues) for tuning in (old, new)]
            inputs, times = self._batch(0, limit), (list[float](), list[float]())
            until = time.perf_counter() + _TIMING_SECONDS
            while len(times[0]) < 5 or time.perf_counter() < until:
                for executors, seen in zip(rivals, times, strict=True):
                    started = time.perf_counter()
                    for executor in executors:
                        executor.run_again(inputs)
                    for executor in executors:
                        executor.wait()
                    seen.append((time.perf_counter() - started) / queues)
        return statistics.median(times[0]), statistics.median(times[1])

    def profile(self, rows: int) -> list[LaunchTime]:
        with ExitStack() as stack:
            (executor,) = self._checked(stack, self._limit(rows), rows, self._tuning(), profiling=True)
            inputs, runs = self._batch(0, rows), list[list[float]]()
            on_apple_silicon = (self._runtime.device.platform.name, platform.machine()) == ("Apple", "arm64")
            tick = _APPLE_TICK_SECONDS if on_apple_silicon else 1e-9
            until = time.perf_counter() + _TIMING_SECONDS
            while len(runs) < 5 or time.perf_counter() < until:
                events = executor.run_again(inputs)
                executor.wait()
                runs.append([(event.profile.end - event.profile.start) * tick for _, event in events])
        alike: dict[str, list[tuple[Launch, float]]] = {}
        for (launch, _), seconds in zip(events, np.median(runs, 0).tolist(), strict=True):
            alike.setdefault(launch.source, []).append((launch, seconds))
        return [
            LaunchTime(
                timed[0][0].label,
                len(timed),
                sum(seconds for _, seconds in timed),
                sum(launch.flops * rows for launch, _ in timed),
                sum(launch.executed_flops * rows for launch, _ in timed),
                sum(launch.traffic * rows + launch.weight_bytes for launch, _ in timed),
            )
            for timed in alike.values()
        ]

    def sources(self, rows: int) -> list[str]:
        (schedule,) = self._compiler.plan([self._limit(rows)], self._tuning()).schedules
        return list(dict.fromkeys(launch.source for launch in schedule.launches))

    def limits(self) -> tuple[float, float]:
        return measure_roofline(self._runtime, self._compiler.target)

    def _limit(self, rows: int) -> int:
        return next((limit for limit in self.opened.limits if rows <= limit), rows)

    def _tuning(self) -> dict[str, str]:
        return database.shipped(self.opened.key) | database.stored(self.opened.key)

    def _batch(self, first: int, rows: int) -> list[Array]:
        """Planes of whole numbers travel as bytes, as an engine would send them."""
        arrays = [x.take(range(first, first + rows), 0, mode="wrap") for x in self._inputs.values()]
        return [
            x.astype(np.uint8) if x.dtype.kind == "f" and (x == x.clip(0, 255).round()).all() else x for x in arrays
        ]

    def _checked(
        self,
        stack: ExitStack,
        limit: int,
        rows: int,
        tuning: Mapping[str, str],
        queues: int = 1,
        *,
        profiling: bool = False,
    ) -> list[Executor]:
        """Executors of a plan that has given right answers. The last batch of each was `_batch(0, rows)`."""
        plan = self._compiler.plan([limit], tuning)
        loaded = stack.enter_context(closing(Loaded(self._runtime.context, self._runtime.programs, plan)))
        executors = [stack.enter_context(closing(loaded.executor(profiling=profiling))) for _ in range(queues)]
        count = -(-_POSITIONS // rows) * rows
        actual = {name: np.empty((count, *spec.shape), spec.dtype) for name, spec in self._network.outputs.items()}
        for executor, first in product(executors, reversed(range(0, count, rows))):
            executor.start(self._batch(first, rows), [y[first : first + rows] for y in actual.values()])
            executor.wait()
        inputs, expected = (
            {name: x.take(range(count), 0, mode="wrap") for name, x in arrays.items()}
            for arrays in (self._inputs, self._expected)
        )
        error, output = error_beyond_ties(self._network, inputs, actual, expected, self._precision)
        if error > TOLERANCE[self._precision]:
            raise DeviceError(f"output {output!r} is {error:.2g} from the reference in {self._precision}")
        return executors


def main(channel: ControlChannel) -> None:
    job, (file,) = channel.receive_with_files()
    try:
        benchmarks = Benchmarks(job, unpack(file))
        channel.send(benchmarks.opened)
        while True:
            method, *arguments = channel.receive()
            channel.send(getattr(benchmarks, method)(*arguments))
    except Error as error:
        channel.send(error)
