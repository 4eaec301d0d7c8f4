"""The answers that a load test expects."""

import numpy as np

import clpool
from clpool.bench.traffic import checked_plan


def test_positions_with_a_stray_index_are_not_sent():
    at = clpool.Builder(2, "row", np.int32)
    net = at.constant([3.0]).gather(at).output("y").build()
    plan = checked_plan(net, 8, "fp32", seconds=1)
    assert not any(request["row"].any() for request in plan.requests)
    assert all((expected["y"] == 3).all() for expected in plan.expected)


def test_only_a_network_with_ties_has_an_allowance():
    def allowance(shift):
        return checked_plan(
            clpool.Builder(4).add(shift).apply("round").output("y").build(), 1, "fp32", seconds=1
        ).allowance

    assert allowance(0.5)["y"] >= 1
    assert allowance(0.25)["y"] == 0
