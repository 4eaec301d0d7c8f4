"""`clpool analyse`, as a process, and the stream of games behind it."""

import io
import itertools
import json

import pytest

pytest.importorskip("chess", reason="needs python-chess")
pytest.importorskip("sgfmill", reason="needs sgfmill")

import clpool
from clpool.games import chess
from clpool.games.analysis import Analyser
from tests.cli.command import clpool as run
from tests.formats.katago_file import KataGoFile
from tests.games.test_files import CHESS_MOVES, FEN, PGN, SGF
from tests.serve.servers import ServerThread

NET = "builtin:chess-0x2"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("games")
    (folder / "kata.bin").write_bytes(KataGoFile().data)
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
    assert (title, "Black's win rate" in heading, rows[5]) == ("Game 0: 秀策 (Black)", True, "Largest swings")
    assert [row.split()[:3] for row in rows[:2]] == [["0", "Black", "E5"], ["1", "White", "C3"]]
    rates = [float(row.split()[-4].rstrip("%")) for row in rows[:5]]
    largest = max(abs(after - before) for before, after in itertools.pairwise(rates))
    ply = int(rows[6].split()[0])
    assert abs(rates[ply + 1] - rates[ply]) == pytest.approx(largest, abs=0.21)
    assert "game 1 (the 2nd in the file): the board is 21x21" in done.stderr
    assert (files / "a.png").read_bytes().startswith(b"\x89PNG")


def test_lone_positions_share_a_heading(files, connect):
    heading, *rows = run("analyse", "chess", files / "a.fen", *connect).stdout.strip().splitlines()
    assert heading.startswith("game  to move  White's win rate")
    assert [row.split()[:2] for row in rows] == [[str(game), "Black"] for game in range(3)]


def test_a_mistake_is_named(files, connect):
    for arguments, cause in [
        (("chess", files / "a.sgf"), f"has games of Go, but {NET} is a chess network"),
        (("go", files / "a.pgn"), "has games of chess"),
        (("go", files / "no"), "has no games: expected SGF"),
        ((files / "a.pgn",), "name one of the server's networks ['chess', 'go']"),
    ]:
        assert cause in run("analyse", *arguments, *connect, status=1).stderr


def test_an_endless_stream_is_answered_in_shared_requests():
    sizes, (game,) = [], chess.read_games(io.BytesIO(FEN.encode()))
    with clpool.BlockingPool(NET, devices="numpy") as pool:

        def submit(inputs):
            sizes.append(len(inputs["planes"]))
            return pool.submit(inputs)

        analyser = Analyser(pool.networks["default"], chess.encode, chess.decode, submit)
        answers = list(itertools.islice(analyser.analyse(itertools.repeat(game)), 300))
    assert ([x.number for x in answers], sizes) == (list(range(300)), [256] * 3)
