"""PUCT with virtual loss, for any game of two players who take turns.

A task walks the tree to a few leaves, asks for their evaluations, and sleeps. Meanwhile other tasks, of this tree or
of others, do the same, and the pool batches whatever they ask. The tree needs no lock: it changes only between awaits.
"""

import math
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Sequence
from itertools import chain, islice
from typing import Any, Protocol, Self

import numpy as np
import trio

EXPLORATION = 1.75
FIRST_VISIT_PENALTY = 0.25
"""A move not yet tried is taken to be this much worse than the position that it starts from."""

Move = Any


class Position(Protocol):
    outcome: float | None
    """For the player to move: -1 for a loss, 0 for a draw, and None while the game goes on."""

    def play(self, move: Move) -> Self: ...


Evaluation = tuple[Iterable[tuple[float, Move]], float]
"""Each legal move after its probability, and the value, from -1 to 1, for the player to move."""
Evaluate = Callable[[Sequence[Any]], Awaitable[Iterable[Evaluation]]]


class Node:
    """`total` sums the values of the visits, for the player who made `move`. `pending` visits count as losses."""

    __slots__ = "children", "move", "pending", "plies_to_mate", "position", "prior", "total", "untried", "visits"

    def __init__(self, position: Position, move: Move = None, prior: float = 1.0) -> None:
        self.position, self.move, self.prior = position, move, prior
        self.visits = self.pending = 0
        self.total = 0.0
        self.children: list[Node] = []
        self.untried: list[tuple[float, Move]] = []  # the likeliest last
        # Known once the tree proves a forced win: odd if the player to move wins, and even if that player loses.
        self.plies_to_mate: int | None = 0 if position.outcome == -1 else None

    @property
    def value(self) -> float:
        return self.total / (self.visits or 1)

    def best(self) -> "Node":
        """The child to play: the quickest proven win, the most visited that is not proven to lose, or the likeliest."""
        return max(self.children or [self._try()], key=_merit)

    def after(self, move: Move) -> "Node":
        """The tree to search once `move` has been played, with what is already known of it."""
        return next((child for child in self.children if child.move == move), None) or Node(self.position.play(move))

    def add_noise(self, rng: np.random.Generator, alpha: float, share: float = 0.25) -> None:
        """Mix Dirichlet noise into the priors of an evaluated node, so that self-play tries every move at times."""
        noise = (share * rng.dirichlet([alpha] * (len(self.children) + len(self.untried)))).tolist()
        for child in self.children:
            child.prior = (1 - share) * child.prior + noise.pop()
        self._offer(((1 - share) * prior + noise.pop(), move) for prior, move in self.untried)

    def _offer(self, moves: Iterable[tuple[float, Move]]) -> None:
        self.untried = sorted(moves, key=_first)

    def _try(self) -> "Node":
        prior, move = self.untried.pop()
        self.children.append(child := Node(self.position.play(move), move, prior))
        return child

    def _select(self) -> "Node":
        scale = EXPLORATION * math.sqrt(self.visits + self.pending)
        best, chosen = -math.inf, None
        if self.untried:
            best = -self.total / self.visits - FIRST_VISIT_PENALTY + scale * self.untried[-1][0]
        for child in self.children:
            count = child.visits + child.pending
            score = (child.total - child.pending) / (count or 1) + scale * child.prior / (1 + count)
            if score > best:
                best, chosen = score, child
        return chosen or self._try()


def _first(pair: tuple[float, Move]) -> float:
    return pair[0]


def _merit(child: Node) -> tuple[float, ...]:
    if (plies := child.plies_to_mate) is None:
        return 0, child.visits, child.value, child.prior
    return (-1, plies) if plies % 2 else (1, -plies)


def _prove(path: list[Node]) -> None:
    """Pass a decided game up the path, as far as it is forced."""
    for node in reversed(path[:-1]):
        if (plies := node.best().plies_to_mate) is None:
            return
        if plies % 2 and node.untried:  # every move so far loses, so the next is worth a visit, however unlikely
            node._try()
            return
        node.plies_to_mate = plies + 1


def descend(root: Node, walks: int) -> list[list[Node]]:
    """Paths to leaves that need an evaluation, each under a virtual loss. It stops at a leaf that already has one."""
    paths = []
    for _ in range(walks):
        path = [node := root]
        while node.children or node.untried:
            path.append(node := node._select())
        if node.pending:
            break
        if node.position.outcome is not None:
            if node.plies_to_mate == 0 and not node.visits:
                _prove(path)
            _back_up(path, node.position.outcome, pending=0)
            continue
        for node in path:
            node.pending += 1
        paths.append(path)
    return paths


def expand(paths: list[list[Node]], evaluations: Iterable[Evaluation]) -> None:
    """Give the leaves of `descend` their moves, and replace the virtual losses by their values."""
    for path, (moves, value) in zip(paths, evaluations, strict=True):
        path[-1]._offer(moves)
        _back_up(path, value, pending=1)


def _back_up(path: list[Node], value: float, pending: int) -> None:
    for node in reversed(path):
        value = -value
        node.visits += 1
        node.pending -= pending
        node.total += value


async def search(root: Node, evaluate: Evaluate, visits: int, *, tasks: int = 1, leaves: int = 1) -> None:
    """Search until `root` has so many visits, with up to `leaves` positions in each task's request.

    If it is cancelled or fails, the tree keeps the visits that had ended, and can be searched further.
    """
    blocked = trio.lowlevel.ParkingLot()

    async def work() -> None:
        while (left := visits - root.visits - root.pending) > 0:
            if not (paths := descend(root, min(leaves, left))):
                await (blocked.park() if root.pending else trio.lowlevel.checkpoint())
                continue
            try:
                evaluations = await evaluate([path[-1].position for path in paths])
            except BaseException:
                for path in paths:
                    for node in path:
                        node.pending -= 1
                raise
            expand(paths, evaluations)
            if blocked:
                blocked.unpark_all()

    async with trio.open_nursery() as nursery:
        for _ in range(tasks):
            nursery.start_soon(work)


async def search_alone(root: Node, evaluate: Evaluate, visits: int, leaves: int = 1) -> None:
    """The same in the caller's task, for one game among many. It awaits only `evaluate`, and cannot be resumed."""
    while (left := visits - root.visits) > 0:
        if paths := descend(root, min(leaves, left)):
            expand(paths, await evaluate([path[-1].position for path in paths]))


Game = Callable[[Evaluate], Coroutine[Any, Any, None]]


async def together(evaluate: Evaluate, games: Sequence[Game], group: int = 32) -> None:
    """Run `game(evaluate)` for all games at once, with one task and one request at a time for each `group` of them.

    A game may await nothing but the function that it is given. The pool would batch a task for each game just as well:
    this saves Python's time, where a request and a switch of tasks cost as much as several visits.
    """

    @types.coroutine
    def ask(positions: Sequence[Position]) -> Generator[Sequence[Position], list[Evaluation], list[Evaluation]]:
        return (yield positions)

    async def work(games: Sequence[Game]) -> None:
        answers: dict[Coroutine, list[Evaluation] | None] = {game(ask): None for game in games}
        while True:
            asked = {}
            for game, answer in answers.items():
                try:
                    asked[game] = game.send(answer)
                except StopIteration:
                    continue
            if not asked:
                return
            evaluations = iter(await evaluate(list(chain.from_iterable(asked.values()))))
            answers = {game: list(islice(evaluations, len(positions))) for game, positions in asked.items()}

    async with trio.open_nursery() as nursery:
        for first in range(0, len(games), group):
            nursery.start_soon(work, games[first : first + group])
