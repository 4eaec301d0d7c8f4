"""The server's side of the shared-memory transport.

Each client has a segment of its own, and a doorbell: a socket for notices. The client can write to the segment at any
time, so the server copies out whatever it looks at, and reads back nothing that it wrote.
"""

import contextlib
import mmap
import os
import selectors
import socket
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import trio

from clpool.api.alarm import Alarm
from clpool.api.request import Flow
from clpool.errors import Error, PoolClosed, PoolFull, RequestError
from clpool.ipc import segments, system
from clpool.network.graph import Array
from clpool.protocol import doorbell, frames, infer
from clpool.protocol.doorbell import ALIGNMENT, ANSWER, ERROR_BYTES, REQUEST
from clpool.protocol.frames import HEADER, ProtocolError
from clpool.protocol.infer import Head
from clpool.serve import descriptors
from clpool.serve.intake import Intake
from clpool.serve.memory import SMALL_BYTES
from clpool.serve.service import Service

_SLACK_BYTES = 1 << 20  # beyond the window, for heads and padding
_NOTICES_A_TURN = 1024  # before the other clients have theirs
_ARRAY_REPLIES = 8  # from so many on, NumPy writes them faster than a loop
_MAX_UNSENT_BYTES = 1 << 18
_SEND_BUFFER_BYTES = 1 << 20  # Linux charges a few hundred bytes for each write, however small


class SharedMemory:
    """All of a server's segments. One task serves every doorbell, so that a busy moment costs one wake-up."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.size = service.limits.max_request_bytes + _SLACK_BYTES
        self.used = 0
        """Bytes: of each segment, as far as any request has reached."""
        self.selector = selectors.DefaultSelector()
        self.segments: set[Segment] = set()
        self.idle = Alarm()

    @property
    def available(self) -> bool:
        return segments.AVAILABLE and self.service.settings.max_shared_bytes > 0

    @contextlib.contextmanager
    def open_segment(self, flow: Flow) -> Iterator[tuple["Segment", list[int]]]:
        """A segment, and the files to send to its client within the block."""
        if len(self.segments) >= self.service.settings.max_connections:
            raise PoolFull("the server cannot share memory with any more clients")
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
            try:
                descriptor, memory = segments.create(self.size)
                theirs.callback(os.close, descriptor)
                ours, other = system.socket_pair()
                theirs.enter_context(other)
                undo.enter_context(ours)
                if not descriptors.allows_shared_memory(ours.fileno()):
                    raise PoolFull("the server has too many files open to share memory")
                other.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
                segment = Segment(self, flow, memory, ours)
            except OSError as error:
                raise PoolFull(f"the server cannot share memory now: {error.strerror}") from None
            undo.callback(segment.close)
            yield segment, [descriptor, other.fileno()]
            undo.pop_all()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        try:
            if self.available:
                while True:
                    await trio.lowlevel.wait_readable(self.selector.fileno())  # type: ignore[attr-defined,unused-ignore]
                    for key, _ in self.selector.select(0):
                        key.data.serve()
            await trio.sleep_forever()
        finally:
            for segment in list(self.segments):
                segment.close()
            self.selector.close()

    async def wait_idle(self) -> None:
        """For a drain."""
        while any(segment.unanswered for segment in self.segments):
            await self.idle.wait()


class Segment(Intake):
    """A request's tag is its offset. It lasts until its doorbell is closed, and shares its connection's flow."""

    client_can_write = True

    def __init__(self, owner: SharedMemory, flow: Flow, memory: mmap.mmap, bell: socket.socket) -> None:
        super().__init__(owner.service, flow)
        self.closed = False
        self.answered: list[Alarm] = [owner.idle]
        """Rung when nothing is unanswered, during a drain."""
        self._owner = owner
        self._memory = memoryview(memory)
        self._bell = bell
        self._reach = 0
        self._replies: dict[int, int] = {}
        """The offset of each unanswered request's reply."""
        self._unread = self._unsent = b""
        bell.setblocking(False)
        owner.selector.register(bell, selectors.EVENT_READ, self)
        owner.segments.add(self)

    def serve(self) -> bool:
        """Take the notices that have come. Returns whether there may be more."""
        if self._unsent:
            self._ring(b"")
        if self.closed:
            return False
        try:
            received = self._bell.recv(_NOTICES_A_TURN * REQUEST.size)
        except BlockingIOError:
            return False
        except OSError:
            received = b""
        notices = self._unread + received
        whole = len(notices) - len(notices) % REQUEST.size
        self._unread = notices[whole:]
        try:
            if not received:
                raise EOFError
            words = memoryview(notices)[:whole].cast("I")
            offsets, sizes = words[::2].tolist(), words[1::2].tolist()
            if not self._take_usual(offsets, sizes):
                for offset, size in zip(offsets, sizes, strict=True):
                    if size:
                        self._take(offset, size)
                    else:
                        self.cancel(offset)
            self.flush()
            if len(self._unsent) > _MAX_UNSENT_BYTES:
                raise ProtocolError("the client does not read its doorbell")
        except EOFError:
            self.close()
        except ProtocolError as error:
            self.service.log.warning("client_refused", reason=str(error))
            self.close()
        except Exception:  # whatever goes wrong here, it costs only this client
            self.service.log.exception("connection_failed")
            self.close()
        return len(received) == _NOTICES_A_TURN * REQUEST.size

    def _take_usual(self, offsets: list[int], sizes: list[int]) -> bool:
        """Take all these requests at once, if they are like the last one and `_take` would accept each."""
        decoded, service, count = self.last, self.service, len(offsets)
        if decoded is None or not count or service.drain_notice is not None:
            return False
        size, cost, memory = decoded.head.size, count * decoded.cost, self._memory
        reply = doorbell.reply_offset(0, size)
        replies = {offset: offset + reply for offset in offsets if not offset % ALIGNMENT}
        if not (
            sizes.count(size) == len(replies) == count
            and self._replies.keys().isdisjoint(replies)
            and max(offsets) + reply + max(ERROR_BYTES, HEADER.size + decoded.head.result_size) <= self._reach
            and self.held + cost <= len(memory)
            and len(self.unanswered) + count <= service.limits.max_rows
            and service.memory.held + cost <= service.memory.limit
        ):
            return False
        head_size = len(decoded.key)
        if b"".join([memory[offset : offset + head_size] for offset in offsets]) != decoded.key * count:
            return False
        self._replies.update(replies)
        self.add(offsets, decoded, [memory[offset : offset + size] for offset in offsets])
        return True

    def _take(self, offset: int, size: int) -> None:
        reply = offset + size + -size % ALIGNMENT
        if offset % ALIGNMENT or reply + ERROR_BYTES > len(self._memory) or offset in self._replies:
            raise ProtocolError(f"a request of {size:,} bytes cannot lie at offset {offset:,} of the shared memory")
        if reply + ERROR_BYTES > self._reach and not self._extend(reply + ERROR_BYTES):
            self._ring(ANSWER.pack(offset | doorbell.DECLINED))
            return
        self._replies[offset] = reply
        service, payload = self.service, self._memory[offset : offset + size]
        try:
            if service.drain_notice is not None:
                raise PoolClosed(*service.drain_notice.args)
            decoded = self.decode(payload)
            end = reply + HEADER.size + decoded.head.result_size
            if end > len(self._memory):
                raise RequestError("the reply would pass the end of the shared memory")
        except Error as error:
            self.send_error(offset, error)
            return
        if (
            (end > self._reach and not self._extend(end))
            or self.held + decoded.cost > len(self._memory)
            or len(self.unanswered) > service.limits.max_rows
            or (service.memory.held > service.memory.limit and (self.held or decoded.cost > SMALL_BYTES))
        ):
            del self._replies[offset]
            self._ring(ANSWER.pack(offset | doorbell.DECLINED))
        else:
            self.add([offset], decoded, [payload])

    def _extend(self, end: int) -> bool:
        """Any page that the server touches is memory that it holds for this client."""
        if self._owner.used + end - self._reach > self.service.settings.max_shared_bytes:
            return False
        self._owner.used += end - self._reach
        self._reach = end
        return True

    def send_results(self, tags: Sequence[int | None], head: Head, version: int, outputs: list[memoryview]) -> None:
        memory, start = self._memory, infer.result_start(0, head, version)
        if len(tags) >= _ARRAY_REPLIES and None not in tags:
            places = np.array(list(map(self._replies.pop, tags))) // ALIGNMENT  # type: ignore[arg-type]
            self._fields(0, len(start))[places] = np.void(start)
            for (offset, size), output in zip(head.outputs, outputs, strict=True):
                if size:
                    self._fields(HEADER.size + offset, size)[places] = np.frombuffer(output, f"V{size}")
        else:
            for place, tag in enumerate(tags):
                if tag is not None:
                    reply = self._replies.pop(tag)
                    memory[reply : reply + len(start)] = start
                    for (offset, size), output in zip(head.outputs, outputs, strict=True):
                        offset += reply + HEADER.size
                        memory[offset : offset + size] = output[place * size : (place + 1) * size]
            tags = [tag for tag in tags if tag is not None]
        self._ring(struct.pack(f"<{len(tags)}I", *tags))

    def _fields(self, offset: int, size: int) -> Array:
        """An item for each aligned place in the segment: the `size` bytes that lie `offset` beyond it."""
        count = (len(self._memory) - offset - size) // ALIGNMENT + 1
        return np.ndarray(count, f"V{size}", self._memory, offset, (ALIGNMENT,))

    def send_error(self, tag: int, error: Error) -> None:
        frame, reply = frames.encode_error(0, error, doorbell.ERROR_CHARACTERS), self._replies.pop(tag)
        self._memory[reply : reply + len(frame)] = frame
        self._ring(ANSWER.pack(tag))

    def _ring(self, notices: bytes) -> None:
        if self.closed:
            return
        blocked, notices = bool(self._unsent), self._unsent + notices
        try:
            self._unsent = notices[self._bell.send(notices, system.SEND_FLAGS) :]
        except BlockingIOError:
            self._unsent = notices
        except OSError:
            self._unsent = b""  # the client has gone, which the next read will find
        if blocked != bool(self._unsent):
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
            self._owner.selector.modify(self._bell, events, self)
        if self.service.drain_notice is not None and not self.unanswered:
            self._report_idle()

    def _report_idle(self) -> None:
        for alarm in self.answered:
            alarm.ring()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.abandon(PoolClosed("the connection has ended"))
        self._owner.selector.unregister(self._bell)
        self._owner.segments.remove(self)
        self._owner.used -= self._reach
        self._bell.close()
        self._memory = memoryview(b"")
        self._report_idle()
