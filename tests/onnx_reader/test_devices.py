"""The node tests, the exporters' idioms and the light models, compiled and run on OpenCL devices.

Building programs takes most of the time, so many node cases share one graph.
"""

import os

import numpy as np
import pytest

from clpool.network.graph import Graph
from clpool.network.network import Network
from tests.onnx_reader.exports import EXPORTS
from tests.onnx_reader.light import LIGHT_MODELS, light_case
from tests.onnx_reader.models import Model, assert_close, onnx_runtime, random_inputs, read
from tests.onnx_reader.node_cases import agrees, as_position, cases, excluded
from tests.runtimes import TARGETS, Target, long_case, run_on, runtime_for, target  # noqa: F401

GROUPS = 16
QUICK_TARGETS = [x for x in TARGETS if x.device != "pocl" or os.environ.get("CLPOOL_TEST_FULL")]
"""PoCL takes minutes to build these tests' kernels."""


@pytest.fixture(params=QUICK_TARGETS, ids=str)
def quick_target(request):
    runtime_for(request.param)
    return request.param


def merged(mappings):
    return {f"{key}/{name}": value for key, mapping in mappings.items() for name, value in mapping.items()}


def test_one_node_case_of_each_operator(quick_target):
    last = {case.operator: name for name, case in cases().items() if not excluded(name)}
    check_node_cases(quick_target, last.values())


@pytest.mark.long
@pytest.mark.parametrize("group", range(GROUPS))
def test_node_cases(quick_target, group):
    names = [name for name in cases() if not excluded(name)]
    check_node_cases(quick_target, names[len(names) * group // GROUPS : len(names) * (group + 1) // GROUPS])


def check_node_cases(where, names):
    nets, inputs, expected = {}, {}, {}
    for name in names:
        nets[name], inputs[name], expected[name] = as_position(cases()[name])
    sides = (merged({name: getattr(net._graph, side) for name, net in nets.items()}) for side in ("inputs", "outputs"))
    # The case is the second position, after one with its elements in reverse.
    rows = {name: np.concatenate([np.flip(array), array]) for name, array in merged(inputs).items()}
    actual = run_on(where, Network(Graph(*sides), "node cases"), rows)
    wrong = [
        name
        for name, outputs in expected.items()
        if not all(agrees(cases()[name], actual[f"{name}/{output}"][1:], array) for output, array in outputs.items())
    ]
    assert wrong == []


def run_export(where, export, precision):
    proto = export("N")
    net = read(proto)
    inputs = random_inputs(net, 5)
    return run_on(where, net, inputs, precision), onnx_runtime(proto, inputs)


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("where", [long_case(x) if x == Target("pocl") else x for x in TARGETS], ids=str)
def test_exports(where, export):
    runtime_for(where)
    assert_close(*run_export(where, export, "fp32"))


@pytest.mark.parametrize("export", EXPORTS)
def test_exports_in_fp16(quick_target, export):
    """Only float outputs count: rounding may flip a comparison."""
    results = run_export(quick_target, export, "fp16")
    assert_close(*({name: a for name, a in each.items() if a.dtype.kind == "f"} for each in results), "fp16")


@pytest.mark.parametrize("name", [LIGHT_MODELS[0], *map(long_case, LIGHT_MODELS[1:])])
def test_light_models(quick_target, name):
    net, inputs, expected = light_case(name)
    assert_close(run_on(quick_target, net, inputs), expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_indices_of_maxima_that_were_computed_on_the_way(target, precision):  # noqa: F811
    """They come from comparing with the maximum, so both sides must be rounded alike."""
    m = Model()
    x = m.input(2, 4, 4)
    best = m.ArgMax(m.Flatten(m.Add(m.Mul(x, 0.37), 0.1)), axis=1)
    proto = m.proto(best, m.MaxPool(m.Add(m.Mul(x, 0.73), 0.1), kernel_shape=[2, 2], outputs=2)[1])
    net = read(proto)
    far_apart = m.rng.permuted(np.tile(np.arange(32, dtype=np.float32), (5, 1)), axis=1).reshape(5, 2, 4, 4)
    actual = run_on(target, net, far_apart, precision)
    for name, expected in onnx_runtime(proto, {x: far_apart}).items():
        np.testing.assert_array_equal(actual[name], expected % 32, name)
