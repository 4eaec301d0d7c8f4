"""Models as ONNX Runtime's quantisers write them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

from clpool.errors import NetworkError
from clpool.formats import load
from clpool.network.pointwise import Apply
from clpool.network.reductions import Reduce
from tests.onnx_reader.models import Model, assert_close, onnx_runtime, random_inputs
from tests.runtimes import run_on, target  # noqa: F401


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


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_results_are_within_the_rounding_noise(form, tmp_path):
    net, proto = quantised(form, tmp_path / "net.onnx")
    inputs = random_inputs(net, 16)
    actual, expected = net.reference(inputs)["y"], onnx_runtime(proto, inputs)["y"]
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("form", ["QDQ", "dynamic"])
def test_kernels_neither_round_nor_search_for_a_range(form, tmp_path, target):  # noqa: F811
    net, _ = quantised(form, tmp_path / "net.onnx")
    assert not [t for t in net._graph.tensors if not t.static and (t.op == Apply("round") or isinstance(t.op, Reduce))]
    inputs = random_inputs(net, 4)
    assert_close(run_on(target, net, inputs), net.reference(inputs))


def test_activation_is_clamped_and_its_integers_are_true():
    m = Model()
    q = m.QuantizeLinear(m.input(4), 0.5, np.uint8(2))
    y = m.DequantizeLinear(q, 0.5, np.uint8(2))
    results = m.read(q, y).reference([-3, 0.2, 0.75, 1000])
    assert results[q].tolist() == [0, 2, 4, 255]
    np.testing.assert_allclose(results[y], [-1, 0.2, 0.75, 126.5])


def test_four_bit_weights_in_external_data(tmp_path):
    m = Model(21)
    packed = TensorProto(name="w", data_type=TensorProto.INT4, dims=[3, 1], raw_data=bytes([0x81, 0x07]))
    m.initializers.append(packed)
    y = m.MatMul(m.input(3), m.DequantizeLinear("w", 0.5))
    onnx.save(m.proto(y), tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    assert load(tmp_path / "net.onnx").reference(np.eye(3))[y].ravel().tolist() == [0.5, -4, 3.5]
    with pytest.raises(NetworkError, match="INT4 are not supported, except in DequantizeLinear"):
        m.read(m.CastLike("input0", "w"))
