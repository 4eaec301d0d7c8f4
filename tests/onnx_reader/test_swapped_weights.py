"""New weights give the network that a file with those weights holds, or else they are refused."""

import numpy as np
import pytest
from onnx import helper

import clpool
from tests.onnx_reader.models import Model, assert_close, onnx_runtime

INT64 = 7
X = {"input0": np.random.default_rng(0).uniform(0.5, 2, (3, 4)).astype(np.float32)}
RISING, FALLING = [1.0, 2, 3, 4], [4.0, 3, 2, 1]


def top(m, w):
    return m.TopK(w, [2], outputs=2)


def branch(m, x, w):
    def side(op):
        return helper.make_graph([helper.make_node(op, [x], [op])], op, [], [helper.make_empty_tensor_value_info(op)])

    return m.Mul(m.If(m.Greater(w, 0.0), then_branch=side("Exp"), else_branch=side("Neg")), w)


FOLLOWED = {
    "exponent": (lambda m, x, w: m.Pow(m.ReduceMean(m.Pow(x, w), axes=[1]), m.Reciprocal(w)), [3.0], [4.0]),
    "root": (lambda m, x, w: m.Mul(m.Pow(x, w), w), [0.5], [2.0]),
    "exponent of integers": (lambda m, x, w: m.Pow(m.Cast(m.Mul(x, 3.0), to=INT64), w), [2.0], [3.0]),
    "top indices": (lambda m, x, w: m.Mul(m.Gather(x, top(m, w)[1], axis=1), top(m, w)[0]), RISING, FALLING),
    "one index": (lambda m, x, w: m.Mul(m.Gather(x, m.ArgMax(w), axis=1), w), RISING, FALLING),
    "scatter": (
        lambda m, x, w: m.Mul(x, m.ScatterElements(np.zeros(4, np.float32), top(m, w)[1], top(m, w)[0])),
        RISING,
        FALLING,
    ),
    "the same branch": (branch, [1.0], [2.0]),
}
REFUSED = {
    "branch": (branch, [1.0], [-1.0], r"\(If\)"),
    "fill": (lambda m, x, w: m.Mul(m.Pad(x, [0, 1, 0, 0], w), w), 1.0, 2.0, r"\(Pad\)"),
    "bound": (lambda m, x, w: m.Mul(m.Slice(x, m.Cast(w, to=INT64), [4], [1]), w), [1.0], [2.0], r"\(Slice\)"),
    "range": (lambda m, x, w: m.Mul(m.Add(x, m.Range(w, m.Add(w, 4.0), 1.0)), w), 1.0, 2.0, r"\(Range\)"),
    "rows of a fixed batch": (lambda m, x, w: m.Add(x, w), [RISING] * 3, [RISING, FALLING, RISING], "each position"),
}


def model(build, weight, batch="N"):
    m = Model(batch=batch)
    return m.proto(m.Identity(build(m, m.input(4), m.stored(weight, "w")), name="y"))


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_is_computed_from_a_weight_follows_it(name):
    build, old, new = FOLLOWED[name]
    assert_close(
        clpool.load(model(build, old)).with_weights({"w": new}).reference(X), onnx_runtime(model(build, new), X)
    )


def test_kernels_follow_too():
    if not any(device.type == "cpu" for device in clpool.devices()):
        pytest.skip("needs an OpenCL CPU runtime")
    cases = {name: FOLLOWED[name] for name in ("exponent", "one index", "scatter", "the same branch")}
    nets = {name: clpool.load(model(build, old)) for name, (build, old, _) in cases.items()}
    with clpool.BlockingPool(nets, devices="cpu", max_batch=4, queues=1) as pool:
        for name, (build, _, new) in cases.items():
            pool.swap({"w": new}, name)
            assert_close(pool.forward(X, network=name), onnx_runtime(model(build, new), X))


@pytest.mark.parametrize("name", REFUSED)
def test_a_weight_that_settled_something_at_load_cannot_change_it(name):
    build, old, new, where = REFUSED[name]
    net = clpool.load(model(build, old, batch=3))
    assert_close(net.with_weights({"w": old}).reference(X), onnx_runtime(model(build, old), X))
    with pytest.raises(clpool.NetworkError, match=rf"the weights .*'w'.*{where}.*a swap cannot change"):
        net.with_weights({"w": new})


def test_a_server_refuses_it_too():
    build, old, new, _ = REFUSED["fill"]
    net = clpool.load(model(build, old))
    with clpool.start_server(net, devices="numpy") as server, clpool.BlockingClient(server.address) as client:
        client.swap(net)
        with pytest.raises(clpool.NetworkError, match="a swap cannot change"):
            client.swap({"w": new})
        assert_close(client.forward(X), net.reference(X))


def test_the_builder_computes_indices_and_exponents_afresh():
    b = clpool.Builder(4)
    b.gather(b.constant([0.0, 1], name="at").cast(np.int32)).apply("pow", b.constant([2.0], name="p")).output("y")
    net = b.build()
    assert net.with_weights({"at": [3, 2], "p": [3]}).reference(RISING)["y"].tolist() == [64, 27]
    with pytest.raises(clpool.NetworkError, match="outside an axis of 4"):
        net.with_weights({"at": [4, 0]})
