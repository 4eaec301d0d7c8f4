import pytest

import clpool
from clpool.device.discovery import Address, DeviceInfo, Enumeration, arrange, enumerate_devices, select
from clpool.device.drivers import start_driver_process

POCL = "Portable Computing Language"


def device(name, type, platform, place=0, twin=0, **more):
    return DeviceInfo(index=0, name=name, type=type, platform=platform, _address=Address(platform, twin, place), **more)


MACHINE = Enumeration(
    arrange(
        [
            device("pthread-Xeon", "cpu", POCL),
            device("pthread-Xeon", "cpu", POCL, twin=1),
            device("Xeon", "cpu", "Intel(R) OpenCL"),
            device("H100", "gpu", POCL, place=1, pci_address="0000:01:00.0"),
            device("NVIDIA H100", "gpu", "NVIDIA CUDA", uuid="a", pci_address="0000:01:00.0"),
            device("NVIDIA H100", "gpu", "NVIDIA CUDA", place=1, uuid="b", pci_address="0000:02:00.0"),
            device("Radeon", "gpu", "Clover")._broken("it cannot build and run a kernel: no compiler"),
        ]
    ),
    [],
)


def test_hardware_listed_twice_is_merged_and_identical_cards_are_not():
    assert [(d.name, d.unused) for d in MACHINE.devices] == [
        ("NVIDIA H100", None),
        ("NVIDIA H100", None),
        ("Radeon", "it cannot build and run a kernel: no compiler"),
        ("H100", "it is the same hardware as device 0"),
        ("Xeon", "there is a GPU, which a busy CPU would slow down"),
        ("pthread-Xeon", "it is the same hardware as device 4"),
        ("pthread-Xeon", "it is the same hardware as device 4"),
    ]


def test_auto_takes_the_cpu_only_where_no_gpu_works():
    found = arrange([device("Radeon", "gpu", "Clover")._broken("no"), device("Xeon", "cpu", POCL)])
    assert [d.name for d in select(Enumeration(found, []), ["auto"])] == ["Xeon"]


@pytest.mark.parametrize(
    ("selectors", "indices"),
    [
        (["auto"], [0, 1]),
        (["gpu"], [0, 1]),
        (["cpu"], [4]),
        (["gpu", "CPU", 0], [0, 1, 4]),
        ([6, "3"], [6, 3]),
        (["h100"], [0, 1]),
        (["intel"], [4]),
        (["pocl"], [3, 5]),
        (["pthread"], [5]),
    ],
)
def test_selection(selectors, indices):
    assert [d.index for d in select(MACHINE, selectors)] == indices


@pytest.mark.parametrize(
    ("selector", "message"),
    [(7, "no device matches 7; there are 0: NVIDIA H100"), (-1, "matches -1"), ("", "matches ''"), (2, "no compiler")],
)
def test_a_device_that_is_missing_or_broken_is_an_error(selector, message):
    with pytest.raises(clpool.DeviceError, match=message):
        select(MACHINE, ["gpu", selector])


def test_the_machines_own_devices():
    found = clpool.devices()
    assert [d.index for d in found] == list(range(len(found)))
    assert any(d.unused is None for d in found)
    for d in found:
        assert d.device_version.startswith("OpenCL")
        assert min(d.compute_units, d.memory, len(d.name), len(d.vendor), len(d.driver_version)) > 0
    assert len({d.platform for d in found if d.type == "cpu" and d.unused is None}) <= 1


def test_no_list_of_devices_outlives_the_environment_that_it_was_made_in(monkeypatch):
    counts = []
    for shown in ("pthread pthread", "pthread"):
        monkeypatch.setenv("POCL_DEVICES", shown)
        counts.append(sum(d.platform == POCL for d in enumerate_devices(trust_cache=True).devices))
    if not any(counts):
        pytest.skip("needs PoCL")
    assert counts == [2, 1]


@pytest.mark.parametrize("stage", ["_platforms", "_describe", "_test_device"])
def test_a_driver_that_crashes_is_named_and_hides_no_other(stage, monkeypatch):
    monkeypatch.setenv("POCL_DEVICES", "pthread pthread")
    monkeypatch.setenv("BREAK_AT", stage)
    with start_driver_process("tests.device.broken_driver:main") as ahead:
        found = enumerate_devices(trust_cache=True, ahead=ahead)
    assert "driver bug" in found.why_none()
    if stage != "_platforms":
        sound = enumerate_devices(trust_cache=True).devices
        culprits = [
            d for d in sound if d not in found.devices and found.complaints and d.platform in found.complaints[0]
        ]
        assert len(found.devices) == len(sound) - len(culprits)
        assert sum(not d.working for d in found.devices) == sum(not d.working for d in sound) + (
            stage == "_test_device"
        )


@pytest.mark.parametrize(
    ("shown", "spare_cpus", "tested"),
    [("pthread pthread", True, False), ("pthread pthread", False, True), ("pthread", True, True)],
)
def test_a_cpu_that_will_not_be_used_need_not_be_tested(shown, spare_cpus, tested, monkeypatch):
    monkeypatch.setenv("POCL_DEVICES", shown)
    with start_driver_process("tests.device.broken_driver:beside_a_gpu") as ahead:
        found = enumerate_devices(spare_cpus=spare_cpus, ahead=ahead).devices
    if not any(d.platform == POCL for d in found):
        pytest.skip("needs PoCL")
    assert {d.working for d in found if d.type == "cpu"} == {not tested}
