"""Frames over a stream, for both ends. Frames queued in one turn of the event loop leave in one write."""

import math
import os
import socket
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence

import trio

from clpool.api.alarm import Alarm
from clpool.api.polling import Poller
from clpool.ipc import system
from clpool.protocol.frames import Frame, Parser

BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError, EOFError, OSError)
"""How a channel ends."""

_SMALL_BYTES = 1 << 16  # for a larger read, malloc would map and unmap pages, however little came
_JOINED_BYTES = 1 << 18  # about what a socket takes at once
_LARGE_BYTES = 1 << 20


class Channel:
    """A peer that stops for `stall_timeout` inside a frame, or leaves much of ours unread, breaks the channel.

    A little may wait for ever: an idle C client does not read, and its socket fills with the GREETINGs of swaps.

    Without TLS it calls the socket directly where it can: trio's stream would double the cost of a lone request.
    """

    def __init__(self, stream: trio.abc.Stream, limits: Mapping[int, int], stall_timeout: float = math.inf) -> None:
        self.stream = stream
        self.parser = Parser(limits)
        self.unsent = 0
        """Bytes."""
        self.progressed: Callable[[], object] = lambda: None
        """Called when `write_forever` has sent some."""
        self.poller: Poller | None = None
        """Needed by `listen`."""
        self.expects_file = False
        self.files: deque[int] = deque()
        """Those that have come while one was expected, for the owner to take or close."""
        self._socket = _plain_socket(stream) if isinstance(stream, trio.SocketStream) else None
        self._stall_timeout = stall_timeout
        self._outbox: OrderedDict[Hashable, bytes | memoryview] = OrderedDict()
        self._posted = Alarm()
        self._writing = trio.CancelScope()

    @property
    def is_backed_up(self) -> bool:
        """Whether more waits to be sent than the small frames of one turn would explain."""
        return self.unsent > _SMALL_BYTES

    async def receive(self) -> Frame:
        """For a greeting, with a time limit round it."""
        while (frame := self.parser.next_frame()) is None:
            self._feed(await self.stream.receive_some(_SMALL_BYTES))
        return frame

    @trio.lowlevel.enable_ki_protection
    async def listen(self, take: Callable[[], bool]) -> None:
        """Call `take` now and after each read, until it returns False. It should take what frames `parser` has."""
        assert self.poller is not None
        poller = self.poller
        failure: Exception | None = None
        stopped = inside = False

        def received(read: Callable[[], bool]) -> None:
            nonlocal failure, stopped, inside
            try:
                if stopped or not read():
                    return
                stopped = not take()
                if self.parser.inside_frame and not stopped and self._read_now():  # the rest has usually come
                    stopped = not take()
            except Exception as error:  # this may be the poller's task
                failure, stopped = error, True
            if stopped:
                scope.cancel()
                poller.interrupt()
            elif self.parser.inside_frame or inside:
                inside = self.parser.inside_frame
                scope.relative_deadline = self._stall_timeout if inside else math.inf

        with trio.CancelScope() as scope:
            received(lambda: True)
            if self._socket is not None:
                await poller.watch(self._socket, lambda: received(self._read_now))
            while True:
                self._feed(await self.stream.receive_some(_SMALL_BYTES))
                received(lambda: True)
        if failure is not None:
            try:
                raise failure
            finally:
                failure = None  # or it would keep this frame, and so the channel, until a garbage collection
        if not stopped:
            raise trio.TooSlowError

    def _read_now(self) -> bool:
        if self._socket is None:
            return False
        try:
            if self.expects_file:
                data, files = system.receive_with_file(self._socket, _SMALL_BYTES)
                self.files += files
                self._feed(data)
                return True
            if self.parser.inside_frame:
                with self.parser.space() as space:
                    if len(space) >= _SMALL_BYTES and (count := self._socket.recv_into(space)):
                        self.parser.filled(count)
                        return True
            self._feed(self._socket.recv(_SMALL_BYTES))
        except BlockingIOError:
            return False
        return True

    def _feed(self, data: bytes | bytearray) -> None:
        if not data:
            raise EOFError("the connection was closed")
        self.parser.feed(data)

    def send(self, frame: bytes | memoryview, key: Hashable = None, alone: bool = False) -> None:
        """With a key, it can be withdrawn until it starts to leave. One that is `alone`, or large, goes at once."""
        if (alone or len(frame) >= _SMALL_BYTES) and not self.unsent and self._socket is not None:
            try:
                sent = self._socket.send(frame, system.SEND_FLAGS)
            except OSError:
                sent = 0  # full, broken or closed. A request can end after its connection
            if sent == len(frame):
                return
            if sent:
                frame, key = memoryview(frame)[sent:], None
        self._outbox[object() if key is None else key] = frame
        self.unsent += len(frame)
        self._limit_stall()
        self._posted.ring()
        if self.poller is not None:
            self.poller.woke_tasks = True

    def send_files(self, frame: bytes, files: Sequence[int]) -> bool:
        """Send a frame with open files attached, now or not at all."""
        if self.unsent or self._socket is None:
            return False
        try:
            sent = system.send_with_files(self._socket, frame, files)
        except OSError:
            return False
        if sent < len(frame):
            self.send(frame[sent:])
        return True

    def stop_sending(self) -> None:
        """Once `write_forever` has ended, so that no frame leaves by itself either."""
        self._socket = None

    def close_files(self) -> None:
        while self.files:
            os.close(self.files.pop())

    def close_in_fork(self) -> None:
        """Close a fork's copy of the socket, which would keep the connection open after its owner has gone."""
        stream = self.stream.transport_stream.stream if isinstance(self.stream, trio.SSLStream) else self.stream
        if isinstance(stream, trio.SocketStream) and (descriptor := stream.socket.detach()) >= 0:
            os.close(descriptor)

    def withdraw(self, key: Hashable) -> bool:
        frame = self._outbox.pop(key, b"")
        self.unsent -= len(frame)
        return bool(frame)

    async def write_forever(self) -> None:
        while True:
            while not self._outbox:
                await self._posted.wait()
            await self._write(self._take_some())

    def _take_some(self) -> memoryview:
        """One large frame, or some small ones joined, which saves writes. The rest can still be withdrawn."""
        frames = [self._outbox.popitem(last=False)[1]]
        if (size := len(frames[0])) >= _SMALL_BYTES:
            return memoryview(frames[0])
        while self._outbox and size < _JOINED_BYTES and len(next(iter(self._outbox.values()))) < _SMALL_BYTES:
            frames.append(self._outbox.popitem(last=False)[1])
            size += len(frames[-1])
        return memoryview(b"".join(frames))

    async def _write(self, data: memoryview) -> None:
        for start in range(0, len(data), _LARGE_BYTES):
            with trio.CancelScope() as self._writing:
                self._limit_stall()
                await self.write_all(data[start : start + _LARGE_BYTES])
            if self._writing.cancelled_caught:
                raise trio.TooSlowError
            self.unsent -= min(_LARGE_BYTES, len(data) - start)
            self.progressed()

    def _limit_stall(self) -> None:
        if self.is_backed_up and self._writing.relative_deadline == math.inf:
            self._writing.relative_deadline = self._stall_timeout

    async def write_all(self, data: bytes | memoryview) -> None:
        """Others call this only before `write_forever` starts.

        On a socket, no other task runs between the last write and the return, so `unsent` is never out of date.
        """
        if self._socket is None:
            await self.stream.send_all(data)
            return
        await trio.lowlevel.checkpoint()
        while data:
            try:
                data = data[self._socket.send(data, system.SEND_FLAGS) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._socket)


def _plain_socket(stream: trio.SocketStream) -> socket.socket:
    """The stream's socket as the standard library's. The stream goes on using it, and closes it."""
    wrapped = stream.socket
    plain = socket.socket(wrapped.family, wrapped.type, wrapped.proto, wrapped.detach())
    stream.socket = trio.socket.from_stdlib_socket(plain)  # which makes it non-blocking
    return plain
