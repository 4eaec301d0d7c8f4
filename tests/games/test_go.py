"""Go positions: against KataGo's and Leela Zero's own planes and answers, and small cases of each rule."""

import io
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import clpool
from clpool.formats import load_bytes
from clpool.games import go
from tests.formats.katago_file import KataGoFile
from tests.shared import golden, network_path, shared_file

G170 = "g170-b6c96-s175395328-d26788732.bin.gz"
NET = load_bytes(KataGoFile().data, board=(9, 9))
KO = """
    . X O .
    X O . O
    . X O .
    . . . .
"""


def diagram(text, turn="black", **options):
    rows = [line.split() for line in text.strip().splitlines()]
    marks = {f"{'ABCDEFGHJ'[x]}{len(rows) - y}": mark for y, row in enumerate(rows) for x, mark in enumerate(row)}
    black, white = ([name for name in marks if marks[name] == colour] for colour in "XO")
    return go.Position((len(rows), len(rows[0])), **options).set_up(black=black, white=white, turn=turn)


def played(position, moves):
    for move in moves.split():
        position = position.play(move)
    return position


def names(plane, bottom_row):
    return [f"{'ABCDEFGHJKLMNOPQRST'[x]}{bottom_row - y}" for y, x in np.argwhere(plane)]


def marked(position, plane):
    return names(go.encode(NET, position)["spatial"][plane], position.size[0])


def feature(position, index):
    return float(go.encode(NET, position)["global"][index])


def test_three_games_get_katagos_answers():
    pytest.importorskip("chardet", reason="needs chardet")
    net = clpool.load(network_path(G170))
    for record in json.loads(shared_file("golden", "go-games.json").read_text())["games"]:
        (game,) = go.read_games(io.BytesIO(record["sgf"].encode()))
        positions = [game.positions[expected["ply"]] for expected in record["positions"]]
        evaluations = go.decode(net, positions, net.reference(go.encode(net, positions)))
        for expected, found in zip(record["positions"], evaluations, strict=True):
            assert found.win == pytest.approx(expected["win"], abs=1e-4)
            assert found.lead == pytest.approx(expected["lead"], abs=1e-2)
            assert {x: found.policy[x] for x in expected["policy"]} == pytest.approx(expected["policy"], abs=1e-4)


def test_liberties_ladders_and_areas_are_katagos():
    net = clpool.load(network_path(G170))
    inputs, _ = golden(G170, net)
    for planes, features in zip(inputs["spatial"], inputs["global"], strict=True):
        size, scoring = int(planes[0, 0].sum()), "territory" if features[9] else "area"
        tax = ("none", "seki", "all")[int(features[10] + features[11])]
        position = go.Position(size, rules=go.Rules(scoring=scoring, tax=tax, suicide=bool(features[8]), encore=True))
        position = position.set_up(black=names(planes[1], size), white=names(planes[2], size))
        position = played(position, "pass pass " * int(features[12] + features[13]))
        found = go.encode(net, position)["spatial"]
        found[18:20][(found[20:22] > planes[20:22]) & (planes[18:20] == 0)] = 0  # played since the encore began
        without_history = [0, 1, 2, 3, 4, 5, 14, 17, 18, 19]
        np.testing.assert_array_equal(found[without_history], planes[without_history])


def test_leela_zeros_planes_follow_from_the_last_seven_moves():
    net = clpool.load(network_path("lz-0k.txt.gz"))
    inputs, outputs = golden("lz-0k.txt.gz", net)
    replayed = 0
    for row, planes in enumerate(inputs["planes"]):
        top_first = planes[:, ::-1]
        black, white = (top_first[:8], top_first[8:16]) if planes[16].all() else (top_first[8:16], top_first[:8])
        stones = black + 2 * white
        moves = [names((stones[age] > 0) & (stones[age + 1] == 0), 19) for age in reversed(range(7))]
        if not all(moves):
            continue
        position = go.Position().set_up(
            black=names(black[7], 19), white=names(white[7], 19), turn="white" if planes[16].all() else "black"
        )
        position = played(position, " ".join(move for (move,) in moves))
        np.testing.assert_array_equal(go.encode(net, position)["planes"], planes)
        found = go.decode(net, position, {name: y[row] for name, y in outputs.items()})
        logits = outputs["policy"][row]
        if "B1" in found.policy:
            assert found.policy["B1"] / found.policy["pass"] == pytest.approx(np.exp(logits[1] - logits[361]))
        assert found.win == pytest.approx((1 + outputs["value"][row, 0]) / 2)
        replayed += 1
    assert replayed >= 10


def test_a_ko_cannot_be_retaken_at_once():
    taken = diagram(KO, rules="japanese").play("C3")
    assert ("B3" in taken.stones, "B3" in taken.legal_moves, marked(taken, 6)) == (False, False, ["B3"])
    with pytest.raises(clpool.RequestError, match="White cannot play B3: the ko rule"):
        taken.play("B3")
    assert "C3" not in played(taken, "A1 D1 B3").stones


@pytest.mark.parametrize(("ko", "banned"), [("simple", []), ("positional", ["B3"]), ("situational", [])])
def test_superko_forbids_sending_two_and_returning_one(ko, banned):
    position = played(diagram(". O . O .\nX X O O .\n. . . . .", "white", rules=go.Rules(ko=ko)), "A3 C3")
    assert marked(position, 6) == banned


def test_suicide_depends_on_the_rules():
    corner = "X . O\nO O O\n. . ."
    assert set(diagram(corner).play("B3").stones.values()) == {"white"}
    for position, move in [(diagram(corner, rules="chinese"), "B3"), (diagram(". O .\nO . .\n. . ."), "A3")]:
        with pytest.raises(clpool.RequestError, match="it is suicide"):
            position.play(move)


def test_a_ladder_works_until_it_meets_a_stone():
    position = go.Position(9).set_up(black=["B7", "C8", "D8", "C6"], white=["C7"], turn="white")
    assert marked(position, 14) == ["C7"]
    assert marked(position.set_up(white=["G3"]), 14) == []
    assert marked(position.set_up(empty=["C6"], turn="black"), 17) == ["C6"]


def test_stones_inside_a_pass_alive_group_count_for_it():
    position = diagram(". X O . X .\nX X X X X .\n. . . . . .\n. . . . . O", rules=go.Rules(suicide=False))
    assert ("C3" in marked(position, 18), marked(position, 19)) == (True, ["F1"])


def test_what_a_network_declares_changes_its_areas_and_its_lead():
    def declaring(key, value):
        assert key in NET.metadata
        return SimpleNamespace(inputs=NET.inputs, outputs=NET.outputs, description="", metadata={key: value})

    def own_area(network, position):
        return set(names(go.encode(network, position)["spatial"][18], position.size[0]))

    # Only by suicide could White clear the corner and go on to fill Black's second eye.
    position = diagram("O . X . X .\n. X X X X .\nX X . . . .\n. . . . . O", rules=go.Rules(suicide=False))
    assumes_suicide = declaring("prefer_pass_alive_under_suicide_rules", True)
    assert own_area(NET, position) - own_area(assumes_suicide, position) >= {"A4"}

    ko = played(diagram(KO, "white", rules=go.Rules(scoring="territory", encore=True)), "pass " * 4)
    excludes_atari = declaring("prefer_exclude_territory_adjacent_to_atari", True)
    assert "C3" in own_area(NET, ko) - own_area(excludes_atari, ko)

    result = NET.reference(go.encode(NET, position))
    lead = go.decode(NET, position, result).lead
    assert go.decode(declaring("lead_multiplier", 40.0), position, result).lead == pytest.approx(2 * lead)


def test_komi_handicap_and_the_button():
    handicap = {"black": ["C3", "G7", "C7"], "turn": "white"}
    for rules, points in [("tromp-taylor", 0.5), ("aga", 2.5), ("chinese", 3.5), ("japanese", 3.5)]:
        assert feature(go.Position(9, rules=rules, komi=0.5).set_up(**handicap), 5) == pytest.approx(points / 20)
    button = go.Position(9, rules="aga-button")
    assert (feature(button, 17), feature(button.play("pass"), 17)) == (1, 0)
    assert feature(button.play("pass"), 5) == pytest.approx(6.5 / 20)
    assert [played(button, "pass " * count).is_over for count in (2, 3)] == [False, True]
    assert [feature(go.Position(9, komi=komi), 18) for komi in (6.5, 7, 7.5, 8)] == [0.5, 0, -0.5, 0]


def test_the_encore_blocks_a_ko_until_a_move_is_spent_on_it():
    first = played(diagram(KO, rules=go.Rules(ko="simple", scoring="territory", encore=True)), "pass pass")
    taken = first.play("C3")
    assert (first.is_over, feature(first, 12), feature(first, 13), marked(taken, 7)) == (False, 1, 0, ["C3"])
    lifted = taken.play("B3")
    assert (lifted.stones, marked(lifted, 7)) == (taken.stones, [])
    second = played(first, "pass pass")
    assert (feature(second, 13), marked(second, 20)) == (1, ["B4", "A3", "B2"])
    assert played(second, "pass pass").is_over


async def test_a_small_board_gets_only_its_own_moves_and_ownership():
    position = go.Position((5, 7), rules="Japanese").play("b2")
    async with clpool.open_pool(NET, devices="numpy") as pool:
        found = await go.evaluate(pool, position)
        (again,) = await go.evaluate(pool, [pickle.loads(pickle.dumps(position))])
    assert (sorted(found.policy), found.ownership.shape) == (sorted(position.legal_moves), (5, 7))
    assert (len(found.policy), sum(found.policy.values())) == (35, pytest.approx(1))
    assert (again.best_move, found.win + found.draw + found.loss) == (found.best_move, pytest.approx(1))
    assert str(position).splitlines()[-2] == " 2 . X . . . . ."


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: go.Position(26), "from 2 to 25"),
        (lambda: go.Position(rules="martian"), "unknown rules 'martian'"),
        (lambda: go.Position(komi=float("nan")), "komi"),
        (lambda: go.Rules(ko="none"), "the rule ko"),
        (lambda: go.Position(9).play("K1"), "'K1' is not a point"),
        (lambda: played(go.Position(), "D4 D4"), "White cannot play D4: the point is occupied"),
        (lambda: diagram("X O\nO ."), "A2 has no liberty"),
        (lambda: go.encode(NET, go.Position(13)), "board=13"),
        (lambda: go.encode(clpool.load("builtin:go9-0x2"), go.Position(7)), "plays only on 9x9"),
        (lambda: go.encode(clpool.load("builtin:chess-0x2"), go.Position()), "builtin:chess-0x2 is not a Go network"),
        (lambda: go.encode(NET, "D4"), "expected a go.Position"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(clpool.Error, match=cause):
        call()
