"""The shared-memory transport of docs/protocol.md: where messages lie, and the notices that announce them. No I/O."""

import struct

from clpool.protocol.frames import HEADER
from clpool.protocol.infer import Head

REQUEST = struct.Struct("<II")
"""From the client: the offset and size of an INFER's payload. A size of 0 cancels the request at that offset."""

ANSWER = struct.Struct("<I")
"""From the server: the offset of a request whose reply has been written."""

DECLINED = 1
"""Added to that offset where the server has not taken the request. It can be sent through the socket."""

ALIGNMENT = 64
ERROR_BYTES = 2048
"""The least room for a reply."""
ERROR_CHARACTERS = 330
"""As many as fit in that, however they are encoded."""


def reply_offset(offset: int, size: int) -> int:
    return offset + size + -size % ALIGNMENT


def footprint(head: Head) -> int:
    """The bytes that a request and its reply take."""
    reply = max(HEADER.size + head.result_size, ERROR_BYTES)
    return reply_offset(0, head.size) + reply + -reply % ALIGNMENT
