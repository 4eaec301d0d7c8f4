"""Puts networks on a device: finds the best precision and kernels that build, fit and agree with the reference.

Where the best kernels are slow to build, a network starts on quick ones, and a thread replaces them, one schedule
at a time. That thread also holds any contest between those and kernels for an untried matrix unit.
"""

import contextlib
import math
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from clpool.device import load_check
from clpool.device.backend import Backend, Contest, Variant
from clpool.device.deployment import Deployment, Overflow, Unverifiable, WrongResult
from clpool.device.instance import HostQueue, ModelInstance
from clpool.device.messages import Load, Ready, Upgraded
from clpool.device.reference import Reference
from clpool.device.samples import Arrays, ReferenceSamples, draw_samples
from clpool.device.tuning.database import signature
from clpool.errors import DeviceError
from clpool.ipc import system
from clpool.network.accuracy import Precision
from clpool.network.network import Network

_PATIENCE_SECONDS = 4.0  # kernels that should build sooner than this are waited for
_WORTHWHILE = 0.6  # and so are others, unless the quick ones take at most this share of their time
_SPARE_QUEUE_BYTES = 64 << 20  # a network with larger buffers is kept off the spare queues
_REASON_LENGTH = 400  # a build log can run to many pages


class _Mode(NamedTuple):
    precision: Precision
    headroom: bool = False
    """Whether activations are scaled down, which gives those that overflow fp16 a second chance there."""


@dataclass(eq=False)
class _Candidate:
    mode: _Mode
    variant: Variant
    contested: bool = False
    """Whether it is here because it once won a contest."""


@dataclass
class _Job:
    """One Load, as it goes through its candidates."""

    command: Load
    network: Network
    max_batch: int
    inputs: Arrays
    """The positions that `samples` starts from."""
    samples: Future[ReferenceSamples]
    failures: list[tuple[_Candidate, DeviceError]] = field(default_factory=list)
    errors: dict[Precision, DeviceError] = field(default_factory=dict)
    """For each precision, the failure of its best candidate."""
    skipped: dict[_Mode, Sequence[Variant]] = field(default_factory=dict)
    contests: dict[_Mode, Contest] = field(default_factory=dict)
    """Those that are still to be held."""


class _Upgrade(NamedTuple):
    """What is left to the background."""

    variants: list[Variant]
    """Better ones than that which serves."""
    contest: Contest | None


class Loader:
    """`load` and `unload` are for the control thread, and `upgrade_forever` for a thread of its own."""

    def __init__(
        self,
        backend: Backend,
        out_of_memory: type[Exception],
        queues: int,
        send: Callable[[object], None],
        spare_queues: int = 0,
    ) -> None:
        self._usual_queues, self._most_queues = queues, queues + spare_queues
        self.instances: dict[int, ModelInstance] = {}
        self._backend = backend
        self._out_of_memory = out_of_memory
        self._queues = [HostQueue(backend) for _ in range(queues)]
        self._send = send
        self._changing = threading.Lock()  # so that no Upgraded follows the reply to its Unload
        self._upgrades: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._deferred: dict[int, _Upgrade] = {}
        # New weights take as long as the old, whose times were taken before the device had other work.
        self._timings: dict[tuple[str, Precision, str, int], dict[int, float]] = {}

    def load(self, command: Load, network: Network, reference: Reference | None = None) -> Ready:
        """Once the reply is sent, `start_upgrade` must follow."""
        if len(self._queues) <= len(self.instances) and len(self._queues) < self._most_queues:
            self._queues.append(HostQueue(self._backend))  # networks share no batches, so many make small ones
        asked = self._backend.default_max_batch(network._graph) if command.max_batch == "auto" else command.max_batch
        inputs = draw_samples(network)
        with ThreadPoolExecutor(1) as beside:
            job = _Job(command, network, asked, inputs, beside.submit(ReferenceSamples, network, inputs, reference))
            instance, used, deferred = self._search(job)
        compromises = _compromises(job, used)
        if (rows := instance.deployment.max_batch) < asked:
            compromises.append(f"max_batch is lowered from {asked} to {rows}, to fit in the device's memory")
        self.instances[command.key] = instance
        if deferred or used.mode in job.contests:
            self._deferred[command.key] = _Upgrade(deferred, job.contests.get(used.mode))
        ready = self._ready(instance.deployment, compromises, building=command.key in self._deferred)
        return replace(ready, queues=len(instance.locks))

    def start_upgrade(self, key: int) -> None:
        if key in self._deferred:
            self._upgrades.put(partial(self._upgrade, key))

    def unload(self, key: int) -> None:
        with self._changing:
            self._deferred.pop(key, None)
            self.instances.pop(key).close()

    def upgrade_forever(self) -> None:
        """One network at a time. Builds outlast an unload, since the next version most likely needs the same ones."""
        while True:
            self._upgrades.get()()
            system.trim_heap()

    def _search(self, job: _Job) -> tuple[ModelInstance, _Candidate, list[Variant]]:
        """The first candidate that works, and the better variants that were put off because they are slow to build."""
        wanted = job.command.precision
        precisions: list[Precision] = ["fp16", "fp32"] if self._backend.prefers_fp16 else ["fp32"]
        precisions = precisions if wanted == "auto" else [wanted]
        candidates = [candidate for precision in precisions for candidate in self._candidates(job, _Mode(precision))]
        while candidates:
            place = _place_to_start(candidates, job.max_batch)
            chosen = candidates.pop(place)
            try:
                if place:
                    chosen.variant.start_build(job.max_batch, urgent=True)
                    self._upgrades.put(partial(_start_build, candidates[0].variant, job.max_batch))
                instance = self._largest(job, chosen.variant)
            except DeviceError as error:
                job.failures.append((chosen, error))
                job.errors.setdefault(chosen.mode.precision, error)
                candidates = self._still_worth_trying(job, chosen, error, candidates)
            else:
                return instance, chosen, [better.variant for better in candidates[:place]]
        raise job.errors[precisions[-1]]

    def _candidates(self, job: _Job, mode: _Mode) -> list[_Candidate]:
        """Best first."""
        command, network = job.command, job.network
        try:
            variants = self._backend.variants(network._graph, mode.precision, command.kernels, mode.headroom)
        except DeviceError as error:  # the target that was asked for lacks this precision
            job.errors[mode.precision] = error
            return []
        found = [_Candidate(mode, variant) for variant in variants]
        if command.kernels == "auto" and (contest := self._backend.contest(network, *mode, job.max_batch)):
            if won := contest.won():
                found.insert(0, _Candidate(mode, contest.variant, contested=True))
            elif won is None and not command.skip:
                job.contests[mode] = contest
        skip = min(command.skip, len(found) - 1)
        job.skipped[mode] = [candidate.variant for candidate in found[:skip]]
        return found[skip:]

    def _still_worth_trying(
        self, job: _Job, failed: _Candidate, error: DeviceError, rest: list[_Candidate]
    ) -> list[_Candidate]:
        mode = failed.mode
        other_modes = [candidate for candidate in rest if candidate.mode != mode]
        overflowed = isinstance(error, Overflow) and not mode.headroom
        if overflowed and (scaled := self._candidates(job, mode._replace(headroom=True))):
            del job.errors[mode.precision]
            return scaled + other_modes
        if isinstance(error, Unverifiable):
            return other_modes
        fp32_follows = mode.precision == "fp16" and job.command.precision == "auto"
        if isinstance(error, WrongResult) and fp32_follows and not failed.contested:
            # If it is fp16 that a network cannot bear, no other target's kernels will help.
            return [other for other in rest if other.mode != mode or other.variant.family == failed.variant.family]
        return rest

    def _largest(self, job: _Job, variant: Variant) -> ModelInstance:
        """Halves the batch until it fits."""
        rows = job.max_batch
        while True:
            try:
                with contextlib.ExitStack() as undo:
                    deployment = undo.enter_context(contextlib.closing(Deployment(variant, rows)))
                    light = deployment.loaded.queue_bytes <= _SPARE_QUEUE_BYTES
                    queues = self._queues[: None if light else self._usual_queues]
                    self._prepare(deployment, job.network, queues)
                    trial = deployment.try_out(job.network, job.inputs)
                    if variant.precision == "fp16" and variant.family != "numpy" and not job.samples.result().usable:
                        raise Unverifiable("the reference has no finite result for sample inputs to check it against")
                    deployment.check(job.samples.result(), trial)
                    instance = ModelInstance(job.command.key, job.network, deployment, queues)
                    undo.pop_all()
                    return instance
            except self._out_of_memory as error:
                if rows == 1:
                    raise DeviceError(f"it does not fit in the device's memory: {error}") from None
                rows //= 2

    def _prepare(self, deployment: Deployment, network: Network, queues: Sequence[HostQueue]) -> None:
        """All that needs no reference. The times come before the check, whose batches they may limit."""
        variant, rows = deployment.variant, deployment.max_batch
        kind = signature(network._graph), variant.precision, variant.name, rows
        if kind not in self._timings:
            self._timings[kind] = load_check.time_batches(self._backend, deployment.tester(), network, rows)
        deployment.timings = self._timings[kind]
        deployment.loaded.rows_at_once = load_check.safe_rows(deployment.timings, self._backend.launch_seconds, rows)
        deployment.bind([queue.lock for queue in queues])

    def _ready(self, deployment: Deployment, compromises: list[str], *, building: bool = False) -> Ready:
        family = deployment.loaded.family
        precision = "fp32" if family == "numpy" else deployment.variant.precision
        return Ready(precision, family, deployment.max_batch, deployment.timings, compromises, building)

    def _upgrade(self, key: int) -> None:
        """The usual kernels come first, so that a contest which hangs delays only its own."""
        with self._changing:
            if key not in self.instances:
                return
            instance, (variants, contest) = self.instances[key], self._deferred.pop(key)
        reasons = self._switch_to_best(key, instance, variants, building=bool(contest)) if variants else []
        if contest and not instance.closed:
            try:
                winners = [contest.variant] if contest.hold() else []
            except Exception as error:  # the network is being served, and no trouble here is worth an outage
                winners, reasons = [], [*reasons, _fell_back(contest.variant, error, instance.deployment.variant)]
            self._switch_to_best(key, instance, winners, reasons)

    def _switch_to_best(
        self,
        key: int,
        instance: ModelInstance,
        variants: list[Variant],
        reasons: Sequence[str] = (),
        *,
        building: bool = False,
    ) -> list[str]:
        """Serve from the first variant that works, if any does, and tell the pool. Returns what it was told failed."""
        best, failures = instance.deployment, []
        for variant in variants:
            try:
                variant.build(best.max_batch, _EarlyService(instance, variant, self._changing))
                if instance.closed:
                    return []
                with contextlib.ExitStack() as undo:
                    new = undo.enter_context(contextlib.closing(Deployment(variant, best.max_batch)))
                    self._prepare(new, instance.network, instance.queues)
                    new.check(best.samples)
                    undo.pop_all()
            except Exception as error:
                failures.append((variant, error))
            else:
                best = new
                break
        reasons = [*reasons, *(_fell_back(failed, error, best.variant) for failed, error in failures)]
        with self._changing:
            if instance.closed:
                best.close()
                return []
            instance.switch(best)
            self._send(Upgraded(key, self._ready(best, reasons, building=building)))
        return reasons


class _EarlyService:
    """Puts each of a variant's schedules in service as soon as it is built, and has passed its check."""

    def __init__(self, instance: ModelInstance, variant: Variant, changing: threading.Lock) -> None:
        self.demand = instance.demand
        self._instance, self._variant, self._changing = instance, variant, changing
        self._failed = False
        self._serve(None)

    def schedule_built(self) -> None:
        usual = self._instance.deployment
        if self._failed or self._instance.closed:
            return
        try:
            with contextlib.ExitStack() as undo:
                early = undo.enter_context(contextlib.closing(Deployment(self._variant, usual.max_batch, partly=True)))
                early.loaded.rows_at_once = usual.loaded.rows_at_once
                early.bind(self._instance.locks)
                early.check(usual.samples)
                if self._serve(early):
                    undo.pop_all()
        except Exception:  # the check of the whole variant will meet it too, and report it
            self._failed = True
            self._serve(None)

    def _serve(self, early: Deployment | None) -> bool:
        with self._changing:
            if not self._instance.closed:
                self._instance.serve_early(early)
            return not self._instance.closed


def _start_build(variant: Variant, max_batch: int) -> None:
    with contextlib.suppress(Exception):  # the variant meets the same error in its turn
        variant.start_build(max_batch, urgent=False)


def _place_to_start(candidates: Sequence[_Candidate], max_batch: int) -> int:
    """The first candidate, or the first quick one of its mode if that spares a long wait."""
    best = candidates[0]
    quick = next((i for i, other in enumerate(candidates) if other.mode == best.mode and other.variant.quick), 0)
    return quick if quick and _too_slow(best.variant, candidates[quick].variant, max_batch) else 0


def _compromises(job: _Job, used: _Candidate) -> list[str]:
    gave_up_fp16 = used.mode.precision == "fp32" and "fp16" in job.errors
    return [
        *([f"using fp32, as fp16 failed: {_brief(job.errors['fp16'])}"] if gave_up_fp16 else []),
        *(f"leaving out the {variant.name}, as the process keeps ending" for variant in job.skipped[used.mode]),
        *(
            _fell_back(failed.variant, error, used.variant)
            for failed, error in job.failures
            if failed.mode == used.mode
        ),
    ]


def _too_slow(variant: Variant, quick: Variant, max_batch: int) -> bool:
    try:
        seconds = variant.build_seconds(max_batch)
        if math.isinf(seconds):
            return True
        return seconds > _PATIENCE_SECONDS and quick.build_seconds(max_batch) < _WORTHWHILE * seconds
    except DeviceError:
        return False  # and the variant meets the same error in its turn


def _fell_back(failed: Variant, error: Exception, used: Variant) -> str:
    return f"using the {used.name}, as the {failed.name} failed: {_brief(error)}"


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= _REASON_LENGTH else f"{text[:_REASON_LENGTH]}..."
