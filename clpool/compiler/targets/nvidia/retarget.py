"""Rewrites the PTX that NVIDIA's OpenCL compiler made, to use what that compiler cannot be asked for."""

import re

from clpool.compiler.targets.nvidia.inlining import inline_stages

_HIDDEN = b"//@@"  # see kernels/nvidia/ptx.cl


def retarget(binary: bytes) -> bytes:
    """The program with its hidden instructions uncovered. Any other binary comes back as it is."""
    binary = inline_stages(binary)
    if found := re.search(_HIDDEN + rb"occupancy (\d+)", binary):
        directives = rb"\g<0>\n.minnctapersm " + found[1]
        binary = re.sub(rb"\.reqntid [\d, ]+", directives, binary.replace(found[0], b""))
    if _HIDDEN + b"wgmma" in binary:
        binary = re.sub(rb"\.target sm_90\b", b".target sm_90a", binary.replace(_HIDDEN, b""))
    return binary
