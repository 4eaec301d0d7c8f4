"""The server's side of one connection. Every request and CALL that it reads is answered exactly once."""

import contextlib
import hmac
from collections import Counter

import msgspec
import trio

from clpool.api.alarm import Alarm
from clpool.api.result import cancellation
from clpool.api.sources import to_network
from clpool.errors import DeadlineExceeded, Error, PoolClosed, PoolFull, RequestError
from clpool.ipc.arena import FOR_CLIENTS
from clpool.pool.model import Model
from clpool.protocol import calls, frames, payloads, transfer
from clpool.protocol.frames import Frame, Kind, ProtocolError
from clpool.serve.budget import SMALL_BYTES
from clpool.serve.intake import Intake
from clpool.serve.service import Service
from clpool.serve.settings import check_name
from clpool.transport.channel import Channel

_FRAMES_A_TURN = 256  # before the other connections have theirs
_FRAME_OVERHEAD = 256  # bytes of headers and padding, for each request in a full window
_MAX_CALLS = 16
_MAX_PINNED_VERSIONS = 64  # each keeps a network on the devices
_LINGER_SECONDS = 1.0
_DOWNLOAD_POLL_SECONDS = 0.01


class Connection:
    def __init__(self, service: Service, stream: trio.abc.Stream, owner: bool) -> None:
        """`owner` says that only the server's own user, on this machine, can have connected."""
        self.service = service
        self.channel = Channel(stream, frames.HELLO_LIMITS, service.settings.stall_timeout)
        self.channel.progressed, self.channel.poller = self._recount, service.dispatcher.poller
        self._intake = Intake(service, self.channel, self._recount)
        self._may_swap = service.settings.allow_swap and (owner or bool(service.token))
        self._may_share = owner and FOR_CLIENTS and service.shared.limit > 0
        self._greeted = False
        """From its GREETING until its last frame."""
        self._features: list[str] = []
        self._calls: dict[int, trio.CancelScope] = {}
        self._pins: Counter[Model] = Counter()
        self._calling = self._receiving = self._counted = 0
        """Bytes: of the CALLs in progress, of the frame being read, and of all that the connection holds."""
        self._most_call_bytes = frames.MAX_SMALL_BYTES + (service.limits.max_swap_bytes if self._may_swap else 0)
        self._most_bytes = service.limits.max_request_bytes + frames.MAX_SMALL_BYTES
        self._most_bytes += _FRAME_OVERHEAD * service.limits.max_rows
        self._next: Frame | None = None
        """One that is whole, and waits for the server's memory."""
        self._needs_turn = False
        """Whether reading has stopped for that memory."""
        self._arena_size: int | None = None
        """That of a MAP which is still to be answered."""
        self._downloading = trio.Lock()
        self._progress, self._idle = Alarm(), Alarm()
        self._drain_notice: Error | None = None
        self._closing = trio.Event()

    async def run(self) -> None:
        """Raises one of BROKEN, in a group, if it is the client that ends the connection."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self.channel.write_forever)
                self._nursery.start_soon(self._read)
                await self._closing.wait()
                while self._intake.unanswered or self._calls:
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
            self.channel.progressed = self._intake.released = lambda: None  # they referred back to this
            self.channel.stop_sending()
            self._abandon(PoolClosed("the connection has ended"))
            self._intake.unmap_all()
            for model in self._pins.elements():
                self.service.dispatcher.release(model)
            self.service.leave(self)
            self.service.memory.held -= self._counted
            self._end_turn()

    def close(self, drain_notice: Error) -> None:
        """Take no more requests, answer those taken, and end the connection with this."""
        if self._drain_notice is None:
            self._drain_notice = drain_notice
            self._closing.set()

    def announce(self) -> None:
        """Tell the client of the networks."""
        self._intake.forget_records()
        if self._greeted:
            self.channel.withdraw("greeting")  # one that is still unsent is out of date
            self.channel.send(self.service.greeting(self._may_swap, self._features), "greeting")

    def _abandon(self, error: Error) -> None:
        self._intake.abandon(error)
        for scope in self._calls.values():
            scope.cancel()

    def _recount(self) -> None:
        if self._arena_size is not None and not self.channel.unsent:
            size, self._arena_size = self._arena_size, None
            self._intake.map(size)
        held = self._intake.bytes + self._calling + self._receiving + self.channel.unsent
        self.service.memory.held += held - self._counted
        self._counted = held
        self._progress.ring()
        if self._drain_notice is not None:
            self._idle.ring()

    def _end_turn(self) -> None:
        if self.service.memory.turn is self._nursery.cancel_scope:
            self.service.memory.turn = None

    def _is_full(self) -> bool:
        service, intake = self.service, self._intake
        if intake.bytes + self.channel.unsent > self._most_bytes or intake.unanswered > service.limits.max_rows:
            return True
        # Calls have room of their own, so that requests, and a CANCEL, are still read during a large swap.
        if self._calls and (len(self._calls) > _MAX_CALLS or self._calling > self._most_call_bytes):
            return True
        # Clients that read slowly leave half of the memory to the others.
        return (
            service.memory.is_half_full() if self.channel.is_backed_up else service.memory.held > service.memory.limit
        )

    def _must_wait(self) -> bool:
        """However full the server is, a connection that holds next to nothing is read from."""
        holding = self._intake.bytes or self.channel.unsent or self._calling > frames.MAX_SMALL_BYTES
        return bool(holding or len(self._calls) > _MAX_CALLS) and self._is_full()

    def _lacks_memory(self, size: int) -> bool:
        """Whether taking so many more bytes must wait for the connection's turn at the server's memory."""
        memory = self.service.memory
        self._needs_turn = size > SMALL_BYTES and memory.held > memory.limit
        self._needs_turn &= memory.turn is not self._nursery.cancel_scope
        return self._needs_turn

    def _take_frames(self) -> bool:
        """Returns False where the connection must wait before it is read again."""
        parser, go_on = self.channel.parser, False
        for _ in range(_FRAMES_A_TURN):
            frame, self._next = self._next or parser.next_frame(), None
            if frame is None:
                go_on = not parser.inside_frame or self._make_room()
                break
            if self.service.memory.held > self.service.memory.limit and self._lacks_memory(self._cost(frame)):
                self._next, self._receiving = frame, len(frame[2])
                break
            self._handle(*frame)
            self._receiving = 0
            self._recount()
            if self._must_wait():
                break
            self._end_turn()
            if go_on := not parser.inside_frame:
                break
        self.service.dispatcher.keep_devices_busy()
        return go_on

    def _cost(self, frame: Frame) -> int:
        """A short frame may ask for large results."""
        with contextlib.suppress(Error):  # `_handle` reports it
            if frame[0] in (Kind.INFER, Kind.INFER_SHARED):
                return self._intake.record_of(frame[2])[0].bytes
        return 0

    def _make_room(self) -> bool:
        """For the frame that is being read. A request that would only be shed is dropped before its tensors come."""
        parser = self.channel.parser
        if not self._receiving and (begun := parser.begun) is not None and begun[0] == Kind.INFER:
            try:
                self._intake.check_backlog(self._intake.record_of(begun[2])[0])
            except DeadlineExceeded as error:
                self._check_id(begun[1])
                self._intake.on_error(begun[1], error)
                parser.skip()
            except Error:  # its record is not whole, or is wrong, which `_handle` will report
                pass
        if parser.capacity > self._receiving:
            if self._lacks_memory(parser.capacity):
                return False
            self._receiving = parser.capacity
            self._recount()
        return True

    async def _read(self) -> None:
        try:
            await self._greet()
            while True:
                await self.channel.listen(self._take_frames)
                if self._needs_turn:
                    self._needs_turn = False
                    await self.service.memory.wait_for_room(self._nursery.cancel_scope)
                    continue
                while self._must_wait():
                    await self._progress.wait()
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

    def _check_id(self, number: int) -> None:
        if not number or self._intake.has(number) or number in self._calls:
            raise ProtocolError(f"expected an id that is neither 0 nor in use, got {number}")

    def _handle(self, kind: int, number: int, payload: bytearray) -> None:
        intake = self._intake
        if not self._greeted:
            return
        if kind == Kind.INFER_SHARED:
            most = max(1, self.service.limits.max_rows + 1 - intake.unanswered)
            addresses = self.channel.parser.repeats(kind, number, encoded := bytes(payload), most)
            if self._calls and not self._calls.keys().isdisjoint(addresses):
                raise ProtocolError("expected an address that is not the id of a CALL")
            intake.take_shared(encoded, addresses)
        elif kind == Kind.CANCEL:
            intake.cancel(number)
            if number in self._calls:
                self._calls[number].cancel()
        elif kind == Kind.UNMAP:
            intake.unmap(number)
        elif kind == Kind.MAP:
            if self._arena_size is not None:
                raise ProtocolError("expected no MAP while another is unanswered")
            self._arena_size = payloads.decode_map(payload)[0]
        else:
            self._check_id(number)
            try:
                if self._drain_notice is not None:
                    intake.on_error(number, self._drain_notice)
                elif kind == Kind.INFER:
                    intake.take(number, payload)
                else:
                    self._call(number, payload)
            except Exception as error:
                intake.on_error(number, self.service.as_error(error))

    def _call(self, number: int, payload: bytearray) -> None:
        """The quick calls take effect in order with the requests round them. The others run beside them."""
        self.service.dispatcher.flush()
        self.service.dispatcher.poller.interrupt()
        document, data = frames.decode_call(payload)
        call = calls.decode(document, calls.Call, "the CALL")
        if quick := {"negotiate": self._negotiate, "pin": self._pin, "unpin": self._unpin}.get(call.call):
            self.channel.send(_reply(number, quick(call)))
        else:
            self._calls[number] = trio.CancelScope()
            self._calling += len(payload)
            self._nursery.start_soon(self._answer_call, number, call, data, len(payload))

    def _negotiate(self, call: calls.Call) -> object:
        offered = [feature for feature in calls.FEATURES if self._may_share or feature != calls.ARENAS]
        self._features = [feature for feature in offered if feature in (call.features or ())]
        if calls.ARENAS in self._features:
            shared: dict[int, int] = {
                Kind.MAP: 4,
                Kind.UNMAP: 0,
                Kind.INFER_SHARED: self.channel.parser.limits[Kind.INFER],
            }
            self.channel.parser.limits = {**self.channel.parser.limits, **shared}
        if calls.METADATA in self._features or calls.VERSIONS in self._features:
            self.announce()
        return {"features": self._features, "server": self.service.id}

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
                self._intake.forget_records()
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
        self._recount()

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
