"""The direct path of a client: a lone thread rings the server's doorbell, and waits for the answer itself."""

import socket
from typing import Any

from clpool.api.request import Request
from clpool.api.result import Result
from clpool.client.served import Served
from clpool.client.session import Session, Wire
from clpool.errors import Error
from clpool.ipc import system
from clpool.protocol import infer
from clpool.protocol.doorbell import ANSWER, REQUEST
from clpool.protocol.frames import Kind

_MOST_SECONDS = 0.03  # another thread that calls meanwhile waits, so a longer wait is left to trio's thread
_ANSWERED = ANSWER.pack(0)


class DirectPath:
    """It uses offset 0 of a segment with no region in use. Its request is in flight while `_sent` is the longer.

    `list.extend(map(...))` makes the system call and records it with no Python code between, and so no Ctrl-C.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._sent: list[int] = []
        self._received: list[bytes] = []

    def accepts(self, request: Request[Served]) -> bool:
        segment, wire = self._session.segment, request.details
        self._sent, self._received = [], []
        return (
            segment is not None
            and segment.idle
            and type(wire) is Wire
            and not wire.head.parameters.version
            and request.rows > 0
            and segment.fits(wire.head)
        )

    def run(self, request: Request[Served]) -> Result | None:
        segment, head = self._session.segment, request.details.head
        assert segment is not None
        segment.write(0, head, request.data)
        try:
            self._sent.extend(map(segment.bell.send, [REQUEST.pack(0, head.size)], [system.SEND_FLAGS]))
            if not system.wait_readable(segment.bell, _MOST_SECONDS):
                return None
            if segment.bell.recv(ANSWER.size, socket.MSG_PEEK) != _ANSWERED:
                return None
            kind, payload = segment.reply(0, head)
            if kind != Kind.RESULT:
                return None
            result = infer.decode_result(payload, head, request.single)
            self._received.extend(map(segment.bell.recv, [ANSWER.size]))
        except (OSError, Error):
            return None
        return result

    def adopt(self, request: Request[Any]) -> None:
        session = self._session
        if len(self._sent) > len(self._received) and session.segment is not None:
            session.segment.allocate(request.details.head)
            session.expect(request, 0)
        session.start(request)
