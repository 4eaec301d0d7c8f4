"""Normalisations."""

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.values import Value, keep_apart
from clpool.formats.weights import check_variance


def _vector(node: Node, index: int, length: int) -> Value:
    if (vector := node.weights(index)).extents != [(length, False)]:
        raise NetworkError(f"input {index} must have the shape [{length}], not {vector}")
    return vector


def _on_channels(x: Value, factor: Value, offset: Value) -> Value:
    factor, offset = (compose.unsqueeze(vector, *range(1, x.rank - 1)) for vector in (factor, offset))
    return apply("add", apply("mul", x, factor), offset)


def _channels(x: Value) -> int:
    keep_apart(x, x.axis(1))
    return x.shape[1]


@translates("BatchNormalization")
def batch_norm(node: Node) -> Result:
    """In training mode it takes the statistics of the batch, which mixes no positions only in a batch of 1."""
    x = node.real(0)
    scale, shift, mean, variance = (_vector(node, i, _channels(x) if x.rank > 1 else 1) for i in range(1, 5))
    if node.attribute("training_mode", any(node.outputs[1:])):
        if x.batch is not None or not x.rank:
            raise NetworkError("it mixes positions with each other: it is in training mode")
        return _on_channels(compose.normalize(x, [0, *range(2, x.rank)], node.attribute("epsilon"), True), scale, shift)
    if variance.tensor.value is not None:
        check_variance(variance.tensor, node.attribute("epsilon"))
    factor = apply("div", scale, apply("sqrt", apply("add", variance, node.attribute("epsilon"))))
    return _on_channels(x, factor, apply("sub", shift, apply("mul", mean, factor)))


@translates("InstanceNormalization")
def instance_norm(node: Node) -> Result:
    x = node.real(0)
    scale, shift = (_vector(node, i, _channels(x)) for i in (1, 2))
    return _on_channels(compose.normalize(x, range(x.axis(2), x.rank), node.attribute("epsilon"), True), scale, shift)


@translates("GroupNormalization")
def group_norm(node: Node) -> Result:
    x, groups = node.real(0), node.attribute("num_groups")
    if groups < 1 or _channels(x) % groups:
        raise NetworkError(f"cannot split the channels of {x} into {groups} groups")
    keep_apart(x, *range(1, x.rank))
    y = compose.normalize(compose.regroup(x, 1, x.rank, groups, -1), [2], node.attribute("epsilon"), True)
    if node.opset < 21:  # one scale and shift for each group
        return compose.regroup(_on_channels(y, *(_vector(node, i, groups) for i in (1, 2))), 1, 3, *x.shape[1:])
    return _on_channels(compose.regroup(y, 1, 3, *x.shape[1:]), *(_vector(node, i, x.shape[1]) for i in (1, 2)))


@translates("LayerNormalization", "RMSNormalization")
def layer_norm(node: Node) -> list[Result]:
    x, epsilon = node.real(0), node.attribute("epsilon")
    axes = range(x.axis(node.attribute("axis")), x.rank)
    y = apply("mul", compose.normalize(x, axes, epsilon, node.type == "LayerNormalization"), node.weights(1))
    if node.has(2):
        y = apply("add", y, node.weights(2))
    if len(node.outputs) == 1:
        return [y]
    mean = compose.reduce("mean", x, axes)
    centred = apply("sub", x, mean)
    variance = compose.reduce("mean", apply("mul", centred, centred), axes)
    return [y, mean, apply("div", 1, apply("sqrt", apply("add", variance, epsilon)))]


@translates("LpNormalization")
def unit_length(node: Node) -> Result:
    x = node.real(0)
    axes = [x.axis(node.attribute("axis"))]
    if node.choice("p", 1, 2) == 1:
        length = compose.reduce("sum", apply("abs", x), axes)
    else:
        length = apply("sqrt", compose.reduce("sum", apply("mul", x, x), axes))
    return apply("div", x, apply("where", apply("equal", length, 0), 1, length))
