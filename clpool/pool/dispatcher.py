"""Carries out the scheduler's decisions on trio's thread, and ends every request exactly once."""

import math
import time
from collections.abc import Callable
from typing import cast

import trio

from clpool.api.callbacks import Callback, Callbacks
from clpool.api.result import Result
from clpool.api.ticket import Ticket
from clpool.errors import DeadlineExceeded, DeviceError, Error, PoolClosed
from clpool.pool.history import History
from clpool.pool.link import InFlightBatch
from clpool.pool.model import Model
from clpool.pool.nonfinite import Inquest, bad_rows
from clpool.pool.request import Request
from clpool.pool.scheduler import Scheduler
from clpool.pool.settings import Settings
from clpool.pool.supervisor import Supervisor

UNANSWERED = "the pool closed before answering"

# A request that was on a device when it went down is run again. The second time makes it a suspect, which runs alone.
_CRASHES_TO_SUSPECT = 2
_CRASHES_TO_FAIL = 4


class Dispatcher:
    def __init__(self, settings: Settings, nursery: trio.Nursery) -> None:
        self.scheduler = Scheduler(settings.max_outstanding, settings.max_outstanding_bytes)
        self.devices: list[Supervisor] = []
        self.models: list[Model] = []
        """All that the devices should hold: those serving, being loaded, pinned, or still answering requests."""
        self.clock: Callable[[], float] = trio.lowlevel.current_clock().current_time
        self.history = History(self.clock())
        self.requests: set[Request] = set()
        self.refusal: Error | None = None
        """What new requests get, while there is no device or once the pool is closing."""
        self.closing = False
        self.changed = trio.Event()
        """Set and replaced when a device's state or networks change."""
        self.polled: Supervisor | None = None
        """The device with the latest batch, if that is alone in the pool and short enough to poll for."""
        self.callbacks = Callbacks(nursery, self._check_quiet)
        self._inquest = Inquest(self, nursery)
        self._sleeper: trio.lowlevel.Task | None = None
        self._wanted = self._answered = False
        self._alarm = trio.CancelScope()
        self._quiet = trio.lowlevel.ParkingLot()
        nursery.start_soon(self._run)
        nursery.start_soon(self._enforce_deadlines)

    def track(self, request: Request, timeout: float | None) -> None:
        """From here on the request is sure to end."""
        self.requests.add(request)
        request.lane.users += 1
        if timeout is not None:
            deadline = request.arrived + timeout
            self.scheduler.set_deadline(request, deadline)
            if deadline < self._alarm.deadline:
                self._alarm.deadline = deadline

    def enqueue(self, request: Request) -> None:
        """A full batch leaves now. Less waits until the other tasks that can run have had their turn to add to it."""
        scheduler, lane = self.scheduler, request.lane
        scheduler.submit(request)
        # The queue has just reached a full batch, or holds all the callers that there have lately been.
        if lane.queued >= lane.full > lane.queued - request.rows or request.rows >= lane.full:
            self._pump(more_coming=True)
        if scheduler.active and not self._wanted:
            self.wake()

    def end(self, request: Request, error: Error | None = None) -> None:
        """End a request with its results or with `error`, unless it has ended."""
        if request.ended:
            return
        self.scheduler.end(request)
        if error is not None:
            request.outcome = error
            self.history.failed += request.counted
            if self.scheduler.active or self.scheduler.newly_admitted:
                self.wake()
        else:
            results = cast(Result, request.results)
            request.outcome = request.finish(results) if request.finish else results
        request.data, request.results, request.finish = [], None, None
        self.requests.remove(request)
        if request.task is not None:
            trio.lowlevel.reschedule(request.task)
            request.task = None
        if request.on_admission is not None:
            self.notify_admitted(request)
        if (on_release := request.on_release) is not None:
            request.on_release = None
            on_release()
        if (on_end := request.on_end) is not None:
            request.on_end = None
            on_end(request)
        self.release(request.lane)
        if not self.requests and self._quiet:
            self._check_quiet()

    def notify_admitted(self, request: Request) -> None:
        notify, request.on_admission = request.on_admission, None
        if notify is not None:
            notify()

    def release(self, model: Model) -> None:
        model.users -= 1
        if model.replaced and not model.users:
            self.unload(model)

    def unload(self, model: Model) -> None:
        if model in self.models:
            self.models.remove(model)
            model.packed.close()
            for device in self.devices:
                device.notify()

    def refuse_more(self) -> None:
        self.closing, self.refusal = True, PoolClosed("the pool is closed")
        self.changed.set()

    def close(self) -> None:
        """End what is left."""
        self.refuse_more()
        self._fail_all(PoolClosed(UNANSWERED))
        self.callbacks.close()
        for model in list(self.models):
            self.unload(model)

    def _fail_all(self, error: Error) -> None:
        for request in list(self.requests):
            self.end(request, error)

    def call_back(self, callback: Callback, ticket: Ticket) -> None:
        self.callbacks.due.append((callback, ticket))
        self.wake()

    @property
    def _busy(self) -> bool:
        return bool(self.requests) or self.callbacks.unfinished

    def _check_quiet(self) -> None:
        if not self._busy:
            self._quiet.unpark_all()

    async def join(self) -> None:
        self.callbacks.check_outside()
        if self._busy:
            await self._quiet.park()
        await trio.lowlevel.checkpoint()  # tasks woken with their results run first

    def wake(self) -> None:
        """Have the dispatcher's task run callbacks and start what batches it can."""
        self._wanted = True
        if self._sleeper is not None:
            trio.lowlevel.reschedule(self._sleeper)
            self._sleeper = None

    def _abort_sleep(self, _: object) -> trio.lowlevel.Abort:
        self._sleeper = None
        return trio.lowlevel.Abort.SUCCEEDED

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        callbacks = self.callbacks
        while True:
            if self._wanted:
                await trio.lowlevel.checkpoint()
            else:
                self._sleeper = trio.lowlevel.current_task()
                await trio.lowlevel.wait_task_rescheduled(self._abort_sleep)
            if callbacks.due:
                callbacks.run()
            if self._answered:
                # The callers just answered run in this same round of the loop, and some of them after this task.
                await trio.lowlevel.checkpoint()
            self._wanted, self._answered = bool(callbacks.due), False
            self._pump(more_coming=False)

    def _pump(self, more_coming: bool) -> None:
        scheduler = self.scheduler
        if scheduler.newly_admitted:
            for request in scheduler.newly_admitted:
                self.notify_admitted(request)
            scheduler.newly_admitted.clear()
        now = self.clock()
        for batch in scheduler.poll(now, more_coming):
            device = cast(Supervisor, batch.station)
            assert device.link is not None
            lone = batch.expected < device.spin and batch.rows == scheduler.rows and len(batch.pieces) == 1
            self.polled = device if lone else None
            started = time.perf_counter()
            device.link.send(batch, device.instances[cast(Model, batch.lane)], device.spin if lone else 0, now)
            self.history.host_seconds += time.perf_counter() - started

    @trio.lowlevel.enable_ki_protection
    async def _enforce_deadlines(self) -> None:
        while True:
            with trio.CancelScope(deadline=self.scheduler.next_deadline()) as self._alarm:
                await trio.sleep(math.inf)
            now = self.clock()
            for request in self.scheduler.expired(now):
                self.end(request, DeadlineExceeded(f"no result after {now - request.arrived:.3g} s"))

    def on_batch_done(self, device: Supervisor, flight: InFlightBatch, seconds: float, finite: bool) -> None:
        batch, instance, input_slot, slot, sent = flight
        scheduler, history, now = self.scheduler, self.history, self.clock()
        started = time.perf_counter()
        scheduler.finish(batch, seconds, now)
        at = answered = 0
        for piece in batch.pieces:
            _, _, first, rows, request = piece
            if request.ended:
                pass
            elif instance.unhealthy:
                request.keep_data()
                scheduler.requeue(piece)
            else:
                if request.crashes and first <= request.lost_row < first + rows:
                    request.crashes, request.suspect = 0, False
                instance.collect(slot, at, request, first, rows)
                if not finite and (bad := bad_rows(request, first, rows)):
                    request.keep_data()
                    self._inquest.open(device, instance, piece, bad)
                else:
                    answered += rows
                    self.answer(request, rows, now)
            at += rows
        instance.release(input_slot, slot)
        instance.rows_served += answered
        history.host_seconds += time.perf_counter() - started
        if batch.pieces:
            history.add_batch(now, batch, answered, sent - batch.pieces[0][4].arrived, seconds)
        if scheduler.active or scheduler.newly_admitted:
            self._pump(more_coming=True)
            self._answered = True
            self.wake()

    def answer(self, request: Request, rows: int, now: float) -> None:
        """So many more of a living request's rows are in its results."""
        self.scheduler.answer(request, rows)
        if not request.left:
            self.succeed(request, now)

    def succeed(self, request: Request, now: float | None = None) -> None:
        if request.counted:
            self.history.add_request((self.clock() if now is None else now) - request.arrived)
        self.end(request)

    def lost(self, device: Supervisor, in_flight: list[InFlightBatch]) -> None:
        now, alone = self.clock(), device.reserved
        pieces = [piece for flight in in_flight for piece in flight.batch.pieces if not piece[4].ended]
        for flight in in_flight:
            self.scheduler.finish(flight.batch, None, now)
        for piece in pieces:
            self.scheduler.requeue(piece)
        self.history.retried += len(pieces)
        for request, first in {piece[4]: piece[2] for piece in sorted(pieces, reverse=True)}.items():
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
            self._fail_all(error)
        self.changed.set()
        self.changed = trio.Event()
        self.wake()

    def no_device(self) -> DeviceError:
        faults = "; ".join(
            f"device {device.info}: {device.last_fault}" for device in self.devices if device.state == "quarantined"
        )
        return DeviceError(f"no device is left. {faults}")
