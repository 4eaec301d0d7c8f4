"""Whatever is done to a file, the reader gives a network that runs or a NetworkError, and soon.

Set CLPOOL_TEST_FULL=1 for fifty times as many alterations.
"""

import contextlib
import os
import random
import time

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, numpy_helper

from clpool.errors import NetworkError
from clpool.formats.onnx import read_onnx
from clpool.formats.onnx.operators import OPERATORS
from clpool.formats.onnx.values import work
from tests.onnx_reader.exports import EXPORTS
from tests.onnx_reader.models import random_inputs
from tests.onnx_reader.node_cases import batch_model, cases, excluded
from tests.shared import network_path

EFFORT = 50 if os.environ.get("CLPOOL_TEST_FULL") else 1
NUMBERS = [*range(-3, 7)] * 2 + [17, 64, 2**16, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
TYPES = sorted(OPERATORS)


def survives(data, folder=None):
    """Whether the model still loads."""
    started = time.process_time()
    net = None
    with contextlib.suppress(NetworkError):
        net = read_onnx(data, folder and [folder], "altered")
    assert time.process_time() - started < 3
    if net and sum(work(t) for t in net._graph.outputs.values()) + sum(x.size for x in net.inputs.values()) < 3e6:
        results = net.reference(random_inputs(net, 2))
        assert all(results[name].shape == (2, *spec.shape) for name, spec in net.outputs.items())
    return net is not None


def alter_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Nodes come first in a file and declarations last; the weights between them have no structure to break.
        at = rng.randrange(-min(len(data), 400), min(len(data), 4000))
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.randint(1, 8)]
            case 1:
                data[at] = rng.randrange(256)
            case _:
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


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
    if rng.random() < 0.1:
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
                model.opset_import[0].version = rng.randint(9, 29)
            case 8 | 9 | 10 if node.attribute:
                alter_attribute(rng, rng.choice(node.attribute))
            case _ if graph.initializer:
                alter_tensor(rng, rng.choice(graph.initializer))
    return model.SerializeToString()


@pytest.mark.parametrize("name", ["connect4-resnet.onnx", "go9-se-batch1.onnx", "gomoku-classic.onnx"])
def test_real_files_cut_and_with_altered_bytes(name):
    path, rng = network_path(name), random.Random(1)
    data = path.read_bytes()
    assert not any(survives(data[: rng.randrange(len(data) // 2)], path.parent) for _ in range(20))
    assert {survives(alter_bytes(rng, data), path.parent) for _ in range(100 * EFFORT)} == {False, True}


@pytest.mark.parametrize("export", EXPORTS)
def test_altered_networks(export):
    rng, model = random.Random(2), export("N")
    altered = (alter_bytes(rng, model.SerializeToString()) for _ in range(100 * EFFORT))
    assert {*map(survives, altered)} == {False, True}
    for batch in ("N", 1, 2):
        model = export(batch)
        assert {survives(alter_structure(rng, model)) for _ in range(60 * EFFORT)} == {False, True}


def test_altered_single_nodes():
    rng, by_operator = random.Random(3), {}
    for case in cases().values():
        if not excluded(case.name) and sum(a.size for a in case.inputs.values()) < 5000:
            by_operator.setdefault(case.operator, []).append(case)
    outcomes = []
    for group in by_operator.values():
        for _ in range((25 + len(group)) * EFFORT):
            model, _ = batch_model(rng.choice(group), rng.choice(["N", 1, None]))
            outcomes.append(survives(alter_structure(rng, model)))
    assert 0.1 < np.mean(outcomes) < 0.9
