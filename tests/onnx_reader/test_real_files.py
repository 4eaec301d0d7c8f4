"""The real ONNX files against their golden outputs."""

import pytest

from clpool.formats.onnx import read_onnx
from clpool.network.accuracy import TOLERANCE, worst_error
from clpool.network.pointwise import Apply
from clpool.network.windows import Conv
from tests.shared import golden, network_path

FILES = ["maia-1500.onnx", "connect4-resnet.onnx", "go9-se-batch1.onnx", "gomoku-classic.onnx"]


def read(name):
    path = network_path(name)
    return read_onnx(path.read_bytes(), [path.parent], name)


@pytest.mark.parametrize("name", FILES)
def test_matches_its_golden(name):
    net = read(name)
    inputs, expected = golden(name, net)
    actual = net.reference(inputs)
    assert {key: a.shape for key, a in actual.items()} == {key: a.shape for key, a in expected.items()}
    assert worst_error(actual, expected, "fp32")[0] < TOLERANCE["fp32"]


@pytest.mark.parametrize("name", FILES)
def test_graph_has_no_batch_axis_and_no_shape_arithmetic(name):
    graph = read(name)._graph
    computed = [t for t in graph.tensors if not t.static]
    assert all(t.rank <= 3 and t.dtype.kind == "f" for t in computed)
    readers = graph.readers()
    convolutions = [t for t in computed if isinstance(t.op, Conv)]
    assert convolutions
    assert all(isinstance(reader.op, Apply) for t in convolutions for reader in readers[t])
