"""Single positions that arrive together share a request in the scheduler. Each must still end by itself, once."""

import contextlib
import itertools
import os
import random
import signal
import tempfile
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import clpool
from tests.pool.faults import PAST_FP16, PAST_FP32, POISON, Faults, open_faulty, worker
from tests.pool.helpers import assert_scaled, frozen, numbered, scaled, scaler, until
from tests.pool.served import served

VALUES = {"overflows fp16": PAST_FP16, "overflows fp32": PAST_FP32, "has no answer": 3e38, "crashes": POISON}
ERRORS = {
    "is cancelled at once": (clpool.RequestError, "cancelled"),
    "is cancelled later": (clpool.RequestError, "cancelled"),
    "expires": (clpool.DeadlineExceeded, None),
    "holds a NaN": (clpool.RequestError, "expected finite values"),
    "has no answer": (clpool.RequestError, "NaN or infinite values for position 0"),
    "crashes": (clpool.DeviceError, "brought a device process down"),
}
FATES = ["is answered"] * 6 + ["overflows fp16", "overflows fp32", *ERRORS.keys() - {"crashes"}]


@pytest.fixture(params=["embedded", "embedded with a cache", "client", "client with a cache"])
def open_bursts(request, tmp_path):
    @contextlib.asynccontextmanager
    async def open_bursts():
        device = Faults(tmp_path, fp16=True)
        options = {"max_batch": 16, "cache_bytes": 1 << 20 if "cache" in request.param else 0}
        if "embedded" in request.param:
            async with open_faulty(scaler(), device, **options) as pool:
                yield Bursts(pool, pool)
            return
        with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
            async with served(device, f"unix:{folder}/s", **options) as (pool, at), clpool.connect(at) as client:
                yield Bursts(pool, client)

    return open_bursts


class Bursts:
    def __init__(self, pool, caller):
        self.pool, self.caller = pool, caller
        self._numbers = itertools.count(1000)

    async def run(self, fates, kill=False):
        """Submit a position for each fate while the device is stopped, and see that each meets its own."""
        ended, sent = Counter(), []
        with frozen(self.pool):
            for fate in fates:
                if fate != "holds a NaN" or self.caller is not self.pool:  # a pool's own callers get the error at once
                    sent.append((fate, *self._submit(fate, lambda ticket: ended.update([ticket]))))
            await until(lambda: self.pool.statistics().outstanding or not self.caller.outstanding)
            await until(lambda: all(ticket.done() for fate, _, ticket in sent if fate == "expires"))
            for fate, _, ticket in sent:
                if fate == "is cancelled later":
                    assert ticket.cancel()
            if kill:
                os.kill(worker(self.pool).pid, signal.SIGKILL)
        await self.caller.join()
        assert ended == Counter(ticket for _, _, ticket in sent)
        for fate, x, ticket in sent:
            if fate in ERRORS:
                with pytest.raises(ERRORS[fate][0], match=ERRORS[fate][1]):
                    ticket.result_nowait()
            else:
                assert_scaled(ticket.result_nowait(), x)
        assert self.caller.outstanding == 0
        await until(lambda: not self.pool.statistics().outstanding and worker(self.pool).state == "ready")

    def _submit(self, fate, callback):
        x = numbered(next(self._numbers))
        x[0] = np.nan if fate == "holds a NaN" else VALUES.get(fate, x[0])
        # A client in another language need not look for NaN.
        with mock.patch("clpool.api.signature.has_nan", never), mock.patch("clpool.network.arrays.has_nan", never):
            ticket = self.caller.submit_nowait(x, callback, timeout=0.01 if fate == "expires" else None)
        if fate == "is cancelled at once":
            assert ticket.cancel()
        return x, ticket


def never(_):
    return False


async def test_each_meets_its_own_fate(open_bursts):
    rng = random.Random(0)
    async with open_bursts() as bursts:
        await bursts.run(["is answered"] * 60)
        for _ in range(6):
            await bursts.run(rng.choices(sorted(FATES), k=60))
        for fate in sorted(set(FATES)):
            await bursts.run([fate] * 20)
            await bursts.run([fate] * 19 + ["is answered"])
        assert worker(bursts.pool).restarts == 0
        await bursts.run(rng.choices(sorted(FATES), k=60), kill=True)
        assert worker(bursts.pool).restarts == 1


@pytest.mark.parametrize("open_bursts", ["embedded", "client with a cache"], indirect=True)
async def test_one_that_crashes_the_device_fails_alone(open_bursts):
    async with open_bursts() as bursts:
        await bursts.run(["is answered"] * 30)
        await bursts.run(["is answered"] * 20 + ["is cancelled later", "crashes"] + ["is answered"] * 8)


async def test_cancelled_positions_do_not_keep_a_replaced_version(tmp_path):
    async with open_faulty(scaler(), Faults(tmp_path), max_batch=16) as pool:
        bursts = Bursts(pool, pool)
        await bursts.run(["is answered", "is cancelled at once", "is cancelled later", "expires", "has no answer"] * 12)
        await pool.swap(scaled(3))
        with pytest.raises(clpool.RequestError, match=r"one of \[2\], got 1"):
            await pool.forward(numbered(1), version=1)
