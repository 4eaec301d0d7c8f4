"""The public interface of pools and clients, under trio or asyncio. `blocking` gives it to threads."""

import abc
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar, Unpack

import trio

from clpool.api.callbacks import Callback
from clpool.api.options import RequestOptions, check_callback
from clpool.api.record import Outcome, Submission
from clpool.api.result import Result, unwrap
from clpool.api.session import Session
from clpool.api.sources import AddOptions, Names, Source, Weights
from clpool.api.statistics import Statistics
from clpool.api.ticket import Ticket
from clpool.network.arrays import Inputs

T = TypeVar("T")


class Waiter(abc.ABC):
    """How callers under one kind of event loop reach a session, which runs under trio, and how they wait for it."""

    @abc.abstractmethod
    async def forward(self, inputs: Inputs, options: RequestOptions) -> Result: ...

    @abc.abstractmethod
    async def submit(self, inputs: Inputs, callback: Callback | None, options: RequestOptions) -> Ticket: ...

    @abc.abstractmethod
    def submit_nowait(self, inputs: Inputs, callback: Callback | None, options: RequestOptions) -> Ticket: ...

    @abc.abstractmethod
    async def join(self) -> None: ...

    @abc.abstractmethod
    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await a method of the session."""

    @abc.abstractmethod
    def soon(self, function: Callable[[], object]) -> None:
        """Call a method of the session, after whatever has been asked of it so far."""


class Evaluator:
    def __init__(self, session: Session[Any], waiter: Waiter) -> None:
        self._session = session
        self._waiter = waiter

    @property
    def networks(self) -> Mapping[str, Any]:
        """The newest version of each network, by name."""
        return self._session.networks

    @property
    def outstanding(self) -> int:
        """The number of positions that have been admitted and not yet answered."""
        return min(self._session.rows, self._session.max_rows)

    @property
    def max_outstanding(self) -> int:
        """The limit on `outstanding`."""
        return self._session.max_rows

    def can_issue(self, rows: int = 1) -> bool:
        """Return whether `submit_nowait` would now admit this many positions, of any network and type."""
        session = self._session
        session.check_process()
        return session.refusal is None and session.has_room(rows, rows * session.widest_row())

    async def forward(self, inputs: Inputs, **options: Unpack[RequestOptions]) -> Result:
        """Evaluate one position or many, and return the outputs by name. If the pool is full, wait for room.

        `inputs` is an array, or a mapping of input names to arrays. The first axis counts positions, and may be left
        out for a single one. The options are `network`, `outputs`, `priority`, `timeout`, `version`, `symmetry`,
        `seed`, `key` and `cache`.

        Do not change the inputs until the call returns. Cancelling the call cancels the request.
        """
        return await self._waiter.forward(inputs, options)

    async def submit(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        """Wait for room, queue a request, and return its Ticket. Requests are admitted in order of arrival.

        The arguments are those of `forward`. `callback(ticket)` may be plain or async, and runs once, however the
        request ends. If this call raises an exception, there is no request and the callback never runs.

        A callback may call any method except `join`. An exception in it is logged as `callback_failed`.
        """
        check_callback(callback)
        return await self._waiter.submit(inputs, callback, options)

    def submit_nowait(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        """Like `submit`, but raise PoolFull if there is no room, instead of waiting."""
        check_callback(callback)
        return self._waiter.submit_nowait(inputs, callback, options)

    async def join(self) -> None:
        """Wait until every request has ended and every callback has run."""
        await self._waiter.join()

    async def wait_ready(self) -> None:
        """Wait until the fastest kernels are in use. Until then, simpler ones that build quickly may be serving."""
        await self._run(self._session.wait_ready)

    async def swap(self, source: Source | Weights, network: Names = None) -> int:
        """Replace a network, or only its weights, and return the new version's number.

        `source` is a Network, whatever `load` takes, a PyTorch module, or a mapping of weight names to arrays. The old
        version serves until the new one has been loaded and checked, and goes on serving if that fails.
        If `network` is a list of names, they all take the weights together, and the version is the first one's.

        Each name's versions count from 1. A file keeps the previous version's options of `load`, and its symmetries if
        the inputs and outputs are the same. A Network is used as it is.
        """
        return await self._run(lambda: self._session.swap(source, network))

    async def add(self, name: str, source: Source | Weights, **options: Unpack[AddOptions]) -> int:
        """Serve another network under a new name, and return its version.

        `source` is a Network, or whatever `load` takes, with its options `board`, `outputs` and `shapes`. It may also
        be a PyTorch module beside a network of its class; `like` names that network, where several would fit. If the
        name is taken by the very same network, that one is shared.
        """
        return await self._run(lambda: self._session.add(name, source, **options))

    async def remove(self, name: str) -> None:
        """Stop taking requests for a network. Requests that were already made are still answered."""
        await self._run(lambda: self._session.remove(name))

    async def clear_cache(self) -> None:
        """Empty the evaluation cache."""
        await self._run(self._session.clear_cache)

    @contextlib.asynccontextmanager
    async def pin(self, network: str | None = None) -> AsyncIterator[int]:
        """Keep a network's current version loaded during a `with` block, and yield its number for `version=`."""
        unpinning = contextlib.ExitStack()
        try:
            yield await self._run(lambda: self._session.pin_until(network, unpinning))
        finally:
            self._waiter.soon(unpinning.close)

    def statistics(self) -> Statistics:
        """Return a snapshot of the pool's counts, rates, latencies and devices."""
        self._session.check_process()
        return self._session.statistics()

    def _run(self, function: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        self._session.check_open()
        return self._waiter.run(function)


class TrioWaiter(Waiter):
    """For tasks of the session's own event loop."""

    def __init__(self, session: Session[Any]) -> None:
        self._session = session

    @trio.lowlevel.enable_ki_protection
    async def forward(self, inputs: Inputs, options: RequestOptions) -> Result:
        session, poller = self._session, self._session.poller
        submission = session.prepare(inputs, options)
        try:
            if leading := not poller.led:
                poller.led = True
            try:
                session.start(submission)
                if submission.outcome is not None:
                    await trio.lowlevel.checkpoint()
                elif leading and (poller.wanted or poller.active):
                    await poller.poll_for(submission)
            finally:
                if leading:
                    poller.resign(len(session.submissions) > (submission.outcome is None))
            if submission.outcome is None:
                submission.task = trio.lowlevel.current_task()
                await trio.lowlevel.wait_task_rescheduled(submission.abort)
                poller.woke_callers = False
                session.collect(submission)
        except BaseException:
            session.cancel(submission)
            raise
        outcome, submission.outcome = submission.outcome, None
        return outcome if type(outcome) is Result else unwrap(outcome)

    @trio.lowlevel.enable_ki_protection
    async def submit(self, inputs: Inputs, callback: Callback | None, options: RequestOptions) -> Ticket:
        session = self._session
        session.check_process()
        await trio.lowlevel.checkpoint_if_cancelled()
        session.start(submission := session.prepare(inputs, options))
        if submission.data is None:
            ticket = self._issue(submission, callback)
            await trio.lowlevel.cancel_shielded_checkpoint()
            return ticket
        if submission.outcome is None:
            admitted = trio.Event()
            submission.on_admission = admitted.set
            try:
                await admitted.wait()
            except BaseException:
                session.cancel(submission)
                raise
        if submission.data is not None:
            unwrap(submission.outcome)
        if session.callbacks.closed:
            unwrap(session.unanswered)
        return self._issue(submission, callback)

    @trio.lowlevel.enable_ki_protection
    def submit_nowait(self, inputs: Inputs, callback: Callback | None, options: RequestOptions) -> Ticket:
        self._session.start(submission := self._session.prepare(inputs, options), wait=False)
        return self._issue(submission, callback)

    def _issue(self, submission: Submission[Any], callback: Callback | None) -> Ticket:
        session = self._session
        ticket = Ticket(lambda: session.cancel(submission))

        def ended(outcome: Outcome) -> None:
            ticket._end(outcome)
            if callback is not None:
                session.callbacks.add(callback, ticket)

        submission.when_ended(ended)
        return ticket

    async def join(self) -> None:
        await self._session.join()

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        return await function()

    def soon(self, function: Callable[[], object]) -> None:
        function()
