"""A pool on a real runtime changes from quick kernels to fused ones while it serves."""

import functools
import math

import pytest
import trio

import clpool
from clpool.device.backend import open_backend
from clpool.network.accuracy import TOLERANCE, worst_error
from clpool.pool.settings import read_settings
from tests.pool.helpers import run_pool, until, wait_until


@pytest.fixture
def device():
    return next((d for d in clpool.devices() if d.working and d.type == "cpu"), None) or pytest.skip("needs a runtime")


def open_with_slow_builds(folder, device):
    """Runs in the device process. Fused kernels start to build once the file `go` exists, and note their switch."""
    from clpool.device.instance import ModelInstance
    from clpool.device.variants import KernelVariant

    build, switch = KernelVariant.build, ModelInstance.switch

    def gated_build(variant, max_batch, watcher=None):
        wait_until(lambda: variant.quick or (folder / "go").exists())
        build(variant, max_batch, watcher)

    def noted_switch(instance, deployment):
        switch(instance, deployment)
        (folder / "switched").write_text(deployment.variant.name)

    KernelVariant.build_seconds = lambda variant, max_batch: 0 if variant.quick else math.inf
    KernelVariant.build, ModelInstance.switch = gated_build, noted_switch
    return open_backend(device)


async def test_requests_and_a_swap_are_served_before_during_and_after_the_switch(device, tmp_path):
    old = clpool.load("builtin:go3-1x8")
    new = old.with_weights({name: 0.9 * array for name, array in old.weights.items()})
    inputs, versions, ready = old.sample_inputs(3), [], trio.Event()
    expected = {1: old.reference(inputs), 2: new.reference(inputs)}

    async def call():
        while True:
            result = await pool.forward(inputs)
            assert worst_error(result, expected[result.version], "fp32")[0] <= TOLERANCE["fp32"]
            versions.append(result.version)

    async def wait():
        await pool.wait_ready()
        ready.set()

    devices = [(device, functools.partial(open_with_slow_builds, tmp_path))]
    async with run_pool(old, read_settings({"max_batch": 4}), devices) as pool, trio.open_nursery() as nursery:
        for task in (call, call, wait):
            nursery.start_soon(task)
        await until(lambda: 1 in versions)
        await pool.swap(new)
        await until(lambda: 2 in versions)
        assert not ready.is_set()
        (tmp_path / "go").touch()
        await ready.wait()
        assert (tmp_path / "switched").read_text() == "fused cpu kernels"
        versions.clear()
        await until(lambda: len(versions) > 10)
        assert pool.statistics().workers[0].last_fault is None
        nursery.cancel_scope.cancel()
