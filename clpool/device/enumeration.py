"""Lists OpenCL devices and proves that they work. Runs only in child processes; `discovery` is the caller's side.

Each step is announced before it is taken, so that the parent knows whom to blame for a crash or a hang.
"""

import contextlib
import ctypes
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyopencl as cl

from clpool.device.discovery import Address, DeviceInfo, DeviceType, Step
from clpool.device.disk import isolate_pocl, writable_folder
from clpool.device.drivers import BUILD_OPTIONS
from clpool.errors import DeviceError
from clpool.ipc import opencl
from clpool.ipc.subprocess import ControlChannel

_DEVICE_UUID_KHR = 0x106A
_DEVICE_PCI_BUS_INFO_KHR = 0x410F
_PLATFORM_NOT_FOUND_KHR = -1001
# Built as the real kernels are. `static` is new in OpenCL C 1.2, for drivers that ignore the option.
_TEST_KERNEL = """
static inline int squared(const int x) { return x * x; }
kernel void square(global int *x) { x[get_global_id(0)] = squared(x[get_global_id(0)]); }
"""


def main(channel: ControlChannel) -> None:
    """Sends a Step before each risk, a DeviceInfo or a complaint after it, and None at the end."""
    fatal: Mapping[Step, str]
    fatal, trust_cache, spare_cpus = channel.receive()
    isolate_pocl()
    listed: list[tuple[Step, cl.Device, DeviceInfo]] = []
    for (name, twin), platform in _platforms():
        if (step := Step(name, twin, None)) in fatal:
            channel.send(f"{name} failed while listing its devices: {fatal[step]}")
            continue
        channel.send(step)
        try:
            devices = platform.get_devices()
            infos = [_describe(device, Address(name, twin, place)) for place, device in enumerate(devices)]
        except cl.Error as error:
            channel.send(f"{name} cannot list its devices: {error}")
            continue
        if not devices:
            channel.send(f"{name} is installed, but offers no device")
        listed += [(Step(name, twin, place), device, infos[place]) for place, device in enumerate(devices)]
    has_gpu = False
    for step, device, info in sorted(listed, key=lambda entry: entry[2].type == "cpu"):
        channel.send(step)
        untested = spare_cpus and has_gpu and info.type == "cpu"
        problem = None if untested else fatal.get(step) or _test_device(device, info, trust_cache)
        has_gpu = has_gpu or (info._outruns_cpus and not problem)
        channel.send(info._broken(f"it cannot build and run a kernel: {problem}") if problem else info)
    channel.send(None)


def find(address: Address) -> cl.Device:
    """The device that an enumeration saw at `address`."""
    isolate_pocl()
    for key, platform in _platforms():
        if key == (address.platform, address.twin) and address.place < len(devices := platform.get_devices()):
            return devices[address.place]
    raise DeviceError(f"{address.platform} no longer lists the device")


def address_of(device: cl.Device) -> Address:
    """Where another process finds this device."""
    key, platform = next((key, platform) for key, platform in _platforms() if platform == device.platform)
    return Address(*key, platform.get_devices().index(device))


def _platforms() -> Iterator[tuple[tuple[str, int], cl.Platform]]:
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        if error.code != _PLATFORM_NOT_FOUND_KHR:
            raise
        return
    seen: Counter[str] = Counter()
    for platform in sorted(platforms, key=lambda platform: platform.version, reverse=True):
        name = platform.name.strip()
        yield (name, seen[name]), platform
        seen[name] += 1


def _describe(device: cl.Device, address: Address) -> DeviceInfo:
    extensions = device.extensions.split()
    kind: DeviceType = "accelerator"
    if device.type & cl.device_type.CPU:
        kind = "cpu"
    elif device.type & cl.device_type.GPU:
        kind = "gpu"
    return DeviceInfo(
        index=0,
        name=device.name.strip(),
        type=kind,
        vendor=device.vendor.strip(),
        platform=address.platform,
        device_version=device.version.strip(),
        driver_version=device.driver_version.strip(),
        opencl_c_version=device.opencl_c_version.strip(),
        compute_units=device.max_compute_units,
        memory=device.global_mem_size,
        # NVIDIA does not list the extension, yet builds half arithmetic.
        fp16="cl_khr_fp16" in extensions or "cl_nv_device_attribute_query" in extensions,
        uuid=_uuid(device) if "cl_khr_device_uuid" in extensions else None,
        pci_address=_pci_address(device, extensions),
        _address=address,
        _vendor_id=device.vendor_id,
    )


def _query(device: cl.Device, name: int) -> bytes | None:
    """A 16-byte property that pyopencl has no name for."""
    get_info = opencl.loader(cl._cl.__file__).clGetDeviceInfo
    get_info.argtypes = (ctypes.c_void_p, ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p)
    value = ctypes.create_string_buffer(16)
    return None if get_info(device.int_ptr, name, len(value), value, None) else value.raw


def _uuid(device: cl.Device) -> str | None:
    value = _query(device, _DEVICE_UUID_KHR)
    return value.hex() if value and any(value) else None


def _pci_address(device: cl.Device, extensions: list[str]) -> str | None:
    with contextlib.suppress(cl.Error):
        if "cl_khr_pci_bus_info" in extensions and (value := _query(device, _DEVICE_PCI_BUS_INFO_KHR)):
            return "{:04x}:{:02x}:{:02x}.{:x}".format(*memoryview(value).cast("I"))
        if "cl_nv_device_attribute_query" in extensions:
            slot = device.pci_slot_id_nv
            return f"{device.pci_domain_id_nv:04x}:{device.pci_bus_id_nv:02x}:{slot >> 3:02x}.{slot & 7:x}"
        if "cl_amd_device_attribute_query" in extensions and device.type & cl.device_type.GPU:
            place = device.topology_amd
            return f"0000:{place.bus & 0xFF:02x}:{place.device:02x}.{place.function:x}"
    return None


def _test_device(device: cl.Device, info: DeviceInfo, trust_cache: bool) -> str | None:
    """Why the device does not work, if so. A success is remembered for that device and driver: it takes seconds."""
    identity = (device.platform.version, info.name, info.device_version, info.driver_version, info.pci_address)
    marker = writable_folder() / "proven" / hashlib.sha256(repr((identity, BUILD_OPTIONS)).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        if trust_cache and marker.exists():
            return None
        marker.unlink()
    numbers = np.arange(16, dtype=np.int32)
    squares = np.zeros_like(numbers)
    try:
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        kernel = cl.Kernel(cl.Program(context, _TEST_KERNEL).build(BUILD_OPTIONS), "square")
        buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=numbers)
        kernel(queue, numbers.shape, (1,), buffer)
        cl.enqueue_copy(queue, squares, buffer)
    except cl.Error as error:
        return " ".join(str(error).split())
    if not np.array_equal(squares, numbers**2):
        return "the test kernel gave wrong numbers"
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    return None
