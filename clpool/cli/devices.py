"""`clpool devices`."""

import dataclasses

from clpool.cli.options import Json
from clpool.cli.output import complain, fields, plain, progress, show, show_json
from clpool.device.discovery import DeviceInfo, enumerate_devices
from clpool.errors import DeviceError


def devices(as_json: Json = False) -> None:
    """List the OpenCL devices, and run a test kernel on each.

    If no device works, this says what to install and exits with status 1. The JSON is a list of objects with the fields
    of `clpool.DeviceInfo`.
    """
    with progress("Trying each device"):
        found = enumerate_devices()
    if as_json:
        show_json([_public(device) for device in found.devices])
    else:
        for device in found.devices:
            show(plain(device, "bold green" if device.unused is None else "bold"), fields(_details(device)), "")
    if not any(device.working for device in found.devices):
        raise DeviceError(found.why_none())
    for complaint in found.complaints:
        complain("warning", complaint)


def _public(device: DeviceInfo) -> dict[str, object]:
    return {name: value for name, value in dataclasses.asdict(device).items() if not name.startswith("_")}


def _details(device: DeviceInfo) -> list[tuple[str, object]]:
    return [
        ("  type", device.type),
        ("  vendor", device.vendor),
        ("  device version", device.device_version),
        ("  driver version", device.driver_version),
        ("  OpenCL C", device.opencl_c_version),
        ("  compute units", device.compute_units),
        ("  memory", f"{device.memory / 2**30:.1f} GiB"),
        ("  fp16", "yes" if device.fp16 else "no"),
        *([("  PCI address", device.pci_address)] if device.pci_address else []),
        ("  used by default", "yes" if device.unused is None else f"no: {device.unused}"),
    ]
