"""The direct path of a pool: a lone thread sends its own batch to the device, and waits for it itself."""

import socket
import time
from typing import Any, NamedTuple

from clpool.api.request import Request
from clpool.api.result import Result
from clpool.device.messages import DONE, RUN
from clpool.device.slots import LENDING_BYTES
from clpool.ipc import system
from clpool.pool.batches import Batch, Chunk
from clpool.pool.dispatcher import Dispatcher
from clpool.pool.instance import ModelInstance
from clpool.pool.link import InFlightBatch, Link
from clpool.pool.model import Model
from clpool.pool.supervisor import Supervisor

_MOST_SECONDS = 5e-3  # beside a longer batch two wake-ups hardly matter, and other threads should not wait for it
_PATIENCE = 2


class _Attempt(NamedTuple):
    """Its batch is in flight while more has been sent than received.

    `list.extend(map(...))` makes the system call and records it with no Python code between, and so no Ctrl-C.
    """

    device: Supervisor
    link: Link
    instance: ModelInstance
    slots: tuple[int, int]
    sent: list[int]
    received: list[bytes]


class DirectPath:
    """It uses the device that had the last lone batch, and free slots that it does not take: nothing else runs."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._attempt: _Attempt | None = None

    def accepts(self, request: Request[Model]) -> bool:
        device, model = self._dispatcher.lone, request.model
        self._attempt = None
        return (
            device is not None
            and not device.batches
            and (costs := model.costs.get(device)) is not None
            and request.details is None
            and 0 < request.rows <= costs.max_batch
            and self._dispatcher.admission.has_room(request.rows, request.row_bytes)
            and request.rows * model.result_bytes < LENDING_BYTES
            and costs.seconds(request.rows) < _MOST_SECONDS
        )

    def run(self, request: Request[Model]) -> Result | None:
        dispatcher, model, rows = self._dispatcher, request.model, request.rows
        device = dispatcher.lone
        assert device is not None
        worker, instance, costs = device.workers[0], device.instances[model], model.costs[device]
        assert device.link is not None
        assert worker.connection is not None
        batch = Batch(device, model, [Chunk(request, 0, rows, 0)], rows, costs.seconds(rows))
        attempt = self._attempt = _Attempt(device, device.link, instance, instance.next_slots(), [], [])
        instance.gather(attempt.slots[0], batch.chunks, rows)
        spin = device.spin if batch.expected < device.spin else 0
        notice = RUN.pack(instance.key, *attempt.slots, rows, spin, bool(spin))
        try:
            attempt.sent.extend(map(worker.connection.send, [notice], [system.SEND_FLAGS]))
            if not (notice := _peek(worker.connection, spin)):
                return None
            seconds, finite, _ = DONE.unpack(notice)
            if not finite:
                return None
            instance.scatter(attempt.slots[1], batch.chunks)
            if (result := request.results) is None:
                return None
            attempt.received.extend(map(worker.connection.recv, [DONE.size]))
        except ConnectionError:
            return None
        now = dispatcher.clock()
        costs.observe(rows, seconds)
        device.used_at = now
        worker.batches += 1
        worker.rows += rows
        model.precision.count(None, 1, 0, now)
        dispatcher.history.add_requests(1, [now - request.arrived])
        dispatcher.history.add_batch(now, batch, rows, 0.0, seconds)
        return request.finish(result) if request.finish else result

    def adopt(self, request: Request[Any]) -> None:
        dispatcher, attempt, self._attempt = self._dispatcher, self._attempt, None
        request.results = None
        dispatcher.track(request)
        if attempt is None or len(attempt.sent) == len(attempt.received):
            dispatcher.enqueue(request)
            return
        now = dispatcher.clock()
        dispatcher.admission.submit(request)
        batch = dispatcher.scheduler.start(request.model, attempt.device, request.rows, now)
        attempt.link.expect(attempt.device.workers[0], InFlightBatch(batch, attempt.instance, *attempt.slots, now))


def _peek(connection: socket.socket, spin: float) -> bytes:
    """The device's notice, which stays in the socket. Empty if it is late, or the process is gone."""
    until = time.perf_counter() + spin
    while time.perf_counter() < until:
        try:
            return connection.recv(DONE.size, socket.MSG_PEEK)
        except BlockingIOError:
            system.yield_core()  # the queue's thread may be waiting for this very core
    if system.wait_readable(connection, _PATIENCE * _MOST_SECONDS):
        return connection.recv(DONE.size, socket.MSG_PEEK)
    return b""
