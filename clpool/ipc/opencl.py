"""Where each operating system keeps its OpenCL runtimes, and how to get one."""

import ctypes
import os
import sys
from pathlib import Path

INTEL_LIBRARY = "intelocl64.dll" if sys.platform == "win32" else "libintelocl.so"

if sys.platform == "win32":
    NONE_LISTED = "no runtime could be loaded from a display driver, the registry or OCL_ICD_FILENAMES"
    INSTALL_ADVICE = (
        'For a GPU, install the driver from its vendor. For the CPU, run `pip install "clpool[cpu]"` on x86-64;'
        " a process that runs as administrator does not see that runtime."
    )
elif sys.platform == "darwin":
    NONE_LISTED = "the system's OpenCL framework lists none"
    INSTALL_ADVICE = "macOS has its own OpenCL runtime, but a virtual machine may have no device for it."
else:
    NONE_LISTED = "no runtime could be loaded from /etc/OpenCL/vendors, $OCL_ICD_VENDORS or $OCL_ICD_FILENAMES"
    INSTALL_ADVICE = (
        "For a GPU, install its vendor's driver with OpenCL support (in a container, also its file in"
        " /etc/OpenCL/vendors). For the CPU, run `pip install 'clpool[cpu]'` on x86-64, or install PoCL"
        " (`apt install pocl-opencl-icd`). With OCL_ICD_DEBUG=7, `clinfo` tells why an installed runtime is skipped."
    )


def tools_path(intel_library: str | None) -> str:
    """What drivers need on PATH. PoCL aborts without `ld`, and Intel's runtime for Windows loads libraries by name."""
    return os.path.dirname(intel_library or "") if sys.platform == "win32" else os.defpath


def loader(extension: str) -> ctypes.CDLL:
    """The OpenCL library that pyopencl's `extension` module is linked to."""
    if sys.platform == "win32":  # which does not look for a name in a library's dependencies
        bundled = Path(extension).parents[1].glob("pyopencl.libs/opencl-*.dll")
        return ctypes.WinDLL(str(next(bundled, "OpenCL.dll")))
    return ctypes.CDLL(extension)
