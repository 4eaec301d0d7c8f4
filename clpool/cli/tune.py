"""`clpool tune`."""

from dataclasses import dataclass
from typing import Annotated

import typer

from clpool.cli import options
from clpool.cli.output import OnDevice, complain, duration, progress, show, show_json, table
from clpool.cli.profile import jobs
from clpool.device.tuning import database, tuner
from clpool.device.tuning.runner import BenchmarkRunner
from clpool.formats import load


@dataclass
class Report(OnDevice):
    file: str
    choices: int
    batches: list[tuner.Outcome]


def tune(
    net: options.Net,
    seconds: Annotated[
        float, typer.Option(callback=options.positive, metavar="S", help="Seconds to search for on each device.")
    ] = 60,
    fresh: Annotated[bool, typer.Option("--fresh", help="Forget this network's earlier tuning first.")] = False,
    board: options.Board = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    devices: options.Devices = None,
    precision: options.Precision = None,
    kernels: options.Kernels = None,
    max_batch: options.MaxBatch = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Search for faster kernels on this machine.

    This tries other kernel variants, tile sizes and work-group sizes, and saves the fastest. Pools that open later use
    them.

    A candidate is kept, and saved at once, if its outputs are right and the whole network is at least 2% faster with it
    twice in a row. One that fails, crashes or hangs is left out. The search goes on from any earlier tuning, and a slow
    build can overrun --seconds. On a GPU it tunes for fp16, so give --precision fp32 if `clpool check` shows that your
    network runs in that.

    The JSON has an object for each device, with `device`, `device_index`, `platform`, `kernels` and `precision`, the
    tuning's `file`, its number of `choices`, and `batches`. Each range of batch sizes has its largest `batch`, that
    batch's seconds `before` and `after`, the number of candidates `tried`, a message for each that `failed`, and
    whether the search was `complete`. A GPU's largest batches are timed three at once, and given a third of that time.
    """
    network, reports = load(net, **options.load_arguments(board, outputs, shapes)), []
    with progress("Looking for devices") as step:
        for job in jobs(options.pool_options(devices, precision, kernels, max_batch, config)):
            step(f"Opening device {job.device}")
            with BenchmarkRunner(network, job) as bench:
                outcomes, key = tuner.tune(bench, seconds, fresh, step), bench.opened.key
            where = job.device.name, job.device.index, job.device.platform, key.family, key.precision
            reports.append(Report(*where, str(key.path), len(database.stored(key)), outcomes))
    if as_json:
        show_json(reports)
        return
    for report in reports:
        for failure in (failure for outcome in report.batches for failure in outcome.failed):
            complain("warning", f"left out {failure}")
        rows = [
            (o.batch, duration(o.before), duration(o.after), o.tried, "finished" if o.complete else "out of time")
            for o in report.batches
        ]
        show(
            f"{network.description} on {report}",
            "",
            table([">batch", ">before", ">after", ">tried", "search"], rows),
            "",
            f"{report.choices} choices saved in {report.file}",
        )
