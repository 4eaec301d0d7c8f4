"""The inputs and outputs of Leela Zero's networks, which know one board size, and nothing of rules or komi.

Planes 0 to 7 are the mover's stones now and in the seven positions before, and 8 to 15 the opponent's. Plane 16 is all
ones if Black is to move, and 17 if White is. Row 0 is the bottom of the board, in the policy too.
"""

from collections.abc import Sequence

import numpy as np

from clpool.errors import RequestError
from clpool.games.evaluation import Arrays, Evaluation, NetworkInfo, chances_of, output_rows
from clpool.games.go.position import Position, legal_policy
from clpool.games.go.state import BLACK, RECENT_BOARDS, WHITE
from clpool.network.graph import Array

_PLANES = 18
_KOMI = 7.5  # what the networks are trained with


class LeelaZero:
    def __init__(self, network: NetworkInfo) -> None:
        self._network = network
        ((self._input, spec),) = network.inputs.items()
        self._size = spec.shape[1:]

    @staticmethod
    def fits(network: NetworkInfo) -> bool:
        outputs = {name: spec.size for name, spec in network.outputs.items()}
        match [spec.shape for spec in network.inputs.values()]:
            case [(planes, height, width)]:
                return (planes, outputs.get("policy"), outputs.get("value")) == (_PLANES, height * width + 1, 1)
        return False

    def encode(self, positions: Sequence[Position]) -> dict[str, Array]:
        planes = np.empty((len(positions), _PLANES, *self._size), np.uint8)
        for row, position in enumerate(positions):
            self._check_size(position)
            if abs(position.komi - _KOMI) > 1:  # the usual komi of any rules is close enough
                raise RequestError(
                    f"the komi is {position.komi:g}, but {self._network.description} knows only {_KOMI}; use a KataGo"
                    f" network, or judge the game at that komi with komi={_KOMI}, or --komi {_KOMI}"
                )
            state, grid = position._state, position._state.board.grid
            past = [board.stones for board in state.boards] + [(0, 0)] * (RECENT_BOARDS - len(state.boards))
            sets = [stones[colour] for colour in (state.turn, 1 - state.turn) for stones in past]
            sets += [grid.points if state.turn == colour else 0 for colour in (BLACK, WHITE)]
            planes[row] = grid.planes(sets)[:, ::-1]
        return {self._input: planes}

    def decode(self, positions: Sequence[Position], result: Arrays) -> list[Evaluation]:
        policies, values = (output_rows(self._network, result, name, len(positions)) for name in ("policy", "value"))
        evaluations = []
        for position, logits, value in zip(positions, policies, values, strict=True):
            self._check_size(position)
            policy = legal_policy(position, logits[:-1].reshape(self._size)[::-1], logits[-1])
            evaluations.append(Evaluation(policy, *chances_of(self._network, value)))
        return evaluations

    def _check_size(self, position: Position) -> None:
        if position.size != self._size:
            raise RequestError(
                f"the board is {position.size[1]}x{position.size[0]}, but {self._network.description} plays only on"
                f" {self._size[1]}x{self._size[0]}"
            )
