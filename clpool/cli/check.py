"""`clpool check`."""

import itertools
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, cast

import msgspec
import numpy as np
import typer

from clpool import __version__
from clpool.cli import options
from clpool.cli.output import OnDevice, plain, progress, show, show_json, table
from clpool.compiler.targets.matrix.target import Matrix
from clpool.device import contest
from clpool.device.audit import finite_reference
from clpool.device.discovery import DeviceInfo, Enumeration, enumerate_devices, select
from clpool.device.report import Trial, standard_networks, try_contest, try_variants, without_paths
from clpool.errors import DeviceError, Error
from clpool.formats import load
from clpool.network.accuracy import TOLERANCE, Precision
from clpool.network.graph import Array
from clpool.network.network import Network
from clpool.network.ties import error_beyond_ties
from clpool.pool.blocking import BlockingPool
from clpool.pool.settings import Options, Settings, read_settings

_BATCH_SIZES = (1, 7)  # and all the positions at once
_REPORTED = (
    *("index", "name", "type", "vendor", "platform", "device_version", "driver_version", "opencl_c_version"),
    *("compute_units", "memory", "fp16", "working"),
)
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
        options.check_writable(report)
        _report(
            report, standard_networks() if net is None else {"given network": load(net, **loading)}, wanted, as_json
        )
        return
    if net is None:
        raise typer.BadParameter("a network is needed, unless --report is given", param_hint="NET")
    network = load(net, **loading)
    with progress("Looking for devices") as step:
        found = enumerate_devices(trust_cache=True)
        if not (chosen := _choose(found, wanted)):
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


def _choose(found: Enumeration, wanted: Settings) -> list[DeviceInfo]:
    if wanted.devices == "auto":  # the default; `--device auto` comes as a list, and takes what a pool would
        return [device for device in found.devices if device.working]
    return select(found, wanted.devices if isinstance(wanted.devices, list) else [wanted.devices])


def _report(path: Path, networks: Mapping[str, Network], wanted: Settings, as_json: bool) -> None:
    """The file is written again after every trial, in case the next one takes the machine down."""
    precisions: list[Precision] = ["fp32", "fp16"] if wanted.precision == "auto" else [wanted.precision]
    with progress("Looking for devices") as step:
        found = enumerate_devices()
        tried: dict[DeviceInfo, list[Trial]] = {device: [] for device in _choose(found, wanted)}
        contests: dict[DeviceInfo, dict[str, contest.Verdict]] = {device: {} for device in tried}

        def save() -> None:
            if not options.is_stream(path):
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
    with options.writing(path):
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
