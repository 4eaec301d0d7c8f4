"""Sequences of tensors, whose lengths and indices are known at load.

PyTorch writes `split`, `chunk`, `hstack` and lists that grow in a loop with them, unless it optimises the export.
"""

from itertools import accumulate, pairwise

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.node import Known, Node, Result, translates
from clpool.formats.onnx.operators.indexing import join
from clpool.formats.onnx.values import MAX_PARTS, Parts, Value, keep_apart, wrap_axis
from clpool.network.graph import constant


@translates("SplitToSequence")
def split(node: Node) -> Parts:
    """One number is the length of every part but the last, and a list has the length of each."""
    x = node.input(0)
    axis = x.axis(node.attribute("axis"))
    keep_apart(x, axis)
    extent, sizes = x.shape[axis], node.integers(1) if node.has(1) else [1]
    if not (node.has(1) and node.maybe_empty(1).shape) and sizes[0] > 0:
        if extent > MAX_PARTS * sizes[0]:
            raise NetworkError(f"splitting {x} is past the limit of {MAX_PARTS:,} parts")
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    if sum(sizes) != extent or min(sizes) < 1:
        raise NetworkError(f"cannot split axis {axis} of {x} into parts of {sizes}")
    parts = [compose.take(x, range(start, stop), axis) for start, stop in pairwise(accumulate(sizes, initial=0))]
    keep = node.has(1) or node.attribute("keepdims")
    return Parts(tuple(part if keep else compose.squeeze(part, axis) for part in parts))


@translates("SequenceConstruct", "SequenceEmpty")
def construct(node: Node) -> Parts:
    return Parts(tuple(node.maybe_empty(index) for index in range(len(node.inputs))))


def _place(node: Node, index: int, count: int, last: int) -> int:
    """A position in a sequence of `count` parts, up to `last`, which is also the default."""
    place = node.scalar(index) if node.has(index) else last
    if not isinstance(place, int) or not -count <= place <= last:
        raise NetworkError(f"input 0 is not a sequence with an element {place}")
    return place + count if place < 0 else place


@translates("SequenceAt")
def part(node: Node) -> Result:
    parts = node.parts(0)
    return parts[_place(node, 1, len(parts), len(parts) - 1)]


@translates("SequenceInsert")
def insert(node: Node) -> Parts:
    parts = node.parts(0)
    place = _place(node, 2, len(parts), len(parts))
    return Parts((*parts[:place], node.maybe_empty(1), *parts[place:]))


@translates("SequenceLength")
def length(node: Node) -> Result:
    return Value(constant(np.int64(len(node.parts(0)))))


@translates("ConcatFromSequence")
def concat(node: Node) -> Result:
    parts = [node.operand(x) for x in node.parts(0) if isinstance(x, Value)]
    if not parts:
        raise NetworkError("the sequence has no elements")
    axis = wrap_axis(node.attribute("axis"), parts[0].rank + node.choice("new_axis", 0, 1))
    return join([compose.unsqueeze(x, axis) for x in parts] if node.attribute("new_axis") else parts, axis)


@translates("SequenceMap")
def apply_to_each(node: Node) -> list[Known]:
    count, body = len(node.parts(0)), node.subgraph("body", len(node.outputs))
    inputs = [x.items if isinstance(x, Parts) else [node.maybe_empty(i)] * count for i, x in enumerate(node.inputs)]
    if any(len(items) != count for items in inputs):
        raise NetworkError("its sequences differ in length")
    rows = [body(arguments) for arguments in zip(*inputs, strict=True)]
    return [Parts.of(row[index] for row in rows) for index in range(len(node.outputs))]
