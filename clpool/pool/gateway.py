"""The pool's own arena, for the requests whose tensors are in this process: its callers', the sockets', the cache's."""

import functools
import mmap
from collections.abc import Callable

import numpy as np

from clpool.api.allocator import SMALLEST_ARENA, Allocator
from clpool.api.record import Collect, Outcome
from clpool.api.result import Result, out_of_memory
from clpool.errors import Error, RequestError
from clpool.ipc.arena import OFFSET_MASK, Arena
from clpool.pool.lifecycle import Lifecycle
from clpool.pool.request import Caller, PoolRecord
from clpool.pool.zero_copy import lend, may_lend

_ZERO_COPY_BYTES = 1 << 17  # an output smaller than this is cheaper to copy

OnEnd = Callable[[Outcome], object]
OnAnswer = Callable[[Collect], object]


class Gateway(Caller):
    def __init__(self, lifecycle: Lifecycle) -> None:
        super().__init__()
        self._lifecycle = lifecycle
        self._waiters: dict[int, tuple[PoolRecord, OnAnswer | None]] = {}
        self._allocator = Allocator(lifecycle.close_arena)
        self._resize(SMALLEST_ARENA)
        lifecycle.nursery.start_soon(self._allocator.shrink_forever, SMALLEST_ARENA, self._resize)

    def submit(self, record: PoolRecord, data: list[memoryview], on_end: OnEnd) -> int:
        """Copy the bytes of each input, and hand the request in. Returns its address. `on_end` comes later, once."""
        return self.start(record, data, lambda collect: on_end(collect()))

    def start(self, record: PoolRecord, data: list[memoryview], on_answer: OnAnswer) -> int:
        """As `submit`, for a caller that chooses when to collect its outcome."""
        allocator, size = self._allocator, record.region.size
        if not (address := allocator.allocate(size)):
            self._resize(allocator.size_to_fit(size))
            if not (address := allocator.allocate(size)):
                raise RequestError(f"there is no memory for {record.region.rows:,} positions; ask for fewer at a time")
        arena: Arena = allocator.arena  # type: ignore[assignment]
        record.write(data, arena.memory, address & OFFSET_MASK)
        self._waiters[address] = record, on_answer
        self._lifecycle.add(self, record, arena, (address,))
        return address

    def cancel(self, address: int, error: Error) -> None:
        """For a request whose `on_end` has not been called. That is called now."""
        self._lifecycle.fail(self, address, error)

    def on_error(self, address: int, error: Error) -> None:
        record, on_answer = self._waiters[address]
        self._waiters[address] = record, None
        assert on_answer is not None
        on_answer(lambda: error)

    def on_done(self, addresses: list[int], version: int) -> None:
        for address in addresses:
            record, on_answer = self._waiters.pop(address)
            if on_answer is None:
                self._allocator.free(address, record.region.size)
            else:
                on_answer(functools.partial(self._collect, record, address, version))

    def _collect(self, record: PoolRecord, address: int, version: int) -> Outcome:
        memory, offset, size = self._allocator.memory(address), address & OFFSET_MASK, record.region.size
        try:
            if record.largest_result >= _ZERO_COPY_BYTES and may_lend(size):
                return self._lend(record, address, memory, version)
            outcome: Outcome = record.read(memory, offset, version)
        except MemoryError:
            outcome = out_of_memory(record.region.rows)
        self._allocator.free(address, size)
        return outcome

    def _lend(self, record: PoolRecord, address: int, memory: memoryview, version: int) -> Result:
        """A result whose large outputs are the region's own memory."""
        result, lent, offset, size = Result(), [], address & OFFSET_MASK, record.region.size
        result.version = version
        for name, shape, dtype, start, end in record.results:
            if end - start < _ZERO_COPY_BYTES:
                result[name] = np.ndarray(shape, dtype, bytearray(memory[offset + start : offset + end]))
            else:
                result[name] = np.ndarray(shape, dtype, memory, offset + start)
                lent.append(result[name])
        pages = memory[offset - offset % mmap.PAGESIZE : offset + size + -(offset + size) % mmap.PAGESIZE]
        lend(lent, pages, functools.partial(self._allocator.returned.append, (address, size)))
        self._allocator.free(address, size, lent=True)
        return result

    def _resize(self, size: int) -> None:
        try:
            self._allocator.switch(self._lifecycle.open_arena(size, "arena"))
        except OSError:  # the present one goes on serving the requests that fit
            if self._allocator.arena is None:
                raise

    def close(self) -> None:
        """Once the devices have gone. A client's arena may still be open, for a request that was on one of them."""
        self._allocator.close()
        for arena in list(self._lifecycle.arenas):
            self._lifecycle.close_arena(arena)
