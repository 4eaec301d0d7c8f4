"""Keeps the pool's networks loaded on one device, each in the precision that its health allows."""

import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from clpool.compiler.targets import kernels_in
from clpool.device.discovery import DeviceInfo
from clpool.device.messages import Load, Ready, Refused, Unload
from clpool.errors import DeviceError, NetworkError
from clpool.log import log
from clpool.pool.batches import DeviceState
from clpool.pool.costs import Costs
from clpool.pool.health import DeviceHealth, Loading
from clpool.pool.link import Link
from clpool.pool.model import InstanceHandle, Model
from clpool.pool.scheduler import Scheduler
from clpool.pool.settings import Settings

Purpose = Literal["serve", "add", "change precision", "retry"]
"""Why a network is loaded, the most urgent first: it serves already, it is new to this device, its precision should
change, or it runs in fp16 and has positions to run again in fp32."""

_RETRY_BATCH = 64


class Miscomputed(DeviceError):
    """Why a device has stopped serving one version of a network, for good."""


class Attempt(NamedTuple):
    model: Model
    purpose: Purpose
    load: Loading


class Owner(Protocol):
    scheduler: Scheduler
    models: list[Model]
    clock: Callable[[], float]
    clear_cache: Callable[[], object]

    def device_changed(self) -> None: ...


class ModelLoader:
    """The supervisor's task calls its async methods, one at a time. `notify` has it look for work."""

    def __init__(
        self,
        device: DeviceState,
        info: DeviceInfo,
        health: DeviceHealth,
        settings: Settings,
        owner: Owner,
        notify: Callable[[], None],
    ) -> None:
        self.instances: dict[Model, InstanceHandle] = {}
        """Those that the scheduler sends batches to."""
        self.retired: list[InstanceHandle] = []
        self.loading: Attempt | None = None
        self._device = device
        self._info = info
        self._health = health
        self._settings = settings
        self._owner = owner
        self._notify = notify
        self._keys = itertools.count()
        self._for_retries: dict[Model, InstanceHandle | Literal["wanted", "refused"]] = {}
        self._upgrades: dict[int, Ready] = {}
        """By key. One can overtake the handling of its own Load's reply, so they are applied between commands."""

    def in_use(self) -> list[InstanceHandle]:
        return [*self.instances.values(), *(x for x in self._for_retries.values() if isinstance(x, InstanceHandle))]

    def in_fp32(self, model: Model) -> InstanceHandle | None:
        """The instance for retries. If the network runs in fp16, the first call has one loaded."""
        if (instance := self.instances.get(model)) is None or instance.ready.precision == "fp32":
            return instance
        if model not in self._for_retries:
            self._for_retries[model] = "wanted"
            self._notify()
        found = self._for_retries[model]
        return found if isinstance(found, InstanceHandle) else None

    def refuses_fp32(self, model: Model) -> bool:
        return self._for_retries.get(model) == "refused"

    def tidy(self) -> None:
        """Retire the networks that have left the pool, and take up the upgrades that have come."""
        models = self._owner.models
        for model in self.instances.keys() - models:
            self.retire(model)
        for model in self._for_retries.keys() - models:
            self._retire_for_retries(model)
        self._health.keep_only({model.kind for model in models}, {model.serial for model in models})
        upgrades, self._upgrades = self._upgrades, {}
        for instance in self.in_use():
            if (ready := upgrades.get(instance.key)) is not None:
                self._report(instance.model, [x for x in ready.compromises if x not in instance.ready.compromises])
                instance.ready, instance.costs = ready, self._new_costs(ready)
                if self.instances.get(instance.model) is instance:
                    self._attach(instance)

    def upgraded(self, key: int, ready: Ready) -> None:
        self._upgrades[key] = ready
        self._notify()

    def next_load(self) -> tuple[Model, Purpose] | None:
        now = self._owner.clock()
        missing = [x for x in self._owner.models if x not in self.instances and self._device not in x.refusals]
        if missing:
            model = max(missing, key=lambda model: bool(model.version))
            return model, "serve" if model.version and self._device not in model.optional else "add"
        for model, instance in self.instances.items():
            if now < self._fp32_until(model):
                if instance.ready.precision == "fp16" and not instance.demoted:
                    return model, "change precision"
            elif instance.demoted:
                return model, "change precision"
        return next(((model, "retry") for model, found in self._for_retries.items() if found == "wanted"), None)

    def next_promotion(self) -> float:
        """When a network is next due to try fp16 again."""
        times = [self._fp32_until(model) for model, instance in self.instances.items() if instance.demoted]
        return min(times, default=math.inf)

    def _fp32_until(self, model: Model) -> float:
        return max(model.precision.demotion.until, self._health.fp32_until(model.serial))

    async def load(self, link: Link, model: Model, purpose: Purpose) -> None:
        """Whatever instance it replaces serves meanwhile."""
        settings = self._settings
        demoted = purpose != "retry" and self._owner.clock() < self._fp32_until(model)
        precision, max_batch, kernels = settings.precision, settings.max_batch, settings.kernels
        if demoted or purpose == "retry":
            precision, kernels = "fp32", kernels_in("fp32", kernels)
        if purpose == "retry":
            max_batch = min(_RETRY_BATCH, self.instances[model].ready.max_batch)
        load = Loading(model.serial, model.kind, precision, required=purpose == "serve")
        self.loading = Attempt(model, purpose, load)
        command = Load(next(self._keys), precision, max_batch, kernels, self._health.skip(load))
        reply = await link.ask(command, settings.build_timeout, "building a network", [model.packed.fileno()])
        self.loading = None
        if isinstance(reply, Refused):
            reason = f"device {self._info} cannot run {model.name!r}: {reply.reason}"
            if purpose == "serve":
                link.fail(reason)
            else:
                self.refuse(model, purpose, (NetworkError if reply.bad_network else DeviceError)(reason))
            return
        self._health.loaded(load)
        self._report(model, reply.compromises)
        self._device.use_queues(max(self._device.queues, reply.queues))
        instance = InstanceHandle(command.key, model, reply, self._costs(model, reply), reply.queues)
        if purpose == "retry":
            self._for_retries[model] = instance
            self._owner.device_changed()
        else:
            instance.demoted = demoted
            self._install(instance)

    def _install(self, instance: InstanceHandle) -> None:
        model, precision = instance.model, instance.ready.precision
        if (old := self.instances.get(model)) is not None:
            self.retire(model)
            if old.ready.precision == "fp16" and precision == "fp32":
                self._owner.clear_cache()
            elif old.ready.precision == "fp32" and precision == "fp16":
                log().info("returning_to_fp16", device=str(self._info), network=model.name)
            elif precision == "fp32":  # fp16 failed its check again
                self._health.demote(model.serial, self._owner.clock())
                instance.demoted = True
        if precision == "fp32":
            self._retire_for_retries(model)
        self.instances[model] = instance
        model.optional.discard(self._device)
        self._attach(instance)

    def refuse(self, model: Model, purpose: Purpose, error: NetworkError | DeviceError) -> None:
        """The device serves on without this load."""
        if purpose == "add":
            model.refusals[self._device] = error
            if model.version:
                self._report(model, [str(error)])
        else:
            self._report(model, [str(error)])
            if purpose == "retry":
                self._for_retries[model] = "refused"
            elif self._owner.clock() >= self._fp32_until(model):
                self._health.demote(model.serial, self._owner.clock())
            elif (instance := self.instances.get(model)) is not None:
                instance.demoted = True  # in name only, so that it is not tried again in this spell
        self._owner.device_changed()

    def withdraw(self, instance: InstanceHandle, error: Miscomputed) -> None:
        """Stop using an instance, and load no other for the same purpose."""
        model = instance.model
        serves = self.instances.get(model) is instance
        self._retire_for_retries(model)
        self._for_retries[model] = "refused"
        if serves:
            self.retire(model)
        self.refuse(model, "add" if serves else "retry", error)

    def _attach(self, instance: InstanceHandle) -> None:
        self._owner.scheduler.attach(instance.model, self._device, instance.costs, self._owner.clock())
        self._owner.device_changed()

    def _costs(self, model: Model, ready: Ready) -> Costs:
        """Timings taken at a swap, among the old version's batches, are worth less than those of the old version."""

        def kind(model: Model, ready: Ready) -> tuple[object, ...]:
            return model.kind, ready.precision, ready.max_batch, ready.building

        same = (old.costs for old in self.instances.values() if kind(old.model, old.ready) == kind(model, ready))
        return next(same, None) or self._new_costs(ready)

    def _new_costs(self, ready: Ready) -> Costs:
        return Costs(ready.timings, ready.max_batch, overlaps=self._info.type == "gpu" and self._device.queues > 1)

    def _report(self, model: Model, compromises: list[str]) -> None:
        for compromise in compromises:
            log().warning("network_limited", device=str(self._info), network=model.name, reason=compromise)

    def retire(self, model: Model) -> None:
        self._owner.scheduler.detach(model, self._device)
        self.retired.append(self.instances.pop(model))

    def _retire_for_retries(self, model: Model) -> None:
        if isinstance(found := self._for_retries.pop(model, None), InstanceHandle):
            self.retired.append(found)

    async def unload_one(self, link: Link) -> bool:
        """Whether there was a retired instance with no batch in flight."""
        if (instance := next((instance for instance in self.retired if not instance.batches), None)) is None:
            return False
        await link.ask(Unload(instance.key), self._settings.start_timeout, "unloading a network")
        self.retired.remove(instance)
        return True

    def retire_all(self) -> None:
        """The process is gone."""
        for model in list(self.instances):
            self.retire(model)
        for model in [model for model, found in self._for_retries.items() if found != "refused"]:
            self._retire_for_retries(model)
        self.retired.clear()
