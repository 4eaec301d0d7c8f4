"""Chess positions: against Lc0's own planes and moves, and against the definition of each input format."""

import random
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import clpool
from tests.serve.servers import ServerThread
from tests.shared import golden, network_path, shared_file

pytest.importorskip("chess", reason="needs python-chess")

import chess.variant

from clpool.games import chess as games
from clpool.games.chess import Board
from tests.onnx_reader.models import Model

NET = clpool.load("builtin:chess-0x2")
FORMATS = (1, 2, 3, 4, 5, 132, 133)


def with_format(number):
    return SimpleNamespace(inputs=NET.inputs, outputs=NET.outputs, description="net", metadata={"input_format": number})


def played(moves, fen=chess.STARTING_FEN, chess960=False):
    board = Board(fen, chess960=chess960)
    for move in moves.split():
        board.push_uci(move)
    return board


def planes(board, input_format=1):
    return games.encode(with_format(input_format), board)["planes"]


def squares(plane):
    return [chess.square_name(square) for square in np.flatnonzero(plane)]


def move_at(index, board, input_format=1):
    """The move that is chosen when one output stands out."""
    result = {"policy": 20.0 * (np.arange(1858) == index), "value": np.zeros(1)}
    evaluation = games.decode(with_format(input_format), board, result)
    assert evaluation.policy[evaluation.best_move] > 0.99
    return evaluation.best_move


@pytest.mark.parametrize("name", ["maia-1500.pb.gz", "maia-1500.onnx", "meangirl-8.pb.gz", "lc0-random-mlh.pb.gz"])
def test_the_planes_and_the_best_moves_are_lc0s(name):
    net = clpool.load(network_path(name))
    inputs, outputs = golden(name, net)
    with np.load(shared_file("golden", f"{name.split('.')[0]}.npz")) as arrays:
        boards, best = [played(moves) for moves in arrays["meta.moves"]], arrays["meta.best"].tolist()
    np.testing.assert_equal(games.encode(net, boards), inputs)
    evaluations = games.decode(net, boards, outputs)
    assert [evaluation.best_move for evaluation in evaluations] == best
    values = [x.win - x.loss for x in evaluations]
    expected = next(y for key, y in outputs.items() if key.endswith(("wdl", "value")))
    np.testing.assert_allclose(values, expected[:, 0] - expected[:, 2:].sum(1), atol=1e-6)
    if "moves_left" in outputs:
        assert [x.moves_left for x in evaluations] == outputs["moves_left"].ravel().tolist()


def test_the_planes_of_black_of_a_repetition_and_of_a_fen():
    x = planes(played("e2e4"))
    assert (x[0, 1].all(), x[6, 4, 4], x[13 + 6, 6, 4], x[26:104].any(), x[104:109].all()) == (True, 1, 1, False, True)
    x = planes(played("g1f3 g8f6 f3g1 f6g8"))
    assert (x[12].all(), x[25].any(), x[108].any(), x[109, 0, 0]) == (True, False, False, 4)
    x = planes(Board("4k2r/8/8/3pP3/8/8/8/R3K3 w Qk d6 0 9"))
    assert x[104:108, 0, 0].tolist() == [1, 0, 0, 1]
    assert [squares(x[13 * past + 6]) for past in range(8)] == [["d5"]] + [["d7"]] * 7
    assert planes(Board("4k3/8/8/8/8/8/8/R3K3 w - - 300 200"))[109, 0, 0] == 300


def test_the_later_formats_show_rooks_en_passant_and_the_scaled_clock():
    board = played("a2a4", "1r2k1r1/8/8/8/1p6/8/P7/1R2K1R1 w GBg - 3 9", chess960=True)
    assert [squares(plane) for plane in planes(board, 2)[104:108]] == [["b8"], ["g1", "g8"], [], []]
    assert (planes(board, 2)[108].all(), squares(planes(board, 3)[108])) == (True, ["a8"])
    assert [planes(board, number)[110].all() for number in FORMATS] == [False] * 5 + [True] * 2
    board = played("g1f3 g8f6 f3g1 f6g8 g1f3")
    assert [planes(board, number)[109, 0, 0] for number in FORMATS] == pytest.approx([5] * 3 + [0.05] * 4)
    shown = [int(planes(board, number)[5:104:13].sum()) for number in FORMATS]  # the mover's king in each position
    assert shown == [6, 6, 6, 6, 2, 6, 2]
    assert int(planes(played("e2e4 e7e5 g1f3"), 3)[5:104:13].sum()) == 2


@pytest.mark.parametrize("pawns", [False, True])
def test_a_canonical_format_gives_mirrored_boards_one_input_and_mirrored_moves(pawns):
    rng, net = random.Random(0), with_format(5)
    flips = [chess.flip_horizontal, *([] if pawns else [chess.flip_vertical, chess.flip_diagonal])]
    result = {"policy": np.random.default_rng(0).random(1858), "value": np.zeros(1)}
    checked = 0
    while checked < 60:
        board = Board(None)
        board.turn = rng.random() < 0.5
        pieces = map(chess.Piece.from_symbol, "KkRn" + "Pp" * pawns)
        board.set_piece_map(dict(zip(rng.sample(range(64), 4 + 2 * pawns), pieces, strict=True)))
        if not board.is_valid() or board.is_game_over():
            continue
        checked += 1
        for flip in flips:
            np.testing.assert_array_equal(planes(board.transform(flip), 5), planes(board, 5))
            move, mirrored = (
                chess.Move.from_uci(games.decode(net, x, result).best_move) for x in (board, board.transform(flip))
            )
            assert (flip(1 << move.from_square), flip(1 << move.to_square)) == (
                1 << mirrored.from_square,
                1 << mirrored.to_square,
            )


def test_castling_and_promotions_have_lc0s_indices():
    board = Board("r3k3/8/8/8/8/8/p7/7K b q - 0 1")
    assert [move_at(index, board) for index in (97, 1401, 1792)] == ["e8c8", "a2a1n", "a2a1q"]
    assert move_at(103, Board("4k3/8/8/8/8/8/8/4K2R w K - 0 1")) == "e1g1"
    assert move_at(102, Board("4k3/8/8/8/8/8/8/4K1R1 w G - 0 1", chess960=True)) == "e1g1"
    assert move_at(103, Board("4k3/8/8/8/8/8/8/4K2R w H - 0 1", chess960=True)) == "e1h1"


def test_a_finished_game_has_its_true_result():
    boards = [played("f2f3 e7e5 g2g4 d8h4"), Board("7k/5Q2/8/8/8/8/8/K7 b - - 0 1")]
    mate, stalemate = games.decode(NET, boards, NET.reference(games.encode(NET, boards)))
    assert (mate.policy, mate.best_move, mate.loss, stalemate.draw) == ({}, None, 1, 1)


@pytest.mark.parametrize(
    ("board", "drawn"),
    [
        (Board("8/8/4k3/8/8/4K3/4N3/8 b - - 0 70"), True),
        (Board("8/8/4k3/4b3/8/4K3/3B4/8 b - - 0 70"), True),
        (Board("8/8/4k3/4b3/8/4K3/4B3/8 b - - 0 70"), False),
        (Board("8/8/4k3/8/8/4K3/4R3/8 b - - 150 170"), True),
        (Board("8/8/4k3/8/8/4K3/4R3/8 b - - 100 170"), False),
        (played("g1f3 g8f6 f3g1 f6g8 " * 4), True),
        (played("g1f3 g8f6 f3g1 f6g8 " * 2), False),
        (Board("4k3/8/8/p2p2p1/P2P2P1/8/8/4K3 w - - 0 50"), True),
        (Board("4k3/8/8/p2p4/P2P4/8/8/4K3 w - - 0 50"), False),  # the kings can walk round
        (Board("4k3/8/8/pp1p2p1/PP1P2P1/8/8/4K3 w - - 0 50"), False),  # pawns can capture
    ],
    ids=range(10),
)
def test_a_game_that_nobody_can_win_is_a_draw_and_keeps_its_moves(board, drawn):
    answer = games.decode(with_format(1), board, {"policy": np.zeros(1858), "value": np.array([0.5])})
    assert (answer.win, answer.draw, answer.loss) == ((0, 1, 0) if drawn else (0.75, 0, 0.25))
    assert len(answer.policy) == board.legal_moves.count()


def test_play_takes_uci_and_san_and_leaves_the_old_board_alone():
    first = games.play(Board(), "e4")
    second = games.play(first, "e7e5")
    np.testing.assert_array_equal(planes(second), planes(played("e2e4 e7e5")))
    second.pop()
    assert first == second == played("e2e4")
    for move in ("e2e5", "0000", "Qh9"):
        with pytest.raises(clpool.RequestError, match=f"'{move}' is not a legal move"):
            games.play(first, move)


@pytest.mark.parametrize(
    ("board", "cause"),
    [
        (Board(None), "one king"),
        (Board("P3k3/8/8/8/8/8/8/4K3 w - - 0 1"), "a pawn"),
        (Board("4k3/8/8/8/8/8/4R3/4K3 w - - 0 1"), "in check"),
        (Board(f"4k3/8/8/8/8/8/8/R3K3 w - - {10**50} 1"), "counter"),
        (chess.variant.CrazyhouseBoard(), "crazyhouse"),
        (chess.STARTING_FEN, "expected a chess.Board"),
    ],
    ids=range(6),
)
def test_a_bad_board_is_named(board, cause):
    with pytest.raises(clpool.RequestError, match=cause):
        games.encode(NET, board)


def test_the_wrong_network_is_named():
    with pytest.raises(clpool.NetworkError, match="builtin:go9-0x2 is not a chess network"):
        games.encode(clpool.load("builtin:go9-0x2"), Board())
    with pytest.raises(clpool.NetworkError, match="input format 6"):
        planes(Board(), 6)


async def test_an_async_pool_answers_one_board_or_many():
    boards = [Board(), played("e2e4")]
    async with clpool.open_pool(NET, devices="numpy") as pool:
        many, one = await games.evaluate(pool, boards), await games.evaluate(pool, boards[1], timeout=60)
        assert await games.evaluate(pool, []) == []
    assert one.policy == pytest.approx(many[1].policy, abs=1e-5)
    assert set(one.policy) == {move.uci() for move in boards[1].legal_moves}
    assert (sum(one.policy.values()), one.win + one.draw + one.loss) == pytest.approx((1, 1))


def test_a_blocking_client_answers_for_the_network_that_is_named():
    with (
        ServerThread({"chess": NET, "go": "builtin:go5-0x2"}) as server,
        clpool.BlockingClient(server.address) as client,
    ):
        expected = games.decode(NET, Board(), NET.reference(games.encode(NET, Board())))
        assert games.evaluate(client, Board(), network="chess").policy == pytest.approx(expected.policy, abs=1e-5)
        with pytest.raises(clpool.RequestError, match="expected network= to name one of"):
            games.evaluate(client, Board())


def test_an_onnx_model_may_state_its_input_format():
    m = Model()
    x = m.Flatten(m.input(112, 8, 8))
    model = m.proto(*(m.Slice(x, [0], [size], [1], name=name) for name, size in (("policy", 1858), ("value", 1))))
    board = played("e2e4")
    onnx.helper.set_model_props(model, {"input_format": "5"})
    np.testing.assert_array_equal(games.encode(clpool.load(model), board)["input0"], planes(board, 5))
    onnx.helper.set_model_props(model, {"input_format": "canonical"})
    with pytest.raises(clpool.NetworkError, match="input format canonical; expected one of"):
        games.encode(clpool.load(model), board)


@pytest.mark.parametrize(
    ("training", "recognised"),
    [
        ("format 1", True),
        ("format 1 without weight decay", True),
        ("counter in hundreds", False),
        ("castling planes decayed", False),
        ("castling planes as they began", False),
    ],
)
def test_an_export_from_lc0_is_refused_unless_its_weights_show_format_1(training, recognised):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(128, 112, 1, 1)).astype(np.float32)
    weights[:, 109] /= 1 if training == "counter in hundreds" else 99
    if training in ("format 1", "counter in hundreds", "castling planes decayed"):
        weights[:, [106, 107, 110] if "castling" in training else 110] /= 100
    if training == "format 1 without weight decay":
        weights[:, 107] += weights[:, 106]
    m = Model()
    x = m.Flatten(m.Conv(m.input(112, 8, 8), weights))
    model = m.proto(*(m.Slice(x, [0], [size], [1], name=name) for name, size in (("policy", 1858), ("value", 1))))
    model.producer_name, board = "Lc0", played("e2e4")
    if recognised:
        np.testing.assert_array_equal(games.encode(clpool.load(model), board)["input0"], planes(board, 1))
    else:
        with pytest.raises(clpool.NetworkError, match="does not record its input format"):
            games.encode(clpool.load(model), board)
    onnx.helper.set_model_props(model, {"input_format": "3"})
    np.testing.assert_array_equal(games.encode(clpool.load(model), board)["input0"], planes(board, 3))


@pytest.mark.parametrize("value", [[1.5], [0.3, 0.1, -0.4], [0.3, 0.3, 0.3]])
def test_a_value_head_that_gives_logits_is_refused(value):
    outputs = {**NET.outputs, "value": clpool.TensorSpec((len(value),), np.dtype(np.float32))}
    net = SimpleNamespace(inputs=NET.inputs, outputs=outputs, description="net", metadata={})
    with pytest.raises(clpool.NetworkError, match="a softmax or a tanh"):
        games.decode(net, Board(), {"policy": np.zeros(1858), "value": np.array(value)})
