"""The positions on which a device is checked at load and in a self-test, with the reference's answers."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from clpool.ipc import system
from clpool.network.accuracy import TOLERANCE, Precision, error, masked, worst_error
from clpool.network.arrays import suspect_rows
from clpool.network.graph import FLOAT, Array
from clpool.network.masks import maskable_outputs
from clpool.network.network import Network

Arrays = dict[str, Array]

LONE_MARGIN = 10
"""Times the tolerance, for one position alone. Real inputs round worse than samples, and a false alarm costs dearly,
while a faulty device is out by far more."""

_SAMPLE_FLOPS = 2e9  # what the reference may cost at load, though it always gets _FEWEST_ROWS
_THREAD_FLOPS = 1e9  # a position this costly is worth a thread
_FEWEST_ROWS = 2
_AMPLE_ROWS = 16  # over fewer, the relative error of a value head near zero is mostly luck
_EXTREME = 2.0**20  # well past the largest number in fp16
_MOST_TIPPED = 0.25  # of the elements of an integer output; rounding rightly tips a few indices or comparisons


class ReferenceSamples:
    """Without `rows`, as many as the reference computes in a moment."""

    def __init__(self, network: Network, rows: int | None = None) -> None:
        self.network = network
        self.maskable = maskable_outputs(network._graph)
        self._enlarged: ReferenceSamples | None = None
        rows = rows or int(np.clip(_SAMPLE_FLOPS // max(1, network._graph.flops), _FEWEST_ROWS, _AMPLE_ROWS))
        drawn = self.network.sample_inputs(_AMPLE_ROWS)
        fullness = sum(np.count_nonzero(x.reshape(_AMPLE_ROWS, -1), axis=1) for x in drawn.values())
        picks = np.argsort(fullness, kind="stable")[np.linspace(_AMPLE_ROWS - 1, 0, rows).astype(int)]
        inputs = {name: x[picks] for name, x in drawn.items()}  # from the fullest board to the emptiest
        threads = min(rows, system.usable_cores()) if self.network._graph.flops > _THREAD_FLOPS else 1
        parts = [{name: x[part] for name, x in inputs.items()} for part in np.array_split(np.arange(rows), threads)]
        with ThreadPoolExecutor(threads) as workers:
            results = list(workers.map(self.network.reference, parts))
        expected = {name: np.concatenate([result[name] for result in results]) for name in self.network.outputs}
        sound = ~self.suspect_rows(expected)
        self.usable = bool(sound.any())
        keep = sound if self.usable else slice(1)
        self.inputs = {name: x[keep] for name, x in inputs.items()}
        self.expected = {name: x[keep] for name, x in expected.items()}
        self.rows = int(sound.sum()) or 1
        self._gathered = rows

    def enlarged(self) -> "ReferenceSamples":
        """Enough samples to settle a doubt about fp16, which these may be already."""
        if self._gathered >= _AMPLE_ROWS:
            return self
        self._enlarged = self._enlarged or ReferenceSamples(self.network, _AMPLE_ROWS)
        return self._enlarged

    def suspect_rows(self, outputs: Mapping[str, Array]) -> Array:
        return np.asarray(np.any([suspect_rows(y, name in self.maskable) for name, y in outputs.items()], axis=0))

    def judge(self, actual: Mapping[str, Array], precision: Precision) -> str | None:
        """What is wrong with these results of the samples, which may repeat them, if anything is."""
        if not self.usable:
            return None
        expected = {name: self.expected[name][np.arange(len(x)) % self.rows] for name, x in actual.items()}
        worst, name = worst_error(actual, expected, precision)
        return complaint(name, worst, precision) if worst > TOLERANCE[precision] else None

    def judge_extremes(self, run: Callable[[Arrays], Arrays], precision: Precision) -> str | None:
        """Try positions that may overflow. A NaN is a fair answer, as the pool sees it; a wrong number is not."""
        for kind, inputs in self._extremes(precision).items():
            actual = run(inputs)
            if self.usable and not self.suspect_rows(actual).any():
                expected = self.network.reference(inputs)
                for name, got in actual.items() if not self.suspect_rows(expected).any() else ():
                    found = lone_error(got, expected[name], self.expected[name], precision)
                    if found > LONE_MARGIN * TOLERANCE[precision] and (got.dtype == FLOAT or found > _MOST_TIPPED):
                        return f"{complaint(name, found, precision)}, for {kind}"
        return None

    def _extremes(self, precision: Precision) -> dict[str, Arrays]:
        def changed(change: Callable[[Array], Array]) -> Arrays:
            first = {name: x[:1] for name, x in self.inputs.items()}
            return {name: change(x.astype(FLOAT)) if specs[name].dtype == FLOAT else x for name, x in first.items()}

        specs, extremes = self.network.inputs, {}
        if self.network._sampler is None:  # a format's own samples have its full boards among them
            extremes["a full board"] = changed(np.ones_like)
        if precision == "fp16":
            extremes["huge inputs"] = changed(lambda x: x * np.float32(_EXTREME))
        return extremes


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
