"""Compares served positions with the NumPy reference, now and then."""

import queue
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from clpool.device.messages import Mismatch
from clpool.device.samples import LONE_MARGIN, Arrays, ReferenceSamples, complaint, lone_error
from clpool.errors import NetworkError
from clpool.network.accuracy import TOLERANCE, Precision, error
from clpool.network.arrays import suspect_rows
from clpool.network.graph import FLOAT, Array
from clpool.network.indices import MarkingReference
from clpool.network.network import Network

_AUDIT_WINDOW = 64
_AUDIT_SHARE = 0.01  # of the time, at most, goes on audits
# Rounding rightly tips an index or a comparison now and then: so many elements are excused, and this share besides.
_FREE_TIPS = 2
_TIPPED_SHARE: Mapping[Precision, float] = {"fp32": 0.01, "fp16": 0.1}


def finite_reference(network: Network, samples: Mapping[str, Array]) -> dict[str, Array]:
    """The reference for random positions, where a command has to blame any difference on the device.

    Positions for which it is marked or NaN, as a softmax is over no legal move, are overwritten in `samples` with sound
    ones.
    """
    expected = MarkingReference(network)(samples)
    by_output = {name: suspect_rows(y, maskable=True) for name, y in expected.items()}
    bad = np.any(list(by_output.values()), axis=0)
    if bad.all():
        name = next(name for name, rows in by_output.items() if rows.any())
        raise NetworkError(
            f"{network.description}: for random positions, the reference's own output {name!r} is not finite,"
            " so there is nothing to compare a device with"
        )
    for array in (*samples.values(), *expected.values()) if bad.any() else ():
        array[bad] = array[np.resize(np.flatnonzero(~bad), np.count_nonzero(bad))]
    return expected


class AuditWindow:
    """The latest audited positions of one network, which together show a drift that is too small to see in one."""

    def __init__(self, samples: ReferenceSamples, precision: Precision) -> None:
        self._samples = samples
        self._precision = precision
        self._seen = {name: deque[tuple[Array, Array]](maxlen=_AUDIT_WINDOW) for name in samples.expected}

    def audit(self, inputs: Arrays, actual: Arrays) -> str | None:
        """What is wrong with the results of one served position, if anything is."""
        reference = self._samples.audit_reference(inputs)
        if self._samples.suspect_rows(reference).any():
            return None
        reference = self._samples.allowing_ties(inputs, actual, reference, self._precision)
        for name, got in actual.items():
            if problem := self._judge(name, got, reference[name]):
                self._seen[name].clear()
                return problem
        return None

    def _judge(self, name: str, got: Array, expected: Array) -> str | None:
        precision, seen = self._precision, self._seen[name]
        if got.dtype == FLOAT and precision == "fp32":
            found = error(got, expected, precision)
        else:
            seen.append((got, expected))
            gots, expecteds = (np.concatenate(side) for side in zip(*seen, strict=True))
            if got.dtype != FLOAT:
                tipped = np.count_nonzero(gots != expecteds)
                wrong = tipped > _FREE_TIPS + _TIPPED_SHARE[precision] * gots.size
                return (
                    f"output {name!r} differs from the reference in {tipped} of {gots.size} values" if wrong else None
                )
            if len(seen) == _AUDIT_WINDOW and (found := error(gots, expecteds, precision)) > TOLERANCE[precision]:
                return complaint(name, found, precision)
            known = np.concatenate([self._samples.expected[name], expecteds]) if self._samples.usable else expecteds
            found = lone_error(got, expected, known, precision)
        return complaint(name, found, precision) if found > LONE_MARGIN * TOLERANCE[precision] else None


class Audited(Protocol):
    @property
    def audits(self) -> AuditWindow: ...
    def self_test(self) -> str | None: ...


class Auditor:
    """Takes a served position now and then, and checks it on a thread of its own."""

    def __init__(self, interval: float, instances: Mapping[int, Audited], report: Callable[[Mismatch], None]) -> None:
        self.due = time.perf_counter() + interval
        """Queue threads offer a position once this time has passed."""
        self._interval = interval
        self._instances = instances
        self._report = report
        self._offers: queue.SimpleQueue[tuple[int, Arrays, Arrays]] = queue.SimpleQueue()

    def offer(self, key: int, inputs: Arrays, outputs: Arrays) -> None:
        self.due = float("inf")
        self._offers.put((key, inputs, outputs))

    def run(self) -> None:
        while True:
            self._check(*self._offers.get())

    def _check(self, key: int, inputs: Arrays, outputs: Arrays) -> None:
        started = time.perf_counter()
        if (instance := self._instances.get(key)) and (problem := instance.audits.audit(inputs, outputs)):
            self._report(Mismatch(key, problem, device_fault=instance.self_test() is not None))
        now = time.perf_counter()
        self.due = now + max(self._interval, (now - started) / _AUDIT_SHARE)
