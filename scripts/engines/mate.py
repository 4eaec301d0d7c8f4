"""An exhaustive search for a forced mate in chess, which needs no network. It ignores draws that must be claimed."""

import chess
import trio

TURN_SECONDS = 0.01
"""How long it runs before other tasks get a turn."""

Line = list[chess.Move]


class MateSearch:
    def __init__(self, board: chess.Board) -> None:
        self.board = board.copy(stack=False)
        self.turn_ends = 0.0

    async def attack(self, moves: int, candidates: Line | None = None) -> Line | None:
        """The shortest mate in at most so many moves, against the best defence. `candidates` limits the first move."""
        board = self.board
        if trio.current_time() > self.turn_ends:
            await trio.lowlevel.checkpoint()
            self.turn_ends = trio.current_time() + TURN_SECONDS
        candidates = candidates or list(board.legal_moves)
        checks = [move for move in candidates if board.gives_check(move)]
        for left in range(moves if candidates else 0):
            for move in dict.fromkeys(checks + candidates) if left else checks:
                board.push(move)
                line = await self.defend(left)
                board.pop()
                if line is not None:
                    return [move, *line]
        return None

    async def defend(self, moves: int) -> Line | None:
        """The longest defence, or None if the attacker cannot mate in so many more moves."""
        board = self.board
        if not any(board.legal_moves):
            return [] if board.is_check() else None
        if not moves:
            return None
        longest: Line = []
        for move in sorted(board.legal_moves, key=board.is_capture, reverse=True):
            board.push(move)
            line = await self.attack(moves)
            board.pop()
            if line is None:
                return None
            longest = max(longest, [move, *line], key=len)
        return longest
