"""A float that its integer type cannot hold fails its request, unless the model discards it."""

import numpy as np
import pytest

import clpool
from clpool.network.arrays import suspect_rows
from clpool.network.indices import GuardedIndices, MarkingReference
from tests.onnx_reader.models import Model
from tests.runtimes import Target, run_on

INT64 = 7
WAYS = [(Target("intel", "cpu"), "fp32"), (Target("gpu", "nvidia"), "fp16")]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_a_cast_takes_just_the_floats_that_its_type_holds(dtype):
    net, limits = clpool.Builder(1).cast(dtype).output("y").build(), np.iinfo(dtype)
    past = np.float32(limits.max + 1)
    inside = np.float32([limits.min - 0.5, -0.9, 1.9, np.nextafter(past, np.float32(0))])
    assert net.reference(inside[:, None])["y"].ravel().tolist() == [int(x) for x in inside]
    for x in (past, limits.min * 1.001 - 1, np.inf, -np.inf):
        with pytest.raises(clpool.RequestError, match="out of range is cast to an integer"):
            net.reference([x])


def test_a_weight_that_its_cast_cannot_hold_refuses_the_load_or_the_swap():
    def read(weight):
        m = Model()
        return m.read(m.Add(m.input(1), m.Cast(m.Cast(np.float32([weight]), to=INT64), to=1)))

    net = read(2.5)
    assert net.reference([1]).popitem()[1] == 3
    for refused in lambda: read(1e20), lambda: net.with_weights(dict.fromkeys(net.weights, (1e20,))):
        with pytest.raises(clpool.NetworkError, match="out of range is cast to an integer"):
            refused()


def logarithms(use):
    m = Model()
    x = m.input(1)
    return m.read(use(m, x, m.Cast(m.Log(x), to=INT64)))


@pytest.mark.parametrize("way", [None, *WAYS], ids=str)
@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda m, x, y: y, [2, None, None, None]),
        (lambda m, x, y: m.Cast(m.Mod(y, [2]), to=1), [0, None, None, None]),
        (lambda m, x, y: m.Max(y, [0]), [2, 0, None, None]),
        (lambda m, x, y: m.Gather(np.arange(10, 14), m.Min(m.Max(y, [0]), [3])), [12, 10, 13, None]),
        (lambda m, x, y: m.Where(m.Greater(x, [0.0]), m.Add(y, [1]), [7]), [3, 7, None, 7]),
    ],
    ids=["kept", "parity", "one bound", "clamped", "where"],
)
def test_only_a_position_that_depends_on_such_a_float_is_marked(way, use, expected):
    net, x = logarithms(use), {"input0": np.float32([[8], [0], [np.inf], [-1]])}
    (y,) = (run_on(way[0], net, x, way[1]) if way else MarkingReference(net)(x)).values()
    assert [None if bad else value.item() for value, bad in zip(y, suspect_rows(y, False), strict=True)] == expected


def test_quantising_fails_for_nan_and_is_not_checked_where_there_can_be_none():
    m = Model()

    def rounded(x):
        return m.DequantizeLinear(m.QuantizeLinear(x, 0.1, np.uint8(0)), 0.1, np.uint8(0))

    net = m.read(rounded(m.Relu(m.dense(rounded(m.Sqrt(m.input(4))), 4, 4))))
    assert len(GuardedIndices(net._graph).alarms) == 1
    with clpool.BlockingPool(net, devices="numpy") as pool:
        with pytest.raises(clpool.RequestError, match="position 1: a float that is NaN"):
            pool.forward([[1, 1, 1, 1], [1, -1, 1, 1]])
        assert np.isfinite(*pool.forward([1, np.inf, 1, 1]).values()).all()


@pytest.mark.parametrize("way", [None, *WAYS], ids=str)
def test_the_largest_and_the_smallest_element_is_a_nan_as_in_numpy(way):
    m = Model()
    roots = m.Sqrt(m.input(5))
    net = m.read(m.ArgMax(roots, axis=1, name="max"), m.ArgMin(roots, axis=1, name="min"))
    x = {"input0": np.float32([[1, -1, 9, -1, 0], [1, 4, 9, 0, 2]])}
    got = run_on(way[0], net, x, way[1]) if way else net.reference(x)
    assert (got["max"].ravel().tolist(), got["min"].ravel().tolist()) == ([1, 2], [1, 3])
