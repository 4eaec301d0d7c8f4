"""Chess positions for Lc0's networks. This is the only module that imports python-chess, which is under the GPL."""

import contextlib
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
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
from clpool.games.records import Game, Source, check_length, ending_in_error, opened, title_of
from clpool.network.graph import Array

try:
    import chess
    import chess.pgn
    from chess import Board
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("chess needs python-chess: run `pip install 'clpool[chess]'`", name="chess") from error

__all__ = ["Board", "decode", "encode", "evaluate", "play", "read_games"]

_PROMOTIONS = {None: "", chess.KNIGHT: "", chess.BISHOP: "b", chess.ROOK: "r", chess.QUEEN: "q"}
_LONGEST_CLOCK = 10_000
_FEN = re.compile(
    r'[\s"]*((?:\w*/)+\w+)\s+(\w)\b(?:\s+([KQA-Hkqa-h]{1,4}|-)(?!\w)(?:\s*(?P<passed>[a-hA-H][36]\b|-))?'
    r"(?:\s+(\d+)(?![\w+/.-])(?:\s+(\d+)(?![\w+/.-]))?)?)?"
)
_AFTER_FEN = re.compile(r"\s*(?:$|[^\w\s]|[a-zA-Z]{2}|[cv]\d\s)")


def evaluate(pool: AnyPool, boards: Board | Sequence[Board], *, network: str | None = None, **options: Any) -> Any:
    """Return an Evaluation for a board, or a list of them for a list. Await the call if the pool or client is async.

    `options`, such as `timeout` and `priority`, go to `pool.forward`.
    """
    return round_trip(pool, network, partial(encode, boards=boards), lambda net, y: decode(net, boards, y), options)


def encode(network: NetworkInfo, boards: Board | Sequence[Board]) -> dict[str, Array]:
    """Return the network's inputs, by name, for a board or a list of boards.

    A board's move stack gives its history, and one that was made from a FEN gets copies of itself, as in Lc0. For a
    single board, the arrays have no batch axis.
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

    A game that the rules have ended gets its true result in place of the network's. That covers checkmate, stalemate,
    too little material to mate, kings behind a wall of locked pawns, fivefold repetition and the 75-move rule. In
    Chess960, castling is written as the king taking its own rook.
    """
    encoding, listed = lc0.encoding_of(network), as_list(boards, Board, "chess.Board")
    rows = partial(output_rows, network, result, count=len(listed))
    policies, values = rows(encoding.policy), rows(encoding.value)
    plies: list[float | None] = [None] * len(listed)
    if encoding.moves_left and encoding.moves_left in result:
        plies = list(rows(encoding.moves_left).ravel().tolist())
    evaluations = []
    for board, logits, value, moves_left in zip(listed, policies, values, plies, strict=True):
        policy = {}
        if moves := list(board.generate_legal_moves()):
            indices = _policy_indices(board, moves, encoding.squares(next(_history(board))))
            policy = policy_of([move.uci() for move in moves], logits[indices])
        if moves and not _is_drawn(board):
            evaluations.append(Evaluation(policy, *chances_of(network, value), moves_left))
        else:
            mated = float(not moves and board.is_check())
            evaluations.append(Evaluation(policy, 0.0, 1 - mated, mated, None if moves_left is None else 0.0))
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
    """Yield each Game of a PGN file, given as a path or a binary file. Each line of FEN or EPD is a game too.

    The text can be UTF-8, UTF-16, UTF-32, Latin-1 or Windows Cyrillic. A whole file in UTF-16 can have 32 MiB. This
    does not unpack archives, but it takes what `gzip.open` returns.

    Figurines, `0-0`, long moves such as `Ng1-f3` and pawn captures such as `cd` are accepted, and the `FEN` and
    `Variant` tags are followed. A Game has an `error` if there is an unknown word among its moves, if a move number is
    out of step, or if the file has plainly been cut off inside it.

    A FEN may leave out the fields after the castling rights. It may leave those out too, where the kings and the rooks
    rule castling out.
    """
    with opened(source) as file:
        yield from ending_in_error(map(_read_game, pgn.split_games(file)))


def _checked(board: Board) -> Board:
    """Refuses what no network can be asked. Unusual material, as in puzzles, is allowed."""
    if board.uci_variant != "chess":
        raise RequestError(f"expected chess or Chess960, got the variant {board.uci_variant}")
    if any((board.kings & side).bit_count() != 1 for side in board.occupied_co):
        cause = "each side needs one king"
    elif board.pawns & chess.BB_BACKRANKS:
        cause = "a pawn is on the first or last rank"
    elif board.halfmove_clock > _LONGEST_CLOCK:
        cause = f"the fifty-move counter is past {_LONGEST_CLOCK:,}"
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


def _is_drawn(board: Board) -> bool:
    """Whether the rules end the game in a draw without a claim, other than by stalemate."""
    if board.is_insufficient_material() or board.halfmove_clock >= 150:
        return True
    # python-chess takes moves back to count repetitions, and another thread may be reading the caller's board.
    return _is_blockaded(board) or (board.halfmove_clock >= 16 and _copy(board).is_fivefold_repetition())


def _is_blockaded(board: Board) -> bool:
    """Whether only kings and pawns are left, no pawn can ever move, and neither king can reach one to capture."""
    white, black = (board.pieces_mask(chess.PAWN, side) for side in (chess.WHITE, chess.BLACK))
    if board.occupied != board.kings | board.pawns or white << 8 != black or board.has_legal_en_passant():
        return False
    for side, ours, theirs in ((chess.WHITE, white, black), (chess.BLACK, black, white)):
        guarded = _attacks(chess.BB_PAWN_ATTACKS[not side], theirs)
        reached, frontier = 0, board.pieces_mask(chess.KING, side)
        while frontier:
            reached |= frontier
            frontier = _attacks(chess.BB_KING_ATTACKS, frontier) & ~(reached | guarded | ours)
        if ours & guarded or theirs & reached:
            return False
    return True


def _attacks(table: Sequence[int], pieces: int) -> int:
    return reduce(operator.or_, (table[square] for square in chess.scan_forward(pieces)), 0)


def _read_game(text: pgn.GameText) -> Game[Board]:
    name = re.search(r'\bid\s+"([^"]*)"', text.tags.get("fen", ""))
    title = name[1] if name else title_of(White=text.tags.get("white", ""), Black=text.tags.get("black", ""))
    line = text.setup_line
    try:
        boards = [_first_board(text.tags)]
        if text.error:
            return Game(title, error=text.error)
        # After a FEN, some programs count the moves from 1, and others go on from its number.
        offset = None if text.tags.get("fen") else 0
        for move in text.moves:
            line, board = move.line, _copy(boards[-1])
            check_length(len(boards))
            if move.number is not None:
                offset = move.number - board.fullmove_number if offset is None else offset
                if move.number != (expected := board.fullmove_number + offset):
                    raise RequestError(f"{move.san!r} is numbered {move.number}, but move {expected} comes next")
            board.push(_parse_move(board, move.san, text.recased))
            boards.append(_checked(board))
        if not text.result and (plies := text.tags.get("plycount", "")).isdecimal() and int(plies) > len(text.moves):
            raise RequestError(f"the game is cut short after {len(text.moves)} of its {plies} plies")
    except (ValueError, RequestError) as error:
        return Game(title, error=f"{error} (line {line})")
    return Game(title, boards, [move.uci() for move in boards[-1].move_stack])


def _first_board(tags: Mapping[str, str]) -> Board:
    headers = chess.pgn.Headers(Variant=tags.get("variant", "").strip("? ") or "Standard")
    if (variant := headers.variant().uci_variant) != "chess":
        raise RequestError(f"expected chess or Chess960, got the variant {variant}")
    board = _parse_fen(tags["fen"]) if tags.get("fen") else Board()
    board.chess960 = headers.is_chess960() or board.has_chess960_castling_rights()
    return _checked(board)


def _parse_fen(line: str) -> Board:
    """Any field after the side to move may be missing, and EPD's operations or a table's other columns may follow."""
    fields = _FEN.match(line)
    if not fields or (not fields["passed"] and not _AFTER_FEN.match(line, fields.end())):
        raise RequestError(f"expected a position in FEN or EPD, got {line.strip()[:100]!r}")
    if re.match(r"\s*(?:moves\b|\d*\.+\s*[a-zA-Z])", line[fields.end() :]):
        raise RequestError("moves follow the position: put them on the next line")
    pieces, turn, castling, passed, clock, number = fields.groups("")
    if operation := re.search(r"\bhmvc\s+(\d+)", line):
        clock = operation[1]
    board = Board(f"{pieces} {turn.lower()} {castling or 'KQkq'} {passed.lower() or '-'} {clock or 0} {number or 1}")
    if not castling and board.clean_castling_rights():
        raise RequestError("the FEN does not say who may still castle: add the field, such as KQkq or -")
    board.castling_rights = board.castling_rights if castling else chess.BB_EMPTY
    return board


def _parse_move(board: Board, san: str, recased: bool) -> chess.Move:
    if files := re.fullmatch(r"([a-h])x?([a-h])(\D*)", san):  # a pawn's capture, as in "cd"
        readings = [f"{files[1]}x{files[2]}{rank}{files[3]}" for rank in chess.RANK_NAMES]
    elif re.match("[bB][a-hx]", san):  # a bishop's move or a pawn's
        readings = [san, san[0].swapcase() + san[1:]]
    else:
        return board.parse_san(san)
    moves = []
    for reading in readings:
        with contextlib.suppress(ValueError):
            moves.append(board.parse_san(reading))
    if not moves:
        raise RequestError(f"illegal san: {san!r} in {board.fen()}")
    if len(moves) > 1 and files:
        raise RequestError(f"ambiguous san: {san!r} in {board.fen()}")
    if len(moves) > 1 and recased and san[1] == "x":
        raise RequestError(f"{san!r} can be a bishop's or a pawn's move in {board.fen()}: correct the letter case")
    return moves[0]
