"""What exporters and engines spell out reaches the same kernels as the operator itself."""

import numpy as np
import pytest

from clpool.compiler.compile import Compiler
from clpool.compiler.passes import simplify
from clpool.network import layers
from clpool.network.accuracy import error
from clpool.network.movement import Gather, Reshape, Slice, Transpose
from clpool.network.network import Network
from clpool.network.pointwise import Apply
from clpool.network.reductions import Attention, Normalize
from tests.compiler.test_plans import HOPPER
from tests.kernels.cases import Sheet
from tests.onnx_reader.models import Model, assert_close, onnx_runtime, random_inputs, read
from tests.runtimes import Target, run_on


def mean(m, x):
    return m.ReduceMean(x, axes=[-1])


def rms_norm(m, x):
    return m.Div(x, m.Sqrt(m.Add(mean(m, m.Pow(x, 2.0)), 0.25)))


def layer_norm(m, x):
    x = m.Sub(x, mean(m, x))
    return m.Mul(x, m.Reciprocal(m.Sqrt(m.Add(mean(m, m.Mul(x, x)), 0.25))))


def mish_from_exp(m, x, two=2.0):
    e = m.Exp(x)
    return m.Div(x, m.Add(m.Div(2.0, m.Mul(e, m.Add(e, two))), 1.0))


RECOGNISED = [
    (rms_norm, Normalize((1,), 0.25, False)),
    (layer_norm, Normalize((1,), 0.25, True)),
    (mish_from_exp, Apply("mish")),
    (lambda m, x: m.Mul(x, m.Tanh(m.Softplus(m.Mul(x, 8.0)))), Apply("mish")),
    (lambda m, x: m.Mul(m.Sigmoid(m.Mul(1.702, x)), x), Apply("silu")),
    (lambda m, x: m.Gather(x, [1, 0, 3, 2, 5, 4], axis=2), Slice(2, range(1, -1, -1))),
    (lambda m, x: m.Gather(x, [3, 4, 5, 0, 1, 2], axis=2), Slice(1, range(1, -1, -1))),
]
NEAR_MISSES = [
    lambda m, x: mish_from_exp(m, x, 3.0),
    lambda m, x: m.Div(x, m.Sqrt(m.Add(mean(m, m.Mul(x, m.Tanh(x))), 0.25))),
    lambda m, x: m.Div(m.Relu(x), m.Sqrt(m.Add(mean(m, m.Mul(x, x)), 0.25))),
    lambda m, x: rms_norm(m, m.Sub(x, m.ReduceMean(x, axes=[1]))),
    lambda m, x: m.Mul(x, m.Sigmoid(m.Mul(x, 0.0))),
    lambda m, x: m.Gather(x, [1, 0, 2], axis=1),
    lambda m, x: m.Gather(mean(m, x), [0], axis=2),
]


def simplified(proto):
    """The operators that are left, once it is shown that they compute the same."""
    net = Network(simplify(read(proto)._graph), "simplified")
    inputs = random_inputs(net, 2)
    assert_close(net.reference(inputs), onnx_runtime(proto, inputs))
    return [t.op for t in net._graph.tensors if t.op and not t.static and not isinstance(t.op, Reshape | Transpose)]


@pytest.mark.parametrize(("build", "operator"), RECOGNISED)
def test_an_operator_that_is_spelled_out_is_recognised(build, operator):
    m = Model()
    assert [op for op in simplified(m.proto(build(m, m.input(3, 6)))) if op != Apply("mul")] == [operator]


@pytest.mark.parametrize("build", NEAR_MISSES)
def test_what_only_looks_like_one_keeps_its_meaning(build):
    m = Model()
    assert not {Apply("mish"), Apply("silu"), Normalize((1,), 0.25, True)} & {
        *simplified(m.proto(build(m, m.input(3, 6))))
    }


def rotary_attention():
    """With four heads of queries and two of keys and values, in the operators that KataGo's ONNX back end uses."""
    m = Model()
    x = rms_norm(m, m.dense(m.input(64, 32), 32, 64))

    def heads(count):
        return m.Transpose(m.Reshape(m.MatMul(x, m.random(64, 16 * count)), [0, 64, count, 16]), perm=[0, 2, 1, 3])

    def turned(count):
        y, tables = heads(count), m.random(2, count, 64, 16)
        return m.Add(m.Mul(y, tables[0]), m.Mul(m.Gather(y, np.arange(16) ^ 1, axis=3), tables[1]))

    k, v = (m.Gather(y, [0, 0, 1, 1], axis=1) for y in (turned(2), heads(2)))
    scores = m.Mul(m.MatMul(turned(4), m.Transpose(k, perm=[0, 1, 3, 2])), 0.25)
    return m.proto(m.MatMul(m.Softmax(scores), v))


def test_rotary_attention_with_shared_heads_needs_no_gather_and_no_pass_of_its_own():
    operators = simplified(proto := rotary_attention())
    assert Attention(1.0) in operators
    assert not any(isinstance(op, Gather) for op in operators)
    labels = [op.label.split()[0] for op in Compiler(read(proto)._graph, HOPPER, "fp16")._lowered.ops]
    assert labels == ["map", "matmul", "norm", "matmul", "attention"]  # one product gives Q, K and V


@pytest.mark.parametrize("target", [Target("intel"), Target("gpu", "nvidia")], ids=str)
def test_rotary_attention_on_a_device(target):
    net = read(proto := rotary_attention())
    inputs = random_inputs(net, 3)
    assert_close(run_on(target, net, inputs, "fp16"), onnx_runtime(proto, inputs), "fp16")


def test_a_convolution_of_one_point_is_a_small_dense_layer():
    m = Model()
    net = m.read(m.Conv(m.GlobalAveragePool(m.input(8, 3, 3)), m.random(5, 8, 1, 1), m.random(5)))
    assert {op.label for op in Compiler(net._graph, HOPPER, "fp16")._lowered.ops} == {"sum"}
    inputs = random_inputs(net, 3)
    assert_close(run_on(Target("intel"), net, inputs), net.reference(inputs))


def large_floats(s):
    ops = Compiler(s.network()._graph, HOPPER, "fp16")._lowered.ops
    return [b for op in ops for b in op.writes() if b.role == "temporary" and b.dtype == np.float32 and b.size > 4096]


@pytest.mark.parametrize("added", [False, True])
def test_a_trunk_stays_in_halves_unless_an_input_is_added_to_it(added):
    """As in KataGo, global features go through a small dense layer, and a board's mask multiplies each layer."""
    s = Sheet()
    mask, features = s.input(1, 19, 19), layers.reshape(s.dense(s.input(19), 32), 32, 1, 1)
    x = layers.add(s.conv(s.input(22, 19, 19), 32), mask if added else features)
    for _ in range(5):
        x = layers.add(x, layers.mul(s.conv(layers.apply("relu", x), 32), mask))
    s["y"] = s.conv(x, 1)
    assert bool(large_floats(s)) == added


@pytest.mark.parametrize("axis", [0, 2])
def test_a_gated_unit_written_as_one_layer_multiplies_in_an_epilogue(axis):
    s = Sheet()
    x = s.input(16, 5, 16)
    both = s.dense(x, 48) if axis else s.conv(x, 48)
    gate, hidden = (Slice(axis, range(start, start + 24))(both) for start in (0, 24))
    s["y"] = layers.mul(layers.apply("silu", hidden), gate)
    net, inputs = s.network(), s.draw(2)
    assert [op.n for op in Compiler(net._graph, HOPPER, "fp16")._lowered.ops[1:]] == [24, 24]
    assert_close(run_on(Target("intel"), net, inputs), net.reference(inputs))


@pytest.mark.parametrize("target", [Target("intel"), Target("gpu", "nvidia")], ids=str)
def test_a_norm_over_a_whole_map_is_shared_among_work_groups(target):
    """The partial sums of squares are far too large for fp16."""
    s = Sheet()
    x = layers.mul(s.conv(s.input(8, 19, 19), 96), 100)
    s["y"] = Normalize((0, 1, 2), 1e-6, center=False)(x)
    net, inputs = s.network(), s.draw(2)
    assert [op.m * op.n for op in Compiler(net._graph, HOPPER, "fp16")._lowered.ops if op.label == "sum"] == [96, 1]
    assert error(run_on(target, net, inputs, "fp16")["y"], net.reference(inputs)["y"], "fp16") < 2e-3
