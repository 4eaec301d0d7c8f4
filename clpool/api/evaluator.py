"""The interface that pools and clients have in common, as trio code uses it."""

import abc
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol, Unpack

import trio

from clpool.api.callbacks import Callback
from clpool.api.lifecycle import Lifecycle
from clpool.api.options import RequestOptions, bad_callback
from clpool.api.request import M, Request
from clpool.api.result import Result, cancellation, unwrap
from clpool.api.sources import AddOptions, Names, Source, Weights
from clpool.api.statistics import Statistics
from clpool.api.ticket import Ticket
from clpool.errors import PoolClosed
from clpool.ipc import system
from clpool.network.arrays import Inputs


class DirectPath(Protocol):
    """Lets a lone thread evaluate a request itself, which saves waking trio's thread and being woken by it.

    `run` is called on that thread while trio's is parked. Ctrl-C may interrupt it anywhere, so it must leave nothing
    half changed but what `adopt` can pick up.
    """

    def accepts(self, request: Request[Any]) -> bool: ...

    def run(self, request: Request[Any]) -> Result | None:
        """The result, or None for anything but a prompt success."""

    def adopt(self, request: Request[Any]) -> None:
        """On trio's thread, where `run` gave no result: go on with the request in the ordinary way."""


class Evaluator(abc.ABC, Generic[M]):
    """Its private methods serve the bridges to threads and asyncio, too."""

    _direct: DirectPath
    _forked_message: str
    _most_polling = 1
    """With more requests than this under way, `forward` sleeps without calling `_poll`."""

    def __init__(self, lifecycle: Lifecycle[M]) -> None:
        self._lifecycle = lifecycle
        self._pid = system.pid

    @abc.abstractmethod
    def _prepare(self, inputs: Inputs, options: RequestOptions) -> Request[M]:
        """Check a request and make its record. This changes nothing."""

    @abc.abstractmethod
    def _start(self, request: Request[M], wait: bool = True) -> None:
        """Put a request on its way. Unless it may `wait` for room, this raises PoolFull where there is none."""

    @abc.abstractmethod
    def _widest_row(self) -> int:
        """The most bytes that a position of any network can take."""

    async def _poll(self, request: Request[M]) -> None:
        """Called by `forward` before it sleeps, where the request may be answered sooner than a sleep would take."""
        await trio.lowlevel.checkpoint()

    def _expect_threads(self) -> None:
        """The callers will be on other threads, where the event loop cannot tell whether they are about to ask."""

    @property
    @abc.abstractmethod
    def networks(self) -> Mapping[str, Any]: ...

    @property
    def outstanding(self) -> int:
        """The number of positions that have been admitted and not yet answered."""
        admission = self._lifecycle.admission
        return min(admission.rows, admission.max_rows)

    @property
    def max_outstanding(self) -> int:
        """The limit on `outstanding`."""
        return self._lifecycle.admission.max_rows

    def can_issue(self, rows: int = 1) -> bool:
        """Return whether `submit_nowait` would now admit this many positions, of any network and type."""
        self._check_process()
        return self._lifecycle.refusal is None and self._lifecycle.admission.has_room(rows, self._widest_row())

    @trio.lowlevel.enable_ki_protection
    async def forward(self, inputs: Inputs, **options: Unpack[RequestOptions]) -> Result:
        """Evaluate one position or many, and return the outputs by name. If the pool is full, wait for room.

        `inputs` is an array, or a mapping of input names to arrays. The first axis counts positions, and may be left
        out for a single one. The options are `network`, `outputs`, `priority`, `timeout`, `version`, `symmetry`,
        `seed`, `key` and `cache`.

        The inputs are read in place, so do not change them until the call returns. Cancelling the call cancels the
        request.
        """
        lifecycle = self._lifecycle
        if lifecycle.refusal is not None or system.pid != self._pid:
            self._refuse()
        request = self._prepare(inputs, options)
        self._start(request)
        try:
            if request.ended or len(lifecycle.requests) <= self._most_polling:
                await self._poll(request)
            if not request.ended:
                request.task = trio.lowlevel.current_task()
                await trio.lowlevel.wait_task_rescheduled(request.abort)
        except BaseException:
            lifecycle.end(request, cancellation())
            raise
        outcome, request.outcome = request.outcome, None
        return outcome if type(outcome) is Result else unwrap(outcome)

    @trio.lowlevel.enable_ki_protection
    async def submit(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        """Wait for room, queue a request, and return its Ticket. Requests are admitted in order of arrival.

        The arguments are those of `forward`. `callback(ticket)` may be plain or async, and runs once, however the
        request ends. If this call raises an exception, there is no request and the callback never runs.
        """
        self._check_process()
        await trio.lowlevel.checkpoint_if_cancelled()
        request = self._enter(inputs, options, callback, leaving=True)
        if request.ended or request.admitted == request.rows:
            ticket = self._issue(request, callback)
            await trio.lowlevel.cancel_shielded_checkpoint()
            return ticket
        admitted = trio.Event()
        request.on_admission = admitted.set
        request.leaving = False  # it is copied once it is admitted, so those who wait hold no memory of ours
        try:
            await admitted.wait()
        except BaseException:
            self._lifecycle.end(request, cancellation())
            raise
        if request.admitted < request.rows:
            unwrap(request.outcome)
        if self._lifecycle.callbacks.closed:
            unwrap(self._lifecycle.unanswered)
        request.leaving = True
        return self._issue(request, callback)

    @trio.lowlevel.enable_ki_protection
    def submit_nowait(
        self, inputs: Inputs, callback: Callback | None = None, **options: Unpack[RequestOptions]
    ) -> Ticket:
        """Like `submit`, but raise PoolFull if there is no room, instead of waiting."""
        return self._issue(self._enter(inputs, options, callback, leaving=True, wait=False), callback)

    async def join(self) -> None:
        """Wait until every request has ended and every callback has run."""
        self._check_process()
        await self._lifecycle.join()

    @abc.abstractmethod
    async def wait_ready(self) -> None: ...

    @abc.abstractmethod
    async def swap(self, source: Source | Weights, network: Names = None) -> int: ...

    @abc.abstractmethod
    async def add(self, name: str, source: Source | Weights, **options: Unpack[AddOptions]) -> int: ...

    @abc.abstractmethod
    async def remove(self, name: str) -> None: ...

    @abc.abstractmethod
    def pin(self, network: str | None = None) -> AbstractAsyncContextManager[int]: ...

    @abc.abstractmethod
    async def clear_cache(self) -> None: ...

    @abc.abstractmethod
    def statistics(self) -> Statistics: ...

    def _enter(
        self, inputs: Inputs, options: RequestOptions, callback: object = None, leaving: bool = False, wait: bool = True
    ) -> Request[M]:
        """With `leaving`, the caller has its inputs back before the request ends. If this raises, nothing changed."""
        if self._lifecycle.refusal is not None or system.pid != self._pid:
            self._refuse()
        if callback is not None and not callable(callback):
            raise bad_callback(callback)
        request = self._prepare(inputs, options)
        request.leaving = leaving
        self._start(request, wait)
        return request

    def _issue(self, request: Request[M], callback: Callback | None) -> Ticket:
        lifecycle = self._lifecycle
        if request.leaving:
            request.keep_data()
        ticket = Ticket(lambda: lifecycle.end(request, cancellation()), request.rows)

        def ended(request: Request[M]) -> None:
            ticket._end(request.take_outcome())
            if callback is not None:
                lifecycle.callbacks.add(callback, ticket)

        if request.ended:
            ended(request)
        else:
            request.on_end = ended
        return ticket

    def _refuse(self) -> None:
        self._check_process()
        unwrap(self._lifecycle.refusal)

    def _check_process(self) -> None:
        if system.pid != self._pid:
            raise PoolClosed(self._forked_message)

    def _check_open(self) -> None:
        self._check_process()
        if self._lifecycle.closing:
            self._refuse()
