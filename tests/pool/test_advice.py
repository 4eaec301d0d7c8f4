"""What a pool says to a caller that leaves most of its device unused."""

import pytest
import trio

import clpool
from clpool.pool import dispatcher
from clpool.pool.costs import Costs
from tests.pool.helpers import numbered, scaler


@pytest.mark.parametrize(("row_seconds", "callers", "said"), [(0, 1, 1), (1e-3, 1, 0), (0, 4, 0)])
async def test_a_serial_caller_is_told_once_if_the_device_would_gain_from_more(
    monkeypatch, caplog, row_seconds, callers, said
):
    async def call():
        for _ in range(60):
            await pool.forward(numbered(0))

    monkeypatch.setattr(dispatcher, "_LONE_BATCHES", 20 if callers == 1 else 61)
    monkeypatch.setattr(Costs, "seconds", lambda _, rows: 1e-4 + rows * row_seconds)
    async with clpool.open_pool(scaler(), devices="numpy") as pool:
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                for _ in range(callers):
                    nursery.start_soon(call)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pool.forward, numbered(0))
                nursery.start_soon(pool.forward, numbered(1))
    assert caplog.text.count("one_request_at_a_time") == said
