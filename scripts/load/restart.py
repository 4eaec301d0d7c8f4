"""Restarts a server under load, by SIGTERM and by SIGKILL in turn. Its clients should see nothing but a pause."""

import signal

import trio
from served import Served, all_answered, conclude, describe, parser

from clpool.bench.load import Clients, load_pools

PATIENCE = 300.0
"""Seconds that the clients wait for the server. On a busy machine a restart can outlast the default."""


async def main() -> dict[str, bool]:
    arguments = parser(__doc__, seconds=20)
    arguments.add_argument("--restarts", type=int, default=4)
    arguments.add_argument("--connections", type=int, default=8)
    args = arguments.parse_args()
    statuses: list[int] = []
    restarted = 0.0

    async def restart() -> None:
        nonlocal restarted
        for number in range(args.restarts):
            await trio.sleep(args.seconds / (args.restarts + 1) / 4)
            server.process.send_signal(signal.SIGKILL if number % 2 else signal.SIGTERM)
            statuses.append(await trio.to_thread.run_sync(server.process.wait))
            await trio.to_thread.run_sync(server.start)
        restarted = trio.current_time()

    with Served(args.network, args.device, args.transport) as server:
        plan = server.plan(8, seconds=args.seconds, concurrency=max(32, args.connections))
        clients = Clients(server.address, {"reconnect": PATIENCE}, connections=args.connections)
        async with clients.connected() as pools, trio.open_nursery() as nursery:
            nursery.start_soon(restart)
            report = await load_pools(pools, plan)
            ended = trio.current_time()
        bounded = server.memory_check()
    describe(f"through {args.restarts} restarts, the longest wait {report.max or 0:.1f} s", report)
    return bounded | {
        "the load outlasted the restarts": restarted < ended,
        "every request was answered rightly": all_answered(report),
        "the server exited with 0 after each SIGTERM": not any(statuses[::2]),
    }


if __name__ == "__main__":
    conclude(trio.run(main))
