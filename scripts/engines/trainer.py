"""The Connect Four network in PyTorch, and its training."""

import copy
import pickle

import numpy as np
import torch
from connect4 import COLUMNS, ROWS, Samples
from torch import nn

import clpool

BATCH = 128
WINDOW = 40_000
"""Training draws from so many of the newest samples."""
REUSE = 5
"""How often a sample is drawn, on average, if training keeps up with the games."""
MOST_STEPS = 100


def _convolution(inputs: int, outputs: int, size: int = 3) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False), nn.BatchNorm2d(outputs))


class Model(nn.Module):
    def __init__(self, blocks: int, channels: int) -> None:
        super().__init__()
        self.stem = _convolution(3, channels)
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(channels, channels), nn.ReLU(), _convolution(channels, channels))
            for _ in range(blocks)
        )
        self.neck = nn.Sequential(
            _convolution(channels, 16, 1), nn.ReLU(), nn.Flatten(), nn.Linear(16 * ROWS * COLUMNS, 64), nn.ReLU()
        )
        self.policy, self.value = nn.Linear(64, COLUMNS), nn.Linear(64, 1)

    def forward(self, board: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.stem(board).relu()
        for block in self.blocks:
            x = (block(x) + x).relu()
        x = self.neck(x)
        return self.policy(x).log_softmax(1), self.value(x).tanh()

    def network(self) -> clpool.Network:
        """A pool needs this once. From then on, `pool.swap(model)` brings in the new weights."""
        return clpool.from_torch(self, torch.zeros(1, 3, ROWS, COLUMNS), outputs=["policy", "value"])


class Trainer:
    def __init__(self, blocks: int, channels: int, seed: int) -> None:
        torch.manual_seed(seed)
        torch.set_num_threads(1)  # the other cores are the search's and the pool's
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = Model(blocks, channels).to(self.device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0.05)
        self.rng = np.random.default_rng(seed)
        self.window: list[Samples] = []

    def snapshot(self) -> bytes:
        """The model on the CPU, for another process. A pipe's own pickler would share tensors, not copy them."""
        return pickle.dumps(copy.deepcopy(self.model).cpu())

    def learn(self, games: list[Samples], progress: float) -> float:
        """Train in proportion to the new games, at a rate that falls as `progress` nears 1. Returns the mean loss."""
        self.window = [Samples(*(np.concatenate(parts)[-WINDOW:] for parts in zip(*self.window, *games, strict=True)))]
        self.optimizer.param_groups[0]["lr"] = 3e-3 * min(1.0, 2.1 - 2 * progress)
        self.model.train()
        losses = []
        for _ in range(min(MOST_STEPS, 1 + REUSE * sum(len(game.values) for game in games) // BATCH)):
            rows = self.rng.integers(len(self.window[0].values), size=BATCH)
            boards, policies, values = (torch.from_numpy(x[rows]).to(self.device).float() for x in self.window[0])
            for mirrored in boards, policies:
                mirrored[::2] = mirrored[::2].flip(-1)
            policy, value = self.model(boards)
            loss = -(policies * policy).sum(1).mean() + (value[:, 0] - values).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return float(np.mean(losses))
