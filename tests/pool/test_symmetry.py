import numpy as np
import onnx
import pytest

import clpool
from clpool.network.symmetry import permute
from tests.formats.katago_file import KataGoFile
from tests.shared import golden, network_path

SIDE = 3
RAMP = np.arange(SIDE * SIDE, dtype=np.float32).reshape(SIDE, SIDE)


def lopsided():
    """Adds RAMP to the board, so that each result shows which way the board was turned."""
    board = clpool.Builder((1, SIDE, SIDE), "board")
    komi = board.input(1, "komi")
    board.add(RAMP).reshape(SIDE, SIDE).output("ownership").reshape(-1)
    board.branch().concat(komi).output("policy")
    board.slice(0, 1).output("corner")
    return board.build().with_symmetries((SIDE, SIDE), ["board", "policy", "ownership"])


def turn(board, transform):
    board = board[::-1] if transform & 1 else board
    board = board[:, ::-1] if transform & 2 else board
    return board.T if transform & 4 else board


def invert(board, transform):
    return turn(board.T if transform & 4 else board, transform & 3)


def positions(rows):
    rng = np.random.default_rng(0)
    return {"board": rng.integers(100, size=(rows, 1, SIDE, SIDE), dtype=np.uint8), "komi": rng.random((rows, 1))}


async def test_given_transforms_are_applied_and_undone(open_pool):
    x = positions(8)
    async with open_pool(lopsided()) as pool:
        together = await pool.forward(x, symmetry=range(8))
        for t in range(8):
            alone = await pool.forward({name: array[t] for name, array in x.items()}, symmetry=t)
            expected = x["board"][t, 0] + invert(RAMP, t)
            for result in (alone, {name: array[t] for name, array in together.items()}):
                assert result["ownership"].tolist() == expected.tolist()
                assert result["policy"].tolist() == pytest.approx([*expected.ravel(), x["komi"][t, 0]])
                assert result["corner"].tolist() == [turn(x["board"][t, 0], t)[0, 0]]
        for bad in (8, "any", [1, 2], True):
            with pytest.raises(clpool.RequestError, match="expected symmetry"):
                await pool.forward(x, symmetry=bad)


async def test_all_gives_the_average(open_pool):
    x = positions(5)
    async with open_pool(lopsided(), max_outstanding=16) as pool:
        each = [await pool.forward(x, symmetry=t) for t in range(8)]
        average = await pool.forward(x, symmetry="all")
        single = await pool.forward({name: array[0] for name, array in x.items()}, symmetry="all")
        for name, array in average.items():
            np.testing.assert_allclose(array, np.mean([result[name] for result in each], axis=0), rtol=1e-6)
            np.testing.assert_array_equal(single[name], array[0])
        assert (await pool.forward(positions(0), symmetry="all"))["policy"].shape == (0, 10)


async def test_random_transforms_follow_the_seed(open_pool):
    x = {"board": np.zeros((100, 1, SIDE, SIDE)), "komi": np.zeros((100, 1))}
    runs = []
    for _ in range(2):
        async with open_pool(lopsided(), seed=5) as pool:
            runs.append([(await pool.forward(x, symmetry="random", seed=s))["ownership"] for s in (None, None, 1, 1)])
    np.testing.assert_array_equal(*runs)
    first, second, seeded, seeded_again = runs[0]
    assert {board.tobytes() for board in first} == {invert(RAMP, t).tobytes() for t in range(8)}
    assert (first != second).any()
    assert (seeded == seeded_again).all()


async def test_the_transform_is_part_of_the_cache_key(open_pool):
    x = {name: array[0] for name, array in positions(1).items()}
    async with open_pool(lopsided(), cache_bytes=1 << 20) as pool:
        for key in (None, "position"):
            for t in (1, 6, 1):
                result = await pool.forward(x, symmetry=t, key=key)
                assert result["ownership"].tolist() == (x["board"][0] + invert(RAMP, t)).tolist()
            await pool.forward(x, symmetry="all", key=key)
        assert pool.statistics().rows == 16


async def test_a_mirror_with_a_move_for_each_column_or_its_own_permutation(open_pool):
    board = clpool.Builder((2, 3), "board").reduce("sum", 0).add(np.float32([0, 10, 20])).output("columns")
    network = board.output("listed").build()
    tensors = {"board": None, "columns": None, "listed": [[0, 1, 2], [2, 1, 0]]}
    async with open_pool(network.with_symmetries((2, 3), tensors, transforms=[0, 2])) as pool:
        await pool.swap({})  # new weights keep the declaration
        result = await pool.forward([[1, 2, 3], [0, 0, 0]], symmetry=2)
        assert result["columns"].tolist() == result["listed"].tolist() == [21, 12, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, ["board"]), r"board of \(rows, columns\)"),
        (((3, 3), ["bord"]), r"got \['bord'\]"),
        (((3, 3), ["policy"]), "at least one of the inputs"),
        (((3, 3), ["board", "corner"]), r"'corner': expected a shape that ends in \[3, 3\]"),
        (((3, 4), ["board"], [0, 4]), r"from \[0, 1, 2, 3\]"),
        (((3, 3), {"board": [[0, 1, 1]]}, [0]), "permutation"),
        (((3, 3), {"board": [[0, 1, 2]]}), "expected 8 rows"),
    ],
)
def test_a_bad_declaration_is_refused(arguments, message):
    with pytest.raises(clpool.NetworkError, match=message):
        lopsided().with_symmetries(*arguments)


@pytest.fixture(params=["g170-b6c96-s175395328-d26788732.bin.gz", "lz-0k.txt.gz"])
def go_position(request):
    """A network and one of its inputs. Skips here: a skip inside a trio test loses its reason."""
    network = clpool.load(network_path(request.param))
    return network, {key: array[3] for key, array in golden(request.param, network)[0].items()}


async def test_the_go_formats_come_with_their_symmetries(go_position, open_pool):
    network, x = go_position
    turned = {
        key: np.stack([turn(plane, 5) for plane in array]) if array.ndim == 3 else array for key, array in x.items()
    }
    async with open_pool(network) as pool:
        result, expected = await pool.forward(x, symmetry=5), await pool.forward(turned)
    policy = expected["policy"]
    expected["policy"] = np.append(invert(policy[:-1].reshape(19, 19), 5), policy[-1])
    if "ownership" in expected:
        expected["ownership"] = invert(expected["ownership"], 5)
    for output, array in expected.items():
        np.testing.assert_allclose(result[output], array, atol=1e-4)


async def test_a_swapped_file_keeps_the_board_size_and_the_symmetries(open_pool, tmp_path):
    def save(output):
        text = f'<ir_version: 8, opset_import: ["": 17]> g (float[N,3,3] x) => (float[N,3,3] {output})'
        body = f"{{ row = Constant <value_floats = [0.0, 1.0, 2.0]> () {output} = Add(x, row) }}"
        onnx.save(onnx.parser.parse_model(text + body), path := tmp_path / f"{output}.onnx")
        return path

    (katago := tmp_path / "katago.bin").write_bytes(KataGoFile().data)
    own = clpool.load(save("y")).with_symmetries((3, 3), ["x", "y"])
    async with open_pool({"katago": clpool.load(katago, board=(5, 4)), "own": own}) as pool:
        await pool.swap(katago, "katago")
        assert pool.networks["katago"].inputs["spatial"].shape == (22, 5, 4)

        await pool.swap(save("y"), "own")
        assert (await pool.forward(np.zeros((3, 3)), network="own", symmetry=2))["y"][0].tolist() == [2, 1, 0]
        await pool.swap(save("other"), "own")
        with pytest.raises(clpool.RequestError, match="no symmetries"):
            await pool.forward(np.zeros((3, 3)), network="own", symmetry=2)


@pytest.mark.parametrize(("planes", "largest"), [(8, 1), (9, 1), (18, 1), (112, 1), (112, 0), (18, 2)])
def test_large_batches_of_byte_planes_are_turned_like_any_others(planes, largest):
    rng = np.random.default_rng(0)
    boards, choices = rng.integers(0, largest + 1, (200, planes, 9, 9), np.uint8), rng.integers(8, size=200)
    table = np.stack([turn(np.arange(81).reshape(9, 9), transform).ravel() for transform in range(8)])
    expected = [[turn(plane, choice) for plane in board] for board, choice in zip(boards, choices, strict=True)]
    np.testing.assert_array_equal(permute(boards, table, choices), expected)
