"""Overflow, masks, rounding, and devices with small work-groups."""

import numpy as np
import pytest

from clpool.compiler.compile import Compiler
from clpool.network import layers
from clpool.network.arrays import suspect_rows
from clpool.network.reductions import Softmax
from tests.compiler.test_plans import CPU, HOPPER, PLAIN_GPU, launches
from tests.kernels.cases import Sheet, sheet, tower
from tests.kernels.test_operators import check
from tests.runtimes import Target, assert_close, run_on

IN_FP16 = [
    Target("intel", "cpu"),
    Target("intel", "portable"),
    *(Target("gpu", name) for name in ("portable", "matrix", "nvidia")),
]


def amplifier(sign=1):
    """Its second layer gives 72,000 in the middle of a full board, and under 10,000 for one stone."""
    s = Sheet()
    y = layers.conv(s.input(8, 5, 5), np.full((8, 8, 3, 3), 10.0))
    y = layers.conv(y, np.full((8, 8, 3, 3), sign * 100 / 72))
    y = layers.conv(y, np.full((8, 8, 1, 1), 1e-4))
    boards = np.zeros((3, 8, 5, 5), np.float32)
    boards[:, 0, 2, 2] = boards[1] = 1
    return s, y, boards


@pytest.mark.parametrize("target", IN_FP16, ids=str)
@pytest.mark.parametrize("hiding", ["tanh", "relu", "comparison"])
def test_an_overflow_is_nan_in_that_position_alone(target, hiding):
    s, y, boards = amplifier(-1 if hiding == "relu" else 1)
    s["y"] = (
        layers.cast(layers.apply("less", y, 0.3), np.float32) if hiding == "comparison" else layers.apply(hiding, y)
    )
    net = s.network()
    got = run_on(target, net, boards, "fp16")["y"]
    assert [bool(np.isnan(position).any()) for position in got] == [False, True, False]
    np.testing.assert_allclose(got[::2], net.reference(boards[::2])["y"], rtol=5e-3)


@pytest.mark.parametrize("target", IN_FP16, ids=str)
def test_headroom_keeps_large_activations_in_fp16(target):
    s, s["y"], boards = amplifier()
    assert_close(run_on(target, s.network(), boards, "fp16", headroom=True), s.network().reference(boards), "fp16")
    check(sheet(tower, 16, (6, 7), 1), target, "fp16", headroom=True)


@pytest.mark.parametrize("target", IN_FP16[::3], ids=str)
@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_a_mask_is_no_overflow(target, fill):
    s = Sheet()
    logits, legal = layers.reshape(s.conv(s.input(3, 8, 8), 73), -1), s.input(4672, dtype=bool)
    s["masked"] = masked = layers.apply("where", legal, logits, fill)
    s["policy"] = Softmax(0)(masked)
    net, inputs = s.network(), s.draw(2)
    got = run_on(target, net, inputs, "fp16")
    assert (got["masked"][~inputs["x1"]] == np.float32(fill)).all()
    np.testing.assert_allclose(got["policy"], net.reference(inputs)["policy"], rtol=0.02)


@pytest.mark.parametrize("target", IN_FP16[::3], ids=str)
def test_an_input_that_a_layer_reads_in_fp16_reaches_a_rounding_whole(target):
    s = Sheet()
    x = s.input(8, 5, 5)
    s["y"], s["whole"] = s.conv(x, 8), layers.cast(x, np.int32)
    assert (run_on(target, s.network(), np.full((1, 8, 5, 5), 3001, np.float32), "fp16")["whole"] == 3001).all()


@pytest.mark.parametrize("target", IN_FP16[::3], ids=str)
def test_an_overflow_marks_a_position_whose_outputs_are_all_integers(target):
    s, y, boards = amplifier()
    s["y"] = layers.apply("less", y, 0.3)
    assert suspect_rows(run_on(target, s.network(), boards, "fp16")["y"], False).tolist() == [False, True, False]


@pytest.mark.parametrize("caps", [CPU, PLAIN_GPU, HOPPER])
def test_winograd_is_not_used_where_its_error_would_show(caps):
    def saves(ending):
        s = Sheet()
        s["y"] = ending(s.conv(layers.apply("relu", s.conv(s.input(256, 18, 18), 256)), 256))
        return any(x.executed_flops < x.flops for x in launches(s.network(), caps, 256))

    assert saves(lambda y: layers.apply("tanh", layers.reduce("mean", y, [1, 2])))
    assert not saves(lambda y: layers.apply("floor", layers.reduce("sum", y, [1, 2])))
    assert not saves(lambda y: layers.cast(y, np.int32))
    assert saves(lambda y: layers.apply("tanh", y)) == (caps is HOPPER)  # whose F(2, 3) errs no more than fp16 does


@pytest.mark.parametrize("target", [Target("intel"), Target("pocl"), Target("gpu")], ids=str)
def test_whole_quotients_and_roots_are_exact_and_the_sign_of_nan_is_nan(target):
    s = Sheet()
    x, y = s.input(1000), s.input(1000)
    s["quotient"], s["root"] = layers.div(layers.mul(x, y), y), layers.apply("sqrt", layers.mul(x, x))
    s["sign"], s["infinite"] = (
        layers.apply("sign", layers.apply("sqrt", layers.sub(x, 5000))),
        layers.div(y, layers.sub(x, x)),
    )
    whole = np.random.default_rng(0).integers(1, 4000, (2, 8, 1000)).astype(np.float32)
    got = run_on(target, s.network(), {"x0": whole[0], "x1": whole[1]})
    assert (got["quotient"] == whole[0]).all()
    assert (got["root"] == whole[0]).all()
    assert np.isnan(got["sign"]).all()
    assert np.isposinf(got["infinite"]).all()


@pytest.mark.parametrize("caps", [(("max_threads", 1),), (("max_threads", 24), ("local_bytes", 1024))], ids=str)
def test_portable_kernels_fit_small_work_groups(caps):
    check(sheet(tower, 8, (3, 4), 1), Target("intel", "portable", caps), "fp32")


def heads(s, count):
    x = s.input(16)
    for i in range(count):
        s[f"head {i}"] = s.dense(x, 3)


def test_like_heads_are_one_loop():
    (launch,) = Compiler(sheet(heads, 40).network()._graph, CPU, "fp32").plan([4], {}).schedules[0].launches
    assert launch.source.count("GROUP_BARRIER;") == 1
    check(sheet(heads, 40), Target("intel"), "fp32")
