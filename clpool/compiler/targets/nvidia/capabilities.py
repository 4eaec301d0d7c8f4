"""What each generation of NVIDIA's cards should be able to do. Each claim is tried before it is used."""

from dataclasses import replace
from typing import NamedTuple

from clpool.compiler.plan import DeviceCaps, MatrixUnit
from clpool.compiler.targets.base import Probes

Generation = tuple[int, int]
"""A compute capability."""

_FIRST_GENERATION: Generation = 7, 5
"""Turing, the first with ldmatrix."""

_EXTENSION = "cl_nv_device_attribute_query"
_LOCAL_KB = {(7, 5): 62, (8, 0): 162, (8, 7): 162, (9, 0): 226, (10, 0): 226}
_USUAL_LOCAL_KB = 98
_FULL_RATE = (8, 0), (8, 7), (9, 0), (10, 0)

WGMMA = MatrixUnit("wgmma", 4096)
"""Hopper's, which works once the PTX is retargeted. Hopper has MMA too."""
MMA = MatrixUnit("mma.m16n8k16", 2048)
"""At the rate of warps that also load their operands."""
GEFORCE_MMA = replace(MMA, rate=512)
TURING_MMA = MatrixUnit("mma.m16n8k8", 512)
"""Turing also lacks cp.async."""


class Card(NamedTuple):
    """What the choice of a layer's tile depends on."""

    compute_units: int
    wgmma: bool
    tensor_rate: int


def probe(caps: DeviceCaps, device: Probes) -> DeviceCaps:
    """Another vendor's device keeps the capabilities that it came with."""
    major, minor = (device.query(f"compute_capability_{part}_nv", _EXTENSION) or 0 for part in ("major", "minor"))
    if (generation := (major, minor)) < _FIRST_GENERATION:
        return caps
    large = local_bytes(generation)
    caps = replace(caps, local_bytes=large if device.holds(large) else caps.local_bytes - 1024)
    return next(filter(device.multiplies, with_tensor_cores(caps, generation)), caps)


def local_bytes(generation: Generation) -> int:
    """The driver reports 48 KB, but a static array may be nearly as large as the multiprocessor's whole memory."""
    return _LOCAL_KB.get(generation, _USUAL_LOCAL_KB) << 10


def with_tensor_cores(caps: DeviceCaps, generation: Generation) -> list[DeviceCaps]:
    """Best first."""
    units = [MMA if generation in _FULL_RATE else GEFORCE_MMA if generation >= (8, 0) else TURING_MMA]
    return [replace(caps, matrix_unit=unit) for unit in ([WGMMA, *units] if generation == (9, 0) else units)]
