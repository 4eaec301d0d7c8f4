"""`clpool load`."""

import csv
import dataclasses
import functools
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, cast

import trio
import typer

from clpool import formats
from clpool.bench import traffic
from clpool.bench.load import Clients, Plan, Report, knee, load_pool, sweep
from clpool.cli import options
from clpool.cli.output import duration, progress, show, show_json, table
from clpool.cli.paths import check_writable, writing
from clpool.cli.plot import check_plot, draw
from clpool.client.client import Client, connect
from clpool.client.connect import ClientOptions
from clpool.errors import RequestError
from clpool.network.accuracy import Precision
from clpool.network.network import Network
from clpool.pool.blocking import BlockingPool
from clpool.pool.opening import open_pool
from clpool.pool.pool import Pool
from clpool.transport.addresses import SCHEMES, read_token

_MOST_CONCURRENCY = 1 << 16
_SWEEP_CONCURRENCY = _MOST_THREADS = 4096
_COUNTS = ("answered", "refused", "expired", "failed", "wrong", "unsent")


def load(
    target: Annotated[
        str, typer.Argument(metavar="ADDRESS", help="A server's address, or a network to run in a pool here.")
    ],
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MOST_CONCURRENCY,
            metavar="N",
            help="Keep this many requests in flight (16 by default). A sweep stops at this number.",
        ),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(
            max=1e9,
            callback=options.positive,
            metavar="R",
            help="Send this many requests a second, whether or not earlier ones have been answered.",
        ),
    ] = None,
    sweeping: Annotated[
        bool, typer.Option("--sweep", help="Double the concurrency until the rate levels off.")
    ] = False,
    threads: Annotated[
        bool, typer.Option("--threads", help="Send each request from a thread that waits for it, as an engine does.")
    ] = False,
    rows: Annotated[
        int, typer.Option(min=1, max=1 << 16, metavar="N", help="The number of positions in each request.")
    ] = 1,
    seconds: options.Seconds = 5.0,
    timeout: Annotated[
        float | None, typer.Option(callback=options.positive, metavar="S", help="Seconds to wait for each request.")
    ] = None,
    network: Annotated[str | None, typer.Option(metavar="NAME", help="The server's network to use.")] = None,
    check: Annotated[
        str | None, typer.Option(metavar="NET", help="Check every answer against this network, computed by NumPy.")
    ] = None,
    processes: Annotated[
        int, typer.Option(min=1, max=256, metavar="N", help="The number of client processes that share the load.")
    ] = 1,
    connections: Annotated[
        int,
        typer.Option(
            min=1, max=1 << 16, metavar="N", help="The total number of connections. Each process has at least one."
        ),
    ] = 1,
    token_file: options.TokenFile = None,
    board: options.Board = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    devices: options.Devices = None,
    precision: options.Precision = None,
    kernels: options.Kernels = None,
    max_batch: options.MaxBatch = None,
    config: options.Config = None,
    csv_file: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Also write the results to this CSV file.")
    ] = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Send many requests to a server, and measure how it copes.

    This reports throughput, latency and failures. Given a network in place of an address, it opens a pool of its own.

    The requests are random positions, and bypass the cache. Rates and latencies count only right answers. Under --rate,
    latency runs from the time when a request was due. A sweep ends when two steps gain less than 5%, or at 4,096
    requests in flight. Its knee is the lowest concurrency that reaches 90% of the highest rate.

    A request is `answered`, `refused` because its connection had no room, `expired`, `failed` with another error,
    `wrong`, or `unsent` because this command fell a second behind. Under --check, an output is wrong if it is off by
    more than 3e-4 in fp32, or 5e-2 in fp16, times max(1, max|expected|). The exit status is 1 if any request failed or
    was wrong.

    The JSON has the `knee`, and `results` for each step. Those have the counts above, `requests`, `concurrency`,
    `rate`, `rows`, `seconds`, `requests_per_second`, `positions_per_second`, `p50`, `p90`, `p99`, `max` and
    `first_failure`. The CSV has all but the last.
    """
    settings, remote = options.pool_options(devices, precision, kernels, max_batch, config), _is_address(target)
    if rate and (concurrency or sweeping or threads):
        raise typer.BadParameter("it cannot be used with --concurrency, --sweep or --threads", param_hint="--rate")
    if threads and (concurrency or 0) > _MOST_THREADS:
        raise typer.BadParameter(f"with --threads, the limit is {_MOST_THREADS:,}", param_hint="--concurrency")
    if rate and rate * seconds < 1:
        raise typer.BadParameter(f"at {rate:g} a second, no request is due within {seconds:g} s", param_hint="--rate")
    if remote and any(settings.values()):
        raise typer.BadParameter(
            "a server has its own devices and settings; those options need a network, not an address"
        )
    if not remote and max(processes, connections) > 1:
        raise typer.BadParameter("--processes and --connections need a server's address")
    check_plot(plot)
    if csv_file is not None:
        check_writable(csv_file)
    loading = options.load_arguments(board, outputs, shapes)
    reference = None if check is None else formats.load(check, **loading)
    # The requests repeat, so a cache would answer them all.
    asked = {"cache": False, "network": network, "timeout": timeout}
    fields = {"seconds": seconds, "concurrency": concurrency or 16, "rate": rate, "threads": threads, "options": asked}

    async def prepare(pool: Pool | Client) -> Plan:
        await pool.wait_ready()
        plan = _plan(pool, network, rows, reference, fields)
        await pool.forward(plan.requests[0], network=network, cache=False)  # a mistake shows now, and just once
        return plan

    async def measure(plan: Plan, under: Callable[[Plan], Awaitable[Report]]) -> list[Report]:
        async def one(plan: Plan) -> Report:
            step(f"{plan.rate:g} requests a second" if plan.rate else f"{plan.concurrency} in flight")
            return await under(plan)

        return await sweep(one, plan, concurrency or _SWEEP_CONCURRENCY) if sweeping else [await one(plan)]

    async def main() -> list[Report]:
        if remote:
            access = ClientOptions(token=read_token(token_file).decode())
            async with connect(target, **access) as client:
                return await measure(await prepare(client), Clients(target, access, processes, connections).load)
        async with open_pool(formats.load(target, **loading), **settings) as pool:
            return await measure(await prepare(pool), functools.partial(load_pool, pool))

    def main_with_embedded_threads() -> list[Report]:
        with BlockingPool(formats.load(target, **loading), **settings) as pool:
            plan = pool._threads.run(lambda: prepare(cast(Pool, pool._threads.evaluator)))
            return trio.run(measure, plan, functools.partial(load_pool, pool))

    with progress("Connecting" if remote else "Building kernels") as step:
        reports = main_with_embedded_threads() if threads and not remote else trio.run(main)
    best = knee(reports) if sweeping else None
    if as_json:
        show_json({"results": reports, "knee": best and best.concurrency})
    else:
        _show(reports, best)
    if csv_file is not None:
        _write_csv(csv_file, reports)
    if plot is not None:
        _draw(plot, target, reports)
    if bad := sum(report.failed + report.wrong for report in reports):
        first = next(report.first_failure for report in reports if report.first_failure)
        raise RequestError(f"{bad:,} requests failed or were answered wrongly; the first: {first}")


def _is_address(target: str) -> bool:
    """Or was meant for one, so that the error says how they are written."""
    return target.startswith(SCHEMES) or bool(re.fullmatch(r"(\w+://)?[^/]+:\d+", target)) or Path(target).is_socket()


def _plan(pool: Pool | Client, name: str | None, rows: int, reference: Network | None, fields: dict[str, Any]) -> Plan:
    if name is None and len(pool.networks) == 1:
        (name,) = pool.networks
    if name is None or name not in pool.networks:
        raise RequestError(f"expected --network to name one of {list(pool.networks)}")
    served = pool.networks[name]
    if reference is None:
        return traffic.random_plan(served.inputs, rows, **fields)
    if (reference.inputs, reference.outputs) != (served.inputs, served.outputs):
        ours, theirs = ({n: list(x.shape) for n, x in {**t.inputs, **t.outputs}.items()} for t in (reference, served))
        raise RequestError(f"--check has the tensors {ours}, but {name!r} has {theirs} (see --board and --outputs)")
    precisions = [worker.networks[name].precision for worker in pool.statistics().workers if name in worker.networks]
    return traffic.checked_plan(reference, rows, cast(Precision, min(precisions, default="fp16")), **fields)


def _show(reports: list[Report], best: Report | None) -> None:
    counts = [name for name in _COUNTS if name == "answered" or any(getattr(report, name) for report in reports)]
    headings = ["sent/s" if reports[0].rate else "in flight", "requests/s", "positions/s", "p50", "p90", "p99", "max"]
    rows = [
        [
            f"{report.rate or report.concurrency:,g}",
            f"{report.requests_per_second:,.0f}",
            f"{report.positions_per_second:,.0f}",
            *("" if time is None else duration(time) for time in (report.p50, report.p90, report.p99, report.max)),
            *(f"{getattr(report, name):,}" for name in counts),
        ]
        for report in reports
    ]
    show(table([f">{heading}" for heading in (*headings, *counts)], rows))
    if best is not None:
        show("", f"The knee is at {best.concurrency} in flight: {best.positions_per_second:,.0f} positions a second.")


def _write_csv(path: Path, reports: list[Report]) -> None:
    """Numbers only, so nothing in it can be taken for a formula."""
    names = [field.name for field in dataclasses.fields(Report) if field.name != "first_failure"]
    with writing(path), path.open("w", newline="") as file:
        csv.writer(file).writerows([names, *([getattr(report, name) for name in names] for report in reports)])


def _draw(path: Path, title: str, reports: list[Report]) -> None:
    def line(name: str) -> list[tuple[float, float]]:
        return [(r.rate or r.concurrency or 0, y) for r in reports if (y := getattr(r, name)) is not None]

    across = "requests sent a second" if reports[0].rate else "requests in flight"
    draw(path, title, across, {"answered": line("positions_per_second")}, {name: line(name) for name in ("p50", "p99")})
