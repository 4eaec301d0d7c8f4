"""Matrix products."""

import math
import re
from string import ascii_letters

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.values import Value, keep_apart

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"

Labelled = tuple[Value, list[str]]


@translates("MatMul")
def matmul(node: Node) -> Result:
    return compose.matmul(node.weights(0), node.weights(1))


@translates("Gemm")
def gemm(node: Node) -> Result:
    a, b = node.weights(0), node.weights(1)
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        raise NetworkError(f"expected two matrices, got {a} and {b}")
    if node.attribute("transA") and a.rank > 1:
        a = compose.transpose(a, *range(a.rank - 2), a.rank - 1, a.rank - 2)
    if node.attribute("transB"):
        b = compose.transpose(b, 1, 0)
    y = scaled(compose.matmul(a, b), node.attribute("alpha"))
    if not node.has(2) or not node.attribute("beta"):
        return y
    return apply("add", y, scaled(node.real(2), node.attribute("beta")))


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else apply("mul", x, factor)


@translates("Einsum")
def einsum(node: Node) -> Result:
    """Multiplies the operands from left to right, each pair as one batched matrix product."""
    equation = node.attribute("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(node.inputs) or not all(re.fullmatch(_TERM, term) for term in (*terms, right)):
        raise NetworkError(f"{equation!r} is not an equation for {len(node.inputs)} operand(s)")
    operands = [_labelled(node.input(i), term) for i, term in enumerate(terms)]
    unnamed = max(sum(label not in ascii_letters for label in labels) for _, labels in operands)
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in ascii_letters if left.count(letter) == 1))
    wanted = _labels(right, unnamed)
    if len(set(wanted)) < len(wanted) or set(wanted) - {label for _, labels in operands for label in labels}:
        raise NetworkError(f"the result of {equation!r} does not follow from its operands")
    result, *rest = operands
    while rest:
        other = rest.pop(0)
        result = _contract(result, other, {*wanted, *(label for _, labels in rest for label in labels)})
    return _arranged(_summed(result, set(wanted)), wanted)


def _labels(term: str, unnamed: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(str(n) for n in range(unnamed, 0, -1) if ellipsis), *after]


def _labelled(x: Value, term: str) -> Labelled:
    labels = _labels(term, x.rank - len(term.replace("...", "")))
    if len(labels) != x.rank:
        raise NetworkError(f"{term!r} does not label the axes of {x}")
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first = labels.index(repeated)
        pair = (first, labels.index(repeated, first + 1))
        keep_apart(x, *pair)
        if (extent := x.shape[first]) != x.shape[pair[1]]:
            raise NetworkError(f"the axes {list(pair)} of {x} have no diagonal")
        others = [axis for axis in range(x.rank) if axis not in pair]
        flat = compose.regroup(compose.transpose(x, *others, *pair), len(others), x.rank, -1)
        x = compose.take(flat, range(0, extent * extent, extent + 1), len(others))
        labels = [*(labels[axis] for axis in others), repeated]
    return x, labels


def _summed(operand: Labelled, needed: set[str]) -> Labelled:
    x, labels = operand
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return compose.squeeze(compose.reduce("sum", x, axes), *axes), [label for label in labels if label in needed]


def _arranged(operand: Labelled, order: list[str]) -> Value:
    """With its axes in this order, and unit axes for the labels that it lacks."""
    x, labels = operand
    x = compose.transpose(x, *(labels.index(label) for label in order if label in labels))
    return compose.unsqueeze(x, *(axis for axis, label in enumerate(order) if label not in labels))


def _contract(first: Labelled, second: Labelled, needed: set[str]) -> Labelled:
    first, second = _summed(first, needed | {*second[1]}), _summed(second, needed | {*first[1]})
    inner = [label for label in first[1] if label not in needed]
    kept = [label for label in dict.fromkeys(first[1] + second[1]) if label in needed]
    if not inner:
        return apply("mul", _arranged(first, kept), _arranged(second, kept)), kept
    batches = {labels[x.batch.axis] for x, labels in (first, second) if x.batch is not None}
    stack = [label for label in kept if label in batches or (label in first[1] and label in second[1])]
    rows, columns = ([label for label in labels if label not in stack + inner] for _, labels in (first, second))
    a, b, start = _arranged(first, stack + rows + inner), _arranged(second, stack + inner + columns), len(stack)
    row_shape, column_shape = a.shape[start : start + len(rows)], b.shape[start + len(inner) :]
    if a.shape[start + len(rows) :] != b.shape[start : start + len(inner)]:
        raise NetworkError(f"the summed axes of {first[0]} and {second[0]} differ in length")
    a = compose.regroup(compose.regroup(a, start + len(rows), a.rank, -1), start, start + len(rows), -1)
    b = compose.regroup(compose.regroup(b, start + len(inner), b.rank, -1), start, start + len(inner), -1)
    if math.prod(b.shape[:start]) == 1 and b.batch is None:  # plain weights
        b = compose.squeeze(b, *range(start))
    return compose.regroup(compose.matmul(a, b), start, start + 2, *row_shape, *column_shape), stack + rows + columns
