"""An index out of range fails its request alone, and one that cannot be costs nothing."""

import numpy as np
import pytest

import clpool
from clpool.network.arrays import suspect_rows
from clpool.network.indices import GuardedIndices, MarkingReference
from tests.onnx_reader.models import Model
from tests.runtimes import Target, assert_close, run_on, runtime_for

INT64 = 7
USES = {
    "gather": lambda m, x, at: m.Gather(m.random(5, 2), at),
    "through floats": lambda m, x, at: m.Gather(m.random(5, 2), m.Cast(m.Cast(at, to=1), to=INT64)),
    "from a layer": lambda m, x, at: m.Gather(
        m.random(5, 2), m.Cast(m.MatMul(m.Cast(at, to=1), np.ones((1, 1), np.float32)), to=INT64)
    ),
    "twice": lambda m, x, at: m.Gather(m.random(5, 2), m.Gather(np.arange(5), at)),
    "elements": lambda m, x, at: m.GatherElements(x, at, axis=1),
    "nd": lambda m, x, at: m.GatherND(x, at, batch_dims=1),
    "scatter": lambda m, x, at: m.ScatterElements(x, at, m.Cast(at, to=1), axis=1),
    "integers only": lambda m, x, at: m.Gather(np.arange(5), at),
    "bytes only": lambda m, x, at: m.Gather(np.arange(5, dtype=np.uint8), at),
    "bools only": lambda m, x, at: m.Gather(np.arange(15).reshape(5, 3) % 2 == 0, at),
}
WAYS = [
    (Target("intel", "cpu"), "fp32"),
    (Target("pocl", "portable"), "fp16"),
    (Target("gpu", "portable"), "fp32"),
    (Target("gpu", "nvidia"), "fp16"),
]


def network(*uses):
    m = Model()
    x, at = m.input(5), m.input(1, dtype=np.int64)
    return m.read(*(USES[use](m, x, at) for use in uses))


def positions(*indices):
    return {"input0": np.arange(5.0 * len(indices)).reshape(-1, 5), "input1": np.array(indices)[:, None]}


def assert_marks_strays(net, compute, precision="fp32"):
    inputs = positions(-5, 5, 4, -6, 0, 2**40)
    got = compute(inputs)
    for y in got.values():
        assert suspect_rows(y, maskable=True).tolist() == [False, True] * 3
    sound = net.reference({name: x[::2] for name, x in inputs.items()})
    assert_close({name: y[::2] for name, y in got.items()}, sound, precision)


@pytest.mark.parametrize("use", USES)
def test_the_reference_refuses_a_stray_index_or_marks_its_position(use):
    net = network(use)
    with pytest.raises(clpool.RequestError, match="index -6 is out of range for an axis of 5"):
        net.reference(positions(0, -6))
    assert_marks_strays(net, MarkingReference(net))


@pytest.mark.parametrize(("target", "precision"), WAYS, ids=str)
@pytest.mark.parametrize("uses", [list(USES), ["from a layer"], ["scatter"], ["bools only"]], ids=lambda u: u[-1])
def test_kernels_mark_the_position_of_a_stray_index(target, precision, uses):
    net = network(*uses)
    assert_marks_strays(net, lambda inputs: run_on(target, net, inputs, precision), precision)


def test_a_stray_index_into_a_very_long_axis_is_found():
    m = Model()
    table = m.Expand(np.float32([[1, 2]]), [2**20 + 1, 2])
    net = m.read(m.GatherND(table, m.input(2, dtype=np.int64)))
    assert list(net.reference(np.array([[2**20, -1]])).values()) == [2]
    with pytest.raises(clpool.RequestError, match="out of range"):
        net.reference(np.array([[2**20 + 1, 0]]))


@pytest.mark.parametrize(("dtype", "stray"), [(np.uint64, 2**64 - 1), (np.uint8, 200), (np.int16, -201)])
def test_indices_of_every_type_are_checked_as_they_are(dtype, stray):
    at = clpool.Builder(1, "move", dtype)
    net = at.constant(np.arange(200.0)).gather(at).output("y").build()
    np.testing.assert_array_equal(
        MarkingReference(net)({"move": np.array([[199], [stray]], dtype)})["y"], [[199], [np.nan]]
    )


def test_indices_that_are_sure_to_be_in_range_are_not_checked():
    m = Model()
    x = m.input(5)
    clamped = m.Min(m.Max(m.input(1, dtype=np.int64), [0]), [4])
    sure = m.ArgMax(x, axis=1), m.TopK(x, [2], outputs=2)[1], clamped
    assert GuardedIndices(m.read(*(m.GatherElements(x, at, axis=1) for at in sure))._graph).alarms == []


@pytest.mark.parametrize("device", ["numpy", "cpu", "gpu"])
def test_a_stray_index_fails_its_request_alone(device, caplog):
    if device != "numpy":
        runtime_for(Target("pocl" if device == "cpu" else device))
    nets = {"floats": network("gather", "integers only"), "bools": network("bools only")}
    with clpool.BlockingPool(nets, devices=device, max_batch=4) as pool:
        for name, outputs in ("floats", None), ("floats", ["gather1"]), ("bools", None):
            before, stray, after = (
                pool.submit(positions(*at), network=name, outputs=outputs) for at in ([-1], [0, 9], [2, 4])
            )
            with pytest.raises(clpool.RequestError, match=r"position 1: index 9 is out of range .* 5.* input 'input1'"):
                stray.result()
            for future, at in (before, [-1]), (after, [2, 4]):
                expected = nets[name].reference(positions(*at))
                assert_close(expected, future.result(), "fp16")
        assert pool.statistics().workers[0].restarts == 0
    assert "warning" not in caplog.text


def test_a_true_result_that_looks_like_a_mark_is_served():
    net = clpool.Builder(1, dtype=np.uint8).output("y").build()
    every = np.arange(256, dtype=np.uint8)[:, None]
    with clpool.BlockingPool(net, devices="numpy") as pool:
        np.testing.assert_array_equal(pool.forward(every)["y"], every)
