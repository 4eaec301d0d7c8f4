"""Times `pool.swap` while four callers keep the device busy, and checks each version against the NumPy reference."""

import argparse
import statistics
import sys
import time
from typing import Any

import numpy as np
import results
import trio
from pool_gpu import ROWS, loaded

import clpool
from clpool.network.accuracy import TOLERANCE, worst_error


async def measure(args: argparse.Namespace) -> list[dict[str, Any]]:
    network, records = clpool.load(args.network), []
    inputs, answers = network.sample_inputs(2, seed=1), []
    async with clpool.open_pool(network, devices=args.devices) as pool:
        await pool.wait_ready()
        async with loaded(pool, network, 4, args.rows) as load:
            for what in "arrays", "a Network":
                seconds, gaps = [], []
                for step in range(args.swaps):
                    weights = {name: x * np.float32(1 - 0.01 * (1 + step)) for name, x in network.weights.items()}
                    new = network.with_weights(weights)
                    await load.rate(0.05)
                    first, started = len(load.answers) - 1, time.perf_counter()
                    await pool.swap(weights if what == "arrays" else new)
                    seconds.append(time.perf_counter() - started)
                    actual = await pool.forward(inputs)
                    gaps.append(np.diff([at for at, _ in load.answers[first:]]).max(initial=0))
                answers.append((new, actual))
                record = {"network": args.network.removeprefix("builtin:"), "what": f"{what}, under load"}
                figures = {"seconds": statistics.median(seconds), "worst_seconds": max(seconds)}
                records.append(record | figures | {"longest_gap_seconds": float(max(gaps))})
                print(records[-1], flush=True)
        precision = pool.statistics().workers[0].networks["default"].precision
    for new, actual in answers:
        error, name = worst_error(actual, new.reference(inputs), precision)
        if not error <= TOLERANCE[precision]:
            sys.exit(f"after a swap, output {name!r} is {error:.2g} from the reference")
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("network", nargs="?", default="builtin:go-20x256", help="a file or a built-in name")
    parser.add_argument("--devices", default="auto", help="the pool's devices")
    parser.add_argument("--rows", type=int, default=ROWS, help="the positions in each caller's requests")
    parser.add_argument("--swaps", type=int, default=5, help="how many of each kind to take the median of")
    results.add_option(parser)
    args = parser.parse_args()
    results.save(args.json, trio.run(measure, args))


if __name__ == "__main__":
    main()
