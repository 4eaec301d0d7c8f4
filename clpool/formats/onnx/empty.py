"""Nodes that have an operand or a result with no elements, such as the continuous actions of an agent that has none.

The onnx package works out the shapes of their results. Those that still have elements are a sum, a maximum or the
like over nothing, and so are constants.
"""

import math

import numpy as np
from onnx import TensorProto, checker, helper, numpy_helper, shape_inference

from clpool.errors import NetworkError
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result
from clpool.formats.onnx.operators.shapes import expand
from clpool.formats.onnx.storage import graph_type
from clpool.formats.onnx.values import BATCH_SIZES, MAX_RANK, Empty, Extent, Value
from clpool.network.graph import FLOAT, DType, constant

_OVER_NOTHING = {
    **dict.fromkeys(["Einsum", "Gemm", "MatMul", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"], 0.0),
    **dict.fromkeys(["ReduceLogSum", "ReduceLogSumExp", "ReduceMax"], -math.inf),
    "ReduceMin": math.inf,
    "ReduceProd": 1.0,
}


def translate_empty(node: Node) -> list[Result]:
    results: list[Result] = []
    for (first, dtype), (second, _) in zip(_infer(node, 0), _infer(node, 1), strict=True):
        extents = [Extent(one, one != two) for one, two in zip(first, second, strict=True)]
        results.append(Empty(tuple(extents), dtype) if 0 in first else _over_nothing(node, extents, dtype))
    return results


def _infer(node: Node, size: int) -> list[tuple[list[int], DType]]:
    """The shape and type of each result, in a batch of BATCH_SIZES[size]."""
    names = [f"x{index}" if node.has(index) else "" for index in range(len(node.inputs))]
    outputs = [f"y{index}" for index in range(len(node.outputs))]
    types, data = {}, {}
    for index, name in enumerate(names):
        if name:
            x = node.maybe_empty(index)
            shape = [extent.units * int(BATCH_SIZES[size]) ** extent.scaled for extent in x.extents]
            types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)
            if (known := _short_list(node, x, size)) is not None:
                data[name] = known
    proto = helper.make_node(node.type, names, outputs)
    proto.attribute.extend(node.given.values())
    try:
        inferred = shape_inference.infer_node_outputs(node.schema, proto, types, data)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError) as error:
        raise NetworkError(f"its operands do not fit each other: {error}") from None
    found = [inferred[name].tensor_type for name in outputs if name in inferred]
    dims = [dim for tensor in found for dim in tensor.shape.dim]
    shaped = len(found) == len(outputs) and all(tensor.HasField("shape") for tensor in found)
    if not shaped or not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
        raise NetworkError("an operand has no elements, and the shape of the result is not known at load")
    return [([dim.dim_value for dim in tensor.shape.dim], graph_type(tensor.elem_type)) for tensor in found]


def _short_list(node: Node, x: Result, size: int) -> TensorProto | None:
    """The elements of an operand that may be a shape or a list of axes."""
    if isinstance(x, Empty):
        return numpy_helper.from_array(np.empty(0, x.dtype)) if x.shape == (0,) else None
    if x.by_size is not None:
        return numpy_helper.from_array(np.asarray(x.by_size[size]))
    short = x.tensor.static and x.batch is None and x.tensor.size <= 2 * MAX_RANK
    sets_shape = x.dtype != FLOAT or node.type in ("OneHot", "Resize", "Upsample")
    return numpy_helper.from_array(node.fixed(x.tensor)) if short and sets_shape else None


def _over_nothing(node: Node, extents: list[Extent], dtype: DType) -> Value:
    if node.type not in _OVER_NOTHING:
        raise NetworkError("an operand has no elements")
    fill = _OVER_NOTHING[node.type]
    if math.isinf(fill) and dtype != FLOAT:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fill = high if fill > 0 else low
    y = expand(Value(constant(np.array(fill, dtype))), extents)
    if node.type == "Gemm" and node.has(2):
        return apply("add", y, apply("mul", node.real(2), node.attribute("beta")))
    return y
