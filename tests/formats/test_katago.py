import numpy as np
import pytest

from clpool.errors import NetworkError
from clpool.formats import load, load_bytes, text
from tests.formats.katago_file import WIDTH, KataGoFile
from tests.formats.plain import assert_close


def position(net, height, width):
    rng = np.random.default_rng(1)
    inputs = {name: rng.random(spec.shape) for name, spec in net.inputs.items()}
    mask = np.zeros(net.inputs["spatial"].shape[1:])
    mask[:height, :width] = 1
    inputs["spatial"] = (inputs["spatial"] < 0.3) * mask
    inputs["spatial"][0] = mask
    return inputs


def check(file, board=(7, 6), played=((7, 6), (4, 5))):
    net = load_bytes(file.data, board=board)
    for size in played:
        inputs = position(net, *size)
        assert_close(net.reference(inputs), file.expected(inputs))
    return net


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("version", range(8, 18))
def test_every_version(version, binary):
    net = check(KataGoFile(version, ["ordinary", "gpool"], binary=binary))
    assert f"KataGo version {version}" in net.description


@pytest.mark.parametrize("activation", ["relu", "mish", "silu"])
@pytest.mark.parametrize(
    "blocks",
    [
        ["gpool"],
        [["ordinary", "gpool"], [["ordinary"]]],
        [{}, "ffn", "ordinary"],
        [{"rope": "fixed"}],
        [{"rope": "learned"}],
        [{"rope": "fixed", "heads": 4}],
        [{"rope": "learned", "heads": 6, "shared": 3, "depth": 6}],
        [[{"rope": "learned"}, "ffn"]],
    ],
    ids=str,
)
def test_every_kind_of_block(blocks, activation):
    check(KataGoFile(17, blocks, activation=activation))


@pytest.mark.parametrize(
    "options",
    [
        {"tip": "point"},
        {"tip": "board"},
        {"activation": "identity", "scale": 0},
        {"shift": 0},
        {"policies": 4},
        {"dilation": 2},
    ],
    ids=str,
)
def test_options(options):
    check(KataGoFile(17, **options))


@pytest.mark.parametrize("version", [12, 15, 16, 17])
def test_the_optimistic_policy_is_the_second_channel(version):
    file = KataGoFile(version)
    net = load(file.data, board=(7, 6), outputs=["policy_optimistic", "policy"])
    inputs = position(net, 4, 5)
    expected = {"policy_optimistic": file.expected(inputs, 1)["policy"], "policy": file.expected(inputs)["policy"]}
    assert_close(net.reference(inputs), expected)
    assert net.metadata["heads"] == "policy policy_optimistic value score ownership"
    with pytest.raises(NetworkError, match="policy_optimistic"):
        load(KataGoFile(11).data, outputs="policy_optimistic")


def test_metadata_is_a_third_input():
    net = check(KataGoFile(15, metadata=True, activation="mish"))
    assert {name: spec.shape for name, spec in net.inputs.items()} == {
        "spatial": (22, 7, 6),
        "global": (19,),
        "metadata": (192,),
    }


@pytest.mark.parametrize(("board", "size"), [(None, (19, 19)), (9, (9, 9)), (np.int64(25), (25, 25)), ([2, 3], (2, 3))])
def test_board_option(board, size):
    net = check(KataGoFile(), board, [size])
    assert net.outputs["policy"].shape == (size[0] * size[1] + 1,)


@pytest.mark.parametrize("board", [0, 1, -9, 65, 9.5, "9", "19", (9,), (9, 9, 9), (9, 0)])
def test_bad_board(board):
    with pytest.raises(NetworkError, match="board must be"):
        load_bytes(KataGoFile().data, board=board)


def test_position_of_zeros_gives_finite_results():
    net = load_bytes(KataGoFile(17, ["gpool", {}], tip="board").data, board=5)
    results = net.reference({name: np.zeros(spec.shape) for name, spec in net.inputs.items()})
    assert all(np.isfinite(array).all() for array in results.values())


def test_weights_are_named_by_place_and_can_be_replaced():
    net = load_bytes(KataGoFile(17, [[{"rope": "learned"}]]).data, board=5)
    assert net.weights["stem.weight"].shape == (WIDTH, 22, 5, 3)
    inputs, name = position(net, 5, 5), "block0.block0.frequencies"
    changed = net.with_weights({name: -net.weights[name]})
    assert np.abs(changed.reference(inputs)["policy"] - net.reference(inputs)["policy"]).max() > 1e-3


@pytest.mark.parametrize("space", [b" ", b"\n", b" \t\r\n" * 9])
def test_text_is_a_stream_of_words_whatever_the_lines(space, monkeypatch):
    monkeypatch.setattr(text, "_PIECE", 301)  # so that pieces end in the middle of numbers
    file = KataGoFile(binary=False)
    file.data = space.join(file.data.split())
    check(file)


def nested(depth):
    return [nested(depth - 1)] if depth else "ordinary"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"version": 18}, "version 18 is newer"),
        ({"version": 7}, "version 7 is older"),
        ({"version": 15, "reserved": 1}, "unknown option 1.*newer"),
        ({"version": 15, "metadata": 2}, "unknown metadata encoder 2"),
        ({"version": 11, "activation": "gelu"}, "unknown activation 'ACTIVATION_GELU'"),
        ({"blocks": ["dilated"]}, "block0: unknown kind of block 'dilated_block'"),
        ({"blocks": ["ffn"], "gated": 0}, "without a gate"),
        ({"blocks": [{"heads": 3}]}, "3 heads"),
        ({"blocks": [nested(9)]}, "limit of 8 levels"),
        ({"least_variance": -9}, "negative variance"),
    ],
)
def test_unsupported_files(arguments, message):
    with pytest.raises(NetworkError, match=message):
        load_bytes(KataGoFile(**arguments).data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"trunk\n1\n", b"trunk\n1000000\n", "limit of 1,000 blocks"),
        (b"5\n3\n22\n6\n", b"9999\n9999\n22\n6\n", "stem: .*limit of 268,435,456 elements"),
        (b"5\n3\n22\n6\n", b"5\n3\n21\n6\n", "stem: expected 22 input channels, got 21"),
        (b"5\n3\n22\n6\n", b"4\n3\n22\n6\n", "odd size"),
        (b"5\n3\n22\n6\n", b"5\n-3\n22\n6\n", "expected a whole number, got '-3'"),
        (b"\n6\n0.01\n", b"\n6\nnan\n", "expected a positive number"),
        (b"\n6\n0.01\n", b"\n1\n0.01\n", "block0.first_norm: expected 6 channels, got 1"),
    ],
)
def test_damaged_headers(old, new, message):
    with pytest.raises(NetworkError, match=message):
        load_bytes(KataGoFile().data.replace(old, new, 1))


def test_control_character_beside_a_number_is_white_space():
    file = KataGoFile()
    file.data = file.data.replace(b"\n0.01\n", b"\n0.01\x1c\n")
    check(file)


def test_data_after_the_end_is_refused():
    with pytest.raises(NetworkError, match="more data follows"):
        load_bytes(KataGoFile().data * 2)
