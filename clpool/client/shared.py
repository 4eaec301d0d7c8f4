"""A client's side of the shared-memory transport: it places requests in the segment, and rings the doorbell."""

import mmap
import socket
from collections.abc import Sequence

import trio

from clpool.api.alarm import Alarm
from clpool.ipc import system
from clpool.protocol import doorbell
from clpool.protocol.doorbell import ANSWER, REQUEST
from clpool.protocol.frames import HEADER
from clpool.protocol.infer import Buffer, Head

_READ_BYTES = 1 << 14


class Segment:
    """A region is in use from `allocate` until the server's notice, even if its request is cancelled before."""

    def __init__(self, memory: mmap.mmap, bell: socket.socket) -> None:
        self.bell = bell
        self.regions: dict[int, Head] = {}
        """Those in use, by offset."""
        self.in_use = Alarm()
        self._memory = memoryview(memory)
        self._top = 0
        self._free: dict[int, list[int]] = {}
        """By size. A client's requests come in few sizes, and all is free again whenever none is in flight."""
        self._unsent = bytearray()
        self._unread = b""
        self._posted = Alarm()
        bell.setblocking(False)

    @property
    def idle(self) -> bool:
        return not self.regions and not self._unsent

    def fits(self, head: Head) -> bool:
        return doorbell.footprint(head) <= len(self._memory)

    def allocate(self, head: Head) -> int | None:
        """An offset, which is 0 if no region is in use. None if there is no room."""
        size = doorbell.footprint(head)
        if free := self._free.get(size):
            offset = free.pop()
        elif self._top + size <= len(self._memory):
            offset, self._top = self._top, self._top + size
        else:
            return None
        self.regions[offset] = head
        self.in_use.ring()
        return offset

    def free(self, offset: int) -> None:
        head = self.regions.pop(offset)
        if self.regions:
            self._free.setdefault(doorbell.footprint(head), []).append(offset)
        else:
            self._top = 0
            self._free.clear()

    def write(self, offset: int, head: Head, data: Sequence[Buffer]) -> None:
        memory = self._memory
        memory[offset : offset + len(head.encoded)] = head.encoded
        for (start, size), part in zip(head.inputs, data, strict=True):
            memory[offset + start : offset + start + size] = part

    def inputs(self, offset: int, head: Head) -> list[memoryview]:
        """Views of what `write` put there."""
        return [self._memory[offset + start : offset + start + size] for start, size in head.inputs]

    def reply(self, offset: int, head: Head) -> tuple[int, bytearray]:
        """Its kind, and a copy of its payload."""
        start = doorbell.reply_offset(offset, head.size)
        size, kind, _ = HEADER.unpack_from(self._memory, start)
        return kind, bytearray(self._memory[start + HEADER.size : start + HEADER.size + size])

    def ring(self, offset: int, size: int, now: bool) -> None:
        """Unless `now`, the notices of one turn of the event loop leave in one write."""
        self._unsent += REQUEST.pack(offset, size)
        if now:
            self.flush()
        if self._unsent:
            self._posted.ring()

    def flush(self) -> None:
        try:
            if self._unsent:
                del self._unsent[: self.bell.send(self._unsent, system.SEND_FLAGS)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # the reader finds the same

    async def write_forever(self) -> None:
        while True:
            await (trio.lowlevel.wait_writable(self.bell) if self._unsent else self._posted.wait())
            self.flush()

    def receive(self) -> list[int]:
        """The notices that have come. Raises EOFError or OSError once the server has gone."""
        try:
            received = self.bell.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        if not received:
            raise EOFError("the connection was closed")
        notices = self._unread + received
        whole = len(notices) - len(notices) % ANSWER.size
        self._unread = notices[whole:]
        return [notice for (notice,) in ANSWER.iter_unpack(notices[:whole])]

    def close(self) -> None:
        self.bell.close()
