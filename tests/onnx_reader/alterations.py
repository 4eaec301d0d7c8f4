"""Random changes to an ONNX model that leave it well-formed protobuf."""

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from clpool.formats.onnx.operators import OPERATORS

NUMBERS = [*range(-3, 7)] * 2 + [
    17,
    64,
    1024,
    2**16,
    2**20,
    2**27,
    2**31 - 1,
    2**31,
    -(2**31),
    2**40,
    2**63 - 1,
    -(2**63),
]
TYPES = sorted(OPERATORS)


def alter_list(rng, values, choices):
    at = rng.randrange(len(values) + 1)
    values[at : at + (rng.random() < 0.8)] = [rng.choice(choices)] * (rng.random() < 0.85)


def alter_attribute(rng, attribute):
    if attribute.type == AttributeProto.INTS:
        alter_list(rng, attribute.ints, NUMBERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = rng.choice([0, -1, 1e38, np.inf, -np.inf, np.nan])
    elif attribute.type == AttributeProto.STRING:
        letters = list(attribute.s)
        alter_list(rng, letters, b"abij.,->\xff")
        attribute.s = bytes(letters)
    elif attribute.type == AttributeProto.TENSOR:
        alter_tensor(rng, attribute.t)
    else:
        attribute.i = rng.choice(NUMBERS)


def alter_tensor(rng, tensor):
    if tensor.external_data and rng.random() < 0.7:
        rng.choice(tensor.external_data).value = str(rng.choice(NUMBERS))
    elif rng.random() < 0.1:
        tensor.data_type = rng.randrange(30)
    elif rng.random() < 0.1:
        alter_list(rng, tensor.dims, NUMBERS)
    elif tensor.data_type == onnx.TensorProto.INT64 and len(tensor.dims) < 2 and rng.random() < 0.8:
        values = np.frombuffer(tensor.raw_data[: len(tensor.raw_data) // 8 * 8], np.int64).tolist()
        alter_list(rng, values, NUMBERS)
        tensor.CopyFrom(numpy_helper.from_array(np.array(values, np.int64), tensor.name))
    else:
        shape = [n if 0 <= n < 100 else 1 for n in tensor.dims[:4]]
        alter_list(rng, shape, range(4))
        dtype = rng.choice([np.float32] * 4 + [np.int64, np.uint8, np.int8, np.uint64, bool])
        value = rng.choice([0, 1, 2, np.inf if dtype is np.float32 else 100])
        tensor.CopyFrom(numpy_helper.from_array(np.full(shape, value, dtype), tensor.name))


def alter_structure(rng, original):
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    if (
        bodies := [a.g for node in graph.node for a in node.attribute if a.g.node and a.g.input]
    ) and rng.random() < 0.5:
        graph = rng.choice(bodies)
    names = ["", *(x.name for x in (*graph.input, *graph.initializer)), *(y for n in graph.node for y in n.output)]
    for _ in range(rng.randint(1, 3)):
        node, declared = rng.choice(graph.node), rng.choice(graph.input).type.tensor_type
        match rng.randrange(14):
            case 0:
                node.op_type = rng.choice(TYPES)
                del node.attribute[:]
            case 1 | 2:
                alter_list(rng, node.input, names)
            case 3:
                alter_list(rng, node.output, names)
            case 4:
                declared.elem_type = rng.randrange(18)
            case 5 if declared.shape.dim:
                rng.choice(declared.shape.dim).dim_value = rng.choice(NUMBERS)
            case 6 if rng.random() < 0.7:
                del declared.shape.dim[-1:]
            case 6:
                declared.shape.dim.add(dim_value=rng.randint(1, 3))
            case 7:
                model.opset_import[0].version = rng.randint(7, 29)
            case 8 | 9 | 10 if node.attribute:
                alter_attribute(rng, rng.choice(node.attribute))
            case _ if graph.initializer:
                alter_tensor(rng, rng.choice(graph.initializer))
    return model.SerializeToString()
