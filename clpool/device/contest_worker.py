"""The child process that holds a contest: it probes the matrix unit, checks the network, and times both targets."""

import contextlib
import math
from collections.abc import Sequence

import msgspec

from clpool.device import load_check
from clpool.device.backend import Variant
from clpool.device.contest import Verdict, is_faster
from clpool.device.deployment import Deployment
from clpool.device.enumeration import find
from clpool.device.probe import check_product
from clpool.device.runtime import OutOfMemory, Runtime
from clpool.device.samples import ReferenceSamples
from clpool.errors import DeviceError
from clpool.ipc.subprocess import ControlChannel, unpack

_ROUNDS = 3


def main(channel: ControlChannel) -> None:
    """Sends the verdict as it stands once the device is open, after the probe, after the builds, and at the end."""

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
            rival.build(rows)
        report(verdict)
        timings = _race(runtime, rivals, rows, samples)
        channel.send(msgspec.structs.replace(verdict, batch_seconds=timings, won=is_faster(*timings.values())))
    except OutOfMemory as error:
        channel.send(error)
    except DeviceError as error:
        channel.send(msgspec.structs.replace(verdict, problem=str(error)))


def _race(
    runtime: Runtime, variants: Sequence[Variant], rows: int, samples: ReferenceSamples
) -> dict[str, dict[int, float]]:
    """Each variant's best times, by its target. Raises DeviceError if the first fails its check."""
    timings = {variant.family: dict[int, float]() for variant in variants}
    with contextlib.ExitStack() as stack:
        rivals = [stack.enter_context(contextlib.closing(Deployment(variant, rows))) for variant in variants]
        for rival in rivals * _ROUNDS:  # in turn, since the device may be serving meanwhile
            best = timings[rival.variant.family]
            for size, seconds in load_check.time_batches(runtime, rival.tester(), samples.network, rows).items():
                best[size] = min(best.get(size, math.inf), seconds)
        rivals[0].loaded.rows_at_once = load_check.safe_rows(timings[variants[0].family], runtime.launch_seconds, rows)
        rivals[0].check(samples)
    return timings
