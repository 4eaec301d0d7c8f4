import functools
import os

import pytest

import clpool

pytest.importorskip("torch")
pytest.importorskip("onnxscript")


@pytest.fixture(scope="package", autouse=True)
def one_operator_table():
    """PyTorch's exporter builds the same table for each export, which takes longer than all else in these tests."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(scope="module")
def pool():
    """On NumPy, which builds no kernels, unless $CLPOOL_TEST_DEVICES names other devices."""
    devices = os.environ.get("CLPOOL_TEST_DEVICES", "numpy")
    with clpool.BlockingPool("builtin:go3-0x2", devices=devices, precision="fp32", max_batch=8) as pool:
        yield pool


@pytest.fixture
def name(request):
    """For the test's own network in the pool."""
    return request.node.name
