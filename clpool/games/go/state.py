"""A game of Go at one moment, with as much of its past as the rules and the networks need."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from clpool.games.go.grid import PASS, Grid, each
from clpool.games.go.ladders import find_ladders
from clpool.games.go.rules import Rules

BLACK, WHITE = 0, 1
RECENT_BOARDS, RECENT_MOVES = 8, 5

Stones = tuple[int, int]
"""Black's and White's."""


@dataclass(frozen=True)
class Board:
    grid: Grid
    stones: Stones
    ko: int = 0

    @cached_property
    def ladders(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """`find_ladders` for Black's stones and for White's. The next two positions' planes need them again."""
        black, white = self.stones
        return find_ladders(self.grid, black, white, self.ko), find_ladders(self.grid, white, black, self.ko)

    def after(self, colour: int, point: int) -> "Board":
        own, other, ko = self.grid.place(self.stones[colour], self.stones[1 - colour], point)
        return Board(self.grid, (own, other) if colour == BLACK else (other, own), ko)


class Situation(NamedTuple):
    """What counts as the same position again."""

    stones: Stones
    turn: int
    blocked: int


@dataclass(frozen=True)
class State:
    rules: Rules
    komi: float
    boards: tuple[Board, ...]
    """The newest first, as are `moves`."""
    turn: int = BLACK
    moves: tuple[int, ...] = ()
    bonus: float = 0.0
    """White's points from the button, and under territory scoring one for each stone more that Black has played."""
    handicap: int = 0
    white_has_played: bool = False
    button_taken: bool = False
    passes: int = 0
    """In a row."""
    over: bool = False
    seen: tuple[Situation, ...] = ()
    """The earlier positions that count for repetition."""
    passed_in: tuple[Situation, ...] = ()
    # The rest is for the encore, in which a ko may be retaken only after a move spent on lifting its block.
    phase: int = 0
    blocked: int = 0
    ko_captures: tuple[tuple[Stones, int, int], ...] = ()
    """The position, the player and the point of each. None may be made twice."""
    second_encore_stones: Stones = (0, 0)

    @property
    def board(self) -> Board:
        return self.boards[0]

    @property
    def situation(self) -> Situation:
        return Situation(self.board.stones, self.turn, self.blocked)

    @property
    def has_button(self) -> bool:
        return self.rules.button and not self.button_taken

    @property
    def own_komi(self) -> float:
        """All the points that the mover has apart from the board. They are negative if the opponent has them."""
        stones = self.handicap if self.handicap > 1 else 0
        compensation = {"0": 0, "N-1": max(stones - 1, 0), "N": stones}[self.rules.handicap_bonus]
        return (self.komi + self.bonus + compensation) * (1 if self.turn == WHITE else -1)

    @property
    def pass_repeats(self) -> bool:
        """Whether the mover has passed in this position before. Without superko, passing again ends the phase."""
        return self._allows_cycles and self.situation in self.passed_in

    @property
    def pass_ends_phase(self) -> bool:
        return self.passes > 0 or self.pass_repeats

    @property
    def _allows_cycles(self) -> bool:
        return self.rules.ko == "simple" or self.phase > 0

    @cached_property
    def suicides(self) -> int:
        """The points where the mover's stone would have no liberty."""
        grid, stones = self.board.grid, self.board.stones
        empty = grid.points & ~sum(stones)
        own, other = stones[self.turn], stones[1 - self.turn]
        return sum(point for point in each(empty & ~grid.around(empty)) if not grid.place(own, other, point)[0] & point)

    @cached_property
    def ko_bans(self) -> int:
        """The points that the ko rule forbids."""
        board = self.board
        if self.phase:
            return sum({point for *before, point in self.ko_captures if before == [board.stones, self.turn]})
        if self.rules.ko == "simple":
            return board.ko
        earlier = {x.stones for x in self.seen if self.rules.ko == "positional" or x.turn != self.turn}
        # A move can lead back to a position only if that has exactly one more of the mover's stones, or by suicide.
        absent = ~board.stones[self.turn]
        candidates = sum({added for x in earlier if (added := x[self.turn] & absent).bit_count() == 1})
        candidates = (candidates | self.suicides) & self._playable
        return board.ko | sum(point for point in each(candidates) if board.after(self.turn, point).stones in earlier)

    @property
    def _playable(self) -> int:
        grid, stones = self.board.grid, self.board.stones
        forbidden = self.suicides & ~grid.around(stones[self.turn]) if self.rules.suicide else self.suicides
        return grid.points & ~sum(stones) & ~forbidden

    @cached_property
    def _unblocking(self) -> dict[int, int]:
        """The moves that lift the block on a ko, and the stone that each frees: that stone's point, and its liberty."""
        board, moves = self.board, {}
        other = board.stones[1 - self.turn]
        for stone in each(self.blocked & other):
            liberty = board.grid.around(stone) & ~sum(board.stones)
            if liberty.bit_count() == 1 and not board.grid.around(stone) & other:
                moves[stone] = stone
                if board.after(self.turn, liberty).ko:
                    moves[liberty] = stone
        return moves

    @cached_property
    def legal(self) -> int:
        return self._playable & ~self.ko_bans | sum(self._unblocking)

    def set_up(self, stones: Stones, turn: int) -> "State":
        """Other stones or another player to move. The history is forgotten, and the score is kept."""
        black, white = (new.bit_count() - old.bit_count() for new, old in zip(stones, self.board.stones, strict=True))
        bonus = self.bonus + (black - white if self.rules.scoring == "territory" else 0)
        state = State(self.rules, self.komi, (Board(self.board.grid, stones),), turn, bonus=bonus)
        return replace(state, button_taken=self.button_taken, **self._handicap_with(stones))  # type: ignore[arg-type]

    def _handicap_with(self, stones: Stones) -> dict[str, int]:
        """Black's stones count as a handicap until White has one."""
        if self.white_has_played or stones[WHITE]:
            return {"handicap": self.handicap, "white_has_played": True}
        return {"handicap": stones[BLACK].bit_count()}

    def after(self, move: int) -> "State":
        """The state after a legal move."""
        is_stone = move != PASS and move not in self._unblocking
        board = self.board.after(self.turn, move) if is_stone else Board(self.board.grid, self.board.stones)
        for_white = 1 if self.turn == WHITE else -1
        scores = is_stone and self.rules.scoring == "territory" and self.phase < 2
        state = replace(
            self,
            boards=(board, *self.boards[: RECENT_BOARDS - 1]),
            turn=1 - self.turn,
            moves=(move, *self.moves[: RECENT_MOVES - 1]),
            bonus=self.bonus - for_white if scores else self.bonus,
            passes=0,
            over=False,
            seen=(*self.seen, self.situation),
            **self._handicap_with(board.stones),  # type: ignore[arg-type]
        )
        if move != PASS:
            state = self._with_encore_kos(state, move) if self.phase else state
            return state._ended() if self._allows_cycles and state.seen.count(state.situation) >= 2 else state
        if self.has_button:
            return replace(state, button_taken=True, bonus=self.bonus + for_white / 2, seen=())
        seen = () if self._allows_cycles else state.seen
        state = replace(state, passes=self.passes + 1, seen=seen, passed_in=(*self.passed_in, self.situation))
        if not self.pass_ends_phase:
            return state
        has_next_phase = self.rules.encore and self.rules.scoring == "territory" and self.phase < 2
        return state._next_phase() if has_next_phase else state._ended()

    def _with_encore_kos(self, state: "State", move: int) -> "State":
        """`state` follows from this one by `move`."""
        board, captures = state.board, self.ko_captures
        blocked = self.blocked & sum(board.stones) & ~self._unblocking.get(move, 0)
        if board.ko:
            blocked, captures = blocked | move, (*captures, (self.board.stones, self.turn, move))
        return replace(state, boards=(replace(board, ko=0), *state.boards[1:]), blocked=blocked, ko_captures=captures)

    def _ended(self) -> "State":
        """Play may go on, as it does in game records, but the networks then see only the last move before the end."""
        return replace(self, over=True, moves=self.moves[:1])

    def _next_phase(self) -> "State":
        stones = self.board.stones if self.phase == 1 else (0, 0)
        fresh = replace(self, moves=(), passes=0, seen=(), passed_in=(), blocked=0, ko_captures=())
        return replace(fresh, phase=self.phase + 1, second_encore_stones=stones)
