"""Winograd's F(2, 3) on tensor cores: when it is chosen, and what it computes."""

from dataclasses import replace

import numpy as np
import pytest

import clpool
from clpool.compiler.compile import Compiler
from clpool.compiler.targets.nvidia import target as nvidia
from clpool.compiler.targets.nvidia.capabilities import MMA, WGMMA
from clpool.compiler.targets.nvidia.tiles import Layer
from clpool.compiler.targets.nvidia.winograd import fitting_tiles
from clpool.network import layers
from clpool.network.windows import Window
from tests.compiler.test_plans import HOPPER, launched_as, launches
from tests.kernels.cases import Sheet
from tests.runtimes import NO_WGMMA, Target, assert_close, run_on, runtime_for

ROOM = HOPPER.local_bytes
PADDED = Window((3, 3), before=(1, 1), after=(1, 1))


def saving(limit, wgmma):
    found = launches(clpool.load("builtin:go-1x256"), HOPPER if wgmma else replace(HOPPER, matrix_unit=MMA), limit)
    return max(launch.flops / launch.executed_flops for launch in found if launch.flops)


@pytest.mark.parametrize("wgmma", [True, False])
def test_pairs_are_for_large_batches(wgmma):
    assert 1.35 < saving(256, wgmma) <= 1.5 * 19 / 20  # a launch may hold other layers too
    assert saving(1, wgmma) == 1


def test_other_windows_and_very_long_lines_are_not_paired():
    assert fitting_tiles(Layer((9, 9), PADDED, 256, 256, False), ROOM)
    assert not fitting_tiles(Layer((9, 200), PADDED, 256, 256, False), ROOM)
    for window in (
        Window((3, 3)),
        Window((3, 3), before=(1, 1), after=(1, 0)),
        Window((3, 3), stride=(2, 2), before=(1, 1), after=(1, 1)),
        Window((3, 3), dilation=(2, 2), before=(1, 1), after=(3, 3)),
    ):
        assert not fitting_tiles(Layer((9, 9), window, 256, 256, False), ROOM)


@pytest.mark.parametrize("width", range(1, 41))
def test_a_buffer_holds_every_line_that_a_tile_reads(width):
    layer, across = Layer((7, width), PADDED, 192, 192, False), (width + 1) // 2
    ways = fitting_tiles(layer, 2 * ROOM)
    assert ways
    for way in ways:
        starts = range(0, across * way.pairs, way.pairs)
        assert way.lines(layer) == max((at + way.pairs - 1) // across - at // across + 3 for at in starts)


@pytest.mark.parametrize(
    ("board", "depth", "columns"),
    [
        ((19, 19), 256, 256),
        ((8, 8), 192, 192),
        ((6, 7), 160, 320),
        ((21, 20), 140, 130),
        ((1, 9), 32, 136),
        ((9, 1), 64, 160),
        ((3, 41), 96, 200),
    ],
    ids=str,
)
@pytest.mark.parametrize("wgmma", [True, False])
def test_winograd_tiles_on_tensor_cores(monkeypatch, board, depth, columns, wgmma):
    target = Target("gpu", "nvidia", () if wgmma else NO_WGMMA)
    if ((caps := runtime_for(target).caps).matrix_unit == WGMMA) != wgmma:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(nvidia, "_MOST_CANDIDATES", 500)
    s = Sheet()
    planes = s.input(3, *board)
    x, skip = layers.apply("relu", s.conv(planes, depth, (1, 1))), s.conv(planes, columns, (1, 1))
    s["y"] = s.conv(layers.apply("relu", layers.add(s.conv(x, columns), skip)), 16, (1, 1))
    net, inputs = s.network(), s.draw(1 + 2000 // (board[0] * board[1]))
    expected = {"y": np.delete(net.reference(inputs)["y"], 1, 0)}
    inputs["x0"][1] *= 1e8  # its overflow must reach no other position, though their lines share a buffer
    for strategy in ("small steps", "persistent, 256 threads, 1 of 1"):
        tuning = launched_as(strategy, net, caps, 256)
        choices = Compiler(net._graph, caps, "fp16").plan([256], tuning).choices
        ways = [{key: name} for key, names in choices.items() for name in names if "pairs" in name]
        assert ways
        for way in ways[: 2 if wgmma else 4] if strategy == "small steps" else ways[:1]:
            y = run_on(target, net, inputs, "fp16", limit=256, tuning=tuning | way)["y"]
            assert np.isnan(y[1]).any()
            assert_close({"y": np.delete(y, 1, 0)}, expected, "fp16")
