"""Finds out what a device can do. Whatever its documents do not promise is tried, and checked, before it is used."""

import numpy as np
import pyopencl as cl

from clpool.compiler.compile import Compiler
from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets import probe_capabilities
from clpool.device.executor import Loaded
from clpool.device.programs import Programs
from clpool.errors import DeviceError
from clpool.network import layers
from clpool.network.accuracy import TOLERANCE, error
from clpool.network.graph import Graph, evaluate, placeholder

_LOCAL_PROBE = """
kernel void run(global uint *sums) {
    local uint words[WORDS];
    const uint lane = get_local_id(0);
    for (uint i = lane; i < WORDS; i += 32) words[i] = i;
    barrier(CLK_LOCAL_MEM_FENCE);
    sums[lane] = 0;
    for (uint i = 31 - lane; i < WORDS; i += 32) sums[lane] += words[i] == i;
}
"""


def probe(context: cl.Context, programs: Programs) -> DeviceCaps:
    (device,) = context.devices
    caps = DeviceCaps(
        is_cpu=bool(device.type & cl.device_type.CPU) and not device.type & cl.device_type.GPU,
        compute_units=device.max_compute_units,
        local_bytes=min(device.local_mem_size, 1 << 20),
        max_threads=device.max_work_group_size,
        vector_width=device.native_vector_width_float,
    )
    return probe_capabilities(caps, _Probes(context, programs))


class _Probes:
    def __init__(self, context: cl.Context, programs: Programs) -> None:
        self._context = context
        self._programs = programs

    def query(self, name: str, extension: str | None = None) -> int | None:
        (device,) = self._context.devices
        return int(getattr(device, name)) if extension in (None, *device.extensions.split()) else None

    def holds(self, local_bytes: int) -> bool:
        try:
            kernel = cl.Kernel(self._programs[f"#define WORDS {local_bytes // 4}\n{_LOCAL_PROBE}"], "run")
            queue, sums = cl.CommandQueue(self._context), np.zeros(32, np.uint32)
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, sums.nbytes)
            kernel.set_arg(0, buffer)
            cl.enqueue_nd_range_kernel(queue, kernel, (32,), (32,))
            cl.enqueue_copy(queue, sums, buffer)
        except (cl.Error, DeviceError):
            return False
        return int(sums.sum()) == local_bytes // 4

    def multiplies(self, caps: DeviceCaps) -> bool:
        rng, x = np.random.default_rng(0), placeholder((32, 5, 5))
        y = layers.conv(x, rng.standard_normal((32, 32, 3, 3)))
        given, got = rng.random((1, *x.shape), np.float32), np.zeros((1, *y.shape), np.float32)
        try:
            plan = Compiler(Graph({"x": x}, {"y": y}), caps, "fp16", "auto").plan([1], {})
            executor = Loaded(self._context, self._programs, plan).executor()
            executor.start([given], [got])
            executor.wait()
        except DeviceError:
            return False
        return error(got, evaluate([y], {x: given})[0], "fp16") < TOLERANCE["fp16"]
