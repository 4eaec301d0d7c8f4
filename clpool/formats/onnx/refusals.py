"""Why a tensor cannot be computed, in words that lead back to the code that was exported.

A node that cannot be read does not end the reading. Its results become a Refusal, and so does all that is computed
from them, so that only the nodes behind the wanted outputs count against a model.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnx import NodeProto

STANDARD_DOMAINS = ("", "ai.onnx")

_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_MOST_NODES_NAMED = 8

# For an operator, the PyTorch code that usually exports to it, and what to do in its place.
_SAMPLING = (
    "torch.multinomial, torch.rand or a distribution's sample()",
    "return the distribution's parameters, and sample in the caller",
)
_SELECTION = (
    "x[mask], nonzero() or masked_select()",
    "use torch.where or masked_fill, whose shapes do not depend on the data",
)
_UNSUPPORTED = dict.fromkeys(_RANDOM, _SAMPLING) | {
    "Col2Im": ("F.fold", "use ConvTranspose2d or PixelShuffle"),
    "Compress": _SELECTION,
    "DFT": ("torch.fft", "multiply by the transform's matrix"),
    "Det": ("torch.det", "write out the products of a small matrix"),
    "GridSample": ("F.grid_sample", "use F.interpolate, or torch.gather with integer indices"),
    "MaxUnpool": ("F.max_unpool2d", "use F.interpolate or scatter"),
    "NonZero": _SELECTION,
    "Unique": ("torch.unique", "sum a one-hot encoding, whose shape does not depend on the data"),
}
_EVALUATION_MODE = "call model.eval() before exporting"
_FIXED_STEPS = "take a fixed number of steps, and keep finished states with torch.where"
_MISUSED = {
    "BatchNormalization": ("training mode", "BatchNorm in training mode", _EVALUATION_MODE),
    "Dropout": ("training mode", "dropout in training mode", _EVALUATION_MODE),
    "If": ("must be a constant", "torch.cond, or an if on a tensor", "compute both sides and use torch.where"),
    "Loop": ("must be a constant", "torch.while_loop, or a scripted loop", _FIXED_STEPS),
    "": (
        "mixes positions",
        "an operation with dim=0 or with no dim, such as x.mean() or x.max()",
        "give it a dim that leaves the batch alone. If the model has no batch axis, give its inputs' shapes in shapes=",
    ),
}
_OTHERWISE = (
    "Rewrite that part with the operators in docs/operators.md."
    " Or stop before it: in loading a file, outputs= may name any tensor."
)


@dataclass(frozen=True, eq=False)
class Refusal:
    upstream: tuple["Refusal", ...] = ()
    """The refusals among the node's inputs."""
    node: NodeProto | None = None
    unsupported: bool = False
    reason: str = ""
    """What is wrong with a node whose operator is supported, and where that node is."""
    sound_inputs: tuple[str, ...] = ()
    """The node's inputs that depend on the position and can be computed, where `outputs=` could name them."""


class Refused(Exception):
    """Carries the refusals in a subgraph out through the translator of the node that holds it."""

    def __init__(self, refusals: Iterable[Refusal]) -> None:
        self.refusal = Refusal(tuple(refusals))


def label(node: NodeProto) -> str:
    return repr(node.name or next(filter(None, node.output), ""))


def is_sampled(refusal: Refusal) -> bool:
    return any(cause.node is not None and _kind(cause.node) in _RANDOM for cause in _causes([refusal]))


def explain(refusals: Sequence[Refusal]) -> str:
    """Lists every unsupported operator. Failing those, it gives the first other cause."""
    causes = _causes(refusals)
    unsupported = defaultdict(list)
    for cause in causes:
        if cause.unsupported and cause.node is not None:
            unsupported[_kind(cause.node)].append(cause.node)
    if not unsupported:
        return _explain_reason(causes[0])
    listed = "; ".join(f"{kind} ({_names(nodes)})" for kind, nodes in unsupported.items())
    lines = [f"unsupported operators: {listed}"]
    for kind, nodes in unsupported.items():
        lines += _origin(nodes[0])
        if kind in _UNSUPPORTED:
            lines.append(_advice(kind, *_UNSUPPORTED[kind]))
    before = dict.fromkeys(name for step in _history(filter(is_sampled, refusals)) for name in step.sound_inputs)
    if names := list(before)[:_MOST_NODES_NAMED]:
        lines.append(f"To get what the model samples from, load it with outputs={names}.")
    return "\n".join([*lines, _OTHERWISE])


def _explain_reason(cause: Refusal) -> str:
    if cause.node is None:
        return cause.reason
    kind = _kind(cause.node)
    known = (_MISUSED[key] for key in (kind, "") if key in _MISUSED)
    advice = next((_advice(kind, *rest) for symptom, *rest in known if symptom in cause.reason), _OTHERWISE)
    return "\n".join([cause.reason, *_origin(cause.node), advice])


def _advice(kind: str, source: str, remedy: str) -> str:
    return f"From PyTorch, this {kind} is usually {source}. Instead, {remedy}."


def _history(refusals: Iterable[Refusal]) -> list[Refusal]:
    """The refusals and all before them, the earlier ones first."""
    seen: dict[Refusal, None] = {}
    stack = list(refusals)
    while stack:
        if (refusal := stack.pop()) not in seen:
            seen[refusal] = None
            stack.extend(refusal.upstream)
    return list(reversed(seen))


def _causes(refusals: Iterable[Refusal]) -> list[Refusal]:
    """Those in their history that are a node's own fault."""
    return [refusal for refusal in _history(refusals) if refusal.unsupported or refusal.reason]


def _kind(node: NodeProto) -> str:
    return str(node.op_type) if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _names(nodes: list[NodeProto]) -> str:
    labels = list(dict.fromkeys(map(label, nodes)))
    more = f" and {len(labels) - _MOST_NODES_NAMED} more" if len(labels) > _MOST_NODES_NAMED else ""
    return f"{'nodes' if len(labels) > 1 else 'node'} {', '.join(labels[:_MOST_NODES_NAMED])}{more}"


def _origin(node: NodeProto) -> list[str]:
    """The innermost line outside PyTorch itself in the traceback that its exporter stores with a node, if any."""
    trace = next((str(entry.value) for entry in node.metadata_props if entry.key == "pkg.torch.onnx.stack_trace"), "")
    frames = re.findall(r'File "([^"\n]{1,300})", line (\d{1,9}), in .*(?:\n {3,}(.{1,200}))?', trace)
    own = [frame for frame in frames if not re.search(r"-packages[/\\]torch[/\\]", frame[0])]
    return [
        f"Node {label(node)} was exported from {file}, line {line}{code and ': '}{code}"
        for file, line, code in (own or frames)[-1:]
    ]
