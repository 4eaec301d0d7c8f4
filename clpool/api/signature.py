"""A network's tensors, and the check of a request against them. A client has this much of a served network."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clpool.errors import RequestError
from clpool.ipc.regions import Region, Regions
from clpool.network.arrays import WIRE_DTYPES, Inputs, check_inputs, has_nan
from clpool.network.graph import BOOL, FLOAT, Array, TensorSpec

_MAX_REMEMBERED = 4096


@dataclass(eq=False, slots=True)
class Form:
    """What follows from the shapes and types of a request's inputs."""

    rows: int
    single: bool
    """Whether they have no batch axis."""
    codes: bytes
    """The inputs' part of a header."""
    floats: bool = False
    """Whether any could hold a NaN."""


class Signature(Regions):
    def __init__(self, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]) -> None:
        super().__init__(inputs, outputs)
        self.result_bytes = sum(spec.size * spec.dtype.itemsize for spec in outputs.values())
        self.widest_row = self.result_bytes + sum(spec.size * spec.dtype.itemsize for spec in inputs.values())
        self.records: dict[Hashable, Any] = {}
        """Those that callers in this process have used, by their form and options."""
        self._forms: dict[Hashable, Form] = {}
        self._distinct_forms: dict[Hashable, Form] = {}

    def remember(self, key: Hashable, record: object) -> None:
        if len(self.records) >= _MAX_REMEMBERED:
            self.records.clear()
        self.records[key] = record

    def check(self, inputs: Inputs) -> tuple[list[memoryview], Form]:
        """The bytes of each input in its wire dtype, perhaps in the caller's own memory.

        Shapes and types that have passed before are only looked up: this is much of what a small request costs.
        """
        key: Any = None
        given: list[Any] = []
        if type(inputs) is np.ndarray:
            given, key = [inputs], (inputs.shape, inputs.dtype)
        elif isinstance(inputs, Mapping) and len(inputs) == len(self.inputs):
            given = [inputs.get(name) for name in self.inputs]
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

        arrays, rows, single = check_inputs(self.inputs, inputs)
        specs = self.inputs.values()
        pairs = zip(arrays, specs, strict=True)
        codes = bytes(WIRE_DTYPES.index(array.dtype) if spec.dtype == FLOAT else 0 for array, spec in pairs)
        form = Form(rows, single, codes, any(x.dtype.kind == "f" for x in arrays))
        if len(self._distinct_forms) < _MAX_REMEMBERED:
            form = self._distinct_forms.setdefault((rows, single, codes), form)
            if key and all(x.size for x in arrays) and all(map(_needs_no_cast, given, arrays, specs)):
                self._forms[key] = form
        return as_bytes(arrays), form

    def check_values(self, arrays: Sequence[Array]) -> None:
        """For inputs that came from a client, and so have the right sizes and types."""
        if any(map(has_nan, arrays)):
            check_inputs(self.inputs, dict(zip(self.inputs, arrays, strict=True)))

    def region_for(self, form: Form, outputs: str | Iterable[str] | None) -> tuple[Region, list[str]]:
        """A request's region, and the names of its outputs in the order asked for."""
        known = list(self.outputs)
        if outputs is None:
            return self.region(form.codes + self.all_outputs, form.rows), known
        names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
        if not names or not all(isinstance(name, str) and name in known for name in names):
            raise RequestError(f"expected some of the outputs {known}, got {names}")
        return self.region(form.codes + bytes(name in names for name in known), form.rows), list(dict.fromkeys(names))


def as_bytes(arrays: Iterable[Array]) -> list[memoryview]:
    return [np.ascontiguousarray(array).data.cast("B") if array.size else memoryview(b"") for array in arrays]


def _needs_no_cast(given: Array, checked: Array, spec: TensorSpec) -> bool:
    return bool(given.dtype == checked.dtype or (given.dtype == BOOL and spec.dtype == FLOAT))
