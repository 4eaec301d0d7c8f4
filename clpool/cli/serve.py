"""`clpool serve`."""

import enum
from typing import Annotated

import typer

from clpool.cli import options
from clpool.serve import main
from clpool.serve.settings import name_networks, read_configuration


class LogFormat(enum.StrEnum):
    console = "console"
    json = "json"


def serve(
    networks: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=]NET...", help="The networks to serve, as files or built-in names."),
    ] = None,
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS", help="Listen on unix:PATH, tcp://HOST:PORT or tls://HOST:PORT. May be repeated."
        ),
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Also serve HTTP, with the Open Inference Protocol and /metrics."),
    ] = None,
    token_file: options.TokenFile = None,
    tls_certificate: Annotated[
        str | None, typer.Option(metavar="FILE", help="The server's certificate in PEM, for tls:// and HTTPS.")
    ] = None,
    tls_key: Annotated[
        str | None, typer.Option(metavar="FILE", help="The private key, if it is not in the certificate's file.")
    ] = None,
    allow_swap: Annotated[bool | None, typer.Option(help="Let clients swap, add and remove networks.")] = None,
    private: Annotated[
        bool,
        typer.Option(
            "--private",
            help="Serve the parent program: print an address, allow swaps, and stop when standard input closes.",
        ),
    ] = False,
    watch: Annotated[bool | None, typer.Option(help="Swap in a network when its file is replaced.")] = None,
    log_format: Annotated[
        LogFormat | None, typer.Option(help="The format of the log, which goes to standard error.")
    ] = None,
    board: options.Board = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    devices: options.Devices = None,
    precision: options.Precision = None,
    kernels: options.Kernels = None,
    max_batch: options.MaxBatch = None,
    config: options.Config = None,
) -> None:
    """Share one pool with other processes.

    The server takes requests from any number of clients, and batches them together.

    A name has up to 64 letters, digits, `_`, `.` and `-`. A single network without a name is called `default`, and
    several are called by their files' names, up to the first dot. With --allow-swap, the server may start with no
    network.

    Port 0 picks a free port. A socket file that a dead server left behind is replaced. The server raises its limit on
    open files to fit `max_connections`, and keeps a quarter of them, up to 1,024, for restarts and swaps.
    """
    loading = options.load_arguments(board, outputs, shapes)
    for name, value in loading.items():
        if value is not None and not networks:
            raise typer.BadParameter(
                f"it applies only to networks on the command line; in --config, give `{name}`", param_hint=f"--{name}"
            )
    if private and (listen or http or token_file or tls_certificate or tls_key):
        raise typer.BadParameter("a private server chooses its own address, and has no token", param_hint="--private")
    server = {
        "listen": listen or None,
        "http": http,
        "token_file": token_file,
        "tls_certificate": tls_certificate,
        "tls_key": tls_key,
        "allow_swap": private or allow_swap,
        "watch": watch,
        "log_format": log_format and log_format.value,
    }
    pool = options.pool_options(devices, precision, kernels, max_batch)
    main.run(*read_configuration(config, name_networks(networks or [], **loading), server, pool), private)
