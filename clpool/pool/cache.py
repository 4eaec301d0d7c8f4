"""The evaluation cache: recent results by position, and single-flight for the positions being evaluated.

With the cache on, a caller's request never enters the scheduler. Its misses go there as a fetch: a request that belongs
to no caller, and lives as long as any waits for it.
"""

import functools
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from clpool.api.options import Key, bad_keys
from clpool.api.request import Request
from clpool.api.result import Result, cancellation, out_of_memory
from clpool.api.signature import UINT8, as_bytes
from clpool.api.statistics import CacheStatistics
from clpool.pool.dispatcher import Dispatcher
from clpool.pool.model import Model
from clpool.pool.symmetry import SymmetryTransform

_ENTRY_BYTES = 320  # what Python spends on an entry, beyond its results and the position's name
_PACKED_BYTES = 4096  # from this size on, packing a position into bits saves more hashing than it costs
_MAX_WAITERS = 1024  # waiters take no room in the pool, so their number needs a bound of its own

_Key = tuple[Hashable, bytes, Hashable, int | None]
"""The scope, the header or the outputs wanted, the position's name, and its transform.

The scope is the version's serial. For a name that a client chose, it has the connection's too."""


@dataclass(eq=False)
class _Fetch:
    request: Request[Model]
    rows: dict[_Key, int]
    """The row that has each key."""
    sender: Request[Model]
    waiters: dict[Request[Model], list[tuple[int, int]]] = field(default_factory=dict)
    """For each request that waits, its rows, and the fetch's rows that answer them."""


def position_keys(
    request: Request[Model], own: Key | Sequence[Key] | None, transform: SymmetryTransform | None
) -> list[_Key]:
    """For each row. A position's name is the caller's `own`, or else a digest of the exact input."""
    serial, rows, header = request.model.serial, request.rows, request.header
    if own is None:
        first, *others = (_rows_of(data, rows) for data in request.data)
        if header[0] == UINT8 and len(first[0]) >= _PACKED_BYTES:
            first = _pack_binary_rows(request.data[0], first)
        digests = list(map(hashlib.sha256, first))
        for parts in others:
            for digest, part in zip(digests, parts, strict=True):
                digest.update(part)
        return [(serial, header, digest.digest(), None) for digest in digests]
    copies = transform.copies if transform else 1
    listed = own.tolist() if isinstance(own, np.ndarray | np.generic) else own
    names = list(listed) if isinstance(listed, list | tuple | range) else [listed]
    if len(names) * copies != rows or not all(isinstance(name, bytes | str | int | np.integer) for name in names):
        raise bad_keys(rows // copies)
    wanted = header[len(request.data) :]
    choices = transform.choices.tolist() if transform else [None] * rows
    scope = serial if request.flow is None else (serial, request.flow.serial)
    return [(scope, wanted, names[row // copies], choice) for row, choice in enumerate(choices)]


class Cache:
    """The least recently used results go first. A failure is never stored."""

    def __init__(self, max_bytes: int, dispatcher: Dispatcher) -> None:
        self._max_bytes = max_bytes
        self._dispatcher = dispatcher
        self._entries: OrderedDict[_Key, bytes] = OrderedDict()
        self._in_flight: dict[_Key, _Fetch] = {}
        self._bytes = self._hits = self._misses = self._merged = 0

    def statistics(self) -> CacheStatistics:
        return CacheStatistics(self._hits, self._misses, self._merged, len(self._entries), self._bytes)

    def clear(self) -> None:
        """What is in flight is still answered, but not stored or joined."""
        self._entries.clear()
        self._in_flight.clear()
        self._bytes = 0

    def serve(self, request: Request[Model], wait: bool) -> None:
        """As Core.start, for a request with its keys in `details`."""
        dispatcher, entries, in_flight = self._dispatcher, self._entries, self._in_flight
        keys: list[_Key] = request.details
        misses = {
            key: row
            for row, key in enumerate(keys)
            if key not in entries and (key not in in_flight or not _may_join(request, in_flight[key]))
        }
        if not wait and not dispatcher.admission.has_room(len(misses), request.row_bytes):
            raise dispatcher.admission.full(len(misses))
        try:
            request.results = request.model.allocate(request.header, None if request.single else request.rows)
            own = self._make_fetch(request, misses) if misses else None
        except MemoryError:
            raise out_of_memory(request.rows) from None
        dispatcher.track(request)
        request.admitted, request.details = request.rows, None
        fetches: list[_Fetch] = []
        request.on_release = functools.partial(self._leave, request, fetches)
        self._misses += len(misses)
        if own is not None:
            in_flight.update(dict.fromkeys(misses, own))
        if own is not None and len(misses) == len(keys):
            fetches.append(own)
            own.waiters[request] = []
        else:
            self._look_up(request, keys, misses, fetches)
        if any(fetch is not own for fetch in fetches):
            request.keep_data()  # in case another's fetch fails
        request.leaving = False
        if not request.left:
            dispatcher.succeed(request)
        elif own is not None:
            dispatcher.enqueue(own.request)
            if own.request.admitted < own.request.rows:
                request.admitted = 0
                own.request.on_admission = functools.partial(self._admitted, own)

    def _look_up(
        self, request: Request[Model], keys: list[_Key], misses: dict[_Key, int], fetches: list[_Fetch]
    ) -> None:
        hits = []
        for row, key in enumerate(keys):
            if (entry := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                hits.append((row, entry))
                continue
            fetch = self._in_flight[key]
            if request not in fetch.waiters:
                fetches.append(fetch)
            fetch.waiters.setdefault(request, []).append((row, fetch.rows[key]))
            self._merged += misses.get(key) != row
        self._hits += len(hits)
        _fill(request, hits)

    def _make_fetch(self, sender: Request[Model], rows: dict[_Key, int]) -> _Fetch:
        model, data = sender.model, sender.data
        if len(rows) < sender.rows or not sender.owns_data:
            data = as_bytes(x.take(list(rows.values()), axis=0) for x in model.arrays(data, sender.header))
        request = Request(model, data, len(rows), sender.row_bytes, False, sender.header, sender.arrived)
        request.priority, request.flow, request.callers = sender.priority, sender.flow, min(sender.callers, len(rows))
        request.owns_data, request.counted, request.borrows = True, False, sender.borrows
        fetch = _Fetch(request, dict(zip(rows, range(len(rows)), strict=True)), sender)
        request.on_end = functools.partial(self._returned, fetch)
        self._dispatcher.track(request)
        return fetch

    def _admitted(self, fetch: _Fetch) -> None:
        if fetch.request.admitted == fetch.request.rows:
            fetch.sender.admitted = fetch.sender.rows
            fetch.sender.notify_admitted()

    def _leave(self, request: Request[Model], fetches: list[_Fetch]) -> None:
        for fetch in fetches:
            if fetch.waiters.pop(request, None) is not None and not fetch.waiters:
                self._dispatcher.end(fetch.request, cancellation())

    def _returned(self, fetch: _Fetch, ended: Request[Model]) -> None:
        outcome, dispatcher = ended.take_outcome(), self._dispatcher
        waiters, fetch.waiters = fetch.waiters, {}
        entries = _split(outcome, ended.rows) if isinstance(outcome, Result) else []
        for key, row in fetch.rows.items():
            if self._in_flight.get(key) is fetch:
                del self._in_flight[key]
                if entries and key not in self._entries:
                    self._entries[key] = entries[row]
                    self._bytes += _size(key, entries[row])
        while self._bytes > self._max_bytes:
            self._bytes -= _size(*self._entries.popitem(last=False))
        for request, pairs in waiters.items():
            if request.ended:
                continue
            if not isinstance(outcome, Result):
                if request is fetch.sender or dispatcher.refusal is not None:
                    dispatcher.end(request, outcome)
                else:
                    self._fetch_again(request, [row for row, _ in pairs])
                continue
            if pairs:
                _fill(request, [(row, entries[there]) for row, there in pairs])
            elif request.single:
                _fill(request, [(0, entries[0])])
            else:  # the fetch is the whole of this request, row for row
                request.results, request.left = outcome, 0
            if not request.left:
                dispatcher.succeed(request)

    def _fetch_again(self, request: Request[Model], rows: list[int]) -> None:
        """The fault may have lain with the sender's other rows, or with its input under a shared key."""
        try:
            fetch = self._make_fetch(request, {(-1, b"", row, None): row for row in rows})
        except MemoryError:
            self._dispatcher.end(request, out_of_memory(request.rows))
            return
        fetch.waiters[request] = [(row, there) for there, row in enumerate(rows)]
        leave_others = request.on_release

        def leave() -> None:
            self._leave(request, [fetch])
            if leave_others is not None:
                leave_others()

        request.on_release = leave
        self._dispatcher.admission.submit(fetch.request)
        self._dispatcher.wake()


def _may_join(request: Request[Model], fetch: _Fetch) -> bool:
    """Nobody waits behind a lower priority, or behind another connection's backlog."""
    other = fetch.request
    soon = other.priority >= request.priority if other.flow is request.flow else other.admitted == other.rows
    return soon and len(fetch.waiters) < _MAX_WAITERS


def _size(key: _Key, entry: bytes) -> int:
    return _ENTRY_BYTES + sys.getsizeof(key[2]) + len(entry)


def _rows_of(data: memoryview, rows: int) -> list[memoryview]:
    size = len(data) // rows
    return [data[row * size : (row + 1) * size] for row in range(rows)]


def _pack_binary_rows(data: memoryview, rows: list[memoryview]) -> list[memoryview]:
    """Rows of zeros and ones become bits. They are then shorter than the others, so the two kinds cannot collide."""
    planes = np.frombuffer(data, np.uint8).reshape(len(rows), -1)
    packed = _rows_of(np.packbits(planes, axis=1).data.cast("B"), len(rows))
    return [bits if most <= 1 else row for row, bits, most in zip(rows, packed, planes.max(1).tolist(), strict=True)]


def _split(result: Result, rows: int) -> list[bytes]:
    """An entry for each row: its outputs, end to end."""
    return list(map(b"".join, zip(*(_rows_of(data, rows) for data in as_bytes(result.values())), strict=True)))


def _fill(request: Request[Model], entries: Sequence[tuple[int, bytes]]) -> None:
    """Put entries in these rows of a request's results."""
    assert request.results is not None
    start = 0
    for array in request.results.values():
        size, target = array.nbytes // request.rows, array.data.cast("B")
        for row, entry in entries:
            target[row * size : (row + 1) * size] = entry[start : start + size]
        start += size
    request.left -= len(entries)
