"""A client's side of the protocol: admits requests to the server's window, and sees each of them end exactly once.

A request is kept until it is answered. When the connection breaks, the session makes another and sends it again.
"""

import functools
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import trio

from clpool.api.deadlines import Deadlines
from clpool.api.result import Result
from clpool.client.dialing import GREETING_SECONDS, Link, Route, dial
from clpool.errors import Error, PoolClosed, PoolFull
from clpool.network.graph import Array
from clpool.protocol import frames
from clpool.protocol.calls import Call
from clpool.protocol.frames import Kind, Layout, Parameters, ProtocolError
from clpool.transport import addresses
from clpool.transport.channel import BROKEN, Channel

UNANSWERED = "the client closed before the server answered"

_FIRST_DELAY, _LONGEST_DELAY = 0.01, 0.5
_MOST_LOSSES = 5  # a request that was in so many connections when they broke may be what breaks them
_CANCEL_SECONDS = 5.0


class Request:
    """`choices` is as in an INFER. `arrays` are the caller's, until admission makes `frame` of them."""

    __slots__ = (
        "arrays",
        "arrived",
        "choices",
        "deadline",
        "ended",
        "frame",
        "layout",
        "losses",
        "number",
        "on_admission",
        "on_end",
        "outcome",
        "parameters",
        "rows",
        "single",
        "size",
    )

    def __init__(
        self, layout: Layout, arrays: list[Array], rows: int, single: bool, choices: bytes, parameters: Parameters
    ) -> None:
        self.layout, self.arrays, self.rows, self.single = layout, arrays, rows, single
        self.choices, self.parameters = choices, parameters
        self.size = rows * layout.result_bytes + sum([array.nbytes for array in arrays]) + len(parameters.options)
        self.arrived, self.deadline = 0.0, math.inf
        self.number = self.losses = 0
        """Its number is 0 until it is admitted."""
        self.frame = b""
        self.ended = False
        self.outcome: Result | Error | None = None
        self.on_admission: Callable[[], object] | None = None
        self.on_end: Callable[[], object] | None = None


class _Reply:
    def __init__(self) -> None:
        self.came = trio.Event()
        self.outcome: bytearray | Error = PoolClosed("the connection to the server broke before it answered")


class Session:
    def __init__(self, route: Route, link: Link, changed: Callable[[list[Layout]], None]) -> None:
        self.route = route
        self.limits = link.limits
        self.rows = self.bytes = 0
        """What is admitted and not yet answered."""
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.admitted: dict[int, Request] = {}
        self.generation = 0
        """Counts the connections that have ended, and their pins with them."""
        self.deadlines = Deadlines[Request](self.end)
        self._link = link
        self._channel: Channel | None = link.channel
        self._connected = trio.Event()
        self._changed = changed
        self._replies: dict[int, _Reply] = {}
        self._deferred: dict[Request, list[Callable[[], object]]] = {}
        self._numbers = itertools.count(1)
        self._now = trio.lowlevel.current_clock().current_time

    def has_room(self, rows: int, size: int) -> bool:
        return not self.waiting and self._fits(rows, size)

    def _fits(self, rows: int, size: int) -> bool:
        return self.rows + rows <= self.limits.max_rows and self.bytes + size <= self.limits.max_bytes

    def submit(self, request: Request, timeout: float | None, wait: bool) -> None:
        room = self.has_room(request.rows, request.size)
        if not room and not wait:
            raise self.full(request.rows)
        if timeout is not None:
            request.arrived = self._now()
            request.deadline = request.arrived + timeout
            self.deadlines.add(request)
        if room:
            self._admit(request)
        else:
            self.waiting[request] = None
            self._admit_waiting()

    def full(self, rows: int) -> PoolFull:
        return PoolFull(
            f"no room for {rows} more: {self.rows} of {self.limits.max_rows} positions and {self.bytes:,} of"
            f" {self.limits.max_bytes:,} bytes are outstanding, and {len(self.waiting)} requests wait for room"
        )

    def _admit_waiting(self) -> None:
        """A request larger than the window goes alone, and the server takes it in pieces."""
        while self.waiting:
            request = next(iter(self.waiting))
            if self.admitted and not self._fits(request.rows, request.size):
                return
            del self.waiting[request]
            self._admit(request)
            if request.on_admission is not None:
                request.on_admission()

    def _admit(self, request: Request) -> None:
        number = request.number = next(self._numbers)
        parameters = request.parameters
        if request.deadline < math.inf:
            parameters = parameters._replace(timeout=max(request.deadline - self._now(), 1e-9))
        request.frame = frames.encode_infer(
            number, request.layout.id, request.rows, request.choices, request.arrays, parameters
        )
        request.arrays = []
        self.admitted[number] = request
        self.rows += request.rows
        self.bytes += request.size
        if self._channel is not None:
            self._channel.send(request.frame, number, alone=len(self.admitted) == 1)

    def end(self, request: Request, outcome: Result | Error, answered: bool = False) -> None:
        if request.ended:
            return
        request.ended, request.outcome, request.frame, request.arrays = True, outcome, b"", []
        if number := request.number:
            del self.admitted[number]
            self.rows -= request.rows
            self.bytes -= request.size
            if not answered and self._channel is not None and not self._channel.withdraw(number):
                self._channel.send(frames.frame(Kind.CANCEL, number))
        else:
            del self.waiting[request]
            if request.on_admission is not None:
                request.on_admission()
        on_end, request.on_end = request.on_end, None
        if on_end is not None:
            on_end()
        if self.waiting:
            self._admit_waiting()

    def close(self) -> None:
        """As `run` is cancelled. The caller sees to it that no request or call comes after."""
        self.generation += 1
        self._fail_all(PoolClosed(UNANSWERED))

    def _fail_all(self, error: Error) -> None:
        for request in [*reversed(self.waiting), *self.admitted.values()]:  # the last first, so that none is admitted
            self.end(request, error)
        self._fail_calls()

    def _fail_calls(self) -> None:
        for reply in self._replies.values():
            reply.came.set()
        self._connected.set()
        self._connected = trio.Event()

    async def call(self, call: Call, data: Sequence[bytes | memoryview] = ()) -> Any:
        """Unlike a request, a call is never sent twice: it may have taken effect."""
        if self._channel is None:
            await self._connected.wait()
        if (channel := self._channel) is None:
            raise PoolClosed(f"there is no connection to {self.route.address}")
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
        return msgspec.json.decode(reply.outcome)

    def after_waiting(self, *actions: Callable[[], object]) -> None:
        """Do these once the requests that now wait for room have been sent, or have ended."""
        if not self.waiting:
            for action in actions:
                action()
            return
        last = next(reversed(self.waiting))
        if last not in self._deferred:
            self._deferred[last] = []
            last.on_admission = functools.partial(self._stopped_waiting, last, last.on_admission)
        self._deferred[last] += actions

    def _stopped_waiting(self, request: Request, notify: Callable[[], object] | None) -> None:
        if notify is not None:
            notify()
        actions = self._deferred.pop(request)
        if request.number:
            for action in actions:
                action()
        else:
            self.after_waiting(*actions)  # earlier requests may still wait

    def tell(self, call: Call) -> None:
        """A call whose answer does not matter."""
        if self._channel is not None:
            self._channel.send(frames.encode_call(next(self._numbers), msgspec.json.encode(call)))

    async def run(self) -> None:
        while True:
            error = await self._converse(self._link.channel)
            self._channel = None
            self.generation += 1
            self._fail_calls()
            for request in self.admitted.values():
                request.losses += 1
            for request in [*reversed(self.waiting), *self.admitted.values()]:
                if request.parameters.version or request.losses >= _MOST_LOSSES:  # another server numbers versions anew
                    self.end(request, error)
            self._link = await self._reconnect(error)
            self._channel, self.limits = self._link.channel, self._link.limits
            self._changed(self._link.layouts)
            self._connected.set()
            self._connected = trio.Event()
            for number, request in self.admitted.items():
                self._channel.send(request.frame, number)
            self._admit_waiting()

    async def _reconnect(self, error: Error) -> Link:
        """It never stops trying. But once the time allowed is up, each failure ends the requests that wait."""
        give_up, delay = self._now() + self.route.reconnect, _FIRST_DELAY
        while True:
            if self._now() >= give_up:
                self._fail_all(error)
            await trio.sleep(delay)
            try:
                return await dial(self.route, min(max(give_up - self._now(), 2), GREETING_SECONDS))
            except Error as failure:
                error, delay = PoolClosed(f"the server was lost, and {failure}"), min(2 * delay, _LONGEST_DELAY)

    async def _converse(self, channel: Channel) -> Error:
        """Returns why the connection ended."""
        why = "it broke"
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write, channel)
                while not (drain_notice := self._take(*await channel.receive())):
                    pass
                why = str(drain_notice)
                nursery.cancel_scope.cancel()
        except* (*BROKEN, ProtocolError) as errors:
            why = addresses.explain(errors)
        finally:
            await trio.aclose_forcefully(channel.stream)
        return PoolClosed(f"the connection to {self.route.address} ended: {why}")

    async def _write(self, channel: Channel) -> None:
        try:
            await channel.write_forever()
        except BROKEN:
            return  # the reader takes the answers that have come, and then finds the same

    def _take(self, kind: int, number: int, payload: bytearray) -> Error | None:
        """Returns the server's last word, if that is what this is."""
        if kind == Kind.RESULT:
            if (request := self.admitted.get(number)) is not None:
                result, layout = Result(), request.layout
                wanted, rows = request.choices[len(layout.inputs) :], None if request.single else request.rows
                result.version = frames.decode_result(payload, layout, wanted, rows, result)
                self.end(request, result, answered=True)
        elif kind == Kind.GREETING:
            self._changed(frames.decode_greeting(payload)[1])
        elif (reply := self._replies.get(number)) is not None:
            reply.outcome = payload if kind == Kind.REPLY else frames.decode_error(payload)
            reply.came.set()
        elif kind == Kind.ERROR:
            error = frames.decode_error(payload)
            if not number:
                return error
            if (request := self.admitted.get(number)) is not None and not isinstance(error, PoolClosed):
                self.end(request, error, answered=True)  # one that a draining server turns away is for the next server
        return None
