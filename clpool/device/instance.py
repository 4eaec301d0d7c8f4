"""One network on a device: its staging memory, and the kernels that serve it, which faster ones may replace."""

import contextlib
import mmap
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from clpool.device import load_check
from clpool.device.audit import AuditWindow
from clpool.device.backend import Backend, Executor, Runner
from clpool.device.deployment import Deployment
from clpool.device.samples import Arrays
from clpool.device.sharing import FairLock, SharedBuffers
from clpool.device.staging import Staging
from clpool.ipc.regions import Regions
from clpool.network.accuracy import Precision
from clpool.network.graph import Array
from clpool.network.network import Network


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

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        """`start` left nothing running."""


class _Router:
    """Serves while better kernels are being built: from those, at the batch sizes that they are ready for."""

    def __init__(self, usual: Executor, better: Mapping[int, Executor], demand: Counter[int]) -> None:
        self._usual, self._better, self._demand = usual, better, demand
        self._running = usual

    def start(self, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> None:
        rows = sum(map(len, inputs[0])) if isinstance(inputs[0], list) else len(inputs[0])
        self._demand[rows] += 1
        self._running = self._better.get(rows, self._usual)
        self._running.start(inputs, outputs)

    def done(self) -> bool:
        return self._running.done()

    def wait(self) -> None:
        self._running.wait()


class ModelInstance:
    """Takes over a deployment. Whoever uses a queue's executor or staging holds that queue's lock."""

    def __init__(self, key: int, network: Network, deployment: Deployment, queues: Sequence[HostQueue]) -> None:
        self.key = key
        self.network = network
        self.deployment = deployment
        self.executors: list[Runner] = list(deployment.executors)
        self.demand = Counter[int]()
        """By rows, the batches that it has served while waiting for better kernels."""
        self.queues = queues
        self.locks = [queue.lock for queue in queues]
        self.closed = False
        self.usual_seconds: dict[int, float] = {}
        """By rows, about the shortest time that such a batch takes."""
        self.audits = AuditWindow(deployment.samples, self.precision)
        self.regions = regions = Regions(network.inputs, network.outputs)
        self.stagings: list[Staging] = []
        self._early: Deployment | None = None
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
                executor, samples = _BetweenBatches(self, queue), self.deployment.samples
                results = load_check.run_schedules(executor, self._batch_sizes(), self.network, samples.inputs)
                if problem := load_check.disagreement(results, samples, self.precision):
                    return problem
        return None

    def run_every_way(self, position: Arrays) -> list[Arrays]:
        """The outputs for a batch of copies of one position, under each kernel schedule."""
        with self._testing:
            sizes = [] if self.closed else [sizes[0] for sizes in self._batch_sizes()]
            batches = [{name: x.repeat(rows, axis=0) for name, x in position.items()} for rows in sizes]
            return [load_check.run(_BetweenBatches(self, 0), self.network, batch) for batch in batches]

    def serve_early(self, early: Deployment | None) -> None:
        """Take over a checked deployment that has only some of its schedules, in place of any earlier one."""
        with self._testing:
            sizes = [rows for sizes in early.loaded.batch_sizes for rows in sizes] if early else []
            routers = [
                _Router(usual, dict.fromkeys(sizes, early.executors[queue]) if early else {}, self.demand)
                for queue, usual in enumerate(self.deployment.executors)
            ]
            self._change_over(routers, early)

    def switch(self, deployment: Deployment) -> None:
        """Serve from a checked deployment alone, which may be the present one."""
        with self._testing:
            self._change_over(deployment.executors, None)
            old, self.deployment = self.deployment, deployment
            if old is not deployment:
                old.close()

    def close(self) -> None:
        """None of its batches may be in flight."""
        with self._testing:
            self.closed = True
            for deployment in filter(None, (self.deployment, self._early)):
                deployment.close()
            self._give_back()

    def _change_over(self, executors: Sequence[Runner], early: Deployment | None) -> None:
        """Each queue changes over between two of its batches."""
        for queue, lock in enumerate(self.locks):
            with lock:
                self.executors[queue] = executors[queue]
        old, self._early, self.usual_seconds = self._early, early, {}
        if old:
            old.close()

    def _batch_sizes(self) -> list[range]:
        """For each schedule that serves, a run of the batch sizes that go to it."""
        early = list(self._early.loaded.batch_sizes) if self._early else []
        others = (
            next((range(rows, rows + 1) for rows in sizes if not any(rows in taken for taken in early)), None)
            for sizes in self.deployment.loaded.batch_sizes
        )
        return [*early, *filter(None, others)] if early else list(self.deployment.loaded.batch_sizes)
