"""The order of Lc0's 1858 policy outputs, and where each lies in the results of its kinds of policy head.

Squares count from a1 = 0, rank by rank, as the mover sees the board.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from clpool.network.graph import Array

MOVES = 1858

# Steps are (files, ranks). Both lists go clockwise from straight ahead, which is the order of their planes.
_LINES = [(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)]
_JUMPS = [(1, 2), (2, 1), (2, -1), (1, -2), (-1, -2), (-2, -1), (-2, 1), (-1, 2)]
_STEPS = [(files * distance, ranks * distance) for files, ranks in _LINES for distance in range(1, 8)] + _JUMPS


class Move(NamedTuple):
    source: int
    target: int
    promotion: str = ""
    """One of "qrb". A pawn that becomes a knight uses the plain move."""

    @property
    def step(self) -> tuple[int, int]:
        return self.target % 8 - self.source % 8, self.target // 8 - self.source // 8


@cache
def moves() -> tuple[Move, ...]:
    steps = set(_STEPS)
    plain = [move for source in range(64) for target in range(64) if (move := Move(source, target)).step in steps]
    last_steps = [move for move in plain if move.source // 8 == 6 and move.step in ((-1, 1), (0, 1), (1, 1))]
    return (*plain, *(move._replace(promotion=piece) for move in last_steps for piece in "qrb"))


def convolution_indices() -> Array:
    """Each move's place in a flattened map of (planes, 8, 8)."""

    def plane(move: Move) -> int:
        if move.promotion:
            return len(_STEPS) + 3 * (move.step[0] + 1) + "rbq".index(move.promotion)
        return _STEPS.index(move.step)

    return np.array([64 * plane(move) + move.source for move in moves()])


def attention_indices() -> tuple[Array, Array]:
    """Each move's place in a flattened (source, target) matrix, and each promotion's in one of (file, piece)."""
    squares = [64 * move.source + move.target for move in moves()]
    promotions = [3 * (move.target % 8) + "qrb".index(move.promotion) for move in moves() if move.promotion]
    return np.array(squares), np.array(promotions)
