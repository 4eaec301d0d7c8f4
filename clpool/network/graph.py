"""The graph that every reader produces and the compiler consumes.

A graph describes ONE position. Shapes and axes never include the batch, so no graph can mix positions.
Tensors are immutable and compared by identity; a tensor is an input, a constant, or an operator's result.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from clpool.errors import NetworkError

Array = NDArray[Any]
Shape = tuple[int, ...]
DType = np.dtype[Any]

FLOAT: DType = np.dtype(np.float32)
DOUBLE: DType = np.dtype(np.float64)
BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)

MAX_ELEMENTS = 1 << 28
"""The most elements in one weight array, or in one tensor of one position."""
MAX_WEIGHTS = 1 << 30
"""The most elements in all of a network's weights."""
MAX_BLOCKS = 1000


@dataclass(frozen=True)
class TensorSpec:
    """The shape of one position, and the element type."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        """The number of elements in one position."""
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Operator(ABC):
    """A function of tensors. Subclasses are frozen dataclasses that hold its attributes.

    A new operator is one class with `infer`, `reference` and `expand`, listed in operators.py.
    """

    @abstractmethod
    def infer(self, *inputs: "Tensor") -> TensorSpec:
        """The result's shape and type. Raises NetworkError where the inputs do not fit."""

    @abstractmethod
    def reference(self, *inputs: Array) -> Array:
        """The result, from NumPy. Arrays lead with a batch axis, of length 1 where all positions share them."""

    def expand(self, *inputs: "Tensor") -> "Tensor | None":
        """The result in terms of primitives, which the compiler has kernels for. None for a primitive itself."""
        return None

    @property
    def widens(self) -> bool:
        """Whether its reference gives float64, whatever it is given."""
        return False

    def flops(self, result: "Tensor") -> int:
        """Twice the multiply-adds for one position. Only products count."""
        return 0

    def __call__(self, *inputs: "Tensor") -> "Tensor":
        spec = self.infer(*inputs)
        return Tensor(spec.shape, spec.dtype, self, inputs, static=all(x.static for x in inputs))


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(TensorSpec):
    op: Operator | None = None
    inputs: tuple["Tensor", ...] = ()
    value: Array | None = None
    """A constant's elements."""
    name: str = ""
    """A constant with a name is a weight: it can be replaced, and no kernel source depends on its value."""
    static: bool = False
    """The same for every position: a constant, or computed from constants alone."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        check_shape(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op or self.name or ('constant' if self.static else 'input')} {self}>"


def check_shape(shape: Shape) -> None:
    """Refuse a shape that is empty or past the size limit. Readers call this before they allocate."""
    if any(extent < 1 for extent in shape):
        raise NetworkError(f"a tensor of shape {list(shape)} has no elements")
    if math.prod(shape) > MAX_ELEMENTS:
        raise NetworkError(f"a tensor of shape {list(shape)} is past the limit of {MAX_ELEMENTS:,} elements")


def element_type(dtype: DTypeLike) -> DType:
    """The type that a graph holds such elements in: every float is float32."""
    given = np.dtype(dtype)
    if given.kind not in "fiub":
        raise NetworkError(f"elements of type {given} are not supported; use a float, integer or bool type")
    return FLOAT if given.kind == "f" else given.newbyteorder("=")


def placeholder(shape: Iterable[int], dtype: DTypeLike = FLOAT) -> Tensor:
    """An input of the graph."""
    return Tensor(tuple(map(int, shape)), element_type(dtype))


def constant(value: ArrayLike, name: str = "") -> Tensor:
    """A constant, which shares memory with `value` where it can. With a name it is a weight, and must be finite."""
    array = np.asarray(value)
    with np.errstate(over="ignore"):
        array = array.astype(element_type(array.dtype), copy=False)
    if name and not np.isfinite(array).all():
        raise NetworkError(f"weight {name!r} holds NaN or infinite values")
    return Tensor(array.shape, array.dtype, value=array, name=name, static=True)


def in_order(results: Iterable[Tensor]) -> list[Tensor]:
    """All that `results` depend on, each tensor after its inputs."""
    order: dict[Tensor, None] = {}
    stack = [(tensor, False) for tensor in reversed(list(results))]
    while stack:
        tensor, ready = stack.pop()
        if ready:
            order[tensor] = None
        elif tensor not in order:
            stack.append((tensor, True))
            stack.extend((x, False) for x in reversed(tensor.inputs))
    return list(order)


def evaluate(results: Iterable[Tensor], given: Mapping[Tensor, Array]) -> list[Array]:
    """Compute `results` with NumPy. Arrays, given and returned, lead with a batch axis."""
    results = list(results)
    order = in_order(results)
    last_use = {x: tensor for tensor in order for x in tensor.inputs if x not in results}
    arrays = dict(given)
    with np.errstate(all="ignore"):
        for tensor in order:
            if tensor.value is not None:
                arrays[tensor] = tensor.value[None]
            elif tensor.op is not None:
                operands = [arrays[x] for x in tensor.inputs]
                array = tensor.op.reference(*operands)
                double = tensor.op.widens or any(x.dtype == DOUBLE for x in operands)
                keep = double and (array.dtype, tensor.dtype) == (DOUBLE, FLOAT)
                arrays[tensor] = array if keep else array.astype(tensor.dtype, copy=False)
                for x in set(tensor.inputs):
                    if last_use.get(x) is tensor:
                        del arrays[x]
        return [arrays[tensor].astype(tensor.dtype, copy=False) for tensor in results]


def static_value(tensor: Tensor) -> Array:
    """The elements of a static tensor."""
    return np.asarray(evaluate([tensor], {})[0][0])


def weight_names(tensor: Tensor) -> list[str]:
    """The named constants that it depends on, which a swap may replace."""
    return [x.name for x in in_order([tensor]) if x.name]


class Graph:
    """Named inputs and outputs, and the tensors between them."""

    def __init__(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        # Set first, so that pickle meets each tensor after its inputs and never recurses deeply.
        self.tensors = in_order([*inputs.values(), *outputs.values()])
        self.inputs = dict(inputs)
        self.outputs = dict(outputs)
        if not inputs or not outputs:
            raise NetworkError("a network needs at least one input and one output")
        for tensor in self.tensors:
            if tensor.op is None and tensor.value is None and tensor not in inputs.values():
                raise NetworkError(f"the outputs depend on a {tensor} tensor that is not one of the inputs")

    @property
    def flops(self) -> int:
        """Floating-point operations in the products of one position, computed directly."""
        return sum(t.op.flops(t) for t in self.tensors if t.op is not None and not t.static)

    def readers(self) -> Mapping[Tensor, list[Tensor]]:
        """For each tensor, the tensors computed directly from it."""
        readers = defaultdict(list)
        for tensor in self.tensors:
            for x in dict.fromkeys(tensor.inputs):
                readers[x].append(tensor)
        return readers

    def rewrite(self, replace: Callable[[Tensor, Tensor], Tensor | None]) -> "Graph":
        """A new graph, built in order. `replace(new, old)` sees each tensor on its new inputs, and may swap it."""
        built: dict[Tensor, Tensor] = {}
        for old in self.tensors:
            inputs = tuple(built[x] for x in old.inputs)
            new = old.op(*inputs) if old.op is not None and inputs != old.inputs else old
            built[old] = replace(new, old) or new
        return Graph(
            {name: built[x] for name, x in self.inputs.items()}, {name: built[x] for name, x in self.outputs.items()}
        )
