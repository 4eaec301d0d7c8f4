"""Game records as people save them read like clean ones, and a bad game does not cost the others."""

import io

import pytest

pytest.importorskip("chess", reason="needs python-chess")
pytest.importorskip("sgfmill", reason="needs sgfmill")

from clpool.games import chess, go

TAGS = '[Event "?"]\n[White "Réti"]\n[Black "Lasker"]\n\n'
MOVETEXT = "1. e4 e5 2. Nf3 Nc6 3. Bb5 a6 4. Bxc6 bxc6 5. O-O 1-0\n"
PGN = TAGS + MOVETEXT
CHESS_MOVES = "e2e4 e7e5 g1f3 b8c6 f1b5 a7a6 b5c6 b7c6 e1g1"
FEN = "rnbqkbnr/pppppppp/8/8/4P3/8/PPPP1PPP/RNBQKBNR b KQkq - 0 1"
SGF = "(;GM[1]FF[4]SZ[9]KM[6.5]RU[Japanese]PB[秀策]\n;B[ee];W[cg];B[];W[ai])\n"
GO_MOVES = "E5 C3 pass A1"


def read(module, text, **options):
    return list(module.read_games(io.BytesIO(text if isinstance(text, bytes) else text.encode()), **options))


def summary(module, text):
    return [game.error or " ".join(game.moves) for game in read(module, text)]


@pytest.mark.parametrize(
    "text",
    [
        PGN,
        "\ufeff" + PGN,
        PGN.replace("\n", "\r\n"),
        PGN.replace("\n", "\r"),
        PGN.lower(),
        PGN.upper(),
        PGN.encode("latin-1"),
        PGN.replace("\n\n", "\n"),
        PGN.replace("\n", "\n\n").replace(" 3.", "\n\n3."),
        PGN.replace("e5", "e5!? $1 {Also\n\n[%clk 0:01] 1. d4 (} (1... c5 2. Nf3 (2. c3) d6) ; Sf3\n"),
        PGN.replace("Nf3", "♘f3").replace("O-O", "0-0").replace(". ", "."),
        PGN.replace('Réti"]', 'Réti"] and friends'),
        MOVETEXT,
    ],
    ids=range(13),
)
def test_pgn_as_it_is_saved(text):
    assert summary(chess, text) == [CHESS_MOVES]
    assert summary(chess, text * 2) == [CHESS_MOVES] * 2


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (PGN.replace("Nc6", "Nc5"), "illegal san: 'Nc5'"),
        (PGN.replace("Nf3", "Sf3"), "cannot read the move 'Sf3'"),
        (PGN.replace("e5", "e5 {oops"), "no closing brace"),
        (PGN.replace("e5", "e5 (1... c5"), "no closing parenthesis"),
        ('[FEN "8/8/8 w - - 0 1"]\n' + PGN, "expected 8 rows"),
        ('[Variant "Atomic"]\n' + PGN, "variant atomic"),
        (TAGS + "Nf3 Nf6 Ng1 Ng8 " * 1001 + "\n", "limit of 4,000 plies"),
    ],
    ids=range(7),
)
def test_a_bad_pgn_game_is_named_and_the_next_is_read(bad, cause):
    first, error, last = summary(chess, f"{PGN}\n{bad}\n{PGN}")
    assert (first, last) == (CHESS_MOVES, CHESS_MOVES)
    assert cause in error


def test_pgn_from_a_chess960_position(tmp_path):
    path = tmp_path / "960.pgn"
    path.write_text(f'[Variant "Chess960"]\n[FEN "4k3/8/8/8/8/8/8/1R3KR1 w GB - 0 1"]\n{TAGS}1. O-O Kd8 *', "utf-8")
    (game,) = chess.read_games(path)
    assert (game.title, game.moves) == ("Réti (White) vs Lasker (Black)", ["f1g1", "e8d8"])
    assert [len(board.move_stack) for board in game.positions] == [0, 1, 2]


def test_fen_and_epd_lines():
    epd = FEN.removesuffix(" 0 1")
    lines = ["\ufeff# openings", FEN, "", f'{epd} bm c5; id "Sicilian";', "8/8 w", f'  "{FEN.replace(" b ", " B ")}"']
    first, second, bad, last = read(chess, "\r\n".join(lines))
    assert [game.positions[0].fen() for game in (first, second, last)] == [FEN] * 3
    assert (second.title, bad.error) == ("Sicilian", "expected a position in FEN or EPD, got '8/8 w'")


@pytest.mark.parametrize(
    "text",
    [
        SGF,
        "\ufeff" + SGF.replace("\n", "\r\n"),
        SGF.lower(),
        SGF.upper(),
        "Sent from my phone (see below):\n" + SGF.replace("B[]", "B[tt]"),
        SGF.replace(";W[cg]", "C[a \\] and (;B[aa\\]) :)](;W[cg]").replace("[ai])", "[ai])(;W[aa];B[bb]))"),
        SGF.replace("KM[6.5]", "KoMi[6,5]").replace(";W[cg]", " ;\n White [cg]"),
        SGF.replace("KM[6.5]", "KM[650]CA[Shift_JIS]C[表]").encode("shift_jis"),
    ],
    ids=range(8),
)
def test_sgf_as_it_is_saved(text):
    for game in (games := read(go, text * 2)):
        assert (game.error, game.title, game.moves) == (None, "秀策 (Black)", GO_MOVES.split())
        assert (game.positions[0].komi, game.positions[0].rules.scoring) == (6.5, "territory")
    assert len(games) == 2


def test_sgf_with_set_up_stones_and_a_board_that_is_not_square():
    (game,) = read(go, "(;SZ[7:5]HA[3]AB[aa:ab][ge];W[cc];AE[aa]AW[dd];W[ee])", rules="chinese")
    first, _, last = game.positions
    assert (first.size, first.turn, first.komi, first.rules.handicap_bonus) == ((5, 7), "white", 0.5, "N")
    assert last.stones == {"A4": "black", "G1": "black", "C3": "white", "D2": "white", "E1": "white"}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (SGF.replace("[cg]", "[ee]"), "move 2: White cannot play E5: the point is occupied"),
        (SGF.replace("[cg]", "[jj]"), "W[jj] is not on the 9x9 board"),
        (SGF[:-9], "damaged or cut short"),
        (SGF.replace("GM[1]", "GM[2]"), "not a game of Go"),
        (SGF.replace("6.5", "six"), "KM[six]"),
        (SGF.replace("SZ[9]", "SZ[99]"), "from 2 to 25"),
        (SGF.replace("Japanese", "Mine"), "unknown rules 'Mine'"),
    ],
    ids=range(7),
)
def test_a_bad_sgf_game_is_named_and_the_next_is_read(bad, cause):
    first, error, last = summary(go, SGF + bad + SGF)
    assert (first, last) == (GO_MOVES, GO_MOVES)
    assert cause in error


@pytest.mark.parametrize(("module", "text"), [(chess, PGN), (chess, FEN + "\n"), (go, SGF)], ids=["pgn", "fen", "sgf"])
def test_a_large_file_is_read_as_it_is_needed(module, text):
    file = io.BytesIO(text.encode() * 20_000)
    assert next(module.read_games(file)).positions
    assert file.tell() < 100_000
