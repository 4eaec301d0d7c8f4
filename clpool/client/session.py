"""A client's connection to its server. When that breaks, the session makes another and sends its requests again."""

import abc
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import trio

from clpool.api.polling import Poller
from clpool.api.record import Outcome
from clpool.api.result import failure
from clpool.api.session import Session
from clpool.client.congestion import Congestion
from clpool.client.connect import GREETING_SECONDS, Route, ServerLink, dial
from clpool.client.remote_model import WireRecord
from clpool.client.requests import Requests, Sent, numbers
from clpool.errors import Error, PoolClosed
from clpool.protocol import calls, frames
from clpool.protocol.calls import Call
from clpool.protocol.frames import Kind, Layout, ProtocolError
from clpool.transport import addresses
from clpool.transport.channel import BROKEN, Channel

_FIRST_DELAY, _LONGEST_DELAY = 0.01, 0.5
_MOST_LOSSES = 5  # a request that was in so many connections when they broke may be what breaks them
_CANCEL_SECONDS = 5.0
_POLL_SECONDS = 0.001  # an answer that is due within this time is polled for, which saves a sleep


class _Reply:
    def __init__(self) -> None:
        self.came = trio.Event()
        self.outcome: bytearray | Error = PoolClosed("the connection to the server broke before it answered")


class RemoteSession(Session[WireRecord]):
    forked_message = "this client belongs to the process that opened it; after a fork, use a BlockingClient"

    def __init__(self, route: Route, link: ServerLink, nursery: trio.Nursery, poller: Poller) -> None:
        super().__init__(nursery, poller, "client", link.limits.max_rows, link.limits.max_bytes)
        self.unanswered = PoolClosed("the client closed before the server answered")
        self.route = route
        self.link = link
        """The latest, which may have ended."""
        self.generation = 0
        """Counts the connections that have ended, and their pins with them."""
        self._channel: Channel | None = None
        self._connected = trio.Event()
        self._requests = Requests(None, False, self.finish, self.clock)
        self._congestion = Congestion(self._send_held, self._socket_is_full_of, self._resume_at, self.clock)
        self._replies: dict[int, _Reply] = {}
        self._losses = Counter[Sent]()
        self._last_word: Error | None = None
        self._sent_at = self._round_trip = 0.0
        self._use(link.channel)
        nursery.start_soon(self._run)
        nursery.start_soon(poller.run)

    @abc.abstractmethod
    def _learn(self, layouts: list[Layout]) -> None:
        """The server has said which networks it has."""

    def _send(self, submission: Sent, data: list[memoryview]) -> None:
        if submission.deadline < math.inf and self._congestion.holds(submission, data):
            return
        alone = len(self.submissions) == 1
        self._requests.send(submission, data, alone)
        if alone:
            self._sent_at = self.clock()
            if self._round_trip < _POLL_SECONDS:
                self.poller.expect(2 * _POLL_SECONDS)

    def _send_held(self, submission: Sent, data: list[memoryview]) -> None:
        try:
            self._requests.send(submission, data, alone=False)
        except Exception as error:
            self.finish(submission, failure(error, submission.record.rows))

    def _socket_is_full_of(self, count: int) -> bool:
        return self._channel is not None and self._channel.is_backed_up and self._requests.in_frames <= count

    def _resume_at(self, time: float) -> None:
        async def resume() -> None:
            await trio.sleep_until(time)
            self._congestion.resume()

        self.nursery.start_soon(resume)

    def finish(self, submission: Sent, outcome: Outcome) -> None:
        if len(self.submissions) == 1:
            self._round_trip = self.clock() - self._sent_at
        if submission.deadline < math.inf:
            self._congestion.ended(submission, outcome)
        super().finish(submission, outcome)

    def _recall(self, submission: Sent, outcome: Error) -> None:
        self._requests.recall(submission)

    def close(self) -> None:
        self.generation += 1
        super().close()
        self._fail_calls()
        self._requests.close()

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
        self._congestion.flush()
        number = next(numbers)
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

    def tell(self, call: Call) -> None:
        """A call whose answer does not matter."""
        if self._channel is not None:
            self._congestion.flush()
            self._channel.send(frames.encode_call(next(numbers), msgspec.json.encode(call)))

    def _use(self, channel: Channel | None) -> list[Sent]:
        """Move the unanswered requests to another connection, or to none. Returns them."""
        left, self._channel = dict(self._requests.close()), channel
        shares = channel is not None and calls.ARENAS in self.link.features
        self._requests = Requests(channel, shares, self.finish, self.clock)
        if channel is not None:
            channel.poller, channel.progressed = self.poller, self._congestion.resume
        moved = [submission for submission in self.submissions if submission in left]
        for submission in moved:
            self._requests.send(submission, left[submission], alone=False)
        self._congestion.resume()
        return moved

    async def _run(self) -> None:
        while True:
            error = await self._converse(self.link)
            self.generation += 1
            self._fail_calls()
            self._losses = Counter({sent: self._losses[sent] + 1 for sent in self._use(None)})
            for submission in [*reversed(self.waiting), *self.submissions]:
                # Another server numbers versions anew.
                if self._is_for_one_version(submission) or self._losses[submission] >= _MOST_LOSSES:
                    self.end(submission, error)
            link = self.link = await self._reconnect(error)
            self._learn(link.layouts)  # first, since it may end requests
            self._use(link.channel)
            self._connected.set()
            self._connected = trio.Event()
            self.max_rows, self.max_bytes = link.limits.max_rows, link.limits.max_bytes
            self._admit_waiting()

    def _is_for_one_version(self, submission: Sent) -> bool:
        return bool(submission.record.parameters.version) or submission in self._pieces

    async def _reconnect(self, error: Error) -> ServerLink:
        """It never stops trying. But once the time allowed is up, each failure ends the requests that wait."""
        give_up, delay = self.clock() + self.route.reconnect, _FIRST_DELAY
        while True:
            if self.clock() >= give_up:
                self.fail_all(error)
                self._fail_calls()
            await trio.sleep(delay)
            try:
                return await dial(self.route, min(max(give_up - self.clock(), 2), GREETING_SECONDS))
            except Error as refusal:
                error, delay = PoolClosed(f"the server was lost, and {refusal}"), min(2 * delay, _LONGEST_DELAY)

    async def _converse(self, link: ServerLink) -> Error:
        """Returns why the connection ended."""
        why, self._last_word = "it broke", None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write, link.channel)
                # A server at its limit would refuse a smaller arena beside the old one, so that is given up first.
                nursery.start_soon(self._requests.allocator.shrink_forever, 0, lambda _: self._requests.resize(0))
                await link.channel.listen(functools.partial(self._take_frames, link.channel))
                why = str(self._last_word)
                nursery.cancel_scope.cancel()
        except* (*BROKEN, ProtocolError) as errors:
            why = addresses.explain(errors)
        except* MemoryError:
            why = "there is no memory for a reply"
        finally:
            await link.aclose()
        return PoolClosed(f"the connection to {self.route.address} ended: {why}")

    async def _write(self, channel: Channel) -> None:
        try:
            await channel.write_forever()
        except BROKEN:
            return  # the reader takes the answers that have come, and then finds the same

    def _take_frames(self, channel: Channel) -> bool:
        """Returns False after the server's last word."""
        while (frame := channel.parser.next_frame()) is not None:
            kind, number, payload = frame
            if self._requests.take(kind, number, payload):
                continue
            self.poller.interrupt()
            if kind == Kind.GREETING:
                self._learn(frames.decode_greeting(payload)[1])
            elif (reply := self._replies.get(number)) is not None:
                reply.outcome = payload if kind == Kind.REPLY else frames.decode_error(payload)
                reply.came.set()
            elif kind == Kind.ERROR and not number:
                self._last_word = frames.decode_error(payload)
                return False
        return True
