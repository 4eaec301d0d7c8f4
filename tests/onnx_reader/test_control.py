"""Loops, scans and sequences, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from clpool.errors import NetworkError
from tests.onnx_reader.models import Model, assert_matches_onnx_runtime

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def subgraph(inputs, outputs, *nodes):
    """Each node is (type, inputs, output), with names apart by spaces."""
    made = [helper.make_node(kind, names.split(), [result]) for kind, names, result in nodes]
    infos = [
        [helper.make_tensor_value_info(name, kind, [] if kind != FLOAT else None) for name, kind in side.items()]
        for side in (inputs, outputs)
    ]
    return helper.make_graph(made, "body", *infos)


def recurrence(*condition):
    inputs, outputs = {"i": INT64, "go": BOOL, "h": FLOAT}, {"more": BOOL, "next": FLOAT, "seen": FLOAT}
    steps = [("MatMul", "h w", "product"), ("Tanh", "product", "next"), ("Neg", "next", "seen")]
    return subgraph(inputs, outputs, *steps, *condition)


@pytest.mark.parametrize(("trips", "condition"), [(3, ("Identity", "go", "more")), ("", ("Less", "i two", "more"))])
def test_loop_with_a_trip_count_or_a_condition_on_its_counter(trips, condition):
    m = Model()
    m.stored(m.random(4, 4), "w"), m.stored(2, "two")
    last, every = m.Loop(trips, True, m.input(4), body=recurrence(condition), outputs=2)
    net = assert_matches_onnx_runtime(m.proto(last, every := m.Transpose(every, perm=[1, 0, 2])))
    assert (net.outputs[every].shape, list(net.weights)) == ((3, 4), ["w"])


@pytest.mark.parametrize(
    ("trips", "condition", "message"),
    [
        (3, [("ReduceMax", "next", "top"), ("IsNaN", "top", "more")], r"(?s)must be a constant.*torch\.while_loop"),
        ("", [("Identity", "go", "more")], "past the limit of 1,024"),
    ],
)
def test_loop_without_a_fixed_end(trips, condition, message):
    m = Model(batch=1)
    m.stored(m.random(4, 4), "w")
    with pytest.raises(NetworkError, match=message):
        m.read(*m.Loop(trips, True, m.input(4), body=recurrence(*condition), outputs=2))


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (8, {"directions": [1]}),
        (17, {"scan_input_axes": [1], "scan_output_axes": [1]}),
        (17, {"scan_input_axes": [-2], "scan_output_axes": [2], "scan_input_directions": [1]}),
        (17, {"scan_input_axes": [1], "scan_output_axes": [1], "scan_output_directions": [1]}),
    ],
)
def test_scan(opset, attributes):
    steps = [("Sub", "row total", "next"), ("Tanh", "next", "seen")]
    body = subgraph({"total": FLOAT, "row": FLOAT}, {"next": FLOAT, "seen": FLOAT}, *steps)
    m = Model(opset)
    inputs = [*[""] * (opset == 8), m.input(4), m.input(5, 4)]
    assert_matches_onnx_runtime(m.proto(*m.Scan(*inputs, body=body, num_scan_inputs=1, outputs=2, **attributes)))


@pytest.mark.parametrize("new_axis", [0, 1])
def test_sequences_that_grow_and_are_mapped(new_axis):
    m = Model()
    x = m.input(2, 3)
    parts = m.SequenceInsert(m.SequenceInsert(m.SequenceConstruct(x, m.Neg(x)), m.Exp(x), -1), m.Abs(x))
    body = subgraph({"part": FLOAT, "other": FLOAT}, {"sum": FLOAT}, ("Add", "part other", "sum"))
    joined = m.ConcatFromSequence(m.SequenceMap(parts, x, body=body), axis=1, new_axis=new_axis)
    alone = m.SequenceAt(m.SequenceInsert(m.SequenceEmpty(), x), 0)
    assert_matches_onnx_runtime(m.proto(joined, m.Mul(alone, m.Cast(m.SequenceLength(parts), to=FLOAT))))


@pytest.mark.parametrize(("sizes", "options"), [([2], {}), ([[1, 3, 1]], {}), ([], {}), ([], {"keepdims": 0})])
def test_chunks_of_an_unoptimised_pytorch_export(sizes, options):
    m = Model()
    parts = m.SplitToSequence(m.input(5, 3), *sizes, axis=1, **options)
    assert_matches_onnx_runtime(m.proto(m.SequenceAt(parts, 1), m.SequenceAt(parts, -1)))


def test_nodes_in_any_order():
    m = Model()
    m.stored(m.random(4, 4), "w")
    y = m.Relu(m.Loop(2, True, m.Neg(m.input(4)), body=recurrence(("Identity", "go", "more")), outputs=2)[0])
    x = m.random(3, 4)
    expected = m.read(y).reference(x)[y]
    m.nodes.reverse()
    np.testing.assert_array_equal(m.read(y).reference(x)[y], expected)


def test_cycle():
    m = Model()
    m.Add(m.input(2), "second", name="first")
    with pytest.raises(NetworkError, match="depends on its own result"):
        m.read(m.Neg("first", name="second"))
