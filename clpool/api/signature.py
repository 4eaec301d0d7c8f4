"""A network's tensors, and the check of a request against them. A client has this much of a served network."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clpool.errors import RequestError
from clpool.network.arrays import WIRE_DTYPES, Inputs, check_inputs, has_nan
from clpool.network.graph import BOOL, FLOAT, Array, DType, TensorSpec

_MAX_REMEMBERED = 4096
UINT8 = WIRE_DTYPES.index(np.dtype(np.uint8))


class Form(NamedTuple):
    """What follows from the shapes and types of a request's inputs. The first four are as in a Request."""

    rows: int
    row_bytes: int
    single: bool
    header: bytes
    """It asks for all outputs."""
    floats: bool
    """Whether any input could hold a NaN."""


class Signature:
    def __init__(self, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]) -> None:
        self.input_count = len(inputs)
        self.outputs = [(name, spec.shape, spec.dtype) for name, spec in outputs.items()]
        self.output_bytes = [spec.size * spec.dtype.itemsize for spec in outputs.values()]
        self.all_outputs = bytes([1] * len(outputs))
        self.result_bytes = sum(self.output_bytes)
        self.widest_row = self.result_bytes + sum(spec.size * spec.dtype.itemsize for spec in inputs.values())
        self._inputs = inputs
        self._output_names = list(outputs)
        self._specs = list(inputs.values())
        self._forms: dict[Any, Form] = {}

    def check(self, inputs: Inputs) -> tuple[list[memoryview], Form]:
        """The bytes of each input in its wire dtype, perhaps in the caller's own memory.

        Shapes and types that have passed before are only looked up: this is much of what a small request costs.
        """
        key: Any = None
        given: list[Any] = []
        if type(inputs) is np.ndarray:
            given, key = [inputs], (inputs.shape, inputs.dtype)
        elif isinstance(inputs, Mapping) and len(inputs) == len(self._specs):
            given = [inputs.get(name) for name in self._inputs]
            if all(type(array) is np.ndarray for array in given):
                key = tuple([(array.shape, array.dtype) for array in given])
        if (form := self._forms.get(key)) is not None:
            data = []
            for array in given:
                view = array.data
                if not view.c_contiguous or (form.floats and has_nan(array)):
                    break
                data.append(view.cast("B"))
            else:
                return data, form

        arrays, rows, single = check_inputs(self._inputs, inputs)
        pairs = zip(arrays, self._specs, strict=True)
        codes = bytes(WIRE_DTYPES.index(array.dtype) if spec.dtype == FLOAT else 0 for array, spec in pairs)
        data = as_bytes(arrays)
        row_bytes = self.result_bytes + sum(map(len, data)) // (rows or 1)
        form = Form(rows, row_bytes, single, codes + self.all_outputs, any(x.dtype.kind == "f" for x in arrays))
        if key and rows and len(self._forms) < _MAX_REMEMBERED and all(map(_needs_no_cast, given, arrays, self._specs)):
            self._forms[key] = form
        return data, form

    def check_bytes(self, data: Sequence[memoryview], header: bytes) -> None:
        """For inputs that came over the wire, and so have the right sizes and types."""
        for index, spec in enumerate(self._specs):
            if spec.dtype == FLOAT and header[index] != UINT8 and has_nan(self._view(index, data[index], header)):
                check_inputs(self._inputs, dict(zip(self._inputs, self.arrays(data, header), strict=True)))

    def wanted(self, outputs: str | Iterable[str]) -> tuple[bytes, list[str]]:
        """Each output's byte in the slot header, and the names in the order asked for."""
        known = self._output_names
        names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
        if not names or not all(isinstance(name, str) and name in known for name in names):
            raise RequestError(f"expected some of the outputs {known}, got {names}")
        return bytes(name in names for name in known), list(dict.fromkeys(names))

    def arrays(self, data: Sequence[memoryview], header: bytes) -> list[Array]:
        """Views of a request's inputs, each with a batch axis."""
        return [self._view(index, part, header) for index, part in enumerate(data)]

    def _view(self, index: int, data: memoryview, header: bytes) -> Array:
        spec = self._specs[index]
        dtype: DType = WIRE_DTYPES[header[index]] if spec.dtype == FLOAT else spec.dtype
        return np.frombuffer(data, dtype).reshape(-1, *spec.shape)


def as_bytes(arrays: Iterable[Array]) -> list[memoryview]:
    return [np.ascontiguousarray(array).data.cast("B") if array.size else memoryview(b"") for array in arrays]


def _needs_no_cast(given: Array, checked: Array, spec: TensorSpec) -> bool:
    return bool(given.dtype == checked.dtype or (given.dtype == BOOL and spec.dtype == FLOAT))
