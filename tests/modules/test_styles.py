"""Modules as researchers write them must match PyTorch: in a pool, as a SharedModule, and with new weights."""

import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn

import clpool
from tests.modules import alphazero, muzero, policies, transformers
from tests.modules.helpers import FORK, POOL_OPTIONS, SPAWN, assert_equivalent, assert_same, leaves, trained
from tests.runtimes import long_case

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")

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


def name_of(kind, method):
    return kind.__name__ if method == "forward" else f"{kind.__name__}.{method}"


def call_all(model, arguments):
    return {name: operator.attrgetter(name)(model)(*given) for name, given in arguments.items()}


def pickled_results(model, pickled_arguments):
    """As bytes, since PyTorch would pass each tensor between the processes in a file of its own."""
    return pickle.dumps(call_all(model, pickle.loads(pickled_arguments)))


@pytest.fixture(scope="module")
def actors():
    with ProcessPoolExecutor(1, FORK) as forked, ProcessPoolExecutor(1, SPAWN) as spawned:
        yield forked, spawned


@pytest.mark.parametrize(
    "family", [muzero, *map(long_case, [alphazero, policies, transformers])], ids=lambda family: family.__name__
)
def test_they_match_pytorch_before_and_after_a_change_of_weights(actors, family):
    """A family's cases are parts of one module, so that they share a server."""
    torch.manual_seed(0)
    cases = [case for case in CASES if case[0].__module__ == family.__name__]
    module = nn.ModuleDict({kind.__name__: kind() for kind, _, _ in cases})
    examples, arguments = ({name_of(kind, method): make() for kind, method, make in cases} for _ in range(2))
    with clpool.SharedModule(module, methods=examples, **POOL_OPTIONS) as model:
        for version in 1, 2:
            if version == 2:
                model.load_state_dict(trained(module.train(), 1).state_dict())
            calls = [actor.submit(pickled_results, model, pickle.dumps(arguments)) for actor in actors]
            with torch.no_grad():
                expected = call_all(module.eval(), arguments)
            for name, network in model.client.networks.items():
                inputs = zip(network.inputs, batch_first(leaves(arguments[name])), strict=True)
                result = model.client.forward({key: x.numpy() for key, x in inputs}, network=name)
                assert_same(result, batch_first(leaves(expected[name])))
                assert result.version == version, name
            for call in calls:
                assert_equivalent(pickle.loads(call.result()), expected)
