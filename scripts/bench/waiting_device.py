"""A device whose kernels are replaced by a wait, in a real device process. It shows what the host alone allows."""

import time

import numpy as np

import clpool
from clpool.device.backend import NumpyExecutor, NumpyLoaded, NumpyRuntime, NumpyVariant

RATE = 200_000
"""Positions a second, in full batches."""
MAX_BATCH = 256
LAUNCH_SECONDS = 50e-6
INPUT_BYTES, POLICY = 112 * 64, 1858


def chess_sized() -> clpool.Network:
    """It has the tensors of a chess network, and its outputs cost next to nothing: all are its first input value."""
    first = clpool.Builder((112, 8, 8), "planes").reshape(INPUT_BYTES).slice(0, 1)
    return first.mul(np.ones(POLICY)).output("policy").slice(0, 3).output("wdl").build()


def info(index: int) -> clpool.DeviceInfo:
    return clpool.DeviceInfo(index=index, name="a wait", type="gpu", compute_units=100)


def open_device(_: clpool.DeviceInfo) -> tuple[NumpyRuntime, type[Exception]]:
    return _Runtime(), MemoryError


class _Runtime(NumpyRuntime):
    default_queues = 3

    def default_max_batch(self, graph):
        return MAX_BATCH

    def variants(self, graph, precision, kernels, headroom):
        return [] if headroom else [NumpyVariant(precision, lambda rows: _Loaded(clpool.Network(graph, ""), rows))]


class _Loaded(NumpyLoaded):
    free_at = 0.0
    """Its queues take turns, as if on one processor."""

    def executor(self, queue=None):
        return _Executor(self)


class _Executor(NumpyExecutor):
    def __init__(self, loaded):
        self._loaded, self._until = loaded, 0.0

    def start(self, inputs, outputs):
        rows = len(inputs[0])
        seconds = LAUNCH_SECONDS + rows * (1 / RATE - LAUNCH_SECONDS / MAX_BATCH)
        self._until = self._loaded.free_at = max(time.perf_counter(), self._loaded.free_at) + seconds
        for output in outputs:
            if output is not None:
                output[...] = inputs[0].reshape(rows, -1)[:, :1]

    def done(self):
        return time.perf_counter() >= self._until

    def wait(self):
        while not self.done():
            pass
