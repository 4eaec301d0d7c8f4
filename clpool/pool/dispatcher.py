"""Carries out the scheduler's decisions on trio's thread, and settles each batch that comes back."""

import math
import time
from collections.abc import Callable, Collection

import trio

from clpool.api.polling import Poller
from clpool.api.result import too_busy
from clpool.device.messages import Done
from clpool.errors import DeviceError, RequestError
from clpool.ipc.arena import Arena
from clpool.log import log
from clpool.pool.batches import Batch, Chunk
from clpool.pool.health import blame_for_crash
from clpool.pool.lifecycle import Lifecycle
from clpool.pool.link import InFlightBatch
from clpool.pool.loading import Miscomputed
from clpool.pool.model import InstanceHandle, Model
from clpool.pool.request import Flow, Request
from clpool.pool.retries import Retries
from clpool.pool.settings import Settings
from clpool.pool.supervisor import Supervisor

# Requests from elsewhere gather for so long while they are polled for, since taking them together costs less.
_GATHER_SECONDS = 50e-6
_BUSY_GATHER_SECONDS = 500e-6  # at most, while every device is busy
_INTAKE_SECONDS = 1e-3  # of reading from connections, after which the devices have a turn
_LONE_BATCHES = 1000  # in a row, after which the caller is told that more at a time would be faster
_MORE_CALLERS, _WORTH_SAYING = 16, 3  # if so many would get so many times the rate


class Dispatcher(Lifecycle):
    def __init__(self, settings: Settings, nursery: trio.Nursery, poller: Poller) -> None:
        super().__init__(settings, nursery, poller)
        self.devices: list[Supervisor] = []
        self.models: list[Model] = []
        """All that the devices should hold: those serving, being loaded, pinned, or still answering requests."""
        self.closing = False
        self.changed = trio.Event()
        """Set and replaced when a device's state or networks change."""
        self.on_refusal: Callable[[], object] = lambda: None
        """Called when `refusal` may have changed."""
        self.answered_at = -math.inf
        """When a batch last answered a position at its first attempt."""
        self.clear_cache: Callable[[], object] = lambda: None
        self._retries = Retries(self, nursery)
        self._unserved: dict[Model, DeviceError] = {}
        """Those that every device in service has miscomputed."""
        self._busy = False
        self._dispatched_at = -math.inf
        self._awaited_at = math.inf
        """By `time.perf_counter`, when a long batch should end that has every outstanding position."""
        self._lone_batches, self._suggested = 0, False
        nursery.start_soon(poller.run, self._step)

    def release(self, model: Model, users: int = 1) -> None:
        model.users -= users
        if model.replaced and not model.users:
            self.unload(model)

    def unload(self, model: Model) -> None:
        if model in self.models:
            self.models.remove(model)
            model.packed.close()
            model.records.clear()
            self._notify_devices()

    def close_arena(self, arena: Arena) -> None:
        self.arenas.discard(arena)
        for device in self.devices:
            if device.link is not None:
                device.link.arenas.detach(arena)
        arena.close()

    def _withdraw(self, request: Request[Model]) -> None:
        super()._withdraw(request)
        self._retries.forget(request)

    def wake(self) -> None:
        """Start what batches can be started, once the tasks that can run have had their turn to add to them."""
        self.poller.wake()

    def _step(self) -> float:
        if self.arrivals and self.scheduler.host.remote and self.poller.active and not self.due:
            now = self.clock()
            busy = min(
                [device.free_at - now if device.batches else 0 for device in self.arrivals[0].model.costs] or [0]
            )
            gathered = time.perf_counter() - self.arrivals_since
            if (wait := min(max(busy, _GATHER_SECONDS), _BUSY_GATHER_SECONDS) - gathered) > 0:
                return wait
        self.dispatch(more_coming=False)
        if (awaited_in := self._awaited_at - time.perf_counter()) <= 0:
            self._awaited_at = awaited_in = math.inf
            self.poller.expect(max([device.spin for device in self.devices]))
        return min(self.scheduler.held_until - self.clock(), awaited_in)

    def keep_devices_busy(self) -> None:
        """For a server, between two reads. A pass over a thousand connections would outlast the devices' work."""
        if time.perf_counter() - self._dispatched_at > _INTAKE_SECONDS:
            for device in self.devices:
                if device.link is not None:
                    device.link.drain()
            self.dispatch(more_coming=False)
        elif self.due:
            self.dispatch()

    def dispatch(self, more_coming: bool = True) -> None:
        """With `more_coming`, only the batches that further requests could not improve are started."""
        if self._busy:  # a caller that is being answered has asked again
            return
        self._busy = True
        self._dispatched_at = started = time.perf_counter()
        awaited_at = self._awaited_at
        self.flush()
        while self.admission.shed:
            self.end(self.admission.shed.pop(), too_busy())
        for model, error in self._unserved.items():
            while model.queued:
                for chunk in model.chunks.copy():
                    self.end(chunk.request, error)
        now = self.clock()
        if self._retries.waiting:
            self._retries.start(now)
        for batch in self.scheduler.poll(now, more_coming):
            self.send(batch, batch.device.instances[batch.queue], now)  # type: ignore[attr-defined]
        self._busy = False
        self.history.host_seconds += time.perf_counter() - started
        if not (self.scheduler.active or self.arrivals or self._retries.waiting or self.admission.shed):
            self.poller.wanted = False  # a step would find nothing to do
        if self._awaited_at != awaited_at:
            self.wake()

    def send(self, batch: Batch, instance: InstanceHandle, now: float) -> None:
        device: Supervisor = batch.device  # type: ignore[assignment]
        assert device.link is not None
        lone = batch.rows == self.admission.rows and batch.queue.callers == len(batch.chunks) == 1
        soon = device.free_at - now < device.spin
        spin = device.spin if (lone and soon) or self._polls_for(device, batch.rows) else 0
        device.link.send(batch, instance, spin, lone and soon and batch.queue.peak_callers <= 1)
        for chunk in batch.chunks:
            chunk.request.running += 1
        if soon and spin:
            self.poller.expect(2 * spin)
        elif spin and batch.rows == self.admission.rows and device.info.type != "cpu":
            # The poller polls before a step that is due. Waking from a sleep would leave the device idle for longer.
            self._awaited_at = time.perf_counter() + device.free_at - now
        self._lone_batches = self._lone_batches + 1 if lone else 0
        if self._lone_batches == _LONE_BATCHES:
            self._suggest_more_callers(instance, batch.rows)

    def _suggest_more_callers(self, instance: InstanceHandle, rows: int) -> None:
        gain = _MORE_CALLERS * instance.costs.seconds(rows) / instance.costs.seconds(_MORE_CALLERS * rows)
        if gain >= _WORTH_SAYING and not self._suggested:
            self._suggested = True
            log().warning(
                "one_request_at_a_time",
                reason=f"the last {_LONE_BATCHES:,} requests each ran alone, and the device could do about {gain:.0f}"
                f" times as much with {_MORE_CALLERS} at a time. Play several games at once, in threads or processes,"
                " or put several positions in each request",
            )

    def _polls_for(self, device: Supervisor, rows: int) -> bool:
        """Polling takes a core from a CPU device. There, it pays only if all of a server's callers wait for a batch."""
        return device.info.type != "cpu" or (rows == self.admission.rows and self.scheduler.host.remote)

    def on_batch_done(self, device: Supervisor, sent: InFlightBatch, done: Done) -> None:
        batch, instance = sent
        now, started, self._busy = self.clock(), time.perf_counter(), True
        self._awaited_at = math.inf
        if self.scheduler.host.remote and device.spin and self._polls_for(device, batch.rows):
            self.poller.expect(device.spin)  # for the callers, who are about to ask again
        self.scheduler.finish(batch, done.seconds, now)
        self._take_back(batch)
        if batch is self._retries.batch:
            self._retries.on_batch_done(sent, done, now)
            if instance.model.precision.review(now):
                self.move_to_fp32(instance.model, "most of its real inputs overflow fp16")
        elif instance.unhealthy:
            for chunk in batch.chunks:
                self.scheduler.requeue(chunk)
        elif batch.chunks:
            chunks = self._sound_chunks(batch, instance, done, now)
            rows = self._release_room(instance.model, chunks, now)
            self.history.add_batch(now, batch, rows, batch.sent - batch.chunks[0].request.arrived, done.seconds)
            self.complete(instance.model, chunks)
        self._busy = False
        self.history.host_seconds += time.perf_counter() - started
        if self.scheduler.active or self.arrivals or self.admission.shed or self._retries.waiting:
            self.dispatch()
            self.wake()

    def _take_back(self, batch: Batch) -> None:
        """No device has its rows any more."""
        for chunk in batch.chunks:
            request = chunk.request
            request.running -= 1
            if request.ended and not request.running:
                self.let_go(request)

    def _sound_chunks(self, batch: Batch, instance: InstanceHandle, done: Done, now: float) -> list[Chunk]:
        """Those of living requests that can be answered. Rows with a NaN in an input fail, and suspect ones rerun."""
        if not (done.suspect or done.invalid):
            chunks = [chunk for chunk in batch.chunks if not chunk.request.ended]
            if chunks:  # one request stands for the batch, as this is the hot path
                flow = chunks[self.history.batches % len(chunks)].request.flow
                self._count_precision(instance.model, flow, len(chunks), 0, now)
            return chunks
        sound, bad, at = [], {*done.suspect, *done.invalid}, 0
        for chunk in batch.chunks:
            request, shift, at = chunk.request, at - chunk.first, at + chunk.rows
            rows = [row for row in range(chunk.first, chunk.first + chunk.rows) if row + shift in bad]
            names = [done.invalid.get(row + shift) for row in rows]
            if request.ended:
                continue
            if len(request.addresses) > 1:
                singles, others = self.split_off(chunk, rows)
                sound += others
                self._count_precision(instance.model, request.flow, len(others), 0, now)
                for single, name in zip(singles, names, strict=True):
                    self._set_aside(instance, single, [0], [name], now)
            elif rows:
                self._set_aside(instance, chunk, rows, names, now)
            else:
                sound.append(chunk)
                self._count_precision(instance.model, request.flow, not chunk.first, 0, now)
        return [chunk for chunk in sound if not chunk.request.ended]

    def _set_aside(
        self, instance: InstanceHandle, chunk: Chunk, rows: list[int], with_nan: Collection[str | None], now: float
    ) -> None:
        """`with_nan` has, for each of these rows of a request, the input in which the device found a NaN, or None."""
        request = chunk.request
        for row, name in zip(rows, with_nan, strict=True):
            if name is not None:
                why = f"input {name!r}: expected finite values, got nan in position {row} (a mask may use -inf)"
                self.end(request, RequestError(why))
        if request.ended:
            return
        if not chunk.first:
            overflowed = instance.ready.precision == "fp16" and 2 * len(rows) > chunk.rows
            self._count_precision(instance.model, request.flow, not overflowed, overflowed, now)
        self._retries.set_aside(chunk, rows)

    def _release_room(self, model: Model, chunks: list[Chunk], now: float) -> int:
        """These have their results. Returns their rows."""
        if not chunks:
            return 0
        rows = size = callers = 0
        for chunk in chunks:
            request = chunk.request
            if request.crashes and chunk.first <= request.lost_row < chunk.first + chunk.rows:
                request.crashes, request.suspect = 0, False
            rows += chunk.rows
            size += chunk.rows * request.row_bytes
            callers -= request.hold(-chunk.rows)
        if (admitted_at := chunks[0].request.admitted_at) is not None:
            self.admission.observe_residence(now - admitted_at)
        self.answered_at = now
        self.admission.release(model, rows, size, callers)
        return rows

    def _count_precision(self, model: Model, flow: Flow | None, good: int, overflowed: int, now: float) -> None:
        if (good or overflowed) and model.precision.count(flow, good, overflowed, now):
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
        self.poller.interrupt()

    def abandon(self, in_flight: list[InFlightBatch], error: DeviceError) -> None:
        """End the requests in batches that may yet write their results. Their regions are never used again."""
        for sent in in_flight:
            for chunk in sent.batch.chunks:
                chunk.request.running += 1
                self.end(chunk.request, error)

    def lost(self, device: Supervisor, in_flight: list[InFlightBatch]) -> tuple[list[Request[Model]], bool]:
        """Run a dead process's batches again. Returns their requests, and whether one took the blame, and so failed."""
        now, alone, self._busy = self.clock(), device.reserved, True
        chunks: list[Chunk] = []
        for batch, _ in in_flight:
            self.scheduler.finish(batch, None, now)
            self._take_back(batch)
            if batch is self._retries.batch:
                self._retries.lost()
                continue
            for chunk in batch.chunks:
                if len(chunk.request.addresses) > 1 and not chunk.request.ended:
                    chunks += self.split_off(chunk, range(chunk.first, chunk.first + chunk.rows))[0]
                else:
                    chunks.append(chunk)
        first_rows: dict[Request[Model], int] = {}
        for chunk in chunks:
            if not chunk.request.ended:
                self.scheduler.requeue(chunk)
                first_rows[chunk.request] = min(chunk.first, first_rows.get(chunk.request, chunk.first))
                self.history.retried += 1
        guilty = [request for request, first in first_rows.items() if blame_for_crash(request, first, alone)]
        for request in guilty:
            self.end(request, DeviceError(f"the request brought a device process down {request.crashes} times"))
        self._busy = False
        self.wake()
        return list(first_rows), bool(guilty)

    def device_changed(self) -> None:
        in_service = {device for device in self.devices if device.state != "quarantined"}
        self._unserved = {}
        for model in self.models:
            if model.version and model.refusals and in_service <= model.refusals.keys():
                # Its requests would wait for ever. Now these devices must either load it or go out of service.
                model.refusals = {device: x for device, x in model.refusals.items() if isinstance(x, Miscomputed)}
                model.optional.clear()
                self._notify_devices()
                if model.refusals and in_service <= model.refusals.keys():
                    self._unserved[model] = DeviceError("; ".join(map(str, model.refusals.values())))
        self.refusal = None if in_service else self.no_device()
        self.on_refusal()
        if self.refusal is not None:
            self.fail_all(self.refusal)
        self.changed.set()
        self.changed = trio.Event()
        self.wake()

    def no_device(self) -> DeviceError:
        faults = "; ".join(
            f"device {device.info}: {device.last_fault}" for device in self.devices if device.state == "quarantined"
        )
        return DeviceError(f"no device is left. {faults}")
