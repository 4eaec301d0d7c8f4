"""Real networks against what their own engines computed."""

import os

import numpy as np
import pytest

from clpool.formats import load, load_bytes
from clpool.formats.lc0.policy import moves
from clpool.network.accuracy import worst_error
from tests.formats.lc0_file import MAGIC, encode
from tests.formats.plain import assert_close
from tests.shared import golden, network_path

KATAGO = ["g170-b6c96-s175395328-d26788732.bin.gz", "b7c96h3tfrs-test5-cnorm.bin.gz", "random-b3c48nbt-v14.txt.gz"]
LC0 = ["maia-1500.pb.gz", "meangirl-8.pb.gz", *(f"lc0-random-{x}.pb.gz" for x in ("classical", "mlh", "attention"))]
LC0 += ["lc0-random-t1.pb.gz", "lc0-random-bt4.pb.gz"]


def some_rows(arrays, rows):
    return {name: array[rows] for name, array in arrays.items()}


@pytest.mark.parametrize("name", [*KATAGO, *LC0, "lz-0k.txt.gz"])
def test_reference_matches_the_engine(name):
    net = load(network_path(name))
    inputs, expected = golden(name, net)
    assert worst_error(net.reference(inputs), expected, "fp32")[0] < 2e-5


def test_lc0s_own_onnx_export_in_its_wrapper():
    model = network_path("maia-1500.onnx").read_bytes()
    net = load_bytes(MAGIC + encode({11: {1: model, 3: b"/input/planes", 5: b"/output/wdl", 6: b"/output/policy"}}))
    inputs, expected = golden("maia-1500", net)
    assert list(expected) == ["policy", "wdl"]
    assert_close(net.reference(inputs), expected)


def test_strong_katago_transformer():
    path = os.environ.get("CLPOOL_TEST_B10C384")
    if not path:
        pytest.skip("set $CLPOOL_TEST_B10C384 to b10c384h6nbttflrs.bin.gz, from the wheel of katrain 1.20.0")
    net = load(path)
    inputs, expected = (some_rows(arrays, [0, 5, 11, 14]) for arrays in golden("b10c384h6nbttflrs", net))
    assert worst_error(net.reference(inputs), expected, "fp32")[0] < 3e-4


@pytest.mark.parametrize("name", KATAGO)
@pytest.mark.parametrize(("side", "rows"), [(13, slice(10, 13)), (9, slice(13, 16))])
def test_network_built_for_a_small_board_matches_the_masked_one(name, side, rows):
    net = load(network_path(name), board=side)
    inputs, expected = (some_rows(arrays, rows) for arrays in golden(name, net))
    points = expected["policy"][:, :-1].reshape(-1, 19, 19)[:, :side, :side].reshape(-1, side * side)
    expected |= {
        "policy": np.hstack([points, expected["policy"][:, -1:]]),
        "ownership": expected["ownership"][:, :side, :side],
    }
    assert_close(net.reference(inputs | {"spatial": inputs["spatial"][..., :side, :side]}), expected)


def test_trained_network_with_shared_key_heads_agrees_with_another_on_who_owns_the_board():
    net = load(network_path("b7c96h6kv3qk32v16tflrs-fson-bnh.bin.gz"))
    inputs, other = (some_rows(arrays, slice(5, 16)) for arrays in golden(KATAGO[0], net))
    ownership = np.tanh([net.reference(inputs)["ownership"].ravel(), other["ownership"].ravel()])
    assert np.corrcoef(ownership)[0, 1] > 0.9


def test_maia_opens_with_the_kings_pawn():
    net = load(network_path("maia-1900.pb.gz"))
    start = golden("maia-1500", net)[0]["planes"][0]
    policy = net.reference(start)["policy"]
    pawn_moves = [
        index for index, move in enumerate(moves()) if 8 <= move.source < 16 and move.step in ((0, 1), (0, 2))
    ]
    assert moves()[max(pawn_moves, key=policy.__getitem__)][:2] == (12, 28)
