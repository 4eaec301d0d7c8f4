"""Keeps one device in service: starts its process, keeps the pool's networks loaded on it, and replaces it."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Protocol

import trio

from clpool.api.statistics import State
from clpool.device.backend import open_backend
from clpool.device.discovery import DeviceInfo
from clpool.device.drivers import start_driver_process
from clpool.device.messages import (
    BATCHES_PER_QUEUE,
    Load,
    Mismatch,
    Notice,
    Opener,
    Ready,
    Refused,
    Start,
    Unload,
    Upgraded,
)
from clpool.device.slots import Slots
from clpool.errors import DeviceError, NetworkError
from clpool.ipc import system
from clpool.ipc.child import Child
from clpool.log import log
from clpool.pool.batches import DeviceState
from clpool.pool.costs import Costs
from clpool.pool.instance import ModelInstance
from clpool.pool.link import InFlightBatch, Link, Worker
from clpool.pool.model import Model
from clpool.pool.scheduler import Scheduler
from clpool.pool.settings import Settings

_MAX_RESTART_DELAY = 30.0
_LOAD_ATTEMPTS = 2  # a new network that takes a process down this often is refused
_EXIT_SECONDS = 2.0


class Owner(Protocol):
    scheduler: Scheduler
    models: list[Model]
    clock: Callable[[], float]

    def on_batch_done(self, device: "Supervisor", flight: InFlightBatch, seconds: float, finite: bool) -> None: ...
    def lost(self, device: "Supervisor", in_flight: list[InFlightBatch]) -> None: ...
    def device_changed(self) -> None: ...


class Supervisor(DeviceState):
    """`child` is a process started ahead, to be this device's first."""

    def __init__(
        self,
        info: DeviceInfo,
        settings: Settings,
        owner: Owner,
        opener: Opener = open_backend,
        child: Child | None = None,
    ) -> None:
        super().__init__()
        self.info = info
        self.state: State = "starting"
        self.link: Link | None = None
        self.workers: list[Worker] = []
        self.instances: dict[Model, ModelInstance] = {}
        self.spin = settings.spin if info.type != "numpy" and info.compute_units > 1 else 0.0
        """Polling takes a core. A CPU device has one to spare during a batch this short, unless it has only one."""
        self.failures = 0
        """In a row: since the last batch that came back."""
        self.restarts = 0
        self.last_fault: str | None = None
        self._settings = settings
        self._owner = owner
        self._opener = opener
        self._child = child
        self._keys = itertools.count()
        self._retired: list[ModelInstance] = []
        self._upgrades: dict[int, Ready] = {}
        """By key. One can overtake the handling of its own Load's reply, so they are applied between commands."""
        self._in_fp32: set[int] = set()
        """The serials of the models that fp16 has failed on."""
        self._loading: Model | None = None
        self._mismatched_at = -math.inf
        self._condemned = False
        self._chores = trio.Event()

    def notify(self) -> None:
        """The pool's networks have changed."""
        self._chores.set()

    def quarantine(self, reason: str) -> None:
        if self.link is not None:
            self._condemned = True
            self.link.fail(reason)

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        while True:
            self.last_fault = await self._use_a_process()
            delay = min(_MAX_RESTART_DELAY, self._settings.restart_delay * 2 ** min(30, max(0, self.failures - 1)))
            if self._condemned or self.failures >= self._settings.max_failures:
                self.state, delay = "quarantined", self._settings.quarantine_time
                # Afterwards it has one chance.
                self._condemned, self.failures = False, self._settings.max_failures - 1
                log().error("device_quarantined", device=str(self.info), reason=self.last_fault, seconds=delay)
            else:
                log().warning("device_failed", device=str(self.info), reason=self.last_fault, restart_in=delay)
            self._owner.device_changed()
            await trio.sleep(delay)
            self.restarts += 1

    def close(self) -> None:
        """After `run` has ended, or if it never began."""
        self.state = "closed"
        if self._child is not None:
            self._child.close()

    async def _use_a_process(self) -> str:
        """Serve until the process fails, and say how it did."""
        try:
            child = self._child = self._child or start_driver_process("clpool.device.process:main")
        except OSError as error:
            self.failures += 1
            return f"its process cannot be started: {error}"
        with contextlib.ExitStack() as afterwards:
            async with trio.open_nursery() as nursery:
                link = self.link = Link(child, self, nursery, self._owner.clock)
                afterwards.callback(link.close)
                try:
                    await self._serve(link)
                except OSError as error:
                    link.fail(f"the system refused it memory or files: {error}")
                finally:
                    link.fail(None)
        with trio.move_on_after(_EXIT_SECONDS):
            while not child.ended:
                await trio.sleep(0.005)
        fault = link.fault or child.exit_reason()
        self._child = None
        child.close(wait=False)
        if (model := self._loading) is not None and not model.version:
            model.crashes[self] += 1
            if model.crashes[self] >= _LOAD_ATTEMPTS:
                model.refusals[self] = DeviceError(f"device {self.info} cannot load {model.name!r}: {fault}")
                self.failures = 0
        self._loading = None
        return fault

    async def _serve(self, link: Link) -> None:
        settings = self._settings
        start = Start(self.info, self._opener, settings.queues, settings.audit_interval)
        self.queues = await link.ask(start, settings.start_timeout, "starting")
        self.depth = self.queues * BATCHES_PER_QUEUE
        self.workers = (self.workers + [Worker() for _ in range(self.queues)])[: self.queues]
        await link.connect(self.workers, settings.start_timeout, settings.batch_timeout)
        while True:
            await trio.lowlevel.checkpoint()
            self._chores = trio.Event()
            models = self._owner.models
            self._retire_all_but(models)
            self._apply_upgrades()
            self._in_fp32 &= {model.serial for model in models}
            missing = [model for model in models if model not in self.instances and self not in model.refusals]
            if self.state not in ("starting", "ready") and not any(model.version for model in missing):
                self._become_ready()
            if instance := next((instance for instance in self._retired if instance.idle), None):
                await link.ask(Unload(instance.key), settings.start_timeout, "unloading a network")
                self._retired.remove(instance)
                instance.close()
            elif missing:
                await self._load(link, max(missing, key=lambda model: bool(model.version)))
            else:
                if self.state == "starting":
                    self._become_ready()
                await self._chores.wait()

    def _become_ready(self) -> None:
        self.state = "ready"
        log().info("device_ready", device=str(self.info), pid=self.link and self.link.child.pid, queues=self.queues)
        self._owner.device_changed()

    async def _load(self, link: Link, model: Model) -> None:
        settings, self._loading = self._settings, model
        precision = "fp32" if model.serial in self._in_fp32 else settings.precision
        command = Load(next(self._keys), precision, settings.max_batch, settings.kernels)
        with system.anonymous_file("slots") as file:
            files = model.packed.fileno(), file.fileno()
            reply = await link.ask(command, settings.build_timeout, "building a network", files)
            if isinstance(reply, Refused):
                self._loading = None
                reason = f"device {self.info} cannot run {model.name!r}: {reply.reason}"
                if model.version:
                    link.fail(reason)
                else:
                    model.refusals[self] = (NetworkError if reply.bad_network else DeviceError)(reason)
                    self._owner.device_changed()
                return
            slots = Slots(file.fileno(), model.network, reply.max_batch, self.depth)
        self._loading = None
        instance = self.instances[model] = ModelInstance(command.key, model, reply, slots)
        self._report_compromises(model, reply.compromises)
        self._owner.scheduler.attach(model, self, self._costs(instance), self._owner.clock())
        self._owner.device_changed()

    def _costs(self, new: ModelInstance) -> Costs:
        """Timings taken at a swap, among the old version's batches, are worth less than those of the old version."""

        def kind(instance: ModelInstance) -> tuple[object, ...]:
            model, ready = instance.model, instance.ready
            return model.name, model.network._graph.flops, ready.precision, ready.max_batch, ready.building

        for old in self.instances.values():
            if self in old.model.costs and old is not new and kind(old) == kind(new):
                return old.model.costs[self]
        return Costs(new.ready.timings, new.ready.max_batch)

    def _retire(self, model: Model) -> None:
        self._owner.scheduler.detach(model, self)
        self._retired.append(self.instances.pop(model))

    def _retire_all_but(self, models: list[Model]) -> None:
        for model in self.instances.keys() - models:
            self._retire(model)

    def mark_unhealthy(self, instance: ModelInstance, reason: str) -> None:
        """The device got a position wrong. fp16 gives way to fp32; in fp32 the process is replaced, or worse."""
        if instance.unhealthy or self.link is None or self.instances.get(instance.model) is not instance:
            return
        instance.unhealthy = True
        model = instance.model
        if instance.ready.precision == "fp16":
            log().warning("dropping_to_fp32", device=str(self.info), network=model.name, reason=reason)
            self._in_fp32.add(model.serial)
            self._retire(model)
            self.notify()
            return
        now = self._owner.clock()
        self._condemned = now - self._mismatched_at < self._settings.quarantine_time
        self._mismatched_at = now
        self.link.fail(f"it gave a wrong result for {model.name!r}: {reason}")

    def mismatched(self, mismatch: Mismatch) -> None:
        for instance in list(self.instances.values()):
            if instance.key == mismatch.key:
                self.mark_unhealthy(instance, mismatch.reason)

    def noticed(self, notice: Notice) -> None:
        """Each warning is logged once for a network's name, whichever devices, processes and versions repeat it."""
        keys = {instance.key: instance.model for instance in (*self.instances.values(), *self._retired)}
        if (model := keys.get(notice.key, self._loading)) is not None and notice.text not in model.warnings:
            model.warnings.add(notice.text)
            log().warning("network_warning", device=str(self.info), network=model.name, reason=notice.text)

    def upgraded(self, upgrade: Upgraded) -> None:
        """Faster kernels have taken over, so what was learnt of the old ones' times is of no more use."""
        self._upgrades[upgrade.key] = upgrade.ready
        self.notify()

    def _apply_upgrades(self) -> None:
        upgrades, self._upgrades = self._upgrades, {}
        for model, instance in self.instances.items():
            if (ready := upgrades.get(instance.key)) is not None:
                self._report_compromises(model, [x for x in ready.compromises if x not in instance.ready.compromises])
                instance.ready = ready
                self._owner.scheduler.attach(model, self, Costs(ready.timings, ready.max_batch), self._owner.clock())
                self._owner.device_changed()

    def _report_compromises(self, model: Model, compromises: list[str]) -> None:
        for compromise in compromises:
            log().warning("network_limited", device=str(self.info), network=model.name, reason=compromise)

    def on_batch_done(self, flight: InFlightBatch, seconds: float, finite: bool) -> None:
        self.failures = 0
        self._owner.on_batch_done(self, flight, seconds, finite)
        if self._retired:
            self.notify()

    def lost(self, in_flight: list[InFlightBatch]) -> None:
        # A process killed while it had nothing to do tells nothing about the device.
        self.failures += bool(in_flight) or self.state != "ready" or self._loading is not None
        if self.state != "quarantined":
            self.state = "restarting"
        self.link = None
        self._retire_all_but([])
        self._owner.lost(self, in_flight)
        for instance in self._retired:
            instance.unhealthy = True
            instance.close()
        self._retired.clear()
