import os
import sys
import time

import numpy as np
import pytest

import clpool
from clpool.device.drivers import start_driver_process
from clpool.ipc.child import Child, pack, unpack


def serve(channel):
    while True:
        command, files = channel.receive_with_files()
        if command == "unpack":
            channel.send({name: array.sum() for name, array in unpack(files[0]).items()})
        elif command == "environment":
            channel.send(dict(os.environ))
        elif command == "hang":
            time.sleep(600)
        elif command == "raise":
            raise KeyError("last words")
        else:
            channel.send((command, os.environ["EXTRA"], "trio" in sys.modules))


def test_messages_and_arrays_of_any_size_cross():
    arrays = {"odd": np.ones(3, np.uint8), "strided": np.ones((4, 4))[::2], "large": np.ones((999, 999), "f", "F")}
    with Child(f"{__name__}:serve", {"EXTRA": "given"}) as child, pack(arrays) as file:
        child.send(text := "x" * 3_000_000)
        assert child.receive(60) == (text, "given", False)
        child.send("unpack", [file.fileno()])
        assert child.receive(60) == {"odd": 3, "strided": 8, "large": 999**2}
    assert child.ended


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1", "ZE_AFFINITY_MASK": "4,5", "ROCR_VISIBLE_DEVICES": "1"}, {}),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, {"GPU_DEVICE_ORDINAL": "2,3"}),
        ({"HIP_VISIBLE_DEVICES": "2,3", "GPU_DEVICE_ORDINAL": "0"}, {}),
    ],
)
def test_a_child_sees_the_gpus_that_its_parent_was_assigned(given, added, monkeypatch):
    names = ["GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "HIP_VISIBLE_DEVICES", *given]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with start_driver_process(f"{__name__}:serve") as child:
        child.send("environment")
        assert {name: value for name, value in child.receive(60).items() if name in names} == given | added


@pytest.mark.parametrize(
    ("command", "timeout", "message"),
    [("hang", 0.1, r"no answer within 0\.1 s"), ("raise", 60, r"status 1.*last words")],
)
def test_silence_and_death_are_device_errors(command, timeout, message):
    with Child(f"{__name__}:serve") as child:
        child.send(command)
        with pytest.raises(clpool.DeviceError, match=message):
            child.receive(timeout)
    assert child.ended
