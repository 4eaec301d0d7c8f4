import functools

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
    from tests.modules.helpers import POOL_OPTIONS

    with clpool.BlockingPool("builtin:go3-0x2", **POOL_OPTIONS) as pool:
        yield pool


@pytest.fixture
def name(request):
    """For the test's own network in the pool."""
    return request.node.name
