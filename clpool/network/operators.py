"""Every operator, under the name by which a graph is sent to a server. A name never changes, though its class may."""

from clpool.network import conditions, movement, pointwise, reductions, selection, windows
from clpool.network.graph import Operator

OPERATORS: dict[str, type[Operator]] = {
    "Apply": pointwise.Apply,
    "Attention": reductions.Attention,
    "Broadcast": movement.Broadcast,
    "Cast": pointwise.Cast,
    "Concat": movement.Concat,
    "Conv": windows.Conv,
    "Double": conditions.Double,
    "Gather": movement.Gather,
    "LocalResponseNorm": windows.LocalResponseNorm,
    "MatMul": reductions.MatMul,
    "MaxPoolIndices": windows.MaxPoolIndices,
    "Normalize": reductions.Normalize,
    "Pad": movement.Pad,
    "Pool": windows.Pool,
    "Reduce": reductions.Reduce,
    "Require": conditions.Require,
    "Reshape": movement.Reshape,
    "Rotary": reductions.Rotary,
    "Scatter": selection.Scatter,
    "Slice": movement.Slice,
    "Softmax": reductions.Softmax,
    "Taps": windows.Taps,
    "TopIndices": selection.TopIndices,
    "Transpose": movement.Transpose,
}
NAMES = {kind: name for name, kind in OPERATORS.items()}
