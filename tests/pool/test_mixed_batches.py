"""One batch holds requests of different input types, sizes and wanted outputs."""

import numpy as np
import pytest

import clpool
from tests.pool.helpers import frozen

WIDTH = 520
LARGE = 100_000
OUTPUTS = [None, ["sum"], ["large"], ["total", "sum"], ["large", "total"]]


def network():
    builder = clpool.Builder(WIDTH, "a")
    builder.add(builder.input(WIDTH, "b").mul(3.0)).output("sum")
    return builder.reduce("sum", 0).output("total").apply("greater", LARGE).output("large").build()


def values(rng, dtype, shape):
    """With fractions that a narrower type would lose."""
    if dtype is bool:
        return rng.random(shape) < 0.5
    return (rng.integers(200, size=shape) + {np.uint8: 0, np.float16: 0.25, np.float32: 2**-10}[dtype]).astype(dtype)


@pytest.mark.parametrize(("devices", "cache_bytes"), [("numpy", 0), ("numpy", 1 << 20), ("cpu", 0)])
async def test_each_request_gets_its_own_outputs_from_its_own_values(devices, cache_bytes):
    if devices == "cpu" and not any(device.working and device.type == "cpu" for device in clpool.devices()):
        pytest.skip("needs an OpenCL runtime for the CPU")
    rng = np.random.default_rng(0)
    async with clpool.open_pool(network(), devices=devices, max_batch=128, cache_bytes=cache_bytes) as pool:
        for types in [np.uint8, bool], [np.uint8, np.float16], [np.float32], [bool, np.uint8, np.float16, np.float32]:
            sent, before = [], pool.statistics().batches
            with frozen(pool):
                for _ in range(40):
                    shape = [(WIDTH,), (WIDTH,), (1, WIDTH), (3, WIDTH), (40, WIDTH)][rng.integers(5)]
                    inputs = {name: values(rng, types[rng.integers(len(types))], shape) for name in "ab"}
                    outputs = OUTPUTS[rng.integers(len(OUTPUTS))]
                    sent.append((inputs, outputs, pool.submit_nowait(inputs, outputs=outputs)))
            for inputs, outputs, ticket in sent:
                result, both = await ticket.result(), inputs["a"].astype(float) + 3 * inputs["b"].astype(float)
                expected = {"sum": both, "total": both.sum(-1), "large": both.sum(-1) > LARGE}
                assert list(result) == (outputs or list(expected))
                for name, y in result.items():
                    assert y.shape == expected[name].shape
                    np.testing.assert_allclose(y, expected[name], rtol=1e-4 if name == "total" else 0)
            assert pool.statistics().batches - before < len(sent)
        assert pool.statistics().retried == 0
