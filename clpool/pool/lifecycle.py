"""Follows each request from its arrival in the pool until its regions go back to its caller. No I/O but a timer."""

import abc
import itertools
import math
import time
from collections.abc import Callable, Sequence
from operator import attrgetter

import trio

from clpool.api.deadlines import Deadlines
from clpool.api.polling import Poller
from clpool.api.result import cancellation
from clpool.errors import DeadlineExceeded, Error
from clpool.ipc.arena import Arena
from clpool.pool.batches import Chunk
from clpool.pool.model import Model
from clpool.pool.request import Caller, PoolRecord, Request
from clpool.pool.scheduler import Scheduler
from clpool.pool.settings import Settings
from clpool.pool.statistics import History

Observer = Callable[[str, int, int, float, Error | None], None]
"""Told of ended requests: the network's name, how many, their positions together, their seconds, and their error."""

_MOST_REGIONS = 1024  # in one request


class Lifecycle(abc.ABC):
    """It runs on trio's thread."""

    def __init__(self, settings: Settings, nursery: trio.Nursery, poller: Poller) -> None:
        self.clock: Callable[[], float] = trio.lowlevel.current_clock().current_time
        self.nursery = nursery
        self.poller = poller
        self.scheduler = Scheduler(settings.max_outstanding, settings.max_outstanding_bytes, self.clock)
        self.admission = self.scheduler.admission
        self.history = History(self.clock())
        self.requests: dict[Request[Model], None] = {}
        """All that have not ended, oldest first."""
        self.arrivals: list[Request[Model]] = []
        """Those that may still take more regions. `flush` passes them on."""
        self.arrivals_since = -math.inf
        """By `time.perf_counter`."""
        self.due = False
        """Whether they fill a batch. Whoever called `add` should then dispatch, rather than wait for more."""
        self.refusal: Error | None = None
        """What new requests get, while none can be served."""
        self.observe: Observer | None = None
        self.preprocess: Callable[[Request[Model]], object]
        """Takes the requests that need a symmetry or the cache."""
        self.arenas: set[Arena] = set()
        """All that are open, the clients' too."""
        self._arena_numbers = itertools.count(1)
        self._open: dict[PoolRecord, Request[Model]] = {}
        self._deadlines = Deadlines(nursery, self.requests, self._expire)

    @abc.abstractmethod
    def release(self, model: Model, users: int = 1) -> None: ...

    def open_arena(self, size: int, purpose: str) -> Arena:
        self.arenas.add(arena := Arena.create(next(self._arena_numbers), size, purpose))
        return arena

    @abc.abstractmethod
    def close_arena(self, arena: Arena) -> None:
        """For one in which no request lies any more."""

    def add(self, caller: Caller, record: PoolRecord, arena: Arena, addresses: Sequence[int]) -> None:
        """Take a request for each address. Nothing is called back before this returns."""
        model: Model = record.model
        rows, count = record.region.rows, len(addresses)
        request, most = (self._open.get(record), model.target.chunk) if rows == 1 else (None, 1)
        for address in addresses:
            if request is None or request.arena is not arena or not most > len(request.addresses) < _MOST_REGIONS:
                request = self._open[record] = self._track(caller, record, arena, self.clock())
                if not self.arrivals:
                    self.arrivals_since = time.perf_counter()
                    self.poller.wake()
                self.arrivals.append(request)
            request.addresses.append(address)
            caller.regions[address] = request
        caller.bytes += record.bytes * count
        before = model.queued + model.arriving
        model.arriving += (rows := rows * count)
        # The queue has just reached a full batch, or holds all the callers that there have lately been.
        if before < model.full <= before + rows or rows >= model.full:
            self.due = True

    def _track(self, caller: Caller, record: PoolRecord, arena: Arena, arrived: float) -> Request[Model]:
        request = Request(record.model, record.region.rows, record.row_bytes, arrived)
        request.record, request.caller, request.arena, request.addresses = record, caller, arena, []
        request.flow, request.priority, request.callers = record.flow, record.priority, record.callers
        if record.timeout < math.inf:
            request.deadline = arrived + record.timeout
            self._deadlines.add(request.deadline)
        request.model.users += 1
        self.requests[request] = None
        return request

    def flush(self) -> None:
        """Pass the arrivals on for admission."""
        while self.arrivals:
            arrivals, self.arrivals, self.due = self.arrivals, [], False
            self._open.clear()
            for request in arrivals:
                request.model.arriving = 0
                if len(request.addresses) > 1:
                    request.rows = request.left = request.callers = len(request.addresses)
            if len(arrivals) > 1:  # the first may take the last of the room
                arrivals.sort(key=attrgetter("priority"), reverse=True)
            for request in arrivals:
                if request.ended:
                    pass
                elif self.refusal is not None:
                    self.end(request, self.refusal)
                elif not request.rows:
                    self.complete(request.model, [Chunk(request, 0, 0, 0)])
                elif request.record.symmetry is not None or request.record.cached:
                    self.preprocess(request)
                else:
                    self.admission.submit(request)

    def complete(self, model: Model, chunks: Sequence[Chunk]) -> None:
        """These rows of living requests have their results in place, and hold no room."""
        done: dict[Caller, list[int]] = {}
        now, ended = self.clock(), 0
        for chunk in chunks:
            request = chunk.request
            request.left -= chunk.rows
            if not request.left:
                request.ended = True
                del self.requests[request]
                ended += 1
            if len(addresses := request.addresses) > 1:
                addresses = addresses[chunk.first : chunk.first + chunk.rows]
            elif request.left:
                continue
            answered = len(addresses) - self._hand_back(request, addresses)
            done.setdefault(request.caller, []).extend(addresses)
            if request.record.counted:
                self._count(request, answered, now, None)
        for caller, addresses in done.items():
            caller.on_done(addresses, model.version)
        self.release(model, ended)

    def _hand_back(self, request: Request[Model], addresses: list[int]) -> int:
        """`on_done` must follow. Returns how many of them have had their error."""
        caller, regions = request.caller, request.caller.regions
        caller.bytes -= request.record.bytes * len(addresses)
        for address in addresses:
            del regions[address]
        if not request.failed:
            return 0
        failed = caller.failed.intersection(addresses)
        caller.failed -= failed
        request.failed -= len(failed)
        return len(failed)

    def _count(self, request: Request[Model], count: int, now: float, error: Error | None) -> None:
        if error is None:
            self.history.add_requests(count, now - request.arrived)
        else:
            self.history.failed += count
        if self.observe is not None and count:
            self.observe(request.model.name, count, count * request.record.region.rows, now - request.arrived, error)

    def fail(self, caller: Caller, address: int, error: Error) -> None:
        """End one region's request, unless it has ended. Any others that share the request go on."""
        if (request := caller.regions.get(address)) is None or address in caller.failed:
            return
        unanswered = request.left if request.rows > 1 else len(request.addresses)  # before `flush`, `rows` is 1
        if len(request.addresses) == 1 or request.failed + 1 == unanswered:
            self.end(request, error)
        else:
            self._report(request, [address], error)

    def end(self, request: Request[Model], error: Error) -> None:
        """End a request at whatever stage it is, unless it has ended."""
        if request.ended:
            return
        request.ended = True
        del self.requests[request]
        if self._open.get(request.record) is request:
            del self._open[request.record]
        self._withdraw(request)
        if (on_failure := request.on_failure) is not None:
            request.on_failure = None
            on_failure()
        self._report(request, [x for x in self._regions(request) if x not in request.caller.failed], error)
        if not request.running:
            self.let_go(request)
        self.release(request.model)

    def _withdraw(self, request: Request[Model]) -> None:
        """Take a request that has just ended out of wherever it waits."""
        self.scheduler.withdraw(request)
        self.poller.wake()

    def _report(self, request: Request[Model], addresses: list[int], error: Error) -> None:
        request.caller.failed.update(addresses)
        request.failed += len(addresses)
        if request.record.counted:
            self._count(request, len(addresses), self.clock(), error)
        for address in addresses:
            request.caller.on_error(address, error)

    def let_go(self, request: Request[Model]) -> None:
        """Hand back the regions of a request that has failed, now that no device has them."""
        if addresses := self._regions(request):
            self._hand_back(request, addresses)
            request.caller.on_done(addresses, 0)

    def _regions(self, request: Request[Model]) -> list[int]:
        return [address for address in request.addresses if request.caller.regions.get(address) is request]

    def split_off(self, chunk: Chunk, rows: Sequence[int]) -> tuple[list[Chunk], list[Chunk]]:
        """Give each of these rows a request of its own, where a living request has several regions.

        They can then be run again, or blamed, alone. Returns the new requests' chunks, and those of the other rows.
        """
        shared: Request[Model] = chunk.request
        caller, singles = shared.caller, []
        for row in rows:
            single = self._track(caller, shared.record, shared.arena, shared.arrived)
            single.addresses.append(address := shared.addresses[row])
            single.admitted, single.held, single.admitted_at = 1, 1, shared.admitted_at
            caller.regions[address] = single
            singles.append(Chunk(single, 0, 1, chunk.rank))
            if address in caller.failed:
                shared.failed, single.failed = shared.failed - 1, 1
        shared.held -= len(rows)
        shared.left -= len(rows)
        if not shared.left:
            shared.ended = True
            del self.requests[shared]
            self.release(shared.model)
        for cancelled in [x.request for x in singles if x.request.failed]:
            self.end(cancelled, cancellation())
        others = sorted(set(range(chunk.first, chunk.first + chunk.rows)).difference(rows))
        return singles, [Chunk(shared, row, 1, chunk.rank) for row in others]

    def _expire(self, request: Request[Model]) -> None:
        self.end(request, DeadlineExceeded(f"no result after {self.clock() - request.arrived:.3g} s"))

    def fail_all(self, error: Error) -> None:
        for request in [*reversed(self.admission.waiting), *self.requests]:  # in this order, none gets room
            self.end(request, error)
