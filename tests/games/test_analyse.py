"""`clpool analyse`, as a process, and the stream of games behind it."""

import gzip
import io
import itertools
import json

import pytest

pytest.importorskip("chess", reason="needs python-chess")
pytest.importorskip("chardet", reason="needs chardet")

import clpool
from clpool.games import Evaluation, chess, go
from clpool.games.analysis import Analyser
from clpool.games.mistakes import Mistake, find_mistakes
from tests.cli.command import clpool as run
from tests.cli.in_process import error_of
from tests.formats.katago_file import KataGoFile
from tests.games.records import CHESS_MOVES, FEN, PGN, SGF, read
from tests.games.test_archives import zipped
from tests.games.test_sgf import GIB
from tests.serve.servers import ServerThread
from tests.shared import network_path

NET = "builtin:chess-0x2"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("games")
    (folder / "kata.bin").write_bytes(KataGoFile().data)
    (folder / "empty").mkdir()
    texts = {
        "a.pgn": PGN + PGN.replace("a6", "a4") + PGN,
        "a.sgf": SGF + "(;SZ[21])",
        "a.fen": f"{FEN}\n" * 3,
        "no": "",
    }
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    return folder


@pytest.fixture(scope="module")
def connect(files):
    with ServerThread({"chess": NET, "go": files / "kata.bin"}) as server:
        yield "--connect", server.address


def test_json_has_every_position_of_the_good_games(files):
    done = run("analyse", NET, files / "a.pgn", "--json", "-d", "numpy", status=1)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(x["game"], x["ply"]) for x in lines] == [(game, ply) for game in (0, 2) for ply in range(10)]
    assert [x["move"] for x in lines[:10]] == [*CHESS_MOVES.split(), None]
    assert "game 1 (the 2nd in the file; Réti (White) vs Lasker (Black)): illegal san: 'a4'" in done.stderr
    net, boards = clpool.load(NET), next(chess.read_games(files / "a.pgn")).positions
    for line, x in zip(lines[10:], chess.decode(net, boards, net.reference(chess.encode(net, boards))), strict=True):
        assert line["policy"] == pytest.approx(x.policy, abs=1e-5)
        assert (line["win"], line["draw"], line["loss"]) == pytest.approx((x.win, x.draw, x.loss), abs=1e-5)


def test_the_table_and_the_chart_of_a_served_go_network(files, connect):
    pytest.importorskip("matplotlib", reason="needs the plot extra")
    done = run("analyse", "kata.bin", files / "a.sgf", *connect, "--top", 1, "--plot", files / "a.png", status=1)
    title, heading, *rows = done.stdout.strip().splitlines()
    assert (title, "Black's win rate" in heading, rows[5]) == (
        "Game 0: 秀策 (Black); komi 6.5, japanese rules",
        True,
        "Mistakes",
    )
    assert [row.split()[:3] for row in rows[:2]] == [["0", "Black", "E5"], ["1", "White", "C3"]]
    assert "game 1 (the 2nd in the file): the board is 21x21" in done.stderr
    assert (files / "a.png").read_bytes().startswith(b"\x89PNG")


def test_files_folders_and_archives_are_analysed_in_order_and_a_bad_one_costs_no_other(tmp_path, connect):
    (tmp_path / "club").mkdir()
    saved = {
        "club/a.sgf.gz": gzip.compress(SGF.replace("6.5", "3.75").encode()),
        "club/b.gib": GIB.encode(),
        "club/c.zip": zipped({"d.sgf": SGF.replace("Japanese", "Mine") + SGF.replace("Japanese", "AGA")}),
        "e.txt": SGF.encode(),
    }
    for name, data in saved.items():
        (tmp_path / name).write_bytes(data)
    paths = [tmp_path / name for name in ("club", "missing", "e.txt")]
    done = run("analyse", "go", *paths, *connect, "--json", status=1)
    firsts = [line for line in map(json.loads, done.stdout.splitlines()) if line["ply"] == 0]
    assert [(x["game"], x["file"], x["komi"], x["rules"]) for x in firsts] == [
        (0, str(tmp_path / "club/a.sgf.gz"), 7.5, "japanese"),
        (2, f"{tmp_path / 'club/c.zip'}/d.sgf", 6.5, "aga"),
        (3, str(tmp_path / "e.txt"), 6.5, "japanese"),
    ]
    for cause in (
        "b.gib: it is a Go record in the GIB format",
        "d.sgf: game 1 (the 1st in the file",
        "--rules",
        "missing",
    ):
        assert cause in done.stderr


def test_net_may_be_left_out_before_several_files(files):
    with ServerThread({"only": NET}) as server:
        done = run("analyse", files / "a.fen", files / "no", "--connect", server.address, status=1)
    assert done.stdout.split("\n")[1] == f"File {files / 'a.fen'}"
    assert "1 of the files could not be read" in done.stderr


def test_a_leela_zero_network_takes_only_the_usual_komi(tmp_path):
    (tmp_path / "a.sgf").write_text("(;KM[6.5])(;KM[0.5])")
    done = run("analyse", network_path("lz-0k.txt.gz"), tmp_path / "a.sgf", "-d", "numpy", "--json", status=1)
    assert [json.loads(done.stdout)[key] for key in ("game", "komi", "rules")] == [0, None, None]
    assert "the komi is 0.5, but" in done.stderr


def test_a_mistake_is_what_a_move_loses_against_the_best_of_the_likeliest():
    (game,) = read(go, "(;SZ[9];B[ai];W[bi];B[ci];W[di])")
    policies = ["E5 F5 G5 H5 A1", "B1 E5", "E5 C1", "E5 D1", "E5"]
    evaluations = [Evaluation(dict.fromkeys(moves.split(), 0.2), 0.5, 0, 0.5) for moves in policies]
    # The mover's chances to win and to draw after each move. H5 is too unlikely to count, B1 is the first choice, C1
    # gains, and D1 loses too little.
    after = {"A1": (0.1, 0.2), "B1": (0, 0), "C1": (0.9, 0), "D1": (0.48, 0), "E5": (0.5, 0), "F5": (0.6, 0.1)}
    after |= {"G5": (0.3, 0), "H5": (1, 0)}

    def evaluate(moves):
        return [Evaluation({}, 1 - win - draw, draw, win) for win, draw in map(after.get, moves)]

    assert find_mistakes(game, evaluations, lambda _, move: move, evaluate) == [Mistake(0, "F5", pytest.approx(0.45))]


def test_the_table_lists_a_missed_mate(tmp_path):
    (tmp_path / "a.pgn").write_text("1. e4 e5 2. Bc4 Nc6 3. Qh5 Nf6 4. Qh3")
    maia = network_path("maia-1500.pb.gz")
    mistakes = run("analyse", maia, tmp_path / "a.pgn", "-d", "numpy").stdout.partition("Mistakes\n")[2].splitlines()
    with clpool.BlockingPool(maia, devices="numpy") as pool:
        reply = chess.evaluate(pool, next(chess.read_games(tmp_path / "a.pgn")).positions[-1])
    assert mistakes[0] == f"   6  White    Qh3     loses {reply.win + reply.draw / 2:.1%} against Qxf7#"


def test_lone_positions_share_a_heading(files, connect):
    heading, *rows = run("analyse", "chess", files / "a.fen", *connect).stdout.strip().splitlines()
    assert heading.startswith("game  to move  White's win rate")
    assert [row.split()[:2] for row in rows] == [[str(game), "Black"] for game in range(3)]


def test_a_wrong_argument_is_named(files, connect):
    for arguments, cause in [
        (("chess", files / "a.sgf"), f"has games of Go, but {NET} is a chess network"),
        (("go", files / "a.pgn"), "has games of chess"),
        (("go", files / "empty"), "has no file whose name ends in .sgf"),
        (("go", files / "no"), "has no games: expected SGF"),
        ((files / "a.pgn",), "name one of the server's networks ['chess', 'go']"),
    ]:
        assert cause in error_of("analyse", *arguments, *connect)


def test_an_endless_stream_is_answered_in_shared_requests():
    sizes, (game,) = [], chess.read_games(io.BytesIO(FEN.encode()))
    with clpool.BlockingPool(NET, devices="numpy") as pool:

        def submit(inputs):
            sizes.append(len(inputs["planes"]))
            return pool.submit(inputs)

        analyser = Analyser(pool.networks["default"], chess.encode, chess.decode, submit)
        answers = list(itertools.islice(analyser.analyse(itertools.repeat(game)), 300))
    assert ([x.number for x in answers], sizes) == (list(range(300)), [256] * 3)
