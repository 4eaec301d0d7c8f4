#!/usr/bin/env python3
"""Measures encoding along a game, and how the time and memory of `clpool analyse` grow with the file."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import clpool
from clpool.games import chess, go


def encoding_rates(module, network: clpool.Network, path: Path) -> list[float]:
    """Positions for each second of CPU time, a position at a time and a game at a time. Each is the best of five."""
    rates = []
    for whole_games in (False, True):
        seconds = []
        for _ in range(5):
            games = [game.positions for game in module.read_games(path)]  # afresh, since a position keeps its ladders
            started = time.process_time()
            for positions in games if whole_games else itertools.chain(*games):
                module.encode(network, positions)
            seconds.append(time.process_time() - started)
        rates.append(sum(map(len, games)) / min(seconds))
    return rates


def analyse(network: str, text: bytes) -> str:
    """The CPU time includes the device's process, and the memory is that of the larger process."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(text)
        file.flush()
        started = time.monotonic()
        command = [sys.executable, "-m", "clpool", "analyse", network, file.name, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            positions = sum(1 for _ in process.stdout)
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("clpool analyse failed")
    return (
        f"{positions:,} positions, {time.monotonic() - started:.1f} s,"
        f" {usage.ru_utime + usage.ru_stime:.1f} s of CPU time, {usage.ru_maxrss / 1024:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network")
    parser.add_argument("file", type=Path, help="a .pgn or .sgf file with a few games")
    parser.add_argument("--copies", type=int, nargs="*", default=[100, 1000], help="how often to repeat the file")
    options = parser.parse_args()
    module = go if options.file.suffix.lower() == ".sgf" else chess
    single, whole = encoding_rates(module, clpool.load(options.network), options.file)
    print(f"Encoding: {single:,.0f} positions a second one at a time, and {whole:,.0f} a game at a time", flush=True)
    text = options.file.read_bytes() + b"\n"
    if options.copies:
        analyse(options.network, text)  # builds the kernels
    for copies in options.copies:
        print(f"{copies:,} copies: {analyse(options.network, text * copies)}", flush=True)


if __name__ == "__main__":
    main()
