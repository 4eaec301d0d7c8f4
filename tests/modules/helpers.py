import multiprocessing
import os
import sys

import numpy as np
import torch

import clpool

POOL_OPTIONS = {"devices": os.environ.get("CLPOOL_TEST_DEVICES", "numpy"), "precision": "fp32", "max_batch": 8}
"""On NumPy, which builds no kernels, unless $CLPOOL_TEST_DEVICES names other devices."""

SPAWN = multiprocessing.get_context("spawn")
FORK = multiprocessing.get_context("fork") if sys.platform == "linux" else SPAWN


def trained(module, seed):
    """The module, with all its floating-point parameters and buffers changed, as by a round of training."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point():
                noise = torch.rand(tensor.shape, generator=generator).to(tensor)
                tensor.add_((noise - 0.5) / 4 if isinstance(tensor, torch.nn.Parameter) else noise / 4)
    return module


def leaves(tree):
    """The tensors of arguments or results, in order."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, dict) or hasattr(tree, "__dataclass_fields__"):
        return leaves(list((tree if isinstance(tree, dict) else vars(tree)).values()))
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, tuple | list) else []


def in_eval_mode(module, *arguments, method="forward"):
    """What PyTorch computes."""
    was_training = module.training
    with torch.no_grad():
        result = getattr(module.eval(), method)(*arguments)
    module.train(was_training)
    return leaves(result)


def assert_same(actual, expected):
    for (name, array), tensor in zip(actual.items(), expected, strict=True):
        np.testing.assert_allclose(array, tensor.numpy(), rtol=3e-4, atol=1e-4, err_msg=name, strict=False)
        assert array.shape == tensor.shape, name


def with_metadata(net, changes):
    return clpool.Network(net._graph, net.description, metadata={**net.metadata, **changes})


def assert_equivalent(actual, expected):
    """The same containers, and tensors of the same shapes, types and values."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor | np.ndarray):
        torch.testing.assert_close(actual, expected, rtol=3e-4, atol=1e-4)
    elif isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_equivalent(*pair)
    elif isinstance(expected, dict):
        assert_equivalent(list(actual.items()), list(expected.items()))
    elif hasattr(expected, "__dataclass_fields__"):
        assert_equivalent(vars(actual), vars(expected))
    else:
        assert actual == expected
