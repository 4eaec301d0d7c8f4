"""`clpool check`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, cast

import numpy as np
import typer

from clpool.cli import options
from clpool.cli.output import OnDevice, plain, progress, show, show_json, table
from clpool.device.checks import finite_reference
from clpool.device.discovery import DeviceInfo, enumerate_devices, select
from clpool.errors import DeviceError, Error
from clpool.formats import load
from clpool.network.accuracy import TOLERANCE, Precision, worst_error
from clpool.network.graph import Array
from clpool.network.network import Network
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
    net: options.Net,
    positions: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="How many random positions to compare.")
    ] = 32,
    board: options.Board = None,
    devices: options.Devices = None,
    precision: options.Precision = None,
    kernels: options.Kernels = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Compare each working device with the NumPy reference, at several batch sizes."""
    network = load(net, board=board)
    named = read_settings(options.pool_options(devices, config=config)).devices
    with progress("Looking for devices") as step:
        found = enumerate_devices(trust_cache=True)
        if named == "auto":  # the default; `--device auto` comes as a list, and takes what a pool would
            chosen = [device for device in found.devices if device.working]
        else:
            chosen = select(found, named if isinstance(named, list) else [named])
        if not chosen:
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
    error, output = max(worst_error(answer, expected, precision) for answer in answers)
    limit = TOLERANCE[precision]
    problem = None if error <= limit else f"output {output!r} is too far from the reference"
    return Verdict(*where, loaded.kernels, precision, not problem, error, limit, output, problem)


def _row(verdict: Verdict) -> list[object]:
    numbers = ["" if number is None else f"{number:.1e}" for number in (verdict.error, verdict.tolerance)]
    result = plain("ok", "green") if verdict.ok else plain(f"FAILED: {verdict.problem}", "red")
    return [verdict.title, verdict.kernels or "", verdict.precision or "", *numbers, result]
