"""Modules in the styles of Stable-Baselines3 with action masks, of Rainbow, and of recurrent policies."""

import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F


class Maskable(nn.Module):
    """The policy owns its optimiser, shares one extractor under three names, and masks a distribution."""

    def __init__(self):
        super().__init__()
        self.features_extractor = nn.Sequential(nn.Flatten(), nn.Linear(12, 8), nn.Tanh())
        self.pi_features_extractor = self.vf_features_extractor = self.features_extractor
        self.action_net, self.value_net = nn.Linear(8, 5), nn.Linear(8, 1)
        self.optimizer = torch.optim.Adam(self.parameters())

    def forward(self, obs, action_masks, deterministic=True):
        logits = Categorical(logits=self.action_net(self.pi_features_extractor(obs))).logits
        masks = torch.as_tensor(action_masks, dtype=torch.bool, device=logits.device).reshape(logits.shape)
        self.distribution = Categorical(logits=torch.where(masks, logits, torch.tensor(-1e8)))
        actions = torch.argmax(self.distribution.probs, dim=1) if deterministic else self.distribution.sample()
        return actions, self.value_net(self.vf_features_extractor(obs)), self.distribution.log_prob(actions)


class MultiInput(nn.Module):
    """The observation is a dict, and each of two discrete actions has its own distribution."""

    def __init__(self):
        super().__init__()
        image = nn.Sequential(nn.Conv2d(3, 4, 4, stride=2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.extractors = nn.ModuleDict({"image": image, "vector": nn.Flatten()})
        self.head = nn.Linear(21, 7)

    def forward(self, obs):
        scaled = {"image": obs["image"].float() / 255, "vector": obs["vector"]}
        logits = self.head(torch.cat([extractor(scaled[key]) for key, extractor in self.extractors.items()], dim=1))
        parts = [Categorical(logits=part) for part in torch.split(logits, [3, 4], dim=1)]
        return {"probs": [part.probs for part in parts], "entropy": torch.stack([p.entropy() for p in parts], 1).sum(1)}


class Gaussian(nn.Module):
    """Observations are normalised by running statistics in float64, and the spread does not depend on them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(6, dtype=torch.float64))
        self.actor, self.log_std = nn.Linear(6, 2), nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        mean = self.actor(((obs - self.mean) / torch.sqrt(self.variance + 1e-8)).clamp(-5, 5).float())
        normal = Normal(mean, torch.ones_like(mean) * self.log_std.exp())
        return mean.tanh(), normal.stddev, normal.log_prob(torch.zeros_like(mean)).sum(-1)


class NoisyLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.sigma = nn.Parameter(torch.full((outputs, inputs), 0.1))
        self.register_buffer("epsilon", torch.randn(outputs, inputs))

    def forward(self, x):
        return F.linear(x, self.weight + self.sigma * self.epsilon if self.training else self.weight, self.bias)


class Rainbow(nn.Module):
    """Duelling heads over atoms, with noisy layers, a weight norm and a support that is a plain attribute."""

    def __init__(self):
        super().__init__()
        self.body = nn.utils.parametrizations.weight_norm(nn.Linear(6, 8))
        self.value, self.advantage = NoisyLinear(8, 5), NoisyLinear(8, 15)
        self.support = torch.linspace(-1, 1, 5)

    def forward(self, x, legal):
        x = F.leaky_relu(self.body(x))
        value, advantage = self.value(x).view(-1, 1, 5), self.advantage(x).view(-1, 3, 5)
        q = (F.softmax(value + advantage - advantage.mean(1, keepdim=True), dim=2) * self.support).sum(2)
        return q.masked_fill(~legal, torch.finfo(q.dtype).min)


class RecurrentPolicy(nn.Module):
    """Two layers of LSTM take one step, and forget their state where an episode starts."""

    def __init__(self):
        super().__init__()
        self.lstm, self.actor = nn.LSTM(6, 4, num_layers=2), nn.Linear(4, 3)

    def forward(self, obs, state, starts):
        keep = (1.0 - starts).view(1, -1, 1)
        hidden, state = self.lstm(obs.unsqueeze(0), (keep * state[0], keep * state[1]))
        return self.actor(hidden.flatten(0, 1)), state


class History(nn.Module):
    """A GRU reads the moves so far in both directions."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 4, padding_idx=0)
        self.gru, self.head = nn.GRU(4, 4, batch_first=True, bidirectional=True), nn.Linear(8, 3)

    def forward(self, moves):
        self.gru.flatten_parameters()
        return self.head(self.gru(self.embedding(moves))[0][:, -1])


class Agents(nn.Module):
    """Three agents share one GRU cell, as rows of a larger batch, and a hypernetwork mixes their values."""

    def __init__(self):
        super().__init__()
        self.cell, self.q, self.hyper = nn.GRUCell(4, 5), nn.Linear(5, 2), nn.Linear(12, 3)

    def forward(self, obs, hidden):
        hidden = self.cell(obs.reshape(-1, 4), hidden.reshape(-1, 5))
        best = self.q(hidden).view(-1, 3, 2).max(dim=2).values
        total = torch.bmm(best.unsqueeze(1), self.hyper(obs.flatten(1)).abs().view(-1, 3, 1))
        return total.view(-1), hidden.view(-1, 3, 5)


class ConvLstm(nn.Module):
    """One cell thinks for two steps on a board that wraps round."""

    def __init__(self):
        super().__init__()
        self.gates = nn.Conv2d(5, 8, 3, padding=1, padding_mode="circular")

    def forward(self, board):
        h = c = board.new_zeros(len(board), 2, *board.shape[2:])
        for _ in range(2):
            i, f, o, g = self.gates(torch.cat([board, h], 1)).split(2, dim=1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h
