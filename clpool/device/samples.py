"""The positions on which a device is checked at load and in a self-test, with the reference's answers."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np

from clpool.device.reference import Arrays as Arrays
from clpool.device.reference import Reference
from clpool.network.accuracy import TOLERANCE, Precision, error, masked, worst_error
from clpool.network.arrays import suspect_rows
from clpool.network.graph import FLOAT, Array
from clpool.network.indices import MarkingReference
from clpool.network.masks import maskable_outputs
from clpool.network.network import Network
from clpool.network.ties import allowing, tie_allowance

LONE_MARGIN = 10
"""Times the tolerance, for one position alone. Real inputs round worse than samples, and a false alarm costs dearly,
while a faulty device is out by far more."""

_SAMPLE_FLOPS = 2e9  # what the reference may cost at load, though it always gets _FEWEST_ROWS
_FEWEST_ROWS = 2
_AMPLE_ROWS = 16  # over fewer, the relative error of a value head near zero is mostly luck
_EXTREME = 2.0**20  # well past the largest number in fp16
_OTHER_RANGES = ((1, 2), (0.1, 0.9), (1e-4, 1e-3), (10, 100), (1e3, 1e4), (-0.9, -0.1), (-100, -10))
_MOST_TIPPED = 0.25  # of the elements of an integer output; rounding rightly tips a few indices or comparisons


def draw_samples(network: Network, rows: int | None = None) -> Arrays:
    """From the fullest board to the emptiest. Without `rows`, as many as the reference computes in a moment."""
    rows = rows or int(np.clip(_SAMPLE_FLOPS // max(1, network._graph.flops), _FEWEST_ROWS, _AMPLE_ROWS))
    drawn = network.sample_inputs(_AMPLE_ROWS)
    fullness = sum(np.count_nonzero(x.reshape(_AMPLE_ROWS, -1), axis=1) for x in drawn.values())
    picks = np.argsort(fullness, kind="stable")[np.linspace(_AMPLE_ROWS - 1, 0, rows).astype(int)]
    return {name: x[picks] for name, x in drawn.items()}


def count(positions: Arrays) -> int:
    return len(next(iter(positions.values())))


class ReferenceSamples:
    """The drawn samples for which the reference is finite, or else others for which it is."""

    def __init__(self, network: Network, inputs: Arrays | None = None, reference: Reference | None = None) -> None:
        self.network = network
        self.audit_reference = MarkingReference(network)
        self._reference = reference or self.audit_reference
        self.maskable = maskable_outputs(network._graph)
        self._enlarged: ReferenceSamples | None = None
        inputs = inputs or draw_samples(network)
        self._gathered = count(inputs)
        expected, sound = self._answer(inputs)
        others = _other_inputs(inputs)
        while not sound.any() and (other := next(others, None)):
            inputs, (expected, sound) = other, self._answer(other)
        self.usable = bool(sound.any())
        keep = sound if self.usable else slice(1)
        self.inputs = {name: x[keep] for name, x in inputs.items()}
        self.expected = {name: x[keep] for name, x in expected.items()}
        self.rows = int(sound.sum()) or 1

    def _answer(self, inputs: Arrays) -> tuple[Arrays, Array]:
        """The reference, and which rows of it are sound. A full board shares its call."""
        network, rows = self.network, count(inputs)
        extra = full_board(network, inputs)
        given = {name: np.concatenate([x, extra[name]]) for name, x in inputs.items()} if extra else inputs
        answers = self._reference(given)
        expected = {name: y[:rows] for name, y in answers.items()}
        self._full = (extra, {name: y[rows:] for name, y in answers.items()}) if extra else None
        return expected, ~self.suspect_rows(expected)

    def enlarged(self) -> "ReferenceSamples":
        """Enough samples to settle a doubt about fp16, which these may be already."""
        if self._gathered >= _AMPLE_ROWS:
            return self
        if self._enlarged is None:
            self._enlarged = ReferenceSamples(self.network, draw_samples(self.network, _AMPLE_ROWS), self._reference)
        return self._enlarged

    def suspect_rows(self, outputs: Mapping[str, Array]) -> Array:
        return np.asarray(np.any([suspect_rows(y, name in self.maskable) for name, y in outputs.items()], axis=0))

    def allowing_ties(self, inputs: Arrays, actual: Arrays, expected: Arrays, precision: Precision) -> Arrays:
        """The reference's answers for other positions, as near to `actual` as a tie in a rounding can bring them."""
        if worst_error(actual, expected, precision)[0] <= TOLERANCE[precision]:
            return expected
        own = tie_allowance(self.network, inputs, expected)
        return allowing({name: max(own[name], self._tie_allowance[name]) for name in own}, actual, expected)

    @cached_property
    def _tie_allowance(self) -> dict[str, float]:
        return tie_allowance(self.network, self.inputs, self.expected)

    def judge(self, actual: Mapping[str, Array], precision: Precision) -> str | None:
        """What is wrong with these results of the samples, which may repeat them, if anything is."""
        if not self.usable:
            return None
        expected = {name: self.expected[name][np.arange(len(x)) % self.rows] for name, x in actual.items()}
        worst, name = worst_error(actual, expected, precision)
        if worst > TOLERANCE[precision]:
            worst, name = worst_error(actual, allowing(self._tie_allowance, actual, expected), precision)
        return complaint(name, worst, precision) if worst > TOLERANCE[precision] else None

    def judge_extremes(self, run: Callable[[Arrays], Arrays], precision: Precision) -> str | None:
        """Try positions that may overflow. A NaN is a fair answer, as the pool sees it; a wrong number is not."""
        cases: dict[str, tuple[Arrays, Arrays | None]] = {"a full board": self._full} if self._full else {}
        if precision == "fp16":
            cases["huge inputs"] = huge_inputs(self.network, self.inputs), None
        for kind, (inputs, expected) in cases.items() if self.usable else ():
            if self.suspect_rows(actual := run(inputs)).any():
                continue
            if self.suspect_rows(expected := expected or self._reference(inputs)).any():
                continue
            expected = self.allowing_ties(inputs, actual, expected, precision)
            for name, got in actual.items():
                found = lone_error(got, expected[name], self.expected[name], precision)
                if found > (LONE_MARGIN * TOLERANCE[precision] if got.dtype == FLOAT else _MOST_TIPPED):
                    return f"{complaint(name, found, precision)}, for {kind}"
        return None


def _other_inputs(inputs: Arrays) -> Iterator[Arrays]:
    """For a network that cannot take zeros and ones, as where it has a logarithm, a divisor or a table of one row."""
    rng = np.random.default_rng(0)
    floats = [name for name, x in inputs.items() if x.dtype == FLOAT]
    for low, high in _OTHER_RANGES if floats else _OTHER_RANGES[:1]:
        drawn = {name: rng.uniform(low, high, inputs[name].shape).astype(FLOAT) for name in floats}
        for shift, factor in ((1, 1), (1, 0), (0, 0)) if len(floats) < len(inputs) else ((0, 0),):
            yield {name: (shift + factor * x).astype(x.dtype) for name, x in inputs.items()} | drawn


def full_board(network: Network, inputs: Arrays) -> Arrays:
    """Empty for an engine's format, whose samples have its full boards."""
    return {} if network._sampler else _changed(network, inputs, np.ones_like)


def huge_inputs(network: Network, inputs: Arrays) -> Arrays:
    return _changed(network, inputs, lambda x: x * np.float32(_EXTREME))


def _changed(network: Network, inputs: Arrays, change: Callable[[Array], Array]) -> Arrays:
    """The first position, with its float inputs changed."""
    specs = network.inputs
    return {name: change(x[:1].astype(FLOAT)) if specs[name].dtype == FLOAT else x[:1] for name, x in inputs.items()}


def lone_error(got: Array, expected: Array, others: Array, precision: Precision) -> float:
    """One position's error. In fp16 its scale is the output's usual size in `others`, where its own is smaller.

    For integers and bools, it is the share of the elements that differ, not counting one.
    """
    if got.dtype != FLOAT:
        return max(0, int(np.count_nonzero(got != expected)) - 1) / got.size
    found = error(got, expected, precision)
    if precision == "fp32" or not np.isfinite(found):
        return found
    own, usual = (np.linalg.norm(y[~masked(y)].astype(np.float64)) / np.sqrt(len(y)) for y in (expected, others))
    return float(found * max(own, 1e-30) / usual) if own < usual else found


def complaint(name: str, found: float, precision: Precision) -> str:
    return f"output {name!r} is {found:.2g} from the reference, where {precision} allows {TOLERANCE[precision]:g}"
