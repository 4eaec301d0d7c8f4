"""What a swap takes from a module, and what it refuses."""

import asyncio
import copy
import os
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import clpool
from tests.modules.helpers import POOL_OPTIONS, assert_same, in_eval_mode, trained, with_metadata
from tests.serve.servers import ServerProcess

BOARDS = torch.rand(3, 2, 3, 3, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self, channels=2):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU())
        self.first, self.second, self.unused = (nn.Linear(9, 9) for _ in range(3))
        self.second.weight = self.first.weight
        self.power = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("order", torch.arange(9).flip(0))
        self.temperature, self.steps = 2.0, 0

    def forward(self, board):
        x = self.body(board).pow(self.power).mean(1).flatten(1)
        return self.second(self.first(x))[:, self.order] / self.temperature


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    return (module := Model()), clpool.from_torch(module, BOARDS)


@pytest.fixture
def module(exported, pool, name, monkeypatch):
    """A copy of the module that the pool serves under `name`. Any further export fails."""
    monkeypatch.delattr(torch.export, "export")
    pool.add(name, exported[1])
    return copy.deepcopy(exported[0])


def check(pool, name, module):
    assert_same(pool.forward(BOARDS.numpy(), network=name), in_eval_mode(module, BOARDS))


def test_rounds_of_training(pool, name, module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
    for version in 2, 3:
        optimizer.zero_grad()
        module(BOARDS).square().mean().backward()
        optimizer.step()
        module.steps += 1
        assert pool.swap(module, name) == version
        assert module.training
        check(pool, name, module)


def test_through_a_client_of_a_server_that_cannot_import_torch(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("CLPOOL_TOKEN", token := "a-token-for-swaps")
    (tmp_path / "torch.py").write_text("raise ImportError('no PyTorch here')")
    module, arguments = copy.deepcopy(exported[0]), ("builtin:go3-0x2", "--allow-swap", "--device=numpy")
    with ServerProcess(
        *arguments, "--listen=tcp://127.0.0.1:0", PYTHONPATH=str(tmp_path), CLPOOL_TOKEN=token
    ) as server:
        with clpool.BlockingClient(server.address) as first:
            first.add("net", exported[1])

        async def swap_under_asyncio():
            async with clpool.connect(server.address) as client:
                return await client.swap(nn.DataParallel(trained(module, 1)), "net")

        assert asyncio.run(swap_under_asyncio()) == 2
        with clpool.BlockingClient(server.address) as client:
            check(client, "net", module)
            assert client.swap(trained(module, 2), "net") == 3
            with pytest.raises(clpool.NetworkError, match="another structure"):
                client.swap(Model(channels=3), "net")
            check(client, "net", module)


def test_the_pool_keeps_copies(pool, name, module):
    pool.swap(module, name)
    swapped = copy.deepcopy(module)
    trained(module, 1)
    check(pool, name, swapped)


def part_compiled(module):
    module.body = torch.compile(module.body, backend="eager")
    return module


FORMS = {
    "compiled": lambda module: torch.compile(module, backend="eager"),
    "partly compiled": part_compiled,
    "parallel": nn.DataParallel,
    "compiled and parallel": lambda module: torch.compile(nn.DataParallel(module), backend="eager"),
    "averaged": AveragedModel,
    "channels last": lambda module: module.to(memory_format=torch.channels_last),
    "from inference mode": torch.inference_mode()(copy.deepcopy),
    "float64": nn.Module.double,
    "bfloat16": nn.Module.bfloat16,
}


@pytest.mark.parametrize("form", FORMS)
def test_wrappers_and_storage_formats(pool, name, module, form):
    trained(module, 1).bfloat16().float()
    pool.swap(FORMS[form](copy.deepcopy(module)), name)
    check(pool, name, module)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with a GPU")
def test_a_module_on_a_gpu(pool, name):
    wrapped = nn.DataParallel(Model().cuda())
    pool.add(name, clpool.from_torch(wrapped, BOARDS))
    pool.swap(trained(wrapped, 1), name)
    check(pool, name, wrapped.module.cpu())


def untie(module):
    module.second.weight = nn.Parameter(module.first.weight + 1)


CHANGES = {
    r"'body.0.weight' was a tensor of shape \[2, 2, 3, 3\], and is now a tensor of shape \[3,": lambda m: m.__init__(3),
    "'body.2' was a ReLU, and is now a Tanh": lambda m: m.body.add_module("2", nn.Tanh()),
    "'body.3' was absent, and is now a Tanh": lambda m: m.body.append(nn.Tanh()),
    "'body.0.padding_mode' was 'zeros', and is now 'reflect'": lambda m: setattr(m.body[0], "padding_mode", "reflect"),
    "'temperature' was 2.0, and is now 1.0": lambda m: setattr(m, "temperature", 1.0),
    "holds a tensor as a constant.*'order'": lambda m: m.order.copy_(torch.arange(9)),
    "are tied in the network": untie,
    "'first.bias' holds NaN": lambda m: m.first.bias.data.fill_(np.nan),
    "has no values yet": lambda m: m.to("meta"),
}


@pytest.mark.parametrize("message", CHANGES, ids=range(len(CHANGES)))
def test_another_module_is_refused_and_the_old_version_serves_on(pool, name, module, message):
    other = trained(copy.deepcopy(module), 1)
    CHANGES[message](other)
    with pytest.raises(clpool.NetworkError, match=message):
        pool.swap(other, name)
    assert pool.statistics().versions[name] == 1
    check(pool, name, module)


def test_a_network_from_elsewhere_takes_no_module(pool):
    with pytest.raises(clpool.NetworkError, match=r"network that came from clpool\.from_torch"):
        pool.swap(Model(), "default")


def test_a_pickled_network_still_takes_a_module(exported, pool, name, module):
    pool.swap(pickle.loads(pickle.dumps(exported[1])), name)
    pool.swap(trained(module, 1), name)
    check(pool, name, module)


def test_a_league_of_checkpoints(exported, module, tmp_path):
    """The server cannot import PyTorch, and the network that it read from a file still takes modules."""
    (tmp_path / "torch.py").write_text("raise ImportError('no PyTorch here')")
    exported[1].with_weights(trained(module, 1)).save(path := tmp_path / "best.clpool")
    players = {"default": module, "second": trained(copy.deepcopy(module), 2)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        with clpool.start_server(path, **POOL_OPTIONS) as server, clpool.BlockingClient(server.address) as client:
            assert client.add("second", players["second"]) == 1
            with pytest.raises(clpool.NetworkError, match="fits no network"):
                client.add("third", Model(channels=3))
            assert list(client.networks) == list(players)
            for name, player in players.items():
                check(client, name, player)


@pytest.mark.parametrize(
    ("change", "message"), [({"module_record_version": 3}, "in format 3"), ({"module_record": "AAAA"}, "damaged")]
)
def test_a_record_that_cannot_be_read(exported, change, message):
    module, net = exported
    with pytest.raises(clpool.NetworkError, match=message):
        with_metadata(net, change).with_weights(module)
