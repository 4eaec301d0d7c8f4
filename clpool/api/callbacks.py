"""What a pool or a client runs beside its callers: tasks that last as long as its block, and callbacks."""

import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import cast

import trio

from clpool.api.alarm import Alarm
from clpool.api.ticket import Ticket
from clpool.log import log

Callback = Callable[[Ticket], object]

JOIN_IN_CALLBACK = "join() in a callback would wait for that callback"


@asynccontextmanager
async def open_background() -> AsyncIterator[trio.Nursery]:
    """Its tasks stop when the block is left, not when it is cancelled: the block's clean-up code may still need them.

    An error in the block comes out as it is, where a nursery would wrap it in a group.
    """
    failure = None
    async with trio.open_nursery() as outer:
        with trio.CancelScope(shield=True):  # a cancelled `start` would wait for its task, which is shielded
            nursery = cast(trio.Nursery, await outer.start(_hold_nursery))
        try:
            yield nursery
        except trio.Cancelled:
            raise
        except BaseException as error:
            failure = error
        finally:
            nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure


async def _hold_nursery(task_status: trio.TaskStatus[trio.Nursery]) -> None:
    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.shield = True
        task_status.started(nursery)
        await trio.sleep_forever()


class Callbacks:
    """They run from a task of their own, never inside a call to the pool, so they may use it freely.

    `ran()` is called whenever some have finished.
    """

    def __init__(self, nursery: trio.Nursery, ran: Callable[[], object]) -> None:
        self._due: deque[tuple[Callback, Ticket]] = deque()
        self.closed = False
        """No more will be run."""
        self._nursery = nursery
        self._ran = ran
        self._running = 0
        self._tasks: set[trio.lowlevel.Task] = set()
        self._added = Alarm()
        nursery.start_soon(self._run_forever)

    @property
    def unfinished(self) -> bool:
        return bool(self._due or self._running)

    def add(self, callback: Callback, ticket: Ticket) -> None:
        self._due.append((callback, ticket))
        self._added.ring()

    @trio.lowlevel.enable_ki_protection
    async def _run_forever(self) -> None:
        while True:
            await (trio.lowlevel.checkpoint() if self._due else self._added.wait())
            self._run()

    def _run(self) -> None:
        """Those that they add are left for the next call."""
        due = self._due
        for _ in range(len(due)):
            callback, ticket = due.popleft()
            try:
                returned = callback(ticket)
            except KeyboardInterrupt:
                raise
            except BaseException:  # such as asyncio.CancelledError, which would end the pool for everyone
                log().exception("callback_failed", callback=repr(callback))
                continue
            if returned is not None and inspect.isawaitable(returned):
                self._running += 1
                self._nursery.start_soon(self._finish, callback, returned)
        self._ran()

    async def _finish(self, callback: Callback, rest: Awaitable[object]) -> None:
        self._tasks.add(task := trio.lowlevel.current_task())
        try:
            await rest
        except BaseException as error:
            if BaseExceptionGroup("", [error]).subgroup((trio.Cancelled, KeyboardInterrupt)):
                raise
            log().exception("callback_failed", callback=repr(callback))
        finally:
            self._tasks.remove(task)
            self._running -= 1
            self._ran()

    def check_outside(self) -> None:
        """Before waiting for all callbacks."""
        if trio.lowlevel.current_task() in self._tasks:
            raise RuntimeError(JOIN_IN_CALLBACK)

    def close(self) -> None:
        """The owner's tasks are about to be cancelled, so plain callbacks run here, and async ones are cut short."""
        self.closed = True
        self._run()
