"""What the compiler makes of a graph. No device is needed: one is described to it."""

from dataclasses import replace

import numpy as np
import pytest

import clpool
from clpool.compiler.compile import Compiler
from clpool.compiler.passes import simplify
from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets.nvidia.capabilities import MMA, WGMMA
from clpool.network import layers
from clpool.network.graph import constant
from clpool.network.network import Network
from clpool.network.pointwise import Apply
from clpool.network.reductions import Attention, Softmax
from tests.kernels.cases import Sheet, sheet, tower, transformer
from tests.runtimes import assert_close

HOPPER = DeviceCaps(False, 132, 226 << 10, 1024, 1, matrix_unit=WGMMA)
LESSER_CARD = replace(HOPPER, matrix_unit=MMA, local_bytes=47 << 10)
PLAIN_GPU = DeviceCaps(False, 40, 32 << 10, 256, 1)
CPU = DeviceCaps(True, 8, 1 << 20, 4096, 8)


def plan_of(net, caps, limit, precision="fp16", **tuning):
    return Compiler(net._graph, caps, precision).plan([limit], tuning)


def launches(net, caps, limit):
    return plan_of(net, caps, limit).schedules[0].launches


def launched_as(strategy, net, caps, limit):
    """A tuning that picks the first launch strategy whose name starts so."""
    key, names = next(item for item in plan_of(net, caps, limit).choices.items() if "launches" in item[0])
    return {key: next(name for name in names if name.startswith(strategy))}


def simplified(s):
    """The operators that are left, once it is shown that they compute the same."""
    net, inputs = s.network(), s.draw(2)
    graph = simplify(net._graph)
    assert_close(Network(graph, "").reference(inputs), net.reference(inputs))
    return [tensor.op for tensor in graph.tensors if tensor.op and not tensor.static]


def test_batch_norm_folds_into_the_layer_before_it():
    s = Sheet()
    for name, y in (("conv", s.conv(s.input(3, 4, 4), 6)), ("dense", s.dense(s.input(5), 6))):
        s[name] = layers.batch_norm(y, s.weights(6), np.full(6, 2.0), s.weights(6), s.weights(6))
    assert [op for op in simplified(s) if isinstance(op, Apply)] == [Apply("add")] * 2


def test_a_result_that_is_read_twice_is_not_rescaled():
    s = Sheet()
    s["raw"] = y = s.conv(s.input(3, 4, 4), 6)
    s["scaled"] = layers.mul(y, 3)
    assert len(simplified(s)) == 3


def test_activations_and_attention_are_recognised_when_spelled_out():
    s = Sheet()
    x, q, k, v = s.input(5), s.input(2, 6, 4), s.input(2, 4, 7), s.input(2, 7, 3)
    s["silu"] = layers.mul(layers.apply("sigmoid", x), x)
    s["mish"] = layers.mul(x, layers.apply("tanh", layers.apply("softplus", x)))
    s["mixed"] = layers.matmul(Softmax(2)(layers.add(s.input(7), layers.div(layers.matmul(q, k), 2))), v)
    assert {Apply("silu"), Apply("mish"), Attention(0.5)} <= set(simplified(s))


def test_bias_skip_and_activation_cost_no_launch():
    deep, shallow = (launches(clpool.load(f"builtin:go-{n}x32"), PLAIN_GPU, 64) for n in (5, 2))
    assert len(deep) - len(shallow) == 2 * 3
    assert len({launch.source for launch in deep}) == len({launch.source for launch in shallow})


def test_layers_share_kernels_though_a_later_schedule_packs_their_weights_anew():
    def kernels(blocks):
        net = clpool.load(f"builtin:go-{blocks}x256")
        plan = Compiler(net._graph, HOPPER, "fp16").plan([1, 256], launched_as("small steps", net, HOPPER, 256))
        return {launch.source for launch in plan.schedules[-1].launches}

    assert kernels(3) == kernels(1)


@pytest.mark.parametrize("caps", [HOPPER, PLAIN_GPU, CPU])
def test_a_quick_plan_has_one_schedule_and_a_program_for_each_shape_of_layer(caps):
    def quick(blocks):
        compiler = Compiler(clpool.load(f"builtin:go-{blocks}x96")._graph, caps, "fp16", quick=True)
        (schedule,) = compiler.plan(compiler.batch_limits(256), {}).schedules
        return schedule.launches

    deep, shallow = quick(5), quick(2)
    assert len(deep) - len(shallow) == 2 * 3
    assert {launch.source for launch in deep} == {launch.source for launch in shallow}


def test_a_portable_transformer_block_has_one_launch_each_for_its_projections_and_its_attention():
    labels = [launch.label for launch in launches(sheet(transformer).network(), PLAIN_GPU, 64)]
    assert [label for label in labels if "conv1x1" in label] == ["conv1x1 40>192"]
    assert sum("attention" in label for label in labels) == 3
    assert not any("matmul" in label for label in labels)


def test_one_launch_does_winograds_transforms_between_two_layers():
    labels = [launch.label for launch in launches(clpool.load("builtin:go-2x96"), PLAIN_GPU, 64)]
    assert [labels.count(f"winograd {step}") for step in ("in", "out and in", "out")] == [1, 3, 1]


def test_buffers_are_reused_whatever_the_depth():
    deep, shallow = (plan_of(clpool.load(f"builtin:go-{n}x32"), PLAIN_GPU, 64) for n in (9, 2))
    assert deep.buffer_bytes == shallow.buffer_bytes


@pytest.mark.parametrize(("caps", "limit"), [(HOPPER, 1), (HOPPER, 256), (CPU, 64)])
def test_a_tower_with_masks_pooling_and_gates_shares_one_launch(caps, limit):
    first, *rest = launches(sheet(tower, 64, (8, 8), 4).network(), caps, limit)
    assert "8 x conv3x3 64>64" in first.label
    assert not any("conv" in launch.label for launch in rest)


def test_a_deep_chain_is_a_loop():
    deep, shallow = (launches(sheet(tower, 32, (8, 8), n).network(), CPU, 64)[0].source for n in (20, 8))
    assert deep.count("GROUP_BARRIER;") == shallow.count("GROUP_BARRIER;")


@pytest.mark.parametrize("caps", [HOPPER, PLAIN_GPU, CPU])
def test_source_depends_on_neither_the_names_nor_the_values_of_weights(caps):
    def sources(name, value):
        s = Sheet()
        y = layers.reshape(s.conv(s.input(3, 4, 4), 1), -1)
        s[name] = layers.add(y, constant(np.array([value]), name))
        return [launch.source for launch in launches(s.network(), caps, 4)]

    assert sources("bias", 1.0) == sources('*/ #error "', 2.0)


@pytest.mark.parametrize(
    ("caps", "precision", "family", "instruction"),
    [
        (HOPPER, "fp16", "nvidia", "#define SHAPE "),
        (LESSER_CARD, "fp16", "nvidia", "#define LOAD_EARLY "),
        (replace(HOPPER, matrix_unit=None), "fp16", "portable", "TILE_DEPTH"),
        (HOPPER, "fp32", "portable", "TILE_DEPTH"),
        (CPU, "fp32", "cpu", "float8"),
    ],
)
def test_a_device_gets_the_best_family_that_it_can_run(caps, precision, family, instruction):
    plan = plan_of(clpool.load("builtin:go-1x256"), caps, 64, precision)
    assert plan.target == family
    assert any(instruction in launch.source for launch in plan.schedules[0].launches)


def test_a_family_that_the_device_cannot_run_is_refused_by_name():
    with pytest.raises(clpool.DeviceError, match=r"'nvidia' cannot run.*cpu, portable"):
        Compiler(clpool.load("builtin:go-1x8")._graph, CPU, "fp32", "nvidia")


def test_a_tuning_changes_the_plan_and_an_unknown_candidate_does_not():
    net = clpool.load("builtin:go-1x256")
    usual = plan_of(net, HOPPER, 256)
    subject, names = next(item for item in usual.choices.items() if "launches" not in item[0])
    assert plan_of(net, HOPPER, 256, **{subject: names[1]}).schedules != usual.schedules
    assert plan_of(net, HOPPER, 256, **{subject: "no such tile"}).schedules == usual.schedules


def test_a_batch_just_past_a_full_wave_keeps_the_tile_of_the_batch_before_it():
    compiler = Compiler(clpool.load("builtin:chess-20x256")._graph, HOPPER, "fp16")
    following = next(limit for limit in compiler.batch_limits(256) if limit > 128)
    choices = compiler.plan([128, following], {}).choices
    assert len({choices[f"batch {limit}: conv3x3 256>256, 1 x 64 rows"][0] for limit in (128, following)}) == 1
