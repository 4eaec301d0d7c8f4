"""The kernels in which wgmma reads both operands from local memory: padded convolutions, and gated dense layers."""

import numpy as np
import pytest

from clpool.compiler.compile import Compiler
from clpool.compiler.targets.nvidia import target as nvidia
from clpool.compiler.targets.nvidia.capabilities import WGMMA
from clpool.compiler.targets.nvidia.padded import padded
from clpool.compiler.targets.nvidia.tiles import Layer, Tile
from clpool.network import layers
from clpool.network.windows import Window
from tests.compiler.test_plans import HOPPER, launched_as, plan_of
from tests.kernels.cases import Sheet
from tests.runtimes import Target, assert_close, run_on, runtime_for

NVIDIA = Target("gpu", "nvidia")
SAME = Window((3, 3), before=(1, 1), after=(1, 1))
WINDOWS = [
    SAME,
    Window((5, 5), before=(2, 2), after=(2, 2)),
    Window((2, 3)),
    Window((1, 3), dilation=(1, 2), before=(0, 1), after=(0, 3)),
    Window((3, 2), before=(2, 1)),
]
BOARDS = [(19, 19), (8, 8), (6, 7), (9, 9), (11, 8), (3, 41)]


@pytest.fixture
def hopper():
    if (caps := runtime_for(NVIDIA).caps).matrix_unit != WGMMA:
        pytest.skip("needs a Hopper GPU")
    return caps


def test_the_usual_boards_fill_their_strips():
    strips = [padded(Layer((n, n), SAME, 64, 64), Tile(4, 1, 1, 32)).strips for n in (8, 13, 15, 19)]
    assert strips == [1, 3, 4, 6]
    assert padded(Layer((8, 8), Window((3, 3), stride=(2, 2)), 64, 64), Tile(4, 1, 1, 32)) is None


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("board", BOARDS, ids=str)
def test_each_tap_of_each_result_finds_its_place_or_padding(board, window):
    layer, (down, across) = Layer(board, window, 64, 64), window.places(*board)
    for own in (1, 2, 3, 6):
        tile = padded(layer, Tile(4, 1, own, 32))
        slots = np.array([row // 8 * tile.eight + row % 8 for row in range(64 * tile.strips)])
        y, x = np.divmod(slots, tile.line)
        slots, y, x = (values[(y < down) & (x < across)] for values in (slots, y, x))
        assert len(set(slots)) == len(slots) == down * across
        for tap in np.ndindex(window.size):
            dy, dx = np.multiply(tap, window.dilation)
            assert (slots % (8 * tile.eight * min(own, tile.strips)) + dy * tile.line + dx < tile.span).all()
            wanted = y + dy - window.before[0], x + dx - window.before[1]
            found = np.divmod(slots + wanted[0] * tile.line - y * tile.line + wanted[1] - x, tile.line)
            inside = [(a >= 0) & (a < board[0]) & (b >= 0) & (b < board[1]) for a, b in (wanted, found)]
            assert np.array_equal(*inside)


@pytest.mark.parametrize(
    ("board", "strategy"),
    list(zip(BOARDS, ["persistent, 128", "persistent, 256", "persistent, 384"] * 2, strict=True)),
    ids=str,
)
def test_padded_convolutions_on_tensor_cores(monkeypatch, hopper, board, strategy):
    monkeypatch.setattr(nvidia, "_MOST_CANDIDATES", 500)
    s = Sheet()
    planes = s.input(3, *board)
    for i, (window, depth, columns) in enumerate(
        zip(WINDOWS, (160, 22, 48, 70, 128), (96, 40, 8, 130, 64), strict=True)
    ):
        s[f"y{i}"] = layers.apply("relu", s.conv(s.conv(planes, depth, (1, 1)), columns, window=window))
    net, inputs = s.network(), s.draw(7)
    expected = {name: np.delete(y, 1, 0) for name, y in net.reference(inputs).items()}
    inputs["x0"][1] *= 1e8  # its overflow must reach no other position, though they share a tile
    tuning = launched_as(strategy, net, hopper, 64)
    choices = Compiler(net._graph, hopper, "fp16").plan([64], tuning).choices
    options = {key: found for key, names in choices.items() if (found := [x for x in names if "padded" in x])}
    assert len(options) >= 3
    for which in (0, -1):
        tiles = {key: names[which] for key, names in options.items()}
        outputs = run_on(NVIDIA, net, inputs, "fp16", limit=64, tuning=tuning | tiles)
        assert_close({name: np.delete(y, 1, 0) for name, y in outputs.items()}, expected, "fp16")


def swiglu(width, hidden):
    s = Sheet()
    x = s.dense(s.input(361, 20), width)
    y = layers.mul(layers.apply("silu", s.dense(x, hidden)), s.dense(x, hidden))
    s["y"] = layers.add(x, s.dense(y, width))
    return s


def test_the_two_products_of_a_gated_unit_are_one_op():
    (launch,) = plan_of(swiglu(192, 512).network(), HOPPER, 1).schedules[0].launches
    assert "gated matmul 192>512" in launch.label


@pytest.mark.parametrize(
    ("width", "hidden", "limit", "strategy"),
    [(192, 512, 1, "persistent, 128"), (96, 352, 16, "persistent, 256"), (800, 160, 64, "small steps")],
)
def test_gated_layers_on_tensor_cores(hopper, width, hidden, limit, strategy):
    s = swiglu(width, hidden)
    net, inputs = s.network(), s.draw(min(limit, 3))
    tuning = launched_as(strategy, net, hopper, limit)
    assert any("gated" in launch.label for launch in plan_of(net, hopper, limit, **tuning).schedules[0].launches)
    for headroom in (False, True):
        outputs = run_on(NVIDIA, net, inputs, "fp16", limit=limit, tuning=tuning, headroom=headroom)
        assert_close(outputs, net.reference(inputs), "fp16")
