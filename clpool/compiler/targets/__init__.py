"""The targets: each knows which templates suit a kind of device, and with which tiles."""

from clpool.compiler.ops import HALF
from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets.base import Probes, Target
from clpool.compiler.targets.cpu.target import Cpu
from clpool.compiler.targets.nvidia.capabilities import probe as probe_nvidia
from clpool.compiler.targets.nvidia.retarget import retarget
from clpool.compiler.targets.nvidia.target import Nvidia
from clpool.compiler.targets.portable.capabilities import probe as probe_portable
from clpool.compiler.targets.portable.target import Portable
from clpool.errors import DeviceError
from clpool.network.accuracy import Precision
from clpool.network.graph import FLOAT


def probe_capabilities(reported: DeviceCaps, device: Probes) -> DeviceCaps:
    """The reported capabilities, with what each target finds out for itself."""
    return probe_nvidia(probe_portable(reported, device), device)


def finish_binary(binary: bytes) -> bytes:
    """A driver's binary, after any rewriting that its target needs."""
    return retarget(binary)


def choose_target(caps: DeviceCaps, precision: Precision, wanted: str, quick: bool) -> Target:
    """The target that was asked for or, for "auto", the best one that the device can run."""
    usable: dict[str, type[Target]] = {}
    if caps.mma and precision == "fp16":
        usable["nvidia"] = Nvidia
    if caps.is_cpu:
        usable["cpu"] = Cpu
    usable["portable"] = Portable
    if wanted != "auto" and wanted not in usable:
        raise DeviceError(f"kernels={wanted!r} cannot run on this device in {precision}; it has {', '.join(usable)}")
    return usable.get(wanted, next(iter(usable.values())))(caps, HALF if precision == "fp16" else FLOAT, quick)
