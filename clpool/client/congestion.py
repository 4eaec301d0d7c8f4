"""Congestion control for a client's requests that have timeouts.

An overloaded server would spend its time on reading requests only to shed them, and the others would grow old in their
sockets. So once requests expire, a client sends fewer at a time. The rest wait in the client, which sends the newest
first when the oldest are stale.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from clpool.api.record import Outcome
from clpool.api.result import Result
from clpool.client.requests import Sent
from clpool.errors import DeadlineExceeded

_STALE = 0.125  # of a timeout. Under overload, a server allows half of it for the whole way there and back


@dataclass(eq=False, slots=True)
class _Window:
    """A congestion window. Each late request makes it smaller by two, and each prompt answer larger by one."""

    sent: dict[Sent, float] = field(default_factory=dict)
    """When each left."""
    held: OrderedDict[Sent, list[memoryview]] = field(default_factory=OrderedDict)
    """Those that wait, with copies of their inputs."""
    most_sent: int = 0
    reduction: int = 0
    """From `most_sent`. With 0, the window has no limit."""
    least_round_trip: float = math.inf

    def is_open(self) -> bool:
        return not self.reduction or len(self.sent) < self.most_sent - self.reduction

    def learn(self, outcome: Outcome, round_trip: float, timeout: float) -> None:
        late = isinstance(outcome, DeadlineExceeded)
        if isinstance(outcome, Result):
            self.least_round_trip = min(self.least_round_trip, round_trip)
            # Or the window would settle where half of the answers come too late, after they have been computed.
            late = self.reduction > 0 and 2 * round_trip > timeout + self.least_round_trip
            self.reduction -= self.reduction > 0 and not late
        if late:
            self.reduction = min(self.reduction + 2, self.most_sent - 1)


class Congestion:
    """Each network and priority has a window, for as long as it has requests. `send` must not raise."""

    def __init__(self, send: Callable[[Sent, list[memoryview]], object], clock: Callable[[], float]) -> None:
        self._send = send
        self._clock = clock
        self._windows: dict[tuple[str, int], _Window] = {}

    def holds(self, submission: Sent, data: list[memoryview]) -> bool:
        """For a new request. Unless this holds it back, the caller sends it."""
        if (window := self._windows.get(key := _key(submission))) is None:
            window = self._windows[key] = _Window()
        if window.is_open():
            self._count(window, submission)
            return False
        window.held[submission] = [memoryview(bytes(part)) for part in data]
        return True

    def ended(self, submission: Sent, outcome: Outcome) -> None:
        if (window := self._windows.get(key := _key(submission))) is None:
            return
        now = self._clock()
        window.held.pop(submission, None)
        if (sent_at := window.sent.pop(submission, None)) is not None:
            window.learn(outcome, now - sent_at, submission.timeout)
        while window.held and window.is_open():
            oldest = next(iter(window.held))
            self._send_held(window, newest=oldest.deadline - now < (1 - _STALE) * oldest.timeout)
        if not window.sent and self._windows.get(key) is window:
            del self._windows[key]

    def flush(self) -> None:
        """Send all that are held, so that a CALL cannot overtake them."""
        for window in list(self._windows.values()):
            while window.held:
                self._send_held(window, newest=False)

    def _send_held(self, window: _Window, newest: bool) -> None:
        submission, data = window.held.popitem(last=newest)
        self._count(window, submission)
        self._send(submission, data)

    def _count(self, window: _Window, submission: Sent) -> None:
        window.sent[submission] = self._clock()
        if not window.reduction and len(window.sent) > window.most_sent:
            window.most_sent = len(window.sent)


def _key(submission: Sent) -> tuple[str, int]:
    return submission.record.model.layout.name, submission.record.parameters.priority
