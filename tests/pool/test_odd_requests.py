"""No request hangs, and none takes the pool down."""

import _thread
import threading

import numpy as np
import pytest

import clpool
from clpool.ipc import signals
from clpool.pool.symmetry import SymmetryTransform
from tests.pool.helpers import assert_scaled, frozen, numbered, scaler


def masked(mask):
    builder = clpool.Builder((3, 3), "x")
    net = builder.where(builder.input((3, 3), "legal"), float(mask)).output("policy").build()
    return net.with_symmetries((3, 3), ["x", "legal", "policy"])


INPUTS = {"x": np.full((3, 3), 3e38, np.float32), "legal": np.tri(3, dtype=np.float32)}


@pytest.mark.parametrize("mask", [np.finfo(np.float32).min, -np.inf])
def test_the_mean_over_all_symmetries_keeps_masks_and_large_values(mask):
    with clpool.BlockingPool(masked(mask), devices="numpy") as pool:
        policy = pool.submit(INPUTS, symmetry="all").result(60)["policy"]
    np.testing.assert_array_equal(policy, np.where(INPUTS["legal"], INPUTS["x"], np.float32(mask)))


@pytest.mark.parametrize("stage", ["apply", "invert"])
def test_an_exception_in_the_work_on_one_request_fails_it_alone(open_blocking, monkeypatch, stage):
    monkeypatch.setattr(SymmetryTransform, stage, lambda *_: 1 / 0)
    with open_blocking(masked(-1e9), max_batch=4) as pool:
        for inputs in INPUTS, {name: np.stack([x] * 100) for name, x in INPUTS.items()}:
            with pytest.raises(clpool.RequestError, match="ZeroDivisionError"):
                pool.submit(inputs, symmetry=1).result(60)
        assert pool.forward(INPUTS)["policy"][0, 2] == np.float32(-1e9)
        assert pool.outstanding == 0


def test_absurd_priorities_and_timeouts_are_only_extreme(open_blocking):
    with open_blocking(scaler(), max_outstanding=2) as pool:
        for options in {"priority": 10**400}, {"priority": -(10**400)}, {"timeout": 10**400}, {"timeout": 1e308}:
            assert_scaled(pool.forward(numbered(1, 5), **options), numbered(1, 5))
        assert pool.outstanding == 0


def test_ctrl_c_interrupts_blocking_calls_where_no_signal_ends_a_wait(monkeypatch):
    """`interrupt_main` only sets Python's flag, as Ctrl-C does on Windows."""
    monkeypatch.setattr(signals, "POLL_SECONDS", 0.01)
    with clpool.BlockingPool(scaler(), devices="numpy") as pool:
        with frozen(pool):
            future = pool.submit(numbered(1))
            for call in lambda: pool.forward(numbered(2)), future.result, future.exception, pool.join:
                with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                    threading.Timer(0.05, _thread.interrupt_main).start()
                    call()
            with pytest.raises(TimeoutError):
                future.result(0.02)
        assert_scaled(future.result(), numbered(1))


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_results_come_in_the_order_of_outputs(open_blocking, cache_bytes):
    with open_blocking(scaler(), cache_bytes=cache_bytes) as pool:
        for names in [["total", "y"], ["y", "total"]] * 2:
            result = pool.forward(numbered(1), outputs=iter(names))
            assert (list(result), result["total"].item()) == (names, 8)
        assert list(pool.submit(numbered(1, 3), outputs=["total", "y", "total"]).result()) == ["total", "y"]
