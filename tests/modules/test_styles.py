"""Modules as researchers write them go through from_torch, a pool and a swap, and must match PyTorch."""

import pytest
import torch

import clpool
from tests.modules import alphazero, muzero, policies, transformers
from tests.modules.helpers import assert_same, in_eval_mode, leaves, trained

ROWS = 7
"""No other axis has this length, so it tells where a tensor has its batch."""


def floats(*shape):
    return torch.randn(ROWS, *shape)


def planes(*shape):
    return (torch.rand(ROWS, *shape) < 0.7).float()


def integers(*shape):
    return torch.randint(3, (ROWS, *shape))


def frames():
    return torch.randint(256, (ROWS, 3, 12, 12), dtype=torch.uint8)


def mask(length):
    """The first entry is always set."""
    return (torch.rand(ROWS, length) < 0.6).index_fill(1, torch.tensor(0), True)


def lstm_state(layers, width):
    return torch.randn(layers, ROWS, width), torch.randn(layers, ROWS, width)


CASES = [
    (alphazero.Othello, "forward", lambda: (floats(5, 5),)),
    (alphazero.Tower, "forward", lambda: (planes(3, 4, 4),)),
    (alphazero.SqueezeExcitation, "forward", lambda: (planes(3, 4, 4),)),
    (alphazero.GlobalPooling, "forward", lambda: (planes(3, 4, 4), floats(5))),
    (alphazero.Symmetric, "forward", lambda: (planes(3, 4, 4),)),
    (alphazero.Hex, "forward", lambda: (integers(4, 4),)),
    (alphazero.Cube, "forward", lambda: (planes(2, 3, 3, 3),)),
    (muzero.FullyConnected, "initial_inference", lambda: (floats(3, 4),)),
    (muzero.FullyConnected, "recurrent_inference", lambda: (floats(6), integers(1))),
    (muzero.Efficient, "initial_inference", lambda: (frames(),)),
    (muzero.Efficient, "recurrent_inference", lambda: (floats(4, 3, 3), lstm_state(1, 6), integers(1))),
    (muzero.Stochastic, "forward", lambda: (floats(6), integers())),
    (muzero.Decoder, "forward", lambda: (floats(4, 2, 2),)),
    (policies.Maskable, "forward", lambda: (floats(3, 4), mask(5))),
    (policies.MultiInput, "forward", lambda: ({"image": frames(), "vector": floats(5)},)),
    (policies.Gaussian, "forward", lambda: (floats(6),)),
    (policies.Rainbow, "forward", lambda: (floats(6), mask(3))),
    (policies.RecurrentPolicy, "forward", lambda: (floats(6), lstm_state(2, 4), planes())),
    (policies.History, "forward", lambda: (integers(3),)),
    (policies.Agents, "forward", lambda: (floats(3, 4), floats(3, 5))),
    (policies.ConvLstm, "forward", lambda: (planes(3, 4, 4),)),
    (transformers.Encoder, "forward", lambda: (integers(9),)),
    (transformers.RelativeBias, "forward", lambda: (planes(3, 4, 4),)),
    (transformers.MoveDecoder, "forward", lambda: (integers(5),)),
    (transformers.Cards, "forward", lambda: (floats(5, 4), ~mask(5))),
    (transformers.Territories, "forward", lambda: (floats(3, 4),)),
]


def batch_first(tensors):
    return [x.movedim(x.shape.index(ROWS), 0) for x in tensors]


@pytest.mark.parametrize(("kind", "method", "make"), CASES, ids=[f"{c[0].__name__}.{c[1]}" for c in CASES])
def test_it_matches_pytorch_before_and_after_a_swap(pool, name, kind, method, make):
    torch.manual_seed(0)
    module, arguments = kind(), make()
    net = clpool.from_torch(module, make(), method=method)
    inputs = {key: x.numpy() for key, x in zip(net.inputs, batch_first(leaves(arguments)), strict=True)}
    pool.add(name, net)
    assert_same(pool.forward(inputs, network=name), batch_first(in_eval_mode(module, *arguments, method=method)))
    assert pool.swap(trained(module, 1), name) == 2
    assert_same(pool.forward(inputs, network=name), batch_first(in_eval_mode(module, *arguments, method=method)))
