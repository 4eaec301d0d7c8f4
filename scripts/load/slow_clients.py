"""Clients that say nothing, stop inside a request, or never read. They should cost bounded memory and delay nobody."""

import contextlib
import itertools
import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import Connection

import trio
from served import Served, all_answered, conclude, describe, parser

import clpool
from clpool.bench.load import Clients
from clpool.bench.traffic import random_plan
from clpool.client.connect import first_dial, route_to
from clpool.ipc.regions import Regions
from clpool.protocol import calls, frames, payloads
from clpool.transport.addresses import allow_files
from clpool.transport.channel import Channel

LIMIT = 1 << 22
"""The server's max_request_bytes."""


async def misbehave(address: str, how: str, task_status: trio.TaskStatus[None]) -> None:
    """It has started once the server takes no more from it."""
    if how == "silent":
        async with await trio.open_unix_socket(address.removeprefix("unix:")):
            task_status.started()
            await trio.sleep_forever()
    link = await first_dial(route_to(address))
    channel, (layout,) = link.channel, link.layouts
    (inputs, *_) = random_plan(layout.inputs, 8, seconds=0).requests
    data = [inputs[name].astype(spec.dtype).tobytes() for name, spec in layout.inputs.items()]
    header = bytes(len(data)) + b"\1" * len(layout.outputs)
    record = payloads.encode_record(layout, 8, header, payloads.Parameters())
    try:
        requests: Iterator[bytes] = (payloads.encode_infer(number, record, data) for number in itertools.count(1))
        if calls.ARENAS in link.features:
            region = Regions(layout.inputs, layout.outputs).region(header, 8)
            requests = await in_an_arena(channel, record, region.size) or requests
        with contextlib.suppress(trio.TooSlowError, trio.BrokenResourceError):  # a full server closes some
            for frame in requests:
                with trio.fail_after(2):
                    await channel.stream.send_all(frame[:-1] if how == "stalled" else frame)
                if how == "stalled":
                    break
        task_status.started()
        await trio.sleep_forever()
    finally:
        await link.aclose()


async def in_an_arena(channel: Channel, record: bytes, size: int) -> Iterator[bytes] | None:
    """The frames of requests that fill a new arena, unless that is refused. Their inputs are its zeros."""
    await channel.write_all(payloads.encode_map(2 * LIMIT))
    _, base, _ = await channel.receive()
    places = range(base, base + 2 * LIMIT - size, size)
    return (frames.frame(frames.Kind.INFER_SHARED, at, record) for at in places) if base else None


def bad_clients(address: str, each: int, parent: Connection) -> None:
    """A process of their own, so that they cost the good client only what they cost the server."""

    async def stay() -> None:
        async with trio.open_nursery() as nursery:
            async with trio.open_nursery() as starting:
                for how in ["silent", "stalled", "deaf"] * each:
                    starting.start_soon(nursery.start, misbehave, address, how)
            parent.send("started")
            await trio.lowlevel.wait_readable(parent)
            nursery.cancel_scope.cancel()

    allow_files(3 * each)
    trio.run(stay)


async def drained(server: Served) -> None:
    """Wait until the server has answered what the deaf clients sent."""
    async with clpool.connect(server.address) as observer:
        while observer.statistics().outstanding:
            await trio.sleep(0.1)


async def main() -> dict[str, bool]:
    arguments = parser(__doc__, seconds=10)
    arguments.add_argument("--each", type=int, default=8, help="clients of each kind")
    args = arguments.parse_args()
    settings = f"max_request_bytes = {LIMIT}\ngreeting_timeout = 3600\nstall_timeout = 3600"  # so that they stay
    with Served(args.network, args.device, args.transport, settings) as server:
        clients, plan = Clients(server.address), server.plan(8, seconds=args.seconds, concurrency=8)
        describe("alone", alone := await clients.load(plan))
        before = server.megabytes()
        ours, theirs = multiprocessing.Pipe()
        bad = multiprocessing.get_context("spawn").Process(target=bad_clients, args=(server.address, args.each, theirs))
        with ours:
            with theirs:
                bad.start()
            ours.recv()
            await drained(server)
            describe("beside them", beside := await clients.load(plan))
            each = (server.megabytes() - before) / args.each
        bad.join()
        describe("alone again", again := await clients.load(plan))
    kept = 2 * beside.requests_per_second / (alone.requests_per_second + again.requests_per_second)
    bound = 4 * LIMIT / 1e6
    return {
        f"a good client keeps at least 90% of its rate: {kept:.0%}": kept >= 0.9,
        f"one of each kind together cost under {bound:.0f} MB: {each:.1f} MB": each < bound,
        "the good client's requests were all answered rightly": all_answered(alone, beside, again),
    }


if __name__ == "__main__":
    conclude(trio.run(main))
