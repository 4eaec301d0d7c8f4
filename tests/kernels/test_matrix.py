"""The matrix target: each vendor's code under an emulation of its instruction, and which device gets which."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import clpool
from clpool.compiler.compile import Compiler
from clpool.compiler.function import kernel_text
from clpool.compiler.targets import choose_target, probe_capabilities
from clpool.compiler.targets.matrix.capabilities import DPAS8, DPAS16, FRAGMENTS, RDNA3, RDNA4
from clpool.compiler.targets.nvidia.capabilities import MMA, TURING_MMA
from clpool.network import layers
from clpool.network.accuracy import error
from clpool.network.reductions import Attention
from tests.compiler.test_plans import HOPPER, PLAIN_GPU
from tests.kernels.cases import SHEETS, Sheet, convolutions, products, sheet, transformer
from tests.kernels.emulation import ON_CPU, emulated
from tests.kernels.test_operators import check
from tests.runtimes import Target, assert_close, run_on, runtime_for

DPAS_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"


def both_kernels(s):
    """A convolution and an attention, with nothing a whole number of fragments."""
    y = layers.transpose(layers.reshape(s.conv(s.input(5, 5, 7), 72), 3, 24, 35), 0, 2, 1)
    q, k, v = (layers.take(y, range(i, i + 1)) for i in range(3))
    s["y"] = Attention(0.5)(q, k, v, s.input(1, 35, 35))


@pytest.mark.parametrize("target", ON_CPU, ids=str)
@pytest.mark.parametrize("headroom", [False, True])
def test_each_vendors_code_matches_the_reference(target, headroom):
    check(sheet(both_kernels), target, "fp16", rows=2, headroom=headroom)


@pytest.mark.long
@pytest.mark.parametrize("target", ON_CPU, ids=str)
@pytest.mark.parametrize("fill", SHEETS)
def test_every_operator_under_emulation(fill, target):
    check(sheet(fill), target, "fp16")


@pytest.mark.parametrize("caps", [(), (("matrix_unit", TURING_MMA),)], ids=["own", "turing"])
@pytest.mark.parametrize("fill", [convolutions, products, transformer])
def test_a_large_batch_on_a_gpu(fill, caps):
    check(sheet(fill), Target("gpu", "matrix", caps), "fp16", rows=251, limit=256)


@pytest.mark.parametrize("target", [Target("gpu", "matrix"), Target("gpu", "portable")], ids=str)
@pytest.mark.parametrize("keys", [1, 33, 200])
def test_every_tile_of_attention(target, keys):
    """Scores spread widely, so rows' peaks keep rising, and the first keys are masked."""
    s = Sheet()
    mask = np.where(np.arange(keys) < keys // 2, -np.inf, 0)
    s["y"] = Attention(2)(s.input(4, 140, 24), s.input(2, keys, 24), s.input(2, keys, 40), layers.tensor(mask))
    net, inputs = s.network(), s.draw(5)
    choices = Compiler(net._graph, runtime_for(target).caps, "fp16", target.kernels).plan([256], {}).choices
    (key,) = [key for key in choices if key.startswith("batch 256: attention")]
    for tile in choices[key]:
        results = run_on(target, net, inputs, "fp16", limit=256, tuning={key: tile})
        assert_close(results, net.reference(inputs), "fp16")


def test_the_sub_group_sizes_of_intels_runtime_are_read():
    runtime = runtime_for(Target("intel"))
    from clpool.device.probe import _Probes

    assert {8, 16} <= set(_Probes(runtime.context, runtime.programs).subgroup_sizes())


@pytest.mark.parametrize(
    ("unit", "right", "wrong"),
    [
        (RDNA3, "lane % 2 * 8 + lane % 16 / 2", "lane % 16"),  # the rows of RDNA 4's result
        (RDNA3, "(uint8)(other, own)", "(uint8)(own, other)"),  # halves of the wave that differ
        (RDNA4, "as_half8(right), as_half8(left)", "as_half8(left), as_half8(right)"),
        (DPAS8, "at[lane * 2], at[lane * 2 + 1]", "at[lane * 2 + 1], at[lane * 2]"),
        (DPAS16, "intel_sub_group_block_read_us8((local const ushort *)at)", "at[lane]"),
        (MMA, "(uint4)(a.x, b.x, a.y, b.y)", "(uint4)(a.x, a.y, b.x, b.y)"),
    ],
)
def test_a_wrong_layout_gives_wrong_results(unit, right, wrong, tmp_path):
    text = kernel_text(FRAGMENTS[unit.instruction].headers[-1])
    assert right in text
    (changed := tmp_path / "vendor.cl").write_text(text.replace(right, wrong))
    cases = sheet(both_kernels)
    net, inputs = cases.network(), cases.draw(2)
    results = run_on(emulated(unit, vendors_file=changed), net, inputs, "fp16")
    assert error(results["y"], net.reference(inputs)["y"], "fp16") > 0.1


@pytest.mark.parametrize(
    ("name", "extensions", "sizes", "unit", "subgroup_size"),
    [
        ("gfx1100", [], [], RDNA3, 32),
        ("gfx1151:xnack-", [], [], RDNA3, 32),
        ("gfx1201", [], [], RDNA4, 32),
        ("gfx1030", [], [], None, 32),
        ("Intel(R) Arc(TM) A770 Graphics", [DPAS_EXTENSION], [8, 16, 32], DPAS8, 8),
        ("Intel(R) Arc(TM) B580 Graphics", [DPAS_EXTENSION], [16, 32], DPAS16, 16),
        ("Intel(R) Iris(R) Xe Graphics", [], [8, 16, 32], None, 32),
    ],
)
def test_a_device_is_given_its_unit_and_auto_does_not_take_it_untried(name, extensions, sizes, unit, subgroup_size):
    device = SimpleNamespace(name=name, extensions=extensions, subgroup_sizes=lambda: sizes, query=lambda *_: None)
    caps = probe_capabilities(PLAIN_GPU, device)
    assert (caps.matrix_unit, caps.subgroup_size) == (unit, subgroup_size)
    assert choose_target(caps, "fp16", "auto", False).name == "portable"


@pytest.mark.parametrize("limit", [1, 256])
def test_its_kernels_need_only_32_kb_and_one_vendors_instruction(limit):
    for net in sheet(transformer).network(), clpool.load("builtin:go-1x192"):
        (schedule,) = Compiler(net._graph, HOPPER, "fp16", "matrix").plan([limit], {}).schedules
        on_unit = [launch.source for launch in schedule.launches if re.match("conv|attention", launch.label)]
        assert on_unit
        for source in on_unit:
            assert 16 * int(re.search(r"local uint4 memory\[(\d+)\]", source)[1]) <= 32 << 10
            assert "mma.sync" in source
            assert not re.search("ldmatrix|cp.async", source)


def test_a_head_too_wide_for_the_registers_is_spelled_out():
    s = Sheet()
    s["y"] = Attention(0.1)(*(s.input(1, 4, 512) for _ in range(3)))
    plan = Compiler(s.network()._graph, replace(PLAIN_GPU, matrix_unit=RDNA3), "fp16", "matrix").plan([1], {})
    assert sum("matmul" in launch.label for launch in plan.schedules[0].launches) == 2
