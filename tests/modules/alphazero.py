"""Modules in the styles of alpha-zero-general and of other AlphaZero programs."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Othello(nn.Module):
    """Boards come with no channel axis, sizes are attributes, and dropout is a function."""

    def __init__(self):
        super().__init__()
        self.board_x, self.board_y, self.args = 5, 5, SimpleNamespace(dropout=0.3, channels=4)
        self.conv1, self.conv2 = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3)
        self.bn1, self.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.fc1, self.fc_bn1 = nn.Linear(36, 12), nn.BatchNorm1d(12)
        self.fc2, self.fc3 = nn.Linear(12, 26), nn.Linear(12, 1)

    def forward(self, s):
        s = s.view(-1, 1, self.board_x, self.board_y)
        s = F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(s))))))
        s = s.view(-1, self.args.channels * (self.board_x - 2) * (self.board_y - 2))
        s = F.dropout(F.relu(self.fc_bn1(self.fc1(s))), p=self.args.dropout, training=self.training)
        return F.log_softmax(self.fc2(s), dim=1), torch.tanh(self.fc3(s))


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


class Tower(nn.Module):
    """It changes tensors in place, squeezes the value to one number, and has a head that only training uses."""

    def __init__(self, blocks=1, channels=4, side=4):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.blocks = nn.Sequential(*(Block(channels) for _ in range(blocks)))
        self.policy, self.value = nn.Conv2d(channels, 1, 1), nn.Linear(channels * side * side, 1)
        self.ownership = nn.Conv2d(channels, 1, 1)

    def forward(self, board):
        x = self.blocks(self.stem(board))
        result = {"policy": self.policy(x).flatten(1), "value": self.value(x.view(x.size(0), -1)).tanh().squeeze()}
        if self.training:
            result["ownership"] = self.ownership(x)
        return result


class Prediction(NamedTuple):
    policy: torch.Tensor
    wdl: torch.Tensor


class SqueezeExcitation(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(3, 8, 3, padding="same"), nn.AdaptiveAvgPool2d(1)
        self.gate = nn.Sequential(nn.Flatten(), nn.Linear(8, 4), nn.Mish(), nn.Linear(4, 16))
        self.wdl = nn.Linear(8, 3)
        self.register_buffer("moves", torch.arange(127, 0, -5))

    def forward(self, planes):
        x = self.conv(planes)
        scale, shift = self.gate(self.pool(x))[:, :, None, None].chunk(2, dim=1)
        x = F.mish(scale.sigmoid() * x + shift)
        return Prediction(x.flatten(1)[:, self.moves], self.wdl(x.mean((2, 3))).softmax(-1))


class GlobalPooling(nn.Module):
    """The first plane marks the board, so that smaller boards fit in."""

    def __init__(self):
        super().__init__()
        self.spatial, self.features = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(5, 4)
        self.gamma, self.beta = nn.Parameter(torch.ones(1, 4, 1, 1)), nn.Parameter(torch.zeros(1, 4, 1, 1))
        self.points, self.passing = nn.Conv2d(4, 1, 1), nn.Linear(8, 1)

    def forward(self, planes, features):
        mask = planes[:, 0:1]
        x = self.spatial(planes) + self.features(features).unsqueeze(-1).unsqueeze(-1)
        x = F.relu((x * self.gamma + self.beta) * mask)
        mean = x.sum(dim=(2, 3)) / (mask.sum(dim=(2, 3)) + 1)
        largest, _ = (x + mask - 1).view(*x.shape[:2], -1).max(dim=2)
        points = (self.points(x) - (1 - mask) * 20).flatten(1)
        return torch.cat([points, self.passing(torch.cat([mean, largest], dim=1))], dim=1)


class Symmetric(nn.Module):
    """The mean over a board, its mirror image and a quarter turn, which pass the layers as one larger batch."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.PReLU(4), nn.Conv2d(4, 1, 1))

    def forward(self, board):
        same, mirrored, turned = self.body(torch.cat([board, board.flip(3), board.rot90(1, (2, 3))])).chunk(3)
        return (same + mirrored.flip(3) + turned.rot90(-1, (2, 3))).flatten(1) / 3


class Hex(nn.Module):
    """Cells are integers, and a mask on the weights gives each cell six neighbours."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(64, 16)
        self.register_buffer("neighbours", torch.tensor([[0.0, 1, 1], [1, 1, 1], [1, 1, 0]]), persistent=False)

    def forward(self, cells):
        x = F.pad(F.one_hot(cells, 3).permute(0, 3, 1, 2).float(), (1, 1, 1, 1), mode="replicate")
        logits = self.head(F.conv2d(x, self.conv.weight * self.neighbours, self.conv.bias).relu().flatten(1))
        logits[cells.flatten(1) != 0] = -1e9
        return logits


class Cube(nn.Module):
    """Noughts and crosses in three dimensions."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv3d(2, 3, 3, padding=1), nn.BatchNorm3d(3), nn.ReLU(), nn.Conv3d(3, 1, 1))

    def forward(self, cube):
        return self.body(cube).flatten(1)
