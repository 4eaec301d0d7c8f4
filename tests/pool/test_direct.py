"""The direct path, on which a lone thread sends its own request and waits for it, with no help from trio's thread."""

import contextlib
import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import clpool
from tests.pool.helpers import assert_scaled, numbered, pids, scaled, scaler, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a client's direct path needs shared memory")


@pytest.fixture(autouse=True)
def no_signal_handlers():
    """One that another test's library has left would keep this thread off the direct path."""
    handlers = {number: handler for number in signal.Signals if callable(handler := signal.getsignal(number))}
    for number in handlers:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def go_direct(pool):
    """Calls until one has been answered on the direct path."""
    direct = pool._threads.bridge.pool._direct
    run, results = direct.run, []
    direct.run = lambda request: results.append(run(request)) or results[-1]

    def call():
        assert_scaled(pool.forward(numbered(1)), numbered(1))
        return results and results[-1] is not None

    wait_until(call)
    del direct.run


def test_its_answers_are_counted_and_follow_a_swap(open_blocking):
    with open_blocking(scaler()) as pool:
        go_direct(pool)
        before = pool.statistics()
        kept = [pool.forward(numbered(n, 3), outputs=["y"]) for n in range(20)]
        for number, result in enumerate(kept):
            assert list(result) == ["y"]
            assert_scaled(result, numbered(number, 3))
        assert pool.statistics().rows - before.rows == 60
        with pytest.raises(clpool.RequestError, match="expected shape"):
            pool.forward([1, 2])
        pool.swap(scaled(3))
        for _ in range(10):
            assert_scaled(result := pool.forward(numbered(1)), numbered(1), 3)
            assert result.version == 2


def test_a_request_survives_a_device_that_stops_and_dies(open_blocking):
    with open_blocking(scaler()) as pool, ThreadPoolExecutor(2) as threads:
        (device,) = pids(pool)
        go_direct(pool)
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
        for lines in itertools.count(0, 3):
            go_direct(pool)
            result, tracer = None, sys.gettrace()
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(interrupt_after(iter(range(lines))))
                result = pool.forward(numbered(-1))
            sys.settrace(tracer)
            assert_scaled(pool.forward(numbered(lines)), numbered(lines))
            pool.join()
            if result is not None:
                break
        assert lines > 30
        assert pool.outstanding == 0


def test_a_signal_handler_may_close_the_pool_while_its_thread_is_being_woken(open_blocking):
    def trace(frame, *_):
        if frame.f_code.co_name == "wakeup_thread_and_signal_safe":  # trio calls it with a lock held
            signal.raise_signal(signal.SIGUSR1)

    with open_blocking(scaler()) as pool:
        tracer, previous = sys.gettrace(), signal.signal(signal.SIGUSR1, lambda *_: pool.close())
        try:
            sys.settrace(trace)
            result = pool.forward(numbered(1))
        finally:
            sys.settrace(tracer)
            signal.signal(signal.SIGUSR1, previous)
        assert_scaled(result, numbered(1))
        with pytest.raises(clpool.PoolClosed):
            pool.forward(numbered(1))


def test_a_signal_handler_may_call_the_pool_at_any_line(open_blocking):
    def handle(*_):
        answers.append(pool.forward(numbered(5)))

    def trace(frame, event, _):
        if event == "line" and "clpool" in frame.f_globals["__name__"]:
            signal.raise_signal(signal.SIGUSR1)
        return trace

    with open_blocking(scaler()) as pool:
        go_direct(pool)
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
