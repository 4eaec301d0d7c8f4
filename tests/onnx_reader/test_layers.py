"""Layers with many options, drawn at random and compared with ONNX Runtime."""

import random

import numpy as np
import pytest

from clpool.errors import NetworkError
from tests.onnx_reader.models import Model, assert_close, assert_matches_onnx_runtime, onnx_runtime, random_inputs, read

SEEDS = range(60)


def window(rng, count):
    def each(*choices):
        return [rng.choice(choices) for _ in range(count)]

    options = {"strides": each(1, 2, 3), "dilations": each(1, 1, 2), "pads": each(0, 1, 2) + each(0, 1, 2)}
    if rng.random() < 0.3:
        options = {"strides": options["strides"], "auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return each(5, 6, 7), each(1, 2, 3), {**options, "group": rng.choice([1, 2])}


def several_images(m, rng, *shape):
    """A position may hold several images, merged into the batch's axis."""
    return m.Reshape(m.input(rng.choice([1, 1, 2]), *shape), [-1, *shape])


def test_convolution_over_three_axes():
    for seed in SEEDS:
        rng, m = random.Random(seed), Model()
        points, size, options = window(rng, 3)
        weights = m.random(6, 4 // options["group"], *size)
        y = m.Conv(several_images(m, rng, 4, *points), weights, m.random(6), **options)
        assert_same_elements(m.proto(y))


def test_transposed_convolution():
    for seed in SEEDS:
        rng, m = random.Random(seed), Model()
        points, size, options = window(rng, rng.randint(1, 3))
        if "pads" in options:
            options["output_padding"] = [rng.randrange(stride) for stride in options["strides"]]
        else:
            size = [3] * len(size)  # ONNX Runtime never pads a result out to the size that SAME asks for
        x = several_images(m, rng, 4, *points)
        assert_same_elements(
            m.proto(m.ConvTranspose(x, m.random(4, 3, *size), m.random(3 * options["group"]), **options))
        )


def assert_same_elements(proto):
    net = read(proto)
    inputs = random_inputs(net, 3)
    expected = onnx_runtime(proto, inputs)
    assert all(spec.shape[-1] == expected[name].shape[-1] for name, spec in net.outputs.items())
    assert_close(net.reference(inputs), {name: y.reshape(3, *net.outputs[name].shape) for name, y in expected.items()})


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode):
    for seed in SEEDS:
        rng, m = random.Random(seed), Model(19)
        x = m.input(2, rng.randint(4, 9), rng.randint(4, 9))
        options = {
            "coordinate_transformation_mode": rng.choice(
                ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
            ),
            "nearest_mode": rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        }
        if rng.random() < 0.5:
            target = [[1.0, 1.0, *rng.choices([1 / 3, 0.5, 1.5, 2.0, 3.0], k=2)]]
        else:
            target = ["", m.shape(m.size(x), 2, rng.randint(1, 13), rng.randint(1, 13))]
        assert_matches_onnx_runtime(m.proto(m.Resize(x, "", *target, mode=mode, **options)))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("opset", "scale"), [(7, 2.0), (9, 1.5), (10, 2.5), (10, 0.6)])
def test_resize_in_old_opsets(opset, scale, mode):
    m, scales = Model(opset), [1.0, 1.0, scale, 2.0]
    operands, attributes = ([], {"scales": scales}) if opset == 7 else ([scales], {})
    y = m.node("Upsample" if opset < 10 else "Resize", m.input(2, 5, 4), *operands, mode=mode, **attributes)
    assert_matches_onnx_runtime(m.proto(y))


@pytest.mark.parametrize(("kind", "gates", "functions"), [("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)])
def test_recurrent_layers(kind, gates, functions):
    for seed in SEEDS:
        rng, m = random.Random(seed), Model()
        direction = rng.choice(["forward", "reverse", "bidirectional"])
        count, states = 1 + (direction == "bidirectional"), 1 + (kind == "LSTM")
        options = {"hidden_size": 3, "direction": direction}
        if rng.random() < 0.3:
            names = rng.choices(["Tanh", "Softsign", "Sigmoid", "Relu"], k=count * functions)
            options |= {"activations": ["LeakyRelu", *names[1:]], "activation_alpha": [0.3]}
        if rng.random() < 0.3:
            options["clip"] = 0.8
        if kind != "RNN":
            options["linear_before_reset" if kind == "GRU" else "input_forget"] = rng.randrange(2)
        x = m.Transpose(m.input(4, 5), perm=[1, 0, 2])
        optional = [
            m.random(count, 6 * gates),
            m.Add(m.input(dtype=np.int32), np.int32(1)),
            *(m.Transpose(m.input(count, 3), perm=[1, 0, 2]) for _ in range(states)),
            *[m.random(count, 9)] * (kind == "LSTM"),
        ]
        rest = [operand if rng.random() < 0.6 else "" for operand in optional]
        weights = m.random(count, 3 * gates, 5), m.random(count, 3 * gates, 3)
        y, *finals = m.node(kind, x, *weights, *rest, outputs=1 + states, **options)
        outputs = m.Transpose(y, perm=[2, 0, 1, 3]), *(m.Transpose(h, perm=[1, 0, 2]) for h in finals)
        assert_matches_onnx_runtime(m.proto(*outputs))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatter_elements_into_a_corner(reduction):
    m = Model(18)
    indices = m.Sub(m.input(2, 5, 3, dtype=np.int64), 2)
    y = m.ScatterElements(m.input(3, 4, 4), indices, m.input(2, 5, 3), axis=2, reduction=reduction)
    assert_matches_onnx_runtime(m.proto(y))


def test_assignment_to_a_slice():
    """x[:, 1:3] = y, for which PyTorch moves the sliced axis to the front."""
    m = Model()
    x, y = (m.Transpose(m.input(n, 3), perm=[1, 0, 2]) for n in (4, 2))
    assert_matches_onnx_runtime(m.proto(m.Transpose(m.ScatterND(x, [[1], [2]], y), perm=[1, 0, 2])))


@pytest.mark.parametrize("shift", [0, 1])
def test_each_position_writes_to_its_own_row_only(shift):
    """x[arange(len(x)), squares] = y."""
    m = Model()
    x, squares, y = m.input(4, 3), m.input(dtype=np.int64), m.input(3)
    rows = m.Mul(m.Range(0, m.Squeeze(m.size(x)), 1), 1 - shift)
    proto = m.proto(m.ScatterND(x, m.Concat(m.Unsqueeze(rows, [1]), m.Unsqueeze(squares, [1]), axis=1), y))
    if shift:
        with pytest.raises(NetworkError, match="mixes positions"):
            assert_matches_onnx_runtime(proto)
    else:
        assert_matches_onnx_runtime(proto, rows=5)


@pytest.mark.parametrize(("axis", "k", "largest"), [(1, 2, 1), (2, 70, 0), (-1, 1, 1)])
def test_top_k_with_ties_and_masks(axis, k, largest):
    m = Model()
    x = m.Where(m.input(3, 70, dtype=bool), m.Round(m.input(3, 70)), -np.inf)
    net = read(proto := m.proto(*m.TopK(x, [k], axis=axis, largest=largest, outputs=2)))
    inputs = random_inputs(net, 3)
    np.testing.assert_equal(net.reference(inputs), onnx_runtime(proto, inputs))
