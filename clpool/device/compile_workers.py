"""Builds programs in several processes at once: a driver's compiler takes a lock, which processes do not share."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyopencl as cl

from clpool.device import enumeration
from clpool.device.discovery import STEP_SECONDS, Address
from clpool.device.drivers import start_driver_process
from clpool.device.programs import Programs
from clpool.errors import DeviceError
from clpool.ipc import system
from clpool.ipc.subprocess import Child, ControlChannel

_MOST_PROCESSES = 8
_EARLY_PROCESSES = 4
_MEMORY_PER_PROCESS = 3 << 30  # of a GPU's, since each process's context takes some hundreds of MB of it
_BUILD_SECONDS = 900.0
_START_SECONDS = 1.0
# Build time follows the length of the source. Long programs, of many layers, take about twice as long for each byte.
_SECONDS_PER_BYTE = 30e-6
_LONG_BYTES = 32 << 10


class Builders:
    def __init__(self, programs: Programs, device: cl.Device) -> None:
        self._programs = programs
        self._address = enumeration.address_of(device)
        self._most = min(_MOST_PROCESSES, system.usable_cores() - 1)
        if not device.type & cl.device_type.CPU:
            self._most = min(self._most, device.global_mem_size // _MEMORY_PER_PROCESS)

    def seconds(self, sources: Iterable[str]) -> float:
        """A rough guess at how long `build` would take."""
        costs = [_cost(source) for source in set(sources) if not self._programs.has(source)]
        return max([*costs, sum(costs) / (1 + self._most)])

    def build(self, sources: Callable[[], Iterable[str]], *, background: bool, start_early: bool = False) -> None:
        """Return once the programs are ready. In the `background`, this process's compiler is left free for loads.

        With `start_early`, some processes start while `sources` is still planning.
        """
        waiting, helpers = _Waiting(), list[threading.Thread]()

        def start(count: int) -> None:
            while len(helpers) < count:
                helpers.append(threading.Thread(target=self._help, args=(waiting,), daemon=True))
                helpers[-1].start()

        missing: list[str] = []
        try:
            start(min(self._most, _EARLY_PROCESSES) if start_early else 0)
            missing = [source for source in set(sources()) if not self._programs.restore(source)]
        finally:
            waiting.offer(sorted(missing, key=len, reverse=True))
        if background:
            start(min(max(1, self._most), len(missing)))
            for helper in helpers:
                helper.join()
        else:
            start(min(self._most, len(missing) - 1, int(sum(map(_cost, missing)) / (2 * _START_SECONDS))))
        while (source := waiting.take()) is not None:  # in the background, only if no other process could start
            with waiting.building():
                self._programs.build(source)
        waiting.finish()

    def _help(self, waiting: "_Waiting") -> None:
        """A process takes no program until it has opened the device, so one that cannot start holds nothing up."""
        with contextlib.suppress(DeviceError, OSError), start_driver_process(f"{__name__}:main") as child:
            child.send(self._address)
            child.receive(STEP_SECONDS)
            while (source := waiting.take()) is not None:
                with waiting.building():
                    self._programs.adopt(source, _ask(child, source))


class _Waiting:
    """The sources that nobody has started on. The first failure ends the work."""

    def __init__(self) -> None:
        self._sources: deque[str] = deque()
        self._offered = threading.Event()
        self._taken = 0
        self._failure: Exception | None = None
        self._changed = threading.Condition()

    def offer(self, sources: Sequence[str]) -> None:
        self._sources.extend(sources)
        self._offered.set()

    def take(self) -> str | None:
        self._offered.wait()
        with self._changed:
            if self._failure or not self._sources:
                return None
            self._taken += 1
            return self._sources.popleft()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Goes round the work on a source that was taken."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
        with self._changed:
            self._taken -= 1
            self._changed.notify_all()

    def finish(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken)
        if self._failure:
            raise self._failure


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
    address: Address = channel.receive()
    device = enumeration.find(address)
    programs = Programs(cl.Context([device]), device)
    channel.send(None)
    while True:
        source = channel.receive()
        try:
            binary = programs.build(source)
            # A driver that compiles binaries further keeps the result in its own cache, for the parent.
            if not device.type & cl.device_type.CPU:
                programs.adopt(source, binary)
            channel.send(binary)
        except DeviceError as error:
            channel.send(error)
