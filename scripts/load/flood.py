"""One client floods a server with large requests. A polite one should still get most of its half."""

from dataclasses import replace

import trio
from served import Served, all_answered, conclude, describe, parser

from clpool.bench.load import Clients, Plan, Report


async def main() -> dict[str, bool]:
    arguments = parser(__doc__, seconds=10)
    arguments.add_argument("--polite", type=int, default=4, help="the polite client's requests of 32 in flight")
    args = arguments.parse_args()
    reports: dict[str, Report] = {}

    async def run(name: str, plan: Plan) -> None:
        reports[name] = await Clients(server.address).load(plan)
        describe(name, reports[name])

    with Served(args.network, args.device, args.transport) as server:
        polite = server.plan(32, seconds=args.seconds, concurrency=args.polite)
        await run("the peak", replace(polite, seconds=args.seconds / 2, concurrency=32))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, "flooding", server.plan(256, seconds=args.seconds + 2, concurrency=32))
            await trio.sleep(1)
            await run("polite", polite)
    share = reports["polite"].positions_per_second / (reports["the peak"].positions_per_second / 2)
    return {
        f"the polite client has at least 80% of half the peak: {share:.0%}": share >= 0.8,
        "every request was answered rightly": all_answered(*reports.values()),
    }


if __name__ == "__main__":
    conclude(trio.run(main))
