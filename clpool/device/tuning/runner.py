"""The parent's handle on a child process that times one network on one device, for the tuner and the profiler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from clpool.device.discovery import DeviceInfo
from clpool.device.drivers import start_driver_process
from clpool.device.tuning.database import Key
from clpool.errors import DeviceError, Error
from clpool.ipc.subprocess import Child, pack
from clpool.network.accuracy import Precision
from clpool.network.network import Network

_START_SECONDS = 1200  # longer than a contest can take


@dataclass(frozen=True)
class Job:
    device: DeviceInfo
    precision: Precision | Literal["auto"]
    kernels: str
    max_batch: int | None


@dataclass(frozen=True)
class Opened:
    key: Key
    limits: list[int]
    queues: int
    """How many of the largest batches share the device when it is busy."""


@dataclass(frozen=True)
class Comparison:
    """Seconds for a batch under two tunings, measured turn about."""

    old: float
    new: float


@dataclass(frozen=True)
class LaunchTime:
    """`count` launches of one kernel. The other figures are their totals for the batch."""

    label: str
    count: int
    seconds: float
    flops: int
    """As the direct method would count them."""
    executed_flops: int
    bytes: int


@dataclass(frozen=True)
class Limits:
    """The most that the device was seen to do in a second."""

    flops: float
    bytes: float


class BenchmarkRunner:
    """Each question is a method of `Benchmarks`. After a crash or a hang, the next one gets a new process."""

    def __init__(self, network: Network, job: Job, entry: str = "clpool.device.tuning.benchmarks:main") -> None:
        if job.device.type == "numpy":
            raise DeviceError("NumPy has no kernels to tune or profile; this needs an OpenCL device")
        self._job, self._entry = job, entry
        self._network = pack(network)
        self._child: Child | None = None

    def __enter__(self) -> Self:
        try:
            self.opened: Opened = self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._network.close()

    def choices(self, limit: int, tuning: Mapping[str, str]) -> Mapping[str, tuple[str, ...]]:
        """Plan.choices for that schedule."""
        return dict(self._ask(_START_SECONDS, "choices", limit, tuning))

    def compare(
        self, limit: int, old: Mapping[str, str], new: Mapping[str, str], timeout: float, queues: int = 1
    ) -> Comparison:
        """Raises DeviceError if the new tuning does not build, gives wrong results, crashes or hangs."""
        return Comparison(*self._ask(timeout, "compare", limit, old, new, queues))

    def profile(self, rows: int) -> list[LaunchTime]:
        return list(self._ask(_START_SECONDS, "profile", rows))

    def sources(self, rows: int) -> list[str]:
        """The kernels that `profile` times, in its order. Nothing is built."""
        return list(self._ask(_START_SECONDS, "sources", rows))

    def limits(self) -> Limits:
        return Limits(*self._ask(_START_SECONDS, "limits"))

    def _start(self) -> Any:
        self._child = start_driver_process(self._entry)
        self._child.send(self._job, [self._network.fileno()])
        return self._answer(_START_SECONDS)

    def _stop(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def _ask(self, timeout: float, *question: object) -> Any:
        if self._child is None:
            self._start()
        assert self._child is not None
        self._child.send(question)
        return self._answer(timeout)

    def _answer(self, timeout: float) -> Any:
        assert self._child is not None
        try:
            answer = self._child.receive(timeout)
            if isinstance(answer, Error):
                raise answer
        except Error:
            self._stop()  # a driver's context is not to be trusted after any failure
            raise
        return answer
