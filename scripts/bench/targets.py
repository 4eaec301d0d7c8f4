"""Targets beside each other on one GPU, through a pool in fp16, and beside another version of clpool.

    python scripts/bench/targets.py NET [NET ...] --kernels matrix portable
    python scripts/bench/targets.py NET [NET ...] --kernels auto --baseline FOLDER

Each network on each target is a process. They all get ready at once, and then take turns on the device.
Exits with 1 if any outputs are wrong. Of KataGo's 64 positions, one that is checked is on a 9x9 board.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import results
import trio
from measure import Workload, sustained

import clpool
from clpool.network.accuracy import TOLERANCE

ROOT = Path(__file__).resolve().parents[2]


async def side(options: argparse.Namespace) -> None:
    """Prints a line once it is ready, and then answers each line with a rate and an error."""
    net = clpool.load(options.nets[0])
    work = Workload(net, options.rows)
    async with clpool.open_pool(net, devices=options.device, precision="fp16", kernels=options.kernels[0]) as pool:
        await pool.wait_ready()
        print(flush=True)
        while await trio.to_thread.run_sync(sys.stdin.readline):
            rate, last = await sustained(pool.forward, work, options.requests, options.seconds)
            print(json.dumps([rate, max(work.batch_error(result, "fp16") for result in last)]), flush=True)


def start(options: argparse.Namespace, net: str, kernels: str, checkout: Path) -> subprocess.Popen[str]:
    shared = [f"--{name}={getattr(options, name)}" for name in ("device", "requests", "rows", "seconds")]
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, net, "--side", "--kernels", kernels, *shared]
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def turn(process: subprocess.Popen[str]) -> list[float]:
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nets", nargs="+", metavar="NET")
    parser.add_argument("--kernels", nargs="+", default=["matrix", "portable"])
    parser.add_argument("--baseline", type=Path, help="holds another clpool package, timed on the last of --kernels")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--requests", type=int, default=2, help="in flight")
    parser.add_argument("--rows", type=int, default=64, help="positions in a request")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--side", action="store_true", help=argparse.SUPPRESS)
    results.add_option(parser)
    options = parser.parse_args()
    if options.side:
        trio.run(side, options)
        return 0

    if options.baseline and not (options.baseline / "clpool" / "__init__.py").exists():
        parser.error(f"{options.baseline} holds no clpool package")
    ways = {"baseline": (options.kernels[-1], options.baseline.resolve())} if options.baseline else {}
    ways |= {name: (name, ROOT) for name in options.kernels}
    sides = {(net, name): start(options, net, *way) for net in options.nets for name, way in ways.items()}
    for process in sides.values():
        process.stdout.readline()
    turns = [{key: turn(process) for key, process in sides.items()} for _ in range(options.turns)]
    rates = {key: statistics.median(one[key][0] for one in turns) for key in sides}
    errors = {key: max(one[key][1] for one in turns) for key in sides}
    for (net, name), rate in rates.items():
        ratio = rate / rates[net, next(iter(ways))]
        print(f"{Path(net).name:32} {name:9} {rate:9,.0f}/s {ratio:5.2f}x   error {errors[net, name]:.1e}", flush=True)
    load = f"{options.requests}x{options.rows}"
    names = {net: Path(net).name.partition(".")[0] for net in options.nets}
    records = [
        {"network": names[net], "kernels": way, "load": load, "rate": rate, "error": errors[net, way]}
        for (net, way), rate in rates.items()
    ]
    results.save(options.json, records)
    for process in sides.values():
        process.communicate()
    return int(not all(error <= TOLERANCE["fp16"] for error in errors.values()))


if __name__ == "__main__":
    sys.exit(main())
