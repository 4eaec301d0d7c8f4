"""Chess positions for Lc0's networks. This is the only module that imports python-chess, which is under the GPL."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, overload

from clpool.errors import RequestError
from clpool.games import lc0, pgn
from clpool.games.evaluation import (
    AnyPool,
    Arrays,
    Evaluation,
    NetworkInfo,
    as_list,
    chances_of,
    output_rows,
    policy_of,
    round_trip,
)
from clpool.games.records import Game, Source, check_length, opened, title_of
from clpool.network.graph import Array

try:
    import chess
    import chess.pgn
    from chess import Board
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("chess needs python-chess: run `pip install 'clpool[chess]'`", name="chess") from error

__all__ = ["Board", "decode", "encode", "evaluate", "play", "read_games"]

_PROMOTIONS = {None: "", chess.KNIGHT: "", chess.BISHOP: "b", chess.ROOK: "r", chess.QUEEN: "q"}
_FEN = re.compile(r'[\s"]*((?:\w*/){7}\w+)\s+(\w)\b(?:\s+([\w-]+)\s+([\w-]+)(?:\s+(\d+)\b(?:\s+(\d+)\b)?)?)?')
_SNIFFED_LINES = 50


def evaluate(pool: AnyPool, boards: Board | Sequence[Board], *, network: str | None = None, **options: Any) -> Any:
    """Return an Evaluation for a board, or a list of them for a list. Await the call if the pool or client is async.

    `options`, such as `timeout` and `priority`, go to `pool.forward`.
    """
    return round_trip(pool, network, partial(encode, boards=boards), lambda net, y: decode(net, boards, y), options)


def encode(network: NetworkInfo, boards: Board | Sequence[Board]) -> dict[str, Array]:
    """Return the network's inputs, by name, for a board or a list of boards.

    A board's move stack gives its history. For a single board, the arrays have no batch axis.
    """
    encoding = lc0.encoding_of(network)
    planes = encoding.encode([_history(_checked(board)) for board in as_list(boards, Board, "chess.Board")])
    return {encoding.planes: planes[0] if isinstance(boards, Board) else planes}


@overload
def decode(network: NetworkInfo, boards: Board, result: Arrays) -> Evaluation: ...
@overload
def decode(network: NetworkInfo, boards: Sequence[Board], result: Arrays) -> list[Evaluation]: ...
def decode(network: NetworkInfo, boards: Board | Sequence[Board], result: Arrays) -> Evaluation | list[Evaluation]:
    """Turn the network's outputs for these boards into Evaluations.

    Checkmate and stalemate get their true result in place of the network's.
    """
    encoding, listed = lc0.encoding_of(network), as_list(boards, Board, "chess.Board")
    rows = partial(output_rows, network, result, count=len(listed))
    policies, values = rows(encoding.policy), rows(encoding.value)
    plies: list[float | None] = [None] * len(listed)
    if encoding.moves_left and encoding.moves_left in result:
        plies = list(rows(encoding.moves_left).ravel().tolist())
    evaluations = []
    for board, logits, value, moves_left in zip(listed, policies, values, plies, strict=True):
        if moves := list(board.generate_legal_moves()):
            indices = _policy_indices(board, moves, encoding.squares(next(_history(board))))
            win, draw, loss = value.tolist() if value.size == 3 else chances_of(value.item())
            policy = policy_of([move.uci() for move in moves], logits[indices])
            evaluations.append(Evaluation(policy, win, draw, loss, moves_left))
        else:
            mated = float(board.is_check())
            evaluations.append(Evaluation({}, 0.0, 1 - mated, mated, None if moves_left is None else 0.0))
    return evaluations[0] if isinstance(boards, Board) else evaluations


def play(board: Board, move: str) -> Board:
    """Return a new board after a move in UCI or SAN. This is much faster than `board.copy()` and `push`."""
    for parse in (board.parse_uci, board.parse_san):
        with contextlib.suppress(ValueError):
            if parsed := parse(move):
                after = _copy(board)
                after.push(parsed)
                return after
    raise RequestError(f"{move!r} is not a legal move in {board.fen()}")


def read_games(source: Source) -> Iterator[Game[Board]]:
    """Yield each Game of a PGN file, given as a path or a binary file. Each line of FEN or EPD is a game too."""
    with opened(source) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", errors="replace")
        try:
            lines = (line.replace("\ufeff", "") for line in text)  # joined files have byte-order marks inside too
            head = list(itertools.islice(lines, _SNIFFED_LINES))
            whole = itertools.chain(head, lines)
            if any(line.count("/") >= 6 for line in head) and not any(map(pgn.starts_game, head)):
                yield from (_read_fen(line) for line in whole if line.strip() and line.lstrip()[0] not in "#%;")
            else:
                yield from map(_read_pgn, pgn.split_games(whole))
        finally:
            if not file.closed:
                text.detach()  # or it would close the caller's file


def _checked(board: Board) -> Board:
    """Refuses what no network can be asked. Unusual material, as in puzzles, is allowed."""
    if board.uci_variant != "chess":
        raise RequestError(f"expected chess or Chess960, got the variant {board.uci_variant}")
    if any((board.kings & side).bit_count() != 1 for side in board.occupied_co):
        cause = "each side needs one king"
    elif board.pawns & chess.BB_BACKRANKS:
        cause = "a pawn is on the first or last rank"
    elif board.was_into_check():
        cause = "the side that is not to move is in check"
    else:
        return board
    raise RequestError(f"{board.fen()} is not a legal position: {cause}")


# python-chess keeps a board's earlier positions in `_stack`. Its public ways to reach them copy or replay every move,
# which would take several times as long as all the rest of encoding. Only the next two functions use it.


def _copy(board: Board) -> Board:
    copy = board.copy(stack=False)
    copy.move_stack, copy._stack = board.move_stack.copy(), board._stack.copy()
    return copy


def _history(board: Board) -> Iterator[lc0.Snapshot]:
    """The board's position and those before it, the newest first."""
    states: list[Any] = [*board._stack, board]

    def snapshot(ply: int, repeated: bool = False) -> lc0.Snapshot:
        x = states[ply]
        white = board.occupied_co[chess.WHITE] if x is board else x.occupied_w
        castling = x.castling_rights
        if ply == 0 and castling:  # a FEN can claim rights that its pieces do not allow
            castling = board.root().clean_castling_rights()
        passed = x.ep_square
        if passed is not None:
            ours, theirs = (white, ~white) if x.turn else (~white, white)
            # Lc0 believes a FEN, but after a move it notes the square only if a pawn stands ready to capture.
            needed = theirs & 1 << (passed ^ 8) if ply == 0 else ours & chess.BB_PAWN_ATTACKS[not x.turn][passed]
            if not x.pawns & needed or passed // 8 != (5 if x.turn else 2):
                passed = None
        pieces = x.pawns, x.knights, x.bishops, x.rooks, x.queens, x.kings
        return lc0.Snapshot(pieces, white, x.turn, castling, passed, x.halfmove_clock, repeated, first=ply == 0)

    for ply in reversed(range(len(states))):
        occupied = states[ply].occupied
        earlier = range(ply - 4, max(ply - states[ply].halfmove_clock, 0) - 1, -2)
        alike = [other for other in earlier if states[other].occupied == occupied]
        yield snapshot(ply, any(snapshot(other)[:5] == snapshot(ply)[:5] for other in alike) if alike else False)


def _policy_indices(board: Board, moves: list[chess.Move], squares: Sequence[int]) -> list[int]:
    """Lc0 writes castling as the king taking its own rook, as python-chess does only for Chess960."""
    king = None if board.chess960 else board.king(board.turn)
    indices = []
    for move in moves:
        source, target = move.from_square, move.to_square
        if source == king and abs(target - source) == 2:
            target = source + 3 if target > source else source - 4
        indices.append(lc0.POLICY_INDEX[squares[source], squares[target], _PROMOTIONS[move.promotion]])
    return indices


def _read_fen(line: str) -> Game[Board]:
    name = re.search(r'\bid\s+"([^"]*)"', line)
    title = name[1] if name else ""
    if not (fields := _FEN.match(line)):
        return Game(title, error=f"expected a position in FEN or EPD, got {line.strip()[:100]!r}")
    pieces, turn, castling, passed, clock, number = fields.groups("")
    if operation := re.search(r"\bhmvc\s+(\d+)", line):
        clock = operation[1]
    try:
        board = Board(f"{pieces} {turn.lower()} {castling or '-'} {passed.lower() or '-'} {clock or 0} {number or 1}")
        board.chess960 = board.has_chess960_castling_rights()
        return Game(title, [_checked(board)])
    except (ValueError, RequestError) as error:
        return Game(title, error=str(error))


def _read_pgn(text: pgn.GameText) -> Game[Board]:
    title = title_of(White=text.tags.get("white", ""), Black=text.tags.get("black", ""))
    if text.error:
        return Game(title, error=text.error)
    try:
        boards = chess.pgn.read_game(io.StringIO(str(text)), Visitor=partial(_MainLine, text.recased))
    except (ValueError, RequestError) as error:
        return Game(title, error=str(error))
    assert boards
    return Game(title, boards, [move.uci() for move in boards[-1].move_stack])


class _MainLine(chess.pgn.BaseVisitor[list[Board]]):
    """Collects a board for each position, and raises at the first error."""

    def __init__(self, recased: bool) -> None:
        self._recased = recased
        self._boards: list[Board] = []

    def begin_variation(self) -> chess.pgn.SkipType:
        return chess.pgn.SKIP

    def begin_parse_san(self, board: Board, san: str) -> chess.pgn.SkipType | None:
        """Plays a move that starts with a b and can be a bishop's or a pawn's, whichever is legal."""
        if not re.match("[bB][a-hx]", san):
            return None
        moves = []
        for reading in (san, san[0].swapcase() + san[1:]):
            with contextlib.suppress(ValueError):
                moves.append(board.parse_san(reading))
        if not moves:
            return None
        if len(moves) == 2 and self._recased and san[1] == "x":
            raise RequestError(f"{san!r} can be a bishop's or a pawn's move in {board.fen()}: correct the letter case")
        board.push(moves[0])
        return chess.pgn.SKIP

    def visit_board(self, board: Board) -> None:
        check_length(len(board.move_stack))
        self._boards.append(_copy(_checked(board)))

    def result(self) -> list[Board]:
        return self._boards
