"""Tensors as a network holds them. Importing this does not import PyTorch."""

import sys
import zlib
from typing import Any

import numpy as np

from clpool.errors import NetworkError
from clpool.network.graph import FLOAT, Array

CHECKSUM = "an array with the checksum"


def to_array(values: Any, name: str = "") -> Array:
    """A copy of a tensor or an array: floats as float32, and complex numbers as pairs of them, as ONNX has it."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(values, torch.Tensor):
            tensor = values.detach().to_dense()
            tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            return np.asarray(tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy())
        array = np.asarray(values)
        with np.errstate(over="ignore"):
            return array.astype(array.dtype if array.dtype.kind in "iub" else FLOAT, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise NetworkError(f"weight {name!r}: expected an array of numbers ({error})") from None


def checksum(values: Any) -> str:
    array = values if isinstance(values, np.ndarray) else to_array(values)
    return f"{CHECKSUM} {zlib.crc32(array.tobytes()):08x}"
