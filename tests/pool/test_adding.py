"""What `add` and `swap` take, in a pool and through a client."""

import io

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import clpool
from tests.pool.helpers import assert_scaled, numbered, scaled, scaler


def free_board(factor):
    """y = factor * x and z = -x, on any board."""
    x, y, z = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 2, "H", "W"]) for name in "xyz")
    nodes = [helper.make_node("Mul", ["x", "factor"], ["y"]), helper.make_node("Neg", ["x"], ["z"])]
    graph = helper.make_graph(nodes, "free", [x], [y, z], [numpy_helper.from_array(np.float32([factor]), "factor")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def test_add_and_swap_take_what_load_takes_and_keep_its_options(open_blocking, tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(free_board(2).SerializeToString())
    x = np.ones((2, 3, 5), np.float32)
    with open_blocking({}) as pool:
        assert pool.add("wide", path, board=(3, 5), outputs=["y"]) == 1
        assert {name: y.tolist() for name, y in pool.forward(x).items()} == {"y": (2 * x).tolist()}
        sources = free_board(3), free_board(4).SerializeToString(), io.BytesIO(free_board(5).SerializeToString())
        for factor, source in enumerate(sources, 3):
            pool.swap(source)
            assert {name: y.tolist() for name, y in pool.forward(x).items()} == {"y": (factor * x).tolist()}
        pool.add("small", path.read_bytes(), shapes={"x": (2, 4, 4)})
        assert pool.networks["small"].outputs["z"].shape == (2, 4, 4)
        with pytest.raises(clpool.RequestError, match="apply to a file"):
            pool.add("built", scaler(), board=9)
        with pytest.raises(clpool.RequestError, match="bord"):
            pool.add("mistyped", path, bord=9)
        with pytest.raises(clpool.NetworkError, match="got int"):
            pool.add("number", 7)


def test_files_with_external_data_and_loaded_networks_keep_their_options_too(open_blocking, tmp_path):
    onnx.save(
        free_board(3), path := tmp_path / "a.onnx", save_as_external_data=True, location="a.onnx.data", size_threshold=0
    )
    x = np.ones((2, 3, 3), np.float32)
    with open_blocking({}) as pool:
        pool.add("file", path, board=3, outputs="y")
        pool.add("loaded", clpool.load(free_board(2), board=3, outputs="y"))
        pool.swap(path, "loaded")
        pool.swap(free_board(3), "file")
        for name in "file", "loaded":
            assert {key: y.tolist() for key, y in pool.forward(x, network=name).items()} == {"y": (3 * x).tolist()}


def test_the_same_network_under_the_same_name_is_shared(open_blocking):
    with open_blocking({}) as pool:
        assert pool.add("net", free_board(2), board=3) == pool.add("net", clpool.load(free_board(2), board=3)) == 1
        for model, board in (free_board(3), 3), (free_board(2), 4):
            with pytest.raises(clpool.RequestError, match="differs"):
                pool.add("net", model, board=board)


def test_weights_are_added_beside_a_network_and_swapped_into_several_at_once(open_blocking):
    other = clpool.Builder(4, "x").dense(np.eye(4), name="other").output("y").build()
    with open_blocking({"a": scaler(), "other": other}) as pool:
        with pytest.raises(clpool.RequestError, match="like="):
            pool.add("b", scaled(3))
        assert pool.add("b", scaled(3), like="a") == 1
        assert_scaled(pool.forward(numbered(1), network="b"), numbered(1), 3)
        with pytest.raises(clpool.NetworkError, match="no weights named"):
            pool.swap(scaled(9), ["a", "other"])
        assert pool.swap(scaled(5), ["a", "b"]) == 2
        for name in "ab":
            assert_scaled(pool.forward(numbered(1), network=name), numbered(1), 5)


def test_a_pin_outlives_the_removal_of_its_network(open_blocking):
    x = numbered(1)
    with open_blocking({"old": scaler(3)}) as pool:
        with pool.pin() as version:
            pool.remove("old")
            assert_scaled(pool.forward(x, version=version), x, 3)
            pool.add("new", scaler(5))
            assert_scaled(pool.forward(x, network="old", version=version), x, 3)
            with pytest.raises(clpool.RequestError, match="network= to name"):  # both have a version 1
                pool.forward(x, version=version)
            with pytest.raises(clpool.RequestError, match="got 'old'"):
                pool.forward(x, network="old")
        pool.join()
        with pytest.raises(clpool.RequestError, match="got 'old'"):
            pool.forward(x, network="old", version=version)
