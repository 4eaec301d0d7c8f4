"""The pool's connection to one device process, from its start to its death."""

import contextlib
import math
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import trio

from clpool.api.alarm import Alarm
from clpool.device.messages import DONE, RUN, Connect, Load, Mismatch, Notice, Upgraded
from clpool.ipc import system
from clpool.ipc.child import Child, Files
from clpool.pool.batches import Batch
from clpool.pool.instance import ModelInstance

_PATIENCE = 10  # times what the batches in flight should take, on top of batch_timeout
_LOADING_PATIENCE = 10  # times batch_timeout: a driver may hold up batches while it compiles another network's kernels
_MESSAGE_SECONDS = 5  # messages are short and written whole, so this only guards against the unforeseen


class InFlightBatch(NamedTuple):
    batch: Batch
    instance: ModelInstance
    input_slot: int
    output_slot: int
    sent: float


@dataclass(eq=False)
class Worker:
    """One queue of a device. Its counts outlive the device's processes."""

    connection: socket.socket | None = None
    in_flight: deque[InFlightBatch] = field(default_factory=deque)
    started: Alarm = field(default_factory=Alarm)
    batches: int = 0
    rows: int = 0


class Owner(Protocol):
    def on_batch_done(self, sent: InFlightBatch, seconds: float, finite: bool) -> None: ...
    def mismatched(self, mismatch: Mismatch) -> None: ...
    def noticed(self, notice: Notice) -> None: ...
    def upgraded(self, upgrade: Upgraded) -> None: ...
    def lost(self, in_flight: list[InFlightBatch]) -> None: ...


class Link:
    """Any fault, wherever it is noticed, goes to `fail`, which cancels the nursery's tasks."""

    def __init__(self, child: Child, owner: Owner, nursery: trio.Nursery, clock: Callable[[], float]) -> None:
        self.child = child
        self.failed = False
        self.fault: str | None = None
        """Why it was given up. None where the process died by itself."""
        self._loading = False
        self._loaded_at = -math.inf
        self._owner = owner
        self._nursery = nursery
        self._clock = clock
        self._workers: list[Worker] = []
        self._idle: trio.Event | None = None
        self._reply, self._replies = trio.open_memory_channel[Any](math.inf)
        child.channel.socket.settimeout(_MESSAGE_SECONDS)
        nursery.start_soon(self._listen)

    async def ask(self, command: object, timeout: float, doing: str, files: Files = ()) -> Any:
        """The reply to a command. On a fault, the calling task is cancelled."""
        self._loading = isinstance(command, Load)
        try:
            self.child.channel.send(command, files)
        except OSError:
            self.fail(None)
        for seconds in timeout, 0.05:  # it may be this thread that was held up, with the reply waiting
            with trio.move_on_after(seconds):
                reply = await self._replies.receive()
                if self._loading:
                    self._loading, self._loaded_at = False, self._clock()
                return reply
        self.fail(f"it hung for {timeout:g} s while {doing}")
        return await trio.sleep_forever()

    @trio.lowlevel.enable_ki_protection
    async def _listen(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self.child.channel.socket)
            try:
                message = self.child.channel.receive()
            except (EOFError, OSError):
                return self.fail(None)
            if isinstance(message, Mismatch):
                for worker in self._workers:
                    self._drain(worker)  # the audited batch's notice says whose position it was
                self._owner.mismatched(message)
            elif isinstance(message, Notice):
                self._owner.noticed(message)
            elif isinstance(message, Upgraded):
                self._owner.upgraded(message)
            else:
                self._reply.send_nowait(message)

    async def connect(self, workers: list[Worker], start_timeout: float, batch_timeout: float) -> None:
        """Give each worker a socket to its queue's thread, and a task that reads it."""
        self._workers = workers
        with contextlib.ExitStack() as stack:
            theirs = []
            for worker in workers:
                worker.connection, other = system.socket_pair()
                worker.connection.setblocking(False)
                theirs.append(stack.enter_context(other))
                self._nursery.start_soon(self._work, worker, worker.connection)
            await self.ask(Connect(), start_timeout, "starting", theirs)
        self._nursery.start_soon(self._watch, batch_timeout)

    def send(self, batch: Batch, instance: ModelInstance, spin: float, now: float) -> None:
        worker = self._workers[0]
        if worker.in_flight:
            worker = min(self._workers, key=lambda worker: len(worker.in_flight))
        input_slot, output_slot = instance.next_slots()
        instance.gather(input_slot, batch.chunks, batch.rows)
        assert worker.connection is not None
        with contextlib.suppress(ConnectionError):  # the worker's task is about to find the process dead
            worker.connection.send(RUN.pack(instance.key, input_slot, output_slot, batch.rows, spin), system.SEND_FLAGS)
        self.expect(worker, InFlightBatch(batch, instance, input_slot, output_slot, now))

    def expect(self, worker: Worker, sent: InFlightBatch) -> None:
        """Wait for the end of a batch that has been sent."""
        sent.instance.take(sent.input_slot, sent.output_slot)
        worker.in_flight.append(sent)
        worker.started.ring()
        if self._idle is not None:
            self._idle.set()

    @trio.lowlevel.enable_ki_protection
    async def _work(self, worker: Worker, connection: socket.socket) -> None:
        """It leaves the socket alone while nothing is in flight, so that the direct path wakes nobody."""
        while True:
            if worker.in_flight:
                await trio.lowlevel.wait_readable(connection)
                self._drain(worker)
            else:
                await worker.started.wait()

    def spin(self, seconds: float) -> None:
        """Poll for the answer to a lone batch, without returning to the event loop."""
        worker, until = self._workers[0], time.perf_counter() + seconds
        while worker.in_flight and not self._drain(worker) and time.perf_counter() < until:
            system.yield_core()  # the queue's thread may be waiting for this very core

    def _drain(self, worker: Worker) -> bool:
        """Report the batches that have ended. False if there was no news."""
        if self.failed or worker.connection is None:
            return True
        try:
            notices = worker.connection.recv(64 * DONE.size)
        except BlockingIOError:
            return False
        except ConnectionError:
            notices = b""
        if not notices:
            self.fail(None)
        for seconds, finite, audited in DONE.iter_unpack(notices):
            if not self.failed:
                sent = worker.in_flight.popleft()
                worker.batches += 1
                worker.rows += sent.batch.rows
                if audited >= 0:
                    sent.instance.note_audit(sent.batch.chunks, audited)
                self._owner.on_batch_done(sent, seconds, finite)
        return True

    @trio.lowlevel.enable_ki_protection
    async def _watch(self, timeout: float) -> None:
        """Finds a hung queue. It looks a few times in each timeout, and not at all while the device is idle."""
        suspects: dict[Batch, float] = {}
        while True:
            if not any(worker.in_flight for worker in self._workers):
                suspects, self._idle = {}, trio.Event()
                await self._idle.wait()
                self._idle = None
            await trio.sleep(timeout / 4)
            for worker in self._workers:
                self._drain(worker)  # it may be this thread that was held up
            now = self._clock()
            in_flight = [sent for worker in self._workers for sent in worker.in_flight]
            allowed = timeout + _PATIENCE * sum(sent.batch.expected for sent in in_flight)
            if self._loading:
                allowed += _LOADING_PATIENCE * timeout
            suspects = {sent.batch: suspects.get(sent.batch, now) for sent in in_flight}
            if now - max(self._loaded_at, min(suspects.values(), default=now)) > allowed:
                self.fail(f"it hung for {allowed:.3g} s in a batch")

    def fail(self, fault: str | None) -> None:
        """Kill the process, and hand its batches back."""
        if self.failed:
            return
        self.failed, self.fault = True, fault
        self.child.kill()
        self._nursery.cancel_scope.cancel()
        in_flight = [sent for worker in self._workers for sent in worker.in_flight]
        for worker in self._workers:
            worker.in_flight.clear()
        self._owner.lost(in_flight)

    def close(self) -> None:
        """After the nursery has ended."""
        for worker in self._workers:
            if worker.connection is not None:
                worker.connection.close()
                worker.connection = None
