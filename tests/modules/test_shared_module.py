"""A SharedModule stands in for its module: in what it takes and returns, in other processes, and with new weights."""

import copy
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import clpool
from tests.modules.helpers import FORK, POOL_OPTIONS, assert_equivalent, trained
from tests.modules.test_stale_swaps import LowRank

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")

X = torch.rand(5, 4, generator=torch.Generator().manual_seed(0))


class Prediction(NamedTuple):
    policy: torch.Tensor
    value: torch.Tensor


@dataclass(frozen=True)
class Step:
    prediction: Prediction
    state: tuple
    rewards: list
    note: str | None = None


class Agent(nn.Module):
    players = 2

    def __init__(self):
        super().__init__()
        self.body, self.lstm = nn.DataParallel(nn.Linear(4, 3)), nn.LSTM(4, 3)
        self.mark = nn.Parameter(torch.zeros(1))
        self.action_size, self.config, self.device = 3, {"temperature": 1.0}, "cuda"
        self.lock, self.optimizer = threading.Lock(), torch.optim.SGD(self.parameters())

    def forward(self, obs, mask=None, scale=1.0):
        logits = self.body(obs) * scale / self.config["temperature"]
        return Prediction(logits.softmax(-1), logits.sum(-1, keepdim=True).squeeze())

    def step(self, obs, state, *, greedy=False):
        hidden, state = self.lstm(obs["board"][None], state)
        policy = hidden[0].softmax(1)
        return Step(Prediction(policy.argmax(1) if greedy else policy, hidden[0].double()), state, [0.0] * len(policy))

    def first(self, obs):
        return {"mark": obs[:, 0] * 0 + self.mark, "rows": obs.reshape(-1, 2).detach().numpy()}

    def second(self, obs, finish=lambda y: y):
        return finish(obs[:, 0] * 0 + self.mark)

    def sample(self, obs):
        return torch.multinomial(self(obs).policy, 1), self.body(obs)


def step_arguments(rows):
    return {"board": X[:rows]}, (X[None, :rows, :3], X[None, :rows, 1:])


@pytest.fixture(scope="module")
def opened():
    module, (obs, state) = Agent(), step_arguments(1)  # with one layer and one position, the batch axis is open
    methods = {"step": {"obs": obs, "state": state, "greedy": True}, "first": X, "second": X}
    with clpool.SharedModule(module, X[:1], methods=methods, **POOL_OPTIONS) as model:
        yield module, model


@pytest.fixture
def module(opened):
    with torch.no_grad():
        yield opened[0]
    opened[0].config["temperature"] = 1.0


@pytest.fixture
def model(opened):
    opened[1].load_state_dict(opened[0].state_dict())
    return opened[1]


def test_results_have_the_modules_containers_shapes_and_types(module, model):
    for rows in 1, 2, 5:
        assert_equivalent(model(X[:rows]), module(X[:rows]))
        assert_equivalent(model.first(X[:rows]), module.first(X[:rows]))
        obs, state = step_arguments(rows)
        assert_equivalent(model.step(state=list(state), obs=obs, greedy=True), module.step(obs, state, greedy=True))
    assert_equivalent(model.forward(X[0]), module(X[0]))
    assert model.step(obs, state, greedy=True).rewards is not model.step(obs, state, greedy=True).rewards


def test_inputs_of_every_kind(module, model):
    x = X.bfloat16().float()
    for given in x.clone().requires_grad_(), x.bfloat16(), x.double(), x.numpy(), x.T.contiguous().T:
        assert_equivalent(model(obs=given, mask=None, scale=1), module(x))


def test_arguments_that_the_network_cannot_follow_are_refused(model):
    obs, state = step_arguments(2)
    for call, message in [
        (lambda: model(X, scale=2.0), "'scale' is fixed at 1.0, as in the example, but is 2.0"),
        (lambda: model(X, X), "'mask' is fixed at None, as in the example, but is a tensor"),
        (lambda: model.step(obs, state), "expected the argument 'greedy'"),
        (lambda: model.step({"image": X}, state, greedy=True), r"the parts \['board'\]"),
        (lambda: model.step(obs, step_arguments(3)[1], greedy=True), "the same number of positions"),
        (lambda: model(X.tolist()), "expected a tensor for 'obs', got list"),
        (lambda: model(X[:, :2]), r"expected shape \[4\]"),
        (lambda: model.second(X[0]), "to have 2 axes"),
        (model.train, "always in eval mode"),
        (lambda: copy.deepcopy(model), "would share its weights"),
    ]:
        with pytest.raises(clpool.RequestError, match=message):
            call()
    with pytest.raises(TypeError, match="unexpected keyword argument"):
        model(X, temperature=1)


def test_a_copy_has_plain_attributes_and_no_weights(module, model):
    pickled = pickle.dumps(model)
    assert module.body.module.weight.detach().numpy().tobytes() not in pickled
    with pickle.loads(pickled) as other:
        assert other.eval().to("cuda").cpu().train(False) is other
        assert (other.action_size, other.players, other.config, other.training) == (3, 2, {"temperature": 1.0}, False)
        assert other.device == next(other.parameters()).device == torch.device("cpu")
        assert not any(hasattr(other, name) for name in ("lock", "optimizer", "body", "mark", "sample"))
    assert_equivalent(model(X), module(X))


def test_any_state_of_the_class_loads_and_the_module_stays_as_it_was(module, model):
    own, other = copy.deepcopy(module.state_dict()), trained(Agent(), 1)
    model.load_state_dict(nn.DataParallel(other).state_dict())
    assert_equivalent(model(X), other(X))
    assert_equivalent(module.state_dict(), own)
    model.load_state_dict({"mark": torch.tensor([7.0]), "unknown": X}, strict=False)
    assert model.second(X).tolist() == [7] * 5
    assert_equivalent(model(X), other(X))


def test_a_refused_state_changes_no_method(module, model):
    versions, state = model.client.statistics().versions, trained(Agent(), 1).state_dict()
    for bad, message in [
        ({key: x for key, x in state.items() if key != "mark"}, r"lacks \['mark'\]"),
        (state | {"mark": X}, "size mismatch for mark"),
        (state | {"mark": torch.tensor([np.nan])}, "'mark' holds NaN"),
        (list(state), "expected a state_dict or a module, got list"),
    ]:
        with pytest.raises(clpool.NetworkError, match=message):
            model.load_state_dict(bad)
    module.config["temperature"] = 0.5
    with pytest.raises(clpool.NetworkError, match="no longer does what was exported"):
        model.load_state_dict(state)
    assert model.client.statistics().versions == versions


def test_all_methods_change_together_while_threads_call(module, model):
    stop, state = threading.Event(), module.state_dict()

    def marks():
        seen = []
        while not stop.is_set():
            seen += [model.first(X)["mark"][0].item(), model.second(X)[0].item()]
        return seen

    with ThreadPoolExecutor(2) as threads:
        callers = [threads.submit(marks) for _ in range(2)]
        try:
            for mark in 1.0, 2.0, 3.0:
                model.load_state_dict(state | {"mark": torch.tensor([mark])})
                assert model.second(X)[0] == mark
        finally:
            stop.set()
    assert all(caller.result() == sorted(caller.result()) for caller in callers)


def train_elsewhere(model):
    torch.manual_seed(1)
    model.load_state_dict(Agent().state_dict())
    model.close()


def test_another_process_loads_weights_and_cannot_end_the_server(module, model):
    (trainer := FORK.Process(target=train_elsewhere, args=(model,))).start()
    trainer.join(100)
    assert trainer.exitcode == 0
    torch.manual_seed(1)
    assert_equivalent(model(X), Agent()(X))


def test_a_layer_that_prepares_for_inference_and_the_end_of_the_block():
    module = LowRank()
    with clpool.SharedModule(module, X, **POOL_OPTIONS) as model, torch.no_grad():
        model.load_state_dict(copy.deepcopy(trained(module, 1).state_dict()))
        assert_equivalent(model(X), module(X))
        other = pickle.loads(pickle.dumps(model))
        with pytest.raises(clpool.NetworkError, match="pass the module itself"):
            other.load_state_dict(module.state_dict())
        other.load_state_dict(trained(module, 2))
        assert_equivalent(other(X), module(X))
        other.close()
    with pytest.raises(clpool.PoolClosed):
        model(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "expected an example"),
        ({"methods": ["forward"]}, "to map the names of methods to examples"),
        ({"methods": {"sample": X}}, "sampled at random"),
        ({"example": X, "max_bacth": 3}, "max_bacth"),
    ],
)
def test_what_cannot_be_shared(options, message):
    with pytest.raises(clpool.Error, match=message):
        clpool.SharedModule(Agent(), **options)


@pytest.mark.long
def test_the_benchmark_runs_and_gets_right_outputs():
    sizes = ["--actors=1", "--blocks=1", "--channels=8", "--league=builtin:chess-1x8", "--players=2", "--seconds=0.1"]
    script = Path(__file__).resolve().parents[2] / "scripts" / "bench" / "shared_module.py"
    done = subprocess.run([sys.executable, script, *sizes, "--devices=numpy"], capture_output=True, timeout=200)
    assert (done.returncode, done.stdout.count(b"checkpoints get")) == (0, 2), done.stderr
