"""Compares a device with the NumPy reference: on sample inputs at load, and on served positions afterwards."""

import queue
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from clpool.device.messages import Mismatch
from clpool.errors import NetworkError
from clpool.ipc import system
from clpool.network.accuracy import TOLERANCE, Precision, error, worst_error
from clpool.network.arrays import all_finite
from clpool.network.graph import FLOAT, Array
from clpool.network.network import Network

_SAMPLE_FLOPS = 2e9  # what the reference may cost at load, though it always gets _FEWEST_ROWS
_THREAD_FLOPS = 1e9  # a position this costly is worth a thread
_FEWEST_ROWS = 2
_AMPLE_ROWS = 16  # over fewer, the relative error of a value head near zero is mostly luck
_AUDIT_WINDOW = 64
_AUDIT_SHARE = 0.01  # of the time, at most, goes on audits
# Real inputs round worse than samples, and a false alarm costs dearly, while a faulty device is out by far more.
_AUDIT_MARGIN = 10


def finite_reference(network: Network, samples: Mapping[str, Array]) -> dict[str, Array]:
    """The reference for random positions, where a command has to blame any difference on the device."""
    expected = network.reference(samples)
    for name, array in expected.items():
        if not all_finite(array):
            raise NetworkError(
                f"{network.description}: for random positions, the reference's own output {name!r} is not finite,"
                " so there is nothing to compare a device with"
            )
    return expected


class ReferenceSamples:
    """Sample inputs of a network with their reference outputs, and the latest audited positions."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._audited: dict[str, deque[tuple[Array, Array]]] = {
            name: deque(maxlen=_AUDIT_WINDOW) for name in network.outputs
        }
        self._gather(int(np.clip(_SAMPLE_FLOPS // max(1, network._graph.flops), _FEWEST_ROWS, _AMPLE_ROWS)))

    def _gather(self, rows: int) -> None:
        inputs = self.network.sample_inputs(rows)
        threads = min(rows, system.usable_cores()) if self.network._graph.flops > _THREAD_FLOPS else 1
        parts = [{name: x[part] for name, x in inputs.items()} for part in np.array_split(np.arange(rows), threads)]
        with ThreadPoolExecutor(threads) as workers:
            results = list(workers.map(self.network.reference, parts))
        expected = {name: np.concatenate([result[name] for result in results]) for name in self.network.outputs}
        finite = np.all([np.isfinite(x).reshape(rows, -1).all(1) for x in expected.values()], axis=0)
        self.usable = bool(finite.any())
        keep = finite if self.usable else slice(1)
        self.inputs = {name: x[keep] for name, x in inputs.items()}
        self._expected = {name: x[keep] for name, x in expected.items()}
        self.rows = int(finite.sum()) or 1
        self._gathered = rows

    def enlarge(self) -> bool:
        """Take enough samples to settle a doubt about fp16, unless there are enough already."""
        if self._gathered >= _AMPLE_ROWS:
            return False
        self._gather(_AMPLE_ROWS)
        return True

    def judge(self, actual: Mapping[str, Array], precision: Precision) -> str | None:
        """What is wrong with these results of the samples, which may repeat them, if anything is."""
        if not self.usable:
            return None
        expected = {name: self._expected[name][np.arange(len(x)) % self.rows] for name, x in actual.items()}
        worst, name = worst_error(actual, expected, precision)
        return _complaint(name, worst, precision) if worst > TOLERANCE[precision] else None

    def audit(self, inputs: dict[str, Array], actual: dict[str, Array], precision: Precision) -> str | None:
        """What is wrong with the results of one served position, if anything is."""
        reference = self.network.reference(inputs)
        for name, got in actual.items():
            expected = reference[name]
            if got.dtype != FLOAT or not np.isfinite(expected).all():
                continue  # rounding may rightly tip an index or a comparison
            limit = _AUDIT_MARGIN * TOLERANCE[precision]
            if precision == "fp32":
                found = error(got, expected, precision)
            else:
                seen = self._audited[name]
                seen.append((got, expected))
                gots, expecteds = (np.concatenate(side) for side in zip(*seen, strict=True))
                if len(seen) == _AUDIT_WINDOW and (found := error(gots, expecteds, precision)) > TOLERANCE[precision]:
                    return _complaint(name, found, precision)
                # A lone position is measured against the output's usual size, where its own is smaller.
                known = np.concatenate([self._expected[name], expecteds]) if self.usable else expecteds
                scale = max(np.linalg.norm(expected), np.linalg.norm(known) / np.sqrt(len(known)), 1e-30)
                found = float(np.linalg.norm(got - expected) / scale)
            if found > limit:
                return _complaint(name, found, precision)
        return None


def _complaint(name: str, found: float, precision: Precision) -> str:
    return f"output {name!r} is {found:.2g} from the reference, where {precision} allows {TOLERANCE[precision]:g}"


class Auditor:
    """Takes a served position now and then, and checks it on a thread of its own."""

    def __init__(self, interval: float, report: Callable[[Mismatch], None]) -> None:
        self.samples: dict[int, ReferenceSamples] = {}
        self.due = time.perf_counter() + interval
        """Queue threads offer a position once this time has passed."""
        self._interval = interval
        self._report = report
        self._offers: queue.SimpleQueue[tuple[int, Precision, dict[str, Array], dict[str, Array]]] = queue.SimpleQueue()

    def offer(self, key: int, precision: Precision, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        self.due = float("inf")
        self._offers.put((key, precision, inputs, outputs))

    def run(self) -> None:
        while True:
            self._check(*self._offers.get())

    def _check(self, key: int, precision: Precision, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        started = time.perf_counter()
        if (samples := self.samples.get(key)) and (problem := samples.audit(inputs, outputs, precision)):
            self._report(Mismatch(key, problem))
        now = time.perf_counter()
        self.due = now + max(self._interval, (now - started) / _AUDIT_SHARE)
