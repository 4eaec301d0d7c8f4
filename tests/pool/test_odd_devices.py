"""Under devices="auto", a weak device holds nothing up. And swaps hide no hung one."""

import functools

import pytest
import trio

import clpool
from clpool.device.discovery import DeviceInfo, Enumeration, arrange
from clpool.pool import opening
from tests.pool.faults import FOREVER, TIMEOUT, Faults, _open, assert_serves, open_faulty, worker
from tests.pool.helpers import assert_scaled, numbered, scaled, scaler, until


def versions(pool):
    """What each device has loaded."""
    return {w.device: {name: x.version for name, x in w.networks.items()} for w in pool.statistics().workers}


@pytest.mark.parametrize(("queues", "in_use"), [("auto", [1, 2, 3, 3]), (1, [1, 1, 1, 1])])
async def test_each_further_network_brings_a_spare_queue_into_use(tmp_path, queues, in_use):
    (gpu := Faults(tmp_path, type="gpu")).spare_queues = 2

    async def call(number):
        for first in range(30):
            assert_scaled(await pool.forward(numbered(first, 4), network=str(number)), numbered(first, 4), 2 + number)

    async with open_faulty({}, gpu, queues=queues) as pool:
        for number, expected in enumerate(in_use):
            await pool.add(str(number), scaler().with_weights(scaled(2 + number)))
            assert len(pool.statistics().workers) == expected
        gpu.arm("batch", "crash")
        for _ in range(2):  # across a restart, and after it
            async with trio.open_nursery() as nursery:
                for number in [0, 1, 2, 3] * 2:
                    nursery.start_soon(call, number)
        assert [(w.restarts, w.batches > 0) for w in pool.statistics().workers] == [(1, True)] * in_use[-1]


async def test_a_second_device_neither_delays_nor_vetoes_a_swap(tmp_path):
    weak, strong = Faults(tmp_path, "weak"), Faults(tmp_path, "strong")
    async with open_faulty({"default": scaler()}, weak, strong) as pool:
        weak.arm("load", "error", FOREVER)
        assert await pool.swap(scaled(3)) == 2
        await pool.wait_ready()
        await assert_serves(pool, factor=3)
        assert versions(pool) == {"weak": {}, "strong": {"default": 2}}
        assert (worker(pool).state, worker(pool).restarts) == ("ready", 0)
        weak.arm("load", "wait")
        assert await pool.swap(scaled(4)) == 3
        await assert_serves(pool, factor=4)
        weak.disarm("load")
        await pool.wait_ready()
        assert versions(pool) == {"weak": {"default": 3}, "strong": {"default": 3}}


async def test_requests_end_when_the_only_device_that_took_their_network_fails(tmp_path):
    weak, strong = Faults(tmp_path, "weak"), Faults(tmp_path, "strong")
    async with open_faulty(scaler(), weak, strong, max_failures=1) as pool:
        weak.arm("load", "error", FOREVER)
        await pool.swap(scaled(3))
        await pool.wait_ready()
        strong.arm("start", "crash", FOREVER)
        strong.arm("batch", "crash")
        with pytest.raises(clpool.DeviceError, match="no device is left"), trio.fail_after(60):
            await pool.forward(numbered(1))


def _open_by_name(faults, info):
    return _open(faults[info.name], info)


@pytest.mark.parametrize("networks", [{"default": scaler()}, {}], ids=["opening", "adding"])
async def test_the_cpu_takes_a_network_that_every_gpu_refuses(tmp_path, monkeypatch, networks):
    faults = {kind: Faults(tmp_path, kind, kind) for kind in ("gpu", "cpu")}
    found = Enumeration(arrange([device.info for device in faults.values()]), [])
    monkeypatch.setattr(opening, "enumerate_devices", lambda **_: found)
    monkeypatch.setattr(opening, "open_backend", functools.partial(_open_by_name, faults))
    faults["gpu"].arm("load", "error", FOREVER)
    async with clpool.open_pool(networks) as pool:
        await pool.add("default", scaler())
        await assert_serves(pool)
        assert versions(pool)["cpu"] == {"default": 1}


def test_auto_leaves_out_emulators_and_the_direct3d_copy_of_a_gpu():
    def used(*devices):
        found = [DeviceInfo(index=0, name=n, type=t, platform=p, _vendor_id=v) for n, t, p, v in devices]
        return [(device.name, device.platform) for device in arrange(found) if device.unused is None]

    cpu = "Core i7", "cpu", "Intel(R) OpenCL", 0x8086
    fpga = "Intel(R) FPGA Emulation Device", "accelerator", "Intel(R) FPGA Emulation Platform for OpenCL(TM)", 0x1172
    assert used(fpga, ("Microsoft Basic Render Driver", "gpu", "OpenCLOn12", 0x1414), cpu) == [cpu[::2]]
    own, copy = ("gfx1030", "gpu", "AMD", 0x1002), ("AMD Radeon RX 6800", "gpu", "OpenCLOn12", 0x1002)
    without_driver = "Intel(R) UHD Graphics", "gpu", "OpenCLOn12", 0x8086
    assert used(copy, without_driver, own, cpu) == [own[::2], without_driver[::2]]


async def test_swaps_do_not_hide_a_hung_batch(tmp_path, clock):
    faults = Faults(tmp_path)
    async with open_faulty(scaler(), faults, queues=2) as pool:
        faults.arm("batch", "hang")
        ticket = pool.submit_nowait(numbered(1))
        await until(lambda: not faults.armed("batch"))
        for _ in range(10):
            await pool.swap(scaled(2))
            clock.jump(TIMEOUT / 4)
            await trio.testing.wait_all_tasks_blocked()
            await until(lambda: worker(pool).state == "ready")
            if worker(pool).restarts:
                break
        assert "in a batch" in worker(pool).last_fault
        assert_scaled(await ticket.result(), numbered(1))
