"""Builds programs in several processes at once: a driver's compiler takes a lock, which processes do not share."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyopencl as cl

from clpool.device import enumeration
from clpool.device.discovery import STEP_SECONDS, Address
from clpool.device.drivers import start_driver_process
from clpool.device.programs import Programs
from clpool.errors import DeviceError
from clpool.ipc import system
from clpool.ipc.subprocess import Child, ControlChannel

_MOST_PROCESSES = 15
_MOST_CPU_PROCESSES = 3  # each holds a copy of LLVM's working memory, and a CPU's programs build in seconds
_AMPLE_PROCESSES = 8
_MEMORY_PER_PROCESS = 3 << 30  # of a GPU's, since each process's context takes some hundreds of MB of it
_OPENING_TOGETHER = 3  # NVIDIA's driver makes one context at a time, and would have them all ready only at the end
_BUILD_SECONDS = 900.0
_START_SECONDS = 1.0
_IDLE_SECONDS = 3.0  # a process outlasts the planning of the next kernels
# Build time follows the length of the source. Long programs, of many layers, take about twice as long for each byte.
_SECONDS_PER_BYTE = 30e-6
_LONG_BYTES = 32 << 10


@dataclass(eq=False)
class Build:
    """Programs that are wanted together. The first failure ends the work on them."""

    missing: set[str]
    urgent: bool
    need: Callable[[str], float]
    """Of two sources, the one that is needed more is started first."""
    failure: Exception | None = None


class Builders:
    """Any thread may use them. Processes start when there is work for them, and end when there is none."""

    def __init__(self, programs: Programs, device: cl.Device) -> None:
        self._programs = programs
        self._address = enumeration.address_of(device)
        on_cpu = device.type & cl.device_type.CPU
        room = _MOST_CPU_PROCESSES if on_cpu else device.global_mem_size // _MEMORY_PER_PROCESS
        self._most = min(_MOST_PROCESSES, system.usable_cores() - 1, room)
        self._idle_seconds = 0 if on_cpu else _IDLE_SECONDS  # a CPU needs their memory for the weights
        self.ample = self._most >= _AMPLE_PROCESSES
        """Whether there are so many that the order of the work hardly matters."""
        self._changed = threading.Condition()
        self._opening = threading.Semaphore(_OPENING_TOGETHER)
        self._builds: list[Build] = []
        self._started: set[str] = set()
        self._processes = 0
        self._expected = 0

    def seconds(self, sources: Iterable[str]) -> float:
        """A rough guess at how long they would take to build. Those that need no compiling are made ready."""
        costs = list(map(_cost, self._restore(sources)))
        return max([*costs, sum(costs) / (1 + self._most)])

    def start_ahead(self) -> None:
        """For a device with nothing built yet: where cores are idle, some processes start before the first load."""
        with self._changed:
            self._start(2 * _OPENING_TOGETHER if self.ample else 0)

    @contextlib.contextmanager
    def expecting_work(self) -> Iterator[None]:
        """Goes round the planning of programs that are most likely not built, so that processes start meanwhile."""
        with self._changed:
            self._expected += 1
            self._start(self._most)
        try:
            yield
        finally:
            with self._changed:
                self._expected -= 1

    def submit(self, sources: Iterable[str], *, urgent: bool, need: Callable[[str], float] = lambda _: 0) -> Build:
        """An urgent build goes ahead of the others, and whoever waits for it compiles too."""
        build = Build(self._restore(sources), urgent, need)
        with self._changed:
            build.missing = {source for source in build.missing if not self._programs.is_ready(source)}
            if build.missing:
                self._builds.append(build)
                wanted = set().union(*(build.missing for build in self._builds))
                worthwhile = int(sum(map(_cost, wanted)) / (2 * _START_SECONDS))
                self._start(
                    min(self._most, len(wanted) - 1, worthwhile) if urgent else min(self._most or 1, len(wanted))
                )
                self._changed.notify_all()
        return build

    def wait(self, build: Build, progress: Callable[[], object] = lambda: None) -> None:
        """Return once its programs are ready. `progress` is called whenever more of them are, but not all.

        Unless it is urgent or no other process can start, this process's compiler is left free for loads.
        """
        reported = 0
        while True:
            with self._changed:
                if build.failure:
                    raise build.failure
                if not (left := len(build.missing)):
                    return
                source = self._take([build]) if left == reported and (build.urgent or not self._processes) else None
                if left == reported and source is None:
                    self._changed.wait()
                    continue
            if source is None:
                reported = left
                progress()
            else:
                with self._building(source):
                    self._programs.obtain(source)

    def _restore(self, sources: Iterable[str]) -> set[str]:
        """Take programs from the cache folder, and return those that are left to build.

        A driver that has to compile them again does so in the builders, side by side, and this process then finds the
        results in the driver's own cache. The shortest come first, since they show that soonest.
        """
        sources = sorted(set(sources), key=len)
        for source in sources:
            if not self._programs.driver_cache_missed:
                self._programs.restore(source)
        return {source for source in sources if not self._programs.is_ready(source)}

    def _start(self, processes: int) -> None:
        while self._processes < processes:
            threading.Thread(target=self._help, daemon=True).start()
            self._processes += 1

    def _help(self) -> None:
        """A process takes no program until it has opened the device, so one that cannot start holds nothing up."""
        with contextlib.suppress(Exception):  # whoever waits then builds without it
            while True:
                with start_driver_process(f"{__name__}:main") as child:
                    child.receive(STEP_SECONDS)
                    with self._opening:
                        child.send(self._address)
                        child.receive(STEP_SECONDS)
                    failures: list[Exception] = []
                    while not failures:  # after one, the process may be dead or still at work
                        if (source := self._next()) is None:
                            return
                        with self._building(source) as failures:
                            self._programs.adopt(source, _ask(child, source))
        with self._changed:
            self._processes -= 1
            self._changed.notify_all()

    def _next(self) -> str | None:
        """None if the caller's process is to end. It is then counted out."""
        with self._changed:
            idle = False
            while (source := self._take(self._builds)) is None and not idle:
                idle = (
                    not self._changed.wait(_IDLE_SECONDS if self._expected else self._idle_seconds)
                    and not self._expected
                )
            if source is None:
                self._processes -= 1
            return source

    def _take(self, builds: Iterable[Build]) -> str | None:
        """Among equals the longest source comes first, since it is likely to end last."""
        waiting = [(build, source) for build in builds for source in build.missing - self._started]
        if not waiting:
            return None
        _, source = max(waiting, key=lambda pair: (pair[0].urgent, pair[0].need(pair[1]), len(pair[1])))
        self._started.add(source)
        return source

    @contextlib.contextmanager
    def _building(self, source: str) -> Iterator[list[Exception]]:
        """Goes round the work on a source that was taken, and collects its failure."""
        failures: list[Exception] = []
        try:
            yield failures
        except Exception as error:
            failures.append(error)
        with self._changed:
            self._started.remove(source)
            for build in self._builds:
                if source in build.missing and failures:
                    build.failure = failures[0]
                build.missing.discard(source)
            self._builds = [build for build in self._builds if build.missing and not build.failure]
            self._changed.notify_all()


def _cost(source: str) -> float:
    return len(source) * _SECONDS_PER_BYTE * (2 if len(source) > _LONG_BYTES else 1)


def _ask(child: Child, source: str) -> bytes:
    try:
        child.send(source)
        reply: bytes | DeviceError = child.receive(_BUILD_SECONDS)
    except DeviceError as error:
        raise DeviceError(f"the driver's compiler failed: {error}") from None
    if isinstance(reply, DeviceError):
        raise reply
    return reply


def main(channel: ControlChannel) -> None:
    """A builder process: it is sent an address and then sources, and answers each source with a binary or an error."""
    channel.send(None)
    address: Address = channel.receive()
    device = enumeration.find(address)
    programs = Programs(cl.Context([device]), device)
    channel.send(None)
    while True:
        source = channel.receive()
        try:
            binary = programs.obtain(source)
            # A driver that compiles binaries further keeps the result in its own cache, for the parent.
            if not device.type & cl.device_type.CPU:
                programs.adopt(source, binary)
            channel.send(binary)
        except DeviceError as error:
            channel.send(error)
