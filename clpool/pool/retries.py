"""Runs again the positions that a device marked, or for which it gave NaN or an infinity that cannot be a mask.

They go to a device in fp32 first, and to the NumPy reference if that is no better. A request fails, alone, if the
reference finds an index out of range, or has no finite answer either. Connections take turns, and while others are
being answered each of the two stages gets at most a tenth of the time.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
import trio

from clpool.api.alarm import Alarm
from clpool.api.result import failure
from clpool.api.signature import as_bytes
from clpool.device.messages import Done
from clpool.errors import Error, RequestError
from clpool.network.arrays import suspect_rows
from clpool.network.graph import FLOAT, Array
from clpool.network.indices import MarkingReference
from clpool.network.network import Network
from clpool.pool.batches import Batch, Chunk, ModelQueue
from clpool.pool.link import InFlightBatch
from clpool.pool.model import InstanceHandle, Model
from clpool.pool.request import Flow, Request
from clpool.pool.scheduler import Scheduler
from clpool.pool.statistics import History
from clpool.pool.supervisor import Supervisor

TIME_SHARE = 0.1
_BATCH_SECONDS = 0.01  # the others' batches wait behind a retry
_HOST_SECONDS = 3e-4  # what the pool's own thread spends on a retry
_QUIET_SECONDS = 0.005  # with no answer for this long, nobody else is using the pool
_CRASHES_TO_SKIP_DEVICES = 2
_STEP_FLOPS = 1e9
_STEP_ROWS = 256
_REFERENCE_FLOPS = 1e11  # for one request: some seconds of one core
_FEWEST_REFERENCE_ROWS = 8

_Rows = dict[Request[Model], list[int]]


class RetryOwner(Protocol):
    scheduler: Scheduler
    history: History
    devices: list[Supervisor]
    clock: Callable[[], float]
    answered_at: float

    def send(self, batch: Batch, instance: InstanceHandle, now: float) -> None: ...
    def complete(self, model: Model, chunks: Sequence[Chunk]) -> None: ...
    def end(self, request: Request[Model], error: Error) -> None: ...
    def wake(self) -> None: ...


class _Backlog:
    """Rows that wait for one stage. Networks take turns, and so do their connections, and the requests of each."""

    def __init__(self) -> None:
        self.models: dict[Model, dict[Flow | None, _Rows]] = {}

    def add(self, request: Request[Model], rows: Iterable[int]) -> None:
        if not request.ended:
            flows = self.models.setdefault(request.model, {})
            flows.setdefault(request.flow, {}).setdefault(request, []).extend(rows)

    def remove(self, request: Request[Model]) -> list[int]:
        flows = self.models.get(request.model, {})
        rows = flows.get(request.flow, {}).pop(request, [])
        if rows and not flows[request.flow]:
            del flows[request.flow]
            if not flows:
                del self.models[request.model]
        return rows

    def take(self, model: Model, limit: int) -> _Rows:
        """Up to so many rows from one connection's requests."""
        flows = self.models[model] = self.models.pop(model)
        flow = next(iter(flows))
        waiting = flows[flow] = flows.pop(flow)
        taken = _Rows()
        while limit and waiting:
            request = next(iter(waiting))
            rows = self.remove(request)
            taken[request] = rows[:limit]
            if len(rows) > limit:
                self.add(request, rows[limit:])
            limit -= len(taken[request])
        return taken

    def move_all(self, model: Model, other: "_Backlog") -> None:
        for waiting in self.models.pop(model).values():
            for request, rows in waiting.items():
                other.add(request, rows)


class Retries:
    """Rows of this process's callers keep their room in the pool meanwhile, which is their backpressure.

    A connection's rows give theirs back, or one client could fill the pool with them. Its window bounds them instead.
    """

    def __init__(self, dispatcher: RetryOwner, nursery: trio.Nursery) -> None:
        self.batch: Batch | None = None
        """The one on a device."""
        self._dispatcher = dispatcher
        self._nursery = nursery
        self._for_devices, self._for_reference = _Backlog(), _Backlog()
        self.waiting = self._for_devices.models
        """Not empty while `start` may have something to do."""
        self._running: _Rows = {}
        self._paused = False
        self._wrong_devices = 0
        self._alarm = Alarm()
        self._thread = trio.CapacityLimiter(1)
        nursery.start_soon(self._ask_reference_forever)

    def set_aside(self, chunk: Chunk, suspect: list[int]) -> None:
        """The chunk has its results, which are wrong in these rows of its request. That has only one region."""
        request: Request[Model] = chunk.request
        request.crashes, request.suspect = 0, False
        self._for_devices.add(request, suspect)
        self._dispatcher.history.retried += 1
        self._dispatcher.history.rows += chunk.rows - len(suspect)
        request.left -= chunk.rows - len(suspect)
        kept = len(suspect) if request.flow is None else 0
        self._dispatcher.scheduler.admission.answer(request, chunk.rows - kept)

    def forget(self, request: Request[Model]) -> None:
        """It has ended."""
        self._for_devices.remove(request)
        self._for_reference.remove(request)

    def device_proved_wrong(self) -> None:
        """What was put down to the inputs may have been that device's doing."""
        self._wrong_devices += 1
        for model in list(self._for_reference.models):
            self._for_reference.move_all(model, self._for_devices)

    def start(self, now: float) -> None:
        """Send a batch, if one is due and a device has room."""
        if self._paused or self.batch is not None:
            return
        devices = [device for device in self._dispatcher.devices if device.state != "quarantined"]
        for model in list(self.waiting):
            able = [device for device in devices if not device.loader.refuses_fp32(model)]
            if not able:
                self._for_devices.move_all(model, self._for_reference)
                self._alarm.ring()
            loaded = [(device, instance) for device in able if (instance := device.loader.in_fp32(model))]
            if free := [(device, instance) for device, instance in loaded if device.has_room(now)]:
                self._send(*min(free, key=lambda pair: pair[1].costs.seconds(1)), now)
                return

    def _send(self, device: Supervisor, instance: InstanceHandle, now: float) -> None:
        model, costs = instance.model, instance.costs
        limit = costs.rows_within(max(_BATCH_SECONDS, 2 * costs.seconds(1)))
        self._running = self._for_devices.take(model, int(min(limit, costs.max_batch)))
        chunks = [Chunk(request, row, 1, 0) for request, rows in self._running.items() for row in rows]
        queue = ModelQueue()  # of its own, so that the plans for the network's usual batches are not upset
        queue.costs[device] = costs
        self.batch = self._dispatcher.scheduler.book(queue, device, chunks, len(chunks), now)
        self._dispatcher.send(self.batch, instance, now)

    def on_batch_done(self, sent: InFlightBatch, done: Done, now: float) -> None:
        """For `self.batch`, which the scheduler has finished."""
        running, self._running, self.batch, self._paused = self._running, {}, None, True
        if (flow := next(iter(running)).flow) is not None:
            flow.clock += done.seconds
        self._dispatcher.history.add_batch(now, sent.batch, 0, 0.0, done.seconds)
        bad, at = {*done.suspect, *done.invalid}, 0
        for request, rows in running.items():
            if sent.instance.unhealthy:
                self._for_devices.add(request, rows)
            elif not request.ended:
                if again := [row for place, row in enumerate(rows, at) if place in bad]:
                    self._for_reference.add(request, again)
                    self._alarm.ring()
                self._answer(request, len(rows) - len(again))
            at += len(rows)
        self._nursery.start_soon(self._resume_after, done.seconds + _HOST_SECONDS)

    def lost(self) -> None:
        """`self.batch` went down with its device."""
        running, self._running, self.batch = self._running, {}, None
        for request, rows in running.items():
            request.retries += 1
            crashy = request.retries >= _CRASHES_TO_SKIP_DEVICES
            (self._for_reference if crashy else self._for_devices).add(request, rows)
        self._alarm.ring()

    def _answer(self, request: Request[Model], rows: int) -> None:
        self._dispatcher.history.rows += rows
        if request.flow is None:
            self._dispatcher.scheduler.admission.answer(request, rows)
        self._dispatcher.complete(request.model, [Chunk(request, 0, rows, 0)])

    @trio.lowlevel.enable_ki_protection
    async def _resume_after(self, seconds: float) -> None:
        await self._leave_time_for_others(seconds)
        self._paused = False
        self._dispatcher.wake()

    async def _leave_time_for_others(self, spent: float) -> None:
        """Sleep for long enough that `spent` seconds are within TIME_SHARE, or until nobody else is being served."""
        dispatcher, quiet = self._dispatcher, max(_QUIET_SECONDS, spent)
        until = dispatcher.clock() + spent * (1 / TIME_SHARE - 1)
        while (now := dispatcher.clock()) < until:
            if now - dispatcher.answered_at > 2 * quiet and not any(device.batches for device in dispatcher.devices):
                return
            await trio.sleep(min(quiet, until - now))

    @trio.lowlevel.enable_ki_protection
    async def _ask_reference_forever(self) -> None:
        backlog, clock = self._for_reference, self._dispatcher.clock
        while True:
            while not backlog.models:
                await self._alarm.wait()
            model, started = next(iter(backlog.models)), clock()
            step = int(np.clip(_STEP_FLOPS / max(1, model.network._graph.flops), 1, _STEP_ROWS))
            await self._ask_reference(model, backlog.take(model, step))
            await self._leave_time_for_others(min(clock() - started, 1.0))
            self._dispatcher.wake()

    async def _ask_reference(self, model: Model, taken: _Rows) -> None:
        dispatcher, network, wrong_devices = self._dispatcher, model.network, self._wrong_devices
        try:
            inputs = dict(zip(network.inputs, _inputs(taken), strict=True))
            expected, strays = await trio.to_thread.run_sync(
                _reference, network, inputs, abandon_on_cancel=True, limiter=self._thread
            )
        except Exception as error:  # all of these rows are one caller's
            for request in taken:
                dispatcher.end(request, failure(error, request.rows))
            return
        at = 0
        for request, rows in taken.items():
            if why := next((f"position {row}: {strays[i]}" for i, row in enumerate(rows, at) if i in strays), None):
                dispatcher.end(request, RequestError(why))
            elif not request.ended:
                wanted = request.record.region.outputs
                self._settle(request, rows, {name: expected[name][at : at + len(rows)] for name in wanted})
            at += len(rows)
        allowed = max(_FEWEST_REFERENCE_ROWS, _REFERENCE_FLOPS / max(1, network._graph.flops))
        for request in taken:
            if request.reference_rows >= allowed and (rows := self._for_reference.remove(request)):
                self._nursery.start_soon(self._refuse_the_rest, request, rows, wrong_devices)

    def _settle(self, request: Request[Model], rows: list[int], expected: Mapping[str, Array]) -> None:
        model = request.model
        for name, array in expected.items():
            if array.dtype == FLOAT and (bad := suspect_rows(array, name in model.maskable)).any():
                why = f"output {name!r}: the network gives NaN or infinite values for position {rows[bad.argmax()]}"
                self._dispatcher.end(request, RequestError(why))
                return
        reason = "some positions overflow or lose their accuracy on the device, so the NumPy reference answers, slowly"
        model.warn_once("non_finite_result", reason)
        request.reference_rows += len(rows)
        for place, row in enumerate(rows):
            run = request.run(row, 1)
            for name, data in zip(expected, as_bytes(y[place : place + 1] for y in expected.values()), strict=True):
                run.scatter(run.region.outputs[name], data, 0)
        self._answer(request, len(rows))

    @trio.lowlevel.enable_ki_protection
    async def _refuse_the_rest(self, request: Request[Model], rows: list[int], wrong_devices: int) -> None:
        """The request has had its share of the reference. As it needs more it fails, unless a device is to blame."""
        for device in self._dispatcher.devices:
            await device.wait_tested()
        if self._wrong_devices != wrong_devices:
            self._for_devices.add(request, rows)
            self._dispatcher.wake()
            return
        why = (
            f"more than {request.reference_rows} positions overflow on the device, which passes its self-test, or lose"
            " their accuracy there; scale the inputs down, or send fewer such positions in one request"
        )
        self._dispatcher.end(request, RequestError(why))


def _reference(network: Network, inputs: Mapping[str, Array]) -> tuple[dict[str, Array], dict[int, str]]:
    """The outputs, and the rows that have an index out of range."""
    reference = MarkingReference(network)
    return reference(inputs), reference.strays(inputs)


def _inputs(taken: _Rows) -> list[Array]:
    """Each input of these rows, end to end."""
    runs = [request.run(row, 1) for request, rows in taken.items() for row in rows]
    parts = [[run.read(field) for field in run.region.inputs] for run in runs]
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
