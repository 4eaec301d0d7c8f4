"""`clpool analyse`."""

import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from clpool.cli import options
from clpool.cli.analyse_input import Inputs
from clpool.cli.analyse_output import Chart, JsonLines, Table, describe
from clpool.cli.output import complain, console
from clpool.cli.plot import check_plot
from clpool.client.blocking import BlockingClient
from clpool.errors import RequestError
from clpool.formats import load
from clpool.games import go, lc0
from clpool.games.analysis import Analyser, Analysis
from clpool.games.evaluation import NetworkInfo, wrong_network
from clpool.games.mistakes import find_mistakes
from clpool.pool.blocking import BlockingPool
from clpool.transport.addresses import read_token

_REPORT_SECONDS = 5


def analyse(
    net: Annotated[
        str, typer.Argument(metavar="NET", help="A network file. With --connect, the name of a served network.")
    ],
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE",
            help="Files of SGF, PGN, FEN or EPD, folders or archives of them, or - for standard input.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each position.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Draw the win rate of the first 10 games or 10,000 FEN lines, as .png, .svg or .pdf."
        ),
    ] = None,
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

    This shows the likeliest moves and the win rate in each position, and the largest mistakes in each game.
    It does not search. For a real review, run KataGo or Lc0 on clpool.

    In a folder or an archive, it reads the files that end in .sgf or .sgfs for Go, and in .pgn, .fen or .epd for chess,
    and skips hidden ones. Archives can be gzip, zstd, bzip2, xz, tar or zip, but a zip file cannot come through a pipe
    or from another archive. An archive may expand to 200 times its size, or to 64 MiB if that is more, through at most
    four layers. A .tar.gz has two.

    Each line of JSON has the `file`, the `game` and the `ply`, which both count from 0, the `turn`, and the `move` that
    was played, or null in the last position. `policy`, `win`, `draw` and `loss` are for the side to move, and so are
    `lead` and `moves_left` where the network predicts them. In Go, `komi` and `rules` are those that the network was
    given, or null for Leela Zero's.
    """
    if not files and not connect:
        raise typer.BadParameter("expected a network and then a file of games", param_hint="FILE")
    if connect and any((board, outputs, shapes, devices, precision, kernels, max_batch, config)):
        raise typer.BadParameter("the server chooses how the network is loaded and run", param_hint="--connect")
    check_plot(plot)
    paths = files or []
    pool: BlockingPool | BlockingClient
    network: NetworkInfo
    with ExitStack() as stack:
        if connect:
            pool = stack.enter_context(BlockingClient(connect, token=read_token(token_file).decode()))
            name, paths = _served_name(pool.networks, [net, *paths])
            network = pool.networks[name]
        else:
            network = loaded = load(net, **options.load_arguments(board, outputs, shapes))
        module = _module_for(network)
        if module is not go and (rules, komi) != (None, None):
            raise RequestError(f"--rules and --komi are for Go, but {network.description} is a chess network")
        read = partial(go.read_games, rules=rules, komi=komi) if module is go else module.read_games
        inputs = Inputs(paths, read, network)
        stream = iter(inputs)
        if not (first := next(stream, None)):  # so this fails before kernels are built
            raise typer.Exit(1)
        advance = stack.enter_context(_progress(inputs))
        if not connect:
            if precision is None and config is None:  # reading and encoding take the time, so fp16 gains little
                precision = options.PrecisionName.fp32
            settings = options.pool_options(devices, precision, kernels, max_batch, config)
            pool = stack.enter_context(BlockingPool(loaded, **settings))
            (name,) = pool.networks
        evaluate = partial(module.evaluate, pool, network=name)
        mistakes = partial(find_mistakes, play=go.Position.play if module is go else module.play, evaluate=evaluate)
        output = JsonLines(network) if as_json else Table(network, top, mistakes, paths[0] if len(paths) == 1 else None)
        analyser = Analyser(network, module.encode, module.decode, partial(pool.submit, network=name))
        chart, bad_games = Chart(), 0
        entries, ahead = itertools.tee(itertools.chain([first], stream))
        for analysis, entry in zip(analyser.analyse(entry.game for entry in ahead), entries, strict=True):
            if analysis.game.error:
                complain("error", f"{entry.file}: {describe(analysis, entry.place)}: {analysis.game.error}")
                bad_games += 1
            else:
                output.show(analysis, entry.file)
                chart.add(analysis)
            advance(analysis)
    if plot and chart.lines:
        chart.draw(plot, network.description)
    if bad_games:
        raise RequestError(f"{bad_games:,} of {analysis.number + 1:,} games could not be analysed")
    if inputs.failures:
        raise RequestError(f"{inputs.failures:,} of the files could not be read")


def _served_name(networks: Mapping[str, NetworkInfo], arguments: list[str]) -> tuple[str, list[str]]:
    """The server's name for the network, and the paths. NET may be left out, or be the name of the network's file."""
    first, *rest = arguments
    if rest and first in networks:
        return first, rest
    files = {name: Path(network.description.rsplit(" (", 1)[0]).name for name, network in networks.items()}
    names = [name for name, file in files.items() if file == Path(first).name]
    if rest and len(names) == 1:
        return names[0], rest
    left_out = not rest or first == "-" or os.path.exists(first)
    if left_out and len(networks) == 1:
        return next(iter(networks)), arguments
    got = "" if left_out else f", got {first!r}"
    raise RequestError(f"expected NET to name one of the server's networks {list(networks)}{got}")


def _module_for(network: NetworkInfo) -> ModuleType:
    """`go` or `chess`."""
    if not go.fits(network) and not lc0.fits(network):
        raise wrong_network(network, "a network with the inputs and outputs of Lc0, KataGo or Leela Zero")
    game = "go" if go.fits(network) else "chess"
    try:
        importlib.import_module("chardet")
        module = importlib.import_module(f"clpool.games.{game}")
    except ModuleNotFoundError as error:
        raise RequestError(f"reading games needs {error.name}: run `pip install 'clpool[{game}]'`") from None
    module.encode(network, [])  # what is wrong with the network is not each game's error
    return module


@contextmanager
def _progress(inputs: Inputs) -> Iterator[Callable[[Analysis], None]]:
    """Gives a function to call after each game. A terminal gets a bar, and anything else a line every few seconds."""
    size = inputs.size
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
            done = inputs.done
            text = f"Analysed {positions:,} positions, up to game {analysis.number:,}"
            bar.update(task, description=text, completed=done)
            if bar.disable and time.monotonic() > reported + _REPORT_SECONDS:
                print(f"{text}, {done / size:.0%} of the input" if size else text, file=sys.stderr, flush=True)
                reported = time.monotonic()

        yield advance
