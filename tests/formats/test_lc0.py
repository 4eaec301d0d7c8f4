import numpy as np
import onnx
import pytest

from clpool.errors import NetworkError
from clpool.formats import load_bytes
from clpool.formats.lc0 import policy as lc0_policy
from tests.formats.lc0_file import MAGIC, Lc0File, encode
from tests.formats.plain import assert_close

PLANES = np.random.default_rng(0).random((112, 8, 8)) < 0.2


def check(file):
    assert_close(load_bytes(file.data).reference(PLANES), file.expected(PLANES))


@pytest.mark.parametrize("policy", ["classical", "convolution", "attention"])
@pytest.mark.parametrize("options", [{"wdl": False}, {"mish": True, "moves_left": True}], ids=str)
def test_heads(policy, options):
    check(Lc0File(policy, **options))


@pytest.mark.parametrize("encoding", [1, 2, 3, 4])
def test_encodings(encoding):
    check(Lc0File(encoding=encoding))


@pytest.mark.parametrize("parts", [(), (2,), (3, 4), (2, 3, 4), (2, 3, 4, 5, 6)], ids=str)
def test_convolutions_with_fields_unset(parts):
    check(Lc0File(parts=parts))


@pytest.mark.parametrize("structure", [None, 1, 2])
def test_old_files_have_classical_heads_whatever_they_say(structure):
    file = Lc0File("classical", wdl=False, se=[structure == 2])
    file.format |= {3: structure, 4: 2, 5: 2}
    if structure is None:
        del file.fields[4][2], file.fields[3]
    check(file)


def test_mark_in_place_of_a_version_is_accepted():
    file = Lc0File(se=[])
    file.fields[3] = {1: 97, 2: 98, 3: 99}
    check(file)


@pytest.mark.parametrize(
    ("uci", "index", "plane"),
    [
        ("a1b1", 0, 14),
        ("e1a1", 97, 45),
        ("e1h1", 103, 16),
        ("g1f3", 159, 63),
        ("e2e4", 322, 1),
        ("a7a8", 1401, 0),
        ("a7a8q", 1792, 69),
        ("h7h8b", 1857, 68),
    ],
)
def test_policy_order(uci, index, plane):
    source, target = ("abcdefgh".index(uci[at]) + 8 * (int(uci[at + 1]) - 1) for at in (0, 2))
    assert lc0_policy.moves()[index] == (source, target, uci[4:])
    assert lc0_policy.convolution_indices()[index] == 64 * plane + source


def test_every_move_has_its_own_place():
    assert len(set(lc0_policy.convolution_indices())) == len(lc0_policy.moves()) == 1858


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("format", {3: 8}, "unknown network structure 8"),
        ("format", {4: 4}, "unknown policy format 4"),
        ("format", {5: 3}, "unknown value format 3"),
        ("format", {7: 2}, "unknown activation format 2"),
        ("format", {5: 1}, "value.dense.weight: expected 5 numbers, got 15"),
        ("format", {6: 1}, "moves_left.conv.weight: .*missing"),
        ("fields", {3: {1: 1}}, "needs Lc0 version 1.0.0, which is newer"),
        ("fields", {10: 1}, "field 10 has the wrong type"),
        ("weights", {8: {3: bytes(10), 4: 5}}, "unknown encoding 5"),
        ("weights", {8: {3: bytes(10), 2: float("nan")}}, "'value.hidden.bias' holds NaN"),
        ("weights", {2: [{}] * 1001}, "limit of 1,000 blocks"),
    ],
)
def test_refusals(part, change, message):
    file = Lc0File()
    getattr(file, part).update(change)
    with pytest.raises(NetworkError, match=message):
        load_bytes(file.data)


def wrapped_onnx(names):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 112, 8, 8] x) => (float[N, 7168] flat, float[N, 7168] squashed, float[N, 7168] spare) {
            flat = Flatten(x)
            squashed = Tanh(flat)
            spare = Neg(flat)
        }
    """)
    return MAGIC + encode({4: {2: {1: 1, 3: 5}}, 11: {1: model.SerializeToString(), **names}})


def test_embedded_onnx_takes_the_usual_names():
    net = load_bytes(wrapped_onnx({3: b"x", 6: b"flat", 4: b"squashed"}))
    flat = PLANES.ravel().astype(float)
    assert_close(net.reference({"planes": PLANES}), {"policy": flat, "value": np.tanh(flat)})


def test_embedded_onnx_without_a_named_tensor():
    with pytest.raises(NetworkError, match="embedded ONNX model: the file names the tensor 'missing'"):
        load_bytes(wrapped_onnx({3: b"x", 6: b"missing"}))
