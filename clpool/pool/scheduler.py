"""Decides who is admitted, which rows make a batch, and which device runs it. No I/O: it is told the time.

A job's rows are waiting for admission, queued in its lane, in a batch, or answered. Those queued or in a batch are
outstanding, and never pass the limits. Ended jobs stay in the heaps, to be skipped, until they outnumber the living.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from clpool.pool.costs import Costs, HostCosts, Share, share_out

Piece = tuple[int, int, int, int, Any]
"""Consecutive rows of one job: its rank in the lane, a tie-breaker, the first row, the number of rows, the job."""

_PLAN_SECONDS = 0.05
_NEARLY_FULL = 0.75
_CRUMBS = 1.25  # a batch may pass its planned size by this much, rather than leave a few rows behind
_CLEARLY_FASTER = 0.7
_BACKLOG_SECONDS = 0.05  # work queued on a device is beyond the reach of priorities, so there should be little
_PEAK_DECAY = 0.75
_PROBE_SECONDS = 5.0
_PROBE_SHARE = 0.005


class ModelQueue:
    """The queue of one version of one network. A batch never mixes lanes."""

    def __init__(self) -> None:
        self.costs: dict[DeviceState, Costs] = {}
        """The devices that can run it now."""
        self.pieces: list[Piece] = []
        self.queued = 0
        self.rows = self.jobs = self.bytes = 0
        """What is outstanding."""
        self.peak_rows = self.peak_jobs = 0.0
        """The same, lately. Callers just answered are about to ask again, and plans must count them."""
        self.plan: dict[DeviceState, Share] = {}
        self.plan_rows = 0
        self.plan_expires = -math.inf
        self.saturated = math.inf
        """With this many rows or more, their number makes no difference to the plan."""
        self.full = 1
        """The fewest queued rows that make a full batch for some device."""


class Job:
    __slots__ = "admitted", "ended", "held", "lane", "left", "priority", "queued", "row_bytes", "rows", "suspect"

    def __init__(self, lane: ModelQueue, rows: int, row_bytes: int, priority: int) -> None:
        self.lane = lane
        self.rows = self.left = rows
        self.row_bytes = row_bytes
        self.priority = priority
        self.admitted = self.held = self.queued = 0
        self.ended = False
        self.suspect = False
        """It may be what brings devices down, so it runs alone on one."""


@dataclass(eq=False)
class DeviceState:
    """A device. Its queues share one processor, so it is scheduled as one."""

    queues: int = 1
    depth: int = 2
    """The most batches in flight."""
    batches: list["Batch"] = field(default_factory=list)
    rows: int = 0
    free_at: float = 0.0
    used_at: float = 0.0
    reserved: bool = False

    def has_room(self, now: float) -> bool:
        flying = len(self.batches)
        if flying >= self.depth or self.reserved:
            return False
        return flying < max(2, self.queues) or self.free_at - now < _BACKLOG_SECONDS

    def wait(self, now: float) -> float:
        """Seconds until it should be free. One that is overdue is expected to be as late again."""
        return abs(self.free_at - now) if self.batches else 0.0


@dataclass(eq=False, slots=True)
class Batch:
    """One without pieces is only there to time a device that has long been left idle."""

    station: DeviceState
    lane: ModelQueue
    pieces: list[Piece]
    rows: int
    expected: float


class Scheduler:
    def __init__(self, max_rows: int, max_bytes: int, host: HostCosts | None = None) -> None:
        self.max_rows = max_rows
        self.max_bytes = max_bytes
        self.rows = self.bytes = 0
        """What is outstanding."""
        self.waiting: OrderedDict[Any, None] = OrderedDict()
        """Jobs not yet wholly admitted, first come first."""
        self.newly_admitted: list[Any] = []
        """Jobs that have left `waiting` with room. The owner empties this."""
        self.active: dict[ModelQueue, None] = {}
        """Lanes with queued rows."""
        self._host = host or HostCosts()
        self._serial = itertools.count()
        self._rows_ever = 0
        self._deadlines: list[tuple[float, int, Job]] = []
        self._deadlines_alive = 0

    def attach(self, lane: ModelQueue, station: DeviceState, costs: Costs, now: float) -> None:
        lane.costs[station] = costs
        lane.plan_expires = -math.inf
        station.used_at = now

    def detach(self, lane: ModelQueue, station: DeviceState) -> None:
        lane.costs.pop(station, None)
        lane.plan_expires = -math.inf

    def has_room(self, rows: int, row_bytes: int) -> bool:
        """Whether such a job would be admitted whole, now."""
        return not rows or (not self.waiting and rows <= self._room(row_bytes))

    def submit(self, job: Job) -> None:
        """The job is admitted at once, or joins `waiting`."""
        if not self.waiting and job.rows <= self._room(job.row_bytes):
            self._admit(job, job.rows)
        else:
            self.waiting[job] = None
            self._admit_waiting()

    def _room(self, row_bytes: int) -> int:
        # An empty pool takes one row, however large, or it could never be answered.
        return min(self.max_rows - self.rows, max((self.max_bytes - self.bytes) // row_bytes, not self.rows))

    def _admit_waiting(self) -> None:
        while self.waiting:
            job = next(iter(self.waiting))
            room, wanted = self._room(job.row_bytes), job.rows - job.admitted
            if room < wanted:
                if room and (job.rows > self.max_rows or job.rows * job.row_bytes > self.max_bytes):
                    self._admit(job, room)
                return
            del self.waiting[job]
            self._admit(job, wanted)
            self.newly_admitted.append(job)

    def _admit(self, job: Job, rows: int) -> None:
        lane, size = job.lane, rows * job.row_bytes
        # Each step of priority passes one poolful of earlier rows, and no more: so nothing starves.
        rank = self._rows_ever - job.priority * self.max_rows
        heapq.heappush(lane.pieces, (rank, next(self._serial), job.admitted, rows, job))
        self._rows_ever += rows
        self.rows += rows
        self.bytes += size
        self.active[lane] = None
        lane.jobs += not job.held
        lane.rows += rows
        lane.bytes += size
        lane.queued += rows
        job.admitted += rows
        job.held += rows
        job.queued += rows

    def answer(self, job: Job, rows: int) -> None:
        """So many rows of a living job have their results."""
        job.left -= rows
        self._release(job, rows)

    def end(self, job: Job) -> None:
        """Forget a job, at whatever stage. Its rows in a batch are not recalled."""
        job.ended = True
        if job.admitted < job.rows:
            self.waiting.pop(job, None)
        if job.queued:
            lane = job.lane
            self._dequeued(lane, job.queued)
            job.queued = 0
            if len(lane.pieces) > 2 * lane.queued + 16:
                lane.pieces = sorted(piece for piece in lane.pieces if not piece[4].ended)
        if job.held:
            self._release(job, job.held)
        elif self.waiting:
            self._admit_waiting()

    def _release(self, job: Job, rows: int) -> None:
        lane, size = job.lane, rows * job.row_bytes
        job.held -= rows
        lane.jobs -= not job.held
        lane.rows -= rows
        lane.bytes -= size
        self.rows -= rows
        self.bytes -= size
        if self.waiting:
            self._admit_waiting()

    def _dequeued(self, lane: ModelQueue, rows: int) -> None:
        lane.queued -= rows
        if not lane.queued:
            lane.pieces.clear()
            del self.active[lane]

    def requeue(self, piece: Piece) -> None:
        """Give a piece of a batch its old place back."""
        _, _, _, rows, job = piece
        if not job.ended:
            heapq.heappush(job.lane.pieces, piece)
            job.lane.queued += rows
            job.queued += rows
            self.active[job.lane] = None

    def set_deadline(self, job: Job, deadline: float) -> None:
        if len(self._deadlines) > 2 * self._deadlines_alive + 16:
            self._deadlines = sorted(entry for entry in self._deadlines if not entry[2].ended)
            self._deadlines_alive = len(self._deadlines)
        heapq.heappush(self._deadlines, (deadline, next(self._serial), job))

    def next_deadline(self) -> float:
        while self._deadlines and self._deadlines[0][2].ended:
            heapq.heappop(self._deadlines)
        return self._deadlines[0][0] if self._deadlines else math.inf

    def expired(self, now: float) -> list[Any]:
        """The jobs whose deadlines have passed, for the owner to end."""
        jobs = []
        while self.next_deadline() <= now:
            jobs.append(heapq.heappop(self._deadlines)[2])
        return jobs

    def poll(self, now: float, more_coming: bool = False) -> list[Batch]:
        """The batches to start now.

        With `more_coming`, the owner promises to poll again once the callers that can run have run, so only batches
        that they could not improve are started.
        """
        batches: list[Batch] = []
        while self.active:
            lanes = sorted(self.active, key=_head) if len(self.active) > 1 else list(self.active)
            for place, lane in enumerate(lanes):
                if not lane.costs:
                    continue
                if _head(lane)[4].suspect:
                    batch = self._isolate(lane, now)
                    if batch is None:
                        return batches  # let a device drain for it
                else:
                    # The first lane may not wait for an idle device while the others keep all of them busy.
                    batch = self._place(lane, now, more_coming, urgent=place == 0 and len(lanes) > 1)
                if batch is not None:
                    batches.append(batch)
                    if len(lane.costs) > 1:
                        batches += self._probes(lane, now)
                    break
                if more_coming:
                    return batches  # or a later lane, with its full batches, would take this one's turn every time
            else:
                break
        return batches

    def _plan(self, lane: ModelQueue, now: float) -> dict[DeviceState, Share]:
        rows = max(lane.rows, int(lane.peak_rows))
        changed = abs(rows - lane.plan_rows) * 8 > rows and min(rows, lane.plan_rows) < lane.saturated
        if changed or now >= lane.plan_expires:
            jobs = max(lane.jobs, int(lane.peak_jobs))
            lane.plan = share_out(lane.costs, rows, jobs, lane.bytes / lane.rows, self._host)
            lane.plan_rows, lane.plan_expires = rows, now + _PLAN_SECONDS
            lane.full = min(share.batch for share in lane.plan.values())
            lane.saturated = 2 * lane.costs[next(iter(lane.plan))].max_batch if len(lane.plan) == 1 else math.inf
        return lane.plan

    def _place(self, lane: ModelQueue, now: float, more_coming: bool, urgent: bool) -> Batch | None:
        plan, queued = self._plan(lane, now), lane.queued
        several = len(lane.costs) > 1
        for station in sorted(plan, key=lambda station: station.wait(now)) if several else plan:
            if not station.has_room(now):
                continue
            share, limit = plan[station], lane.costs[station].max_batch
            rows = min(limit, queued if queued <= _CRUMBS * share.batch else share.batch)
            if more_coming and rows < limit and (rows < share.batch or lane.rows > lane.peak_rows):
                continue
            if station.batches and not urgent:
                # Behind a running batch, rows may as well wait here, where others can join them.
                if rows < _NEARLY_FULL * share.batch:
                    continue
                if len(plan) > 1 and station.rows + rows > _CRUMBS * share.rows:
                    continue
            if rows := (self._not_last(lane, station, rows, now) if several else rows):
                return self._start(lane, station, rows, now)
        return self._stand_in(lane, now) if len(plan) < len(lane.costs) and not more_coming else None

    def _not_last(self, lane: ModelQueue, station: DeviceState, rows: int, now: float) -> int:
        """As many of `rows` as `station` would finish before the faster devices could clear the whole queue."""
        costs = lane.costs[station]
        limit = _CLEARLY_FASTER * costs.seconds(rows)
        faster = [other for other in lane.plan if lane.costs[other].seconds(rows) < limit]
        if not faster:
            return rows
        each = lane.queued / len(faster)
        theirs = max(other.wait(now) + lane.costs[other].seconds(each) for other in faster)
        return min(rows, int(costs.rows_within(theirs - station.wait(now))))

    def _stand_in(self, lane: ModelQueue, now: float) -> Batch | None:
        """A device outside the plan steps in where those in it are held up, by other lanes or by a stall."""
        for station, costs in lane.costs.items():
            if station not in lane.plan and not station.batches:
                rows = min(lane.queued, costs.max_batch)
                soonest = min(other.wait(now) + lane.costs[other].seconds(rows) for other in lane.plan)
                if costs.seconds(rows) < _CLEARLY_FASTER * soonest:
                    return self._start(lane, station, rows, now)
        return None

    def _isolate(self, lane: ModelQueue, now: float) -> Batch | None:
        rows = _head(lane)[3]
        plan = self._plan(lane, now)
        station = next((station for station in plan if not station.batches), None)
        if station is None:
            return None
        station.reserved = True
        return self._start(lane, station, min(rows, lane.costs[station].max_batch), now)

    def _probes(self, lane: ModelQueue, now: float) -> list[Batch]:
        """A device that seems slow gets no work, so without these it could never show that it has recovered."""
        probes = []
        for station, costs in lane.costs.items():
            if not station.batches and now - station.used_at > _PROBE_SECONDS:
                rows = min(costs.max_batch, lane.full)
                if costs.seconds(rows) < _PROBE_SHARE * (now - station.used_at):
                    probes.append(self._book(lane, station, [], rows, now))
        return probes

    def _start(self, lane: ModelQueue, station: DeviceState, rows: int, now: float) -> Batch:
        heap, pieces, room = lane.pieces, [], rows
        while room and heap:
            rank, serial, first, count, job = piece = heapq.heappop(heap)
            if job.ended:
                continue
            if job.suspect and not station.reserved:
                heapq.heappush(heap, piece)
                break
            if count > room:
                heapq.heappush(heap, (rank, serial, first + room, count - room, job))
                piece, count = (rank, serial, first, room, job), room
            pieces.append(piece)
            job.queued -= count
            room -= count
        self._dequeued(lane, rows - room)
        return self._book(lane, station, pieces, rows - room, now)

    def _book(self, lane: ModelQueue, station: DeviceState, pieces: list[Piece], rows: int, now: float) -> Batch:
        batch = Batch(station, lane, pieces, rows, lane.costs[station].seconds(rows))
        station.free_at = (max(now, station.free_at) if station.batches else now) + batch.expected
        station.batches.append(batch)
        station.rows += rows
        station.used_at = now
        return batch

    def finish(self, batch: Batch, seconds: float | None, now: float) -> None:
        """A batch has left its device, which spent `seconds` on it, or lost it.

        The owner then answers or requeues each piece, or ends its job.
        """
        station, lane = batch.station, batch.lane
        station.batches.remove(batch)
        station.rows -= batch.rows
        station.reserved = False
        station.free_at = now + sum([other.expected for other in station.batches])
        lane.peak_rows = max(lane.rows, _PEAK_DECAY * lane.peak_rows)
        lane.peak_jobs = max(lane.jobs, _PEAK_DECAY * lane.peak_jobs)
        if seconds is not None and (costs := lane.costs.get(station)):
            (costs.observe if batch.pieces else costs.rescale)(batch.rows, seconds)


def _head(lane: ModelQueue) -> Piece:
    """The first living piece of a lane that has one."""
    while lane.pieces[0][4].ended:
        heapq.heappop(lane.pieces)
    return lane.pieces[0]
