"""Evaluates a stream of games in flat memory. Short games share a request, and reading overlaps with evaluation."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from clpool.errors import RequestError
from clpool.games.evaluation import Arrays, Evaluation, NetworkInfo
from clpool.games.records import Game

_REQUEST_POSITIONS = 256


class Analysis(NamedTuple):
    number: int
    """The game's place in the stream, from 0."""
    game: Game[Any]
    evaluations: list[Evaluation]
    """One for each position, so none for a game with an error."""


@dataclass(frozen=True)
class Analyser:
    """`encode` and `decode` are those of `chess` or `go`, and `submit` is a blocking pool's."""

    network: NetworkInfo
    encode: Callable[[NetworkInfo, Sequence[Any]], Arrays]
    decode: Callable[[NetworkInfo, Sequence[Any], Arrays], list[Evaluation]]
    submit: Callable[[Arrays], "Future[Any]"]

    def analyse(self, games: Iterable[Game[Any]]) -> Iterator[Analysis]:
        """In the order of `games`. A game that the network cannot take, as on a larger board, gets an error."""
        numbers = itertools.count()
        previous: Iterable[Analysis] = ()
        for group, inputs in self._groups(games):
            joined = {name: np.concatenate([x[name] for x in inputs]) for name in self.network.inputs if inputs}
            future = self.submit(joined) if inputs else None
            yield from previous
            previous = self._answers(group, future, numbers)
        yield from previous

    def _groups(self, games: Iterable[Game[Any]]) -> Iterator[tuple[list[Game[Any]], list[Arrays]]]:
        group: list[Game[Any]] = []
        inputs: list[Arrays] = []
        positions = 0
        for game in games:
            try:
                if game.positions:
                    inputs.append(self.encode(self.network, game.positions))
                group.append(game)
            except RequestError as error:
                group.append(replace(game, positions=[], moves=[], error=str(error)))
            positions += len(game.positions) or 1
            if positions >= _REQUEST_POSITIONS:
                yield group, inputs
                group, inputs, positions = [], [], 0
        yield group, inputs

    def _answers(
        self, group: list[Game[Any]], future: "Future[Any] | None", numbers: Iterator[int]
    ) -> Iterator[Analysis]:
        positions = [position for game in group for position in game.positions]
        evaluations = iter(self.decode(self.network, positions, future.result()) if future else ())
        for game in group:
            yield Analysis(next(numbers), game, list(itertools.islice(evaluations, len(game.positions))))
