"""Which chains can be captured in a ladder, as KataGo's input planes define it.

The attacker must give atari at every move. The defender may extend, or capture a neighbouring chain that is in atari.
It escapes by reaching three liberties, or when the attacker takes a ko.
"""

from clpool.games.go.grid import Grid, each

# A search is cut off where KataGo's is. One that is too wide counts as an escape, and one too deep as a capture.
_MAX_MOVES = 25_000
_MAX_DEPTH = 541  # that of a 19x19 board, which also keeps within Python's recursion limit


def find_ladders(grid: Grid, defender: int, attacker: int, ko: int) -> tuple[int, int]:
    """The defender's stones that a ladder captures, and the attacker's moves that start one against two liberties.

    A chain in atari is captured if it cannot escape even by moving first. The attacker moves first against the others.
    """
    empty = grid.points & ~(defender | attacker)
    captured = starts = 0
    for chain in grid.components(defender):
        liberties = grid.around(chain) & empty
        if liberties.bit_count() == 1 and _Search(grid).defence_fails(chain, defender, attacker, 0):
            captured |= chain
        elif liberties.bit_count() == 2:
            for move in each(liberties & ~ko):
                attacker_after, defender_after, _ = grid.place(attacker, defender, move)
                if attacker_after & move and _Search(grid).defence_fails(chain, defender_after, attacker_after, 0):
                    captured |= chain
                    starts |= move
    return captured, starts


class _Search:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._moves_left = _MAX_MOVES
        self._max_depth = min(grid.height * grid.width * 3 // 2, _MAX_DEPTH)

    def defence_fails(self, chain: int, defender: int, attacker: int, depth: int) -> bool:
        """Whether `chain` is captured, with the defender to move."""
        grid = self._grid
        if depth >= self._max_depth:
            return True
        empty = grid.points & ~(defender | attacker)
        liberty = grid.around(chain) & empty
        if liberty.bit_count() > 1 or (grid.around(liberty) & empty).bit_count() >= 3 or self._moves_left <= 0:
            return False
        for move in (*each(self._captures(chain, attacker, empty) & ~liberty), liberty):
            defender_after, attacker_after, ko = grid.place(defender, attacker, move)
            if defender_after & move:
                self._moves_left -= 1
                if not self._attack_works(
                    grid.flood(chain, defender_after), defender_after, attacker_after, ko, depth + 1
                ):
                    return False
        return True

    def _attack_works(self, chain: int, defender: int, attacker: int, ko: int, depth: int) -> bool:
        """Whether `chain` is captured, with the attacker to move."""
        grid = self._grid
        empty = grid.points & ~(defender | attacker)
        liberties = grid.around(chain) & empty
        if liberties.bit_count() != 2:
            return liberties.bit_count() < 2
        if not grid.around(liberties) & empty and self._dead_in_double_ko(chain, defender, attacker, empty):
            return True
        # Blocking the side with more room is the likelier to work.
        for move in sorted(each(liberties & ~ko), key=lambda point: -(grid.around(point) & empty).bit_count()):
            attacker_after, defender_after, new_ko = grid.place(attacker, defender, move)
            if attacker_after & move and not new_ko:
                self._moves_left -= 1
                if self.defence_fails(chain, defender_after, attacker_after, depth + 1):
                    return True
        return False

    def _captures(self, chain: int, attacker: int, empty: int) -> int:
        """The moves that capture a neighbour of `chain`."""
        grid, moves = self._grid, 0
        for neighbour in grid.components(attacker, grid.around(chain)):
            if (liberties := grid.around(neighbour) & empty).bit_count() == 1:
                moves |= liberties
        return moves

    def _dead_in_double_ko(self, chain: int, defender: int, attacker: int, empty: int) -> bool:
        """Both liberties are kos for the attacker to take, and the defender gains nothing by filling or capturing."""
        grid = self._grid
        for liberty in each(grid.around(chain) & empty):
            filled = grid.flood(chain, defender | liberty)
            is_ko = grid.place(attacker, defender, liberty)[2]
            if not is_ko or (grid.around(filled) & empty & ~liberty).bit_count() > 2:
                return False
        return not self._captures(chain, attacker, empty)
