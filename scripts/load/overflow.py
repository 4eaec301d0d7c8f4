"""One client sends inputs that overflow fp16, without pause. The others should stay in fp16 and keep their share."""

from dataclasses import replace

import numpy as np
import trio
from served import Served, all_answered, conclude, describe, parser

import clpool
from clpool.bench.load import Clients, Plan, Report

SCALE = np.float32(1e6)


async def main() -> dict[str, bool]:
    arguments = parser(__doc__, seconds=10)
    arguments.add_argument("--others", type=int, default=3, help="well-behaved connections")
    arguments.add_argument("--rows", type=int, default=32, help="positions in a request")
    arguments.add_argument("--in-flight", type=int, default=8, help="requests of each connection")
    args = arguments.parse_args()
    reports: dict[str, Report] = {}
    precisions: set[str] = set()

    async def run(name: str, connections: int, plan: Plan) -> None:
        clients = Clients(server.address, connections=connections)
        reports[name] = await clients.load(replace(plan, concurrency=connections * args.in_flight))
        describe(name, reports[name])

    async def watch() -> None:
        async with clpool.connect(server.address) as observer:
            while True:
                precisions.update(x.precision for w in observer.statistics().workers for x in w.networks.values())
                await trio.sleep(args.seconds / 20)

    with Served(args.network, args.device, args.transport, '[pool]\nprecision = "fp16"') as server:
        plan = server.plan(args.rows, seconds=args.seconds)
        floats = {name for name, spec in server.network.inputs.items() if spec.dtype.kind == "f"}
        huge = [{name: x * SCALE if name in floats else x for name, x in each.items()} for each in plan.requests]
        brief = replace(plan, seconds=args.seconds / 2)
        await run("all well-behaved", args.others + 1, brief)
        async with trio.open_nursery() as watching:
            watching.start_soon(watch)
            async with clpool.connect(server.address) as client:
                started = trio.current_time()
                await client.forward(huge[0])
                await client.wait_ready()
                print(f"the first overflow, which builds the fp32 kernels: {trio.current_time() - started:.1f} s")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run, "overflowing", 1, replace(plan, requests=huge, expected=None))
                await run("the others", args.others, plan)
            watching.cancel_scope.cancel()
        await run("all well-behaved again", args.others + 1, brief)
    peak = max(reports[name].positions_per_second for name in ("all well-behaved", "all well-behaved again"))
    fair = peak * args.others / (args.others + 1)
    share = reports["the others"].positions_per_second / fair
    return {
        f"the others keep at least 80% of their fair share: {share:.0%}": share >= 0.8,
        f"they stay in fp16: {sorted(precisions)}": precisions == {"fp16"},
        "every request was answered, and the others' rightly": all_answered(*reports.values()),
    }


if __name__ == "__main__":
    conclude(trio.run(main))
