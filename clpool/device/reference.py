"""Computes the NumPy reference of a costly network in other processes, which share the positions.

A load waits for the reference, and plans the network meanwhile. In one process the two would take turns at the GIL
thousands of times, with each other and with the queues that are serving.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from clpool.errors import DeviceError
from clpool.ipc import system
from clpool.ipc.subprocess import Child, ControlChannel, unpack
from clpool.network.graph import Array
from clpool.network.indices import MarkingReference
from clpool.network.network import Network

Arrays = dict[str, Array]
Reference = Callable[[Arrays], Arrays]

_COSTLY_FLOPS = 1e9  # for one position
_PROCESSES = 3  # one for each of a costly network's samples
_FEWEST_CORES = 8
_MOST_BLAS_THREADS = 4
_SECONDS = 300.0


class ReferenceProcesses:
    """They start on first use, and stay for the next swap. Any thread may use them."""

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._thread = ThreadPoolExecutor(1)  # a child process ends with the thread that started it

    def reference(self, network: Network, packed: int) -> Reference:
        """The fastest form of `MarkingReference`. `packed` is the network's file, which the caller may close."""
        if network._graph.flops < _COSTLY_FLOPS:
            return MarkingReference(network)
        if system.usable_cores() < _FEWEST_CORES:
            return lambda inputs: _in_threads(network, inputs)
        file = os.dup(packed)

        def compute(inputs: Arrays) -> Arrays:
            try:
                return self._thread.submit(self._compute, file, inputs).result()
            except (DeviceError, OSError):  # there may be no room for more processes, or one was killed
                return _in_threads(network, inputs)

        weakref.finalize(compute, os.close, file)
        return compute

    def close(self) -> None:
        while self._children:
            self._children.pop().close()

    def _compute(self, file: int, inputs: Arrays) -> Arrays:
        parts = _split(inputs, _PROCESSES)
        threads = min(_MOST_BLAS_THREADS, system.usable_cores() // (_PROCESSES + 1))
        try:
            while len(self._children) < len(parts):
                self._children.append(Child(f"{__name__}:main", {"OPENBLAS_NUM_THREADS": str(threads)}))
            for child, part in zip(self._children, parts, strict=False):
                child.send(part, [file])
            return _joined([child.receive(_SECONDS) for child in self._children[: len(parts)]])
        except BaseException:
            self.close()  # or the others' answers would be taken for those to the next question
            raise


def main(channel: ControlChannel) -> None:
    """A reference process. It answers positions, which come with a packed network, and then lets that go."""
    while True:
        inputs, (file,) = channel.receive_with_files()
        channel.send(MarkingReference(unpack(file))(inputs))
        os.close(file)


def _in_threads(network: Network, inputs: Arrays) -> Arrays:
    parts = _split(inputs, system.usable_cores())
    with ThreadPoolExecutor(len(parts)) as threads:
        return _joined(list(threads.map(MarkingReference(network), parts)))


def _split(inputs: Arrays, most: int) -> list[Arrays]:
    rows = len(next(iter(inputs.values())))
    return [{name: x[part] for name, x in inputs.items()} for part in np.array_split(np.arange(rows), min(rows, most))]


def _joined(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
