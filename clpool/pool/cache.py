"""The evaluation cache: recent results by position, and the positions in flight, which identical ones join.

With the cache on, a caller's request never enters the scheduler. Its misses go there as an errand, which belongs to
no caller and lives as long as any request waits on it.
"""

import functools
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from clpool.api.options import Key, bad_keys
from clpool.api.result import Result, cancellation
from clpool.api.statistics import CacheStatistics
from clpool.errors import Error
from clpool.pool.dispatcher import Dispatcher
from clpool.pool.request import Request
from clpool.pool.symmetry import SymmetryTransform

_ENTRY_BYTES = 320  # what Python spends on an entry, beyond its results and the position's name
_MAX_RIDERS = 1024  # riders take no room in the pool, so their number needs a bound of its own


@dataclass(eq=False)
class _Errand:
    request: Request
    keys: list[Hashable]
    sender: Request
    riders: dict[Request, list[tuple[int, int]]] = field(default_factory=dict)
    """For each request that waits, its rows, and the errand's rows that answer them."""


def position_keys(
    request: Request, own: Key | Sequence[Key] | None, transform: SymmetryTransform | None
) -> list[Hashable]:
    """For each row: the version, the outputs wanted, and the caller's key and transform, or the exact input."""
    serial, rows = request.lane.serial, request.rows
    if own is None:
        keys: list[Hashable] = []
        sizes = [len(data) // rows for data in request.data]
        for row in range(rows):
            digest = hashlib.sha256()
            for data, size in zip(request.data, sizes, strict=True):
                digest.update(data[row * size : (row + 1) * size])
            keys.append((serial, request.header, digest.digest()))
        return keys
    copies = transform.copies if transform else 1
    listed = own.tolist() if isinstance(own, np.ndarray | np.generic) else own
    names = list(listed) if isinstance(listed, list | tuple | range) else [listed]
    if len(names) * copies != rows or not all(isinstance(name, bytes | str | int | np.integer) for name in names):
        raise bad_keys(rows // copies)
    wanted = request.header[len(request.data) :]
    choices = transform.choices.tolist() if transform else [None] * rows
    return [(serial, wanted, names[row // copies], choice) for row, choice in enumerate(choices)]


class Cache:
    """The least recently used results go first. A failure is never stored."""

    def __init__(self, max_bytes: int, dispatcher: Dispatcher) -> None:
        self._max_bytes = max_bytes
        self._dispatcher = dispatcher
        self._entries: OrderedDict[Hashable, bytes] = OrderedDict()
        self._in_flight: dict[Hashable, tuple[_Errand, int]] = {}
        self._bytes = self._hits = self._misses = self._merged = 0

    def statistics(self) -> CacheStatistics:
        return CacheStatistics(self._hits, self._misses, self._merged, len(self._entries), self._bytes)

    def clear(self) -> None:
        """What is in flight is still answered, but not stored or joined."""
        self._entries.clear()
        self._in_flight.clear()
        self._bytes = 0

    def misses(self, request: Request, keys: list[Hashable]) -> dict[Hashable, int]:
        """The keys that must be evaluated, each with a row that has it. Changes nothing."""
        return {key: row for row, key in enumerate(keys) if key not in self._entries and not self._joins(request, key)}

    def _joins(self, request: Request, key: Hashable) -> bool:
        if (found := self._in_flight.get(key)) is None:
            return False
        return found[0].request.priority >= request.priority and len(found[0].riders) < _MAX_RIDERS

    def serve(self, request: Request, keys: list[Hashable], misses: dict[Hashable, int]) -> None:
        """Take over a tracked request."""
        request.results = request.lane.allocate(
            request.header[len(request.data) :], None if request.single else request.rows
        )
        request.admitted = request.rows
        errands: list[_Errand] = []
        request.on_release = functools.partial(self._leave, request, errands)
        own = self._prepare(request, misses) if misses else None
        for row, key in enumerate(keys):
            if (entry := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                self._hits += 1
                _fill(request, row, entry)
                continue
            errand, there = self._in_flight[key]
            if request not in errand.riders:
                errands.append(errand)
            errand.riders.setdefault(request, []).append((row, there))
            self._merged += misses.get(key) != row
        self._misses += len(misses)
        if any(errand is not own for errand in errands):
            request.keep_data()  # in case another's errand fails
        request.leaving = False
        if not request.left:
            self._dispatcher.succeed(request)
        elif own is not None:
            self._dispatcher.enqueue(own.request)
            if own.request.admitted < own.request.rows:
                request.admitted = 0
                own.request.on_admission = functools.partial(self._admitted, own)

    def _prepare(self, sender: Request, rows: dict[Hashable, int]) -> _Errand:
        arrays = [array.take(list(rows.values()), axis=0) for array in sender.inputs()]
        request = Request(sender.lane, arrays, len(rows), False, sender.header, sender.priority, sender.arrived)
        request.owns_data, request.counted = True, False
        errand = _Errand(request, list(rows), sender)
        request.on_end = functools.partial(self._returned, errand)
        self._in_flight.update({key: (errand, there) for there, key in enumerate(rows)})
        self._dispatcher.track(request, None)
        return errand

    def _admitted(self, errand: _Errand) -> None:
        if errand.request.admitted == errand.request.rows:
            errand.sender.admitted = errand.sender.rows
            self._dispatcher.notify_admitted(errand.sender)

    def _leave(self, request: Request, errands: list[_Errand]) -> None:
        for errand in errands:
            if errand.riders.pop(request, None) and not errand.riders:
                self._dispatcher.end(errand.request, cancellation())

    def _returned(self, errand: _Errand, ended: Request) -> None:
        outcome, ended.outcome = ended.outcome, None
        riders, errand.riders = errand.riders, {}
        entries = _split(outcome, ended.rows) if isinstance(outcome, Result) else []
        for there, key in enumerate(errand.keys):
            if self._in_flight.get(key) == (errand, there):
                del self._in_flight[key]
                if entries:
                    self._store(key, entries[there])
        for request, pairs in riders.items():
            if request.ended:
                continue
            if not isinstance(outcome, Error):
                for row, there in pairs:
                    _fill(request, row, entries[there])
                if not request.left:
                    self._dispatcher.succeed(request)
            elif request is errand.sender or self._dispatcher.refusal is not None:
                self._dispatcher.end(request, outcome)
            else:
                self._send_again(request, [row for row, _ in pairs])

    def _send_again(self, request: Request, rows: list[int]) -> None:
        """The fault may have lain with the sender's other rows, or with its input under a shared key."""
        errand = self._prepare(request, {(None, id(request), row): row for row in rows})
        for key in errand.keys:
            del self._in_flight[key]
        errand.riders[request] = [(row, there) for there, row in enumerate(rows)]
        leave_others = request.on_release

        def leave() -> None:
            self._leave(request, [errand])
            if leave_others is not None:
                leave_others()

        request.on_release = leave
        self._dispatcher.scheduler.submit(errand.request)
        self._dispatcher.wake()

    def _store(self, key: Hashable, entry: bytes) -> None:
        if key not in self._entries:
            self._entries[key] = entry
            self._bytes += _size(key, entry)
        while self._bytes > self._max_bytes:
            self._bytes -= _size(*self._entries.popitem(last=False))


def _size(key: Hashable, entry: bytes) -> int:
    assert isinstance(key, tuple)
    return _ENTRY_BYTES + sys.getsizeof(key[2]) + len(entry)


def _split(result: Result, rows: int) -> list[bytes]:
    """An entry for each row: its outputs, end to end."""
    outputs = [(array.data.cast("B"), array.nbytes // rows) for array in result.values()]
    return [b"".join([data[row * size : (row + 1) * size] for data, size in outputs]) for row in range(rows)]


def _fill(request: Request, row: int, entry: bytes) -> None:
    assert request.results is not None
    source = memoryview(entry)
    for array in request.results.values():
        size = array.nbytes // request.rows
        array.data.cast("B")[row * size : (row + 1) * size] = source[:size]
        source = source[size:]
    request.left -= 1
