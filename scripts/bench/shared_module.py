#!/usr/bin/env python3
"""Measures a SharedModule against actors with their own copies of the module, and a league against one network.

The figures are positions a second, each from processes that are ready and warm. All outputs are checked.
"""

import argparse
import copy
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import results
import torch
import trio
from measure import Arrays, Workload, sustained
from torch_peer import capture

import clpool
from clpool.errors import first_error
from clpool.network.accuracy import TOLERANCE, error

sys.path.append(str(Path(__file__).resolve().parents[1] / "engines"))
from connect4 import COLUMNS, ROWS
from trainer import Model

LIMIT = 5 * TOLERANCE["fp16"]
"""The promise is over many positions, and these checks see few."""
STARTED = time.monotonic()
FAILED: list[str] = []
RECORDS: list[dict[str, object]] = []

Call = Callable[[torch.Tensor], Sequence[torch.Tensor]]


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:3.0f} s] {text}", flush=True)


def check(worst: float) -> None:
    if not worst <= LIMIT:
        raise RuntimeError(f"the outputs are wrong by {worst:.2g}")


def cause(failure: BaseException) -> str:
    failure = first_error(failure)
    place = traceback.extract_tb(failure.__traceback__)[-1]
    return f"{type(failure).__name__}: {' '.join(str(failure).split())[:400]} ({place.filename}:{place.lineno})"


@contextmanager
def reporting(pipe: Connection) -> Iterator[None]:
    """In a worker. Its reply is a number, or else the text of what went wrong."""
    try:
        yield
    except Exception as failure:
        pipe.send(cause(failure))


@contextmanager
def part(name: str) -> Iterator[None]:
    """A part that fails says why, and the others go on."""
    try:
        yield
    except Exception as failure:
        FAILED.append(name)
        say(f"{name} FAILED: {cause(failure)}")


def tower(args: argparse.Namespace) -> Model:
    torch.manual_seed(0)
    return Model(args.blocks, args.channels).eval()


def boards(seed: int) -> torch.Tensor:
    """Batches of one position."""
    return (torch.rand(16, 1, 3, ROWS, COLUMNS, generator=torch.Generator().manual_seed(seed)) < 0.3).float()


def eager(module: Model) -> Call:
    """As most actors are written."""
    own = copy.deepcopy(module).cuda()
    return lambda x: [y.cpu() for y in own(x.cuda())]


class Graphed:
    """PyTorch at its best. A graph does not keep the weights that it reads alive, so this does."""

    def __init__(self, module: Model) -> None:
        self.module = copy.deepcopy(module).to("cuda", torch.half, memory_format=torch.channels_last)
        self.board, self.joined = boards(0)[0].to("cuda", torch.half), torch.empty(1, COLUMNS + 1, device="cuda")
        self.graph = capture(lambda: self.joined.copy_(torch.cat(self.module(self.board), 1)), torch.cuda.Stream())

    def __call__(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        self.board.copy_(x)
        self.graph.replay()
        return self.joined.cpu().split(COLUMNS, 1)


def peers() -> dict[str, Callable[[Model], Call]]:
    on_the_gpu = {"own copies on the GPU": eager, "own copies on the GPU, in fp16 with CUDA graphs": Graphed}
    return {"own copies on the CPU": copy.deepcopy, **(on_the_gpu if torch.cuda.device_count() else {})}


def actor(pipe: Connection, args: argparse.Namespace, seed: int) -> None:
    """An order is the name of a peer or else a SharedModule, a time to start, and how long to go on."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    module, positions = tower(args), boards(seed)
    expected = torch.cat(module(positions[:, 0]), 1).numpy()

    @cache
    def own_copy(peer: str) -> Call:
        call = peers()[peer](module)
        call(positions[0])
        return call

    for peer in peers():
        with suppress(Exception):  # it is raised again, and reported, when that peer is measured
            own_copy(peer)
    pipe.send(0)
    while True:
        which, start, seconds = pipe.recv()
        with reporting(pipe):
            call = own_copy(which) if isinstance(which, str) else which
            check(error(torch.cat([torch.cat(list(call(x)), 1) for x in positions]).numpy(), expected, "fp16"))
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
            rate, answers = await sustained(forward, loads[rows], args.in_flight // rows, seconds)
            ends.append((number, rate, answers[0]))

        pipe.send(0)
        while True:
            players, rows = await trio.to_thread.run_sync(pipe.recv)
            for seconds in args.seconds / 4, args.seconds:  # the first is a warm-up
                ends: list[tuple[int, float, Arrays]] = []
                async with trio.open_nursery() as nursery:
                    for seat in range(args.players):
                        nursery.start_soon(play, seat % players, rows, seconds, ends)
            for number, _, result in ends:
                check(error(first_row(result), expected(number, rows), "fp16"))
            pipe.send(sum(rate for _, rate, _ in ends))


def run_league(pipe: Connection, args: argparse.Namespace) -> None:
    trio.run(league, pipe, args)


def work(target: Callable[..., None], pipe: Connection, *arguments: object) -> None:
    """A worker replies once when it is ready, and then to each order. It ends when the pipe is closed."""
    with suppress(OSError), reporting(pipe):
        target(pipe, *arguments)


def start(target: Callable[..., None], *arguments: object) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with theirs:
        context.Process(target=work, args=(target, theirs, *arguments)).start()
    return ours


def replies(pipes: Sequence[Connection]) -> float:
    received = [pipe.recv() for pipe in pipes]
    if failures := [reply for reply in received if isinstance(reply, str)]:
        raise RuntimeError(failures[0])
    return sum(received)


def ask(pipes: Sequence[Connection], order: object) -> float:
    for pipe in pipes:
        pipe.send(order)
    return replies(pipes)


def measure_actors(actors: Sequence[Connection], leagues: Sequence[Connection], args: argparse.Namespace) -> None:
    @cache
    def wait_for_workers() -> None:
        replies(actors)
        for pipe in leagues:
            pipe.poll(None)

    def record(way: str, rate: float) -> None:
        network = f"{args.blocks}x{args.channels}"
        RECORDS.append({"part": "actors", "way": way, "actors": len(actors), "network": network, "rate": rate})

    shared = math.nan
    with part("The SharedModule"), clpool.SharedModule(tower(args), boards(0)[0], devices=args.devices) as model:
        model.client.wait_ready()
        say("The SharedModule is ready")
        wait_for_workers()
        shared = ask(actors, (model, time.time() + 1, args.seconds))
        say(f"{len(actors)} actors with a SharedModule: {shared:,.0f}")
        record("a SharedModule", shared)
        measure_call(model, args.seconds)
    wait_for_workers()
    for peer in peers():
        with part(f"Actors with {peer}"):
            rate = ask(actors, (peer, time.time() + 0.5, args.seconds))
            say(f"{len(actors)} actors with {peer}: {rate:,.0f}. The SharedModule gets {shared / rate:.2f} times that")
            record(peer, rate)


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
    RECORDS.append({"part": "call", "shared_us": shared, "client_us": plain})


def measure_league(pipe: Connection, args: argparse.Namespace) -> None:
    replies([pipe])
    for rows in args.in_flight, 1:
        one, many = (ask([pipe], (players, rows)) for players in (1, args.players))
        say(
            f"{args.players * args.in_flight} positions in flight, in requests of {rows}: one network gets {one:,.0f},"
            f" and {args.players} checkpoints get {many:,.0f}, which is {many / one:.2f} of that"
        )
        load = {"rows": rows, "in_flight": args.players * args.in_flight, "players": args.players}
        RECORDS.append({"part": "league", **load, "network": args.league, "one": one, "many": many})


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
    results.add_option(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with ExitStack() as stack:  # all parts get ready at once, and are then measured one at a time
        leagues = [] if args.only == "actors" else [stack.enter_context(start(run_league, args))]
        if args.only != "league":
            with part("The actors"):
                actors = [stack.enter_context(start(actor, args, seed)) for seed in range(args.actors)]
                measure_actors(actors, leagues, args)
        for pipe in leagues:
            with part("The league"):
                measure_league(pipe, args)
    results.save(args.json, RECORDS, PyTorch=torch.__version__)
    sys.exit(bool(FAILED))


if __name__ == "__main__":
    main()
