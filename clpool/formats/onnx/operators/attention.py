"""Attention and rotary positions."""

import math

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.operators.shapes import repeat
from clpool.formats.onnx.values import Extent, Value, counting, elements, keep_apart, line_up
from clpool.network import layers
from clpool.network.graph import BOOL, FLOAT, INT64, constant
from clpool.network.movement import Pad
from clpool.network.reductions import Attention, Rotary


def _split_heads(x: Value, heads: int) -> Value:
    """(batch, tokens, heads * depth) as (batch, tokens, heads, depth)."""
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise NetworkError(f"cannot split {x} into {heads} heads")
    return compose.regroup(x, 2, 3, heads, -1)


def _by_head(node: Node, index: int, heads: str) -> Value:
    """An input as (batch, heads, tokens, depth)."""
    x = node.real(index)
    keep_apart(x, *range(1, x.rank))
    return x if x.rank == 4 else compose.transpose(_split_heads(x, node.attribute(heads, 0)), 0, 2, 1, 3)


@translates("Attention")
def attention(node: Node) -> list[Result]:
    q, k, v = (_by_head(node, i, "kv_num_heads" if i else "q_num_heads") for i in range(3))
    fresh = k.shape[2]
    if node.has(4) or node.has(5):
        k, v = compose.concat([node.real(4), k], 2), compose.concat([node.real(5), v], 2)
    if q.shape[0] != k.shape[0] or q.shape[1] % k.shape[1] or k.shape[:3] != v.shape[:3]:
        raise NetworkError(f"queries {q}, keys {k} and values {v} do not fit each other")
    scale, cap = node.attribute("scale", q.shape[3] ** -0.5), node.attribute("softcap")
    bias = _bias(node, q.shape[2], k.shape[2], k.shape[2] - fresh)
    blind = None if bias is None else _blind_queries(node, bias)
    if bias is not None and blind is not None:
        bias = apply("where", blind, 0, bias)

    group = Extent(q.shape[1] // k.shape[1])
    products = apply("mul", compose.matmul(q, compose.transpose(repeat(k, 1, group, each=True), 0, 1, 3, 2)), scale)
    capped = apply("mul", apply("tanh", apply("div", products, cap)), cap) if cap > 0 else products
    scores = capped if bias is None else apply("add", capped, bias)
    if scores.shape != products.shape:
        raise NetworkError(f"a mask of {bias} does not fit attention scores of shape {products}")
    shares = compose.softmax(scores, 3)
    if cap > 0 or node.wants(3) or q.shape[0] > 1:
        y = compose.matmul(shares, repeat(v, 1, group, each=True))
    else:
        y = _in_one_step(scale, [q, k, v] if bias is None else [q, k, v, bias])
    if blind is not None:
        y, shares = apply("where", blind, 0, y), apply("where", blind, 0, shares)
        scores = apply("where", blind, -math.inf, scores)

    if node.input(0).rank == 3:
        y = compose.regroup(compose.transpose(y, 0, 2, 1, 3), 2, 4, -1)
    return [y, k, v, (products, capped, scores, shares)[node.choice("qk_matmul_output_mode", 0, 1, 2, 3)]]


def _in_one_step(scale: float, operands: list[Value]) -> Value:
    tensors, batch = line_up(operands, [list(range(4 - x.rank, 4)) for x in operands])
    y = Attention(scale)(*(layers.reshape(x, *x.shape[-3:]) for x in tensors))
    return Value(layers.reshape(y, 1, *y.shape), batch)


def _bias(node: Node, queries: int, keys: int, cached: int) -> Value | None:
    """What is added to the scores: the float mask, and -inf for each key that a query may not see."""
    bias, allowed = None, []
    if node.has(3):
        mask = node.input(3)
        last, fill = mask.axis(-1), 0 if mask.dtype == BOOL else -math.inf
        if mask.dtype != BOOL:
            mask = compose.cast(mask, FLOAT)
        if (short := keys - mask.shape[last]) > 0:
            mask = compose.along(mask, [last], lambda x, at: Pad((*[(0, 0)] * at[0], (0, short)), fill=fill)(x))
        bias, allowed = (None, [mask]) if mask.dtype == BOOL else (mask, [])
    key, query = counting(keys), apply("add", counting(queries, 1), cached)
    if node.has(6):
        length = compose.unsqueeze(compose.cast(node.input(6), INT64), 1, 2, 3)
        allowed.append(apply("less", key, length))
        query = apply("add", counting(queries, 1), apply("sub", length, queries))
    ahead = apply("sub", key, query)
    if node.attribute("is_causal"):
        allowed.append(apply("less_equal", ahead, 0))
    if (left := node.attribute("left_window_size", -1)) >= 0:
        allowed.append(apply("less_equal", -left, ahead))
    if (right := node.attribute("right_window_size", -1)) >= 0:
        allowed.append(apply("less_equal", ahead, right))
    for condition in allowed:
        bias = apply("where", condition, bias or Value(constant(0.0)), -math.inf)
    return bias


def _blind_queries(node: Node, bias: Value) -> Value | None:
    """The queries that see no key, whose results ONNX defines as zeros. None where there cannot be any."""
    blind = apply("equal", compose.reduce("max", bias, [bias.rank - 1]), -math.inf)
    if not blind.tensor.static or elements(blind.tensor).any():
        return blind
    node.fixed(blind.tensor)
    return None


@translates("RotaryEmbedding")
def rotary(node: Node) -> Result:
    given, tables = node.real(0), [node.weights(1), node.weights(2)]
    keep_apart(given, *range(1, given.rank))
    x = given if given.rank == 4 else _split_heads(given, node.attribute("num_heads", 0))
    if node.has(3):
        tables = [compose.gather(table, node.input(3), table.axis(0)) for table in tables]
    depth, turned = x.shape[3], node.attribute("rotary_embedding_dim") or x.shape[3]
    if any(table.rank != 3 or 2 * table.shape[2] != turned for table in tables):
        raise NetworkError(f"cosines {tables[0]} and sines {tables[1]} do not fit {turned} channels of {given}")
    cos, sin = (compose.unsqueeze(table, 1 if given.rank == 4 else 2) for table in tables)
    tensors, batch = line_up([compose.take(x, range(turned), 3), cos, sin], [[0, 1, 2, 3]] * 3)
    lean = (layers.reshape(t, *t.shape[1:]) if t.shape[0] == 1 else t for t in tensors)
    y = Value(layers.reshape(Rotary(bool(node.attribute("interleaved")))(*lean), *x.shape[:3], turned), batch)
    if turned < depth:
        y = compose.concat([y, compose.take(x, range(turned, depth), 3)], 3)
    return y if given.rank == 4 else compose.regroup(y, 2, 4, -1)
