"""A translator for each ONNX operator. Importing a module here adds its translators to OPERATORS."""

from clpool.formats.onnx.node import OPERATORS
from clpool.formats.onnx.operators import (  # noqa: F401
    attention,
    constants,
    control,
    elementwise,
    indexing,
    norms,
    products,
    quantised,
    recurrent,
    reductions,
    resize,
    scatter,
    sequences,
    shapes,
    windows,
)

__all__ = ["OPERATORS"]
