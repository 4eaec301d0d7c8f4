"""The health rules, over every short history of events."""

import copy
import itertools

import pytest

from clpool.pool.health import (
    CRASHES_TO_FAIL,
    LOAD_ATTEMPTS,
    MAX_SKIP,
    DeviceHealth,
    HealthLimits,
    Loading,
    blame_for_crash,
)
from clpool.pool.precision import FEWEST_OVERFLOWS, RECENT_SECONDS, PrecisionPolicy
from clpool.pool.request import Request

QUARANTINE = 300.0
SERVING, NEW = Loading(1, "kind", "auto", required=True), Loading(2, "kind", "auto", required=False)


def device(max_failures=5):
    return DeviceHealth(HealthLimits(max_failures, 0.05, QUARANTINE))


def request():
    return Request(None, 1, 0, 0.0)


def crash(health, **how):
    """Whether it leads to a quarantine."""
    health.lost(**how)
    return health.restart_delay()[1]


def poison(health):
    """A request that crashes every process, from its arrival until it fails."""
    guilty, failed = request(), False
    while not failed:
        failed = blame_for_crash(guilty, 0, alone=guilty.suspect)
        if crash(health, busy=True, request_failed=failed):
            return True
        health.ready()
    return False


def crashing_network(health):
    while not health.lost(busy=True, loading=NEW):
        if health.restart_delay()[1]:
            return True
        health.loaded(SERVING)
        health.ready()
    return health.restart_delay()[1]


def wrong(health, precision, now):
    return health.proved_wrong(1, precision, now) == "replace" and crash(health)


def loads(health):
    health.loaded(SERVING)
    health.ready()


# For each event: whether it needs a ready device, and what it does. Those that end a process say if they quarantine.
INNOCENT = {
    "serves": (True, lambda health: health.served()),
    "is killed while idle": (True, crash),
    "gets a poisonous request": (True, poison),
    "gets a network that crashes": (True, crashing_network),
    "loads": (False, loads),
}
GUILTY = {
    "crashes in a batch": (True, lambda health: crash(health, busy=True)),
    "is wrong in fp32": (True, lambda health: wrong(health, "fp32", 0)),
    "fails to start": (False, crash),
    "crashes in a load": (False, lambda health: crash(health, loading=SERVING)),
}


def explore(max_failures, events):
    """Every transition between the states that these events can reach: (before, event, after, quarantined)."""

    def key(health):
        return repr([dict(+value) if hasattr(value, "total") else value for value in vars(health).values()])

    frontier = [device(max_failures)]
    seen = {key(frontier[0])}
    while frontier:
        before = frontier.pop()
        for name, (needs_ready, event) in events.items():
            if needs_ready == (before.state == "ready"):
                quarantined = bool(event(after := copy.deepcopy(before)))
                yield before, name, after, quarantined
                if key(after) not in seen:
                    seen.add(key(after))
                    frontier.append(after)


@pytest.mark.parametrize("max_failures", [1, 2, 5])
def test_nothing_that_callers_do_quarantines_a_sound_device(max_failures):
    transitions = list(explore(max_failures, INNOCENT))
    assert {name for _, name, _, _ in transitions} == INNOCENT.keys()
    for _, _, after, quarantined in transitions:
        assert (quarantined, after.failures, after.skip(SERVING), after.skip(NEW)) == (False, 0, 0, 0)


@pytest.mark.parametrize("max_failures", [1, 2, 5, 7])
def test_from_every_state_a_bad_device_is_quarantined_and_a_good_one_comes_back(max_failures):
    most = max(max_failures, CRASHES_TO_FAIL + 1)
    for before, name, after, quarantined in explore(max_failures, INNOCENT | GUILTY):
        assert 0 <= after.failures < most, name
        assert 0 <= after.skip(SERVING) <= MAX_SKIP
        if quarantined:
            assert (after.state, after.failures) == ("quarantined", max_failures - 1)
        if before.state == "quarantined" and name != "loads":
            assert quarantined  # it had one chance

        good = copy.deepcopy(after)
        loads(good)
        good.served()
        assert (good.state, good.failures, poison(good)) == ("ready", 0, False)

        bad = copy.deepcopy(after)
        assert any(loads(bad) or crash(bad, busy=True) for _ in range(most))


def test_restarts_back_off_up_to_a_limit():
    health, delays = device(20), []
    for _ in range(20):
        health.lost()
        delays.append(health.restart_delay()[0])
    assert delays == [0.05 * 2**n for n in range(10)] + [30] * 9 + [QUARANTINE]


def test_a_second_wrong_result_quarantines_only_if_it_comes_soon():
    health, outcomes = device(), []
    for now in 0, QUARANTINE, 1.5 * QUARANTINE:
        health.ready()
        outcomes.append(wrong(health, "fp32", now))
    assert outcomes == [False, False, True]


def test_each_demotion_lasts_twice_as_long_and_is_for_one_version():
    health = device()
    for spell in 1, 2, 4:
        assert health.proved_wrong(1, "fp16", 7) == "demote"
        assert (health.fp32_until(1), health.fp32_until(2) < 0) == (7 + spell * QUARANTINE, True)
    health.keep_only([], [2])
    assert health.fp32_until(1) < 0


def test_crashes_at_load_lead_through_simpler_kernels_to_a_refusal_or_a_quarantine():
    for load, ending in (NEW, (True, False)), (SERVING, (False, True)):
        health, skips, endings = device(100), [], []
        for _ in range(LOAD_ATTEMPTS):
            skips.append(health.skip(load))
            endings.append((health.lost(loading=load), health.restart_delay()[1]))
        assert skips == [0, 0, 1, 2, 3]
        assert endings == [(False, False)] * 4 + [ending]


def test_the_kernels_that_worked_are_kept_for_later_versions_in_that_precision():
    health = device()
    for _ in range(3):
        health.lost(loading=SERVING)
    health.loaded(SERVING)
    assert [health.skip(x) for x in (NEW, NEW._replace(precision="fp32"), NEW._replace(kind="other"))] == [2, 0, 0]


def test_a_request_fails_only_after_two_crashes_that_it_had_alone():
    for history in itertools.product([False, True], repeat=7):
        blamed = request()
        failed = [blame_for_crash(blamed, 0, alone) for alone in history]
        assert failed == [sum(history[2 : place + 1]) >= 2 for place in range(7)]


HABITS = {"good": (40, 0), "now and then": (30, 10), "mostly": (10, 30), "flood": (0, 250)}


@pytest.mark.parametrize("connections", [1, 2, 3, 4])
def test_a_network_moves_only_if_most_requests_and_most_connections_overflow(connections):
    for habits in itertools.product(HABITS.values(), repeat=connections):
        policy = PrecisionPolicy(QUARANTINE)
        for flow, habit in enumerate(habits):
            policy.count(flow, *habit, 0)
        most_flows = 2 * sum(bad > good for good, bad in habits) > connections
        assert policy.review(0) == (most_flows and sum(bad - good for good, bad in habits) > 0)
        assert not policy.review(0)


def test_a_few_overflows_are_not_enough_and_old_evidence_fades():
    policy = PrecisionPolicy(QUARANTINE)
    policy.count("a", 0, FEWEST_OVERFLOWS - 1, 0)
    assert not policy.review(0)
    policy.count("gone", 1, 0, 0)
    for _ in range(10_000):
        policy.count("a", 1, 0, 0)
    for _ in range(300):
        policy.count("a", 0, 1, RECENT_SECONDS / 2)
    assert not policy.review(RECENT_SECONDS / 2)
    assert policy.review(RECENT_SECONDS)


def test_a_move_that_one_connection_caused_ends_when_another_comes_but_only_once():
    policy = PrecisionPolicy(QUARANTINE)
    policy.count("a", 0, 100, 0)
    assert policy.review(0)
    assert not policy.count("a", 1, 0, 1)
    assert policy.count("b", 1, 0, 2)
    assert policy.demotion.until == 2
    policy.count("a", 0, 100, 100)
    assert policy.review(100)
    assert not policy.count("c", 1, 0, 101)
    assert policy.demotion.until == 100 + 2 * QUARANTINE


@pytest.mark.parametrize(("active", "failed", "moves"), [("a", "a", True), ("ab", "aaaa", False), ("abc", "ab", True)])
def test_failed_audits_move_a_network_unless_one_connection_among_several_has_them_all(active, failed, moves):
    policy = PrecisionPolicy(QUARANTINE)
    for flow in active:
        policy.count(flow, 1, 0, 0)
    assert any(policy.audit_failed(flow, 0) for flow in failed) == moves
    assert {flow for flow in active if not policy.trusts(flow, "fp16", 1)} == set(failed)


def test_a_connection_that_failed_an_audit_stays_off_fp16_when_a_second_one_ends_the_move():
    policy = PrecisionPolicy(QUARANTINE)
    policy.count("a", 1, 0, 0)
    assert policy.audit_failed("a", 0)
    assert policy.count("b", 1, 0, 1)
    assert [policy.trusts(flow, "fp16", 2) for flow in "ab"] == [False, True]
