"""The choices that a caller makes in loading a file. A network keeps them for the file that replaces it."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from clpool.errors import NetworkError
from clpool.network.graph import Shape

MAX_BOARD = 64

Board = int | tuple[int, int] | None
Outputs = str | Iterable[str] | None
Shapes = Mapping[str, Sequence[int]] | None


@dataclass(frozen=True)
class LoadOptions:
    board: tuple[int, int] | None = None
    outputs: tuple[str, ...] | None = None
    shapes: dict[str, Shape] = field(default_factory=dict)
    """Of one position, by input name."""


def load_options(board: Board = None, outputs: Outputs = None, shapes: Shapes = None) -> LoadOptions:
    """The arguments of `clpool.load`, checked."""
    return LoadOptions(_board(board), _outputs(outputs), _shapes(shapes))


def check_names(option: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise NetworkError(f"{option} names {unknown}, but the network has {list(known)}")


def _board(board: Board) -> tuple[int, int] | None:
    if board is None:
        return None
    try:
        height, width = map(operator.index, board if isinstance(board, Sequence) else (board, board))
    except (TypeError, ValueError):
        height = width = 0
    if not 2 <= min(height, width) <= max(height, width) <= MAX_BOARD:
        raise NetworkError(f"board must be a size or (height, width), from 2 to {MAX_BOARD}; got {board!r}")
    return height, width


def _outputs(outputs: Outputs) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise NetworkError(f"outputs must be a list of one or more names, got {outputs!r}")
    return tuple(dict.fromkeys(names))


def _shapes(shapes: Shapes) -> dict[str, Shape]:
    if shapes is None:
        return {}
    misfit = NetworkError(f'shapes must map input names to positive sizes, as in {{"x": (3, 9, 9)}}; got {shapes!r}')
    try:
        checked = {name: tuple(map(operator.index, shape)) for name, shape in shapes.items()}
    except (AttributeError, TypeError):
        raise misfit from None
    if any(extent < 1 for shape in checked.values() for extent in shape):
        raise misfit
    return checked
