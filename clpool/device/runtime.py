"""One OpenCL device, with a context of its own, on which networks can be loaded."""

import contextlib
import math
from typing import Any

import pyopencl as cl

from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets import contested_target
from clpool.device.compile_workers import Builders
from clpool.device.contest import CachedContest, Job
from clpool.device.enumeration import address_of
from clpool.device.executor import DeviceQueue, Loaded
from clpool.device.executor import OutOfMemory as OutOfMemory
from clpool.device.probe import probe
from clpool.device.programs import Programs, identity
from clpool.device.tuning import database
from clpool.device.variants import KernelVariant, variants
from clpool.errors import DeviceError
from clpool.network.accuracy import Precision
from clpool.network.graph import Array, Graph
from clpool.network.network import Network

_OPENED = "opened"
_LARGE_GPU = 64  # compute units, of which three small batches leave most idle
_SPARE_QUEUES = 5  # NVIDIA's driver runs no more than eight queues side by side
_LAUNCH_SECONDS = 0.5  # Windows resets a display's GPU that has been busy with one piece of work for two seconds


class Pin:
    """Keeps host memory page-locked, so that a GPU copies straight from it and to it."""

    def __init__(self, context: cl.Context, memory: Array | None, in_use: bool) -> None:
        self._undo = contextlib.ExitStack()
        if memory is None:
            return
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        self._undo.callback(buffer.release)
        # A driver may put the locking off until the buffer is mapped. But a mapping may also write an older copy over
        # the memory, as NVIDIA's does, and so undo what another process has just written.
        if not in_use:
            queue = cl.CommandQueue(context)
            flags: Any = cl.map_flags.READ | cl.map_flags.WRITE
            mapped: Any = cl.enqueue_map_buffer(queue, buffer, flags, 0, memory.shape, memory.dtype)[0]
            self._undo.callback(lambda: mapped.base.release(queue).wait())

    def release(self) -> None:
        self._undo.close()


class Runtime:
    def __init__(self, device: cl.Device, caps: DeviceCaps | None = None) -> None:
        self.device = device
        try:
            self.context = cl.Context([device])
            self.programs = Programs(self.context, device)
            self.builders = Builders(self.programs, device)
            if not caps and not self.programs.remembers(_OPENED):
                self.programs.remember(_OPENED)
                self.builders.start_ahead()
            self.caps = caps or probe(self.context, self.programs)
        except cl.Error as error:
            raise DeviceError(f"{device.name} could not be opened: {error}") from None
        self._queues: dict[int, DeviceQueue] = {}
        self._running: set[DeviceQueue] = set()
        self.prefers_fp16 = not self.caps.is_cpu
        self.launch_seconds = math.inf if self.caps.is_cpu else _LAUNCH_SECONDS
        self.default_queues = 2 if self.caps.is_cpu else 3  # one batch fills the gaps and the tail of another
        self.spare_queues = _SPARE_QUEUES if self.caps.compute_units >= _LARGE_GPU and not self.caps.is_cpu else 0

    def queue(self, number: int) -> DeviceQueue:
        return self._queues.get(number) or self._queues.setdefault(number, DeviceQueue(self.context, self._running))

    def default_max_batch(self, graph: Graph) -> int:
        """Enough to keep the device busy, and no more than it gets through in a fraction of a second."""
        wanted = max(64, 4 * self.caps.compute_units) if self.caps.is_cpu else 256
        flops = self.caps.compute_units * 5e10
        return max(min(wanted, int(flops / max(graph.flops, 1))), min(wanted, self.caps.compute_units))

    def variants(self, graph: Graph, precision: Precision, kernels: str, headroom: bool = False) -> list[KernelVariant]:
        return variants(self, graph, precision, kernels, headroom)

    def contest(self, network: Network, precision: Precision, headroom: bool, max_batch: int) -> CachedContest | None:
        if (target := contested_target(self.caps, precision)) is None:
            return None
        variant = self.variants(network._graph, precision, target, headroom)[0]
        job = Job(address_of(self.device), target, headroom, max_batch, self.caps)
        device_key = f"contest: {target}, {self.caps}, {database.kernel_digest()}"
        network_key = f"{device_key}, {database.signature(network._graph)}, {headroom}, {max_batch}"
        return CachedContest(variant, network, job, self.programs, device_key, network_key)

    def load(self, graph: Graph, precision: Precision = "fp32", max_batch: int = 256, kernels: str = "auto") -> Loaded:
        """The best kernels, as tuned, with no check and no fallback."""
        return self.variants(graph, precision, kernels)[0].load(max_batch)

    def tuning_key(self, graph: Graph, precision: Precision, family: str) -> database.Key:
        return database.Key(
            identity(self.device), family, precision, database.kernel_digest(), database.signature(graph)
        )

    def pin(self, memory: Array, *, in_use: bool = False) -> Pin:
        try:
            return Pin(self.context, None if self.caps.is_cpu else memory, in_use)
        except cl.Error as error:
            raise OutOfMemory(f"{self.device.name} could not lock {memory.nbytes >> 20} MB: {error}") from None
