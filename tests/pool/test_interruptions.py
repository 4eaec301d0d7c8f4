"""Ctrl-C, signal handlers, log handlers and finalizers may all break into a blocking call."""

import contextlib
import gc
import itertools
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import clpool
from tests.pool.helpers import alive, assert_scaled, numbered, pids, scaled, scaler, wait_until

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
    def trace(frame, *_):
        if frame.f_code.co_name == "acquire" and "clpool" in frame.f_globals["__name__"]:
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


def test_a_log_handler_on_the_pools_thread_gets_statistics_or_an_error():
    class Monitor(logging.Handler):
        def emit(self, record):
            if "device_failed" in record.getMessage():
                with pytest.raises(clpool.RequestError, match="own thread"):
                    pool.forward(numbered(1))
                seen.set_result((pool.statistics().workers[0].state, list(pool.networks), pool.can_issue()))

    seen, monitor = Future(), Monitor()
    with clpool.BlockingPool(scaler(), devices="numpy") as pool:
        logging.getLogger("clpool").addHandler(monitor)
        try:
            os.kill(*pids(pool), signal.SIGKILL)
            assert seen.result(60) == ("restarting", ["default"], True)
        finally:
            logging.getLogger("clpool").removeHandler(monitor)
        assert_scaled(pool.forward(numbered(2)), numbered(2))


def test_a_pool_that_is_dropped_answers_its_requests_and_leaves_nothing():
    threads, files = threading.active_count(), len(os.listdir("/proc/self/fd"))
    pool = clpool.BlockingPool(scaler(), devices="numpy")
    (device,), future = pids(pool), pool.submit(numbered(1))
    del pool
    gc.collect()
    assert_scaled(future.result(60), numbered(1))
    wait_until(lambda: not alive(device) and threading.active_count() <= threads)
    assert len(os.listdir("/proc/self/fd")) <= files
