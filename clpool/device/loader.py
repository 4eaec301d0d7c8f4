"""Puts networks on a device: finds the best precision and kernels that build, fit and agree with the reference.

Where the best kernels are slow to build, a network starts on quick ones, and a thread replaces them later.
"""

import contextlib
import math
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from clpool.device import trials
from clpool.device.backend import Backend, Variant
from clpool.device.instance import Deployment, ModelInstance, Overflow, WrongResult
from clpool.device.messages import Load, Ready, Upgraded
from clpool.device.reference import Reference
from clpool.device.samples import ReferenceSamples
from clpool.device.tuning.database import signature
from clpool.errors import DeviceError
from clpool.network.accuracy import Precision
from clpool.network.network import Network

_PATIENCE_SECONDS = 4.0  # kernels that should build sooner than this are waited for
_WORTHWHILE = 0.6  # and so are others, unless the quick ones take at most this share of their time
_REASON_LENGTH = 400  # a build log can run to many pages


@dataclass
class _Job:
    """One Load, as it goes through precisions and variants."""

    command: Load
    network: Network
    file: int
    max_batch: int
    samples: Future[ReferenceSamples]
    compromises: list[str] = field(default_factory=list)
    deferred: list[Variant] = field(default_factory=list)
    """Better variants than the one that serves, left to the background."""


class Loader:
    """`load` and `unload` are for the control thread, and `upgrade_forever` for a thread of its own."""

    def __init__(
        self, backend: Backend, out_of_memory: type[Exception], queues: int, send: Callable[[object], None]
    ) -> None:
        self.instances: dict[int, ModelInstance] = {}
        self._backend = backend
        self._out_of_memory = out_of_memory
        self._queues = queues
        self._send = send
        self._changing = threading.Lock()  # so that no Upgraded follows the reply to its Unload
        self._upgrades: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._deferred: dict[int, list[Variant]] = {}
        # New weights take as long as the old, whose times were taken before the device had other work.
        self._timings: dict[tuple[str, Precision, str, int], dict[int, float]] = {}

    def load(self, command: Load, network: Network, file: int, reference: Reference | None = None) -> Ready:
        """Once the reply is sent, `start_upgrade` must follow."""
        asked = self._backend.default_max_batch(network._graph) if command.max_batch == "auto" else command.max_batch
        with ThreadPoolExecutor(1) as beside:
            job = _Job(command, network, file, asked, beside.submit(ReferenceSamples, network, reference=reference))
            instance = None
            if command.precision == "auto" and self._backend.prefers_fp16:
                try:
                    instance = self._in_precision(job, "fp16")
                except DeviceError as error:
                    job.compromises.append(f"using fp32, as fp16 failed: {_brief(error)}")
            instance = instance or self._in_precision(job, "fp32" if command.precision == "auto" else command.precision)
        if (rows := instance.slots.max_batch) < asked:
            job.compromises.append(f"max_batch is lowered from {asked} to {rows}, to fit in the device's memory")
        self.instances[command.key] = instance
        if job.deferred:
            self._deferred[command.key] = job.deferred
        return self._ready(instance.deployment, job.compromises, building=bool(job.deferred))

    def start_upgrade(self, key: int) -> None:
        if key in self._deferred:
            self._upgrades.put(key)

    def unload(self, key: int) -> None:
        with self._changing:
            self._deferred.pop(key, None)
            self.instances.pop(key).close()

    def upgrade_forever(self) -> None:
        """One network at a time. Builds outlast an unload, since the next version most likely needs the same ones."""
        while True:
            self._upgrade(self._upgrades.get())

    def _in_precision(self, job: _Job, precision: Precision) -> ModelInstance:
        """Activations that overflow fp16 get a second chance there, scaled down."""
        graph, kernels = job.network._graph, job.command.kernels
        scaled = self._backend.variants(graph, precision, kernels, True) if precision == "fp16" else []
        try:
            return self._best_of(job, self._backend.variants(graph, precision, kernels, False), bool(scaled))
        except Overflow:
            if not scaled:
                raise
        return self._best_of(job, scaled, False)

    def _best_of(self, job: _Job, variants: Sequence[Variant], stop_at_overflow: bool) -> ModelInstance:
        command, job.deferred, precision = job.command, [], variants[0].precision
        skip = min(command.skip, len(variants) - 1)
        on_trial = command.precision == "auto" and precision == "fp16"
        failures: list[tuple[Variant, DeviceError]] = []
        for variant in self._in_turn(job, variants[skip:]):
            # If it is fp16 that a network cannot bear, no other target's kernels will help.
            if on_trial and any(isinstance(e, WrongResult) and v.family != variant.family for v, e in failures):
                break
            try:
                instance = self._largest(job, variant, needs_proof=on_trial)
            except DeviceError as error:
                if isinstance(error, _Hopeless) or (stop_at_overflow and isinstance(error, Overflow)):
                    raise
                failures.append((variant, error))
            else:
                job.compromises += [f"leaving out the {v.name}, as the process keeps ending" for v in variants[:skip]]
                job.compromises += [_fell_back(failed, error, variant) for failed, error in failures]
                return instance
        raise failures[0][1]

    def _in_turn(self, job: _Job, variants: Sequence[Variant]) -> Iterator[Variant]:
        """Best first, except that those which are slow to build wait in `job.deferred` until the quick ones fail."""
        for place, variant in enumerate(variants):
            stand_in = next((other for other in variants[place:] if other.quick), variant)
            if stand_in is not variant and (job.deferred or _too_slow(variant, stand_in, job.max_batch)):
                job.deferred.append(variant)
            else:
                yield variant
        while job.deferred:
            yield job.deferred.pop(0)

    def _largest(self, job: _Job, variant: Variant, *, needs_proof: bool) -> ModelInstance:
        """Halves the batch until it fits."""
        rows = job.max_batch
        while True:
            try:
                with contextlib.ExitStack() as undo:
                    deployment = undo.enter_context(contextlib.closing(Deployment(variant, rows, self._queues)))
                    if needs_proof and not job.samples.result().usable:
                        raise _Hopeless("the reference has no finite result for sample inputs to check it against")
                    self._prove(deployment, job.samples.result())
                    instance = ModelInstance(self._backend, job.command.key, job.network, deployment, job.file)
                    undo.pop_all()
                    return instance
            except self._out_of_memory as error:
                if rows == 1:
                    raise DeviceError(f"it does not fit in the device's memory: {error}") from None
                rows //= 2

    def _prove(self, deployment: Deployment, samples: ReferenceSamples) -> None:
        """Check it and time it. Where launches have a time limit, the times come first, to size the check's batches."""
        limit = self._backend.launch_seconds
        if math.isinf(limit):
            deployment.check(samples)
        variant, rows = deployment.variant, deployment.max_batch
        kind = signature(samples.network._graph), variant.precision, variant.name, rows
        if kind not in self._timings:
            self._timings[kind] = trials.time_batches(self._backend, deployment.executors[0], samples.network, rows)
        deployment.timings = self._timings[kind]
        if not math.isinf(limit):
            deployment.loaded.rows_at_once = trials.safe_rows(deployment.timings, limit, rows)
            deployment.check(samples)

    def _ready(self, deployment: Deployment, compromises: list[str], *, building: bool = False) -> Ready:
        family = deployment.loaded.family
        precision = "fp32" if family == "numpy" else deployment.variant.precision
        return Ready(precision, family, deployment.max_batch, deployment.timings, compromises, building)

    def _upgrade(self, key: int) -> None:
        with self._changing:
            if key not in self.instances:
                return
            instance, variants = self.instances[key], self._deferred.pop(key)
        best, failures = instance.deployment, []
        for variant in variants:
            try:
                variant.build(best.max_batch, background=True)
                if instance.closed:
                    return
                with contextlib.ExitStack() as undo:
                    new = undo.enter_context(contextlib.closing(Deployment(variant, best.max_batch, self._queues)))
                    self._prove(new, best.samples)
                    undo.pop_all()
            except Exception as error:  # the network is being served, and no trouble here is worth an outage
                failures.append((variant, error))
            else:
                best = new
                break
        with self._changing:
            if instance.closed:
                best.close()
                return
            if best is not instance.deployment:
                instance.switch(best)
            reasons = [_fell_back(failed, error, best.variant) for failed, error in failures]
            self._send(Upgraded(key, self._ready(best, reasons)))


class _Hopeless(DeviceError):
    """No other variant would do better."""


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
