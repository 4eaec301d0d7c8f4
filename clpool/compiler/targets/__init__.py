"""The targets: each knows which templates suit a kind of device, and with which tiles."""

from typing import TYPE_CHECKING, Literal

from clpool.compiler.ops import HALF
from clpool.compiler.plan import DeviceCaps
from clpool.compiler.targets.base import Probes, Target
from clpool.compiler.targets.cpu.target import Cpu
from clpool.compiler.targets.matrix.capabilities import probe as probe_matrix
from clpool.compiler.targets.matrix.target import Matrix
from clpool.compiler.targets.nvidia.capabilities import probe as probe_nvidia
from clpool.compiler.targets.nvidia.retarget import retarget
from clpool.compiler.targets.nvidia.target import Nvidia
from clpool.compiler.targets.portable.capabilities import probe as probe_portable
from clpool.compiler.targets.portable.target import Portable
from clpool.errors import DeviceError
from clpool.network.accuracy import Precision
from clpool.network.graph import FLOAT

TARGETS: dict[str, type[Target]] = {target.name: target for target in (Nvidia, Matrix, Cpu, Portable)}
"""Every target, in order of preference. The settings and the commands take their names from here."""

if TYPE_CHECKING:
    TargetName = str
else:
    TargetName = Literal["auto", *TARGETS]


def probe_capabilities(reported: DeviceCaps, device: Probes) -> DeviceCaps:
    """The reported capabilities, with what each target finds out for itself."""
    return probe_nvidia(probe_matrix(probe_portable(reported, device), device), device)


def finish_binary(binary: bytes) -> bytes:
    """A driver's binary, after any rewriting that its target needs."""
    return retarget(binary)


def usable_targets(caps: DeviceCaps, precision: Precision) -> dict[str, type[Target]]:
    return {name: kind for name, kind in TARGETS.items() if precision in kind.precisions and kind.runs_on(caps)}


def choose_target(caps: DeviceCaps, precision: Precision, wanted: str, quick: bool) -> Target:
    """The target that was asked for or, for "auto", the first that the device can run without a contest."""
    usable = usable_targets(caps, precision)
    if wanted != "auto" and wanted not in usable:
        raise DeviceError(f"kernels={wanted!r} cannot run on this device in {precision}; it has {', '.join(usable)}")
    usual = next(kind for kind in usable.values() if not kind.needs_contest)
    return usable.get(wanted, usual)(caps, HALF if precision == "fp16" else FLOAT, quick)


def contested_target(caps: DeviceCaps, precision: Precision) -> str | None:
    """The target that "auto" would prefer to its usual one, if it wins a contest."""
    best = next(iter(usable_targets(caps, precision).values()))
    return best.name if best.needs_contest else None


def kernels_in(precision: Precision, wanted: str) -> str:
    """The `kernels` setting for a network that has to leave its precision for this one."""
    return wanted if wanted in TARGETS and precision in TARGETS[wanted].precisions else "auto"
