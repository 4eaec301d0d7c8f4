"""Polling on trio's thread, for devices and callers that should be heard from sooner than a sleep would end."""

import contextlib
import math
import selectors
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, Protocol

import trio

from clpool.api.alarm import Alarm
from clpool.ipc import system

_SLICE_SECONDS = 500e-6  # of polling, between two passes of the event loop
_BUSY_PASS_SECONDS = 150e-6  # a pass that takes so long has had other tasks' work in it
_TIMER_SECONDS = 1e-3  # trio's timers are no finer than this
_NAP_SECONDS = 1e-4
_SLOW_YIELD_SECONDS = 1e-3  # another program has had a whole time slice, so the machine has no core to spare
_CROWDED_SECONDS = 0.1
_MOST_SOCKETS = 500 if sys.platform == "win32" else math.inf  # for its `select`. The others are only waited for


class Readable(Protocol):
    def fileno(self) -> int: ...


class Awaited(Protocol):
    @property
    def outcome(self) -> object | None: ...


class _Never:
    outcome = None


class Poller:
    """Each socket has a task that sleeps until it is readable. While they sleep, one task may poll for them all.

    That is a caller which waits for a result and has become the leader, or else `run`. A leader needs no waking.

    Its times are from `time.perf_counter`, since trio's clock may be a mock that moves only while tasks sleep.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.woke_tasks = False
        """Set this after making a task runnable. Polling then stops until that task has had its turn."""
        self.woke_callers = False
        """The same for the tasks that get results. They are woken together, so the first to run may clear it."""
        self.wanted = False
        self.awaits_threads: Callable[[], bool] = lambda: False
        """Whether only another thread can bring more work. Polling would then just keep that one from the GIL."""
        self.led = False
        """A caller sets this to become the leader, and must then `resign`."""
        self._step: Callable[[], float] = lambda: math.inf
        self._due = math.inf
        self._selector = selectors.DefaultSelector()
        self._sockets = 0
        self._alarm = Alarm()
        self._parked = trio.lowlevel.ParkingLot()
        """The sockets' tasks that wait for the polling to stop."""
        self._until = self._crowded_until = -math.inf

    @contextlib.contextmanager
    def including(self, connection: Readable, ready: Callable[[], object]) -> Iterator[bool]:
        """Within the block, a poll calls `ready` when the socket is readable. That must not raise or block.

        It yields False if there are too many sockets to poll this one.
        """
        with contextlib.ExitStack() as stack:
            if polled := self._sockets < _MOST_SOCKETS:
                number = connection.fileno()
                self._selector.register(number, selectors.EVENT_READ, ready)
                stack.callback(self._selector.unregister, number)
            self._sockets += 1
            try:
                yield polled
            finally:
                self._sockets -= 1

    @trio.lowlevel.enable_ki_protection
    async def watch(self, connection: Readable, ready: Callable[[], object]) -> NoReturn:
        """Call `ready` whenever the socket is readable. It may find that a poll has come first."""
        with self.including(connection, ready) as polled:
            while True:
                await trio.lowlevel.wait_readable(connection)
                ready()
                if polled and self.active:  # each further wake-up of this task would cost more than a poll
                    if not self.led:
                        self._alarm.ring()
                    await self._parked.park()

    def expect(self, seconds: float) -> None:
        """Poll for the next so many seconds."""
        if self.enabled and (until := time.perf_counter() + seconds) > self._until:
            self._until = until
            if not self.led:
                self._alarm.ring()

    @property
    def active(self) -> bool:
        return self._crowded_until < time.perf_counter() < self._until

    def wake(self) -> None:
        """Have the step called, once the tasks that can run have had their turn."""
        self.wanted = True
        if not self.led:
            self._alarm.ring()

    def interrupt(self) -> None:
        self.woke_tasks = True

    def resign(self, others_wait: bool) -> None:
        self.led = False
        if self.wanted or self._due < math.inf or (others_wait and self.active):
            self._alarm.ring()
        elif self._parked:
            self._parked.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def run(self, step: Callable[[], float] = lambda: math.inf) -> NoReturn:
        """`step` does what is due, and returns the seconds until it should be called again."""
        self._step = step
        while True:
            seconds = self._due - time.perf_counter()
            if not self.led and (self.wanted or self.active):
                await self.poll_for(_Never(), leading=False)
                continue
            if not self.led:
                self._parked.unpark_all()
            if self.led or seconds == math.inf:
                await self._alarm.wait()
            elif seconds > 2 * _TIMER_SECONDS:
                with trio.move_on_after(seconds - _TIMER_SECONDS):
                    await self._alarm.wait()
                self.wanted = True
            else:
                time.sleep(_NAP_SECONDS)  # which lets go of the GIL
                await trio.lowlevel.checkpoint()
            if not (self.led or self.woke_tasks or self.woke_callers):
                self._step_if_due(time.perf_counter())
            elif time.perf_counter() >= self._due:
                self.wanted = True

    async def poll_for(self, awaited: Awaited, leading: bool = True) -> None:
        """Until it has its outcome, or polling no longer pays. The event loop has at least one pass."""
        while True:
            started = time.perf_counter()
            await trio.lowlevel.checkpoint()
            if self.woke_tasks or self.woke_callers:  # they run in this same pass of the event loop, after this task
                await trio.lowlevel.checkpoint()
                self.woke_tasks = self.woke_callers = False
            if awaited.outcome is not None or self.led is not leading:
                return
            now = time.perf_counter()
            slice_end = now + _SLICE_SECONDS if now - started < _BUSY_PASS_SECONDS else now
            while now <= slice_end:
                if self.wanted or now >= self._due:
                    self._step_if_due(now)
                if not (self._crowded_until < now < self._until and self._sockets):
                    return
                self._poll(now)
                if awaited.outcome is not None:
                    return
                if self.woke_tasks or self.woke_callers:
                    break
                now = time.perf_counter()

    def _step_if_due(self, now: float) -> None:
        if self.wanted or now >= self._due:
            self.wanted = False
            self._due = now + self._step()
            if self._due - now < 2 * _TIMER_SECONDS:
                self.expect(self._due - now)

    def _poll(self, now: float) -> None:
        """Serve the readable sockets, or else give other threads this core."""
        blocks = self._due == math.inf and self.awaits_threads()
        events = self._selector.select(_TIMER_SECONDS if blocks else 0)
        for key, _ in events:
            key.data()
        if events or blocks or self.woke_tasks or self.woke_callers:
            return
        system.yield_core()
        if (after := time.perf_counter()) - now > _SLOW_YIELD_SECONDS:  # a thread that sleeps gets its core back sooner
            self._crowded_until = after + _CROWDED_SECONDS

    def close(self) -> None:
        self._selector.close()
