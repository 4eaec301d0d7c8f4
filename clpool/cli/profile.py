"""`clpool bench --profile`."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from clpool.cli.output import OnDevice, duration, progress, show, show_json, table
from clpool.cli.paths import writing
from clpool.device.discovery import enumerate_devices, select
from clpool.device.tuning.runner import BenchmarkRunner, Job, LaunchTime, Limits
from clpool.errors import DeviceError
from clpool.network.network import Network
from clpool.pool.settings import Options, read_settings


@dataclass
class Batch:
    batch: int
    launches: list[LaunchTime]


@dataclass
class Profile(OnDevice):
    limits: Limits
    batches: list[Batch]


def jobs(options: Options) -> list[Job]:
    """One for each device that a pool with these options would use."""
    settings, found = read_settings(options), enumerate_devices(trust_cache=True)
    chosen = select(found, settings.devices if isinstance(settings.devices, list) else [settings.devices])
    if not chosen:
        raise DeviceError(found.why_none())
    max_batch = None if settings.max_batch == "auto" else settings.max_batch
    return [Job(device, settings.precision, settings.kernels, max_batch) for device in chosen]


def show_profile(network: Network, options: Options, sizes: list[int], sources: Path | None, as_json: bool) -> None:
    profiles = []
    with progress("Looking for devices") as step:
        for job in jobs(options):
            step(f"Measuring the limits of device {job.device}")
            with BenchmarkRunner(network, job) as bench:
                device, key, limits, batches = job.device, bench.opened.key, bench.limits(), []
                for size in sizes:
                    step(f"Batch {size}")
                    if sources is not None:  # first, since a kernel that fails to build is the one to look at
                        _write_sources(sources, f"device{device.index}-batch{size}", bench.sources(size))
                    batches.append(Batch(size, bench.profile(size)))
            profiles.append(
                Profile(device.name, device.index, device.platform, key.family, key.precision, limits, batches)
            )
    if as_json:
        show_json(profiles)
        return
    for profile in profiles:
        show(
            f"{network.description} on {profile}",
            f"measured limits: {profile.limits.flops / 1e12:.3g} TFLOP/s, {profile.limits.bytes / 1e9:,.0f} GB/s",
        )
        for one in profile.batches:
            headings = [f"batch {one.batch}", ">launches", ">time", ">TFLOP/s", ">of compute", ">GB/s", ">of memory"]
            show("", table(headings, _rows(one.launches, profile.limits)))


def _write_sources(folder: Path, prefix: str, sources: list[str]) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for number, source in enumerate(sources, 1):
            (folder / f"{prefix}-{number:03}.cl").write_text(source, "utf-8")


def _rows(launches: list[LaunchTime], limits: Limits) -> Iterator[list[object]]:
    columns = zip(*(astuple(launch)[1:] for launch in launches), strict=True)
    for launch in [*launches, LaunchTime("all", *map(sum, columns))]:
        amounts = launch.flops, launch.executed_flops, launch.bytes
        flops, executed, traffic = (amount / max(launch.seconds, 1e-9) for amount in amounts)
        yield [
            launch.label,
            launch.count,
            duration(launch.seconds),
            f"{flops / 1e12:.3f}",
            f"{executed / limits.flops:.0%}",
            f"{traffic / 1e9:,.1f}",
            f"{traffic / limits.bytes:.0%}",
        ]
