"""Decides whether kernels for an untried matrix unit should replace the usual ones, for one network on one device.

A child process checks the instruction against a known product, checks the whole network, and times both targets. So a
compiler or a kernel that crashes or hangs takes only that process with it. The verdict is kept with the binaries.
"""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import msgspec

from clpool.compiler.plan import DeviceCaps
from clpool.device import trials
from clpool.device.backend import Backend, Variant
from clpool.device.discovery import Address
from clpool.device.drivers import start_driver_process
from clpool.device.instance import Deployment
from clpool.device.samples import ReferenceSamples
from clpool.errors import DeviceError
from clpool.ipc.child import Channel, pack, unpack
from clpool.network.network import Network

if TYPE_CHECKING:
    from clpool.device.programs import Programs

ENTRY = f"{__name__}:main"
_STEP_SECONDS = 120.0
_BUILD_SECONDS = 600.0
_MOST_UNFINISHED = 2  # once may be a user's Ctrl-C
_ROUNDS = 3
_LEAST_GAIN = 1.03  # within the noise of a device that is serving, the usual kernels stay

_Guard = contextlib.AbstractContextManager[None]
_UNGUARDED = contextlib.nullcontext()


class Verdict(msgspec.Struct, frozen=True):
    """As far as the contest got."""

    version: Literal[1]
    matrix_unit: str
    probe_passed: bool = False
    problem: str | None = None
    batch_seconds: dict[str, dict[int, float]] = {}
    """By target, and by positions in the batch."""
    won: bool = False


@dataclass(frozen=True)
class Job:
    address: Address
    target: str
    headroom: bool = False
    max_batch: int | None = None
    caps: DeviceCaps | None = None
    """In place of what the child would find."""


@dataclass(frozen=True)
class CachedContest:
    variant: Variant
    network: Network
    job: Job
    programs: "Programs"
    device_key: str
    """For a failed probe, which settles every network's contest."""
    network_key: str

    def won(self) -> bool | None:
        keys = self.device_key, self.network_key
        for key in keys:
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(self.programs.recall(key) or b"", type=Verdict).won
        return False if any(len(self._unfinished(key)) >= _MOST_UNFINISHED for key in keys) else None

    def hold(self) -> bool:
        if (known := self.won()) is not None:
            return known
        verdict = hold(self.job, self.network, self._counted(self.device_key), self._counted(self.network_key))
        key = self.network_key if verdict.probe_passed else self.device_key
        self.programs.remember(key, msgspec.json.encode(verdict))
        if verdict.problem:
            raise DeviceError(verdict.problem)
        return verdict.won

    def _unfinished(self, key: str) -> bytes:
        """A byte for each time in a row that this process ended while the new kernels ran."""
        return self.programs.recall(f"unfinished {key}") or b""

    @contextlib.contextmanager
    def _counted(self, key: str) -> Iterator[None]:
        """A kernel that hangs the device ends this process too, and its successor must not try for ever."""
        self.programs.remember(f"unfinished {key}", self._unfinished(key) + b".")
        try:
            yield
        finally:
            self.programs.remember(f"unfinished {key}")


def hold(job: Job, network: Network, probing: _Guard = _UNGUARDED, racing: _Guard = _UNGUARDED) -> Verdict:
    """The guards go round the two steps that launch the new kernels.

    Raises DeviceError where there is no verdict: the device could not be opened, or has too little memory now.
    """
    with pack(network) as packed, start_driver_process(ENTRY) as child:
        child.send(job, [packed.fileno()])
        verdict: Verdict = child.receive(_STEP_SECONDS)
        for seconds, guard in ((_STEP_SECONDS, probing), (_BUILD_SECONDS, _UNGUARDED), (_STEP_SECONDS, racing)):
            try:
                with guard:
                    child.send("go on")
                    reply: Verdict | DeviceError = child.receive(seconds)
            except DeviceError as error:
                reply = msgspec.structs.replace(verdict, problem=str(error))
            if isinstance(reply, DeviceError):
                raise reply
            if (verdict := reply).problem:
                break
    return verdict


def main(channel: Channel) -> None:
    """Sends the verdict as it stands once the device is open, after the probe, after the builds, and at the end."""
    from clpool.device.enumeration import find
    from clpool.device.probe import check_product
    from clpool.device.runtime import OutOfMemory, Runtime  # pyopencl is imported only where it is used

    def report(verdict: Verdict) -> Verdict:
        channel.send(verdict)
        channel.receive()
        return verdict

    job, (file,) = channel.receive_with_files()
    runtime, network = Runtime(find(job.address), job.caps), unpack(file)
    assert runtime.caps.matrix_unit is not None
    verdict = report(Verdict(1, runtime.caps.matrix_unit.instruction))
    try:
        check_product(runtime.context, runtime.programs, runtime.caps, job.target)
        verdict = report(msgspec.structs.replace(verdict, probe_passed=True))
        rows, samples = job.max_batch or runtime.default_max_batch(network._graph), ReferenceSamples(network)
        rivals = [runtime.variants(network._graph, "fp16", name, job.headroom)[0] for name in (job.target, "portable")]
        for rival in rivals:
            rival.build(rows, background=False)
        report(verdict)
        timings = _race(runtime, rivals, rows, samples)
        channel.send(msgspec.structs.replace(verdict, batch_seconds=timings, won=is_faster(*timings.values())))
    except OutOfMemory as error:
        channel.send(error)
    except DeviceError as error:
        channel.send(msgspec.structs.replace(verdict, problem=str(error)))


def is_faster(new: dict[int, float], usual: dict[int, float]) -> bool:
    """Both at the largest batch that both were timed on, and on average over all of those."""
    gains = [usual[rows] / new[rows] for rows in sorted(new.keys() & usual.keys())]
    return min(gains[-1], statistics.geometric_mean(gains)) > _LEAST_GAIN


def _race(
    backend: Backend, variants: Sequence[Variant], rows: int, samples: ReferenceSamples
) -> dict[str, dict[int, float]]:
    """Each variant's best times, by its target. Raises DeviceError if the first fails its check."""
    timings = {variant.family: dict[int, float]() for variant in variants}
    with contextlib.ExitStack() as stack:
        rivals = [stack.enter_context(contextlib.closing(Deployment(variant, rows, 1))) for variant in variants]
        for rival in rivals * _ROUNDS:  # in turn, since the device may be serving meanwhile
            best = timings[rival.variant.family]
            for size, seconds in trials.time_batches(backend, rival.executors[0], samples.network, rows).items():
                best[size] = min(best.get(size, math.inf), seconds)
        rivals[0].loaded.rows_at_once = trials.safe_rows(timings[variants[0].family], backend.launch_seconds, rows)
        rivals[0].check(samples)
    return timings
