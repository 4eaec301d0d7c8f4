"""`clpool inspect`."""

from collections import Counter

from clpool.cli.options import Board, Json, Net, Outputs, Shapes, load_arguments
from clpool.cli.output import fields, show, show_json, table
from clpool.formats import load
from clpool.network.pointwise import Apply

_LONGEST_VALUE = 120


def inspect(
    net: Net, board: Board = None, outputs: Outputs = None, shapes: Shapes = None, as_json: Json = False
) -> None:
    """Show a network's inputs, outputs, size and operators.

    This does not run the network, so it needs no device. Only the JSON has the whole of a long metadata value.

    The JSON has the description of the `network`, the `shape` and `dtype` of one position for each of its `inputs` and
    `outputs`, the number of `weights`, the `flops` for one position, the `symmetries` that a request may ask for, the
    file's `metadata`, and the number of `operators` of each kind.
    """
    network = load(net, **load_arguments(board, outputs, shapes))
    weights, flops = sum(array.size for array in network.weights.values()), network._graph.flops
    operators = Counter(
        tensor.op.function if isinstance(tensor.op, Apply) else type(tensor.op).__name__.lower()
        for tensor in network._graph.tensors
        if tensor.op is not None and not tensor.static
    ).most_common()
    symmetries = list(network._symmetries.transforms) if network._symmetries else []
    sides = {"input": network.inputs, "output": network.outputs}
    if as_json:
        tensors = {
            f"{side}s": {name: {"shape": spec.shape, "dtype": spec.dtype.name} for name, spec in specs.items()}
            for side, specs in sides.items()
        }
        facts: dict[str, object] = {"weights": weights, "flops": flops, "symmetries": symmetries}
        facts["metadata"] = dict(network.metadata)
        show_json({"network": network.description, **tensors, **facts, "operators": dict(operators)})
        return
    summary = [
        ("network", network.description),
        ("weights", f"{weights:,}"),
        ("work", f"{flops / 1e6:,.1f} MFLOP a position" if flops >= 1e6 else f"{flops:,} FLOP a position"),
        ("symmetries", len(symmetries) or "none"),
        ("operators", ", ".join(f"{count} {name}" for name, count in operators)),
        *((f"metadata {key}", _shortened(str(value))) for key, value in network.metadata.items()),
    ]
    rows = [(side, name, spec.dtype, list(spec.shape)) for side, specs in sides.items() for name, spec in specs.items()]
    show(fields(summary), "", table(["", "name", "type", "shape of one position"], rows))


def _shortened(value: str) -> str:
    """A saved module's record, for one, is thousands of characters that mean nothing to a reader."""
    return value if len(value) <= _LONGEST_VALUE else f"{value[: _LONGEST_VALUE // 2]}... ({len(value):,} characters)"
