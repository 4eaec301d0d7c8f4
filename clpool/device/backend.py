"""What a device process needs of a runtime, and the NumPy runtime that serves where OpenCL does not."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from clpool.device.discovery import DeviceInfo
from clpool.network.accuracy import Precision
from clpool.network.graph import Array, Graph
from clpool.network.network import Network


class Executor(Protocol):
    def warm_up(self) -> None: ...
    def start(self, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> None: ...
    def done(self) -> bool: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...


class Loaded(Protocol):
    @property
    def family(self) -> str: ...
    @property
    def batch_limits(self) -> tuple[int, ...]: ...
    def executor(self) -> Executor: ...
    def close(self) -> None: ...


class Pin(Protocol):
    def release(self) -> None: ...


class Backend(Protocol):
    @property
    def prefers_fp16(self) -> bool: ...
    @property
    def default_queues(self) -> int: ...
    def default_max_batch(self, graph: Graph) -> int: ...
    def load(self, graph: Graph, *, precision: Precision, max_batch: int, kernels: Any) -> Loaded: ...
    def pin(self, memory: Array) -> Pin: ...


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

    def default_max_batch(self, graph: Graph) -> int:
        return int(np.clip(2e10 // max(1, graph.flops), 1, 256))  # some tenths of a second at most

    def load(self, graph: Graph, *, precision: Precision, max_batch: int, kernels: Any) -> "NumpyLoaded":
        return NumpyLoaded(Network(graph, "on NumPy"), max_batch)

    def pin(self, memory: Array) -> Pin:
        return memory.data


class NumpyLoaded:
    family = "numpy"

    def __init__(self, network: Network, max_batch: int) -> None:
        self.network = network
        self.batch_limits = (max_batch,)

    def executor(self) -> "NumpyExecutor":
        return NumpyExecutor(self.network)

    def close(self) -> None:
        """It holds nothing but Python objects."""


class NumpyExecutor:
    """Does all of its work in `start`."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def warm_up(self) -> None:
        """Nothing is built on first use."""

    def start(self, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> None:
        results = self._network.reference(dict(zip(self._network.inputs, inputs, strict=True)))
        for output, result in zip(outputs, results.values(), strict=True):
            if output is not None:
                output[...] = result

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        """`start` left nothing running."""

    def close(self) -> None:
        """It holds nothing but Python objects."""
