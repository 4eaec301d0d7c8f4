"""Compares served positions with the NumPy reference, now and then."""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from clpool.device.messages import Cause, Mismatch
from clpool.device.samples import LONE_MARGIN, Arrays, ReferenceSamples, complaint, lone_error
from clpool.errors import NetworkError
from clpool.network.accuracy import TOLERANCE, Precision, error
from clpool.network.arrays import suspect_rows
from clpool.network.conditioning import conditioning
from clpool.network.graph import FLOAT, Array
from clpool.network.indices import MarkingReference
from clpool.network.network import Network

_AUDIT_WINDOW = 64
_AUDIT_SHARE = 0.01  # of the time, at most, goes on audits
# Rounding rightly tips an index or a comparison now and then: so many elements are excused, and this share besides.
_FREE_TIPS = 2
_TIPPED_SHARE: Mapping[Precision, float] = {"fp32": 0.01, "fp16": 0.1}
_NOISE_MARGIN = 10  # rounding explains an error of up to so many times what noise does to the reference
_UNSTABLE = 0.01  # and any error, if noise moves the reference by this much


class Finding(NamedTuple):
    output: str
    problem: str
    expected: Array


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

    def audit(self, inputs: Arrays, actual: Arrays) -> Finding | None:
        """What is wrong with the results of one served position, if anything is."""
        reference = self._samples.audit_reference(inputs)
        if self._samples.suspect_rows(reference).any():
            return None
        reference = self._samples.allowing_ties(inputs, actual, reference, self._precision)
        for name, got in actual.items():
            if problem := self._judge(name, got, reference[name]):
                self._seen[name].clear()
                return Finding(name, problem, reference[name])
        return None

    def cause(self, inputs: Arrays, actual: Arrays, finding: Finding, again: Callable[[], Iterable[Arrays]]) -> Cause:
        """Of a finding on a device that passes its self-test. `again` has the device compute the position anew."""
        if self._precision == "fp16":
            return "precision"
        network, name = self._samples.network, finding.output
        spread, extreme = conditioning(network, inputs)
        if spread[name] >= min(_UNSTABLE, error(actual[name], finding.expected, "fp32") / _NOISE_MARGIN):
            return "precision" if any(x.op and x.op.widens for x in network._graph.tensors) else "rounding"
        if extreme:
            return "precision"
        allowed = TOLERANCE["fp32"] if actual[name].dtype == FLOAT else 0
        return "kernels" if any(error(y[name], finding.expected, "fp32") > allowed for y in again()) else "device"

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
    def run_every_way(self, position: Arrays) -> list[Arrays]: ...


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
        if (instance := self._instances.get(key)) and (finding := instance.audits.audit(inputs, outputs)):
            again = partial(instance.run_every_way, inputs)
            cause = "device" if instance.self_test() else instance.audits.cause(inputs, outputs, finding, again)
            self._report(Mismatch(key, finding.problem, cause))
        now = time.perf_counter()
        self.due = now + max(self._interval, (now - started) / _AUDIT_SHARE)
