"""Starts child processes with the environment variables that OpenCL drivers need."""

import os
from importlib import metadata

from clpool.ipc.child import Child


def start_driver_process(function: str) -> Child:
    """A child process that runs `function` and may import pyopencl."""
    # To sort platforms, the loader starts every driver: one that crashes there would hide all the others.
    sorting = {"OCL_ICD_PLATFORM_SORT": os.environ.get("OCL_ICD_PLATFORM_SORT", "none")}
    return Child(function, sorting | driver_environment())


def driver_environment() -> dict[str, str]:
    """Variables to set on top of the present environment. What the user has set stays."""
    wanted = {
        # pyopencl's own disk caches fail on a stale lock or a read-only folder; clpool caches binaries itself.
        "PYOPENCL_NO_CACHE": "1",
        # PoCL would compile each kernel twice: for its binary, and at the first launch for that work-group size.
        "POCL_WORK_GROUP_SPECIALIZATION": "0",
        # The CPU kernels keep their scratch in local memory, of which Intel's runtime offers 256 KB by default.
        "CL_CONFIG_CPU_FORCE_LOCAL_MEM_SIZE": "1MB",
    }
    if indices := os.environ.get("HIP_VISIBLE_DEVICES"):  # how Ray assigns AMD's GPUs, whose OpenCL does not read it
        wanted["GPU_DEVICE_ORDINAL"] = indices
    if library := _intel_runtime():
        wanted["OCL_ICD_FILENAMES"] = library
    return {name: value for name, value in wanted.items() if name not in os.environ}


def _intel_runtime() -> str | None:
    """The library of the `cpu` extra, which the ICD loader cannot find unaided."""
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    return next((os.path.normpath(str(file.locate())) for file in files if file.name == "libintelocl.so"), None)
