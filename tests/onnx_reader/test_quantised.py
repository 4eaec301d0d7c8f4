"""Models as ONNX Runtime's quantisers write them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

import clpool
from clpool.device.audit import AuditWindow
from clpool.device.samples import ReferenceSamples
from clpool.errors import NetworkError
from clpool.formats import load
from tests.onnx_reader.models import Model, onnx_runtime, random_inputs
from tests.runtimes import Target, runtime_for


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"input0": np.random.default_rng(0).standard_normal((16, 3, 5, 5)).astype(np.float32)}])

    def get_next(self):
        return next(self.batches, None)


def quantised(form, path):
    m = Model(21)
    x = m.Relu(m.Conv(m.input(3, 5, 5), m.random(8, 3, 3, 3), m.random(8), pads=[1] * 4))
    x = m.Flatten(m.Relu(m.Conv(x, m.random(4, 8, 3, 3), m.random(4))))
    proto = m.proto(y := m.MatMul(x, m.random(36, 6), name="y"))
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info(y, TensorProto.FLOAT, ["N", 6]))
    onnx.save(proto, path)
    if form == "dynamic":
        quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, path, Calibration(), per_channel=True, reduce_range=True, **options)
    return load(path), onnx.load(path)


FORMS = ["QDQ", "QOperator", "dynamic"]


@pytest.mark.parametrize("form", FORMS)
def test_results_are_those_of_onnx_runtime_but_for_a_rare_tie(form, tmp_path):
    net, proto = quantised(form, tmp_path / "net.onnx")
    x = random_inputs(net, 16)["input0"]
    expected = np.concatenate([onnx_runtime(proto, {"input0": row[None]})["y"] for row in x])
    assert np.isclose(net.reference(x)["y"], expected, atol=1e-4).all(axis=1).sum() >= 15


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_pool_serves_quantised_models(device, tmp_path):
    runtime_for(Target("pocl" if device == "cpu" else device))
    nets = {form: quantised(form, tmp_path / "net.onnx")[0] for form in FORMS}
    with clpool.BlockingPool(nets, devices=device, precision="fp32", max_batch=16, queues=1) as pool:
        for form, net in nets.items():
            x = random_inputs(net, 16)
            got = pool.forward(x, network=form)["y"]
            assert np.isclose(got, net.reference(x)["y"], atol=1e-4).all(axis=1).sum() >= 14


def test_an_activation_is_rounded_to_even_and_clamped():
    m = Model()
    q = m.QuantizeLinear(m.input(5), 0.5, np.uint8(2))
    y = m.DequantizeLinear(q, 0.5, np.uint8(2))
    results = m.read(q, y).reference([-3, 0.2, 0.25, 0.75, 1000])
    assert results[q].tolist() == [0, 2, 2, 4, 255]
    assert results[y].tolist() == [-1, 0, 0, 1, 126.5]


def test_checks_allow_for_a_tie_that_falls_the_other_way_and_for_no_more():
    def network(nudge, scale=0.5):
        m = Model()
        q = m.QuantizeLinear(m.Mul(m.input(8), 0.25 + nudge), scale, np.uint8(0))
        return m.read(m.Add(m.DequantizeLinear(q, scale, np.uint8(0)), 10.0, name="y"))

    samples, ones = ReferenceSamples(network(0)), {"input0": np.ones((1, 8), np.float32)}
    tipped = network(1e-7).reference(samples.inputs)
    assert np.abs(tipped["y"] - samples.expected["y"]).max() == 0.5
    assert samples.judge(tipped, "fp32") is None
    assert AuditWindow(samples, "fp32").audit(ones, network(1e-7).reference(ones)) is None
    assert samples.judge({"y": tipped["y"] * 2}, "fp32")
    assert samples.judge({"y": tipped["y"] * np.nan}, "fp32")
    untied = ReferenceSamples(network(-0.1))
    assert untied.judge(network(1e-7).reference(untied.inputs), "fp32")


def test_four_bit_weights_in_external_data(tmp_path):
    m = Model(21)
    packed = TensorProto(name="w", data_type=TensorProto.INT4, dims=[3, 1], raw_data=bytes([0x81, 0x07]))
    m.initializers.append(packed)
    y = m.MatMul(m.input(3), m.DequantizeLinear("w", 0.5))
    onnx.save(m.proto(y), tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    assert load(tmp_path / "net.onnx").reference(np.eye(3))[y].ravel().tolist() == [0.5, -4, 3.5]
    with pytest.raises(NetworkError, match="INT4 are not supported, except in DequantizeLinear"):
        m.read(m.CastLike("input0", "w"))
