"""Tries every kernel variant on a device, for a report from hardware that clpool has never run on.

The trials run in a child process. One that crashes or hangs the driver is recorded, and the rest get a new process.
"""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import msgspec
import numpy as np

from clpool.compiler.targets.matrix.target import Matrix
from clpool.device import contest, load_check
from clpool.device.backend import Backend, Variant, open_backend
from clpool.device.deployment import Deployment
from clpool.device.discovery import DeviceInfo
from clpool.device.drivers import start_driver_process
from clpool.device.samples import ReferenceSamples
from clpool.errors import DeviceError, Error
from clpool.ipc.subprocess import ControlChannel, pack, unpack
from clpool.network.accuracy import Precision, worst_error
from clpool.network.builder import Builder
from clpool.network.builtin import builtin
from clpool.network.graph import Array
from clpool.network.network import Network

_TRIAL_SECONDS = 600.0
_PROBLEM_LENGTH = 4000
# A path runs to the last separator before a quote, a colon or the line's end, since folder names may have spaces.
_FOLDERS = re.compile(
    r"""(?:\b[A-Za-z]:[\\/](?!/)|\\\\)[^'"\n:]*[\\/]"""  # on Windows
    r"""|(?:(?<![\w)\]/])|(?<=\\n))/(?=[^\s/*])[^'"\n:\\]*/"""
)
_HOMES = re.compile(r"([\\/](?:home|Users)[\\/]+)[^\\/'\"\n]+")


@dataclass(frozen=True)
class Trial:
    """One network in one precision on one variant of the kernels."""

    network: str
    precision: str
    variant: str
    target: str | None = None
    ok: bool = False
    problem: str | None = None
    error: float | None = None
    build_seconds: float | None = None
    batch_seconds: dict[int, float] = field(default_factory=dict)
    """By positions in the batch, transfers included."""


@dataclass(frozen=True)
class _Job:
    device: DeviceInfo
    name: str
    precisions: Sequence[Precision]
    kernels: str
    done: int
    """How many trials earlier processes have started."""


def standard_networks() -> dict[str, Network]:
    """Small networks that between them use every kind of kernel."""
    return {
        "narrow tower": builtin("builtin:chess-2x64"),
        "wide tower": builtin("builtin:go19-1x192"),
        "bottleneck and attention": _mixed(),
    }


def try_variants(
    device: DeviceInfo, name: str, network: Network, precisions: Sequence[Precision], kernels: str, entry: str = ""
) -> Iterator[Trial]:
    job = _Job(device, name, precisions, kernels, 0)
    with pack(network) as packed:
        while True:
            started = None
            try:
                with start_driver_process(entry or f"{__name__}:main") as child:
                    child.send(job, [packed.fileno()])
                    while (started := child.receive(_TRIAL_SECONDS)) is not None:
                        job = replace(job, done=job.done + 1)
                        trial, started = child.receive(_TRIAL_SECONDS), None
                        yield replace(trial, problem=trial.problem and without_paths(trial.problem))
                        if not trial.ok:
                            break  # a driver's context is not to be trusted after a failure
                    else:
                        return
            except DeviceError as error:
                yield replace(started or Trial(name, "", "opening the device"), problem=without_paths(str(error)))
                if started is None:
                    return


def try_contest(device: DeviceInfo, network: Network) -> contest.Verdict:
    """The contest by which "auto" would take or leave the matrix kernels, held afresh."""
    assert device._address is not None
    try:
        verdict = contest.hold(contest.Job(device._address, Matrix.name), network)
    except DeviceError as error:
        verdict = contest.Verdict(1, "unknown", problem=str(error))
    return msgspec.structs.replace(verdict, problem=verdict.problem and without_paths(verdict.problem))


def without_paths(text: str) -> str:
    """Drivers' logs and Python's tracebacks name folders, and so their owners."""
    text = _FOLDERS.sub(".../", _HOMES.sub(r"\1", text))
    return text if len(text) <= _PROBLEM_LENGTH else f"{text[:_PROBLEM_LENGTH]}..."


def main(channel: ControlChannel) -> None:
    """Sends each trial twice, before it starts and with its result, and None at the end."""
    job, (file,) = channel.receive_with_files()
    (backend, out_of_memory), network = open_backend(job.device), unpack(file)
    samples, variants = ReferenceSamples(network).enlarged(), list[Variant]()
    targets = ["auto", Matrix.name] if job.kernels == "auto" else [job.kernels]
    for precision, kernels in product(job.precisions, targets):
        with contextlib.suppress(DeviceError):  # the device or the target lacks this precision
            variants += backend.variants(network._graph, precision, kernels, False)
    if not variants:
        raise DeviceError(f"kernels={job.kernels!r} cannot run on this device")
    for variant in variants[job.done :]:
        channel.send(trial := Trial(job.name, variant.precision, variant.name, variant.family))
        try:
            with np.errstate(all="ignore"):
                channel.send(_try(backend, variant, samples, trial))
        except (Error, out_of_memory) as error:
            channel.send(replace(trial, problem=str(error)))
    channel.send(None)


def _try(backend: Backend, variant: Variant, samples: ReferenceSamples, trial: Trial) -> Trial:
    network, started = samples.network, time.perf_counter()
    rows = backend.default_max_batch(network._graph)
    with contextlib.closing(Deployment(variant, rows)) as deployment:
        executor, built = deployment.tester(), time.perf_counter() - started
        timings = load_check.time_batches(backend, executor, network, rows)
        deployment.loaded.rows_at_once = load_check.safe_rows(timings, backend.launch_seconds, rows)
        actual = load_check.run(executor, network, {name: x[:rows] for name, x in samples.inputs.items()})
        deployment.check(samples)
    error, _ = worst_error(actual, {name: y[:rows] for name, y in samples.expected.items()}, variant.precision)
    return replace(trial, ok=True, error=error if samples.usable else None, build_seconds=built, batch_seconds=timings)


def _mixed() -> Network:
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> Array:
        return np.asarray(rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))

    b = Builder((18, 9, 9)).conv(weights(96, 18, 3, 3)).activation("mish")
    with b.residual():
        b.conv(weights(48, 96, 1, 1)).activation("relu").conv(weights(48, 1, 5, 5), groups=48).activation("silu")
        b.conv(weights(96, 48, 1, 1))
        b.mul(b.branch().reduce("mean", (1, 2)).dense(weights(96, 96)).activation("sigmoid").reshape(96, 1, 1))
    b.reshape(96, 81).transpose(1, 0)
    with b.residual():
        b.layer_norm()
        keys, values = (b.branch().dense(weights(96, 96)).reshape(81, 3, 32).transpose(1, 0, 2) for _ in range(2))
        b.dense(weights(96, 96)).reshape(81, 3, 32).transpose(1, 0, 2).attention(keys, values, weights(3, 81, 81))
        b.transpose(1, 0, 2).reshape(81, 96).dense(weights(96, 96)).activation("gelu")
    b.branch().reduce("mean", 0).dense(weights(3, 96)).softmax().output("value")
    return b.dense(weights(1, 96)).reshape(81).output("policy").build()
