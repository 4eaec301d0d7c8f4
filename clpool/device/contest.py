"""Decides whether kernels for an untried matrix unit should replace the usual ones, for one network on one device.

A child process checks the instruction against a known product, checks the whole network, and times both targets. So a
compiler or a kernel that crashes or hangs takes only that process with it. The verdict is kept with the binaries.
"""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import msgspec

from clpool.compiler.plan import DeviceCaps
from clpool.device.discovery import Address
from clpool.device.drivers import start_driver_process
from clpool.errors import DeviceError
from clpool.ipc.subprocess import pack
from clpool.network.network import Network

if TYPE_CHECKING:
    from clpool.device.programs import Programs
    from clpool.device.variants import KernelVariant

ENTRY = "clpool.device.contest_worker:main"
_STEP_SECONDS = 120.0
_BUILD_SECONDS = 600.0
_LEAST_GAIN = 1.03  # within the noise of a device that is serving, the usual kernels stay
_MOST_UNFINISHED = 2  # once may be a user's Ctrl-C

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
    variant: "KernelVariant"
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


def is_faster(new: dict[int, float], usual: dict[int, float]) -> bool:
    """Both at the largest batch that both were timed on, and on average over all of those."""
    gains = [usual[rows] / new[rows] for rows in sorted(new.keys() & usual.keys())]
    return min(gains[-1], statistics.geometric_mean(gains)) > _LEAST_GAIN
