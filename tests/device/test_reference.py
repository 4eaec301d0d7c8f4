"""A costly network's reference, shared among threads or processes."""

import numpy as np
import pytest

import clpool
from clpool.device import reference
from clpool.ipc.subprocess import pack

NET = clpool.load("builtin:go5-1x4")


@pytest.fixture
def processes(monkeypatch):
    monkeypatch.setattr(reference, "_COSTLY_FLOPS", 1)
    monkeypatch.setattr(reference.system, "usable_cores", lambda: 16)
    yield (processes := reference.ReferenceProcesses())
    processes.close()


def assert_right(processes, network, rows):
    with pack(network) as packed:
        compute = processes.reference(network, packed.fileno())
    inputs = network.sample_inputs(rows)
    actual, expected = compute(inputs), network.reference(inputs)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


def test_the_same_processes_answer_for_new_weights_and_one_that_dies_costs_no_answer(processes):
    assert_right(processes, NET, 5)
    children = list(processes._children)
    assert_right(processes, NET.with_weights({name: w / 2 for name, w in NET.weights.items()}), 2)
    assert (len(children), processes._children) == (3, children)
    children[1].kill()
    assert_right(processes, NET, 3)
    assert all(child.ended for child in children)


def test_a_small_machine_uses_threads(processes, monkeypatch):
    monkeypatch.setattr(reference.system, "usable_cores", lambda: 2)
    assert_right(processes, NET, 5)
    assert processes._children == []
