"""Decides which admitted rows make a batch, when it leaves, and which device runs it. No I/O: it is told the time.

A request's admitted rows are queued as chunks, in a batch, or answered. The chunks of ended requests stay in their
queue, to be skipped, until they outnumber the others.
"""

import bisect
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from clpool.pool.admission import Admission
from clpool.pool.batches import Batch, Chunk, DeviceState, ModelQueue
from clpool.pool.costs import Costs, HostCosts, Share, admission_target, share_out
from clpool.pool.request import Request

_PLAN_SECONDS = 0.05
_PLANS_AN_OCTAVE = 8  # numbers of rows that are closer than this share a plan
_NEARLY_FULL = 0.75
_OVERSIZE = 1.25  # a batch may pass its planned size by this much, rather than leave a few rows behind
_MANY_NETWORKS = 4  # in use, whose batches overlap each other, so that none need split its callers into several
_CLEARLY_FASTER = 0.7
_OVERLAPPED = 0.6  # a batch whose share is less than this of its time in flight had company for most of that
_PEAK_DECAY = 0.75
_PROBE_SECONDS = 5.0
_PROBE_SHARE = 0.005
_TARGET_SECONDS = 0.25
_OBSERVE_SECONDS = 1e-3  # between the batches whose times are learnt from. Learning from all would slow short ones
_RETURN_BATCHES = 2  # a caller that has not asked again within so many batch times is not waited for

_place_in_queue = attrgetter("rank", "first")


class Scheduler:
    def __init__(self, max_rows: int, max_bytes: int, clock: Callable[[], float]) -> None:
        self.admission = Admission[Any](max_rows, max_bytes, self._enqueue, clock)
        self.active: dict[ModelQueue, None] = {}
        """The queues that have rows."""
        self.host = HostCosts()
        self.held_until = math.inf
        """After a poll: when to poll again, if a batch is being held for callers that are about to ask."""

    def attach(self, queue: ModelQueue, device: DeviceState, costs: Costs, now: float) -> None:
        queue.costs[device] = costs
        queue.plan_expires = -math.inf
        device.used_at = now
        self._set_target(queue, now)

    def detach(self, queue: ModelQueue, device: DeviceState) -> None:
        queue.costs.pop(device, None)
        queue.plan_expires = queue.target_expires = -math.inf

    def _set_target(self, queue: ModelQueue, now: float) -> None:
        devices = [(costs, device.queues) for device, costs in queue.costs.items()]
        queue.target = admission_target(devices, self.admission.max_rows)
        queue.target_expires = now + _TARGET_SECONDS

    def _enqueue(self, request: Request[ModelQueue], first: int, rows: int, rank: float) -> None:
        queue = request.model
        chunks = queue.chunks
        if not chunks:
            self.active[queue] = None
        if not chunks or chunks[-1].rank <= rank:
            chunks.append(Chunk(request, first, rows, rank))
        else:
            bisect.insort(chunks, Chunk(request, first, rows, rank), key=_place_in_queue)
        queue.queued += rows
        if self.host.remote and not first:
            queue.asked_at = request.arrived
            queue.think.arrivals += request.callers
            queue.think.arrival_times += request.callers * request.arrived
        request.queued += rows

    def requeue(self, chunk: Chunk) -> None:
        """Give a chunk of a batch its old place back."""
        if not (request := chunk.request).ended:
            bisect.insort(request.model.chunks, chunk, key=_place_in_queue)
            self.active[request.model] = None
            request.model.queued += chunk.rows
            request.queued += chunk.rows

    def withdraw(self, request: Request[Any]) -> None:
        """Forget a request that has ended, at whatever stage. Its rows in a batch are not recalled."""
        if request.queued:
            queue = request.model
            self._dequeued(queue, request.queued)
            request.queued = 0
            if len(queue.chunks) > 2 * queue.queued + 16:
                queue.chunks = [chunk for chunk in queue.chunks if not chunk.request.ended]
        self.admission.withdraw(request)

    def _dequeued(self, queue: ModelQueue, rows: int) -> None:
        queue.queued -= rows
        if not queue.queued:
            queue.chunks.clear()
            del self.active[queue]

    def poll(self, now: float, more_coming: bool = False) -> list[Batch]:
        """The batches to start now.

        With `more_coming`, the owner promises to poll again once the callers that can run have run, so only batches
        that they could not improve are started.
        """
        batches: list[Batch] = []
        self.held_until = math.inf
        while self.active:
            queues = (
                sorted(self.active, key=lambda queue: _front(queue).rank) if len(self.active) > 1 else list(self.active)
            )
            for place, queue in enumerate(queues):
                if not queue.costs:
                    continue
                if _front(queue).request.suspect:
                    batch = self._isolate(queue, now)
                    if batch is None:
                        return batches  # let a device drain for it
                else:
                    # The first queue may not wait for an idle device while the others keep all of them busy.
                    batch = self._place(queue, now, more_coming, urgent=place == 0 and len(queues) > 1)
                if batch is not None:
                    batches.append(batch)
                    if len(queue.costs) > 1:
                        batches += self._probes(queue, now)
                    break
                if more_coming:
                    return batches  # or a later queue, with its full batches, would take this one's turn every time
            else:
                break
        return batches

    def _plan(self, queue: ModelQueue, now: float) -> dict[DeviceState, Share]:
        rows = queue.rows if queue.rows > queue.peak_rows else int(queue.peak_rows)
        if rows == queue.plan_rows and now < queue.plan_expires:
            return queue.plan
        changed = abs(rows - queue.plan_rows) * 8 > rows and min(rows, queue.plan_rows) < queue.saturated
        if expired := now >= queue.plan_expires:
            queue.plans, queue.plan_expires = {}, now + _PLAN_SECONDS
        if changed or expired:
            if (step := round(_PLANS_AN_OCTAVE * math.log2(rows))) not in queue.plans:
                callers, row_bytes = max(queue.callers, int(queue.peak_callers)), queue.bytes / queue.rows
                plan = share_out(queue.costs, rows, callers, row_bytes, self.host, queue.think.seconds)
                if len({queue, *self.active, *(x.queue for device in plan for x in device.batches)}) >= _MANY_NETWORKS:
                    plan = {d: Share(x.rows, min(x.rows, queue.costs[d].max_batch)) for d, x in plan.items()}
                queue.plans[step] = plan
            queue.plan, queue.plan_rows = queue.plans[step], rows
            queue.full = min([share.batch for share in queue.plan.values()])
            queue.saturated = 2 * queue.costs[next(iter(queue.plan))].max_batch if len(queue.plan) == 1 else math.inf
        return queue.plan

    def _place(self, queue: ModelQueue, now: float, more_coming: bool, urgent: bool) -> Batch | None:
        plan, queued = self._plan(queue, now), queue.queued
        several = len(queue.costs) > 1
        for device in sorted(plan, key=lambda device: device.wait(now)) if several else plan:
            if not device.has_room(now):
                continue
            share, limit = plan[device], queue.costs[device].max_batch
            rows = queued if queued <= _OVERSIZE * share.batch else share.batch
            if rows > limit:
                rows = limit
            if more_coming and rows < limit and (rows < share.batch or queue.rows > queue.peak_rows):
                continue
            if device.batches:
                # Behind a running batch, rows may as well wait here, where others can join them.
                if rows < _NEARLY_FULL * share.batch and (not urgent or _returns_soon(queue, device)):
                    continue
                if not urgent and len(plan) > 1 and device.rows + rows > _OVERSIZE * share.rows:
                    continue
            if self.host.remote and not urgent and rows < share.batch and self._holds(queue, device, now):
                return None
            if rows := (self._not_last(queue, device, rows, now) if several else rows):
                return self.start(queue, device, rows, now)
        return self._place_outside_plan(queue, now) if len(plan) < len(queue.costs) and not more_coming else None

    def _holds(self, queue: ModelQueue, device: DeviceState, now: float) -> bool:
        """Whether an idle device should wait for callers that have just been answered, and are about to ask again.

        Leaving now would cost each of them a batch's time, and waiting costs everyone. So the gap allowed between two
        arrivals is a batch's time, in proportion to the callers still missing.
        """
        missing = int(queue.peak_callers) - queue.callers
        if missing <= 0:
            return False
        seconds = queue.costs[device].seconds(queue.queued) + self.host.batch + self.host.wake_up
        gap = seconds * missing / queue.peak_callers
        returning = _RETURN_BATCHES * seconds + queue.peak_callers * self.host.request
        until = min(max(queue.asked_at, queue.answered_at) + gap, queue.answered_at + returning)
        if now < until:
            self.held_until = min(self.held_until, until)
            return True
        queue.peak_callers = queue.callers  # they did not come, and are not waited for again
        return False

    def _not_last(self, queue: ModelQueue, device: DeviceState, rows: int, now: float) -> int:
        """As many of `rows` as `device` would finish before the faster devices could clear the whole queue."""
        costs = queue.costs[device]
        limit = _CLEARLY_FASTER * costs.seconds(rows)
        faster = [other for other in queue.plan if queue.costs[other].seconds(rows) < limit]
        if not faster:
            return rows
        each = queue.queued / len(faster)
        theirs = max(other.wait(now) + queue.costs[other].seconds(each) for other in faster)
        return min(rows, int(costs.rows_within(theirs - device.wait(now))))

    def _place_outside_plan(self, queue: ModelQueue, now: float) -> Batch | None:
        """A device outside the plan steps in where those in it are held up, by other queues or by a stall."""
        for device, costs in queue.costs.items():
            if device not in queue.plan and not device.batches:
                rows = min(queue.queued, costs.max_batch)
                soonest = min(other.wait(now) + queue.costs[other].seconds(rows) for other in queue.plan)
                if costs.seconds(rows) < _CLEARLY_FASTER * soonest:
                    return self.start(queue, device, rows, now)
        return None

    def _isolate(self, queue: ModelQueue, now: float) -> Batch | None:
        rows = _front(queue).rows
        plan = self._plan(queue, now)
        device = next((device for device in plan if not device.batches), None)
        if device is None:
            return None
        device.reserved = True
        return self.start(queue, device, min(rows, queue.costs[device].max_batch), now)

    def _probes(self, queue: ModelQueue, now: float) -> list[Batch]:
        """A device that seems slow gets no work, so without these it could never show that it has recovered."""
        probes = []
        for device, costs in queue.costs.items():
            if not device.batches and now - device.used_at > _PROBE_SECONDS:
                rows = min(costs.max_batch, queue.full)
                if costs.seconds(rows) < _PROBE_SHARE * (now - device.used_at):
                    probes.append(self.book(queue, device, [], rows, now))
        return probes

    def start(self, queue: ModelQueue, device: DeviceState, rows: int, now: float) -> Batch:
        """Make a batch of up to so many rows from the front of a queue."""
        chunks, room, used = [], rows, 0
        for chunk in queue.chunks:
            request = chunk.request
            if not request.ended:
                if not room or (request.suspect and not device.reserved):
                    break
                if chunk.rows > room:
                    chunks.append(Chunk(request, chunk.first, room, chunk.rank))
                    chunk.first += room
                    chunk.rows -= room
                    request.queued -= room
                    room = 0
                    break
                chunks.append(chunk)
                request.queued -= chunk.rows
                room -= chunk.rows
            used += 1
        del queue.chunks[:used]
        self._dequeued(queue, rows - room)
        return self.book(queue, device, chunks, rows - room, now)

    def book(self, queue: ModelQueue, device: DeviceState, chunks: list[Chunk], rows: int, now: float) -> Batch:
        """Put a batch of chunks that are in no queue on a device."""
        batch = Batch(device, queue, chunks, rows, queue.costs[device].seconds(rows), now)
        device.free_at = (max(now, device.free_at) if device.batches else now) + batch.expected
        device.batches.append(batch)
        device.rows += rows
        device.used_at = now
        return batch

    def finish(self, batch: Batch, seconds: float | None, now: float) -> None:
        """A batch has left its device, which spent `seconds` on it, or lost it.

        The owner then answers or requeues each chunk, or ends its request.
        """
        device, queue = batch.device, batch.queue
        device.batches.remove(batch)
        device.rows -= batch.rows
        device.reserved = False
        device.free_at = now
        for other in device.batches:
            device.free_at += other.expected
        rows, callers = _PEAK_DECAY * queue.peak_rows, _PEAK_DECAY * queue.peak_callers
        queue.peak_rows = rows if rows > queue.rows else queue.rows
        queue.peak_callers = callers if callers > queue.callers else queue.callers
        if seconds is not None and (costs := queue.costs.get(device)) and now >= costs.observed_at + _OBSERVE_SECONDS:
            costs.observed_at = now
            (costs.observe if batch.chunks else costs.rescale)(batch.rows, seconds)
            had_company = bool(device.batches) and seconds < _OVERLAPPED * (now - batch.sent)
            costs.observe_overlap(batch.rows, seconds, had_company, now)
        if self.host.remote:
            queue.answered_at = now
            queue.think.answered(sum(map(_callers_answered, batch.chunks)), now)
        if now >= queue.target_expires and queue.costs:
            self._set_target(queue, now)


def _returns_soon(queue: ModelQueue, device: DeviceState) -> bool:
    """Whether a device that has plenty to do has a batch of this queue, whose callers will join the queued ones."""
    return len(device.batches) >= _MANY_NETWORKS and any(batch.queue is queue for batch in device.batches)


def _callers_answered(chunk: Chunk) -> int:
    request = chunk.request
    if request.callers == request.rows:
        return chunk.rows
    return request.callers if chunk.first + chunk.rows == request.rows else 0


def _front(queue: ModelQueue) -> Chunk:
    """The first chunk of a living request, in a queue that has one."""
    while queue.chunks[0].request.ended:
        del queue.chunks[0]
    return queue.chunks[0]
