"""The onnx package's node tests, turned into networks.

A case's weights, shapes, axes and the like become constants; its data stays an input. Most cases have no batch, or
work across their first axis, so `as_position` gives the whole case a batch of 1. `batch_model` takes the first axis
as it is, which many cases cannot allow.
"""

import re
import warnings
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from clpool.formats.onnx.operators import OPERATORS
from clpool.formats.onnx.storage import PACKED_BITS
from clpool.formats.onnx.walk import OLDEST_OPSET
from tests.onnx_reader.models import read

ALL_DATA = """Add And Concat Div Einsum Equal GeGLU Greater GreaterOrEqual Less LessOrEqual MatMul Max Mean Min Mod Mul
Or Pow Sub Sum SwiGLU Where Xor GatherElements GatherND Gather Attention Scan BitShift BitwiseAnd BitwiseOr
BitwiseXor Scatter ScatterElements ScatterND"""
DATA_INPUTS = dict.fromkeys(ALL_DATA.split(), range(99)) | {"RotaryEmbedding": (0, 3), "Loop": range(2, 99)}
DATA_INPUTS |= dict.fromkeys(["ConstantOfShape", "If", "Range"], ())


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: dict
    rtol: float
    atol: float

    @property
    def operator(self):
        return self.model.graph.node[-1].op_type

    @property
    def data(self):
        """The inputs that are not made constants."""
        chosen = DATA_INPUTS.get(self.operator, (0,))
        return {
            name: self.inputs[name]
            for index, name in enumerate(self.model.graph.node[-1].input)
            if index in chosen and name in self.inputs and not self._packed(name)
        }

    def _packed(self, name):
        """Weights of a few bits can only be stored."""
        code = helper.np_dtype_to_tensor_dtype(self.inputs[name].dtype)
        return self.operator == "DequantizeLinear" and code in PACKED_BITS


def _array(value):
    """Sequences and optionals become arrays of objects, which ONNX takes for strings and the reader refuses."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else np.array([""], object)


@cache
def cases():
    """Every case of a supported operator. The `_expanded` ones test a function's body, and not the operator."""
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    chosen = {}
    for case in found:
        graph = case.model.graph
        if "_expanded" not in case.name and all(node.op_type in OPERATORS and not node.domain for node in graph.node):
            inputs, outputs = (
                {info.name: _array(value) for info, value in zip(infos, values, strict=True)}
                for infos, values in zip((graph.input, graph.output), case.data_sets[0], strict=True)
            )
            name = case.name.removeprefix("test_")
            chosen[name] = Case(name, case.model, inputs, outputs, case.rtol, case.atol)
    if onnx.__version__.startswith("1.23."):  # it divides by a length that is not whole, unlike runtimes and 1.24
        for mode in "linear", "cubic":
            del chosen[f"resize_downsample_scales_{mode}_align_corners"]
    return chosen


@cache
def exclusions():
    return re.sub("#.*", "", Path(__file__).with_name("excluded_cases.txt").read_text()).split()


def excluded(name):
    return any(fnmatchcase(name, pattern) for pattern in exclusions())


def _model(case, data, shapes, before=(), after=(), rename=str):
    """`data` are the case's inputs that stay inputs, and `shapes` declares them."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    model.opset_import[0].version = max(model.opset_import[0].version, OLDEST_OPSET)
    graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in case.inputs.items() if name not in data)
    nodes = [*before, *case.model.graph.node, *after]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    for name, array in data.items():
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(rename(name), code, shapes[name]))
    for output in graph.output:
        output.name = rename(output.name)
    return model


def _travelling(array):
    """An array as a request would hold it. The reader refuses the cases that have strings."""
    if array.dtype.kind == "O":
        return np.zeros(array.shape, np.float32)
    with np.errstate(all="ignore"):
        return array if array.dtype.kind in "iub" else array.astype(np.float32)


def _constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def as_position(case):
    """The network, its inputs and its expected outputs, with the whole case as one position.

    No request may hold NaN or an infinity, but layers meet them. The network makes them by dividing by zero.
    """
    data = case.data or {"unused": np.zeros(1, np.float32)}
    rename = "{}.batch".format
    before, inputs = [], {}
    for name, given in data.items():
        array, source = _travelling(given), rename(name)
        if not (finite := np.isfinite(array)).all():
            array = np.where(finite, array, np.nan_to_num(np.sign(array)))
            before.append(_constant(f"{name}.divisor", finite.astype(np.float32)))
            before.append(helper.make_node("Div", [source, f"{name}.divisor"], [source := f"{name}.divided"]))
        before.append(_constant(f"{name}.shape", np.array(array.shape, np.int64)))
        before.append(helper.make_node("Reshape", [source, f"{name}.shape"], [name]))
        inputs[rename(name)] = array[None]
    after = [node for name in case.outputs for node in _unsqueeze(case, name, rename(name))]
    net = read(_model(case, data, {name: (1, *a.shape) for name, a in data.items()}, before, after, rename))
    return net, inputs, {rename(name): a[None] for name, a in case.outputs.items()}


def _unsqueeze(case, source, target):
    if case.model.opset_import[0].version < 13:
        return [helper.make_node("Unsqueeze", [source], [target], axes=[0])]
    return [
        _constant(f"{target}.axes", np.array([0])),
        helper.make_node("Unsqueeze", [source, f"{target}.axes"], [target]),
    ]


def batch_model(case, batch):
    """The model and its inputs, with the first axis of the data declared as `batch`. None keeps the case's size."""
    chosen = case.data or {"unused": np.zeros(1, np.float32)}
    first = next(iter(chosen.values()))
    data = {name: a for name, a in chosen.items() if a.ndim == first.ndim and a.shape[:1] == first.shape[:1]}
    shapes = {name: (batch, *a.shape[1:]) if batch else a.shape for name, a in data.items()}
    return _model(case, data, shapes), {name: _travelling(a) for name, a in data.items()}


def agrees(case, actual, expected):
    """Within the case's own tolerance, or 1e-6. A 16-bit case's values were rounded at every step; ours are not."""
    if actual.shape != expected.shape or (actual.dtype != expected.dtype and actual.dtype != np.float32):
        return False
    if expected.dtype.kind in "iub":
        return actual.dtype == expected.dtype and np.array_equal(actual, expected)
    rtol = {"float16": 2**-8, "bfloat16": 2**-5}.get(expected.dtype.name, case.rtol)
    return np.allclose(actual, expected.astype(np.float64), rtol, max(case.atol, 1e-6), equal_nan=True)
