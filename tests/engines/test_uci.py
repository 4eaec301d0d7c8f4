"""The chess engine: against Lc0's own moves, under python-chess's UCI client, and command by command."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.engines.scripts import ENGINES
from tests.serve.servers import ServerThread
from tests.shared import SHARED, network_path

pytest.importorskip("chess", reason="needs python-chess")

import chess
import chess.engine
import uci
from mate import MateSearch

COMMAND = [sys.executable, str(ENGINES / "uci.py")]
NET = "builtin:chess-1x16"
MATE_IN_TWO = "kbK5/pp6/1P6/8/8/8/8/R7 w - - 0 1"


def golden(name):
    network_path(name)
    with np.load(SHARED / "golden" / f"{name.split('.')[0]}.npz") as arrays:
        return dict(arrays)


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


@pytest.mark.parametrize("name", ["maia-1500.pb.gz", "maia-1500.onnx", "meangirl-8.pb.gz"])
def test_one_node_gives_lc0s_move(name):
    games = golden(name)
    script = "".join(f"ucinewgame\nposition startpos moves {moves}\ngo nodes 1\n" for moves in games["meta.moves"])
    status, lines, _ = talk(script, "--weights", network_path(name), "--devices", "numpy")
    assert (status, [line.split()[1] for line in lines if line.startswith("bestmove")]) == (0, list(games["meta.best"]))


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


class Dialogue:
    def __init__(self, process):
        self.process = process

    def until(self, start, *commands):
        """Sends the commands, and returns the lines up to the first that starts so."""
        print(*commands, sep="\n", file=self.process.stdin, flush=True)
        lines = []
        while not (lines and lines[-1].startswith(start)):
            lines.append(self.process.stdout.readline())
            assert lines[-1], lines
        return "".join(lines)

    def is_silent(self, *commands):
        """Whether the engine keeps its move to itself through several round trips."""
        return "bestmove" not in "".join(self.until("readyok", *sent, "isready") for sent in [commands, *[()] * 20])


@pytest.fixture(scope="module")
def gui(server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *server], **pipes) as process:
        yield Dialogue(process)


def test_ponderhit_starts_the_clock_and_does_not_stop_the_search(gui):
    assert "bestmove" not in gui.until("info", "position startpos moves e2e4", "go ponder movetime 200")
    started = time.monotonic()
    gui.until("bestmove", "ponderhit")
    assert time.monotonic() - started >= 0.2
    assert gui.is_silent("ucinewgame", "go ponder nodes 1")
    assert "nodes 1 " in gui.until("bestmove", "ponderhit")


def test_an_infinite_search_of_a_finished_game_waits_for_stop(gui):
    assert gui.is_silent("position startpos moves f2f3 e7e5 g2g4 d8h4", "go infinite")
    assert gui.until("bestmove", "stop") == "bestmove 0000\n"


@pytest.mark.parametrize("search", ["go infinite", "go movetime 600000"])
def test_a_new_game_during_a_search_blocks_neither_isready_nor_stop(gui, search):
    assert gui.is_silent("position startpos moves e2e4", search, "ucinewgame", "position startpos")
    move = gui.until("bestmove", "unknown stop").splitlines()[-1].split()[1]
    assert move[1] in "78"  # Black's


def test_go_mate_ends_with_a_mate_or_with_stop(gui):
    answer = gui.until("bestmove", f"position fen {MATE_IN_TWO}", "go mate 2")
    assert ("score mate 2 pv a1a6 " in answer, "bestmove a1a6 ponder " in answer) == (True, True)
    assert "bestmove" not in gui.until("info string there is no mate in 1", "position startpos", "go mate 1")
    assert "bestmove" not in gui.until("info depth")
    assert "score cp" in gui.until("bestmove", "stop")


async def test_the_exhaustive_search_finds_the_shortest_mate_and_no_stalemate():
    board = chess.Board("r5rk/5p1p/5R2/4B3/8/8/7P/7K w - - 0 1")
    assert await MateSearch(board).attack(2) is None
    line = await MateSearch(board).attack(4)
    assert (len(line), board.variation_san(line)[:7], board.variation_san(line)[-1]) == (5, "1. Ra6+", "#")
    stalemates = chess.Board("7k/8/8/6Q1/8/8/8/K7 w - - 0 1")
    assert await MateSearch(stalemates).attack(2, [chess.Move.from_uci("g5g6")]) is None


def test_the_tree_proves_mates_for_either_side(engine):
    board = chess.Board(MATE_IN_TWO)
    sacrifice = chess.Move.from_uci("a1a6")
    found = engine.analyse(board, chess.engine.Limit(nodes=1500), root_moves=[sacrifice])
    assert found["score"].white().mate() == 2
    board.push(sacrifice)
    assert engine.analyse(board, chess.engine.Limit(nodes=1500))["score"].black().mate() == -1


def test_chess960_castling(engine):
    board, castling = chess.Board("4k3/8/8/8/8/8/8/1R3KR1 w GB - 0 1", chess960=True), chess.Move.from_uci("f1b1")
    assert engine.play(board, chess.engine.Limit(nodes=20), root_moves=[castling]).move == castling


def test_bad_commands_are_named_and_the_engine_goes_on(gui):
    for command, cause in [
        ("position startpos moves e2e5", "bad position: illegal uci: 'e2e5'"),
        ("position fen 8/8/8/8/8/8/8/8 w - - 0 1", "not a legal position"),
        ("go nodes x", "bad go"),
    ]:
        answer = gui.until("bestmove", "nonsense", command, "go nodes 1")
        assert (cause in answer, answer.endswith("bestmove 0000\n")) == (True, True)
    drawn = "position startpos moves" + " g1f3 g8f6 f3g1 f6g8" * 2
    assert chess.Board().parse_uci(gui.until("bestmove", drawn, "go wtime -5 btime 0").splitlines()[-1].split()[1])


def test_a_byte_order_mark_does_not_hide_the_first_command(server):
    status, lines, _ = talk("\ufeffuci\r\nisready\r\n", *server)
    assert (status, lines[-2:]) == (0, ["uciok", "readyok"])


@pytest.mark.posix
def test_ctrl_c_ends_it_quietly(server):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *server], text=True, **pipes) as process:
        print("go nodes 1", file=process.stdin, flush=True)
        assert any(line.startswith("bestmove") for line in process.stdout)
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), "Traceback" in process.stderr.read()) == (0, False)


def test_the_wrong_network_is_refused(server):
    for arguments, cause in [
        ((*server[:3], "go"), "not a chess network"),
        (server[:2], "--network"),
        (("--weights", "missing.pb.gz"), "missing.pb.gz"),
    ]:
        status, _, errors = talk("uci\n", *arguments)
        assert (status, cause in errors, "Traceback" in errors) == (1, True, False)
