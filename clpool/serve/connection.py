"""The server's side of one connection. Every INFER and CALL that it reads is answered exactly once."""

import contextlib
import hmac
from collections import Counter
from collections.abc import Sequence

import msgspec
import trio

from clpool.api.alarm import Alarm
from clpool.api.request import Flow
from clpool.api.result import cancellation
from clpool.api.sources import to_network
from clpool.errors import Error, PoolClosed, PoolFull, RequestError
from clpool.pool.model import Model
from clpool.protocol import calls, frames, infer, transfer
from clpool.protocol.frames import Kind, ProtocolError
from clpool.protocol.infer import Head
from clpool.serve.intake import Intake
from clpool.serve.memory import SMALL_BYTES
from clpool.serve.service import Service
from clpool.serve.settings import check_name
from clpool.serve.shared import Segment, SharedMemory
from clpool.transport.channel import Channel

_FRAMES_A_TURN = 256  # before the other connections have theirs
_FRAME_OVERHEAD = 256  # bytes of headers and padding, for each request in a full window
_MAX_CALLS = 16
_MAX_PINNED_VERSIONS = 64  # each keeps a network on the devices
_LINGER_SECONDS = 1.0
_CATCH_UP_READS = 64
_DOWNLOAD_POLL_SECONDS = 0.01


class Connection(Intake):
    """A request's tag is its id."""

    def __init__(self, service: Service, shared: SharedMemory, stream: trio.abc.Stream, owner: bool) -> None:
        """`owner` says that only the server's own user can have connected."""
        super().__init__(service, Flow())
        self._may_swap = service.settings.allow_swap and (owner or bool(service.token))
        self.channel = Channel(stream, frames.HELLO_LIMITS, service.settings.stall_timeout)
        self.channel.progressed, self.channel.make_room = self._recount, self._make_room
        self._greeted = False
        """From its GREETING until its last frame."""
        self._features: list[str] = []
        self._shared = shared
        self._segment: Segment | None = None
        self._calls: dict[int, trio.CancelScope] = {}
        self._pins: Counter[Model] = Counter()
        self._calling = self._receiving = self._counted = 0
        """Bytes: of the CALLs in progress, of the frame being read, and of those and the unsent replies together."""
        self._most_call_bytes = frames.MAX_SMALL_BYTES + (service.limits.max_swap_bytes if self._may_swap else 0)
        self._most_bytes = service.limits.max_request_bytes + frames.MAX_SMALL_BYTES
        self._most_bytes += _FRAME_OVERHEAD * service.limits.max_rows
        self._downloading = trio.Lock()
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
                while self.unanswered or self._calls or self._segment_is_draining():
                    await self._idle.wait()
                assert self._drain_notice is not None
                self._greeted = False
                self.channel.send(frames.encode_error(0, self._drain_notice))
                while self.channel.unsent:
                    await self._idle.wait()
                # Closing a TCP socket that has unread input can destroy what the client has yet to read.
                await trio.sleep(_LINGER_SECONDS)
                self._nursery.cancel_scope.cancel()
            if self._drain_notice is None:  # it kept its turn at the server's memory too long
                raise trio.TooSlowError
        finally:
            self.channel.progressed, self.channel.make_room = tuple, None  # they refer back to this
            self._abandon(PoolClosed("the connection has ended"))
            for model in self._pins.elements():
                self.service.dispatcher.release(model)
            self.service.leave(self)
            self.service.memory.held -= self._counted
            self._end_turn()

    def _segment_is_draining(self) -> bool:
        return self.service.drain_notice is not None and self._segment is not None and bool(self._segment.unanswered)

    def close(self, drain_notice: Error) -> None:
        """Take no more requests, answer those taken, and end the connection with this."""
        if self._drain_notice is None:
            self._drain_notice = drain_notice
            self._closing.set()

    def announce(self) -> None:
        """Tell the client of the networks."""
        if self._greeted and calls.SINGLE_GREETING not in self._features:
            self.channel.withdraw("greeting")  # one that is still unsent is out of date
            self.channel.send(self.service.greeting(self._may_swap, self._features), "greeting")

    def _abandon(self, error: Error) -> None:
        self.abandon(error)
        for scope in self._calls.values():
            scope.cancel()

    def _recount(self) -> None:
        held = self._calling + self._receiving + self.channel.unsent
        self.service.memory.held += held - self._counted
        self._counted = held
        self.progress.ring()
        if self._drain_notice is not None:
            self._idle.ring()

    def _end_turn(self) -> None:
        if self.service.memory.turn is self._nursery.cancel_scope:
            self.service.memory.turn = None

    async def _make_room(self, size: int) -> None:
        if size > self._receiving:
            if size > SMALL_BYTES:
                await self.service.memory.wait_for_room(self._nursery.cancel_scope)
            self._receiving = size
            self._recount()

    def _is_full(self) -> bool:
        service = self.service
        if self.held + self.channel.unsent > self._most_bytes or len(self.unanswered) > service.limits.max_rows:
            return True
        # Calls have room of their own, so that requests, and a CANCEL, are still read during a large swap.
        if self._calls and (len(self._calls) > _MAX_CALLS or self._calling > self._most_call_bytes):
            return True
        return service.memory.held > service.memory.limit

    def _must_wait(self) -> bool:
        """However full the server is, a connection that holds next to nothing is read from."""
        holding = self.held or self.channel.unsent or self._calling > frames.MAX_SMALL_BYTES
        return bool(holding or len(self._calls) > _MAX_CALLS) and self._is_full()

    async def _handle_next(self) -> None:
        kind, number, payload = await self.channel.receive()
        memory = self.service.memory
        if memory.held > memory.limit and kind == Kind.INFER:
            with contextlib.suppress(RequestError):  # `_handle` reports it
                if self.decode(payload).cost > SMALL_BYTES:  # a short frame may ask for large results
                    await self._make_room(len(payload))
                    await memory.wait_for_room(self._nursery.cancel_scope)
        self._handle(kind, number, payload)

    async def _read(self) -> None:
        try:
            await self._greet()
            while True:
                await self._handle_next()
                for _ in range(_FRAMES_A_TURN):
                    if self._is_full() or (frame := self.channel.parser.next_frame()) is None:
                        self.flush()
                        break
                    self._handle(*frame)
                else:
                    self.flush()
                    await trio.lowlevel.checkpoint()
                frame, self._receiving = None, 0
                self._recount()
                while self._must_wait():
                    await self.progress.wait()
                self._end_turn()
        except RequestError as error:
            self.service.log.warning("client_refused", reason=str(error))
            self.close(error)
            self._abandon(error)
        while await self.channel.stream.receive_some():
            pass
        raise EOFError

    async def _greet(self) -> None:
        service = self.service
        with trio.move_on_after(service.settings.greeting_timeout) as scope:
            _, _, payload = await self.channel.receive()
        if scope.cancelled_caught:
            raise ProtocolError(f"no HELLO came within {service.settings.greeting_timeout:g} s")
        token = frames.decode_hello(payload)
        if service.token and not hmac.compare_digest(token, service.token):
            raise RequestError("the token is wrong" if token else "the server needs a token")
        self.channel.parser.limits = {
            Kind.INFER: service.limits.max_request_bytes + frames.MAX_SMALL_BYTES,
            Kind.CANCEL: 0,
            Kind.CALL: self._most_call_bytes,
        }
        if self._drain_notice is None:
            self._greeted = True
            self.channel.send(service.greeting(self._may_swap))

    def _handle(self, kind: int, number: int, payload: bytearray) -> None:
        if not self._greeted:
            return
        if kind == Kind.CANCEL:
            self.cancel(number)
            if number in self._calls:
                self._calls[number].cancel()
        elif not number or number in self.unanswered or number in self._calls:
            raise ProtocolError(f"expected an id that is neither 0 nor in use, got {number}")
        elif self._drain_notice is not None:
            self.send_error(number, self._drain_notice)
        else:
            try:
                if kind == Kind.INFER:
                    view = memoryview(payload)
                    self.add([number], self.decode(view), [view])
                else:
                    self._call(number, payload)
            except Exception as error:
                self.send_error(number, self.service.as_error(error))

    def send_results(self, tags: Sequence[int | None], head: Head, version: int, outputs: list[memoryview]) -> None:
        sized = [(output, size) for output, (_, size) in zip(outputs, head.outputs, strict=True)]
        replies = [
            infer.encode_result(tag, head, version, [x[place * size : (place + 1) * size] for x, size in sized])
            for place, tag in enumerate(tags)
            if tag is not None
        ]
        self.channel.send(b"".join(replies), alone=len(replies) > 1 or not self.unanswered)

    def send_error(self, tag: int, error: Error) -> None:
        self.channel.send(frames.encode_error(tag, error))

    def _call(self, number: int, payload: bytearray) -> None:
        """The quick calls take effect in order with the requests round them. The others run beside them."""
        self.flush()
        for _ in range(_CATCH_UP_READS):  # the requests that came before it through shared memory
            if self._segment is None or not self._segment.serve():
                break
        document, data = frames.decode_call(payload)
        call = calls.decode(document, calls.Call, "the CALL")
        if call.call == "share_memory":
            self._share_memory(number)
        elif quick := {"negotiate": self._negotiate, "pin": self._pin, "unpin": self._unpin}.get(call.call):
            self.channel.send(_reply(number, quick(call)))
        else:
            self._calls[number] = trio.CancelScope()
            self._calling += len(payload)
            self._nursery.start_soon(self._answer_call, number, call, data, len(payload))

    def _negotiate(self, call: calls.Call) -> object:
        local = self._shared.available and self.channel.carries_files
        offered = [feature for feature in calls.FEATURES if local or feature != calls.SHARED_MEMORY]
        self._features = [feature for feature in offered if feature in (call.features or ())]
        if calls.METADATA in self._features or calls.VERSIONS in self._features:
            self.announce()
        return {"features": self._features, "server": self.service.id}

    def _share_memory(self, number: int) -> None:
        if calls.SHARED_MEMORY not in self._features or self._segment is not None:
            raise RequestError('a connection may share memory once, after it has negotiated "shared_memory"')
        with self._shared.open_segment(self.flow) as (segment, files):
            if not self.channel.send_files(_reply(number, {"size": self._shared.size}), files):
                raise PoolFull("memory can be shared only while the connection has nothing else to send")
        self._segment = segment
        segment.answered.append(self._idle)

    def _pin(self, call: calls.Call) -> object:
        model = self.service.find(call.network)
        if model not in self._pins and len(self._pins) >= _MAX_PINNED_VERSIONS:
            raise PoolFull(f"a connection may pin at most {_MAX_PINNED_VERSIONS} versions at a time")
        model.users += 1
        self._pins[model] += 1
        return {"version": model.version, "id": self.service.layout(model).id}

    def _unpin(self, call: calls.Call) -> object:
        for model in self._pins:
            if (model.name, model.version) == (call.network, call.version):
                self._pins -= Counter([model])
                self.service.dispatcher.release(model)
                return {}
        raise RequestError(f"this connection has no pin on version {call.version} of {call.network!r}")

    async def _answer_call(self, number: int, call: calls.Call, data: memoryview, size: int) -> None:
        reply = frames.encode_error(number, cancellation())
        with self._calls[number]:
            try:
                if call.call == "download":
                    reply = await self._download(number, call)
                else:
                    reply = _reply(number, await self._carry_out(call, data))
            except Exception as error:
                reply = frames.encode_error(number, self.service.as_error(error))
        del self._calls[number]
        self._calling -= size
        self.channel.send(reply)

    async def _carry_out(self, call: calls.Call, data: memoryview) -> object:
        service = self.service
        if call.call == "statistics":
            return service.statistics()
        if call.call == "describe":
            return await service.describe(call.network)
        if call.call == "wait_ready":
            await service.wait_ready()
        elif not self._may_swap:
            raise RequestError(calls.NO_SWAP)
        elif call.path is not None and not service.reads_paths:
            raise RequestError("only a private server opens a path; send the file's contents")
        elif call.call == "clear_cache":
            await service.pool.clear_cache()
        elif call.call == "remove":
            await service.remove(service.find(call.network).name)
        elif call.call == "swap":
            sources = {}
            for part, own in transfer.split(call, data):
                old = service.find(part.network)
                sources[old.name] = await trio.to_thread.run_sync(transfer.unpack, part, own, old.network)
            return {"version": await service.swap(sources)}
        else:
            name = None if call.network is None else check_name(call.network)
            network = await trio.to_thread.run_sync(lambda: to_network(transfer.unpack(call, data, None)))
            return await service.describe(await service.add(name, network, self if call.temporary else None))
        return {}

    async def _download(self, number: int, call: calls.Call) -> bytes:
        """The weights are only for those who may replace them."""
        if not self._may_swap:
            raise RequestError(calls.NO_SWAP)
        network, limit = self.service.find(call.network).network, self.service.limits.max_swap_bytes

        def encode() -> bytes:
            data = transfer.pack(call, network, limit)
            transfer.check_size(sum(map(len, data)), limit)
            return frames.encode_call(number, msgspec.json.encode(call), data, Kind.REPLY)

        async with self._downloading:  # a short call asks for much memory, so the last reply must have left
            while self.channel.unsent > self._most_bytes:
                await trio.sleep(_DOWNLOAD_POLL_SECONDS)
            return await trio.to_thread.run_sync(encode)


def _reply(number: int, answer: object) -> bytes:
    return frames.frame(Kind.REPLY, number, msgspec.json.encode(answer))
