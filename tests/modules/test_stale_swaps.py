"""New weights give what the module now computes, or are refused; and the module is left as it was."""

import copy
import dataclasses
import enum
import pickle
import types
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import clpool
from clpool.network.torch import arguments
from tests.modules.helpers import assert_same, in_eval_mode, trained, with_metadata

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
SETTINGS = {"limit": 50.0, "shift": torch.zeros(3)}


def check(net, module):
    assert_same(net.reference(X.numpy()), in_eval_mode(copy.deepcopy(module), X))


class Policy(nn.Module):
    """It uses much that is neither a parameter nor a buffer."""

    def __init__(self):
        super().__init__()
        self.layer, self.outside = nn.Linear(4, 3), [nn.Linear(3, 3)]
        self.moments = types.SimpleNamespace(mean=torch.zeros(4), spread=np.ones(4, np.float32), calls=0, log=[])
        self.config = {"temperature": 1.0, "squash": True, "steps": 0}
        self.support, self.order, self.table = torch.linspace(1, 2, 3), torch.tensor([2, 0, 1]), None
        self.activation = lambda x: x.tanh()

    def forward(self, obs):
        self.moments.calls += 1
        self.moments.log.append(len(obs))
        if self.table is None:
            self.table = torch.arange(3.0).cos()
        x = self.layer((obs - self.moments.mean) / torch.from_numpy(self.moments.spread)) / self.config["temperature"]
        x = self.outside[0](self.activation(x) if self.config["squash"] else x)[:, self.order]
        x[:, 0] *= 2
        return (x * self.support * self.table + SETTINGS["shift"]).clamp(max=SETTINGS["limit"])


@pytest.fixture(scope="module")
def exported():
    return (module := Policy()), clpool.from_torch(module, X)


@pytest.fixture
def policy(exported, monkeypatch):
    for key, value in SETTINGS.items():
        monkeypatch.setitem(SETTINGS, key, copy.deepcopy(value))
    return trained(copy.deepcopy(exported[0]), 1), exported[1]


SERVED = {
    "a tensor in a helper": lambda m: m.moments.mean.add_(1),
    "a helper's tensor replaced": lambda m: setattr(m.moments, "mean", torch.ones(4)),
    "a tensor in an attribute": lambda m: m.support.mul_(2),
    "a global tensor": lambda m: SETTINGS["shift"].add_(1),
    "a layer in a plain list": lambda m: trained(m.outside[0], 2),
    "a setting that the method does not use": lambda m: m.config.update(steps=1),
    "a cache that a call has filled": lambda m: m(X),
    "a hook that only looks": lambda m: m.layer.register_forward_hook(lambda _, __, y: [].append(y.abs().sum().item())),
}


@pytest.mark.parametrize("change", SERVED)
def test_changes_that_are_served(policy, change):
    module, net = policy
    SERVED[change](module)
    before = copy.deepcopy(module.moments)
    check(net.with_weights(module), module)
    assert (module.moments.calls, module.moments.log, module.training) == (before.calls, before.log, True)


REFUSED = {
    "a number in a dict": lambda m: m.config.update(temperature=1.0001),
    "a flag in a dict": lambda m: m.config.update(squash=False),
    "a global that no sample reaches": lambda m: SETTINGS.update(limit=60.0),
    "another function of the same name": lambda m: setattr(m, "activation", lambda x: x.sin()),
    "a forward hook": lambda m: m.layer.register_forward_hook(lambda _, __, y: y * 1.0001),
    "a hook that works in place": lambda m: m.layer.register_forward_hook(
        lambda _, __, y: y[:, 1].zero_() is None or None
    ),
    "a hook before the module": lambda m: m.register_forward_pre_hook(lambda _, args: args[0].clamp(max=99)),
    "a replaced method": lambda m: setattr(m.layer, "forward", lambda x: x[:, :3]),
}


@pytest.mark.parametrize("change", REFUSED)
def test_changes_that_are_refused(policy, change):
    module, net = policy
    REFUSED[change](module)
    with pytest.raises(
        clpool.NetworkError, match=r"no longer does what was exported, from `.*test_stale_swaps.py, line"
    ):
        net.with_weights(module)


def test_indices_hooks_on_wrappers_and_hooks_on_all_modules(policy):
    module, net = policy
    wrapper = nn.DataParallel(module)
    wrapper.register_forward_hook(lambda _, __, y: -y)
    with pytest.raises(clpool.NetworkError, match="no longer does"):
        net.with_weights(wrapper)
    hook = nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1)
    with hook, pytest.raises(clpool.NetworkError, match="no longer does"):
        net.with_weights(module)
    module.order = torch.tensor([0, 1, 2])
    with pytest.raises(clpool.NetworkError, match=r"as a constant.*'order'"):
        net.with_weights(module)


def test_a_numpy_array_in_a_helper_is_never_stale(policy):
    module, net = policy
    module.moments.spread *= 2
    try:
        check(net.with_weights(module), module)
    except clpool.NetworkError as error:
        assert "as a constant" in str(error)  # noqa: PT017 - PyTorch's exporter decides which


class LowRank(nn.Linear):
    """As LoRA: eval() adds the adapter to the weight, and train() takes it out."""

    def __init__(self):
        super().__init__(4, 3)
        self.down, self.up, self.merged = nn.Parameter(torch.randn(1, 4)), nn.Parameter(torch.zeros(3, 1)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * self.up @ self.down
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


class CachedBias(nn.Linear):
    """As LeViT's attention: the first call in eval mode keeps the biases, until train() drops them."""

    def __init__(self):
        super().__init__(4, 3)
        self.biases, self.cache = nn.Parameter(torch.randn(2)), {}

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        biases = self.biases[torch.tensor([0, 1, 0])]
        return super().forward(x) + (biases if self.training else self.cache.setdefault(str(x.device), biases))


class Equivariant(nn.Module):
    """As a steerable convolution: eval() expands the coefficients into a buffer, which training mode does not have."""

    def __init__(self):
        super().__init__()
        self.coefficients = nn.Parameter(torch.randn(4))

    def expand(self):
        return torch.stack([self.coefficients.roll(turn) for turn in range(3)])

    def train(self, mode=True):
        if mode and not self.training:
            del self.filter
        elif self.training and not mode:
            self.register_buffer("filter", self.expand().detach())
        return super().train(mode)

    def forward(self, x):
        return x @ (self.expand() if self.training else self.filter).T


@pytest.mark.parametrize("kind", [LowRank, CachedBias, Equivariant])
def test_layers_that_prepare_for_inference(kind):
    module = kind()
    net = clpool.from_torch(module, X)
    for seed, mode in enumerate([True, False]):
        trained(module, seed).train(mode)
        state = {name: (x.data_ptr(), x.clone()) for name, x in module.state_dict().items()}
        new = net.with_weights(module)
        assert module.training == mode
        assert state.keys() == module.state_dict().keys()
        assert all(x.data_ptr() == state[k][0] and x.equal(state[k][1]) for k, x in module.state_dict().items())
        check(new, module)
    with pytest.raises(clpool.NetworkError, match="a state_dict is not enough"):
        net.with_weights(module.state_dict())


def test_from_torch_leaves_an_adapter_unmerged():
    module = trained(LowRank(), 1)
    weight = module.weight.clone()
    check(clpool.from_torch(module, X), module)
    assert module.weight.equal(weight)
    assert not module.merged


class FromWeights(nn.Linear):
    def sparse(self, x):
        return x @ (self.weight * torch.zeros_like(self.weight).scatter(1, self.weight.abs().topk(2).indices, 1.0)).T

    def chosen(self, x):
        gate = self.weight[0].topk(2)
        return x[:, gate.indices] * gate.values

    def power(self, x):
        return x.abs() ** self.bias[0]

    def scaled(self, x):
        return x * (1 / self.bias[0].exp().item())


@pytest.mark.parametrize("method", ["sparse", "chosen", "power", "scaled"])
def test_indices_exponents_and_numbers_follow_the_weights(method):
    module = FromWeights(4, 3)
    module.load_state_dict({"weight": torch.arange(1.0, 13).view(3, 4), "bias": torch.full((3,), 2.0)})
    net = clpool.from_torch(module, X, method=method)
    module.load_state_dict({"weight": module.weight.flip(1), "bias": module.bias + 0.5})
    assert_same(net.with_weights(module).reference(X.numpy()), in_eval_mode(module, X, method=method))


def test_a_module_whose_calls_change_its_answers_is_refused():
    class Counting(nn.Linear):
        def forward(self, x):
            self.bias += 1
            return super().forward(x)

    module = Counting(4, 3).requires_grad_(False)
    bias = module.bias.clone()
    with pytest.raises(clpool.NetworkError, match="state that a call changes"):
        clpool.from_torch(module, X)
    assert module.bias.equal(bias)


class Parts(nn.Module):
    def __init__(self, wrap=lambda layer: layer):
        super().__init__()
        self.module, self.other, self.tied = (wrap(nn.Linear(4, 4)) for _ in range(3))
        self.tied = self.module
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("order", torch.arange(4).flip(0))

    def forward(self, x):
        return self.norm(self.tied(self.module(x)))[:, self.order]


def test_a_state_dict_whatever_wrapped_it():
    net = clpool.from_torch(Parts(nn.DataParallel), X)
    for seed, wrap in enumerate([lambda m: m, nn.DataParallel, AveragedModel, partial(torch.compile, backend="eager")]):
        module = trained(Parts(), seed).bfloat16()
        new = net.with_weights(wrap(module).state_dict(keep_vars=True))
        check(new, module.float())
    state = module.state_dict()
    for key, message in [("order", "as a constant"), ("tied.bias", "are tied")]:
        with pytest.raises(clpool.NetworkError, match=message):
            net.with_weights(state | {key: state[key] * 0})
    with pytest.raises(clpool.NetworkError, match=r"no parameter or buffer named 'norm\.wieght'"):
        net.with_weights({"norm.wieght": state["norm.weight"]})


@dataclasses.dataclass
class Observation:
    board: torch.Tensor
    side: enum.Enum


def test_arguments_of_the_users_own_classes(monkeypatch):
    class Reader(nn.Linear):
        def forward(self, obs):
            return super().forward(obs.board) * obs.side.value

    module, example = Reader(4, 3), Observation(X, enum.Enum("Side", ["BLACK", "WHITE"]).WHITE)
    net = pickle.loads(pickle.dumps(clpool.from_torch(module, example)))
    new = net.with_weights(trained(module, 1))
    assert_same(new.reference({"obs_board": X.numpy()}), in_eval_mode(module, example))
    monkeypatch.setattr(arguments, "_in_this_process", {})
    with pytest.raises(clpool.NetworkError, match="only the process that made the network"):
        net.with_weights(module)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.scale, self.config = nn.LSTM(4, 3), 2.0, {"shift": 0.0}

    def forward(self, obs, state):
        y, state = self.lstm(obs[None], state)
        return y[0] * self.scale + self.config["shift"], state


FIRST_VERSION = (
    "eJylUrtuwzAM/BWBSxYjyGvyB3RqlzabYQiKTUcKZMmQKBRtkH+v7MSqm7rt0E08Ho9HUmd4RXWU5CE/g/bULg9KeC4l1yvIizKbgOoOvFZ+497g"
    "xL5k4MmFioLDvgvkINgzVsE5NATXqgF8fNk/waxKTBIabx2zDfNSdMiK9SZjuxJmzfzE3yb+dKJ59lfqr8IlxCErazwJM6wyhoLIqUMgHFbrK6Hj"
    "9LBZrmCgNuoYwyI1UaYLxL1671m7EZWqrtGM8HaETWi5Fm/oojaspz5jvHcBEySokrxRzlPMPAjtU6p2trOhh1eDp5tErRxWpKwR+r6ic/Y0WkkV"
    "vNGC+G37DpveQSEMs4dT1MnYH89yTsdzI1oclBbTf7DI2GJ65z7+vGOKrrl55cEd64Sj/oAkkbW2DhqjpX+i8Q9cPgBqEhwK"
)


def test_version_1_of_the_record():
    module, state = Recurrent(), (X[None, :, :3], X[None, :, 1:])
    net = clpool.from_torch(module, (X, state), outputs=["value", None, "cell"])
    net = with_metadata(net, {"module_record_version": 1, "module_record": FIRST_VERSION})
    inputs = {"obs": X.numpy(), "state_0": X[:, None, :3].numpy(), "state_1": X[:, None, 1:].numpy()}
    for source in trained(module, 1), module.state_dict():
        assert_same({"value": net.with_weights(source).reference(inputs)["value"]}, in_eval_mode(module, X, state)[:1])
    module.config["shift"] = 1.0
    with pytest.raises(clpool.NetworkError, match="would not compute what the module does"):
        net.with_weights(module)


class Indirect(nn.Module):
    """It reaches its layers in every way but as attributes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(5))
        first, second, third, fourth, fifth = self.layers
        self.reference, self.by_layer = weakref.ref(fourth), {fifth: 2.0}
        self.steps = [lambda x: first(x), second.forward, partial(nn.Sequential.forward, third)]

    def forward(self, x):
        SETTINGS["modes"].add(all(layer.training for layer in SETTINGS["module"].modules()))
        for step in self.steps:
            x = step(x)
        return self.layers[4](self.reference()(x)) * self.by_layer[self.layers[4]]

    def by_global(self, x):
        return SETTINGS["module"].layers[0][0](x)


class Squash:
    """Like a decorator that can wrap methods, it is a routine with no name."""

    def __get__(self, instance, owner):
        return self

    def __call__(self, x):
        return x.tanh()


@pytest.mark.parametrize("activation", [Squash(), partial(nn.functional.leaky_relu, negative_slope=0.2)])
def test_a_function_needs_no_name(activation):
    module = Policy()
    module.activation = activation
    net = clpool.from_torch(module, X)
    check(net.with_weights(trained(module, 1)), module)


def test_a_copy_runs_so_that_other_threads_may_use_the_module(monkeypatch):
    monkeypatch.setitem(SETTINGS, "module", module := Indirect())
    monkeypatch.setitem(SETTINGS, "modes", modes := set())
    net = clpool.from_torch(module, X)
    assert net.weights.keys() <= module.state_dict().keys()
    net = net.with_weights(trained(module, 1))
    assert modes == {True}
    assert_same(net.reference(X.numpy()), in_eval_mode(module, X))
    with pytest.raises(clpool.NetworkError, match=r"reaches its own 'layers\.0\.0\.weight' through a global"):
        clpool.from_torch(module, X, method="by_global")
