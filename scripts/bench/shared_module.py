#!/usr/bin/env python3
"""Measures a SharedModule against actors with their own copies of the module, and a league against one network.

The figures are positions a second, each from processes that are ready and warm. All outputs are checked.
"""

import argparse
import copy
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
import trio
from measure import Arrays, Workload, sustained
from torch_peer import capture

import clpool
from clpool.network.accuracy import TOLERANCE, error

sys.path.append(str(Path(__file__).resolve().parents[1] / "engines"))
from connect4 import COLUMNS, ROWS
from trainer import Model

LIMIT = 5 * TOLERANCE["fp16"]
"""The promise is over many positions, and these checks see few."""
STARTED = time.monotonic()

Call = Callable[[torch.Tensor], Sequence[torch.Tensor]]


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:3.0f} s] {text}", flush=True)


def check(what: str, worst: float) -> None:
    if not worst <= LIMIT:
        raise RuntimeError(f"the outputs of {what} are wrong by {worst:.2g}")


def tower(args: argparse.Namespace) -> Model:
    torch.manual_seed(0)
    return Model(args.blocks, args.channels).eval()


def boards(seed: int) -> torch.Tensor:
    """Batches of one position."""
    return (torch.rand(16, 1, 3, ROWS, COLUMNS, generator=torch.Generator().manual_seed(seed)) < 0.3).float()


def on_the_gpu(module: Model) -> dict[str, Call]:
    """As most actors are written, and at PyTorch's best."""
    plain, half = copy.deepcopy(module).cuda(), copy.deepcopy(module).to("cuda", torch.half)
    half.to(memory_format=torch.channels_last)
    board, joined = boards(0)[0].to("cuda", torch.half), torch.empty(1, COLUMNS + 1, device="cuda")
    graph = capture(lambda: joined.copy_(torch.cat(half(board), 1)), torch.cuda.Stream())

    def replay(x: torch.Tensor) -> Sequence[torch.Tensor]:
        board.copy_(x)
        graph.replay()
        return joined.cpu().split(COLUMNS, 1)

    return {
        "own copies on the GPU": lambda x: [y.cpu() for y in plain(x.cuda())],
        "own copies on the GPU, in fp16 with CUDA graphs": replay,
    }


def actor(pipe: Connection, args: argparse.Namespace, seed: int) -> None:
    """An order is the name of a copy or else a SharedModule, a time to start, and how long to go on."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    module, positions = tower(args), boards(seed)
    expected = torch.cat(module(positions[:, 0]), 1).numpy()
    copies = {"own copies on the CPU": module, **(on_the_gpu(module) if torch.cuda.is_available() else {})}
    for call in copies.values():
        call(positions[0])
    pipe.send(list(copies))
    for which, start, seconds in iter(pipe.recv, None):
        call = copies[which] if isinstance(which, str) else which
        check(str(which), error(torch.cat([torch.cat(list(call(x)), 1) for x in positions]).numpy(), expected, "fp16"))
        while time.time() < start:
            call(positions[0])
        count, began = 0, time.perf_counter()
        while time.time() < start + seconds or not count:
            call(positions[count % len(positions)])
            count += 1
        pipe.send(count / (time.perf_counter() - began))


def first_row(outputs: Arrays) -> np.ndarray:
    return np.concatenate([y[0].ravel() for y in outputs.values()])


async def league(pipe: Connection, args: argparse.Namespace) -> None:
    """An order is how many checkpoints share the positions in flight, and how many positions a request has."""
    first = clpool.load(args.league)
    heads = list(first.weights.items())[-8:]  # enough to tell the checkpoints' answers apart
    nets = [first.with_weights({name: w * (1 + n / 64) for name, w in heads}) for n in range(args.players)]
    loads = {rows: Workload(first, rows) for rows in (1, args.in_flight)}

    @cache
    def expected(number: int, rows: int) -> np.ndarray:
        return first_row(nets[number].reference({name: x[:1] for name, x in loads[rows].batch.items()}))

    async with clpool.open_pool({str(n): net for n, net in enumerate(nets)}, devices=args.devices) as pool:
        await pool.wait_ready()

        async def play(number: int, rows: int, seconds: float, ends: list[tuple[int, float, Arrays]]) -> None:
            forward = partial(pool.forward, network=str(number))
            rate, results = await sustained(forward, loads[rows], args.in_flight // rows, seconds)
            ends.append((number, rate, results[0]))

        pipe.send(None)
        while (order := await trio.to_thread.run_sync(pipe.recv)) is not None:
            players, rows = order
            for seconds in args.seconds / 4, args.seconds:  # the first is a warm-up
                ends: list[tuple[int, float, Arrays]] = []
                async with trio.open_nursery() as nursery:
                    for seat in range(args.players):
                        nursery.start_soon(play, seat % players, rows, seconds, ends)
            for number, _, result in ends:
                check(f"checkpoint {number}", error(first_row(result), expected(number, rows), "fp16"))
            pipe.send(sum(rate for _, rate, _ in ends))


def run_league(pipe: Connection, args: argparse.Namespace) -> None:
    trio.run(league, pipe, args)


@contextmanager
def worker(target: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(theirs, *arguments))
    with ours:
        process.start()
        theirs.close()
        yield ours
        ours.send(None)


def ask(pipes: Sequence[Connection], order: object) -> float:
    for pipe in pipes:
        pipe.send(order)
    return sum(pipe.recv() for pipe in pipes)


def measure_actors(model: clpool.SharedModule, actors: Sequence[Connection], peers: list[str], seconds: float) -> None:
    shared = ask(actors, (model, time.time() + 1, seconds))
    say(f"{len(actors)} actors with a SharedModule: {shared:,.0f}")
    for peer in peers:
        rate = ask(actors, (peer, time.time() + 0.5, seconds))
        say(f"{len(actors)} actors with {peer}: {rate:,.0f}. The SharedModule gets {shared / rate:.2f} times that")


def measure_call(model: clpool.SharedModule, seconds: float) -> None:
    """The two take turns, so that both meet the same conditions."""
    board = boards(0)[0]
    calls = {partial(model, board): [], partial(model.client.forward, board.numpy()): []}
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        for call, times in calls.items():
            began = time.perf_counter()
            call()
            times.append(time.perf_counter() - began)
    shared, plain = (1e6 * statistics.median(times) for times in calls.values())
    say(f"A call: median {shared:.0f} us, which is {shared - plain:.0f} us more than BlockingClient.forward")


def measure_league(pipe: Connection, args: argparse.Namespace) -> None:
    for rows in args.in_flight, 1:
        one, many = (ask([pipe], (players, rows)) for players in (1, args.players))
        say(
            f"{args.players * args.in_flight} positions in flight, in requests of {rows}: one network gets {one:,.0f},"
            f" and {args.players} checkpoints get {many:,.0f}, which is {many / one:.2f} of that"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--only", choices=["actors", "league"], help="measure one part")
    parser.add_argument("--devices", default="auto", help="the pools' devices")
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    parser.add_argument("--actors", type=int, default=14, help="processes that each ask for one position at a time")
    parser.add_argument("--blocks", type=int, default=10, help="the depth of the actors' tower")
    parser.add_argument("--channels", type=int, default=128, help="its width")
    parser.add_argument("--league", default="builtin:chess-20x256", help="the league's network")
    parser.add_argument("--players", type=int, default=16, help="the league's checkpoints")
    parser.add_argument("--in-flight", type=int, default=8, help="positions for each checkpoint")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with ExitStack() as stack:  # all parts get ready at once, and are then measured one at a time
        leagues = [] if args.only == "actors" else [stack.enter_context(worker(run_league, args))]
        if args.only != "league":
            actors = [stack.enter_context(worker(actor, args, seed)) for seed in range(args.actors)]
            with clpool.SharedModule(tower(args), boards(0)[0], devices=args.devices) as model:
                model.client.wait_ready()
                peers, *_ = [pipe.recv() for pipe in actors]
                say("The actors are ready")
                for pipe in leagues:
                    pipe.poll(None)
                measure_actors(model, actors, peers, args.seconds)
                measure_call(model, args.seconds)
        for pipe in leagues:
            pipe.recv()
            measure_league(pipe, args)


if __name__ == "__main__":
    main()
