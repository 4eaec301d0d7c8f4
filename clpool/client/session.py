"""A client's side of the protocol: sends the requests that the server's window admits, and takes their answers.

A request is kept until it is answered. When the connection breaks, the session makes another and sends it again.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import trio

from clpool.api.admission import Admission
from clpool.api.lifecycle import Lifecycle
from clpool.api.request import Request
from clpool.api.result import Result, out_of_memory
from clpool.client.dialing import GREETING_SECONDS, Link, Route, dial
from clpool.client.served import Served
from clpool.client.shared import Segment
from clpool.errors import Error, PoolClosed
from clpool.protocol import doorbell, frames, infer
from clpool.protocol.calls import Call
from clpool.protocol.frames import Kind, Layout, ProtocolError
from clpool.protocol.infer import Head
from clpool.transport import addresses
from clpool.transport.channel import BROKEN, Channel

_FIRST_DELAY, _LONGEST_DELAY = 0.01, 0.5
_MOST_LOSSES = 5  # a request that was in so many connections when they broke may be what breaks them
_CANCEL_SECONDS = 5.0


@dataclass(eq=False, slots=True)
class Wire:
    """A request's `details`. Once it is admitted it has an offset in the segment, or else a frame."""

    head: Head
    offset: int | None = None
    number: int = 0
    frame: bytes = b""
    losses: int = 0


class _Reply:
    def __init__(self) -> None:
        self.came = trio.Event()
        self.outcome: bytearray | Error = PoolClosed("the connection to the server broke before it answered")


class Session(Lifecycle[Served]):
    def __init__(
        self, route: Route, link: Link, changed: Callable[[list[Layout]], None], nursery: trio.Nursery
    ) -> None:
        super().__init__(nursery, "client")
        self.unanswered = PoolClosed("the client closed before the server answered")
        self.admission = Admission(link.limits.max_rows, link.limits.max_bytes, self._send, self.clock, splits=False)
        self.route = route
        self.link = link
        """The latest, which may have ended."""
        self.segment: Segment | None = link.segment
        self.generation = 0
        """Counts the connections that have ended, and their pins with them."""
        self._channel: Channel | None = link.channel
        self._connected = trio.Event()
        self._changed = changed
        self._by_number: dict[int, Request[Served]] = {}
        self._by_offset: dict[int, Request[Served]] = {}
        self._replies: dict[int, _Reply] = {}
        self._deferred: dict[Request[Served], list[Callable[[], object]]] = {}
        self._numbers = itertools.count(1)
        nursery.start_soon(self._run)

    def start(self, request: Request[Served]) -> None:
        self.track(request)
        if request.rows:
            self.admission.submit(request)
        else:
            self._send(request)

    def _send(self, request: Request[Served], *_: object) -> None:
        wire: Wire = request.details
        if wire.offset is not None:  # the direct path has sent it
            return
        if request.deadline < math.inf:
            # In whole milliseconds, so that requests with the same timeout have the same head.
            timeout = max(1, math.ceil(1000 * min(request.deadline - self.clock(), 1e9))) / 1000
            parameters = wire.head.parameters._replace(timeout=timeout)
            wire.head = request.model.head(request.rows, request.header, parameters)
        head, segment = wire.head, self.segment
        # A request for a pinned version keeps to the socket, where it is in order with the call that unpins.
        if segment is not None and not head.parameters.version and (offset := segment.allocate(head)) is not None:
            segment.write(offset, head, request.data)
            self.expect(request, offset)
            segment.ring(offset, head.size, now=len(self.requests) == 1)
        else:
            self._send_frame(request, request.data)
        request.data, request.owns_data = [], True

    def expect(self, request: Request[Served], offset: int) -> None:
        request.details.offset = offset
        self._by_offset[offset] = request

    def _send_frame(self, request: Request[Served], data: Sequence[memoryview]) -> None:
        wire: Wire = request.details
        wire.offset, wire.number = None, next(self._numbers)
        wire.frame = infer.encode_infer(wire.number, wire.head, data)
        self._by_number[wire.number] = request
        if self._channel is not None:
            self._channel.send(wire.frame, wire.number, alone=len(self.requests) == 1)

    def _withdraw(self, request: Request[Served], outcome: Result | Error) -> None:
        """One that is still in either table has not been answered, and the server is told to drop it."""
        if (wire := request.details) is not None:
            wire.frame = b""
            if wire.offset is not None and self._by_offset.get(wire.offset) is request:
                del self._by_offset[wire.offset]
                if self.segment is not None:
                    self.segment.ring(wire.offset, 0, now=False)
            elif self._by_number.pop(wire.number, None) and self._channel and not self._channel.withdraw(wire.number):
                self._channel.send(frames.frame(Kind.CANCEL, wire.number))
        self.admission.withdraw(request)

    def close(self) -> None:
        self.generation += 1
        super().close()
        self._fail_calls()

    def _fail_calls(self) -> None:
        for reply in self._replies.values():
            reply.came.set()
        self._connected.set()
        self._connected = trio.Event()

    async def call(self, call: Call, data: Sequence[bytes | memoryview] = ()) -> Any:
        return msgspec.json.decode(await self.call_for_bytes(call, data))

    async def call_for_bytes(self, call: Call, data: Sequence[bytes | memoryview] = ()) -> bytearray:
        """Unlike a request, a call is never sent twice: it may have taken effect."""
        if self._channel is None:
            await self._connected.wait()
        if (channel := self._channel) is None:
            raise PoolClosed(f"there is no connection to {self.route.address}")
        if self.segment is not None:
            self.segment.flush()  # the requests made before it come first
        number = next(self._numbers)
        reply = self._replies[number] = _Reply()
        channel.send(frames.encode_call(number, msgspec.json.encode(call), data), number)
        try:
            await reply.came.wait()
        except trio.Cancelled:
            if not channel.withdraw(number):
                channel.send(frames.frame(Kind.CANCEL, number))
                with trio.move_on_after(_CANCEL_SECONDS, shield=True):  # so that it cannot take effect later
                    await reply.came.wait()
                if call.call == "pin" and isinstance(reply.outcome, bytearray):
                    self.tell(Call("unpin", call.network, msgspec.json.decode(reply.outcome)["version"]))
            raise
        finally:
            del self._replies[number]
        if isinstance(reply.outcome, Error):
            raise reply.outcome
        return reply.outcome

    def after_waiting(self, *actions: Callable[[], object]) -> None:
        """Do these once the requests that now wait for room have been sent, or have ended."""
        if not self.admission.waiting:
            for action in actions:
                action()
            return
        last = next(reversed(self.admission.waiting))
        if last not in self._deferred:
            self._deferred[last] = []
            last.on_admission = functools.partial(self._stopped_waiting, last, last.on_admission)
        self._deferred[last] += actions

    def _stopped_waiting(self, request: Request[Served], notify: Callable[[], object] | None) -> None:
        if notify is not None:
            notify()
        actions = self._deferred.pop(request)
        if request.admitted:
            for action in actions:
                action()
        else:
            self.after_waiting(*actions)  # earlier requests may still wait

    def tell(self, call: Call) -> None:
        """A call whose answer does not matter."""
        if self._channel is not None:
            self._channel.send(frames.encode_call(next(self._numbers), msgspec.json.encode(call)))

    async def _run(self) -> None:
        while True:
            error = await self._converse(self.link)
            self.generation += 1
            self._fail_calls()
            for request in [*reversed(self.admission.waiting), *self._by_number.values()]:
                wire: Wire = request.details
                wire.losses += bool(wire.number)
                if wire.head.parameters.version or wire.losses >= _MOST_LOSSES:  # another server numbers versions anew
                    self.end(request, error)
            link = self.link = await self._reconnect(error)
            self._changed(link.layouts)  # first, since it may end requests
            self._channel, self.segment = link.channel, link.segment
            self._connected.set()
            self._connected = trio.Event()
            for number, request in self._by_number.items():
                link.channel.send(request.details.frame, number)
            self.admission.resize(link.limits.max_rows, link.limits.max_bytes)

    async def _reconnect(self, error: Error) -> Link:
        """It never stops trying. But once the time allowed is up, each failure ends the requests that wait."""
        give_up, delay = self.clock() + self.route.reconnect, _FIRST_DELAY
        while True:
            if self.clock() >= give_up:
                self.fail_all(error)
                self._fail_calls()
            await trio.sleep(delay)
            try:
                return await dial(self.route, min(max(give_up - self.clock(), 2), GREETING_SECONDS))
            except Error as failure:
                error, delay = PoolClosed(f"the server was lost, and {failure}"), min(2 * delay, _LONGEST_DELAY)

    async def _converse(self, link: Link) -> Error:
        """Returns why the connection ended. Every request that was sent is then a frame, for the next one."""
        why = "it broke"
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write, link.channel)
                if link.segment is not None:
                    nursery.start_soon(link.segment.write_forever)
                    nursery.start_soon(self._listen, link.segment)
                while not (drain_notice := self._take_frame(*await link.channel.receive())):
                    pass
                why = str(drain_notice)
                nursery.cancel_scope.cancel()
        except* (*BROKEN, ProtocolError) as errors:
            why = addresses.explain(errors)
        except* MemoryError:
            why = "there is no memory for a reply"
        finally:
            self._channel = self.segment = None
            if link.segment is not None:
                self._leave(link.segment)
            await link.aclose()
        return PoolClosed(f"the connection to {self.route.address} ended: {why}")

    async def _write(self, channel: Channel) -> None:
        try:
            await channel.write_forever()
        except BROKEN:
            return  # the reader takes the answers that have come, and then finds the same

    @trio.lowlevel.enable_ki_protection
    async def _listen(self, segment: Segment) -> None:
        """It leaves the doorbell alone while nothing is in flight, so that the direct path wakes nobody."""
        while True:
            if segment.regions:
                await trio.lowlevel.wait_readable(segment.bell)
                for notice in segment.receive():
                    self.take_notice(segment, notice)
            else:
                await segment.in_use.wait()

    def _leave(self, segment: Segment) -> None:
        with contextlib.suppress(*BROKEN, ProtocolError):
            while notices := segment.receive():
                for notice in notices:
                    self.take_notice(segment, notice)
        while self._by_offset:
            offset = next(iter(self._by_offset))
            self._send_frame(self._by_offset.pop(offset), segment.inputs(offset, segment.regions[offset]))

    def take_notice(self, segment: Segment, notice: int) -> None:
        offset = notice & ~doorbell.DECLINED
        if (head := segment.regions.get(offset)) is None:
            raise ProtocolError(f"the server answered offset {offset:,} of the shared memory, where no request lies")
        outcome = None
        if (request := self._by_offset.get(offset)) is not None:
            try:
                outcome = _outcome(request, *segment.reply(offset, head)) if notice == offset else None
            except MemoryError:
                outcome = out_of_memory(request.rows)
            del self._by_offset[offset]
            if outcome is None:
                self._send_frame(request, segment.inputs(offset, head))
        segment.free(offset)
        if request is not None and outcome is not None:
            self.end(request, outcome)

    def _take_frame(self, kind: int, number: int, payload: bytearray) -> Error | None:
        """Returns the server's last word, if that is what this is."""
        if kind == Kind.GREETING:
            self._changed(frames.decode_greeting(payload)[1])
        elif (request := self._by_number.get(number)) is not None:
            if (outcome := _outcome(request, kind, payload)) is not None:
                del self._by_number[number]
                self.end(request, outcome)
        elif (reply := self._replies.get(number)) is not None:
            reply.outcome = payload if kind == Kind.REPLY else frames.decode_error(payload)
            reply.came.set()
        elif kind == Kind.ERROR and not number:
            return frames.decode_error(payload)
        return None


def _outcome(request: Request[Served], kind: int, payload: bytearray) -> Result | Error | None:
    """None for a request that a draining server has turned away, and that is for its successor."""
    if kind == Kind.RESULT:
        return infer.decode_result(payload, request.details.head, request.single)
    error = frames.decode_error(payload)
    return None if isinstance(error, PoolClosed) else error
