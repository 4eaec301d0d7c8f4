import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import clpool
from clpool.compiler.compile import Compiler
from clpool.compiler.plan import DeviceCaps
from clpool.compiler.repack import Plans
from clpool.device.report import standard_networks
from tests.compiler.test_plans import HOPPER, PLAIN_GPU

CPU = DeviceCaps(is_cpu=True, compute_units=4, local_bytes=1 << 20, max_threads=4096, vector_width=16)


def assert_same(plan, compiler, max_batch):
    fresh = compiler.plan(compiler.batch_limits(max_batch), {})
    assert replace(plan, weights=()) == replace(fresh, weights=())
    assert [(at, x.tobytes()) for at, x in plan.weights] == [(at, x.tobytes()) for at, x in fresh.weights]


@pytest.mark.parametrize(("caps", "precision"), [(HOPPER, "fp16"), (PLAIN_GPU, "fp16"), (CPU, "fp32")])
@pytest.mark.parametrize("name", ["wide tower", "bottleneck and attention"])
def test_new_weights_reuse_the_plan_and_give_what_planning_afresh_would(name, caps, precision):
    old, plans = standard_networks()[name], Plans()
    new = old.with_weights({key: np.flip(weights) * 0.9 for key, weights in old.weights.items()})
    plans.plan(Compiler(old._graph, caps, precision), 64, {})
    planned = plans.plan(Compiler(new._graph, caps, precision), 64, {})
    assert planned.outline.weights == ()
    assert_same(planned.with_weights(), Compiler(new._graph, caps, precision), 64)


def test_a_plan_is_not_reused_where_the_kernels_would_differ():
    def network(function, shift, bias):
        return clpool.Builder(8).dense(np.eye(8), np.full(8, bias)).add(shift).activation(function).output("y").build()

    plans = Plans()
    for net in (network("relu", 1.0, 1), network("tanh", 1.0, 1), network("relu", 1.0, 1e7), network("relu", 2e4, 1)):
        planned = plans.plan(Compiler(net._graph, CPU, "fp32"), 4, {})
        assert_same(planned.with_weights(), Compiler(net._graph, CPU, "fp32"), 4)


def test_a_remembered_plan_keeps_no_weights_alive():
    net, plans = standard_networks()["wide tower"], Plans()
    arrays = [weakref.ref(tensor.value) for tensor in net._graph.tensors if tensor.name]
    plans.plan(Compiler(net._graph, HOPPER, "fp16"), 256, {})
    del net
    gc.collect()
    assert [array() for array in arrays if array() is not None] == []
