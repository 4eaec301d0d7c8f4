"""Congestion control for a client's requests that have timeouts.

An overloaded server would spend its time on reading requests only to shed them, and the others would grow old in their
sockets. So requests wait in the client while its socket is full, and once some expire it sends fewer at a time. It then
sends the newest first, if the oldest are stale.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from clpool.api.record import Outcome
from clpool.api.result import Result
from clpool.client.requests import Sent
from clpool.errors import DeadlineExceeded

_STALE = 0.125  # of a timeout. Under overload, a server allows half of it for the whole way there and back
_CHANCE = 2  # by which a count of recent answers may be off. It matters to the small windows of many clients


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
    least_round_trip: float = 0.0
    """0 until there has been an answer."""
    answered: deque[float] = field(default_factory=deque)
    """When the latest answers came, over the longest round trip that is not slow. It is kept while there is a limit.

    So many requests keep the server busy, and more would only wait there. The window shrinks and grows towards that.
    """
    paused_until: float = -math.inf
    """A window of one that is still too large closes until its last request's deadline."""

    @property
    def size(self) -> int:
        """The most that may be sent, while there is a limit."""
        return self.most_sent - self.reduction

    def learn(self, submission: Sent, outcome: Outcome, sent_at: float, now: float) -> None:
        round_trip, late = now - sent_at, False
        if isinstance(outcome, Result):
            self.least_round_trip = min(self.least_round_trip or round_trip, round_trip)
            # Or the window would settle where many answers come too late, after they have been computed.
            late = self.reduction > 0 and self._is_slow(submission, round_trip)
            is_ample = bool(self.held) and self.size > len(self.answered) + _CHANCE
            self.reduction -= self.reduction > 0 and not (late or is_ample)
            if self.reduction:
                self.answered.append(now)
        elif isinstance(outcome, DeadlineExceeded):
            # One that spent its time in the client says nothing of the server, and would keep the window small.
            late = now < submission.deadline or self._is_slow(submission, round_trip)
            if late and self.reduction and self.size == 1:
                self.paused_until = submission.deadline
        while self.answered and self._is_slow(submission, now - self.answered[0]):
            self.answered.popleft()
        if late:
            least = max(1, len(self.answered) - _CHANCE)
            self.reduction = max(self.reduction, min(self.reduction + 2, self.most_sent - least))

    def _is_slow(self, submission: Sent, round_trip: float) -> bool:
        return 2 * round_trip > submission.timeout + self.least_round_trip


class Congestion:
    """Requests with one network, one priority and about the same timeout have a window, for as long as there are any.

    `send` must not raise. `socket_is_full_of(count)` says whether the socket is full, and at most so many unanswered
    requests have gone into it. `resume_at(time)` has `resume` called then.
    """

    def __init__(
        self,
        send: Callable[[Sent, list[memoryview]], object],
        socket_is_full_of: Callable[[int], bool],
        resume_at: Callable[[float], object],
        clock: Callable[[], float],
    ) -> None:
        self._send = send
        self._socket_is_full_of = socket_is_full_of
        self._resume_at = resume_at
        self._clock = clock
        self._windows: dict[tuple[str, int, int], _Window] = {}

    def holds(self, submission: Sent, data: list[memoryview]) -> bool:
        """For a new request. Unless this holds it back, the caller sends it."""
        if (window := self._windows.get(key := _key(submission))) is None:
            window = self._windows[key] = _Window()
        if (window.reduction or not window.held) and self._is_open(window):
            self._count(window, submission)
            return False
        window.held[submission] = [memoryview(bytes(part)) for part in data]
        return True

    def ended(self, submission: Sent, outcome: Outcome) -> None:
        if (window := self._windows.get(key := _key(submission))) is None:
            return
        window.held.pop(submission, None)
        if (sent_at := window.sent.pop(submission, None)) is not None:
            window.learn(submission, outcome, sent_at, now := self._clock())
            if now < window.paused_until == submission.deadline:
                self._resume_at(window.paused_until)
        self._fill(window)
        if not (window.sent or window.held) and self._windows.get(key) is window:
            del self._windows[key]

    def resume(self) -> None:
        """The socket may have room again, or a pause may have ended."""
        for window in list(self._windows.values()):
            self._fill(window)

    def flush(self) -> None:
        """Send all that are held, so that a CALL cannot overtake them."""
        for window in list(self._windows.values()):
            while window.held:
                self._send_held(window, newest=False)

    def _is_open(self, window: _Window) -> bool:
        if window.reduction and (len(window.sent) >= window.size or self._clock() < window.paused_until):
            return False
        # Requests that waited for a socket which others keep full would never have their turn.
        return not (window.sent and self._socket_is_full_of(len(window.sent)))

    def _fill(self, window: _Window) -> None:
        while window.held and self._is_open(window):
            now, oldest, newest = self._clock(), next(iter(window.held)), next(reversed(window.held))
            is_stale = window.reduction > 0 and oldest.deadline - now < (1 - _STALE) * oldest.timeout
            if is_stale and window.sent and newest.deadline - now < window.least_round_trip:
                return  # its answer would come too late, so the room is kept for a new request
            self._send_held(window, newest=is_stale)

    def _send_held(self, window: _Window, newest: bool) -> None:
        submission, data = window.held.popitem(last=newest)
        self._count(window, submission)
        self._send(submission, data)

    def _count(self, window: _Window, submission: Sent) -> None:
        window.sent[submission] = self._clock()
        if not window.reduction and len(window.sent) > window.most_sent:
            window.most_sent = len(window.sent)


def _key(submission: Sent) -> tuple[str, int, int]:
    """A timeout that is too short for any server must not hold up the requests that have longer ones."""
    record = submission.record
    return record.model.layout.name, record.parameters.priority, math.frexp(submission.timeout)[1]
