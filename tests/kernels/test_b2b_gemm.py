"""Hopper's back-to-back GEMMs: which ops join, what stays on the chip, and what they compute."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from clpool.compiler.compile import Compiler
from clpool.compiler.targets.nvidia.b2b_fusion import BackToBack, fuse
from clpool.compiler.targets.nvidia.capabilities import GEFORCE_MMA
from clpool.network import layers
from clpool.network.reductions import Attention, Normalize
from tests.compiler.test_plans import HOPPER, plan_of
from tests.kernels.cases import sheet
from tests.runtimes import Target, assert_close, run_on, runtime_for

NVIDIA = Target("gpu", "nvidia")
TOKENS = 81
LIMIT = 512


def norm(s, x, center=False):
    y = layers.mul(Normalize((1,), 1e-5, center)(x), s.weights(x.shape[1], scale=0.7))
    return layers.add(y, s.weights(x.shape[1], scale=0.3)) if center else y


def attend(s, x):
    heads = (layers.transpose(layers.reshape(s.dense(x, x.shape[1]), TOKENS, -1, 32), 1, 0, 2) for _ in range(3))
    return s.dense(layers.reshape(layers.transpose(Attention(0.05)(*heads), 1, 0, 2), *x.shape), x.shape[1])


def swiglu(s, x, hidden):
    return s.dense(layers.mul(layers.apply("silu", s.dense(x, hidden)), s.dense(x, hidden)), x.shape[1])


def nested(s, width=192, hidden=512):
    """KataGo's transformer: pre-norm layers inside bottlenecks, with a mask."""
    mask = s.input(TOKENS, 1)
    trunk = layers.add(s.dense(s.input(TOKENS, 20), 2 * width), s.input(2 * width))
    for _ in range(2):
        x = s.dense(layers.mul(layers.apply("silu", trunk), layers.apply("sigmoid", mask)), width)
        x = layers.add(x, attend(s, norm(s, x)))
        x = layers.add(x, swiglu(s, norm(s, x), hidden))
        trunk = layers.add(trunk, s.dense(layers.apply("silu", x), 2 * width))
    s["y"] = trunk


def wide(s):
    nested(s, 384, 1152)


def ragged(s):
    """Depths that end half-way through a step, and a hidden layer that is no multiple of a step."""
    nested(s, 96, 352)


def flat(s, width=128):
    """With no bottleneck, the norms read the trunk."""
    x = layers.add(s.dense(s.input(TOKENS, 20), width), s.input(width))
    x = layers.add(x, attend(s, norm(s, x)))
    s["y"] = norm(s, layers.add(x, swiglu(s, norm(s, x), 384)))


def post_norm(s, width=256):
    x = s.dense(s.input(TOKENS, 64), width)
    x = norm(s, layers.add(x, attend(s, x)), center=True)
    s["y"] = norm(s, layers.add(x, s.dense(layers.apply("mish", s.dense(x, 1024)), width)), center=True)


def tangled(s):
    """Results that are outputs too, that others read, or that an epilogue reads from other rows."""
    a = layers.apply("relu", s.dense(s.input(64, 64), 64))
    b = s["b"] = layers.apply("relu", s.dense(a, 128))
    c = layers.apply("tanh", s.dense(b, 64))
    d = layers.add(s.dense(c, 64), layers.transpose(c, 1, 0))
    gate = s["gate"] = layers.apply("sigmoid", s.dense(d, 128))
    s["y"] = s.dense(layers.mul(gate, s.dense(d, 128)), 32)
    s["z"] = s.dense(layers.add(a, c), 3)


def transposed(s):
    """A result that is stored across its rows, with padding that the next layer reads."""
    x = s.dense(layers.apply("relu", s.dense(s.input(TOKENS, 64), 128)), 64)
    s["y"] = s.dense(layers.transpose(layers.apply("relu", x), 1, 0), 8)


CASES = [
    *((fill, 256) for fill in (nested, wide, ragged, flat, post_norm, tangled, transposed)),
    (nested, 384),
    (tangled, 128),
]


def fused(fill, threads=256):
    ops = Compiler(sheet(fill).network()._graph, HOPPER, "fp16")._lowered.ops
    return [op for op in fuse(ops, threads, HOPPER.local_bytes) if isinstance(op.anchor, BackToBack)]


def strategies(net, caps, limit):
    return next(item for item in plan_of(net, caps, limit).choices.items() if "launches" in item[0])


def run_fused(net, inputs, threads, **options):
    """On the schedule for a batch so large that every run is worth fusing."""
    key, names = strategies(net, runtime_for(NVIDIA).caps, LIMIT)
    if (name := f"back-to-back GEMMs, {threads} threads") not in names:
        pytest.skip("needs a GPU with wgmma")
    return run_on(NVIDIA, net, inputs, "fp16", limit=LIMIT, tuning={key: name}, **options)


def fused_launches(net, threads, limit):
    key, _ = strategies(net, HOPPER, limit)
    (schedule,) = plan_of(net, HOPPER, limit, **{key: f"back-to-back GEMMs, {threads} threads"}).schedules
    return [launch for launch in schedule.launches if " + " in launch.label]


def test_all_between_two_attentions_is_one_op_that_stores_no_hidden_layer():
    _, between, _ = fused(nested)
    assert len(between.anchor.ops) == 9
    assert [buffer.extent for buffer in between.writes()] == [192, 384, 192, 576]  # skip connections, and Q, K and V


def test_a_hidden_layer_that_does_not_fit_is_stored_once():
    _, between, *_ = fused(wide)
    assert [buffer.extent for buffer in between.writes()] == [384, 1152, 768, 768]


@pytest.mark.parametrize("fill", [flat, tangled])
def test_the_two_products_of_a_fused_mlp_differ_in_width_since_ptxas_would_confuse_their_registers(fill):
    pairs = [pair for op in fused(fill) for pair in pairwise(op.anchor.layers) if pair[1].fed]
    assert pairs
    assert all(hidden.columns * len(hidden.ops) != following.columns for hidden, following in pairs)


def test_a_run_ends_where_a_row_needs_other_rows():
    assert [op.label.count("matmul") for op in fused(tangled)] == [3, 2, 2]


def test_a_norm_of_values_that_need_fp32_is_left_alone():
    def fill(s, compared):
        x = s.dense(s.input(TOKENS, 64), 64)
        s["y"] = s.dense(s.dense(norm(s, x), 64), 64)
        if compared:
            s["positive"] = layers.apply("less", x, 0)

    assert ["norm" in op.label for op in fused(lambda s: fill(s, False))] == [True]
    assert ["norm" in op.label for op in fused(lambda s: fill(s, True))] == [False]


def test_layers_with_few_rows_stay_apart():
    def fill(s):
        nested(s)
        s["z"] = s.dense(layers.apply("relu", s.dense(s.input(2048), 256)), 2048)

    assert any("2048" in op.label for op in fused(fill))
    labels = [launch.label for launch in fused_launches(sheet(fill).network(), 256, 256)]
    assert labels
    assert not any("2048" in label for label in labels)


def test_a_persistent_kernel_runs_until_the_launches_would_outlast_the_hosts_time_for_them():
    net = sheet(ragged).network()
    assert [strategies(net, HOPPER, limit)[1][0].split(",")[0] for limit in (128, LIMIT)] == [
        "persistent",
        "back-to-back GEMMs",
    ]


def test_schedules_share_their_programs():
    net = sheet(wide).network()
    middle, large = ({launch.source for launch in fused_launches(net, 256, limit)} for limit in (192, 512))
    assert middle == large != set()


def test_cards_without_wgmma_fuse_nothing():
    _, names = strategies(sheet(nested).network(), replace(HOPPER, matrix_unit=GEFORCE_MMA), LIMIT)
    assert not any("back-to-back" in name for name in names)


@pytest.mark.parametrize(("fill", "threads"), CASES)
def test_the_cases_are_fused(fill, threads):
    assert len(fused_launches(sheet(fill).network(), threads, LIMIT)) == len(fused(fill, threads)) > 0


@pytest.mark.parametrize(("fill", "threads"), CASES)
def test_back_to_back_on_tensor_cores(fill, threads):
    runtime_for(NVIDIA)
    cases = sheet(fill)
    net, few = cases.network(), cases.draw(3)
    inputs, expected = (
        {name: np.resize(x, (101, *x.shape[1:])) for name, x in arrays.items()} for arrays in (few, net.reference(few))
    )
    assert_close(run_fused(net, inputs, threads), expected, "fp16")


def test_an_overflow_in_a_hidden_layer_on_tensor_cores_marks_its_own_position():
    def fill(s):
        s["y"] = layers.apply("tanh", layers.mul(swiglu(s, s.dense(s.input(TOKENS, 64), 64), 256), 1e-5))

    cases = sheet(fill)
    net, inputs = cases.network(), cases.draw(3)
    inputs["x0"][1] *= 150
    y = run_fused(net, inputs, 256)["y"]
    assert [np.isnan(position).any() for position in y] == [False, True, False]
    assert_close(run_fused(net, inputs, 256, headroom=True), net.reference(inputs), "fp16")


def test_norms_with_headroom_on_tensor_cores():
    cases = sheet(flat)
    net, inputs = cases.network(), cases.draw(2)
    assert_close(run_fused(net, inputs, 256, headroom=True), net.reference(inputs), "fp16")
