"""Carries out the scheduler's decisions on trio's thread, and hands each batch's results to its requests."""

import math
import time
from collections.abc import Callable
from typing import cast

import trio

from clpool.api.alarm import Alarm
from clpool.api.lifecycle import Lifecycle
from clpool.api.request import Flow, Request
from clpool.api.result import Result, failure, out_of_memory
from clpool.errors import DeadlineExceeded, DeviceError, Error
from clpool.pool.batches import Chunk
from clpool.pool.health import blame_for_crash
from clpool.pool.history import History
from clpool.pool.instance import ModelInstance
from clpool.pool.link import InFlightBatch, Link, Wait
from clpool.pool.model import Model
from clpool.pool.polling import Polling
from clpool.pool.retries import Retries
from clpool.pool.scheduler import Scheduler
from clpool.pool.settings import Settings
from clpool.pool.supervisor import Supervisor

_TIMER_SECONDS = 1e-3  # trio's timers are no finer than this, so the end of a hold is polled for
_NAP_SECONDS = 1e-4


class Dispatcher(Lifecycle[Model]):
    def __init__(self, settings: Settings, nursery: trio.Nursery) -> None:
        super().__init__(nursery, "pool")
        self.scheduler = Scheduler(settings.max_outstanding, settings.max_outstanding_bytes, self.clock)
        self.admission = self.scheduler.admission
        self.devices: list[Supervisor] = []
        self.models: list[Model] = []
        """All that the devices should hold: those serving, being loaded, pinned, or still answering requests."""
        self.history = History(self.clock())
        self.changed = trio.Event()
        """Set and replaced when a device's state or networks change."""
        self.lone: Supervisor | None = None
        """The device with the latest batch, if that held the only request in the pool."""
        self.polled: Link | None = None
        """The link that has the latest batch, if that should end soon enough to poll for."""
        self.polling = Polling(bool(settings.spin))
        self.answered_at = -math.inf
        """When a batch last answered a position at its first attempt."""
        self.clear_cache: Callable[[], object] = tuple
        self._retries = Retries(self, nursery)
        self._alarm = Alarm()
        self._wanted = self._answered = self._delivering = False
        self._poll_until = -math.inf
        nursery.start_soon(self._run)

    def track(self, request: Request[Model]) -> None:
        Lifecycle.track(self, request)
        request.model.users += 1

    def enqueue(self, request: Request[Model]) -> None:
        """A full batch leaves now. Less waits until the other tasks that can run have had their turn to add to it."""
        if len(self.requests) == 1 and self._send_ahead(request):
            return
        self.admission.submit(request)
        queue = request.model
        # The queue has just reached a full batch, or holds all the callers that there have lately been.
        if queue.queued >= queue.full > queue.queued - request.rows or request.rows >= queue.full:
            self._pump(more_coming=True)
        if not self._wanted and (self.scheduler.active or self.admission.shed):
            self.wake()

    def _send_ahead(self, request: Request[Model]) -> bool:
        """A lone caller's request that is like its last one starts at once, and is accounted for while it runs."""
        device, link, model, rows = self.lone, self.polled, request.model, request.rows
        if device is None or link is None or device.batches or self._delivering or request.flow is not None:
            return False
        if rows != model.full or rows != model.peak_rows or model.peak_callers != 1 or len(model.costs) != 1:
            return False
        costs = model.costs.get(device)
        if costs is None or rows > costs.max_batch or not self.admission.has_room(rows, request.row_bytes):
            return False
        instance, now, started = device.instances[model], request.arrived, time.perf_counter()
        wait = Wait(device.spin, started + 2 * device.spin, True)
        worker, slots = link.launch([Chunk(request, 0, rows, 0)], rows, instance, wait)
        self.history.host_seconds += time.perf_counter() - started
        self.admission.submit(request)
        link.expect(worker, InFlightBatch(self.scheduler.start(model, device, rows, now), instance, *slots, now))
        if device.free_at - now >= device.spin:
            self.polled = None
        return True

    def _withdraw(self, request: Request[Model], outcome: Result | Error) -> None:
        self.scheduler.withdraw(request)
        self._retries.forget(request)
        request.results = None
        if not isinstance(outcome, Result) and request.counted:
            self.history.failed += request.callers
        if self.scheduler.active or self.admission.shed:
            self.wake()
        self.release(request.model)

    def release(self, model: Model, users: int = 1) -> None:
        model.users -= users
        if model.replaced and not model.users:
            self.unload(model)

    def unload(self, model: Model) -> None:
        if model in self.models:
            self.models.remove(model)
            model.packed.close()
            self._notify_devices()

    def refuse_more(self) -> None:
        super().refuse_more()
        self.changed.set()

    def close(self) -> None:
        super().close()
        for model in list(self.models):
            self.unload(model)

    def wake(self) -> None:
        """Have the dispatcher's task start what batches it can."""
        self._wanted = True
        self._alarm.ring()

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        while True:
            if self._wanted:
                await trio.lowlevel.checkpoint()
            elif self.scheduler.held_until < math.inf:
                await self._hold(self.scheduler.held_until - self.clock())
            elif self.polling.go_on(self._poll_until):
                await trio.lowlevel.checkpoint()
            else:
                await self._alarm.wait()
            if self._answered:
                # The callers just answered run in this same round of the loop, and some of them after this task.
                await trio.lowlevel.checkpoint()
            self._wanted = self._answered = False
            self._pump(more_coming=False)

    async def _hold(self, seconds: float) -> None:
        if seconds > 2 * _TIMER_SECONDS:
            with trio.move_on_after(seconds - _TIMER_SECONDS):
                await self._alarm.wait()
            return
        if not self.polling.go_on(math.inf):
            time.sleep(_NAP_SECONDS)  # which lets go of the GIL
        await trio.lowlevel.checkpoint()

    def _pump(self, more_coming: bool) -> None:
        admission = self.admission
        if self._delivering:
            return
        while admission.shed:
            self.end(admission.shed.pop(), DeadlineExceeded("the server is too busy to answer in the time left"))
        now = self.clock()
        if self._retries.waiting:
            self._retries.start(now)
        for batch in self.scheduler.poll(now, more_coming):
            device = cast(Supervisor, batch.device)
            assert device.link is not None
            lone = batch.rows == admission.rows and batch.queue.callers == len(batch.chunks) == 1
            self.lone = device if lone else None
            soon, started = device.free_at - now < device.spin, time.perf_counter()
            spin = device.spin if (lone and soon) or self._polls_for(device, batch.rows) else 0
            if soon and spin:
                self.polled, wait = device.link, Wait(spin, started + 2 * spin, lone and batch.queue.peak_callers <= 1)
            else:
                self.polled, wait = None, Wait(spin, -math.inf, False)
            self._poll_until = -math.inf
            device.link.send(batch, device.instances[cast(Model, batch.queue)], now, wait)
            self.history.host_seconds += time.perf_counter() - started

    def _polls_for(self, device: Supervisor, rows: int) -> bool:
        """Polling takes a core from a CPU device. There, it pays only if all of a server's callers wait for a batch."""
        return device.info.type != "cpu" or (
            rows == self.admission.rows and self.scheduler.host.remote and self.polling.enabled
        )

    def on_batch_done(self, device: Supervisor, sent: InFlightBatch, seconds: float, finite: bool) -> None:
        now = self.clock()
        self.scheduler.finish(sent.batch, seconds, now)
        if (
            self.scheduler.host.remote
            and device.spin
            and not device.batches
            and self._polls_for(device, sent.batch.rows)
        ):
            self._poll_until = time.perf_counter() + device.spin  # for the callers, while the device idles
            self.wake()
        if sent.batch is not self._retries.batch:
            self._hand_out(sent, seconds, finite, now)
        else:
            self._retries.on_batch_done(sent, seconds, now)
            if sent.instance.model.precision.review(now):
                self.move_to_fp32(sent.instance.model, "most of its real inputs overflow fp16")
        if self.scheduler.active or self.admission.shed or self._retries.waiting:
            self._pump(more_coming=True)
            self._answered = True
            self.wake()

    def _hand_out(self, sent: InFlightBatch, seconds: float, finite: bool, now: float) -> None:
        batch, instance, input_slot, output_slot, sent_at = sent
        history, model, started = self.history, instance.model, time.perf_counter()
        chunks = [chunk for chunk in batch.chunks if not chunk.request.ended]
        suspect: dict[Chunk, list[int]] = {}
        if instance.unhealthy:
            for chunk in chunks:
                chunk.request.keep_data()
                self.scheduler.requeue(chunk)
            chunks = []
        else:
            instance.scatter(output_slot, batch.chunks, lend=finite)
            if not finite:
                suspect = instance.suspect_rows(input_slot, output_slot, batch)
                for chunk in suspect:
                    chunk.request.keep_data()
        instance.release(input_slot, output_slot)
        if suspect:
            chunks = self._set_aside(instance, chunks, suspect, now)
        elif chunks:  # one request stands for the batch, as this is the hot path
            self._count(model, chunks[history.batches % len(chunks)].request.flow, len(chunks), 0, now)
        self._delivering = True  # results may still lie in the slot, so no batch may start
        try:
            if answered := self.answer(model, chunks, now):
                self.answered_at = now
        finally:
            self._delivering = False
        history.host_seconds += time.perf_counter() - started
        if batch.chunks:
            history.add_batch(now, batch, answered, sent_at - batch.chunks[0].request.arrived, seconds)

    def _set_aside(
        self, instance: ModelInstance, chunks: list[Chunk], suspect: dict[Chunk, list[int]], now: float
    ) -> list[Chunk]:
        """Hand the chunks that have suspect rows to the retries. Returns the others."""
        sound = []
        for chunk in chunks:
            request, rows = chunk.request, suspect.get(chunk, [])
            if not chunk.first:
                overflowed = instance.ready.precision == "fp16" and 2 * len(rows) > chunk.rows
                self._count(instance.model, request.flow, not overflowed, overflowed, now)
            if rows and request.results is not None:
                self._retries.set_aside(chunk, rows)
            else:
                sound.append(chunk)
        return [chunk for chunk in sound if not chunk.request.ended]

    def _count(self, model: Model, flow: Flow | None, good: int, overflowed: int, now: float) -> None:
        if model.precision.count(flow, good, overflowed, now):
            self._notify_devices()

    def move_to_fp32(self, model: Model, reason: str) -> None:
        """Its PrecisionPolicy has just begun a spell in fp32."""
        model.warn_once("dropping_to_fp32", reason)
        self._notify_devices()

    def device_proved_wrong(self) -> None:
        self.clear_cache()
        self._retries.device_proved_wrong()

    def _notify_devices(self) -> None:
        for device in self.devices:
            device.notify()

    def answer(self, model: Model, chunks: list[Chunk], now: float) -> int:
        """These chunks of living requests are in their `results`. Returns their rows."""
        done: list[Request[Model]] = []
        starved: list[Request[Model]] = []
        rows = size = callers = 0
        for chunk in chunks:
            request = chunk.request
            if request.results is None:
                starved.append(request)
                continue
            if request.crashes and chunk.first <= request.lost_row < chunk.first + chunk.rows:
                request.crashes, request.suspect = 0, False
            rows += chunk.rows
            size += chunk.rows * request.row_bytes
            request.left -= chunk.rows
            request.held -= chunk.rows
            if not request.held:
                callers += request.callers
                if not request.left:
                    request.ended = True
                    done.append(request)
        if chunks and (admitted_at := chunks[0].request.admitted_at) is not None:
            self.admission.observe_stay(now - admitted_at)
        self.admission.release(model, rows, size, callers)
        self._complete(model, done, now)
        for request in starved:
            self.end(request, out_of_memory(request.rows))
        return rows

    def succeed(self, request: Request[Model]) -> None:
        """For a living request whose `results` are whole, and which holds no room."""
        request.ended = True
        self._complete(request.model, [request], self.clock())

    def _complete(self, model: Model, requests: list[Request[Model]], now: float) -> None:
        counted = [request for request in requests if request.counted]
        self.history.add_requests(sum([x.callers for x in counted]), [now - x.arrived for x in counted])
        for request in requests:
            outcome: Result | Error = request.results  # type: ignore[assignment]
            request.results = None
            if request.finish is not None:
                try:
                    outcome = request.finish(cast(Result, outcome))
                except Exception as error:
                    outcome = failure(error, request.rows)
            self.deliver(request, outcome)
        self.release(model, len(requests))

    def lost(self, device: Supervisor, in_flight: list[InFlightBatch]) -> bool:
        """Run a dead process's batches again. Returns whether a request took the blame, and so failed."""
        now, alone = self.clock(), device.reserved
        chunks: list[Chunk] = []
        self.polled = None
        for sent in in_flight:
            self.scheduler.finish(sent.batch, None, now)
            if sent.batch is self._retries.batch:
                self._retries.lost()
            else:
                chunks += [chunk for chunk in sent.batch.chunks if not chunk.request.ended]
        first_rows: dict[Request[Model], int] = {}
        for chunk in chunks:
            self.scheduler.requeue(chunk)
            chunk.request.keep_data()
            first_rows[chunk.request] = min(chunk.first, first_rows.get(chunk.request, chunk.first))
        self.history.retried += len(chunks)
        guilty = [request for request, first in first_rows.items() if blame_for_crash(request, first, alone)]
        for request in guilty:
            self.end(request, DeviceError(f"the request brought a device process down {request.crashes} times"))
        self.wake()
        return bool(guilty)

    def device_changed(self) -> None:
        in_service = {device for device in self.devices if device.state != "quarantined"}
        for model in self.models:
            if model.version and model.refusals and in_service <= model.refusals.keys():
                # Its requests would wait for ever. Now these devices must either load it or go out of service.
                model.refusals.clear()
                model.optional.clear()
                self._notify_devices()
        error = self.no_device() if all(device.state == "quarantined" for device in self.devices) else None
        if not self.closing:
            self.refusal = error
        if error is not None:
            self.fail_all(error)
        self.changed.set()
        self.changed = trio.Event()
        self.wake()

    def no_device(self) -> DeviceError:
        faults = "; ".join(
            f"device {device.info}: {device.last_fault}" for device in self.devices if device.state == "quarantined"
        )
        return DeviceError(f"no device is left. {faults}")
