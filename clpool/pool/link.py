"""The pool's connection to one device process, from its start to its death."""

import contextlib
import math
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import trio

from clpool.api.alarm import Alarm
from clpool.api.request import Request
from clpool.device.messages import DONE, RUN, Connect, Load, Mismatch, Upgraded
from clpool.ipc import system
from clpool.ipc.child import Child, Files
from clpool.pool.batches import Batch, Chunk
from clpool.pool.instance import ModelInstance
from clpool.pool.polling import Polling

_PATIENCE = 10  # times what the batches in flight should take, on top of batch_timeout
_LOADING_PATIENCE = 10  # times batch_timeout: a driver may hold up batches while it compiles another network's kernels
_MESSAGE_SECONDS = 5  # messages are short and written whole, so this only guards against the unforeseen


class InFlightBatch(NamedTuple):
    batch: Batch
    instance: ModelInstance
    input_slot: int
    output_slot: int
    sent: float


class Wait(NamedTuple):
    """How the two processes wait for a batch."""

    spin: float
    """How long the device polls for the next one."""
    poll_until: float
    """Until when the pool polls for this one."""
    lone: bool
    """Whether its caller is the only one, so that neither process need attend to anything else meanwhile."""


_SLEEP = Wait(0, -math.inf, False)


@dataclass(eq=False)
class Worker:
    """One queue of a device. Its counts outlive the device's processes."""

    connection: socket.socket | None = None
    in_flight: deque[InFlightBatch] = field(default_factory=deque)
    started: Alarm = field(default_factory=Alarm)
    wait: Wait = _SLEEP
    stand_ins: int = 0
    """The callers that are polling in its place."""
    batches: int = 0
    rows: int = 0


class Owner(Protocol):
    def on_batch_done(self, sent: InFlightBatch, seconds: float, finite: bool) -> None: ...
    def mismatched(self, mismatch: Mismatch) -> None: ...
    def upgraded(self, upgrade: Upgraded) -> None: ...
    def lost(self, in_flight: list[InFlightBatch]) -> None: ...


class Link:
    """Any fault, wherever it is noticed, goes to `fail`, which cancels the nursery's tasks."""

    def __init__(
        self, child: Child, owner: Owner, nursery: trio.Nursery, clock: Callable[[], float], polling: Polling
    ) -> None:
        self.child = child
        self.failed = False
        self.fault: str | None = None
        """Why it was given up. None where the process died by itself."""
        self._loading_since: float | None = None
        self._loaded_for = 0.0
        self._owner = owner
        self._nursery = nursery
        self._clock = clock
        self._polling = polling
        self._workers: list[Worker] = []
        self._latest = Worker()
        self._idle: trio.Event | None = None
        self._reply, self._replies = trio.open_memory_channel[Any](math.inf)
        child.channel.socket.settimeout(_MESSAGE_SECONDS)
        nursery.start_soon(self._listen)

    async def ask(self, command: object, timeout: float, doing: str, files: Files = ()) -> Any:
        """The reply to a command. On a fault, the calling task is cancelled."""
        self._loading_since = self._clock() if isinstance(command, Load) else None
        try:
            self.child.channel.send(command, files)
        except OSError:
            self.fail(None)
        for seconds in timeout, 0.05:  # it may be this thread that was held up, with the reply waiting
            with trio.move_on_after(seconds):
                reply = await self._replies.receive()
                self._loaded_for, self._loading_since = self._load_seconds(), None
                return reply
        self.fail(f"it hung for {timeout:g} s while {doing}")
        return await trio.sleep_forever()

    def _load_seconds(self) -> float:
        """The time that the process has spent on loading networks so far."""
        return self._loaded_for + (0 if self._loading_since is None else self._clock() - self._loading_since)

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

    def send(self, batch: Batch, instance: ModelInstance, now: float, wait: Wait = _SLEEP) -> None:
        worker, slots = self.launch(batch.chunks, batch.rows, instance, wait)
        self.expect(worker, InFlightBatch(batch, instance, *slots, now))

    def launch(
        self, chunks: list[Chunk], rows: int, instance: ModelInstance, wait: Wait
    ) -> tuple[Worker, tuple[int, int]]:
        """Set the device going. `expect` must follow, with this worker and these slots."""
        worker = self._workers[0]
        if worker.in_flight:
            worker = min(self._workers, key=lambda worker: len(worker.in_flight))
        self._latest, worker.wait, slots = worker, wait, instance.next_slots()
        instance.gather(slots[0], chunks, rows)
        assert worker.connection is not None
        with contextlib.suppress(ConnectionError):  # the worker's task is about to find the process dead
            worker.connection.send(RUN.pack(instance.key, *slots, rows, wait.spin, wait.lone), system.SEND_FLAGS)
        return worker, slots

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
            if worker.stand_ins or not worker.in_flight:
                await worker.started.wait()
            elif self._polling.go_on(worker.wait.poll_until):
                self._drain(worker)
                if worker.in_flight:
                    await trio.lowlevel.checkpoint()
            else:
                await trio.lowlevel.wait_readable(connection)
                self._drain(worker)

    async def poll(self, request: Request[Any]) -> None:
        """Poll for the latest batch in its worker's place, so that the caller need not be woken.

        The event loop has a turn between two polls. With a lone request, it has only one for each batch.
        """
        worker = self._latest
        worker.stand_ins += 1
        try:
            await trio.lowlevel.checkpoint()
            while worker.in_flight and not request.ended and self._polling.go_on(worker.wait.poll_until):
                news = self._drain(worker)
                if not request.ended and (news or not worker.wait.lone):
                    await trio.lowlevel.checkpoint()
        finally:
            worker.stand_ins -= 1
            if worker.in_flight:
                worker.started.ring()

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
        suspects: dict[Batch, tuple[float, float]] = {}  # the clock and `_load_seconds`, when each was first seen
        while True:
            if not any(worker.in_flight for worker in self._workers):
                suspects, self._idle = {}, trio.Event()
                await self._idle.wait()
                self._idle = None
            await trio.sleep(timeout / 4)
            for worker in self._workers:
                self._drain(worker)  # it may be this thread that was held up
            now, loading = self._clock(), self._load_seconds()
            in_flight = [sent for worker in self._workers for sent in worker.in_flight]
            allowed = timeout + _PATIENCE * sum(sent.batch.expected for sent in in_flight)
            suspects = {sent.batch: suspects.get(sent.batch, (now, loading)) for sent in in_flight}
            since, loading_then = min(suspects.values(), default=(now, loading))
            allowed += min(loading - loading_then, _LOADING_PATIENCE * timeout)
            if now - since > allowed:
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
