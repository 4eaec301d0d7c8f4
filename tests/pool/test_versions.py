"""Named networks, swaps and pins."""

import numpy as np
import pytest
import trio

import clpool
from tests.pool.helpers import assert_scaled, frozen, numbered, scaled, scaler


async def test_named_networks_come_and_go(open_pool):
    async with open_pool({"double": scaler(2), "triple": scaler(3)}) as pool:
        x = numbered(1, 3)
        with pytest.raises(clpool.RequestError, match=r"name one of \['double', 'triple'\]"):
            await pool.forward(x)
        assert await pool.add("five", scaler(5)) == 1
        with pytest.raises(clpool.RequestError, match="already has"):
            await pool.add("five", scaler(9))
        with frozen(pool):
            tickets = {
                n: pool.submit_nowait(x, network=name) for name, n in [("double", 2), ("triple", 3), ("five", 5)]
            }
            await pool.remove("five")
        for factor, ticket in tickets.items():
            assert_scaled(await ticket.result(), x, factor)
        assert list(pool.networks) == ["double", "triple"]
        with pytest.raises(clpool.RequestError, match="got 'five'"):
            await pool.forward(x, network="five")
        assert await pool.add("five", scaler(5)) == 2


async def test_each_result_under_swaps_is_wholly_of_the_version_it_names(open_pool):
    async with open_pool(scaler(1), max_batch=8) as pool, trio.open_nursery() as nursery:
        versions = set()

        async def caller(rows):
            while True:
                result = await pool.forward(numbered(1, rows))
                assert_scaled(result, numbered(1, rows), result.version)
                versions.add(result.version)

        for rows in (1, 3, 50):
            nursery.start_soon(caller, rows)
        for version in range(2, 8):
            assert await pool.swap(scaled(version) if version % 2 else scaler(version)) == version
            assert (await pool.forward(numbered(1))).version == version
        nursery.cancel_scope.cancel()
    assert len(versions) > 3


async def test_a_pinned_version_outlives_swaps_until_it_is_let_go(open_pool):
    async with open_pool(scaler(1)) as pool:
        async with pool.pin() as version:
            await pool.swap(scaled(2))
            await pool.swap(scaled(3))
            assert_scaled(await pool.forward(numbered(1), version=version), numbered(1), 1)
            assert_scaled(await pool.forward(numbered(1)), numbered(1), 3)
            with pytest.raises(clpool.RequestError, match=r"\[1, 3\], got 2"):
                await pool.forward(numbered(1), version=2)
        with pytest.raises(clpool.RequestError, match="pinned"):
            await pool.forward(numbered(1), version=version)


async def test_a_bad_swap_leaves_the_old_version_serving(open_pool, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(b"\x08\x07not a network")
    bad = [
        ({"nope": np.eye(4)}, "no weights named"),
        ({"scale.weight": np.eye(5)}, r"expected \[4, 4\], got \[5, 5\]"),
        ({"scale.weight": np.full((4, 4), np.nan)}, "NaN"),
        ({"scale.weight": "text"}, "array of numbers"),
        (tmp_path / "missing.onnx", "missing.onnx"),
        (tmp_path / "cut.onnx", "cut.onnx"),
        (None, "got NoneType"),
    ]
    async with open_pool(scaler()) as pool:
        for source, message in bad:
            with pytest.raises(clpool.NetworkError, match=message):
                await pool.swap(source)
        with frozen(pool), trio.move_on_after(0.1):
            await pool.swap(scaled(9))
        result = await pool.forward(numbered(1))
        assert_scaled(result, numbered(1))
        assert result.version == 1
        assert await pool.swap("builtin:go5-1x4") == 2
        assert (await pool.forward(np.zeros((18, 5, 5))))["policy"].shape == (26,)
