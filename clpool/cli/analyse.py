"""`clpool analyse`."""

import importlib
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from clpool.cli import options
from clpool.cli.analyse_output import Chart, Table, describe, print_json
from clpool.cli.output import complain, console
from clpool.cli.plot import check_plot
from clpool.client.blocking import BlockingClient
from clpool.errors import RequestError
from clpool.formats import load
from clpool.games import go, lc0
from clpool.games.analysis import Analyser, Analysis
from clpool.games.evaluation import NetworkInfo, wrong_network
from clpool.games.records import Game
from clpool.pool.blocking import BlockingPool
from clpool.transport.addresses import read_token

_SGF = re.compile(rb"\(\s*;\s*[A-Za-z]+\s*\[")
_PGN_OR_FEN = re.compile(rb'\[\s*\w+\s+"|\b1\.\s*[a-hN][a-h]?[34]|(?:[1-8pnbrqk]+/){7}', re.IGNORECASE)
_REPORT_SECONDS = 5


def analyse(
    net: Annotated[
        str, typer.Argument(metavar="NET", help="A network file. With --connect, the name of a served network.")
    ],
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="A file of SGF, PGN, FEN or EPD, or - for standard input.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each position.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the win rate as .png, .svg or .pdf.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many moves each row of the table lists.")] = 3,
    rules: Annotated[str | None, typer.Option(metavar="NAME", help="Go rules to use in place of the file's.")] = None,
    komi: Annotated[float | None, typer.Option(metavar="POINTS", help="A komi to use in place of the file's.")] = None,
    connect: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use this server. Leave NET out if it has only one network.")
    ] = None,
    token_file: options.TokenFile = None,
    board: options.Board = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    devices: options.Devices = None,
    precision: Annotated[
        options.PrecisionName | None,
        typer.Option(help="The precision to compute in. The default is fp32, unless --config is given."),
    ] = None,
    kernels: options.Kernels = None,
    max_batch: options.MaxBatch = None,
    config: options.Config = None,
) -> None:
    """Analyse games of chess or Go.

    This shows the likeliest moves and the win rate in each position, and the largest swings in each game.
    """
    if file is None and not connect:
        raise typer.BadParameter("expected a network and then a file of games", param_hint="FILE")
    if connect and any((board, outputs, shapes, devices, precision, kernels, max_batch, config)):
        raise typer.BadParameter("the server chooses how the network is loaded and run", param_hint="--connect")
    check_plot(plot)
    wanted, path = (None, net) if file is None else (net, file)
    pool: BlockingPool | BlockingClient
    network: NetworkInfo
    with ExitStack() as stack:
        source = stack.enter_context(_open(path))
        if connect:
            pool = stack.enter_context(BlockingClient(connect, token=read_token(token_file).decode()))
            name = _served_name(pool.networks, wanted)
            network = pool.networks[name]
        else:
            network = loaded = load(net, **options.load_arguments(board, outputs, shapes))
        module, games = _read(source, path, network, rules, komi)
        advance = stack.enter_context(_progress(source))
        if not connect:
            if precision is None and config is None:  # reading and encoding take the time, so fp16 gains little
                precision = options.PrecisionName.fp32
            settings = options.pool_options(devices, precision, kernels, max_batch, config)
            pool = stack.enter_context(BlockingPool(loaded, **settings))
            (name,) = pool.networks
        chart, bad_games = Chart(), 0
        show = print_json if as_json else Table(top).show
        analyser = Analyser(network, module.encode, module.decode, partial(pool.submit, network=name))
        for analysis in analyser.analyse(games):
            if analysis.game.error:
                complain("error", f"{path}: {describe(analysis)}: {analysis.game.error}")
                bad_games += 1
            else:
                show(analysis)
                chart.add(analysis)
            advance(analysis)
    if plot and chart.lines:
        chart.draw(plot, network.description)
    if bad_games:
        raise RequestError(f"{bad_games:,} of {analysis.number + 1:,} games could not be analysed")


def _open(path: str) -> BufferedReader:
    try:
        return open(0, "rb", closefd=False) if path == "-" else open(path, "rb")
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None


def _served_name(networks: Mapping[str, NetworkInfo], wanted: str | None) -> str:
    """The server's name for a network, which may also be given by the name of its file."""
    if wanted is not None and wanted in networks:
        return wanted
    names = [
        name
        for name, network in networks.items()
        if wanted is None or Path(network.description.rsplit(" (", 1)[0]).name == Path(wanted).name
    ]
    if len(names) != 1:
        got = "" if wanted is None else f", got {wanted!r}"
        raise RequestError(f"expected NET to name one of the server's networks {list(networks)}{got}")
    return names[0]


def _read(
    source: BufferedReader, path: str, network: NetworkInfo, rules: str | None, komi: float | None
) -> tuple[ModuleType, Iterator[Game[Any]]]:
    """The module for the network's game, and the file's games. It reads the first, to fail before kernels are built."""
    head, is_go = source.peek(), go.fits(network)
    if not is_go and not lc0.fits(network):
        raise wrong_network(network, "a network with the inputs and outputs of Lc0, KataGo or Leela Zero")
    has_sgf = _SGF.search(head)
    if has_sgf and not is_go:
        raise RequestError(f"{path} has games of Go, but {network.description} is a chess network")
    if is_go and not has_sgf and _PGN_OR_FEN.search(head):
        raise RequestError(f"{path} has games of chess, but {network.description} is a Go network")
    if not is_go and (rules, komi) != (None, None):
        raise RequestError(f"--rules and --komi are for Go, but {network.description} is a chess network")
    try:
        module = go if is_go else importlib.import_module("clpool.games.chess")
        games = go.read_games(source, rules=rules, komi=komi) if is_go else module.read_games(source)
        first = next(games, None)
    except ModuleNotFoundError as error:
        raise RequestError(str(error)) from None
    if first is None:
        raise RequestError(f"{path} has no games: expected {'SGF' if is_go else 'PGN, FEN or EPD'}, in UTF-8")
    module.encode(network, [])  # what is wrong with the network is not each game's error
    return module, itertools.chain([first], games)


@contextmanager
def _progress(source: BufferedReader) -> Iterator[Callable[[Analysis], None]]:
    """Gives a function to call after each game. A terminal gets a bar, and anything else a line every few seconds."""
    size = os.fstat(source.fileno()).st_size if source.seekable() else 0
    errors, positions, reported = console(stderr=True), 0, time.monotonic()
    with Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TimeRemainingColumn(),
        console=errors,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # which prints results above the bar, but on standard error
        disable=not errors.is_terminal,
    ) as bar:
        task = bar.add_task("Building kernels", total=size or None)

        def advance(analysis: Analysis) -> None:
            nonlocal positions, reported
            positions += len(analysis.evaluations)
            done = source.tell() if size else 0
            text = f"Analysed {positions:,} positions, up to game {analysis.number:,}"
            bar.update(task, description=text, completed=done)
            if bar.disable and time.monotonic() > reported + _REPORT_SECONDS:
                print(f"{text}, {done / size:.0%} of the file" if size else text, file=sys.stderr, flush=True)
                reported = time.monotonic()

        yield advance
