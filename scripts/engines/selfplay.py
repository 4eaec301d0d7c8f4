#!/usr/bin/env python3
"""AlphaZero on Connect Four. It needs clpool's `torch` and `plot` extras.

Hundreds of games feed one pool. A second process trains on them, and its weights are swapped in while they go on.
"""

import argparse
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import pickle
import secrets
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import connect4
import numpy as np
import torch
import trio
from matplotlib.figure import Figure
from search import Evaluate, Evaluation, together
from trainer import Trainer

import clpool

OPENINGS = list(itertools.product(range(connect4.COLUMNS), repeat=3))
CHECKS = 8
"""Short matches during training, for the plot."""


def train(pipe: Connection, options: argparse.Namespace) -> None:
    """The training process. In a thread, each of PyTorch's calls would wait for the search to give up the GIL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    trainer = Trainer(options.blocks, options.channels, options.seed)
    torch.save(trainer.model.state_dict(), options.out / "untrained.pt")
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(trainer.model.network())
        while True:
            loss = trainer.learn(*pipe.recv())
            torch.save(trainer.model.state_dict(), partial := options.out / "trained.part")
            partial.replace(options.out / "trained.pt")
            pipe.send((loss, trainer.snapshot()))


class Run:
    def __init__(self, pool: clpool.Pool, names: Sequence[str], pipe: Connection, options: argparse.Namespace) -> None:
        self.pool, self.pipe, self.options = pool, pipe, options
        self.learner, self.untrained = names
        self.rng = np.random.default_rng(options.seed)
        self.games = self.positions = 0
        self.finished: list[connect4.Samples] = []
        self.matches: list[dict[str, Any]] = []
        self.swapped = trio.Event()

    def evaluator(self, network: str, **options: Any) -> Evaluate:
        async def evaluate(positions: Sequence[connect4.Position]) -> list[Evaluation]:
            result = await self.pool.forward(connect4.encode(positions), network=network, **options)
            self.positions += len(positions)
            return connect4.decode(positions, result)

        return evaluate

    async def play(self, evaluate: Evaluate) -> None:
        while True:
            samples = await connect4.self_play(evaluate, self.rng, self.options.visits, self.options.leaves)
            self.finished.append(samples)
            self.games += 1

    async def learn(self) -> None:
        def ask_trainer(*work: object) -> tuple[float, torch.nn.Module]:
            self.pipe.send(work)
            loss, snapshot = self.pipe.recv()
            return loss, pickle.loads(snapshot)

        while True:
            before, since = self.positions, self.elapsed()
            while 4 * len(self.finished) < self.options.games:
                await trio.sleep(0.05)
            games, self.finished = self.finished, []
            progress = min(1.0, self.elapsed() / (60 * self.options.minutes))
            loss, model = await trio.to_thread.run_sync(ask_trainer, games, progress, abandon_on_cancel=True)
            with trio.CancelScope(shield=True):
                version = await self.pool.swap(model, self.learner)
            self.swapped.set()
            rate = (self.positions - before) / (self.elapsed() - since)
            self.say(f"version {version}: {self.games:,} games, {rate:,.0f} positions a second, loss {loss:.3f}")

    async def match(self, games: int) -> None:
        """The newest version against the untrained one, with the same search. Each opening is played both ways."""
        outcomes: Counter[float] = Counter()
        began, played = self.elapsed(), self.games

        async def play(opening: Sequence[int], side: int) -> None:
            first, second = players[::side]
            outcomes[side * await connect4.duel(first, second, opening, self.options.visits, self.options.leaves)] += 1

        async with self.pool.pin(self.learner) as version, trio.open_nursery() as nursery:
            players = [
                self.evaluator(self.learner, version=version, priority=1),
                self.evaluator(self.untrained, priority=1),
            ]
            openings = self.rng.permutation(OPENINGS).tolist()
            for game in range(games):
                nursery.start_soon(play, openings[game // 2 % len(openings)], (1, -1)[game % 2])
        won, drawn, lost = outcomes[1], outcomes[0], outcomes[-1]
        self.matches.append(
            {"seconds": began, "games": played, "version": version, "won": won, "drawn": drawn, "lost": lost}
        )
        self.say(f"version {version} against the untrained network: won {won}, drew {drawn}, lost {lost}")
        (self.options.out / "strength.json").write_text(json.dumps(self.matches, indent=1))
        await trio.to_thread.run_sync(plot, self.matches, self.options.out / "strength.png")

    async def run(self) -> None:
        options, self.started = self.options, trio.current_time()
        short = max(2, options.match // 10)
        await self.match(short)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.learn)
            nursery.start_soon(together, self.evaluator(self.learner), [self.play] * options.games)
            with trio.move_on_at(self.started + 60 * options.minutes):
                for check in range(1, CHECKS):
                    await trio.sleep_until(self.started + 60 * options.minutes * check / CHECKS)
                    await self.match(short)
                await trio.sleep_forever()
            await self.swapped.wait()  # so that even the shortest run has a trained network to show
            nursery.cancel_scope.cancel()
        await self.match(options.match)

    def elapsed(self) -> float:
        return trio.current_time() - self.started

    def say(self, news: str) -> None:
        print(time.strftime("%H:%M:%S", time.gmtime(self.elapsed())), news, flush=True)


def plot(matches: list[dict[str, Any]], path: Path) -> None:
    minutes, won, drawn, lost = (np.array([m[key] for m in matches]) for key in ("seconds", "won", "drawn", "lost"))
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(minutes / 60, 100 * won / (won + drawn + lost), "o-")
    axes.set(title="Against the untrained network", xlabel="Minutes of training", ylabel="Games won, %", ylim=(0, 105))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


@contextlib.asynccontextmanager
async def serving(
    options: argparse.Namespace, untrained: clpool.Network, names: Sequence[str]
) -> AsyncIterator[clpool.Pool]:
    """A pool that has the untrained network under each name."""
    if not options.connect:
        async with clpool.open_pool(dict.fromkeys(names, untrained), devices=options.devices) as pool:
            yield pool
        return
    async with clpool.connect(options.connect) as pool:
        try:
            for name in names:
                await pool.add(name, untrained)
            yield pool
        finally:
            with trio.move_on_after(5, shield=True), contextlib.suppress(clpool.Error):
                for name in names:
                    await pool.remove(name)


async def run(options: argparse.Namespace, untrained: clpool.Network, pipe: Connection) -> None:
    names = [f"connect4-{role}-{secrets.token_hex(4)}" for role in ("learner", "untrained")]  # a server has other users
    async with serving(options, untrained, names) as pool:
        await Run(pool, names, pipe, options).run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--connect", metavar="ADDRESS", help="a `clpool serve --allow-swap`, in place of a local pool")
    parser.add_argument("--devices", default="auto", help="the local pool's devices")
    parser.add_argument("--out", type=Path, default="connect4-run", help="a new folder for the weights and the plot")
    parser.add_argument("--minutes", type=float, default=6, help="how long to train; one round is always done")
    parser.add_argument("--games", type=int, default=256, help="games at once")
    parser.add_argument("--visits", type=int, default=32, help="the search for each move")
    parser.add_argument("--leaves", type=int, default=4, help="positions in a request")
    parser.add_argument("--blocks", type=int, default=2, help="the network's depth")
    parser.add_argument("--channels", type=int, default=32, help="the network's width")
    parser.add_argument("--match", type=int, default=200, help="games in the last match")
    parser.add_argument("--seed", type=int, default=0, help="for the first weights and the random choices")
    options = parser.parse_args()
    for name in "minutes", "games", "visits", "leaves", "blocks", "channels", "match":
        if not getattr(options, name) > 0:
            parser.error(f"--{name} must be above 0")
    if os.path.exists(options.out / "trained.pt"):
        parser.error(f"{options.out} holds an earlier run; remove it, or give another --out")

    torch.set_num_threads(1)  # here, PyTorch only copies weights
    gc.set_threshold(50_000)  # by default, Python spends a fifth of its time looking for cycles in the trees
    pipe, far_end = multiprocessing.Pipe()
    trainer = multiprocessing.get_context("spawn").Process(target=train, args=(far_end, options), daemon=True)
    error: BaseException | None = None
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        print("Starting PyTorch, then building kernels", flush=True)
        trainer.start()
        far_end.close()
        trio.run(run, options, pipe.recv(), pipe)
    except* (clpool.Error, OSError, EOFError, KeyboardInterrupt) as group:
        error = group
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error:  # not in the `except*`, where Python before 3.11.4 would wrap SystemExit in a group
        reasons = {EOFError: "the training process ended", KeyboardInterrupt: "interrupted"}
        sys.exit(f"selfplay.py: {reasons.get(type(error), error)}")


if __name__ == "__main__":
    main()
