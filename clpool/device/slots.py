"""The shared memory through which one network's batches reach one device. Both processes lay it out alike.

An input slot holds a header and room for `max_batch` positions of each input. The header has a byte for each input,
its place in WIRE_DTYPES (0 for one that is not a float), then a byte for each output, 1 if it is wanted.
Output slots are whole pages and outnumber input slots, so that some can be lent to callers as their results.
"""

import mmap
from collections.abc import Iterable

import numpy as np

from clpool.ipc import system
from clpool.network.arrays import WIRE_DTYPES
from clpool.network.graph import FLOAT, Array, DType, TensorSpec
from clpool.network.network import Network

LENDING_BYTES = 1 << 17
"""A result smaller than this is cheaper to copy than to lend."""

_SPARE_BYTES = 48 << 20  # a caller often holds one result while it waits for the next
_ALIGNMENT = 256


class Slots:
    """Sizes and maps the file `descriptor`, which the caller may then close."""

    def __init__(self, descriptor: int, network: Network, max_batch: int, count: int) -> None:
        self.max_batch = max_batch
        inputs, outputs = list(network.inputs.values()), list(network.outputs.values())
        header = len(inputs) + len(outputs)
        input_offsets, input_size = self._lay_out(inputs, header)
        self.output_offsets, self.output_size = self._lay_out(outputs, 0)
        spare = min(max(_SPARE_BYTES // self.output_size, 8), 24) if self.output_size >= LENDING_BYTES else 0
        input_starts = [slot * input_size for slot in range(count)]
        self.output_starts = [count * input_size + slot * self.output_size for slot in range(count + spare)]

        size = self.output_starts[-1] + self.output_size
        self.memory = system.map_file(descriptor, size)
        self.bytes = memoryview(self.memory)

        self.headers = [self.bytes[start : start + header] for start in input_starts]
        self.inputs = [
            [
                [self._array(start + offset, spec, dtype) for dtype in _travel_types(spec)]
                for offset, spec in zip(input_offsets, inputs, strict=True)
            ]
            for start in input_starts
        ]
        """By slot, input and travel type."""
        self.outputs = [
            [self._array(start + at, spec, spec.dtype) for at, spec in zip(self.output_offsets, outputs, strict=True)]
            for start in self.output_starts
        ]
        """By slot and output."""
        self.input_bytes = [[typed[0].data.cast("B") for typed in slot] for slot in self.inputs]
        self.output_bytes = [[array.data.cast("B") for array in slot] for slot in self.outputs]

    def _lay_out(self, specs: Iterable[TensorSpec], start: int) -> tuple[list[int], int]:
        offsets = []
        for spec in specs:
            offsets.append(start + -start % _ALIGNMENT)
            start = offsets[-1] + self.max_batch * spec.size * spec.dtype.itemsize
        return offsets, start + -start % mmap.PAGESIZE

    def _array(self, offset: int, spec: TensorSpec, dtype: DType) -> Array:
        return np.ndarray((self.max_batch, *spec.shape), dtype, self.bytes, offset)


def _travel_types(spec: TensorSpec) -> tuple[DType, ...]:
    return WIRE_DTYPES if spec.dtype == FLOAT else (spec.dtype,)
