import numpy as np
import pytest

import clpool
from clpool.device import samples as samples_module
from clpool.device.audit import AuditWindow, finite_reference
from clpool.device.samples import ReferenceSamples
from clpool.network import layers
from clpool.network.accuracy import TOLERANCE, error
from clpool.network.conditions import Double
from clpool.network.graph import BOOL, Graph, constant, placeholder
from clpool.network.masks import maskable_outputs
from clpool.network.reductions import Softmax
from clpool.network.selection import TopIndices


def masked_policy(fill, seed=0, softmax=False):
    x, legal = placeholder((30,)), placeholder((5,), BOOL)
    logits = layers.matmul(layers.reshape(x, 1, 30), constant(np.random.default_rng(seed).normal(size=(30, 5)), "w"))
    policy = layers.apply("where", legal, layers.reshape(logits, 5), fill)
    outputs = {"policy": Softmax(0)(policy) if softmax else policy, "logits": logits}
    return clpool.Network(Graph({"x": x, "legal": legal}, outputs), "masked")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("mask", [-np.inf, np.inf, -1e4, -1e9, np.finfo(np.float32).min])
def test_masks_must_match_and_set_no_scale(mask, precision):
    expected = np.array([1, mask, -2, mask], np.float32)
    assert error(expected, expected, precision) == 0
    assert error(expected + np.float32([0.1, 0, 0, 0]), expected, precision) > TOLERANCE[precision]
    for wrong in (0, np.nan, -mask):
        assert error(np.array([1, wrong, -2, mask]), expected, precision) > TOLERANCE[precision]
    assert error(np.array([mask, mask, -2, mask]), expected, precision) > TOLERANCE[precision]


def test_large_values_among_large_ones_are_no_masks():
    expected = np.array([-2e4, 3e4, 5.0])
    assert error(expected + 3, expected, "fp32") == pytest.approx(1e-4)
    assert error(np.array([np.nan]), np.array([np.nan]), "fp32") == np.inf


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_a_mask_hides_no_wrong_weights_at_load_or_in_an_audit(fill):
    network, other = masked_policy(fill), masked_policy(fill, seed=1)
    samples = ReferenceSamples(network)
    assert samples.rows == 16
    first = {name: x[:1] for name, x in samples.inputs.items()} | {"legal": np.array([[1, 0, 1, 1, 0]], bool)}
    for precision in ("fp32", "fp16"):
        for source, wrong in ((network, False), (other, True)):
            assert bool(samples.judge({"policy": source.reference(samples.inputs)["policy"]}, precision)) == wrong
            served = {"policy": source.reference(first)["policy"]}
            assert bool(AuditWindow(samples, precision).audit(first, served)) == wrong


def test_only_outputs_that_a_mask_reaches_may_be_infinite():
    assert maskable_outputs(masked_policy(-np.inf)._graph) == {"policy"}
    assert maskable_outputs(masked_policy(-np.inf, softmax=True)._graph) == set()
    assert maskable_outputs(masked_policy(-3.0)._graph) == set()


def test_positions_with_no_legal_move_are_replaced():
    network = masked_policy(-np.inf, softmax=True)
    inputs = network.sample_inputs(32)
    assert not inputs["legal"].any(axis=1).all()
    expected = finite_reference(network, inputs)
    assert inputs["legal"].any(axis=1).all()
    np.testing.assert_allclose(expected["policy"], network.reference(inputs)["policy"], atol=1e-6)


def test_a_value_near_zero_raises_no_alarm_but_nonsense_and_drift_do():
    network = clpool.Builder(8).add(-0.5).reduce("sum", 0).output("value").build()
    near_zero, usual = np.full((1, 8), 0.5001, np.float32), np.zeros((1, 8), np.float32)

    def audit(window, x, change):
        return window.audit({"input": x}, {"value": network.reference(x)["value"] + np.float32(change)})

    window = AuditWindow(ReferenceSamples(network), "fp16")
    assert audit(window, near_zero, 0.002) is None
    assert "'value'" in audit(window, near_zero, 1).problem
    verdicts = [audit(window, usual, 0.12) for _ in range(64)]  # 3%: too little to be sure of from one position
    assert verdicts[0] is None
    assert "0.03 from the reference" in verdicts[-1].problem


def test_an_integer_output_may_tip_now_and_then_but_not_often():
    network = clpool.Builder(1).cast(np.int32).output("index").build()
    window, x = AuditWindow(ReferenceSamples(network), "fp32"), {"input": np.float32([[7]])}
    assert not any(window.audit(x, {"index": np.int32([[7 - (turn % 40 == 0)]])}) for turn in range(130))
    verdicts = [window.audit(x, {"index": np.int32([[6]])}) for _ in range(3)]
    assert "'index' differs from the reference" in next(filter(None, verdicts)).problem


def test_samples_for_which_the_reference_is_nan_are_left_out():
    network = clpool.Builder(1).add(-1.0).apply("sqrt").output("y").build()
    samples = ReferenceSamples(network)
    assert samples.inputs["input"].tolist() == [[1]] * samples.rows
    assert samples.judge({"y": np.zeros((5, 1))}, "fp32") is None
    assert samples.judge({"y": np.ones((5, 1))}, "fp32")
    assert not ReferenceSamples(clpool.Builder(1).apply("abs").add(1).mul(-1).apply("log").output("y").build()).usable


@pytest.mark.parametrize(("scale", "shift"), [(1, -3), (1, -500), (-1, 0), (-1, -5)])
def test_a_network_that_needs_inputs_in_another_range_is_checked_there(scale, shift):
    b = clpool.Builder(50)
    row = b.constant(np.ones((1, 50))).gather(b.input(50, "row", np.int32))
    samples = ReferenceSamples(b.mul(scale).add(shift).apply("log").add(row).output("y").build())
    assert samples.judge(samples.expected, "fp32") is None
    assert samples.judge({"y": samples.expected["y"] + 0.1}, "fp32")


def test_a_network_that_cannot_take_zeros_is_checked_all_the_same():
    b = clpool.Builder(50, dtype=np.int32)
    network = b.constant(np.int32([6])).apply("div", b).output("y").build()
    with pytest.raises(clpool.RequestError, match="an integer is divided by zero"):
        network.reference(network.sample_inputs(1))
    samples = ReferenceSamples(network)
    assert samples.judge(network.reference(samples.inputs), "fp32") is None
    assert samples.judge({"y": np.zeros((samples.rows, 50), np.int32)}, "fp32")


def test_a_costly_network_gets_few_samples_with_the_fullest_board_and_more_on_demand(monkeypatch):
    monkeypatch.setattr(samples_module, "_SAMPLE_FLOPS", 1)
    network = clpool.load("builtin:go5-1x4")
    few = ReferenceSamples(network)
    more = few.enlarged()
    assert (few.rows, more.rows, more.enlarged()) == (2, 16, more)
    (few_boards,), (boards,) = few.inputs.values(), more.inputs.values()
    assert np.count_nonzero(few_boards[0]) == max(map(np.count_nonzero, boards))
    assert [each.judge(network.reference(each.inputs), "fp32") for each in (few, more)] == [None, None]


@pytest.mark.parametrize(("overflows_at", "named"), [(6, "a full board"), (100, "huge inputs")])
def test_an_overflow_may_show_as_nan_but_not_as_a_wrong_number(overflows_at, named):
    network = clpool.Builder(8).reduce("sum", 0).output("y").build()
    samples = ReferenceSamples(network)

    def device(result):
        return lambda x: {"y": np.where((y := network.reference(x)["y"]) > overflows_at, np.float32(result), y)}

    assert samples.judge_extremes(device(np.nan), "fp16") is None
    assert named in samples.judge_extremes(device(1), "fp16")


def total(x):
    return layers.reduce("sum", x, [0])


def with_mask(x):
    """The last element is a mask, written as attention layers write theirs."""
    mask = layers.mul(layers.apply("sub", layers.apply("min", x, 1), 1), 1e9)
    return Softmax(0)(layers.add(layers.mul(x, 0.3), mask))


@pytest.mark.parametrize(
    ("function", "position", "served", "cause"),
    [
        (total, [3.5, 1.25, -2], [9], "kernels"),
        (total, [1e8, 1.25, -1e8], [1.25], "rounding"),
        (lambda x: total(Double()(x)), [1e8, 1.25, -1e8], [0], "precision"),
        (lambda x: total(Double()(x)), [3.5, 1.25, -2], [9], "kernels"),
        (lambda x: layers.apply("sin", x), [3e7, 0, 0], [0.5, 0, 0], "rounding"),
        (lambda x: layers.apply("tanh", x), [1e30, 0, 0], [0, 0, 0], "precision"),
        (lambda x: layers.apply("floor", layers.apply("sigmoid", x)), [30, 0, 0], [0, 0, 0], "rounding"),
        (lambda x: TopIndices(0, 3, True)(layers.mul(x, 0.1)), [7, 7, 7], [2, 0, 1], "rounding"),
        (lambda x: TopIndices(0, 3, True)(layers.mul(x, 0.1)), [9, 8, 7], [2, 0, 1], "kernels"),
        (with_mask, [1, 1, 0], [0.9, 0.1, 0], "kernels"),
    ],
)
def test_kernels_are_blamed_only_for_what_rounding_cannot_explain(function, position, served, cause):
    x = placeholder((3,))
    network = clpool.Network(Graph({"x": x}, {"y": function(x)}), "test")
    inputs, y = {"x": np.float32([position])}, network.outputs["y"]
    actual = {"y": np.array(served, y.dtype).reshape(1, *y.shape)}
    window = AuditWindow(ReferenceSamples(network), "fp32")
    finding = window.audit(inputs, actual)
    assert window.cause(inputs, actual, finding, lambda: [actual]) == cause
    right = network.reference(inputs)
    assert window.cause(inputs, actual, finding, lambda: [right]) == cause.replace("kernels", "device")
