"""The scheduler alone, on a pretended clock."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from clpool.pool.costs import Costs, HostCosts
from clpool.pool.scheduler import DeviceState, Job, ModelQueue, Scheduler
from tests.pool import simulation
from tests.pool.simulation import DEVICES, simulate


def linear(fixed, per_row, max_batch):
    return Costs({rows: fixed + per_row * rows for rows in (1, max_batch)}, max_batch)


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
        self.scheduler = Scheduler(max_rows, max_bytes)
        self.lanes = [ModelQueue(), ModelQueue()]
        self.devices = {DeviceState(depth=depth): (slowness, max_batch) for slowness, max_batch, depth in devices}
        self.now, self.down, self.flying = 0.0, list(self.devices), []
        self.jobs, self.answered, self.endings, self.deadlines = [], {}, Counter(), {}
        while self.down:
            self.restart()

    def living(self):
        return [job for job in self.jobs if not self.endings[job]]

    def end(self, job):
        self.endings[job] += 1
        self.scheduler.end(job)

    @rule(
        lane=st.integers(0, 1),
        rows=st.integers(1, 30),
        size=st.integers(1, 6),
        priority=st.integers(-1, 1),
        timeout=st.none() | st.floats(0, 1),
    )
    def submit(self, lane, rows, size, priority, timeout):
        job = Job(self.lanes[lane], rows, size, priority)
        room = self.scheduler.has_room(rows, size)
        self.scheduler.submit(job)
        assert room == (job.admitted == rows)
        self.jobs.append(job)
        self.answered[job] = []
        if timeout is not None:
            self.deadlines[job] = self.now + timeout
            self.scheduler.set_deadline(job, self.now + timeout)

    @rule(more_coming=st.booleans())
    def poll(self, more_coming):
        for batch in self.scheduler.poll(self.now, more_coming):
            assert batch.station not in self.down
            assert 0 < batch.rows <= self.devices[batch.station][1]
            assert not batch.pieces or batch.rows == sum(piece[3] for piece in batch.pieces)
            for *_, job in batch.pieces:
                assert job.lane is batch.lane
                assert not self.endings[job]
                assert not job.suspect or (len(batch.pieces), batch.station.batches) == (1, [batch])
            self.flying.append(batch)
        if not more_coming and not self.flying and len(self.down) < len(self.devices):
            assert not self.living(), "a request waits while every device is idle"

    @precondition(lambda self: self.flying)
    @rule(pick=st.integers(0, 9), seconds=st.floats(0, 1))
    def finish(self, pick, seconds):
        batch = self.flying.pop(pick % len(self.flying))
        self.scheduler.finish(batch, seconds, self.now)
        for _, _, first, rows, job in batch.pieces:
            if not job.ended:
                self.answered[job] += range(first, first + rows)
                self.scheduler.answer(job, rows)
                if not job.left:
                    assert sorted(self.answered[job]) == list(range(job.rows))
                    self.end(job)

    @precondition(lambda self: self.living())
    @rule(pick=st.integers(0, 99))
    def cancel(self, pick):
        self.end(self.living()[pick % len(self.living())])

    @rule(seconds=st.sampled_from([0.001, 0.3, 10]))
    def wait(self, seconds):
        self.now += seconds
        due = {job for job in self.living() if self.deadlines.get(job, float("inf")) <= self.now}
        expired = self.scheduler.expired(self.now)
        assert Counter(expired) == Counter(due)
        for job in expired:
            self.end(job)

    @precondition(lambda self: self.flying)
    @rule(pick=st.integers(0, 9), suspect=st.booleans())
    def crash(self, pick, suspect):
        station = self.flying[pick % len(self.flying)].station
        self.down.append(station)
        for lane in self.lanes:
            self.scheduler.detach(lane, station)
        for batch in list(station.batches):
            self.flying.remove(batch)
            self.scheduler.finish(batch, None, self.now)
            for piece in batch.pieces:
                self.scheduler.requeue(piece)
                piece[4].suspect = suspect

    @precondition(lambda self: self.down)
    @rule()
    def restart(self):
        slowness, max_batch = self.devices[station := self.down.pop()]
        for lane in self.lanes:
            self.scheduler.attach(lane, station, linear(1e-3 * slowness, 1e-4 * slowness, max_batch), self.now)

    @invariant()
    def the_room_adds_up_and_is_within_its_limits(self):
        held = {job: job.admitted - len(self.answered[job]) for job in self.living()}
        assert self.scheduler.rows == sum(held.values()) <= self.scheduler.max_rows
        assert self.scheduler.bytes == sum(rows * job.row_bytes for job, rows in held.items())
        assert self.scheduler.bytes <= self.scheduler.max_bytes or self.scheduler.rows == 1
        assert all(len(station.batches) <= station.depth for station in self.devices)

    @invariant()
    def admission_is_first_come(self):
        waiting = [job for job in self.living() if job.admitted < job.rows]
        assert list(self.scheduler.waiting) == waiting
        assert not waiting or not any(job.admitted for job in self.jobs[self.jobs.index(waiting[0]) + 1 :])

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        while self.down:
            self.restart()
        while self.living():
            self.poll(more_coming=False)
            self.finish(0, 1e-3)
        assert all(self.endings[job] == 1 for job in self.jobs)
        assert (self.scheduler.rows, self.scheduler.bytes, self.scheduler.active) == (0, 0, {})


TestPromises = Promises.TestCase
TestPromises.settings = settings(
    max_examples=120, stateful_step_count=40, derandomize=True, deadline=None, database=None
)


class Bench:
    def __init__(self, *devices, max_rows=1000):
        self.scheduler, self.lane = Scheduler(max_rows, 1 << 40), ModelQueue()
        self.stations = [DeviceState() for _ in devices]
        for station, costs in zip(self.stations, devices, strict=True):
            self.scheduler.attach(self.lane, station, costs, 0)

    def submit(self, rows=1, priority=0, lane=None):
        self.scheduler.submit(job := Job(lane or self.lane, rows, 1, priority))
        return job

    def finish(self, batch):
        self.scheduler.finish(batch, batch.expected, 0)
        for *_, rows, job in batch.pieces:
            self.scheduler.answer(job, rows)


def test_a_lone_request_leaves_at_once_on_the_faster_device():
    bench = Bench(linear(1e-2, 1e-5, 64), linear(1e-3, 1e-5, 64))
    bench.submit()
    assert [(batch.station, batch.rows) for batch in bench.scheduler.poll(0)] == [(bench.stations[1], 1)]


def test_idle_devices_split_a_queue_only_where_that_is_faster():
    for per_row, sizes in [(1e-8, [32]), (1e-3, [8] * 4)]:
        bench = Bench(*[linear(1e-3, per_row, 64) for _ in range(4)])
        bench.submit(32)
        assert [batch.rows for batch in bench.scheduler.poll(0)] == sizes


def test_a_large_request_is_dealt_out_in_order():
    bench = Bench(linear(1e-4, 1e-4, 16), linear(1e-4, 1e-4, 16))
    bench.submit(200)
    batches = bench.scheduler.poll(0)
    assert [batch.pieces[0][2:4] for batch in batches] == [(0, 16), (16, 16), (32, 16), (48, 16)]
    assert {batch.station for batch in batches} == set(bench.stations)


def test_a_slower_device_stands_in_for_one_that_has_stalled():
    bench = Bench(linear(1e-3, 0, 8), linear(1e-1, 0, 8))
    bench.submit()
    bench.scheduler.poll(0)
    bench.submit()
    bench.scheduler.poll(0)
    bench.submit()
    assert bench.scheduler.poll(0.002) == []
    assert [batch.station for batch in bench.scheduler.poll(1)] == [bench.stations[1]]


def test_a_flood_of_high_priority_starves_nobody():
    bench = Bench(linear(1e-3, 0, 1), max_rows=10)
    low, passed, flying = bench.submit(), 0, []
    while low.left:
        while bench.scheduler.has_room(1, 1):
            bench.submit(priority=2)
        flying += bench.scheduler.poll(0)
        bench.finish(flying.pop(0))
        passed += 1
    assert 10 < passed <= 21


def test_a_busy_network_does_not_shut_out_a_quiet_one():
    bench, quiet = Bench(linear(1e-3, 1e-5, 8)), ModelQueue()
    bench.scheduler.attach(quiet, bench.stations[0], linear(1e-3, 1e-5, 8), 0)
    bench.submit(16)
    flying = bench.scheduler.poll(0)
    bench.submit(lane=quiet)
    bench.submit(80)
    bench.finish(flying[0])
    assert [batch.lane for batch in bench.scheduler.poll(0)] == [quiet]


def test_a_quiet_network_that_waits_for_company_keeps_its_turn():
    bench, quiet = Bench(linear(1e-3, 1e-5, 8)), ModelQueue()
    bench.scheduler.attach(quiet, bench.stations[0], linear(1e-3, 1e-5, 8), 0)
    bench.submit(16)
    flying = bench.scheduler.poll(0)
    bench.submit(lane=quiet)
    bench.submit(80)
    bench.finish(flying[0])
    batches = bench.scheduler.poll(0, more_coming=True) + bench.scheduler.poll(0)  # as the dispatcher does
    assert [batch.lane for batch in batches] == [quiet]


def test_ended_jobs_do_not_pile_up_behind_a_stalled_one():
    bench = Bench()
    bench.scheduler.set_deadline(bench.submit(), 1)
    for _ in range(1000):
        bench.scheduler.set_deadline(job := bench.submit(), 2)
        bench.scheduler.end(job)
    assert len(bench.lane.pieces) + len(bench.scheduler._deadlines) < 50


def test_costs_follow_measurements_but_not_one_stall():
    costs = linear(1e-3, 1e-4, 100)
    costs.observe(50, 60)
    assert costs.seconds(50) < 1.2 * 6e-3
    for _ in range(100):
        costs.observe(50, 0.02)
    assert costs.seconds(50) == pytest.approx(0.02, rel=0.01)
    assert costs.rows_within(costs.seconds(50)) == pytest.approx(50)
    assert [costs.seconds(rows) for rows in range(1, 300)] == sorted(costs.seconds(rows) for rows in range(1, 300))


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
    device, host = DEVICES["balanced"], HostCosts()
    in_turn = 256 / (device.seconds(256) + 256 * host.request)
    assert simulate([device], 256, 1, host=host).rate > 1.3 * in_turn
