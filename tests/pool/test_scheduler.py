"""The scheduler alone, on a pretended clock."""

import math
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from clpool.pool.batches import DeviceState, ModelQueue
from clpool.pool.costs import CONNECTIONS, Costs, HostCosts, share_out
from clpool.pool.request import Flow
from clpool.pool.scheduler import Scheduler
from tests.pool import simulation
from tests.pool.simulation import DEVICES, THREADED, end, league_batches, request_for, simulate


def linear(fixed, per_row, max_batch):
    return Costs({rows: fixed + per_row * rows for rows in (1, max_batch)}, max_batch)


def has_room(admission, rows, size):
    fits = admission.rows + rows <= admission.max_rows and admission.bytes + rows * size <= admission.max_bytes
    return not admission.waiting and (fits or (rows == 1 and not admission.rows))


class Promises(RuleBasedStateMachine):
    """Any mix of requests, results, cancellations, deadlines, crashes and restarts, against a plain ledger."""

    @initialize(
        max_rows=st.integers(1, 24),
        max_bytes=st.integers(1, 100),
        devices=st.lists(
            st.tuples(st.sampled_from([1, 1.1, 3, 100]), st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=3
        ),
    )
    def open(self, max_rows, max_bytes, devices):
        self.scheduler = Scheduler(max_rows, max_bytes, lambda: self.now)
        self.queues, self.flows = [ModelQueue(), ModelQueue()], [None, Flow(), Flow()]
        self.devices = {DeviceState(depth=depth): (slowness, max_batch) for slowness, max_batch, depth in devices}
        self.now, self.down, self.flying = 0.0, list(self.devices), []
        self.requests, self.answered, self.endings, self.deadlines = [], {}, Counter(), {}
        while self.down:
            self.restart()

    def living(self):
        return [request for request in self.requests if not self.endings[request]]

    def end(self, request):
        self.endings[request] += 1
        end(self.scheduler, request)

    @rule(
        queue=st.integers(0, 1),
        flow=st.integers(0, 2),
        rows=st.integers(1, 30),
        size=st.integers(1, 6),
        priority=st.integers(-1, 1),
        timeout=st.none() | st.floats(0, 1),
    )
    def submit(self, queue, flow, rows, size, priority, timeout):
        admission = self.scheduler.admission
        request = request_for(self.queues[queue], rows, priority, size, self.flows[flow])
        if request.flow is None and not has_room(admission, rows, size):
            return  # its session would hold it back
        admission.submit(request)
        assert request.flow is not None or request.admitted == rows
        self.requests.append(request)
        self.answered[request] = []
        if timeout is not None:
            request.deadline = self.deadlines[request] = self.now + timeout

    @rule(more_coming=st.booleans())
    def poll(self, more_coming):
        while self.scheduler.admission.shed:
            if not (request := self.scheduler.admission.shed.pop()).ended:
                self.end(request)
        for batch in self.scheduler.poll(self.now, more_coming):
            assert batch.device not in self.down
            assert 0 < batch.rows <= self.devices[batch.device][1]
            assert not batch.chunks or batch.rows == sum(chunk.rows for chunk in batch.chunks)
            for request in (chunk.request for chunk in batch.chunks):
                assert request.model is batch.queue
                assert not self.endings[request]
                assert not request.suspect or (len(batch.chunks), batch.device.batches) == (1, [batch])
            self.flying.append(batch)
        if not more_coming and not self.flying and len(self.down) < len(self.devices):
            assert not self.living(), "a request waits while every device is idle"

    @precondition(lambda self: self.flying)
    @rule(pick=st.integers(0, 9), seconds=st.floats(0, 1))
    def finish(self, pick, seconds):
        batch = self.flying.pop(pick % len(self.flying))
        self.scheduler.finish(batch, seconds, self.now)
        for chunk in batch.chunks:
            request, first, rows = chunk.request, chunk.first, chunk.rows
            if not request.ended:
                self.answered[request] += range(first, first + rows)
                self.scheduler.admission.answer(request, rows)
                request.left -= rows
                if not request.left:
                    assert sorted(self.answered[request]) == list(range(request.rows))
                    self.end(request)

    @precondition(lambda self: self.living())
    @rule(pick=st.integers(0, 99))
    def cancel(self, pick):
        self.end(self.living()[pick % len(self.living())])

    @rule(seconds=st.sampled_from([0.001, 0.3, 10]))
    def wait(self, seconds):
        self.now += seconds
        for request in [request for request in self.living() if self.deadlines.get(request, math.inf) <= self.now]:
            self.end(request)

    @precondition(lambda self: self.flying)
    @rule(pick=st.integers(0, 9), suspect=st.booleans())
    def crash(self, pick, suspect):
        state = self.flying[pick % len(self.flying)].device
        self.down.append(state)
        for queue in self.queues:
            self.scheduler.detach(queue, state)
        for batch in list(state.batches):
            self.flying.remove(batch)
            self.scheduler.finish(batch, None, self.now)
            for chunk in batch.chunks:
                self.scheduler.requeue(chunk)
                chunk.request.suspect = suspect

    @precondition(lambda self: self.down)
    @rule()
    def restart(self):
        slowness, max_batch = self.devices[state := self.down.pop()]
        for queue in self.queues:
            self.scheduler.attach(queue, state, linear(1e-3 * slowness, 1e-4 * slowness, max_batch), self.now)

    @invariant()
    def the_room_adds_up_and_is_within_its_limits(self):
        held = {request: request.admitted - len(self.answered[request]) for request in self.living()}
        assert self.scheduler.admission.rows == sum(held.values()) <= self.scheduler.admission.max_rows
        assert self.scheduler.admission.bytes == sum(rows * request.row_bytes for request, rows in held.items())
        assert (
            self.scheduler.admission.bytes <= self.scheduler.admission.max_bytes or self.scheduler.admission.rows == 1
        )
        assert all(len(state.batches) <= state.depth for state in self.devices)

    @invariant()
    def each_connection_is_admitted_in_order_at_each_priority(self):
        admission, blocked = self.scheduler.admission, set()
        waiting = [x for x in self.living() if x.admitted < x.rows and x not in admission.shed]
        assert list(admission.waiting) == waiting
        for request in self.living():
            assert not (request.admitted and (request.flow, request.priority) in blocked)
            if request in waiting:
                blocked.add((request.flow, request.priority))

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        while self.down:
            self.restart()
        while self.living():
            self.poll(more_coming=False)
            if self.flying:
                self.finish(0, 1e-3)
        assert all(self.endings[request] == 1 for request in self.requests)
        assert (self.scheduler.admission.rows, self.scheduler.admission.bytes, self.scheduler.active) == (0, 0, {})


TestPromises = Promises.TestCase
TestPromises.settings = settings(
    max_examples=120, stateful_step_count=40, derandomize=True, deadline=None, database=None
)


class Bench:
    def __init__(self, *devices, max_rows=1000):
        self.scheduler, self.queue = Scheduler(max_rows, 1 << 40, lambda: 0.0), ModelQueue()
        self.states = [DeviceState() for _ in devices]
        for state, costs in zip(self.states, devices, strict=True):
            self.scheduler.attach(self.queue, state, costs, 0)

    def submit(self, rows=1, priority=0, queue=None, flow=None):
        self.scheduler.admission.submit(request := request_for(queue or self.queue, rows, priority, flow=flow))
        return request

    def finish(self, batch):
        self.scheduler.finish(batch, batch.expected, 0)
        simulation.answer(self.scheduler, batch)


def test_a_lone_request_leaves_at_once_on_the_faster_device():
    bench = Bench(linear(1e-2, 1e-5, 64), linear(1e-3, 1e-5, 64))
    bench.submit()
    assert [(batch.device, batch.rows) for batch in bench.scheduler.poll(0)] == [(bench.states[1], 1)]


def test_idle_devices_split_a_queue_only_where_that_is_faster():
    for per_row, sizes in [(1e-8, [32]), (1e-3, [8] * 4)]:
        bench = Bench(*[linear(1e-3, per_row, 64) for _ in range(4)])
        bench.submit(32)
        assert [batch.rows for batch in bench.scheduler.poll(0)] == sizes


def test_a_large_request_is_dealt_out_in_order():
    bench = Bench(linear(1e-4, 1e-4, 16), linear(1e-4, 1e-4, 16))
    bench.submit(200)
    batches = bench.scheduler.poll(0)
    assert [(batch.chunks[0].first, batch.chunks[0].rows) for batch in batches] == [
        (0, 16),
        (16, 16),
        (32, 16),
        (48, 16),
    ]
    assert {batch.device for batch in batches} == set(bench.states)


def test_a_slower_device_stands_in_for_one_that_has_stalled():
    bench = Bench(linear(1e-3, 0, 8), linear(1e-1, 0, 8))
    bench.submit()
    bench.scheduler.poll(0)
    bench.submit()
    bench.scheduler.poll(0)
    bench.submit()
    assert bench.scheduler.poll(0.002) == []
    assert [batch.device for batch in bench.scheduler.poll(1)] == [bench.states[1]]


def test_a_flood_of_high_priority_starves_nobody():
    bench = Bench(linear(1e-3, 0, 1), max_rows=10)
    low, passed, flying = bench.submit(), 0, []
    while low.left:
        while has_room(bench.scheduler.admission, 1, 1):
            bench.submit(priority=2)
        flying += bench.scheduler.poll(0)
        bench.finish(flying.pop(0))
        passed += 1
    assert 10 < passed <= 21


def test_a_busy_network_does_not_shut_out_a_quiet_one():
    bench, quiet = Bench(linear(1e-3, 1e-5, 8)), ModelQueue()
    bench.scheduler.attach(quiet, bench.states[0], linear(1e-3, 1e-5, 8), 0)
    bench.submit(16)
    flying = bench.scheduler.poll(0)
    bench.submit(queue=quiet)
    bench.submit(80)
    bench.finish(flying[0])
    assert [batch.queue for batch in bench.scheduler.poll(0)] == [quiet]


def test_a_quiet_network_that_waits_for_company_keeps_its_turn():
    bench, quiet = Bench(linear(1e-3, 1e-5, 8)), ModelQueue()
    bench.scheduler.attach(quiet, bench.states[0], linear(1e-3, 1e-5, 8), 0)
    bench.submit(16)
    flying = bench.scheduler.poll(0)
    bench.submit(queue=quiet)
    bench.submit(80)
    bench.finish(flying[0])
    batches = bench.scheduler.poll(0, more_coming=True) + bench.scheduler.poll(0)  # as the dispatcher does
    assert [batch.queue for batch in batches] == [quiet]


def test_ended_requests_do_not_pile_up_behind_a_stalled_one():
    bench = Bench()
    for number in range(1000):
        request = bench.submit()
        if number:
            end(bench.scheduler, request)
    assert len(bench.queue.chunks) < 50


def served_order(bench, count):
    """The requests of so many batches, run one after another."""
    order, in_flight = [], []
    for _ in range(count):
        in_flight += bench.scheduler.poll(0)
        order += [chunk.request for chunk in in_flight[0].chunks for _ in range(chunk.rows)]
        bench.finish(in_flight.pop(0))
    return order


def test_a_light_connection_does_not_wait_behind_a_flood():
    bench, flood = Bench(linear(1e-3, 1e-4, 8)), Flow()
    for _ in range(5):
        bench.submit(500, priority=1000, flow=flood)
    served_order(bench, 20)
    light = bench.submit(flow=Flow())
    assert light.admitted == 1
    assert bench.scheduler.admission.backlog > 2000
    assert light in served_order(bench, 2)


def test_connections_get_equal_time_whatever_the_size_of_their_requests():
    bench, flows = Bench(linear(1e-3, 1e-4, 8)), {rows: Flow() for rows in (1, 30, 3000)}
    for rows, flow in flows.items():
        for _ in range(3000 // rows):
            bench.submit(rows, flow=flow)
    served = Counter(request.rows for request in served_order(bench, 300))
    assert max(served.values()) < 1.05 * min(served.values())


def test_priorities_order_the_waiting_requests_of_one_connection():
    bench, flow = Bench(linear(1e-3, 0, 1)), Flow()
    requests = [bench.submit(priority=int(number == 9), flow=flow) for number in range(10)]
    assert served_order(bench, 10) == requests[:2] + requests[9:] + requests[2:9]


def one_row_a_second(clock):
    scheduler, queue = Scheduler(1000, 1 << 40, clock), ModelQueue()
    scheduler.attach(queue, DeviceState(), linear(1, 0, 1), 0)
    return scheduler, queue


def test_under_overload_a_request_that_would_expire_in_the_pool_is_shed():
    clock, flow = [0.0], Flow()
    scheduler, queue = one_row_a_second(lambda: clock[0])
    requests = [request_for(queue, flow=flow) for _ in range(5)]
    requests[2].deadline, requests[3].deadline = 3.5, 60
    for request in requests:
        scheduler.admission.submit(request)
    for _ in range(50):
        scheduler.admission.observe_residence(2)
    clock[0] = 3
    end(scheduler, requests[0])
    assert (scheduler.admission.shed, requests[3].admitted, scheduler.admission.backlog) == ([requests[2]], 1, 1)


@pytest.mark.parametrize("count", [8, 30])
def test_a_backlog_longer_than_the_timeout_is_shed_early_but_only_down_to_that_length(count):
    clock, flow = [0.0], Flow()
    scheduler, queue = one_row_a_second(lambda: clock[0])
    requests = [request_for(queue, flow=flow) for _ in range(count)]
    for request in requests:
        request.deadline = 10
        scheduler.admission.submit(request)
    waiting = scheduler.admission.backlog
    clock[0] = 8
    end(scheduler, requests[0])
    assert len(scheduler.admission.shed) == max(0, waiting - 10)
    assert scheduler.admission.backlog == min(waiting, 10) - 1


@pytest.mark.parametrize("short_of_memory", [False, True])
def test_short_of_memory_a_connection_queues_only_what_its_share_can_answer_in_time(short_of_memory):
    scheduler, queue = one_row_a_second(lambda: 0.0)
    admission, patient, flood, light = scheduler.admission, Flow(), Flow(), Flow()
    admission.short_of_memory = lambda: short_of_memory

    def queues(flow, timeout, priority=0):
        request = request_for(queue, flow=flow)
        request.deadline, request.priority = timeout, priority
        admission.submit(request)
        return request not in admission.shed

    assert all(queues(patient, math.inf) for _ in range(50))
    # One is admitted. With half of the device, ten rows ahead of a request take all of its timeout.
    assert sum(queues(flood, 20) for _ in range(40)) == (12 if short_of_memory else 40)
    assert queues(flood, 20, priority=1)
    assert all(queues(light, 20) for _ in range(4))
    for request in list(admission.waiting):
        end(scheduler, request)
    assert admission.backlog == flood.backlog == light.backlog == patient.backlog == 0


@pytest.mark.parametrize(("timeout", "whole"), [(50, 9), (1000, 0)], ids=["overloaded", "in time"])
def test_connections_take_turns_by_the_chunk_unless_their_requests_would_expire_half_done(timeout, whole):
    scheduler, queue = one_row_a_second(lambda: 0.0)
    requests = [request_for(queue, 4, flow=Flow()) for _ in range(30)]
    for request in requests:
        request.deadline = timeout
        scheduler.admission.submit(request)
    while sum(request.admitted for request in requests) < 40:
        scheduler.admission.answer(next(request for request in requests if request.held), 1)
    assert sum(request.admitted == 4 for request in requests) == whole


@pytest.mark.parametrize(("deadline", "shed"), [(2, True), (60, False)], ids=["expired", "cancelled"])
def test_requests_that_expire_in_the_pool_show_how_long_it_takes(deadline, shed):
    clock, flow = [0.0], Flow()
    scheduler, queue = one_row_a_second(lambda: clock[0])
    requests = [request_for(queue, flow=flow) for _ in range(4)]  # a backlog shorter than the timeout
    requests[0].deadline, requests[2].deadline = deadline, 2.1
    for request in requests:
        scheduler.admission.submit(request)
    clock[0] = 2
    end(scheduler, requests[0])
    assert scheduler.admission.shed == ([requests[2]] if shed else [])


@pytest.mark.parametrize("device", THREADED.values(), ids=THREADED)
def test_threads_that_wait_for_their_answers_get_nearly_the_best_split(device):
    for callers in (4, 12, 64, 256):
        assert simulation.simulate_threads(device, callers) >= 0.85 * simulation.best_threads_rate(device, callers)


def test_a_lone_caller_is_never_held_and_callers_that_have_left_are_waited_for_once():
    scheduler, queue, _ = simulation.new_scheduler([THREADED["Go"]], CONNECTIONS)
    now, holds = 0.0, []
    for callers in [1, 1, 1, 16, 1, 1, 1]:
        for _ in range(callers):
            scheduler.admission.submit(request_for(queue, now=now))
        holds.append(not (batches := scheduler.poll(now)))
        if not batches:
            assert now < scheduler.held_until < now + 2e-3
            batches = scheduler.poll(now := scheduler.held_until)
        while batches:
            for batch in batches:
                scheduler.finish(batch, batch.expected, now := now + batch.expected)
                simulation.answer(scheduler, batch)
            batches = scheduler.poll(now)
    assert holds == [False, False, False, False, True, False, False]


def test_costs_follow_measurements_but_not_one_stall():
    costs = linear(1e-3, 1e-4, 100)
    costs.observe(50, 60)
    assert costs.seconds(50) < 1.2 * 6e-3
    for _ in range(100):
        costs.observe(50, 0.02)
    assert costs.seconds(50) == pytest.approx(0.02, rel=0.01)
    assert costs.rows_within(costs.seconds(50)) == pytest.approx(50)
    assert [costs.seconds(rows) for rows in range(1, 300)] == sorted(costs.seconds(rows) for rows in range(1, 300))


@pytest.mark.parametrize(("overlapped", "batch"), [(250e-6, 32), (500e-6, 64)], ids=["overlaps", "takes turns"])
def test_two_callers_are_tried_in_two_batches_and_stay_so_if_the_device_overlaps_them(overlapped, batch):
    timings = {1: 450e-6, 32: 500e-6, 64: 550e-6}

    def planned(costs):
        return share_out({"device": costs}, 64, 2, 10_000, HostCosts())["device"].batch

    assert planned(Costs(timings, 256)) == 64
    costs = Costs(timings, 256, overlaps=True)
    assert planned(costs) == 32
    for _ in range(20):
        costs.overlapped.observe(32, overlapped)
    assert planned(costs) == batch


@pytest.mark.parametrize(("two_take", "stall", "usual"), [(0.021, 3, 64), (0.032, 1, 128)], ids=["overlaps", "in turn"])
def test_a_stall_does_not_keep_two_callers_in_one_batch_and_trying_two_again_costs_little(two_take, stall, usual):
    timings, scheduler, queue = {64: 0.016, 128: 0.024}, Scheduler(1 << 16, 1 << 40, lambda: 0.0), ModelQueue()
    scheduler.attach(queue, DeviceState(queues=2, depth=4), Costs(timings, 256, overlaps=True), 0)
    now, sizes = 0.0, []
    while now < 20:
        for _ in range(2):
            scheduler.admission.submit(request_for(queue, 64))
        batches = scheduler.poll(now)
        took = (two_take if batches[1:] else timings[128]) * (stall if 1 < now < 1.2 else 1)
        now += took
        for batch in batches:
            scheduler.finish(batch, took / len(batches), now)
            simulation.answer(scheduler, batch)
        sizes += [batches[0].rows] * (now > 5)
    assert sizes.count(usual) > 0.9 * len(sizes)


@pytest.mark.parametrize(("callers", "rows", "batch"), [(3, 200, 200), (4, 150, 150), (3, 300, 256), (9, 200, 256)])
def test_a_few_large_requests_are_not_cut_to_fill_batches(callers, rows, batch):
    plan = share_out({"device": linear(1e-4, 1e-5, 256)}, callers * rows, callers, 10_000, HostCosts())
    assert plan["device"].batch == batch


LOADS = [(8, 1), (64, 1), (1, 256), (4, 256), (16, 32), (64, 64)]


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_eight_equal_devices_reach_nine_tenths_of_the_best_rate(device):
    assert min(simulation.share_of_best(device, *load) for load in LOADS) >= 0.9


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_adding_a_slow_device_never_costs_two_percent(device):
    assert min(simulation.gain_from_slower(device, factor, *load) for load in LOADS for factor in (10, 100)) >= 0.98


def test_routing_corrects_wrong_first_timings():
    fast = DEVICES["balanced"]
    slow = fast.slowed(10)
    assert simulate([fast, slow], 1, 32, believed=[fast, fast], seconds=2).rows[1] == 0
    recovered = simulate([fast, fast], 4, 256, believed=[fast, fast.slowed(30)], seconds=80)
    assert recovered.rows[1] > 0.2 * recovered.rows[0]


def test_the_hosts_work_is_overlapped_with_the_devices():
    device, host = DEVICES["balanced"], HostCosts(request=15e-6)
    in_turn = 256 / (device.seconds(256) + 256 * host.request)
    assert simulate([device], 256, 1, host=host).rate > 1.3 * in_turn


@pytest.mark.parametrize(("host", "think"), [(HostCosts(), 0), (CONNECTIONS, 1e-4)])
def test_in_a_league_each_networks_callers_come_to_share_one_batch(host, think):
    sizes = league_batches(16, 8, host, think)
    assert sum(sizes) / len(sizes) > 7.5
