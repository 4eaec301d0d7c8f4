"""A small game in each format, and ways to read one from memory."""

import io

import pytest

TAGS = '[Event "?"]\n[White "Réti"]\n[Black "Lasker"]\n\n'
MOVETEXT = "1. e4 e5 2. Nf3 Nc6 3. Bb5 a6 4. Bxc6 bxc6 5. O-O 1-0\n"
PGN = TAGS + MOVETEXT
CHESS_MOVES = "e2e4 e7e5 g1f3 b8c6 f1b5 a7a6 b5c6 b7c6 e1g1"
FEN = "rnbqkbnr/pppppppp/8/8/4P3/8/PPPP1PPP/RNBQKBNR b KQkq - 0 1"
SGF = "(;GM[1]FF[4]SZ[9]KM[6.5]RU[Japanese]PB[秀策]\n;B[ee];W[cg];B[];W[ai])\n"
GO_MOVES = "E5 C3 pass A1"


def read(module, text, **options):
    return list(module.read_games(io.BytesIO(text if isinstance(text, bytes) else text.encode()), **options))


def summary(module, text):
    return [game.error or " ".join(game.moves) for game in read(module, text)]


def numbered(cases):
    """Parameters whose test IDs are numbers, since their text is long."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), id=str(n)) for n, case in enumerate(cases)]
