"""Runs a loaded network outside serving, to check it against the reference and to time it."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator

import numpy as np

from clpool.device.backend import Backend, Runner
from clpool.device.samples import Arrays, ReferenceSamples, count, full_board, huge_inputs
from clpool.network.accuracy import Precision
from clpool.network.graph import Array
from clpool.network.network import Network

Results = list[tuple[int, Arrays]]
"""For each schedule, the size of its batches, and its outputs for the positions, which may repeat."""

_TIMING_SECONDS = 0.02  # no larger batch is timed after one that took this long


def run(executor: Runner, network: Network, inputs: Arrays) -> Arrays:
    arrays = [np.ascontiguousarray(inputs[name], spec.dtype) for name, spec in network.inputs.items()]
    outputs = {name: np.empty((len(arrays[0]), *y.shape), y.dtype) for name, y in network.outputs.items()}
    executor.start(arrays, list(outputs.values()))
    executor.wait()
    return outputs


def run_schedules(executor: Runner, batch_sizes: Iterable[range], network: Network, inputs: Arrays) -> Results:
    results, total = [], count(inputs)
    for sizes in batch_sizes:
        rows = min(sizes[-1], max(sizes[0], total))
        runs = [run(executor, network, _repeated(inputs, first, rows)) for first in range(0, total, rows)]
        results.append((rows, {name: np.concatenate([outputs[name] for outputs in runs]) for name in runs[0]}))
    return results


class Trial:
    """A device's outputs for some positions under each schedule, and for the extreme positions made from them."""

    def __init__(
        self, executor: Runner, batch_sizes: Iterable[range], network: Network, inputs: Arrays, precision: Precision
    ) -> None:
        self.inputs = inputs
        self.results = run_schedules(executor, batch_sizes, network, inputs)
        extremes = [full_board(network, inputs), huge_inputs(network, inputs) if precision == "fp16" else {}]
        self._extremes = [(position, run(executor, network, position)) for position in extremes if position]

    def extreme(self, position: Arrays) -> Arrays | None:
        return next((outputs for known, outputs in self._extremes if same(known, position)), None)


def same(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(x, second[name]) for name, x in first.items())


def disagreement(results: Results, samples: ReferenceSamples, precision: Precision) -> str | None:
    """How the device strays from the reference, if it does under any of its kernel schedules."""
    for rows, actual in results:
        if problem := samples.judge(actual, precision):
            return f"{problem}, in a batch of {rows}"
    return None


def time_batches(backend: Backend, executor: Runner, network: Network, max_batch: int) -> dict[int, float]:
    """Seconds for a few batch sizes. Each follows from the time of the last, so none passes the device's time limit."""
    samples, timings, rows = network.sample_inputs(min(max_batch, 4)), dict[int, float](), 1
    while True:
        inputs = [x.astype(network.inputs[name].dtype) for name, x in _repeated(samples, 0, rows).items()]
        outputs = [np.zeros((rows, *spec.shape), spec.dtype) for spec in network.outputs.values()]
        with _pinned(backend, [*inputs, *outputs]) as staged:
            for _ in range(2):
                started = time.perf_counter()
                executor.start(staged[: len(inputs)], staged[len(inputs) :])
                executor.wait()
                timings[rows] = min(timings.get(rows, math.inf), time.perf_counter() - started)
                if timings[rows] >= _TIMING_SECONDS and rows > 1:
                    break
        safe = safe_rows(timings, backend.launch_seconds, max_batch)
        if (
            rows == max_batch
            or safe < min(2 * rows, max_batch)
            or (safe == max_batch and timings[rows] >= _TIMING_SECONDS)
        ):
            return timings
        rows = min(4 * rows, safe)


def safe_rows(timings: dict[int, float], seconds: float, max_batch: int) -> int:
    """The most positions that the device surely finishes in that time, as time grows no faster than the batch."""
    rows = max(timings)
    return max(1, int(min(max_batch, rows * seconds / timings[rows])))


def _repeated(inputs: Arrays, first: int, rows: int) -> Arrays:
    return {name: x.take(range(first, first + rows), axis=0, mode="wrap") for name, x in inputs.items()}


@contextlib.contextmanager
def _pinned(backend: Backend, arrays: list[Array]) -> Iterator[list[Array]]:
    """Copies of the arrays in page-locked memory, from which served batches travel too."""
    starts = np.cumsum([0, *(x.nbytes + -x.nbytes % 256 for x in arrays)])
    memory = np.empty(starts[-1], np.uint8)
    copies = [np.ndarray(x.shape, x.dtype, memory, start) for x, start in zip(arrays, starts, strict=False)]
    for copy, x in zip(copies, arrays, strict=True):
        copy[...] = x
    pin = backend.pin(memory)
    try:
        yield copies
    finally:
        pin.release()
