"""One network on a device: its staging memory, and the kernels that serve it, which faster ones may replace."""

import contextlib
import mmap
import threading
from functools import partial

import numpy as np

from clpool.device import load_check
from clpool.device.audit import AuditWindow
from clpool.device.backend import Backend, Variant
from clpool.device.samples import Arrays, ReferenceSamples
from clpool.device.staging import Staging
from clpool.errors import DeviceError
from clpool.ipc.regions import Regions
from clpool.network.accuracy import Precision
from clpool.network.network import Network


class WrongResult(DeviceError):
    """Kernels were built and ran, but strayed from the reference."""


class Overflow(WrongResult):
    """They gave NaN, in fp16."""


class Deployment:
    """One variant's weights on the device, with an executor for each queue."""

    samples: ReferenceSamples
    """Those that it passed, once it has been checked."""

    def __init__(self, variant: Variant, max_batch: int, queues: int) -> None:
        self.variant = variant
        self.max_batch = max_batch
        self.timings: dict[int, float] = {}
        with contextlib.ExitStack() as stack:
            self.loaded = stack.enter_context(contextlib.closing(variant.load(max_batch)))
            self.executors = [stack.enter_context(contextlib.closing(self.loaded.executor())) for _ in range(queues)]
            for executor in self.executors:
                executor.warm_up()
            self.close = stack.pop_all().close

    @property
    def takes_parts(self) -> bool:
        """Whether its executors take a tensor as a list of arrays, which may be in memory that a client can write."""
        return self.loaded.transfers and self.loaded.rows_at_once == self.loaded.batch_limits[-1]

    def check(self, samples: ReferenceSamples) -> None:
        """Raises WrongResult unless every kernel schedule agrees with the reference."""
        precision = self.variant.precision
        run = partial(load_check.run, self.executors[0], samples.network)
        problem = load_check.disagreement(self.executors, self.loaded.batch_limits, samples, precision)
        if problem and precision == "fp16":
            if samples.suspect_rows(run({name: x[: self.max_batch] for name, x in samples.inputs.items()})).any():
                raise Overflow(problem)
            if (more := samples.enlarged()) is not samples:
                samples = more
                problem = load_check.disagreement(self.executors, self.loaded.batch_limits, samples, precision)
        if problem := problem or samples.judge_extremes(run, precision):
            raise WrongResult(problem)
        self.samples = samples


class ModelInstance:
    """Takes over a deployment. Whoever uses a queue's executor holds that queue's lock."""

    def __init__(self, backend: Backend, key: int, network: Network, deployment: Deployment) -> None:
        self.key = key
        self.network = network
        self.deployment = deployment
        self.executors = deployment.executors
        self.locks = [threading.Lock() for _ in self.executors]
        self.closed = False
        self.usual_seconds: dict[int, float] = {}
        """By rows, about the shortest time that such a batch takes."""
        self.audits = AuditWindow(deployment.samples, self.precision)
        self.regions = regions = Regions(network.inputs, network.outputs)
        size = regions.region(regions.widest_header, deployment.max_batch).size
        memory = memoryview(mmap.mmap(-1, size * len(self.executors)))
        self.stagings = [
            Staging(regions, deployment.max_batch, memory[start : start + size], deployment.samples.maskable)
            for start in range(0, len(memory), size)
        ]
        self._pin = backend.pin(np.frombuffer(memory, np.uint8))

    @property
    def precision(self) -> Precision:
        return self.deployment.variant.precision

    def self_test(self) -> str | None:
        """What any queue now gets wrong of the samples that it passed at load. Batches go on being served."""
        for index, lock in enumerate(self.locks):
            with lock:
                if self.closed:
                    return None
                deployment = self.deployment
                limits, samples = deployment.loaded.batch_limits, deployment.samples
                if problem := load_check.disagreement([self.executors[index]], limits, samples, self.precision):
                    return problem
        return None

    def run_every_way(self, position: Arrays) -> list[Arrays]:
        """The outputs for a batch of copies of one position, under each kernel schedule."""
        with self.locks[0]:
            sizes = [] if self.closed else [1 + below for below in (0, *self.deployment.loaded.batch_limits[:-1])]
            batches = [{name: x.repeat(rows, axis=0) for name, x in position.items()} for rows in sizes]
            return [load_check.run(self.executors[0], self.network, batch) for batch in batches]

    def switch(self, deployment: Deployment) -> None:
        """Serve from a checked deployment. Each queue changes over between two of its batches."""
        old, self.executors = self.deployment, list(self.executors)
        for index, lock in enumerate(self.locks):
            with lock:
                self.executors[index] = deployment.executors[index]
        self.deployment, self.usual_seconds = deployment, {}
        old.close()

    def close(self) -> None:
        with contextlib.ExitStack() as held:
            for lock in self.locks:
                held.enter_context(lock)
            self.closed = True
            self.deployment.close()
            self._pin.release()
