"""What each generation of NVIDIA's cards should be able to do. Each claim is tried before it is used."""

from dataclasses import replace

from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets.base import Probes

Generation = tuple[int, int]
"""A compute capability."""

_FIRST_GENERATION: Generation = 7, 5
"""Turing, the first with ldmatrix."""

_EXTENSION = "cl_nv_device_attribute_query"
_LOCAL_KB = {(7, 5): 62, (8, 0): 162, (8, 7): 162, (9, 0): 226, (10, 0): 226}
_USUAL_LOCAL_KB = 98
MMA_RATE = 2048
"""The most operations a cycle that mma.sync sustains with fp32 sums, in warps that also load their operands."""
_GEFORCE_MMA_RATE = 512
_FULL_RATE = (8, 0), (8, 7), (9, 0), (10, 0)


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
    rate = MMA_RATE if generation in _FULL_RATE else _GEFORCE_MMA_RATE
    mma = replace(caps, mma=True, async_copy=generation >= (8, 0), tensor_rate=rate)
    return [replace(caps, mma=True, wgmma=True), mma] if generation == (9, 0) else [mma]
