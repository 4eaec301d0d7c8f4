"""One variant of a network on a device, and its check against the reference."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from clpool.device import load_check
from clpool.device.backend import Executor, Runner, Variant
from clpool.device.samples import Arrays, ReferenceSamples
from clpool.device.sharing import FairLock
from clpool.errors import DeviceError
from clpool.network.network import Network


class WrongResult(DeviceError):
    """Kernels were built and ran, but strayed from the reference."""


class Overflow(WrongResult):
    """They gave NaN, in fp16."""


class Unverifiable(DeviceError):
    """The reference gave nothing to check them against, which holds for all kernels of that precision."""


class Deployment:
    """One variant's weights on the device, and once it is bound, an executor for each queue."""

    samples: ReferenceSamples
    """Those that it passed, once it has been checked."""

    def __init__(self, variant: Variant, max_batch: int, *, partly: bool = False) -> None:
        self.variant = variant
        self.max_batch = max_batch
        self.timings: dict[int, float] = {}
        self.executors: list[Executor] = []
        self._locks: list[FairLock] = []
        self._tester: Executor | None = None
        self._resources = contextlib.ExitStack()
        self.loaded = self._resources.enter_context(contextlib.closing(variant.load(max_batch, partly=partly)))

    def tester(self) -> Executor:
        """An executor with buffers of its own, so that no queue waits for its first launches. `check` closes it."""
        if self._tester is None:
            self._tester = self._resources.enter_context(contextlib.closing(self.loaded.executor()))
            self._tester.warm_up()
        return self._tester

    def bind(self, locks: Sequence[FairLock]) -> None:
        """Make an executor for each of these locks' queues. On a GPU that is serving, each waits for its turn."""
        if not self.loaded.is_warm:
            self.tester()
        self._locks = list(locks)
        with ThreadPoolExecutor(len(locks)) as threads:
            made = [threads.submit(self.loaded.executor, queue) for queue in range(len(locks))]
        for future in made:
            if not future.exception():
                self._resources.callback(future.result().close)
        self.executors = [future.result() for future in made]

    def close(self) -> None:
        self._resources.close()

    @property
    def takes_parts(self) -> bool:
        """Whether its executors take a tensor as a list of arrays, which may be in memory that a client can write."""
        return self.loaded.transfers and self.loaded.rows_at_once == self.loaded.batch_limits[-1]

    def try_out(self, network: Network, inputs: Arrays) -> load_check.Trial:
        """The device's part of a check, which may be done while the reference is still at work."""
        with self._runner() as runner:
            return load_check.Trial(runner, self.loaded.batch_sizes, network, inputs, self.variant.precision)

    def check(self, samples: ReferenceSamples, trial: load_check.Trial | None = None) -> None:
        """Raises WrongResult unless every kernel schedule agrees with the reference."""
        network, precision = samples.network, self.variant.precision
        if trial is None or not load_check.same(trial.inputs, samples.inputs):
            trial = self.try_out(network, samples.inputs)
        problem = load_check.disagreement(trial.results, samples, precision)
        if problem and precision == "fp16":
            if any(samples.suspect_rows(outputs).any() for _, outputs in trial.results):
                raise Overflow(problem)
            if (more := samples.enlarged()) is not samples:
                samples, trial = more, self.try_out(network, more.inputs)
                problem = load_check.disagreement(trial.results, samples, precision)

        def run(position: Arrays) -> Arrays:
            if outputs := trial.extreme(position):
                return outputs
            with self._runner() as runner:
                return load_check.run(runner, network, position)

        if problem := problem or samples.judge_extremes(run, precision):
            raise WrongResult(problem)
        self.samples = samples
        if self._tester:
            self._tester.close()

    @contextlib.contextmanager
    def _runner(self) -> Iterator[Runner]:
        """Kernels that a GPU has run before need no tester. They stop the queues for about one full batch's time.

        Beside busy queues, each of their launches would wait for its turn, and a swap would take twice as long.
        """
        if self._tester or not self.executors:
            yield self.tester()
            return
        with contextlib.ExitStack() as held:
            for lock in self._locks:
                held.enter_context(lock)
            yield self.executors[0]
