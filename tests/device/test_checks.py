import numpy as np

import clpool
from clpool.device import checks
from clpool.device.checks import ReferenceSamples


def test_a_value_near_zero_raises_no_alarm_but_nonsense_and_drift_do():
    network = clpool.Builder(8).add(-0.5).reduce("sum", 0).output("value").build()
    near_zero, usual = np.full((1, 8), 0.5001, np.float32), np.zeros((1, 8), np.float32)

    def audit(samples, x, change):
        return samples.audit({"input": x}, {"value": network.reference(x)["value"] + np.float32(change)}, "fp16")

    assert audit(ReferenceSamples(network), near_zero, 0.002) is None
    assert "'value'" in audit(ReferenceSamples(network), near_zero, 1)
    samples = ReferenceSamples(network)
    verdicts = [audit(samples, usual, 0.12) for _ in range(64)]  # 3%: too little to be sure of from one position
    assert verdicts[0] is None
    assert "0.03 from the reference" in verdicts[-1]


def test_samples_for_which_the_reference_is_not_finite_are_left_out():
    network = clpool.Builder(1).apply("log").output("y").build()
    samples = ReferenceSamples(network)
    assert samples.inputs["input"].tolist() == [[1]] * samples.rows
    assert samples.judge({"y": np.zeros((5, 1))}, "fp32") is None
    assert samples.judge({"y": np.ones((5, 1))}, "fp32")
    assert not ReferenceSamples(clpool.Builder(1).add(-2.0).apply("log").output("y").build()).usable


def test_a_costly_network_gets_few_samples_and_more_on_demand(monkeypatch):
    monkeypatch.setattr(checks, "_SAMPLE_FLOPS", 1)
    monkeypatch.setattr(checks, "_THREAD_FLOPS", 1)
    network = clpool.load("builtin:go5-1x4")
    samples = ReferenceSamples(network)
    assert samples.rows == 2
    assert (samples.enlarge(), samples.rows, samples.enlarge()) == (True, 16, False)
    assert samples.judge(network.reference(samples.inputs), "fp32") is None
