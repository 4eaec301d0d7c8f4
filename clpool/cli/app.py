"""Puts the subcommands together, and turns their errors into messages."""

import io
import sys
import warnings
from importlib.resources import files
from typing import Annotated

import typer

from clpool import __version__
from clpool.cli import analyse, bench, check, devices, inspect, load, onnxruntime, run, serve, stats, tune
from clpool.cli.output import complain
from clpool.errors import Error, first_error

app = typer.Typer(
    help="A batching neural-network evaluator for game-search engines, on any OpenCL device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    devices.devices,
    inspect.inspect,
    analyse.analyse,
    run.run,
    check.check,
    bench.bench,
    tune.tune,
    serve.serve,
    onnxruntime.onnxruntime,
    load.load,
    stats.stats,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"clpool {__version__}")
        raise typer.Exit


def _print_include_dir(wanted: bool) -> None:
    if wanted:
        print(files("clpool.clients") / "c")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
    include_dir: Annotated[
        bool, typer.Option("--include-dir", callback=_print_include_dir, help="Show the folder of clpool.h and exit.")
    ] = False,
) -> None:
    """The options that come before a subcommand."""


def execute() -> int:
    """The exit status, where typer does not exit by itself."""
    warnings.showwarning = lambda message, *_, **__: complain("warning", message)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # on Windows, a pipe has a legacy code page
    status = 0
    try:
        app(prog_name="clpool")
    except* (Error, OSError, MemoryError) as group:
        error = first_error(group)
        complain("error", str(error) or type(error).__name__)
        status = 1
    return status
