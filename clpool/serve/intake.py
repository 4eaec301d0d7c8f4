"""Hands one connection's requests to the pool, and sends their answers.

The tensors of an INFER are copied to the pool's own arena. Those of an INFER_SHARED lie in one of the client's, where
the server's own process looks at them only for the cache or a symmetry, and then at a copy.
"""

import functools
import math
import operator
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from clpool.api.options import RequestOptions, bad_keys
from clpool.api.record import Outcome
from clpool.api.result import Result, cancellation, too_busy
from clpool.api.signature import Form
from clpool.errors import Error, RequestError
from clpool.ipc.arena import OFFSET_BITS, Arena
from clpool.ipc.regions import ALIGNMENT
from clpool.pool.request import Caller, Flow, PoolRecord
from clpool.protocol import calls, frames, payloads
from clpool.protocol.frames import ProtocolError
from clpool.protocol.payloads import Buffer
from clpool.serve.service import Service
from clpool.transport.channel import Channel

_MAX_REMEMBERED = 64
_MAX_REMEMBERED_BYTES = 512
_PARSED_BYTES = 16  # that a byte of JSON may come to as Python objects
_MOST_ARENAS = 16
_BURST_SECONDS = 1e-3


class Intake(Caller):
    """`released` is called when requests have left the pool."""

    def __init__(self, service: Service, channel: Channel, released: Callable[[], object]) -> None:
        super().__init__()
        self.released = released
        self._service = service
        self._dispatcher = service.dispatcher
        self._channel = channel
        self._flow = Flow()
        self._records: dict[bytes, PoolRecord] = {}
        self._copied: dict[int, int] = {}
        """For each INFER, its address in the pool's arena."""
        self._arenas: dict[int, Arena] = {}
        self._unmapped: list[Arena] = []
        """Those that the client has given up, and in which a device may still have a request."""
        self._replied_at = -math.inf

    @property
    def unanswered(self) -> int:
        return len(self.regions) + len(self._copied)

    def has(self, number: int) -> bool:
        return number in self.regions or number in self._copied

    def forget_records(self) -> None:
        """They keep their networks in memory."""
        self._records.clear()

    def record(self, encoded: bytes) -> PoolRecord:
        """Raises RequestError for one that is wrong."""
        if (refusal := self._service.drain_notice or self._dispatcher.refusal) is not None:
            raise type(refusal)(*refusal.args)
        record = self._records.get(encoded)
        if record is None or (record.model.replaced and not (record.options.get("version") and record.model.users)):
            record = self._decode(encoded)
            if len(self._records) >= _MAX_REMEMBERED:
                self._records.clear()
            if len(encoded) <= _MAX_REMEMBERED_BYTES:
                self._records[encoded] = record
        return record

    def record_of(self, start: Buffer) -> tuple[PoolRecord, int]:
        """From the start of an INFER's payload. Also returns where its inputs begin."""
        size = payloads.record_size(start, self._service.layouts)
        return self.record(bytes(start[:size])), size

    def _decode(self, encoded: bytes) -> PoolRecord:
        service = self._service
        layout, rows, header, parameters = payloads.decode_record(encoded, service.layouts)
        model, count = service.match(layout, parameters.version or None), len(layout.inputs)
        options: dict[str, Any] = calls.decode_options(parameters.options) if parameters.options else {}
        options["outputs"] = [name for name, wanted in zip(layout.outputs, header[count:], strict=True) if wanted]
        options |= {"priority": parameters.priority, "version": parameters.version, "cache": not parameters.flags}
        row_bytes = model.result_bytes + sum(x.row_bytes for x in model.region(header, rows).inputs)
        service.check_size(rows * row_bytes + len(encoded) - frames.MAX_SMALL_BYTES)
        if "key" in options and len(options["key"]) != rows:
            raise bad_keys(rows)
        record = service.core.describe(
            model, Form(rows, False, header[:count]), cast(RequestOptions, options), self._flow
        )
        record.timeout = parameters.timeout or math.inf
        record.bytes += _PARSED_BYTES * len(parameters.options)
        return record

    def check_backlog(self, record: PoolRecord) -> None:
        """Refuse a request that would be shed on arrival, before its tensors are read."""
        self._dispatcher.flush()
        if self._dispatcher.admission.is_too_far_back(self._flow, record.model, record.priority, record.timeout):
            self._dispatcher.history.failed += 1
            raise too_busy()

    def take(self, number: int, payload: bytearray) -> None:
        """An INFER."""
        record, start = self.record_of(payload)
        data = payloads.split_inputs(payload, start, record.region)
        rows, inputs = record.region.rows, zip(record.region.inputs, data, strict=True)
        record.model.check_values([np.ndarray((rows, *x.shape), x.dtype, part) for x, part in inputs])
        answer = functools.partial(self._answer, number, record)
        self._copied[number] = self._service.core.gateway.submit(record, data, answer)
        self.bytes += record.bytes

    def _answer(self, number: int, record: PoolRecord, outcome: Outcome) -> None:
        del self._copied[number]
        self.bytes -= record.bytes
        if isinstance(outcome, Result):
            try:
                self._reply(payloads.encode_result(number, record.model.outputs, outcome), last=not self._copied)
            except MemoryError as error:  # this runs in the dispatcher, which all clients need
                outcome = self._service.as_error(error)
        if isinstance(outcome, Error):
            self.on_error(number, outcome)
        self.released()

    def _reply(self, frame: bytes, last: bool = False) -> None:
        """The first of a burst goes at once, since a busy event loop has long passes. The others leave together."""
        before, self._replied_at = self._replied_at, time.perf_counter()
        self._channel.send(frame, alone=last or self._replied_at - before > _BURST_SECONDS)

    def take_shared(self, encoded: bytes, addresses: list[int]) -> None:
        """INFER_SHAREDs with the same payload, all in one arena. Raises ProtocolError for an impossible address."""
        arena = self._arenas.get(addresses[0] >> OFFSET_BITS)
        are_new = self.regions.keys().isdisjoint(addresses) and self._copied.keys().isdisjoint(addresses)
        in_use = not are_new or len(set(addresses)) < len(addresses)
        if arena is None or in_use or functools.reduce(operator.or_, addresses) % ALIGNMENT:
            raise ProtocolError("expected an address that is in one of the client's arenas, aligned, and not in use")
        try:
            record = self.record(encoded)
            if max(addresses) + record.region.size > arena.base + arena.size:
                raise RequestError(f"a region of {record.region.size:,} bytes would pass the end of its arena")
        except Exception as error:
            refusal = self._service.as_error(error)
            for address in addresses:
                self.on_error(address, refusal)
            self.on_done(addresses, 0)
            return
        self._dispatcher.add(self, record, arena, addresses)

    def on_error(self, address: int, error: Error) -> None:
        self._reply(frames.encode_error(address, error))

    def on_done(self, addresses: list[int], version: int) -> None:
        self._channel.send(payloads.encode_done(addresses, version), alone=True)
        if self._unmapped:
            self._close_unmapped()
        self.released()

    def cancel(self, number: int, error: Error | None = None) -> None:
        """An unknown id is ignored."""
        if number in self._copied:
            self._service.core.gateway.cancel(self._copied[number], error or cancellation())
        else:
            self._dispatcher.fail(self, number, error or cancellation())

    def abandon(self, error: Error) -> None:
        for number in reversed([*self._copied, *self.regions]):  # the last first, so that none is given room
            self.cancel(number, error)

    def map(self, size: int) -> None:
        """Answer a MAP. The connection has nothing unsent, so that a file can go with the answer."""
        shared = self._service.shared
        if len(self._arenas) + len(self._unmapped) < _MOST_ARENAS and (arena := shared.open(size)) is not None:
            if self._channel.send_files(payloads.encode_map(size, arena.base, arena.name), arena.files):
                self._arenas[arena.number] = arena
                return
            shared.close(arena)
        self._channel.send(payloads.encode_map(0, 0, ""))

    def unmap(self, base: int) -> None:
        """An unknown arena is ignored."""
        if (arena := self._arenas.pop(base >> OFFSET_BITS, None)) is not None:
            self._unmapped.append(arena)
            self._close_unmapped()

    def unmap_all(self) -> None:
        for arena in list(self._arenas.values()):
            self.unmap(arena.base)

    def _close_unmapped(self) -> None:
        in_use = {request.arena for request in self.regions.values()}
        for arena in [arena for arena in self._unmapped if arena not in in_use]:
            self._unmapped.remove(arena)
            self._service.shared.close(arena)
