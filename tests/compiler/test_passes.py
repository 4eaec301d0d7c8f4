import numpy as np
import pytest

import clpool
from clpool.compiler.passes import simplify

ROUNDER = 12582912.0  # adding this to a float32 rounds it to a whole number


def simplified(network):
    return clpool.Network(simplify(network._graph), "simplified")


def counts():
    return clpool.Builder((3,), "x").dense(np.float32([[1, 2, 0], [0, 7, 1], [5, 0, 3]]))


@pytest.mark.parametrize(
    "builder",
    [
        counts().add(ROUNDER).apply("sub", ROUNDER),
        counts().add(0.4).add(ROUNDER).apply("sub", ROUNDER),
        counts().add(ROUNDER).mul(0.3),
        counts().mul(1e30).mul(1e30).apply("min", 1.0),
        counts().apply("div", 0.0).apply("max", 0.0).apply("min", 1.0),
        counts().mul(10.0).apply("div", 41.0).apply("floor"),
        counts().mul(10.0).apply("div", 41.0).cast(np.int32),
    ],
)
def test_folding_keeps_rounding_overflow_and_exact_quotients(builder):
    network = builder.output("y").build()
    x = np.random.default_rng(0).integers(-400, 400, (2000, 3)).astype(np.float32) / 10
    for inputs in (x, np.round(x)):
        np.testing.assert_array_equal(simplified(network).reference(inputs)["y"], network.reference(inputs)["y"])


def test_ordinary_scales_and_shifts_still_fold():
    network = counts().add(1.0).mul(np.float32([0.5, 0, 30])).add(-2.0).apply("div", 4.0).output("y").build()
    computed = [t.op for t in simplify(network._graph).tensors if t.op and not t.static]
    assert [op.function for op in computed if hasattr(op, "function")] == ["add"]
