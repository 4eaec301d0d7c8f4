"""Connect Four: the rules, the network's inputs and outputs, and games played by the search."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from search import Evaluate, Evaluation, Node, search_alone

ROWS, COLUMNS = 6, 7
OPENING_MOVES = 10
"""Self-play draws so many moves in proportion to their visits, and plays the best from then on."""

# A row is a byte, the lowest first. Its top bit stays empty, so that no line of four wraps round.
_FIRST_COLUMN = 0x010101010101
_BOARD = _FIRST_COLUMN * 0x7F
_OPEN_COLUMNS = [[column for column in range(COLUMNS) if not top_row >> column & 1] for top_row in range(128)]


class Position:
    __slots__ = "mine", "outcome", "theirs"

    def __init__(self, mine: int = 0, theirs: int = 0) -> None:
        self.mine, self.theirs = mine, theirs
        self.outcome = 0.0 if mine | theirs == _BOARD else None
        for step in 1, 7, 8, 9:
            pairs = theirs & theirs >> step
            if pairs & pairs >> 2 * step:
                self.outcome = -1.0

    def moves(self) -> list[int]:
        return _OPEN_COLUMNS[(self.mine | self.theirs) >> 40]

    def play(self, column: int) -> "Position":
        free = _FIRST_COLUMN << column & ~(self.mine | self.theirs)
        return Position(self.theirs, self.mine | free & -free)


def encode(positions: Sequence[Position]) -> np.ndarray:
    """uint8 (positions, 3, 6, 7): the mover's discs, the opponent's, and ones."""
    rows = b"".join([(p.mine | p.theirs << 48 | _BOARD << 96).to_bytes(3 * ROWS, "little") for p in positions])
    return np.unpackbits(np.frombuffer(rows, np.uint8).reshape(-1, 3, ROWS, 1), -1, COLUMNS, "little")


def decode(positions: Sequence[Position], outputs: Mapping[str, np.ndarray]) -> list[Evaluation]:
    """`policy` has the log-probability of each column, and `value` one number."""
    rows = zip(positions, np.exp(outputs["policy"]).tolist(), outputs["value"].tolist(), strict=True)
    return [([(policy[column], column) for column in p.moves()], value) for p, policy, (value,) in rows]


class Samples(NamedTuple):
    """What the network should learn from some games, a row for each move."""

    boards: np.ndarray
    policies: np.ndarray
    values: np.ndarray


def choose(root: Node, ply: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
    """Self-play's move after a search, and each column's share of the visits."""
    shares = np.zeros(COLUMNS)
    for child in root.children:
        shares[child.move] = child.visits
    shares /= shares.sum()
    return int(rng.choice(COLUMNS, p=shares)) if ply < OPENING_MOVES else root.best().move, shares


async def self_play(evaluate: Evaluate, rng: np.random.Generator, visits: int, leaves: int) -> Samples:
    root, positions, policies, estimates = Node(Position()), [], [], []
    while root.position.outcome is None:
        if not root.visits:
            await search_alone(root, evaluate, 1)
        root.add_noise(rng, alpha=1.0)
        await search_alone(root, evaluate, root.visits + visits, leaves)
        move, shares = choose(root, len(positions), rng)
        positions.append(root.position)
        policies.append(shares)
        estimates.append(root.best().value)
        root = root.after(move)
    outcomes = root.position.outcome * (-1.0) ** np.arange(len(positions), 0, -1)
    values = (outcomes + estimates) / 2  # the search's own estimate is less noisy than the end of one game
    return Samples(encode(positions), np.array(policies, np.float32), values.astype(np.float32))


async def duel(first: Evaluate, second: Evaluate, opening: Sequence[int], visits: int, leaves: int) -> float:
    """1 if `first`, who moves first after the opening, wins; -1 if it loses. Each searches afresh at every move."""
    position, sign = Position(), 1
    for column in opening:
        position = position.play(column)
    while position.outcome is None:
        await search_alone(root := Node(position), first if sign > 0 else second, visits, leaves)
        position, sign = root.best().position, -sign
    return sign * position.outcome
