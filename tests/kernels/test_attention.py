"""The nvidia target's attention: every tile, both kinds of bias, and scores that keep outgrowing a row's peak."""

import numpy as np
import pytest

from clpool.compiler.compile import Compiler
from clpool.network import layers
from clpool.network.reductions import Attention, Rotary
from tests.compiler.test_plans import HOPPER, launches
from tests.kernels.cases import Sheet, sheet
from tests.kernels.test_operators import TURING, check
from tests.runtimes import Target, run_on, runtime_for

CARDS = [Target("gpu", "nvidia"), Target("gpu", "nvidia", TURING)]


def board(s):
    """As in KataGo: 361 points, a rotary embedding, shared keys, and a mask over whole blocks of keys."""
    angles = s.weights(361, 16)
    q, k = (Rotary()(s.input(n, 361, 32), layers.apply("cos", angles), layers.apply("sin", angles)) for n in (4, 2))
    mask = layers.mul(layers.apply("relu", s.input(1, 1, 361)), -1e4)
    s["y"] = Attention(0.5)(q, k, s.input(2, 361, 32), layers.add(mask, layers.tensor(-1e4 * (np.arange(361) < 130))))


def bias_for_each_query(s):
    s["y"] = Attention(0.3)(s.input(4, 70, 24), s.input(4, 150, 24), s.input(4, 150, 40), s.input(4, 70, 150))


def more_keys_than_local_memory_holds(s):
    s["y"] = Attention(0.2)(s.input(2, 150, 128), s.input(2, 1000, 128), s.input(2, 1000, 72))


def heads_as_wide_as_a_block_of_keys(s):
    s["y"] = Attention(0.2)(s.input(2, 100, 64), s.input(2, 256, 64), s.input(2, 256, 64))


def extreme_biases(s):
    """A head each: scores that rise or fall steeply, late keys alone, and masks that are all that a row has."""
    keys, lowest = np.arange(200), np.finfo(np.float32).min
    late = [np.where(keys < 190, mask, 0) for mask in (-np.inf, lowest, -1e9)]
    bias = np.stack([0.4 * keys, 0.15 * keys, -0.4 * keys, *late, np.full(200, lowest), 10.0 * (keys >= 8)])
    s["y"] = Attention(0.3)(s.input(8, 20, 9), s.input(8, 200, 9), s.input(8, 200, 3), layers.tensor(bias[:, None]))


@pytest.mark.parametrize("target", CARDS, ids=str)
@pytest.mark.parametrize(
    "fill",
    [board, bias_for_each_query, more_keys_than_local_memory_holds, heads_as_wide_as_a_block_of_keys, extreme_biases],
)
def test_every_tile_matches_the_reference(fill, target):
    s = sheet(fill)
    choices = Compiler(s.network()._graph, runtime_for(target).caps, "fp16", target.kernels).plan([256], {}).choices
    (key,) = [key for key in choices if key.startswith("batch 256: attention")]
    for tile in choices[key]:
        check(s, target, "fp16", limit=256, tuning={key: tile})


@pytest.mark.parametrize("target", CARDS, ids=str)
@pytest.mark.parametrize("operand", range(4))
def test_a_nan_reaches_its_own_position_only(operand, target):
    s = Sheet()
    operands = [*(s.input(1, 200, 32) for _ in range(3)), s.input(1, 1, 200)]
    s["y"] = Attention(0.3)(*(layers.apply("sqrt", x) for x in operands))
    inputs = {name: np.abs(x) for name, x in s.draw(3).items()}
    inputs[f"x{operand}"][1, 0, -1, -1] = -1
    y = run_on(target, s.network(), inputs, "fp16")["y"]
    assert np.isnan(y).any(axis=(1, 2, 3)).tolist() == [False, True, False]


def test_a_large_batch_stages_the_keys_of_a_head_once():
    (launch,) = [launch for launch in launches(sheet(board).network(), HOPPER, 256) if "attention" in launch.label]
    assert launch.groups(256) == 256 * 4
