"""The caller's side of a pool or a connection. It gives requests room in order, and sees each end exactly once.

Requests that have been admitted and not yet answered are outstanding, and never pass the limits. A subclass carries
them to the scheduler, in this process or through a socket. All of it runs on trio's thread.
"""

import abc
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Unpack

import trio

from clpool.api.callbacks import Callbacks
from clpool.api.deadlines import Deadlines
from clpool.api.options import RequestOptions, is_reusable, read_timeout
from clpool.api.pieces import Pieces
from clpool.api.polling import Poller, Readable
from clpool.api.record import Collect, Outcome, R, Submission
from clpool.api.result import cancellation, failure, unwrap
from clpool.api.signature import Form, Signature
from clpool.api.sources import AddOptions, Names, Source, Weights
from clpool.api.statistics import Statistics
from clpool.errors import DeadlineExceeded, Error, PoolClosed, PoolFull
from clpool.ipc import system
from clpool.network.arrays import Inputs

Release = Callable[[], object]

_LARGEST_REQUEST = 1 << 30  # bytes. An arena must have room for it
_PIECES_IN_FLIGHT = 2


class Session(abc.ABC, Generic[R]):
    """`what` is "pool" or "client", for messages."""

    forked_message: str

    def __init__(self, nursery: trio.Nursery, poller: Poller, what: str, max_rows: int, max_bytes: int) -> None:
        self.max_rows = max_rows
        self.max_bytes = max_bytes
        self.rows = self.bytes = 0
        """What is outstanding."""
        self.submissions: dict[Submission[R], None] = {}
        """All that have not ended, oldest first."""
        self.waiting: OrderedDict[Submission[R], Release] = OrderedDict()
        """Those not yet wholly admitted, each with what lets go of its network's version."""
        self.refusal: Error | None = None
        """What new requests get, while none can be served."""
        self.closing = False
        self.unanswered = PoolClosed(f"the {what} closed before answering")
        self.callbacks = Callbacks(nursery, self._check_quiet)
        self.nursery = nursery
        self.poller = poller
        self.pid = system.pid
        self.clock: Callable[[], float] = trio.lowlevel.current_clock().current_time
        self._closed = PoolClosed(f"the {what} is closed")
        self._pieces: dict[Submission[R], Pieces[R]] = {}
        self._deadlines = Deadlines(nursery, self.submissions, self._expire)
        self._quiet = trio.lowlevel.ParkingLot()
        self._admitting = self._joined = False
        self._callers_are_tasks = True

    @abc.abstractmethod
    def _find(self, name: str | None, version: int | None) -> Signature: ...

    @abc.abstractmethod
    def _describe(self, model: Any, form: Form, options: RequestOptions) -> R:
        """Check a request's options, and make its record."""

    @abc.abstractmethod
    def _send(self, submission: Submission[R], data: list[memoryview]) -> None:
        """Copy the inputs of a submission that has room, and put it on its way. `answer` or `finish` is to follow."""

    @abc.abstractmethod
    def _recall(self, submission: Submission[R], outcome: Error) -> None:
        """One that was sent is about to end without its answer."""

    @abc.abstractmethod
    def _hold(self, submission: Submission[R], pieces: Pieces[R] | None) -> Release:
        """Keep the version that a submission is for while it waits. `pieces` must be told which version that is."""

    @abc.abstractmethod
    def widest_row(self) -> int:
        """The most bytes that a position of any network can take. Any thread may call this."""

    @property
    @abc.abstractmethod
    def networks(self) -> Mapping[str, Any]: ...

    @abc.abstractmethod
    def statistics(self) -> Statistics:
        """Any thread may call this, and `networks`."""

    @abc.abstractmethod
    async def wait_ready(self) -> None: ...

    @abc.abstractmethod
    async def swap(self, source: Source | Weights, network: Names) -> int: ...

    @abc.abstractmethod
    async def add(self, name: str, source: Source | Weights, **options: Unpack[AddOptions]) -> int: ...

    @abc.abstractmethod
    async def remove(self, name: str) -> None: ...

    @abc.abstractmethod
    async def _pin(self, network: str | None) -> tuple[int, Release]: ...

    @abc.abstractmethod
    async def clear_cache(self) -> None: ...

    async def pin_until(self, network: str | None, unpinning: contextlib.ExitStack) -> int:
        """The pin lasts until `unpinning` is closed, which its caller may do as soon as it has cancelled this."""
        version, release = await self._pin(network)
        with contextlib.ExitStack() as undo:
            undo.callback(release)
            await trio.lowlevel.checkpoint_if_cancelled()
            unpinning.push(undo.pop_all())
        return version

    @contextlib.contextmanager
    def serving_threads(self, connection: Readable, ready: Callable[[], object]) -> Iterator[None]:
        """For callers on other threads, which make this socket readable. `ready` takes their calls."""
        self._callers_are_tasks = False
        self.poller.awaits_threads = lambda: not self.submissions
        with self.poller.including(connection, ready):
            yield

    def check_process(self) -> None:
        if system.pid != self.pid:
            raise PoolClosed(self.forked_message)

    def check_open(self) -> None:
        self.check_process()
        if self.closing:
            unwrap(self._closed)

    def prepare(self, inputs: Inputs, options: RequestOptions) -> Submission[R]:
        """Check a request. This changes nothing but `options`."""
        if self.refusal is not None or system.pid != self.pid:
            self.check_process()
            unwrap(self.refusal)
        timeout = options.pop("timeout", None)
        model = self._find(options.get("network"), options.get("version"))
        data, form = model.check(inputs)
        key: object = form
        if options:
            if isinstance(outputs := options.get("outputs"), list | Iterator):
                options["outputs"] = tuple(outputs)
            key = form, *options.items()
        try:
            record = model.records[key]
        except (KeyError, TypeError):
            record = self._describe(model, form, options)
            if is_reusable(options):
                model.remember(key, record)
        submission = Submission(record, data)
        if timeout is not None:
            submission.timeout = seconds = read_timeout(timeout)
            submission.deadline = self.clock() + seconds
        return submission

    def has_room(self, rows: int, size: int) -> bool:
        """Whether such a request would be admitted whole, now."""
        return not rows or (not self.waiting and self._fits(rows, size))

    def _fits(self, rows: int, size: int) -> bool:
        # An empty pool takes one position, however large, or it could never be answered.
        fits = self.rows + rows <= self.max_rows and self.bytes + size <= self.max_bytes
        return (fits and size <= _LARGEST_REQUEST) or (rows == 1 and not self.rows)

    def start(self, submission: Submission[R], wait: bool = True) -> None:
        """From here on the request is sure to end. Unless it may `wait` for room, this raises PoolFull instead."""
        record = submission.record
        has_room = self.has_room(record.rows, record.bytes)
        if not (has_room or wait):
            raise PoolFull(
                f"no room for {record.rows} more: {self.rows} of {self.max_rows} positions and {self.bytes:,} of"
                f" {self.max_bytes:,} bytes are outstanding, and {len(self.waiting)} requests wait for room"
            )
        self.submissions[submission] = None
        if submission.deadline < self._deadlines.earliest:
            self._deadlines.add(submission.deadline)
        if has_room:
            self._admit(submission)
            if submission.on_admission is not None:
                self._notify_admitted(submission)
            return
        share = min(self.max_rows / record.rows, min(self.max_bytes, _LARGEST_REQUEST) / max(record.bytes, 1))
        pieces = None
        if share < 1 and record.region.rows > 1:
            step = max(1, int(share * record.region.rows) // _PIECES_IN_FLIGHT)
            pieces = self._pieces[submission] = Pieces(submission, step, self._describe, self.end)
        self.waiting[submission] = self._hold(submission, pieces)
        self._admit_waiting()

    def _admit(self, submission: Submission[R]) -> None:
        record, data, submission.data = submission.record, submission.data, None
        self.rows += record.rows
        self.bytes += record.bytes
        try:
            self._send(submission, data)  # type: ignore[arg-type]
        except Exception as error:
            self.finish(submission, failure(error, record.rows))

    def _admit_waiting(self) -> None:
        if self._admitting:  # a request may end as it is sent
            return
        self._admitting = True
        while self.waiting:
            first = next(iter(self.waiting))
            pieces = self._pieces.get(first)
            part = first if pieces is None else pieces.peek()
            if part is None or (self.rows and not self._fits(part.record.rows, part.record.bytes)):
                break
            release = self.waiting.pop(first) if pieces is None or pieces.take() else None
            self.submissions[part] = None
            self._admit(part)
            if release is not None:
                first.data = None
                release()
                self._notify_admitted(first)
        self._admitting = False

    def _notify_admitted(self, submission: Submission[R]) -> None:
        if (notify := submission.on_admission) is not None:
            submission.on_admission = None
            self.poller.woke_tasks |= self._callers_are_tasks
            notify()

    def answer(self, submission: Submission[R], collect: Collect) -> None:
        """A task collects its own answer when it runs, so that the copy is still in the CPU's cache as it is used."""
        if (task := submission.task) is None:
            self.finish(submission, collect())
        else:
            submission.task, submission.collect, self.poller.woke_callers = None, collect, True
            trio.lowlevel.reschedule(task)

    def collect(self, submission: Submission[R]) -> None:
        if (collect := submission.collect) is not None:
            submission.collect = None
            self.finish(submission, collect())

    def finish(self, submission: Submission[R], outcome: Outcome) -> None:
        """A request that was sent has its answer. One that has already ended is left alone."""
        if submission in self.submissions:
            self.rows -= submission.record.rows
            self.bytes -= submission.record.bytes
            self._deliver(submission, outcome)

    def end(self, submission: Submission[R], outcome: Outcome) -> None:
        """End a request at whatever stage it is, unless it has ended or has its answer."""
        self.collect(submission)
        if submission not in self.submissions:
            return
        pieces, release = self._pieces.pop(submission, None), self.waiting.pop(submission, None)
        if pieces is None and release is None:
            assert isinstance(outcome, Error)
            self._recall(submission, outcome)
            self.finish(submission, outcome)
            return
        for piece in pieces.abandon() if pieces is not None else ():
            self.end(piece, outcome)
        if release is not None:
            release()
            self._count_failure()
        self._deliver(submission, outcome)
        if release is not None:
            self._notify_admitted(submission)

    def _count_failure(self) -> None:
        """A request has ended before the scheduler had all of it."""

    def _deliver(self, submission: Submission[R], outcome: Outcome) -> None:
        del self.submissions[submission]
        if (on_end := submission.on_end) is not None:
            submission.on_end = None
            self.poller.woke_tasks |= self._callers_are_tasks
            on_end(outcome)
        else:
            submission.outcome = outcome
            if submission.task is not None:
                self.poller.woke_callers = True
                trio.lowlevel.reschedule(submission.task)
        if self.waiting:
            self._admit_waiting()
        elif not self.submissions and self._joined:
            self._check_quiet()

    def cancel(self, submission: Submission[R]) -> bool:
        """Returns False if it had already ended."""
        living = submission in self.submissions
        self.end(submission, cancellation())
        return living

    def _expire(self, submission: Submission[R]) -> None:
        self.end(submission, DeadlineExceeded(f"no result after {submission.timeout:.3g} s"))

    def fail_all(self, error: Error) -> None:
        for submission in [*reversed(self.waiting), *self.submissions]:  # in this order, none gets room
            self.end(submission, error)

    def refuse_more(self) -> None:
        self.closing, self.refusal = True, self._closed

    def close(self) -> None:
        """End what is left."""
        self.refuse_more()
        self.fail_all(self.unanswered)
        self.callbacks.close()

    async def join(self) -> None:
        self.check_process()
        self.callbacks.check_outside()
        if self.submissions or self.callbacks.unfinished:
            self._joined = True
            await self._quiet.park()
        await trio.lowlevel.checkpoint()  # tasks woken with their results run first

    def _check_quiet(self) -> None:
        if not self.submissions and not self.callbacks.unfinished:
            self._joined = False
            self.poller.woke_tasks |= bool(self._quiet.unpark_all())
