"""Sends altered requests to a server that it starts, over the socket, shared memory and HTTP, under a cap on memory.

    python scripts/fuzz_server.py --seeds 5000

A bystander checks its own answers all the while. `--first N --seeds 1` repeats one round. It needs Linux and the test
extra, and stops with a traceback at the first fault.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.serve.fuzz import fuzz

TRANSPORTS = ["socket", "shared_memory", "http"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=2000, help="how many rounds to run on each transport")
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=TRANSPORTS)
    args = parser.parse_args()
    answers, rise = fuzz(range(args.first, args.first + args.seeds), args.transports)
    print(f"No fault in {args.seeds:,} rounds on each transport. The bystander had {answers:,} right answers.")
    print(f"The server's peak memory rose by {rise / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
