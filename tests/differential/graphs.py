"""Seeded random ONNX models with masks, large values and odd shapes, and the inputs to run them on."""

import math
import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CHANNELS = (1, 2, 3, 7, 16, 17, 32, 48, 100)
BOARDS = ((1, 1), (1, 23), (13, 1), (2, 3), (6, 7), (8, 8), (9, 9), (13, 11))
MASKS = (-np.inf, -np.inf, -1e9, -1e4, float(np.finfo(np.float32).min))
ROUNDER = 12582912.0  # adding this to a float32 rounds it to a whole number
MOST_ELEMENTS = 20_000


class RandomModel:
    """`model` and `inputs`. With `scale` above 1, every other position's values are that much larger."""

    def __init__(self, seed, operators=8):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick = self.random.choice
        self.rows, self.scale = self.pick([1, 2, 5, 11, 33]), self.pick([1, 1, 1, 255, 1e5, 1e12])
        self.nodes, self.constants, self.inputs, self.outputs, self.shapes = [], [], {}, [], {}
        board = self.rng.standard_normal((self.rows, self.pick(CHANNELS), *self.pick(BOARDS)), np.float32)
        board[1::2] *= self.scale
        self.tensors = [self.input(board)]
        moves = [self.convolve] * 4 + [self.activate, self.dense, self.combine] * 2
        moves += [self.batch_norm, self.layer_norm, self.pool, self.reduce, self.attend, self.join, self.rearrange]
        while len(self.tensors) <= operators:
            y = self.pick(moves)(self.pick(self.tensors[-2:] if self.random.random() < 0.8 else self.tensors))
            if y and math.prod(self.shapes[y]) <= MOST_ELEMENTS:
                self.tensors.append(y)
        self.outputs += [self.tensors[-1], self.masked(self.tensors[-1]), self.masked(self.pick(self.tensors))]
        self.outputs.append(self.pick([self.rounded, self.quotient, self.counted, self.best])())
        self.model = self.assemble(dict.fromkeys(self.outputs))

    def assemble(self, outputs=()):
        given = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), ["N", *x.shape[1:]])
            for name, x in self.inputs.items()
        ]
        graph = helper.make_graph(self.nodes, "random", given, [], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
        model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
        known = {info.name: info for info in model.graph.value_info}
        model.graph.output.extend(known[name] for name in outputs)
        return model

    def input(self, array):
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.shapes[name] = array, array.shape[1:]
        return name

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, name := f"c{len(self.constants)}"))
        return name

    def weights(self, *shape, fan_in=1):
        return self.rng.standard_normal(shape) / math.sqrt(fan_in)

    def node(self, operator, *operands, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(operator, names, [name := f"t{len(self.nodes)}"], **attributes))
        (info,) = [info for info in self.assemble().graph.value_info if info.name == name]
        self.shapes[name] = tuple(dim.dim_value for dim in info.type.tensor_type.shape.dim[1:])
        return name

    def flat(self, x):
        return self.node("Reshape", x, [0, math.prod(self.shapes[x])])

    def axis(self, x):
        return 1 + self.random.randrange(len(self.shapes[x]))

    def convolve(self, x):
        if len(shape := self.shapes[x]) != 3:
            return None
        size, groups = self.pick([(1, 1), (3, 3), (3, 3), (3, 3), (5, 5), (1, 3)]), self.pick([1, 1, 1, shape[0]])
        channels, step = groups * self.pick(CHANNELS if groups == 1 else (1, 2)), self.pick([1, 1, 1, 2])
        kernel = self.weights(channels, shape[0] // groups, *size, fan_in=shape[0] // groups * math.prod(size))
        pads = [n // 2 for n in size * 2]
        return self.node("Conv", x, kernel, self.weights(channels), group=groups, pads=pads, strides=[step, step])

    def dense(self, x, width=None):
        x = x if width or self.pick([True, True, False]) else self.flat(x)
        depth, width = self.shapes[x][-1], width or self.pick(CHANNELS)
        return self.node("Add", self.node("MatMul", x, self.weights(depth, width, fan_in=depth)), self.weights(width))

    def activate(self, x):
        return self.node(self.pick(["Relu", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSwish", "Elu", "Abs"]), x)

    def combine(self, x):
        other = self.pick([y for y in self.tensors if self.shapes[y] == self.shapes[x]])
        if self.pick([True, False]):
            return self.node("Mul", x, self.node("Sigmoid", other))
        return self.node(self.pick(["Add", "Add", "Max", "Min"]), x, other)

    def batch_norm(self, x):
        n = self.shapes[x][0]
        return self.node("BatchNormalization", x, *(self.weights(n) for _ in range(3)), 0.5 + self.rng.random(n))

    def layer_norm(self, x):
        n = self.shapes[x][-1]
        return self.node("LayerNormalization", x, self.weights(n), self.weights(n)) if n > 3 else None

    def pool(self, x):
        if len(self.shapes[x]) == 3:
            return self.node(self.pick(["MaxPool", "AveragePool"]), x, kernel_shape=[3, 3], pads=[1] * 4)
        return None

    def reduce(self, x):
        return self.node(self.pick(["ReduceMean", "ReduceMax", "ReduceMin"]), x, [self.axis(x)])

    def join(self, x):
        others = [y for y in self.tensors if self.shapes[y][1:] == self.shapes[x][1:]]
        return self.node("Concat", x, self.pick(others), axis=1)

    def rearrange(self, x):
        rank, axis = len(self.shapes[x]), self.axis(x)
        if self.pick([True, False]):
            return self.node("Transpose", x, perm=[0, *self.random.sample(range(1, rank + 1), rank)])
        return self.node("Slice", x, [self.shapes[x][axis - 1] // 3], [1 << 30], [axis], [self.pick([1, 2])])

    def attend(self, x):
        """Over the board's points, some of which are masked as keys."""
        if len(shape := self.shapes[x]) != 3 or (points := shape[1] * shape[2]) > 130:
            return None
        tokens = self.node("Transpose", self.node("Reshape", x, [0, 1, shape[0], points]), perm=[0, 1, 3, 2])
        q, k, v = (self.dense(tokens, 16) for _ in range(3))
        scores = self.node("Mul", self.node("MatMul", q, self.node("Transpose", k, perm=[0, 1, 3, 2])), 0.1)
        return self.node("MatMul", self.node("Softmax", self.mask(scores, (1, 1, points))), v)

    def mask(self, x, shape):
        """In one of the ways that training code does it. Every position keeps a legal entry."""
        legal, fill = self.rng.random((self.rows, *shape)) < 0.6, self.pick(MASKS)
        legal[..., 0] = True
        match self.pick(["where", "input", "log", "product"]):
            case "where":
                return self.node("Where", self.input(legal), x, fill)
            case "input":
                return self.node("Add", x, self.input(np.where(legal, 0, fill).astype(np.float32)))
            case "log":
                return self.node("Add", x, self.node("Log", self.input(legal.astype(np.float32))))
        return self.node("Add", x, self.node("Mul", self.node("Sub", 1.0, self.input(legal.astype(np.float32))), -1e9))

    def masked(self, x):
        logits = self.flat(x)
        return self.node(self.pick(["Identity", "Softmax", "LogSoftmax"]), self.mask(logits, self.shapes[logits]))

    def rounded(self):
        x = self.input(self.rng.uniform(-99, 99, (self.rows, 37)).astype(np.float32))
        return self.node("Sub", self.node("Add", x, ROUNDER), ROUNDER)

    def quotient(self):
        divisor = float(self.pick([3, 7, 19, 41, 49]))
        x = self.input(self.rng.integers(0, 50, (self.rows, 37)).astype(np.float32) * np.float32(divisor))
        return self.node("Cast", self.node("Floor", self.node("Div", x, divisor)), to=TensorProto.INT32)

    def counted(self):
        """Whether a point's neighbourhood is full, which a transform's rounding would tip."""
        kernel = np.zeros((32, 32, 3, 3))
        kernel[range(32), range(32)] = 1
        stones = self.input((self.rng.random((self.rows, 32, 8, 8)) < 0.8).astype(np.float32))
        return self.node("GreaterOrEqual", self.node("Conv", stones, kernel, pads=[1] * 4), 9.0)

    def best(self):
        x = self.input(self.rng.standard_normal((self.rows, 82), np.float32))
        return self.node("ArgMax", self.mask(x, (82,)), axis=1, keepdims=0)
