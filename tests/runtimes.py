"""Runs networks in this process on real OpenCL devices, with no pool in between."""

import os
import warnings
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

from clpool.compiler.targets import TARGETS as KINDS
from clpool.compiler.targets.nvidia.capabilities import MMA
from clpool.device.drivers import driver_environment
from clpool.network.accuracy import TOLERANCE, error
from clpool.network.arrays import check_inputs

PLATFORMS = {"pocl": "Portable Computing Language", "intel": "Intel(R) OpenCL", "oclgrind": "Oclgrind"}
WHAT_IS_NEEDED = {
    "pocl": "PoCL",
    "intel": "Intel's CPU runtime (the cpu extra)",
    "gpu": "a GPU",
    "oclgrind": "oclgrind",
}


@dataclass(frozen=True)
class Target:
    device: str
    kernels: str = "auto"
    caps: tuple = ()
    """Pairs that make the device look like a lesser one."""

    def __str__(self):
        caps = [getattr(value, "instruction", f"{name}={value}") for name, value in self.caps]
        return "-".join([self.device, self.kernels, *caps])


TARGETS = [Target("pocl"), Target("intel"), Target("gpu")]
NO_WGMMA = (("matrix_unit", MMA),)


def long_case(*values):
    """A test's parameters, for a case that the default run leaves out."""
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    runtime_for(request.param)
    return request.param


@cache
def _open(device, caps):
    os.environ.update(driver_environment())
    import pyopencl as cl

    from clpool.device.runtime import Runtime

    try:
        found = [d for platform in cl.get_platforms() for d in platform.get_devices()]
    except cl.Error:
        return None
    for candidate in found:
        name = candidate.platform.name
        is_gpu = candidate.type & cl.device_type.GPU and name != PLATFORMS["oclgrind"]
        if is_gpu if device == "gpu" else name == PLATFORMS[device]:
            runtime = Runtime(candidate)
            runtime.caps = replace(runtime.caps, **dict(caps))
            return runtime
    return None


def runtime_for(target):
    if (runtime := _open(target.device, ())) is None:
        pytest.skip(f"needs {WHAT_IS_NEEDED[target.device]}")
    needs = "nvidia" if "matrix_unit" in dict(target.caps) else target.kernels  # only its cards can pose as others
    if target.device == "gpu" and needs in KINDS and not KINDS[needs].runs_on(runtime.caps):
        pytest.skip(f"needs a GPU that can run the {needs} kernels")
    return _open(target.device, target.caps)


def run_on(target, net, inputs, precision="fp32", *, limit=None, tuning=None, **options):
    """The network's outputs, from the schedule for batches of `limit`, or of just these inputs."""
    runtime = runtime_for(target)
    from clpool.compiler.compile import Compiler
    from clpool.device.executor import Loaded

    arrays, rows, single = check_inputs(net.inputs, inputs)
    plan = Compiler(net._graph, runtime.caps, precision, target.kernels, **options).plan([limit or rows], tuning or {})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Non-empty compiler output")
        executor = Loaded(runtime.context, runtime.programs, plan).executor()
    for buffer in executor._buffers:  # all ones is a NaN in both precisions: reading what nothing wrote will show
        import pyopencl as cl

        cl.enqueue_fill_buffer(executor._queue, buffer, np.uint8(255), 0, buffer.size)
    results = {name: np.empty((rows, *spec.shape), spec.dtype) for name, spec in net.outputs.items()}
    executor.start([np.ascontiguousarray(array) for array in arrays], list(results.values()))
    executor.wait()
    return {name: array[0, ...] for name, array in results.items()} if single else results


def assert_close(actual, expected, precision="fp32"):
    errors = {name: error(actual[name], expected[name], precision) for name in expected}
    assert {name: e for name, e in errors.items() if not e <= TOLERANCE[precision]} == {}
