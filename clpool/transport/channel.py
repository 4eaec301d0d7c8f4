"""Frames over a stream, for both ends. Frames queued in one turn of the event loop leave in one write."""

import contextlib
import math
import os
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence

import trio

from clpool.api.alarm import Alarm
from clpool.ipc import segments, system
from clpool.protocol.frames import Frame, Parser

BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError, EOFError, OSError)
"""How a channel ends."""

_SMALL_BYTES = 1 << 16  # for a larger read, malloc would map and unmap pages, however little came
_LARGE_BYTES = 1 << 20


class Channel:
    """A peer that stops for `stall_timeout` inside a frame, its own or ours, breaks the channel.

    Without TLS it calls the socket directly where it can: trio's stream would double the cost of a lone request.
    """

    def __init__(self, stream: trio.abc.Stream, limits: Mapping[int, int], stall_timeout: float = math.inf) -> None:
        self.stream = stream
        self.parser = Parser(limits)
        self.unsent = 0
        """Bytes."""
        self.progressed: Callable[[], object] = tuple
        """Called when some have left."""
        self.make_room: Callable[[int], Awaitable[None]] | None = None
        """Awaited before each read inside a frame, with the bytes that the frame may then take."""
        self._socket = stream.socket if isinstance(stream, trio.SocketStream) else None
        self._stall_timeout = stall_timeout
        self._outbox: dict[Hashable, bytes | memoryview] = {}
        self._posted = Alarm()

    async def receive(self) -> Frame:
        parser, reads = self.parser, 0
        while (frame := parser.next_frame()) is None:
            if not parser.inside_frame:
                await self._read()
            else:
                if self.make_room is not None:
                    await self.make_room(parser.capacity)
                if reads != 1 or not self._read_now():  # the rest of a large frame has usually come with its start
                    with trio.fail_after(self._stall_timeout):
                        await self._read()
            reads += 1
        return frame

    async def _read(self) -> None:
        if self._socket is None:
            self._feed(await self.stream.receive_some(_SMALL_BYTES))
        else:
            await trio.lowlevel.wait_readable(self._socket)
            self._read_now()

    def _read_now(self) -> bool:
        if self._socket is None:
            return False
        try:
            if self.parser.inside_frame:
                with self.parser.space() as space:
                    if len(space) >= _SMALL_BYTES and (count := system.read_socket_into(self._socket.fileno(), space)):
                        self.parser.filled(count)
                        return True
            self._feed(system.read_socket(self._socket.fileno(), _SMALL_BYTES))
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
                sent = system.write_socket(self._socket.fileno(), frame)
            except OSError:
                sent = 0  # full, or broken, which the writer will find too
            if sent == len(frame):
                self.progressed()
                return
            if sent:
                frame, key = memoryview(frame)[sent:], None
        self._outbox[object() if key is None else key] = frame
        self.unsent += len(frame)
        self._posted.ring()

    @property
    def carries_files(self) -> bool:
        return segments.AVAILABLE and self._socket is not None and self._socket.family.name == "AF_UNIX"

    def send_files(self, frame: bytes, files: Sequence[int]) -> bool:
        """Send a frame with open files attached, now or not at all."""
        if self.unsent or self._socket is None:
            return False
        try:
            sent = segments.send_files(self._socket.fileno(), frame, files)
        except OSError:
            return False
        if sent < len(frame):
            self.send(frame[sent:])
        return True

    async def receive_with_files(self, files: list[int], most: int) -> Frame:
        """Adds the files that come meanwhile to `files`, for the caller to close."""
        assert self._socket is not None
        while (frame := self.parser.next_frame()) is None:
            await trio.lowlevel.wait_readable(self._socket)
            with contextlib.suppress(BlockingIOError):
                data, received = segments.receive_files(self._socket.fileno(), _SMALL_BYTES, most)
                files += received
                self._feed(data)
        return frame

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
            frames = list(self._outbox.values())
            self._outbox.clear()
            if self.unsent < _SMALL_BYTES * len(frames):  # small ones are cheaper to copy than to send apart
                frames = [b"".join(frames)]
            frames.reverse()
            while frames:
                await self._write(memoryview(frames.pop()))

    async def _write(self, data: memoryview) -> None:
        for start in range(0, len(data), _LARGE_BYTES):
            with trio.CancelScope(relative_deadline=self._stall_timeout) as scope:
                await self.write_all(data[start : start + _LARGE_BYTES])
            if scope.cancelled_caught:
                raise trio.TooSlowError
            self.unsent -= min(_LARGE_BYTES, len(data) - start)
            self.progressed()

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
                data = data[system.write_socket(self._socket.fileno(), data) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._socket)
