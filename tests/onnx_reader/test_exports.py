"""Whole networks as exporters write them, and the graphs that they become."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from clpool.compiler.passes import simplify
from clpool.network.graph import TensorSpec
from clpool.network.movement import Pad, Reshape
from clpool.network.pointwise import Apply
from tests.onnx_reader.exports import EXPORTS, leela_transformer, multihead_attention
from tests.onnx_reader.light import LIGHT_MODELS, light_case
from tests.onnx_reader.models import (
    Model,
    assert_close,
    assert_matches_onnx_runtime,
    onnx_runtime,
    random_inputs,
    read,
)


@pytest.mark.parametrize("batch", ["N", 1, 2, 3])
@pytest.mark.parametrize("export", EXPORTS)
def test_any_declared_batch_gives_the_rows_of_onnx_runtime(export, batch):
    net = read(export(batch))
    inputs = random_inputs(net, 5)
    expected = onnx_runtime(export("N"), inputs).values()
    assert_close(net.reference(inputs), dict(zip(net.outputs, expected, strict=True)))


@pytest.mark.parametrize("batch", ["N", 1, 4])
@pytest.mark.parametrize("export", [leela_transformer, multihead_attention])
def test_transformers_keep_no_batch_axis_and_no_shape_arithmetic(export, batch):
    computed = [t for t in read(export(batch))._graph.tensors if not t.static]
    assert all(t.dtype.kind in "fb" for t in computed)
    assert all(t.rank <= 3 for t in computed if not isinstance(t.op, Reshape))


@pytest.mark.parametrize("name", LIGHT_MODELS)
@pytest.mark.long
def test_light_models(name):
    net, inputs, expected = light_case(name)
    assert_close(net.reference(inputs), expected)


def test_one_number_for_each_position():
    m = Model()
    y = m.MatMul(m.input(4), m.random(4))
    assert assert_matches_onnx_runtime(m.proto(y)).outputs[y].shape == ()


def test_squeeze_without_axes_keeps_the_batch():
    m = Model()
    assert_matches_onnx_runtime(m.proto(m.Squeeze(m.input(1, 4, 1))))


def test_batch_that_is_not_the_first_axis_of_an_input_or_output():
    m = Model()
    y = m.Softmax(m.input(5, 4, batch_axis=1), axis=0)
    net = m.read(y)
    (x,) = random_inputs(net, 3).values()
    expected = onnx_runtime(m.proto(y), {"input0": x.swapaxes(0, 1)})[y].swapaxes(0, 1)
    assert_close(net.reference(x), {y: expected})


@pytest.mark.parametrize(
    "baked", [lambda m, x: m.Reshape(x, [1, 6]), lambda m, x: m.Reshape(m.Squeeze(x, [0]), [1, -1])]
)
def test_symbolic_batch_with_a_size_of_one_baked_into_a_node(baked):
    m = Model()
    y = baked(m, m.input(2, 3))
    x = m.random(4, 2, 3)
    np.testing.assert_array_equal(m.read(y).reference(x)[y], x.reshape(4, 6))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_float_types_compute_in_float32(dtype):
    m = Model()
    weights = m.random(4, 3).astype(dtype)
    y = m.MatMul(m.input(4, dtype=dtype), weights)
    net, x = m.read(y), m.random(2, 4).astype(dtype)
    assert (net.inputs["input0"], net.outputs[y]) == (TensorSpec((4,), np.float32), TensorSpec((3,), np.float32))
    np.testing.assert_allclose(net.reference(x)[y], x.astype(np.float64) @ weights, atol=1e-6)


def test_weights_keep_their_names_and_can_be_swapped():
    def build(weights, variance):
        m = Model()
        x = m.Conv(m.input(2, 4, 4), m.stored(weights, "conv.weight"))
        ones = m.stored(np.ones(3, np.float32), "ones")
        x = m.BatchNormalization(x, ones, ones, ones, m.stored(variance, "norm.variance"))
        return m.proto(m.Softmax(m.Add(m.Reshape(x, [0, -1]), m.stored([0, -np.inf] * 6, "mask"))))

    weights, variance = Model().random(3, 2, 3, 3), np.array([1, 2, 3], np.float32)
    net = read(build(weights, variance))
    assert net.weights.keys() == {"conv.weight", "ones", "norm.variance"}
    swapped = net.with_weights({"conv.weight": -weights, "norm.variance": variance / 2})
    inputs = random_inputs(net, 2)
    assert_close(swapped.reference(inputs), onnx_runtime(build(-weights, variance / 2), inputs))


@pytest.mark.parametrize(("exponent", "functions"), [(1, []), (2, ["mul"]), (3, ["mul", "mul"]), (0.5, ["sqrt"])])
def test_simple_powers_need_no_pow(exponent, functions):
    m = Model()
    net = assert_matches_onnx_runtime(m.proto(m.Pow(m.Abs(m.input(4)), float(exponent))))
    assert [t.op.function for t in simplify(net._graph).tensors if isinstance(t.op, Apply)] == ["abs", *functions]


def test_max_pool_indices_count_within_the_position():
    m = Model()
    proto = m.proto(*m.MaxPool(m.input(2, 4, 4), kernel_shape=[2, 2], outputs=2, name="pool"))
    net = read(proto)
    inputs = random_inputs(net, 3)
    np.testing.assert_array_equal(net.reference(inputs)["pool.1"], onnx_runtime(proto, inputs)["pool.1"] % 32)


def test_positions_that_index_their_own_rows():
    m = Model()
    x, square = m.input(4, 3), m.input(dtype=np.int64)
    numbers = m.Range(0, m.Squeeze(m.size(x)), 1)
    flat = m.Gather(m.Reshape(x, [-1, 3]), m.Add(square, m.Mul(numbers, 4)))
    both = m.Shape(m.Max(numbers, square))
    pairs = m.Concat(*(m.Unsqueeze(m.Expand(index, both), [-1]) for index in (numbers, square)), axis=-1)
    strided = m.Gather(m.Reshape(x, [-1]), m.Add(m.Unsqueeze(m.Mul(numbers, 12), [1]), [0, 5, 11]))
    assert_matches_onnx_runtime(m.proto(flat, m.GatherND(x, pairs), strided), rows=5)


def test_local_functions_with_attributes_and_defaults():
    leaky = helper.make_node("LeakyRelu", ["x"], ["y"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    twice = [
        helper.make_node("Leak", ["x"], ["t"], domain="local"),
        helper.make_node("Leak", ["t"], ["y"], domain="local", slope=3.0),
    ]
    m = Model()
    opsets, default = m.proto().opset_import, [helper.make_attribute("slope", 0.5)]
    m.functions.append(helper.make_function("local", "Leak", ["x"], ["y"], [leaky], opsets, attribute_protos=default))
    m.functions.append(helper.make_function("local", "Twice", ["x"], ["y"], twice, opsets))
    y = m.Twice(m.Twice(m.input(2), domain="local"), domain="local")
    np.testing.assert_allclose(m.read(y).reference([-1, 1])[y], [-2.25, 1])


@pytest.mark.parametrize("width", [1, 2])
def test_branch_on_a_shape(width):
    def branch(op_type):
        result = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op_type, ["input0"], [op_type])], op_type, [], [result])

    m = Model()
    narrow = m.Equal(m.size(m.input(width), 1), [1])
    assert_matches_onnx_runtime(m.proto(m.If(narrow, then_branch=branch("Neg"), else_branch=branch("Exp"))))


def test_padding_of_bools_has_a_number_for_its_fill():
    m = Model()
    y = m.Pad(m.input(2, dtype=bool), [0, 1, 0, 0], True)
    net = m.read(y)
    assert net.reference([False, False])[y].tolist() == [True, False, False]
    assert [type(t.op.fill) for t in net._graph.tensors if isinstance(t.op, Pad)] == [int]


def test_attributes_of_the_oldest_opset():
    m = Model(9)
    x = m.Pad(m.Slice(m.input(4, 5), starts=[1], ends=[9], axes=[2]), pads=[0, 1, 0, 0, 0, 2], value=2.0)
    first, second = m.Split(m.Clip(m.Dropout(x), max=1.5), axis=1, split=[2, 3], outputs=2)
    assert_matches_onnx_runtime(m.proto(m.Softmax(first), m.ReduceSum(m.Unsqueeze(second, axes=[1]), axes=[3])))
