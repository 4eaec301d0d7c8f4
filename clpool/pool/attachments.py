"""Keeps a device process told of the arenas that its batches lie in."""

import contextlib
import socket
from collections.abc import Callable

import trio

from clpool.api.alarm import Alarm
from clpool.device.messages import Attach, Detach
from clpool.ipc import system
from clpool.ipc.arena import Arena
from clpool.ipc.subprocess import ControlChannel

_AT_A_TIME = 32  # so that a message has few enough files, and fits in any socket that is writable
_SEND_SECONDS = 5


class Attachments:
    """An arena is attached just before the first batch that needs it, so a device maps only what it uses."""

    def __init__(self) -> None:
        self.attached: set[Arena] = set()
        self._unsent: list[tuple[Attach | Detach, list[int]]] = []
        self._added = Alarm()
        self._channel: ControlChannel | None = None

    def attach(self, arena: Arena) -> None:
        """At once if that can be, since the device will wait for it, and a busy event loop has long passes."""
        self.attached.add(arena)
        self._unsent.append((Attach(arena.number, arena.size, arena.name, arena.trusted), arena.files))
        with contextlib.suppress(OSError):  # the task will find the same
            while self._unsent and self._channel is not None and system.is_writable(self._channel.socket):
                self._send_some(self._channel)
        if self._unsent:
            self._added.ring()

    def detach(self, arena: Arena) -> None:
        if arena in self.attached:
            self.attached.remove(arena)
            self._unsent.append((Detach(arena.number), []))
            self._added.ring()

    @trio.lowlevel.enable_ki_protection
    async def send_forever(self, connection: socket.socket, pid: int, broken: Callable[[], object]) -> None:
        connection.settimeout(_SEND_SECONDS)
        channel = self._channel = ControlChannel(connection, pid)
        while True:
            while not self._unsent:
                await self._added.wait()
            await trio.lowlevel.wait_writable(connection)
            try:
                if self._unsent and system.is_writable(connection):  # `attach` may have come first
                    self._send_some(channel)
            except OSError:
                broken()

    def _send_some(self, channel: ControlChannel) -> None:
        some = self._unsent[:_AT_A_TIME]
        channel.send([message for message, _ in some], [file for _, files in some for file in files])
        del self._unsent[:_AT_A_TIME]
