"""What the portable kernels must allow for on some vendors' GPUs."""

from dataclasses import replace

from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets.base import Probes

_INTEL = 0x8086
INTEL_GPU_ACCUMULATORS = 32
"""A work-item has 128 registers at most, and larger tiles spill; scripts/platforms/compile.py shows it."""


def probe(caps: DeviceCaps, device: Probes) -> DeviceCaps:
    if device.query("vendor_id") == _INTEL and not caps.is_cpu:
        return replace(caps, max_accumulators=INTEL_GPU_ACCUMULATORS, subgroup_size=16)
    wavefront = device.query("wavefront_width_amd", "cl_amd_device_attribute_query")
    return replace(caps, subgroup_size=wavefront or caps.subgroup_size)
