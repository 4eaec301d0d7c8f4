"""Settles what one position is at a model's inputs, from what the model declares and what the caller chose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import ValueInfoProto

from clpool.errors import NetworkError
from clpool.formats.onnx.storage import graph_type
from clpool.formats.onnx.values import Batch, Empty, Extent, Value, check_rank
from clpool.network import layers
from clpool.network.graph import Shape, Tensor, check_shape, placeholder
from clpool.network.load_options import LoadOptions

Dims = list[int | str]
"""A declared shape. A free axis stands as its name, which may be empty."""


@dataclass(frozen=True)
class Input:
    position: Tensor
    axis: int | None
    """Where the batch lies in the model's tensor, if it has a batch axis."""
    size: int | None = 1
    """The extent of the batch's axis, where it is fixed."""

    def value(self, tracked: bool) -> Value:
        """Beside inputs with a symbolic batch, one with a batch of 1 has an entry for each position too."""
        if self.axis is None:
            return Value(self.position)
        shape = self.position.shape
        tensor = layers.reshape(self.position, *shape[: self.axis], 1, *shape[self.axis :])
        return Value(tensor, Batch(self.axis, size=None if self.size == 1 else self.size) if tracked else None)

    def whole(self) -> "Input":
        """The same input, with what was taken for a batch of a fixed size as an axis of the position."""
        if self.axis is None or self.size is None:
            return self
        shape = self.position.shape
        return Input(placeholder((*shape[: self.axis], self.size, *shape[self.axis :]), self.position.dtype), None)


def declared_dims(info: ValueInfoProto) -> Dims | None:
    declared = info.type.tensor_type
    if not declared.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else str(d.dim_param) for d in declared.shape.dim
    ]


def named_extents(infos: Sequence[ValueInfoProto], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """What `shapes` makes of the named free axes. Other inputs that use those names need no shape of their own."""
    extents: dict[str, int] = {}
    for info in infos:
        if info.name in shapes and (dims := declared_dims(info)):
            for axis in _fitting_batch_axes(dims, shapes[info.name])[:1]:
                pairs = zip(_without(dims, axis), shapes[info.name], strict=True)
                batch = None if axis is None else dims[axis]
                extents |= {dim: n for dim, n in pairs if isinstance(dim, str) and dim not in ("", "?", batch)}
    return extents


def read_input(info: ValueInfoProto, options: LoadOptions, extents: Mapping[str, int]) -> Input | Empty:
    dims, dtype = declared_dims(info), graph_type(info.type.tensor_type.elem_type)
    example = f"shapes={{{info.name!r}: (...)}}"
    if (shape := options.shapes.get(info.name)) is not None:
        dims = ["", *shape] if dims is None else dims
        if not (axes := _fitting_batch_axes(dims, shape)):
            raise NetworkError(f"its shape is {_show(dims)}, and a position of shape {list(shape)} does not fit that")
        axis = axes[0]
    elif dims is None:
        raise NetworkError(f"it needs a stated shape; give that of one position, as in {example}")
    else:
        dims = _fixed(dims, options.board, extents)
        if 0 in dims:
            return Empty(tuple(Extent(1, True) if isinstance(dim, str) else Extent(dim) for dim in dims), dtype)
        if len(free := _free(dims)) > 1:
            raise NetworkError(
                f"only the batch may vary in size, but the shape is {_show(dims)}; give the shape of one position,"
                f" as in {example}, or the size of a board as board="
            )
        axis = free[0] if free else 0 if dims else None
        shape = tuple(map(int, _without(dims, axis)))
    check_rank(len(dims))
    size = 1 if axis is None else dims[axis]
    if isinstance(size, int):
        check_shape((size, *shape))
    return Input(placeholder(shape, dtype), axis, size if isinstance(size, int) else None)


def _fixed(dims: Dims, board: tuple[int, int] | None, extents: Mapping[str, int]) -> Dims:
    """With the free axes that the options fix. The board is the last two, where the batch can lie before them."""
    dims = [extents.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
    if board and len(free := [axis for axis in _free(dims) if axis > 0]) >= 2:
        dims[free[-2]], dims[free[-1]] = board
    return dims


def _fitting_batch_axes(dims: Dims, shape: Shape) -> list[int | None]:
    """The axes that leave a position of this shape, the likeliest first. None stands for no batch axis."""
    free = sorted(_free(dims), key=lambda axis: "batch" not in str(dims[axis]).lower())
    fixed = [axis for axis, dim in enumerate(dims) if dim == 1 or (axis == 0 and isinstance(dim, int))]

    def fits(rest: Dims) -> bool:
        return len(rest) == len(shape) and all(isinstance(d, str) or d == n for d, n in zip(rest, shape, strict=True))

    return [axis for axis in (*free, *fixed, None) if fits(_without(dims, axis))]


def _free(dims: Dims) -> list[int]:
    return [axis for axis, dim in enumerate(dims) if isinstance(dim, str)]


def _without(dims: Dims, axis: int | None) -> Dims:
    return [dim for i, dim in enumerate(dims) if i != axis]


def _show(dims: Dims) -> str:
    return f"[{', '.join(str(dim) or '?' for dim in dims)}]"
