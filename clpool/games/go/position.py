"""A Go position, with moves and colours as GTP writes them."""

import math
import numbers
from collections.abc import Iterable
from typing import Literal

import numpy as np

from clpool.errors import RequestError
from clpool.games.evaluation import policy_of
from clpool.games.go.grid import COLUMNS, PASS, each, grid_of
from clpool.games.go.rules import Rules, rules_named, usual_komi
from clpool.games.go.state import BLACK, WHITE, Board, State
from clpool.network.graph import Array

Colour = Literal["black", "white"]
_COLOURS: tuple[Colour, Colour] = ("black", "white")


class Position:
    """A board with its rules, komi and history. It never changes: `play` and `set_up` return a new one.

    A new position is an empty board with Black to move. `size` is a number or (height, width), `rules` a name such
    as "japanese" or a Rules, and `komi` by default the usual one for the rules.

    That komi is 6.5 under territory scoring, 7 under New Zealand rules or with a button, and otherwise 7.5.
    `print(position)` draws the board.
    """

    __slots__ = ("_state",)

    def __init__(
        self, size: int | tuple[int, int] = 19, *, rules: str | Rules = "tromp-taylor", komi: float | None = None
    ) -> None:
        sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2 or not all(side in range(2, len(COLUMNS) + 1) for side in sides):
            raise RequestError(f"expected a board size or (height, width) from 2 to {len(COLUMNS)}, got {size!r}")
        rules = rules if isinstance(rules, Rules) else rules_named(str(rules))
        komi = usual_komi(rules) if komi is None else komi
        if not isinstance(komi, numbers.Real) or not math.isfinite(komi):
            raise RequestError(f"expected the komi to be a finite number, got {komi!r}")
        self._state: State = State(rules, float(komi), (Board(grid_of(*map(int, sides)), (0, 0)),))

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width."""
        grid = self._state.board.grid
        return grid.height, grid.width

    @property
    def rules(self) -> Rules:
        """The rules of the game."""
        return self._state.rules

    @property
    def komi(self) -> float:
        """The points that are added to White's score."""
        return self._state.komi

    @property
    def turn(self) -> Colour:
        """The side to move: "black" or "white"."""
        return _COLOURS[self._state.turn]

    @property
    def stones(self) -> dict[str, Colour]:
        """The colour of the stone on each occupied point."""
        board = self._state.board
        return {board.grid.names[x]: _COLOURS[colour] for colour in (BLACK, WHITE) for x in each(board.stones[colour])}

    @property
    def legal_moves(self) -> list[str]:
        """The legal moves, row by row from the top left, and then "pass"."""
        legal = self._state.legal
        return [*(name for point, name in self._state.board.grid.names.items() if point & legal), "pass"]

    @property
    def is_over(self) -> bool:
        """Whether passes or a long cycle have ended the game. Play can still be resumed."""
        return self._state.over

    def play(self, move: str) -> "Position":
        """The position after a move such as "Q16" or "pass". An illegal one raises RequestError, which says why."""
        state = self._state
        point = PASS if str(move).lower() == "pass" else self._point(move)
        if point != PASS and not point & state.legal:
            if point & sum(state.board.stones):
                cause = "the point is occupied"
            else:
                cause = "the ko rule forbids it" if point & state.ko_bans else "it is suicide"
            raise RequestError(f"{self.turn.capitalize()} cannot play {move}: {cause}")
        return _wrap(state.after(point))

    def set_up(
        self,
        *,
        black: Iterable[str] = (),
        white: Iterable[str] = (),
        empty: Iterable[str] = (),
        turn: Colour | None = None,
    ) -> "Position":
        """The position with stones added or removed, or with the other side to move, and without its history.

        Two or more black stones that are placed before any white one count as a handicap.
        """
        state, grid = self._state, self._state.board.grid
        if turn not in (None, *_COLOURS):
            raise RequestError(f"expected the turn to be 'black' or 'white', got {turn!r}")
        new_black, new_white, cleared = (sum({self._point(name) for name in names}) for names in (black, white, empty))
        if both := new_black & new_white:
            raise RequestError(f"{grid.names[next(each(both))]} is set up as both black and white")
        kept_black, kept_white = (stones & ~(new_black | new_white | cleared) for stones in state.board.stones)
        stones = kept_black | new_black, kept_white | new_white
        breathing = grid.around(grid.points & ~sum(stones))
        if dead := sum(side & ~grid.flood(side & breathing, side) for side in stones):
            raise RequestError(f"the stone set up on {grid.names[next(each(dead))]} has no liberty")
        return _wrap(state.set_up(stones, _COLOURS.index(turn or self.turn)))

    def _point(self, name: str) -> int:
        if point := self._state.board.grid.named.get(str(name).upper()):
            return point
        height, width = self.size
        raise RequestError(f"{name!r} is not a point of the board, which runs from A1 to {COLUMNS[width - 1]}{height}")

    def __repr__(self) -> str:
        height, width = self.size
        return f"<go.Position {width}x{height}, {len(self.stones)} stones, {self.turn} to move>"

    def __str__(self) -> str:
        """A diagram, with X for Black and O for White."""
        (height, width), marks = self.size, {name: "XO"[colour == "white"] for name, colour in self.stones.items()}
        rows = [(row, [marks.get(f"{column}{row}", ".") for column in COLUMNS[:width]]) for row in range(height, 0, -1)]
        return "\n".join(f"{label:>2} {' '.join(cells)}" for label, cells in [("", COLUMNS[:width]), *rows])


def legal_policy(position: Position, points: Array, passing: float) -> dict[str, float]:
    """The legal moves' probabilities, from the logits of the board's points, top row first, and that of passing."""
    (legal,) = position._state.board.grid.planes([position._state.legal])
    return policy_of(position.legal_moves, np.append(points[legal != 0], passing))


def _wrap(state: State) -> Position:
    position = Position.__new__(Position)
    position._state = state
    return position
