"""The pool's side of one network on one device: it copies rows into the shared slots, and results out of them.

Copies go through memoryviews. NumPy's let go of the GIL, which a busy thread then keeps for 5 ms.
"""

import functools
from collections.abc import Sequence

import numpy as np

from clpool.api.request import Flow, Request
from clpool.api.result import Result
from clpool.device.messages import Ready
from clpool.device.slots import LENDING_BYTES, Slots
from clpool.ipc import system
from clpool.network.arrays import suspect_rows
from clpool.network.graph import FLOAT, Array, DType
from clpool.pool.batches import Batch, Chunk
from clpool.pool.costs import Costs
from clpool.pool.model import Model
from clpool.pool.zero_copy import lend

_Output = tuple[str, tuple[int, ...], DType, memoryview, int, int]
"""An output that a request wants: its name, shape and type, its bytes in a slot, a row's size, and its offset."""


class ModelInstance:
    """There are never fewer free output slots than free input slots."""

    def __init__(self, key: int, model: Model, ready: Ready, slots: Slots, costs: Costs) -> None:
        self.key = key
        self.model = model
        self.ready = ready
        self.slots = slots
        self.costs = costs
        self.unhealthy = False
        """Whether its results can no longer be trusted."""
        self.demoted = False
        """Whether it was loaded during a spell in fp32."""
        self.audited_flow: Flow | None = None
        """The connection whose position the device last took for an audit."""
        floats = [index for index, (_, _, dtype) in enumerate(model.outputs) if dtype == FLOAT]
        hides_overflow = ready.precision == "fp16" and len(floats) < len(model.outputs)
        self._overflow_outputs = sorted(floats, key=model.output_bytes.__getitem__) if hides_overflow else []
        """An overflow shows only in floats, so a batch that wants none of these fetches the first."""
        # Stacks, so that a quiet pool keeps to the same few cache lines and pages.
        self._free_inputs = list(reversed(range(len(slots.inputs))))
        self._free_outputs = list(reversed(range(len(slots.outputs))))
        self._loan: Array | None = None
        self._lent: set[int] = set()
        self._pid = system.pid

    @property
    def idle(self) -> bool:
        return len(self._free_inputs) == len(self.slots.inputs)

    def next_slots(self) -> tuple[int, int]:
        """A free input slot and a free output slot."""
        return self._free_inputs[-1], self._free_outputs[-1]

    def take(self, input_slot: int, output_slot: int) -> None:
        self._free_inputs.remove(input_slot)
        self._free_outputs.remove(output_slot)

    def gather(self, slot: int, chunks: Sequence[Chunk], rows: int) -> None:
        """Copy a batch into an input slot."""
        if len({chunk.request.header for chunk in chunks}) != 1:
            self._set_header(slot, self._gather_mixed(slot, chunks, rows))
            return
        self._set_header(slot, chunks[0].request.header)
        for index, target in enumerate(self.slots.input_bytes[slot]):
            start, last = 0, index == self.model.input_count - 1
            for chunk in chunks:
                request = chunk.request
                data = request.data[index]
                if chunk.rows != request.rows:
                    size = len(data) // request.rows
                    data = data[chunk.first * size : (chunk.first + chunk.rows) * size]
                end = start + len(data)
                target[start:end] = data
                if request.leaving and chunk.rows == request.rows:
                    request.data[index] = target[start:end]  # the slot is copy enough, unless the batch is lost
                    request.leaving = not last
                start = end

    def _set_header(self, slot: int, header: bytes) -> None:
        self.slots.headers[slot][:] = header
        if self._overflow_outputs and not self._wants_floats(header):
            self.slots.headers[slot][self.model.input_count + self._overflow_outputs[0]] = 1

    def _wants_floats(self, header: bytes) -> bool:
        return any(header[self.model.input_count + index] for index in self._overflow_outputs)

    def _gather_mixed(self, slot: int, chunks: Sequence[Chunk], rows: int) -> bytes:
        """Widen each input to the widest type among the requests, and want every output that any of them does."""
        inputs = self.slots.inputs[slot]
        if not chunks:
            for typed in inputs:
                typed[0][:rows] = 0
            return bytes(len(inputs)) + self.model.all_outputs
        columns = list(zip(*(chunk.request.header for chunk in chunks), strict=True))
        codes = [min(column) for column in columns[: len(inputs)]]
        at = 0
        for chunk in chunks:
            arrays = self.model.arrays(chunk.request.data, chunk.request.header)
            for typed, code, array in zip(inputs, codes, arrays, strict=True):
                typed[code][at : at + chunk.rows] = array[chunk.first : chunk.first + chunk.rows]
            at += chunk.rows
        return bytes(codes + [max(column) for column in columns[len(inputs) :]])

    def scatter(self, slot: int, chunks: Sequence[Chunk], lend: bool = False) -> None:
        """Copy a batch out of an output slot, into the `results` of its requests.

        Where there is no memory for a request's, they are None afterwards. With `lend`, a request that `borrows` gets
        views of the slot, and must be answered before the next batch starts.
        """
        version, ndarray = self.model.version, np.ndarray
        header, rows, single, at = b"", 0, False, 0
        outputs: list[_Output] = []
        large = LENDING_BYTES / max(1, self.model.result_bytes)
        for chunk in chunks:
            request = chunk.request
            try:
                borrows = lend and request.borrows
                if request.ended:
                    pass
                elif chunk.rows != request.rows or (chunk.rows >= large and not borrows):
                    self._scatter_large(slot, at, chunk)
                else:
                    if request.header != header or request.rows != rows or request.single != single:
                        header, rows, single = request.header, request.rows, request.single
                        outputs = self._outputs(slot, request)
                    request.results = results = Result()
                    results.version = version
                    for name, shape, dtype, source, size, _ in outputs:
                        data = source[at * size : (at + rows) * size]
                        results[name] = ndarray(shape, dtype, data if borrows else bytearray(data))
            except MemoryError:
                request.results = None
            at += chunk.rows

    def suspect_rows(self, input_slot: int, output_slot: int, batch: Batch) -> dict[Chunk, list[int]]:
        """For each chunk that has any, the rows of its request that hold a NaN, or an infinity that is no mask."""
        model, inputs = self.model, self.model.input_count
        fetched = self.slots.headers[input_slot][inputs:]
        by_output = {
            index: suspect_rows(array[: batch.rows], model.outputs[index][0] in model.maskable)
            for index, array in enumerate(self.slots.outputs[output_slot])
            if fetched[index]
        }
        by_header: dict[bytes, list[bool]] = {}
        found, at = {}, 0
        for chunk in batch.chunks:
            if (header := chunk.request.header) not in by_header:
                any_output = bool(self._overflow_outputs) and not self._wants_floats(header)
                relevant = [bad for index, bad in by_output.items() if any_output or header[inputs + index]]
                by_header[header] = np.any(relevant, axis=0).tolist()
            if any(flags := by_header[header][at : at + chunk.rows]):
                found[chunk] = [chunk.first + row for row, bad in enumerate(flags) if bad]
            at += chunk.rows
        return found

    def note_audit(self, chunks: Sequence[Chunk], row: int) -> None:
        for chunk in chunks:
            if (row := row - chunk.rows) < 0:
                self.audited_flow = chunk.request.flow
                return

    def _outputs(self, slot: int, request: Request[Model]) -> list[_Output]:
        model, lead = self.model, () if request.single else (request.rows,)
        sources, offsets = self.slots.output_bytes[slot], self.slots.output_offsets
        return [
            (name, lead + shape, dtype, sources[index], model.output_bytes[index], offsets[index])
            for index, (name, shape, dtype) in enumerate(model.outputs)
            if request.header[model.input_count + index]
        ]

    def _scatter_large(self, slot: int, at: int, chunk: Chunk) -> None:
        request, first, rows = chunk.request, chunk.first, chunk.rows
        if (results := request.results) is None:
            results = request.results = Result()
            results.version = self.model.version
        for name, shape, dtype, source, size, offset in self._outputs(slot, request):
            if rows == request.rows and rows * size >= LENDING_BYTES and (loan := self._borrow(slot)) is not None:
                results[name] = np.ndarray(shape, dtype, loan, offset + at * size)
                continue
            if (array := results.get(name)) is None:
                array = results[name] = np.empty(shape, dtype)
            array.data.cast("B")[first * size : (first + rows) * size] = source[at * size : (at + rows) * size]

    def _borrow(self, slot: int) -> Array | None:
        if self._loan is None and len(self._free_outputs) > len(self._free_inputs):
            start = self.slots.output_starts[slot]
            pages = self.slots.bytes[start : start + self.slots.output_size]
            self._loan = lend(pages, functools.partial(_give_back, slot, self._lent, self._free_outputs))
            if self._loan is not None:
                self._lent.add(slot)
        return self._loan

    def release(self, input_slot: int, output_slot: int) -> None:
        """After `scatter`."""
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
