"""`clpool check --report`."""

import itertools
import platform
from collections.abc import Mapping
from pathlib import Path

import msgspec

from clpool import __version__
from clpool.cli.output import plain, progress, show, show_json, table
from clpool.cli.paths import is_stream, writing
from clpool.compiler.targets.matrix.target import Matrix
from clpool.device import contest
from clpool.device.discovery import DeviceInfo, Enumeration, enumerate_devices, select
from clpool.device.report import Trial, try_contest, try_variants, without_paths
from clpool.errors import DeviceError
from clpool.network.accuracy import Precision
from clpool.network.network import Network
from clpool.pool.settings import Settings

_REPORTED = (
    *("index", "name", "type", "vendor", "platform", "device_version", "driver_version", "opencl_c_version"),
    *("compute_units", "memory", "fp16", "working"),
)


def devices_to_check(found: Enumeration, wanted: Settings) -> list[DeviceInfo]:
    if wanted.devices == "auto":  # the default; `--device auto` comes as a list, and takes what a pool would
        return [device for device in found.devices if device.working]
    return select(found, wanted.devices if isinstance(wanted.devices, list) else [wanted.devices])


def write_report(path: Path, networks: Mapping[str, Network], wanted: Settings, as_json: bool) -> None:
    """The file is written again after every trial, in case the next one takes the machine down."""
    precisions: list[Precision] = ["fp32", "fp16"] if wanted.precision == "auto" else [wanted.precision]
    with progress("Looking for devices") as step:
        found = enumerate_devices()
        tried: dict[DeviceInfo, list[Trial]] = {device: [] for device in devices_to_check(found, wanted)}
        contests: dict[DeviceInfo, dict[str, contest.Verdict]] = {device: {} for device in tried}

        def save() -> None:
            if not is_stream(path):
                _write(path, _document(found, tried, contests, complete=False))

        for device, (name, network) in itertools.product(tried, networks.items()):
            step(f"Trying the {name} on device {device}")
            for trial in try_variants(device, name, network, precisions, wanted.kernels):
                tried[device].append(trial)
                save()
            if any(trial.target == Matrix.name for trial in tried[device]):
                contests[device][name] = try_contest(device, network)
                save()
    _write(path, document := _document(found, tried, contests, complete=True))
    if not tried:
        raise DeviceError(found.why_none())
    rows = [_trial_row(device, trial) for device, trials in tried.items() for trial in trials]
    if as_json:
        show_json(document)
    else:
        show(table([">device", "network", "precision", "variant", ">positions/s", "result"], rows))
        if held := [_contest_row(device, *item) for device, verdicts in contests.items() for item in verdicts.items()]:
            show("", table([">device", "network", "matrix unit", "probe", "matrix against portable"], held))
    if failed := sum(not trial.ok for trials in tried.values() for trial in trials):
        raise DeviceError(f"{failed} of {len(rows)} trials failed; {path} has the details")


def _document(
    found: Enumeration,
    tried: Mapping[DeviceInfo, list[Trial]],
    contests: Mapping[DeviceInfo, dict[str, contest.Verdict]],
    *,
    complete: bool,
) -> dict[str, object]:
    """Nothing in it tells one machine from another of the same make."""
    return {
        "version": 1,
        "complete": complete,
        "clpool": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "complaints": [without_paths(complaint) for complaint in found.complaints],
        "devices": [
            {name: getattr(device, name) for name in _REPORTED}
            | {"unused": device.unused and without_paths(device.unused), "trials": tried.get(device, [])}
            | {"matrix": contests.get(device, {})}
            for device in dict.fromkeys([*found.devices, *tried])
        ],
    }


def _write(path: Path, document: object) -> None:
    with writing(path):
        path.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def _trial_row(device: DeviceInfo, trial: Trial) -> list[object]:
    rate = max((rows / seconds for rows, seconds in trial.batch_seconds.items()), default=None)
    result = plain("ok", "green") if trial.ok else plain(f"FAILED: {str(trial.problem).splitlines()[0]}", "red")
    return [device.index, trial.network, trial.precision, trial.variant, f"{rate:,.0f}" if rate else "", result]


def _contest_row(device: DeviceInfo, network: str, verdict: contest.Verdict) -> list[object]:
    if verdict.problem:
        result = plain(f"FAILED: {verdict.problem.splitlines()[0]}", "red")
    else:
        result = plain("right and faster" if verdict.won else "right, but no faster", "green")
    return [device.index, network, verdict.matrix_unit, "ok" if verdict.probe_passed else "FAILED", result]
