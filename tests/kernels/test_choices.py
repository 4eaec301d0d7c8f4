"""Whatever the tuner may choose must compute the same."""

import pytest

from clpool.compiler.compile import Compiler
from tests.kernels.cases import sheet, tower
from tests.runtimes import NO_WGMMA, Target, assert_close, run_on, runtime_for


@pytest.mark.parametrize(
    ("target", "precision", "limit", "channels", "most"),
    [
        (Target("intel", "cpu"), "fp32", 8, 32, 3),
        (Target("intel", "portable"), "fp32", 8, 32, 2),
        (Target("gpu", "portable"), "fp32", 64, 48, 6),
        (Target("gpu", "matrix"), "fp16", 256, 96, 8),
        (Target("gpu", "nvidia"), "fp16", 4, 48, 6),
        (Target("gpu", "nvidia"), "fp16", 256, 64, 4),
        (Target("gpu", "nvidia"), "fp16", 256, 160, 6),
        (Target("gpu", "nvidia", NO_WGMMA), "fp16", 16, 160, 4),
    ],
    ids=str,
)
@pytest.mark.long
def test_other_candidates_for_the_weightiest_choices(target, precision, limit, channels, most):
    cases = sheet(tower, channels, (6, 7), 1)
    net, inputs = cases.network(), cases.draw(limit - 1)
    expected = net.reference(inputs)
    choices = Compiler(net._graph, runtime_for(target).caps, precision, target.kernels).plan([limit], {}).choices
    tunings = [{subject: name} for subject, names in list(choices.items())[:3] for name in names[1:most]]
    assert len(tunings) > 1
    for tuning in tunings:
        assert_close(run_on(target, net, inputs, precision, limit=limit, tuning=tuning), expected, precision)


@pytest.mark.parametrize(("device", "width"), [("intel", 8), pytest.param("pocl", 16, marks=pytest.mark.long)])
def test_a_cpu_keeps_a_large_networks_weights_half_transformed(monkeypatch, device, width):
    target, cases = Target(device, "cpu", (("vector_width", width),)), sheet(tower, 44, (6, 7), 1)
    net, inputs, caps = cases.network(), cases.draw(5), runtime_for(target).caps
    usual = Compiler(net._graph, caps, "fp32").plan([5], {})
    monkeypatch.setattr("clpool.compiler.targets.cpu.target._AMPLE_WEIGHTS", 0)
    assert Compiler(net._graph, caps, "fp32").plan([5], {}).weight_bytes < 0.7 * usual.weight_bytes
    assert_close(run_on(target, net, inputs), net.reference(inputs))
