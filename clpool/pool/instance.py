"""The pool's side of one network on one device: it copies rows into the shared slots, and results out of them.

Copies go through memoryviews. NumPy's let go of the GIL, which a busy thread then keeps for 5 ms.
"""

import functools

import numpy as np

from clpool.api.result import Result
from clpool.device.messages import Ready
from clpool.device.slots import LENDING_BYTES, Slots
from clpool.ipc import system
from clpool.network.graph import Array
from clpool.pool.model import Model
from clpool.pool.request import Request
from clpool.pool.scheduler import Batch
from clpool.pool.zero_copy import lend


class ModelInstance:
    """There are never fewer free output slots than free input slots."""

    def __init__(self, key: int, model: Model, ready: Ready, slots: Slots) -> None:
        self.key = key
        self.model = model
        self.ready = ready
        self.slots = slots
        self.rows_served = 0
        self.glitches = 0
        """Batches with a few non-finite rows that the reference had to answer."""
        self.unhealthy = False
        # Stacks, so that a quiet pool keeps to the same few cache lines and pages.
        self._free_inputs = list(reversed(range(len(slots.inputs))))
        self._free_outputs = list(reversed(range(len(slots.outputs))))
        self._loan: Array | None = None
        self._lent: set[int] = set()
        self._pid = system.pid

    @property
    def idle(self) -> bool:
        return len(self._free_inputs) == len(self.slots.inputs)

    def stage(self, batch: Batch) -> tuple[int, int]:
        """Copy a batch in. Gives its input and output slots."""
        slot = self._free_inputs.pop()
        pieces = batch.pieces
        header = pieces[0][4].header if pieces else b""
        if not pieces or len({piece[4].header for piece in pieces}) > 1:
            header = self._stage_mixed(batch, slot)
        else:
            for index, target in enumerate(self.slots.input_bytes[slot]):
                start = 0
                for _, _, first, rows, request in pieces:
                    data = request.data[index]
                    if rows != request.rows:
                        size = len(data) // request.rows
                        data = data[first * size : (first + rows) * size]
                    end = start + len(data)
                    target[start:end] = data
                    if request.leaving and rows == request.rows:
                        request.data[index] = target[start:end]  # the slot is copy enough, unless the batch is lost
                    start = end
            for _, _, _, rows, request in pieces:
                if rows == request.rows:
                    request.leaving = False
        self.slots.headers[slot][:] = header
        return slot, self._free_outputs.pop()

    def _stage_mixed(self, batch: Batch, slot: int) -> bytes:
        """Widen each input to the widest type among the requests, and want every output that any of them does."""
        inputs = self.slots.inputs[slot]
        if not batch.pieces:
            for typed in inputs:
                typed[0][: batch.rows] = 0
            return bytes(len(inputs)) + self.model.all_outputs
        columns = list(zip(*(piece[4].header for piece in batch.pieces), strict=True))
        codes = [min(column) for column in columns[: len(inputs)]]
        at = 0
        for _, _, first, rows, request in batch.pieces:
            for typed, code, array in zip(inputs, codes, request.inputs(), strict=True):
                typed[code][at : at + rows] = array[first : first + rows]
            at += rows
        return bytes(codes + [max(column) for column in columns[len(inputs) :]])

    def collect(self, slot: int, at: int, request: Request, first: int, rows: int) -> None:
        """Give `request` the results of its rows from `first`, which lie from row `at` of an output slot."""
        model, whole = self.model, rows == request.rows
        results = request.results
        if results is None:
            results = request.results = Result()
            results.version = model.version
        place = len(request.data)
        for index, (name, shape, dtype) in enumerate(model.outputs):
            if not request.header[place + index]:
                continue
            size = model.output_bytes[index]
            if not request.single:
                shape = (request.rows, *shape)
            if whole and rows * size >= LENDING_BYTES and (loan := self._borrow(slot)) is not None:
                results[name] = np.ndarray(shape, dtype, loan, self.slots.output_offsets[index] + at * size)
                continue
            if (array := results.get(name)) is None:
                array = results[name] = np.empty(shape, dtype)
            source = self.slots.output_bytes[slot][index][at * size : (at + rows) * size]
            array.data.cast("B")[first * size : (first + rows) * size] = source

    def _borrow(self, slot: int) -> Array | None:
        if self._loan is None and len(self._free_outputs) > len(self._free_inputs):
            start = self.slots.output_starts[slot]
            pages = self.slots.bytes[start : start + self.slots.output_size]
            self._loan = lend(pages, functools.partial(_give_back, slot, self._lent, self._free_outputs))
            if self._loan is not None:
                self._lent.add(slot)
        return self._loan

    def release(self, input_slot: int, output_slot: int) -> None:
        """After the last `collect` of a batch."""
        if self._loan is None:
            self._free_outputs.append(output_slot)
        self._loan = None
        self._free_inputs.append(input_slot)

    def close(self) -> None:
        """Once the device has let go. A lent slot keeps the mapping alive, but need not keep the other pages."""
        if (lent := self._lent.copy()) and system.pid == self._pid:  # a fork shares these pages with the live pool
            slots = self.slots
            system.discard_pages(slots.memory, 0, slots.output_starts[0])
            for slot, start in enumerate(slots.output_starts):
                if slot not in lent:
                    system.discard_pages(slots.memory, start, slots.output_size)


def _give_back(slot: int, lent: set[int], free: list[int]) -> None:
    lent.discard(slot)
    free.append(slot)
