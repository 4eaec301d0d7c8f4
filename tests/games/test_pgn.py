"""PGN and FEN as people save them read like clean files, and a bad game is refused without costing the others."""

import gzip
import io
import random

import pytest

pytest.importorskip("chess", reason="needs python-chess")
pytest.importorskip("chardet", reason="needs chardet")

from chess import Board
from chess.pgn import Game

from clpool.games import chess, text
from tests.games.records import CHESS_MOVES, FEN, MOVETEXT, PGN, TAGS, numbered, read, summary

ROOKS = "r3k2r/8/8/3pP3/8/8/8/R3K2R w"


@pytest.mark.parametrize(
    "saved",
    numbered(
        [
            PGN,
            "\ufeff" + PGN,
            PGN.replace("\n", "\r\n"),
            PGN.replace("\n", "\r"),
            PGN.replace("\n", " "),
            PGN.rstrip(),
            PGN + "\x1a",
            PGN.lower(),
            PGN.upper(),
            PGN.encode("utf-16"),
            PGN.replace("1-0", "½-½").encode("latin-1"),
            PGN.replace("1-0", "1\N{EN DASH}0").replace("4. ", "4.\N{NO-BREAK SPACE}").encode("cp1252"),
            PGN.replace("\n\n", "\n"),
            PGN.replace("\n", "\n\n").replace(" 3.", "\n\n3."),
            PGN.replace("e5", "e5!? $1 {Also\n\n[%clk 0:01] 1. d4 (} (1... c5 2. Nf3 (2. c3) d6) ; Sf3\n"),
            PGN.replace("Nf3", "♘f3").replace("O-O", "0-0").replace(". ", "."),
            PGN.replace("Bb5", "Bf1-b5 N 3…").replace("Bxc6", "B:c6+/-").replace("O-O", "O-O ± Black resigns"),
            PGN.replace("bxc6", "bc"),
            PGN.replace('Réti"]', 'Réti"] and friends').replace('"Lasker"', "Lasker"),
            PGN.replace(" 1-0", ""),
            f"Round one, board 2\n\n{PGN}A fine game.\n\n",
            "[Round one] " + MOVETEXT,
            MOVETEXT,
            MOVETEXT.replace(" 1-0", ""),
            MOVETEXT.replace(".", ""),
            MOVETEXT.replace("\n", " "),
        ]
    ),
)
def test_pgn_as_it_is_saved(saved):
    assert summary(chess, saved) == [CHESS_MOVES]
    assert summary(chess, saved * 2) == [CHESS_MOVES] * 2


@pytest.mark.parametrize(
    ("bad", "cause", "line"),
    numbered(
        [
            (PGN.replace("Nc6", "\nNc5"), "illegal san: 'Nc5'", 6),
            (PGN.replace("Nf3", "Sf3"), "cannot read the move 'Sf3'", 5),
            (PGN.replace("Nf3", "?f3"), "cannot read the move '?f3'", 5),
            (PGN.replace("Nf3", "N f3"), "cannot read the move 'N'", 5),
            (PGN.replace("Bxc6 bxc6", "BxN PxB"), "cannot read the move 'BxN'", 5),
            (PGN.replace("e4 e5", "e4 [1. d4 d5] e5"), "cannot read the move '[1.'", 5),
            (TAGS + '[Round "1"] [Rated? "yes"] ' + MOVETEXT, "cannot read the move '[Rated?'", 5),
            (PGN.replace("2. Nf3 Nc6 ", ""), "'Bb5' is numbered 3, but move 2 comes next", 5),
            (PGN.replace("e5", "e5 {oops").replace("Nc6", "Nc6 {good}"), "'Bb5' is numbered 3", 5),
            (PGN.replace("e5", "e5 {oops"), "no closing brace", 5),
            (PGN.replace("e5", "e5 (1... c5"), "no closing parenthesis", 5),
            (PGN.replace("e5", "e5 )"), "ends no variation", 5),
            (PGN.replace("a6", "a6 1-0"), "'Bxc6' comes after the result", 5),
            (TAGS + "1. a4 b5 2. h3 h6 3. a5 b4 4. c4 g6 5. a6 Bb7 6. c5 d5 7. cb", "illegal san: 'cb'", 5),
            ('[FEN "4k3/8/1p6/P7/1p6/P7/8/4K3 w - -"]\n1. ab *', "ambiguous san: 'ab'", 2),
            ('[PlyCount "11"]\n' + PGN.replace("1-0", ""), "cut short after 9 of its 11 plies", 6),
            ('[FEN "8/8/8 w - - 0 1"]\n' + PGN, "expected 8 rows", 1),
            (f"{TAGS}[FEN {FEN}]\n1... e5 *", "cannot read the tag", 5),
            ('[Variant "Crazyhouse"]\n' + PGN.replace("a6", "P@a6"), "variant crazyhouse", 1),
            (TAGS + "Nf3 Nf6 Ng1 Ng8 " * 1001 + "\n", "limit of 4,000 plies", 5),
        ]
    ),
)
def test_a_bad_game_is_refused_with_its_line_and_the_next_is_read(bad, cause, line):
    first, error, last = summary(chess, f"{PGN}\n{bad}\n{PGN}")
    assert (first, last) == (CHESS_MOVES, CHESS_MOVES)
    assert cause in error
    assert error.endswith(f"(line {6 + line})")


def test_captures_and_promotions_as_books_write_them():
    assert summary(chess, "1. d4 d5 2. c4 e6 3. cd exd") == ["d2d4 d7d5 c2c4 e7e6 c4d5 e6d5"]
    game = '[FEN "1n2k3/P6P/8/3pP3/8/8/8/4K3 w - d6"]\n1. exd6 e.p. Kd7 2. ab=N+ Kxd6 3. h8(R)'
    assert summary(chess, game) == ["e5d6 e8d7 a7b8n d7d6 h7h8r"]


def test_games_that_python_chess_writes_come_back():
    rng, boards, games = random.Random(0), [Board.from_chess960_pos(7), Board(FEN), Board(), Board()], []
    for board in boards:
        while board.ply() < 150 and (moves := list(board.legal_moves)):
            board.push(rng.choice(moves))
        games.append(Game.from_board(board))
        for node in rng.sample(list(games[-1].mainline()), 10):
            node.comment, node.nags = "1. e4 (; [Event]", {rng.randrange(140)}
            node.parent.add_variation(rng.choice(list(node.parent.board().legal_moves)))
    expected = [" ".join(move.uci() for move in board.move_stack) for board in boards]
    assert summary(chess, "\n\n".join(map(str, games))) == expected


@pytest.mark.parametrize(
    ("white", "black", "encoding"),
    [
        ("Hübner, Robert", "Polgár, Judit", "latin-1"),
        ("O\N{RIGHT SINGLE QUOTATION MARK}Kelly", "Ståhlberg", "cp1252"),
        ("Карпов, Анатолий", "Таль, Михаил", "cp1251"),
        ("丁立人", "Đurić", "utf-8"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_each_game_of_a_joined_file_has_its_own_encoding(white, black, encoding):
    game = PGN.replace("Réti", white).replace("Lasker", black).encode(encoding)
    first, second, third = read(chess, PGN.encode() + b"% padding\n" * 10_000 + game + PGN.encode())
    assert second.title == f"{white} (White) vs {black} (Black)"
    assert first.title == third.title == "Réti (White) vs Lasker (Black)"


def test_pgn_from_a_chess960_position(tmp_path):
    path = tmp_path / "960.pgn"
    path.write_text(f'[Variant "Chess960"]\n[FEN "4k3/8/8/8/8/8/8/1R3KR1 w GB - 0 1"]\n{TAGS}1. O-O Kd8 *', "utf-8")
    (game,) = chess.read_games(path)
    assert (game.title, game.moves) == ("Réti (White) vs Lasker (Black)", ["f1g1", "e8d8"])
    assert [len(board.move_stack) for board in game.positions] == [0, 1, 2]


def test_fen_and_epd_lines():
    epd = FEN.removesuffix(" 0 1")
    lines = ["\ufeff# openings", FEN, "", f'{epd} bm c5; id "Sicilian";', "8/8 w", f'  "{FEN.replace(" b ", " B ")}"']
    first, second, bad, last, played = read(chess, "\r\n".join([*lines, FEN, "1... c5"]))
    assert [game.positions[0].fen() for game in (first, second, last, played)] == [FEN] * 4
    assert (second.title, played.moves) == ("Sicilian", ["c7c5"])
    assert bad.error.endswith("'8/8' (line 5)")


@pytest.mark.parametrize(
    ("rest", "fields"),
    [
        ("KQkq", "KQkq - 0 1"),
        ("Kq d6", "Kq d6 0 1"),
        ("Kq 12 30", "Kq - 12 30"),
        ("Kq \N{EN DASH} 12 30", "Kq - 12 30"),
        ("Kq bm Ke2;", "Kq - 0 1"),
        ("Kq - hmvc 7;", "Kq - 7 1"),
        ("Kq - 1-0", "Kq - 0 1"),
        ("Kq - 12 30,+0.5", "Kq - 12 30"),
        ("-", "- - 0 1"),
    ],
)
def test_a_short_fen_keeps_every_field_that_it_has(rest, fields):
    for saved in (f"{ROOKS} {rest}", f'[FEN "{ROOKS} {rest}"]\n*'):
        (game,) = read(chess, saved)
        assert game.positions[0].fen() == f"{ROOKS} {fields}"


def test_a_fen_that_leaves_a_doubt_is_refused():
    lines = [ROOKS, f"{ROOKS} KQkq d9 4 20", f"{FEN} moves e7e5", "4k3/8/8/8/8/8/8/3RK3 w"]
    castling, passed, moves, clear = read(chess, "\n".join(lines))
    assert "who may still castle" in castling.error
    assert "expected a position in FEN or EPD" in passed.error
    assert "moves follow the position" in moves.error
    assert clear.positions[0].fen() == f"{lines[3]} - - 0 1"


@pytest.mark.parametrize("saved", [PGN, MOVETEXT, FEN + "\n"], ids=["pgn", "moves", "fen"])
def test_a_large_file_is_read_as_it_is_needed(saved):
    file = io.BytesIO(saved.encode() * 20_000)
    assert next(chess.read_games(file)).positions
    assert file.tell() < 100_000


def test_what_is_not_a_file_of_games_is_named(monkeypatch):
    assert summary(chess, gzip.compress(PGN.encode())) == ["it is a gzip archive: unpack it first"]
    monkeypatch.setattr(text, "MAX_GAME_BYTES", 1 << 20)
    assert summary(chess, " " * (2 << 20)) == ["no new game starts within the limit of 1 MiB"]


def test_moves_in_numeric_notation_are_refused():
    (game,) = chess.read_games(io.BytesIO(b'[Event "Post"]\n\n1. 5254 5755 2. 7163 1-0\n'))
    assert game.error == "cannot read the move '5254': expected English algebraic notation (line 3)"


def test_a_collection_that_is_cut_between_two_moves_is_refused_there():
    whole = b'[Event "Club"]\n[Result "1-0"]\n\n1. e4 e5 2. Nf3 1-0\n\n'
    cut = whole.partition(b" 2.")[0]
    first, last = chess.read_games(io.BytesIO(whole + cut))
    assert (len(first.moves), last.error) == (3, "the file is cut short: its last game has no result (line 9)")
    for typed in (cut, whole + cut + b"\n"):
        assert list(chess.read_games(io.BytesIO(typed)))[-1].moves == ["e2e4", "e7e5"]


def test_a_lone_game_that_a_program_exported_is_refused_if_it_breaks_off():
    tags = "".join(f'[{name} "?"]\n' for name in ("Event", "Site", "Date", "Round", "White", "Black"))

    def error(result, moves):
        (game,) = chess.read_games(io.BytesIO(f'{tags}[Result "{result}"]\n\n{moves}'.encode()))
        return game.error

    assert "cut short" in error("0-1", "1. f3 e5 2. g4")
    assert not any([error("0-1", "1. f3 e5 2. g4 Qh4#"), error("0-1", "1. f3 e5 0-1"), error("*", "1. f3 e5")])
