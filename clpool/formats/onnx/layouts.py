"""Records where the batch lies in a model's own tensors, for callers that hold whole ONNX tensors.

A layout is a shape such as "2,N,16" or "3xNx64,8": N is the number of positions, and the factors of an axis are in
row-major order. A tensor that simply leads with the batch has none.
"""

from collections.abc import Mapping

from clpool.formats.onnx.inputs import Input
from clpool.formats.onnx.values import Batch, Value
from clpool.network.graph import Shape


def layouts(inputs: Mapping[str, Input], outputs: Mapping[str, Value], tracked: bool) -> dict[str, str]:
    """As metadata. `tracked` is False for a model that was read for a batch of 1."""
    values = {name: x.value(tracked=True) for name, x in inputs.items()}
    if tracked:
        values |= outputs
    elif all(x.shape[:1] == (1,) for x in outputs.values()):
        values |= {name: Value(x.tensor, Batch(0)) for name, x in outputs.items()}
    else:  # nothing says where a second position would go
        values = {name: Value(x.tensor) for name, x in (values | dict(outputs)).items()}
    found = {name: _layout(x.shape, x.batch) for name, x in values.items()}
    return {f"layout.{name}": layout for name, layout in found.items() if layout.split(",")[0] != "N"}


def _layout(shape: Shape, batch: Batch | None) -> str:
    axes = list(map(str, shape))
    if batch is not None:
        factors = batch.outer, "N", shape[batch.axis] // batch.outer
        axes[batch.axis] = "x".join(str(factor) for factor in factors if factor != 1)
    return ",".join(axes)
