"""Finds out what a device can do. Whatever its documents do not promise is tried, and checked, before it is used."""

import ctypes
from collections.abc import Collection

import numpy as np
import pyopencl as cl

from clpool.compiler.compile import Compiler
from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets import probe_capabilities
from clpool.device.executor import Loaded
from clpool.device.programs import Programs
from clpool.errors import DeviceError
from clpool.ipc import opencl
from clpool.network import layers
from clpool.network.accuracy import TOLERANCE, error
from clpool.network.graph import Graph, evaluate, placeholder

_SUB_GROUP_SIZES_INTEL = 0x4108  # which pyopencl does not know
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
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        vector_width=device.native_vector_width_float,
    )
    return probe_capabilities(caps, _Probes(context, programs))


class _Probes:
    def __init__(self, context: cl.Context, programs: Programs) -> None:
        self._context = context
        self._programs = programs
        (self._device,) = context.devices
        self.name = self._device.name
        self.extensions: Collection[str] = self._device.extensions.split()

    def subgroup_sizes(self) -> list[int]:
        sizes, get_info = (ctypes.c_size_t * 16)(), opencl.loader(cl._cl.__file__).clGetDeviceInfo
        get_info.argtypes = (ctypes.c_void_p, ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p)
        get_info(self._device.int_ptr, _SUB_GROUP_SIZES_INTEL, ctypes.sizeof(sizes), sizes, None)
        return [size for size in sizes if size]

    def query(self, name: str, extension: str | None = None) -> int | None:
        return int(getattr(self._device, name)) if extension in (None, *self.extensions) else None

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
        try:
            check_product(self._context, self._programs, caps, "auto")
        except DeviceError:
            return False
        return True


def check_product(context: cl.Context, programs: Programs, caps: DeviceCaps, target: str) -> None:
    """Raises DeviceError unless the target builds a small convolution in fp16, and computes it right."""
    rng, x = np.random.default_rng(0), placeholder((32, 5, 5))
    y = layers.conv(x, rng.standard_normal((32, 32, 3, 3)))
    given, got = rng.random((1, *x.shape), np.float32), np.zeros((1, *y.shape), np.float32)
    plan = Compiler(Graph({"x": x}, {"y": y}), caps, "fp16", target).plan([1], {})
    executor = Loaded(context, programs, plan).executor()
    executor.start([given], [got])
    executor.wait()
    if not (found := error(got, evaluate([y], {x: given})[0], "fp16")) < TOLERANCE["fp16"]:
        raise DeviceError(f"a known product came out wrong, with a relative error of {found:.2g}")
