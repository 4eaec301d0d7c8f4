"""The threads of a device process that run batches, one for each queue."""

import random
import socket
import threading
import time
from collections.abc import Mapping, Sequence

from clpool.device.backend import Executor
from clpool.device.checks import Auditor
from clpool.device.instance import ModelInstance
from clpool.device.messages import DONE, RUN
from clpool.ipc import system
from clpool.network.graph import Array

_SHORT_SECONDS = 400e-6  # a sleep overshoots by a good part of this, so a shorter batch is waited for outright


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


class Queue:
    """`sleeps` is for drivers whose blocking wait spins a core."""

    def __init__(
        self,
        index: int,
        connection: socket.socket,
        instances: Mapping[int, ModelInstance],
        meter: Meter,
        auditor: Auditor,
        sleeps: bool,
    ) -> None:
        self._index = index
        self._connection = connection
        self._instances = instances
        self._meter = meter
        self._auditor = auditor
        self._sleeps = sleeps
        connection.setblocking(True)

    def run(self) -> None:
        spin = 0.0
        while notice := self._receive(spin):
            key, input_slot, output_slot, rows, spin = RUN.unpack(notice)
            instance = self._instances[key]
            with instance.locks[self._index]:
                self._run_batch(instance, input_slot, output_slot, rows)

    def _receive(self, spin: float) -> bytes:
        """A notice, or nothing once the pool is gone. Notices are written whole, so they are read whole."""
        if spin:
            until = time.perf_counter() + spin
            while time.perf_counter() < until and not self._meter.running:
                try:
                    return system.receive_nowait(self._connection, RUN.size)
                except BlockingIOError:
                    system.yield_core()  # the pool's thread may be waiting for this very core
        return self._connection.recv(RUN.size)

    def _run_batch(self, instance: ModelInstance, input_slot: int, output_slot: int, rows: int) -> None:
        slots, executor = instance.slots, instance.executors[self._index]
        header = slots.headers[input_slot]
        inputs = [typed[code][:rows] for typed, code in zip(slots.inputs[input_slot], header, strict=False)]
        wanted = header[len(inputs) :]
        outputs = [x[:rows] if want else None for x, want in zip(slots.outputs[output_slot], wanted, strict=True)]

        started = time.perf_counter()
        reading = self._meter.read(started, 1)
        executor.start(inputs, outputs)
        self._auditor.check_indices(instance.key, inputs)
        if self._sleeps:
            sleep_until_done(executor, instance.usual_seconds.get(rows), started, self._meter.running == 1)
        executor.wait()
        ended = time.perf_counter()
        seconds = self._meter.read(ended, -1) - reading

        finite = not instance.suspect(outputs)
        audited = random.randrange(rows) if ended >= self._auditor.due and finite else -1
        if audited >= 0:
            self._offer(instance, inputs, outputs, audited)
        self._connection.send(DONE.pack(seconds, finite, audited))
        instance.usual_seconds[rows] = min(ended - started, 1.05 * instance.usual_seconds.get(rows, ended - started))

    def _offer(
        self, instance: ModelInstance, inputs: Sequence[Array], outputs: Sequence[Array | None], row: int
    ) -> None:
        network, at = instance.network, slice(row, row + 1)
        self._auditor.offer(
            instance.key,
            {name: x[at].copy() for name, x in zip(network.inputs, inputs, strict=True)},
            {name: y[at].copy() for name, y in zip(network.outputs, outputs, strict=True) if y is not None},
        )


def sleep_until_done(executor: Executor, usual: float | None, started: float, alone: bool) -> None:
    """Return when the batch is done or nearly so. `usual` is about the least that such a batch takes."""
    if usual is not None:
        if usual < _SHORT_SECONDS:
            return
        if (nap := started + 0.9 * usual - _SHORT_SECONDS / 2 - time.perf_counter()) > 0:
            time.sleep(nap)
        if alone and usual < 10 * _SHORT_SECONDS:
            return
    while not executor.done():
        time.sleep((time.perf_counter() - started) / 64)
