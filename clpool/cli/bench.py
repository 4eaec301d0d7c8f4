"""`clpool bench`."""

import itertools
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import trio
import typer

from clpool.bench.traffic import narrowed
from clpool.cli import options
from clpool.cli.output import OnDevice, duration, progress, show, show_json, table
from clpool.cli.plot import check_plot, draw
from clpool.cli.profile import show_profile
from clpool.device.audit import finite_reference
from clpool.errors import DeviceError
from clpool.formats import load
from clpool.network.accuracy import TOLERANCE, Precision
from clpool.network.graph import Array
from clpool.network.network import Network
from clpool.network.ties import error_beyond_ties
from clpool.pool.opening import open_pool
from clpool.pool.pool import Pool
from clpool.pool.settings import Options

_CHECKED_ROWS = 16
_DISTINCT_ROWS = 256  # a format's sampler plays out each position, which takes a while


@dataclass
class Point:
    """Times are in seconds, from a call to its result."""

    batch: int
    concurrency: int
    requests: int
    positions_per_second: float
    p50: float
    p99: float
    tflops: float


@dataclass
class Report:
    network: str
    devices: list[OnDevice]
    error: float
    results: list[Point]


def bench(
    net: options.Net = "builtin:chess-6x64",
    batch: Annotated[
        str, typer.Option(metavar="N,N...", help="The numbers of positions in a request.")
    ] = "1,4,16,64,256",
    concurrency: Annotated[
        str, typer.Option(metavar="N,N...", help="The numbers of requests to keep in flight.")
    ] = "1,4",
    seconds: options.Seconds = 0.5,
    board: options.Board = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    devices: options.Devices = None,
    precision: options.Precision = None,
    kernels: options.Kernels = None,
    max_batch: options.MaxBatch = None,
    config: options.Config = None,
    plot: options.Plot = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel on the device instead.")] = False,
    sources: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With --profile, write each kernel's source into this folder.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure throughput and latency at each batch size.

    This checks the outputs against NumPy, and then times requests of random positions, transfers included. TFLOP/s
    counts the operations of the direct method, so with Winograd's method it can pass the device's peak.

    The JSON has the `network`, the `error` of the least accurate output, and the `devices`, each with `device`,
    `device_index`, `platform`, `kernels` and `precision`. Each of the `results` has `batch`, `concurrency`, `requests`,
    `positions_per_second`, `p50`, `p99` and `tflops`.

    --profile first measures the device's limits, with products of operands that are already on the chip, and with a
    copy of 256 MB. It then shows each kernel's operations and memory traffic as shares of those. Traffic counts each
    buffer once a launch, so what stays in a cache can pass 100%.

    The JSON of --profile has an object for each device, with those five fields, the `limits` in `flops` and `bytes` a
    second, and `batches`. Each `batch` has `launches`, with a kernel's `label`, its `count`, and its total `seconds`,
    `flops`, `executed_flops` and `bytes`.
    """
    sizes, callers = options.counts(batch, "--batch", 1 << 16), options.counts(concurrency, "--concurrency", 4096)
    if profile and plot is not None:
        raise typer.BadParameter("it cannot be used with --profile", param_hint="--plot")
    if sources is not None and not profile:
        raise typer.BadParameter("it needs --profile", param_hint="--sources")
    check_plot(plot)
    network = load(net, **options.load_arguments(board, outputs, shapes))
    settings = options.pool_options(devices, precision, kernels, max_batch, config)
    if profile:
        show_profile(network, settings, sizes, sources, as_json)
        return
    with progress("Building kernels", len(sizes) * len(callers)) as step:
        report = trio.run(_sweep, network, settings, sizes, callers, seconds, step)
    if as_json:
        show_json(report)
    else:
        _show(report)
    if plot is not None:
        _draw(plot, report, callers)


def _is_unexpected(record: logging.LogRecord) -> bool:
    """One request at a time is what the user has asked to measure."""
    return "one_request_at_a_time" not in record.getMessage()


async def _sweep(
    network: Network,
    settings: Options,
    sizes: list[int],
    callers: list[int],
    seconds: float,
    step: Callable[[str], None],
) -> Report:
    inputs = _positions(network, max(_CHECKED_ROWS, *sizes))
    checked = {name: x[:_CHECKED_ROWS] for name, x in inputs.items()}
    expected = finite_reference(network, checked)
    logging.getLogger("clpool").addFilter(_is_unexpected)
    async with open_pool(network, **settings) as pool:
        await pool.wait_ready()
        devices = [
            OnDevice(w.device, w.device_index, w.platform, loaded.kernels, loaded.precision)
            for w in pool.statistics().workers
            for loaded in w.networks.values()
            if w.queue == 0
        ]
        precision: Precision = "fp16" if any(device.precision == "fp16" for device in devices) else "fp32"
        actual = {name: y[:_CHECKED_ROWS] for name, y in (await pool.forward(inputs)).items()}
        error, output = error_beyond_ties(network, checked, actual, expected, precision)
        if error > TOLERANCE[precision]:
            raise DeviceError(f"output {output!r} is {error:.2g} from the reference, so nothing was timed")
        points = []
        for count, size in itertools.product(callers, sizes):
            step(f"Batch {size}, {count} in flight")
            request = {name: x[:size] for name, x in inputs.items()}
            await _time(pool, request, count, seconds / 10)
            latencies, elapsed = await _time(pool, request, count, seconds)
            rate = len(latencies) * size / elapsed
            p50, p99 = np.percentile(latencies, [50, 99]).tolist()
            points.append(Point(size, count, len(latencies), rate, p50, p99, rate * network._graph.flops / 1e12))
    return Report(network.description, devices, error, points)


def _positions(network: Network, rows: int) -> dict[str, Array]:
    samples = network.sample_inputs(min(rows, _DISTINCT_ROWS), seed=1)  # a pool has already checked itself on seed 0
    return {name: np.resize(narrowed(x), (rows, *x.shape[1:])) for name, x in samples.items()}


async def _time(pool: Pool, request: Mapping[str, Array], callers: int, seconds: float) -> tuple[list[float], float]:
    latencies: list[float] = []

    async def call(until: float) -> None:
        while True:
            before = time.perf_counter()
            await pool.forward(request)
            after = time.perf_counter()
            latencies.append(after - before)
            if after > until:
                return

    started = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for _ in range(callers):
            nursery.start_soon(call, started + seconds)
    return latencies, time.perf_counter() - started


def _show(report: Report) -> None:
    rows = [
        (p.batch, p.concurrency, f"{p.positions_per_second:,.0f}", duration(p.p50), duration(p.p99), f"{p.tflops:.3f}")
        for p in report.results
    ]
    show(
        report.network,
        *(f"on {device}" for device in report.devices),
        "",
        table([">batch", ">in flight", ">positions/s", ">p50", ">p99", ">TFLOP/s"], rows),
    )


def _draw(path: Path, report: Report, callers: list[int]) -> None:
    def line(field: str, count: int) -> list[tuple[float, float]]:
        return [(point.batch, getattr(point, field)) for point in report.results if point.concurrency == count]

    throughput = {f"{count} in flight": line("positions_per_second", count) for count in callers}
    latency = {f"{field}, {count} in flight": line(field, count) for count in callers for field in ("p50", "p99")}
    names = ", ".join(device.device for device in report.devices)
    draw(path, f"{report.network} on {names}", "positions in a request", throughput, latency)
