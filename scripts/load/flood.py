"""One client floods a server with large requests. The light clients should still get most of their fair share."""

from collections.abc import Sequence
from dataclasses import replace

import trio
from served import Served, all_answered, conclude, describe, parser

from clpool.bench.load import Clients, Plan, Report, load_pools
from clpool.client.client import Client


async def main() -> dict[str, bool]:
    arguments = parser(__doc__, seconds=10)
    arguments.add_argument(
        "--light", "--polite", type=int, default=4, help="each light client's requests of 32 in flight"
    )
    arguments.add_argument("--connections", type=int, default=2, help="the flooding client and the light ones")
    args = arguments.parse_args()
    reports: dict[str, Report] = {}

    async def run(name: str, pools: Sequence[Client], plan: Plan) -> None:
        reports[name] = await load_pools(pools, plan)
        describe(name, reports[name])

    with Served(args.network, args.device, args.transport) as server:
        light = server.plan(32, seconds=args.seconds, concurrency=args.light * (args.connections - 1))
        async with Clients(server.address, connections=args.connections).connected() as (flooder, *others):
            await run("the peak", others, replace(light, concurrency=max(32, light.concurrency)))
            async with trio.open_nursery() as nursery:
                flood = server.plan(256, seconds=reports["the peak"].seconds + 2, concurrency=32)
                nursery.start_soon(run, "flooding", [flooder], flood)
                await trio.sleep(1)
                await run("light", others, light)
        bounded = server.memory_check()
    fair = reports["the peak"].positions_per_second * len(others) / args.connections
    share = reports["light"].positions_per_second / fair
    return bounded | {
        f"the light clients have at least 80% of their fair share: {share:.0%}": share >= 0.8,
        "every request was answered rightly": all_answered(*reports.values()),
    }


if __name__ == "__main__":
    conclude(trio.run(main))
