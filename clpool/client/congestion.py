"""Keeps a client's requests fresh while its server reads them more slowly than they are made.

Sent in order, each would reach the server just before its deadline or after it, and none would be answered in time. So
once a request expires, the socket buffers little, and those that wait long in the client make way for newer ones.
"""

import contextlib
import math
from collections import deque
from collections.abc import Container

from clpool.transport.addresses import set_send_buffer
from clpool.transport.channel import Channel

_MOST_DELAY = 0.125  # of a timeout. Under overload, a server allows half of it for the whole way there and back


class Congestion:
    """For the INFERs of one connection. `unanswered` has the ids of those that have not ended."""

    def __init__(self, channel: Channel, unanswered: Container[int]) -> None:
        self._channel = channel
        self._unanswered = unanswered
        self._delayed: deque[tuple[float, float, int]] = deque()
        """For each that had to wait for the socket: when it is stale, its timeout, and its id."""
        self._until = -math.inf

    def expired(self, timeout: float, now: float) -> None:
        """A request has had no word from the server in time. The congestion lasts for another such timeout."""
        if self._until == -math.inf:
            self._set_buffer(short=True)
        self._until = now + timeout

    def sent(self, number: int, timeout: float, now: float) -> list[int]:
        """A request has been given to the channel. Returns the older ones that are withdrawn to make way for it."""
        if -math.inf < self._until < now:
            self._until = -math.inf
            self._set_buffer(short=False)
        delayed, withdrawn = self._delayed, []
        while delayed and (delayed[0][2] not in self._unanswered or delayed[0][0] < now < self._until):
            _, its_timeout, oldest = delayed.popleft()
            if self._channel.withdraw(oldest):
                withdrawn.append(oldest)
                self.expired(its_timeout, now)
        if timeout < math.inf and self._channel.unsent:
            delayed.append((now + _MOST_DELAY * timeout, timeout, number))
        return withdrawn

    def _set_buffer(self, *, short: bool) -> None:
        with contextlib.suppress(OSError):  # the connection may have just ended
            set_send_buffer(self._channel.stream, short=short)
