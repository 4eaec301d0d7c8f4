import numpy as np
import pytest

from clpool.compiler.passes import simplify
from clpool.errors import NetworkError
from clpool.formats import load, load_bytes
from clpool.network.reductions import Attention, Normalize, Softmax
from tests.formats.lc0_transformer_file import TransformerFile
from tests.formats.plain import assert_close
from tests.onnx_reader.exports import leela_transformer
from tests.onnx_reader.models import read

PLANES = np.random.default_rng(0).random((112, 8, 8)) < 0.2

VARIANTS = [
    {},
    {"gates": False, "smolgen": False, "mish": False, "wdl": False},
    {"dense": True},
    {"dense": True, "gates": False, "activations": (7, 8)},
    {"policy_encoders": 2, "activations": (4, 6)},
    {"activations": (3, 5)},
    {"activations": (2, 1), "mish": False},
    {"many_heads": True},
    {"many_heads": True, "dense": True, "policy_encoders": 1},
]


def check(file):
    expected = file.expected(PLANES)
    assert_close(load(file.data, outputs=list(expected)).reference(PLANES), expected)


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_variants(options):
    check(TransformerFile(**options))


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({"activations": (7, 8)}, {3: 4, 8: 0, 9: 0, 10: 0}),
        ({"smolgen": False}, {3: 4, 10: 0}),
        ({"many_heads": True, "dense": True}, {3: 6, 10: 0}),
        ({"many_heads": True}, {3: 134, 10: 0}),
    ],
    ids=str,
)
def test_older_files_whose_format_fields_mislead(options, stored):
    file = TransformerFile(**options)
    file.format |= stored
    check(file)


def test_the_default_heads_are_those_that_lc0_plays_with():
    net = load_bytes(TransformerFile(many_heads=True).data)
    assert list(net.outputs) == ["policy", "wdl", "moves_left"]
    assert net.metadata["heads"].endswith("policy_optimistic policy_soft policy_opponent value_q value_st")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.weights.pop(27), "has no encoder layers"),
        (lambda file: file.weights.pop(35), "the matrix that all layers share is missing"),
        (lambda file: file.weights.update({28: 3}), "8 channels do not split into 3 parts"),
        (lambda file: file.weights.pop(28), "do not split into 0 parts"),
        (lambda file: file.weights[27][1][1].update({10: {}}), "encoder1.attention has relative position weights"),
        (lambda file: file.format.update({4: 2}), "cannot have a convolution policy head"),
        (lambda file: file.format.update({9: 10}), "unknown feed forward activation format 10"),
    ],
)
def test_refusals(spoil, message):
    file = TransformerFile()
    spoil(file)
    with pytest.raises(NetworkError, match=message):
        load_bytes(file.data)


@pytest.mark.parametrize("dense", [False, True])
def test_encoders_compile_to_the_fused_operators_of_the_onnx_form(dense):
    def fused(net):
        tensors = simplify(net._graph).tensors
        return {(type(t.op), len(t.inputs)) for t in tensors if isinstance(t.op, Attention | Normalize | Softmax)}

    assert (Attention, 4) in (expected := fused(read(leela_transformer("N"))))  # the fourth is smolgen's bias
    assert fused(load(TransformerFile(dense=dense).data)) == expected
