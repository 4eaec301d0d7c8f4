"""Transformers on boards, on moves and on sets, and a graph network."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class Encoder(nn.Module):
    """PyTorch's own layer, with a class token and learned positions."""

    def __init__(self):
        super().__init__()
        self.pieces, self.token = nn.Embedding(3, 8), nn.Parameter(torch.zeros(1, 1, 8))
        self.positions = nn.Parameter(torch.randn(1, 10, 8))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
        self.policy, self.value = nn.Linear(8, 1), nn.Linear(8, 1)

    def forward(self, squares):
        x = torch.cat([self.token.expand(squares.shape[0], -1, -1), self.pieces(squares)], dim=1)
        x = self.encoder(x + self.positions)
        return self.policy(x[:, 1:]).squeeze(-1), self.value(x[:, 0])


class RelativeBias(nn.Module):
    """Attention written with einsum, with a table of biases by distance, and a from-to policy."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv = nn.Conv2d(3, 8, 1), nn.LayerNorm(8), nn.Linear(8, 24)
        self.table = nn.Parameter(torch.zeros(31, 2))
        self.register_buffer("distance", torch.arange(16)[:, None] - torch.arange(16) + 15)

    def forward(self, planes):
        x = self.embed(planes).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(self.norm(x)).reshape(len(x), 16, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        scores = torch.einsum("bhid,bhjd->bhij", q, k) / math.sqrt(4) + self.table[self.distance].permute(2, 0, 1)
        x = x + F.gelu(torch.einsum("bhij,bhjd->bihd", scores.softmax(-1), v).flatten(2))
        return (x @ x.transpose(-2, -1)).flatten(1)


class MoveDecoder(nn.Module):
    """Causal attention with rotary positions, RMS norm and SwiGLU. The last layer is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.qkv = nn.Embedding(3, 8), nn.RMSNorm(8), nn.Linear(8, 24, bias=False)
        self.up, self.head = nn.Linear(8, 16), nn.Linear(8, 3, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("frequencies", 100 ** -torch.arange(0, 1, 0.5), persistent=False)

    def rotate(self, x):
        angles = torch.outer(torch.arange(x.shape[2], dtype=x.dtype), self.frequencies).repeat(1, 2)
        first, second = x.chunk(2, dim=-1)
        return x * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()

    def forward(self, moves):
        x = self.embedding(moves)
        q, k, v = (part.unflatten(2, (2, 4)).transpose(1, 2) for part in self.qkv(self.norm(x)).split(8, dim=2))
        attended = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        gate, values = self.up(x + attended.transpose(1, 2).contiguous().view_as(x)).chunk(2, dim=-1)
        return self.head((F.silu(gate) * values)[:, [-1], :])


class Cards(nn.Module):
    """A learned query attends to a padded hand, with the sequence axis first. The best two cards are picked."""

    def __init__(self):
        super().__init__()
        self.query, self.attention = nn.Parameter(torch.randn(1, 1, 4)), nn.MultiheadAttention(4, 2)

    def forward(self, cards, padding):
        keys = cards.transpose(0, 1)
        summary, _ = self.attention(self.query.repeat(1, len(cards), 1), keys, keys, key_padding_mask=padding)
        scores, picked = (cards * summary[0, :, None]).sum(-1).topk(2)
        return scores, cards[torch.arange(len(cards))[:, None], picked]


class Territories(nn.Module):
    """Messages pass along the fixed edges of a map."""

    def __init__(self):
        super().__init__()
        self.message, self.score = nn.Linear(8, 4), nn.Bilinear(4, 4, 1)
        self.register_buffer("edges", torch.tensor([[0, 1, 1, 2, 0], [1, 0, 2, 1, 2]]))

    def forward(self, nodes):
        source, target = self.edges
        messages = self.message(torch.cat([nodes[:, source], nodes[:, target]], dim=-1)).relu()
        nodes = nodes + torch.zeros_like(nodes).index_add(1, target, messages)
        return self.score(nodes[:, source], nodes[:, target]).squeeze(-1)
