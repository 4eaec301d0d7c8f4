"""Writes small random files of Lc0's transformers, and computes what they should give."""

import numpy as np

from clpool.formats.lc0.policy import moves
from tests.formats.lc0_file import Lc0File
from tests.formats.plain import ACTIVATIONS, softmax

WIDTH, HEADS, SMOLGEN = 8, 2, 3
FUNCTIONS = {
    1: ACTIVATIONS["mish"],
    2: ACTIVATIONS["relu"],
    3: ACTIVATIONS["identity"],
    4: np.tanh,
    5: lambda x: 1 / (1 + np.exp(-x)),
    6: lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * (np.exp(x) - 1)),
    7: ACTIVATIONS["silu"],
    8: lambda x: np.maximum(x, 0) ** 2,
}
"""By their numbers in the file."""


def position_map():
    rank, file = np.divmod(np.arange(64), 8)
    ranks, files = abs(rank - rank[:, None]), abs(file - file[:, None])
    return np.where(ranks + files == 0, -1, (ranks * files == 0) | (ranks == files) | (ranks * files == 2))


class TransformerFile(Lc0File):
    """`activations` are those of smolgen and of the feed-forward layers. With `many_heads`, heads have messages."""

    def __init__(
        self,
        *,
        dense=False,
        gates=True,
        smolgen=True,
        activations=(0, 0),
        mish=True,
        wdl=True,
        policy_encoders=0,
        many_heads=False,
    ):
        self.rng, self.encoding, self.act = np.random.default_rng(0), 0, FUNCTIONS[1 if mish else 2]
        self.format = {1: 1, 3: 6 + many_heads, 4: 3, 5: 1 + wdl, 6: 1, 7: int(mish), 10: 1 + dense}
        self.format[8], self.format[9] = activations
        self.smolgen_act, self.feed_forward_act = (FUNCTIONS.get(number, self.act) for number in activations)
        self.weights = weights = {27: [{}, {}], 28: HEADS}
        self.fields = {3: {1: 0, 2: 30}, 4: {1: 1, 2: self.format}, 10: weights}
        self.shared = self.layer(weights, 35, -1, 1, 64 * 64, SMOLGEN) if smolgen else None
        scale = (2 * len(weights[27])) ** -0.25
        self.stem = self.embedding(dense, gates, scale)
        self.blocks = [self.encoder(layer, scale, 1e-3 if dense else 1e-6) for layer in weights[27]]
        outputs, squash = (3, softmax) if wdl else (1, np.tanh)
        if many_heads:
            policies, values = weights[45], weights[44] = {n: {} for n in (3, 4, 5, 6)}, {1: {}, 2: {}, 3: {}}
            shared, own = self.dense(policies, 1, WIDTH, WIDTH), self.dense(policies[6], 1, WIDTH, WIDTH)
            names = {"policy": 3, "policy_optimistic": 4, "policy_soft": 5, "policy_opponent": 6}
            self.heads = {
                name: self.policy(own if n == 6 else shared, policies[n], (3, 5, 7, 8, 9), policy_encoders)
                for name, n in names.items()
            }
            self.heads["value_q"] = self.vector(values[2], (1, 3, 5), 3, softmax)
            self.heads["value_st"] = self.vector(values[3], (1, 3, 5), 1, np.tanh)
            value = self.vector(values[1], (1, 3, 5), outputs, squash)
        else:
            embed = self.dense(weights, 4, WIDTH, WIDTH)
            self.heads = {"policy": self.policy(embed, weights, (17, 19, 22, 21, 24), policy_encoders)}
            value = self.vector(weights, (29, 7, 9), outputs, squash)
        self.heads["wdl" if wdl else "value"] = value
        self.heads["moves_left"] = self.vector(weights, (31, 13, 15), 1, FUNCTIONS[2])

    def expected(self, planes):
        x = self.stem(planes.reshape(112, 64).T.astype(float))
        for block in self.blocks:
            x = block(x)
        return {name: head(x) for name, head in self.heads.items()}

    def norm(self, parent, field, width, epsilon):
        scale, shift = self.layer(parent, field, 0.5, 1.5, width), self.layer(parent, field + 1, -0.5, 0.5, width)
        return lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * scale + shift

    def embedding(self, dense, gates, scale):
        weights = self.weights
        embed = self.dense(weights, 25, WIDTH, 112 + (2 if dense else 64))
        factors, offsets = (self.layer(weights, n, -1, 2, WIDTH, 64).T for n in (33, 34)) if gates else (1, 0)
        if not dense:
            return lambda x: self.act(embed(np.hstack([x, position_map()]))) * factors + offsets
        positions, norm = self.dense(weights, 37, 64 * 2, 64 * 12), self.norm(weights, 39, WIDTH, 1e-3)
        feed_forward = self.feed_forward(weights, 41, scale, 1e-3)

        def run(x):
            x = embed(np.hstack([x, positions(x[:, :12].ravel()).reshape(64, 2)]))
            return feed_forward(norm(self.act(x)) * factors + offsets)

        return run

    def feed_forward(self, parent, field, scale, epsilon):
        message, norm = parent.setdefault(field, {}), self.norm(parent, field + 1, WIDTH, epsilon)
        first, second = self.dense(message, 1, 12, WIDTH), self.dense(message, 3, WIDTH, 12)
        return lambda x: norm(x + scale * second(self.feed_forward_act(first(x))))

    def smolgen(self, message):
        compress = self.layer(message, 1, -1, 1, 2, WIDTH)
        first, second = self.dense(message, 2, 5, 64 * 2), self.dense(message, 6, HEADS * SMOLGEN, 5)
        norms = self.norm(message, 4, 5, 1e-3), self.norm(message, 8, HEADS * SMOLGEN, 1e-3)

        def run(x):
            x = norms[0](self.smolgen_act(first((x @ compress.T).ravel())))
            x = norms[1](self.smolgen_act(second(x)))
            return (x.reshape(HEADS, SMOLGEN) @ self.shared.T).reshape(HEADS, 64, 64)

        return run

    def encoder(self, layer, scale, epsilon):
        message, norm = layer.setdefault(1, {}), self.norm(layer, 2, WIDTH, epsilon)
        *projections, output = (self.dense(message, field, WIDTH, WIDTH) for field in (1, 3, 5, 7))
        biases = (lambda _: 0) if self.shared is None else self.smolgen(message.setdefault(9, {}))
        feed_forward = self.feed_forward(layer, 4, scale, epsilon)

        def run(x):
            q, k, v = (project(x).reshape(64, HEADS, -1) for project in projections)
            attention = softmax(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(WIDTH / HEADS) + biases(x))
            return feed_forward(norm(x + scale * output(np.einsum("hqk,khd->qhd", attention, v).reshape(64, WIDTH))))

        return run

    def vector(self, head, fields, outputs, squash):
        sizes = (2, WIDTH), (128, 64 * 2), (outputs, 128)
        embed, hidden, last = (self.dense(head, field, *size) for field, size in zip(fields, sizes, strict=True))
        return lambda x: squash(last(self.act(hidden(self.act(embed(x)).ravel()))))

    def policy(self, embed, head, fields, encoders):
        query, key = (self.dense(head, field, 5, WIDTH) for field in fields[:2])
        promotion = self.layer(head, fields[2], -1, 1, 4, 5)
        head[fields[3]], head[fields[4]] = [{} for _ in range(encoders)], HEADS
        blocks = [self.encoder(layer, 1, 1e-6) for layer in head[fields[3]]]

        def run(x):
            x = self.act(embed(x))
            for block in blocks:
                x = block(x)
            scores, bonuses = query(x) @ key(x).T / np.sqrt(5), key(x) @ promotion.T
            extra = [bonuses[target, ["qrb".index(piece), 3]].sum() if piece else 0 for _, target, piece in moves()]
            return np.array([scores[source, target] for source, target, _ in moves()]) + extra

        return run
