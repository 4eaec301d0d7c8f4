"""Graphs that mix positions are refused, and graphs that are accepted do not mix them."""

import math
import random

import numpy as np
import pytest

from clpool.errors import NetworkError
from tests.onnx_reader.models import Model, onnx_runtime, random_inputs

ROWS = 7  # a prime that divides no other extent here, so the batch's axis shows in any shape


def numbers(m, x):
    return m.Range(0, m.Squeeze(m.size(x)), 1)


# Each takes a tensor of shape [N, 4, 6], and ends in the node that is at fault.
MIXERS = {
    "softmax": lambda m, x: m.Softmax(x, axis=0),
    "mean": lambda m, x: m.ReduceMean(x, axes=[0]),
    "sum of everything": lambda m, x: m.ReduceSum(x),
    "layer norm": lambda m, x: m.LayerNormalization(x, 1.0, axis=0),
    "training": lambda m, x: m.BatchNormalization(x, *[m.random(4)] * 4, training_mode=1),
    "merged axis": lambda m, x: m.Softmax(m.Reshape(x, [-1, 6]), axis=0),
    "second axis": lambda m, x: m.ReduceMax(m.Transpose(x, perm=[1, 0, 2]), axes=[1]),
    "gram matrix": lambda m, x: m.Gemm(*[m.Flatten(x)] * 2, transB=1),
    "contraction": lambda m, x: m.Gemm(*[m.Flatten(x)] * 2, transA=1),
    "einsum": lambda m, x: m.Einsum(x, x, equation="aij,bij->ab"),
    "all pairs": lambda m, x: m.Sub(m.Unsqueeze(x, [0]), m.Unsqueeze(x, [1])),
    "other order": lambda m, x: m.Add(m.Reshape(x, [-1, 6]), m.Reshape(m.Transpose(x, perm=[1, 0, 2]), [-1, 6])),
    "scrambled": lambda m, x: m.Reshape(x, [4, -1, 6]),
    "first row": lambda m, x: m.Gather(x, 0),
    "shifted": lambda m, x: m.Slice(x, [1], [2**62], [0]),
    "reversed": lambda m, x: m.Slice(x, [-1], [-(2**62)], [0], [-1]),
    "padded": lambda m, x: m.Pad(x, [1, 0, 0, 0, 0, 0]),
    "joined": lambda m, x: m.Concat(x, m.random(1, 4, 6), axis=0),
    "running sum": lambda m, x: m.CumSum(x, 0),
    "batch as channels": lambda m, x: m.Conv(m.Unsqueeze(x, [0]), m.random(1, ROWS, 1, 1)),
    "batch as height": lambda m, x: m.MaxPool(m.Unsqueeze(m.Transpose(x, perm=[1, 0, 2]), [0]), kernel_shape=[2, 2]),
    "batch as tokens": lambda m, x: m.Attention(*[m.Transpose(x, perm=[1, 0, 2])] * 3, q_num_heads=2, kv_num_heads=2),
    "top of the batch": lambda m, x: m.TopK(x, [1], axis=0, outputs=2)[0],
    "write to the first row": lambda m, x: m.ScatterND(x, [[0]], m.random(1, 4, 6)),
    "write across rows": lambda m, x: m.ScatterElements(x, m.Cast(x, to=7), x),
    "batch as steps": lambda m, x: m.RNN(x, m.random(1, 2, 6), m.random(1, 2, 2), hidden_size=2),
    "resized batch": lambda m, x: m.Resize(x, "", [2.0, 1.0, 1.0]),
    "row of its own": lambda m, x: m.Add(x, m.random(ROWS, 1, 6)),
}
SYMBOLIC_MIXERS = {
    "divided by the size": lambda m, x: m.Div(x, m.Cast(m.size(x), to=1)),
    "cut by the size": lambda m, x: m.Slice(x, [0], m.size(x), [1]),
    "size less one": lambda m, x: m.Reshape(x, m.shape(m.Add(m.size(x), [1]), -1)),
    "tiled by the size": lambda m, x: m.Tile(x, m.shape(1, m.size(x), 1)),
    "numbered": lambda m, x: m.Cast(numbers(m, x), to=1),
    "next row": lambda m, x: m.Gather(x, m.Add(numbers(m, x), -1)),
    "wrong stride": lambda m, x: m.Gather(m.Reshape(x, [-1, 6]), m.Mul(numbers(m, x), 2)),
    "unknown stride": lambda m, x: m.Gather(x, m.Max(numbers(m, x), 0)),
}


@pytest.mark.parametrize(
    ("name", "batch"), [*((name, "N") for name in MIXERS | SYMBOLIC_MIXERS), *((name, ROWS) for name in MIXERS)]
)
def test_mixing_is_refused_by_node(name, batch):
    m = Model(23 if "tokens" in name else 17, batch)
    y = (MIXERS | SYMBOLIC_MIXERS)[name](m, m.input(4, 6))
    with pytest.raises(NetworkError, match=rf"node '{y}' \(\w+\): it mixes positions"):
        m.read(y)


@pytest.mark.parametrize("build", [lambda m, x: m.Shape(x), numbers])
def test_output_that_counts_positions_is_refused(build):
    m = Model()
    y = build(m, m.input(4))
    with pytest.raises(NetworkError, match=f"output '{y}': it mixes positions"):
        m.read(y)


def random_step(m, rng, x, shape):
    """One operator on a tensor of this shape, chosen with no regard for the batch. Returns the result and its shape."""
    axis = rng.randrange(len(shape))

    def resized(extent):
        return [*shape[:axis], extent, *shape[axis + 1 :]]

    match rng.choice(["reshape"] * 3 + ["transpose"] * 2 + ["softmax", "reduce", "twice", "halve", "product", "flip"]):
        case "reshape":
            target, rest = [], math.prod(shape)
            for _ in range(rng.randrange(4)):
                target.append(rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
                rest //= target[-1]
            target.append(rest)
            return m.Reshape(x, [-1 if n % ROWS == 0 and m.batch == "N" else n for n in target]), target
        case "transpose":
            order = rng.sample(range(len(shape)), len(shape))
            return m.Transpose(x, perm=order), [shape[i] for i in order]
        case "reduce":
            return m.Sub(x, m.ReduceMean(x, axes=[axis])), shape
        case "twice" if rng.random() < 0.5:
            return m.Concat(x, m.Sin(x), axis=axis), resized(2 * shape[axis])
        case "twice":
            return m.Tile(x, [1 + (i == axis) for i in range(len(shape))]), resized(2 * shape[axis])
        case "halve" if shape[axis] % 2 == 0:
            return m.Sub(*m.Split(x, axis=axis, outputs=2)), resized(shape[axis] // 2)
        case "product" if len(shape) > 1:
            flipped = m.Transpose(x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
            return m.MatMul(m.Tanh(m.MatMul(x, flipped)), x), shape
        case "flip":
            return m.Slice(x, [-1], [-(2**62)], [axis], [-1]), shape
    return m.Softmax(x, axis=axis), shape


def is_batch_of(rows, whole):
    """Whether `whole` is these rows, with the batch at some place in its row-major order."""
    count, size = len(rows), rows[0].size
    return whole.size == rows.size and any(
        np.allclose(whole.reshape(runs, count, -1).swapaxes(0, 1).ravel(), rows.ravel(), rtol=1e-3, atol=1e-3)
        for runs in range(1, size + 1)
        if size % runs == 0
    )


@pytest.mark.parametrize("batch", ["N", ROWS])
def test_random_graphs_are_refused_or_right(batch):
    accepted = 0
    for seed in range(500):
        rng, m = random.Random(seed), Model(17, batch)
        x, shape = m.input(2, 3, 4), [ROWS, 2, 3, 4]
        for _ in range(rng.randint(1, 5)):
            x, shape = random_step(m, rng, x, shape)
        try:
            net = m.read(x)
        except NetworkError:
            continue
        accepted += 1
        inputs = random_inputs(net, ROWS)
        assert is_batch_of(net.reference(inputs)[x], onnx_runtime(m.proto(x), inputs)[x]), seed
    assert 150 < accepted < 400
