"""Starts child processes with the environment that OpenCL drivers need."""

import os
from importlib import metadata

from clpool.device.disk import writable_folder
from clpool.ipc import opencl
from clpool.ipc.subprocess import Child, working_folder

BUILD_OPTIONS = ["-cl-std=CL1.2", "-w"]  # some drivers print their warnings on the host's standard error

_PATH_VARIABLES = ("CLPOOL_CACHE", "POCL_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TMPDIR")
_SEARCH_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES")


def start_driver_process(function: str) -> Child:
    """A child process that runs `function` and may import pyopencl.

    It works in the root folder: the host may delete its own, and PoCL's compiler fails in a deleted one.
    """
    variables = _absolute_paths() | driver_environment()
    # To sort platforms, the loader starts every driver: one that crashes there would hide all the others.
    variables["OCL_ICD_PLATFORM_SORT"] = os.environ.get("OCL_ICD_PLATFORM_SORT", "none")
    variables["PYTHONWARNINGS"] = "ignore"  # the host's setting may turn a library's warning into an error
    tools = opencl.tools_path(_intel_runtime())
    variables["PATH"] = os.pathsep.join(filter(None, [variables.get("PATH"), tools]))
    return Child(function, variables, folder=os.sep)


def _absolute_paths() -> dict[str, str]:
    """The variables that may hold paths relative to the working directory."""
    here = working_folder()

    def absolute(entry: str) -> str:
        path = os.path.join(here, entry)
        return path if entry and os.path.exists(path) else entry  # the loader also takes a bare library name

    variables = {name: os.path.join(here, os.environ[name]) for name in _PATH_VARIABLES if os.environ.get(name)}
    for name in _SEARCH_VARIABLES:
        if entries := os.environ.get(name):
            variables[name] = os.pathsep.join(map(absolute, entries.split(os.pathsep)))
    return variables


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
    if not os.access(os.path.expanduser("~"), os.W_OK):  # NVIDIA's driver would compile every binary anew
        wanted["CUDA_CACHE_PATH"] = os.path.join(working_folder(), writable_folder(), "nvidia")
    variables = {name: value for name, value in wanted.items() if name not in os.environ}
    if os.environ.get("OCL_ICD_FILENAMES") == "":  # pyopencl's loader overruns its heap on an empty list
        variables["OCL_ICD_FILENAMES"] = os.devnull
    return variables


def _intel_runtime() -> str | None:
    """The library of the `cpu` extra, which the ICD loader cannot find unaided."""
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    return next((os.path.normpath(str(file.locate())) for file in files if file.name == opencl.INTEL_LIBRARY), None)
