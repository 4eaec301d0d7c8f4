"""The time from process start to a network's first result and to its full speed, and the memory that the pool holds.

Each run is a new Python process. The first has empty caches, clpool's and the driver's, and fills them for the rest.
Memory is summed over the process and its device processes once a full batch has run: as resident sizes, which count
shared pages in each process, and as proportional sizes, which count them once. Linux only.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import cast

import numpy as np
import results

import clpool
from clpool.network.accuracy import TOLERANCE, Precision, worst_error

PROGRAM = """
import sys, time
import numpy as np, trio, clpool

async def main(source, devices, folder, until):
    inputs = dict(np.load(f"{folder}/in.npz"))
    async with clpool.open_pool(clpool.load(source), devices=devices) as pool:
        results = [await pool.forward(inputs)]
        times = [time.monotonic()]
        if until == "full speed":
            if hasattr(pool, "wait_ready"):  # older versions open on their fastest kernels
                await pool.wait_ready()
            results.append(await pool.forward(inputs))
            times.append(time.monotonic())
        np.savez(f"{folder}/out.npz", **{name: np.concatenate([y[name] for y in results]) for name in results[0]})
        workers = pool.statistics().workers
        loaded = workers[0].networks["default"]
        await pool.forward({name: x.repeat(loaded.max_batch, 0) for name, x in inputs.items()})
        print(times[0], times[-1], loaded.precision, *{worker.pid for worker in workers}, flush=True)
        sys.stdin.read()

trio.run(main, *sys.argv[1:])
"""
CACHE_VARIABLES = ("CLPOOL_CACHE", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")


def megabytes(pids: list[int], field: str) -> float:
    rollups = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(map(int, re.findall(rf"^{field}: +(\d+) kB", rollups, re.MULTILINE))) * 1024 / 1e6


def short_name(source: str) -> str:
    """Without a folder, an extension, or the counts of samples in the names of KataGo's files."""
    return re.sub(r"-s\d+-d\d+", "", Path(source.removeprefix("builtin:")).name.partition(".")[0])


def one_run(source: str, args: argparse.Namespace, environment: dict[str, str]) -> dict[str, float]:
    net = clpool.load(source)
    inputs = net.sample_inputs(1, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "in.npz"), allow_pickle=False, **inputs)
        until = "first result" if args.first_only else "full speed"
        command = [sys.executable, "-P", "-c", PROGRAM, source, args.devices, folder, until]
        started = time.monotonic()
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | environment
        ) as process:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                sys.exit("the pool did not start")
            first, last, loaded_as, *workers = line.split()
            precision = cast(Precision, loaded_as)
            pids = [process.pid, *map(int, workers)]
            memory = {"resident_mb": megabytes(pids, "Rss"), "proportional_mb": megabytes(pids, "Pss")}
        with np.load(Path(folder, "out.npz")) as outputs:
            expected = {name: y.repeat(len(outputs[name]), 0) for name, y in net.reference(inputs).items()}
            error, name = worst_error(dict(outputs), expected, precision)
    if error > TOLERANCE[precision]:
        sys.exit(f"output {name!r} is {error:.2g} from the reference")
    full_speed = {} if args.first_only else {"full_speed_seconds": float(last) - started}
    return {"first_result_seconds": float(first) - started, **full_speed, **memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="+", help="files or built-in names")
    parser.add_argument("--devices", default="auto", help="such as pocl, intel or gpu")
    parser.add_argument("--runs", type=int, default=5, help="how many runs with warm caches to take the median of")
    parser.add_argument("--first-only", action="store_true", help="stop at the first result with empty caches")
    parser.add_argument("--caches", help="an empty folder in which to leave the caches, in place of a temporary one")
    parser.add_argument("--source", help="a folder with another version's clpool package, to time that version")
    results.add_option(parser)
    args, records = parser.parse_args(), []
    for source in args.networks:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(args.caches or temporary, short_name(source)).absolute()
            environment = {name: str(folder / name) for name in CACHE_VARIABLES}
            if args.source:
                environment["PYTHONPATH"] = os.pathsep.join(filter(None, [args.source, os.environ.get("PYTHONPATH")]))
            for caches, count in ("empty", 1), ("warm", 0 if args.first_only else args.runs):
                if runs := [one_run(source, args, environment) for _ in range(count)]:
                    figures = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
                    records.append({"network": short_name(source), "caches": caches, **figures})
                    print(records[-1], flush=True)
                    results.save(args.json, records)


if __name__ == "__main__":
    main()
