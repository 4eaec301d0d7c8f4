"""Finds the nodes that some outputs need, in an order in which they can run. A file may hold them in any order."""

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import GraphProto, NodeProto

from clpool.errors import NetworkError
from clpool.formats.onnx.refusals import label


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    before: dict[int, list[int]] = {}
    stack = [producers[name] for name in outputs if name in producers]
    while stack:
        if (index := stack.pop()) not in before:
            before[index] = [producers[name] for name in _reads(nodes[index]) if name in producers]
            stack.extend(before[index])
    try:
        return [nodes[index] for index in TopologicalSorter(before).static_order()]
    except CycleError as error:
        raise NetworkError(f"node {label(nodes[error.args[1][0]])} depends on its own result") from None


def count_nodes(nodes: Sequence[NodeProto]) -> int:
    """With those in their subgraphs."""
    return len(nodes) + sum(count_nodes(graph.node) for node in nodes for graph in _subgraphs(node))


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from the graphs round them."""
    yield from node.input
    for graph in _subgraphs(node):
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in _reads(inner)), *(x.name for x in graph.output)]
        yield from (name for name in used if name not in own)
