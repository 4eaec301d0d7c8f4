"""Keeps one device in service: starts its process, tests it when in doubt, and replaces it. DeviceHealth decides."""

import contextlib
import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Protocol

import trio

from clpool.api.polling import Poller
from clpool.api.statistics import NetworkStatistics, State, WorkerStatistics
from clpool.device.backend import open_backend
from clpool.device.discovery import DeviceInfo
from clpool.device.drivers import start_driver_process
from clpool.device.messages import Done, Mismatch, Opener, SelfTest, SelfTested, Start, Upgraded
from clpool.errors import DeviceError
from clpool.ipc.subprocess import Child
from clpool.log import log
from clpool.pool import loading
from clpool.pool.batches import DeviceState
from clpool.pool.health import DeviceHealth, HealthLimits
from clpool.pool.link import InFlightBatch, Link, Worker
from clpool.pool.model import InstanceHandle, Model
from clpool.pool.request import Request
from clpool.pool.settings import Settings

_EXIT_SECONDS = 30.0  # for a killed process. Only a stuck driver keeps one for longer
_POLL_SECONDS = 0.005
_SHORTAGE_SECONDS = 2.0  # the longest wait after the host ran out of files or memory, which is no fault of the device
_SELF_TEST_SHARE = 0.01  # of the time, at most, unless that would leave a doubt open for longer than this:
_MAX_SELF_TEST_GAP = 10.0


class Owner(loading.Owner, Protocol):
    poller: Poller

    def on_batch_done(self, device: "Supervisor", sent: InFlightBatch, done: Done) -> None: ...
    def abandon(self, in_flight: list[InFlightBatch], error: DeviceError) -> None: ...
    def lost(self, device: "Supervisor", in_flight: list[InFlightBatch]) -> tuple[list[Request[Model]], bool]: ...
    def device_proved_wrong(self) -> None: ...
    def move_to_fp32(self, model: Model, reason: str) -> None: ...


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
        self.health = DeviceHealth(
            HealthLimits(settings.max_failures, settings.restart_delay, settings.quarantine_time)
        )
        self.loader = loading.ModelLoader(self, info, self.health, settings, owner, self.notify)
        self.instances = self.loader.instances
        self.link: Link | None = None
        self.workers: list[Worker] = []
        self.spin = settings.spin if info.type != "numpy" and info.compute_units > 1 else 0.0
        """Polling takes a core. A CPU device has one to spare during a batch this short, unless it has only one."""
        self.restarts = 0
        self.last_fault: str | None = None
        self._settings = settings
        self._owner = owner
        self._opener = opener
        self._child = child
        self._chores = trio.Event()
        self._refuses_load = self._shortage = False
        self._doubted: dict[InstanceHandle, trio.Event] = {}
        """Those due for a self-test, each with the event that is set after it."""
        self._next_self_test = -math.inf
        self._lost_requests: list[Request[Model]] = []
        self._lost_at = -math.inf

    @property
    def state(self) -> State:
        return self.health.state

    def notify(self) -> None:
        """There may be something to load, unload or test."""
        self._chores.set()
        self._owner.poller.interrupt()

    def quarantine(self, reason: str) -> None:
        if self.link is not None:
            self.health.condemn()
            self.link.fail(reason)

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        while True:
            self._shortage = False
            self.last_fault = await self._use_a_process()
            delay, quarantined = self.health.restart_delay()
            if self._shortage:
                delay = min(delay, _SHORTAGE_SECONDS)
            if quarantined:
                log().error("device_quarantined", device=str(self.info), reason=self.last_fault, seconds=delay)
            else:
                log().warning("device_failed", device=str(self.info), reason=self.last_fault, restart_in=delay)
            self._owner.device_changed()
            await trio.sleep(delay)
            self.restarts += 1

    def close(self) -> None:
        """After `run` has ended, or if it never began."""
        self.health.close()
        if self._child is not None:
            self._child.close()

    async def _use_a_process(self) -> str:
        """Serve until the process fails, and say how it did."""
        try:
            child = self._child = self._child or start_driver_process("clpool.device.worker:main")
        except OSError as error:
            self._shortage = True
            self.health.lost()
            return f"its process cannot be started: {error}"
        with contextlib.ExitStack() as afterwards:
            async with trio.open_nursery() as nursery:
                link = self.link = Link(child, self, nursery, self._owner.clock, self._owner.poller)
                afterwards.callback(link.close)
                try:
                    await self._serve(link)
                except OSError as error:
                    self._shortage = True
                    link.fail(f"the system refused it memory or files: {error}")
                finally:
                    link.fail(None)
        give_up = time.monotonic() + _EXIT_SECONDS
        while not child.ended and time.monotonic() < give_up:
            await trio.sleep(_POLL_SECONDS)
        if not child.ended:  # a dying process's transfers may still write to its callers' arenas
            self._owner.abandon(link.lost, DeviceError(f"device {self.info} is stuck in its driver with this request"))
        self._run_again(link.lost)
        fault = link.fault or child.exit_reason()
        self._child = None
        child.close(wait=False)
        if self.loader.loading is not None and self._refuses_load:
            model, purpose, _ = self.loader.loading
            self.loader.refuse(model, purpose, DeviceError(f"device {self.info} cannot load {model.name!r}: {fault}"))
        self.loader.loading = None
        return fault

    async def _serve(self, link: Link) -> None:
        settings = self._settings
        start = Start(self.info, self._opener, settings.queues, settings.audit_interval)
        queues, spare = await link.ask(start, settings.start_timeout, "starting")
        self.use_queues(queues)
        self.workers = (self.workers + [Worker() for _ in range(queues + spare)])[: queues + spare]
        await link.connect(self.workers, settings.start_timeout, settings.batch_timeout)
        while True:
            await trio.lowlevel.checkpoint()
            self._chores = trio.Event()
            if (until := await self._do_a_chore(link)) is not None:
                with trio.move_on_at(until):
                    await self._chores.wait()

    async def _do_a_chore(self, link: Link) -> float | None:
        """With nothing to do now, it returns the time to look again."""
        loader, now = self.loader, self._owner.clock()
        loader.tidy()
        load = loader.next_load()
        required = load is not None and (load[1] == "serve" or self.state == "starting")
        if self.state != "ready" and not required:
            self.health.ready()
            log().info("device_ready", device=str(self.info), pid=link.child.pid, queues=self.queues)
            self._owner.device_changed()
        if await loader.unload_one(link):
            return None
        if self._doubted and now >= self._next_self_test:
            await self._self_test(link)
        elif load is None:
            return min(loader.next_promotion(), self._next_self_test if self._doubted else math.inf)
        elif required or self._lost_requests_settled(now):
            await loader.load(link, *load)
        else:
            return now + _POLL_SECONDS
        return None

    def _lost_requests_settled(self, now: float) -> bool:
        """A load that can wait does so after a crash, so that the next crash has only one possible cause."""
        if now - self._lost_at < self._settings.start_timeout and any(
            request.crashes and not request.ended for request in self._lost_requests
        ):
            return False
        self._lost_requests.clear()
        return True

    def doubt(self, instance: InstanceHandle) -> None:
        """It gave a suspect result. A self-test will tell whether the device or the input is at fault."""
        if instance not in self._doubted:
            self._doubted[instance] = trio.Event()
            self.notify()

    async def wait_tested(self) -> None:
        """Until the present doubts have been settled."""
        for tested in list(self._doubted.values()):
            await tested.wait()

    async def _self_test(self, link: Link) -> None:
        instance, started = next(iter(self._doubted)), self._owner.clock()
        if instance in self.loader.in_use():
            reply: SelfTested = await link.ask(SelfTest(instance.key), self._settings.build_timeout, "testing itself")
            now = self._owner.clock()
            if reply.problem is None:
                self._next_self_test = now + min(_MAX_SELF_TEST_GAP, (now - started) / _SELF_TEST_SHARE)
            else:
                self._proved_wrong(instance, reply.problem)
        if (tested := self._doubted.pop(instance, None)) is not None:
            tested.set()

    def _proved_wrong(self, instance: InstanceHandle, reason: str) -> None:
        if self.link is None or instance not in self.loader.in_use():
            return
        model, instance.unhealthy = instance.model, True
        self._owner.device_proved_wrong()
        if self.health.proved_wrong(model.serial, instance.ready.precision, self._owner.clock()) == "demote":
            log().warning("dropping_to_fp32", device=str(self.info), network=model.name, reason=reason)
            self.loader.retire(model)
            self.notify()
        else:
            self.link.fail(f"it gave a wrong result for {model.name!r}: {reason}")

    def mismatched(self, mismatch: Mismatch) -> None:
        if (instance := next((x for x in self.loader.in_use() if x.key == mismatch.key), None)) is None:
            return
        model, precision, flow = instance.model, instance.ready.precision, instance.audited_flow
        policy, now = model.precision, self._owner.clock()
        trusted = policy.trusts(flow, precision, now)
        warn = partial(model.warn_once, "network_warning", device=str(self.info), example=mismatch.reason)
        if mismatch.cause == "device":
            self._proved_wrong(instance, mismatch.reason)
        elif mismatch.cause == "rounding":
            warn("some inputs are ill-conditioned: in float32, their results depend on the order of the sums")
        elif mismatch.cause == "kernels" and policy.miscomputed(flow, now):
            self._stop_serving(instance, mismatch.reason)
        elif precision == "fp32":
            warn("some inputs lose too much accuracy in fp32, so the NumPy reference now answers their caller, slowly")
            policy.distrust(flow, precision, now)
        else:
            warn("some inputs lose too much accuracy in fp16")
            if policy.audit_failed(flow, now):
                self._owner.move_to_fp32(model, "its real inputs lose too much accuracy in fp16")
        if trusted and not policy.trusts(flow, precision, now):
            self._owner.clear_cache()

    def _stop_serving(self, instance: InstanceHandle, reason: str) -> None:
        """A new process would repeat the error, and the device's other networks have shown none."""
        instance.unhealthy = True
        self._owner.device_proved_wrong()
        error = loading.Miscomputed(
            f"device {self.info} has miscomputed {instance.model.name!r} with its {instance.ready.family} kernels:"
            f" {reason}. Earlier results may be wrong too; choose other kernels or devices, or update the driver"
        )
        self.loader.withdraw(instance, error)
        self.notify()

    def upgraded(self, upgrade: Upgraded) -> None:
        self.loader.upgraded(upgrade.key, upgrade.ready)

    def on_batch_done(self, sent: InFlightBatch, done: Done) -> None:
        self.health.served()
        if done.suspect:
            self.doubt(sent.instance)
        if sent.instance.model.precision.distrusted:
            rows = {*done.suspect, *_distrusted_rows(sent, self._owner.clock())}
            done = done._replace(suspect=sorted(rows - done.invalid.keys()))
        self._owner.on_batch_done(self, sent, done)
        if self.loader.retired:
            self.notify()

    def failed(self) -> None:
        self.link = None
        self.health.dying()
        self.loader.retire_all()
        while self._doubted:
            self._doubted.popitem()[1].set()

    def _run_again(self, in_flight: list[InFlightBatch]) -> None:
        self._lost_requests, request_failed = self._owner.lost(self, in_flight)
        self._lost_at = self._owner.clock()
        load = self.loader.loading.load if self.loader.loading else None
        self._refuses_load = self.health.lost(busy=bool(in_flight), loading=load, request_failed=request_failed)

    def statistics(self, utilization: float) -> list[WorkerStatistics]:
        """Any thread may call this."""
        networks = {
            model.name: NetworkStatistics(
                model.version, there.ready.precision, there.ready.family, there.ready.max_batch
            )
            for model, there in self.instances.copy().items()
            if model.version and not model.replaced
        }
        link, counts = self.link, [(worker.batches, worker.rows) for worker in self.workers[: self.queues]] or [(0, 0)]
        return [
            WorkerStatistics(
                device=self.info.name,
                device_index=self.info.index,
                platform=self.info.platform,
                queue=queue,
                pid=link.child.pid if link else None,
                state=self.state,
                batches=batches,
                rows=rows,
                utilization=utilization,
                restarts=self.restarts,
                last_fault=self.last_fault,
                networks=networks,
            )
            for queue, (batches, rows) in enumerate(counts)
        ]


def _distrusted_rows(sent: InFlightBatch, now: float) -> Iterator[int]:
    policy, row = sent.instance.model.precision, 0
    for chunk in sent.batch.chunks:
        if not policy.trusts(chunk.request.flow, sent.instance.ready.precision, now):
            yield from range(row, row + chunk.rows)
        row += chunk.rows
