"""Bounds what a small file can expand to. Each node is within its own limits, but a file may hold very many nodes."""

from collections.abc import Iterable

from clpool.errors import NetworkError
from clpool.formats.onnx.node import Known
from clpool.formats.onnx.values import Packed, Parts, Value
from clpool.network.graph import Tensor

MAX_TENSORS = 400_000
"""With loops and recurrent layers unrolled. One step of an LSTM takes about 20."""
MAX_COMPUTED = 1 << 25
"""Elements in the constants that the reader computes, such as ranges, masks and the tables of a Resize."""


class PastLimit(NetworkError):
    """Ends the reading at once, whichever outputs it concerns."""


class Growth:
    def __init__(self) -> None:
        self._seen: set[Tensor] = set()
        self._elements = 0

    def add(self, results: Iterable[Known], stored: int) -> None:
        """Count the tensors that a node has made. `stored` is how many elements have been read from the file."""
        stack = []
        for result in results:
            for x in result.items if isinstance(result, Parts) else [result]:
                value = x.value if isinstance(x, Packed) else x
                if isinstance(value, Value) and value.tensor not in self._seen:
                    stack.append(value.tensor)
                    self._elements += 0 if value.by_size is None else value.by_size.size
        while stack:
            if (tensor := stack.pop()) not in self._seen:
                self._seen.add(tensor)
                self._elements += 0 if tensor.value is None else tensor.size
                stack.extend(tensor.inputs)
        if len(self._seen) > MAX_TENSORS:
            raise PastLimit(f"the model is past the limit of {MAX_TENSORS:,} tensors, with its steps unrolled")
        if self._elements - stored > MAX_COMPUTED:
            raise PastLimit(f"the constants that the model computes are past the limit of {MAX_COMPUTED:,} elements")
