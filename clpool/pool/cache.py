"""The evaluation cache: recent results by position, and single-flight for the positions being evaluated.

A lookup's misses go to the scheduler as a fetch: a request that belongs to no caller, and lives as long as any waits.
"""

import functools
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from clpool.api.options import Key
from clpool.api.record import Outcome
from clpool.api.result import Result, cancellation, failure
from clpool.api.signature import as_bytes
from clpool.api.statistics import CacheStatistics
from clpool.network.graph import Array
from clpool.pool.gateway import Gateway, OnEnd
from clpool.pool.request import PoolRecord
from clpool.pool.symmetry import SymmetryTransform

_ENTRY_BYTES = 320  # what Python spends on an entry, beyond its results and the position's name
_PACKED_BYTES = 4096  # from this size on, packing a position into bits saves more hashing than it costs

_Key = tuple[Hashable, bytes, Hashable, int | None]
"""The scope, the header or the outputs wanted, the position's name, and its transform.

The scope is the version's serial. For a name that a client chose, it has the connection's too."""


@dataclass(eq=False)
class Lookup:
    record: PoolRecord
    inputs: list[Array]
    on_end: OnEnd
    entries: list[bytes | None]
    """Each row's, once it is known."""
    fetches: set["_Fetch"] = field(default_factory=set)
    """Those that it waits for."""

    def answer_if_whole(self) -> None:
        if not self.fetches:
            try:
                outcome: Outcome = _join(self.record, self.entries)
            except MemoryError as error:
                outcome = failure(error, self.record.rows)
            self.on_end(outcome)


@dataclass(eq=False)
class _Fetch:
    record: PoolRecord
    rows: dict[_Key, int]
    """The row that has each key."""
    sender: Lookup | None
    address: int = 0
    waiters: dict[Lookup, list[tuple[int, int]]] = field(default_factory=dict)
    """For each lookup that waits, its rows, and the fetch's rows that answer them."""


def position_keys(
    record: PoolRecord, inputs: list[Array], names: list[Key] | None, transform: SymmetryTransform | None
) -> list[_Key]:
    """For each row. A position's name is the caller's own, or else a digest of the exact input."""
    serial, rows, header = record.model.serial, record.rows, record.region.header
    if names is None:
        first, *others = (_rows_of(data, rows) for data in as_bytes(inputs))
        if inputs[0].dtype == np.uint8 and len(first[0]) >= _PACKED_BYTES:
            first = _pack_binary_rows(inputs[0], first)
        digests = list(map(hashlib.sha256, first))
        for parts in others:
            for digest, part in zip(digests, parts, strict=True):
                digest.update(part)
        return [(serial, header, digest.digest(), None) for digest in digests]
    choices, copies = (transform.choices.tolist(), transform.copies) if transform else ([None] * rows, 1)
    scope = serial if record.flow is None else (serial, record.flow.serial)
    return [(scope, header[len(inputs) :], names[row // copies], choice) for row, choice in enumerate(choices)]


class Cache:
    """The least recently used results go first. A failure is never stored."""

    def __init__(self, max_bytes: int, gateway: Gateway) -> None:
        self._max_bytes = max_bytes
        self._gateway = gateway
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

    def look_up(self, record: PoolRecord, inputs: list[Array], keys: list[_Key], on_end: OnEnd) -> Lookup:
        """Its `answer_if_whole` must follow, since every position may have been a hit."""
        entries, in_flight = self._entries, self._in_flight
        lookup = Lookup(record, inputs, on_end, list(map(entries.get, keys)))
        misses = {
            key: row
            for row, (key, entry) in enumerate(zip(keys, lookup.entries, strict=True))
            if entry is None and (key not in in_flight or not self._may_join(record, in_flight[key]))
        }
        if misses:
            in_flight.update(dict.fromkeys(misses, self._fetch(lookup, misses)))
        for row, (key, entry) in enumerate(zip(keys, lookup.entries, strict=True)):
            if entry is not None:
                entries.move_to_end(key)
                self._hits += 1
                continue
            lookup.fetches.add(fetch := in_flight[key])
            fetch.waiters.setdefault(lookup, []).append((row, fetch.rows[key]))
            self._merged += misses.get(key) != row
        self._misses += len(misses)
        return lookup

    def leave(self, lookup: Lookup) -> None:
        """Nobody wants its answer any more."""
        while lookup.fetches:
            fetch = lookup.fetches.pop()
            if fetch.waiters.pop(lookup, None) is not None and not fetch.waiters and fetch.address:
                self._gateway.cancel(fetch.address, cancellation())

    def _may_join(self, record: PoolRecord, fetch: _Fetch) -> bool:
        """Nobody waits behind a lower priority, or behind another connection's backlog."""
        if fetch.record.flow is record.flow:
            return fetch.record.priority >= record.priority
        request = self._gateway.regions.get(fetch.address)
        return request is not None and request.admitted == request.rows

    def _fetch(self, sender: Lookup, rows: dict[_Key, int]) -> _Fetch:
        record, inputs = sender.record, sender.inputs
        if len(rows) < record.rows:
            inputs = [x.take(list(rows.values()), axis=0) for x in inputs]
            record = record.with_rows(len(rows))
        fetch = _Fetch(record, dict(zip(rows, range(len(rows)), strict=True)), sender)
        fetch.address = self._gateway.submit(record, as_bytes(inputs), functools.partial(self._returned, fetch))
        return fetch

    def _returned(self, fetch: _Fetch, outcome: Outcome) -> None:
        sender, fetch.sender, fetch.address = fetch.sender, None, 0
        entries: list[bytes] = []
        if isinstance(outcome, Result):
            try:
                entries = _split(outcome, fetch.record.rows)
            except MemoryError as error:
                outcome = failure(error, fetch.record.rows)
        for key, row in fetch.rows.items():
            if self._in_flight.get(key) is fetch:
                del self._in_flight[key]
                if entries and key not in self._entries:
                    self._entries[key] = entries[row]
                    self._bytes += _size(key, entries[row])
        while self._bytes > self._max_bytes:
            self._bytes -= _size(*self._entries.popitem(last=False))
        while fetch.waiters:  # any of them may leave while another is answered
            lookup = next(iter(fetch.waiters))
            pairs = fetch.waiters.pop(lookup)
            lookup.fetches.remove(fetch)
            if entries:
                for row, there in pairs:
                    lookup.entries[row] = entries[there]
                lookup.answer_if_whole()
            elif lookup is sender:
                self._fail(lookup, outcome)
            else:
                self._fetch_again(lookup, [row for row, _ in pairs])

    def _fetch_again(self, lookup: Lookup, rows: list[int]) -> None:
        """The fault may have lain with the sender's other rows, or with its input under a shared key."""
        try:
            fetch = self._fetch(lookup, {(-1, b"", row, None): row for row in rows})
        except Exception as error:
            self._fail(lookup, failure(error, len(rows)))
            return
        fetch.waiters[lookup] = [(row, there) for there, row in enumerate(rows)]
        lookup.fetches.add(fetch)

    def _fail(self, lookup: Lookup, outcome: Outcome) -> None:
        self.leave(lookup)
        lookup.on_end(outcome)


def _size(key: _Key, entry: bytes) -> int:
    return _ENTRY_BYTES + sys.getsizeof(key[2]) + len(entry)


def _rows_of(data: memoryview, rows: int) -> list[memoryview]:
    size = len(data) // rows
    return [data[row * size : (row + 1) * size] for row in range(rows)]


def _pack_binary_rows(array: Array, rows: list[memoryview]) -> list[memoryview]:
    """Rows of zeros and ones become bits. They are then shorter than the others, so the two kinds cannot collide."""
    planes = array.reshape(len(rows), -1)
    packed = _rows_of(np.packbits(planes, axis=1).data.cast("B"), len(rows))
    return [bits if most <= 1 else row for row, bits, most in zip(rows, packed, planes.max(1).tolist(), strict=True)]


def _split(result: Result, rows: int) -> list[bytes]:
    """An entry for each row: its outputs, end to end."""
    return list(map(b"".join, zip(*(_rows_of(data, rows) for data in as_bytes(result.values())), strict=True)))


def _join(record: PoolRecord, entries: Sequence[bytes | None]) -> Result:
    """The reverse of `_split`."""
    result, start, views = Result(), 0, [memoryview(entry) for entry in entries if entry is not None]
    for name, output in record.region.outputs.items():
        data = b"".join([view[start : start + output.row_bytes] for view in views])
        result[name] = np.ndarray((record.rows, *output.shape), output.dtype, data)
        start += output.row_bytes
    return result
