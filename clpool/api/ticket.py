"""What a caller holds of a request that it has submitted."""

from collections.abc import Callable

import trio

from clpool.api.record import Outcome
from clpool.api.result import Result, unwrap


class Ticket:
    """A request that has been submitted. It ends exactly once, and then its callback runs."""

    __slots__ = "_cancel", "_cancelled", "_ended", "_outcome"

    def __init__(self, cancel: Callable[[], object] | None) -> None:
        self._cancel = cancel
        self._cancelled = False
        self._ended: trio.Event | None = None
        self._outcome: Outcome | None = None

    def done(self) -> bool:
        """Return whether the request has ended, with a result or an error."""
        return self._outcome is not None

    def cancelled(self) -> bool:
        """Return whether `cancel` ended the request."""
        return self._cancelled

    def cancel(self) -> bool:
        """End the request now with a RequestError. Return False if it had already ended."""
        if self._cancel is None:
            return False
        self._cancelled = True
        self._cancel()
        return True

    async def result(self) -> Result:
        """Wait for the result, or raise the request's error. Cancelling this wait leaves the request running."""
        if self._outcome is not None:
            await trio.lowlevel.checkpoint()
        else:
            self._ended = self._ended or trio.Event()
            await self._ended.wait()
        return unwrap(self._outcome)

    def result_nowait(self) -> Result:
        """Return the result, or raise the request's error. Raise trio.WouldBlock if the request has not ended."""
        return unwrap(self._outcome)

    def _end(self, outcome: Outcome) -> None:
        self._outcome, self._cancel = outcome, None
        if self._ended is not None:
            self._ended.set()
