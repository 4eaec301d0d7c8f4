"""LSTM, GRU and plain recurrent layers, unrolled. One product serves the inputs of all the steps."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.values import MAX_STEPS, ZERO, Value, keep_apart
from clpool.network import layers
from clpool.network.graph import INT64, constant

Activation = Callable[[Value], Value]
State = list[Value]
"""The hidden state, and for an LSTM the cell state. Each is (sequences, hidden size)."""

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULT_ACTIVATIONS = {"RNN": [b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"]}


def _affine(x: Value, alpha: float, beta: float) -> Value:
    return apply("add", apply("mul", x, alpha), beta)


def _clip(x: Value, low: float, high: float) -> Value:
    return compose.pointwise(lambda tensor: layers.clip(tensor, low, high), x)


# Each function, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    **{name: (partial(apply, name), ()) for name in ("relu", "sigmoid", "softplus", "tanh")},
    "affine": (_affine, (1, 0)),
    "elu": (partial(apply, "elu"), (1,)),
    "hardsigmoid": (lambda x, alpha, beta: _clip(_affine(x, alpha, beta), 0, 1), (0.2, 0.5)),
    "leakyrelu": (partial(apply, "prelu"), (0.01,)),
    "scaledtanh": (lambda x, alpha, beta: apply("mul", apply("tanh", apply("mul", x, beta)), alpha), (1, 1)),
    "softsign": (lambda x: apply("div", x, apply("add", apply("abs", x), 1)), ()),
    "thresholdedrelu": (lambda x, alpha: apply("where", apply("less", alpha, x), x, 0), (1,)),
}


def _activations(node: Node, directions: int) -> Iterator[Activation]:
    """In order, for each direction in turn. Only those that take an alpha or a beta use one up."""
    defaults = _DEFAULT_ACTIVATIONS[node.type] * directions
    names = node.attribute("activations") if "activations" in node.given else defaults
    if len(names) < len(defaults):
        raise NetworkError(f"it needs {len(defaults)} activations, not {len(names)}")
    given = [iter(node.attribute(f"activation_{name}", [])) for name in ("alpha", "beta")]
    for name in (name.decode(errors="replace") for name in names):
        if name.lower() not in _ACTIVATIONS:
            raise NetworkError(f"the activation {name!r} is not supported")
        function, fallbacks = _ACTIVATIONS[name.lower()]
        numbers = [next(values, fallback) for values, fallback in zip(given, fallbacks, strict=False)]
        yield partial(lambda function, numbers, x: function(x, *numbers), function, numbers)


class _Cell:
    """One direction's weights, and its step."""

    def __init__(self, node: Node, x: Value, direction: int, count: int, activations: Iterator[Activation]) -> None:
        self._node = node
        self.size = size = node.attribute("hidden_size", (0, *node.weights(2).shape)[-1])
        width = _GATES[node.type] * size

        def weights(index: int, *shape: int) -> Value:
            if (given := node.weights(index)).shape != (count, *shape) or given.batch is not None:
                raise NetworkError(f"input {index} must have the shape {[count, *shape]}, not {given}")
            return compose.unstack(given, 0)[direction]

        self._recurrent = compose.transpose(weights(2, width, size), 1, 0)
        self._activations = [next(activations) for _ in _DEFAULT_ACTIVATIONS[node.type]]
        self._peepholes = self._split(weights(7, 3 * size)) if node.has(7) else None
        self.projected = compose.matmul(x, compose.transpose(weights(1, width, x.shape[2]), 1, 0))
        """The inputs' share of the gates, at every step."""
        self._late_bias: Value | None = None
        if node.has(3):
            first, second = compose.unstack(compose.regroup(weights(3, 2 * width), 0, 1, 2, width), 0)
            if node.attribute("linear_before_reset"):  # the reset gate scales this part of the bias
                *gates, self._late_bias = self._split(second)
                second = compose.concat([*gates, Value(constant(np.zeros(size, np.float32)))], 0)
            self.projected = apply("add", self.projected, apply("add", first, second))

    def step(self, given: Value, state: State) -> State:
        if self._node.type == "GRU":
            return [self._gru(given, state[0])]
        gates = apply("add", given, compose.matmul(state[0], self._recurrent))
        return self._lstm(gates, state[1]) if self._node.type == "LSTM" else [self._gate(0, gates)]

    def _split(self, x: Value) -> list[Value]:
        return [compose.take(x, range(at, at + self.size), x.rank - 1) for at in range(0, x.shape[-1], self.size)]

    def _gate(self, activation: int, x: Value) -> Value:
        limit = self._node.attribute("clip")
        return self._activations[activation](x if limit is None else _clip(x, -limit, limit))

    def _lstm(self, gates: Value, cell: Value) -> State:
        *sums, candidate = self._split(gates)

        def gate(index: int, seen: Value) -> Value:
            """ONNX's order is input, output, forget."""
            x = sums[index]
            return self._gate(0, apply("add", x, apply("mul", self._peepholes[index], seen)) if self._peepholes else x)

        admit = gate(0, cell)
        keep = apply("sub", 1, admit) if self._node.attribute("input_forget") else gate(2, cell)
        cell = apply("add", apply("mul", keep, cell), apply("mul", admit, self._gate(1, candidate)))
        return [apply("mul", gate(1, cell), self._activations[2](cell)), cell]

    def _gru(self, given: Value, hidden: Value) -> Value:
        reset_last, size = self._node.attribute("linear_before_reset"), self.size
        early = self._recurrent if reset_last else compose.take(self._recurrent, range(2 * size), 1)
        inputs, products = self._split(given), self._split(compose.matmul(hidden, early))
        update, reset = (self._gate(0, apply("add", inputs[i], products[i])) for i in (0, 1))
        if reset_last:
            past = apply("mul", reset, apply("add", products[2], self._late_bias) if self._late_bias else products[2])
        else:
            past = compose.matmul(apply("mul", reset, hidden), self._split(self._recurrent)[2])
        candidate = self._gate(1, apply("add", inputs[2], past))
        return apply("add", apply("mul", apply("sub", 1, update), candidate), apply("mul", update, hidden))


def _initial(node: Node, index: int, direction: int, count: int, size: int) -> Value:
    if not node.has(index):
        return Value(compose.broadcast(ZERO, (1, size)).tensor)
    given, axis = node.real(index), node.attribute("layout", 0)
    if given.rank != 3 or (given.shape[axis], given.shape[2]) != (count, size):
        raise NetworkError(f"the initial state {given} does not fit {count} direction(s) of size {size}")
    return compose.unstack(given, axis)[direction]


@translates(*_GATES)
def recurrent(node: Node) -> list[Result]:
    x, time = node.real(0), node.choice("layout", 0, 1)
    if x.rank != 3:
        raise NetworkError(f"its input must have three axes, not {x}")
    keep_apart(x, time, 2)
    if x.shape[time] > MAX_STEPS:
        raise NetworkError(f"a sequence of {x.shape[time]:,} steps is past the limit of {MAX_STEPS:,}")
    orders = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
    directions = orders[node.choice("direction", *orders)]
    lengths = compose.cast(compose.regroup(node.input(4), 1, 1, 1), INT64) if node.has(4) else None
    if lengths is not None:
        steps = x.shape[time]
        fits = apply("equal", _clip(lengths, 0, steps), lengths)
        lengths = compose.require(lengths, fits, f"a sequence length is not from 0 to {steps}")
    activations = _activations(node, len(directions))
    sequences, finals = [], []
    for direction, order in enumerate(directions):
        cell = _Cell(node, x, direction, len(directions), activations)
        indices = (5, 6) if node.type == "LSTM" else (5,)
        state = [_initial(node, index, direction, len(directions), cell.size) for index in indices]
        rows = []
        for step, given in list(enumerate(compose.unstack(cell.projected, time)))[::order]:
            new = cell.step(given, state)
            row = new[0]
            if lengths is not None:  # past its end a sequence keeps its state, and gives zeros
                running = apply("less", step, lengths)
                row = apply("where", running, row, 0)
                new = [apply("where", running, *pair) for pair in zip(new, state, strict=True)]
            state = new
            rows.append(row)
        sequences.append(compose.stack(rows[::order], time))
        finals.append(state)
    return [compose.stack(sequences, time + 1), *(compose.stack(each, time) for each in zip(*finals, strict=True))]
