"""A thousand connections, each with a request in flight all the time."""

import trio
from served import Served, all_answered, conclude, describe, parser

import clpool
from clpool.bench.load import Clients


async def main() -> dict[str, bool]:
    arguments = parser(__doc__, seconds=10)
    arguments.add_argument("--connections", type=int, default=1000)
    arguments.add_argument("--processes", type=int, default=2)
    args = arguments.parse_args()
    most, megabytes = 0, 0.0

    async def watch() -> None:
        nonlocal most, megabytes
        async with clpool.connect(server.address) as observer:
            while True:
                await trio.sleep(args.seconds / 10)
                most = max(most, observer.statistics().connections - 2)  # the observer's own
                megabytes = max(megabytes, server.megabytes())

    with Served(args.network, args.device, args.transport, f"max_connections = {args.connections + 16}") as server:
        idle = server.megabytes()
        clients = Clients(server.address, processes=args.processes, connections=args.connections)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            report = await clients.load(server.plan(1, seconds=args.seconds, concurrency=args.connections))
            nursery.cancel_scope.cancel()
    describe(f"{args.connections:,} connections", report)
    return {
        f"{most:,} were open at once, in {megabytes:.0f} MB against {idle:.0f} MB idle": most >= args.connections,
        "every request was answered rightly": all_answered(report),
    }


if __name__ == "__main__":
    conclude(trio.run(main))
