"""Connect Four self-play, in positions evaluated a second: the search of scripts/engines on clpool, and on its peers.

Each peer runs one position at a time, as most projects start, and in a hand-batched loop that walks every game's tree
and makes one call for all their leaves. clpool runs in the search's process, and as a server for several of them.
All take turns, and the figures are medians. Exits with 1 if anyone's outputs differ from the reference.
"""

import argparse
import contextlib
import functools
import gc
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import trio
from measure import Arrays

import clpool
from clpool.network.accuracy import TOLERANCE, Precision, worst_error

sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in ("engines", "load")]
import connect4
from search import Evaluate, Evaluation, Node, descend, expand, together
from served import Served

Call = Callable[[np.ndarray], Arrays]
CHECKED = 32

gc.set_threshold(50_000)  # as in selfplay.py; here, so that the processes of the server's clients have it too


class Meter:
    """Counts what is evaluated after a warm-up, and keeps the last answers for the check."""

    def __init__(self, seconds: float, start: float | None = None) -> None:
        self._opens = (start or time.time()) + seconds / 3
        self.closes = self._opens + seconds
        self._first = self._latest = 0.0
        self._positions = 0
        self._answers: deque[tuple[np.ndarray, Arrays]] = deque(maxlen=CHECKED)

    def add(self, boards: np.ndarray, outputs: Arrays) -> None:
        self._answers.append((boards, outputs))
        if (now := time.time()) < self._opens or not self._first:
            self._first = now
        else:
            self._positions, self._latest = self._positions + len(boards), now

    def running(self) -> bool:
        return self._latest < self.closes

    def rate(self) -> float:
        return self._positions / (self._latest - self._first)

    def error(self, net: clpool.Network, precision: Precision) -> float:
        """Over positions from all through the answers: one value near zero would say little of a relative error."""
        boards = np.concatenate([boards for boards, _ in self._answers])
        rows = np.random.default_rng(0).permutation(len(boards))[:CHECKED]
        expected = net.reference(boards[rows])
        actual = {name: np.concatenate([outputs[name] for _, outputs in self._answers])[rows] for name in expected}
        return worst_error(actual, expected, precision)[0]


async def play(forward: Callable, games: int, leaves: int, args: argparse.Namespace, meter: Meter) -> Meter:
    async def evaluate(positions: Sequence[connect4.Position]) -> list[Evaluation]:
        outputs = await forward(boards := connect4.encode(positions))
        meter.add(boards, outputs)
        if not meter.running():
            nursery.cancel_scope.cancel()
            await trio.lowlevel.checkpoint()
        return connect4.decode(positions, outputs)

    async def game(ask: Evaluate) -> None:
        while True:
            await connect4.self_play(ask, rng, args.visits, leaves)

    rng = np.random.default_rng()
    async with trio.open_nursery() as nursery:
        if games == 1 or args.group == 1:
            for _ in range(games):
                nursery.start_soon(game, evaluate)
        else:
            await together(evaluate, [game] * games, args.group)
    return meter


def one_at_a_time(call: Call, args: argparse.Namespace) -> list[Meter]:
    async def forward(boards: np.ndarray) -> Arrays:
        return call(boards)

    return [trio.run(play, forward, 1, 1, args, Meter(args.seconds))]


def hand_batched(call: Call, args: argparse.Namespace) -> list[Meter]:
    """The same games as `connect4.self_play`, in lockstep and without trio."""
    meter, rng = Meter(args.seconds), np.random.default_rng()
    games = [[Node(connect4.Position()), 0, 0] for _ in range(args.games)]  # the tree, the ply, the visits to reach
    while meter.running():
        paths = []
        for game in games:
            root, ply, goal = game
            if goal and root.visits >= goal:
                root, ply, goal = root.after(connect4.choose(root, ply, rng)[0]), ply + 1, 0
                if root.position.outcome is not None:
                    root, ply = Node(connect4.Position()), 0
            if root.visits and not goal:
                root.add_noise(rng, alpha=1.0)
                goal = root.visits + args.visits
            game[:] = root, ply, goal
            paths += descend(root, min(args.leaves, goal - root.visits) if goal else 1)
        if positions := [path[-1].position for path in paths]:
            outputs = call(boards := connect4.encode(positions))
            meter.add(boards, outputs)
            expand(paths, connect4.decode(positions, outputs))
    return [meter]


def embedded(path: Path, args: argparse.Namespace) -> list[Meter]:
    async def run() -> Meter:
        async with clpool.open_pool(path, devices=args.device) as pool:
            await pool.wait_ready()
            return await play(pool.forward, args.games, args.leaves, args, Meter(args.seconds))

    return [trio.run(run)]


def client(address: str, args: argparse.Namespace, start: float) -> Meter:
    async def run() -> Meter:
        async with clpool.connect(address) as pool:
            return await play(pool.forward, args.games, args.leaves, args, Meter(args.seconds, start))

    return trio.run(run)


def served(server: Served, processes: ProcessPoolExecutor, args: argparse.Namespace) -> list[Meter]:
    list(processes.map(time.sleep, [0.5] * args.processes))  # all have started, so their meters cover the same time
    start = time.time()
    return [f.result() for f in [processes.submit(client, server.address, args, start) for _ in range(args.processes)]]


def main() -> None:
    from self_play_peers import peers, random_network

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="gpu needs PyTorch with CUDA")
    parser.add_argument("--blocks", type=int, default=10, help="the network's depth")
    parser.add_argument("--channels", type=int, default=128, help="the network's width")
    parser.add_argument("--games", type=int, default=256, help="at once, in each process")
    parser.add_argument("--visits", type=int, default=200, help="for each move")
    parser.add_argument("--leaves", type=int, default=8, help="taken from a tree at once, except one at a time")
    parser.add_argument("--group", type=int, default=32, help="games that share a task and its requests to clpool")
    parser.add_argument("--processes", type=int, default=max(2, (os.cpu_count() or 2) // 2), help="on the server")
    parser.add_argument("--seconds", type=float, default=6, help="for each turn")
    parser.add_argument("--turns", type=int, default=3, help="for each way")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args()

    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "network.onnx")
        model = random_network(args.blocks, args.channels, path)
        server = stack.enter_context(Served(str(path), args.device))
        processes = stack.enter_context(ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")))
        ways: dict[str, tuple[Callable[[argparse.Namespace], list[Meter]], Precision]] = {}
        for peer in peers(model, path, args.device == "gpu", args.games * args.leaves):
            for loop in one_at_a_time, hand_batched:
                ways[f"{loop.__name__}: {peer.name}"] = functools.partial(loop, peer.call), peer.precision
        ways["clpool: one process"] = functools.partial(embedded, path), server.precision
        ways[f"clpool: {args.processes} processes"] = functools.partial(served, server, processes), server.precision

        turns: dict[str, list[float]] = {name: [] for name in ways}
        wrong = []
        for _ in range(args.turns):
            for name, (way, precision) in ways.items():
                meters = way(args)
                turns[name].append(sum(meter.rate() for meter in meters))
                print(f"{name}: {turns[name][-1]:,.0f}", file=sys.stderr, flush=True)
                if (error := max(meter.error(server.network, precision) for meter in meters)) > TOLERANCE[precision]:
                    wrong.append(f"{name}: the outputs have an error of {error:.1e}")

    rates = {name: statistics.median(each) for name, each in turns.items()}
    *_, alone, shared = rates.values()
    if args.json:
        print(json.dumps(rates, indent=2))
    else:
        print(f"{'':48}{'positions/s':>12}{'clpool in one':>15}{'served':>9}")
        for name, rate in rates.items():
            print(f"{name:48}{rate:12,.0f}{alone / rate:14.2f}x{shared / rate:8.2f}x")
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
