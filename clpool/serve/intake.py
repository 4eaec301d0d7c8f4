"""Turns a client's INFER payloads into requests of the pool, for the socket and for shared memory alike.

INFERs that arrive together with the same head are merged into one request, so that the pool's work is paid once for all
of them. If a merged request fails for a reason that may lie with one member, each member is run again by itself.
"""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from clpool.api.alarm import Alarm
from clpool.api.request import Flow, Request
from clpool.api.result import Result, cancellation
from clpool.api.signature import UINT8, as_bytes
from clpool.errors import DeviceError, Error, RequestError
from clpool.network.graph import FLOAT
from clpool.pool.model import Model
from clpool.protocol import calls, frames, infer
from clpool.protocol.infer import Buffer, Head
from clpool.serve.memory import MOST_TRANSFORMS
from clpool.serve.service import Service

_MAX_REMEMBERED = 64
_MAX_REMEMBERED_BYTES = 512
_PARSED_BYTES = 16  # that a byte of JSON may come to as Python objects


class Decoded(NamedTuple):
    """A head, and what the server makes of it."""

    key: bytes
    head: Head
    options: dict[str, Any]
    mergeable: bool
    inspected: bool
    """Whether the server looks at the inputs' values, to check, transform or hash them."""
    cost: int
    """The bytes that the server holds for such a request."""


@dataclass(eq=False, slots=True)
class _Group:
    decoded: Decoded
    model: Model
    tags: list[int | None]
    """Each member's, in the order of their rows. None for one that has been cancelled."""
    data: list[memoryview]
    arrived: float
    request: Request[Model] | None = None


class Intake(abc.ABC):
    """A transport gives each request a tag, by which it gets exactly one answer."""

    client_can_write = False
    """Whether a payload may change at any time. If so, nothing is decided from its bytes until they are copied."""

    def __init__(self, service: Service, flow: Flow) -> None:
        self.service = service
        self.flow = flow
        self.unanswered: dict[int, _Group | None] = {}
        self.held = 0
        """Bytes, for the requests that have not left the pool."""
        self.progress = Alarm()
        """Rung when that has fallen."""
        self._decoded: dict[bytes, Decoded] = {}
        self.last: Decoded | None = None
        self._arrivals: dict[bytes, tuple[Decoded, list[int], list[Buffer]]] = {}

    @abc.abstractmethod
    def send_results(self, tags: Sequence[int | None], head: Head, version: int, outputs: list[memoryview]) -> None:
        """Each of `outputs` has the rows of all the tags, in order."""

    @abc.abstractmethod
    def send_error(self, tag: int, error: Error) -> None: ...

    def decode(self, payload: Buffer) -> Decoded:
        """Raises RequestError for a payload that is wrong in anything but its values."""
        decoded = self.last
        if decoded is None or payload[: len(decoded.key)] != decoded.key:
            key = infer.copy_head(payload, self.service.layouts)
            if (decoded := self._decoded.get(key)) is None:
                decoded = self._decode_anew(key)
            if len(key) <= _MAX_REMEMBERED_BYTES:
                self.last = self._decoded[key] = decoded
        if len(payload) != decoded.head.size:
            infer.check_size(decoded.head, len(payload))
        return decoded

    def _decode_anew(self, key: bytes) -> Decoded:
        if len(self._decoded) >= _MAX_REMEMBERED:
            self._decoded.clear()
        head = infer.decode_head(key, self.service.layouts)
        if not head.outputs:
            raise RequestError(f"expected some of the outputs {list(head.layout.outputs)}, got []")
        cost = head.size + head.rows * sum(x.size * x.dtype.itemsize for x in head.layout.outputs.values())
        self.service.check_size(cost - frames.MAX_SMALL_BYTES)
        options = calls.decode_options(head.parameters.options) if head.parameters.options else {}
        cost += _PARSED_BYTES * len(head.parameters.options)
        if options.get("symmetry") == "all":
            cost *= 1 + MOST_TRANSFORMS
        mergeable = options.keys() <= {"symmetry"} and not isinstance(options.get("symmetry"), list)
        if head.parameters.flags & infer.NO_CACHE:
            options["cache"] = False
        types = zip(head.layout.inputs.values(), head.header, strict=False)
        floats = any(spec.dtype == FLOAT and code != UINT8 for spec, code in types)
        cached = self.service.caches and options.get("cache", True)
        return Decoded(key, head, options, mergeable and head.rows > 0, floats or cached or "symmetry" in options, cost)

    def add(self, tags: list[int], decoded: Decoded, payloads: list[Buffer]) -> None:
        """They start at the next `flush`, which must come before any other call, and before this task sleeps."""
        if (arrival := self._arrivals.get(decoded.key)) is None:
            self._arrivals[decoded.key] = decoded, tags, payloads
        else:
            arrival[1].extend(tags)
            arrival[2].extend(payloads)
        self.unanswered.update(dict.fromkeys(tags))
        self.held += decoded.cost * len(tags)
        self.service.memory.held += decoded.cost * len(tags)

    def flush(self) -> None:
        if not self._arrivals:
            return
        arrivals, self._arrivals = self._arrivals, {}
        now = self.service.dispatcher.clock()
        # By priority, since the first may leave for a device before the next has started.
        for decoded, tags, payloads in sorted(arrivals.values(), key=lambda x: -x[0].head.parameters.priority):
            head = decoded.head
            try:
                model = self.service.match(head.layout, head.parameters.version or None)
            except Error as error:
                self._release(decoded, len(tags))
                self._fail(tags, error)
                continue
            first = 0
            while first < len(tags):
                # A group is answered all at once, so it should not straddle two batches.
                room = min(model.full - model.queued % model.full, model.target.chunk)
                end = first + (max(1, int(room) // head.rows) if decoded.mergeable else 1)
                members = payloads[first:end]
                try:
                    data = self.gather(members, decoded)
                except MemoryError as error:
                    self._release(decoded, len(members))
                    self._fail(tags[first:end], self.service.as_error(error))
                else:
                    self._start(_Group(decoded, model, list(tags[first:end]), data, now))
                first = end

    def gather(self, payloads: list[Buffer], decoded: Decoded) -> list[memoryview]:
        """Each input of some payloads, end to end."""
        if len(payloads) == 1 and not (self.client_can_write and decoded.inspected):
            payload = memoryview(payloads[0])
            return [payload[offset : offset + size] for offset, size in decoded.head.inputs]
        return [
            memoryview(b"".join([payload[offset : offset + size] for payload in payloads]))
            for offset, size in decoded.head.inputs
        ]

    def _start(self, group: _Group) -> None:
        head, model, count = group.decoded.head, group.model, len(group.tags)
        row_bytes = model.result_bytes + sum(map(len, group.data)) // (head.rows * count or 1)
        request = Request(model, list(group.data), head.rows * count, row_bytes, False, head.header, group.arrived)
        request.flow, request.callers, request.priority = self.flow, count, head.parameters.priority
        if head.parameters.timeout:
            request.deadline = group.arrived + head.parameters.timeout
        request.on_end, request.borrows = functools.partial(self._ended, group), True
        group.request = request
        self.unanswered.update(dict.fromkeys(group.tags, group))  # type: ignore[arg-type]
        model.users += 1  # its members may have to run again
        try:
            if head.rows:
                model.check_bytes(group.data, head.header)
            self.service.start(request, group.decoded.options)
        except Exception as error:
            self._finish_failed(group, self.service.as_error(error))

    def _ended(self, group: _Group, request: Request[Model]) -> None:
        outcome = request.take_outcome()
        if isinstance(outcome, Result):
            self._succeed(group, outcome)
            return
        if self._may_be_one_members_fault(group, outcome) and request.counted:
            self.service.dispatcher.history.failed -= request.callers
        self._finish_failed(group, outcome)

    def _may_be_one_members_fault(self, group: _Group, error: Error) -> bool:
        return len(group.tags) > 1 and isinstance(error, RequestError | DeviceError) and any(map(_lives, group.tags))

    def _succeed(self, group: _Group, result: Result) -> None:
        living = [tag for tag in group.tags if tag is not None]
        for tag in living:
            del self.unanswered[tag]
        try:
            self.send_results(group.tags, group.decoded.head, result.version, as_bytes(result.values()))
        except MemoryError as error:  # this runs in the dispatcher, which all clients need
            for tag in living:
                self.send_error(tag, self.service.as_error(error))
        self._close_group(group, len(living), result)

    def _finish_failed(self, group: _Group, error: Error) -> None:
        decoded, tags = group.decoded, group.tags
        if not self._may_be_one_members_fault(group, error):
            living = [tag for tag in tags if tag is not None]
            self._fail(living, error)
            self._close_group(group, len(living), error)
            return
        group.request = None
        self._release(decoded, tags.count(None))
        for place, tag in enumerate(tags):
            if tag is not None:
                spans = zip(group.data, decoded.head.inputs, strict=True)
                data = [memoryview(bytes(data[place * size : (place + 1) * size])) for data, (_, size) in spans]
                self._start(_Group(decoded, group.model, [tag], data, group.arrived))
        self.service.dispatcher.release(group.model)

    def _close_group(self, group: _Group, answered: int, outcome: Result | Error) -> None:
        service, group.request = self.service, None
        self._release(group.decoded, len(group.tags))
        if service.observe is not None and answered:
            seconds = service.dispatcher.clock() - group.arrived
            service.observe(group.model.name, answered, answered * group.decoded.head.rows, seconds, outcome)
        service.dispatcher.release(group.model)

    def _release(self, decoded: Decoded, requests: int) -> None:
        self.held -= decoded.cost * requests
        self.service.memory.held -= decoded.cost * requests
        self.progress.ring()

    def _fail(self, tags: Sequence[int], error: Error) -> None:
        for tag in tags:
            del self.unanswered[tag]
            self.send_error(tag, error)

    def cancel(self, tag: int, error: Error | None = None) -> None:
        """An unknown tag is ignored. The others of its group go on, and its bytes count until they end."""
        self.flush()
        if (group := self.unanswered.get(tag)) is None:
            return
        error = error or cancellation()
        if len(group.tags) > 1:
            group.tags[group.tags.index(tag)] = None
            self._fail([tag], error)
        if group.request is not None and (len(group.tags) == 1 or not any(map(_lives, group.tags))):
            self.service.dispatcher.end(group.request, error)

    def abandon(self, error: Error) -> None:
        for tag in reversed(list(self.unanswered)):  # the last first, so that none is given room
            self.cancel(tag, error)


def _lives(tag: int | None) -> bool:
    return tag is not None
