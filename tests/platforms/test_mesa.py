"""The portable kernels on Mesa's rusticl, a third compiler. Run these through scripts/platforms/with-mesa."""

import os

import pytest

from clpool.formats import load
from clpool.network import layers
from tests.kernels.cases import SHEETS, Sheet, sheet
from tests.runtimes import Target, assert_close, run_on, runtime_for
from tests.shared import golden, network_path

pytestmark = pytest.mark.skipif("RUSTICL_ENABLE" not in os.environ, reason="needs scripts/platforms/with-mesa")

MESA = Target("gpu", "portable")


@pytest.fixture(autouse=True)
def _full_work_groups(monkeypatch):
    """Mesa 22 reports a limit of 32 work-items for every kernel, but runs the 256 that a real GPU would get."""
    assert runtime_for(MESA).device.platform.name == "rusticl"
    monkeypatch.setattr("clpool.device.executor._check_limits", lambda *_: None)


def check(cases, precision):
    net, inputs = cases.network(), cases.draw(3)
    assert_close(run_on(MESA, net, inputs, precision), net.reference(inputs), precision)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("fill", SHEETS)
def test_operators_match_the_reference(fill, precision):
    check(sheet(fill), precision)


def test_winograd():
    s = Sheet()
    x = s.conv(s.input(3, 7, 11), 98, (1, 1))
    s["y"] = layers.apply("relu", layers.add(s.conv(s.conv(x, 98), 98), x))
    check(s, "fp32")


@pytest.mark.parametrize("name", ["maia-1500.pb.gz", "g170-b6c96-s175395328-d26788732.bin.gz"])
def test_a_trained_network_matches_its_engine(name):
    net = load(network_path(name))
    inputs, expected = golden(name, net)
    assert_close(run_on(MESA, net, inputs), expected)
