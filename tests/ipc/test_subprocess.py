import os

import numpy as np
import pytest

import clpool
from clpool.device.drivers import start_driver_process
from clpool.ipc import system
from clpool.ipc.subprocess import Child, pack
from tests.ipc.children import SERVE

posix = pytest.mark.posix  # Windows has no empty variables


def test_messages_and_arrays_of_any_size_cross():
    arrays = {"odd": np.ones(3, np.uint8), "strided": np.ones((4, 4))[::2], "large": np.ones((999, 999), "f", "F")}
    with Child(SERVE, {"EXTRA": "given"}) as child, pack(arrays) as file:
        child.send(text := "x" * 3_000_000)
        assert child.receive(60) == (text, "given", False)
        child.send("unpack", [file.fileno()])
        assert child.receive(60) == {"odd": 3, "strided": 8, "large": 999**2}
    assert child.ended


def test_memory_and_sockets_are_shared():
    ours, theirs = system.socket_pair()
    with Child(SERVE) as child, system.anonymous_file("test") as file, ours, theirs:
        assert system.readable([ours], 0.001) == system.readable([], 0) == []
        child.send("share", [file.fileno(), theirs])
        assert child.receive(60) is False, "the child's own children would inherit the socket"
        assert system.readable([ours], None) == [ours]
        assert ours.recv(7) == b"written"
        assert system.map_file(file.fileno(), 1 << 20)[-5:] == b"hello"


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1", "ZE_AFFINITY_MASK": "4,5", "ROCR_VISIBLE_DEVICES": "1"}, {}),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, {"GPU_DEVICE_ORDINAL": "2,3"}),
        ({"HIP_VISIBLE_DEVICES": "2,3", "GPU_DEVICE_ORDINAL": "0"}, {}),
        pytest.param({"OCL_ICD_FILENAMES": ""}, {"OCL_ICD_FILENAMES": os.devnull}, marks=posix),
    ],
)
def test_a_child_sees_the_gpus_that_its_parent_was_assigned(given, added, monkeypatch):
    names = ["GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "HIP_VISIBLE_DEVICES", *given]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with start_driver_process(SERVE) as child:
        child.send("environment")
        assert {name: value for name, value in child.receive(60).items() if name in names} == given | added


@pytest.mark.parametrize(
    ("command", "timeout", "message"),
    [("hang", 0.1, r"no answer within 0\.1 s"), ("raise", 60, r"status 1.*last words")],
)
def test_silence_and_death_are_device_errors(command, timeout, message):
    with Child(SERVE) as child:
        child.send(command)
        with pytest.raises(clpool.DeviceError, match=message):
            child.receive(timeout)
    assert child.ended
