"""Carries out the scheduler's decisions on trio's thread, and hands each batch's results to its requests."""

import math
import time
from typing import cast

import trio

from clpool.api.alarm import Alarm
from clpool.api.lifecycle import Lifecycle
from clpool.api.request import Request
from clpool.api.result import Result, out_of_memory
from clpool.errors import DeadlineExceeded, DeviceError, Error
from clpool.ipc import system
from clpool.pool.batches import Chunk
from clpool.pool.history import History
from clpool.pool.link import InFlightBatch
from clpool.pool.model import Model
from clpool.pool.nonfinite import NonFiniteHandler, bad_rows
from clpool.pool.scheduler import Scheduler
from clpool.pool.settings import Settings
from clpool.pool.supervisor import Supervisor

# A request that was on a device when it went down is run again. The second time makes it a suspect, which runs alone.
_CRASHES_TO_SUSPECT = 2
_CRASHES_TO_FAIL = 4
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
        self.spins = bool(settings.spin)
        """Whether to keep the core while a batch is held. Otherwise it naps, which also lets go of the GIL."""
        self._non_finite = NonFiniteHandler(self, nursery)
        self._alarm = Alarm()
        self._wanted = self._answered = False
        nursery.start_soon(self._run)

    def track(self, request: Request[Model]) -> None:
        Lifecycle.track(self, request)
        request.model.users += 1

    def enqueue(self, request: Request[Model]) -> None:
        """A full batch leaves now. Less waits until the other tasks that can run have had their turn to add to it."""
        self.admission.submit(request)
        queue = request.model
        # The queue has just reached a full batch, or holds all the callers that there have lately been.
        if queue.queued >= queue.full > queue.queued - request.rows or request.rows >= queue.full:
            self._pump(more_coming=True)
        if not self._wanted and (self.scheduler.active or self.admission.shed):
            self.wake()

    def _withdraw(self, request: Request[Model], outcome: Result | Error) -> None:
        self.scheduler.withdraw(request)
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
            for device in self.devices:
                device.notify()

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
            elif self.scheduler.held_until == math.inf:
                await self._alarm.wait()
            else:
                await self._hold(self.scheduler.held_until - self.clock())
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
        if self.spins:
            system.yield_core()
        else:
            time.sleep(_NAP_SECONDS)
        await trio.lowlevel.checkpoint()

    def _pump(self, more_coming: bool) -> None:
        admission = self.admission
        while admission.shed:
            self.end(admission.shed.pop(), DeadlineExceeded("the server is too busy to answer in the time left"))
        now = self.clock()
        for batch in self.scheduler.poll(now, more_coming):
            device = cast(Supervisor, batch.device)
            assert device.link is not None
            lone = batch.rows == admission.rows and batch.queue.callers == len(batch.chunks) == 1
            self.lone = device if lone else None
            spin = device.spin if lone and batch.expected < device.spin else 0
            started = time.perf_counter()
            device.link.send(batch, device.instances[cast(Model, batch.queue)], spin, now)
            self.history.host_seconds += time.perf_counter() - started

    def poll_lone(self) -> None:
        """Poll for the answer to the only request in the pool, if it should come sooner than a sleep would end."""
        device = self.lone
        if device is None or device.link is None or not len(self.requests) == len(device.batches) == 1:
            return
        if device.batches[0].expected < device.spin:
            device.link.spin(device.spin)

    def on_batch_done(self, device: Supervisor, sent: InFlightBatch, seconds: float, finite: bool) -> None:
        batch, instance, input_slot, output_slot, sent_at = sent
        scheduler, history, now = self.scheduler, self.history, self.clock()
        started = time.perf_counter()
        scheduler.finish(batch, seconds, now)
        chunks = [chunk for chunk in batch.chunks if not chunk.request.ended]
        if instance.unhealthy:
            for chunk in chunks:
                chunk.request.keep_data()
                scheduler.requeue(chunk)
            chunks = []
        else:
            instance.scatter(output_slot, batch.chunks)
        if not finite:
            chunks = [chunk for chunk in chunks if not self._set_aside(device, sent, chunk)]
        instance.release(input_slot, output_slot)
        answered = self.answer(instance.model, chunks, now)
        instance.rows_served += answered
        history.host_seconds += time.perf_counter() - started
        if batch.chunks:
            history.add_batch(now, batch, answered, sent_at - batch.chunks[0].request.arrived, seconds)
        if scheduler.active or self.admission.shed:
            self._pump(more_coming=True)
            self._answered = True
            self.wake()

    def _set_aside(self, device: Supervisor, sent: InFlightBatch, chunk: Chunk) -> bool:
        if chunk.request.results is None or not (bad := bad_rows(chunk)):
            return False
        chunk.request.keep_data()
        self._non_finite.open(device, sent.instance, chunk, bad)
        return True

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
                except MemoryError:
                    outcome = out_of_memory(request.rows)
            self.deliver(request, outcome)
        self.release(model, len(requests))

    def lost(self, device: Supervisor, in_flight: list[InFlightBatch]) -> None:
        now, alone = self.clock(), device.reserved
        chunks = [chunk for sent in in_flight for chunk in sent.batch.chunks if not chunk.request.ended]
        for sent in in_flight:
            self.scheduler.finish(sent.batch, None, now)
        first_rows: dict[Request[Model], int] = {}
        for chunk in chunks:
            self.scheduler.requeue(chunk)
            first_rows[chunk.request] = min(chunk.first, first_rows.get(chunk.request, chunk.first))
        self.history.retried += len(chunks)
        for request, first in first_rows.items():
            request.keep_data()
            request.lost_row = first
            if alone or not request.suspect:
                request.crashes += 1
            request.suspect = request.crashes >= _CRASHES_TO_SUSPECT
            if request.crashes >= _CRASHES_TO_FAIL:
                # The device was not to blame, for all but one: so one that fails everything is still quarantined.
                device.failures = max(1, device.failures - _CRASHES_TO_FAIL + 1)
                self.end(request, DeviceError(f"the request brought a device process down {request.crashes} times"))
        self.wake()

    def device_changed(self) -> None:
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
