"""The input planes and the policy order of Lc0's networks. Squares count from a1 = 0, rank by rank.

Planes 0 to 103 hold eight positions, the newest first, all as the side to move sees them. Each has the mover's pawns,
knights, bishops, rooks, queens and king, the opponent's, and a plane of ones if the position had occurred before.
The other planes depend on the input format:

    104-107  castling rights: a full plane for each (format 1), or the queenside and kingside rooks in 104 and 105
    108      ones if Black is to move (formats 1 and 2), or the en passant file on the last rank
    109      the fifty-move counter in plies, divided by 100 from format 4
    110      ones if Black is to move, in the Armageddon formats 132 and 133
    111      ones

Formats from 3 are canonical: they turn the board to a standard orientation, and leave out positions that cannot recur.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.lc0 import exported
from clpool.formats.lc0 import policy as lc0_policy
from clpool.games.evaluation import NetworkInfo, find_outputs, wrong_network
from clpool.network.graph import Array

SHAPE = (112, 8, 8)
HISTORY = 8
INPUT_FORMATS = (1, 2, 3, 4, 5, 132, 133)

_ALL = (1 << 64) - 1
_FIRST_RANK, _LAST_RANK = 0xFF, 0xFF << 56
_ARMAGEDDON = 128  # added to a format's number
_FLIP_FILES, _FLIP_RANKS, _TRANSPOSE = 1, 2, 4

POLICY_INDEX = {tuple(move): index for index, move in enumerate(lc0_policy.moves())}
"""By (source, target, promotion), in the network's orientation."""


class Snapshot(NamedTuple):
    """A position as bitboards, from White's side."""

    pieces: tuple[int, ...]
    """Pawns, knights, bishops, rooks, queens and kings."""
    white: int
    white_moves: bool
    castling: int
    """The rooks that may castle."""
    en_passant: int | None
    """The square that a pawn has just passed over."""
    clock: int
    """Plies since the last capture or pawn move."""
    repeated: bool = False
    first: bool = False
    """Whether nothing is known of the game before it."""


_START = Snapshot(
    (0xFF << 8 | 0xFF << 48, *(rank | rank << 56 for rank in (0x42, 0x24, 0x81, 0x08, 0x10))),
    white=0xFFFF,
    white_moves=True,
    castling=0x81 | 0x81 << 56,
    en_passant=None,
    clock=0,
)


@dataclass(frozen=True, slots=True)
class Encoding:
    """How one network takes positions, and what it calls its tensors."""

    input_format: int
    planes: str
    policy: str
    value: str
    moves_left: str | None

    @property
    def canonical(self) -> bool:
        return self.input_format >= 3

    def squares(self, now: Snapshot) -> Sequence[int]:
        """Where the network sees each square of the board."""
        mirror = 0 if now.white_moves else 56
        return _SQUARES[mirror, _canonical_transform(now, mirror) if self.canonical else 0]

    def encode(self, histories: Iterable[Iterable[Snapshot]]) -> Array:
        """The planes of each history, whose positions come newest first."""
        shown = [self._shown(history) for history in histories]
        bitboards = np.array([self._bitboards(positions) for positions in shown], "<u8")
        planes = np.unpackbits(bitboards.view(np.uint8), bitorder="little").reshape(-1, SHAPE[0], 64)
        for row, (now, *_) in zip(planes, shown, strict=True):
            if (squares := self.squares(now)) is not _SQUARES[0, 0]:
                row[:, squares] = row.copy()
        clocks = np.array([positions[0].clock for positions in shown])
        if self.input_format >= 4 or clocks.max(initial=0) > 255:
            planes = planes.astype(np.float32)
        planes[:, 109] = (clocks / 100 if self.input_format >= 4 else clocks)[:, None]
        return planes.reshape(-1, *SHAPE)

    def _shown(self, history: Iterable[Snapshot]) -> list[Snapshot]:
        """The positions that get planes."""
        only_repeated = self.input_format % _ARMAGEDDON == 5
        shown: list[Snapshot] = []
        for position in history:
            if self.canonical and shown and (position.castling != shown[0].castling or position.en_passant):
                break
            if not shown or position.repeated or not only_repeated:
                shown.append(position)
            if len(shown) == HISTORY or (self.canonical and (position.clock == 0 or position.en_passant)):
                break
            if position.first and not only_repeated and position[:5] != _START[:5]:
                shown += [_before(position)] * (HISTORY - len(shown))
        return shown

    def _bitboards(self, shown: list[Snapshot]) -> list[int]:
        now = shown[0]
        boards = []
        for position in shown:
            ours = position.white if now.white_moves else ~position.white
            boards += [kind & side for side in (ours, ~ours) for kind in position.pieces]
            boards.append(_ALL if position.repeated else 0)
        boards += [0] * (13 * (HISTORY - len(shown)))

        our_rank, their_rank = (_FIRST_RANK, _LAST_RANK) if now.white_moves else (_LAST_RANK, _FIRST_RANK)
        rooks = []  # our queenside and kingside rook, then theirs
        for rank in (our_rank, their_rank):
            left_of_king = (now.pieces[5] & rank) - 1
            rooks += [now.castling & rank & left_of_king, now.castling & rank & ~left_of_king]
        if self.input_format == 1:
            boards += [_ALL if rook else 0 for rook in rooks]
        else:
            boards += [rooks[0] | rooks[2], rooks[1] | rooks[3], 0, 0]

        black = 0 if now.white_moves else _ALL
        en_passant = their_rank & 0x0101010101010101 << now.en_passant % 8 if now.en_passant else 0
        armageddon = self.input_format > _ARMAGEDDON
        return [*boards, en_passant if self.canonical else black, 0, black if armageddon else 0, _ALL]


def fits(network: NetworkInfo) -> bool:
    shapes = {short: network.outputs[name].shape for short, name in find_outputs(network).items()}
    return (
        [spec.shape for spec in network.inputs.values()] == [SHAPE]
        and shapes.get("policy") == (lc0_policy.MOVES,)
        and shapes.get("wdl", shapes.get("value")) in ((), (1,), (3,))
    )


def encoding_of(network: NetworkInfo) -> Encoding:
    """A network that does not come from Lc0 has format 1, unless its metadata gives another."""
    if not fits(network):
        raise wrong_network(network, "a chess network with Lc0's inputs and outputs")
    declared = str(network.metadata.get("input_format") or 1).strip()
    if declared == exported.UNKNOWN:
        raise NetworkError(
            f"{network.description} does not record its input format, and its weights are not those of format 1; load"
            " the original .pb.gz, or add `input_format` to the model's metadata: see docs/games.md"
        )
    if declared not in map(str, INPUT_FORMATS):
        raise NetworkError(f"{network.description} has input format {declared}; expected one of {INPUT_FORMATS}")
    outputs = find_outputs(network)
    value, moves_left = outputs.get("wdl") or outputs["value"], outputs.get("moves_left", outputs.get("mlh"))
    return Encoding(int(declared), next(iter(network.inputs)), outputs["policy"], value, moves_left)


def _before(position: Snapshot) -> Snapshot:
    """What stands for the unknown past of a FEN: the same position, with a pawn's double step taken back."""
    if not position.en_passant:
        return position
    step = 1 << position.en_passant - 8 | 1 << position.en_passant + 8
    pawns, *others = position.pieces
    white = position.white if position.white_moves else position.white ^ step
    return position._replace(pieces=(pawns ^ step, *others), white=white)


def _transformed(square: int, transform: int) -> int:
    rank, file = divmod(square, 8)
    if transform & _FLIP_FILES:
        file = 7 - file
    if transform & _FLIP_RANKS:
        rank = 7 - rank
    if transform & _TRANSPOSE:  # about the diagonal from h1 to a8
        rank, file = 7 - file, 7 - rank
    return 8 * rank + file


_SQUARES = {
    (mirror, transform): [_transformed(square ^ mirror, transform) for square in range(64)]
    for mirror in (0, 56)
    for transform in range(8)
}


def _canonical_transform(now: Snapshot, mirror: int) -> int:
    """Moves the mover's king to files e to h, and without pawns into the triangle e1-h1-e4. Castling allows neither."""
    if now.castling:
        return 0
    pawns, knights, bishops, rooks, queens, kings = now.pieces
    occupied = pawns | knights | bishops | rooks | queens | kings
    ours = now.white if now.white_moves else occupied & ~now.white
    king = (kings & ours).bit_length() - 1
    rank, file = divmod(king ^ mirror, 8)
    flips = _FLIP_FILES if file < 4 else 0
    if pawns:
        return flips
    if rank >= 4:
        flips |= _FLIP_RANKS
    past_diagonal = sum(divmod(_SQUARES[mirror, flips][king], 8)) - 7
    if past_diagonal:
        return flips | _TRANSPOSE if past_diagonal > 0 else flips

    def bitboards(transform: int) -> list[int]:
        squares = _SQUARES[mirror, transform]
        order = occupied, ours, kings, queens, rooks, knights, bishops
        return [sum(1 << squares[square] for square in range(64) if board >> square & 1) for board in order]

    return min(flips, flips | _TRANSPOSE, key=bitboards)
