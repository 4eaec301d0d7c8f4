"""Models that cannot be read get a NetworkError that says why."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from clpool.errors import NetworkError
from clpool.formats.onnx import limits, read_onnx, storage, walk
from tests.onnx_reader.models import Model, read


def test_unsupported_operators_are_listed_together():
    m = Model()
    x = m.Det(m.Det(m.Relu(m.input(2, 2)), name="first"), name="second")
    x = m.Relu(m.Unique(x, name="third"), name="fourth", domain="com.example")
    with pytest.raises(NetworkError) as caught:
        m.read(x)
    assert str(caught.value).splitlines()[0] == (
        "unsupported operators: Det (nodes 'first', 'second'); Unique (node 'third'); com.example.Relu (node 'fourth')"
    )


BAD_NODES = {
    "holds NaN": lambda m, x: m.Add(x, np.nan),
    "infinite values": lambda m, x: m.Conv(x, np.full((1, 2, 1, 1), np.inf, np.float32)),
    r"weights \[1, 3, 1, 1\] .* do not fit the input \[N, 2, 4, 4\]": lambda m, x: m.Conv(x, m.random(1, 3, 1, 1)),
    "a tensor, not a sequence": lambda m, x: m.Relu(m.SplitToSequence(x, axis=1)),
    "not a sequence with an element 2": lambda m, x: m.SequenceAt(m.SplitToSequence(x, axis=1), 2),
    r"into parts of \[0\]": lambda m, x: m.SplitToSequence(x, 0, axis=1),
    "works across axis 0": lambda m, x: m.SplitToSequence(x),
    "negative variance": lambda m, x: m.BatchNormalization(x, *[[1.0, -1.0]] * 4),
    "weights must be constant": lambda m, x: m.Conv(x, x),
    "one to three spatial axes": lambda m, x: m.Conv(m.Unsqueeze(x, [2, 3]), m.random(1, 2, 1, 1, 1, 1)),
    "window does not fit": lambda m, x: m.MaxPool(x, kernel_shape=[5, 5]),
    "auto_pad='SAME' is not supported": lambda m, x: m.MaxPool(x, kernel_shape=[2, 2], auto_pad="SAME"),
    "lacks the attribute 'kernel_shape'": lambda m, x: m.MaxPool(x),
    "has no attribute 'slope'": lambda m, x: m.LeakyRelu(x, slope=0.1),
    "'alpha' is not a valid FLOAT": lambda m, x: m.LeakyRelu(x, alpha="small"),
    "cannot have 2 inputs": lambda m, x: m.Relu(x, x),
    "'nowhere' is not an input": lambda m, x: m.Add(x, "nowhere"),
    "cannot take float32 and int64": lambda m, x: m.Add(x, 1),
    "do not broadcast": lambda m, x: m.Add(x, m.random(3)),
    "has no axis 4": lambda m, x: m.Softmax(x, axis=4),
    r"cannot reshape \[N, 2, 4, 4\] to \[N, 5\]": lambda m, x: m.Reshape(x, [0, 5]),
    "must be a constant": lambda m, x: m.Reshape(x, m.Cast(x, to=TensorProto.INT64)),
    "outside an axis of 2": lambda m, x: m.Gather(x, 2, axis=1),
    "FLOAT8E4M3FN are not supported": lambda m, x: m.Cast(x, to=TensorProto.FLOAT8E4M3FN),
    "training mode": lambda m, x: m.Dropout(x, 0.5, True),
    "not an equation": lambda m, x: m.Einsum(x, equation="ab,cd"),
}


@pytest.mark.parametrize("message", BAD_NODES)
def test_bad_node_is_named(message):
    m = Model()
    y = BAD_NODES[message](m, m.input(2, 4, 4))
    with pytest.raises(NetworkError, match=f"node '{y}' .*{message}"):
        m.read(y)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([["N", 3, "height", "width"]], r"only the batch may vary in size, but the shape is \[N, 3, height, width\]"),
        ([None], "a stated shape"),
        ([["N", 0]], "no elements"),
        ([["N", 2**20, 2**20]], "past the limit"),
        ([[2, 3], [4, 3]], "'x0' has 2, 'x1' has 4"),
    ],
)
def test_bad_inputs(shapes, message):
    m = Model()
    m.inputs = [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, shape) for i, shape in enumerate(shapes)]
    with pytest.raises(NetworkError, match=message):
        m.read(m.Relu("x0"))


@pytest.mark.parametrize(("opset", "message"), [(6, "opset 6 is older"), (99, "opset 99 is newer")])
def test_opset_out_of_range(opset, message):
    m = Model(opset)
    with pytest.raises(NetworkError, match=message):
        m.read(m.Relu(m.input(2)))


def test_newer_format_version():
    m = Model()
    proto = m.proto(m.Relu(m.input(2)))
    proto.ir_version = onnx.IR_VERSION + 1
    with pytest.raises(NetworkError, match="newer"):
        read(proto)


def test_every_cut_says_that_the_file_is_truncated():
    m = Model()
    proto = m.proto(m.dense(m.input(3), 3, 2))
    del proto.opset_import[1:]
    data = proto.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(NetworkError, match="truncated"):
            read_onnx(data[:length], None, "cut")


def huge_initializer(m, x):
    m.initializers.append(TensorProto(name="huge", data_type=TensorProto.FLOAT, dims=[2**20, 2**20]))
    return m.Add(x, "huge")


@pytest.mark.parametrize(
    "build",
    [
        huge_initializer,
        lambda m, x: m.ConstantOfShape([2**20, 2**20]),
        lambda m, x: m.Expand(x, [1, 2**40, 2**40, 1]),
        lambda m, x: m.Tile(x, [1, 1, 2**15, 2**15]),
        lambda m, x: m.Pad(x, [0, 0, 0, 2**40] * 2),
        lambda m, x: m.Range(0, 2**40, 1),
        lambda m, x: m.Conv(x, m.random(1, 1, 1, 1), pads=[2**20] * 4),
        lambda m, x: m.Reshape(x, [1] * 100),
        lambda m, x: m.Reshape(x, m.ReduceSum(m.Expand([1], [2**28]))),
    ],
)
def test_sizes_are_checked_before_allocating(build):
    m = Model()
    proto = m.proto(build(m, m.input(1, 1, 1)))
    tracemalloc.start()
    try:
        with pytest.raises(NetworkError, match="past the limit"):
            read(proto)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_limit_on_all_computed_constants_together():
    m = Model()
    x = m.input(1, dtype=np.int64)
    with pytest.raises(NetworkError, match="the constants that the model computes are past the limit"):
        m.read(*(m.Add(x, m.Range(0, 2**20, 1)) for _ in range(40)))


def test_limit_on_the_steps_of_all_recurrent_layers_together(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSORS", 1000)
    m = Model()
    x = m.input(20, 2, batch_axis=1)
    layers = [m.LSTM(x, m.random(1, 8, 2), m.random(1, 8, 2), hidden_size=2) for _ in range(10)]
    assert m.read(layers[0]).outputs
    with pytest.raises(NetworkError, match="past the limit of 1,000 tensors"):
        m.read(*layers)


def test_limit_on_all_weights_together(monkeypatch):
    monkeypatch.setattr(storage, "MAX_WEIGHTS", 30)
    m = Model()
    with pytest.raises(NetworkError, match="past the limit of 30 elements"):
        m.read(m.dense(m.dense(m.input(4), 4, 4), 4, 4))


@pytest.mark.parametrize(("levels", "message"), [(1, "nested past the limit"), (20, "past the limit of 1,000 nodes")])
def test_functions_that_never_end(levels, message, monkeypatch):
    monkeypatch.setattr(walk, "MAX_NODES", 1000)
    m = Model()
    for level in range(levels):
        callee, domain = ("Neg", "") if level == levels - 1 > 0 else (f"F{(level + 1) % levels}", "local")
        body = [helper.make_node(callee, [a], [b], domain=domain) for a, b in ("xt", "ty")]
        m.functions.append(helper.make_function("local", f"F{level}", ["x"], ["y"], body, []))
    with pytest.raises(NetworkError, match=message):
        m.read(m.F0(m.input(2), domain="local"))


WEIGHTS = np.arange(6, dtype=np.float32).reshape(2, 3)


def with_external_data(location, **entries):
    m = Model()
    weights = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2, 3], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        weights.external_data.add(key=key, value=str(value))
    m.initializers.append(weights)
    return m.proto(m.MatMul(m.input(2), "w"))


@pytest.fixture
def folder(tmp_path):
    inside = tmp_path / "model"
    (inside / "below").mkdir(parents=True)
    (inside / "below" / "w é.data").write_bytes(b"head" + WEIGHTS.tobytes())
    (inside / "link").symlink_to("below/w é.data")
    (tmp_path / "model.data").write_bytes(WEIGHTS.tobytes())
    (inside / "escape").symlink_to(tmp_path / "model.data")
    (inside / "up").symlink_to(tmp_path)
    (inside / "loop").symlink_to("loop")
    os.mkfifo(inside / "pipe")
    return inside


@pytest.mark.parametrize("location", ["below/w é.data", "link"])
def test_external_data_in_the_folder(folder, location):
    net = read(with_external_data(location, offset=4), folder / "up" / "model")
    np.testing.assert_array_equal(net.weights["w"], WEIGHTS)


@pytest.mark.parametrize("location", ["../model.data", "escape", "up/model.data", "{}/model.data"])
def test_external_data_outside_the_folder(folder, location):
    with pytest.raises(NetworkError, match="outside the model's folder"):
        read(with_external_data(location.format(folder.parent)), folder)


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("absent.data", {}, "'absent.data' is missing"),
        ("pipe", {}, "not a regular file"),
        ("loop", {}, "cannot read"),
        ("x" * 5000, {}, "cannot read"),
        ("a\0b", {}, "no usable file name"),
        ("link", {"offset": 8}, "'link' is truncated: 28 bytes, of at least 32"),
        ("link", {"offset": -4}, "states 24 at -4"),
        ("link", {"length": 20}, "needs 24 bytes"),
        ("link", {"offset": "four"}, "not a number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_external_data(folder, location, entries, message):
    with pytest.raises(NetworkError, match=f"weight 'w': .*{message}"):
        read(with_external_data(location, **entries), folder)


def test_external_data_needs_a_folder():
    with pytest.raises(NetworkError, match="'link', and this model has no folder"):
        read(with_external_data("link"))
