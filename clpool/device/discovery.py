"""Finds the machine's OpenCL devices, without loading a driver into this process, and chooses among them."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from clpool.device.drivers import start_driver_process
from clpool.errors import DeviceError
from clpool.ipc.opencl import INSTALL_ADVICE, NONE_LISTED
from clpool.ipc.subprocess import Child

DeviceType = Literal["gpu", "accelerator", "cpu", "numpy"]
Selector = int | str

ENUMERATOR = "clpool.device.enumeration:main"

STEP_SECONDS = 60.0
"""How long a driver may take to list its devices, or to build and run one small kernel."""

_TYPES: tuple[DeviceType, ...] = ("gpu", "accelerator", "cpu")
_POCL = "Portable Computing Language"
_DIRECT3D = "OpenCLOn12"
_SECOND_CHOICES = (_POCL, "rusticl", "Clover", "clvk", _DIRECT3D)  # a vendor's own runtime comes before these
_EMULATORS = ("FPGA Emulation", "Microsoft Basic Render Driver")  # in a device's or its platform's name
_BESIDE_A_GPU = "there is a GPU, which a busy CPU would slow down"


class Address(NamedTuple):
    """Where another process finds the same device. `twin` counts the earlier platforms of that name."""

    platform: str
    twin: int
    place: int


class Step(NamedTuple):
    """What an enumeration is about to do: prove the device at `place`, or with None, list the platform's devices."""

    platform: str
    twin: int
    place: int | None


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """A description of an OpenCL device. Hardware that two runtimes can drive has one for each."""

    index: int
    """Its place in the list, which changes with the runtimes and GPUs that a process can see."""
    name: str
    type: DeviceType
    """One of "gpu", "accelerator" and "cpu"."""
    vendor: str = ""
    platform: str = ""
    """The runtime that lists it."""
    device_version: str = ""
    driver_version: str = ""
    opencl_c_version: str = ""
    compute_units: int = 0
    memory: int = 0
    """Global memory, in bytes."""
    fp16: bool = False
    """Whether it has half-precision arithmetic."""
    uuid: str | None = None
    """32 hex digits, if the runtime reports them."""
    pci_address: str | None = None
    """Such as "0000:3b:00.0", if the runtime reports it."""
    working: bool = True
    """Whether it built and ran a test kernel."""
    unused: str | None = None
    """Why devices="auto" leaves it out, as a readable phrase, or None."""
    _address: Address | None = field(default=None, repr=False)
    _vendor_id: int = field(default=0, repr=False)

    def __str__(self) -> str:
        return self.name if self.type == "numpy" else f"{self.index}: {self.name} ({self.platform})"

    @property
    def _is_emulated(self) -> bool:
        return any(mark in text for mark in _EMULATORS for text in (self.name, self.platform))

    @property
    def _outruns_cpus(self) -> bool:
        return self.type != "cpu" and not self._is_emulated

    def _broken(self, why: str) -> "DeviceInfo":
        return replace(self, working=False, unused=why)


NUMPY = DeviceInfo(index=-1, name="NumPy", type="numpy")


class Enumeration(NamedTuple):
    devices: list[DeviceInfo]
    complaints: list[str]
    """What went wrong with runtimes that gave no device."""

    def why_none(self) -> str:
        """What was looked for, why it failed and what to install, for an enumeration with no working device."""
        reasons = [*self.complaints, *(f"device {device}: {device.unused}" for device in self.devices)]
        return f"No working OpenCL device was found: {'; '.join(reasons) or NONE_LISTED}. {INSTALL_ADVICE}"


def devices() -> list[DeviceInfo]:
    """List the OpenCL devices, GPUs first. This runs a test kernel on each, so it takes a second or more.

    The list is empty if no runtime is installed.
    """
    return enumerate_devices().devices


def enumerate_devices(
    *, trust_cache: bool = False, spare_cpus: bool = False, ahead: Child | None = None
) -> Enumeration:
    """With `trust_cache`, a device that has passed under the same driver before is not tried again.

    With `spare_cpus`, nor is a CPU beside a working GPU, for a caller that will not use it.
    `ahead` is a child already started on ENUMERATOR, to be used first. The caller closes it.
    """
    fatal: dict[Step, str] = {}
    while True:
        found: list[DeviceInfo] = []
        complaints: list[str] = []
        step = None
        with nullcontext(ahead) if ahead else start_driver_process(ENUMERATOR) as child:
            ahead = None
            try:
                child.send((fatal, trust_cache, spare_cpus))
                while (message := child.receive(STEP_SECONDS)) is not None:
                    if isinstance(message, Step):
                        step = message
                    elif isinstance(message, DeviceInfo):
                        found.append(message)
                    else:
                        complaints.append(message)
            except DeviceError as error:
                child.kill()
                if step is not None and step not in fatal:
                    fatal[step] = str(error)
                    continue
                complaints.append(f"loading the OpenCL runtimes failed: {error}")
        return Enumeration(arrange(found), complaints)


def arrange(found: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    """Number the devices, best first, and mark those that "auto" leaves out."""
    ranked = sorted(
        found, key=lambda d: (d._is_emulated, _TYPES.index(d.type), d.platform in _SECOND_CHOICES, d.platform)
    )
    has_gpu = any(device.working and device._outruns_cpus for device in found)
    arranged: list[DeviceInfo] = []
    for index, device in enumerate(ranked):
        device = replace(device, index=index)
        if device.working:
            if device._is_emulated:
                device = replace(device, unused="it is an emulator, which runs on the CPU")
            elif first := next((d for d in arranged if d.working and _same_hardware(d, device)), None):
                device = replace(device, unused=f"it is the same hardware as device {first.index}")
            elif has_gpu and device.type == "cpu":
                device = replace(device, unused=_BESIDE_A_GPU)
        arranged.append(device)
    return arranged


def spare_cpus(found: Enumeration) -> list[DeviceInfo]:
    """Those that "auto" leaves out only because there is a GPU."""
    return [device for device in found.devices if device.unused == _BESIDE_A_GPU]


def _same_hardware(a: DeviceInfo, b: DeviceInfo) -> bool:
    """What a single runtime lists apart, is apart. Names prove little: identical cards share one."""
    if a._address and b._address and a._address[:2] == b._address[:2]:
        return False
    if a.type == b.type == "cpu":
        return True
    if a.type == b.type and (a.platform == _DIRECT3D) != (b.platform == _DIRECT3D):
        # It lists every GPU in Windows, with no address. A vendor's own driver has all of that vendor's.
        return a.name == b.name or a._vendor_id == b._vendor_id != 0
    return (a.uuid is not None and a.uuid == b.uuid) or (a.pci_address is not None and a.pci_address == b.pci_address)


def select(found: Enumeration, selectors: Sequence[Selector]) -> list[DeviceInfo]:
    """The devices that the selectors name. Only "auto" may come out empty; any other that does is a DeviceError."""
    chosen = [device for selector in selectors for device in _select_one(found, selector)]
    return list(dict.fromkeys(chosen))


def _select_one(found: Enumeration, selector: Selector) -> list[DeviceInfo]:
    word = str(selector).strip().casefold()
    if word == "auto":
        return [device for device in found.devices if device.unused is None]
    if word == "numpy":
        return [NUMPY]
    if word.isdecimal():
        matches = [device for device in found.devices if str(device.index) == word]
    elif word in _TYPES:
        matches = [device for device in found.devices if device.type == word]
    else:
        matches = [device for device in found.devices if word and word in _searchable(device)]
    working = [device for device in matches if device.working]
    if working:
        return [d for place, d in enumerate(working) if not any(_same_hardware(e, d) for e in working[:place])]
    if matches:
        raise DeviceError(f"device {matches[0]} was asked for, but {matches[0].unused}")
    if not any(device.working for device in found.devices):
        raise DeviceError(f"no device matches {selector!r}. {found.why_none()}")
    raise DeviceError(f"no device matches {selector!r}; there are {', '.join(map(str, found.devices))}")


def _searchable(device: DeviceInfo) -> str:
    # Not the vendor: PoCL gives the processor's, so "intel" would match both CPU runtimes.
    return f"{device.name}\n{device.platform}\n{'pocl' if device.platform == _POCL else ''}".casefold()
