"""Puts a network on a device: builds it, shrinks it to fit, checks it against the reference, and times it."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from clpool.device.backend import Backend
from clpool.device.checks import ReferenceSamples
from clpool.device.messages import BATCHES_PER_QUEUE, Load, Ready
from clpool.device.slots import Slots
from clpool.device.tuning.database import signature
from clpool.errors import DeviceError
from clpool.network.accuracy import Precision
from clpool.network.graph import Array
from clpool.network.network import Network

_TIMING_SECONDS = 0.02  # no larger batch is timed after one that took this long

# New weights take as long as the old, whose times were taken before the device had other work.
_timings: dict[tuple[str, Precision, int], dict[int, float]] = {}


class ModelInstance:
    """One network on the device, with an executor for each queue."""

    def __init__(
        self, backend: Backend, network: Network, command: Load, file: int, queues: int, precision: Precision, rows: int
    ) -> None:
        self.key = command.key
        self.network = network
        self.precision = precision
        self.usual_seconds: dict[int, float] = {}
        """By rows, about the shortest time that such a batch takes."""
        with contextlib.ExitStack() as stack:
            self.loaded = backend.load(network._graph, precision=precision, max_batch=rows, kernels=command.kernels)
            stack.callback(self.loaded.close)
            self.slots = Slots(file, network, rows, queues * BATCHES_PER_QUEUE)
            stack.callback(backend.pin(np.frombuffer(self.slots.memory, np.uint8)).release)
            self.executors = [stack.enter_context(contextlib.closing(self.loaded.executor())) for _ in range(queues)]
            for executor in self.executors:
                executor.warm_up()
            self.close = stack.pop_all().close

    def run(self, inputs: dict[str, Array], rows: int) -> tuple[dict[str, Array], float]:
        """The outputs and the seconds for `rows` positions, `inputs` over and over. Only for use before serving."""
        staged = [typed[0][:rows] for typed in self.slots.inputs[0]]
        for target, name in zip(staged, self.network.inputs, strict=True):
            np.take(inputs[name].astype(target.dtype), np.arange(rows), axis=0, out=target, mode="wrap")
        outputs = [array[:rows] for array in self.slots.outputs[0]]
        started = time.perf_counter()
        self.executors[0].start(staged, outputs)
        self.executors[0].wait()
        seconds = time.perf_counter() - started
        return {name: array.copy() for name, array in zip(self.network.outputs, outputs, strict=True)}, seconds

    def disagreement(self, samples: ReferenceSamples) -> str | None:
        """How the device strays from the reference, if it does under any of its kernel schedules."""
        smallest = 1
        for limit in self.loaded.batch_limits:
            rows = min(limit, max(smallest, samples.rows))
            runs = [
                self.run({name: np.roll(x, -first, 0) for name, x in samples.inputs.items()}, rows)[0]
                for first in range(0, samples.rows, rows)
            ]
            actual = {name: np.concatenate([run[name] for run in runs]) for name in self.network.outputs}
            if problem := samples.judge(actual, self.precision):
                return f"{problem}, in a batch of {rows}"
            smallest = limit + 1
        return None

    def timings(self, inputs: dict[str, Array]) -> dict[int, float]:
        timings = {}
        rows = 1
        while rows not in timings:
            timings[rows] = self.run(inputs, rows)[1]
            if timings[rows] < _TIMING_SECONDS:
                timings[rows] = min(timings[rows], self.run(inputs, rows)[1])
            if timings[rows] < _TIMING_SECONDS:
                rows = min(4 * rows, self.slots.max_batch)
        return timings


def install(
    backend: Backend, out_of_memory: type[Exception], network: Network, command: Load, file: int, queues: int
) -> tuple[ModelInstance, ReferenceSamples, Ready]:
    """The network in the best precision that is allowed and accurate, with the largest batch that fits."""
    asked = backend.default_max_batch(network._graph) if command.max_batch == "auto" else command.max_batch
    precision: Precision = "fp32" if command.precision == "auto" else command.precision
    build = partial(ModelInstance, backend, network, command, file, queues)
    compromises: list[str] = []

    with ThreadPoolExecutor(1) as beside:
        gathering = beside.submit(ReferenceSamples, network)

        def attempt(precision: Precision, *, needs_proof: bool) -> tuple[ModelInstance, dict[int, float]]:
            with contextlib.ExitStack() as undo:
                instance = _largest(partial(build, precision), asked, out_of_memory)
                undo.callback(instance.close)
                samples = gathering.result()
                if needs_proof and not samples.usable:
                    raise DeviceError("the reference has no finite result for sample inputs to check it against")
                problem = instance.disagreement(samples)
                if problem and precision == "fp16" and samples.enlarge():
                    problem = instance.disagreement(samples)
                if problem:
                    raise DeviceError(problem)
                shape = signature(network._graph), precision, instance.slots.max_batch
                _timings[shape] = _timings.get(shape) or instance.timings(samples.inputs)
                undo.pop_all()
            return instance, _timings[shape]

        in_fp16 = None
        if command.precision == "auto" and backend.prefers_fp16:
            try:
                in_fp16 = attempt("fp16", needs_proof=True)
            except DeviceError as error:
                compromises.append(f"using fp32, as fp16 failed: {error}")
        instance, timings = in_fp16 or attempt(precision, needs_proof=False)

    family, rows = instance.loaded.family, instance.slots.max_batch
    if rows < asked:
        compromises.append(f"max_batch is lowered from {asked} to {rows}, to fit in the device's memory")
    precision = "fp32" if family == "numpy" else instance.precision
    return instance, gathering.result(), Ready(precision, family, rows, timings, compromises)


def _largest(build: Callable[[int], ModelInstance], rows: int, out_of_memory: type[Exception]) -> ModelInstance:
    """Halves the batch until it fits."""
    while True:
        try:
            return build(rows)
        except out_of_memory as error:
            if rows == 1:
                raise DeviceError(f"it does not fit in the device's memory: {error}") from None
            rows //= 2
