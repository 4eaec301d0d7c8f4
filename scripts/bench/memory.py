"""The memory that a pool takes, as the proportional size of all its processes, which counts shared pages once.

    python scripts/bench/memory.py further builtin:chess-20x256    # what each further network adds
    python scripts/bench/memory.py analyse NET GAME --devices cpu  # the peak of `clpool analyse`, with empty caches

`further` keeps each Network that it adds, as a caller may, and runs full batches on it. It reads a GPU's memory from
nvidia-smi, so nothing else may be using the card. Linux only.
"""

import argparse
import contextlib
import gc
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import results
from startup import CACHE_VARIABLES, short_name

import clpool
from clpool.network.accuracy import TOLERANCE, worst_error

SETTLING_SECONDS = 0.5


def host_mb(root: int) -> float:
    """Of a process and its descendants."""
    parents, total = {}, 0
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parents[int(folder.name)] = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
    family = [root]
    for pid in family:
        family += [child for child, parent in parents.items() if parent == pid]
        with contextlib.suppress(OSError):
            total += sum(map(int, re.findall(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)))
    return total * 1024 / 1e6


def device_mb() -> float:
    used = results.output_of("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits")
    return sum(map(float, used.split())) * 2**20 / 1e6


def weights_mb(network: clpool.Network) -> float:
    return sum(x.nbytes for x in network.weights.values()) / 1e6


def further(source: str, args: argparse.Namespace) -> dict[str, Any]:
    networks = [clpool.load(source)]
    inputs, answers, used = networks[0].sample_inputs(2, seed=1), [], []
    with clpool.BlockingPool({"0": networks[0]}, devices=args.devices) as pool:
        for number in range(2 + args.copies):  # the first two bring what is paid for only once
            if number:
                scale = np.float32(1 - number / 1000)
                networks.append(networks[0].with_weights({key: x * scale for key, x in networks[0].weights.items()}))
                pool.add(str(number), networks[-1])
            pool.wait_ready()
            loaded = pool.statistics().workers[0].networks[str(number)]
            batch = {name: np.resize(x, (loaded.max_batch, *x.shape[1:])) for name, x in inputs.items()}
            for future in [pool.submit(batch, network=str(number)) for _ in pool.statistics().workers]:
                future.result()
            answers.append(pool.forward(inputs, network=str(number)))
            if number in (1, 1 + args.copies):
                gc.collect()
                time.sleep(args.settle if number == 1 else SETTLING_SECONDS)
                used.append((host_mb(os.getpid()), device_mb()))
    for network, actual in (networks[0], answers[0]), (networks[-1], answers[-1]):
        error, name = worst_error(actual, network.reference(inputs), loaded.precision)
        if not error <= TOLERANCE[loaded.precision]:
            sys.exit(f"output {name!r} is {error:.2g} from the reference")
    host, device = ((after - before) / args.copies for before, after in zip(*used, strict=True))
    return {"network": short_name(source), "weights_mb": weights_mb(networks[0]), "host_mb": host, "device_mb": device}


def analyse(args: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "clpool", "analyse", args.network, args.game, "--json", "-d", args.devices]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        environment = os.environ | {name: str(Path(folder, name)) for name in CACHE_VARIABLES}
        record = {"network": short_name(args.network), "weights_mb": weights_mb(clpool.load(args.network))}
        for caches in "empty", "warm":
            peak, started = 0.0, time.monotonic()
            with subprocess.Popen(command, env=environment, stdout=output) as process:
                while process.poll() is None:
                    peak = max(peak, host_mb(process.pid))
                    time.sleep(0.05)
            if process.returncode:
                sys.exit("the analysis failed")
            record |= {f"{caches}_peak_mb": peak, f"{caches}_seconds": time.monotonic() - started}
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    adding, analysing = modes.add_parser("further"), modes.add_parser("analyse")
    adding.add_argument("networks", nargs="+", help="files or built-in names")
    adding.add_argument("--copies", type=int, default=3, help="how many further networks to take the mean of")
    adding.add_argument("--settle", type=float, default=4, help="seconds for the compiling processes to end")
    analysing.add_argument("network", help="a network file")
    analysing.add_argument("game", help="a game record")
    for mode in adding, analysing:
        mode.add_argument("--devices", default="auto", help="such as pocl, intel or gpu")
        results.add_option(mode)
    args = parser.parse_args()
    records = [analyse(args)] if args.mode == "analyse" else [further(source, args) for source in args.networks]
    print(*records, sep="\n")
    results.save(args.json, records)


if __name__ == "__main__":
    main()
