import math
import pickle

import numpy as np
import pytest

from clpool.errors import NetworkError
from clpool.network.builder import Builder
from tests.formats.plain import assert_close, channels, convolve, softmax

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


X = normal(4, 5, 6)
A, B, C, D = normal(4), rng.uniform(0.5, 2, 4), normal(4), normal(4)
ROW, MATRIX, FULL, ANGLES, PAIR = normal(6), normal(3, 6), normal(3, 120), normal(5, 3), normal(4, 6)


def run(push, x=X):
    return push(Builder(x.shape)).output("y").build().reference(x)["y"]


def check(push, expected, x=X):
    assert_close({"y": run(push, x)}, {"y": np.asarray(expected, np.float64)})


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def turned(first, second):
    z = (first + 1j * second) * np.exp(1j * ANGLES)
    return z.real, z.imag


def neighbourhoods(x, size, axes):
    padded = np.pad(x, [(size // 2,) * 2 if axis in axes else (0, 0) for axis in range(3)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size,) * len(axes), axes)
    return windows.reshape(*x.shape, -1)


STEPS = {
    "dense on the last axis": (lambda b: b.dense(MATRIX, A[:3]), X @ MATRIX.T + A[:3]),
    "dense on everything": (lambda b: b.dense(FULL), FULL @ X.ravel()),
    "matmul by an array": (lambda b: b.matmul(MATRIX.T), X @ MATRIX.T),
    "batched matmul": (lambda b: b.matmul(b.branch().transpose(0, -1, 1)), X @ X.swapaxes(1, 2)),
    "array on the left": (lambda b: b.constant(ANGLES.T).matmul(b), ANGLES.T @ X),
    "batch norm": (
        lambda b: b.batch_norm(A, B, C, D, epsilon=0.1),
        (X - channels(A)) / np.sqrt(channels(B) + 0.1) * channels(C) + channels(D),
    ),
    "bare batch norm": (lambda b: b.batch_norm(A, B), (X - channels(A)) / np.sqrt(channels(B) + 1e-5)),
    "layer norm": (lambda b: b.layer_norm(ROW, -ROW), standardised(X, 2) * ROW - ROW),
    "layer norm on two axes": (lambda b: b.layer_norm(PAIR, axes=(0, 2)), standardised(X, (0, 2)) * PAIR[:, None]),
    "rms norm": (lambda b: b.rms_norm(A, axes=0, epsilon=0.2), X / np.sqrt((X * X).mean(0) + 0.2) * channels(A)),
    "lrn across channels": (
        lambda b: b.lrn(3, alpha=0.5, beta=0.6, bias=2),
        X / (2 + 0.5 * neighbourhoods(X * X, 3, (0,)).mean(-1)) ** 0.6,
    ),
    "lrn within a channel": (
        lambda b: b.lrn(3, alpha=0.5, across_channels=False),
        X / (1 + 0.5 * neighbourhoods(X * X, 3, (1, 2)).mean(-1)) ** 0.75,
    ),
    "one slope": (lambda b: b.prelu(0.25), np.where(X < 0, X / 4, X)),
    "slope for each channel": (lambda b: b.prelu(A), np.where(X < 0, X * channels(A), X)),
    "leaky slope": (lambda b: b.activation("leaky_relu", 0.2), np.where(X < 0, X / 5, X)),
    "clip": (lambda b: b.clip(-0.5, 1), X.clip(-0.5, 1)),
    "power": (lambda b: b.mul(0.5).add(3).apply("pow", 1.5), (X / 2 + 3) ** 1.5),
    "softmax": (lambda b: b.softmax(), softmax(X)),
    "log softmax": (lambda b: b.softmax(0, log=True), np.log(softmax(X.T).T)),
    "rotary": (lambda b: b.rotary(ANGLES), np.stack(turned(X[..., ::2], X[..., 1::2]), -1).reshape(X.shape)),
    "rotary by halves": (lambda b: b.rotary(ANGLES, interleaved=False), np.dstack(turned(X[..., :3], X[..., 3:]))),
    "broadcast": (lambda b: b.apply("sub", ROW).apply("div", channels(B)), (X - ROW) / channels(B)),
    "less": (lambda b: b.apply("less", ROW), X < ROW),
    "greater": (lambda b: b.apply("greater", ROW), X > ROW),
    "greater or equal": (lambda b: b.apply("round").apply("greater_equal", 1), X.round() >= 1),
    "where": (lambda b: b.where(b.branch().apply("greater", 0), -2), np.where(X > 0, X, -2)),
    "where with a mask": (lambda b: b.where([1, 0, 0, 1, 1, 0], ROW), np.where([1, 0, 0, 1, 1, 0], X, ROW)),
    "cast": (lambda b: b.mul(3).cast(np.int32).add(1).cast(float), np.trunc(X * 3) + 1),
    "sum": (lambda b: b.reduce("sum", (0, -1)), X.sum((0, 2))),
    "min": (lambda b: b.reduce("min", 1, keepdims=True), X.min(1, keepdims=True)),
    "reshape": (lambda b: b.reshape(-1, 10), X.reshape(12, 10)),
    "concat": (lambda b: b.concat(b.branch().mul(2), PAIR[:, None], axis=1), np.hstack([X, 2 * X, PAIR[:, None]])),
    "equal parts": (lambda b: b.split(3, axis=-1)[1], X[..., 2:4]),
    "listed parts": (lambda b: b.split([1, 3])[1], X[1:]),
    "slice": (lambda b: b.slice(-2, None, -2, axis=2), X[..., -2::-2]),
    "gather": (lambda b: b.gather([[0, -1], [2, 2]], axis=1), X[:, [[0, -1], [2, 2]]]),
    "pad": (lambda b: b.pad([0, 1, (2, 0)], fill=7), np.pad(X, [(0, 0), (1, 1), (2, 0)], constant_values=7)),
    "reflect": (lambda b: b.pad([0, 2, 1], "reflect"), np.pad(X, [(0, 0), (2, 2), (1, 1)], "reflect")),
    "global average": (lambda b: b.pool("average"), X.mean((1, 2), keepdims=True)),
    "global max": (lambda b: b.pool("max"), X.max((1, 2), keepdims=True)),
}


@pytest.mark.parametrize("name", STEPS)
def test_step(name):
    check(*STEPS[name])


ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: max(x, 0),
    "leaky_relu": lambda x: max(x, x / 100),
    "relu6": lambda x: min(max(x, 0), 6),
    "tanh": math.tanh,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "elu": lambda x: x if x > 0 else math.exp(x) - 1,
    "selu": lambda x: 1.050701 * (x if x > 0 else 1.673263 * (math.exp(x) - 1)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "mish": lambda x: x * math.tanh(math.log(1 + math.exp(x))),
    "gelu": lambda x: x * math.erfc(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(0.7978846 * (x + 0.044715 * x**3))) / 2,
    "softplus": lambda x: math.log(1 + math.exp(x)),
    "hard_sigmoid": lambda x: min(max(x + 3, 0), 6) / 6,
    "hard_swish": lambda x: x * min(max(x + 3, 0), 6) / 6,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    x = np.linspace(-8, 8, 33)
    check(lambda b: b.activation(name), [ACTIVATIONS[name](value) for value in x], x)


@pytest.mark.parametrize(
    ("size", "options", "sides"),
    [
        ((3, 3), {}, ((1, 1), (1, 1))),
        ((2, 5), {}, ((0, 1), (2, 2))),
        ((2, 5), {"padding": "same_lower"}, ((1, 0), (2, 2))),
        ((3, 3), {"stride": 2}, ((1, 1), (0, 1))),
        ((1, 1), {"stride": 4}, ((0, 0), (0, 0))),
        ((3, 3), {"dilation": 2}, ((2, 2), (2, 2))),
        ((3, 3), {"padding": "valid", "groups": 2}, ((0, 0), (0, 0))),
        ((3, 3), {"padding": 2, "groups": 4}, ((2, 2), (2, 2))),
        ((3, 3), {"padding": (0, 1)}, ((0, 0), (1, 1))),
        ((3, 3), {"padding": ((0, 2), (3, 1))}, ((0, 2), (3, 1))),
    ],
    ids=str,
)
def test_convolution(size, options, sides):
    stride, dilation, groups = (options.get(key, 1) for key in ("stride", "dilation", "groups"))
    weights, bias, padded = normal(8, 4 // groups, *size), normal(8), np.pad(X, [(0, 0), *sides])
    windows = np.lib.stride_tricks.sliding_window_view(padded, [(n - 1) * dilation + 1 for n in size], (1, 2))
    by_group = np.split(windows[:, ::stride, ::stride, ::dilation, ::dilation], groups)
    expected = [np.einsum("iyxhw,ihw->yx", by_group[out * groups // 8], weights[out]) + bias[out] for out in range(8)]
    check(lambda b: b.conv(weights, bias, **options), expected)


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("max", {}, [[5]]),
        ("max", {"ceil": True}, [[5, 6], [8, 9]]),
        ("max", {"stride": 1}, [[5, 6], [8, 9]]),
        ("max_indices", {"stride": 1}, [[4, 5], [7, 8]]),
        ("average", {"dilation": 2}, [[5]]),
        ("average", {"padding": "same"}, [[3, 4.5], [7.5, 9]]),
        ("average_padded", {"padding": ((1, 0), (0, 1))}, [[0.75, 0.75], [6, 3.75]]),
        ("stochastic", {}, [[46 / 12]]),
    ],
    ids=str,
)
def test_pooling(kind, options, expected):
    check(lambda b: b.pool(kind, 2, **options), [expected], np.arange(1.0, 10).reshape(1, 3, 3))


def test_attention_with_shared_heads_and_a_mask():
    queries = Builder(X.shape, "q")
    keys, values = queries.input((2, 7, 6), "k"), queries.input((2, 7, 3), "v")
    bias = queries.constant(0.0).where(queries.input(7, "seen", bool), -1e4)
    net = queries.attention(keys, values, bias).output("y").build()
    k, v, seen = normal(2, 7, 6), normal(2, 7, 3), np.arange(7) < 5
    expected = [softmax(X[head] @ k[head // 2, :5].T / 6**0.5) @ v[head // 2, :5] for head in range(4)]
    assert_close(net.reference({"q": X, "k": k, "v": v, "seen": seen}), {"y": np.array(expected)})


def test_embedding_of_integer_inputs():
    tokens = Builder(2, "tokens", np.int32)
    net = tokens.constant(MATRIX, name="table").gather(tokens).output("y").build()
    np.testing.assert_array_equal(net.reference([2, 0])["y"], MATRIX[[2, 0]])
    assert list(net.weights) == ["table"]


def test_residual_tower_with_two_heads():
    first, second = normal(4, 4, 3, 3) / 6, normal(4, 4, 3, 3) / 6
    b = Builder(X.shape, "planes")
    with b.residual():
        b.conv(first, A).activation("relu")
        b.conv(second, name="last")
    b.branch().dense(FULL).output("policy")
    b.branch().pool("average").dense([C]).activation("tanh").output("value")
    net = pickle.loads(pickle.dumps(b.build("tower")))
    top = X + convolve(np.maximum(convolve(X, first) + channels(A), 0), second)
    expected = {"policy": FULL @ top.ravel(), "value": np.tanh([C @ top.mean((1, 2))])}
    assert_close(net.reference({"planes": X}), expected)
    assert b.shape == X.shape
    assert net.description == "tower"
    assert set(net.weights) == {"conv0.weight", "conv0.bias", "last.weight", "dense0.weight", "dense1.weight"}
    assert_close({"y": net.with_weights({"last.weight": 0 * second}).reference(X)["policy"]}, {"y": FULL @ X.ravel()})


def test_arrays_are_copied():
    weights, offsets, order = MATRIX.copy(), A[:3].copy(), np.array([2, 0])
    net = Builder(6).dense(weights).add(offsets).gather(order).output("y").build()
    weights[:], offsets[:], order[:] = 0, 0, 1
    assert_close(net.reference(ROW), {"y": (MATRIX @ ROW + A[:3])[[2, 0]]})


class TorchTensor:
    """As PyTorch's, its `__array__` takes no `copy`, which makes `np.array` warn."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None):
        return self.array


def test_new_weights_from_a_state_dict():
    net, trained = Builder(6).dense(0 * MATRIX, name="fc").output("y").build(), MATRIX.copy()
    net = net.with_weights({"fc.weight": TorchTensor(trained), "bn.num_batches_tracked": TorchTensor(np.array(7))})
    trained[:] = 0
    assert_close(net.reference(ROW), {"y": MATRIX @ ROW})
    assert not net.weights["fc.weight"].flags.writeable


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([MATRIX], "expected a mapping"),
        ({"bn.running_mean": A, 0: A}, r"no weights named \['bn.running_mean', 0\];.*exporter folds"),
        (dict.fromkeys("abcdefg", A), r"'d'\] and 3 more"),
        ({"dense0.weight": MATRIX.T}, r"expected \[3, 6\], got \[6, 3\]"),
    ],
)
def test_new_weights_that_do_not_fit(weights, message):
    with pytest.raises(NetworkError, match=message):
        Builder(6).dense(MATRIX).output("y").build().with_weights(weights)


def test_a_network_is_unchanged_by_later_steps():
    b = Builder(6).output("first")
    net = b.build()
    b.mul(2).output("second")
    assert (list(net.outputs), list(b.build().outputs)) == (["first"], ["first", "second"])


def shrinking_residual(b):
    with b.residual():
        b.pool("max")


@pytest.mark.parametrize(
    ("push", "message"),
    [
        (lambda b: b.conv(normal(2, 3, 3, 3)), r"conv on float32\[4, 5, 6\]: .*4 channels"),
        (lambda b: b.conv(normal(2, 36)), r"conv0.weight of shape \[out, in, height, width\], got \[2, 36\]"),
        (lambda b: b.conv(normal(2, 4, 3, 3), [1.0]), r"conv0.bias of shape \[2\], got \[1\]"),
        (lambda b: b.conv(normal(2, 4, 3, 3), padding="full"), "padding must be"),
        (lambda b: b.conv(normal(2, 4, 3, 3), stride=0), "must be positive"),
        (lambda b: b.conv(normal(2, 4, 3, 3), stride=1.5), "whole number, got 1.5"),
        (lambda b: b.reshape(-1).pool("max"), "expected a feature map"),
        (lambda b: b.pool("median", 2), "unknown pooling"),
        (lambda b: b.dense(normal(3, 7)), "fit neither"),
        (lambda b: b.dense([[1, 2], [3]]), "expected an array"),
        (lambda b: b.dense(None), "expected an array of numbers"),
        (lambda b: b.dense(MATRIX * np.nan), "'dense0.weight' holds NaN"),
        (lambda b: b.mul(np.nan), "NaN"),
        (lambda b: b.batch_norm(A, -B), "must be positive"),
        (lambda b: b.layer_norm(epsilon=-1), "epsilon"),
        (lambda b: b.prelu(ROW), r"of shape \[4\]"),
        (lambda b: b.activation("swish"), "unknown activation 'swish'; use one of"),
        (lambda b: b.activation("relu", 0.1), "takes no alpha"),
        (lambda b: b.activation("elu", np.nan), "expected a number, got nan"),
        (lambda b: b.batch_norm(A, B, epsilon=None), "expected a number, got None"),
        (lambda b: b.layer_norm(epsilon="1e-5"), "expected a number, got '1e-5'"),
        (lambda b: b.lrn(3, alpha="small"), "expected a number"),
        (lambda b: b.pad(1), "a width for each axis"),
        (lambda b: b.cast(np.int32).pad([0, 1, 1], fill=np.inf), "int32 does not hold"),
        (lambda b: b.apply("plus", 1), "unknown function"),
        (lambda b: b.apply("prelu", 1), "unknown function"),
        (lambda b: b.add(A), "do not broadcast"),
        (lambda b: b.cast(np.int32).mul(0.5), "int32 does not hold"),
        (lambda b: b.cast("decimal"), "not an element type"),
        (lambda b: b.softmax(3), "no axis 3"),
        (lambda b: b.split(3), "cannot split an axis of 4 into 3"),
        (lambda b: b.slice(0, 2.5), "whole number"),
        (lambda b: b.gather([4]), "outside an axis of 4"),
        (lambda b: b.add(Builder(6)), "another network"),
        (lambda b: b.input(3, "input"), "each input needs a name of its own"),
        (lambda b: b.input((1 << 20, 1 << 20), "huge"), "past the limit"),
        (lambda b: b.output("y"), "each output needs a name of its own"),
        (lambda b: b.prelu(1, name="twice").prelu(1, name="twice"), r"several weights are named \['twice.slope'\]"),
        (lambda b: b.build(), "no outputs"),
        (shrinking_residual, r"\[4, 5, 6\] became \[4, 1, 1\]"),
    ],
)
def test_mistakes(push, message):
    with pytest.raises(NetworkError, match=message):
        run(push)
