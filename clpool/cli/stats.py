"""`clpool stats`."""

import time
from typing import Annotated

import trio
import typer
from rich.console import Group, RenderableType
from rich.live import Live

from clpool.api.statistics import ServerStatistics
from clpool.cli import options
from clpool.cli.output import console, duration, fields, plain, show, show_json, table
from clpool.client.connect import ask_statistics, route_to
from clpool.errors import PoolClosed
from clpool.transport.addresses import read_token


def stats(
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="The server's address, such as unix:clpool.sock.")],
    once: Annotated[
        bool, typer.Option("--once", help="Print one snapshot and exit. --json or a pipe implies this.")
    ] = False,
    interval: Annotated[
        float, typer.Option(callback=options.positive, metavar="S", help="Seconds between updates.")
    ] = 1.0,
    token_file: options.TokenFile = None,
    as_json: options.Json = False,
) -> None:
    """Show a server's live statistics.

    Latencies are measured inside the server, so they leave out the connection. The JSON has the fields of a client's
    `statistics()`.
    """
    route = route_to(address, token=read_token(token_file).decode())
    first = trio.run(ask_statistics, route)
    if as_json:
        show_json(first)
    elif once or not console().is_terminal:
        show(_view(first))
    else:
        with Live(_view(first), console=console(), auto_refresh=False) as live:
            while True:
                live.refresh()
                time.sleep(interval)
                try:
                    live.update(_view(trio.run(ask_statistics, route)))
                except PoolClosed as error:  # it may be restarting
                    live.update(plain(error, "red"))


def _view(now: ServerStatistics) -> RenderableType:
    summary = [
        ("networks", ", ".join(f"{name} (version {version})" for name, version in now.versions.items())),
        ("connections", f"{now.connections - 1:,} besides this one"),
        ("rate", f"{now.rows_per_second:,.0f} positions a second, in batches of {now.batch_rows.mean:.1f}"),
        ("limited by", now.limited_by),
        ("positions", f"{now.backlog:,} waiting, {now.outstanding:,} in the pool, {now.rows:,} evaluated"),
        ("pool requests", f"{now.requests:,} answered, {now.failed:,} failed or cancelled, {now.retried:,} retried"),
        ("cache", f"{now.cache.hits:,} hits, {now.cache.misses:,} misses, {now.cache.bytes / 1e6:,.1f} MB"),
    ]
    stages = {"in the queue": now.queue_time, "on the device": now.device_time, "in the pool": now.latency}
    times = [(name, *map(duration, (x.p50, x.p90, x.p99, x.max))) for name, x in stages.items()]
    workers = [
        (
            f"{w.device_index}: {w.device}",
            w.queue,
            w.state,
            ", ".join(f"{loaded.kernels} {loaded.precision}" for loaded in w.networks.values()),
            f"{w.utilization:.0%}",
            f"{w.rows:,}",
            w.restarts,
        )
        for w in now.workers
    ]
    return Group(
        fields(summary),
        "",
        table(["time", ">p50", ">p90", ">p99", ">max"], times),
        "",
        table(["device", ">queue", "state", "kernels", ">busy", ">positions", ">restarts"], workers),
    )
