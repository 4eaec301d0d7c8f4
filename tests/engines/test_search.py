"""The search, on Connect Four with a network that knows nothing."""

import functools

import connect4
import numpy as np
import pytest
import trio
from search import Node, search, search_alone, together


def position(columns):
    result = connect4.Position()
    for column in columns:
        result = result.play(int(column))
    return result


class Ignorant:
    def __init__(self):
        self.asked, self.in_flight, self.most_in_flight = [], 0, 0

    async def __call__(self, positions):
        self.asked += positions
        self.in_flight += len(positions)
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await trio.sleep(1)
        self.in_flight -= len(positions)
        return connect4.decode(
            positions, {"policy": np.full((len(positions), 7), -2.0), "value": np.zeros((len(positions), 1))}
        )


def nodes(node):
    yield node
    for child in node.children:
        yield from nodes(child)


def assert_sound(root):
    for node in nodes(root):
        assert node.pending == 0
        if node.children:
            assert node.visits == 1 + sum(child.visits for child in node.children)
            assert node.total == pytest.approx(-sum(child.total for child in node.children))


@pytest.mark.parametrize(("tasks", "leaves"), [(1, 1), (1, 8), (16, 1), (4, 4)])
async def test_virtual_loss_spreads_the_tasks_over_different_leaves(autojump_clock, tasks, leaves):
    await search(root := Node(position("")), evaluate := Ignorant(), 300, tasks=tasks, leaves=leaves)
    assert root.visits == 300
    assert evaluate.most_in_flight == tasks * leaves
    assert len(set(map(id, evaluate.asked))) == len(evaluate.asked)
    assert_sound(root)


@pytest.mark.parametrize(("moves", "best"), [("343434", {3}), ("34343", {3}), ("2233", {1, 4})])
async def test_it_wins_blocks_and_sets_up_a_double_threat(autojump_clock, moves, best):
    await search(root := Node(position(moves)), Ignorant(), 3000, tasks=3, leaves=2)
    assert root.best().move in best
    assert_sound(root)


async def test_a_cancelled_search_can_go_on(autojump_clock):
    root = Node(position("33"))
    with trio.move_on_after(5.5):
        await search(root, Ignorant(), 1000, tasks=4, leaves=3)
    assert 0 < root.visits < 100
    assert_sound(root)
    await search(root, Ignorant(), 200, tasks=4, leaves=3)
    assert root.visits == 200
    assert_sound(root)


async def test_noise_keeps_the_moves_and_their_total(autojump_clock):
    await search(root := Node(position("000000")), Ignorant(), 3)

    def priors():
        return {child.move: child.prior for child in root.children} | {move: prior for prior, move in root.untried}

    before = priors()
    root.add_noise(np.random.default_rng(0), 1.0)
    assert sorted(priors()) == [1, 2, 3, 4, 5, 6]
    assert len(set(priors().values())) == 6
    assert sum(priors().values()) == pytest.approx(0.75 * sum(before.values()) + 0.25)


def test_the_rules_and_the_planes_agree_with_a_plain_grid():
    rng = np.random.default_rng(0)
    steps = [(0, 1), (1, 0), (1, 1), (1, -1)]
    lines = [[(r + i * dr, c + i * dc) for i in range(4)] for r in range(6) for c in range(7) for dr, dc in steps]
    lines = np.array([[7 * r + c for r, c in line] for line in lines if line[3][0] < 6 and 0 <= line[3][1] < 7])
    for _ in range(200):
        now, grid = connect4.Position(), np.zeros((6, 7), int)
        while now.outcome is None:
            assert now.moves() == np.flatnonzero(grid[5] == 0).tolist()
            column = int(rng.choice(now.moves()))
            grid[np.count_nonzero(grid[:, column]), column] = 1
            now, grid = now.play(column), -grid
            assert now.outcome == (-1 if (grid.take(lines) == -1).all(1).any() else 0 if grid.all() else None)
        np.testing.assert_array_equal(connect4.encode([now])[0], [grid == 1, grid == -1, np.ones((6, 7))])
    drawn = "436014551150160155104632660465204242223333"
    assert [position(drawn[:length]).outcome for length in range(43)] == [None] * 42 + [0]


async def test_a_games_samples_favour_the_player_who_moved_last(autojump_clock):
    boards, policies, values = await connect4.self_play(Ignorant(), np.random.default_rng(0), visits=20, leaves=2)
    assert boards[:, :2].sum((1, 2, 3)).tolist() == list(range(len(boards)))
    assert np.sign(values[::-1]).tolist() == [(-1) ** back for back in range(len(values))]
    assert values[-1] == 1
    np.testing.assert_allclose(policies.sum(1), 1, rtol=1e-6)


async def test_a_search_alone_grows_the_same_tree_as_one_task(autojump_clock):
    await search(tasked := Node(position("2233")), Ignorant(), 500, leaves=4)
    await search_alone(alone := Node(position("2233")), Ignorant(), 500, 4)
    assert [(n.move, n.visits, n.total) for n in nodes(alone)] == [(n.move, n.visits, n.total) for n in nodes(tasked)]
    assert_sound(alone)


async def test_games_together_share_requests_and_get_their_own_answers(autojump_clock):
    sizes, answers = [], {}

    async def evaluate(numbers):
        sizes.append(len(numbers))
        await trio.sleep(1)
        return (-number for number in numbers)

    async def game(length, ask):
        answers[length] = [await ask([100 * length + turn] * length) for turn in range(length)]

    await together(evaluate, [functools.partial(game, length) for length in range(5)], group=3)
    assert answers == {n: [[-100 * n - turn] * n for turn in range(n)] for n in range(5)}
    assert sorted(sizes) == sorted([1 + 2, 2, *[3 + 4] * 3, 4])
    assert trio.current_time() == 4  # the groups did not wait for each other


async def test_games_together_end_on_a_time_limit_or_an_error(autojump_clock):
    async def endless(ask):
        while True:
            await connect4.self_play(ask, np.random.default_rng(0), visits=4, leaves=2)

    async def broken(ask):
        await ask([position("")])
        raise LookupError

    with trio.move_on_after(100) as limit:
        await together(Ignorant(), [endless] * 3, group=2)
    assert limit.cancelled_caught
    with pytest.RaisesGroup(LookupError):
        await together(Ignorant(), [endless, broken, endless], group=2)
