#!/usr/bin/env python3
"""Plays random games under random rules, and compares clpool's answer for every position with KataGo's own."""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import clpool
from clpool.games import Evaluation, go

TOLERANCE = 1e-3
COLUMNS = "ABCDEFGHJKLMNOPQRST"
CONFIG = """rules = tromp-taylor
numSearchThreads = 1
logAllGTPCommunication = false
logSearchInfo = false
logToStderr = false
"""


class KataGo:
    def __init__(self, program: str, network: str, folder: Path, encore: bool) -> None:
        (config := folder / f"{encore}.cfg").write_text(f"{CONFIG}preventCleanupPhase = {str(not encore).lower()}\n")
        command = [program, "gtp", "-model", network, "-config", config]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)

    def ask(self, command: str) -> list[str]:
        print(command, file=self.process.stdin, flush=True)
        words = []
        while line := self.process.stdout.readline().split():
            words += line
        if words[:1] != ["="]:
            sys.exit(f"KataGo answered {command!r} with {' '.join(words)!r}")
        return words[1:]

    def start(self, position: go.Position) -> None:
        rules, (height, width) = position.rules, position.size
        options = {name: getattr(rules, name).upper() for name in ("ko", "scoring", "tax")}
        options |= {"suicide": rules.suicide, "hasButton": rules.button, "friendlyPassOk": rules.friendly_pass}
        self.ask(f"rectangular_boardsize {width} {height}")
        self.ask(f"kata-set-rules {json.dumps({**options, 'whiteHandicapBonus': rules.handicap_bonus})}")
        self.ask("clear_board")
        if position.stones:
            self.ask(f"set_free_handicap {' '.join(position.stones)}")
        self.ask(f"komi {position.komi}")

    def difference(self, position: go.Position, ours: Evaluation) -> float:
        """The largest in any probability, in the ownership, or in the lead over 20. Other legal moves give infinity."""
        words, (height, width) = self.ask("kata-raw-nn 0"), position.size

        def numbers(name: str, count: int = 1) -> np.ndarray:
            return np.array(words[words.index(name) + 1 :][:count], float)

        moves = [f"{column}{row}" for row in range(height, 0, -1) for column in COLUMNS[:width]]
        policy = zip([*moves, "pass"], [*numbers("policy", len(moves)), *numbers("policyPass")], strict=True)
        legal = {move: probability for move, probability in policy if not math.isnan(probability)}
        if legal.keys() != ours.policy.keys():
            return math.inf
        white = position.turn == "white"
        sign = 1 if white else -1
        gaps = [
            [legal[move] - ours.policy[move] for move in legal],
            numbers("whiteWin" if white else "whiteLoss") - ours.win,
            (numbers("whiteLead") - sign * ours.lead) / 20,
            numbers("whiteOwnership", len(moves)) - sign * ours.ownership.ravel(),
        ]
        return float(np.abs(np.concatenate(gaps)).max())


def random_start(rng: random.Random) -> go.Position:
    area = rng.random() < 0.5
    rules = go.Rules(
        ko=rng.choice(["simple", "positional", "situational"]),
        scoring="area" if area else "territory",
        tax=rng.choice(["none", "seki", "all"]),
        suicide=rng.random() < 0.5,
        button=area and rng.random() < 0.3,
        handicap_bonus=rng.choice(["0", "N-1", "N"]),
        friendly_pass=rng.random() < 0.5,
        encore=not area and rng.random() < 0.6,
    )
    size = rng.choice([(2, 3), (3, 3), (3, 4), (4, 4), (5, 4), (5, 5), (6, 7), (7, 7), (9, 9), (13, 13), (19, 19)])
    position = go.Position(size, rules=rules, komi=rng.randint(-10, 20) / 2)
    if min(size) > 3 and rng.random() < 0.3:
        return position.set_up(black=rng.sample(position.legal_moves[:-1], rng.randint(2, 5)), turn="white")
    return position


def compare_game(engines: dict[bool, KataGo], pool: clpool.BlockingPool, seed: int) -> list[float]:
    """The difference at each position, up to the first that is too large."""
    rng = random.Random(seed)
    position, played, differences = random_start(rng), [], []
    engine, randomness = engines[position.rules.encore], rng.choice([0.1, 0.5, 1])
    engine.start(position)
    while len(played) < min(40 + 3 * math.prod(position.size), 350):
        ours = go.evaluate(pool, position)
        differences.append(engine.difference(position, ours))
        if differences[-1] > TOLERANCE:
            print(f"game {seed} differs by {differences[-1]:.3g} under {position.rules}\n{played}\n{position}")
        if differences[-1] > TOLERANCE or position.is_over:
            break
        weights = None if rng.random() < randomness else list(ours.policy.values())
        played += rng.choices(list(ours.policy), weights)
        engine.ask(f"play {position.turn} {played[-1]}")
        position = position.play(played[-1])
    return differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", help="a KataGo network")
    parser.add_argument("--katago", default="katago", help="the program, in a build that computes in fp32")
    parser.add_argument("--games", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="that of the first game")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, clpool.BlockingPool(options.network, precision="fp32") as pool:
        engines = {encore: KataGo(options.katago, options.network, Path(folder), encore) for encore in (False, True)}
        games = [compare_game(engines, pool, options.seed + game) for game in range(options.games)]
        for engine in engines.values():
            engine.process.communicate("quit\n")
    wrong = sum(game[-1] > TOLERANCE for game in games)
    print(f"{sum(map(len, games)):,} positions; largest difference {max(map(max, games)):.1e}; {wrong} games differ")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
