"""Writes small random KataGo files, and computes what they should give.

Each layer's method appends it to the file and returns its function. Those functions see only the real board, cut
out of the input, so they know nothing of masks.
"""

import numpy as np

from tests.formats.plain import ACTIVATIONS, channels, convolve, softmax

WIDTH = 6


def chain(*functions):
    def run(x):
        for function in functions:
            x = function(x)
        return x

    return run


def pool(x, value=False):
    mean, size = x.mean((1, 2)), np.sqrt(x[0].size) - 14
    return np.concatenate([mean, mean * size / 10, mean * (size**2 / 100 - 0.1) if value else x.max((1, 2))])


class KataGoFile:
    """A block is "ordinary", "gpool", "ffn", a dict of attention options, or a list of nested blocks."""

    def __init__(self, version=8, blocks=("ordinary",), *, binary=True, activation="relu", tip="norm", **options):
        self.rng = np.random.default_rng(version)
        self.version, self.binary, self.activation, self.options = version, binary, activation, options
        self.parts = []
        self.words("test-net", version, 22, 19)
        if version >= 13:
            self.words(20.0, 20.0, 20.0, 20.0, 40.0, 0.25, 150.0)
        if version >= 15:
            self.words(int(options.get("metadata", 0)), 1, 0, 0, 0, 0, 0, options.get("reserved", 0))
        self.words("trunk", len(blocks), WIDTH, 4, 4, 4, 4)
        if version >= 15:
            self.words(int(tip != "norm"), 0, 0, 0, 0, 0)
        self.stem, self.globals = self.conv(22, WIDTH, (5, 3)), self.matmul(19, WIDTH)
        if options.get("metadata"):
            self.words("encoder", 192)
            self.metadata = chain(self.dense(192, 5), self.act(), self.dense(5, 4), self.act(), self.matmul(4, WIDTH))
        stack = [self.block(block, WIDTH) for block in blocks]
        self.trunk = chain(*stack, self.norm_act(WIDTH) if tip == "norm" else self.rms_tip(tip == "board"))
        self.policy, self.value = self.policy_head(), self.value_head()
        self.data = b"".join(self.parts)

    def expected(self, inputs, policy_channel=0):
        mask = inputs["spatial"][0]
        height, width = int(mask[:, 0].sum()), int(mask[0].sum())
        x = self.stem(inputs["spatial"][:, :height, :width]) + channels(self.globals(inputs["global"]))
        if "metadata" in inputs:
            x = x + channels(self.metadata(inputs["metadata"]))
        x = self.trunk(x)
        (points, passing), (value, score, ownership) = self.policy(x), self.value(x)
        margins = [(0, mask.shape[0] - height), (0, mask.shape[1] - width)]
        policy = np.append(np.pad(points[policy_channel], margins), passing[policy_channel])
        return {"policy": policy, "value": value, "score": score, "ownership": np.pad(ownership, margins)}

    def words(self, *words):
        self.parts.append("".join(f"{word}\n" for word in words).encode())

    def array(self, *shape, low=-1.0, high=1.0):
        values = self.rng.uniform(low, high, shape).astype("<f4")
        text = " ".join(f"{value:.9g}" for value in values.flat).encode()
        self.parts.append((b"@BIN@" + values.tobytes() if self.binary else text) + b"\n")
        return values.astype(np.float64)

    def conv(self, inputs, outputs, size=(3, 3)):
        dilation, bound = self.options.get("dilation", 1), 2 / np.sqrt(inputs * size[0] * size[1])
        self.words("layer", *size, inputs, outputs, dilation, dilation)
        weights = self.array(*size, inputs, outputs, low=-bound, high=bound)
        return lambda x: convolve(x, np.einsum("yxio->oiyx", weights), dilation)

    def matmul(self, inputs, outputs):
        self.words("layer", inputs, outputs)
        weights = self.array(inputs, outputs, low=-2 / np.sqrt(inputs), high=2 / np.sqrt(inputs))
        return lambda x: np.einsum("i...,io->o...", x, weights)

    def dense(self, inputs, outputs):
        matmul = self.matmul(inputs, outputs)
        self.words("layer", outputs)
        bias = self.array(outputs)
        return lambda x: matmul(x) + bias

    def act(self):
        self.words("layer", *[f"ACTIVATION_{self.activation.upper()}"] * (self.version >= 11))
        return ACTIVATIONS.get(self.activation)

    def norm_act(self, width, lowered=0):
        has_scale, has_shift = self.options.get("scale", 1), self.options.get("shift", 1)
        self.words("layer", width, 0.01, has_scale, has_shift)
        mean = self.array(width, low=lowered - 1, high=lowered + 1)
        variance = self.array(width, low=self.options.get("least_variance", 0.5), high=2)
        scale = channels(self.array(width, low=0.5, high=1.5)) if has_scale else 1
        shift = channels(self.array(width)) if has_shift else 0
        act = self.act()
        return lambda x: act((x - channels(mean)) / np.sqrt(channels(variance) + 0.01) * scale + shift)

    def rms_tip(self, whole_board):
        self.words("layer", WIDTH, 0.5, int(whole_board), 0)
        scale, shift, act = channels(self.array(WIDTH)), channels(self.array(WIDTH)), self.act()
        return lambda x: act(x / np.sqrt(np.mean(x * x, None if whole_board else 0) + 0.5) * scale + shift)

    def rms(self, width):
        self.words("layer", width, 0.1)
        scale = channels(self.array(width, low=0.5, high=1.5))
        return lambda x: x / np.sqrt(np.mean(x * x, 0) + 0.1) * scale

    def block(self, block, width):
        if isinstance(block, list):
            self.words("nested_bottleneck_block", "block", len(block))
            down = chain(self.norm_act(width), self.conv(width, 4, (1, 1)))
            inner = [self.block(each, 4) for each in block]
            body = chain(down, *inner, self.norm_act(4), self.conv(4, width, (1, 1)))
        elif isinstance(block, dict):
            body = self.attention(width, **block)
        elif block == "ffn":
            body = self.feed_forward(width)
        elif block == "gpool":
            body = self.pooling_block(width)
        else:
            self.words(f"{block}_block", "block")
            body = chain(self.norm_act(width), self.conv(width, 5), self.norm_act(5), self.conv(5, width))
        return lambda x: x + body(x)

    def pooling_block(self, width):
        self.words("gpool_block", "block")
        start, regular = self.norm_act(width), self.conv(width, 3)
        # Lowered, so that under Mish or SiLU some maxima are negative.
        bias = chain(self.conv(width, 4), self.norm_act(4, lowered=3), pool, self.matmul(12, 3), channels)
        return chain(start, lambda x: regular(x) + bias(x), self.norm_act(3), self.conv(3, width))

    def feed_forward(self, width):
        self.words("transformer_ffn_block", "block", width, 7, self.options.get("gated", 1))
        rms, hidden, gate, out = self.rms(width), self.matmul(width, 7), self.matmul(width, 7), self.matmul(7, width)
        return chain(rms, lambda x: ACTIVATIONS["silu"](hidden(x)) * gate(x), out)

    def attention(self, width, heads=2, shared=2, depth=8, size=3, rope=None):
        self.words("transformer_attention_block", "block", heads, shared, depth, size)
        self.words(int(rope is not None), int(rope == "learned"))
        rms = self.rms(width)
        query, key, value = (self.matmul(width, n) for n in (heads * depth, shared * depth, shared * size))
        out = self.matmul(heads * size, width)
        frequencies = np.zeros((shared, depth // 2, 2))
        if rope == "learned":
            self.words("layer", *frequencies.shape)
            frequencies = self.array(*frequencies.shape)
        elif rope == "fixed":
            self.words("layer", 100.0)
            for i in range(depth // 4):
                frequencies[:, i, 1] = frequencies[:, depth // 4 + i, 0] = 100.0 ** (-4 * i / depth)

        def run(x):
            ys, xs = np.indices(x.shape[1:]).reshape(2, -1)
            q, k = query(x).reshape(heads, depth, -1), key(x).reshape(shared, depth, -1)
            v, mixed = value(x).reshape(shared, size, -1), []
            for head in range(heads):
                owner = head * shared // heads
                turn = np.exp(1j * (frequencies[owner] @ np.stack([xs, ys])))
                a, b = ((z[0::2] + 1j * z[1::2]) * turn for z in (q[head], k[owner]))
                mixed.append(v[owner] @ softmax((a.T @ b.conj()).real / np.sqrt(depth)).T)
            return np.reshape(mixed, (-1, *x.shape[1:]))

        return chain(rms, run, out)

    def policy_head(self):
        count = {**dict.fromkeys(range(12, 16), 2), 16: 4, 17: self.options.get("policies", 2)}.get(self.version, 1)
        self.words("policy", *[count, 0, 0, 0] * (self.version >= 17))
        first, pooled = self.conv(WIDTH, 4, (1, 1)), chain(self.conv(WIDTH, 3, (1, 1)), self.norm_act(3), pool)
        bias, last = self.matmul(9, 4), chain(self.norm_act(4), self.conv(4, count, (1, 1)))
        passing = (
            chain(self.dense(9, 4), self.act(), self.matmul(4, count)) if self.version >= 15 else self.matmul(9, count)
        )
        return lambda x: (last(first(x) + channels(bias(pooled(x)))), passing(pooled(x)))

    def value_head(self):
        self.words("value", *[0, 0, 0] * (self.version >= 17))
        first = chain(self.conv(WIDTH, 4, (1, 1)), self.norm_act(4))
        hidden = chain(lambda x: pool(x, value=True), self.dense(12, 5), self.act())
        value, score = self.dense(5, 3), self.dense(5, 4 if self.version == 8 else 6)
        ownership = self.conv(4, 1, (1, 1))
        return chain(first, lambda x: (value(hidden(x)), score(hidden(x)), ownership(x)[0]))
