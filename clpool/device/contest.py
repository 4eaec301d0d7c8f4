"""Decides whether kernels for an untried matrix unit should replace the usual ones, for one network on one device.

A child process checks the instruction against a known product, checks the whole network, and times both targets. So a
compiler or a kernel that crashes or hangs takes only that process with it. The verdict is kept with the binaries.
"""

import contextlib
import math
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import msgspec

from clpool.compiler.plan import DeviceCaps
from clpool.device import trials
from clpool.device.backend import Variant
from clpool.device.discovery import Address
from clpool.device.drivers import start_driver_process
from clpool.device.instance import Deployment
from clpool.device.samples import ReferenceSamples
from clpool.errors import DeviceError
from clpool.ipc.child import Channel, pack, unpack
from clpool.network.network import Network

if TYPE_CHECKING:
    from clpool.device.programs import Programs
    from clpool.device.runtime import Runtime

ENTRY = f"{__name__}:main"
_PROBE_SECONDS = 120.0
_NETWORK_SECONDS = 600.0
_ROUNDS = 3
_LEAST_GAIN = 1.03  # within the noise of a device that is serving, the usual kernels stay


class Verdict(msgspec.Struct, frozen=True):
    """As far as the contest got."""

    version: Literal[1]
    instruction: str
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
        for key in (self.device_key, self.network_key):
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(self.programs.recall(key) or b"", type=Verdict).won
        return None

    def hold(self) -> bool:
        if (known := self.won()) is not None:
            return known
        verdict = hold(self.job, self.network)
        key = self.network_key if verdict.probe_passed else self.device_key
        self.programs.remember(key, msgspec.json.encode(verdict))
        if verdict.problem:
            raise DeviceError(verdict.problem)
        return verdict.won


def hold(job: Job, network: Network) -> Verdict:
    """Raises DeviceError where there is no verdict: the device could not be opened, or has too little memory now."""
    with pack(network) as packed, start_driver_process(ENTRY) as child:
        child.send(job, [packed.fileno()])
        verdict: Verdict = child.receive(_PROBE_SECONDS)
        for seconds in (_PROBE_SECONDS, _NETWORK_SECONDS):
            try:
                reply: Verdict | DeviceError = child.receive(seconds)
            except DeviceError as error:
                reply = msgspec.structs.replace(verdict, problem=str(error))
            if isinstance(reply, DeviceError):
                raise reply
            if (verdict := reply).problem:
                break
    return verdict


def main(channel: Channel) -> None:
    """Sends the verdict as it stands once the device is open, after the probe, and at the end."""
    from clpool.device.enumeration import find
    from clpool.device.probe import check_product
    from clpool.device.runtime import OutOfMemory, Runtime  # pyopencl is imported only where it is used

    job, (file,) = channel.receive_with_files()
    runtime = Runtime(find(job.address), job.caps)
    assert runtime.caps.matrix_unit is not None
    channel.send(verdict := Verdict(1, runtime.caps.matrix_unit.instruction))
    try:
        check_product(runtime.context, runtime.programs, runtime.caps, job.target)
        channel.send(verdict := msgspec.structs.replace(verdict, probe_passed=True))
        timings = _race(runtime, job, unpack(file))
        channel.send(msgspec.structs.replace(verdict, batch_seconds=timings, won=is_faster(*timings.values())))
    except OutOfMemory as error:
        channel.send(error)
    except DeviceError as error:
        channel.send(msgspec.structs.replace(verdict, problem=str(error)))


def is_faster(new: dict[int, float], usual: dict[int, float]) -> bool:
    """Both at the largest batch that both were timed on, and on average over all of those."""
    gains = [usual[rows] / new[rows] for rows in sorted(new.keys() & usual.keys())]
    return min(gains[-1], statistics.geometric_mean(gains)) > _LEAST_GAIN


def _race(runtime: "Runtime", job: Job, network: Network) -> dict[str, dict[int, float]]:
    """The best times of the job's target and of the portable one. Raises DeviceError if the former fails its check."""
    rows, timings = job.max_batch or runtime.default_max_batch(network._graph), dict[str, dict[int, float]]()
    with contextlib.ExitStack() as stack:
        rivals = []
        for target in (job.target, "portable"):
            variant = runtime.variants(network._graph, "fp16", target, job.headroom)[0]
            rivals.append(stack.enter_context(contextlib.closing(Deployment(variant, rows, 1))))
        for rival in rivals * _ROUNDS:  # in turn, since the device may be serving meanwhile
            best = timings.setdefault(rival.variant.family, {})
            for size, seconds in trials.time_batches(runtime, rival.executors[0], network, rows).items():
                best[size] = min(best.get(size, math.inf), seconds)
        rivals[0].loaded.rows_at_once = trials.safe_rows(timings[job.target], runtime.launch_seconds, rows)
        rivals[0].check(ReferenceSamples(network))
    return timings
