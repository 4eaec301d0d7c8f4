"""Seeded random graphs against NumPy: odd shapes, and operators in orders that no one would think to write."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from clpool.compiler.compile import Compiler
from clpool.errors import NetworkError
from clpool.network import layers
from clpool.network.graph import FLOAT, evaluate, in_order
from clpool.network.movement import Broadcast, Gather, Pad
from clpool.network.reductions import Attention, Normalize, Softmax
from clpool.network.windows import Pool, Window
from tests.compiler.test_plans import HOPPER, LESSER_CARD, PLAIN_GPU
from tests.kernels.cases import Sheet
from tests.runtimes import Target, assert_close, run_on

CHANNELS = (1, 2, 3, 8, 16, 17, 24, 32, 32, 48, 64, 100, 144)
BOARDS = ((1, 1), (1, 23), (37, 1), (2, 3), (4, 4), (6, 7), (8, 8), (9, 9), (3, 30), (13, 11))
BATCHES = ((1, 1), (3, 3), (2, 4), (5, 16), (7, 64), (11, 256))
"""Rows, and the limit of the schedule that runs them."""
MOST_ELEMENTS = 40_000


class RandomGraph(Sheet):
    """Every float tensor is kept near unit size, and only inputs are compared or rounded: errors then stay small."""

    def __init__(self, seed, operators=14):
        super().__init__(seed)
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.rows, self.limit = self.pick(BATCHES)
        self.tensors = [self.input(self.pick(CHANNELS), *self.pick(BOARDS))]
        self.input(*self.pick([(), (3,)]))  # nothing reads it
        self._samples = {}
        moves = [self.convolve] * 4 + [self.combine, self.join, self.activate] * 2
        moves += [self.product, self.attend, self.pool, self.reduce, self.normalise, self.scale, self.select]
        moves += [self.cut, self.turn, self.refold, self.pad, self.gather, self.gate]
        while len(self.tensors) <= operators:
            try:
                y = self.pick(moves)(self.pick(self.tensors[-2:] if self.random.random() < 0.7 else self.tensors))
            except NetworkError:  # the operator does not fit that shape
                continue
            if y is not None and y.size <= MOST_ELEMENTS and (size := self.magnitude(y)) > 0.02:
                self.tensors.append(y if 0.4 < size < 2 else layers.mul(y, 1 / size))
        read = {x for y in in_order(self.tensors) for x in y.inputs}
        ends = [y for y in self.tensors if y not in read] + self.random.choices(self.tensors, k=2)
        for number, y in enumerate(ends):
            # A few numbers may all be near zero, where a relative error means nothing.
            self[f"y{number}"] = y if y.size * self.rows >= 64 else layers.add(y, 4)

    def magnitude(self, y):
        fresh = {self.inputs[name]: array for name, array in self.draw(2).items()}
        self._samples = fresh | self._samples
        return float(np.sqrt(np.mean(np.square(evaluate([y], self._samples)[0]))))

    def axis(self, x):
        return layers.axis_of(x, self.random.randrange(max(1, x.rank)))

    def window(self):
        size = self.pick([(1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (2, 2), (1, 5), (5, 5), (7, 7)])
        if self.random.random() < 0.7:
            return layers.same_size(size)
        stride, dilation, before, after = ((self.pick(n), self.pick(n)) for n in ((1, 2), (1, 2), (0, 1, 3), (0, 1)))
        return Window(size, stride, dilation, before, after)

    def convolve(self, x):
        if x.rank != 3 or x.shape[0] > 600:
            return self.dense(x, self.pick(CHANNELS)) if x.rank else None
        groups = math.gcd(x.shape[0], self.pick([1, 1, 1, 1, 1, 4, x.shape[0]]))
        channels = self.pick([x.shape[0], -(-self.pick(CHANNELS) // groups) * groups])
        return self.conv(x, channels, groups=groups, window=self.window())

    def product(self, x):
        match self.pick(["last", "flat", "left", "own"]) if x.rank > 1 else "flat":
            case "last":
                return self.dense(x, self.pick(CHANNELS))
            case "flat":
                return self.dense(layers.reshape(x, -1), self.pick([1, 3, 17, 64, 1000 if x.size < 999 else 10]))
            case "left":
                return layers.matmul(self.weights(self.pick(CHANNELS), x.shape[-2]), x)
        return layers.matmul(x, layers.transpose(x, *range(x.rank - 2), x.rank - 1, x.rank - 2))

    def attend(self, x):
        if x.rank < 2 or x.size > 200 * x.shape[0]:
            return None
        tokens = layers.transpose(layers.reshape(x, x.shape[0], -1), 1, 0)
        count, heads, depth = tokens.shape[0], self.pick([1, 2, 3]), self.pick([1, 5, 16, 40])
        q, k, v = (
            layers.transpose(layers.reshape(self.dense(tokens, heads * depth), count, heads, depth), 1, 0, 2)
            for _ in range(3)
        )
        mixed = Attention(0.3 / math.sqrt(depth))(q, k, v, *self.pick([[], [self.weights(heads, count, count)]]))
        return layers.reshape(layers.transpose(mixed, 0, 2, 1), -1, *x.shape[1:])

    def pool(self, x):
        window = replace(self.window(), dilation=(1, 1), before=(0, 0), after=(0, 0), ceil=self.pick([True, False]))
        return Pool(self.pick(["max", "average"]), window)(x)

    def reduce(self, x):
        axes = self.random.sample(range(x.rank), self.random.randint(0, x.rank))
        return layers.reduce(self.pick(["sum", "mean", "max", "min"]), x, axes, keep=self.pick([True, False]))

    def normalise(self, x):
        axis = self.axis(x)
        return self.pick([Softmax(axis), Normalize((axis,), 0.5, center=x.shape[axis] > 3)])(x)

    def activate(self, x):
        return layers.activation(x, self.pick(["relu", "relu", "tanh", "silu", "mish", "gelu", "hard_swish"]))

    def scale(self, x):
        shape = [self.pick([1, n]) for n in x.shape]
        scale, shift = (layers.reshape(self.weights(math.prod(shape), scale=0.3), *shape) for _ in range(2))
        return layers.add(layers.mul(x, layers.add(scale, 1)), shift)

    def gate(self, x):
        pooled = layers.reduce(self.pick(["mean", "max"]), x, range(1, x.rank))
        gate = self.dense(layers.reshape(pooled, -1), pooled.size)
        return layers.mul(x, layers.per_channel(layers.apply("sigmoid", gate), x))

    def combine(self, x):
        others = [y for y in self.tensors if y is not x and (y.shape == x.shape or y.size in (1, x.size))]
        other = self.pick(others or [x])
        other = layers.reshape(other, *x.shape) if other.size == x.size else other
        return self.pick([layers.add(x, other), layers.mul(x, layers.apply("sigmoid", other))])

    def select(self, x):
        given = self.input(*(self.pick([1, n]) for n in x.shape), dtype=self.pick([FLOAT, bool, np.int64, np.uint8]))
        if given.dtype.kind in "iu" and x.rank:
            total = layers.reduce(self.pick(["sum", "max"]), layers.apply("fmod", given, 3), [self.axis(x)], keep=True)
            self[f"whole{len(self.outputs)}"] = total
            return layers.add(x, layers.cast(layers.apply("sign", total), FLOAT))
        truth = given if given.dtype == bool else layers.apply("less", given, 1)
        self[f"truth{len(self.outputs)}"] = layers.apply("not", truth)
        return layers.apply("where", truth, x, 0.5)

    def join(self, x):
        axis = self.pick([0, self.axis(x)])
        rest = (x.rank, x.shape[:axis], x.shape[axis + 1 :])
        others = [y for y in self.tensors if (y.rank, y.shape[:axis], y.shape[axis + 1 :]) == rest]
        return layers.concat([*self.random.choices(others, k=self.pick([1, 1, 3])), x], axis)

    def cut(self, x):
        axis = self.pick([0, self.axis(x)])
        whole = range(x.shape[axis])
        half = len(whole) // 2
        return layers.take(x, self.pick([whole[:half], whole[half:], whole[1:], whole[::2], whole[::-1]]), axis)

    def turn(self, x):
        return layers.transpose(x, *self.random.sample(range(x.rank), x.rank))

    def refold(self, x):
        first = math.gcd(x.size, self.pick(CHANNELS))
        second = math.gcd(x.size // first, self.pick([1, 6, 35, 72]))
        return Broadcast((3, 2, 5))(x) if x.rank == 0 else layers.reshape(x, first, second, -1)

    def pad(self, x):
        widths = tuple((self.pick([0, 0, 1]), self.pick([0, 0, 2])) for _ in x.shape)
        return Pad(widths, self.pick(["constant", "edge", "wrap"]), 0.5)(x) if x.rank else None

    def gather(self, x):
        axis, indices = self.axis(x), self.input(*self.pick([(), (1,), (5,)]), dtype=np.int32)
        return Gather(axis)(x, layers.apply("fmod", indices, x.shape[axis]))


def check(seed, target, precision):
    graph = RandomGraph(seed)
    net, inputs = graph.network(), graph.draw(graph.rows)
    assert_close(run_on(target, net, inputs, precision, limit=graph.limit), net.reference(inputs), precision)


@pytest.mark.parametrize(
    ("seed", "kernels", "precision"),
    [(0, "cpu", "fp32"), (1, "cpu", "fp16"), (2, "cpu", "fp32"), (3, "portable", "fp32"), (4, "portable", "fp16")],
)
def test_random_graphs_on_a_cpu(seed, kernels, precision):
    check(seed, Target("intel", kernels), precision)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_on_a_gpu(seed, precision):
    check(seed, Target("gpu"), precision)


@pytest.mark.parametrize("kernels", ["portable", "matrix"])
@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_in_fp16_as_on_any_gpu(seed, kernels):
    check(seed, Target("gpu", kernels), "fp16")


def check_local_memory(graph, caps, limits):
    plan = Compiler(graph, caps, "fp16").plan(limits, {})
    for launch in (launch for schedule in plan.schedules for launch in schedule.launches):
        assert 16 * int(launch.source.split("local uint4 memory[")[1].split("]")[0]) <= caps.local_bytes
    return plan


@pytest.mark.parametrize("caps", [HOPPER, LESSER_CARD, PLAIN_GPU])
def test_plans_of_random_graphs_fit_in_local_memory(caps):
    for seed in range(3):
        check_local_memory(RandomGraph(seed).network()._graph, caps, [1, 256])
