"""Where a request's tensors lie in its region of an arena. Callers, pools and device processes all work it out alike.

A region holds each input, and then each output that is wanted, in C order with the rows first. Each begins at a
multiple of ALIGNMENT. A *header* says which: it has a byte for each input, its place in WIRE_DTYPES (0 for an input
that is not a float), and then a byte for each output, 1 if it is wanted.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from clpool.network.arrays import WIRE_DTYPES
from clpool.network.graph import FLOAT, Array, DType, Shape, TensorSpec

ALIGNMENT = 64

_MAX_REMEMBERED = 1024


@dataclass(slots=True)
class Field:
    """One tensor of a region."""

    name: str
    shape: Shape
    strides: tuple[int, ...]
    """Both are of one position."""
    dtype: DType
    row_bytes: int
    start: int
    end: int

    def view(self, memory: memoryview, first: int, rows: int) -> Array:
        """Some of its rows, in the region with which `memory` begins."""
        return np.ndarray((rows, *self.shape), self.dtype, memory, self.start + first * self.row_bytes)


@dataclass(slots=True)
class Region:
    rows: int
    header: bytes
    inputs: list[Field]
    outputs: dict[str, Field]
    """Those that are wanted."""
    size: int


class Regions:
    """Lays out the requests for one network."""

    def __init__(self, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.all_outputs = bytes([1] * len(outputs))
        """The end of a header that wants them all."""
        self.widest_header = bytes(len(inputs)) + self.all_outputs
        """That of the largest region for a number of rows."""
        self._regions: dict[tuple[bytes, int], Region] = {}

    def region(self, header: bytes, rows: int) -> Region:
        if (region := self._regions.get((header, rows))) is None:
            if len(self._regions) >= _MAX_REMEMBERED:
                self._regions.clear()
            region = self._regions[header, rows] = self._lay_out(header, rows)
        return region

    def _lay_out(self, header: bytes, rows: int) -> Region:
        size = 0

        def field(name: str, spec: TensorSpec, dtype: DType) -> Field:
            nonlocal size
            start, row_bytes = size, spec.size * dtype.itemsize
            end = start + rows * row_bytes
            size = end + -end % ALIGNMENT
            strides = tuple(dtype.itemsize * math.prod(spec.shape[axis + 1 :]) for axis in range(len(spec.shape)))
            return Field(name, spec.shape, strides, dtype, row_bytes, start, end)

        inputs = [
            field(name, spec, WIRE_DTYPES[code] if spec.dtype == FLOAT else spec.dtype)
            for (name, spec), code in zip(self.inputs.items(), header, strict=False)
        ]
        wanted = zip(self.outputs.items(), header[len(inputs) :], strict=True)
        outputs = {name: field(name, spec, spec.dtype) for (name, spec), want in wanted if want}
        return Region(rows, header, inputs, outputs, max(size, ALIGNMENT))


@dataclass(slots=True)
class Run:
    """The same rows of one or more regions that are alike. Each of `memories` begins where a region does.

    Copies go through memoryviews. NumPy's let go of the GIL, which a busy thread then keeps for 5 ms.
    """

    region: Region
    memories: Sequence[memoryview]
    first: int
    rows: int
    """In each region."""

    def views(self, field: Field) -> list[Array]:
        return [field.view(memory, self.first, self.rows) for memory in self.memories]

    def gather(self, field: Field, target: memoryview, at: int) -> None:
        """Copy one tensor's rows to `target`, end to end from byte `at`."""
        start, size = field.start + self.first * field.row_bytes, self.rows * field.row_bytes
        rows = slice(start, start + size)
        for memory in self.memories:
            target[at : (at := at + size)] = memory[rows]

    def scatter(self, field: Field, source: memoryview, at: int) -> None:
        """The reverse of `gather`."""
        start, size = field.start + self.first * field.row_bytes, self.rows * field.row_bytes
        rows = slice(start, start + size)
        for memory in self.memories:
            memory[rows] = source[at : (at := at + size)]

    def read(self, field: Field) -> Array:
        """A copy of one tensor's rows."""
        rows = len(self.memories) * self.rows
        data = bytearray(rows * field.row_bytes)
        self.gather(field, memoryview(data), 0)
        return np.ndarray((rows, *field.shape), field.dtype, data)


@dataclass(slots=True)
class StridedRun(Run):
    """Regions of one row each that lie `stride` bytes apart. Its one memory begins where the first does."""

    stride: int

    def views(self, field: Field) -> list[Array]:
        """The array's `base` has the bytes from the start of its first row to the end of its last."""
        span = np.ndarray((self.rows - 1) * self.stride + field.row_bytes, np.uint8, self.memories[0], field.start)
        return [np.ndarray((self.rows, *field.shape), field.dtype, span, 0, (self.stride, *field.strides))]

    def gather(self, field: Field, target: memoryview, at: int) -> None:
        np.ndarray((self.rows, field.row_bytes), np.uint8, target, at)[...] = self._bytes(field)

    def scatter(self, field: Field, source: memoryview, at: int) -> None:
        self._bytes(field)[...] = np.ndarray((self.rows, field.row_bytes), np.uint8, source, at)

    def _bytes(self, field: Field) -> Array:
        return np.ndarray((self.rows, field.row_bytes), np.uint8, self.memories[0], field.start, (self.stride, 1))
