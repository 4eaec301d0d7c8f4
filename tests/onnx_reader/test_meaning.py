"""At the edges of ONNX too, a model gives what its file says, or an error."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import clpool
from clpool.network.arrays import suspect_rows
from tests.onnx_reader.models import Model, assert_close, onnx_runtime
from tests.runtimes import Target, run_on, runtime_for

FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
TARGETS = [Target("intel"), Target("gpu")]


def shifted_in_doubles(shift):
    m = Model()
    x = m.Add(m.Cast(m.input(4), to=DOUBLE), m.stored(np.array(shift + 0.25), "up"))
    return m.read(m.Cast(m.Sub(m.Mul(x, np.array(1.0)), np.array(shift)), to=FLOAT, name="y"))


def test_the_reference_of_a_model_in_doubles_is_in_float64():
    net = shifted_in_doubles(1e9)
    assert net.reference([1, 2, 3, 4])["y"].tolist() == [1.25, 2.25, 3.25, 4.25]
    assert net.with_weights({"up": 1e9 + 64}).reference([1, 2, 3, 4])["y"].tolist() == [65, 66, 67, 68]


def test_double_inputs_go_on_in_float64_until_a_cast():
    m = Model()
    x = m.input(1, dtype=np.float64)
    near_one = m.Add(m.Div(x, x), m.Exp(m.Neg(x)))
    kept, lost = m.Log(near_one), m.Log(m.Cast(near_one, to=FLOAT))
    results = m.read(kept, lost).reference([20.0])
    assert (results[kept].item(), results[lost].item()) == (pytest.approx(np.exp(-20), rel=1e-5), 0)


def test_a_device_serves_doubles_only_where_float32_is_enough():
    runtime_for(Target("pocl"))
    with clpool.BlockingPool(shifted_in_doubles(1.0), devices="cpu", max_batch=4, queues=1) as pool:
        assert pool.forward([1, 2, 3, 4])["y"].tolist() == [1.25, 2.25, 3.25, 4.25]
        with pytest.raises(clpool.DeviceError, match="from the reference"):
            pool.swap(shifted_in_doubles(1e9))


@pytest.mark.parametrize("target", [None, *TARGETS], ids=str)
def test_a_cast_to_sixteen_bits_and_back_rounds(target):
    m = Model()
    x = m.input(2000)
    kinds = {np.float16: TensorProto.FLOAT16, ml_dtypes.bfloat16: TensorProto.BFLOAT16}
    net = m.read(*(m.Cast(m.Cast(x, to=code), to=FLOAT) for code in kinds.values()))
    values = np.random.default_rng(0).normal(size=2000) * np.logspace(-9, 6, 2000)
    values[:8] = 0, 2049, 2051, 65519, 65520, -np.inf, 1, 2.0**-25
    values = values.astype(np.float32)
    got = run_on(target, net, values) if target else net.reference(values)
    with np.errstate(over="ignore"):
        for y, dtype in zip(got.values(), kinds, strict=True):
            np.testing.assert_array_equal(y, values.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("target", [None, *TARGETS], ids=str)
def test_powers_and_means_of_integers_are_exact(target):
    m = Model()
    x, n = m.input(6, dtype=np.int64), m.input(6, dtype=np.int64)
    net = m.read(m.Pow(x, n), m.Pow(x, 5.0), m.ReduceMean(m.Add(x, 2**40), axes=[1]))
    inputs = {"input0": np.array([7, -3, -1, 1001, 2, -1]), "input1": np.array([21, 39, 1001, 0, -1, -3])}
    powers, fifth, mean = (run_on(target, net, inputs) if target else net.reference(inputs)).values()
    assert powers.tolist() == [7**21, (-3) ** 39, -1, 1, 0, -1]
    assert fifth.tolist() == [int(k) ** 5 for k in inputs["input0"]]
    assert mean.tolist() == [2**40 + 167]


@pytest.mark.parametrize("operator", ["Div", "Mod"])
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_an_integer_division_by_zero_fails_its_request(operator, target):
    m = Model()
    net, x = m.read(m.node(operator, [7], m.input(1, dtype=np.int64), name="y")), np.array([[2], [0]])
    assert suspect_rows(run_on(target, net, x)["y"], False).tolist() == [False, True]
    with clpool.BlockingPool(net, devices="numpy") as pool:
        assert pool.forward(x[0])["y"] == (3 if operator == "Div" else 1)
        with pytest.raises(clpool.RequestError, match=r"position 1: an integer is divided by zero.*'input0'"):
            pool.forward(x)


def test_a_sequence_length_past_the_sequence_fails_its_request():
    m = Model()
    x, lengths = m.input(3, 2, batch_axis=1), m.input(dtype=np.int32)
    net = m.read(m.RNN(x, m.random(1, 4, 2), m.random(1, 4, 4), "", lengths, hidden_size=4))
    with pytest.raises(clpool.RequestError, match="a sequence length is not from 0 to 3"):
        net.reference({x: np.ones((3, 2)), lengths: 4})


@pytest.mark.parametrize("constant_beside", [True, False])
def test_a_model_that_only_samples_is_refused_with_the_tensors_before_the_sampling(constant_beside):
    m = Model()
    mean = m.Tanh(m.input(4), name="mean")
    action = m.Add(mean, m.Mul(m.RandomNormal(shape=[4]), m.Exp(mean, name="spread")))
    proto = m.proto(action, *[m.Identity([2.0])] * constant_beside)
    with pytest.raises(clpool.NetworkError, match=r"load it with outputs=\['spread', 'mean'\]"):
        clpool.load(proto)
    assert list(clpool.load(proto, outputs=["spread", "mean"]).outputs) == ["spread", "mean"]


def test_an_input_of_width_zero_may_be_passed():
    m = Model()
    proto = m.proto(m.Concat(m.input(2), m.input(0), axis=1, name="y"))
    feed = {"input0": np.ones((3, 2), np.float32), "input1": np.ones((3, 0), np.float32)}
    with clpool.BlockingPool(clpool.load(proto), devices="numpy") as pool:
        for inputs in feed, {"input0": feed["input0"]}:
            assert_close(pool.forward(inputs), onnx_runtime(proto, feed))
        with pytest.raises(clpool.RequestError, match="expected the inputs"):
            pool.forward(feed | {"input1": np.ones((3, 1))})


def test_a_batch_norm_in_training_mode_may_have_two_axes():
    m = Model(15, batch=1)
    parameters = [np.float32([2]), np.float32([1]), np.float32([0]), np.float32([1])]
    y, _, _ = m.BatchNormalization(m.Transpose(m.input(12)), *parameters, training_mode=1, outputs=3)
    proto, x = m.proto(m.Transpose(y, name="y")), {"input0": m.random(1, 12)}
    assert_close(clpool.load(proto).reference(x), onnx_runtime(proto, x))
