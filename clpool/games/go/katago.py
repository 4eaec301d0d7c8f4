"""The inputs and outputs of KataGo's networks, from version 8. A smaller board sits in the top left corner.

plane                                         global feature
0      the board                              0-4     which of the last five moves were passes
1, 2   the mover's and the opponent's stones  5       the mover's komi, over 20
3-5    stones with 1, 2 and 3 liberties       6, 7    the ko rule
6      points that the ko rule forbids        8       suicide is legal
7      blocked kos in the encore              9       territory scoring
8      unused                                 10, 11  the tax
9-13   the last five moves                    12, 13  the phase of the encore
14-16  stones in ladders, now and before      14      a pass would end the phase
17     the mover's moves that start a ladder  15, 16  a search advantage, which is left at none
18, 19 the mover's and the opponent's area    17      the button is still there
20, 21 their stones at the second encore      18      how far the komi is from one that allows a draw
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from clpool.errors import NetworkError, RequestError
from clpool.games.evaluation import Arrays, Evaluation, NetworkInfo, output_rows, softmax
from clpool.games.go.area import areas, in_atari, without_seki
from clpool.games.go.grid import PASS
from clpool.games.go.position import Position, legal_policy
from clpool.games.go.state import RECENT_MOVES, State
from clpool.network.graph import Array
from clpool.network.network import Metadata

_PLANES, _FEATURES = 22, 19
_KO_FEATURES = {"simple": (0, 0), "positional": (1, 0.5), "situational": (1, -0.5)}
_KOMI_MARGIN = 20  # the komi is clipped this far past the board's area
_LEAD = 2  # its place in the score output


class KataGo:
    def __init__(self, network: NetworkInfo) -> None:
        if "metadata" in network.inputs:
            raise NetworkError(
                f"{network.description} imitates human players, and needs their ranks as a third input, which"
                " clpool.games does not write; use an ordinary KataGo network"
            )
        self._network = network
        self._size = network.inputs["spatial"].shape[1:]

    @staticmethod
    def fits(network: NetworkInfo) -> bool:
        shapes = {name: spec.shape for name, spec in network.inputs.items()}
        has_inputs = shapes.get("spatial", ())[:-2] == (_PLANES,) and shapes.get("global") == (_FEATURES,)
        return has_inputs and {"policy", "value", "score", "ownership"} <= network.outputs.keys()

    def encode(self, positions: Sequence[Position]) -> dict[str, Array]:
        spatial = np.zeros((len(positions), _PLANES, *self._size), np.uint8)
        features = np.zeros((len(positions), _FEATURES), np.float32)
        for row, position in enumerate(positions):
            height, width = self._checked_size(position)
            state = position._state
            # Where players pass without capturing dead stones, the network is not told that a second pass would
            # have the board scored as it stands.
            hidden = state.rules.friendly_pass and state.rules.scoring == "area"
            hidden = hidden and state.passes == 1 and not state.pass_repeats
            moves = () if hidden else state.moves
            spatial[row, :, :height, :width] = state.board.grid.planes(_planes(state, moves, self._network.metadata))
            features[row] = _features(state, moves, state.pass_ends_phase and not hidden)
        return {"spatial": spatial, "global": features}

    def decode(self, positions: Sequence[Position], result: Arrays) -> list[Evaluation]:
        rows = partial(output_rows, self._network, result, count=len(positions))
        policies, values = rows("policy"), rows("value")
        scores, owners = (rows(name) if name in result else None for name in ("score", "ownership"))
        lead_scale = float(self._network.metadata.get("lead_multiplier", 20))
        evaluations = []
        for row, position in enumerate(positions):
            (height, width), rules = self._checked_size(position), position.rules
            points = policies[row, :-1].reshape(self._size)[:height, :width]
            # Only without superko can a game end with no result, which counts as a draw here.
            can_cycle = rules.ko == "simple" or rules.scoring == "territory"
            win, loss, draw = softmax(values[row]).tolist() if can_cycle else (*softmax(values[row, :2]).tolist(), 0.0)
            lead = None if scores is None else float(scores[row, _LEAD]) * lead_scale * (1 - draw)
            ownership = None if owners is None else np.tanh(owners[row, :height, :width])
            policy = legal_policy(position, points, policies[row, -1])
            evaluations.append(Evaluation(policy, win, draw, loss, lead=lead, ownership=ownership))
        return evaluations

    def _checked_size(self, position: Position) -> tuple[int, int]:
        height, width = position.size
        if height > self._size[0] or width > self._size[1]:
            side = max(height, width)
            raise RequestError(
                f"the board is {width}x{height}, but {self._network.description} was loaded for at most"
                f" {self._size[1]}x{self._size[0]}; load it with board={side}, or --board {side}"
            )
        return height, width


def _planes(state: State, moves: tuple[int, ...], metadata: Metadata) -> list[int]:
    grid, mover, opponent = state.board.grid, state.turn, 1 - state.turn
    own, other = state.board.stones[mover], state.board.stones[opponent]
    empty = grid.points & ~(own | other)
    by_liberties = [0] * 5
    for chain in (*grid.components(own), *grid.components(other)):
        by_liberties[min((grid.around(chain) & empty).bit_count(), 4)] |= chain
    ladders = [state.boards[min(age, len(moves))].ladders for age in range(3)]
    return [
        grid.points,
        own,
        other,
        *by_liberties[1:4],
        state.ko_bans,
        state.blocked,
        0,
        *moves,
        *[0] * (RECENT_MOVES - len(moves)),
        *(black[0] | white[0] for black, white in ladders),
        ladders[0][opponent][1],
        *_scored_areas(state, own, other, metadata),
        state.second_encore_stones[mover],
        state.second_encore_stones[opponent],
    ]


def _scored_areas(state: State, own: int, other: int, metadata: Metadata) -> Sequence[int]:
    """The points that would count for the mover and for the opponent. Territory scoring shows none until the end."""
    grid, rules = state.board.grid, state.rules
    if rules.scoring == "territory" and state.phase < 2:
        return 0, 0
    both = areas(grid, own, other, rules.suicide or bool(metadata.get("prefer_pass_alive_under_suicide_rules")))
    if rules.scoring == "area" and rules.tax == "none":
        return both
    empty = grid.points & ~(own | other)
    excludes_atari = metadata.get("prefer_exclude_territory_adjacent_to_atari")
    excluded = empty & grid.around(in_atari(grid, own, empty) | in_atari(grid, other, empty)) if excludes_atari else 0
    scored = []
    for area, stones in zip(both, (own, other), strict=True):
        points = without_seki(grid, area, stones, empty, neutral=empty & ~sum(both))
        if rules.scoring == "area":
            points |= area & stones
        elif rules.tax == "none":
            points |= area & ~stones & ~excluded
        scored.append(points)
    if rules.scoring == "area":
        return scored
    old_own, old_other = state.second_encore_stones[state.turn], state.second_encore_stones[1 - state.turn]
    return scored[0] | own & old_own & ~scored[1], scored[1] | other & old_other & ~scored[0]


def _features(state: State, moves: tuple[int, ...], pass_ends_phase: bool) -> list[float]:
    rules, points = state.rules, state.board.grid.points.bit_count()
    komi = min(max(state.own_komi, -points - _KOMI_MARGIN), points + _KOMI_MARGIN)
    # On a full board, the margin has the parity of the number of points. This is a triangle wave of period 2 that
    # rises through zero at each komi that can give a draw.
    parity = 0.5 - abs((komi - points + 0.5) % 2 - 1) if rules.scoring == "area" or state.phase == 2 else 0.0
    return [
        *(moves[age : age + 1] == (PASS,) for age in range(RECENT_MOVES)),
        komi / 20,
        *_KO_FEATURES[rules.ko],
        rules.suicide,
        rules.scoring == "territory",
        rules.tax != "none",
        rules.tax == "all",
        state.phase >= 1,
        state.phase == 2,
        pass_ends_phase,
        0,
        0,
        state.has_button,
        parity,
    ]
