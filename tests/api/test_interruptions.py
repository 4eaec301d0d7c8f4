"""Ctrl-C, signal handlers, log handlers and finalizers may all break into a blocking call."""

import asyncio
import contextlib
import gc
import itertools
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from pathlib import Path

import pytest
import trio

import clpool
from clpool.ipc import signals
from tests.pool.helpers import assert_scaled, frozen, numbered, pids, scaled, scaler, stopped
from tests.waiting import alive, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they use Linux's signals")


def test_a_request_survives_a_device_that_stops_and_dies(open_blocking):
    with open_blocking(scaler()) as pool, ThreadPoolExecutor(2) as threads:
        (device,) = pids(pool)
        os.kill(device, signal.SIGSTOP)
        calls = [threads.submit(pool.forward, numbered(number)) for number in range(2)]
        wait_until(lambda: pool.outstanding == 2 or any(call.done() for call in calls))
        os.kill(device, signal.SIGKILL)
        for number, call in enumerate(calls):
            assert_scaled(call.result(), numbered(number))


def test_ctrl_c_at_any_line_loses_nothing_and_confuses_no_answers(open_blocking):
    def interrupt_after(lines):
        def trace(frame, event, _):
            if event == "line" and "clpool" in frame.f_globals["__name__"] and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        return trace

    with open_blocking(scaler()) as pool:
        for lines in itertools.count():
            result, tracer = None, sys.gettrace()
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(interrupt_after(iter(range(lines))))
                result = pool.forward(numbered(-1))
            sys.settrace(tracer)
            assert_scaled(pool.forward(numbered(lines)), numbered(lines))
            pool.join()
            if result is not None:
                break
        assert lines > 15
        assert pool.outstanding == 0


def test_a_signal_handler_may_close_the_pool_in_the_middle_of_a_call(open_blocking):
    with open_blocking(scaler()) as pool:
        with signalled(pool.close, lambda frame: frame.f_code is signals.acquire.__code__):
            result = pool.forward(numbered(1))
        assert_scaled(result, numbered(1))
        with pytest.raises(clpool.PoolClosed):
            pool.forward(numbered(1))


def test_a_signal_handler_may_call_the_pool_at_any_line(open_blocking):
    def handle(*_):
        pool.swap(scaled(2))
        answers.append(pool.forward(numbered(5)))

    def trace(frame, event, _):
        if event == "line" and "clpool" in frame.f_globals["__name__"]:
            signal.raise_signal(signal.SIGUSR1)
        return trace

    with open_blocking(scaler()) as pool:
        answers, tracer, previous = [], sys.gettrace(), signal.signal(signal.SIGUSR1, handle)
        try:
            sys.settrace(trace)
            result = pool.forward(numbered(1))
        finally:
            sys.settrace(tracer)
            signal.signal(signal.SIGUSR1, previous)
    assert_scaled(result, numbered(1))
    assert len(answers) > 10
    for answer in answers:
        assert_scaled(answer, numbered(5))


@contextlib.contextmanager
def signalled(handle, when):
    """Run a signal handler once, at the first line of this thread for whose frame `when` is true."""

    def trace(frame, event, _):
        if event == "line" and not handled and when(frame):
            handled.append(True)
            signal.raise_signal(signal.SIGUSR1)
        return trace

    handled, tracer, previous = [], sys.gettrace(), signal.signal(signal.SIGUSR1, lambda *_: handle())
    try:
        sys.settrace(trace)
        yield handled
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGUSR1, previous)


USES_OF_A_FUTURE = [
    lambda future: future.result(1e-3),
    lambda future: future.add_done_callback(lambda _: None),
    lambda future: future.cancel(),
    lambda future: wait([future], 1e-3),
    lambda future: next(as_completed([future], 1e-3)),
]


def test_a_request_may_end_during_a_signal_handler_that_interrupts_any_use_of_its_future(open_blocking):
    def handle():
        thaw.close()
        assert_scaled(pool.forward(numbered(2)), numbered(2))
        assert_scaled(pool.submit(numbered(3)).result(60), numbered(3))

    with open_blocking(scaler()) as pool:
        device = pids(pool)
        for use in USES_OF_A_FUTURE:
            for skipped in itertools.count():
                lines, ended = itertools.count(-skipped), []
                with contextlib.ExitStack() as thaw:
                    thaw.enter_context(stopped(device))
                    future = pool.submit(numbered(1), ended.append)
                    with (
                        contextlib.suppress(TimeoutError),
                        signalled(handle, lambda _, n=lines: not next(n)) as handled,
                    ):
                        use(future)
                pool.join()
                assert ended == [future]
                if not future.cancelled():
                    assert_scaled(future.result(0), numbered(1))
                if not handled:
                    break
            assert skipped > 5


def test_a_signal_handler_may_close_the_pool_while_its_thread_has_locked_a_future(open_blocking, monkeypatch):
    def handle():
        thaw.close()
        with pytest.raises(clpool.RequestError, match="interrupted"):
            pool.join()
        pool.close()

    monkeypatch.setattr("clpool.api.futures._STUCK_SECONDS", 0.05)
    with open_blocking(scaler()) as pool, contextlib.ExitStack() as thaw:
        thaw.enter_context(frozen(pool))
        future = pool.submit(numbered(1), (called := Future()).set_result)
        with signalled(handle, lambda frame: frame.f_code.co_name == "_create_and_install_waiters") as handled:
            wait([future], 60)
    assert handled
    assert_scaled(called.result(60).result(0), numbered(1))


@contextlib.contextmanager
def log_handler(emit):
    handler, logger = logging.Handler(), logging.getLogger("clpool")
    handler.emit = lambda record: emit(record.getMessage())
    logger.addHandler(handler)
    try:
        yield logger
    finally:
        logger.removeHandler(handler)


def test_a_log_handler_may_call_the_pool_about_the_pools_own_event(monkeypatch):
    def emit(message):
        if "device_failed" in message:
            seen.set_result((pool.statistics().workers[0].last_fault, pool.forward(numbered(1))))

    monkeypatch.setattr("clpool.log._HANDLER_SECONDS", 0.01)
    seen = Future()
    with clpool.BlockingPool(scaler(), devices="numpy") as pool, log_handler(emit):
        os.kill(*pids(pool), signal.SIGKILL)
        fault, result = seen.result(60)
    assert "signal 9" in fault
    assert_scaled(result, numbered(1))


def test_the_pool_answers_a_thread_that_holds_a_log_handlers_lock(monkeypatch, caplog):
    """As a signal handler's thread does, if it was logging."""

    def emit(message):
        messages.append(message)
        if message == "reload":
            pool.swap(scaled(3))

    monkeypatch.setattr("clpool.log._HANDLER_SECONDS", 0.01)
    messages = []
    with clpool.BlockingPool(scaler(), devices="numpy") as pool, log_handler(emit) as logger:
        caplog.set_level(logging.INFO, "clpool")
        logger.info("reload")
        assert_scaled(pool.forward(numbered(1)), numbered(1), 3)
        wait_until(lambda: any("network_serving" in message and "version=2" in message for message in messages))


def test_code_that_runs_on_the_pools_thread_gets_statistics_or_an_error(open_blocking):
    """As a finalizer does, if the collector runs there."""

    class Inputs:
        def __array__(self, *_, **__):
            with pytest.raises(clpool.RequestError, match="own thread"):
                pool.forward(numbered(1))
            return numbered(pool.statistics().requests)

    with open_blocking(scaler()) as pool:
        pool.forward(numbered(0))
        assert_scaled(pool.forward(Inputs()), numbered(1))


def holdings():
    """This process's own threads, descriptors and shared mappings. trio ends its idle worker threads by itself."""
    gc.collect()
    threads = [thread for thread in threading.enumerate() if "trio" not in thread.name.lower()]
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if "clpool-" in line]
    return {*threads, *os.listdir("/proc/self/fd"), *mappings}


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_a_blocking_pool_answers_its_requests_and_leaves_nothing(ending):
    before = holdings()
    pool = clpool.BlockingPool(scaler(), devices="numpy", cache_bytes=1 << 20)
    (device,), future = pids(pool), pool.submit(numbered(1, 5000))
    if ending == "closed":
        pool.close()
        assert (alive(device), holdings() - before) == (False, set())
    del pool
    assert_scaled(future.result(60), numbered(1, 5000))
    wait_until(lambda: holdings() <= before and not alive(device))


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"])
def test_a_pool_that_an_error_closes_leaves_nothing(run):
    async def main():
        with contextlib.suppress(KeyError), contextlib.ExitStack() as thaw:
            async with clpool.open_pool(scaler(), devices="numpy") as pool:
                await pool.forward(numbered(1))
                kept.extend([pool, *pids(pool)])
                thaw.enter_context(frozen(pool))
                kept.extend([await pool.submit(numbered(1, rows)) for rows in (1, 300, 5000)])
                raise KeyError

    before, kept = holdings(), []
    run(main)
    assert (alive(kept[1]), holdings() - before) == (False, set())
