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
from clpool.pool.zero_copy import lend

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
        try:
            if record.largest_result >= _ZERO_COPY_BYTES and (lent := self._lend(record, address, version)) is not None:
                return lent
            outcome: Outcome = record.read(self._allocator.memory(address), address & OFFSET_MASK, version)
        except MemoryError:
            outcome = out_of_memory(record.region.rows)
        self._allocator.free(address, record.region.size)
        return outcome

    def _lend(self, record: PoolRecord, address: int, version: int) -> Result | None:
        """A result whose large outputs are the region's own memory. None if too much is on loan."""
        allocator, size = self._allocator, record.region.size
        offset = address & OFFSET_MASK
        skip, stop = offset % mmap.PAGESIZE, offset + size
        pages = allocator.memory(address)[offset - skip : stop + -stop % mmap.PAGESIZE]
        buffers = [
            bytearray(pages[skip + start : skip + end]) if end - start < _ZERO_COPY_BYTES else None
            for _, _, _, start, end in record.results
        ]
        if (loan := lend(pages, functools.partial(allocator.returned.append, (address, size)))) is None:
            return None
        result = Result()
        result.version = version
        for (name, shape, dtype, start, _), copy in zip(record.results, buffers, strict=True):
            result[name] = (
                np.ndarray(shape, dtype, loan, skip + start) if copy is None else np.ndarray(shape, dtype, copy)
            )
        allocator.free(address, size, lent=True)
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
