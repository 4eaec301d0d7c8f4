"""`clpool check`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, cast

import numpy as np
import typer

from clpool.cli import options
from clpool.cli.output import OnDevice, plain, progress, show, show_json, table
from clpool.cli.paths import check_writable
from clpool.cli.report import devices_to_check, write_report
from clpool.device.audit import finite_reference
from clpool.device.discovery import DeviceInfo, enumerate_devices
from clpool.device.report import standard_networks
from clpool.errors import DeviceError, Error
from clpool.formats import load
from clpool.network.accuracy import TOLERANCE, Precision
from clpool.network.graph import Array
from clpool.network.network import Network
from clpool.network.ties import error_beyond_ties
from clpool.pool.blocking import BlockingPool
from clpool.pool.settings import Options, read_settings

_BATCH_SIZES = (1, 7)  # and all the positions at once
_SEED = 1  # a pool has already checked itself on seed 0


@dataclass
class Verdict(OnDevice):
    ok: bool = False
    error: float | None = None
    tolerance: float | None = None
    output: str | None = None
    """The one with the largest error."""
    problem: str | None = None


def check(
    net: Annotated[
        str | None,
        typer.Argument(metavar="NET", help="A network file, or a name such as builtin:chess-6x64."),
    ] = None,
    positions: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="How many random positions to compare.")
    ] = 32,
    board: options.Board = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    devices: options.Devices = None,
    precision: options.Precision = None,
    kernels: options.Kernels = None,
    config: options.Config = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Try every kernel variant, and write a report for clpool's maintainers. NET is then optional.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check that each device computes a network correctly.

    This compares each working device with NumPy on random positions: one at a time, in batches of seven, and all at
    once. It exits with status 1 if any device fails. A network that gives NaN for all those positions cannot be
    checked.

    The JSON has an object for each device, with `device`, `device_index`, `platform`, `kernels` and `precision`. `ok`
    says whether it passed, and `problem` why not. `output` is the least accurate output, with its `error` and the
    `tolerance`. What could not be measured is null.

    With --report, it runs three small networks, or NET, on every kernel variant in both precisions. If one of these
    trials crashes or hangs the driver, the others go on. The report has its format's `version`, which is 1, whether it
    is `complete`, the versions of `clpool`, `python` and the `system`, the runtimes' `complaints`, and the `devices`.

    Each device in a report has `trials`, with `network`, `precision`, `variant`, `target`, `ok`, `problem`, `error`,
    `build_seconds` and `batch_seconds`. On a GPU with a matrix unit, `matrix` compares the matrix and portable kernels
    for each network, with `matrix_unit`, `probe_passed`, `problem`, `batch_seconds` and `won`.
    """
    wanted = read_settings(options.pool_options(devices, precision, kernels, config=config))
    loading = options.load_arguments(board, outputs, shapes)
    if report is not None:
        check_writable(report)
        write_report(
            report, standard_networks() if net is None else {"given network": load(net, **loading)}, wanted, as_json
        )
        return
    if net is None:
        raise typer.BadParameter("a network is needed, unless --report is given", param_hint="NET")
    network = load(net, **loading)
    with progress("Looking for devices") as step:
        found = enumerate_devices(trust_cache=True)
        if not (chosen := devices_to_check(found, wanted)):
            raise DeviceError(found.why_none())
        step("Computing the reference")
        inputs = network.sample_inputs(positions, _SEED)
        expected = finite_reference(network, inputs)
        verdicts = []
        for device in chosen:
            step(f"Checking device {device}")
            selector = "numpy" if device.type == "numpy" else str(device.index)
            settings = options.pool_options([selector], precision, kernels, config=config)
            verdicts.append(_judge(device, network, settings, inputs, expected))
    if as_json:
        show_json(verdicts)
    else:
        show(table(["device", "kernels", "precision", ">error", ">allowed", "result"], map(_row, verdicts)))
    if failed := [verdict for verdict in verdicts if not verdict.ok]:
        raise DeviceError(f"{len(failed)} of {len(verdicts)} devices failed the check")


def _judge(
    device: DeviceInfo, network: Network, settings: Options, inputs: Mapping[str, Array], expected: Mapping[str, Array]
) -> Verdict:
    rows = len(next(iter(inputs.values())))
    where, answers = (device.name, device.index, device.platform), []
    try:
        with BlockingPool(network, **settings) as pool:
            pool.wait_ready()
            loaded = pool.statistics().workers[0].networks["default"]
            for size in {*_BATCH_SIZES, rows}:
                pieces = [
                    pool.forward({name: x[first : first + size] for name, x in inputs.items()})
                    for first in range(0, rows, size)
                ]
                answers.append({name: np.concatenate([piece[name] for piece in pieces]) for name in expected})
    except Error as failure:
        return Verdict(*where, None, None, problem=str(failure))
    precision = cast(Precision, loaded.precision)
    error, output = max(error_beyond_ties(network, inputs, answer, expected, precision) for answer in answers)
    limit = TOLERANCE[precision]
    problem = None if error <= limit else f"output {output!r} is too far from the reference"
    return Verdict(*where, loaded.kernels, precision, not problem, error, limit, output, problem)


def _row(verdict: Verdict) -> list[object]:
    numbers = ["" if number is None else f"{number:.1e}" for number in (verdict.error, verdict.tolerance)]
    result = plain("ok", "green") if verdict.ok else plain(f"FAILED: {verdict.problem}", "red")
    return [verdict.title, verdict.kernels or "", verdict.precision or "", *numbers, result]
