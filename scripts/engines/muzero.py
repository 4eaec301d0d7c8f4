#!/usr/bin/env python3
"""MuZero on Connect Four. It needs clpool's `torch` extra.

Three methods of one module are three networks in one pool. The search knows the rules only at its root.
"""

import argparse
from collections import deque
from collections.abc import Sequence
from functools import partial

import connect4
import numpy as np
import torch
import trio
from connect4 import COLUMNS, ROWS
from search import Evaluate, Evaluation, Node, search_alone, together
from torch import Tensor, nn

import clpool

UNROLL = 4
"""Training follows the model for so many moves from each sampled position."""
BATCH = 128
WINDOW = 20_000
"""Training draws from so many of the newest samples."""

Sample = tuple[np.ndarray, ...]
"""A board, and the moves, search policies and values of the UNROLL + 1 plies from there."""


def tower(inputs: int, channels: int) -> nn.Sequential:
    """Its last norm keeps states on one scale, however many moves they are from a real board."""
    first, second = (nn.Conv2d(width, channels, 3, padding=1) for width in (inputs, channels))
    return nn.Sequential(first, nn.ReLU(), second, nn.GroupNorm(1, channels))


class MuZero(nn.Module):
    """A board game has no rewards before its end, so the dynamics predict none."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.encoder, self.transition = tower(3, channels), tower(channels + 1, channels)
        self.neck = nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Linear(channels * ROWS * COLUMNS, 64), nn.ReLU())
        self.policy, self.value = nn.Linear(64, COLUMNS), nn.Linear(64, 1)

    def representation(self, board: Tensor) -> dict[str, Tensor]:
        return {"state": self.encoder(board.float())}

    def dynamics(self, state: Tensor, action: Tensor) -> dict[str, Tensor]:
        column = nn.functional.one_hot(action, COLUMNS).float().view(-1, 1, 1, COLUMNS).expand(-1, 1, ROWS, -1)
        return {"state": self.transition(torch.cat([state, column], dim=1))}

    def prediction(self, state: Tensor) -> dict[str, Tensor]:
        x = self.neck(state)
        return {"policy": self.policy(x).log_softmax(1), "value": self.value(x).tanh()}


def networks(model: MuZero) -> dict[str, clpool.Network]:
    board = torch.from_numpy(connect4.encode([connect4.Position()]))
    state = model.representation(board)["state"]
    examples = {"representation": board, "dynamics": (state, torch.tensor([0])), "prediction": state}
    return {method: clpool.from_torch(model, example, method=method) for method, example in examples.items()}


class Latent:
    """A position of the search: a real one at the root, and below that a parent and a move."""

    outcome = None
    state: np.ndarray

    def __init__(self, parent: "Latent | connect4.Position", move: int | None = None) -> None:
        self.parent, self.move = parent, move

    def moves(self) -> Sequence[int]:
        return self.parent.moves() if self.move is None else range(COLUMNS)

    def play(self, move: int) -> "Latent":
        return Latent(self, move)


async def evaluate(pool: clpool.Pool, positions: Sequence[Latent]) -> list[Evaluation]:
    async def find_states(network: str, some: list[Latent], **inputs: np.ndarray) -> None:
        for position, state in zip(some, (await pool.forward(inputs, network=network))["state"], strict=True):
            position.state = state

    if roots := [p for p in positions if p.move is None]:
        await find_states("representation", roots, board=connect4.encode([p.parent for p in roots]))
    if inner := [p for p in positions if p.move is not None]:
        states, actions = np.stack([p.parent.state for p in inner]), np.array([p.move for p in inner])
        await find_states("dynamics", inner, state=states, action=actions)
    return connect4.decode(positions, await pool.forward(np.stack([p.state for p in positions]), network="prediction"))


async def self_play(samples: deque[Sample], rng: np.random.Generator, visits: int, evaluate: Evaluate) -> None:
    positions, moves, policies = [connect4.Position()], [], []
    while positions[-1].outcome is None:
        await search_alone(root := Node(Latent(positions[-1])), evaluate, 1)
        root.add_noise(rng, alpha=1.0)
        await search_alone(root, evaluate, visits)
        move, shares = connect4.choose(root, len(moves), rng)
        positions.append(positions[-1].play(move))
        moves.append(move)
        policies.append(shares)
    # The search does not see a game end, so the model learns that no later move changes the result.
    values = positions[-1].outcome * (-1.0) ** np.arange(-len(moves), UNROLL)
    actions = np.array([*moves, *rng.integers(COLUMNS, size=UNROLL)])
    targets = actions, np.pad(policies, [(0, UNROLL), (0, 0)]), values
    for ply, board in enumerate(connect4.encode(positions[:-1])):
        samples.append((board, *(target[ply : ply + UNROLL + 1] for target in targets)))


async def against_random(wins: list[bool], rng: np.random.Generator, visits: int, evaluate: Evaluate) -> None:
    position, own_turn = connect4.Position(), rng.random() < 0.5
    while position.outcome is None:
        if own_turn:
            await search_alone(root := Node(Latent(position)), evaluate, visits)
        position = position.play(root.best().move if own_turn else int(rng.choice(position.moves())))
        own_turn = not own_turn
    wins.append(position.outcome < 0 and not own_turn)


def train_step(model: MuZero, optimizer: torch.optim.Optimizer, batch: list[Sample]) -> float:
    boards, actions, policies, values = (torch.from_numpy(np.stack(part)) for part in zip(*batch, strict=True))
    states = [model.representation(boards)["state"]]
    for step in range(UNROLL):
        states.append(model.dynamics(states[-1], actions[:, step])["state"])
    policy, value = model.prediction(torch.stack(states, dim=1).flatten(0, 1)).values()
    loss = -(policies.flatten(0, 1) * policy).sum(1).mean() + (value[:, 0] - values.flatten()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


async def run(options: argparse.Namespace) -> None:
    torch.manual_seed(options.seed)
    model, rng, samples = MuZero(options.channels), np.random.default_rng(options.seed), deque[Sample](maxlen=WINDOW)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    async with clpool.open_pool(networks(model), devices=options.devices) as pool:
        for _ in range(options.rounds):
            await together(partial(evaluate, pool), [partial(self_play, samples, rng, options.visits)] * options.games)
            batches = ([samples[row] for row in rng.integers(len(samples), size=BATCH)] for _ in range(options.steps))
            losses = [await trio.to_thread.run_sync(train_step, model, optimizer, batch) for batch in batches]
            for name in pool.networks:  # between games, so that no search mixes the states of two versions
                version = await pool.swap(model, name)
            wins: list[bool] = []
            match = [partial(against_random, wins, rng, options.visits)] * options.games
            await together(partial(evaluate, pool), match)
            print(f"version {version}: loss {np.mean(losses):.3f}, won {np.mean(wins):.0%} against random moves")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--devices", default="auto", help="the pool's devices")
    parser.add_argument("--rounds", type=int, default=20, help="rounds of self-play and training")
    parser.add_argument("--games", type=int, default=128, help="games in a round, played at once")
    parser.add_argument("--steps", type=int, default=50, help="training steps in a round")
    parser.add_argument("--visits", type=int, default=24, help="the search for each move, at least 2")
    parser.add_argument("--channels", type=int, default=16, help="the networks' width")
    parser.add_argument("--seed", type=int, default=0, help="for the first weights and the random choices")
    options = parser.parse_args()
    if min(options.rounds, options.games, options.steps, options.visits - 1, options.channels) < 1:
        parser.error("--visits must be at least 2, and the other sizes at least 1")
    trio.run(run, options)


if __name__ == "__main__":
    main()
