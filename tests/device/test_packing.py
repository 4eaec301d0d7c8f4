from dataclasses import replace

import numpy as np
import pytest

import clpool
from clpool.compiler.compile import Compiler
from clpool.compiler.plan import Constant
from clpool.compiler.targets.nvidia.capabilities import GEFORCE_MMA
from clpool.compiler.weights import Weights
from clpool.network.graph import constant
from tests.compiler.test_plans import CPU, HOPPER, PLAIN_GPU
from tests.runtimes import Target, runtime_for

RNG = np.random.default_rng(0)
DEVICES = pytest.mark.parametrize("device", ["pocl", "gpu"])


def packed_both_ways(device, constants, tensors):
    import pyopencl as cl

    from clpool.device import packing

    runtime = runtime_for(Target(device))
    queue, size = cl.CommandQueue(runtime.context), max(c.offset + c.bytes for c in constants)
    for pack, more in (packing.pack_on_host, ()), (packing.pack_on_device, [runtime.programs]):
        data = np.full(size, 0xAB, np.uint8)
        buffer = cl.Buffer(runtime.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
        pack(queue, buffer, constants, tensors, *more)
        cl.enqueue_copy(queue, data, buffer)
        yield [data[c.offset : c.offset + c.bytes].view(c.dtype) for c in constants]


@DEVICES
@pytest.mark.parametrize(
    ("caps", "kernels"),
    [
        (HOPPER, "nvidia"),
        (replace(HOPPER, matrix_unit=GEFORCE_MMA), "nvidia"),
        (HOPPER, "matrix"),
        (PLAIN_GPU, "portable"),
        (CPU, "cpu"),
    ],
)
def test_the_kernel_packs_each_targets_weights_as_numpy_does(monkeypatch, device, caps, kernels):
    monkeypatch.setattr("clpool.device.packing._CHUNK_BYTES", 100_000)
    monkeypatch.setattr("clpool.device.packing._LAUNCH_ITEMS", 1 << 12)
    builder = clpool.Builder((150, 8, 8)).conv(RNG.normal(size=(140, 150, 3, 3)), RNG.normal(size=140), padding=1)
    net = (
        builder.conv(RNG.normal(size=(5, 140, 1, 1)))
        .reshape(320)
        .dense(RNG.normal(size=(111, 320)))
        .output("y")
        .build()
    )
    plan = Compiler(net._graph, caps, "fp16", kernels).plan([1, 256], {})
    for expected, got in zip(*packed_both_ways(device, plan.constants, plan.tensors), strict=True):
        np.testing.assert_allclose(got, expected, rtol=np.finfo(got.dtype).eps, atol=1e-5)


@DEVICES
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int32", "int64", "float32"])
def test_any_type_in_any_memory_order_is_packed(device, dtype):
    values = RNG.integers(-(2**40), 2**40, (4, 5, 6)).astype(dtype)
    views = [
        values,
        values.transpose(1, 2, 0),
        values[::-1, ::2],
        np.broadcast_to(values[0], (3, 5, 6)),
        values[0, 0, 0],
    ]
    packings = [Weights(i, x.shape).move_axis(0, -1).pad(7, 8) for i, x in enumerate(views[:-1])] + [Weights(4, ())]
    constants = [Constant(i << 12, dtype, weights) for i, weights in enumerate(packings)]
    expected = [
        np.pad(y := np.moveaxis(x, 0, -1), [(0, 0), (0, 7 - y.shape[1]), (0, 8 - y.shape[2])]) for x in views[:-1]
    ]
    for got in packed_both_ways(device, constants, list(map(constant, views))):
        np.testing.assert_equal(got, [x.ravel() for x in [*expected, views[-1]]])
