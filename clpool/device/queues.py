"""Runs the batches of a device process. A CPU's queues have a thread each, and a GPU's share one."""

import math
import random
import socket
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clpool.device.arenas import Arenas, described_rows
from clpool.device.audit import Auditor
from clpool.device.backend import Runner
from clpool.device.instance import ModelInstance
from clpool.device.messages import MessageReader, Runs, Work, encode
from clpool.device.staging import Staged, least_direct_bytes
from clpool.ipc import system

_OVERSHOOT_SECONDS = 60e-6  # of any sleep
_EARLY_SECONDS = 200e-6  # a sleep ends so long before its batch should
_LOCK_SECONDS = 200e-6  # between attempts on an executor that is in use


class Meter:
    """Divides the device's time evenly among the batches that are on it together."""

    def __init__(self) -> None:
        self.running = 0
        self._lock = threading.Lock()
        self._since = 0.0
        self._reading = 0.0

    def read(self, now: float, change: int) -> float:
        """Note that a batch starts (1) or ends (-1). Its share is the difference between its two readings."""
        with self._lock:
            if self.running and now > self._since:
                self._reading += (now - self._since) / self.running
            self._since = max(now, self._since)
            self.running += change
            return self._reading


@dataclass(slots=True)
class _Batch:
    instance: ModelInstance
    executor: Runner
    rows: int
    described: Runs
    staged: Staged
    invalid: dict[int, str]
    audited: bool
    started: float
    reading: float


class Queue:
    """Takes batches from one socket, and runs them one at a time."""

    def __init__(
        self,
        index: int,
        connection: socket.socket,
        instances: Mapping[int, ModelInstance],
        arenas: Arenas,
        meter: Meter,
        auditor: Auditor,
    ) -> None:
        self.connection = connection
        self.waiting: deque[Work] = deque()
        """Those that have been read, and have not started."""
        self.batch: _Batch | None = None
        self.spin = 0.0
        """How long the pool wants it to poll."""
        self.lone = False
        """Whether the pool expects no other batch until this one has ended."""
        self._index = index
        self._instances = instances
        self._arenas = arenas
        self._reader = MessageReader()
        self._meter = meter
        self._auditor = auditor
        connection.setblocking(True)

    def run(self) -> None:
        """Serve until the pool is gone, waiting for each batch in the driver."""
        while True:
            while not self.waiting:
                _poll([self.connection], self.spin, self._meter)
                self.receive()
            self.start(wait=True)
            self.finish()

    def receive(self) -> None:
        self.waiting += self._reader.read(self.connection)

    def start(self, *, wait: bool) -> None:
        """Unless it may `wait`, this does nothing while a self-test or an upgrade holds the queue's executor."""
        key, rows, self.spin, self.lone, described = self.waiting[0]
        instance, arenas = self._instances[key], self._arenas
        if not instance.locks[self._index].acquire(wait):
            return
        self.waiting.popleft()
        started, staging = time.perf_counter(), instance.stagings[self._index]
        runs, used = arenas.locate(described, instance.regions)
        # An audit needs rows that their caller cannot rewrite.
        audited = started >= self._auditor.due and bool(runs)
        least = least_direct_bytes(runs, rows) if instance.deployment.takes_parts and not audited else math.inf
        staged = staging.gather(runs, rows, least if least < math.inf and arenas.are_pinned(used) else math.inf)
        invalid = {} if not staged.has_floats or all(x.trusted for x in used) else staging.clear_nan(staged)
        (executor := instance.executors[self._index]).start(staged.inputs, staged.outputs)
        reading = self._meter.read(started, 1)
        self.batch = _Batch(instance, executor, rows, described, staged, invalid, audited, started, reading)

    def patience(self) -> float:
        """How long a busy queue can be left alone."""
        if (batch := self.batch) is None:
            return _LOCK_SECONDS
        return nap(batch.instance.usual_seconds.get(batch.rows, 0), time.perf_counter() - batch.started, self.spin)

    def finish(self) -> None:
        """Wait for the batch, check it, and tell the pool."""
        batch = self.batch
        assert batch is not None
        instance, staged, rows, invalid = batch.instance, batch.staged, batch.rows, batch.invalid
        batch.executor.wait()
        ended, staging = time.perf_counter(), instance.stagings[self._index]
        suspect = staging.suspect_rows(staged)
        if invalid:
            suspect = [row for row in suspect if row not in invalid]
        staging.scatter(staged)
        seconds, row = self._meter.read(time.perf_counter(), -1) - batch.reading, -1
        if batch.audited and ended >= self._auditor.due and not (suspect or invalid):
            self._offer(instance, staged, row := random.randrange(rows))
        if (suspect or invalid or row >= 0) and (places := described_rows(batch.described)):
            suspect, invalid = sorted([places[x] for x in suspect]), {places[x]: name for x, name in invalid.items()}
            row = places[row] if row >= 0 else row
        self.connection.sendall(encode((seconds, row, suspect, invalid)))
        took = ended - batch.started
        instance.usual_seconds[rows] = min(took, 1.05 * instance.usual_seconds.get(rows, took))
        self.batch = None
        instance.locks[self._index].release()

    def _offer(self, instance: ModelInstance, staged: Staged, row: int) -> None:
        network, at = instance.network, slice(row, row + 1)
        self._auditor.offer(
            instance.key,
            {name: x[at].copy() for name, x in zip(network.inputs, staged.inputs, strict=True)},
            {name: y[at].copy() for name, y in zip(network.outputs, staged.outputs, strict=True) if y is not None},
        )


def multiplex(queues: Sequence[Queue], meter: Meter) -> None:
    """Serve all of a GPU's queues until the pool is gone.

    With a thread each, they would hand the GIL to each other at every call into the driver, and each handover takes
    about as long as a small batch.
    """
    by_connection = {queue.connection: queue for queue in queues}
    connections, spin = list(by_connection), 0.0
    while True:
        if busy := [queue for queue in queues if queue.batch or queue.waiting]:
            seconds = min([queue.patience() for queue in busy])
            ready = system.readable([queue.connection for queue in queues if queue not in busy], seconds)
            if not (ready or seconds):
                system.yield_core()
        else:
            ready = _poll(connections, spin, meter) or system.readable(connections, None)
        for connection in ready:
            by_connection[connection].receive()
        for queue in queues:
            if queue.waiting and not queue.batch:
                queue.start(wait=False)
            if queue.batch and ((queue.lone and not busy) or queue.batch.executor.done()):
                queue.finish()
                spin = queue.spin


def _poll(connections: list[socket.socket], seconds: float, meter: Meter) -> list[socket.socket]:
    """Those that get a batch within this time, while the device is idle."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until and not meter.running:
        if ready := system.readable(connections, 0):
            return ready
        system.yield_core()  # the pool's thread may be waiting for this very core
    return []


def nap(usual: float, elapsed: float, spin: float) -> float:
    """How long to sleep before looking at a batch again. `usual` is about the least that such a batch takes, or 0."""
    seconds = max(0.9 * usual - _EARLY_SECONDS - elapsed, elapsed / 64)
    return 0 if max(usual, elapsed) < spin or (spin and seconds < _OVERSHOOT_SECONDS) else seconds
