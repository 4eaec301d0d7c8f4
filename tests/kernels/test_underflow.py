"""A position that is too small for fp16 is marked, and networks that cannot lose one pay nothing."""

import numpy as np
import pytest

import clpool
from clpool.compiler.passes import simplify
from clpool.compiler.underflow import underflow_alarms
from clpool.network.accuracy import error
from tests.runtimes import Target, assert_close, run_on, runtime_for

TARGETS = [Target("intel", "cpu"), Target("intel", "portable"), Target("gpu", "portable"), Target("gpu", "nvidia")]
SIZES = [1, 0, *(10.0**-n for n in (1, 2, 3, 4, 5, 6, 7, 9, 12, 30))]
FIRST, SECOND = (np.random.default_rng(0).normal(0, 0.3, (8, 8, side, side)) for side in (1, 3))


def stem(b, gain=1):
    return b.conv(FIRST * gain).activation("relu")


def gated(b):
    """Its gate closes as the position gets smaller."""
    gate = b.branch().apply("abs").reduce("max", (0, 1, 2)).add(1e-12).apply("log").activation("sigmoid")
    return b.conv(FIRST, np.ones(8)).mul(gate).conv(SECOND)


def divided(b):
    b = stem(b).conv(SECOND)
    return b.apply("div", b.branch().apply("abs").reduce("max", (0, 1, 2)).add(1e-35)).add(0.1)


def tower(b):
    for _ in range(4):
        with b.residual():
            stem(b, 0.03).conv(FIRST)
    return b


NETWORKS = {
    "tiny results": lambda b: stem(b).conv(SECOND),
    "zero biases": lambda b: b.conv(FIRST, np.zeros(8)).activation("relu6").conv(SECOND, np.zeros(8)),
    "a narrow place": lambda b: stem(b, 1e-3).conv(SECOND * 1e3),
    "a normalisation": lambda b: stem(b).conv(SECOND).reshape(200).rms_norm(epsilon=1e-20).add(0.1),
    "a usual epsilon": lambda b: stem(b).conv(SECOND).reshape(200).rms_norm(epsilon=1e-6),
    "a square": lambda b: stem(b.branch()).mul(stem(b)).conv(SECOND),
    "a large epsilon": lambda b: b.rms_norm(epsilon=1e4).conv(SECOND),
    "a flag that is not set": lambda b: b.add(b.branch().apply("greater", 100).cast(np.float32)).conv(SECOND),
    "a gate": gated,
    "a division": divided,
    "a tower": tower,
}


def network(name):
    return NETWORKS[name](clpool.Builder((8, 5, 5), "x")).output("y").build()


def positions():
    return np.float32(np.random.default_rng(1).normal(size=(8, 5, 5)) * np.reshape(SIZES, (-1, 1, 1, 1)))


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("name", NETWORKS)
def test_a_position_of_any_size_is_right_or_marked(target, name):
    net, x = network(name), positions()
    got, expected = run_on(target, net, x, "fp16")["y"], net.reference(x)["y"]
    marked = np.isnan(got).all(axis=tuple(range(1, got.ndim)))
    assert not marked[0]
    assert not marked[3] or name in ("a narrow place", "a square", "a large epsilon")
    assert not marked[1] or name == "a gate"
    assert marked.any()
    assert max(error(*pair, "fp16") for pair in zip(got[~marked], expected[~marked], strict=True)) < 1e-2


@pytest.mark.parametrize("target", TARGETS[::3], ids=str)
def test_one_small_row_is_marked_where_a_normalisation_would_make_it_full_size(target):
    net = stem(clpool.Builder((8, 5, 5), "x")).conv(FIRST).rms_norm(axes=0, epsilon=1e-20).output("y").build()
    x = positions()[[0, 0, 0, 0]]
    x[1:, :, 2, 2] *= [[1e-6], [1e-9], [0]]
    assert np.isnan(run_on(target, net, x, "fp16")["y"]).any(axis=(1, 2, 3)).tolist() == [False, True, True, False]


@pytest.mark.parametrize("name", ["builtin:chess-2x32", "builtin:go9-2x16"])
def test_a_network_with_biases_has_no_alarm(name):
    assert underflow_alarms(simplify(clpool.load(name)._graph), 1) == []


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_pool_answers_small_positions_and_judges_each_version_by_its_own_weights(device):
    runtime_for(Target("pocl" if device == "cpu" else device))

    def scaled(size, last=1):
        return (
            stem(clpool.Builder((8, 5, 5), "x"), size**0.5)
            .conv(SECOND * size**0.5)
            .conv(FIRST * last)
            .output("y")
            .build()
        )

    net, x = scaled(1), positions()
    with clpool.BlockingPool(net, devices=device, precision="fp16", max_batch=16, queues=1) as pool:
        for got, expected in zip(pool.forward(x)["y"], net.reference(x)["y"], strict=True):
            assert error(got, expected, "fp16") < 1e-2
        for net in scaled(1e5, last=0.01), scaled(3e-5):
            pool.swap(net)
            assert_close(pool.forward(x[:1]), net.reference(x[:1]), "fp16")


def assert_right_or_marked(target, net, x, marked):
    got, expected = run_on(target, net, x, "fp16")["y"], net.reference(x)["y"]
    assert np.isnan(got).reshape(len(got), -1).any(axis=1).tolist() == marked
    sound = ~np.array(marked)
    assert max(error(*pair, "fp16") for pair in zip(got[sound], expected[sound], strict=True)) < 1e-2


@pytest.mark.parametrize("target", TARGETS[::3], ids=str)
@pytest.mark.parametrize("layers", [1, 5], ids=["once", "as a mask does"])
def test_a_tiny_plane_that_multiplies_every_channel_is_marked(target, layers):
    b = clpool.Builder((8, 5, 5), "x")
    gate = b.input((1, 5, 5), "gate")
    for _ in range(layers):
        b.conv(FIRST, np.ones(8)).mul(gate)
    net = b.conv(SECOND).output("y").build()
    x = {"x": positions()[[0, 0, 0]], "gate": np.ones((3, 1, 5, 5)) * np.reshape([1, 1e-7, 0], (3, 1, 1, 1))}
    assert_right_or_marked(target, net, x, [False, True, False])


@pytest.mark.parametrize("target", TARGETS[::3], ids=str)
def test_a_tiny_row_of_an_embedding_is_marked_and_other_tables_have_no_alarm(target):
    table = np.random.default_rng(0).normal(size=(40, 200))
    table[0] = 0
    at = clpool.Builder(1, "move", np.int64)
    net = at.constant(table, name="table").gather(at).reshape(8, 5, 5).conv(SECOND).output("y").build()
    assert underflow_alarms(simplify(net._graph), 1) == []
    table[2:4] *= [[1e-7], [1e-12]]
    moves = {"move": np.arange(4)[:, None]}
    assert_right_or_marked(target, net.with_weights({"table": table}), moves, [False, False, True, True])
