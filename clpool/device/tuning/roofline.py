"""Measures a device's best arithmetic and memory rates, to set a profile against."""

import time
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from clpool.compiler.function import kernel_text
from clpool.compiler.targets.base import Target
from clpool.device.runtime import Runtime

_SECONDS = 0.3  # long enough for a GPU to settle at its power limit


def measure_roofline(runtime: Runtime, target: Target) -> tuple[float, float]:
    """Floating-point operations a second, and bytes read plus bytes written a second."""
    caps, queue = runtime.caps, cl.CommandQueue(runtime.context)
    size = min(256 << 20, 1 << runtime.device.max_mem_alloc_size.bit_length() - 2)
    noise = np.resize(np.random.default_rng(0).random(1 << 16, np.float32), size // 4)
    source = cl.Buffer(runtime.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=noise)
    destination = cl.Buffer(runtime.context, cl.mem_flags.READ_WRITE, size)
    threads = 1 if caps.is_cpu else min(256, 1 << caps.max_threads.bit_length() - 1)

    def runs_a_second(items: int, headers: Sequence[str], **macros: object) -> float:
        lines = [f"#define {name} {value}" for name, value in {"THREADS": threads, **macros}.items()]
        text = "\n".join([*lines, *map(kernel_text, [*headers, "limits.cl"])])
        kernel = cl.Kernel(runtime.programs[text], "run")
        kernel.set_args(source, destination)
        cl.enqueue_nd_range_kernel(queue, kernel, (items,), (threads,)).wait()
        started, runs = time.perf_counter(), 0
        while time.perf_counter() < started + _SECONDS:
            for _ in range(4):
                cl.enqueue_nd_range_kernel(queue, kernel, (items,), (threads,))
            queue.finish()
            runs += 4
        return runs / (time.perf_counter() - started)

    items, rounds = 16 * caps.compute_units * threads, 1 << 14 if caps.is_cpu else 1 << 11
    peak = target.peak_kernel()
    flops = peak.flops * runs_a_second(items, target.headers + peak.headers, ROUNDS=rounds, **peak.macros)
    span = 1 << 12 if caps.is_cpu else 1
    return flops * items * rounds, 2 * size * runs_a_second(size // 16 // span, ["common.cl"], COPY=1, ROUNDS=span)
