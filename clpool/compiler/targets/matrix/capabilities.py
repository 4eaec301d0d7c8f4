"""Which matrix unit a Radeon or an Intel GPU should have, and the fragments that each unit works on.

Nothing is built here, since a compiler might crash on it. The claim is tried in another process; see device/contest.py.
"""

import re
from dataclasses import replace
from typing import NamedTuple, Self

from clpool.compiler.ops import ceil_div
from clpool.compiler.plan import DeviceCaps, MatrixUnit
from clpool.compiler.targets.base import Probes
from clpool.compiler.targets.nvidia.capabilities import MMA, TURING_MMA, WGMMA

# AMD's compute unit, as OpenCL counts them, is a work-group processor. Intel's is one vector engine.
RDNA3 = MatrixUnit("wmma.rdna3", 1024)
RDNA4 = MatrixUnit("wmma.rdna4", 2048)
DPAS8 = MatrixUnit("dpas.8", 256)
DPAS16 = MatrixUnit("dpas.16", 512)

_MOST_THREADS = 256
_MOST_SCRATCH = 32 << 10  # what OpenCL promises of any GPU


class Fragments(NamedTuple):
    """One implementation of kernels/matrix/common.cl."""

    headers: tuple[str, ...]
    m: int
    n: int
    k: int
    left_registers: int
    """What a lane holds of one left fragment."""
    sharing: int = 1
    """The compute units that make a core: they share one local memory, and run a work-group together."""

    @property
    def macros(self) -> dict[str, int]:
        return {"FRAGMENT_M": self.m, "FRAGMENT_N": self.n, "FRAGMENT_K": self.k}


class Core(NamedTuple):
    """What the choice of a tile depends on."""

    fragments: Fragments
    subgroup_size: int
    registers: int
    """What a work-item can spend on sums and operands. scripts/platforms/compile.py shows that they do not spill."""
    threads: int
    scratch: int
    rate: int
    cores: int
    """In the whole device."""

    @classmethod
    def of(cls, caps: DeviceCaps) -> Self:
        assert caps.matrix_unit is not None
        fragments = FRAGMENTS[caps.matrix_unit.instruction]
        threads, scratch = min(_MOST_THREADS, caps.max_threads), min(_MOST_SCRATCH, caps.local_bytes)
        rate, count = caps.matrix_unit.rate * fragments.sharing, ceil_div(caps.compute_units, fragments.sharing)
        return cls(fragments, caps.subgroup_size, 5 * caps.max_accumulators // 2, threads, scratch, rate, count)


_MMA = Fragments(("nvidia/mma.cl", "matrix/mma.cl"), 16, 32, 32, 8)
FRAGMENTS = {
    RDNA3.instruction: Fragments(("matrix/wmma_rdna3.cl",), 16, 16, 16, 8),
    RDNA4.instruction: Fragments(("matrix/wmma_rdna4.cl",), 16, 16, 16, 4),
    DPAS8.instruction: Fragments(("matrix/dpas8.cl",), 8, 8, 16, 8, sharing=16),
    DPAS16.instruction: Fragments(("matrix/dpas16.cl",), 16, 8, 16, 8, sharing=8),
    **{unit.instruction: _MMA for unit in (WGMMA, MMA, TURING_MMA)},
}

_RADEONS = {r"gfx11[05]\w\b": RDNA3, r"gfx120\w\b": RDNA4}
_INTEL_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"
_INTEL_UNITS = {8: DPAS8, 16: DPAS16}


def probe(caps: DeviceCaps, device: Probes) -> DeviceCaps:
    """AMD's drivers name a device for its architecture. Intel's instruction needs the smallest sub-group."""
    for pattern, unit in _RADEONS.items():
        if re.match(pattern, device.name):
            return replace(caps, matrix_unit=unit, subgroup_size=32)
    if _INTEL_EXTENSION in device.extensions and (size := min(device.subgroup_sizes(), default=0)) in _INTEL_UNITS:
        return replace(caps, matrix_unit=_INTEL_UNITS[size], subgroup_size=size)
    return caps
