"""The chess engine: against Lc0's own encoding and moves, and under python-chess's UCI client."""

import subprocess
import sys
import time

import lc0
import numpy as np
import pytest

from clpool.formats.lc0 import policy as lc0_policy
from tests.engines.scripts import ENGINES
from tests.serve.servers import ServerThread
from tests.shared import SHARED, network_path

pytest.importorskip("chess", reason="needs python-chess")

import chess
import chess.engine
import uci

COMMAND = [sys.executable, str(ENGINES / "uci.py")]
NET = "builtin:chess-1x16"


def golden(name):
    network_path(name)
    with np.load(SHARED / "golden" / f"{name.split('.')[0]}.npz") as arrays:
        return dict(arrays)


def planes(command):
    return uci.read_position(command.split()).position.planes()


def talk(script, *arguments):
    done = subprocess.run([*COMMAND, *arguments], input=script, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout.splitlines(), done.stderr


@pytest.fixture(scope="module")
def server():
    with ServerThread({"chess": NET, "go": "builtin:go5-1x8"}) as server:
        yield "--connect", server.address, "--network", "chess"


@pytest.fixture(scope="module")
def engine():
    with chess.engine.SimpleEngine.popen_uci([*COMMAND, "--weights", NET], timeout=120) as engine:
        engine.ping()
        yield engine
        engine.quit()
        assert engine.returncode.result(60) == 0


def test_the_planes_are_lc0s():
    games = golden("maia-1500.pb.gz")
    np.testing.assert_array_equal(
        [planes(f"startpos moves {moves}") for moves in games["meta.moves"]], games["in.planes"]
    )


@pytest.mark.parametrize("name", ["maia-1500.pb.gz", "maia-1500.onnx", "meangirl-8.pb.gz"])
def test_one_node_gives_lc0s_move(name):
    games = golden(name)
    script = "".join(f"ucinewgame\nposition startpos moves {moves}\ngo nodes 1\n" for moves in games["meta.moves"])
    status, lines, _ = talk(script, "--weights", network_path(name), "--devices", "numpy")
    assert (status, [line.split()[1] for line in lines if line.startswith("bestmove")]) == (0, list(games["meta.best"]))


def test_the_planes_of_black_of_a_repetition_and_of_a_fen():
    x = planes("startpos moves e2e4")
    assert (x[0, 1].all(), x[6, 4, 4], x[13 + 6, 6, 4], x[26:104].any(), x[104:109].all()) == (True, 1, 1, False, True)
    x = planes("startpos moves g1f3 g8f6 f3g1 f6g8")
    assert (x[12].all(), x[25].any(), x[108].any(), x[109, 0, 0]) == (True, False, False, 4)
    x = planes("fen 4k2r/8/8/3pP3/8/8/8/R3K3 w Qk d6 0 9")
    assert x[104:108, 0, 0].tolist() == [1, 0, 0, 1]
    assert [np.argwhere(x[13 * past + 6]).tolist() for past in range(8)] == [[[4, 3]]] + [[[6, 3]]] * 7


def test_the_policy_order_is_the_readers():
    assert [lc0.policy_index(*move, True) for move in lc0_policy.moves()] == list(range(1858))
    position = uci.read_position(["fen", "r3k3/8/8/8/8/8/p7/7K", "b", "q", "-", "0", "1"]).position
    for index, move in [(97, "e8c8"), (1401, "a2a1n"), (1792, "a2a1q")]:
        assert max(position.priors(np.eye(1858)[index]), key=lambda pair: pair[0])[1].uci() == move


def test_a_game_on_the_clock_keeps_its_tree_and_plays_legal_moves(engine):
    board = chess.Board()
    clock = chess.engine.Limit(white_clock=1, black_clock=1, white_inc=0.01, black_inc=0.01)
    for _ in range(8):
        board.push(engine.play(board, clock).move)  # the client refuses an illegal one
    assert engine.analyse(board, chess.engine.Limit(nodes=300))["nodes"] == 300
    board.push(engine.play(board, chess.engine.Limit(nodes=300)).move)
    assert engine.analyse(board, chess.engine.Limit(nodes=1))["nodes"] > 1


def test_it_finds_a_mate_and_obeys_searchmoves(engine):
    board = chess.Board("6k1/5ppp/8/8/8/8/8/R5K1 w - - 0 1")
    found = engine.analyse(board, chess.engine.Limit(nodes=400))
    assert (found["pv"][0].uci(), found["score"].white().mate()) == ("a1a8", 1)
    only = chess.Move.from_uci("g1f1")
    assert engine.play(board, chess.engine.Limit(nodes=50), root_moves=[only]).move == only
    assert engine.analyse(chess.Board(), chess.engine.Limit(depth=3))["depth"] >= 3


def test_movetime_is_used_and_stop_ends_an_endless_search(engine):
    started = time.monotonic()
    engine.play(chess.Board(), chess.engine.Limit(time=0.3))
    assert time.monotonic() - started >= 0.3
    with engine.analysis(chess.Board()) as analysis:
        assert analysis.get()["nodes"] > 0
        analysis.stop()
        assert analysis.wait().move in chess.Board().legal_moves


@pytest.mark.parametrize(
    ("limits", "white", "seconds"),
    [
        ({"wtime": 30_050, "btime": 10}, True, 1.0),
        ({"wtime": 30_050, "btime": 10, "binc": 5000}, False, 0.0),
        ({"wtime": 2050, "movestogo": 1}, True, 1.0),
        ({"btime": 30_050, "binc": 1000, "movetime": 9000}, False, 1.8),
    ],
)
def test_the_clock_is_never_overdrawn(limits, white, seconds):
    assert uci.thinking_time(limits, white) == pytest.approx(seconds)


def test_bad_commands_are_named_and_the_engine_goes_on(server):
    script = [
        "position startpos moves e2e5",
        "go nodes 1",
        "position fen 8/8/8/8/8/8/8/8 w - - 0 1",
        "nonsense",
        "position startpos moves f2f3 e7e5 g2g4 d8h4",
        "go nodes x",
        "go movetime 0",
        "position startpos moves" + " g1f3 g8f6 f3g1 f6g8" * 2,
        "go wtime -5 btime 0",
    ]
    status, lines, _ = talk("\r\n".join(script), *server)
    starts = [
        "bad position: illegal uci: 'e2e5'",
        "0000",
        "not a legal position",
        "bad go",
        "0000",
        "depth",
        "bestmove",
    ]
    assert (status, len(lines)) == (0, len(starts))
    assert [start for start, line in zip(starts, lines, strict=True) if start not in line] == []
    assert chess.Board().parse_uci(lines[-1].split()[1])


def test_a_byte_order_mark_does_not_hide_the_first_command(server):
    status, lines, _ = talk("\ufeffuci\r\nisready\r\n", *server)
    assert (status, lines[-2:]) == (0, ["uciok", "readyok"])


def test_the_wrong_network_is_refused(server):
    for arguments, cause in [
        ((*server[:3], "go"), "not an Lc0 network"),
        (server[:2], "--network"),
        (("--weights", "missing.pb.gz"), "missing.pb.gz"),
    ]:
        status, _, errors = talk("uci\n", *arguments)
        assert (status, cause in errors, "Traceback" in errors) == (1, True, False)
