"""One network on a device: its staging memory, and the kernels that serve it, which faster ones may replace."""

import contextlib
import mmap
import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from clpool.device import load_check
from clpool.device.audit import AuditWindow
from clpool.device.backend import Backend, Executor, Variant
from clpool.device.samples import Arrays, ReferenceSamples
from clpool.device.sharing import FairLock, SharedBuffers
from clpool.device.staging import Staging
from clpool.errors import DeviceError
from clpool.ipc.regions import Regions
from clpool.network.accuracy import Precision
from clpool.network.graph import Array
from clpool.network.network import Network


class WrongResult(DeviceError):
    """Kernels were built and ran, but strayed from the reference."""


class Overflow(WrongResult):
    """They gave NaN, in fp16."""


class Deployment:
    """One variant's weights on the device. It is checked on buffers of its own, so that no queue waits for that."""

    samples: ReferenceSamples
    """Those that it passed, once it has been checked."""

    def __init__(self, variant: Variant, max_batch: int) -> None:
        self.variant = variant
        self.max_batch = max_batch
        self.timings: dict[int, float] = {}
        self.executors: list[Executor] = []
        with contextlib.ExitStack() as stack:
            self.loaded = stack.enter_context(contextlib.closing(variant.load(max_batch)))
            self.tester = stack.enter_context(contextlib.closing(self.loaded.executor()))
            self.tester.warm_up()
            self._resources = stack.pop_all()

    def bind(self, queues: int) -> None:
        """Once it has been checked: give up the tester for an executor on each queue."""
        self.tester.close()
        self.executors = [
            self._resources.enter_context(contextlib.closing(self.loaded.executor(queue))) for queue in range(queues)
        ]

    def close(self) -> None:
        self._resources.close()

    @property
    def takes_parts(self) -> bool:
        """Whether its executors take a tensor as a list of arrays, which may be in memory that a client can write."""
        return self.loaded.transfers and self.loaded.rows_at_once == self.loaded.batch_limits[-1]

    def check(self, samples: ReferenceSamples) -> None:
        """Raises WrongResult unless every kernel schedule agrees with the reference."""
        precision = self.variant.precision
        run = partial(load_check.run, self.tester, samples.network)
        problem = load_check.disagreement(self.tester, self.loaded.batch_limits, samples, precision)
        if problem and precision == "fp16":
            if samples.suspect_rows(run({name: x[: self.max_batch] for name, x in samples.inputs.items()})).any():
                raise Overflow(problem)
            if (more := samples.enlarged()) is not samples:
                samples = more
                problem = load_check.disagreement(self.tester, self.loaded.batch_limits, samples, precision)
        if problem := problem or samples.judge_extremes(run, precision):
            raise WrongResult(problem)
        self.samples = samples


class _PinnedMemory:
    def __init__(self, backend: Backend, size: int) -> None:
        self.size = size
        self.memory = memoryview(mmap.mmap(-1, size))
        self.release = backend.pin(np.frombuffer(self.memory, np.uint8)).release


class HostQueue:
    """A queue's staging memory, and the lock that is held by whoever uses that or the queue's buffers."""

    def __init__(self, backend: Backend) -> None:
        self.lock = FairLock()
        self.staging = SharedBuffers[_PinnedMemory]()
        self.allocate = partial(_PinnedMemory, backend)


class _BetweenBatches:
    """Runs a test on a queue that is serving."""

    def __init__(self, instance: "ModelInstance", queue: int) -> None:
        self._executor, self._lock = instance.executors[queue], instance.locks[queue]

    def start(self, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> None:
        with self._lock:
            self._executor.start(inputs, outputs)
            self._executor.wait()

    def wait(self) -> None:
        """`start` left nothing running."""


class ModelInstance:
    """Takes over a deployment. Whoever uses a queue's executor or staging holds that queue's lock."""

    def __init__(self, key: int, network: Network, deployment: Deployment, queues: Sequence[HostQueue]) -> None:
        self.key = key
        self.network = network
        self.deployment = deployment
        self.executors = deployment.executors
        self.locks = [queue.lock for queue in queues]
        self.closed = False
        self.usual_seconds: dict[int, float] = {}
        """By rows, about the shortest time that such a batch takes."""
        self.audits = AuditWindow(deployment.samples, self.precision)
        self.regions = regions = Regions(network.inputs, network.outputs)
        self.stagings: list[Staging] = []
        self._testing = threading.Lock()  # keeps the deployment in place
        size = regions.region(regions.widest_header, deployment.max_batch).size
        with contextlib.ExitStack() as stack:
            for queue in queues:
                stack.callback(queue.staging.give_back, taken := queue.staging.take([size], queue.allocate))
                memory = taken[0].memory[:size]
                self.stagings.append(Staging(regions, deployment.max_batch, memory, deployment.samples.maskable))
            self._give_back = stack.pop_all().close

    @property
    def precision(self) -> Precision:
        return self.deployment.variant.precision

    def self_test(self) -> str | None:
        """What any queue now gets wrong of the samples that it passed at load. Batches go on being served."""
        for queue in range(len(self.locks)):
            with self._testing:
                if self.closed:
                    return None
                limits, samples = self.deployment.loaded.batch_limits, self.deployment.samples
                if problem := load_check.disagreement(_BetweenBatches(self, queue), limits, samples, self.precision):
                    return problem
        return None

    def run_every_way(self, position: Arrays) -> list[Arrays]:
        """The outputs for a batch of copies of one position, under each kernel schedule."""
        with self._testing:
            sizes = [] if self.closed else [1 + below for below in (0, *self.deployment.loaded.batch_limits[:-1])]
            batches = [{name: x.repeat(rows, axis=0) for name, x in position.items()} for rows in sizes]
            return [load_check.run(_BetweenBatches(self, 0), self.network, batch) for batch in batches]

    def switch(self, deployment: Deployment) -> None:
        """Serve from a checked deployment. Each queue changes over between two of its batches."""
        with self._testing:
            old, self.executors = self.deployment, list(self.executors)
            for index, lock in enumerate(self.locks):
                with lock:
                    self.executors[index] = deployment.executors[index]
            self.deployment, self.usual_seconds = deployment, {}
            old.close()

    def close(self) -> None:
        """None of its batches may be in flight."""
        with self._testing:
            self.closed = True
            self.deployment.close()
            self._give_back()
