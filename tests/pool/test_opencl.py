"""The pool on the machine's real OpenCL runtimes."""

import dataclasses
import functools
import shutil

import numpy as np
import pytest
import trio

import clpool
from clpool.device.backend import open_backend
from clpool.network.accuracy import TOLERANCE, worst_error
from clpool.pool.settings import read_settings
from tests.pool.helpers import assert_scaled, numbered, pids, run_pool, scaled, scaler
from tests.runtimes import long_case
from tests.shared import golden, network_path

listed = functools.cache(clpool.devices)


def need(word):
    if not any(device.working and word in device.platform for device in listed()):
        pytest.skip(f"needs the runtime {word!r}")


async def assert_golden(pool, name, inputs, expected):
    for rows in (1, 7, 32):
        result = await pool.forward({key: array[:rows] for key, array in inputs.items()}, network=name)
        error, output = worst_error(result, {key: array[:rows] for key, array in expected.items()}, "fp32")
        assert error <= TOLERANCE["fp32"], (name, rows, output)


@pytest.fixture(params=[long_case("pocl"), long_case("two pocl"), "intel", "gpu"])
def way(request, monkeypatch):
    """Skips here: a skip inside a trio test loses its reason."""
    if request.param == "gpu" and not any(device.working and device.type == "gpu" for device in listed()):
        pytest.skip("needs a GPU")
    need({"intel": "Intel", "gpu": ""}.get(request.param, "Portable"))
    if request.param == "two pocl":
        monkeypatch.setenv("POCL_DEVICES", "pthread pthread")
    return request.param


@pytest.fixture
def networks():
    files = ["maia-1500.onnx", "connect4-resnet.onnx", "go9-se-batch1.onnx", "gomoku-classic.onnx"]
    return {file: clpool.load(network_path(file)) for file in files}


async def test_the_onnx_files_match_their_golden_outputs(way, networks):
    devices = "Intel(R) OpenCL" if way == "intel" else way.split()[-1]
    async with clpool.open_pool(networks, devices=devices, precision="fp32", queues=2) as pool:
        assert len(pids(pool)) == 1 + (way == "two pocl")
        async with trio.open_nursery() as nursery:
            for file, network in [*networks.items()] * (8 if way == "two pocl" else 1):
                nursery.start_soon(assert_golden, pool, file, *golden(file, network))
        assert all(sum(w.rows for w in pool.statistics().workers if w.pid == pid) for pid in pids(pool))


async def test_options_reach_the_device_and_a_swap_builds_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("CLPOOL_CACHE", str(tmp_path))
    async with clpool.open_pool(scaler(), kernels="portable", precision="fp16", max_batch=5) as pool:
        there = pool.statistics().workers[0].networks["default"]
        assert (there.kernels, there.precision, there.max_batch) == ("portable", "fp16", 5)
        built = sorted(tmp_path.rglob("*"))
        await pool.swap(scaled(4))
        for rows in range(1, 12):
            assert_scaled(await pool.forward(numbered(0, rows).astype(np.uint8)), numbered(0, rows), 4)
        assert sorted(tmp_path.rglob("*")) == built


@pytest.mark.parametrize("spin", [0.01, 0])
async def test_one_thread_serves_all_the_queues_of_a_gpu_through_swaps(spin):
    """Any device will do, once it is called a GPU."""
    info = dataclasses.replace(next(device for device in listed() if not device.unused), type="gpu")

    async def call(pool, rows):
        for number in range(100):
            result = await pool.forward(numbered(number, rows))
            assert_scaled(result, numbered(number, rows), 1 + result.version)

    settings = read_settings({"queues": 3, "max_batch": 4, "precision": "fp32", "spin": spin})
    async with run_pool(scaler(), settings, [(info, open_backend)]) as pool:
        for version, sizes in enumerate([[1], [2, 2], [4, 4, 4], [1, 3, 30, 4, 4]], 2):
            async with trio.open_nursery() as nursery:
                for rows in sizes:
                    nursery.start_soon(call, pool, rows)
                await pool.swap(scaled(1 + version))
        assert all(worker.batches and not worker.restarts for worker in pool.statistics().workers)


async def test_a_cache_folder_may_be_shared_damaged_or_unusable(monkeypatch, tmp_path):
    async def use():
        async with clpool.open_pool(scaler()) as pool:
            assert_scaled(await pool.forward(numbered(1)), numbered(1))
            assert pool.statistics().workers[0].restarts == 0

    monkeypatch.setenv("CLPOOL_CACHE", str(cache := tmp_path / "cache"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(use)
        nursery.start_soon(use)
    files = [path for path in cache.rglob("*") if path.is_file()]
    assert files
    for path in files:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    await use()
    shutil.rmtree(cache)
    cache.write_text("a file where the folder should be, which not even root can write into")
    await use()
