"""What a device process needs of a runtime, and the NumPy runtime that serves where OpenCL does not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from clpool.device.discovery import DeviceInfo
from clpool.device.watcher import Watcher
from clpool.network.accuracy import Precision
from clpool.network.graph import Array, Graph
from clpool.network.indices import MarkingReference
from clpool.network.network import Network


class Runner(Protocol):
    def start(self, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> None: ...
    def done(self) -> bool: ...
    def wait(self) -> None: ...


class Executor(Runner, Protocol):
    def warm_up(self) -> None: ...
    def close(self) -> None: ...


class Loaded(Protocol):
    rows_at_once: int
    """A larger batch goes through the device in parts."""
    queue_bytes: int
    """The buffers that it needs on each queue."""
    transfers: bool
    """Whether its executors copy tensors to the device and back, rather than compute on them where they lie."""

    @property
    def family(self) -> str: ...
    @property
    def batch_limits(self) -> tuple[int, ...]: ...
    @property
    def is_warm(self) -> bool:
        """Whether it is on a GPU that has launched all of its programs before."""

    @property
    def batch_sizes(self) -> Sequence[range]:
        """Those that each schedule is for, leaving out the schedules that are not built yet."""

    def executor(self, queue: int | None = None) -> Executor:
        """On the buffers that all networks share for that queue, or else on buffers of its own."""

    def close(self) -> None: ...


class Variant(Protocol):
    """One way to run a network. `load` builds whatever is not built yet.

    `build_seconds` is a guess. It is 0 once all is built, and infinite where even guessing would take too long.
    """

    @property
    def name(self) -> str: ...
    @property
    def family(self) -> str: ...
    @property
    def precision(self) -> Precision: ...
    @property
    def quick(self) -> bool: ...
    def build_seconds(self, max_batch: int) -> float: ...
    def start_build(self, max_batch: int, *, urgent: bool) -> None:
        """Set other processes to work. Unless it is urgent, that happens only where there are cores to spare."""

    def build(self, max_batch: int, watcher: Watcher | None = None) -> None:
        """With a watcher, it builds in the background and in order of need."""

    def load(self, max_batch: int, *, partly: bool = False) -> Loaded:
        """`partly` builds nothing, and takes the schedules that are ready."""


class Contest(Protocol):
    """Whether `variant` is right, and faster than the kernels that "auto" starts on."""

    @property
    def variant(self) -> Variant: ...

    def won(self) -> bool | None:
        """None until it has been held, by this process or an earlier one."""

    def hold(self) -> bool:
        """Whether it wins, which can take minutes to find out. Raises DeviceError if it fails."""


class Pin(Protocol):
    def release(self) -> None: ...


class Backend(Protocol):
    @property
    def prefers_fp16(self) -> bool: ...
    @property
    def default_queues(self) -> int: ...
    @property
    def spare_queues(self) -> int: ...
    @property
    def launch_seconds(self) -> float: ...
    def default_max_batch(self, graph: Graph) -> int: ...
    def variants(self, graph: Graph, precision: Precision, kernels: str, headroom: bool) -> Sequence[Variant]: ...
    def contest(self, network: Network, precision: Precision, headroom: bool, max_batch: int) -> Contest | None: ...
    def pin(self, memory: Array, *, in_use: bool = False) -> Pin: ...


def open_backend(device: DeviceInfo) -> tuple[Backend, type[Exception]]:
    """The runtime that drives `device`, and the error by which it says that memory ran out."""
    if device._address is None:
        return NumpyRuntime(), MemoryError
    from clpool.device.enumeration import find
    from clpool.device.runtime import OutOfMemory, Runtime  # pyopencl is imported only where it is used

    return Runtime(find(device._address)), OutOfMemory


class NumpyRuntime:
    """Computes the reference itself, always in fp32."""

    prefers_fp16 = False
    default_queues = 1
    spare_queues = 0
    launch_seconds = math.inf

    def default_max_batch(self, graph: Graph) -> int:
        return int(np.clip(2e10 // max(1, graph.flops), 1, 256))  # some tenths of a second at most

    def load(self, graph: Graph, *, precision: Precision, max_batch: int, kernels: Any) -> "NumpyLoaded":
        return NumpyLoaded(Network(graph, "on NumPy"), max_batch)

    def variants(self, graph: Graph, precision: Precision, kernels: str, headroom: bool) -> Sequence[Variant]:
        if headroom:
            return []
        return [NumpyVariant(precision, lambda n: self.load(graph, precision=precision, max_batch=n, kernels=kernels))]

    def contest(self, network: Network, precision: Precision, headroom: bool, max_batch: int) -> Contest | None:
        return None

    def pin(self, memory: Array, *, in_use: bool = False) -> Pin:
        return memory.data


@dataclass(frozen=True)
class NumpyVariant:
    precision: Precision
    loader: Callable[[int], Loaded]
    name: str = "NumPy reference"
    family: str = "numpy"
    quick: bool = True

    def build_seconds(self, max_batch: int) -> float:
        return 0

    def start_build(self, max_batch: int, *, urgent: bool) -> None:
        """There is nothing to build."""

    def build(self, max_batch: int, watcher: Watcher | None = None) -> None:
        """There is nothing to build."""

    def load(self, max_batch: int, *, partly: bool = False) -> Loaded:
        return self.loader(max_batch)


class NumpyLoaded:
    family = "numpy"
    transfers = is_warm = False
    queue_bytes = 0

    def __init__(self, network: Network, max_batch: int) -> None:
        self.network = network
        self.batch_limits = (max_batch,)
        self.batch_sizes = [range(1, max_batch + 1)]
        self.rows_at_once = max_batch

    def executor(self, queue: int | None = None) -> "NumpyExecutor":
        return NumpyExecutor(self.network)

    def close(self) -> None:
        """It holds nothing but Python objects."""


class NumpyExecutor:
    """Does all of its work in `start`."""

    def __init__(self, network: Network) -> None:
        self._names = list(network.inputs)
        self._reference = MarkingReference(network)

    def warm_up(self) -> None:
        """Nothing is built on first use."""

    def start(self, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> None:
        results = self._reference(dict(zip(self._names, inputs, strict=True)))
        for output, result in zip(outputs, results.values(), strict=True):
            if output is not None:
                output[...] = result

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        """`start` left nothing running."""

    def close(self) -> None:
        """It holds nothing but Python objects."""
