"""Small graphs for every operator, and the means to run many of them as one network."""

from dataclasses import replace

import numpy as np

from clpool.network import layers
from clpool.network.conditions import Double, Require
from clpool.network.graph import Graph, constant, placeholder
from clpool.network.movement import Broadcast, Gather, Pad, Slice
from clpool.network.network import Network
from clpool.network.pointwise import FUNCTIONS
from clpool.network.reductions import Attention, Normalize, Rotary, Softmax
from clpool.network.selection import Scatter, TopIndices
from clpool.network.windows import LocalResponseNorm, MaxPoolIndices, Pool, Taps, Window


class Sheet:
    """Collects named results of shared inputs and seeded weights."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.inputs, self.outputs, self._weights = {}, {}, 0

    def input(self, *shape, dtype=np.float32):
        return self.inputs.setdefault(f"x{len(self.inputs)}", placeholder(shape, dtype))

    def weights(self, *shape, scale=1.0):
        self._weights += 1
        return constant(self.rng.standard_normal(shape, np.float32) * scale, f"w{self._weights}")

    def conv(self, x, channels, size=(3, 3), groups=1, window=None):
        depth = x.shape[0] // groups
        size = window.size if window else size
        weights = self.weights(channels, depth, *size, scale=(depth * size[0] * size[1]) ** -0.5)
        return layers.conv(x, weights, self.weights(channels, scale=0.2), window=window, groups=groups)

    def dense(self, x, count):
        return layers.dense(x, self.weights(count, x.shape[-1], scale=x.shape[-1] ** -0.5), self.weights(count))

    def __setitem__(self, name, tensor):
        self.outputs[name] = tensor

    def network(self):
        return Network(Graph(self.inputs, self.outputs), "cases")

    def draw(self, rows):
        def one(x):
            if x.dtype.kind == "f":  # exact in fp16, so that comparisons and maxima have one right answer
                return self.rng.standard_normal((rows, *x.shape)).astype(np.float16).astype(np.float32)
            return self.rng.integers(-6 * (x.dtype.kind == "i"), 2 if x.dtype == bool else 7, (rows, *x.shape))

        return {name: one(x).astype(x.dtype) for name, x in self.inputs.items()}


def pointwise(s):
    floats, whole = [s.input(3, 16), s.input(16)], [s.input(5, dtype=np.int64), s.input(2, 1, dtype=np.int64)]
    truths = [s.input(3, 16, dtype=bool), s.input(3, 1, dtype=bool)]
    for name, function in FUNCTIONS.items():
        for kind, operands in (("f", floats), ("i", whole), ("b", truths)):
            if kind in function.takes and name != "where":
                operands = operands[: function.arity]
                if name in ("sqrt", "log", "log1p", "acosh", "pow") or (name in ("div", "fmod") and kind == "i"):
                    operands = [layers.add(layers.apply("abs", x), 1) for x in operands]
                if name in ("asin", "acos", "atanh", "tan"):
                    operands = [layers.mul(layers.apply("tanh", x), 0.9) for x in operands]
                s[f"{name} of {kind}"] = layers.apply(name, *operands)
    s["where"] = layers.apply("where", truths[0], *floats)
    s["where of a comparison"] = layers.apply("where", layers.apply("less", *floats), floats[0], 2)
    for name in layers.ACTIVATIONS:
        s[f"activation {name}"] = layers.activation(layers.mul(floats[0], 3), name)
    for dtype in (np.int32, np.uint8, bool):
        s[f"cast to {np.dtype(dtype)}"] = layers.cast(layers.apply("abs", layers.mul(floats[0], 2)), dtype)
    s["cast to float"] = layers.cast(whole[0], np.float32)
    s["condition"] = Require("a square is negative")(
        floats[1], layers.apply("less", -1, layers.mul(floats[1], floats[1]))
    )
    s["double"] = layers.cast(layers.mul(Double()(floats[1]), 3), np.float32)


def movement(s):
    x, y, indices = s.input(4, 5, 6), s.input(4, 3, 6), s.input(2, 3, dtype=np.int64)
    s["identity"] = x
    s["constant"] = s.weights(3, 2)
    s["transpose"] = layers.transpose(x, 2, 0, 1)
    s["reshape of transpose"] = layers.transpose(layers.reshape(layers.transpose(x, 1, 2, 0), 3, 8, 5), 2, 1, 0)
    s["broadcast"] = Broadcast((2, 4, 5, 6))(x)
    s["slice"] = Slice(2, range(5, 0, -2))(Slice(0, range(1, 3))(x))
    s["concat"] = layers.concat([x, y, layers.mul(x, 2)], 1)
    s["gather"] = Gather(1)(x, constant(np.array([[4, -1], [0, 2]])))
    s["gather at run time"] = Gather(2)(x, layers.apply("fmod", indices, 6))
    s["embedding"] = Gather(0)(s.weights(7, 16), indices)
    for mode in ("constant", "edge", "reflect", "wrap"):
        s[f"pad {mode}"] = Pad(((0, 1), (2, 0), (1, 3)), mode, 1.5)(x)


def reductions(s):
    x, long, whole = s.input(6, 5, 19), s.input(1858), s.input(3, 4, dtype=np.int32)
    for kind in ("sum", "mean", "max", "min"):
        for axes in ([0], [2], [0, 1, 2]):
            s[f"{kind} over {axes}"] = layers.reduce(kind, layers.add(x, 1), axes)
    s["prod"] = layers.reduce("prod", x, [1])
    s["integer max"] = layers.reduce("max", whole, [1])
    s["integer sum"] = layers.reduce("sum", whole, [0])
    s["softmax"] = Softmax(0)(long)
    s["softmax down"] = Softmax(1)(x)
    s["log softmax"] = Softmax(2, log=True)(x)
    s["layer norm"] = Normalize((1, 2), 1e-5, center=True)(x)
    s["rms norm"] = Normalize((0,), 1e-5, center=False)(x)


def selections(s):
    x, updates, long = s.input(2, 7, 3), s.input(2, 5, 3), layers.apply("round", layers.mul(s.input(200), 2))
    fixed, given = constant(s.rng.integers(-7, 7, (2, 5, 3))), s.input(1, 5, 1, dtype=np.int64)
    for reduction in ("none", "add", "max"):
        s[f"scatter {reduction}"] = Scatter(reduction)(x, fixed, updates)
        s[f"scatter {reduction} at run time"] = Scatter(reduction)(x, given, updates)
    s["scatter one"] = Scatter()(x, layers.take(given, range(1), 1), layers.take(updates, range(1), 1))
    s["sort"] = TopIndices(1, 7, largest=False)(x)
    s["few of many, with ties"] = TopIndices(0, 3)(long)


def windows(s):
    x = s.input(5, 9, 8)
    shapes = {
        "plain": Window((2, 2), (2, 2)),
        "uneven": Window((3, 2), (2, 3), (1, 2), (1, 0), (0, 1), ceil=True),
    }
    for name, window in shapes.items():
        for kind in ("max", "average", "average_padded"):
            s[f"{kind} {name}"] = Pool(kind, window)(x)
        s[f"stochastic {name}"] = Pool("stochastic", window)(layers.apply("relu", x))
        s[f"indices {name}"] = MaxPoolIndices(window)(x)
        s[f"taps {name}"] = Taps(window, 1.5)(x)
    for across in (True, False):
        s[f"lrn {across}"] = LocalResponseNorm(3, 0.5, across_channels=across)(x)
    s["depthwise"] = s.conv(x, 5, groups=5)
    s["depthwise doubling"] = s.conv(x, 10, groups=5, window=replace(shapes["uneven"], ceil=False))


def depthwise(s):
    x = s.conv(s.input(3, 6, 13), 21, (1, 1))
    y = layers.apply("relu", layers.add(x, s.conv(x, 21, groups=21)))
    s["skip"] = s.conv(y, 2, (1, 1))
    s["strided"] = s.conv(y, 21, groups=21, window=Window((2, 3), (3, 2), (2, 1), (2, 0), (1, 1)))
    s["dilated"] = s.conv(y, 21, groups=21, window=Window((5, 2), (1, 1), (1, 3), (1, 2), (3, 0)))
    s["whole width"] = s.conv(y, 21, groups=21, window=Window((1, 13)))


def convolutions(s):
    x = s.conv(s.input(3, 7, 9), 20, (5, 5))
    s["skip"] = layers.apply("relu", layers.add(s.conv(x, 20), x))
    s["non-square"] = s.conv(x, 7, (1, 3))
    s["strided"] = s.conv(x, 40, window=Window((3, 3), (2, 3), (2, 1), (2, 0), (1, 1)))
    s["no padding"] = s.conv(x, 33, window=Window((3, 3)))
    s["grouped"] = s.conv(x, 6, groups=2)
    s["pooled"] = Pool("max", Window((2, 2)))(s.conv(x, 16, groups=20 // 5))
    s["flattened"] = s.dense(layers.reshape(s.conv(x, 9, (1, 1)), -1), 70)


def products(s):
    a, b = s.input(2, 3, 5, 20), s.input(3, 20, 7)
    s["batched"] = layers.matmul(a, b)
    s["both turned"] = layers.matmul(layers.transpose(b, 0, 2, 1), layers.transpose(a, 0, 1, 3, 2))
    s["weights on the left"] = layers.matmul(s.weights(4, 20), b)
    s["weights for each"] = layers.matmul(a, s.weights(3, 20, 2))
    s["small dense"] = s.dense(s.dense(layers.reshape(b, -1), 24), 3)
    tokens = s.input(70, 24)
    q, k, v = (
        layers.transpose(layers.reshape(s.dense(tokens, heads * depth), 70, heads, depth), 1, 0, 2)
        for heads, depth in ((4, 16), (2, 16), (2, 10))
    )
    angles = s.weights(70, 8)
    turn = [layers.apply("cos", angles), layers.apply("sin", angles)]
    s["attention"] = Attention(0.25)(Rotary()(q, *turn), Rotary(interleaved=False)(k, *turn), v, s.input(1, 1, 70))


def transformer(s):
    """KataGo's block, whose projections are convolutions, with a mask; and heads of other sizes, with a full bias."""
    x, mask = s.conv(s.input(3, 5, 7), 40), layers.mul(layers.apply("floor", layers.apply("abs", s.input(35))), -1e4)
    normed, angles = Normalize((0,), 1e-5, center=False)(x), s.weights(35, 16)
    q, k, v = (layers.transpose(layers.reshape(s.conv(normed, 64, (1, 1)), 2, 32, 35), 0, 2, 1) for _ in range(3))
    q, k = (Rotary()(y, layers.apply("cos", angles), layers.apply("sin", angles)) for y in (q, k))
    s["masked"] = Attention(0.5)(q, k, v, mask)
    s["many keys"] = Attention(1.5)(s.input(1, 3, 9), s.input(1, 150, 9), s.input(1, 150, 3), s.input(1, 3, 150))
    s["wide"] = Attention(0.1)(s.input(1, 18, 72), s.input(1, 5, 72), s.input(1, 5, 48))
    s["layer norm"] = Normalize((1,), 1e-5, center=True)(layers.add(s.input(3, 136), 3))


def tower(s, channels=32, board=(6, 7), blocks=3):
    """Pre-activation blocks with a mask, squeeze-excitation and a pooled bias, and two heads."""
    planes = s.input(5, *board)
    mask = layers.cast(layers.apply("less", layers.take(planes, range(1)), 1), np.float32)
    x = s.conv(planes, channels)
    for _ in range(blocks):
        y = layers.batch_norm(x, s.weights(channels, scale=0.1), np.ones(channels), s.weights(channels))
        y = s.conv(layers.mul(layers.apply("mish", y), mask), channels)
        y = layers.add(y, layers.per_channel(s.dense(layers.reduce("max", y, [1, 2]), channels), y))
        y = s.conv(layers.apply("relu", y), channels)
        gate = layers.apply("sigmoid", s.dense(layers.reduce("mean", y, [1, 2]), channels))
        x = layers.add(x, layers.mul(y, layers.per_channel(gate, y)))
    s["policy"] = layers.reshape(s.conv(x, 2, (1, 1)), -1)
    s["value"] = s.dense(layers.reshape(s.conv(x, 3, (1, 1)), -1), 400)


SHEETS = [pointwise, movement, reductions, selections, windows, depthwise, convolutions, products, transformer, tower]


def sheet(fill, *arguments):
    fill(made := Sheet(), *arguments)
    return made
