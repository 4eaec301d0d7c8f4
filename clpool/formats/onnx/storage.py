"""Turns the tensors stored in a model, or in files beside it, into constants."""

import math
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from clpool.errors import NetworkError
from clpool.formats.onnx.values import Empty, Extent, Packed, Value, check_rank
from clpool.network.conditions import Double
from clpool.network.graph import (
    FLOAT,
    INT64,
    MAX_WEIGHTS,
    Array,
    DType,
    Shape,
    Tensor,
    check_shape,
    constant,
    static_value,
)

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_SIGNED = (TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64)
_UNSIGNED = (TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64)
PACKED_BITS = {
    code: int(found[1])
    for name, code in TensorProto.DataType.items()
    if (found := re.fullmatch(r"(?:U?INT|FLOAT)([24]|8(?=E))(?:E\w+)?", name))
}
"""The widths of the types that only quantisation uses."""


def graph_type(code: int) -> DType:
    """The type that a graph holds elements of this ONNX type in."""
    if code in _FLOATS:
        return FLOAT
    if code in (*_SIGNED, *_UNSIGNED, TensorProto.BOOL):
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    raise NetworkError(f"elements of type {type_name(code)} are not supported")


def type_name(code: int) -> str:
    return str(TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code)


class Storage:
    """Reads the stored tensors of one model. External data may lie in `folders` or below them."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = [Path(os.path.realpath(folder)) for folder in folders]
        self.elements = 0
        """In all the tensors read so far."""
        self.has_doubles = False
        self._weights: dict[str, Tensor] = {}

    def doubles(self, x: Value, *bits: Tensor) -> Value:
        """The same numbers, in a model that goes on with them in float64."""
        self.has_doubles = True
        return Value(Double()(x.tensor, *bits), x.batch)

    def read(self, proto: TensorProto, name: str = "") -> Value | Empty | Packed:
        """With a name, finite floats become a weight. Masks hold infinities, and stay plain constants."""
        if (code := proto.data_type) not in PACKED_BITS:
            return self._read(proto, graph_type(code), name)
        wide = self._read(proto, FLOAT if "FLOAT" in type_name(code) else np.dtype(np.int8), "")
        return Packed(wide, code) if isinstance(wide, Value) else wide

    def _read(self, proto: TensorProto, dtype: DType, name: str) -> Value | Empty:
        shape = tuple(proto.dims)
        if 0 in shape and min(shape) == 0:
            return Empty(tuple(map(Extent, shape)), dtype)
        check_rank(len(shape))
        check_shape(shape)
        self.elements += math.prod(shape)
        if self.elements > MAX_WEIGHTS:  # external tensors may overlap, so no file's size bounds them
            raise NetworkError(f"the model's weights are past the limit of {MAX_WEIGHTS:,} elements")
        external = proto.data_location == TensorProto.EXTERNAL
        stored = self._external(proto, shape) if external else _embedded(proto)
        with np.errstate(all="ignore"):
            value = self._constant(stored.astype(dtype, copy=False), name)
        if proto.data_type != TensorProto.DOUBLE:
            return value
        self.elements += stored.size
        return self.doubles(value, constant(stored.view(INT64)))

    def _constant(self, array: Array, name: str) -> Value:
        if array.dtype != FLOAT:
            return Value(constant(array != 0 if array.dtype.kind == "b" else array))
        low, high = array.min(), array.max()
        if np.isnan(low):
            raise NetworkError("it holds NaN values")
        if np.isinf(low) or np.isinf(high) or not name:
            return Value(constant(array))
        if (known := self._weights.get(name)) is None:
            self._weights[name] = constant(array, name)
            return Value(self._weights[name])
        # A Constant node in a loop or a function is read each time that it runs, and is still one weight.
        return Value(known if np.array_equal(static_value(known), array) else constant(array))

    def _external(self, proto: TensorProto, shape: Shape) -> Array:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location")
        path = self._locate(location)
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(proto.data_type))
        needed = -(-math.prod(shape) * PACKED_BITS.get(proto.data_type, 8 * dtype.itemsize) // 8)
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        except ValueError:
            raise NetworkError(f"the offset or length of its external data is not a number: {entries}") from None
        if offset < 0 or length != needed:
            raise NetworkError(f"it needs {needed:,} bytes of external data, but states {length:,} at {offset:,}")
        try:
            if not stat.S_ISREG((status := path.stat()).st_mode):
                raise NetworkError(f"the external data {location!r} is not a regular file")
            if (size := status.st_size) < offset + needed:
                raise NetworkError(
                    f"the external data file {location!r} is truncated: {size:,} bytes, of at least {offset + needed:,}"
                )
            data = np.fromfile(path, np.uint8, needed, offset=offset)
        except FileNotFoundError:
            raise NetworkError(f"the external data file {location!r} is missing; it belongs beside the model") from None
        except OSError as error:
            raise NetworkError(f"cannot read the external data file {location!r}: {error.strerror}") from None
        if proto.data_type in PACKED_BITS:
            return _embedded(TensorProto(data_type=proto.data_type, dims=shape, raw_data=data.tobytes()))
        return data.view(dtype).reshape(shape)

    def _locate(self, location: object) -> Path:
        if not isinstance(location, str) or not location or "\0" in location:
            raise NetworkError(f"its external data has no usable file name: {location!r}")
        if not self._folders:
            raise NetworkError(
                f"it needs the external data file {location!r}, and this model has no folder;"
                " to send a model to a server, save it as one file or send what clpool.load returns"
            )
        paths = [Path(os.path.realpath(folder / location)) for folder in self._folders]
        path = next(filter(os.path.exists, paths), paths[0])
        if not any(map(path.is_relative_to, self._folders)):
            raise NetworkError(f"the external data file {location!r} lies outside the model's folder")
        return path


def _embedded(proto: TensorProto) -> Array:
    try:
        return numpy_helper.to_array(proto)
    except ValueError as error:
        raise NetworkError(f"its data does not fit its shape {list(proto.dims)}: {error}") from None
