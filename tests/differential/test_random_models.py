"""The short form of scripts/fuzz_graphs.py."""

import pytest

from tests.differential.compare import differences
from tests.runtimes import Target, run_on, runtime_for


def test_the_reference_agrees_with_onnx_runtime():
    results = [differences(seed) for seed in range(100, 130)]
    assert [text for found, _ in results for text in found] == []
    assert sum(compared for _, compared in results) > 100


def check(seed, target, precision):
    runtime_for(target)
    found, compared = differences(seed, lambda net, inputs: run_on(target, net, inputs, precision), precision)
    assert found == []
    assert compared >= 4


@pytest.mark.parametrize(
    ("seed", "kernels", "precision"),
    [(0, "cpu", "fp32"), (1, "cpu", "fp32"), (2, "cpu", "fp16"), (3, "portable", "fp32"), (4, "portable", "fp16")],
)
def test_a_cpu_agrees_with_both(seed, kernels, precision):
    check(seed, Target("intel", kernels), precision)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("seed", range(4))
def test_a_gpu_agrees_with_both(seed, precision):
    check(seed, Target("gpu"), precision)
