import numpy as np
import pytest

import clpool
from clpool.compiler import compile as compiling
from clpool.compiler.compile import Compiler
from clpool.device.report import standard_networks
from clpool.network.graph import static_value
from tests.compiler.test_plans import CPU, HOPPER, PLAIN_GPU
from tests.runtimes import Target, runtime_for


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """Plans as a new process would, with this test's cache folder."""
    from clpool.device.plans import cached_plan
    from clpool.device.programs import Programs

    runtime = runtime_for(Target("pocl"))
    monkeypatch.setenv("CLPOOL_CACHE", str(tmp_path))

    def plan(net, caps=CPU, precision="fp32", max_batch=4, tuning=None, **options):
        programs = Programs(runtime.context, runtime.device)
        return cached_plan(programs, Compiler(net._graph, caps, precision, **options), max_batch, tuning or {})

    return plan


def afresh(net, caps=CPU, precision="fp32", max_batch=4, tuning=None, **options):
    compiler = Compiler(net._graph, caps, precision, **options)
    return compiler.plan(compiler.batch_limits(max_batch), tuning or {})


def assert_same(plan, fresh):
    assert plan == fresh
    np.testing.assert_equal(*([static_value(tensor) for tensor in each.tensors] for each in (plan, fresh)))


def dense(function="relu", shift=1.0, bias=1):
    return clpool.Builder(8).dense(np.eye(8), np.full(8, bias)).add(shift).activation(function).output("y").build()


@pytest.mark.parametrize(("caps", "precision"), [(HOPPER, "fp16"), (PLAIN_GPU, "fp16"), (CPU, "fp32")])
@pytest.mark.parametrize("name", ["wide tower", "bottleneck and attention"])
def test_new_weights_get_the_kept_plan_without_lowering(plan, monkeypatch, name, caps, precision):
    old = standard_networks()[name]
    new = old.with_weights({key: np.flip(weights) * 0.9 for key, weights in old.weights.items()})
    plan(old, caps, precision)
    fresh = afresh(new, caps, precision)
    monkeypatch.setattr(compiling, "lower", None)
    assert_same(plan(new, caps, precision), fresh)


def test_a_plan_is_not_reused_where_a_value_changes_the_kernels(plan):
    for net in dense(), dense("tanh"), dense(bias=1e7), dense(shift=2e4), dense(shift=3.0):
        assert_same(plan(net), afresh(net))
    for size in 1, 1e5:  # too large to be stored in halves
        net = clpool.Builder((64, 512)).add(np.full((64, 512), size)).output("y").build()
        assert_same(plan(net, PLAIN_GPU, "fp16"), afresh(net, PLAIN_GPU, "fp16"))


def test_a_plan_is_not_reused_under_other_settings(plan):
    net = standard_networks()["narrow tower"]
    tuning = {key: names[1] for key, names in afresh(net).choices.items()}
    ways = [{}, {"max_batch": 9}, {"tuning": tuning}, {"quick": True}, {"kernels": "portable"}, {"caps": PLAIN_GPU}]
    for way in [*ways, {"precision": "fp16"}, {"precision": "fp16", "headroom": True}]:
        assert_same(plan(net, **way), afresh(net, **way))


def test_a_plan_from_other_source_code_is_not_used(plan, monkeypatch, tmp_path):
    plan(dense())
    monkeypatch.setattr("clpool.device.plans._SOURCE", "other")
    plan(dense())
    assert len(list((tmp_path / "programs").iterdir())) == 2


@pytest.mark.parametrize("damage", ["cut", "changed", "no plan"])
def test_a_damaged_plan_is_made_again(plan, tmp_path, damage):
    from clpool.device.programs import _sealed

    fresh = plan(dense())
    (path,) = (tmp_path / "programs").iterdir()
    whole = path.read_bytes()
    path.write_bytes({"cut": whole[:-9], "changed": whole.replace(b"RELU", b"TANH"), "no plan": _sealed(b"1")}[damage])
    assert_same(plan(dense()), fresh)
    assert path.read_bytes() == whole
