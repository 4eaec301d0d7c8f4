"""Calls the ONNX Runtime library through ctypes, by the names of its slots."""

import ctypes
import re
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
from onnx import helper

from clpool.onnxruntime.build import SOURCES

SLOTS = re.findall(r"\b([A-Z]+)\((\w+)\)", (SOURCES / "slots.h").read_text("utf-8"))
"""(what the library does, name), in their order."""
INDICES = {name: index for index, (_, name) in enumerate(SLOTS)}


class Refused(Exception):
    pass


class Api:
    def __init__(self, path, version=24):
        get_base = ctypes.CDLL(str(path)).OrtGetApiBase
        get_base.restype = ctypes.POINTER(ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), ctypes.c_uint32))
        self._table = get_base()[0](version)

    def call(self, name, *arguments, returns=c_void_p):
        function = ctypes.CFUNCTYPE(returns)(self._table[INDICES.get(name, name)])
        return function(*(c_int64(x) if isinstance(x, int) else x for x in arguments))

    def check(self, name, *arguments):
        if status := self.call(name, *arguments):
            message = self.call("GetErrorMessage", status, returns=c_char_p).decode()
            self.call("ReleaseStatus", status)
            raise Refused(message)

    def get(self, name, *arguments, kind=c_void_p):
        """For a call whose last argument is its result."""
        result = kind()
        self.check(name, *arguments, byref(result))
        return result.value

    def tensor(self, array):
        code, shape = helper.np_dtype_to_tensor_dtype(array.dtype), (c_int64 * array.ndim)(*array.shape)
        data = array.ctypes.data, array.nbytes
        return self.get("CreateTensorWithDataAsOrtValue", None, *data, shape, array.ndim, code)

    def shape(self, info):
        extents = (c_int64 * self.get("GetDimensionsCount", info, kind=c_size_t))()
        self.check("GetDimensions", info, extents, len(extents))
        return list(extents)

    def array(self, value):
        info = self.get("GetTensorTypeAndShape", value)
        dtype = helper.tensor_dtype_to_np_dtype(self.get("GetTensorElementType", info, kind=c_int))
        data = ctypes.string_at(
            self.get("GetTensorData", value), self.get("GetTensorSizeInBytes", value, kind=c_size_t)
        )
        return np.frombuffer(data, dtype).reshape(self.shape(info))


class Session:
    def __init__(self, api, model, **sizes):
        """`model` is a ModelProto, bytes or a path. `sizes` override free dimensions."""
        self.api, options = api, api.get("CreateSessionOptions")
        for name, size in sizes.items():
            api.check("AddFreeDimensionOverrideByName", options, name.encode(), size)
        model = model.SerializeToString() if hasattr(model, "graph") else model
        if isinstance(model, bytes):
            self.handle = api.get("CreateSessionFromArray", None, model, len(model), options)
        else:
            self.handle = api.get("CreateSession", None, bytes(model), options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.api.call("ReleaseSession", self.handle)

    def shape(self, side, index):
        info = self.api.get(f"SessionGet{side}TypeInfo", self.handle, index)
        return self.api.shape(self.api.get("CastTypeInfoToTensorInfo", info))

    def run(self, names, inputs, options=None):
        def texts(words):
            return (c_char_p * len(words))(*(word.encode() for word in words))

        values = (c_void_p * len(inputs))(*map(self.api.tensor, inputs.values()))
        results = (c_void_p * len(names))()
        self.api.check(
            "Run", self.handle, options, texts(inputs), values, len(inputs), texts(names), len(names), results
        )
        return list(map(self.api.array, results))
