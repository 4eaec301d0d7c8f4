"""Rewrites of an exported program, before it becomes ONNX."""

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten

_ASSERTIONS = (aten._assert_scalar.default, aten._assert_tensor_metadata.default, aten._assert_async.msg)


def rewrite(program: torch.export.ExportedProgram) -> None:
    graph = program.graph
    for node in list(graph.nodes):
        if node.target in _ASSERTIONS:
            graph.erase_node(node)
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        if node.target == aten.index_put_.default:
            _masked_update_as_where(graph, node)
    program.graph_module.recompile()


def _masked_update_as_where(graph: Graph, node: Node) -> None:
    """`x[mask] += 1` and `x[mask] = f(y[mask])` pass through tensors whose length depends on the data.

    Where f is elementwise, it can be applied to all of y, and `where` can pick from the result.
    """
    target, indices, values, *accumulate = node.args
    if any(accumulate) or len(indices) != 1 or (mask := indices[0]).meta["val"].dtype != torch.bool:
        return
    shape = target.meta["val"].shape
    selections: set[Node] = set()
    steps = {node}

    def is_elementwise(step: Node) -> bool:
        if not step.meta["val"].dim():
            return True
        steps.add(step)
        if step.target == aten.index.Tensor:
            source, masks = step.args
            selections.add(step)
            return len(masks) == 1 and _same(masks[0], mask) and bool(source.meta["val"].shape == shape)
        return torch.Tag.pointwise in getattr(step.target, "tags", ()) and all(
            map(is_elementwise, step.all_input_nodes)
        )

    if not is_elementwise(values) or any(not steps.issuperset(step.users) for step in steps - {node}):
        return
    for selection in selections:
        selection.target, selection.args = aten.clone.default, selection.args[:1]
        selection.meta.pop("unbacked_bindings", None)
    with graph.inserting_before(node):
        for _ in range(len(shape) - mask.meta["val"].dim()):
            mask = graph.call_function(aten.unsqueeze.default, (mask, -1))
        node.target, node.args = (
            aten.copy_.default,
            (target, graph.call_function(aten.where.self, (mask, values, target))),
        )


def _same(a: Node, b: Node) -> bool:
    """Whether they are one tensor, or one expression written twice, as in `x[x < 0] = 2 * x[x < 0]`."""
    return a is b or (a.op == "call_function" and (a.target, a.args, a.kwargs) == (b.target, b.args, b.kwargs))
