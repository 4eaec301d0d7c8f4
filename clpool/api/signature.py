"""A network's tensors, and the check of a request against them. A client has this much of a served network."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from clpool.errors import RequestError
from clpool.network.arrays import TRAVEL_TYPES, Inputs, all_finite, check_inputs
from clpool.network.graph import BOOL, FLOAT, Array, DType, TensorSpec

_MAX_REMEMBERED = 4096

Form = tuple[int, bool, bytes]
"""Of a request's inputs: the rows, whether there was no batch axis, and each input's byte in the slot header."""


class Signature:
    def __init__(self, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]) -> None:
        self.outputs = [(name, spec.shape, spec.dtype) for name, spec in outputs.items()]
        self.output_bytes = [spec.size * spec.dtype.itemsize for spec in outputs.values()]
        self.all_outputs = bytes([1] * len(outputs))
        self.result_bytes = sum(self.output_bytes)
        self.widest_row = self.result_bytes + sum(spec.size * spec.dtype.itemsize for spec in inputs.values())
        self._inputs = inputs
        self._output_names = list(outputs)
        self._specs = list(inputs.values())
        self._forms: dict[Any, Form] = {}

    def check(self, inputs: Inputs) -> tuple[list[Array], Form]:
        """C-contiguous arrays in their travel types, perhaps the caller's own and without their batch axis.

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
        if form := self._forms.get(key):
            for array in given:
                if not (array.flags.c_contiguous and all_finite(array)):
                    break
            else:
                return given, form

        arrays, rows, single = check_inputs(self._inputs, inputs)
        codes = (
            TRAVEL_TYPES.index(a.dtype) if s.dtype == FLOAT else 0 for a, s in zip(arrays, self._specs, strict=True)
        )
        form = rows, single, bytes(codes)
        if key and len(self._forms) < _MAX_REMEMBERED and all(map(_travels_as_it_is, given, arrays, self._specs)):
            self._forms[key] = form
        return [np.ascontiguousarray(array) for array in arrays], form

    def wanted(self, outputs: str | Iterable[str]) -> bytes:
        """Each output's byte in the slot header."""
        known = self._output_names
        names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
        if not names or not all(isinstance(name, str) and name in known for name in names):
            raise RequestError(f"expected some of the outputs {known}, got {names}")
        return bytes(name in names for name in known)

    def view(self, index: int, data: memoryview, code: int) -> Array:
        """The bytes of input `index` as an array with a batch axis."""
        spec = self._specs[index]
        dtype: DType = TRAVEL_TYPES[code] if spec.dtype == FLOAT else spec.dtype
        return np.frombuffer(data, dtype).reshape(-1, *spec.shape)


def _travels_as_it_is(given: Array, checked: Array, spec: TensorSpec) -> bool:
    return bool(given.dtype == checked.dtype or (given.dtype == BOOL and spec.dtype == FLOAT))
