"""Indices out of range are found, and those that cannot be cost nothing."""

import numpy as np
import pytest

import clpool
from clpool.network.indices import IndexCheck
from tests.onnx_reader.models import Model
from tests.pool.helpers import wait_until

INT64 = 7
USES = {
    "gather": lambda m, x, at: m.Gather(m.random(5, 2), at),
    "through floats": lambda m, x, at: m.Gather(m.random(5, 2), m.Cast(m.Cast(at, to=1), to=INT64)),
    "elements": lambda m, x, at: m.GatherElements(x, at, axis=1),
    "nd": lambda m, x, at: m.GatherND(x, at, batch_dims=1),
    "scatter": lambda m, x, at: m.ScatterElements(x, at, m.Cast(at, to=1), axis=1),
}


def positions(*indices):
    return [np.ones((len(indices), 5), np.uint8), np.array(indices)[:, None]]


@pytest.mark.parametrize("stray", [5, -6, 2**40])
@pytest.mark.parametrize("use", USES)
def test_first_stray_index_is_reported(use, stray):
    m = Model()
    check = IndexCheck(m.read(USES[use](m, m.input(5), m.input(1, dtype=np.int64)))._graph).check
    assert check(positions(-5, 4)) is None
    assert "comes from input 'input1' is out of range for an axis of 5" in check(positions(0, stray))
    assert check(positions(stray), thorough=True) is None


def test_index_from_a_large_layer_is_left_to_a_thorough_check():
    m = Model()
    sums = m.ReduceMax(m.MatMul(m.input(5), np.ones((5, 4000), np.float32)), axes=[1])
    check = IndexCheck(m.read(m.Gather(m.random(5, 2), m.Cast(sums, to=INT64)))._graph).check
    assert check(positions(0)[:1]) is None
    assert "out of range" in check(positions(0)[:1], thorough=True)


def test_indices_that_are_sure_to_be_in_range_are_never_computed():
    m = Model()
    x = m.input(5)
    sure = m.ArgMax(x, axis=1), m.TopK(x, [2], outputs=2)[1], m.Cast(m.Clip(x, 0.0, 4.0), to=INT64)
    check = IndexCheck(m.read(*(m.GatherElements(x, at, axis=1) for at in sure))._graph).check
    assert check([None], thorough=True) is None


@pytest.mark.parametrize("devices", ["numpy", "cpu"])
def test_a_pool_clamps_a_stray_index_and_warns_once(devices, caplog):
    if devices == "cpu" and not any(device.type == "cpu" for device in clpool.devices()):
        pytest.skip("needs an OpenCL CPU runtime")
    net = clpool.Builder(1, "move", np.int64)
    net.constant(np.arange(5.0)).gather(net).output("y")
    with clpool.BlockingPool(net := net.build(), devices=devices, max_batch=4) as pool:
        assert pool.forward([[0], [9], [-1]])["y"].ravel().tolist() == [0, 4, 4]
        wait_until(lambda: "input 'move' is out of range" in caplog.text)
        pool.swap(net)
        assert pool.forward([-7])["y"].tolist() == [0]
        pool.swap(net)  # its reply follows any warning that the device has sent
    assert caplog.text.count("out of range") == 1
