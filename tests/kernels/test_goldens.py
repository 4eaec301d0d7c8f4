"""Real networks on real devices, against what their own engines computed."""

import os

import pytest

from clpool.formats import load
from tests.kernels import emulation
from tests.runtimes import TARGETS, Target, assert_close, long_case, run_on, runtime_for
from tests.shared import golden, network_path

TRAINED = [
    "maia-1500.pb.gz",
    "meangirl-8.pb.gz",
    "g170-b6c96-s175395328-d26788732.bin.gz",
    "b7c96h3tfrs-test5-cnorm.bin.gz",
    "b10c384h6nbttflrs.bin.gz",
]
LC0_TRANSFORMERS = ["lc0-random-t1.pb.gz", "lc0-random-bt4.pb.gz"]
UNTRAINED = [
    "lc0-random-classical.pb.gz",
    "lc0-random-mlh.pb.gz",
    "lc0-random-attention.pb.gz",
    *LC0_TRANSFORMERS,
    "random-b3c48nbt-v14.txt.gz",
    "lz-0k.txt.gz",
]


def real(name):
    if name.startswith("b10c384") and "CLPOOL_TEST_B10C384" not in os.environ:
        pytest.skip("needs KataGo's b10c384 network, at the path in $CLPOOL_TEST_B10C384")
    net = load(os.environ["CLPOOL_TEST_B10C384"] if name.startswith("b10c384") else network_path(name))
    return net, *golden(name, net)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        long_case(name, target) if target.device == "pocl" else (name, target)
        for target in TARGETS
        for name in TRAINED + UNTRAINED
    ],
    ids=str,
)
def test_fp32(name, target):
    runtime_for(target)
    net, inputs, expected = real(name)
    assert_close(run_on(target, net, inputs), expected)


@pytest.mark.parametrize("target", [Target("gpu", "portable"), Target("gpu", "matrix"), *emulation.ON_GPU], ids=str)
@pytest.mark.parametrize("name", TRAINED + LC0_TRANSFORMERS)
def test_fp16_as_on_any_gpu(name, target):
    runtime_for(target)
    net, inputs, expected = real(name)
    assert_close(run_on(target, net, inputs, "fp16", limit=64), expected, "fp16")


@pytest.mark.long
@pytest.mark.parametrize("target", emulation.ON_CPU, ids=str)
@pytest.mark.parametrize("name", ["maia-1500.pb.gz", "lc0-random-t1.pb.gz"])
def test_small_networks_on_emulated_matrix_units(name, target):
    runtime_for(target)
    net, inputs, expected = real(name)
    inputs, expected = ({key: x[:2] for key, x in arrays.items()} for arrays in (inputs, expected))
    assert_close(run_on(target, net, inputs, "fp16"), expected, "fp16")


@pytest.mark.parametrize("limit", [32, 256])
@pytest.mark.parametrize("name", TRAINED + LC0_TRANSFORMERS)
def test_fp16_on_a_gpu(name, limit):
    runtime_for(Target("gpu"))
    net, inputs, expected = real(name)
    assert_close(run_on(Target("gpu"), net, inputs, "fp16", limit=limit), expected, "fp16")
