"""Each vendor's matrix instruction in software, under that vendor's own code in kernels/matrix/."""

from dataclasses import replace
from pathlib import Path

from clpool.compiler.targets.matrix.capabilities import DPAS8, DPAS16, FRAGMENTS, RDNA3, RDNA4
from clpool.compiler.targets.nvidia.capabilities import MMA
from clpool.compiler.targets.portable.capabilities import INTEL_GPU_ACCUMULATORS
from tests.runtimes import Target

FOLDER = Path(__file__).parent / "emulated"
UNITS = {
    RDNA3: (32, ["wmma.cl", "wmma_rdna3.cl"]),
    RDNA4: (32, ["wmma.cl", "wmma_rdna4.cl"]),
    DPAS8: (8, ["dpas.cl"]),
    DPAS16: (16, ["dpas.cl"]),
    MMA: (32, ["mma.cl"]),
}
"""Each one's sub-group size, and the files that emulate it."""


def emulated(unit, device="intel", vendors_file=None):
    """A target whose unit has the emulation's files round the vendor's own, or round one that replaces it."""
    (size, files), fragments = UNITS[unit], FRAGMENTS[unit.instruction]
    unit = replace(unit, instruction=f"emulated {unit.instruction} on {device} {vendors_file or ''}".strip())
    before = [FOLDER / name for name in (f"on_{device}.cl", "common.cl", *files)]
    headers = *before, vendors_file or fragments.headers[-1], FOLDER / "last.cl"
    FRAGMENTS[unit.instruction] = fragments._replace(headers=tuple(map(str, headers)))
    accumulators = 64 if size == 32 else INTEL_GPU_ACCUMULATORS
    caps = {"matrix_unit": unit, "subgroup_size": size, "max_accumulators": accumulators}
    return Target(device, "matrix", tuple(caps.items()))


ON_CPU = [emulated(unit) for unit in UNITS]
ON_GPU = [emulated(unit, "gpu") for unit in UNITS if unit != MMA]
