"""From positions to a network's inputs, and from its outputs to moves and values: see `chess` and `go`."""

from clpool.games.evaluation import Evaluation
from clpool.games.records import Game

__all__ = ["Evaluation", "Game"]
