"""The server's side of one connection. Every INFER and CALL that it reads is answered exactly once."""

import functools
import hmac
from collections import Counter
from typing import TYPE_CHECKING, Any

import msgspec
import trio

from clpool.api.alarm import Alarm
from clpool.api.result import Result, cancellation
from clpool.errors import Error, PoolClosed, RequestError
from clpool.pool.model import Model
from clpool.protocol import calls, frames, transfer
from clpool.protocol.frames import Kind, Layout, ProtocolError
from clpool.serve.fair import Flow, Job
from clpool.serve.settings import check_name
from clpool.transport.channel import Channel

if TYPE_CHECKING:
    from clpool.serve.server import Server

_FRAMES_A_TURN = 64  # before the other connections have theirs
_FRAME_OVERHEAD = 256  # bytes of headers and padding, for each request in a full window
_MAX_CALLS = 16
_LINGER_SECONDS = 1.0


class Connection:
    def __init__(self, server: "Server", stream: trio.abc.Stream) -> None:
        self.channel = Channel(stream, frames.HELLO_LIMITS, server.settings.stall_timeout)
        self.channel.progressed = self._recount
        self.greeted = False
        """From its GREETING until its last frame."""
        self._server = server
        self._flow = Flow()
        self._jobs: dict[int, Job] = {}
        self._calls: dict[int, trio.CancelScope] = {}
        self._pins: Counter[Model] = Counter()
        self._working = self._calling = self._counted = 0
        """Bytes: of the INFERs in progress, of the CALLs, and of both and the unsent replies as last counted."""
        self._most_call_bytes = server.limits.max_swap_bytes + frames.MAX_SMALL_BYTES
        self._most_bytes = server.limits.max_request_bytes + frames.MAX_SMALL_BYTES
        self._most_bytes += _FRAME_OVERHEAD * server.limits.max_rows
        self._progress = Alarm()
        self._idle = Alarm()
        self._drain_notice: Error | None = None
        self._closing = trio.Event()

    async def run(self) -> None:
        """Raises one of BROKEN, in a group, if it is the client that ends the connection."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self.channel.write_forever)
                self._nursery.start_soon(self._read)
                await self._closing.wait()
                while self._jobs or self._calls:
                    await self._idle.wait()
                assert self._drain_notice is not None
                self.greeted = False
                self.channel.send(frames.encode_error(0, self._drain_notice))
                while self.channel.unsent:
                    await self._idle.wait()
                # Closing a TCP socket that has unread input can destroy what the client has yet to read.
                await trio.sleep(_LINGER_SECONDS)
                self._nursery.cancel_scope.cancel()
        finally:
            self.channel.progressed = tuple  # it refers back to this
            self._abandon(PoolClosed("the connection has ended"))
            for model in self._pins.elements():
                self._server.catalog.release(model)
            self._server.held -= self._counted

    def close(self, drain_notice: Error) -> None:
        """Take no more requests, answer those taken, and end the connection with this."""
        if self._drain_notice is None:
            self._drain_notice = drain_notice
            self._closing.set()

    def _abandon(self, error: Error) -> None:
        for job in list(self._jobs.values()):
            self._server.queue.end(job, error)
        for scope in self._calls.values():
            scope.cancel()

    def _recount(self) -> None:
        held = self._working + self._calling + self.channel.unsent
        self._server.held += held - self._counted
        self._counted = held
        self._progress.ring()
        if self._drain_notice is not None:
            self._idle.ring()

    def _is_full(self) -> bool:
        server, held = self._server, self._working + self.channel.unsent
        if held > self._most_bytes or len(self._jobs) > server.limits.max_rows:
            return True
        # Calls have room of their own, so that requests, and a CANCEL, are still read during a large swap.
        if self._calls and (len(self._calls) > _MAX_CALLS or self._calling > self._most_call_bytes):
            return True
        return held > 0 and server.held > server.settings.max_held_bytes

    async def _read(self) -> None:
        try:
            await self._greet()
            while True:
                self._handle(*await self.channel.receive())
                for _ in range(_FRAMES_A_TURN):
                    if self._is_full() or (frame := self.channel.parser.next_frame()) is None:
                        self._server.queue.pump()
                        break
                    self._handle(*frame)
                else:
                    self._server.queue.pump()
                    await trio.lowlevel.checkpoint()
                frame = None
                self._recount()
                while self._is_full():
                    await self._progress.wait()
        except RequestError as error:
            self._server.log.warning("client_refused", reason=str(error))
            self.close(error)
            self._abandon(error)
        while await self.channel.stream.receive_some():
            pass
        raise EOFError

    async def _greet(self) -> None:
        server, limits = self._server, self._server.limits
        with trio.move_on_after(server.settings.greeting_timeout) as scope:
            _, _, payload = await self.channel.receive()
        if scope.cancelled_caught:
            raise ProtocolError(f"no HELLO came within {server.settings.greeting_timeout:g} s")
        token = frames.decode_hello(payload)
        if server.token and not hmac.compare_digest(token, server.token):
            raise RequestError("the token is wrong" if token else "the server needs a token")
        self.channel.parser.limits = {
            Kind.INFER: limits.max_request_bytes + frames.MAX_SMALL_BYTES,
            Kind.CANCEL: 0,
            Kind.CALL: self._most_call_bytes,
        }
        if self._drain_notice is None:
            self.greeted = True
            self.channel.send(server.greeting)

    def _handle(self, kind: int, number: int, payload: bytearray) -> None:
        if not self.greeted:
            return
        if kind == Kind.CANCEL:
            if number in self._jobs:
                self._server.queue.end(self._jobs[number], cancellation())
            elif number in self._calls:
                self._calls[number].cancel()
        elif not number or number in self._jobs or number in self._calls:
            raise ProtocolError(f"expected an id that is neither 0 nor in use, got {number}")
        elif self._drain_notice is not None:
            self.channel.send(frames.encode_error(number, self._drain_notice))
        else:
            try:
                (self._infer if kind == Kind.INFER else self._call)(number, payload)
            except Error as error:
                self.channel.send(frames.encode_error(number, error))

    def _infer(self, number: int, payload: bytearray) -> None:
        server = self._server
        layout, rows, inputs, wanted, parameters = frames.decode_infer(payload, server.catalog.layouts)
        size = len(payload) + rows * layout.result_bytes
        server.check_size(size - frames.MAX_SMALL_BYTES)
        options: dict[str, Any] = calls.decode_options(parameters.options) if parameters.options else {}
        if parameters.priority:
            options["priority"] = parameters.priority
        if parameters.flags & frames.NO_CACHE:
            options["cache"] = False
        if 0 in wanted:
            options["outputs"] = [name for name, want in zip(layout.outputs, wanted, strict=True) if want]
        model = server.catalog.match(layout, parameters.version or None)
        done = functools.partial(self._answer, number, layout, size)
        job = self._jobs[number] = Job(self._flow, model, inputs, rows, options, done)
        self._working += size
        server.queue.add(job, parameters.timeout or None)

    def _answer(self, number: int, layout: Layout, size: int, outcome: Result | Error) -> None:
        del self._jobs[number]
        self._working -= size
        if isinstance(outcome, Result):
            self.channel.send(frames.encode_result(number, layout, outcome.version, outcome), alone=not self._jobs)
        else:
            self.channel.send(frames.encode_error(number, outcome))

    def _call(self, number: int, payload: bytearray) -> None:
        """Pins take effect in order with the requests round them. Other calls take time, and run beside them."""
        document, data = frames.decode_call(payload)
        call = calls.decode(document, calls.Call, "the CALL")
        if call.call in ("pin", "unpin"):
            self.channel.send(_reply(number, self._pin(call) if call.call == "pin" else self._unpin(call)))
            return
        self._calls[number] = trio.CancelScope()
        self._calling += len(payload)
        self._nursery.start_soon(self._answer_call, number, call, data, len(payload))

    def _pin(self, call: calls.Call) -> object:
        catalog = self._server.catalog
        model = catalog.find(call.network)
        catalog.hold(model)
        self._pins[model] += 1
        return {"version": model.version, "id": catalog.layout(model).id}

    def _unpin(self, call: calls.Call) -> object:
        for model in self._pins:
            if (model.name, model.version) == (call.network, call.version):
                self._pins -= Counter([model])
                self._server.catalog.release(model)
                return {}
        raise RequestError(f"this connection has no pin on version {call.version} of {call.network!r}")

    async def _answer_call(self, number: int, call: calls.Call, data: memoryview, size: int) -> None:
        reply = frames.encode_error(number, cancellation())
        with self._calls[number]:
            try:
                reply = _reply(number, await self._carry_out(call, data))
            except Error as error:
                reply = frames.encode_error(number, error)
        del self._calls[number]
        self._calling -= size
        self.channel.send(reply)

    async def _carry_out(self, call: calls.Call, data: memoryview) -> object:
        server, catalog = self._server, self._server.catalog
        if call.call == "statistics":
            return server.statistics()
        if call.call == "clear_cache":
            await server.pool.clear_cache()
        elif not server.settings.allow_swap:
            raise RequestError(calls.NO_SWAP)
        elif call.call == "remove":
            await server.remove(catalog.find(call.network).name)
        else:
            old = catalog.find(call.network) if call.call == "swap" else None
            name = old.name if old else check_name(call.network)
            source = await trio.to_thread.run_sync(transfer.unpack, call, data, old.network if old else None)
            return {"version": await server.install(name, source, new=call.call == "add")}
        return {}


def _reply(number: int, answer: object) -> bytes:
    return frames.frame(Kind.REPLY, number, msgspec.json.encode(answer))
