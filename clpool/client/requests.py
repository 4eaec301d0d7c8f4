"""The requests that a client has sent on one connection, in its arena or through the socket, and their answers."""

import itertools
import math
import os
from collections.abc import Callable

from clpool.api.allocator import REVIEW_SECONDS, Allocator
from clpool.api.record import Outcome, Submission
from clpool.api.result import out_of_memory
from clpool.client.remote_model import WireRecord
from clpool.errors import PoolClosed
from clpool.ipc.arena import OFFSET_BITS, OFFSET_MASK, Arena, is_visible
from clpool.protocol import frames, payloads
from clpool.protocol.frames import HEADER, Kind, ProtocolError
from clpool.transport.channel import Channel

Sent = Submission[WireRecord]

numbers = itertools.count(1 << 63)
"""The ids of INFERs and CALLs. None of them is an address."""


class Requests:
    """A request's inputs are kept until it is answered, so that another connection can send it again.

    Without a channel, it only keeps them.
    """

    def __init__(
        self,
        channel: Channel | None,
        shares: bool,
        finish: Callable[[Sent, Outcome], object],
        clock: Callable[[], float],
    ) -> None:
        self.allocator = Allocator(self._retire)
        self._channel = channel
        self._finish = finish
        self._clock = clock
        self._shared: dict[int, tuple[WireRecord, Sent | None]] = {}
        """By address, the regions that the server has. Some of their requests have ended."""
        self._framed: dict[int, tuple[Sent, bytes]] = {}
        """By id, the others, with their frames."""
        self._next_map = -math.inf if shares else math.inf

    @property
    def in_frames(self) -> int:
        """How many unanswered requests have their inputs in frames."""
        return len(self._framed)

    def send(self, submission: Sent, data: list[memoryview], alone: bool) -> None:
        record, allocator = submission.record, self.allocator
        encoded = record.encode(submission.deadline - self._clock() if submission.deadline < math.inf else 0)
        if address := allocator.allocate(record.region.size):
            record.write(data, allocator.memory(address), address & OFFSET_MASK)
            submission.address, self._shared[address] = address, (record, submission)
            self._send(HEADER.pack(len(encoded), Kind.INFER_SHARED, address) + encoded, None, alone)
            return
        if self._clock() >= self._next_map:
            framed_bytes = sum([sent.record.region.size for sent, _ in self._framed.values()])
            self.resize(allocator.size_to_fit(record.region.size + framed_bytes))
        frame = payloads.encode_infer(number := next(numbers), encoded, data)
        submission.address, self._framed[number] = number, (submission, frame)
        self._send(frame, number, alone)

    def _send(self, frame: bytes, key: int | None = None, alone: bool = False) -> None:
        if self._channel is not None:
            self._channel.send(frame, key, alone)

    def recall(self, submission: Sent) -> None:
        """Tell the server to drop a request."""
        if self._framed.pop(number := submission.address, None) is None:
            if self._shared.get(number, (None, None))[1] is not submission:
                return
            self._shared[number] = submission.record, None
        if self._channel is not None and not self._channel.withdraw(number):
            self._send(frames.frame(Kind.CANCEL, number))

    def resize(self, size: int) -> None:
        """Ask for another arena, or with 0 do without."""
        if not size:
            self.allocator.switch(None)
        elif self._channel is not None and self._next_map < math.inf:
            self._next_map, self._channel.expects_file = math.inf, True
            self._send(payloads.encode_map(size))

    def _retire(self, arena: Arena) -> None:
        self._send(frames.frame(Kind.UNMAP, arena.base))
        arena.close()

    def take(self, kind: int, number: int, payload: bytearray) -> bool:
        """Returns whether the frame was about a request or an arena."""
        if kind == Kind.DONE:
            self._take_done(*payloads.decode_done(payload))
        elif kind == Kind.MAP:
            self._take_map(number, *payloads.decode_map(payload))
        elif number in self._framed:
            self._take_answer(number, kind, payload)
        elif number in self._shared:
            self._take_error(number, payload)
        else:
            return False
        return True

    def _take_done(self, version: int, addresses: tuple[int, ...]) -> None:
        allocator = self.allocator
        for address in addresses:
            if address not in self._shared:
                raise ProtocolError(f"the server answered the address {address:#x}, where no request lies")
            record, submission = self._shared.pop(address)
            outcome: Outcome | None = None
            try:
                if submission is not None:
                    outcome = record.read(allocator.memory(address), address & OFFSET_MASK, version)
            except MemoryError:
                outcome = out_of_memory(record.rows)
            allocator.free(address, record.region.size)
            if submission is not None and outcome is not None:
                self._finish(submission, outcome)

    def _take_answer(self, number: int, kind: int, payload: bytearray) -> None:
        submission = self._framed[number][0]
        outcome = (
            payloads.decode_result(payload, submission.record) if kind == Kind.RESULT else frames.decode_error(payload)
        )
        if not isinstance(outcome, PoolClosed):  # a draining server has turned it away, and it is for the successor
            del self._framed[number]
            self._finish(submission, outcome)

    def _take_error(self, address: int, payload: bytearray) -> None:
        record, submission = self._shared[address]
        self._shared[address] = record, None
        if submission is None:
            return
        if isinstance(error := frames.decode_error(payload), PoolClosed):
            frame = payloads.encode_infer(number := next(numbers), record.encode(0), self._inputs(address, record))
            submission.address, self._framed[number] = number, (submission, frame)
        else:
            self._finish(submission, error)

    def _take_map(self, base: int, size: int, name: str) -> None:
        assert self._channel is not None
        self._channel.expects_file, self._next_map = False, self._clock() + REVIEW_SECONDS
        file = self._channel.files.popleft() if self._channel.files else None
        try:
            if base and (file is not None or is_visible(name)):
                self.allocator.switch(Arena(base >> OFFSET_BITS, size, name, file))
                self._next_map = -math.inf
                return
        except (OSError, ValueError):  # short of files or address space, it uses the socket
            pass
        finally:
            if file is not None:
                os.close(file)
        if base:
            self._send(frames.frame(Kind.UNMAP, base))

    def _inputs(self, address: int, record: WireRecord) -> list[memoryview]:
        memory, offset = self.allocator.memory(address), address & OFFSET_MASK
        return [memory[offset + field.start : offset + field.end] for field in record.region.inputs]

    def close(self) -> list[tuple[Sent, list[memoryview]]]:
        """The connection has ended. Returns the requests that it leaves unanswered, with their inputs."""
        left = [(sent, self._inputs(at, record)) for at, (record, sent) in self._shared.items() if sent is not None]
        for sent, frame in self._framed.values():
            payload = memoryview(frame)[HEADER.size :]
            left.append((sent, payloads.split_inputs(payload, len(sent.record.encode(0)), sent.record.region)))
        self._channel = None
        self._shared.clear()
        self._framed.clear()
        self.allocator.close()
        return left
