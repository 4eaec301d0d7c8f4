"""SGF as programs save it reads like a clean file, and a bad game is refused without costing the others."""

import io
import random

import pytest

pytest.importorskip("chardet", reason="needs chardet")

from clpool.games import go
from clpool.games.go.rules import name_of, rules_named
from tests.games.records import GO_MOVES, SGF, numbered, read, summary

FOX = "AP[GNU Go:3.8]AP[foxwq]"
GIB = "\\HS\r\n\\[GAMEBLACKNAME=one (3D)\\]\r\n\\HE\r\n\\GS\r\nSTO 0 2 1 15 3\r\n\\GE\r\n"
NGF = "Rated game\n19\none 7D\ntwo 5D\nhere\n0\n0\n6\n20200102 [09:51]\n5\nWhite wins\n1\nPMABBQEEQ\n"


@pytest.mark.parametrize(
    "saved",
    numbered(
        [
            SGF,
            "\ufeff" + SGF.replace("\n", "\r\n"),
            SGF.encode("utf-16"),
            SGF.lower(),
            SGF.upper(),
            "Sent from my phone (see below):\n" + SGF.replace("B[]", "B[tt]") + "Bye ;)\n",
            SGF.replace(";W[cg]", "C[a \\] and (;B[aa\\]) :)](;W[cg]").replace("[ai])", "[ai])(;W[aa];B[bb]))"),
            SGF.replace(";W[cg]", "C[one [2d]: too slow\ntwo [3k] thinks [so].];W[cg]"),
            SGF.replace(";W[cg]", "C[oh :-\\];W[cg]").replace("[ai]", "[ai]C[:-\\\\]"),
            SGF.replace("KM[6.5]", "KoMi[6,5]").replace(";W[cg]", " ;\n White [cg]"),
            SGF.replace("KM[6.5]", "KM[650]CA[Shift_JIS]C[表]").encode("shift_jis"),
            SGF.replace("Japanese", "Japanese 1989"),
            SGF.replace("(;GM[1]FF[4]", "(\r\nTE[本因坊戦]\r\nGK[1]").replace("KM[6.5]", "KO[黒6目半]").encode("cp932"),
        ]
    ),
)
def test_sgf_as_it_is_saved(saved):
    for game in (games := read(go, saved * 2)):
        assert (game.error, game.title, game.moves) == (None, "秀策 (Black)", GO_MOVES.split())
        first = game.positions[0]
        assert (first.size, first.komi, first.rules.scoring) == ((9, 9), 6.5, "territory")
    assert len(games) == 2


def test_each_game_of_a_collection_has_its_own_encoding():
    players = [
        ("髙尾紳路", "CA[Shift_JIS]", "cp932"),  # the first three need the superset of what they declare
        ("朴廷桓誠", "CA[gb2312]", "gbk"),
        ("똠방", "CA[EUC-KR]", "cp949"),
        ("聂卫平", "CA[gb2312]", "utf-8"),
        ("聂卫平", "CA[UTF-8]", "gbk"),
        ("René", "CA[no-such-set]", "utf-8"),
        ("Иван", "CA[KOI8-R]", "koi8-r"),
        ("井山裕太", "", "cp932"),
        ("聂卫平", "", "gbk"),
        ("이세돌", "", "cp949"),
        ("André Müller", "", "latin-1"),
        ("José", "", "latin-1"),
    ]
    saved = [f"(;GM[1]{charset}PB[{name}]{';B[];W[]' * 30})".encode(encoding) for name, charset, encoding in players]
    assert [game.title for game in read(go, b"".join(saved))] == [f"{name} (Black)" for name, *_ in players]


@pytest.mark.parametrize("encoding", ["cp932", "gbk", "cp950"])
@pytest.mark.parametrize("charset", ["", "CA[ISO-8859-1]"])
def test_no_second_byte_of_a_character_swallows_a_property(encoding, charset):
    pairs = [bytes([first, second]) for first in range(0x81, 0xFF, 5) for second in b"[\\]"]
    characters = [x for pair in pairs if len(x := pair.decode(encoding, "replace")) == 1 and x != "\ufffd"]
    assert len(characters) > 20
    for x in characters:
        saved = f"(;GM[1]{charset}GN[{x}]SZ[9]PB[{x}{x}]KM[5];B[ee]C[{x}];W[cc]C[{x}](;B[gg]C[{x}])(;B[aa]C[{x}]))"
        (game,) = read(go, saved.encode(encoding))
        assert (game.error, game.moves) == (None, ["E5", "C7", "G3"]), x
        assert (game.positions[0].size, game.positions[0].komi) == ((9, 9), 5)


def test_games_that_sgfmill_writes_come_back():
    sgf = pytest.importorskip("sgfmill.sgf", reason="needs sgfmill")
    rng = random.Random(0)
    for _ in range(50):
        game, position, moves = sgf.Sgf_game(9), go.Position(9), []
        for _ in range(12):
            moves.append(rng.choice(position.legal_moves[:-1]))
            parent = game.get_last_node()
            for point in [(int(moves[-1][1]) - 1, "ABCDEFGHJ".index(moves[-1][0])), None][: rng.randint(1, 2)]:
                node = parent.new_child()
                node.set_move(position.turn[0], point)
                node.set("C", "".join(rng.choices(["[2d]", ";B[aa]", "\\", "]", "(", ")", "\n", "表", " "], k=6)))
            position = position.play(moves[-1])
        assert summary(go, game.serialise()) == [" ".join(moves)]


@pytest.mark.parametrize(
    ("properties", "komi"),
    [
        (f"KM[50]HA[2]RU[Japanese]{FOX}", 0.5),
        (f"KM[50]RU[Chinese]{FOX}", 1),
        (f"KM[375]RU[Chinese]{FOX}", 7.5),
        (f"KM[-325]RU[Chinese]{FOX}", -6.5),
        (f"KM[450]RU[Japanese]{FOX}", 4.5),
        (f"KM[6.5]{FOX}", 6.5),
        (f"KM[0]HA[0]RU[Japanese]{FOX}", 6.5),
        (f"KM[0]HA[0]RU[Chinese]{FOX}", 7.5),
        (f"KM[0]HA[0]RU[Japanese]RE[B+2]{FOX}", 0),
        (f"KM[0]HA[1]RU[Japanese]{FOX}", 0),
        ("KM[0]", 0),
        ("KM[50]", 50),
        ("KM[750]", 7.5),
        ("KM[3.75]", 7.5),
        ("KM[6.5]KM[6.50]", 6.5),
        ("KO[5.5]", 5.5),
        ("KO[5目半]", 5.5),
        ("KO[dd]", 7.5),
        ("HA[1]", 0.5),
        ("AB[dd][pp]", 0.5),
        ("KM[]RU[Korean]", 6.5),
    ],
    ids=ascii,
)
def test_the_komi_is_in_points(properties, komi):
    (game,) = read(go, f"(;{properties})")
    assert game.positions[0].komi == komi


def test_set_up_stones_and_a_board_that_is_not_square():
    (game,) = read(go, "(;SZ[7:5]HA[3]AB[aa:ab][ge];W[cc];AE[aa]AW[dd];W[ee])", rules="chinese")
    first, _, last = game.positions
    assert (first.size, first.turn, first.komi, first.rules.handicap_bonus) == ((5, 7), "white", 0.5, "N")
    assert last.stones == {"A4": "black", "G1": "black", "C3": "white", "D2": "white", "E1": "white"}


@pytest.mark.parametrize(
    ("bad", "cause", "line"),
    numbered(
        [
            (SGF.replace("[cg]", "[ee]"), "move 2: White cannot play E5: the point is occupied", 2),
            (SGF.replace("[cg]", "[jj]"), "W[jj] is not on the 9x9 board", 2),
            (SGF.replace("[cg]", "[][cg]"), "expected one point in W[][cg]", 2),
            (
                SGF.replace(";B[ee]", "AW[ab][ba];B[aa]"),
                "suicide under japanese rules; choose the rules with --rules",
                2,
            ),
            (SGF[:-9], "damaged or cut short", 2),
            (SGF[:-2], "the closing parenthesis is missing", 2),
            (SGF.replace(";W[cg]", "C[open;W[cg]"), "the value before this property is not closed", 2),
            (SGF.replace("FF[4]", "FF[4]\\r\\n"), "the value before this property is not closed", 1),
            (SGF.replace(";W[cg]", ");W[cg]"), "a move is outside the game's parentheses", 2),
            (SGF.replace(";W[cg]", ")(;W[cg]") + ")", "a variation follows the game's closing parenthesis", 2),
            (SGF.replace(";W[cg]", "(;W[aa]);W[cg]"), "unexpected text", 2),
            (SGF.replace("GM[1]", "GM[2]"), "not a game of Go", 1),
            (SGF.replace("6.5", "six"), "KM[six]; give the komi with --komi", 1),
            (SGF.replace("6.5", "999"), "KM[999]", 1),
            (SGF.replace("KM[6.5]", "KM[0]KM[6.5]"), "KM[0]KM[6.5]", 1),
            (SGF.replace("SZ[9]", "SZ[99]"), "from 2 to 25", 1),
            (SGF.replace("SZ[9]", "SZ[19]SZ[9]"), "SZ[19][9]", 1),
            (SGF.replace("SZ[9]", "SZ[9]PL[x]"), "PL[x]", 1),
            (SGF.replace(";B[ee]", "HA[2]"), "no AB property places it", 2),
            (SGF.replace("Japanese", "Mine"), "choose the rules with --rules", 1),
        ]
    ),
)
def test_a_bad_game_is_refused_with_its_line_and_the_next_is_read(bad, cause, line):
    first, error, last = summary(go, SGF + bad + SGF)
    assert (first, last) == (GO_MOVES, GO_MOVES)
    assert cause in error
    assert f"(line {2 + line}" in error


def test_a_game_that_is_cut_anywhere_is_never_read_in_part():
    saved = SGF.replace(";W[cg]", "C[a [b\\] (c)](;W[cg]").replace("[ai])", "[ai])(;W[aa]))").strip()
    for end in range(len("(;GM["), len(saved)):
        (game,) = read(go, saved[:end])
        assert "damaged or cut short" in game.error


@pytest.mark.parametrize(("saved", "name"), [(GIB, "GIB"), (NGF, "NGF"), ("[Header]\nVer=UGF3", "UGF")], ids=range(3))
def test_another_format_is_named(saved, name):
    assert summary(go, saved) == [f"it is a Go record in the {name} format: convert it to SGF"]


def test_a_large_file_is_read_as_it_is_needed():
    file = io.BytesIO(SGF.encode() * 20_000)
    assert next(go.read_games(file)).positions
    assert file.tell() < 100_000


def test_the_name_that_is_shown_for_rules_gives_them_back():
    unnamed = go.Rules(ko="situational", tax="seki", button=True, handicap_bonus="N-1")
    assert (name_of(rules_named("Korean")), rules_named(name_of(unnamed))) == ("japanese", unnamed)
