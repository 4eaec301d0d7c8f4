"""Branches and loops whose course is known at load. A loop is unrolled."""

from collections.abc import Sequence

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.node import Known, Node, translates
from clpool.formats.onnx.values import MAX_STEPS, Value, mixing, wrap_axis
from clpool.network.graph import constant


@translates("If")
def branch(node: Node) -> list[Known]:
    return node.subgraph("then_branch" if node.scalar(0) else "else_branch", len(node.outputs))([])


def _holds(node: Node, condition: Known) -> bool:
    fixed = isinstance(condition, Value) and condition.tensor.static and condition.batch is None
    if not isinstance(condition, Value) or not fixed or condition.tensor.size != 1:
        raise NetworkError("its condition must be a constant in every iteration, so that the trip count is fixed")
    return bool(node.fixed(condition.tensor).item())


def _check_steps(count: int) -> None:
    if count > MAX_STEPS:
        raise NetworkError(f"its trip count is past the limit of {MAX_STEPS:,}")


def _stacked(rows: Sequence[Known], axis: int) -> Value:
    values = [x for x in rows if isinstance(x, Value) and x.by_size is None and x.drift is None]
    if not values or len(values) < len(rows):
        raise NetworkError("an output that it collects must be a tensor with elements, in at least one iteration")
    return compose.stack(values, wrap_axis(axis, values[0].rank + 1))


@translates("Loop")
def loop(node: Node) -> list[Known]:
    """Without a condition among its inputs, a loop ignores the one that its body computes."""
    body, trips = node.subgraph("body", 1 + len(node.outputs)), node.scalar(0) if node.has(0) else np.inf
    condition: Known = node.maybe_empty(1) if node.has(1) else Value(constant(True))
    state = [node.argument(index) for index in range(2, len(node.inputs))]
    count = len(state)
    collected: list[list[Known]] = []
    while len(collected) < trips and (not node.has(1) or _holds(node, condition)):
        _check_steps(len(collected) + 1)
        condition, *results = body([Value(constant(np.int64(len(collected)))), condition, *state])
        state = results[:count]
        collected.append(results[count:])
    return [*state, *(_stacked([row[i] for row in collected], 0) for i in range(len(node.outputs) - count))]


@translates("Scan")
def scan(node: Node) -> Sequence[Known]:
    if node.opset >= 9:
        return _scan(node, [node.argument(index) for index in range(len(node.inputs))])
    # In opset 8 the first axis of each tensor counts sequences, and the body sees one sequence at a time.
    if node.has(0):
        raise NetworkError("sequence lengths are not supported; export the model with a later opset")
    inputs = [node.input(index) for index in range(1, len(node.inputs))]
    if len({(x.shape[:1], x.batch) for x in inputs}) > 1 or not inputs[0].rank:
        raise NetworkError("its inputs must hold the same number of sequences")
    if (batch := inputs[0].batch) is not None and batch.axis:
        raise mixing(inputs[0])
    _check_steps(inputs[0].shape[0])
    rows = [_scan(node, each) for each in zip(*(compose.unstack(Value(x.tensor), 0) for x in inputs), strict=True)]
    results = [_stacked(column, 0) for column in zip(*rows, strict=True)]
    if shared := [y for y in results if y.batch is not None]:
        raise mixing(shared[0])
    return [Value(y.tensor, batch) for y in results]


def _scan(node: Node, inputs: Sequence[Known]) -> list[Known]:
    count = len(inputs) - node.attribute("num_scan_inputs")
    if not 0 <= count < len(inputs) or count > len(node.outputs):
        raise NetworkError(f"it cannot scan {node.attribute('num_scan_inputs')} of its {len(inputs)} inputs")

    def courses(side: str, length: int) -> list[tuple[int, int]]:
        """For each scanned input or output, its axis, and its step along that."""
        axes, backward = (node.attribute(f"scan_{side}_{what}") or [0] * length for what in ("axes", "directions"))
        if side == "input":
            backward = node.attribute("directions") or backward
        if not len(axes) == len(backward) == length:
            raise NetworkError(f"it needs an axis and a direction for each of its {length} scanned {side}s")
        return [(axis, -1 if back else 1) for axis, back in zip(axes, backward, strict=True)]

    scanned = []
    for x, (axis, step) in zip(inputs[count:], courses("input", len(inputs) - count), strict=True):
        if not isinstance(x, Value):
            raise NetworkError("a scanned input must be a tensor with elements")
        _check_steps(x.shape[x.axis(axis)])
        scanned.append(compose.unstack(node.operand(x), x.axis(axis))[::step])
    if len(set(map(len, scanned))) > 1:
        raise NetworkError("its scanned inputs differ in length")
    body, state = node.subgraph("body", len(node.outputs)), inputs[:count]
    collected = []
    for slices in zip(*scanned, strict=True):
        results = body([*state, *slices])
        state = results[:count]
        collected.append(results[count:])
    outputs = enumerate(courses("output", len(node.outputs) - count))
    return [*state, *(_stacked([row[i] for row in collected[::step]], axis) for i, (axis, step) in outputs)]
