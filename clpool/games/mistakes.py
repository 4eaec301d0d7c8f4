"""Finds a game's mistakes, by comparing each move with the network's likeliest ones a ply later."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from clpool.games.evaluation import Evaluation
from clpool.games.records import Game

CANDIDATES = 3
"""How many of the likeliest moves the move played is compared with."""
LEAST_LOSS = 0.05
"""A smaller difference in the win rate says more about the network than about the move."""
MOST_LISTED = 5

_REQUEST_PLIES = 64


class Mistake(NamedTuple):
    ply: int
    better: str
    """The best of the likeliest moves."""
    loss: float
    """How much higher the mover's win rate is after that move than after the one played."""


def find_mistakes(
    game: Game[Any],
    evaluations: Sequence[Evaluation],
    play: Callable[[Any, str], Any],
    evaluate: Callable[[list[Any]], list[Evaluation]],
) -> list[Mistake]:
    """The largest first. The network's own first choice is no mistake, and a null move is not judged."""
    choices = [
        (ply, list(dict.fromkeys([move, *itertools.islice(x.policy, CANDIDATES)])))
        for ply, (move, x) in enumerate(zip(game.moves, evaluations, strict=False))
        if move in x.policy and move != x.best_move
    ]
    mistakes = []
    for start in range(0, len(choices), _REQUEST_PLIES):
        group = choices[start : start + _REQUEST_PLIES]
        replies = iter(evaluate([play(game.positions[ply], move) for ply, moves in group for move in moves]))
        for ply, moves in group:
            rates = {move: x.loss + x.draw / 2 for move, x in zip(moves, replies, strict=False)}
            better = max(rates, key=rates.__getitem__)
            mistakes.append(Mistake(ply, better, rates[better] - rates[game.moves[ply]]))
    return heapq.nlargest(MOST_LISTED, (x for x in mistakes if x.loss >= LEAST_LOSS), key=lambda x: x.loss)
