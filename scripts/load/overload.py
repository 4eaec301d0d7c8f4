"""Offers a server ten times what it can do. Its memory should stay flat, and its useful rate near the peak.

The target is 90% of the peak. It assumes that the clients have cores of their own, and that the server's thread can
read all that they send. Memory is flat only once the server has filled its limits, which can take a minute.
"""

from dataclasses import replace

import trio
from served import Served, conclude, describe, parser

from clpool.bench.load import Clients
from clpool.ipc.system import usable_cores


async def main() -> dict[str, bool]:
    arguments = parser(__doc__, seconds=60)
    arguments.add_argument("--factor", type=float, default=10, help="times the peak rate")
    arguments.add_argument("--rows", type=int, default=32, help="positions in a request")
    arguments.add_argument("--timeout", type=float, help="each request's; without one, a full window refuses requests")
    arguments.add_argument("--connections", type=int, default=4)
    arguments.add_argument("--processes", type=int, default=usable_cores() // 2, help="that generate the load")
    args = arguments.parse_args()
    memory: list[float] = []

    async def sample() -> None:
        while True:
            await trio.sleep(args.seconds / 40)
            memory.append(server.megabytes())

    with Served(args.network, args.device, args.transport) as server:
        plan = server.plan(args.rows, seconds=args.seconds / 10, concurrency=32)
        clients = Clients(server.address, processes=max(1, args.processes), connections=args.connections)
        describe("peak", peak := await clients.load(plan))
        rate = args.factor * peak.requests_per_second
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sample)
            flood = await clients.load(
                replace(plan, seconds=args.seconds, rate=rate, options={"timeout": args.timeout})
            )
            nursery.cancel_scope.cancel()
        describe(f"{rate:,.0f} requests/s", flood)
        bounded = server.memory_check()
    half = len(memory) // 2  # a generator that falls behind takes fewer samples
    early, late = max(memory[: half or 1]), max(memory[half:])
    useful = flood.requests_per_second / peak.requests_per_second
    accounted = flood.answered + flood.refused + flood.expired == flood.requests
    return bounded | {
        f"memory is flat: at most {early:.0f} MB in the first half, and {late:.0f} MB after": late <= 1.1 * early,
        f"the useful rate is at least 90% of the peak: {useful:.0%}": useful >= 0.9,
        "every request was answered rightly, refused or timed out": accounted,
    }


if __name__ == "__main__":
    conclude(trio.run(main))
