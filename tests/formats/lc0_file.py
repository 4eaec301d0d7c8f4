"""Writes small random Lc0 files, and computes what they should give."""

import struct

import numpy as np

from clpool.formats.lc0.policy import moves
from tests.formats.plain import ACTIVATIONS, channels, convolve, softmax

MAGIC = b"\x0d\xc0\x01\0\0"
WIDTH = 4
COMPASS = ["N", "NE", "E", "SE", "S", "SW", "W", "NW"]
KNIGHT = [(1, 2), (2, 1), (2, -1), (1, -2), (-1, -2), (-2, -1), (-2, 1), (-1, 2)]


def varint(value):
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value // 128)


def encode(fields):
    """A protobuf message. Values are integers, floats, bytes, dicts, or lists of those for a repeated field."""
    data = b""
    for number, values in sorted(fields.items()):
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                data += varint(8 * number) + varint(value)
            elif isinstance(value, float):
                data += varint(8 * number + 5) + struct.pack("<f", value)
            else:
                body = encode(value) if isinstance(value, dict) else value
                data += varint(8 * number + 2) + varint(len(body)) + body
    return data


def plane_of(move):
    files, ranks = move.target % 8 - move.source % 8, move.target // 8 - move.source // 8
    if move.promotion:
        return 67 + 3 * files + {"r": 0, "b": 1, "q": 2}[move.promotion]
    if (files, ranks) in KNIGHT:
        return 56 + KNIGHT.index((files, ranks))
    heading = "N" * (ranks > 0) + "S" * (ranks < 0) + "E" * (files > 0) + "W" * (files < 0)
    return 7 * COMPASS.index(heading) + max(abs(files), abs(ranks)) - 1


class Lc0File:
    """`parts` are the fields that each convolution has beside its weights. Edit `fields` to spoil the file."""

    def __init__(
        self,
        policy="convolution",
        *,
        wdl=True,
        moves_left=False,
        se=(True, False),
        mish=False,
        encoding=0,
        parts=(3, 4, 5, 6),
    ):
        self.rng = np.random.default_rng(0)
        self.encoding, self.parts, self.act = encoding, parts, ACTIVATIONS["mish" if mish else "relu"]
        kind = 1 + ["classical", "convolution", "attention"].index(policy)
        self.format = {1: 1, 3: 4, 4: kind, 5: 1 + wdl, 6: int(moves_left), 7: int(mish)}
        self.weights = {2: [{} for _ in se]}
        self.fields = {3: {1: 0, 2: 25}, 4: {1: 1, 2: self.format}, 10: self.weights}
        self.stem = self.conv(self.weights, 1, WIDTH, 112, 3)
        self.blocks = [self.block(fields, has_se) for fields, has_se in zip(self.weights[2], se, strict=True)]
        value = self.head(6, 3 if wdl else 1)
        self.heads = {"policy": getattr(self, policy)()}
        self.heads["wdl" if wdl else "value"] = lambda x: (softmax if wdl else np.tanh)(value(x))
        if moves_left:
            left = self.head(12, 1)
            self.heads["moves_left"] = lambda x: np.maximum(left(x), 0)

    @property
    def data(self):
        return MAGIC + encode(self.fields)

    def expected(self, planes):
        x = self.act(self.stem(planes))
        for block in self.blocks:
            x = block(x)
        return {name: head(x) for name, head in self.heads.items()}

    def layer(self, parent, field, low, high, *shape):
        codes = self.rng.integers(0, 65536, shape)
        values = low + (high - low) * codes / 65535
        if self.encoding <= 1:
            parent[field] = {1: float(low), 2: float(high), 3: codes.astype("<u2").tobytes()}
            if low == 0:
                del parent[field][1]
        else:
            values = (values * 32).round() / 32  # which all three float types hold exactly
            halves = values.astype("<f4").reshape(-1).view("<u2")
            parent[field] = {3: {2: values.astype("<f2"), 3: halves[1::2], 4: halves}[self.encoding].tobytes()}
        if self.encoding:
            parent[field][4] = self.encoding
        return values

    def conv(self, parent, field, outputs, inputs, size):
        block, bound = parent.setdefault(field, {}), 2 / np.sqrt(inputs * size * size)
        weights = self.layer(block, 1, -bound, bound, outputs, inputs, size, size)
        spans = {2: (0, 1), 3: (-1, 0.5), 4: (0.5, 2), 5: (0.5, 1.5), 6: (-0.5, 0.5)}
        given = {part: channels(self.layer(block, part, *spans[part], outputs)) for part in self.parts}
        bias, mean, variance, scale, shift = ({2: 0, 3: 0, 4: 1 - 1e-5, 5: 1, 6: 0} | given).values()
        return lambda x: scale * (convolve(x, weights) + bias - mean) / np.sqrt(variance + 1e-5) + shift

    def dense(self, parent, field, outputs, inputs):
        weights = self.layer(parent, field, -(inputs**-0.5), inputs**-0.5, outputs, inputs)
        bias = self.layer(parent, field + 1, 0, 1, outputs)
        return lambda x: x @ weights.T + bias

    def block(self, fields, has_se):
        first, second = (self.conv(fields, field, WIDTH, WIDTH, 3) for field in (1, 2))
        if not has_se:
            return lambda x: self.act(x + second(self.act(first(x))))
        unit = fields.setdefault(3, {})
        squeeze, excite = self.dense(unit, 1, 3, WIDTH), self.dense(unit, 3, 2 * WIDTH, 3)

        def run(x):
            y = second(self.act(first(x)))
            gates, offsets = np.split(channels(excite(self.act(squeeze(y.mean((1, 2)))))), 2)
            return self.act(x + y / (1 + np.exp(-gates)) + offsets)

        return run

    def head(self, field, outputs):
        conv = self.conv(self.weights, field, 2, WIDTH, 1)
        hidden, last = self.dense(self.weights, field + 1, 5, 128), self.dense(self.weights, field + 3, outputs, 5)
        return lambda x: last(self.act(hidden(self.act(conv(x)).ravel())))

    def classical(self):
        conv, dense = self.conv(self.weights, 3, 2, WIDTH, 1), self.dense(self.weights, 4, 1858, 128)
        return lambda x: dense(self.act(conv(x)).ravel())

    def convolution(self):
        first, second = self.conv(self.weights, 11, 3, WIDTH, 3), self.conv(self.weights, 3, 80, 3, 3)

        def run(x):
            planes = second(self.act(first(x)))
            return np.array([planes[plane_of(move), move.source // 8, move.source % 8] for move in moves()])

        return run

    def attention(self):
        embed, query, key = (self.dense(self.weights, *sizes) for sizes in ((4, 6, WIDTH), (17, 5, 6), (19, 5, 6)))
        promotion = self.layer(self.weights, 22, -1, 1, 4, 5)

        def run(x):
            y = embed(x.reshape(WIDTH, 64).T)
            y = 1.05070098 * np.where(y > 0, y, 1.67326324 * (np.exp(y) - 1))
            queries, keys, logits = query(y), key(y), []
            for source, target, piece in moves():
                bonus = promotion @ keys[target]
                extra = bonus["qrb".index(piece)] + bonus[3] if piece else 0
                logits.append(queries[source] @ keys[target] / np.sqrt(5) + extra)
            return np.array(logits)

        return run
