"""The pool's connection to one device process, from its start to its death."""

import contextlib
import functools
import math
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import trio

from clpool.api.alarm import Alarm
from clpool.api.polling import Poller
from clpool.device.messages import Connect, Done, Load, MessageReader, Mismatch, Runs, Upgraded, encode
from clpool.ipc import system
from clpool.ipc.subprocess import Child, Files
from clpool.pool.attachments import Attachments
from clpool.pool.batches import Batch
from clpool.pool.model import InstanceHandle

_PATIENCE = 10  # times what the batches in flight should take, on top of batch_timeout
_LOADING_PATIENCE = 10  # times batch_timeout: a driver may hold up batches while it compiles another network's kernels
_MESSAGE_SECONDS = 5  # messages are short and written whole, so this only guards against the unforeseen


class InFlightBatch(NamedTuple):
    batch: Batch
    instance: InstanceHandle


@dataclass(eq=False)
class Worker:
    """One queue of a device. Its counts outlive the device's processes."""

    connection: socket.socket | None = None
    in_flight: deque[InFlightBatch] = field(default_factory=deque)
    reader: MessageReader = field(default_factory=MessageReader)
    unsent: bytes = b""
    blocked: Alarm = field(default_factory=Alarm)
    """Rung when the socket has not taken all of a message."""
    batches: int = 0
    rows: int = 0


class LinkOwner(Protocol):
    def on_batch_done(self, sent: InFlightBatch, done: Done) -> None: ...
    def mismatched(self, mismatch: Mismatch) -> None: ...
    def upgraded(self, upgrade: Upgraded) -> None: ...
    def failed(self) -> None: ...


class Link:
    """Any fault, wherever it is noticed, goes to `fail`, which cancels the nursery's tasks."""

    def __init__(
        self, child: Child, owner: LinkOwner, nursery: trio.Nursery, clock: Callable[[], float], poller: Poller
    ) -> None:
        self.child = child
        self.failed = False
        self.fault: str | None = None
        """Why it was given up. None where the process died by itself."""
        self.lost: list[InFlightBatch] = []
        """What was in flight then."""
        self.arenas = Attachments()
        self._loading_since: float | None = None
        self._loaded_for = 0.0
        self._owner = owner
        self._nursery = nursery
        self._clock = clock
        self._poller = poller
        self._workers: list[Worker] = []
        self._sockets = contextlib.ExitStack()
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
                if self.failed:  # since the reply came, which would now describe a process that is gone
                    break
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
                self.drain()  # the audited batch's notice says whose position it was
                self._owner.mismatched(message)
            elif isinstance(message, Upgraded):
                self._owner.upgraded(message)
            else:
                self._reply.send_nowait(message)

    async def connect(self, workers: list[Worker], start_timeout: float, batch_timeout: float) -> None:
        """Give each worker a socket to its queue, and tasks that read and write it. The arenas have one more."""
        self._workers = workers
        with contextlib.ExitStack() as stack:
            ours, theirs = [], []
            for _ in range(len(workers) + 1):
                near, far = system.socket_pair()
                ours.append(self._sockets.enter_context(near))
                theirs.append(stack.enter_context(far))
            self._nursery.start_soon(self.arenas.send_forever, ours.pop(), self.child.pid, lambda: self.fail(None))
            for worker, connection in zip(workers, ours, strict=True):
                connection.setblocking(False)
                worker.connection, worker.reader, worker.unsent = connection, MessageReader(), b""
                self._nursery.start_soon(self._poller.watch, connection, functools.partial(self._drain, worker))
                self._nursery.start_soon(self._write_forever, worker, connection)
            await self.ask(Connect(), start_timeout, "starting", theirs)
        self._nursery.start_soon(self._watch, batch_timeout)

    def send(self, batch: Batch, instance: InstanceHandle, spin: float, lone: bool) -> None:
        worker = self._workers[0]
        if worker.in_flight:
            for other in self._workers[1 : instance.queues]:
                if len(other.in_flight) < len(worker.in_flight):
                    worker = other
        runs: Runs = []
        for chunk in batch.chunks:
            request = chunk.request
            addresses, first, rows = request.locate(chunk.first, chunk.rows)
            shape = request.record.region.header, request.record.region.rows, first, rows
            if not runs or runs[-1][0] != shape:
                runs.append((shape, []))
            runs[-1][1].extend(addresses)
            if request.arena not in self.arenas.attached:
                self.arenas.attach(request.arena)
                self._poller.interrupt()
        worker.unsent += encode((instance.key, batch.rows, spin, lone, runs))
        self._write(worker)
        worker.in_flight.append(InFlightBatch(batch, instance))
        instance.batches += 1
        if self._idle is not None:
            self._idle.set()

    def _write(self, worker: Worker) -> None:
        assert worker.connection is not None
        try:
            worker.unsent = worker.unsent[worker.connection.send(worker.unsent, system.SEND_FLAGS) :]
        except BlockingIOError:
            pass
        except ConnectionError:  # the worker's other task is about to find the process dead
            worker.unsent = b""
        if worker.unsent:
            worker.blocked.ring()

    @trio.lowlevel.enable_ki_protection
    async def _write_forever(self, worker: Worker, connection: socket.socket) -> None:
        while True:
            await (trio.lowlevel.wait_writable(connection) if worker.unsent else worker.blocked.wait())
            self._write(worker)

    def drain(self) -> None:
        """Report the batches that have ended."""
        for worker in self._workers:
            if worker.in_flight:
                self._drain(worker)

    def _drain(self, worker: Worker) -> None:
        if self.failed or worker.connection is None:
            return
        try:
            messages = worker.reader.read(worker.connection)
        except BlockingIOError:
            return
        except (ConnectionError, EOFError):
            self.fail(None)
            return
        for message in messages:
            if not self.failed:
                done, sent = Done._make(message), worker.in_flight.popleft()
                worker.batches += 1
                worker.rows += sent.batch.rows
                sent.instance.batches -= 1
                if done.audited >= 0:
                    sent.instance.audited_flow = sent.batch.request_at(done.audited).flow
                self._owner.on_batch_done(sent, done)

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
            self.drain()  # it may be this thread that was held up
            now, loading = self._clock(), self._load_seconds()
            in_flight = [sent for worker in self._workers for sent in worker.in_flight]
            allowed = timeout + _PATIENCE * sum(sent.batch.expected for sent in in_flight)
            suspects = {sent.batch: suspects.get(sent.batch, (now, loading)) for sent in in_flight}
            since, loading_then = min(suspects.values(), default=(now, loading))
            allowed += min(loading - loading_then, _LOADING_PATIENCE * timeout)
            if now - since > allowed:
                self.fail(f"it hung for {allowed:.3g} s in a batch")

    def fail(self, fault: str | None) -> None:
        """Kill the process."""
        if self.failed:
            return
        self.failed, self.fault = True, fault
        self.child.kill()
        self._nursery.cancel_scope.cancel()
        self._poller.interrupt()
        for worker in self._workers:
            self.lost += worker.in_flight
            worker.in_flight.clear()
        self._owner.failed()

    def close(self) -> None:
        """After the nursery has ended."""
        self._sockets.close()
        for worker in self._workers:
            worker.connection = None
