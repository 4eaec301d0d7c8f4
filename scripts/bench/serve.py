"""What going through `clpool serve` costs, over a Unix socket, beside an embedded pool in the same run.

On a real network: the rate with requests of 32 positions. On a trivial one: the rate with single positions, and the
time added to a lone request. The two pools are open together and take turns. Every answer is checked, except in the
rate on the trivial network, where that would cost the client more than the request does.
"""

import argparse
import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import trio

import clpool
from clpool.bench.load import Plan, Report, load_pool

sys.path.append(str(Path(__file__).resolve().parents[1] / "load"))
from served import Served, all_answered

TRIVIAL = "builtin:go3-0x2"


async def by_turns(server: Served, plans: list[Plan], args: argparse.Namespace) -> list[list[tuple[Report, Report]]]:
    """For each plan and turn, the embedded pool's report and the server's."""
    async with clpool.open_pool(server.network, devices=args.device) as pool, clpool.connect(server.address) as client:
        await pool.wait_ready()
        turns = [
            [(await load_pool(pool, plan), await load_pool(client, plan)) for _ in range(args.turns + 1)][1:]
            for plan in plans
        ]
    for report in (report for pairs in turns for pair in pairs for report in pair):
        if not all_answered(report):
            sys.exit(f"a request failed or was answered wrongly: {report.first_failure}")
    return turns


def medians(pairs: list[tuple[Report, Report]], field: str) -> tuple[float, float]:
    embedded, served = (statistics.median(getattr(pair[side], field) for pair in pairs) for side in (0, 1))
    return embedded, served


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", nargs="?", default="builtin:go-20x256", help="a file or a built-in name")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", choices=["network", "trivial"], help="one of the two parts")
    parser.add_argument("--concurrency", type=int, default=32, help="requests of 32 in flight")
    parser.add_argument("--seconds", type=float, default=0.6, help="for each turn")
    parser.add_argument("--turns", type=int, default=3, help="after one to warm up")
    parser.add_argument("--json", action="store_true", help="JSON on standard output, and the lines on standard error")
    args = parser.parse_args()
    figures: dict[str, object] = {}

    def report(name: str, embedded: float, served: float, line: str) -> None:
        figures[name] = {"embedded": embedded, "served": served}
        print(line, file=sys.stderr if args.json else sys.stdout, flush=True)

    if args.only != "trivial":
        with Served(args.network, args.device) as server:
            (pairs,) = await by_turns(
                server, [server.plan(32, seconds=args.seconds, concurrency=args.concurrency)], args
            )
        embedded, served = medians(pairs, "positions_per_second")
        line = f"{args.network} in 32s: {served:,.0f} positions/s, embedded {embedded:,.0f}, {served / embedded:.2f}x"
        report("positions_per_second", embedded, served, line)
    if args.only != "network":
        with Served(TRIVIAL, args.device) as server:
            lone = server.plan(1, seconds=args.seconds / 3)
            many = replace(lone, seconds=args.seconds, concurrency=1024, expected=None)
            rates, latencies = await by_turns(server, [many, lone], args)
        embedded, served = medians(rates, "requests_per_second")
        report("trivial_requests_per_second", embedded, served, f"trivial: {served:,.0f}/s, embedded {embedded:,.0f}")
        embedded, served = medians(latencies, "p50")
        line = f"alone: {served * 1e6:.0f} us, embedded {embedded * 1e6:.0f}, {(served - embedded) * 1e6:.0f} us added"
        report("lone_seconds", embedded, served, line)
    if args.json:
        print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    trio.run(main)
