"""from_torch's names, its care for the module, and its errors."""

import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import clpool
from tests.manual import code_blocks
from tests.modules.alphazero import Prediction
from tests.modules.helpers import assert_same, in_eval_mode

X = torch.rand(3, 4, generator=torch.Generator().manual_seed(0))


class Methods(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.scale = 3

    def forward(self, board):
        return self.layer(board), board.sum(1)

    def as_dict(self, board, extra, scale=1.0):
        return {"board": board * scale, "state": (self.layer(board), extra["komi"] + 1), "note": None}

    def as_fields(self, board):
        return Prediction(*self(board))

    def one_position(self, board):
        return self.layer(board.view(4))

    def sampled(self, board):
        return {"action": torch.multinomial(board.softmax(1), 1), "logits": self.layer(board)}

    def branching(self, board):
        x = self.layer(board)
        if (board[:, 0] > 0.5).any():
            x = torch.where(board[:, :1] > 0.5, x * self.scale, x)
            assert not x.isnan().any()
        if (board[:, 1] < 0.5).all():
            return x + 1
        return x + (board[:, 1:2] < 0.5)

    def looping(self, board):
        while board.max() < 100:
            board = board + 10
        return board

    def running_maximum(self, board):
        return board.cummax(1).values

    def two_shapes(self, board):
        return board if board.sum() > 0 else board[:, :1]

    def with_item(self, board):
        return board if board.sum().item() > 0 else -board

    def branching_before_an_assertion(self, board):
        if (board < 0).any():
            assert len(board[board < 0]) > 0
            return -board
        return board

    def in_numpy(self, board):
        return board.numpy().std(1)

    def mixing(self, board):
        return board.softmax(0)

    def distribution(self, board):
        return torch.distributions.Categorical(logits=board)

    def determinant(self, board):
        return torch.det(board.view(-1, 2, 2))


def shapes(specs):
    return {name: spec.shape for name, spec in specs.items()}


def test_names_come_from_parameters_and_keys():
    net = clpool.from_torch(Methods(), (X, {"komi": np.zeros(3)}, 2.0), method="as_dict")
    assert shapes(net.inputs) == {"board": (4,), "extra_komi": ()}
    assert shapes(net.outputs) == {"board": (4,), "state_0": (4,), "state_1": ()}
    assert set(net.weights) == {"layer.weight", "layer.bias"}
    assert (net.metadata["class"], net.metadata["method"]) == ("Methods", "as_dict")
    np.testing.assert_allclose(net.reference({"board": X.numpy(), "extra_komi": np.ones(3)})["board"], 2 * X.numpy())


@pytest.mark.parametrize(
    ("method", "outputs", "expected"),
    [
        ("forward", None, {"output_0": (4,), "output_1": ()}),
        ("forward", [None, "value"], {"value": ()}),
        ("as_fields", ["wdl", "policy"], {"wdl": (), "policy": (4,)}),
        ("sampled", ["logits"], {"logits": (4,)}),
        ("layer", None, {"output": (4,)}),
        ("one_position", ["policy"], {"policy": (4,)}),
    ],
)
def test_outputs(method, outputs, expected):
    assert shapes(clpool.from_torch(Methods(), X[:1], method=method, outputs=outputs).outputs) == expected


class Restless(nn.Module):
    """It holds a lock, which cannot be copied, and a run changes its input, a buffer and its attributes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout().eval())
        self.register_buffer("calls", torch.tensor(0))
        self.lock, self.history, self.last = threading.Lock(), [], None

    def forward(self, x):
        self.calls += 1
        self.last = self.layers(x.mul_(2))
        self.history.append(self.last)
        return self.last


def test_the_module_and_the_process_are_left_as_they_were(capfd):
    module, example = Restless(), X.clone()
    state = {name: x.clone() for name, x in module.state_dict().items()}
    wrapped, random_state = torch.compile(nn.DataParallel(module), backend="eager"), torch.get_rng_state()
    net = clpool.from_torch(wrapped, example)
    assert [layer.training for layer in (module, *module.layers)] == [True, True, True, False]
    assert (module.history, module.last, capfd.readouterr()) == ([], None, ("", ""))
    assert all(torch.equal(x, state[name]) for name, x in module.state_dict().items())
    assert torch.equal(example, X)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same(net.reference(X.numpy()), in_eval_mode(module, example))


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (X, {"method": "predict"}, "Methods.predict: the module has no method or submodule named 'predict'"),
        ((X, X), {}, r"does not fit the parameters \['board'\]"),
        (3, {}, "the example has no tensor"),
        (X[:, :2], {}, "it fails on the example: RuntimeError: mat1"),
        ((X, {"komi": torch.tensor(7.5)}), {"method": "as_dict"}, "'extra_komi' lacks it"),
        (X, {"outputs": ["policy"]}, r"the method returns \['output_0', 'output_1'\]"),
        (X, {"outputs": "policy"}, "must be a list of distinct names"),
        (X, {"method": "looping"}, r"branches too often .* at `while board.max.*test_from_torch.py, line"),
        (X, {"method": "two_shapes"}, "shapes of its results depend on a tensor's values at `return board if"),
        (X, {"method": "with_item"}, r"depend on a tensor's values at `return board if.*test_from_torch.py, line"),
        (X, {"method": "branching_before_an_assertion"}, "the other branch fails on the example"),
        (X, {"method": "running_maximum"}, r"no ONNX form for aten.cummax.*test_from_torch.py.*return board.cummax"),
        (X, {"method": "in_numpy"}, "it uses NumPy's 'std'"),
        (X, {"method": "mixing"}, "mixes positions"),
        (X, {"method": "distribution"}, "is a Categorical, not a tensor"),
        (
            X,
            {"method": "determinant"},
            r"(?s)unsupported operators: Det.*test_from_torch.py, line \d+: return torch.det",
        ),
    ],
)
def test_refusals(example, options, message):
    module = Methods()
    with pytest.raises(clpool.NetworkError, match=message):
        clpool.from_torch(module, example, **options)
    assert module.training


class Awkward(nn.Module):
    """PyTorch's exporter takes none of these lines as it stands."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 2, batch_first=True), 1)

    def forward(self, x):
        if x.isnan().any() or not (x < 100).all():
            raise ValueError(f"bad input of shape {x.shape}: {x}")
        x = self.encoder(x.data.view(-1, 2, 2), nn.Transformer.generate_square_subsequent_mask(2))
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        x[x < 0] = 2 * x[x < 0]
        return torch.cdist(x, x + 1).detach().cpu().numpy()


def test_code_that_the_exporter_alone_refuses():
    module, x = Awkward().eval(), X - 0.5
    assert_same(clpool.from_torch(module, X).reference(x.numpy()), [torch.from_numpy(module(x))])


def test_each_position_takes_its_own_branches():
    module, boards = Methods(), torch.tensor([[a, b, 0.3, 0.4] for a in (0.2, 0.8) for b in (0.1, 0.9)])
    net = clpool.from_torch(module, torch.zeros(1, 4), method="branching")
    assert_same(net.reference(boards.numpy()), in_eval_mode(module, boards, method="branching"))
    assert sum("layer.bias" in [x.name for x in tensor.inputs] for tensor in net._graph.tensors) == 1
    module.scale = 4  # which the example's own path does not read
    with pytest.raises(clpool.NetworkError, match="'scale' was 3"):
        net.with_weights(module)


def test_an_export_that_differs_from_the_module_is_refused():
    module = nn.Linear(4, 4)
    module.register_forward_hook(lambda _, __, y: y + 1 if torch.compiler.is_exporting() else y)
    with pytest.raises(clpool.NetworkError, match=r"would not compute what the module does: \['output'\]"):
        clpool.from_torch(module, X)


def test_what_is_not_a_finished_module():
    with pytest.raises(clpool.NetworkError, match=r"expected a torch\.nn\.Module, got OrderedDict"):
        clpool.from_torch(Methods().state_dict(), X)
    with pytest.raises(clpool.NetworkError, match="'weight' has no values yet"):
        clpool.from_torch(nn.LazyLinear(2), X)
    with warnings.catch_warnings(action="ignore"), pytest.raises(clpool.NetworkError, match="not take TorchScript"):
        clpool.from_torch(nn.Sequential(torch.jit.script(nn.Linear(4, 4))), X)


@pytest.mark.long
def test_the_manuals_program_runs_both_ways(tmp_path):
    serial, parallel, *_ = code_blocks("pytorch.md")
    program = serial + parallel.replace("(1, 9))", '(1, 9), devices="numpy")').replace("Pool(8)", "Pool(2)")
    (path := tmp_path / "example.py").write_text(program.replace("200", "4").replace("range(15)", "range(2)"))
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=200)
    assert done.stdout.count("of the games were drawn") == 4, done.stderr


def test_clpool_does_not_import_torch():
    program = "import sys, clpool.cli; [getattr(clpool, n) for n in clpool.__all__]; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=100).returncode == 0


class Lookups(nn.Embedding):
    def guarded(self, x):
        return self(x) if (x < 5).all() else self(x * 0) + 1

    def classes(self, x):
        return nn.functional.one_hot(x, 5).float()


@pytest.mark.parametrize(("method", "valid", "invalid"), [("guarded", [1, 7], [-1]), ("classes", [0, 4], [-1, 5])])
def test_an_index_fails_a_request_just_where_it_fails_the_module(method, valid, invalid):
    module = Lookups(5, 2)
    net = clpool.from_torch(module, torch.tensor([1]), method=method).with_weights(module)
    for index in valid:
        assert_same(net.reference(np.array([index])), in_eval_mode(module, torch.tensor([index]), method=method))
    for index in invalid:
        with pytest.raises(clpool.RequestError, match="out of range"):
            net.reference(np.array([index]))
