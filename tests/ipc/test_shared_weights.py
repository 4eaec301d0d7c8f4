"""A pool, its device processes and its caller's Network all read one copy of the weights."""

import copy
import gc
import os
import pickle
import re
import weakref
from pathlib import Path

import numpy as np
import pytest

import clpool
from clpool.ipc import system
from clpool.ipc.subprocess import pack, unpack


def arrays(network):
    return [tensor.value for tensor in network._graph.tensors if tensor.name]


@pytest.mark.parametrize("threads", [False, True])
def test_strided_arrays_are_read_where_they_were_packed(monkeypatch, threads):
    monkeypatch.setattr(system, "_THREADED_BYTES", 0)
    monkeypatch.setattr(system, "usable_cores", lambda: 16 if threads else 1)
    whole = np.arange(240, dtype=np.float32).reshape(2, 4, 5, 6)
    given = [whole, whole.transpose(3, 2, 0, 1), whole[:, ::2].T, whole[::-1], np.broadcast_to(whole[0], whole.shape)]
    given += [whole[:0], whole[:0], whole[0, 0, 0, 0, ...]]
    with pack(given) as file:
        got = unpack(file.fileno())
    np.testing.assert_equal(got, given)
    assert not any(array.flags.writeable for array in got)
    assert got[1].strides == given[1].strides


def test_a_network_gives_up_its_own_copy_and_works_on_after_the_pool():
    net = clpool.load("builtin:chess-1x16")
    inputs, own = net.sample_inputs(2), [weakref.ref(array) for array in arrays(net)]
    expected = net.reference(inputs)
    with clpool.BlockingPool(net, devices="numpy") as pool:
        gc.collect()
        assert not any(array() is not None for array in own)
        pool.add("again", net)
        np.testing.assert_allclose(pool.forward(inputs, network="again")["policy"], expected["policy"], atol=1e-4)
    for same in net, pickle.loads(pickle.dumps(net)), copy.deepcopy(net), net.with_weights(net.weights):
        np.testing.assert_equal(same.reference(inputs), expected)


@pytest.mark.linux
def test_kept_versions_hold_no_files_and_their_memory_goes_with_them():
    def held():
        gc.collect()
        nameless = re.findall(r" r--s .*\(deleted\)", Path("/proc/self/maps").read_text())
        return len(os.listdir("/proc/self/fd")), len(nameless)

    with clpool.BlockingPool(clpool.load("builtin:go3-1x8"), devices="numpy"):
        pass  # whatever a first pool leaves for good
    files, mappings = held()
    versions = [clpool.load("builtin:chess-1x16") for _ in range(3)]
    with clpool.BlockingPool(versions[0], devices="numpy") as pool:
        pool.swap(versions[1])
        pool.swap(versions[2])
    del pool
    assert held() == (files, mappings + 3)
    versions.clear()
    assert held() == (files, mappings)


@pytest.mark.parametrize("name", ["builtin:go3-1x8", "builtin:chess-1x16"])
def test_a_swap_keeps_none_of_the_callers_arrays(name):
    net = clpool.load(name)
    inputs, weights = net.sample_inputs(2), {name: x * np.float32(0.5) for name, x in net.weights.items()}
    expected = net.with_weights(weights).reference(inputs)["policy"]
    with clpool.BlockingPool(net, devices="numpy") as pool:
        pool.swap(weights)
        for array in weights.values():
            array[...] = np.nan
        pool.swap({"stem.bias": net.weights["stem.bias"] * 0.5})  # which takes the others from the served version
        np.testing.assert_allclose(pool.forward(inputs)["policy"], expected, atol=1e-4)
        with pytest.raises(clpool.NetworkError, match="holds NaN"):
            pool.swap(weights)
