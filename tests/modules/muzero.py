"""Modules in the styles of MuZero and EfficientZero, whose methods are separate networks."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ELU(), nn.Linear(8, outputs), nn.Identity())


def support_to_scalar(logits):
    reach = logits.shape[1] // 2
    support = torch.tensor(list(range(-reach, reach + 1))).expand(logits.shape).float().to(logits.device)
    x = torch.sum(support * torch.softmax(logits, dim=1), dim=1, keepdim=True)
    return torch.sign(x) * ((torch.abs(x) + 1) ** 2 - 1)


class FullyConnected(nn.Module):
    """Each part has its own DataParallel, actions become one-hot by a scatter, and states are scaled to [0, 1]."""

    def __init__(self):
        super().__init__()
        self.actions = 3
        self.representation, self.dynamics = nn.DataParallel(mlp(12, 6)), nn.DataParallel(mlp(9, 6))
        self.reward, self.policy, self.value = (nn.DataParallel(mlp(6, size)) for size in (5, 3, 5))

    def scaled(self, state):
        low, high = state.min(1, keepdim=True)[0], state.max(1, keepdim=True)[0]
        scale = high - low
        scale[scale < 1e-5] += 1e-5
        return (state - low) / scale

    def initial_inference(self, observation):
        state = self.scaled(self.representation(observation.view(observation.shape[0], -1)))
        nothing = torch.zeros(1, 5).scatter(1, torch.tensor([[2]]), 1.0).repeat(len(observation), 1)
        return self.value(state), torch.log(nothing), self.policy(state), state

    def recurrent_inference(self, state, action):
        one_hot = torch.zeros((action.shape[0], self.actions)).to(action.device).float()
        one_hot.scatter_(1, action.long(), 1.0)
        state = self.dynamics(torch.cat((state, one_hot), dim=1))
        return support_to_scalar(self.value(state)), self.reward(state), self.scaled(state)


@dataclass
class Output:
    value: torch.Tensor
    value_prefix: object
    state: torch.Tensor
    reward_hidden: tuple


class Efficient(nn.Module):
    """Frames are bytes, an action is a plane, and an LSTM with a state of (1, batch, width) sums the rewards."""

    def __init__(self):
        super().__init__()
        self.downsample = nn.Sequential(
            nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4, momentum=0.1), nn.ReLU(), nn.AvgPool2d(3, 2, 1)
        )
        self.dynamics, self.norm = nn.Conv2d(5, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.lstm, self.prefix, self.value = nn.LSTM(36, 6), nn.Linear(6, 1), nn.Linear(36, 5)
        self.projection = nn.Sequential(nn.Linear(36, 8), nn.BatchNorm1d(8))

    def initial_inference(self, frames):
        state, rows = self.downsample(frames.float() / 255), frames.size(0)
        hidden = torch.zeros(1, rows, 6), torch.zeros(1, rows, 6)
        return Output(support_to_scalar(self.value(state.flatten(1))), [0.0] * rows, state, hidden)

    def recurrent_inference(self, state, reward_hidden, action):
        plane = action[:, :, None, None] * torch.ones_like(state[:, :1]) / 3
        state = F.relu(self.norm(self.dynamics(torch.cat((state, plane), dim=1))) + state)
        summed, reward_hidden = self.lstm(state.view(-1, 36).unsqueeze(0), reward_hidden)
        return Output(self.value(state.flatten(1)), self.prefix(summed.squeeze(0)), state, reward_hidden)


class Stochastic(nn.Module):
    """An afterstate and a chance outcome, with a straight-through estimator and a hook that halves gradients."""

    def __init__(self):
        super().__init__()
        self.action, self.afterstate, self.chance = nn.Embedding(3, 6), mlp(6, 6), nn.Linear(6, 4)
        self.outcome = nn.Linear(4, 6, bias=False)

    def forward(self, state, action):
        afterstate = F.normalize(self.afterstate(state + self.action(action)), dim=-1)
        if afterstate.requires_grad:
            afterstate.register_hook(lambda gradient: gradient / 2)
        chances = self.chance(afterstate).softmax(-1)
        code = chances + (F.one_hot(chances.argmax(-1), 4) - chances).detach()
        return {"chances": chances, "state": afterstate + self.outcome(code)}


class Decoder(nn.Module):
    """From a state back to the observation."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.ConvTranspose2d(4, 3, 4, stride=2, padding=1), nn.SiLU(), nn.Upsample(scale_factor=2), nn.Conv2d(3, 1, 1)
        )

    def forward(self, state):
        return self.layers(state)
