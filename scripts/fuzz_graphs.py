"""Compares a device, the NumPy reference and ONNX Runtime on random models, with masks, large values and odd shapes.

    python scripts/fuzz_graphs.py --device gpu --seeds 500 --processes 8

Seeds take turns at the precisions and at the targets. `--first N --seeds 1` repeats one. It needs the test
extra, and exits with 1 if anything disagrees.
"""

import argparse
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.differential.compare import differences
from tests.runtimes import Target, run_on


def try_seed(device: str, operators: int, seed: int) -> tuple[list[str], int]:
    precision = ("fp32", "fp16")[seed % 2]
    target = Target(device, "portable" if seed % 8 >= 6 else "auto")
    run = None if device == "none" else partial(run_on, target, precision=precision)
    try:
        return differences(seed, run, precision, operators)
    except Exception:
        return [f"seed {seed}: {traceback.format_exc(limit=-3)}"], 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["intel", "pocl", "gpu", "none"], default="intel")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=200, help="how many models to try")
    parser.add_argument("--operators", type=int, default=8, help="in each model's trunk")
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    failed = total = 0
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as workers:
        seeds = range(args.first, args.first + args.seeds)
        for found, compared in workers.map(partial(try_seed, args.device, args.operators), seeds):
            failed, total = failed + bool(found), total + compared
            for text in found:
                print(text, flush=True)
    print(f"{failed} of {args.seeds} models disagreed, in {total} comparisons of outputs")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
