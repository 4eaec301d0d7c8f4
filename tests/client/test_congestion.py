"""A client whose requests expire sends fewer at a time."""

import contextlib
import threading
from collections import deque
from types import SimpleNamespace

import pytest
import trio
import trio.testing

import clpool
from clpool.api.record import Submission
from clpool.client.congestion import Congestion
from tests.pool.helpers import assert_scaled, numbered, scaler, until
from tests.serve.servers import ServerThread

TIMEOUT = 8000.0


@pytest.fixture
def clock():
    return trio.testing.MockClock(rate=1)


@contextlib.asynccontextmanager
async def stalled(server):
    """The server's thread does nothing within the block."""
    stopped, go_on = threading.Event(), threading.Event()
    server._token.run_sync_soon(lambda: stopped.set() or go_on.wait())
    try:
        await until(stopped.is_set)
        yield
    finally:
        go_on.set()


@contextlib.asynccontextmanager
async def congested(server, client, clock):
    """The server is stopped, two of three requests have expired, and the third fills the window. Yields its ticket."""
    async with stalled(server):
        expiring = [client.submit_nowait(numbered(1), timeout=TIMEOUT) for _ in range(2)]
        clock.jump(0.9 * TIMEOUT)
        patient = client.submit_nowait(numbered(0), timeout=TIMEOUT)
        clock.jump(0.1 * TIMEOUT)
        for ticket in expiring:
            with pytest.raises(clpool.DeadlineExceeded):
                await ticket.result()
        yield patient


def held(client):
    return sum(len(window.held) for window in client._session._congestion._windows.values())


@pytest.mark.parametrize("options", [{}, {"max_shared_bytes": 0}])
async def test_held_requests_keep_their_inputs_and_all_end(clock, options):
    with ServerThread(scaler(), **options) as server:
        async with clpool.connect(server.address) as client:
            async with congested(server, client, clock) as patient:
                inputs = numbered(2)
                waits = client.submit_nowait(inputs, timeout=TIMEOUT)
                inputs[...] = 0
                expires, cancelled = (client.submit_nowait(numbered(3), timeout=0.6 * TIMEOUT) for _ in range(2))
                unlike = {}, {"timeout": TIMEOUT, "priority": 1}, {"timeout": 2 * TIMEOUT}
                others = [(client.submit_nowait(inputs, **each), inputs) for each in unlike]
                assert (held(client), client.outstanding) == (3, 7)
                cancelled.cancel()
                clock.jump(0.6 * TIMEOUT)
                with pytest.raises(clpool.DeadlineExceeded):
                    await expires.result()
                assert (held(client), client.outstanding) == (1, 5)
            for ticket, sent in (patient, numbered(0)), (waits, numbered(2)), *others:
                assert_scaled(await ticket.result(), sent)
            assert (client.outstanding, client._session._congestion._windows) == (0, {})


async def test_a_held_request_reaches_the_server_before_a_later_call(clock):
    with ServerThread({"a": scaler(), "b": scaler()}, allow_swap=True) as server:
        async with clpool.connect(server.address) as client, trio.open_nursery() as nursery:
            await client.remove("b")
            async with congested(server, client, clock):
                ticket = client.submit_nowait(numbered(2), timeout=TIMEOUT)
                assert held(client) == 1
                nursery.start_soon(client.remove, "a")
                await until(lambda: not held(client))
            assert_scaled(await ticket.result(), numbered(2))


async def test_requests_wait_in_order_while_they_alone_fill_the_socket():
    ended = []
    with ServerThread(scaler(), max_shared_bytes=0, max_outstanding=2**16) as server:
        async with clpool.connect(server.address) as client:
            client._session.max_rows *= 16  # so that the socket is the limit
            async with stalled(server):
                ahead = []
                while not held(client):
                    ahead.append(client.submit_nowait(numbered(0, 60_000), timeout=TIMEOUT))
                tickets = [client.submit_nowait(numbered(n), ended.append, timeout=TIMEOUT) for n in range(3)]
                assert held(client) == 4
            for ticket in ahead:
                assert_scaled(await ticket.result(), numbered(0, 60_000))
            await client.join()
            assert ended == tickets


async def test_requests_do_not_wait_for_a_socket_that_others_keep_full():
    with ServerThread(scaler(), max_shared_bytes=0, max_outstanding=2**16) as server:
        async with clpool.connect(server.address) as client:
            while not client._session._channel.is_backed_up:  # nothing is written until this task waits
                client.submit_nowait(numbered(0, 1000))
            for number in range(3):
                client.submit_nowait(numbered(number), timeout=TIMEOUT)
            assert not held(client)


async def test_a_held_request_leaves_when_a_pause_ends(clock):
    with ServerThread(scaler()) as server:
        async with clpool.connect(server.address) as client:
            async with congested(server, client, clock):
                (patient,) = client._session.submissions
                clock.jump(TIMEOUT / 2)
                ticket = client.submit_nowait(numbered(2), timeout=TIMEOUT)
                client._session.end(patient, clpool.DeadlineExceeded("too busy"))
                assert held(client) == 1
            clock.jump(TIMEOUT / 2)
            await until(lambda: not held(client))
            assert_scaled(await ticket.result(), numbered(2))


def test_a_window_of_one_pauses_until_the_deadline_of_a_request_that_was_shed():
    sent, ends, now, busy = [], [], 0, clpool.DeadlineExceeded("too busy")
    congestion = Congestion(lambda submission, _: sent.append(submission), lambda _: False, ends.append, lambda: now)
    first, second, third, fourth = (request(deadline) for deadline in (100, 100, 140, 200))
    assert not any(congestion.holds(submission, []) for submission in (first, second))
    now = 40
    congestion.ended(first, busy)
    assert congestion.holds(third, [])
    congestion.ended(second, busy)
    assert (sent, ends) == ([], [100])
    now = 100
    assert not congestion.holds(fourth, [])
    congestion.ended(fourth, clpool.Result())
    assert sent == [third]


def request(deadline):
    model = SimpleNamespace(layout=SimpleNamespace(name="a"))
    submission = Submission(SimpleNamespace(model=model, parameters=SimpleNamespace(priority=0)), [])
    submission.timeout, submission.deadline = 100, deadline
    return submission


def simulate(load, transit=0.0, lost=()):
    """A server that takes a request each step, in order, and knows no deadlines. They are 100 steps.

    Returns the shares of its steps that were of use, and of the requests that were answered, once it has settled.
    """
    queue, returning, living, answered, now = deque(), deque(), {}, 0, 0
    congestion = Congestion(lambda submission, _: queue.append(submission), lambda _: False, pytest.fail, lambda: now)
    for now in range(3000):
        for _ in range(int((now + 1) * load) - int(now * load)):
            living[submission := request(now + 100)] = None
            if not congestion.holds(submission, []) and now not in lost:
                queue.append(submission)
        if queue:
            returning.append((now + transit, queue.popleft()))
        while returning and returning[0][0] <= now:
            if (submission := returning.popleft()[1]) in living:
                del living[submission]
                congestion.ended(submission, clpool.Result())
                answered += now >= 2000
        while living and (submission := next(iter(living))).deadline <= now:
            del living[submission]
            congestion.ended(submission, clpool.DeadlineExceeded("late"))
    return answered / 1000, answered / (1000 * load)


@pytest.mark.parametrize(("load", "transit"), [(1.5, 0), (3, 0), (10, 0), (3, 40), (3, 80)])
def test_under_overload_nearly_all_of_the_servers_work_is_of_use(load, transit):
    assert simulate(load, transit)[0] > 0.98


@pytest.mark.parametrize(("load", "transit", "lost"), [(0.9, 80, 10), (0.5, 80, 150), (0.9, 80, 150)])
def test_expiries_do_not_throttle_a_distant_server_for_good(load, transit, lost):
    assert simulate(load, transit, lost=range(500, 500 + lost))[1] > 0.99
