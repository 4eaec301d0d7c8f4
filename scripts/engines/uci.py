#!/usr/bin/env python3
"""A UCI chess engine for Lc0 networks. It needs clpool's `chess` extra, and python-chess is under the GPL.

For a GUI, give the full path of Python as the command, and this script and its options as the arguments. The first
start with a network builds its kernels, so run it once by hand if the GUI gives up waiting.

`go` takes every limit in the UCI specification. `nodes` counts the nodes kept from the last move too, and `go nodes 1`
plays the network's likeliest move, which is how Maia is meant to be used. `depth` is the length of the principal
variation. After a bad `position`, the answer to `go` is 0000. The UCI options are Ponder and UCI_Chess960.
"""

import argparse
import gc
import itertools
import math
import sys
from collections.abc import Sequence

import chess
import trio
from mate import MateSearch
from search import Evaluate, Evaluation, Node, search

import clpool
from clpool.games.chess import encode, evaluate, play

MOVE_OVERHEAD = 0.05
"""Seconds that the clock may lose between this process and the GUI."""
NUMBERS = ("nodes", "depth", "mate", "movetime", "wtime", "btime", "winc", "binc", "movestogo")
COMMANDS = (
    "uci",
    "debug",
    "isready",
    "setoption",
    "register",
    "ucinewgame",
    "position",
    "go",
    "stop",
    "ponderhit",
    "quit",
)
GREETING = """id name clpool
id author the clpool authors
option name Ponder type check default false
option name UCI_Chess960 type check default false
uciok"""


class Position:
    """A board as the search wants it. Moves are text, as in UCI."""

    __slots__ = "board", "outcome"

    def __init__(self, board: chess.Board) -> None:
        self.board, quiet_plies = board, board.halfmove_clock
        self.outcome: float | None = None
        if not any(board.legal_moves):
            self.outcome = -1.0 if board.is_check() else 0.0
        elif quiet_plies >= 100 or board.is_insufficient_material() or (quiet_plies >= 8 and board.is_repetition()):
            self.outcome = 0.0

    def play(self, move: str) -> "Position":
        return Position(play(self.board, move))


def read_position(words: list[str], chess960: bool) -> chess.Board:
    """The arguments of `position`."""
    split = words.index("moves") if "moves" in words else len(words)
    if words[:1] not in (["startpos"], ["fen"]):
        raise ValueError("expected startpos or fen")
    board = chess.Board(" ".join(words[1:split]) if words[0] == "fen" else chess.STARTING_FEN, chess960=chess960)
    for move in words[split + 1 :]:
        board.push_uci(move)
    return board


def subtree(tree: Node | None, board: chess.Board) -> Node:
    """The part of an earlier search's tree that lies under `board`, or else a new tree."""
    old = tree.position.board if tree else None
    if old and (old.chess960, old.root(), old.move_stack) == (
        board.chess960,
        board.root(),
        board.move_stack[: len(old.move_stack)],
    ):
        for move in board.move_stack[len(old.move_stack) :]:
            tree = next((child for child in tree.children if child.move == move.uci()), None) if tree else None
        if tree and tree.position.outcome is None:
            return tree
    position = Position(board)
    position.outcome = None  # play on in a draw that the GUI has not claimed
    return Node(position)


def thinking_time(limits: dict[str, int], white_moves: bool) -> float:
    side, seconds = "w" if white_moves else "b", limits.get("movetime", math.inf) / 1000
    if f"{side}time" in limits:
        left, increment = limits[f"{side}time"] / 1000 - MOVE_OVERHEAD, limits.get(f"{side}inc", 0) / 1000
        seconds = min(seconds, left / max(1, limits.get("movestogo") or 30) + 0.8 * increment, left / 2)
    return max(0.0, seconds)


def principal_variation(root: Node) -> list[Node]:
    line = [root.best()]
    while line[-1].children:
        line.append(line[-1].best())
    return line


def say(line: str) -> None:
    print(line, flush=True)


class Go:
    """One `go` command, from its arrival to its `bestmove`. `board` is None after a bad `position`."""

    def __init__(self, words: list[str], board: chess.Board | None, new_game: bool) -> None:
        self.board, self.new_game = board, new_game
        self.limits = {name: int(text) for name, text in itertools.pairwise(words) if name in NUMBERS}
        self.infinite = "infinite" in words or not self.limits
        if self.infinite:
            self.limits = {}
        listed = words[words.index("searchmoves") :] if "searchmoves" in words else []
        self.only = [move for move in board.legal_moves if move.uci() in listed] if board else []
        self.stop = trio.CancelScope()
        self.ponderhit = trio.Event()
        self.abandoned = trio.Event()
        """Set once the GUI has moved on or gone, so that no `stop` is to be expected."""
        if "ponder" not in words:
            self.ponderhit.set()
        self.mate_line: list[chess.Move] | None = None
        self.started, self.inherited = 0.0, 0

    def abandon(self) -> None:
        self.abandoned.set()
        if self.infinite or not self.ponderhit.is_set():
            self.stop.cancel()

    async def run(self, root: Node | None, evaluate: Evaluate, options: argparse.Namespace) -> None:
        """Searches from `root`, which is None if there is no move to make."""
        if root:
            self.started, self.inherited = trio.current_time(), root.visits
            await search(root, evaluate, 1)  # it cannot be stopped: even with no time left, the move is a sound one
            only = {move.uci() for move in self.only}
            root.untried = [(prior, move) for prior, move in root.untried if not only or move in only]
        elif self.board:
            say(f"info depth 0 score {'mate 0' if self.board.is_check() else 'cp 0'}")
        with self.stop:
            if root:
                await self.think(root, evaluate, options)
            # UCI allows no answer before `stop` or `ponderhit`, even with nothing left to search.
            await (trio.sleep_forever() if self.infinite else self.ponderhit.wait())
        line = self.report(root) if root else ["0000"]
        say(f"bestmove {' ponder '.join(line[:2])}")

    async def think(self, root: Node, evaluate: Evaluate, options: argparse.Namespace) -> None:
        """Returns once any limit is reached."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.keep_time, nursery.cancel_scope)
            nursery.start_soon(self.watch, root, nursery.cancel_scope)
            if "mate" in self.limits:
                nursery.start_soon(self.find_mate, nursery.cancel_scope)
            visits = min(self.limits.get("nodes", math.inf), options.max_nodes)
            await search(root, evaluate, visits, tasks=options.tasks, leaves=options.leaves)
            if "mate" in self.limits and "nodes" not in self.limits:  # `find_mate` needs no room in the tree
                await self.abandoned.wait()
            nursery.cancel_scope.cancel()

    async def keep_time(self, thinking: trio.CancelScope) -> None:
        started = self.started
        if not self.ponderhit.is_set():
            await self.ponderhit.wait()
            started = trio.current_time()
        thinking.deadline = started + thinking_time(self.limits, self.board.turn)

    async def watch(self, root: Node, thinking: trio.CancelScope) -> None:
        depth = self.limits.get("depth", math.inf)
        for tick in itertools.count(1):
            await trio.sleep(0.05)
            line, mate = principal_variation(root), root.plies_to_mate
            is_deep = len(line) >= depth or (depth < math.inf and line[-1].position.outcome is not None)
            if is_deep or (mate is not None and mate % 2 == 1 and mate < 2 * self.limits.get("mate", 0)):
                thinking.cancel()
            elif tick % 10 == 0:
                self.report(root)

    async def find_mate(self, thinking: trio.CancelScope) -> None:
        """The tree follows likely moves, so it can miss a mate that this search finds."""
        self.mate_line = await MateSearch(self.board).attack(self.limits["mate"], self.only)
        if not self.mate_line:
            say(f"info string there is no mate in {self.limits['mate']}")
            await self.abandoned.wait()
        thinking.cancel()

    def report(self, root: Node) -> list[str]:
        """Prints the best line, and returns its moves."""
        best, *_ = nodes = principal_variation(root)
        line, seconds = [node.move for node in nodes], trio.current_time() - self.started
        if self.mate_line:
            line, score = [move.uci() for move in self.mate_line], f"mate {len(self.mate_line) // 2 + 1}"
        elif (plies := best.plies_to_mate) is not None:
            score = f"mate {'-' if plies % 2 else ''}{plies // 2 + 1}"
        else:
            value = min(max(best.value if best.visits else -root.value, -0.999), 0.999)
            # On the logistic scale where four pawns give odds of ten to one.
            score = f"cp {round(400 * math.log10((1 + value) / (1 - value)))}"
        say(
            f"info depth {len(line)} time {seconds * 1000:.0f} nodes {root.visits}"
            f" nps {(root.visits - self.inherited) / max(seconds, 1e-3):.0f} score {score} pv {' '.join(line)}"
        )
        return line


class Engine:
    """No command waits for a search, so `stop` and `isready` are always heard. Searches run one after another."""

    def __init__(self, pool: clpool.Pool, options: argparse.Namespace) -> None:
        self.pool, self.options = pool, options
        if (options.network or len(pool.networks) > 1) and options.network not in pool.networks:
            raise ValueError(f"expected --network to name one of {list(pool.networks)}")
        self.name = options.network or next(iter(pool.networks))
        self.board: chess.Board | None = self.checked(chess.Board())
        self.chess960 = self.new_game = False
        self.tree: Node | None = None
        self.unanswered: list[Go] = []

    def checked(self, board: chess.Board) -> chess.Board:
        encode(self.pool.networks[self.name], board)  # refuses an illegal position, and a network for another game
        return board

    async def evaluate(self, positions: Sequence[Position]) -> list[Evaluation]:
        answers = await evaluate(self.pool, [position.board for position in positions], network=self.name)
        return [(zip(x.policy.values(), x.policy, strict=True), x.win - x.loss) for x in answers]

    async def serve(self, commands: trio.MemoryReceiveChannel[list[str]]) -> None:
        async with trio.open_nursery() as nursery:
            async for command, *words in commands:
                try:
                    self.obey(command, words, nursery)
                except (ValueError, clpool.RequestError) as error:
                    say(f"info string bad {command}: {error}")
            for go in self.unanswered:
                go.abandon()

    def obey(self, command: str, words: list[str], nursery: trio.Nursery) -> None:
        match command:
            case "isready":
                say("readyok")
            case "setoption" if (option := " ".join(words).lower()).startswith("name uci_chess960 value "):
                self.chess960 = option.endswith("true")
            case "ucinewgame":
                self.board, self.new_game = chess.Board(chess960=self.chess960), True
            case "position":
                self.board = None  # after a bad one, `go` must not answer for the one before
                self.board = self.checked(read_position(words, self.chess960))
            case "go":
                new, self.new_game = Go(words, self.board, self.new_game), False
                if self.unanswered:
                    self.unanswered[-1].abandon()
                else:
                    nursery.start_soon(self.answer_all)
                self.unanswered.append(new)
            case "ponderhit":
                for go in self.unanswered:
                    go.ponderhit.set()
            case "stop" | "quit":
                for go in self.unanswered:
                    go.stop.cancel()

    async def answer_all(self) -> None:
        while self.unanswered:
            go, root = self.unanswered[0], None
            if go.board and any(go.board.legal_moves):
                root = subtree(None if go.new_game or go.only else self.tree, go.board)
            self.tree = None if go.only else root
            await go.run(root, self.evaluate, self.options)
            del self.unanswered[0]


async def listen(commands: trio.MemorySendChannel[list[str]]) -> None:
    """Answers `uci` itself, since a GUI does not wait long for that, and a first start builds kernels."""
    # Never closed, which would wait for the thread that reads.
    stdin = open(0, encoding="utf-8-sig", errors="replace", closefd=False)  # noqa: SIM115
    with commands:
        while line := await trio.to_thread.run_sync(stdin.readline, abandon_on_cancel=True):
            words = list(itertools.dropwhile(lambda word: word not in COMMANDS, line.split()))  # as UCI asks
            if words[:1] == ["uci"]:
                say(GREETING)
            elif words:
                commands.send_nowait(words)
            if words[:1] == ["quit"]:
                return


async def run(options: argparse.Namespace) -> None:
    send, commands = trio.open_memory_channel[list[str]](math.inf)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(listen, send)
        if options.connect:
            opening = clpool.connect(options.connect)
        else:
            opening = clpool.open_pool(options.weights, devices=options.devices)
        async with opening as pool:
            await Engine(pool, options).serve(commands)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--weights", metavar="NET", help="an Lc0 network, as .pb.gz or ONNX")
    source.add_argument("--connect", metavar="ADDRESS", help="a `clpool serve` that has one")
    parser.add_argument("--network", metavar="NAME", help="which of the server's networks")
    parser.add_argument("--devices", help="the local pool's devices (auto)")
    parser.add_argument("--tasks", type=positive, default=4, help="requests in flight (%(default)s)")
    parser.add_argument("--leaves", type=positive, default=8, help="positions in a request (%(default)s)")
    parser.add_argument("--max-nodes", type=positive, default=300_000, help="of about 9 KB each (%(default)s)")
    gc.set_threshold(50_000)  # by default, Python looks for cycles in the tree far more often than it is worth
    error: BaseException | None = None
    try:
        trio.run(run, parser.parse_args())
    except* KeyboardInterrupt:
        pass
    except* (clpool.Error, ValueError) as group:
        error = group
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error:  # not in the `except*`, where Python before 3.11.4 would wrap SystemExit in a group
        say(f"info string {error}")
        sys.exit(f"uci.py: {error}")


if __name__ == "__main__":
    main()
